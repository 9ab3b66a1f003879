"""`evtc fit`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from evtc.backends.cuda import cost
from evtc.backends.cuda.machine import Costs, Machine
from evtc.tools import fit
from evtc.tools.cli import main

STORED = json.loads((Path(__file__).parents[2] / "docs/fit/h200.json").read_bytes())
MACHINE = Machine("sm_90a", 132, False)


def test_it_finds_the_constant_that_made_the_times(monkeypatch):
    monkeypatch.setattr(fit, "_ITERATIONS", 3)
    true = replace(MACHINE, costs=Costs(line=3.0))
    products = [fit.Product.of(each) for each in STORED["products"][2::17]]
    for each in products:
        each.times.update({x: cost.cycles(x, each.works[x.swap], true) / 1700 for x in each.times})
    found = replace(MACHINE, costs=fit.fit(products, MACHINE))

    def spread(machine):
        return max(max(errors) - min(errors) for each in products if (errors := each.errors(machine)))

    assert abs(math.log(found.costs.line / 3.0)) < 0.2 and spread(found) < spread(MACHINE) / 3


def test_stored_times_are_fitted_without_a_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fit, "_ITERATIONS", 1)
    path = tmp_path / "times.json"
    path.write_text(json.dumps(STORED | {"products": STORED["products"][:3]}))
    assert main(["fit", "--from", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "1 products held out" in printed and all(f"    {name}: float = " in printed for name in Costs._fields)
    path.write_text("[]")
    assert main(["fit", "--from", str(path)]) == 1 and "does not hold times" in capsys.readouterr().err


@pytest.mark.cuda
def test_it_measures(tmp_path, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(fit, "problems", lambda: [("S1", (300, 768, 768)), ("W4", (2000, 512, 256))])
    monkeypatch.setattr(fit, "_TILINGS", 2)
    assert main(["fit", "--json", str(path := tmp_path / "times.json")]) == 0
    assert all(time > 0 for each in json.loads(path.read_bytes())["products"] for _, time in each["times"])
