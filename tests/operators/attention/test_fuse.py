"""Attention inside `evtc.fuse`, and inside another call's function."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler.compiled import CompiledGraph
from tests.gradients import check_against, frozen, leaves_like
from tests.operators.attention.common import alibi, biased, eager, qkv, softcap
from tests.pytorch.common import assert_same, compiled
from tests.support import assert_accurate, randn, said

HEAD = 64


def check(fn, *inputs, **options):
    """`fn` takes the attention to use, and then the inputs."""
    return check_against(
        functools.partial(evtc.fuse(fn), evtc.attention), functools.partial(fn, eager), *inputs, **options
    )


def block(attention, x, wq, wk, wv, wo, slopes):
    q, k, v = (F.linear(x, w).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (wq, wk, wv))
    return x + F.linear(attention(q, k, v, alibi, slopes, is_causal=True).transpose(1, 2).flatten(2), wo)


def block_inputs(device, length=70, slopes=False, shared=2):
    weights = [randn(n * HEAD, 4 * HEAD, device=device, scale=1 / 16) for n in (4, shared, shared, 4)]
    rates = 2.0 ** -torch.arange(2, 6, device=device)
    return [randn(2, length, 4 * HEAD, device=device), *weights, rates if slopes else frozen(rates)]


@pytest.mark.parametrize("slopes", [False, True])
def test_a_block_is_one_call(slopes, device):
    check(block, *block_inputs(device, slopes=slopes))


def test_a_block_copies_nothing():
    built = evtc.fuse(block).compile(evtc.attention, *leaves_like(block_inputs("cpu", shared=4)))
    assert len(built.steps) == 3
    assert not any("copy" in step or "clone" in step for step in built.backward_steps)


def test_values_far_from_zero_before_a_projection(device):
    """The row sums are then an epilogue's, and must be those of the rounded gradient that the sweeps read."""
    q, k, v = qkv(device, 200, 300)
    check(lambda attention, q, k, v, w: attention(q, k, v) @ w, q, k, v + 4, randn(HEAD, HEAD, device=device))


