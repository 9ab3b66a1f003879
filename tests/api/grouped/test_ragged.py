import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler import cuda, tuned
from tests.api.grouped.common import SIZES, by_rows, check_ragged, ends, ragged_operands, spans
from tests.gradients import frozen
from tests.support import assert_accurate, poisoned, randn


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def routed(accum, bias, weight, scale, residual):
    return F.gelu(accum + bias) * weight * scale + residual


def shifted(accum, bias, scale):
    return torch.tanh(accum / 8 + bias) * scale, accum.sum(1)


def routed_arguments(a, b, device):
    (rows, _), (groups, _, n) = a.shape, b.shape
    return [randn(*shape, device=device, dtype=a.dtype) for shape in [(groups, n), (rows, 1), (n,), (rows, n)]]


def test_empty_and_tiny_groups(device):
    a = torch.zeros(135, 64, device=device, dtype=torch.bfloat16)
    b = torch.zeros(3, 64, 48, device=device, dtype=torch.bfloat16)
    a[:, 0], b[:, 0, :24], b[:, 0, 24:] = 1, 1, 2
    with poisoned():
        y = evtc.grouped_gemm(a, b, swiglu, offs=ends([5, 0, 130], device))
    assert torch.equal(y, torch.full((135, 24), 1.4621, device=device, dtype=torch.bfloat16))


@pytest.mark.parametrize("layout", "rc")
def test_gating(device, layout):
    a, b, offs = ragged_operands(SIZES, 304, 72, device, spare=3, layout=layout)
    _, of_b = check_ragged(swiglu, a, b, offs)
    assert of_b.stride() == b.stride()


@pytest.mark.parametrize("tile_m, pingpong", [(128, True), (192, True), (256, False)])
def test_groups_that_leave_a_tiles_last_block_empty(device, tile_m, pingpong):
    a, b, offs = ragged_operands([tile_m - 128 + n for n in (1, 64, 65, 0, 128, 129, 192)], 304, 200, device, spare=3)
    plan = evtc.GroupedGemm(swiglu, config={"tile_m": tile_m, "tile_n": 128, "pingpong": pingpong, "cluster": 1})
    check_ragged(swiglu, frozen(a), frozen(b), offs, via=plan)


def test_empty_experts_get_exactly_zero(device):
    a, b, offs = ragged_operands([0, 24, 0, 8, 0], 48, 64, device)
    _, of_b = check_ragged(swiglu, a, b, offs)
    assert [bool(each.any()) for each in of_b] == [False, True, False, True, False]


def test_every_kind_of_argument(device):
    a, b, offs = ragged_operands(SIZES, 40, 72, device, spare=9)
    check_ragged(routed, a, b, offs, *routed_arguments(a, b, device), kinds="grar")


@pytest.mark.odd
def test_padding_rows_reach_nothing(device):
    a, b, offs = ragged_operands(SIZES, 40, 72, device, spare=150)
    bias, weight, scale, residual = arguments = routed_arguments(a, b, device)
    g, used = torch.randn_like(residual), sum(SIZES)
    leaves = [x.requires_grad_() for x in (a, b, *arguments)]

    def step():
        with poisoned():
            y = evtc.grouped_gemm(a, b, routed, evtc.per_group(bias), weight, scale, residual=residual, offs=offs)
            return y, *torch.autograd.grad(y, leaves, g)

    clean = step()
    for x in (a, weight, residual, g):
        x.data[used:] = math.nan
    for got, want in zip(step(), clean, strict=True):
        assert torch.equal(got, want)
        assert len(got) != len(a) or not got[used:].any()


@pytest.mark.odd
def test_a_nan_stays_in_its_group(device):
    a, b, offs = ragged_operands([5, 9, 70], 48, 64, device)
    a[5:14] = math.nan
    y = evtc.grouped_gemm(a.requires_grad_(), b.requires_grad_(), swiglu, offs=offs)
    y.backward(torch.randn_like(y))
    assert [bool(each.isnan().any()) for each in b.grad] == [False, True, False]
    assert y.isnan().any(1).tolist() == a.grad.isnan().any(1).tolist() == [5 <= row < 14 for row in range(84)]


def test_reductions_over_rows_are_stacked(device):
    def statistics(accum):
        return accum.sum(0), accum.square().sum(), accum.logsumexp(-1), accum - accum.mean(0)

    check_ragged(statistics, *ragged_operands(SIZES, 296, 40, device, torch.float32, spare=2), stacked=(0, 1))


def test_extremes_and_spread_over_rows(device):
    def statistics(accum):
        return accum.amax(0), accum.argmax(0), accum.var(0)

    a, b, offs = ragged_operands([5, 130, 2], 40, 40, device, torch.float32)
    check_ragged(statistics, frozen(a), b, offs, stacked=(0, 1, 2))
    top, _, variance = evtc.grouped_gemm(a, b, statistics, offs=ends([5, 0, 132], device))
    assert top[1].isneginf().all() and variance[1].isnan().all()


