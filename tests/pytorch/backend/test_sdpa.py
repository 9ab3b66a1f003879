"""Calls of SDPA. evtc's kernels take only 16 bits, so the CPU has float32 and a GPU bfloat16."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from evtc.pytorch import gain
from evtc.pytorch.backend import _Fuser
from tests.pytorch.backend.common import FORCE, QuickInductor, step

LENGTH = 203
RECOMPUTED, READ = "taken, with the mask recomputed", "taken, with the mask read from memory"
NOTHING = torch.nn.Module()


@pytest.fixture
def graphs(monkeypatch, quick):
    """The code of each that reaches Inductor."""
    found, traced = [], QuickInductor.__call__
    monkeypatch.setattr(QuickInductor, "__call__", lambda *args: found.append(args[1].code) or traced(*args))
    return found


def operands(device, length=LENGTH, shared=2, width=16):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    tensors = (torch.randn(2, length, heads, width, device=device, dtype=dtype) for heads in (4, shared, shared))
    return [x.transpose(1, 2).requires_grad_() for x in tensors]


def documents(device, length=LENGTH):
    return (torch.rand(2, length, device=device) < 0.02).cumsum(-1)


def repeat_kv(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, 2 * heads, length, width)


def sdpa(q, k, v, mask, **options):
    return F.scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v), mask, **options)


def distance(q):
    index = torch.arange(q.shape[-2], device=q.device)
    return index[:, None] - index


def packed(q, ids):
    return (distance(q) >= 0) & (ids[:, None, :, None] == ids[:, None, None, :])


def assert_like_eager(function, *args, compiled=None):
    """Against float64. In 16 bits the error may be a little over that of PyTorch's plain formula."""
    compiled = compiled or torch.compile(function, fullgraph=True, **FORCE)
    wide = [x.double() if x.is_floating_point() else x for x in args]
    got, exact = step(NOTHING, compiled, *args), step(NOTHING, function, *wide)
    for x, y in zip(got[0], step(NOTHING, function, *args)[0], strict=True):
        assert (x.dtype, x.shape, x.stride(), x.requires_grad) == (y.dtype, y.shape, y.stride(), y.requires_grad)
    tolerance = 1e-5 if got[0][0].dtype == torch.float32 else 8e-3
    for position, (x, y) in enumerate(zip(got[0] + got[1], exact[0] + exact[1], strict=True)):
        assert (x.double() - y.double()).norm() <= tolerance * (y.double().norm() + 1), position


def lookups(q, ids):
    """As transformers writes it."""
    batch, index = torch.arange(2, device=q.device)[:, None, None, None], torch.arange(q.shape[-2], device=q.device)
    rows, cols = index[None, None, :, None], index[None, None, None, :]
    mask = rows.new_ones((), dtype=torch.bool) & (cols <= rows).to(q.device) & (ids[batch, rows] == ids[batch, cols])
    return mask.expand(2, -1, q.shape[-2], q.shape[-2])


def changed_later(q, ids):
    ids = ids + 1
    mask = packed(q, ids)
    ids.zero_()
    return mask


MASKS = {
    "lookups": (lookups, RECOMPUTED),
    "a constant window": (lambda q, ids: (distance(q) >= 0) & (distance(q) < 37), RECOMPUTED),
    "wholly masked rows": (lambda q, ids: (distance(q) >= 0) & (ids > 0)[:, None, None], RECOMPUTED),
    "additive": (lambda q, ids: torch.where(packed(q, ids), -0.1 * distance(q), -math.inf).to(q.dtype), RECOMPUTED),
    "padding": (lambda q, ids: (ids < 2)[:, None, None], READ),
    "a sum along rows": (lambda q, ids: packed(q, ids).cumsum(-1) % 3 == 1, READ),
    "changed later": (changed_later, READ),
    "made in place": (lambda q, ids: packed(q, ids).logical_or_(distance(q) == 9), READ),
}


@pytest.mark.parametrize("name", MASKS)
def test_how_a_mask_is_read(name, graphs, reports):
    check_mask(name, "cpu", graphs, reports)


@pytest.mark.parametrize("name", ["wholly masked rows", "made in place"])
def test_a_mask(name, device, graphs, reports):
    check_mask(name, device, graphs, reports)


