import pytest
import torch
import torch.nn.functional as F

import evtc
from tests.api.grouped.common import by_lists, check_lists, list_operands
from tests.gradients import frozen
from tests.support import assert_accurate, poisoned, randn

SHAPES = [(130, 24, 72), (7, 136, 8), (64, 8, 264)]  # M, N, K


def biased(accum, bias, scale, gain):
    return F.gelu(accum + bias) * scale * gain


@pytest.mark.odd
def test_a_list_of_one_unaligned_product(device):
    A = torch.randn(10, 5, device=device, requires_grad=True)
    B = torch.randn(5, 2, device=device, requires_grad=True)
    (C,) = evtc.grouped_gemm([A], [B])
    C.sum().backward()
    torch.testing.assert_close((C, A.grad, B.grad), (A @ B, *torch.autograd.grad((A @ B).sum(), (A, B))))


def test_shared_input(device):
    x = randn(4, 512, device=device)
    weights = [randn(512, 1024, device=device, scale=512**-0.5) for _ in range(3)]
    biases = [randn(1024, device=device), None, None]

    def then(activation):
        return lambda accum, bias: activation(accum if bias is None else accum + bias)

    check_lists(x, weights, [then(F.relu), then(F.silu), None], biases)


def test_a_list_of_functions_may_hold_none():
    x, weights = randn(2, 9, 64, device="cpu"), [randn(n, 64, device="cpu", scale=0.1).mT for n in (24, 8)]
    check_lists(x, weights, [F.relu, None], via=evtc.GroupedGemm([F.relu, None]))


def test_arguments_for_each_and_for_all(device):
    a, b = list_operands(SHAPES, device)
    biases, gain = [randn(n, device=device) for _, n, _ in SHAPES], randn(device=device, dtype=torch.float32) + 3
    for scales in ([0.5, 2.0, -1.0], [3.0, 1.0, 0.25]):
        check_lists(a, b, biased, biases, scales, frozen(gain))


def test_a_shared_arguments_gradient_is_summed():
    for groups in (3, 11):
        a, b = list_operands([(9, 16, 8)] * groups, "cpu", torch.float32)
        check_lists(
            list(map(frozen, a)), list(map(frozen, b)), torch.mul, randn(9, 16, device="cpu", dtype=torch.float32)
        )


def test_keywords_and_per_group():
    a, b = list_operands([(9, 16, 8)] * 2, "cpu", torch.float32)
    gains = torch.randn(2, 9, 16, device="cpu")
    got = evtc.grouped_gemm(a, b, lambda accum, gain: accum * gain, gain=evtc.per_group(gains))
    assert_accurate(got, [x.double() @ w.double() * gain for x, w, gain in zip(a, b, gains, strict=True)], floor=1e-6)


def test_results_keep_their_structure(device):
    def fn(accum):
        return {"y": accum.softmax(-1), "columns": accum.sum(0)}

    check_lists(*list_operands(SHAPES, device), fn)


def test_only_some_groups_have_gradients():
    a, b = list_operands(SHAPES, "cpu")
    for x in (a[0], b[0], b[2]):
        x.requires_grad_()
    ys = evtc.grouped_gemm(a, b)
    assert [y.requires_grad for y in ys] == [True, False, True]
    g = torch.randn_like(ys[2])
    ys[2].backward(g)
    assert a[0].grad is None and b[0].grad is None
    assert_accurate(b[2].grad, a[2].double().mT @ g.double())


def test_empty_groups(device):
    assert evtc.grouped_gemm([], []) == []
    check_lists(*list_operands([(0, 8, 16), (16, 0, 8), (8, 16, 0), (24, 8, 16)], device))


@pytest.mark.odd
def test_more_groups_than_one_launch_holds(device):
    a, b = list_operands([(1 + group % 5, 8, 16) for group in range(100)], device)
    with poisoned():
        got = evtc.grouped_gemm(a, b)
    assert_accurate(torch.cat(got), torch.cat([x.double() @ w.double() for x, w in zip(a, b, strict=True)]))


def test_dropout_differs_by_group(device):
    x, w = torch.ones(64, 8, device=device), torch.ones(8, 64, device=device)
    shifts = [torch.zeros(64, 64, device=device, requires_grad=True) for _ in range(2)]
    ys = evtc.grouped_gemm(x, [w, w], lambda accum, shift: F.dropout(accum + shift, 0.5), shifts)
    torch.autograd.backward(ys, [torch.ones_like(y) for y in ys])
    assert 0.45 < (ys[0] == ys[1]).float().mean() < 0.55
    assert all(torch.equal(shift.grad * 8, y) for shift, y in zip(shifts, ys, strict=True))


def test_a_warm_call_sees_new_values_and_new_sizes():
    scale = 2.0

    def fn(accum):
        return accum * scale

    for shapes in (SHAPES, SHAPES, SHAPES[::-1]):
        a, b = list_operands(shapes, "cpu")
        scale += 1
        assert_accurate(evtc.grouped_gemm(a, b, fn), by_lists([x.double() for x in a], [x.double() for x in b], fn))


def test_out(device):
    a, b = list_operands(SHAPES, device)
    totals = [randn(m, n, device=device) for m, n, _ in SHAPES]
    want = [x.double() @ w.double() + total for x, w, total in zip(a, b, totals, strict=True)]
    got = evtc.grouped_gemm(a, b, torch.add, totals, out=[totals[0], None, totals[2]])
    assert got[0] is totals[0] and got[1] is not totals[1] and got[2] is totals[2]
    assert_accurate(got, want)


def test_many_groups_update_in_place():
    a, b = list_operands([(9, 8, 16)] * 12, "cpu")
    totals = list(randn(9, 12, 8, device="cpu").unbind(1))
    want = [x.double() @ w.double() + total for x, w, total in zip(a, b, totals, strict=True)]
    evtc.grouped_gemm(a, b, torch.add, totals, out=totals)
    assert_accurate(totals, want)


def test_autocast():
    a, b = list_operands(SHAPES, "cpu", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got = evtc.grouped_gemm(a, b)
    assert all(map(torch.equal, got, evtc.grouped_gemm([x.bfloat16() for x in a], [x.bfloat16() for x in b])))


def test_a_step_is_four_launches_for_any_number_of_groups():
    def meta(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    a, b = [meta(16 + 20 * i, 512) for i in range(24)], [meta(512, 8 + 8 * (i % 8)) for i in range(24)]
    compiled = evtc.GroupedGemm(F.silu, arch="sm_90a").compile(a, b)
    assert (len(compiled.kernels), len(compiled.backward_kernels)) == (1, 3)


def test_out_may_be_what_another_group_reads(device):
    a, b = list_operands([(150, 40, 16)] * 2, device, torch.float32)
    y = randn(150, 40, device=device, dtype=torch.float32)
    want = [x.double() @ w.double() + y for x, w in zip(a, b, strict=True)]
    assert_accurate(evtc.grouped_gemm(a, b, torch.add, y, out=[y, None]), want)


def test_out_may_be_an_operand_of_the_functions_own_product(device):
    (a, r), (b, w) = list_operands([(150, 300, 16), (150, 300, 300)], device, torch.float32)
    want, baseline = a.double() @ b.double() + r.double() @ w.double(), a @ b + r @ w
    assert_accurate(evtc.gemm(a, b, lambda y, r, w: y + r @ w, r, w, out=r), want, baseline)
