"""The benchmark's logic, on the CPU at small sizes."""

import json
from dataclasses import replace

import pytest
import torch

from evtc.bench import costs, race, rows, training, workloads
from evtc.bench.cases import Forward
from evtc.bench.command import main
from evtc.runtime import cache

SMALL = ["--device", "cpu", "--shape", "48x768x32", "--rivals", "bare,eager"]


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(race, "ROUNDS", 1)


@pytest.mark.parametrize("key", workloads.WORKLOADS)
def test_every_row_is_checked_and_timed(key, tmp_path, capsys):
    if key == "fp8" and torch.__version__ < "2.13":
        pytest.skip("its rival takes no scales by row on the CPU")
    assert main([key, *SMALL, "--json", str(tmp_path / "results.json")]) == 0, capsys.readouterr().out
    times = json.loads((tmp_path / "results.json").read_text())["results"][key]["microseconds"]
    assert times["evtc"] > 0 and times["bare"] > 0
    assert f"{times['evtc'] / times['bare']:.2f}" in capsys.readouterr().out


def test_a_wrong_result_is_not_timed_and_the_other_rows_go_on(monkeypatch, capsys):
    def wrong(problem):
        return Forward(None, *problem.operands(), verify=lambda got, x, weight: torch.testing.assert_close(got, -got))

    monkeypatch.setitem(workloads.WORKLOADS, "W1", replace(workloads.WORKLOADS["W1"], make=wrong))
    assert main(["W1", "W2", *SMALL]) == 1
    printed = capsys.readouterr().out
    assert "evtc FAILED: AssertionError" in printed and "0.97 of bare" not in printed and "0.99 of bare" in printed


def test_each_config_is_one_more_entrant(capsys):
    assert main(["W1", *SMALL, "--config", "portable", "--config", '{"tile_n": 128}']) == 0
    assert capsys.readouterr().out.count("0.97 of bare") == 3


def test_a_row_is_held_to_its_own_rival():
    times = {"bare": 100.0, "compile": 200.0, "evtc": 180.0}
    result = {"microseconds": times, "kernels": {"evtc": [("k", 168, 0), ("l", 32, 8)]}, "errors": {}}
    row = " ".join(rows.format_row("W3", workloads.WORKLOADS["W3"], result).split())
    assert row.endswith("100.0 - 2.00 1.80 180.0 0.90 / 0.85 of compile MISSED 168+32 8")


def test_memory_is_held_to_its_bound():
    result = {"microseconds": {}, "kernels": {}, "errors": {}, "bytes": {"evtc": (5e8, 1e8), "compile": (4e8, 1e8)}}
    assert rows.format_row("T1", workloads.WORKLOADS["T1"], result).endswith("500.0 / 400.0 of compile MISSED")
    assert "400.0 / 412.1 beside the gradients" in rows.format_row("T3", workloads.WORKLOADS["T3"], result)


def test_a_step_is_checked_in_runs_of_rows(monkeypatch):
    monkeypatch.setattr(training, "ORACLE_ROWS", 20)
    monkeypatch.setattr(training, "COMPARED_ROWS", 40)
    assert main(["T1", "T3", *SMALL]) == 0
    monkeypatch.setattr(
        training, "bias_gelu", lambda accum, bias: torch.nn.functional.gelu(accum + bias.detach()) + 0 * bias
    )
    assert main(["T1", *SMALL]) == 1


def test_costs(monkeypatch):
    monkeypatch.setattr(costs, "_first_call_in_new_process", lambda device, cache: costs._first_call(device))
    assert costs.format_rows(costs.measure("cpu")).count("costs") == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_precompiling_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    workload = workloads.WORKLOADS["W4"]
    rows.precompile([workload], [], "sm_90")
    (kernel,) = workload.make(workloads.Problem(*workload.shape, "meta")).compile(None, "sm_90").kernels
    assert kernel.cache_hit
