"""Head sizes, head counts, layouts and lengths."""

import math

import pytest
import torch

import evtc
from evtc.backends.cuda import sweep
from evtc.compiler import cuda
from evtc.operators.attention import steps
from tests.gradients import frozen, gradients_of, leaves_like, saved_by
from tests.operators.attention.common import biased, check, eager, heads, qkv, softcap
from tests.support import assert_accurate, poisoned, randn

odd = pytest.mark.odd


@odd
@pytest.mark.parametrize(
    "widths",
    [(8, 8), (40, 24), (80, 80), (128, 64), (64, 136), (192, 128), (256, 256), (248, 16), (224, 32), (20, 3)],
    ids=str,
)
def test_head_sizes(widths, device):
    check(softcap, *qkv(device, 141, 203, widths=widths), 3.0, is_causal=True, q_offset=30)


@pytest.mark.parametrize("width", [64, 96, 128, 192, 224])
def test_one_sweep_gives_dq_too_only_for_heads_of_up_to_128(width):
    with cuda.drafting():
        built = evtc.Attention(arch="sm_90a").compile(*leaves_like(qkv("meta", 300, 300, widths=(width, 32))))
        assert any("attention_dq.cuh" in kernel.source for kernel in built.backward_kernels) == (width <= 128)


@odd
@pytest.mark.parametrize("tiles", [1, 256], ids=["folded", "apart"])
@pytest.mark.parametrize("counts", [(6, 2, 2), (6, 1, 1), (12, 3, 2), (4, 4, 1)], ids=str)
def test_head_counts(counts, tiles, device, monkeypatch):
    monkeypatch.setattr(steps, "_ENOUGH_TILES", tiles)
    check(softcap, *qkv(device, 141, 135, counts=counts), 3.0, is_causal=True)


@odd
@pytest.mark.parametrize("is_trained", [False, True])
def test_heads_that_share_a_tile_each_have_their_own_arguments(is_trained, device, monkeypatch):
    """Without that gradient, which is a sum over each head's steps, they take every step together."""
    monkeypatch.setattr(steps, "_ENOUGH_TILES", 1)
    bias = randn(6, 1, 391, device=device)
    check(biased, *qkv(device, 397, 391, counts=(6, 2, 2)), bias if is_trained else frozen(bias), is_causal=True)


@pytest.mark.parametrize(("heads", "tiles", "steps", "band"), [(32, 64, 64, 16), (16, 32, 224, 16), (1, 3, 2, 1)])
def test_bands_are_even_and_fill_the_gpu_twice(heads, tiles, steps, band):
    assert sweep._band(heads, tiles, steps, 132) == band


@odd
def test_transposed_heads_are_not_copied(device):
    q, k, v = randn(2, 133, 3, 4, 64, device=device).requires_grad_().transpose(1, 3).unbind(2)
    gradients = check(softcap, q, k, v, 3.0)
    out, saved = saved_by(lambda *inputs: evtc.attention(*inputs, softcap, 3.0), q, k, v)
    assert all(x.transpose(1, 2).is_contiguous() for x in (out, *gradients))
    assert [x.shape for x in saved] == [(2, 2, 4, 133), out.shape]


@odd
def test_any_strides_and_alignment(device):
    q = randn(2, 3, 64, 70, device=device).mT
    k = randn(2, 3, 90, 65, device=device)[..., 1:]
    padding = torch.full((2, 3, 100, 72), math.nan, device=device, dtype=q.dtype)
    check(softcap, q, k, padding[:, :, 10:, 8:].normal_(), 3.0)


@odd
@pytest.mark.parametrize(
    "batches", [[(), (), ()], [(3,), (1,), (1,)], [(2, 3, 4), (2, 3, 2), (2, 3, 2)], [(2, 4), (1, 2), (2,)]], ids=str
)
def test_batch_dimensions(batches, device):
    q, k, v = (randn(*batch, length, 64, device=device) for batch, length in zip(batches, (70, 90, 90), strict=True))
    check(softcap, q, k, v, 3.0)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "qv"])
