"""Any function whose large products are only reduced along their rows, in each form that it can take."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from examples import losses
from tests.gradients import check_against, frozen, gradients_of, leaves_like, saved_by
from tests.operators.loss.common import cost_of, meta, small_chunks
from tests.support import poisoned, randn

EXAMPLES = {
    losses.cross_entropy_with_z_loss: ["factored early", "recomputed", "factored stored"],
    losses.dpo: ["recomputed", "recomputed", "factored stored"],
    losses.grpo: ["early", "recomputed", "stored"],
    losses.kl_distillation: ["early", "recomputed", "stored"],
    losses.jensen_shannon_distillation: ["early", "recomputed", "stored"],
}
RECOMPUTE = None, True, False


def head_of(device, kind="plain", dtype=torch.bfloat16, tokens=23, classes=603):
    hidden, head = (
        randn(6, tokens, 40, device=device, dtype=dtype),
        randn(classes, 40, device=device, dtype=dtype, scale=0.3),
    )
    bias, target = frozen(torch.zeros_like(head[:, 0])), torch.randint(classes // 3, (6, tokens), device=device)
    if kind == "confident":
        head = F.normalize(head.float(), dim=-1).to(dtype)
        hidden = (0.1 * hidden + 20 * head[target]).to(dtype)
    elif kind == "masked":
        bias[classes // 3 : -7] = -1e9
    return hidden, head, bias, target


def in_float64(fn):
    """The oracle keeps its digits through `.float()`."""

    def call(*args):
        with pytest.MonkeyPatch.context() as patch:
            if args[0].dtype == torch.float64:
                patch.setattr(torch.Tensor, "float", lambda x: x.double())
            return fn(*args)

    return call


@pytest.mark.parametrize("recompute", RECOMPUTE)
@pytest.mark.parametrize("fn", EXAMPLES, ids=lambda fn: fn.__name__)
def test_the_examples(fn, recompute, device):
    problems = [head_of(device, kind) for kind in ("plain", "confident", "masked")]
    problems = [(*each[:3], *map(frozen, losses.arguments(*each)[fn])) for each in problems]
    with small_chunks() as forms:
        plan = evtc.fuse(fn, recompute=recompute)
        for inputs in problems:
            # One number's error is luck, so it is held to that of rounding it to 16 bits.
            check_against(partial(_rounded, plan), partial(_rounded, in_float64(fn)), *inputs)
    assert forms == [EXAMPLES[fn][RECOMPUTE.index(recompute)]]


def _rounded(fn, hidden, *args):
    return fn(hidden, *args).to(hidden.dtype)


def logp_and_entropy(logits, target, temperature):
    logp = (logits.float() / temperature).log_softmax(-1)
    return logp.gather(-1, target[:, None]), -(logp.exp() * logp).sum(-1)


@pytest.mark.parametrize("kind", ["plain", "confident"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_rows_log_probability_and_entropy(dtype, kind, device):
    hidden, head, _, target = head_of(device, kind, dtype)

    def ours(x, head, target):
        return evtc.linear(x, head, logp_and_entropy, target, 0.7)

    with small_chunks():
        inputs = hidden.flatten(0, 1), head, target.flatten()
        check_against(ours, in_float64(lambda x, head, t: logp_and_entropy(x @ head.T, t, 0.7)), *inputs)
        assert all(x.numel() == len(inputs[0]) for x in saved_by(ours, *leaves_like(inputs))[1])


def _pick(z, t):
    return z.gather(-1, t[..., None])[..., 0]


# Of the logits (6, 11, 300), the targets, a tensor of the logits' shape, and one number for each class.
FUNCTIONS = {
    "shifted": lambda z, t, y, c: F.cross_entropy(z[:, :-1].reshape(-1, 300), t[:, 1:].reshape(-1)),
    "sliced late": lambda z, t, y, c: _pick(z.log_softmax(-1)[:, 2::2], t[:, 2::2]).sum(-1),
    "two halves": lambda z, t, y, c: F.logsigmoid(z[:3].logsumexp(-1) - z[3:].logsumexp(-1)).mean(),
    "classes second": lambda z, t, y, c: F.cross_entropy((z + c).transpose(1, 2), t, label_smoothing=0.1),
    "logit less logsumexp": lambda z, t, y, c: (_pick(z, t) - z.logsumexp(-1)).mean(),
    "two losses": lambda z, t, y, c: (F.cross_entropy(z.flatten(0, 1), t.flatten()), z.logsumexp(-1).square().mean()),
    "metrics": lambda z, t, y, c: (_pick(z.log_softmax(-1), t).sum(), z.argmax(-1), z.amax(-1, keepdim=True).detach()),
    "entropy by logsumexp": lambda z, t, y, c: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "entropy of ignored rows": lambda z, t, y, c: (
        F.cross_entropy(z.flatten(0, 1), t.flatten().where(t.flatten() > 30, -100))
        + (z.softmax(-1) * z).sum(-1).mean(),
        F.cross_entropy(z.transpose(1, 2), t.where(t > 30, -100), reduction="none") - (z.softmax(-1) * z).sum(-1),
    ),
    "a stack": lambda z, t, y, c: (torch.stack([z.log_softmax(-1), y]).logsumexp(0) * z.softmax(-1)).sum(),
    "over a count": lambda z, t, y, c: z.logsumexp(-1).sum() / t.sum(),
    "soft targets": lambda z, t, y, c: F.cross_entropy(z.flatten(0, 1), y.flatten(0, 1).softmax(-1)),
    "expected value": lambda z, t, y, c: (z.softmax(-1) * c).sum(-1).square().sum(),
    "temperatures": lambda z, t, y, c: _pick((z * y[..., :1] / c[0]).log_softmax(-1), t).mean(),
    "padded classes": lambda z, t, y, c: _pick(z.masked_fill(evtc.cols(z) >= 280, -math.inf).log_softmax(-1), t).sum(),
    "masked by row": lambda z, t, y, c: _pick(z.masked_fill(y.detach() > 9, -math.inf).log_softmax(-1), t).sum(),
    "a slope for each class": lambda z, t, y, c: _pick((z * c.detach()).log_softmax(-1), t).exp().mean(),
    "greatest": lambda z, t, y, c: (z.max(-1).values + z.amin(-1)).sum(),
    "variance": lambda z, t, y, c: z.var(-1),
    "sigmoids": lambda z, t, y, c: F.binary_cross_entropy_with_logits(z, F.one_hot(t, 300).double()),
    "linear": lambda z, t, y, c: (z + c).sum(-1),
    "centred": lambda z, t, y, c: ((s := z.logsumexp(-1)) - s.mean()).square().sum(),
    "a metric only": lambda z, t, y, c: (z.detach().logsumexp(-1) * y[..., 0]).sum(),
}
UNCHUNKED = {
    "returned": lambda z, t, y, c: (z, z.logsumexp(-1)),
    "across rows": lambda z, t, y, c: z.logsumexp(1),
    "by the whole": lambda z, t, y, c: (z - z.mean()).exp().sum(-1),
}


@pytest.mark.parametrize("recompute", RECOMPUTE)
@pytest.mark.parametrize("name", [*FUNCTIONS, *UNCHUNKED])
def test_functions_in_float64(name, recompute):
    def fn(x, head, *args):
        return (FUNCTIONS | UNCHUNKED)[name](x @ head.T, *args)

    hidden, head, _, target = head_of("cpu", dtype=torch.float64, tokens=11, classes=300)
    inputs, weights = (hidden, head, target, torch.randn(6, 11, 300).double(), 1 + torch.rand(300).double()), []
    with small_chunks() as forms, poisoned():
        got, want = (
            gradients_of(call, leaves_like(inputs), weights) for call in (evtc.fuse(fn, recompute=recompute), fn)
        )
    assert_close(got, want, rtol=1e-9, atol=1e-10)
    assert len(forms) == (name in FUNCTIONS)


def test_a_head_with_an_adapter_a_trained_teacher_and_a_frozen_reference():
    def fn(x, head, down, up, wide, other, target):
        logp = (x @ head.T + (x @ down.T) @ up.T).log_softmax(-1)
        distance = (logp.exp() * (logp - (wide @ other).log_softmax(-1))).sum(-1)
        with torch.no_grad():
            reference = _pick((x @ (2 * head).T).log_softmax(-1), target)
        return (distance + (reference - _pick(logp, target)).exp()).mean()

    shapes = (70, 24), (300, 24), (4, 24), (300, 4), (70, 56), (56, 300)
    inputs, weights = (*(torch.randn(shape).double() / 3 for shape in shapes), torch.randint(300, (70,))), []
    for recompute in RECOMPUTE:
        with small_chunks():
            calls = evtc.fuse(fn, recompute=recompute), fn
            assert_close(*(gradients_of(call, leaves_like(inputs), weights) for call in calls), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("recompute", [None, False])
def test_a_logsumexp_of_the_other_classes_far_below_the_target(recompute, device):
    def decoupled(x, head, target):
        z = (x @ head.T).float() / 0.05
        return (z.masked_fill(evtc.cols(z) == target[:, None], -math.inf).logsumexp(-1) - _pick(z, target)).mean()

    hidden, head, _, target = head_of(device, "confident")
    with small_chunks():
        calls = evtc.fuse(decoupled, recompute=recompute), in_float64(decoupled)
        check_against(*(partial(_rounded, call) for call in calls), hidden.flatten(0, 1), head, target.flatten())


def test_infinite_and_lowest_logits_in_an_entropy(device):
    x, head, _, target = head_of(device, dtype=torch.float32)
    mask, target, lowest = torch.zeros(138, 603, device=device), target.flatten(), torch.finfo().min
    mask[0, 500], mask[1, 300:], mask[2, :400], mask[3], mask[4:6] = -math.inf, lowest, lowest, -1e9, lowest
    mask[4, target[4]], mask[6, target[6]] = 0, -math.inf

    def fn(x, head, mask):
        return logp_and_entropy(x @ head.T + mask, target, 1.0)

    inputs = x.flatten(0, 1), head, mask
    with small_chunks():
        for call in (fn, lambda *inputs: fn(*inputs)[1]):
            assert_close(evtc.fuse(call)(*inputs), call(*inputs), equal_nan=True)


@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_compiled_for_any_rows(recompute):
    plan = evtc.fuse(losses.grpo, recompute=recompute)
    torch.compiler.reset()
    traced = torch.compile(lambda *args: plan(*args) / 4, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (23, 9):
        problem, weights = head_of("cpu", dtype=torch.float64, tokens=tokens, classes=300), []
        inputs = *problem[:3], *map(frozen, losses.arguments(*problem)[losses.grpo])
        with small_chunks():
            got = gradients_of(traced, leaves_like(inputs), weights)
        assert_close(
            got, gradients_of(lambda *args: losses.grpo(*args) / 4, leaves_like(inputs), weights), rtol=1e-4, atol=1e-6
        )


@pytest.mark.parametrize(
    ("fn", "features", "recompute", "gemms", "share"),
    [
        (losses.cross_entropy_with_z_loss, 512, None, 3, 0.25),
        (losses.cross_entropy_with_z_loss, 2048, False, 3, 1.03),
        (losses.dpo, 2048, None, 4, 0.25),
        (losses.grpo, 256, None, 3, 0.25),
        (losses.grpo, 2048, None, 4, 0.25),
        (losses.grpo, 2048, False, 3, 1.1),
        (losses.kl_distillation, 2048, None, 6, 0.25),
        (losses.jensen_shannon_distillation, 256, None, 4, 0.25),
        (losses.jensen_shannon_distillation, 2048, None, 6, 0.25),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_the_gemms_and_the_memory_of_a_large_step(fn, features, recompute, gemms, share, unbuilt):
    rows, classes = (8192 if features > 256 else 16384), 151936 + 3 * (features == 256)
    hidden, head = meta(8, rows // 8, features), meta(classes, features)
    target, numbers = meta(8, rows // 8, dtype=torch.int64), meta(8, rows // 8, dtype=torch.float32)
    args = (target, numbers, numbers.clone(), numbers[:, 0])
    args = {losses.dpo: (*args[:2], args[3]), losses.grpo: args, losses.cross_entropy_with_z_loss: args[:2]}.get(fn)
    args = args or (hidden.clone(), head.clone())
    plan = evtc.fuse(fn, arch="sm_90a", recompute=recompute)
    held, work = cost_of(plan, hidden.requires_grad_(), head.requires_grad_(), None, *args)
    assert work == gemms * rows * classes * features and held < share * 2 * rows * classes


def test_an_entropy_takes_one_pass(unbuilt):
    plan, x = evtc.Linear(logp_and_entropy, arch="sm_90a"), meta(8192, 2048)
    held, work = cost_of(plan, x, meta(151936, 2048), meta(8192, dtype=torch.int64), 0.7)
    assert work == x.numel() * 151936 and held < 0.15 * 2 * 8192 * 151936


def test_logits_that_are_smaller_than_the_features_are_stored(unbuilt):
    x, head, target = meta(2**20, 2048).requires_grad_(), meta(1000, 2048), meta(2**20, dtype=torch.int64)
    _, work = cost_of(evtc.Linear(logp_and_entropy, arch="sm_90a"), x, head.requires_grad_(), target, 0.7)
    assert work == 3 * x.numel() * 1000
