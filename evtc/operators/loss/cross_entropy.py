"""A linear layer and its cross-entropy in four GEMMs, for the calls that `chunked_loss` does not suit.

The forward is one GEMM whose epilogue only reduces. The backward computes the logits again, a slice of the classes at
a time, under the epilogue that gives their gradient. Both keep the target's logit apart from the other classes,
so nothing cancels when a prediction is confident. Those classes' peak stays apart from their sum, which it could hide.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.compiler.training import is_column_major
from evtc.indices import cols
from evtc.ir.node import Node, compute_dtype
from evtc.ir.shapes import Shape
from evtc.operators.loss.tape import Tape

_ALIGNMENT = 256  # of slices, in classes: a whole number of any kernel's tiles
PITCH = 64  # of a slice's rows, in classes
_SHARE = 0.24  # of the logits' bytes, for all that the backward holds beside its results
_SMALL = 2**25  # bytes, under which a slice is not worth cutting
TILE = 128, 256  # of a GEMM that runs at full speed
_UNSPLIT = {"splits": 1}  # so that a logit has the same bits in a slice of the backward as it had in the forward

Needs = Sequence[bool]  # which of `x`, the weight and the bias get a gradient
Machine = tuple[str, int] | None  # as in `compiler.target.Target`


class Loss(NamedTuple):
    """One call's arguments. Its numbers are known only at run time."""

    x: Tensor  # (M, K)
    weight: Tensor  # (N, K)
    bias: Tensor | None
    target: Tensor  # (M,), in int64
    ignore_index: Node
    smoothing: Node | None
    softcap: Node | None
    reduction: str
    dtype: torch.dtype  # the result's


class Saved(NamedTuple):
    """What the forward leaves for the backward, in float32."""

    peak: Tensor  # (M,): that of each row's wrong classes
    probabilities: Tensor  # (2, M): the peak's, and that of all the wrong classes


def saved_shapes(x: Shape, weight: Shape) -> list[Shape]:
    return [x[:1], (2, x[0])]


def forward(tape: Tape, loss: Loss, needs: Needs) -> Sequence[Tensor]:
    """The loss, and then `Saved`."""
    args = loss.bias, loss.target, loss.softcap, loss.smoothing, loss.ignore_index, loss.reduction, loss.dtype
    return tape.product(cross_entropy, loss.x, loss.weight.mT, *args, config=_UNSPLIT)


def backward(tape: Tape, loss: Loss, g: Tensor, saved: Saved, needs: Needs) -> Sequence[Tensor | None]:
    x, weight, bias, classes = tape.operand(loss.x), loss.weight, loss.bias, len(loss.weight)
    scale = tape.stream(row_gradients, g, loss.target, loss.ignore_index, classes, loss.reduction, saved.peak.dtype)
    rows = [each[:, None] for each in (saved.peak, *saved.probabilities.unbind(), scale, loss.target)]
    width, is_turned = slice_width(x, classes, needs[0], tape.machine), is_column_major(weight)
    grad_x, grad_bias = None, tape.empty(bias.dtype, classes) if needs[2] and bias is not None else None
    grad_weight = tape.empty(x.dtype, *weight.mT.shape).mT if is_turned else tape.empty(x.dtype, *weight.shape)
    pitch = PITCH if tape.machine else 1  # on a CPU with AMX, PyTorch's bfloat16 product reads a row's padding
    for start in range(0, classes, width):
        part, count = slice(start, start + width), min(width, classes - start)
        g = tape.empty(x.dtype, len(x), count + -count % pitch, name="grad_logits")[:, :count]
        args = None if bias is None else bias[part], *rows, start, classes, loss.softcap, loss.smoothing, needs[2]
        out = (g,) if grad_bias is None else (g, grad_bias[part])
        tape.product(cross_entropy_backward, x, weight[part].mT, *args, out=out, config=_UNSPLIT)
        if needs[1]:
            a, b, to = (x.mT, g, grad_weight[part].mT) if is_turned else (g.mT, x, grad_weight[part])
            tape.product(None, a, b, out=(to,))
        if needs[0] and part.stop < classes:
            grad_x = tape.product(add_product, g, weight[part], grad_x, out=() if grad_x is None else (grad_x,))
        elif needs[0]:
            grad_x = (
                tape.product(None, g, weight) if grad_x is None else tape.product(add_last, g, weight[part], grad_x)
            )
    return grad_x, grad_weight, grad_bias


def slice_width(x: Tensor, classes: int, sums: bool, machine: Machine = None) -> int:
    """The classes in each of the fewest slices that fit the memory allowed. `sums` says if `x` gets a gradient."""
    summed, smallest = sums * compute_dtype(x.dtype).itemsize // x.itemsize, _SMALL // (max(len(x), 1) * x.itemsize)
    return _slice_width(classes, x.shape[1], summed, smallest, machine[1] if machine else 1)