@pytest.mark.parametrize("n", [40, 600])
def test_reductions_within_a_row(device, n):
    def normalised(accum):
        heads = accum.unflatten(-1, (2, -1))
        return heads.softmax(-1).flatten(1), heads.sum(-1)

    a, b, offs = ragged_operands(SIZES, n, 40, device, spare=2)
    check_ragged(normalised, frozen(a), frozen(b), offs)


def test_rows_count_from_each_groups_first(device):
    def causal(accum):
        rows = accum.shape[0]
        return torch.where(evtc.rows(accum) >= evtc.cols(accum), accum, 0) / math.sqrt(max(rows, 1)) + (rows > 5)

    check_ragged(causal, *ragged_operands(SIZES, 40, 40, device, torch.float32, spare=2))


def test_dropout_differs_by_group_and_its_gradient_has_the_same_mask(device):
    def dropped(accum, shift):
        return F.dropout(accum + shift, 0.5), torch.rand(accum.shape[1])

    a, b, offs = ragged_operands([64, 64], 256, 40, device, torch.float32)
    shift = torch.ones(128, 256, device=device, requires_grad=True)
    torch.manual_seed(1)
    y, noise = evtc.grouped_gemm(a, b, dropped, shift, offs=offs)
    y.sum().backward()
    kept = y != 0
    assert torch.equal(shift.grad, 2.0 * kept)
    assert 0.45 < kept.float().mean() < 0.55 and 0.45 < (kept[:64] == kept[64:]).float().mean() < 0.55
    assert (noise[0] != noise[1]).float().mean() > 0.99
    torch.manual_seed(1)
    assert torch.equal(evtc.grouped_gemm(a, b, dropped, shift, offs=offs)[0], y)


def test_recompute(device):
    plan = evtc.GroupedGemm(swiglu, recompute=True)
    check_ragged(swiglu, *ragged_operands(SIZES, 48, 64, device, spare=3), via=plan)


@pytest.mark.odd
def test_ragged_k(device):
    total = sum(SIZES) + 3
    a, b = randn(total, 40, device=device).mT, randn(total, 72, device=device)
    a[:, -3:], b[-3:] = math.nan, math.nan
    bias, scale = randn(len(SIZES), 72, device=device), randn(40, 1, device=device)
    check_ragged(shifted, a, b, ends(SIZES, device, torch.int64), bias, scale, kinds="ga")


@pytest.mark.odd
def test_over_a_thousand_groups(device):
    sizes = (torch.randint(0, 4, (1100,)) * (torch.rand(1100) < 0.3)).tolist()
    a, b, offs = ragged_operands(sizes, 48, 64, device)
    g = randn(len(a), 48, device=device)
    with poisoned():
        y = evtc.grouped_gemm(a.requires_grad_(), b.requires_grad_(), offs=offs)
        got = y, *torch.autograd.grad(y, (a, b), g)
    group = torch.repeat_interleave(torch.tensor(sizes, device=device))
    x, w = a.detach().double().requires_grad_(), b.detach().double().requires_grad_()
    want = (x[:, None] @ w[group]).squeeze(1)
    assert_accurate(got, (want, *torch.autograd.grad(want, (x, w), g.double())))


@pytest.mark.parametrize(("sizes", "spare", "k"), [([0, 0], 0, 64), ([0, 0], 7, 64), ([3, 4], 0, 0), ([1], 0, 64)])
def test_degenerate_sizes(device, sizes, spare, k):
    a, b, offs = ragged_operands(sizes, 48, k, device, spare=spare)
    check_ragged(lambda x, bias: x + bias, a, b, offs, randn(len(sizes), 48, device=device), kinds="g")


def test_no_groups():
    a, b, offs = ragged_operands([], 48, 64, "cpu", spare=4)
    with poisoned():
        y = evtc.grouped_gemm(a.requires_grad_(), b.requires_grad_(), offs=offs)
        y.sum().backward()
    assert y.shape == (4, 48) and not y.any() and not a.grad.any() and b.grad.shape == (0, 64, 48)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float64])
def test_other_dtypes(device, dtype):
    a, b, offs = ragged_operands(SIZES, 48, 64, device, dtype, spare=3, layout="c")
    want = by_rows(None, a.double(), b.double(), offs, (), "")
    assert_accurate(evtc.grouped_gemm(a, b, offs=offs), want, floor=3e-4 if dtype.itemsize == 1 else 1e-14)


def test_out_updates_in_place(device):
    a, b, offs = ragged_operands(SIZES, 48, 64, device, spare=3)
    residual = randn(len(a), 48, device=device)
    want = by_rows(torch.add, a.double(), b.double(), offs, [residual.double()], "r")
    assert evtc.grouped_gemm(a, b, torch.add, residual, offs=offs, out=residual) is residual
    assert_accurate(residual, want)

    total = b.clone()
    want = torch.stack(
        [b[i].double() + a[rows].double().mT @ residual[rows].double() for i, rows in enumerate(spans(offs))]
    )
    evtc.grouped_gemm(a.mT, residual, torch.add, evtc.per_group(total), offs=offs, out=total)
    assert_accurate(total, want)


