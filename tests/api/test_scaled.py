"""Block-scaled operands. The oracle multiplies each element by its block's scale, in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import evtc
from evtc.tools.bench.functions import quantised_swiglu, swiglu
from tests.support import FP8_ACCUMULATION, assert_accurate, poisoned, randn, said

E4M3 = torch.float8_e4m3fn


def blocks(*shape, rows, device, dtype=E4M3):
    """With a scale for each `rows` by 128, which differ enough for a wrong one to show. With 0 rows, it has none."""
    data = randn(*shape, device=device, dtype=dtype)
    if not rows:
        return data
    counts = [*shape[:-2], *[-(-n // rows) for n in shape[-2:-1]], -(-shape[-1] // 128)]
    size = shape[-1] ** -0.25 / (74 if dtype == torch.int8 else 1)
    return evtc.scaled(data, (torch.rand(counts, device=device) * 2 - 1).exp2() * size)


def values(x):
    if isinstance(x, torch.Tensor):
        return x.double()
    index = [torch.arange(n) // (1 if n == count else 128) for n, count in zip(x.shape, x.scales.shape, strict=True)]
    return x.data.double() * x.scales.double()[torch.meshgrid(index, indexing="ij")]


def assert_close(got, want):
    assert all(x.dtype == torch.float32 for x in tree_leaves(got))
    assert_accurate(got, want, floor=3 * FP8_ACCUMULATION if tree_leaves(got)[0].is_cuda else 2e-6)


def check(fn, x, weight, *args, config=None):
    parts = weight if type(weight) is tuple else (weight,)
    accum = values(x) @ torch.cat([values(part) for part in parts], -2).mT
    with poisoned():
        got = evtc.Linear(fn, config=config)(x, weight, *args)
    assert_close(got, fn(accum, *(x.double() for x in args)) if fn else accum)


def hopper(tile_m, tile_n, pingpong, splits=1):
    return {"kernel": "hopper", "tile_m": tile_m, "tile_n": tile_n, "pingpong": pingpong, "splits": splits}


def biased(accum, bias):
    return F.gelu(accum + bias)


CONFIGS = [
    None,
    hopper(128, 256, False),
    hopper(256, 128, False),
    hopper(64, 192, True),
    hopper(128, 96, True, splits=3),
    {"kernel": "portable", "tile_m": 128, "tile_n": 64, "splits": 2},
    "portable",
]


@pytest.mark.parametrize(("left", "right"), [(1, 128), (128, 1), (0, 128), (1, 0)])
def test_each_size_of_block_with_short_ones_at_the_edges(device, left, right):
    m, n, k = (4500, 2200, 528) if device == "cuda" else (150, 140, 272)
    x, weight = blocks(m, k, rows=left, device=device), blocks(n, k, rows=right, device=device)
    check(biased, x, weight, randn(n, device=device))


@pytest.mark.cuda
@pytest.mark.parametrize("right", [1, 128])
@pytest.mark.parametrize("config", CONFIGS[1:], ids=str)
def test_each_tiling(config, right):
    if "pingpong" in config and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x, weight = blocks(4500, 528, rows=1, device="cuda"), blocks(2200, 528, rows=right, device="cuda")
    check(biased, x, weight, randn(2200, device="cuda"), config=config)


@pytest.mark.parametrize("config", [None, "portable"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e5m2])
def test_other_8_bit_types(device, dtype, config):
    x, weight = (blocks(n, 400, rows=rows, device=device, dtype=dtype) for n, rows in [(70, 1), (300, 128)])
    check(None, x, weight, config=config)


def alternating(accum):
    return accum[..., ::2] * accum[..., 1::2]


def by_heads(accum):
    heads = accum[..., 40:].unflatten(-1, (-1, 48))
    return heads / heads.abs().amax(-1, keepdim=True), accum[..., :40].sum(-2)


@pytest.mark.parametrize(("fn", "n"), [(swiglu, 512), (swiglu, 328), (alternating, 328), (by_heads, 328)])
@pytest.mark.parametrize("rows", [1, 128])
def test_columns_keep_their_scales_however_a_function_cuts_them(device, fn, n, rows):
    check(fn, blocks(2, 130, 272, rows=129 - rows, device=device), blocks(n, 272, rows=rows, device=device))


def test_a_tuple_of_weights_a_batch_a_vector_and_no_depth(device):
    x, gate, up = (blocks(n, 272, rows=rows, device=device) for n, rows in [(70, 1), (200, 128), (200, 1)])
    check(swiglu, x, (gate, up))
    check(None, blocks(3, 70, 272, rows=1, device=device), blocks(3, 200, 272, rows=128, device=device))
    check(None, blocks(272, rows=1, device=device), gate)
    empty = [evtc.scaled(y.data[:, :0], y.scales[:, :0]) for y in (x, gate)]
    assert torch.equal(evtc.linear(*empty), torch.zeros(70, 200, device=device))


def test_scales_in_any_strides_and_dtype_and_operands_that_need_a_copy(device):
    x, weight = blocks(150, 601, rows=1, device=device), blocks(300, 601, rows=128, device=device)
    x = evtc.scaled(x.data, x.scales.T.contiguous().T)
    b = evtc.scaled(weight.data.T.contiguous(), weight.scales.T.bfloat16())
    assert_close(evtc.gemm(x, b), values(x) @ values(b))
    assert_close(evtc.gemm(b.mT, x.mT), (values(x) @ values(b)).T)
    assert_close(x.dequantize(), values(x))


def test_a_quantised_output_is_the_next_operand(device):
    x, w1, w2 = (blocks(n, k, rows=r, device=device) for n, k, r in [(300, 272, 1), (768, 272, 128), (72, 384, 128)])
    with poisoned():
        hidden = evtc.linear(x, w1, quantised_swiglu)
    want = swiglu(values(x) @ values(w1).T)
    assert_close(hidden.scales, want.unflatten(-1, (-1, 128)).abs().amax(-1) / 448)
    assert hidden.dtype == E4M3
    assert (values(hidden) - want).norm() < 0.03 * want.norm()  # rounding to e4m3 leaves 0.026
    assert_close(evtc.mlp(x, w1, w2, quantised_swiglu), values(hidden) @ values(w2).T)


def gated(x, gate, up_data, up_scales):
    return F.silu(evtc.linear(x, gate)) * (x @ evtc.scaled(up_data, up_scales).mT)


def test_inside_a_function_siblings_share_a_kernel(device):
    x, gate, up = (blocks(n, 272, rows=rows, device=device) for n, rows in [(70, 1), (200, 128), (200, 128)])
    assert_close(evtc.fuse(gated)(x, gate, *up), F.silu(values(x) @ values(gate).T) * (values(x) @ values(up).T))
    assert len(evtc.fuse(gated, arch="sm_90a").compile(x, gate, *up).kernels) == 1


def experts(x, weight, offs, bias):
    return evtc.grouped_gemm(x, weight.mT, biased, evtc.per_group(bias), offs=offs)


@pytest.mark.parametrize(("left", "right", "dtype"), [(1, 128, E4M3), (128, 1, E4M3), (0, 128, torch.int8)])
def test_ragged_rows(device, left, right, dtype):
    counts, n = ([2700, 0, 1301, 3, 4500], 1224) if device == "cuda" else ([70, 0, 130, 3], 136)
    x = blocks(sum(counts) + 5, 272, rows=left, device=device, dtype=dtype)
    weight, bias = blocks(len(counts), n, 272, rows=right, device=device, dtype=dtype), randn(5, n, device=device)
    offs, bias = torch.tensor(counts, device=device).cumsum(0), bias[: len(counts)].float().requires_grad_()
    groups = zip(values(x).split([*counts, 5]), values(weight), bias.double(), strict=False)
    want = F.pad(torch.cat([biased(rows @ w.T, b) for rows, w, b in groups]), (0, 0, 0, 5))
    gradient = torch.autograd.grad(want.sum(), bias)[0].double()
    for call in (experts, evtc.fuse(experts)):
        with poisoned():
            got = call(x, weight, offs, bias)
        assert_close((got, torch.autograd.grad(got.sum(), bias)[0]), (want, gradient))


@pytest.mark.parametrize("recompute", [False, True])
def test_only_the_functions_arguments_get_gradients(device, recompute):
    x, weight = blocks(70, 272, rows=1, device=device), blocks(200, 272, rows=128, device=device)
    bias, plan = torch.randn(200, device=device, requires_grad=True), evtc.Linear(biased, recompute=recompute)
    want = torch.autograd.grad(biased(values(x) @ values(weight).T, bias).sum(), bias)
    assert_close(torch.autograd.grad(plan(x, weight, bias).sum(), bias), (want[0].double(),))
    offs, stacked = torch.tensor([70], device=device), evtc.scaled(weight.data[None], weight.scales[None])
    for tensor in x:
        tensor.requires_grad_()
        for call in (lambda: plan(x, weight, bias), lambda: experts(x, stacked, offs, bias[None])):
            with pytest.raises(evtc.OperandError, match="evtc gives these none"):
                call()
            with torch.no_grad():
                call()
        tensor.requires_grad_(False)


def test_new_sizes_autocast_and_torch_compile(device):
    weight, bias = blocks(200, 272, rows=128, device=device), randn(200, device=device)

    def layer(data, scales):
        return evtc.linear(evtc.scaled(data, scales), weight, biased, bias)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for m in (70, 131, 260):
        x = blocks(m, 272, rows=1, device=device)
        with torch.autocast(device, torch.bfloat16):
            got = layer(*x)
        assert_close((got, compiled(*x)), (biased(values(x) @ values(weight).T, bias),) * 2)


def test_what_does_not_fit_is_refused():
    x, weight = blocks(70, 272, rows=1, device="cpu"), blocks(200, 272, rows=128, device="cpu")
    across, offs = evtc.scaled(x.data, torch.ones(1, 272)), torch.tensor([272])
    for call, reason in [
        (lambda: evtc.scaled(weight.data, torch.ones(4, 3)), r"\(200, 3\) for blocks of 1×128.*\(2, 3\) for blocks"),
        (lambda: evtc.scaled(weight.data, torch.ones(())), "fits no block size"),
        (lambda: evtc.scaled(x.data.float(), x.scales), "takes float8"),
        (lambda: evtc.scaled(x.data, 2.0), "two tensors"),
        (lambda: evtc.linear(across, weight), "128 long in K"),
        (lambda: evtc.fuse(gated)(across, weight, *weight), "128 long in K"),
        (lambda: evtc.linear(x.data.bfloat16(), weight), "cannot mix"),
        (lambda: evtc.linear(x, (weight, weight.data)), "only some have scales"),
        (lambda: evtc.grouped_gemm(x, weight.mT, offs=offs), "not with ragged K"),
        (lambda: evtc.grouped_gemm(x, [weight.mT]), "not with lists"),
    ]:
        with pytest.raises(evtc.EvtcError, match=said(reason)):
            call()


def projected(accum, data, scales):
    return evtc.linear(accum.to(E4M3), evtc.scaled(data, scales))


def test_a_ragged_function_cannot_hold_a_scaled_product(device):
    x, w1, w2 = randn(20, 16, device=device), randn(2, 136, 16, device=device), randn(2, 16, 24, device=device)
    inner, offs = blocks(24, 136, rows=1, device=device), torch.tensor([7, 20], device=device)
    routes = torch.zeros(20, 1, dtype=torch.int64, device=device), randn(20, 1, device=device)
    for call in (
        lambda: evtc.grouped_gemm(x, w1.mT, projected, *inner, offs=offs),
        lambda: evtc.moe(x, w1, w2, *routes, projected, *inner),
    ):
        with pytest.raises(evtc.EpilogueError, match=said("cannot have block scales")):
            call()


class Layer(torch.nn.Module):
    def forward(self, data, scales, weight_data, weight_scales, offs):
        x, weight = evtc.scaled(data, scales), evtc.scaled(weight_data, weight_scales)
        return evtc.linear(x, weight, F.relu) if offs is None else evtc.grouped_gemm(x, weight.mT, F.relu, offs=offs)


@pytest.mark.parametrize("groups", [(), (1,)], ids=["dense", "ragged"])
def test_an_exported_program_checks_its_scales(device, groups):
    x, weight = blocks(70, 272, rows=1, device=device), blocks(*groups, 200, 272, rows=128, device=device)
    offs = torch.tensor([70], device=device) if groups else None
    unguarded = torch.export.export(Layer(), (*x, *weight, offs)).graph_module
    assert_close(unguarded(*x, *weight, offs)[0], (values(x) @ values(weight).view(200, 272).T).relu())
    with pytest.raises(evtc.OperandError, match=said("fits no block size")):
        unguarded(*x, weight.data, weight.scales[..., :2].contiguous(), offs)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_a_gated_quantising_layer_is_one_kernel(arch):
    x, weight = blocks(4096, 2048, rows=1, device="meta"), blocks(4096, 2048, rows=128, device="meta")
    kernels = evtc.Linear(quantised_swiglu, arch=arch).compile(x, weight).kernels
    assert len(kernels) == 1
    assert arch != "sm_90a" or ("hopper" in kernels[0].name and not kernels[0].spill_bytes)


def test_a_cluster_is_refused_with_its_cause():
    x, weight = blocks(70, 272, rows=1, device="cpu"), blocks(200, 272, rows=128, device="cpu")
    with pytest.raises(evtc.OperandError, match="block scales only with `cluster` 1"):
        evtc.Gemm(arch="sm_90a", config={"cluster": 2}).compile(x, weight.mT)