def check_mask(name, device, graphs, reports):
    make, how = MASKS[name]
    assert_like_eager(lambda q, k, v, ids: sdpa(q, k, v, make(q, ids), scale=0.3), *operands(device), documents(device))
    assert f"1 attention {how}" in reports()[0]
    assert "scaled_dot_product" not in graphs[0] and "reshape" not in graphs[0].partition("evtc.call")[0]


def test_layers_share_a_mask_that_is_also_returned(device, graphs, reports):
    def layers(q, k, v, ids):
        mask = lookups(q, ids)
        return sdpa(sdpa(q, k, v, mask), k, v, mask), mask

    assert_like_eager(layers, *operands(device), documents(device))
    assert f"2 attentions {RECOMPUTED}" in reports()[0]


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_finite_fills_is_a_mean(fill, graphs, reports):
    """PyTorch's fused backward loses such a row's sum, and in float64 the fill would not swallow the scores."""
    args = *operands("cpu", 19), torch.full((19, 19), fill).triu()
    got, want = step(NOTHING, torch.compile(sdpa, **FORCE), *args), step(NOTHING, chosen, *args)
    torch.testing.assert_close(got, want)
    assert READ in reports()[0]


def test_an_additive_mask_gets_its_gradient(device, graphs, reports):
    q, k, v = operands(device)
    bias = torch.randn(4, LENGTH, LENGTH).to(q).masked_fill(distance(q) < 0, -math.inf).requires_grad_()
    with torch.no_grad():
        bias[:, 5] = -math.inf
    compiled = torch.compile(sdpa, **FORCE)
    got, want = (step(NOTHING, compiled, q, k, v, bias), step(NOTHING, sdpa, *(x.double() for x in (q, k, v, bias))))
    for x, y in zip(got[0] + got[1][4:], want[0] + want[1][4:], strict=True):
        assert (x - y).norm() <= (1e-5 if device == "cpu" else 8e-3) * y.norm()
    assert not got[0][0][:, :, 5].any() and READ in reports()[0]


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_recomputed_bias_has_a_gradient_only_where_eager_does(is_trained, graphs, reports):
    def alibi(q, k, v, slopes):
        with torch.set_grad_enabled(is_trained):
            bias = -slopes[:, None, None] * distance(q).abs()
        return sdpa(q, k, v, bias)

    assert_like_eager(alibi, *operands("cpu", 19), torch.rand(4, requires_grad=True))
    assert (RECOMPUTED if is_trained else "taken") in reports()[0]


def test_open_sizes(device, graphs, reports):
    def attend(q, k, v, ids):
        return sdpa(q, k, v, lookups(q, ids), scale=q.shape[-1] ** -0.4)

    compiled = torch.compile(attend, fullgraph=True, **FORCE)
    for length in (LENGTH, 150, 77):
        assert_like_eager(attend, *operands(device, length), documents(device, length), compiled=compiled)
    assert [RECOMPUTED in report for report in reports()] == [True, True]


def test_under_autocast_a_mask_is_rounded_too(graphs, reports):
    q, k, v = (x.detach() for x in operands("cpu"))
    mask = torch.where(distance(q) > 0, 0, torch.finfo(torch.float32).min)  # which is -inf in bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.compile(sdpa, **FORCE)(q, k, v, mask)
    want = sdpa(*(x.bfloat16().double() for x in (q, k, v, mask)))
    assert got.dtype == torch.bfloat16 and (got - want).norm() < 8e-3 * want.norm() and not got[:, :, 0].any()
    assert READ in reports()[0]


def test_in_a_checkpoint(graphs, reports):
    def attend(q, k, v, ids):
        return checkpoint(sdpa, q, k, v, packed(q, ids), use_reentrant=False)

    assert_like_eager(attend, *operands("cpu", 19), documents("cpu", 19))
    assert READ in reports()[0]


