"""Outputs, logsumexps and gradients against float64, for each kind of modifier."""

import math

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.operators.attention import arguments
from tests.gradients import frozen, gradients_of, leaves_like
from tests.operators.attention.common import alibi, biased, check, eager, padded, qkv, softcap, window
from tests.support import assert_accurate, poisoned, randn

pytestmark = pytest.mark.odd
MODIFIERS = {
    "none": lambda q, k: (None,),
    "softcap": lambda q, k: (softcap, 0.8),
    "alibi": lambda q, k: (alibi, 2.0 ** -torch.arange(2, 2 + q.shape[1], device=q.device)),
    "window": lambda q, k: (window, 37),
    "padded": lambda q, k: (padded, torch.tensor([0, k.shape[2] * 2 // 3 + 1], device=q.device)),
    "biased": lambda q, k: (biased, randn(q.shape[1], q.shape[2], k.shape[2], device=q.device, dtype=q.dtype)),
}


@pytest.mark.parametrize(
    "queries, keys, options",
    [
        (1, 127, {}),
        (127, 127, {"is_causal": True}),
        (127, 1025, {"is_causal": True, "q_offset": 898}),
        (1025, 200, {"is_causal": True, "q_offset": -300}),
        (257, 384, {"q_offset": 5, "scale": 0.123}),
    ],
    ids=["one", "causal", "cached", "masked-rows", "plain"],
)
@pytest.mark.parametrize("name", MODIFIERS)
def test_modifier(name, queries, keys, options, device):
    q, k, v = qkv(device, queries, keys, counts=(3, 3, 3) if device == "cuda" else (2, 2, 2))
    fn, *args = MODIFIERS[name](q, k)
    check(fn, q, k, v, *args, return_lse=True, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cap", [0.8, 50.0])
def test_approximations_keep_the_promise(cap, dtype, device):
    check(softcap, *qkv(device, 300, 333, widths=(128, 128), dtype=dtype), cap)


@pytest.mark.parametrize("k_mean, v_mean", [(4, 0), (0, 4), (4, 4)])
def test_keys_and_values_far_from_zero(k_mean, v_mean, device):
    q, k, v = qkv(device, 200, 700)
    check(None, q, k + k_mean, v + v_mean)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("queries, keys, is_causal", [(127, 1, False), (1, 127, True)])
def test_a_lone_key_gives_its_score_a_gradient_only_through_the_logsumexp(queries, keys, is_causal, return_lse, device):
    check(softcap, *qkv(device, queries, keys), 0.8, is_causal=is_causal, return_lse=return_lse)


def test_an_offset_can_leave_a_lone_key_in_a_call_that_is_warm(device):
    *inputs, bias = leaves_like([*qkv(device, 70, 90), randn(90, device=device)])
    for q_offset, is_lone in ((-68, False), (-69, True), (-68, False)):
        out = evtc.attention(*inputs, biased, bias, is_causal=True, q_offset=q_offset)
        gradients = torch.autograd.grad(out, (*inputs, bias), torch.randn_like(out))
        assert [bool(g.any()) for g in gradients] == [not is_lone, not is_lone, True, not is_lone]


def test_fully_masked_rows_give_zeros(device):
    q, k, v = inputs = leaves_like(qkv(device, 130, 70))
    with poisoned():
        out, lse = evtc.attention(q, k, v, padded, torch.tensor([0, 9], device=device), return_lse=True)
        dq, dk, dv = torch.autograd.grad(out, inputs, torch.randn_like(out))
    assert lse[0].isneginf().all() and lse[1].isfinite().all()
    assert not any(x.any() for x in (out[0], dq[0], dk[0], dv[0], dk[1, :, 9:], dv[1, :, 9:]))


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("fn", [biased, lambda scores, bias: (scores + bias) * 0.7], ids=["last", "scaled"])
def test_a_row_under_a_huge_additive_mask_is_a_mean(fn, mask, device):
    q, k, v = qkv(device, 70, 90)
    bias = frozen(torch.zeros(3, 70, 90, device=device, dtype=q.dtype))
    bias[:, 5], bias[:, 6, 40:] = mask, mask
    weights = []
    got, want = (
        gradients_of(lambda q, k, v, bias, f=f: f(q, k, v, fn, bias), leaves_like([q, k, v, bias]), weights)
        for f in (evtc.attention, eager)
    )
    assert_accurate(got[0][0][:, :, 5], v.double().mean(-2))
    torch.testing.assert_close(got, want, atol=0.05, rtol=0.05)


def scaled(scores, factor):
    return scores * factor.sigmoid()


@pytest.mark.parametrize(
    "shape",
    [(), (2, 1, 1, 1), (150, 1), (2, 1, 1, 170), (2, 4, 150, 170), (150, 170), (2, 1, 150, 170)],
    ids=str,
)
def test_an_argument_of_each_shape_gets_its_gradient(shape, device, monkeypatch):
    monkeypatch.setattr(arguments, "_WINDOW_POINTS", 1)
    factor = randn(*shape, device=device)
    check(scaled, *qkv(device, 150, 170, counts=(4, 2, 2)), factor, is_causal=True, q_offset=3)


def views(scores, table, position, gate):
    rows, cols = scores.shape[-2:]
    distance = position[:rows, None] - position[None, 1 : cols + 1]
    gates = gate.flatten()[:cols]
    return scores * (gates.detach() * gates).cos() + table.mT[1 : rows + 1, ::2].flip(-1) - distance.square()


def test_arguments_are_read_through_views(device, monkeypatch):
    monkeypatch.setattr(arguments, "_WINDOW_POINTS", 1)
    table, position, gate = (randn(*shape, device=device) for shape in ((140, 152), (151,), (9, 10)))
    check(views, *qkv(device, 150, 70), table, position, gate.mT)


def test_an_expanded_argument_and_a_mask(device):
    def masked(scores, bias, mask):
        return (scores + bias).masked_fill(mask[:, None], -math.inf)

    bias, mask = randn(160, device=device).expand(2, 3, 90, 160), torch.rand(2, 90, 160, device=device) < 0.3
    check(masked, *qkv(device, 90, 160), bias, mask)


def test_a_scalar_on_the_host_gets_its_gradient(device):
    *_, gradient = check(softcap, *qkv(device, 90, 160), torch.tensor(1.5))
    assert gradient.is_cpu


def test_a_heavy_modifier(device):
    def heavy(scores, rate):
        return F.softplus(scores).log1p() + (scores * rate + evtc.cols(scores) % 7).sin() * torch.erf(scores)

    check(heavy, *qkv(device, 140, 200, widths=(128, 128)), 0.7)


def test_padding_that_the_modifier_turns_into_nan_stays_out(device):
    q, k, v = qkv(device, 70, 90)
    check(lambda scores: scores.log() * 3, q.abs(), k.abs(), v)


def test_a_modifier_that_ignores_the_scores(device):
    q, k, v = qkv(device, 70, 90)
    check(lambda scores, bias: bias.expand_as(scores), frozen(q), frozen(k), v, randn(70, 90, device=device))


def test_nan_reaches_only_its_row(device):
    q, k, v = qkv(device, 70, 90)
    q[1, 2, 33, 5] = math.nan
    out, lse = evtc.attention(q, k, v, return_lse=True)
    assert out.isnan().any(-1).nonzero().tolist() == lse.isnan().nonzero().tolist() == [[1, 2, 33]]


def test_an_infinite_score_gives_an_infinite_logsumexp(device):
    bias = torch.zeros(3, 70, 90, device=device, dtype=torch.bfloat16)
    bias[1, 33, 5] = math.inf
    _, lse = evtc.attention(*qkv(device, 70, 90), biased, bias, return_lse=True)
    assert (
        lse.isposinf().nonzero().tolist() == lse.isfinite().logical_not().nonzero().tolist() == [[0, 1, 33], [1, 1, 33]]
    )


def test_the_backward_sees_the_random_numbers_of_its_forward(device):
    """With the identity for v, the output is the weights, from which dv follows."""
    q, k, _ = qkv(device, 100, 64)
    v = torch.eye(64, device=device, dtype=q.dtype).repeat(2, 3, 1, 1).requires_grad_()
    weights = evtc.attention(q, k, v, lambda s: torch.where(torch.rand_like(s) < 0.25, -math.inf, s))
    (dv,) = torch.autograd.grad(weights, v, g := torch.randn_like(weights))
    assert 0.23 < (weights == 0).float().mean() < 0.27
    assert_accurate(dv, weights.double().mT @ g.double(), floor=0.01)
