"""`evtc.linear_cross_entropy`."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.operators.loss.sizes import Problem
from tests.gradients import check_against, frozen, gradients_of, leaves_like, saved_by
from tests.operators.loss.common import both, problem, small_chunks, stock
from tests.support import poisoned, randn


@pytest.fixture(autouse=True)
def small_slices(request):
    with small_chunks(0) if "memory" not in request.node.name else contextlib.nullcontext():
        yield


def test_the_plain_loss(device):
    assert Problem(135, 1003, 2, 40, 40).classes(2, False) == 256
    check_against(*both(), *problem(device)[:3])


def test_no_gradient_reads_the_padding_of_a_slice(device):
    x, weight = leaves_like((randn(70, 24, device=device), randn(136, 24, device=device, scale=0.2)))
    with poisoned():
        loss = evtc.linear_cross_entropy(x, weight, torch.randint(136, (70,), device=device))
        gradients = torch.autograd.grad(loss, (x, weight))
    assert all(each.isfinite().all() for each in gradients)


def test_every_option_at_once(device):
    check_against(*both(reduction="none", label_smoothing=0.1, softcap=3.0), *problem(device, classes=1000))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"softcap": 2}, {"ignore_index": 5}], ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(19, 777), (19, 37), (3, 1), (0, 9)])
def test_in_float64(rows, classes, options, reduction):
    x, weight, target, bias = problem("cpu", torch.float64, rows, classes)
    inputs, weights = (x, weight, target.where(target >= 0, options.get("ignore_index", -100)), bias), []
    got, want = (gradients_of(call, leaves_like(inputs), weights) for call in both(reduction=reduction, **options))
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("margin", [8, 14, 25])
def test_confident_predictions(margin, device):
    x, weight, target, _ = problem(device)
    target = target.clamp_min(0)
    weight = F.normalize(weight.float(), dim=-1).to(weight.dtype)
    x = (0.1 * x + margin * weight[target]).to(x.dtype)
    got = check_against(*both(), x, weight, target)
    want = torch.autograd.grad(
        stock(*(inputs := leaves_like((x, weight), torch.float64)), target), inputs, allow_unused=True
    )
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = ours.double() / ours.double().norm(), theirs / theirs.norm()
        assert min((ours - theirs).norm(), (ours + theirs).norm()) < 0.01  # the loss had a random weight


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("source", ["features", "bias", "spread"])
def test_large_logits_in_float32(source, smoothing, device):
    x, weight, target, bias = problem(device, torch.float32)
    if source == "features":
        x[:, 0] = weight[:, 0] = 30
    elif source == "bias":
        bias += 900
    else:
        weight *= 40
        target[::2] = (x @ weight.T).argmax(1)[::2]
    check_against(*both(label_smoothing=smoothing), x, weight, target, bias)


@pytest.mark.parametrize("still", [(0,), (1,), (3,), (0, 1)], ids=str)
def test_frozen_tensors(still):
    check_against(*both(), *[frozen(x) if i in still else x for i, x in enumerate(problem("cpu"))])


def test_only_three_numbers_a_row_are_saved():
    _, saved = saved_by(both()[0], *leaves_like(problem("cpu")))
    assert [(x.numel(), x.dtype) for x in saved if x.numel() > 1] == [(135, torch.float32)] * 3


def test_shapes_and_layouts():
    x, weight, target, bias = problem("cpu", torch.float32)
    ours, theirs = both(reduction="none")
    weight = weight.T.contiguous().T
    got = check_against(ours, lambda x, w, t, b: theirs(x.flatten(0, 1), w, t.flatten().long(), b).view(3, 45),
                        x.view(3, 45, 40), weight, target.view(3, 45).int(), bias)  # fmt: skip
    assert got[1].stride() == weight.stride()
    check_against(ours, theirs, x[1], weight, target[1], bias)


def test_probabilities_and_weights_with_more_dimensions():
    x, weight, _, bias = problem("cpu", torch.float32, classes=36)
    check_against(*both(softcap=4.0, label_smoothing=0.1), x, weight, torch.rand(135, 36).softmax(-1), bias)

    def theirs(x, weight, target):
        return F.cross_entropy(F.linear(x, weight.flatten(0, 1)).view(-1, 12, 3), target, reduction="none")

    check_against(both(reduction="none")[0], theirs, x, weight.view(12, 3, 40), torch.randint(12, (135, 3)))


def test_autocast(device):
    def step(loss, *inputs):
        with torch.autocast(device, torch.bfloat16):
            return loss(*inputs)

    check_against(*(partial(step, loss) for loss in both()), *problem(device, torch.float32)[:3], floor=1e-3)


def test_masked_classes_and_ignored_rows():
    x, weight, target, bias = problem("cpu", torch.float32)
    bias[300:700] = -math.inf
    check_against(*both(), x, weight, target.clamp_max(299), bias)
    loss, gradients = gradients_of(both()[0], leaves_like((x, weight, torch.full_like(target, -100))), [])
    assert loss[0].isnan() and not any(g.any() for g in gradients)


@pytest.mark.parametrize(("n", "k"), [(128256, 4096), (50304, 768), (50257, 768), (256000, 2304)])
def test_slices_fit_a_quarter_of_the_logits(n, k):
    for multiprocessors in (1, 108, 132):
        width = Problem(4096, n, 2, k, k, ("sm_90a", multiprocessors)).classes(2, False)
        last = (n - 1) % width + 1
        assert max(width + k, last + 2 * k) < 0.245 * n and math.ceil(n / width) <= 6


def test_slices_fill_whole_waves_of_tiles():
    assert Problem(4096, 50304, 2, 768, 768).classes(2, False) // 128 * 3 == 2 * 132


@pytest.mark.cuda
def test_the_memory_of_a_step():
    x, weight, target, _ = leaves_like(problem("cuda", rows=4096, classes=32000))
    for _ in range(2):  # the first allocates cuBLAS's workspace
        torch.cuda.reset_peak_memory_stats()
        gradients = torch.autograd.grad(evtc.linear_cross_entropy(x, weight, target), (x, weight))
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del gradients
    assert extra < 0.25 * 2 * 4096 * 32000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "`reduction`"),
        ({"label_smoothing": 1.5}, "`label_smoothing`"),
        ({"softcap": 0}, "`softcap`"),
        ({"target": torch.zeros(134, dtype=torch.int64)}, r"`target` is \(134,\)"),
        ({"target": torch.zeros(135, dtype=torch.bool)}, "`target` cannot be"),
        ({"linear_bias": torch.zeros(1)}, r"`linear_bias` is \(1,\)"),
        ({"weight": torch.zeros(1)}, r"`weight` is \(1,\)"),
        ({"linear_weight": torch.zeros(9, 41)}, "give no logits"),
        ({"linear_weight": torch.zeros(9, 40)}, "`linear_weight` is torch.float32"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(evtc.OperandError, match=message):
        evtc.linear_cross_entropy(
            **dict(zip(["input", "linear_weight", "target"], problem("cpu"), strict=False)) | change
        )