CONSTANTS = {
    "documents from positions": (
        lambda q: lookups(q, distance(q)[:2].diff(prepend=distance(q)[:2, :1] + 1).ne(-1).cumsum(-1)),
        "causal",
    ),
    "a window past the length": (lambda q: (distance(q) >= 0) & (distance(q) < LENGTH), "causal"),
    "additive": (lambda q: torch.full((LENGTH, LENGTH), -math.inf, dtype=q.dtype, device=q.device).triu(1), "causal"),
    "all": (lambda q: distance(q) < LENGTH, "full"),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_mask_that_needs_no_tensor_is_dropped(name, device, graphs, reports):
    make, pattern = CONSTANTS[name]
    assert_like_eager(lambda q, k, v: sdpa(q, k, v, make(q)), *operands(device))
    assert f"which is always {pattern}" in reports()[0] and "evtc" not in graphs[0]
    assert re.search(f"attn_mask = None.*is_causal = {pattern == 'causal'}.*enable_gqa = True", graphs[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda q: (distance(q) >= 0) & (distance(q) < 18),
        lambda q: distance(q)[:1] >= 0,
        lambda q: torch.stack([distance(q) >= 0, distance(q) >= -1])[:, None],
        lambda q: (distance(q) < 0).to(q.dtype) * -2,
        lambda q: (distance(q) >= 0) | (torch.rand(19, 19) > 2),
    ],
    ids=["but for a corner", "one row", "in one sequence", "finite", "random"],
)
def test_a_mask_that_is_nearly_causal_is_kept(make, graphs, reports):
    assert_like_eager(lambda q, k, v: sdpa(q, k, v, make(q)).sin() + q, *operands("cpu", 19))
    assert "attention taken" in reports()[0]


PLAIN = "1 attention taken, as a plain causal call"


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_plain_causal_call_is_taken_where_that_is_faster(has_mask, device, graphs, reports, monkeypatch):
    def attend(q, k, v):
        return sdpa(q, k, v, distance(q) >= 0 if has_mask else None, is_causal=not has_mask, scale=0.2)

    monkeypatch.setattr(gain, "beats_cudnn", lambda *examples: True)
    assert_like_eager(attend, *operands(device, width=64))
    assert PLAIN in reports()[0] and "left" not in reports()[0] and "scaled_dot_product" not in graphs[0]


def causal(q, k, v):
    return sdpa(q, k, v, None, is_causal=True)


@pytest.mark.parametrize("place", ["around the compiled call", "around a checkpoint"])
def test_a_chosen_kernel_is_kept(place, graphs, reports, monkeypatch):
    def checkpointed(*args):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return checkpoint(causal, *args, use_reentrant=False)

    monkeypatch.setattr(gain, "beats_cudnn", lambda *examples: True)
    if place == "around a checkpoint":
        assert_like_eager(checkpointed, *operands("cpu", 19))
    else:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert_like_eager(causal, *operands("cpu", 19))
    assert "taken" not in reports()[0]


def test_a_plain_causal_call_that_fails_is_put_back_and_reported(graphs, reports, monkeypatch):
    monkeypatch.setattr(gain, "beats_cudnn", lambda *examples: True)
    monkeypatch.setattr(_Fuser, "_replace", lambda *args: 1 / 0)
    assert_like_eager(causal, *operands("cpu", 19))
    assert "ZeroDivisionError" in reports()[0] and "scaled_dot_product" in graphs[0]


def test_a_plain_causal_call_is_as_accurate_as_pytorchs_and_saves_no_more(device, graphs, reports, monkeypatch):
    """Values far from 0 are the worst for a backward that has only the rounded output."""

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def run(function, *args):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(id(x), x), lambda x: x):
            results, gradients = step(NOTHING, function, *args)
        return [results[0], *gradients], sum(x.numel() >= args[0].numel() for x in saved.values())

    monkeypatch.setattr(gain, "beats_cudnn", lambda *examples: True)
    q, k, v = (x.detach().bfloat16() for x in operands(device, 197, shared=4, width=64))
    args = [x.requires_grad_() for x in (q, k, v + 4)]
    (got, saved), (eager, most) = run(torch.compile(attend, **FORCE), *args), run(attend, *args)
    for x, y, exact in zip(got, eager, run(attend, *(x.double() for x in args))[0], strict=True):
        assert (x - exact).norm() <= 1.1 * (y - exact).norm()
    assert PLAIN in reports()[0] and 4 <= saved <= most


