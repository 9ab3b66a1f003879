"""Grouped calls inside `evtc.fuse` or an epilogue mean what they do on their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests.api.grouped.common import SIZES, by_rows, ends, ragged_operands
from tests.api.grouped.test_pytorch import leaves
from tests.api.grouped.test_ragged import routed, routed_arguments, shifted, swiglu
from tests.gradients import check_against
from tests.pytorch.common import assert_same, compiled, step
from tests.support import randn, said


def experts(x, w1, w2, offs, gate):
    hidden = evtc.grouped_gemm(x * 0.5, w1.mT, swiglu, offs=offs)
    return x + evtc.grouped_gemm(hidden, w2.mT, lambda y, gate: y * gate[:, None], gate.sigmoid(), offs=offs)


def experts_inputs(device, dtype, sizes=SIZES):
    x, w1, offs = ragged_operands(sizes, 48, 64, device, dtype, spare=3, layout="c")
    w2, gate = randn(len(sizes), 64, 24, device=device, dtype=dtype, scale=0.2), x[:, 0].clone()
    return x, w1.mT, w2, offs, gate


def test_two_layers_of_experts(device):
    def stock(x, w1, w2, offs, gate):
        hidden = by_rows(swiglu, x * 0.5, w1.mT, offs, (), "")
        return x + by_rows(torch.mul, hidden, w2.mT, offs, [gate.sigmoid()[:, None]], "r")

    check_against(evtc.fuse(experts), stock, *experts_inputs(device, torch.bfloat16))


def marked(a, b, offs, bias, weight, scale, residual, factor):
    doubled = scale * factor

    def fn(accum, bias, weight, residual):
        return {"y": routed(accum, bias, weight, doubled, residual) * factor, "mean": weight.mean(0) / len(accum)}

    return evtc.grouped_gemm(a, b, fn, evtc.per_group(bias), evtc.per_row(weight), residual=residual, offs=offs)


@pytest.mark.parametrize("sizes", [(5, 30, 1), (1,)])
def test_every_kind_of_argument(sizes):
    a, b, offs = ragged_operands(sizes, 40, 72, "cpu", torch.float64)
    assert_same(evtc.fuse(marked), marked, *leaves([a, b, offs, *routed_arguments(a, b, "cpu")]), 1.5)


def test_ragged_k_in_an_epilogue():
    def fn(y, x, offs, bias):
        return plan(x.mT, y.relu(), evtc.per_group(bias), 2.0, offs=offs)

    plan, shapes = evtc.GroupedGemm(shifted), [(173, 8), (8, 6), (5, 6)]
    x, w, bias = leaves(torch.randn(shape, dtype=torch.float64) for shape in shapes)
    inputs = x, w, x, ends(SIZES, "cpu"), bias
    assert_same(lambda x, w, *args: evtc.gemm(x, w, fn, *args), lambda x, w, *args: fn(x @ w, *args), *inputs)


def test_out_may_be_what_a_nested_call_multiplies():
    def fn(y, x, w, offs):
        return evtc.grouped_gemm(x, w, offs=offs)

    x, w, offs = ragged_operands(SIZES, 300, 300, "cpu", torch.float32)
    want = fn(None, x, w, offs)
    assert_close(evtc.gemm(w[0], w[1], fn, x, w, offs, out=x), want)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_module_with_grouped_linear(autocast):
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = evtc.nn.GroupedLinear(5, 16, 8, activation=torch.nn.LayerNorm(8))
            self.down = evtc.nn.GroupedLinear(5, 8, 16, bias=False)

        def forward(self, x, offs):
            return self.down(self.up(x, offs), offs)

    module, x = Experts(), torch.randn(sum(SIZES), 16, requires_grad=True)
    fused = torch.autocast("cpu", torch.bfloat16, autocast)(evtc.fuse(module))
    plain = torch.autocast("cpu", torch.bfloat16, autocast)(module)
    offs, wide = ends(SIZES, "cpu"), copy.deepcopy(module).double()
    if not autocast:
        assert_same(fused, plain, x, offs, parameters=module.parameters())
    (y, got), (same, apart) = (step(fn, (x, offs), module.parameters()) for fn in (fused, plain))
    assert_close(y, same)
    _, exact = step(wide, (x.detach().double().requires_grad_(), offs), wide.parameters())
    for g, baseline, want in zip(got, apart, exact, strict=True):  # fused, the hidden layer's gradient is not rounded
        assert (g - want).norm() <= 1.1 * (baseline - want).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_a_small_factor_does_not_move_into_a_narrow_operand(dtype):
    def fn(x, w, offs, r):
        hidden = evtc.grouped_gemm(x, w, lambda y: y.to(dtype), offs=offs)
        return evtc.grouped_gemm(hidden, w, lambda y, r: y.float() * r, r, offs=offs)

    x, w, offs = ragged_operands(SIZES, 32, 32, "cpu", dtype)
    inputs = x, w, offs, torch.full((len(x), 1), 1e-9)
    assert_close(evtc.fuse(fn)(*inputs), fn(*inputs), rtol=1e-5, atol=0)


def test_lists():
    def fn(x, weights, bias):
        q, k = evtc.grouped_gemm(x, weights, [F.relu, None])
        return evtc.grouped_gemm([q, k], weights[0].mT, lambda y, s, b: y * s + b, [0.5, 2.0], b=evtc.per_group(bias))

    x, *weights, bias = leaves(torch.randn(shape, dtype=torch.float64) for shape in [(5, 8), (8, 6), (8, 6), (2, 8)])
    assert_same(evtc.fuse(fn), fn, x, weights, bias)


def test_compiled_once_for_any_rows():
    fused = evtc.fuse(experts)
    traced, counter = compiled(lambda *inputs: fused(*inputs), dynamic=True)
    for sizes in (SIZES, (9, 0, 0, 150, 2)):
        assert_same(traced, experts, *leaves(experts_inputs("cpu", torch.float64, sizes)))
    assert counter.frame_count == 1


def test_a_weights_gradient_is_written_as_the_weight_lies():
    inputs = leaves(experts_inputs("cpu", torch.float64))
    steps = evtc.fuse(experts, arch="sm_90a").compile(*inputs).backward_steps
    assert steps and not any("copy" in step for step in steps)


A, B, OFFS, GATE = torch.ones(4, 8), torch.ones(2, 8, 6), ends([1, 3], "cpu"), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda: evtc.grouped_gemm(A, B, lambda y: y * GATE, offs=OFFS), "one of grouped_gemm's arguments"),
        (lambda: evtc.grouped_gemm(A, B, lambda y: y[1:], offs=OFFS), "cuts across the rows"),
        (lambda: evtc.grouped_gemm(A, B, F.dropout, offs=OFFS), "cannot draw random numbers"),
        (lambda: evtc.grouped_gemm(A, B.mT, offs=OFFS), "cannot be multiplied"),
        (lambda: evtc.grouped_gemm(A, B, torch.mul, evtc.per_group(GATE), offs=OFFS), "has 4 groups"),
        (lambda: evtc.grouped_gemm([A], B, offs=OFFS), "are real tensors"),
        (lambda: evtc.grouped_gemm(A, B, offs=OFFS, out=A), "`out=` cannot be used"),
        (lambda: evtc.grouped_gemm(A, B, lambda y: evtc.grouped_gemm(A, B, offs=OFFS), offs=OFFS), "inside another"),
        (lambda: evtc.grouped_gemm([A, A], [B[0]]), "1 entries, but there are 2 groups"),
    ],
)
def test_refusals_point_at_the_line(fn, message):
    with pytest.raises(evtc.EpilogueError, match=said(message)) as caught:
        evtc.fuse(fn)()
    assert "(lambda: evtc.grouped_gemm" in str(caught.value)


def test_in_the_function_of_a_list():
    def fn(y, a, b, offs):
        return y * evtc.grouped_gemm(a, b, offs=offs)

    def ours(a, b):
        return evtc.grouped_gemm(a, [b[0], b[1]], fn, a, b, offs)

    a, b, offs = leaves(ragged_operands(SIZES, 6, 8, "cpu", torch.float64))
    assert_same(ours, lambda a, b: [fn(a @ w, a, b, offs) for w in b[:2]], a, b)