def test_joined_weights_with_rotary(device):
    def rotated(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def fn(attention, x, w, wo, cos, sin):
        q, k, v = F.linear(x, w).unflatten(-1, (3, 2, HEAD)).permute(2, 0, 3, 1, 4).unbind()
        out, lse = attention(rotated(q, cos, sin), rotated(k, cos, sin), v, softcap, 5.0, return_lse=True)
        return F.linear(out.transpose(1, 2).flatten(2), wo), lse.square()

    shapes = (2, 70, 96), (6 * HEAD, 96), (40, 2 * HEAD), (70, HEAD), (70, HEAD)
    check(
        fn,
        *(randn(*shape, device=device, scale=scale) for shape, scale in zip(shapes, (1, 0.1, 0.1, 1, 1), strict=True)),
    )


def test_a_modifier_reads_what_the_function_computed(device):
    def fn(attention, q, k, v, a, b):
        bias = a @ b
        bias[:, :3] = 0
        return attention(q, k, v, lambda s: s / math.sqrt(q.shape[-2]) + bias, scale=0.5)

    check(fn, *qkv(device, 70, 90), randn(70, 8, device=device, scale=0.3), randn(8, 90, device=device))


def relative(scores, q, rel):
    return scores + q @ rel.T


def test_a_modifier_with_a_product(device):
    (q, k, v), rel = qkv(device, 70, 90), randn(90, HEAD, device=device, scale=1 / 8)
    check_against(
        lambda q, k, v, rel: evtc.attention(q, k, v, relative, q, rel, is_causal=True),
        lambda q, k, v, rel: eager(q, k, v, relative, q, rel, is_causal=True),
        *(q, k, v, rel),
    )


@pytest.mark.parametrize("wrap", [lambda fn: fn, evtc.fuse], ids=["alone", "fused"])
@pytest.mark.parametrize(
    "fn",
    [
        relative,
        lambda s, q, rel: s * F.linear(F.normalize(q, dim=-1), rel).sigmoid() + rel[:, 0],
        lambda s, q, rel: s + (q * evtc.rows(s)[:, :1] / 8) @ torch.cat([rel, rel])[: s.shape[-1]].T,
        lambda s, q, rel: s + torch.ones_like(s) @ rel @ rel.T / 64,
    ],
)
def test_a_modifiers_products_may_read_anything_but_the_scores(fn, wrap):
    def call(attention, q, k, v, rel):
        return attention(q, k, v, fn, q, rel, q_offset=2)

    inputs = *qkv("cpu", 7, 9, dtype=torch.float64, rows_first=True), torch.randn(9, HEAD, dtype=torch.float64)
    assert_same(functools.partial(wrap(call), evtc.attention), functools.partial(call, eager), *leaves_like(inputs))


def test_two_calls_share_a_modifier_and_broadcast(device):
    def stepped(scores, table):
        return scores + table * (evtc.rows(table) % 3)

    def fn(attention, q, k, v, table):
        first = attention(q, k, v, stepped, table, q_offset=1)
        return attention(first, k, v, stepped, table, q_offset=2) + evtc.rows(first) / 64

    q, k, v = qkv(device, 70, 90)
    check(fn, q, k[:1], v[0], randn(70, 90, device=device))


def test_a_plan_and_an_epilogue_take_attention(device):
    plan, (q, k, v) = evtc.Attention(softcap), qkv(device, 70, 90)
    check_against(
        lambda q, w, k, v: evtc.linear(q, w, lambda y: plan(y, k, v, 3.0, is_causal=True)),
        lambda q, w, k, v: eager(F.linear(q, w), k, v, softcap, 3.0, is_causal=True),
        *(q, randn(HEAD, HEAD, device=device, scale=1 / 8), k, v),
    )


def test_new_numbers_plan_nothing(monkeypatch):
    def fn(q, k, v, scale, offset):
        return evtc.attention(q, k, v, softcap, scale * 9, scale=scale, is_causal=True, q_offset=offset)

    inputs, fused = qkv("cpu", 7, 9), evtc.fuse(fn)
    fused(*inputs, 0.3, 2)
    want = fn(*inputs, 0.2, -1)
    monkeypatch.setattr(CompiledGraph, "build", None)
    assert torch.equal(fused(*inputs, 0.2, -1), want)
    with pytest.raises(evtc.OperandError, match="`q_offset` must be within"):
        fused(*inputs, 0.2, 2**40)


def test_the_backward_sees_the_random_numbers_of_its_forward(device):
    @evtc.fuse
    def fn(q, k, v):
        return evtc.attention(F.dropout(q), k, v, lambda s: torch.where(torch.rand_like(s) < 0.25, -math.inf, s))

    q, k, _ = qkv(device, 100, 64)
    v = torch.eye(64, device=device, dtype=q.dtype).repeat(2, 3, 1, 1).requires_grad_()
    weights = fn(q, k, v)
    (dv,) = torch.autograd.grad(weights, v, g := torch.randn_like(weights))
    assert 0.23 < (weights == 0).float().mean() < 0.27
    assert_accurate(dv, weights.double().mT @ g.double(), floor=0.01)


def test_autocast(device):
    def fn(q, k, v):
        return evtc.attention(q, k, v, softcap, 3.0)

    with torch.autocast(device, dtype=torch.bfloat16):
        assert_same(evtc.fuse(fn), fn, *leaves_like(qkv(device, 70, 90, dtype=torch.float32)))


def test_torch_compile_needs_no_new_graph_for_a_new_length(device):
    fused = evtc.fuse(lambda *inputs: block(evtc.attention, *inputs))
    traced, counter = compiled(fused, dynamic=True)
    for length in (70, 33):
        assert_same(traced, fused, *leaves_like(block_inputs(device, length)))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "fn, reason",
    [
        (lambda q, k, v: evtc.attention(q, k, v, lambda s: s - s.mean(-1, keepdim=True)), "cannot reduce"),
        (lambda q, k, v: evtc.attention(q, k, v, lambda s: s @ (k @ k.mT)), "cannot multiply the scores"),
        (lambda q, k, v: evtc.attention(q, k, v, lambda s: evtc.attention(s, s, s)), "cannot call attention"),
        (lambda q, k, v: evtc.attention(q, k, v, lambda s: (s, s)), "one tensor of floats"),
        (lambda q, k, v: evtc.attention(q, k, v, lambda s, scale=2.0: s * scale, scale=0.5), "ambiguous"),
        (lambda q, k, v: evtc.attention(q, k, v, attn_mask=None), "no score modifier"),
        (lambda q, k, v: evtc.attention(q, k, v, scale=q.mean()), "`scale` must be a Python float, not Tensor"),
        (lambda q, k, v: evtc.attention(q, k, v, q_offset=1.5), "`q_offset` must be a Python int"),
        (lambda q, k, v: evtc.attention(q, None, v, biased, v), "`k` must be a tensor"),
        (lambda q, k, v: evtc.attention(q, k, v[:, :, 1:]), r"one length: `q` is \(2, 3, 8, 64\)"),
    ],
)
def test_faults_are_refused_at_their_line(fn, reason):
    with pytest.raises(evtc.EpilogueError, match=said(reason)) as caught:
        evtc.fuse(fn)(*qkv("cpu", 8, 8))
    assert (caught.value.origin.file, caught.value.origin.line) == (__file__, fn.__code__.co_firstlineno)