@pytest.mark.parametrize(
    ("shape", "shared", "is_taken"),
    [
        ((8, 32, 2048, 64), 8, True),
        ((2, 16, 8192, 128), 16, True),
        ((32, 12, 512, 64), 12, False),
        ((64, 32, 256, 64), 8, False),
        ((1, 8, 2048, 64), 2, False),
        ((8, 32, 2048, 80), 8, False),
    ],
    ids=["shared keys", "long", "not long", "short", "few tiles", "padded heads"],
)
def test_where_a_plain_causal_call_is_faster(shape, shared, is_taken, monkeypatch):
    q, k = (torch.empty(shape[0], n, *shape[2:], device="meta", requires_grad=True) for n in (shape[1], shared))
    assert not gain.beats_cudnn(q, k, k, q)
    monkeypatch.setattr(gain, "is_tuned", lambda device: True)
    assert gain.beats_cudnn(q, k, k, q) == is_taken
    assert not gain.beats_cudnn(q.mT.contiguous().mT, k, k, q)
    assert not gain.beats_cudnn(q, k, k, q.detach()) and not gain.beats_cudnn(q, k[:, :, 1:], k[:, :, 1:], q)


def test_a_constant_that_a_custom_op_changes_is_read(graphs, reports):
    def attend(q, k, v):
        mask = distance(q) >= 0
        torch.ops.sdpa_test.show_last(mask)
        return sdpa(q, k, v, mask)

    library = torch.library.Library("sdpa_test", "FRAGMENT")
    library.define("show_last(Tensor(a!) mask) -> ()")
    library.impl("show_last", lambda mask: mask.__setitem__((..., -1), True), "CPU")
    library.impl("show_last", lambda mask: None, "Meta")
    assert_like_eager(attend, *operands("cpu", 19))
    assert READ in reports()[0]


def rewritten(x):
    y = repeat_kv(x := x * 2)
    x.zero_()
    return y


REPEATS = {
    "interleaved": (lambda x: x.repeat_interleave(2, dim=1), True),
    "rows first": (
        lambda x: x.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2),
        True,
    ),
    "contiguous": (lambda x: repeat_kv(x).contiguous(), True),
    "in turn": (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), False),
    "changed afterwards": (rewritten, False),
}


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads_are_read_in_place(name, has_mask, graphs):
    repeat, is_undone = REPEATS[name]

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask if has_mask else None)

    assert_like_eager(attend, *operands("cpu", 19), torch.rand(19, 19) < 0.7)
    assert ("evtc.call" in graphs[0]) == has_mask
    assert bool(re.search("repeat|expand", graphs[0])) != is_undone


def chosen(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, mask)


@pytest.mark.parametrize(
    ("function", "width", "reason"),
    [
        (lambda *args: sdpa(*args, dropout_p=1e-12), 16, "it has dropout"),
        (chosen, 16, "chosen by sdpa_kernel"),
        (sdpa, 264, "a head size is over 256"),
        (lambda q, k, v, mask: F.scaled_dot_product_attention(q[0, :2], k[0], v[0], mask), 16, "4 dimensions"),
    ],
)
def test_what_is_left(function, width, reason, graphs, reports):
    assert_like_eager(function, *operands("cpu", 19, width=width), torch.rand(19, 19) < 0.7)
    assert reason in reports()[0] and "evtc" not in graphs[0] and "enable_gqa" not in graphs[0]


def test_through_inductor(device, reports):
    """With a length of its own: torch 2.11 reuses cuDNN's backward for a gradient in another layout, wrongly."""

    def attend(q, k, v, ids):
        return sdpa(sdpa(q, k, v, lookups(q, ids)), k, v, distance(q) >= 0).transpose(1, 2).flatten(2)

    assert_like_eager(attend, *operands(device, 211), documents(device, 211))
    assert RECOMPUTED in reports()[0] and "always causal" in reports()[0]


@pytest.mark.parametrize("name", ["mask", "keys"])
def test_an_input_that_is_copied_and_then_overwritten(name, reports):
    def attend(q, k, v, mask):
        result = sdpa(q, k.clone(), v, mask.clone())
        (mask if name == "mask" else k).zero_()
        return result

    q, k, v = operands("cpu", 19)
    assert_like_eager(attend, q, k.detach(), v, torch.rand(19, 19) < 0.7)
    assert "an input that is changed in place" in reports()[0]
