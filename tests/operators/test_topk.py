"""`topk` in a function."""

import pytest
import torch
from torch.testing import assert_close

import evtc
from tests.gradients import check_gradients
from tests.support import operands, poisoned, said


@evtc.fuse
def top(x, k, dim, largest):
    return tuple(x.topk(k, dim, largest))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_it_is_sorted_with_ties_and_special_values(dtype, device):
    x = (torch.randn(3, 45, 77, device=device) * 4).round().to(dtype)
    if dtype.is_floating_point:
        x[0, :, 5], x[0, ::2, 70], x[1, :, :70], x[2, :, 9] = torch.nan, torch.inf, -torch.inf, -0.0
    for k, dim, largest in [(8, -1, True), (45, 1, False), (1, 0, True), (0, 2, True), (77, 2, True)]:
        with poisoned():
            values, indices = top(x, k, dim, largest)
        assert_close(values, x.topk(k, dim, largest).values, rtol=0, atol=0, equal_nan=True)
        assert_close(x.gather(dim, indices), values, rtol=0, atol=0, equal_nan=True)
        assert indices.sort(dim).values.diff(dim=dim).all()


@pytest.mark.parametrize("k", [3, 20])
def test_a_router_and_its_gradient(k, device):
    def router(logits):
        weights, experts = torch.topk(logits.softmax(-1), k=k)
        return weights / weights.sum(-1, keepdim=True), experts

    check_gradients(router, *operands(67, 40, 24, device, torch.float32))


def test_a_short_row_takes_one_kernel():
    x = torch.empty(100, 128, dtype=torch.bfloat16, device="meta")
    (kernel,) = evtc.fuse(lambda x: tuple(x.topk(8)), arch="sm_80").compile(x).kernels
    assert "top_k" in kernel.name and not kernel.spill_bytes


def test_refusals():
    a, b = operands(5, 6, 8, "cpu")
    with pytest.raises(evtc.EpilogueError, match=said("cannot take 7 of a dimension's 6")):
        evtc.gemm(a, b, lambda y: y.topk(7))
    with pytest.raises(evtc.EpilogueError, match=said("cannot be in a ragged call")):
        evtc.grouped_gemm(a, b[None], lambda y: y.topk(2), offs=torch.tensor([5]))
