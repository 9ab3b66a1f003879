"""Whatever `torch.matmul` takes: any size, layout, batch and dtype."""

import pytest
import torch
import torch.nn.functional as F

import evtc
from tests.support import FP8, assert_accurate, check, exact, operands, poisoned, randn


def bias_relu(accum, bias):
    return F.relu(accum + bias)


def add(accum, other):
    return accum + other


def dequantise(accum, row_scale, col_scale):
    return accum * row_scale * col_scale


def as_linear(fn):
    def call(a, b, *args):
        return evtc.linear(a, tuple(part.mT for part in b) if isinstance(b, tuple) else b.mT, fn, *args)

    return call


def in_padding(t, stride, offset=0):
    """A copy of the matrix whose rows are `stride` apart, among NaNs, and whose last row ends its allocation."""
    rows, cols = t.shape
    storage = torch.full((offset + (rows - 1) * stride + cols,), torch.nan, dtype=t.dtype, device=t.device)
    return storage.as_strided(t.shape, (stride, 1), offset).copy_(t)


def test_the_accumulator_is_float32(device):
    a, b = torch.ones(72, 1024, device=device).bfloat16(), torch.ones(40, 1024, device=device).bfloat16().T
    assert (check(None, a, b) == 1024).all()


def test_a_float16_intermediate_does_not_overflow(device):
    a, b = torch.full((72, 64), 64.0, device=device).half(), torch.full((40, 64), 64.0, device=device).half().T
    assert (evtc.gemm(a, b, lambda accum: accum / 1024) == 256).all()


@pytest.mark.odd
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (5, 19, 37, torch.bfloat16),
        (1, 1, 1, torch.bfloat16),
        (257, 1, 129, torch.bfloat16),
        (1, 263, 7, torch.bfloat16),
        (131, 257, 1, torch.bfloat16),
        (259, 391, 203, torch.bfloat16),
        (10, 2, 5, torch.float32),
        (133, 135, 67, torch.float32),
    ],
)
def test_odd_sizes(device, m, n, k, dtype):
    check(bias_relu, *operands(m, n, k, device, dtype), randn(n, device=device, dtype=dtype))


@pytest.mark.odd
@pytest.mark.parametrize(("m", "n", "k"), [(0, 24, 16), (24, 0, 16), (24, 40, 0), (0, 0, 0)])
def test_empty_sizes(device, m, n, k):
    check(bias_relu, *operands(m, n, k, device), randn(n, device=device))


@pytest.mark.odd
def test_padded_rows(device):
    a, b = operands(2048, 24, 2047, device)
    assert check(None, in_padding(a, 2048), in_padding(b.T, 2048).T).isfinite().all()


@pytest.mark.odd
@pytest.mark.parametrize(("stride", "offset"), [(80, 0), (75, 0), (80, 1)])
def test_padded_and_misaligned_operands_arguments_and_outputs(device, stride, offset):
    a, b = operands(150, 71, 69, device)
    a, b = in_padding(a, stride, offset), in_padding(b.T, stride, offset).T
    other = in_padding(randn(150, 71, device=device), stride, offset)
    storage = torch.full((152 * stride,), 7.0, dtype=a.dtype, device=device)
    out = storage.as_strided((150, 71), (stride, 1), stride + offset)
    check(add, a, b, other, via=lambda a, b, other: evtc.gemm(a, b, add, other, out=out))
    out.fill_(7.0)
    assert (storage == 7).all(), "the padding was written to"


@pytest.mark.odd
def test_alignment_is_not_remembered_from_an_earlier_call(device):
    a, b = operands(136, 72, 64, device)
    for offset in (0, 1, 8):
        check(None, in_padding(a, 64, offset), b)


@pytest.mark.parametrize("layout", ["rr", "rc", "cr", "cc"])
def test_all_four_layouts(device, layout):
    check(bias_relu, *operands(264, 200, 136, device, layout=layout), randn(200, device=device))


