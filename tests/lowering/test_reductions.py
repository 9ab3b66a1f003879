"""Reductions over any dimensions, alone and used again."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.lowering import reductions
from tests.lowering.common import blank, lowered, without_product
from tests.support import assert_accurate, check, exact, operands, poisoned, randn

DIMS = [dims for count in (1, 2, 3) for dims in itertools.combinations(range(3), count)]


def every_kind(accum, dims):
    return (
        accum.mean(dims),
        accum.amax(dims),
        accum.amin(dims, keepdim=True),
        accum.logsumexp(dims),
        accum.var(dims),
        torch.linalg.vector_norm(accum, dim=dims),
    )


@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_every_kind_over_any_dimensions(dims, device):
    check(every_kind, *operands(150, 407, 40, device, batch=(3,)), dims)


@pytest.mark.parametrize("dims", DIMS, ids=str)
@pytest.mark.parametrize("many_rows", [1, 2**16], ids=["unrolled", "rows"])
@pytest.mark.parametrize("widths", [(8,), (30, 30), (70, 100, 3)], ids=str)
def test_pieces_of_a_reduction_add_up(dims, many_rows, widths, monkeypatch):
    monkeypatch.setattr(reductions, "_MANY_ROWS", many_rows)
    a, b = operands(31, sum(widths), 8, "cpu", torch.float64, batch=(3,))
    b = tuple(b.split(widths, -1))
    with poisoned():
        torch.testing.assert_close(evtc.Gemm(every_kind)(a, b, dims), exact(every_kind, a, b, dims))


def constant(value, m, n, device):
    """Operands whose product is `value` everywhere."""
    a, b = torch.ones(m, 8, device=device), torch.full((n, 8), value / 8, device=device)
    return a.bfloat16(), b.bfloat16().T


def test_only_a_reduction_returned(device):
    norms = evtc.gemm(*constant(3, 70, 400, device), lambda accum: accum.norm(dim=-1))
    assert norms.tolist() == [60] * 70


def test_tile_padding_never_counts(device):
    def fn(accum):
        return accum.amax(-1), accum.sum(-1), accum.amax(0), accum.sum(0)

    results = evtc.gemm(*constant(-1, 135, 135, device), fn)
    assert [result.tolist() for result in results] == [[value] * 135 for value in (-1, -135, -1, -135)]


def test_infinities_and_nan_reach_the_results(device):
    def fn(accum, mask):
        x = accum.float() + mask
        return x.logsumexp(-1), x.amax(-1), x.var(-1)

    mask = torch.zeros(70, 407, device=device)
    mask[0], mask[1, :300], mask[2, 400], mask[3, 5] = -math.inf, -math.inf, math.inf, math.nan
    check(fn, *operands(70, 407, 40, device), mask)


def test_variance_far_from_zero_keeps_its_digits(device):
    def fn(accum):
        return (accum.float() + 1000).var(-1)

    a, b = operands(70, 1000, 40, device)
    torch.testing.assert_close(evtc.gemm(a, b, fn).double(), (a.double() @ b.double()).var(-1), rtol=1e-3, atol=0)


def test_over_an_empty_dimension(device):
    check(lambda accum: (accum.sum(-1), accum.logsumexp(-1), accum.prod(-1)), *operands(70, 0, 40, device))


def test_integers_are_summed_exactly(device):
    check(lambda accum: (accum.sum(-1), accum.amax(0)), *operands(150, 407, 48, device, torch.int8))


def test_the_same_bits_every_time(device):
    a, b = operands(150, 407, 40, device, batch=(3,))
    first, *others = (evtc.gemm(a, b, every_kind, (0, 1)) for _ in range(4))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other, strict=True))


def row_norms(accum, weight):
    return accum.softmax(-1), accum.log_softmax(-1), F.layer_norm(accum, weight.shape, weight)


@pytest.mark.parametrize("n", [56, 1001])
def test_rows_normalised_in_the_kernel_or_after_it(n, device):
    check(row_norms, *operands(150, n, 40, device), randn(n, device=device))


def quantised(accum):
    scale = accum.float().abs().amax(-1, keepdim=True) / 127
    return torch.round(accum / scale).to(torch.int8), scale


def test_quantising_by_each_rows_maximum(device):
    values, _ = check(quantised, *operands(150, 1001, 40, device))
    assert (values.abs().amax(-1) == 127).all()


def test_a_stored_value_equals_its_own_maximum(device):
    """The rounded value that a later stage reads is the one that was reduced."""
    is_top = evtc.gemm(*operands(150, 1001, 40, device), lambda accum: accum == accum.amax(0))
    assert is_top.any(0).all()


def test_a_reduction_of_an_argument_runs_before_the_product(device):
    def fn(accum, x):
        return accum * torch.rsqrt(x.square().mean(-1, keepdim=True))

    check(fn, *operands(150, 200, 40, device), randn(150, 40, device=device))


def gate_backward(accum, saved):
    gate, up = saved.chunk(2, -1)
    gradient = torch.cat([accum * up, accum * gate], -1)
    return gradient, gradient.sum(0), (gradient * saved).sum(-1)


def norm_backward(accum, saved):
    scale = torch.rsqrt(saved.square().mean(-1, keepdim=True))
    unit = saved * scale
    return scale * (accum - unit * (accum * unit).mean(-1, keepdim=True)), (accum * unit).sum(0)


@pytest.mark.parametrize(("fn", "width"), [(gate_backward, 400), (norm_backward, 200)])
def test_graphs_with_no_product(fn, width, device):
    accum, saved = randn(150, 200, device=device), randn(150, width, device=device)
    with poisoned():
        got = without_product(fn, accum=accum, saved=saved)
    assert_accurate(got, fn(accum.double(), saved.double()), fn(accum, saved))


def of_heads(accum, saved):
    heads = accum * saved
    return heads, heads.sum(-1), heads.softmax(-1)


@pytest.mark.parametrize("width", [40, 64, 101, 128])
def test_many_short_rows_with_no_product(width, device):
    accum, saved = randn(2801, 5, width, device=device), randn(2801, 1, width, device=device)
    with poisoned():
        got = evtc.fuse(of_heads)(accum, saved)
    assert_accurate(got, of_heads(accum.double(), saved.double()), of_heads(accum, saved))


def rows_and_columns(dy, x):
    """A layer norm's backward, and every other kind of reduction across its rows."""
    unit = F.layer_norm(x, x.shape[-1:])
    dx = dy - dy.mean(-1, keepdim=True) - unit * (dy * unit).mean(-1, keepdim=True)
    return dx, (dy * unit).sum((0, 1)), dx.amax((0, 1)), dx.var((0, 1)), dx.square().sum((1, 2)), dx.abs().sum()


