"""Programs that evtc 0.1.0 exported keep running. `released.json` has their calls' text, and is never made again."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import evtc
from evtc.operators.loss.sizes import Problem
from tests.pytorch.common import step


def gated(accum, bias, scale):
    gate, up = (accum + bias).chunk(2, -1)
    return F.dropout(F.silu(gate) * up, 0.25) * scale, gate.logsumexp(-1)


def biased(accum, bias):
    return F.gelu(accum + bias)


def loss(x, weight, target, bias):
    return evtc.linear_cross_entropy(x, weight, target, linear_bias=bias, label_smoothing=0.1, ignore_index=2)


# Each call takes the op's tensors, in order. A tuple is a shape, and a list holds integers.
CALLS = {
    "linear": (lambda x, v, w, bias: evtc.linear(x, (v, w), gated, bias, 0.5), [(9, 8), (6, 8), (6, 8), (12,)]),
    "options": (lambda a, b: evtc.Gemm(F.silu, config={"tile_n": 128}, recompute=True)(a, b), [(2, 9, 8), (8, 5)]),
    "mlp": (lambda x, v, w, bias: evtc.mlp(x, v, w, biased, bias, then=F.relu), [(9, 8), (6, 8), (5, 6), (6,)]),
    "loss": (loss, [(5, 8), (7, 8), [6, 2, 0, 3, 3], (7,)]),
    "lists": (lambda a, b, c, d: evtc.grouped_gemm([a, b], [c, d], F.gelu), [(9, 8), (3, 4), (8, 5), (4, 6)]),
    "ragged": (
        lambda a, b, offs, bias: evtc.grouped_gemm(a, b, biased, evtc.per_group(bias), offs=offs),
        [(9, 8), (3, 8, 5), [2, 2, 8], (3, 5)],
    ),
}


def tensors_of(name):
    return [torch.randn(x, requires_grad=True) if isinstance(x, tuple) else torch.tensor(x) for x in CALLS[name][1]]


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_call_gives_todays_results_and_gradients(name, monkeypatch):
    monkeypatch.setattr(Problem, "rows_with_gradients", lambda *args: 2)  # today's loss takes a form that 0.1.0 lacked
    program, numbers = json.loads(Path(__file__).with_name("released.json").read_text())[name]
    tensors = tensors_of(name)
    got = step(lambda *tensors: torch.ops.evtc.call(program, numbers, tensors, [], []), tensors)
    assert_close(tree_leaves(got), tree_leaves(step(CALLS[name][0], tensors)))
