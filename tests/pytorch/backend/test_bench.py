"""`evtc bench` on models."""

import functools
import json
from pathlib import Path

import pytest

from evtc.tools.bench import models, race, tables
from evtc.tools.cli import main
from tests.pytorch.backend.common import QuickInductor

OWN = """
import torch

def model():
    return torch.nn.Sequential(torch.nn.Linear(12, 20), torch.nn.GELU()), torch.randn(5, 12)

class Pooled(torch.nn.ModuleDict):
    def forward(self, x):
        return (y := self.body(x)), self.pooler(y)

def pooled():
    return Pooled({"body": torch.nn.Linear(12, 20), "pooler": torch.nn.Linear(20, 3)}), torch.randn(5, 12)

def bare():
    return torch.nn.Linear(12, 20)
"""


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path, quick):
    monkeypatch.setattr(race, "ROUNDS", 1)
    monkeypatch.setitem(models._BACKENDS, "compile", "aot_eager")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own.py").write_text(OWN)


def bench(*words):
    status = main(["bench", *words, "--device", "cpu"])
    return status, json.loads(Path("evtc-bench.json").read_text())["models"]


def test_ones_own_model(capsys):
    status, found = bench("own.py:model", "--rivals", "eager,compile")
    row, printed = found["own.py:model, by blocks"], capsys.readouterr()
    assert status == 0 and list(row["microseconds"]) == ["eager", "compile", "evtc"] and row["errors"]["evtc"] < 1e-6
    assert f"{row['microseconds']['evtc'] / row['microseconds']['compile']:.2f}" in printed.out
    assert "fused 0 of 1 products" in printed.err


def test_ways_of_running_one_model_join_and_are_all_drawn():
    for name, words in {"blocks": [], "whole": ["--whole"], "inference": ["--inference"]}.items():
        main(["bench", "own.py:model", *words, "--device", "cpu", "--rivals", "eager,compile", "--json", name])
    assert main(["bench", "--from", "blocks", "whole", "inference", "--json", "all"]) == 0
    keys = [f"own.py:model, {way}" for way in ("by blocks", "whole", "by blocks, inference")]
    assert list(json.loads(Path("all").read_text())["models"]) == keys
    assert all(f">{key}<" in Path("all.svg").read_text() for key in keys)


def test_a_whole_model_is_held_to_compile_by_blocks():
    times = {
        "llama, whole": {"compile": 60e3, "evtc": 48e3},
        "llama, by blocks": {"compile": 50e3, "evtc": 40e3},
        "qwen3, whole": {"evtc": 25e3},
    }
    table = tables.whole_models({"models": {key: {"microseconds": each} for key, each in times.items()}})
    assert table.splitlines()[2:] == ["| llama | 48.00 | 50.00 | 0.96 | 0.94, missed |"]


def test_a_parameter_that_only_a_second_result_needs():
    status, found = bench("own.py:pooled", "--whole", "--rivals", "compile")
    assert status == 0 and list(found["own.py:pooled, whole"]["microseconds"]) == ["compile", "evtc"]


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(QuickInductor, "__call__", lambda self, graph, _: lambda *xs: [y * 1.001 for y in graph(*xs)])
    status, found = bench("own.py:model", "--inference")
    assert status == 1 and list(found["own.py:model, by blocks, inference"]["microseconds"]) == ["eager"]
    assert "evtc FAILED: AssertionError: its error is 1.00e-03" in capsys.readouterr().out


def test_a_stock_model_is_compiled_block_by_block(monkeypatch, reports):
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 53}
    monkeypatch.setattr(models, "MODELS", {"gpt2": functools.partial(models._stock, "gpt2", sizes, (2, 7))})
    status, found = bench("models")
    assert status == 0 and 1e-4 < found["gpt2, by blocks"]["errors"]["evtc"] < 0.05
    assert [report.partition(",")[0] for report in reports()] == ["fused 0 of 4 products"]


@pytest.mark.parametrize(
    ("words", "said"), [(["own.py:bare"], "must return a module"), (["W1", "--whole"], "no model")]
)
def test_what_is_refused(words, said, capsys):
    assert main(["bench", *words, "--device", "cpu"]) and said in capsys.readouterr().err
