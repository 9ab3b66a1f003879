"""The backward computes each score again, and must get the forward's bits."""

import re
from functools import partial

import pytest
import torch

import evtc
from evtc.backends.cuda.scores import ScoreWriter
from evtc.compiler import cuda
from tests.gradients import frozen, gradients_of, leaves_like
from tests.operators.attention.common import eager, qkv


def divided(scores, mask, heat, bias):
    return (scores.float() + mask) / heat


def multiplied(scores, mask, heat, bias):
    return bias - (scores.float() + mask) * heat


def shared(scores, mask, heat, bias):
    """Only the backward uses the product twice."""
    return (scores.float() + mask) * heat * heat + bias


def inputs(device, trains_heat):
    """Every other row is wholly masked. Each has its own heat, since most quotients round alike in any kernel."""
    mask = frozen(torch.zeros(70, 1, device=device))
    mask[::2] = -1e9
    heat, bias = 0.5 + torch.rand(3, 70, 1, device=device), frozen(1000 * torch.rand(3, 70, 1, device=device))
    return [*qkv(device, 70, 90), mask, heat if trains_heat else frozen(heat), bias]


# A float32 result, of the forward or of the backward, has that kernel alone do without approximations.
CASES = [(divided, False, True), (divided, True, False), (multiplied, False, False), (shared, True, False)]


@pytest.mark.parametrize(("fn", "trains_heat", "lse"), CASES)
def test_a_wholly_masked_row_gets_eagers_gradients(fn, trains_heat, lse, device):
    def call(attention, q, k, v, *args):
        result = attention(q, k, v, fn, *args, return_lse=lse)
        return result[0] if lse else result

    given, weights = inputs(device, trains_heat), []
    got = gradients_of(partial(call, evtc.attention), leaves_like(given), weights)
    want = gradients_of(partial(call, eager), leaves_like(given, torch.float32), weights)  # float64 sees through -1e9
    for x, y in zip([*got[0], *got[1][:3]], [*want[0], *want[1][:3]], strict=True):
        assert (x - y).norm() < 0.01 * y.norm()


@pytest.mark.parametrize(("fn", "trains_heat", "lse"), CASES)
def test_every_kernel_spells_the_score_alike(fn, trains_heat, lse, monkeypatch):
    spellings = []

    def spelled(name, lines):
        """A variable's expression, down to the loads and numbers, which lose their names."""
        if name not in lines:
            return "x"
        return re.sub(r"(?<![\w:.])[a-z_][\w.]*(\[\w+\])*(?![\w(:<.])", lambda m: spelled(m[0], lines), lines[name])

    def write(self, unroll, original=ScoreWriter.write):
        source = original(self, unroll)
        lines = dict(re.findall(r"float (\w+) = (.*?);", "\n".join(source)))
        spellings.append(spelled(self.text[self.score], lines))
        return source

    monkeypatch.setattr(ScoreWriter, "write", write)
    q, k, v, *args = leaves_like(inputs("meta", trains_heat))
    with cuda.drafting():
        for config in (None, {"pingpong": False}):  # with no turns, dq has a sweep of its own
            count = len(spellings)
            evtc.Attention(fn, arch="sm_90a", config=config).compile(q, k, v, *args, return_lse=lse)
    assert len(spellings) - count >= 3 and len(set(spellings)) == 1 and "fmaf(" in spellings[0]
