"""The benchmark's logic, on the CPU at small sizes."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from evtc.compiler.tuning import bucket
from evtc.tools.bench import chart, costs, race, results, rows, tables, training, warmup, workloads
from evtc.tools.bench.cases import Forward
from evtc.tools.bench.shapes import SHAPES
from evtc.tools.cli import main

SMALL = ["--device", "cpu", "--shape", "48x768x32"]
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch, tmp_path):
    monkeypatch.setattr(race, "ROUNDS", 1)
    monkeypatch.chdir(tmp_path)


def bench(*words):
    status = main(["bench", *words])
    return status, results.load([Path("evtc-bench.json")])


def labels(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def with_w1(monkeypatch, **changes):
    monkeypatch.setitem(workloads.WORKLOADS, "W1", replace(workloads.WORKLOADS["W1"], **changes))


@pytest.mark.parametrize("key", workloads.WORKLOADS)
def test_every_row_is_checked_and_timed(key, capsys):
    if key == "fp8" and torch.__version__ < "2.13":
        pytest.skip("its rival takes no scales by row on the CPU")
    status, found = bench(key, *SMALL)
    printed, row = capsys.readouterr().out, found["rows"][key]
    assert status == 0, printed
    assert f"{row['microseconds']['evtc'] / row['microseconds']['bare']:.2f}" in printed
    assert 0 <= row["errors"]["evtc"] < 0.01 and f"{row['errors']['eager']:.2e}" in printed
    assert row["floor"]["flops"] > 0 and row["floor"]["bytes"] > 0


def test_a_run_writes_its_machine_and_a_chart():
    _, found = bench("W1", *SMALL, "--commit", "abc123", "--rivals", "bare,autotune")
    assert found["commit"] == "abc123" and found["versions"]["torch"] == torch.__version__
    assert found["rows"]["W1"]["floor"]["flops"] == 2 * 48 * 768 * 32
    assert found["rows"]["W1"]["floor"]["bytes"] == 2 * (48 * 32 + 768 * 32 + 768 + 48 * 768)
    assert {"W1: bias + tanh GELU", "evtc"} < set(labels(Path("evtc-bench.svg").read_text(encoding="utf-8")))


def test_without_matplotlib_only_the_chart_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, found = bench("W1", *SMALL)
    assert status == 0 and found["rows"]["W1"]["microseconds"] and not Path("evtc-bench.svg").exists()
    assert "pip install matplotlib" in capsys.readouterr().err
    assert main(["bench", "W1", *SMALL, "--chart", "asked.svg"]) == 1 and "needs matplotlib" in capsys.readouterr().err


def test_a_wrong_result_is_not_timed_and_the_other_rows_go_on(monkeypatch):
    with_w1(monkeypatch, make=lambda p: Forward(None, *p.operands(), truth=lambda got, x, weight: -got.double()))
    status, found = bench("W1", "W2", *SMALL)
    assert status == 1 and "AssertionError" in found["rows"]["W1"]["failures"]["evtc"]
    assert "evtc" not in found["rows"]["W1"]["microseconds"] and "evtc" in found["rows"]["W2"]["microseconds"]


def test_a_rival_that_is_wrong_or_raises_loses_only_its_place(monkeypatch, capsys):
    peers = {"cublaslt": lambda case: case.rival("bare"), "cublaslt 2": lambda case: 1 / 0}
    with_w1(monkeypatch, peers=peers)
    status, found = bench("W1", *SMALL, "--rivals", "bare,cublaslt")
    row = found["rows"]["W1"]
    assert status == 1 and set(row["microseconds"]) == {"evtc", "bare"} and set(row["failures"]) == set(peers)
    assert "| failed " in capsys.readouterr().out


def test_each_config_is_one_more_entrant():
    _, found = bench("W1", *SMALL, "--config", "portable", "--config", '{"tile_n": 128}')
    assert {'config="portable"', 'config={"tile_n": 128}'} < set(found["rows"]["W1"]["microseconds"])


def test_a_step_is_checked_in_runs_of_rows(monkeypatch):
    monkeypatch.setattr(training, "ORACLE_ROWS", 20)
    monkeypatch.setattr(training, "COMPARED_ROWS", 40)
    assert bench("T1", "T3", *SMALL)[0] == 0
    monkeypatch.setattr(
        training, "bias_gelu", lambda accum, bias: torch.nn.functional.gelu(accum + bias.detach()) + 0 * bias
    )
    assert bench("T1", *SMALL)[0] == 1


def test_costs(monkeypatch, capsys):
    monkeypatch.setattr(costs, "_first_call_in_new_process", lambda device, *_, **__: costs._first_call(device, False))
    status, found = bench("costs", *SMALL)
    printed = capsys.readouterr().out
    assert status == 0 and printed.count("first call") == 3 and "import evtc" in printed and "new M" in printed
    del found["costs"]["import_seconds"]  # stored results may lack it
    assert tables.costs(found).count("first call") == 3 and "import" not in tables.costs(found)


def test_the_sweep_covers_five_models_and_every_size_of_m():
    assert {layer.split()[0].split("-")[0] for layer, _ in SHAPES} == {"GPT", "BERT", "Llama", "Mixtral", "ViT"}
    ms = [m for _, (m, _, _) in SHAPES]
    assert len({shape for _, shape in SHAPES}) >= 40 and (min(ms), max(ms)) == (1, 65536)
    assert len({(bucket(m), n, k) for _, (m, n, k) in SHAPES}) == len(SHAPES)
    status, found = bench("S1", "S2", *SMALL, "--rivals", "eager,autotune")
    assert status == 0 and set(found["sweep"]["S2"]["microseconds"]) == {"evtc", "autotune", "eager"}


OWN = """
import torch, torch.nn.functional as F
def sums(accum, bias, scale=2.0):
    y = torch.tanh(accum + bias) * scale
    return y, y.sum(0)
