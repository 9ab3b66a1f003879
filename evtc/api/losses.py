"""`linear_cross_entropy`: its checks, and the shapes that it takes."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.api.fuse import Fused
from evtc.compiler.operands import autocast, check_product
from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.ops.operands import peek
from evtc.frontend.ops.table import current, own_op
from evtc.frontend.values import Value
from evtc.ir.node import compute_dtype
from evtc.operators.loss.cross_entropy import head_loss

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    recompute: bool | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, without the logits in memory.

    `input` is `(..., K)`, `linear_weight` is `(classes, K)`, and `target` has a class for each row of `input`. With
    `softcap`, the logits are `softcap * tanh(logits / softcap)`. `recompute=False` is the fastest form, which holds a
    value of the operands' dtype for each logit. With True, the forward saves only a few numbers for each row.
    Inside `evtc.fuse`, this `recompute` comes before the plan's.

    Mask classes with a bias of `-inf` or a large negative number. A `label_smoothing` of up to 0.5 adds no pass over
    the logits, unless there is a `softcap` or a `weight`. A new value of a number compiles nothing, unless it turns its
    option on or off, or changes the form.
    """
    _check_options(reduction, ignore_index, label_smoothing, softcap)
    x, head, bias = autocast(input), autocast(linear_weight), autocast(linear_bias)
    _check_tensors(x, head, target, bias, weight, Tensor)
    numbers = -100 if ignore_index is None else int(ignore_index), float(label_smoothing), softcap and float(softcap)
    return _plan(x, head, target, bias, weight, reduction, *numbers, recompute)


def _meaning(
    input: Any,
    linear_weight: Any,
    target: Any,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    softcap: Any = None,
    recompute: bool | None = None,
) -> Any:
    """The call inside any function, and so also on its own."""
    options = {"weight": weight, "reduction": reduction, "label_smoothing": label_smoothing}
    options["ignore_index"] = -100 if ignore_index is None else ignore_index
    return head_and_loss(input, linear_weight, target, linear_bias, softcap, recompute, **options)


@own_op
def head_and_loss(x: Any, head: Any, target: Any, bias: Any, softcap: Any, recompute: Any, **options: Any) -> Any:
    """Its tensors are `Value`s. The graph holds for any numbers that are valid and that suit the same form."""
    reduction, smoothing, narrow = options["reduction"], options["label_smoothing"], current().narrowing
    _check_options(reduction, *map(peek, (options["ignore_index"], smoothing, softcap)))
    current().holds((smoothing >= 0) & (smoothing <= 1) & (softcap is None or (softcap > 0) & (softcap < math.inf)))
    x, head, bias = (each.to(narrow) if narrow and _is_cast(each) else each for each in (x, head, bias))
    _check_tensors(x, head, target, bias, options["weight"], Value)
    rows = x.shape[:-1]
    if x.ndim != 2:
        count = math.prod(rows)
        x, target = x.reshape(count, x.shape[-1]), target.reshape(count, *target.shape[len(rows) :])
    loss = head_loss(x, head, target, bias, softcap, recompute, **options)
    loss = loss.to(compute_dtype(x.dtype) if narrow else x.dtype)
    return loss.reshape((*rows, *head.shape[1:-1])) if reduction == "none" and len(rows) != 1 else loss


def _is_cast(x: Any) -> bool:
    """Under autocast."""
    return isinstance(x, Value) and x.dtype in _DTYPES[:3] and x.dtype != current().narrowing


MEANINGS[linear_cross_entropy] = _meaning
_plan = Fused(_meaning)


def _check_options(reduction: Any, ignore_index: Any, label_smoothing: Any, softcap: Any) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise OperandError(f"`reduction` must be 'none', 'sum' or 'mean', not {reduction!r}")
    if ignore_index is not None and not isinstance(ignore_index, numbers.Integral):
        raise OperandError(f"`ignore_index` must be an int, not {ignore_index!r}")
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= float(label_smoothing) <= 1):
        raise OperandError(f"`label_smoothing` must be a number between 0 and 1, not {label_smoothing!r}")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 0 < float(softcap) < math.inf):
        raise OperandError(f"`softcap` must be a positive number or None, not {softcap!r}")


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any, weights: Any, kind: type[Any]) -> None:
    given = {"input": x, "linear_weight": weight, "target": target}
    given |= {name: each for name, each in [("linear_bias", bias), ("weight", weights)] if each is not None}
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
        "weight": classes[:1],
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