@pytest.mark.parametrize("shape", [(3, 47, 1001), (7001, 5, 40), (1301, 7, 264), (1, 2, 8)], ids=str)
def test_a_row_kernel_reduces_columns_too(shape, device):
    dy, x = randn(*shape, device=device), randn(*shape, device=device)
    with poisoned():
        got = evtc.fuse(rows_and_columns)(dy, x)
    assert_accurate(got, rows_and_columns(dy.double(), x.double()), rows_and_columns(dy, x))


def test_a_layer_norms_backward_is_one_pass_after_its_product():
    def fn(dy, x, gain):
        unit, scaled = F.layer_norm(x, gain.shape), dy * gain
        dx = scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True)
        return dx, dx.sum(0), (dy * unit).sum(0)

    program = lowered(fn, blank(4001, 40), blank(40, 768), blank(4001, 768), blank(768))
    passes = [x for stage in program.stages for x in stage.segments if math.prod(x.sizes) == 4001 * 768]
    assert [len(segment.b) for segment in passes] == [1, 0]


def test_a_loss_down_very_many_rows(device):
    """Its peak and its sum share their partial results."""
    rows = 70_001 if device == "cuda" else 7001
    target = torch.randint(rows, (40,), device=device)
    check(lambda y, t: F.cross_entropy(y.float().T, t, reduction="none"), *operands(rows, 40, 16, device), target)


def test_a_ragged_sum_over_very_many_heads(device):
    a, b = randn(21, 8, device=device), randn(2, 8, 520 * 32, device=device)
    offs = torch.tensor([7, 21], dtype=torch.int32, device=device)

    def fn(y):
        return y.unflatten(1, (-1, 32)).sum(1)

    def eager(a, b):
        return torch.cat([fn(a[:7] @ b[0]), fn(a[7:] @ b[1])])

    assert_accurate(evtc.grouped_gemm(a, b, fn, offs=offs), eager(a.double(), b.double()), eager(a, b))


def test_more_reductions_of_columns_than_a_row_kernel_holds():
    def fn(x):
        unit = F.layer_norm(x, (768,))
        return unit, *((unit + i).relu().var(0) for i in range(3))

    assert evtc.fuse(fn, arch="sm_89").compile(blank(4001, 768)).kernels
