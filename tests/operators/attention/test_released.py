"""Attention that evtc 0.1.0 exported keeps running. `released.json` has its calls' text, and is never made again."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import evtc
from tests.pytorch.common import step


def thinned(scores, slopes, cap):
    scores = cap * torch.tanh(scores / cap) - slopes[:, None, None] * (evtc.rows(scores) - evtc.cols(scores))
    return scores.masked_fill(torch.rand_like(scores) < 0.25, -math.inf)


def turned(q, k, v, slopes):
    """The op takes and gives a tensor whose rows lie first with that axis first."""
    q, v, options = q.transpose(1, 2), v.transpose(1, 2), {"is_causal": True, "q_offset": 2, "return_lse": True}
    out, lse = evtc.Attention(thinned, precise=True)(q, k, v, slopes, 3.0, scale=0.4, **options)
    return out.transpose(1, 2), lse


CALLS = {
    "plain": (evtc.attention, [(3, 9, 8), (3, 7, 8), (3, 7, 5)]),
    "turned": (turned, [(2, 9, 4, 8), (2, 2, 11, 8), (2, 11, 2, 8), (4,)]),
}


def stored(name):
    program, numbers = json.loads(Path(__file__).with_name("released.json").read_text())[name]
    return lambda *tensors: torch.ops.evtc.call(program, numbers, tensors, [], [])


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_call_gives_todays_results_and_gradients(name):
    call, shapes = CALLS[name]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_close(tree_leaves(step(stored(name), tensors)), tree_leaves(step(call, tensors)))


def test_a_stored_call_refuses_other_tensors():
    q = torch.randn(3, 9, 8)
    with pytest.raises(evtc.OperandError, match=r"traced for torch\.float32"):
        stored("plain")(*[q.bfloat16()] * 3)
    with pytest.raises(evtc.OperandError, match="one length"):
        stored("plain")(q, q, q[:, 1:])