@pytest.mark.odd
def test_stepped_and_expanded_operands(device):
    a, b = operands(140, 144, 80, device)
    check(None, a[::2, ::2], b[::2, ::2])
    check(None, a[:1].expand(70, 80), b[:, :1].expand(80, 72))
    check(None, a[:, :1].expand(140, 80), b)


def test_an_expanded_argument(device):
    a, b = operands(264, 200, 136, device)
    check(bias_relu, a, b, randn(200, device=device).expand(264, 200))


def test_lazily_negated_views(device):
    a, b = operands(33, 20, 17, device, torch.float32)
    bias = randn(20, device=device, dtype=torch.float32)
    check(bias_relu, a, b, bias)
    negated = [torch.complex(t, t).conj().imag for t in (a, bias)]
    assert all(t.is_neg() for t in negated)
    for _ in range(2):
        check(bias_relu, negated[0], b, negated[1])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((40,), (40,)),
        ((40,), (40, 24)),
        ((72, 40), (40,)),
        ((3, 72, 40), (40,)),
        ((40,), (3, 40, 24)),
        ((3, 72, 40), (40, 24)),
        ((72, 40), (3, 40, 24)),
        ((3, 72, 40), (3, 40, 24)),
        ((2, 1, 72, 40), (3, 40, 24)),
        ((2, 3, 2, 5, 40), (2, 1, 2, 40, 24)),
        ((0, 72, 40), (1, 40, 24)),
    ],
    ids=str,
)
def test_vectors_and_batches_as_in_matmul(device, a, b):
    check(None, randn(*a, device=device), randn(*b, device=device))


@pytest.mark.parametrize("shape", [(), (24,), (72, 1), (3, 1, 1), (2, 1, 1, 24), (3, 72, 1), (2, 3, 72, 24)], ids=str)
def test_arguments_broadcast_over_batches_rows_and_columns(device, shape):
    check(add, *operands(72, 24, 40, device, batch=(2, 3)), randn(*shape, device=device))


def test_batches_that_are_not_contiguous(device):
    a, b = operands(4, 24, 40, device, batch=(2, 72))
    check(None, a.transpose(1, 2), b)


def test_linear_takes_weights_as_n_by_k(device):
    a, b = operands(72, 40, 40, device, batch=(2,))
    check(bias_relu, a, b, randn(40, device=device), via=as_linear(bias_relu))
    check(None, a, b[:, 0], via=evtc.Linear())


def test_a_tuple_is_its_concatenation(device):
    a, b = operands(150, 200, 72, device)
    parts, bias = tuple(part.clone() for part in b.split([136, 24, 40], -1)), randn(200, device=device)
    check(bias_relu, a, parts, bias)
    check(bias_relu, a, parts, bias, via=as_linear(bias_relu))
    check(bias_relu, a, (b,), bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int8, *FP8], ids=str)
def test_operand_dtypes(device, dtype):
    check(None, *operands(264, 208, 144, device, dtype))


@pytest.mark.odd
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_narrow_operands_with_odd_sizes_and_k_along_columns(device, dtype):
    check(None, *operands(131, 77, 45, device, dtype, layout="cr"))


def test_the_two_kinds_of_fp8_mix(device):
    a, b = operands(264, 208, 144, device, torch.float32)
    check(None, a.to(torch.float8_e5m2), b.to(torch.float8_e4m3fn))


def test_quantised_with_row_and_column_scales(device):
    a, b = torch.ones(20, 3, dtype=torch.int8, device=device), torch.ones(3, 24, dtype=torch.int8, device=device)
    scales = torch.full((20, 1), 1.5, device=device), torch.full((24,), 2.0, device=device)
    assert (check(dequantise, a, b, *scales) == 9).all()


def test_int8_sums_are_exact_past_float32s_integers(device):
    a = torch.full((24, 2049), 127, dtype=torch.int8, device=device)
    assert (evtc.linear(a, a) == 127 * 127 * 2049).all()


