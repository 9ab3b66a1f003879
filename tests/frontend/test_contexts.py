"""`torch.no_grad` and `torch.autocast` inside a function, and as its decorators."""

import threading

import pytest
import torch
from torch.testing import assert_close

import evtc
from tests.frontend.common import K, M, N, parsed
from tests.support import operands

WEIGHT, LOCK = torch.linspace(1, 2, N, requires_grad=True), threading.Lock()


@torch.no_grad()
def peak(x):
    return x.abs().amax(-1, keepdim=True)


def with_a_block(x):
    with torch.no_grad(), torch.profiler.record_function("scale"):
        scale = x.abs() * WEIGHT
        with torch.no_grad():
            scale += 1 + torch.is_grad_enabled()
        same = x.float()
    return x / scale * WEIGHT + same


def with_a_helper(x):
    return x / peak(x) * WEIGHT


def returns_from_a_block(x):
    def rounded(y):
        with torch.no_grad():
            return y.exp() - y

    return (x + rounded(x)) * WEIGHT


@pytest.mark.parametrize("fn", [with_a_block, with_a_helper, returns_from_a_block])
def test_gradients_are_eagers(fn, either):
    a, b = (x.requires_grad_() for x in operands(M, N, K, "cpu", torch.float64))
    got, want = evtc.gemm(a, b, either(fn)), fn(a @ b)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), (a, b, WEIGHT)) for y in (got, want)))


@torch.no_grad()
def momentum(accum, beta, state):
    D = beta * state + accum
    return D


@pytest.mark.parametrize("compiled", [False, True])
def test_a_decorated_epilogue(compiled, ab):
    def step(a, b, state):
        return evtc.gemm(a, b, momentum, 0.9, state)

    (a, b), run = ab, torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    state = torch.randn(M, N, device=a.device)
    got = run(a.requires_grad_(), b, state)
    assert not got.requires_grad
    assert_close(got, momentum(a @ b, 0.9, state))


def test_a_decorated_epilogue_is_traced_by_name():
    spec = evtc.TensorSpec((M, N), torch.float32)
    traced = evtc.trace(momentum, {"accum": spec, "beta": 0.9, "state": spec, "D": torch.empty(M, N).half()})
    assert traced.outputs["D"].dtype == torch.float16


@torch.autocast("cpu", enabled=False)
def narrow_product(x):
    return x.prod(-1)


def products(x):
    with torch.autocast(x.device.type, enabled=False):
        off = x.prod(-1)
    with torch.autocast("cpu", torch.bfloat16):
        on = x.prod(-1)
    return off, on, narrow_product(x), x.prod(-1)


@pytest.mark.parametrize("enabled", [False, True])
def test_autocast_gives_eagers_dtypes(enabled, either):
    a, b = operands(M, N, K, "cpu")
    with torch.autocast("cpu", enabled=enabled):
        assert [y.dtype for y in evtc.gemm(a, b, either(products))] == [y.dtype for y in products(a @ b)]


def changes_an_outer_tensor(x):
    with torch.no_grad():
        x += 1
    return x


def locks(x):
    with LOCK:
        return x


@pytest.mark.parametrize(("fn", "words"), [(changes_an_outer_tensor, "out of place"), (locks, "cannot be entered")])
def test_refusals(fn, words, either):
    with pytest.raises(evtc.EpilogueError, match=words):
        parsed(either(fn))
