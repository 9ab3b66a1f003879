"""`evtc.linear_cross_entropy` inside `evtc.fuse`, and the numbers that it takes at run time."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from evtc.compiler.target import Target
from tests.gradients import check_against, gradients_of, leaves_like
from tests.operators.loss.common import both, problem, stock
from tests.operators.loss.test_large_logits import form  # noqa: F401
from tests.support import randn

pytestmark = pytest.mark.usefixtures("form")


def assert_same(ours, theirs, *inputs):
    weights = []
    assert_close(*(gradients_of(call, leaves_like(inputs), weights) for call in (ours, theirs)), rtol=1e-4, atol=1e-5)


def test_after_a_layer_and_a_norm(device):
    def model(loss, x, layer, gain, head, target):
        hidden = F.rms_norm(x + F.gelu(F.linear(x, layer)), x.shape[-1:], gain)
        # Apart, so that the loss's gradient is exact in bfloat16: one rounding of it would decide every error.
        return loss(hidden, head, target, label_smoothing=0.1) / 4, hidden.float().square().mean(), hidden

    x, head, target, _ = problem(device)
    inputs = x, randn(40, 40, device=device, scale=0.15), 1 + randn(40, device=device, scale=0.1), head, target
    check_against(evtc.fuse(partial(model, evtc.linear_cross_entropy)), partial(model, stock), *inputs)


def test_computed_arguments_and_two_losses_of_one_head():
    def model(loss, x, head, target, bias):
        ahead = loss(x[:-1], head * 2, target[1:], linear_bias=-bias, reduction="none", softcap=5)
        return ahead * x[1:, 0] + loss(x, head, target.clamp_min(3), reduction="sum", ignore_index=3)

    inputs = problem("cpu", torch.float32, classes=300)
    assert_same(evtc.fuse(partial(model, evtc.linear_cross_entropy)), partial(model, stock), *inputs)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_module(autocast):
    x, _, target, _ = problem("cpu", torch.float32, classes=300)
    module = evtc.nn.LinearCrossEntropyLoss(40, 300, bias=True, reduction="none", softcap=4.0)

    def step(call):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = call(leaf := x.view(3, 45, 40).requires_grad_(), target.view(3, 45))
        return loss, torch.autograd.grad(loss.sum(), (leaf, *module.parameters()))

    assert_close(step(evtc.fuse(module)), step(module), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [evtc.fuse, lambda fn: fn], ids=["fused", "alone"])
@pytest.mark.parametrize("name", ["ignore_index", "label_smoothing", "softcap"])
def test_a_new_number_builds_nothing(name, wrap, monkeypatch):
    def call(loss, x, weight, target, value):
        return loss(x, weight, target, **{name: value})

    ours, (x, weight, target, _) = wrap(partial(call, evtc.linear_cross_entropy)), problem("cpu", torch.float32, 70, 9)
    for value in {"ignore_index": (2, 5), "label_smoothing": (0.1, 0.4), "softcap": (2.0, 7.0)}[name]:
        assert_same(ours, partial(call, stock), x, weight, target.clamp_min(0), value)
        monkeypatch.setattr(Target, "build", None)
    with pytest.raises(evtc.EvtcError, match=f"`{name}` must be"):
        ours(x, weight, target, -0.5)


def test_bad_arguments_are_refused():
    x, weight, target, _ = problem("cpu")
    fused = evtc.fuse(both()[0])
    with pytest.raises(evtc.EpilogueError, match=r"`target` is \(134,\)") as raised:
        fused(x, weight, target[1:])
    assert raised.value.origin.file.endswith("common.py")
    with pytest.raises(IndexError, match="target 1003 is out of range"):
        fused(x, weight, torch.full_like(target, 1003))
