"""A linear layer and its cross-entropy in four GEMMs, for the calls that `chunked_loss` does not suit.

The forward is one GEMM whose epilogue only reduces. The backward computes the logits again, a slice of the classes at
a time, under the epilogue that gives their gradient. Both keep the target's logit apart from the other classes,
so nothing cancels when a prediction is confident. Those classes' peak stays apart from their sum, which it could hide.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.indices import cols
from evtc.ir.node import held
from evtc.plans.calls import Planner
from evtc.plans.options import Options
from evtc.plans.products import Multiplier, as_operand, is_column_major

_ALIGNMENT = 256  # of slices, in classes: a whole number of any kernel's tiles
PITCH = 64  # of a slice's rows, in classes
_SHARE = 0.24  # of the logits' bytes, for all that the backward holds beside its results
_SMALL = 2**25  # bytes, under which a slice is not worth cutting
TILE = 128, 256  # of a GEMM that runs at full speed

Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor]  # x, the weight, the bias and the target
Needs = tuple[bool, bool, bool]  # which of the first three get a gradient

# K is never split, so that a logit has the same bits in a slice of the backward as it had in the forward.
_planner = Planner(Options(config={"splits": 1}), ("input", "linear_weight"), transposed=True)
_multiplier = Multiplier(Options())


@dataclass(frozen=True)
class Loss:
    """The options of one call. The methods take `x (M, K)`, `weight (N, K)`, `bias (N,)` or None, and `target (M,)`."""

    reduction: str
    ignore_index: int
    smoothing: float
    softcap: float | None
    dtype: torch.dtype  # the result's

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss; the peak of each row's wrong classes; and stacked, its probability and that of them all."""
        with torch.no_grad():
            return _planner.run(cross_entropy, x, weight, self.arguments(bias, target), {}, None)

    def arguments(self, bias: Tensor | None, target: Tensor) -> tuple[Any, ...]:
        return bias, target, self.softcap, self.smoothing or None, self.ignore_index, self.reduction, self.dtype

    def backward(
        self,
        g: Tensor,
        tensors: Tensors,
        statistics: tuple[Tensor, Tensor],
        needs: Needs,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients that are needed of `x`, `weight` and `bias`, from the tensors and results of `forward`."""
        x, weight, bias, target = tensors
        with torch.no_grad(), torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            peak, probabilities = statistics
            rows = peak, *probabilities.unbind(), self._scale(g.to(peak.dtype), target, len(weight)), target
            return self._slices(as_operand(x), weight, bias, [each[:, None] for each in rows], needs)

    def _scale(self, g: Tensor, target: Tensor, classes: int) -> Tensor:
        """The gradient of each row's loss."""
        counted = target != self.ignore_index
        g = g / counted.sum() if self.reduction == "mean" else g
        return torch.where(counted, torch.where(target.clamp(0, classes - 1) == target, g, math.nan), 0)

    def _slices(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: list[Tensor], needs: Needs
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        classes, width = len(weight), slice_width(x, len(weight), needs[0])
        grad_x = None
        grad_weight = torch.empty_like(weight) if needs[1] else None
        grad_bias = torch.empty_like(bias) if needs[2] and bias is not None else None
        for start in range(0, classes, width):
            part = slice(start, min(start + width, classes))
            count = part.stop - start
            g = x.new_empty(len(x), count + -count % PITCH)[:, :count]
            smoothing = (self.smoothing, self.smoothing / classes) if self.smoothing else None
            args = (None if bias is None else bias[part], *rows, start, self.softcap, smoothing, needs[2])
            out: tuple[Tensor, ...] = (g,) if grad_bias is None else (g, grad_bias[part])
            _planner.run(cross_entropy_backward, x, weight[part], args, {}, out)
            if grad_weight is not None:
                _multiplier.product(g.mT, x, is_column_major(grad_weight), out=grad_weight[part])
            if needs[0] and part.stop < classes:
                grad_x = _multiplier.add(grad_x, g, weight[part], held(x.dtype), out=grad_x)
            elif needs[0] and grad_x is not None:
                grad_x = _multiplier.add(grad_x, g, weight[part], x.dtype)
            elif needs[0]:
                grad_x = _multiplier.product(g, weight)
            del g, out  # the next slice takes its place
        return grad_x, grad_weight, grad_bias


def slice_width(x: Tensor, classes: int, sums: bool) -> int:
    """The classes in each of the fewest slices that fit the memory allowed. `sums` says if `x` gets a gradient."""
    rows, features = x.shape
    smallest = _SMALL // (max(rows, 1) * x.itemsize)
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    return _slice_width(classes, features, sums * held(x.dtype).itemsize // x.itemsize, smallest, multiprocessors)


@functools.lru_cache(maxsize=1024)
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


def logits_of(accum: Tensor, bias: Tensor | None, softcap: float | None) -> tuple[Tensor, Tensor | None]:
    """The logits, and their slope."""
    logits = accum if accum.dtype == torch.float64 else accum.float()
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


def cross_entropy_backward(
    accum: Tensor,
    bias: Tensor | None,
    peak: Tensor,
    share: Tensor,
    wrong: Tensor,
    scale: Tensor,
    target: Tensor,
    start: int,
    softcap: float | None,
    smoothing: tuple[float, float] | None,
    sums: bool,
) -> tuple[Tensor, ...]:
    logits, slope = logits_of(accum, bias, softcap)
    is_target = cols(accum).int() == target.int() - start
    odds = torch.exp(logits - peak)
    grad = torch.where(
        is_target, (-wrong if smoothing is None else smoothing[0] - wrong) * scale, odds * (share * scale)
    )
    if smoothing is not None:
        grad = grad - smoothing[1] * scale
    if slope is not None:
        grad = grad * slope
    of_bias = (grad.sum(0).to(bias.dtype),) if sums and bias is not None else ()
    return grad.to(accum.dtype), *of_bias


def general_cross_entropy(
    accum: Tensor, bias: Tensor | None, target: Tensor, shape: tuple[int, ...], softcap: float | None, **options: Any
) -> Tensor:
    """For probabilities as targets, and for a weight with more dimensions. Its backward is the derived one."""
    dtype = options.pop("dtype")
    return F.cross_entropy(logits_of(accum, bias, softcap)[0].unflatten(-1, shape), target, **options).to(dtype)