@pytest.mark.odd
def test_arguments_and_outputs_of_every_dtype(device):
    def mix(accum, mask, wide, narrow, fp8, half):
        x = torch.where(mask, accum, fp8.float()) + half
        return x, x > 0, wide * 2**40 + narrow, (x * 20).clamp(-128, 127).to(torch.int8), x.to(torch.float8_e4m3fn)

    dtypes = (torch.bool, torch.int64, torch.int8, torch.float8_e5m2, torch.float16)
    check(mix, *operands(133, 75, 40, device), *(randn(133, 75, device=device, dtype=dtype) for dtype in dtypes))


def test_a_float64_argument_keeps_its_precision(device):
    a, b = operands(33, 20, 16, device)
    other = randn(20, device=device, dtype=torch.float64)
    got = evtc.gemm(torch.zeros_like(a), b, add, other)
    assert got.dtype == torch.float64 and torch.equal(got, other.expand(33, 20))


def test_a_cpu_scalar_goes_with_any_device_and_is_read_on_each_call(device):
    a, b = operands(72, 40, 24, device)
    scalar = torch.tensor(2.0)
    check(add, a, b, scalar)
    check(add, a, b, scalar.fill_(-3.0))


@pytest.mark.cuda
def test_tf32_follows_torchs_setting_from_call_to_call():
    a, b = operands(264, 200, 136, "cuda", torch.float32)
    want, errors = exact(None, a, b), []
    try:
        for precision in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            errors.append((check(None, a, b) - want).norm() / want.norm())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors[0] == errors[2] < 1e-6 < 1e-5 < errors[1]


def test_autocast_casts_the_operands_and_not_the_arguments(device):
    a, b = operands(72, 40, 24, device, torch.float32)
    bias = randn(40, device=device, dtype=torch.float32)
    assert evtc.gemm(a, b).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16), poisoned():
        got = evtc.gemm(a, b), evtc.gemm(a.bfloat16(), b, add, bias), evtc.gemm(a.double(), b.double())
    assert [x.dtype for x in got] == [torch.bfloat16, torch.float32, torch.float64]
    a, b = a.bfloat16(), b.bfloat16()
    assert_accurate(got[:2], (exact(None, a, b), exact(add, a, b, bias)), (a @ b, a @ b + bias))


def test_parameters_under_no_grad_and_inference_mode(device):
    layer = torch.nn.Linear(24, 40, device=device, dtype=torch.bfloat16)
    x = randn(72, 24, device=device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got = check(bias_relu, x.clone(), layer.weight.T, layer.bias)
        assert type(got) is torch.Tensor and not got.requires_grad


def test_meta_tensors_give_meta_outputs():
    a, b = operands(2**20, 2**20, 64, "meta", batch=(3,))
    full, sums = evtc.gemm(a, b, lambda accum, s: (F.dropout(accum * s), accum.float().sum(-1)), torch.tensor(2.0))
    assert (full.device.type, full.shape, full.dtype) == ("meta", (3, 2**20, 2**20), torch.bfloat16)
    assert (sums.device.type, sums.shape, sums.dtype) == ("meta", (3, 2**20), torch.float32)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1032, 4096), (16, 1032, 4096), (128, 520, 4096), (72, 40, 50_000)])
def test_decoding_shapes_and_long_k_give_the_same_bits_each_time(device, m, n, k):
    a, b = operands(m, n, k, device)
    bias = randn(n, device=device)
    first = check(bias_relu, a, b, bias)
    assert all(torch.equal(first, evtc.gemm(a, b, bias_relu, bias)) for _ in range(20 if device == "cuda" else 1))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2**16 + 136, 2**15, 64), (2**21 + 136, 64, 1024)], ids=["output", "operand"]
)
def test_past_two_to_the_31_elements(m, n, k):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    a, b = torch.randn(m, k, device="cuda", dtype=torch.bfloat16), operands(1, n, k, "cuda")[1]
    other = torch.randn(m, n, device="cuda", dtype=torch.bfloat16)
    rows = torch.cat([torch.randint(m, (200,)), torch.arange(m - 200, m)]).cuda()
    want = exact(add, a[rows], b, other[rows])
    evtc.gemm(a, b, add, other, out=other)
    assert_accurate(other[rows], want)
    del a, other
    torch.cuda.empty_cache()
