"""Losses and norms on values that share a large offset, and on targets that are no class."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.backends import interpreter
from evtc.compiler import pipeline
from evtc.passes.chunking import chunk_products
from tests.gradients import check_against, check_gradients, frozen, gradients_of, leaves_like
from tests.operators.loss.common import both, problem, small_chunks
from tests.support import eager, poisoned, randn

LOWEST = torch.finfo(torch.float32).min
LOSSES = {
    "cross_entropy": lambda z, mask, t: F.cross_entropy(z.float() + mask, t),
    "smoothed": lambda z, mask, t: F.cross_entropy(z.float() + mask, t, label_smoothing=0.3),
    "gather": lambda z, mask, t: (z.float() + mask).log_softmax(-1).gather(-1, t[:, None]),
    "nll_loss": lambda z, mask, t: F.nll_loss((z.float() + mask).log_softmax(-1), t, reduction="none"),
}


@pytest.fixture(params=["four GEMMs", "three GEMMs", "stored"])
def form(request, monkeypatch):
    if request.param == "stored":
        monkeypatch.setattr(pipeline, "chunk_products", lambda a, b, _, wanted: chunk_products(a, b, False, wanted))
    with small_chunks(56 * (request.param == "three GEMMs")):
        yield


def assert_as_float32(ours, theirs, *inputs, tolerance=1e-5):
    """In float64 a mask of -1e9 swallows no logit, so here the oracle is float32."""
    weights = []
    with poisoned():
        got = gradients_of(ours, leaves_like(inputs), weights)
    want = gradients_of(theirs, leaves_like(inputs, torch.float32), weights)
    for x, y in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        assert (x - y).norm() <= tolerance * y.norm()


def operands(device, classes=1003, dtype=torch.float32):
    x, weight, target, _ = problem(device, dtype, 37, classes)
    return x, weight.T, target.clamp_min(0)


def test_a_masked_row_of_zeros(device):
    a, b = torch.zeros(1, 8, device=device), torch.zeros(8, 1000, device=device)
    mask, target = torch.full((1, 1000), -1e9, device=device, requires_grad=True), torch.tensor([3], device=device)
    loss = evtc.gemm(a, b, LOSSES["cross_entropy"], mask, target)
    loss.backward()
    torch.testing.assert_close(loss.item(), math.log(1000), rtol=1e-6, atol=0)
    torch.testing.assert_close(mask.grad, 0.001 - F.one_hot(target, 1000).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("name", "classes"), [*((name, 1003) for name in LOSSES), ("smoothed", 37)])
def test_masked_rows_in_an_epilogue(name, classes, device):
    (a, b, target), fn = operands(device, classes), LOSSES[name]
    for value in (-1e9, LOWEST):
        mask = frozen(torch.zeros(37, classes, device=device))
        mask[::3] = value
        assert_as_float32(lambda a, b, *args: evtc.gemm(a, b, fn, *args), partial(eager, fn), a, b, mask, target)


@pytest.mark.parametrize("name", ["cross_entropy", "smoothed"])
def test_logits_near_a_thousand_in_an_epilogue(name, device):
    def fn(z, mask, target):
        return F.cross_entropy(z + mask, target, reduction="none", label_smoothing=0.3 * (name == "smoothed"))

    a, b, target = operands(device)
    a[:, 0] = b[0] = 31.5
    check_gradients(fn, a, b, frozen(torch.zeros(37, 1003, device=device)), target)


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize(("classes", "dim"), [(300, 1), (300, 0), (2, 1), (1, 1)])
def test_infinite_logits_in_an_epilogue(classes, dim, smoothing):
    def fn(z, mask, target):
        z = z + mask
        return F.cross_entropy(z if dim else z.T, target, reduction="none", label_smoothing=smoothing)

    mask, target = torch.zeros(40, classes), torch.zeros(40, dtype=torch.int64)
    mask[0], mask[1, 1:], mask[2, 0], mask[3, 0], mask[4, -1] = -math.inf, -math.inf, -math.inf, math.inf, math.inf
    mask = mask if dim else mask.T
    inputs, weights = (frozen(torch.randn(len(mask), 8)), frozen(torch.randn(8, mask.shape[1])), mask, target), []
    calls = lambda a, b, *args: evtc.gemm(a, b, fn, *args), partial(eager, fn)
    torch.testing.assert_close(*(gradients_of(call, leaves_like(inputs), weights) for call in calls), equal_nan=True)


def test_a_mask_and_then_a_division_with_the_product_computed_again(device):
    def fn(z, mask, heat, bias, target):
        return F.cross_entropy((z.float() + mask) / heat + bias, target)

    a, b, target = operands(device, dtype=torch.bfloat16)
    mask, heat = torch.full((37, 1), -1e9, device=device), 0.5 + torch.rand(37, 1, device=device)
    args = [frozen(x) for x in (mask, heat, torch.rand(37, 1, device=device) * 1000)]
    plan = evtc.Gemm(fn, recompute=True)
    assert_as_float32(plan, partial(eager, fn), a, b, *args, target, tolerance=0.01)


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_are_not_stored(name):
    a, b, target = operands("cpu")
    sizes, allocate = [], interpreter._temporary
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_temporary", lambda *args: sizes.append(args[0].span) or allocate(*args))
        evtc.gemm(a, b, LOSSES[name], torch.zeros(1003), target)
    assert 0 < max(sizes) < 37 * 1003 / 10


@pytest.mark.parametrize(("dtype", "smoothing"), [(torch.bfloat16, 0.0), (torch.float32, 0.0), (torch.float32, 0.1)])
def test_every_class_masked(dtype, smoothing, form, device):
    x, weight, target, bias = problem(device, dtype)
    for value in (-1e9, -3e8, torch.finfo(dtype).min):
        inputs = x, weight, target, torch.full_like(bias, value)
        assert_as_float32(*both(label_smoothing=smoothing), *inputs, tolerance=0.01 if dtype.itemsize == 2 else 1e-5)


@pytest.mark.parametrize("softcap", [None, 500.0])
@pytest.mark.parametrize("features", [40, 1000])
def test_logits_in_the_hundreds_in_float32(features, softcap, form, device):
    target = problem(device)[2]
    x, weight = (randn(n, features, device=device, dtype=torch.float32) for n in (135, 1003))
    weight *= 2 / features**0.5
    x[:, -1] = weight[:, -1] = 20 if softcap else 31.5
    check_against(*both(softcap=softcap), x, weight, target)


@pytest.mark.parametrize("scale", [1e-15, 1e-25, 1e15])
def test_a_large_loss_from_tiny_features_and_huge_weights(scale, form, device):
    x, weight, target, _ = problem(device)
    x, weight = x * 6 * scale, weight / scale
    assert 30 < both()[1](x.float(), weight.float(), target) < 55
    check_against(*both(), x, weight, target)


@pytest.mark.parametrize(("size", "scale"), [(1e20, 6), (1e32, 2), (1e35, 2)])
def test_a_huge_weight_for_a_feature_that_is_zero(size, scale, form, device):
    x, weight, target, _ = problem(device)
    x[:, 0], weight[:, 0] = 0, weight[:, 0] * size
    check_against(*both(), x * scale, weight, target)


@pytest.mark.parametrize("scale", [0.1, 4])
def test_weights_whose_sum_overflows_where_the_targets_are_small(scale, form, device):
    x, weight, target, _ = problem(device)
    x[:, 0], weight[:, 0] = 0, 1e37
    weight[target[target >= 0], 0] = 1
    check_against(*both(), x * scale, weight, target)


@pytest.mark.parametrize("cols", [100, 1003])
def test_a_norm_with_a_mean_of_two_hundred_sigma(cols, device):
    """The product is exact, so all of the error is the norm's own."""
    a, b = torch.eye(37, device=device), randn(37, cols, device=device, dtype=torch.float32) + 200
    got = evtc.gemm(a, b, lambda z: F.layer_norm(z, z.shape[-1:]))
    assert (got - F.layer_norm(b.double(), (cols,))).square().mean().sqrt() < 5e-7
    check_gradients(lambda z: F.layer_norm(z, z.shape[-1:]), frozen(a), b)


@pytest.mark.parametrize("value", [-1, 1003, 2**32])
def test_a_target_that_is_no_class(value, form, device):
    x, weight, target, bias = problem(device)
    target[1] = value
    step = partial(gradients_of, both()[0], leaves_like((x, weight, target, bias)), [])
    if device == "cpu":
        with pytest.raises(IndexError, match=f"target {value} is out of range for 1003"):
            step()
    else:
        (loss,), (of_x, of_weight, of_bias) = step()
        assert loss.isnan() and of_weight.isnan().all() and of_bias.isnan().all() and of_x[1].isnan().all()


@pytest.mark.parametrize("value", [-1, 1003])
@pytest.mark.parametrize("name", LOSSES)
def test_a_target_that_is_no_class_in_an_epilogue(name, value):
    a, b, target = operands("cpu")
    target[1] = value
    with pytest.raises(IndexError, match="out of range"):
        evtc.gemm(a, b, LOSSES[name], torch.zeros(1003), target)