def test_autocast():
    a, b, offs = ragged_operands(SIZES, 48, 64, "cpu", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y = evtc.grouped_gemm(a.requires_grad_(), b, swiglu, offs=offs)
    assert torch.equal(y, evtc.grouped_gemm(a.bfloat16(), b.bfloat16(), swiglu, offs=offs))
    assert torch.autograd.grad(y.sum(), a)[0].dtype == torch.float32


@pytest.mark.cuda
def test_a_cuda_graph_follows_new_routing():
    a, b, offs = ragged_operands(SIZES, 48, 64, "cuda", spare=27)
    g = randn(len(a), 24, device="cuda")

    def step(offs):
        y = evtc.grouped_gemm(a, b, swiglu, offs=offs)
        return y.detach(), *torch.autograd.grad(y, (a, b), g)

    a.requires_grad_(), b.requires_grad_()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(offs)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(offs)
    for sizes in [(200, 0, 0, 0, 0), (0, 1, 2, 3, 4), (0, 0, 0, 0, 0), (40, 40, 40, 40, 40)]:
        offs.copy_(ends(sizes, "cuda"))
        graph.replay()
        assert all(map(torch.equal, captured, step(ends(sizes, "cuda"))))
        assert_accurate(captured[0], by_rows(swiglu, a.double(), b.double(), offs, (), ""))


BAD_OFFS = {"decreasing": [90, 20, 150], "negative": [-7, 60, 173], "past_the_end": [90, 90, 2**32 + 100]}


def call_with(case, device, dtype=torch.bfloat16):
    """With good ends, and then with bad ones. The last case is of ragged K."""
    a, b, _ = ragged_operands([90, 0, 83], 48, 64, device, dtype)
    for offs in ([90, 90, 173], BAD_OFFS[case]):
        arguments = (a.mT, a) if case == "past_the_end" else (a, b, swiglu)
        evtc.grouped_gemm(*arguments, offs=torch.tensor(offs, device=device)).cpu()
        print("finished", flush=True)


@pytest.mark.parametrize("case", BAD_OFFS)
def test_the_interpreter_refuses_bad_offs(device, case):
    with pytest.raises(evtc.OperandError, match="`offs` has group"):
        call_with(case, device, torch.float64)


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["decreasing", "past_the_end"])
def test_the_gpu_stops_at_bad_offs(case):
    command = [
        sys.executable,
        "-c",
        f"from tests.api.grouped.test_ragged import call_with; call_with({case!r}, 'cuda')",
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], check=False)
    assert done.stdout.count("finished") == 1 and "device-side assert" in done.stderr, done.stderr
    assert "offs never decreases" in done.stdout + done.stderr


@pytest.mark.parametrize("step", [1, 2])
def test_the_tuner_is_not_given_an_examples_bad_offs(step, monkeypatch):
    def build(lower, target, name, given, device, listed):
        seen.append((given[2].tolist(), given[2].stride()))
        return cuda.build(lower(target), target, name, listed)

    seen, (a, b, _) = [], ragged_operands([90, 0, 83], 48, 64, "cpu")
    monkeypatch.setattr(tuned, "build", build)
    offs = torch.tensor([90, -20, 999], dtype=torch.int32).repeat_interleave(step)[::step]
    evtc.GroupedGemm(arch="sm_90a", autotune=True).compile(a, b, offs=offs)
    assert seen == [([90, 90, 173], (step,))]


@pytest.mark.parametrize("total", [0, 173])
@pytest.mark.parametrize("form", ["rows", "stacked", "depth"])
def test_each_forward_has_a_kernel_that_checks_offs_and_no_product_does(form, total):
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(total, 64), (3, 64, 48)])
    plan = evtc.GroupedGemm((lambda accum: accum.sum(0)) if form == "stacked" else None, arch="sm_90a")
    offs = torch.empty(3, dtype=torch.int32, device="meta")
    kernels = plan.compile(*((a.mT, a) if form == "depth" else (a, b)), offs=offs).kernels
    assert [each.name.split("_")[-2] for each in kernels if b"offs never decreases" in each.cubin] == ["stream"]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_a_step_is_one_launch_for_each_product(arch):
    def meta(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    offs = torch.empty(128, dtype=torch.int32, device="meta")
    compiled = evtc.GroupedGemm(swiglu, arch=arch).compile(meta(65536, 2048), meta(128, 1536, 2048).mT, offs=offs)
    kind = "hopper" if arch == "sm_90a" else "portable"
    assert [each.name.split("_")[-2] for each in compiled.kernels] == [kind, "stream"]
    assert [each.name.split("_")[-2] for each in compiled.backward_kernels] == ["stream", kind, kind, "stream"]
    assert "copies" not in repr(compiled)