def test_only_the_gradients_asked_for(wanted, device):
    inputs = [x if name in wanted else frozen(x) for name, x in zip("qkv", qkv(device, 70, 90), strict=True)]
    assert len(check(softcap, *inputs, 3.0, return_lse=True)) == len(wanted)


def test_an_expanded_gradient_and_one_of_the_logsumexp_alone(device):
    inputs = qkv(device, 70, 90)

    def gradients(attention, dtype):
        q, k, v = leaves = leaves_like(inputs, dtype)
        out, lse = attention(q, k, v, softcap, 3.0, return_lse=True)
        *of_lse, dv = torch.autograd.grad(lse.sum(), leaves, retain_graph=True, allow_unused=True)
        assert dv is None
        return [*of_lse, *torch.autograd.grad(out.sum(), leaves)]

    assert_accurate(gradients(evtc.attention, None), gradients(eager, torch.float64), gradients(eager, None))


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_nothing_to_attend_to(batch, queries, keys, device):
    inputs = leaves_like(qkv(device, queries, keys, batch=(batch,)))
    with poisoned():
        (out, lse), gradients = gradients_of(lambda *x: evtc.attention(*x, return_lse=True), inputs, [])
    assert out.shape == (batch, 3, queries, 64) and lse.isneginf().all()
    assert [g.shape for g in gradients] == [x.shape for x in inputs] and not any(x.any() for x in (out, *gradients))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wider_floats_run_in_the_interpreter(dtype, device):
    inputs = qkv(device, 70, 90, counts=(4, 2, 2), dtype=dtype)
    if (device, dtype) == ("cuda", torch.float32):
        with pytest.raises(evtc.OperandError, match="bfloat16 or float16"):
            evtc.attention(*inputs)
    else:
        check(softcap, *inputs, 3.0, is_causal=True, return_lse=True, floor=1e-14)


@pytest.mark.cuda
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("config", [None, {"tile_n": 32, "pingpong": False, "stages": 2}], ids=["default", "short"])
def test_several_tiles_for_each_thread_block(config, is_causal):
    inputs = qkv("cuda", 1100, 1025, batch=(3,), counts=(24, 12, 12), widths=(128, 128))
    check(softcap, *inputs, 3.0, is_causal=is_causal, config=config)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [64, 128])
def test_dq_has_the_same_bits_on_each_run_and_beside_another_stream(width):
    leaves = leaves_like(qkv("cuda", 2100, 2200, counts=(8, 4, 4), widths=(width, width)))
    g, found = torch.randn_like(leaves[0]), []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            own = leaves_like(leaves)
            found.append(torch.autograd.grad(evtc.attention(*own, softcap, 3.0), own, g))
    torch.cuda.synchronize()
    assert all(torch.equal(x, y) for gradients in found for x, y in zip(gradients, found[0], strict=True))


@pytest.mark.cuda
def test_a_sequence_of_65536_takes_linear_memory():
    q, k, v = leaves_like([heads((1,), 2, 65536, 128, "cuda") for _ in range(3)])
    g, rows = torch.zeros_like(q), slice(65536 - 200, None)
    g[:, :, rows].normal_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = evtc.attention(q, k, v, softcap, 3.0, is_causal=True)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), g)
    assert torch.cuda.max_memory_allocated() - before < 7.1 * q.nbytes  # dq is summed in float32

    def last_rows(dtype):
        leaves = leaves_like([q[:, :, rows], k, v], dtype)
        result = eager(*leaves, softcap, 3.0, is_causal=True, q_offset=rows.start)
        return [result, *torch.autograd.grad(result, leaves, g[:, :, rows].to(result.dtype))]

    assert_accurate([out[:, :, rows], dq[:, :, rows], dk, dv], last_rows(torch.float64), last_rows(None))
