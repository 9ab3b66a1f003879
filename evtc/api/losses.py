"""`linear_cross_entropy`: its checks, and the shapes that it takes."""

import math
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc import private
from evtc.api.fuse import Fused
from evtc.compiler.operands import autocast, check_product
from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.ops.operands import peek, typed, wrap
from evtc.frontend.ops.table import current, own_op
from evtc.frontend.values import Value
from evtc.ir.node import compute_dtype
from evtc.operators.loss.chunked_loss import suits_numbers
from evtc.operators.loss.cross_entropy import logits_of
from evtc.operators.loss.operator import class_loss

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, without the logits in memory.

    `input` is `(..., K)`, `linear_weight` is `(classes, K)`, and `target` has a class for each row of `input`. With
    `softcap`, the logits are `softcap * tanh(logits / softcap)`.
    """
    _check_options(reduction, ignore_index, label_smoothing, softcap)
    x, weight, bias = autocast(input), autocast(linear_weight), autocast(linear_bias)
    _check_tensors(x, weight, target, bias, Tensor)
    ignore_index = -100 if ignore_index is None else int(ignore_index)
    return _plan(x, weight, target, bias, reduction, ignore_index, float(label_smoothing), softcap and float(softcap))


def _meaning(
    input: Any,
    linear_weight: Any,
    target: Any,
    linear_bias: Any = None,
    reduction: str = "mean",
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    softcap: Any = None,
) -> Any:
    """The call inside any function, and so also on its own."""
    ignore_index = -100 if ignore_index is None else ignore_index
    return head_and_loss(input, linear_weight, target, linear_bias, reduction, ignore_index, label_smoothing, softcap)


@own_op
def head_and_loss(
    x: Any, weight: Any, target: Any, bias: Any, reduction: Any, ignore_index: Any, smoothing: Any, softcap: Any
) -> Any:
    """Its tensors are `Value`s. The graph holds for any numbers that are valid and that suit the same form."""
    holds, narrow = current().holds, current().narrowing
    _check_options(reduction, *map(peek, (ignore_index, smoothing, softcap)))
    holds((smoothing >= 0) & (smoothing <= 1) & (softcap is None or (softcap > 0) & (softcap < math.inf)))
    x, weight, bias = (each.to(narrow) if narrow and _is_cast(each) else each for each in (x, weight, bias))
    _check_tensors(x, weight, target, bias, Value)
    dtype, rows = compute_dtype(x.dtype) if narrow else x.dtype, x.shape[:-1]
    if x.ndim != 2:
        count = math.prod(rows)
        x, target = x.reshape(count, x.shape[-1]), target.reshape(count, *target.shape[len(rows) :])
    if target.dtype.is_floating_point or weight.ndim > 2:
        logits, _ = logits_of(F.linear(x, weight.flatten(0, -2)), None if bias is None else bias.flatten(), softcap)
        options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
        loss: Any = F.cross_entropy(logits.unflatten(-1, weight.shape[:-1]), target, **options).to(dtype)
    else:
        args = {
            "x": x.node,
            "weight": weight.node,
            "bias": None if bias is None else bias.node,
            "target": typed(target, torch.int64),
            "ignore_index": typed(ignore_index, torch.int64).args[0],
            "smoothing": typed(smoothing, torch.float64).args[0] if holds(smoothing != 0) else None,
            "softcap": None if softcap is None else typed(softcap, torch.float64).args[0],
        }
        loss = wrap(class_loss(args, reduction, dtype, holds(suits_numbers(smoothing, softcap is not None))))
    return loss.reshape((*rows, *weight.shape[1:-1])) if reduction == "none" and len(rows) != 1 else loss


def _is_cast(x: Any) -> bool:
    """Under autocast."""
    return isinstance(x, Value) and x.dtype in _DTYPES[:3] and x.dtype != current().narrowing


MEANINGS[linear_cross_entropy] = _meaning
_plan = Fused(_meaning, recompute=True)


def _check_options(reduction: Any, ignore_index: Any, label_smoothing: Any, softcap: Any) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise OperandError(f"`reduction` must be 'none', 'sum' or 'mean', not {reduction!r}")
    if ignore_index is not None and not isinstance(ignore_index, numbers.Integral):
        raise OperandError(f"`ignore_index` must be an int, not {ignore_index!r}")
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= float(label_smoothing) <= 1):
        raise OperandError(f"`label_smoothing` must be a number between 0 and 1, not {label_smoothing!r}")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 0 < float(softcap) < math.inf):
        raise OperandError(f"`softcap` must be a positive number or None, not {softcap!r}")


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any, kind: type[Any]) -> None:
    given = {"input": x, "linear_weight": weight, "target": target} | ({} if bias is None else {"linear_bias": bias})
    for name, tensor in given.items():
        if not isinstance(tensor, kind):
            raise OperandError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in _DTYPES + (torch.int64, torch.int32, torch.uint8) * (name == "target"):
            raise OperandError(f"`{name}` cannot be {tensor.dtype}")
    shapes = {name: tuple(tensor.shape if kind is Tensor else tensor.sizes) for name, tensor in given.items()}
    rows, classes = shapes["input"], shapes["linear_weight"]
    if len(rows) < 1 or len(classes) < 2 or rows[-1] != classes[-1] or not classes[0]:
        raise OperandError(
            f"`input` {rows} and `linear_weight` {classes} give no logits",
            advice="They must be (..., K) and (classes, K), with at least one class.",
        )
    wanted = {
        "target": rows[:-1] + classes[0 if target.dtype.is_floating_point else 1 : -1],
        "linear_bias": classes[:-1],
    }
    for name, shape in wanted.items():
        if name in given and not _is_same(shapes[name], shape):
            raise OperandError(
                f"`{name}` is {shapes[name]}, but `input` {rows} and `linear_weight` {classes} need {shape}"
            )
    if x.dtype != weight.dtype:
        check_product(list(given)[:2], [TensorSpec((), each.dtype) for each in (x, weight)], True)


def _is_same(sizes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """While tracing, two sizes that depend on tensors' values are taken to agree, which is checked at run time."""
    if not torch.compiler.is_compiling() or len(sizes) != len(shape):
        return sizes == shape
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, and loaded by now

    for given, wanted in zip(sizes, shape, strict=True):
        if guard_or_false(given != wanted):
            return False
        private.check(given == wanted)
    return True
