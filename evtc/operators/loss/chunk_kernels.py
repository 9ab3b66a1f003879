"""The kernels of `chunked_loss`, as epilogues. A value for each row is (rows, 1). What is None costs nothing."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.indices import cols, rows
from evtc.operators.loss.cross_entropy import logits_of, wide
from evtc.operators.ragged.group import MAX_GROUPS

BLOCK = 128  # classes, whose targets' terms one group of a ragged product adds up
_LIMIT = 2.0**80  # of a row's unnormalized sum, which leaves room on either side for its products
_REACH = 2.0**100  # of that sum over the row's smallest feature, and times the largest weight
_FAR = 2.0**12  # of a reference, past which the rounding of its product with log2(e) would show
_LOG2E = math.log2(math.e)


def column_means(x: Tensor) -> Tensor:
    return wide(x).mean(0)


def mean_bias(bias: Tensor) -> Tensor:
    """Exact where all classes are masked with one large number."""
    peak = wide(bias).amax()
    return peak + (bias - peak).mean()


def dot(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = (wide(x) * wide(weight)).sum(-1, keepdim=True)
    return product if bias is None else product + bias


def largest(weight: Tensor) -> tuple[Tensor, Tensor]:
    """And the `headroom` above a row's greatest logit, which is 0 unless a sum of weights could overflow."""
    found = wide(weight).abs().amax()
    return found, torch.where(found > _REACH / weight.shape[0], torch.full_like(found, math.log(weight.shape[0])), 0)


