"""Under `mode="max-autotune"` each region races Inductor. On the CPU the entrants run, and their times are made up."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from evtc.pytorch import backend, gain, measure
from tests.pytorch.backend.common import Around, Block, assert_like_eager, counts, mlp, rows

pytestmark = pytest.mark.timeout(400)
TUNED = {"backend": backend.backend, "mode": "max-autotune"}


class Card:
    """`races` has the ops that each entrant ran."""

    def __init__(self):
        self.times, self.races = [1.0, 2.0], []

    def race(self, calls, rounds):
        self.races.append([])
        for call in calls:
            with profile(record_shapes=True) as profiler:
                call()
            self.races[-1].append([(x.name(), x.dtypes()) for x in profiler.profiler.kineto_results.events()])
        return self.times


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(gain, "is_tuned", lambda device: True)
    monkeypatch.setattr(gain, "veto", lambda *args: "")
    monkeypatch.setattr(measure, "Card", lambda *args: card)
    return card


def products(ops):
    return [dtypes[0] for name, dtypes in ops if name in ("aten::mm", "aten::addmm")]


def test_the_faster_is_taken_though_the_estimate_is_against_it(card, quick, reports):
    assert_like_eager(model := Around(mlp), rows(), compiled=torch.compile(model, **TUNED))
    ((ours, theirs),) = card.races
    assert {"evtc::forward", "evtc::backward"} <= {name for name, _ in ours}
    assert len(products(theirs)) == 6 and not any("evtc" in name for name, _ in theirs)
    assert counts(reports) == (2, 0)


def test_the_slower_is_left(card, quick, reports):
    card.times = [30.0, 20.0]
    assert_like_eager(model := Around(mlp), rows(), compiled=torch.compile(model, **TUNED))
    assert counts(reports) == (0, 2) and "took 30 µs, and 20 under Inductor" in reports()[0]


@pytest.mark.parametrize(("mode", "fused"), [("max-autotune", 2), ("max-autotune-no-cudagraphs", 0)])
def test_the_host_counts_unless_cuda_graphs_replace_it(mode, fused, card, quick, reports, monkeypatch):
    monkeypatch.setattr(measure, "host_microseconds", lambda call, times=[40.0, 50.0]: times.pop())
    torch.compile(Around(mlp), backend=backend.backend, mode=mode)(rows())
    assert counts(reports)[0] == fused


def test_like_layers_race_once_and_fix_no_size(card, quick, reports):
    compiled = torch.compile(model := nn.Sequential(Block(), Block(), Block()), dynamic=True, **TUNED)
    for shape in (3, 5), (2, 9):
        assert_like_eager(model, rows(*shape), compiled=compiled)
    assert set(reports()) == {"fused 15 of 15 products, in 4 regions"} and len(card.races) == 3 * len(reports())


def test_inference_under_autocast_draws_none_of_the_users_numbers(card, quick):
    def function(first, second, x):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            return mlp(first, second, x)

    model, x, state = Around(function), rows(), torch.get_rng_state()
    torch.compile(model, **TUNED)(x)
    assert products(card.races[0][1]) == ["c10::BFloat16"] * 2 and torch.get_rng_state().equal(state)


def test_a_checkpoint_around_it_sees_nothing_of_the_race(card, quick, reports):
    compiled = torch.compile(model := Around(mlp), **TUNED)
    assert_like_eager(model, rows(), compiled=lambda x: checkpoint(compiled, x, use_reentrant=False))
    assert counts(reports) == (2, 0)


def test_an_update_of_what_another_op_made(card, quick, reports):
    model = Around(lambda first, second, x: x.cumsum(-1).add_(second(first(x).relu_())))
    assert_like_eager(model, rows(), compiled=torch.compile(model, **TUNED))
    assert counts(reports) == (2, 0) and len(card.races) == 1


def test_a_region_with_indices_is_never_run_on_random_data(card, quick, reports):
    weight, target = torch.randn(20, 12, requires_grad=True), torch.randint(20, (15,))
    torch.compile(lambda x: F.cross_entropy(x @ weight.T, target), **TUNED)(rows(15))
    assert not card.races and "would gain too little" in reports()[0]


def test_through_inductor_itself(card, reports):
    model = Around(lambda first, second, x: second(first(x)))
    assert_like_eager(model, rows(), compiled=torch.compile(model, **TUNED))
    assert counts(reports) == (2, 0) and len(products(card.races[0][1])) >= 4


@pytest.mark.cuda
def test_on_hopper_each_region_is_judged_by_its_time(reports):
    model = Around(mlp)
    model.first, model.second = nn.Linear(256, 1024), nn.Linear(1024, 256)
    x = torch.randn(4096, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    compiled = torch.compile(model.cuda().bfloat16(), backend=backend.backend, mode="max-autotune-no-cudagraphs")
    assert_like_eager(model, x, compiled=compiled, tolerance=3e-2)
    has_raced = counts(reports) == (2, 0) or "under Inductor" in reports()[0]
    assert has_raced == gain.is_tuned(x.device), reports()
