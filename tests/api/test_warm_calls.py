"""A warm call takes a short cut to its plan, which must notice whatever a signature would."""

import pytest
import torch

import evtc
from tests.support import check, operands, randn

CHANGES = {
    "strides": lambda x: x.mT.contiguous().mT,
    "shape": lambda x: x[:1],
    "dtype": lambda x: x.float(),
    "alignment": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "sign": torch._neg_view,
}


def add(accum, residual):
    return accum + residual


def warm(device):
    plan, inputs = evtc.Gemm(add), (*operands(72, 40, 24, device), randn(72, 40, device=device))
    for _ in range(3):
        plan(*inputs)
    return plan, *inputs


@pytest.mark.parametrize("change", CHANGES)
def test_another_argument(change, device):
    plan, a, b, residual = warm(device)
    for given in [CHANGES[change](residual)] * 3 + [residual]:
        check(add, a, b, given, via=plan)


def test_gradients_and_freed_memory(device):
    plan, a, b, residual = warm(device)
    residual.requires_grad_()
    for enabled in (True, True, True, False, False, False, True):
        with torch.set_grad_enabled(enabled):
            assert plan(a, b, residual).requires_grad == enabled
    residual.untyped_storage().resize_(0)
    with pytest.raises(evtc.OperandError, match="no memory"):
        plan(a, b, residual)