def targets(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    largest: Tensor,
    cap: float | None,
    ignore_index: int,
    classes: int,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """The target in fewer registers; its logit and that logit's slope; `counts`; the reference; and the sum's limit.

    `counts` is 1 for a row that counts, 0 for one that is ignored, and NaN for one with no class.
    """
    logit, slope = logits_of(dot(x, weight, None), bias, cap)
    is_class = (target >= 0) & (target < classes)
    counts = torch.where(target == ignore_index, 0, torch.where(is_class, torch.ones_like(logit), math.nan))
    smallest = torch.where(x == 0, math.inf, wide(x).abs()).amin(-1, keepdim=True)
    limit = (torch.minimum(smallest, 1 / largest) * _REACH).clamp_max(_LIMIT)
    return target.int(), logit, slope, counts, torch.where(counts == 1, logit, math.inf), limit


def _without_target(values: Tensor, target: Tensor) -> Tensor:
    return torch.where(cols(values).int() == target, -math.inf, values)


def _stored(accum: Tensor, exponent: Tensor, slope: Tensor | None, target: Tensor) -> tuple[Tensor, Tensor]:
    unnormalized = torch.exp2(_without_target(exponent, target))
    return (unnormalized if slope is None else unnormalized * slope).to(accum.dtype), unnormalized.sum(-1, keepdim=True)


def unnormalized_probs(
    accum: Tensor,
    bias: Tensor | None,
    cap: float | None,
    target: Tensor,
    reference: Tensor,
    logit: Tensor,
    limit: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """With their sums, and the end of the last row whose sum is out of range."""
    logits, slope = logits_of(accum, bias, cap)
    is_narrow = accum.dtype == torch.bfloat16  # which hides the error of taking one instruction for two
    exponent = logits * _LOG2E - reference * _LOG2E if is_narrow else (logits - reference) * _LOG2E
    unnormalized, others = _stored(accum, exponent, slope, target)
    total = others + torch.exp(logit - reference)
    in_range = ((total <= limit) & (reference.abs() <= _FAR)) | (reference == math.inf)
    return unnormalized, others, torch.where(in_range, 0, rows(accum).int() + 1).amax(0)


def rows_to_search(others: Tensor, limit: Tensor, count: int) -> Tensor:
    """All `count` of the later rows, if sums are so often too large that each chunk would be computed again."""
    return torch.where((others > limit).sum(0) > 2, count, 0)


def greatest(
    accum: Tensor, bias: Tensor | None, cap: float | None, target: Tensor, logit: Tensor, headroom: Tensor
) -> Tensor:
    """The target's own logit is the one that every other kernel uses, and not the product's."""
    others = _without_target(logits_of(accum, bias, cap)[0], target)
    return torch.maximum(others.amax(-1, keepdim=True), logit) + headroom


def unnormalized_again(
    accum: Tensor, bias: Tensor | None, cap: float | None, target: Tensor, reference: Tensor
) -> tuple[Tensor, Tensor]:
    logits, slope = logits_of(accum, bias, cap)
    return _stored(accum, (logits - reference) * _LOG2E, slope, target)


def _share(others: Tensor, reference: Tensor, logit: Tensor, counts: Tensor) -> Tensor:
    return torch.where(counts == 1, 1 / (others + torch.exp(logit - reference)), counts)


def scale_rows(x: Tensor, *row: Tensor) -> Tensor:
    return (x * _share(*row)).to(x.dtype)


def add_rows(unnormalized: Tensor, total: Tensor | None, *row: Tensor) -> Tensor:
    found = (unnormalized * _share(*row)).sum(0)
    return found if total is None else total + found


def finish(
    others: Tensor,
    reference: Tensor,
    logit: Tensor,
    counts: Tensor,
    slope: Tensor | None,
    mean: Tensor | None,
    smoothing: float | None,
    reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the first three of `Saved`."""
    share, rest = _share(others, reference, logit, counts), torch.log(others)
    loss, chosen = -F.logsigmoid(logit - reference - rest), -others * share
    if smoothing is not None and mean is not None:
        spread = reference - mean + torch.logaddexp(rest, logit - reference)
        loss, chosen = (1 - smoothing) * loss + smoothing * spread, chosen + smoothing
    loss = torch.where(counts == 1, loss, counts)
    chosen = torch.where(counts == 1, chosen if slope is None else chosen * slope, counts)
    count = (counts != 0).sum()
    norm = 1 / count.clamp_min(1).to(loss.dtype) if reduction == "mean" else loss.new_ones(())
    loss = loss[:, 0] if reduction == "none" else loss.sum() / count if reduction == "mean" else loss.sum()
    return loss.to(dtype), share, chosen, norm


def input_gradient(
    total: Tensor,
    weight: Tensor,
    share: Tensor,
    chosen: Tensor,
    norm: Tensor,
    g: Tensor,
    counted: Tensor | None,
    mean: Tensor | None,
    smoothing: float | None,
) -> Tensor:
    grad, scale = total * share + weight * chosen, wide(g) * norm
    if smoothing is not None and mean is not None:
        grad = grad - smoothing * mean
    return (grad * (scale if counted is None else torch.where(counted, scale, 0))).to(weight.dtype)


def block_of(target: Tensor, classes: int) -> Tensor:
    """Rows with no class go past the last block."""
    return torch.where((target >= 0) & (target < classes), target // BLOCK, MAX_GROUPS - 1).short()


def spread(chosen: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    high = chosen.to(dtype)
    is_target = torch.arange(BLOCK, device=target.device) == target % BLOCK
    return torch.cat([torch.where(is_target, high, 0), torch.where(is_target, (chosen - high).to(dtype), 0)], -1)


def is_counted(target: Tensor, ignore_index: int) -> Tensor:
    return target != ignore_index


def even_term(x: Tensor, counted: Tensor, smoothing: float, classes: int) -> Tensor:
    return torch.where(counted, wide(x), 0).sum(0) * (smoothing / classes)


def add_targets(
    accum: Tensor, total: Tensor, even: Tensor | None, g: Tensor, norm: Tensor, dtype: torch.dtype
) -> Tensor:
    total = total + accum if even is None else total + accum - even
    return (total * (wide(g) * norm)).to(dtype)
