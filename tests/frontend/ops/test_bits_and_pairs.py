"""Views as another dtype, power-of-two scales, complex tensors and random fills."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import evtc
from evtc.frontend.ops.operands import DTYPES
from evtc.ir.text import from_text, to_text
from tests.frontend.ops.test_ops import factors
from tests.gradients import check_against, check_gradients
from tests.op_cases import cases, function, plain
from tests.support import operands, poisoned, randn

E8M0 = torch.float8_e8m0fnu


def same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    is_nan = want.float().isnan()
    assert torch.equal(got.float().isnan(), is_nan)
    words = (x.view(getattr(torch, f"int{8 * x.itemsize}")) for x in (got, want))
    assert torch.equal(*(x[~is_nan] for x in words))


def test_every_view_as_another_dtype():
    a, b = operands(5, 16, 16, "cpu", torch.float32)
    for old, new in itertools.product(DTYPES, [dtype for dtype in DTYPES if dtype != torch.bool]):
        y = (torch.randn(5, 16) * 30).to(old)
        same_bits(evtc.gemm(a, b, lambda x, y, new: y.view(new), y, new), y.view(new))


def test_bits_in_a_kernel(device):
    expressions = cases("""
        x.abs().amax(1).view(torch.int32) >> 23; (y.view(torch.int32) & -65536).view(torch.float32); y.view(torch.uint8)
        y.bfloat16().view(torch.int16); y.half().view(torch.int32); y.to(torch.float8_e4m3fn).view(torch.uint8)
        y.to(torch.float8_e5m2).view(torch.int8).view(torch.float8_e5m2).float(); y.view(torch.int64)
        (y.view(torch.int32) >> 23).byte().view(torch.float8_e8m0fnu).float()
    """)
    x, y = torch.randn(37, 1, device=device).expand(-1, 22), torch.randn(37, 22, device=device)
    with poisoned():
        got = evtc.gemm(*factors(x), function(expressions, "x, y"), y)
    for case, each in zip(expressions, got, strict=True):
        same_bits(each, plain(case, "x, y")(x, y))


def test_powers_of_two(device):
    """Every exponent, with mantissas on both sides of the tie."""
    words = torch.arange(512)[:, None] << 23 | torch.tensor([0, 1, 2**21, 2**22 - 1, 2**22, 2**22 + 1, 2**23 - 1])
    y = words.int().view(torch.float32)
    scales = y.to(E8M0)
    fn = function(["y.to(torch.float8_e8m0fnu)", "y.to(s.dtype).float()", "s.float()"], "x, y, s")
    with poisoned():
        got = evtc.gemm(*operands(512, 7, 16, device), fn, y.to(device), scales.to(device))
    for each, want in zip(got, (scales, scales.float(), scales.float()), strict=True):
        same_bits(each.cpu(), want)


def block_scaled(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = (blocks.detach().abs().amax(-1, keepdim=True) / 448).to(E8M0)
    exponent = (blocks.view(torch.int32) >> 23) & 255
    return (blocks / scale.float() + exponent).flatten(-2), scale.view(torch.uint8)


def test_no_gradient_passes_through_bits(device):
    a, b = (torch.randint(-4, 5, shape, device=device).float() for shape in ((37, 16), (16, 96)))
    check_gradients(block_scaled, a, b)


def test_bits_compile_and_read_back():
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((256, 64), (512, 64)))
    kernels = evtc.Gemm(block_scaled, arch="sm_90a").compile(a, b.T).kernels
    assert len(kernels) == 1 and not kernels[0].spill_bytes
    graph = evtc.trace(block_scaled, {"x": torch.empty(4, 64)}).graph
    assert from_text(to_text(graph)) == graph


def rotary(z, freqs):
    pairs = torch.view_as_complex(z.to(freqs.real.dtype).unflatten(-1, (3, -1, 2)))
    return torch.view_as_real(pairs * freqs[: len(z)].view(len(z), 1, -1)).flatten(1).type_as(z)


def test_rotary_by_a_complex_argument(device):
    def call(product):
        return lambda a, b, pairs: product(a, b, torch.view_as_complex(pairs).conj())

    a, b = operands(37, 48, 16, device)
    pairs = randn(40, 8, 2, device=device, dtype=torch.float32)
    ours, theirs = call(lambda a, b, f: evtc.gemm(a, b, rotary, f)), call(lambda a, b, f: rotary(a @ b, f))
    check_against(ours, theirs, a, b, pairs)


def test_a_complex_argument_is_sliced_with_ragged_rows():
    def turned(z, freqs):
        return torch.view_as_real(torch.view_as_complex(z.unflatten(-1, (-1, 2))) * freqs).flatten(1)

    a, b, freqs = torch.randn(9, 8), torch.randn(2, 8, 6), torch.randn(9, 3, dtype=torch.complex64)
    got = evtc.grouped_gemm(a, b, turned, freqs, offs=torch.tensor([4, 9], dtype=torch.int32))
    assert_close(got, turned(torch.cat([a[:4] @ b[0], a[4:] @ b[1]]), freqs))


def test_a_complex_argument_under_torch_compile():
    a, b = operands(37, 48, 16, "cpu", torch.float32)
    freqs = torch.randn(40, 8, dtype=torch.complex64)
    compiled = torch.compile(lambda *x: evtc.gemm(*x[:2], rotary, x[2]), backend="aot_eager", fullgraph=True)
    assert_close(compiled(a, b, freqs), rotary(a @ b, freqs))


@pytest.mark.parametrize(
    "freqs", ["torch.polar(torch.ones_like(t), t)", "torch.exp(1j * t)", "2 / (t.cos() - t.sin() * 1j).to(t.device)"]
)
def test_rotary_by_angles(freqs):
    case = f"torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * ({freqs})).flatten(1)"
    a, b = operands(37, 48, 16, "cpu", torch.float32)
    fn, t = function([case], "x, t"), torch.randn(37, 24)
    check_against(lambda a, b, t: evtc.gemm(a, b, fn, t), lambda a, b, t: plain(case, "x, t")(a @ b, t), a, b, t)


@pytest.mark.parametrize("case", cases("c; c.sum().real; c.mul_(2).real; c.sin().real; (x * c).float(); c == c"))
def test_other_uses_of_a_complex_tensor_are_refused(case):
    x = torch.randn(4, 4)
    with pytest.raises(evtc.EpilogueError, match="complex"):
        evtc.gemm(x, x, function([case], "x, c"), x * 1j)


def test_drop_path(device):
    def drop_path(x, keep):
        mask = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(keep)
        return x * mask.div_(keep)

    a, b = operands(3001, 19, 16, device, torch.float32)
    y = evtc.gemm(a.requires_grad_(), b, drop_path, 0.75)
    mask = y.detach().any(1, keepdim=True) / 0.75
    assert abs(mask.mean() - 1) < 0.05
    assert_close(y, a @ b * mask, rtol=1e-5, atol=1e-5)
    assert_close(torch.autograd.grad(y.sum(), a)[0], b.sum(1) * mask, rtol=1e-5, atol=1e-5)


def test_random_fills_have_eagers_distribution(device):
    expressions = cases("""
        x.clone().uniform_(-2, s); x.clone().normal_(s, 2); x.clone().exponential_(s); x.clone().random_(3, 9)
        x.clone().bernoulli_(x.new_full((1,), s) / 4); torch.randint_like(x, 1 << 16, dtype=torch.int32)
        torch.randint(-3, 4, x.shape, device=x.device); torch.randint(high=3 << 40, size=x.shape, device=x.device)
    """)
    a, b = operands(301, 333, 16, device, torch.float32)
    for case, got in zip(expressions, evtc.gemm(a, b, function(expressions, "x, s"), 3.0), strict=True):
        want = plain(case, "x, s")(a @ b, 3.0)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        ours, eagers = (x.flatten().double().sort().values for x in (got, want))
        gap = torch.searchsorted(ours, eagers, right=True) - torch.searchsorted(eagers, eagers, right=True)
        assert gap.abs().max() < 0.012 * len(ours), case  # Kolmogorov and Smirnov's test
        if len(eagers.unique()) < 10:
            assert torch.equal(ours.unique(), eagers.unique())