def _slice_width(classes: int, features: int, summed: int, smallest: int, multiprocessors: int) -> int:
    """Memory is counted in columns of logits. The sum that becomes the input's gradient takes `summed` a feature."""

    def last(width: int) -> int:
        return (classes - 1) % width + 1

    def fits(width: int) -> bool:
        # Until the last slice, the input's gradient does not exist, and the sum can use its place.
        return max(width - features * (summed > 0), last(width)) <= room

    def cost(width: int) -> tuple[int, ...]:
        """Slices; then the waves of tiles that make the weight's gradient, the last of each slice partly idle."""
        tiles = [math.ceil(each / TILE[0]) * math.ceil(features / TILE[1]) for each in (width, last(width))]
        whole, final = (math.ceil(each / multiprocessors) for each in tiles)
        count = math.ceil(classes / width)
        return count, whole * (count - 1) + final, width

    room = max(_SHARE * classes - summed * features, classes / 16, smallest, _ALIGNMENT)
    if classes <= room + summed * features:
        return classes
    return min(filter(fits, range(_ALIGNMENT, classes, _ALIGNMENT)), key=cost)


# The epilogues. What is None costs nothing.


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def add_product(accum: Tensor, total: Tensor | None) -> Tensor:
    return wide(accum) if total is None else total + accum


def add_last(accum: Tensor, total: Tensor) -> Tensor:
    return (total + accum).to(accum.dtype)


def logits_of(accum: Tensor, bias: Tensor | None, softcap: float | None) -> tuple[Tensor, Tensor | None]:
    """The logits, and their slope."""
    logits = wide(accum)
    if bias is not None:
        logits = logits + bias.to(logits.dtype)
    if softcap is None:
        return logits, None
    squashed = torch.tanh(logits / softcap)
    return softcap * squashed, 1 - squashed * squashed


def _peak(x: Tensor) -> Tensor:
    """As in `ir.peaks`, so that sums from it take no second pass."""
    return x.clamp_min(torch.finfo(x.dtype).min).amax(-1, keepdim=True)


def cross_entropy(
    accum: Tensor,
    bias: Tensor | None,
    target: Tensor,
    softcap: float | None,
    smoothing: float | None,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    logits, _ = logits_of(accum, bias, softcap)
    is_target = cols(accum).int() == target.int()[:, None]
    others, chosen = torch.where(is_target, -math.inf, logits), torch.where(is_target, logits, 0).sum(-1)
    peak = _peak(others)
    total, peak = (others - peak).exp().sum(-1), peak[:, 0]
    lead = torch.where(chosen == math.inf, math.nan, chosen - peak)
    loss, share = -F.logsigmoid(lead - total.log()), 1 / (total + lead.exp())
    if smoothing is not None:
        top = torch.maximum(peak, chosen)
        spread = torch.logaddexp(peak - top + total.log(), chosen - top) - (logits - _peak(logits)).mean(-1)
        loss = (1 - smoothing) * loss + smoothing * spread
    counted, is_class = target != ignore_index, (target >= 0) & (target < accum.shape[-1])
    loss = torch.where(counted, torch.where(is_class, loss, math.nan), 0)
    if reduction != "none":
        loss = loss.sum() / counted.sum() if reduction == "mean" else loss.sum()
    return loss.to(dtype), peak, torch.stack([share, total * share])


def row_gradients(
    g: Tensor, target: Tensor, ignore_index: int, classes: int, reduction: str, dtype: torch.dtype
) -> Tensor:
    """The gradient of each row's loss."""
    counted, is_class = target != ignore_index, (target >= 0) & (target < classes)
    g = g.to(dtype) / counted.sum() if reduction == "mean" else g.to(dtype)
    return torch.where(counted, torch.where(is_class, g, math.nan), 0)


def cross_entropy_backward(
    accum: Tensor,
    bias: Tensor | None,
    peak: Tensor,
    share: Tensor,
    wrong: Tensor,
    scale: Tensor,
    target: Tensor,
    start: int,
    classes: int,
    softcap: float | None,
    smoothing: float | None,
    sums: bool,
) -> tuple[Tensor, ...]:
    logits, slope = logits_of(accum, bias, softcap)
    is_target = cols(accum).int() == target.int() - start
    unnormalized = torch.exp(logits - peak)
    grad = torch.where(
        is_target, (-wrong if smoothing is None else smoothing - wrong) * scale, unnormalized * (share * scale)
    )
    if smoothing is not None:
        grad = grad - smoothing / classes * scale
    if slope is not None:
        grad = grad * slope
    of_bias = (grad.sum(0).to(bias.dtype),) if sums and bias is not None else ()
    return grad.to(accum.dtype), *of_bias
