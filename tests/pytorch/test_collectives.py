"""A collective's pending result is a tensor like any other. `ranks` has it come from a second process."""

from functools import partial

import pytest
import torch
from torch.distributed import _functional_collectives as collectives
from torch.testing import assert_close

import evtc
from tests.operators.loss.common import forwards, problem  # noqa: F401
from tests.pytorch.kinds import KINDS, K, M, N, add, bend, results


@pytest.fixture(autouse=True)
def arrivals(monkeypatch):
    """Stands in for a process group: a result's memory holds its values only once it has been waited for."""
    values = {}

    def wait(tensor):
        if arrival := values.pop(tensor.untyped_storage().data_ptr(), None):
            arrival[0].data.copy_(arrival[1])
        return tensor

    monkeypatch.setattr(collectives, "wait_tensor", wait)
    monkeypatch.setattr(Pending, "values", values, raising=False)


def pending(x):
    memory = torch.full_like(x, float("nan") if x.is_floating_point() else 0, requires_grad=False)
    Pending.values[memory.untyped_storage().data_ptr()] = memory, x.detach()
    return collectives.AsyncCollectiveTensor(memory)


class Pending(torch.autograd.Function):
    """As from a `RowwiseParallel` layer: the wrapper has the history, and the tensor within has none."""

    @staticmethod
    def forward(ctx, x):
        return pending(x)

    @staticmethod
    def backward(ctx, g):
        return g * 1


@pytest.mark.parametrize("name", KINDS)
def test_each_tensor_in_turn(name, device):
    kind = KINDS[name]

    def fused(chosen, *tensors):
        return kind.fused(bend, *(Pending.apply(x) if i in chosen else x for i, x in enumerate(tensors)))

    tensors = kind.tensors(device)
    want, every = results(partial(kind.stock, bend), tensors), range(len(tensors))
    for chosen in [every, *([i] for i in every), (), every]:
        assert_close(results(partial(fused, chosen), tensors), want)


@pytest.mark.parametrize("name", KINDS)
def test_compiled(name, monkeypatch):
    """A compiled graph holds the real op that waits, so here the values are there already."""
    monkeypatch.undo()
    monkeypatch.setitem(globals(), "pending", lambda x: collectives.AsyncCollectiveTensor(x.detach()))
    kind = KINDS[name]
    call = torch.compile(lambda *given: kind.fused(bend, *given), backend="eager", fullgraph=True)
    tensors = kind.tensors("cpu")
    found = results(lambda *given: call(*map(Pending.apply, given)), tensors)
    assert_close(found, results(partial(kind.stock, bend), tensors))
    with torch.no_grad():  # PyTorch 2.13's AOTAutograd gives such an input no gradient, in any function
        call = torch.compile(lambda *given: kind.fused(bend, *given), backend="aot_eager", fullgraph=True)
        assert_close(call(*map(pending, tensors)), found[0])


@pytest.mark.parametrize("fn", [add, bend])
@pytest.mark.parametrize("name", KINDS)
def test_as_a_gradient(name, fn, device):
    kind = KINDS[name]
    tensors = kind.tensors(device)
    g = torch.randn_like(kind.stock(fn, *tensors))
    assert_close(results(partial(kind.fused, fn), tensors, pending(g)), results(partial(kind.stock, fn), tensors, g))


def test_a_kernel_reads_and_writes_one(device):
    x, w, total = (torch.randn(shape, device=device).bfloat16() for shape in [(M, K), (N, K), (M, N)])
    want = evtc.linear(x, w, add, total)
    for _ in range(2):
        late = pending(total)
        assert torch.equal(evtc.linear(pending(x), w, lambda y: y + late), want)  # noqa: B023
        out = pending(total)
        evtc.linear(x, w, add, out, out=out)
        assert torch.equal(out, want) and out._version > 0


@pytest.mark.parametrize("chunked", [False, True])
def test_the_kernels_of_the_loss(chunked, device, request):
    def loss(x, weight, target):
        return evtc.linear_cross_entropy(x, weight, target)

    if chunked:
        request.getfixturevalue("forwards")
    x, weight, target = problem(device)[:3]
    tensors = x.requires_grad_(), weight.requires_grad_(), target
    found = results(lambda *given: loss(*map(Pending.apply, given)), tensors)
    assert_close(found, results(loss, tensors), rtol=0, atol=0)


def test_it_is_saved_as_it_is_and_a_later_write_is_noticed(device):
    x, w = (torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in [(M, K), (N, K)])
    late = Pending.apply(x)
    y = evtc.linear(late, w)
    assert y.grad_fn.saved_tensors[0].data_ptr() == late.elem.data_ptr()
    late.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_warm_call_is_not_planned_again(monkeypatch):
    plan, x, w = evtc.Linear(torch.relu), torch.randn(M, K), torch.randn(N, K)
    want = plan(x, w)
    monkeypatch.setattr("evtc.api.planner.parse", None)
    assert torch.equal(plan(pending(x), w), want)
