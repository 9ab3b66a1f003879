"""What a first call would refuse in a run-time number, a later call refuses too."""

import contextvars

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests.support import check, operands


@pytest.mark.parametrize("wide", [2**63, -(2**63) - 1, 2**64 + 5, 10**5000], ids=["above", "below", "wraps", "long"])
def test_an_int_past_64_bits(wide, device):
    def fn(x, k):
        return x.long() + k

    a, b = operands(5, 19, 16, device, torch.int8)
    plan = evtc.Gemm(fn)
    with pytest.raises(evtc.EpilogueError, match="fit in 64 bits"):
        plan(a, b, wide)
    for fits in (2**63 - 1, -(2**63)):
        check(fn, a, b, fits, via=plan)
    with pytest.raises(evtc.OperandError, match=r"`k` = .*fit in 64 bits"):
        plan(a, b, wide)


def test_a_wide_int_that_meets_no_integer_tensor(ab):
    def fn(x, k):
        return x * k if k else x, x.long().sign() + k % 7

    for k in (3, 2**63, 2**64 - 1):
        check(fn, *ab, k)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: F.hardtanh(x, -s),
        lambda x, s: F.softshrink(x, s),
        lambda x, s: F.huber_loss(x, x * 0, "none", s),
    ],
)
def test_an_ops_conditions_hold_on_every_call(fn, ab):
    plan = evtc.Gemm(fn)
    for s in (0.5, 0.75):
        check(fn, *ab, s, via=plan)
    with pytest.raises(evtc.EpilogueError, match=r"must be|cannot be"):
        plan(*ab, -2.0)


def test_a_context_variable_is_read_on_each_call(ab, either):
    scale, shift = contextvars.ContextVar("scale", default=2.0), contextvars.ContextVar("shift")
    fn = either(lambda x: x * scale.get() + shift.get(1.0))
    product = ab[0] @ ab[1]
    assert_close(evtc.gemm(*ab, fn), product * 2 + 1)
    scale.set(3.0)
    assert_close(evtc.gemm(*ab, fn), product * 3 + 1)
    shift.set(product)
    assert_close(evtc.gemm(*ab, fn), product * 4)