def noisy(accum):
    return F.dropout(accum, 0.5)
def branchy(accum):
    return accum if accum.sum() > 0 else -accum
"""


@pytest.mark.parametrize("more", [[], ["--grad", "--weights", "2"], ["--call", "gemm", "--dtype", "fp32"]])
def test_a_users_function_is_checked_and_timed(more):
    Path("mine.py").write_text(OWN)
    status, found = bench("mine.py:sums", *SMALL, "--arg", "bias=N", *more)
    row = found["rows"]["mine.py:sums"]
    assert status == 0 and set(row["microseconds"]) == {"evtc", "bare", "eager"} and 0 < row["errors"]["evtc"] < 0.01


def test_a_users_function_that_cannot_be_checked_or_compiled_says_so(capsys):
    Path("mine.py").write_text(OWN)
    assert bench("mine.py:noisy", *SMALL)[0] == 0 and "not checked" in capsys.readouterr().err
    assert bench("mine.py:branchy", *SMALL)[0] == 1 and "mine.py:9" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["W99"], "there is no row W99"),
        (["W1", "--rivals", "bear"], "there is no rival bear"),
        (["W1", "--grad"], "--grad describes"),
        (["W1", "--config", "{"], "not valid JSON"),
        (["W1", "--config", "fast"], "cannot be 'fast'"),
        (["W1", "--json", "no/such/folder.json"], "No such file"),
        (["--from", "later.json"], "has format 2"),
        (["--from", "other.json"], "holds no results"),
    ],
)
def test_refusals(words, reason, capsys):
    Path("later.json").write_text('{"format": 2}')
    Path("other.json").write_text("[]")
    assert main(["bench", *words, *SMALL]) == 1 and reason in capsys.readouterr().err


def made_up(key, **times):
    return rows.outline((workloads.WORKLOADS | workloads.SWEEP)[key]) | {"microseconds": times}


def run_of(card="H200", **sections):
    return results.new({"card": card, "versions": {}, "commit": "abc", "date": "2026-01-01"}) | sections


def test_a_row_is_held_to_its_own_rival_and_shows_a_peers_best():
    row = made_up("T1-host", bare=100, eager=200, evtc=280, **{"quack 1": 170, "quack 2": 160})
    assert tables.times(run_of(rows={"T1-host": row})).endswith(
        "| 100 | 2.00 | 1.60 | **2.80** |  | 0.90 of eager, missed |"
    )
    assert tables.verdict(made_up("T1-host", eager=200, evtc=280, autotune=130)).endswith("met when autotuned")
    assert tables.verdict(made_up("T1-host", eager=200, evtc=130)) == "0.90 of eager"


def test_the_chart_and_the_summary_show_every_row_and_each_loss():
    found = run_of(
        rows={
            "W1": made_up("W1", bare=100, eager=200, evtc=90),
            "W9-skew": made_up("W9-skew", bare=100, eager=200, evtc=110, **{"quack 1": 120, "quack 2": 100}),
            "portable": made_up("portable", bare=100, evtc=175),
            "M1": made_up("M1", bare=100),
            "$mine$ <&>": made_up("W2", eager=100, evtc=50) | {"title": "$mine$ <&>"},
        }
    )
    svg = chart.draw(found)
    assert all(any(label.startswith(key) for label in labels(svg)) for key in found["rows"])
    assert {"0.45 of eager", "1.10 of quack", "1.75 of bare", "failed", "0.50 of eager"} < set(labels(svg))
    assert svg == chart.draw(found)
    assert tables.summary(found).endswith(
        "on 2 of 5 rows. It takes longer than quack on W9-skew (1.10); bare on portable (1.75)."
    )


def test_memory_is_held_to_its_bound():
    peaks = {"peak_bytes": {"evtc": (5e8, 1e8), "compile": (4e8, 1e8)}}
    text = tables.memory(run_of(rows={key: made_up(key, evtc=1, compile=1) | peaks for key in ("T1", "T3")}))
    assert "| 400 | 500 | compile, missed |" in text and "0.24 of the logits beside the gradients, of 0.25 |" in text


def test_the_sweep_is_summed_up():
    sweep = {
        "S1": made_up("S1", evtc=121, autotune=100, eager=242),
        "S2": made_up("S2", evtc=50, autotune=50, eager=100),
    }
    text = tables.sweep_summary(run_of(sweep=sweep))
    assert "| 1.100 | 1.21, at 1×2304×768 | 1.03 in the mean, missed; 1.10 at worst, missed on 1 |" in text
    assert text.endswith("| 1.00 at worst |")


def test_stored_runs_are_joined_and_written_into_a_page(capsys):
    results.save(run_of(rows={"W1": made_up("W1", bare=10, evtc=9), "W2": made_up("W2", bare=10, evtc=8)}), Path("a"))
    results.save(run_of(rows={"W2": made_up("W2", bare=10, evtc=7)}), Path("b"))
    results.save(run_of("A100"), Path("c"))
    Path("page.md").write_text("before\n<!-- bench: times -->\nold\n<!-- /bench -->\nafter\n")
    assert main(["bench", "--from", "a", "b", "--update", "page.md", "--json", "both.json"]) == 0
    page = Path("page.md").read_text()
    assert "**0.90**" in page and "**0.70**" in page and "old" not in page and page.endswith("-->\nafter\n")
    assert list(json.loads(Path("both.json").read_text())["rows"]) == ["W1", "W2"]
    assert main(["bench", "--from", "a", "c"]) == 1 and "measured on A100" in capsys.readouterr().err


def test_a_block_takes_the_rows_that_it_names_and_only_their_rivals():
    times = {"W1": {"eager": 20}, "W10": {"quack": 12}, "A3": {"flash_attn": 8}}
    found = run_of(rows={key: made_up(key, bare=10, evtc=9, **rival) for key, rival in times.items()})
    Path("page.md").write_text("<!-- bench: times:W1,A* -->\n<!-- /bench -->\n")
    page = tables.updated(Path("page.md"), found)
    assert "| W1 |" in page and "| A3 |" in page and "FlashAttention-4" in page and "quack" not in page


def test_models_are_summed_up_over_compile():
    row = {"microseconds": {"compile": 4000, "evtc": 3000}, "host_microseconds": {"compile": 10, "evtc": 11}}
    text = tables.models_summary(run_of(models={"mine": row | {"peak_bytes": {}}}))
    assert text.endswith("| mine | 4.00 |  | 0.75 | 1.10 |  |")


def test_a_block_with_no_end_does_not_swallow_the_page(capsys):
    results.save(run_of(), Path("a"))
    Path("page.md").write_text(text := "<!-- bench: times -->\nprose\n<!-- bench: costs -->\n<!-- /bench -->\n")
    assert main(["bench", "--from", "a", "--update", "page.md"]) == 1 and "has no end" in capsys.readouterr().err
    assert Path("page.md").read_text() == text


@pytest.mark.cuda
def test_a_peak_counts_the_gradients_every_time():
    x = torch.randn(2**20, device="cuda", requires_grad=True)
    found = {race.peak_bytes(lambda: torch.autograd.grad(x.sin().sum(), x)) for _ in range(10)}
    assert len(found) == 1 and found.pop()[1] == x.nbytes


def test_the_docs_agree_with_the_committed_run():
    found = results.load([ROOT / "docs/speed.json"])
    pages = [page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "<!-- bench: " in page.read_text()]
    assert ROOT / "docs/speed.md" in pages
    for page in pages:
        own = page.with_suffix(".json")
        assert tables.updated(page, results.load([own]) if own.exists() else found) == page.read_text(), page
    speed = (ROOT / "docs/speed.md").read_text()
    assert all(f"| {key} | {row['title']} |" in speed for key, row in found["rows"].items())
    # Versions of matplotlib write the same chart differently.
    for run in ROOT.glob("docs/*.json"):
        drawn = run.with_suffix(".svg").read_text(encoding="utf-8")
        assert sorted(labels(chart.draw(results.load([run])))) == sorted(labels(drawn)), run


@pytest.mark.slow
def test_warming_up_names_the_rivals_that_fail_or_are_late():
    selection, field = workloads.Selection(("W4",), (8, 64, 32)), rows.Field(["quack"])
    failures = warmup.warm_up(selection, field, "cpu", 0)["W4"]
    assert len(failures) == 4 and set(failures.values()) == {"it was not compiled in the time allowed"}
    failures = warmup.warm_up(workloads.Selection(("T3",), (8, 64, 32)), field, "cpu", 60)["T3"]
    assert list(failures) == ["quack"] and "Error" in failures["quack"]
