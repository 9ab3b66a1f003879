"""Loss functions."""

from typing import Any

from evtc.frontend.ops.indexing import at_target, in_range, integer_index, surprise
from evtc.frontend.ops.norms import logits_of
from evtc.frontend.ops.operands import Scalar, apply, floating, select, typed, wrap
from evtc.frontend.ops.table import current, fail, op
from evtc.frontend.values import Value


def _reduced(loss: Value, reduction: str, *legacy: Any, total_weight: Value | None = None) -> Value:
    if any(option is not None for option in legacy):
        raise fail("size_average and reduce are not supported", "Use reduction=.")
    if reduction not in ("none", "sum", "mean"):
        raise fail(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "mean":
        return loss.mean() if total_weight is None else loss.sum() / total_weight.sum()
    return loss.sum() if reduction == "sum" else loss


def _classes(x: Value, weight: Value | None) -> tuple[int, Value | None]:
    """The dimension of the classes, and their weights shaped to broadcast along it."""
    if not floating(x).ndim:
        raise fail("the input needs a dimension of classes")
    dim = min(x.ndim - 1, 1)
    if weight is None:
        return dim, None
    if weight.sizes != (x.sizes[dim],):
        raise fail(f"weight has shape {weight.sizes}, but there are {x.sizes[dim]} classes")
    return dim, wrap(typed(weight, x.dtype))[(..., *[None] * (x.ndim - 1 - dim))]


def _ignored(target: Value, classes: Scalar, ignore_index: Scalar) -> Value:
    """It checks the other targets too, so that the loss and its gradient do that once a row and not once a logit."""
    ignored = integer_index(target) == ignore_index
    return ignored | (in_range(select(ignored, 0, target), classes) < 0)


def _target_weights(x: Value, dim: int, target: Value, weight: Value | None, ignored: Value) -> Value:
    each = 1 if weight is None else at_target(weight.expand(x.shape), dim, target)
    return select(ignored, 0, each, x.dtype)


@op("F.nll_loss")
def nll_loss(
    x: Value,
    target: Value,
    weight: Value | None = None,
    size_average: Any = None,
    ignore_index: Scalar = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Value:
    dim, weight = _classes(x, weight)
    ignored = _ignored(target, x.shape[dim], ignore_index)
    logits = logits_of(x, dim)
    loss = -at_target(x, dim, target) if logits is None else surprise(logits, dim, target)[0]
    weights = _target_weights(x, dim, target, weight, ignored)
    loss = select(ignored, 0, loss if weight is None else loss * weights)
    return _reduced(loss, reduction, size_average, reduce, total_weight=weights)


@op("F.cross_entropy")
def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    size_average: Any = None,
    ignore_index: Scalar = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Scalar = 0.0,
) -> Value:
    dim, weight = _classes(x, weight)
    smoothing = current().host("probability", label_smoothing)
    if target.dtype.is_floating_point:
        if target.sizes != x.sizes:
            raise fail(f"probabilities of shape {target.sizes} do not match an input of shape {x.sizes}")
        terms = x.log_softmax(dim) * (target * (1 - smoothing) + smoothing / x.shape[dim])
        return _reduced(-(terms if weight is None else terms * weight).sum(dim), reduction, size_average, reduce)
    ignored = _ignored(target, x.shape[dim], ignore_index)
    loss, spread = surprise(x, dim, target)
    weights = _target_weights(x, dim, target, weight, ignored)
    loss = loss if weight is None else loss * weights
    if current().holds(label_smoothing != 0):
        spread = spread if weight is None else -(x.log_softmax(dim) * weight).mean(dim)
        loss = (1 - smoothing) * loss + smoothing * spread
    loss = select(ignored, 0, loss)
    return _reduced(loss, reduction, size_average, reduce, total_weight=weights)


def _unweighted(weight: Value | None) -> None:
    if weight is not None:
        raise fail("this loss's weight is not supported", "Use reduction='none', and weigh the result.")


@op("F.mse_loss")
def mse_loss(
    x: Value, target: Value, size_average: Any = None, reduce: Any = None, reduction: str = "mean", weight: Any = None
) -> Value:
    _unweighted(weight)
    return _reduced(floating(x - target).square(), reduction, size_average, reduce)


@op("F.l1_loss")
def l1_loss(
    x: Value, target: Value, size_average: Any = None, reduce: Any = None, reduction: str = "mean", weight: Any = None
) -> Value:
    _unweighted(weight)
    return _reduced((x - target).abs(), reduction, size_average, reduce)


def _huber(x: Value, target: Value, delta: Scalar) -> Value:
    if current().holds(delta <= 0):
        raise fail("delta must be positive")
    gap = floating(x - target).abs()
    near = gap.clamp_max(delta)
    return near * (gap - 0.5 * near)


@op("F.huber_loss")
def huber_loss(x: Value, target: Value, reduction: str = "mean", delta: Scalar = 1.0, weight: Any = None) -> Value:
    """Unlike the other losses, it has its input's dtype."""
    _unweighted(weight)
    return _reduced(wrap(typed(_huber(floating(x), target, delta), x.dtype)), reduction)


@op("F.smooth_l1_loss")
def smooth_l1_loss(
    x: Value, target: Value, size_average: Any = None, reduce: Any = None, reduction: str = "mean", beta: Scalar = 1.0
) -> Value:
    loss = _huber(x, target, beta) / beta if beta else (x - target).abs()
    return _reduced(loss, reduction, size_average, reduce)


@op("F.kl_div")
def kl_div(
    x: Value,
    target: Value,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Value:
    loss = target.exp() * (target - floating(x)) if log_target else target.xlogy(target) - target * floating(x)
    if reduction == "batchmean":
        return _reduced(loss, "sum", size_average, reduce) / (x.shape[0] if x.ndim else 1)
    return _reduced(loss, reduction, size_average, reduce)


@op("F.binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Value,
    target: Value,
    weight: Value | None = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Value | None = None,
) -> Value:
    if target.sizes != floating(x).sizes:
        raise fail(f"target has shape {target.sizes}, but the input has {x.sizes}")
    positive = target if pos_weight is None else target * pos_weight
    loss = positive * apply("softplus", -x) + (1 - target) * apply("softplus", x)
    loss = loss if weight is None else loss * weight
    dtype = target.dtype if target.dtype.is_floating_point else loss.dtype  # as in eager, whatever the input's
    return _reduced(wrap(typed(loss, dtype)), reduction, size_average, reduce)
