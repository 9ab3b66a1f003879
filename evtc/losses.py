"""`linear_cross_entropy`: its checks, and the shapes that it takes."""

import functools
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.plans import chunked_loss
from evtc.plans.cross_entropy import Loss, general_cross_entropy
from evtc.plans.gemm import Linear
from evtc.plans.operands import autocast
from evtc.torch_ops.capture import is_traced, traced_call
from evtc.torch_ops.loss import EvtcCrossEntropy, loss_numbers

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_general = Linear(general_cross_entropy, recompute=True)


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
    ignore_index = -100 if ignore_index is None else ignore_index
    _check_options(reduction, ignore_index, label_smoothing, softcap)
    _check_tensors(input, linear_weight, target, linear_bias)
    x, weight, bias = autocast(input), autocast(linear_weight), autocast(linear_bias)
    is_autocast = (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    dtype = torch.promote_types(x.dtype, torch.float32) if is_autocast else x.dtype
    loss = Loss(reduction, int(ignore_index), float(label_smoothing), softcap and float(softcap), dtype)
    rows, x = x.shape[:-1], x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    shape = rows + weight.shape[1:-1]
    if target.is_floating_point() or weight.dim() > 2:
        result = _general_loss(loss, x, weight, bias, target.reshape(x.shape[0], *target.shape[len(rows) :]))
    else:
        result = _class_loss(loss, x, weight, bias, target.reshape(x.shape[0]))
    return result.reshape(shape) if reduction == "none" and result.shape != shape else result


def _class_loss(loss: Loss, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    may_chunk = chunked_loss.suits_numbers(loss)
    if is_traced(x):
        tensors = [x, weight, target.long()] + ([] if bias is None else [bias])
        functions: Any = [(loss_numbers, (loss.ignore_index, loss.smoothing, loss.softcap), {})]
        eager = functools.partial(_class_loss, loss, x, weight, bias, target)
        return traced_call("cross_entropy", (loss.reduction, loss.dtype, may_chunk), tensors, functions, None, eager)
    x, weight, bias, target = map(private.waited, (x, weight, bias, target))
    needs = x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    chunked = may_chunk and torch.is_grad_enabled() and chunked_loss.suits(loss.reduction, x, weight, needs)
    return EvtcCrossEntropy.apply(loss, chunked, x, weight, bias, target.long())


def _general_loss(loss: Loss, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    options = {"reduction": loss.reduction, "ignore_index": loss.ignore_index, "label_smoothing": loss.smoothing}
    arguments = None if bias is None else bias.flatten(), target, tuple(weight.shape[:-1]), loss.softcap
    return _general(x, weight.flatten(0, -2), *arguments, dtype=loss.dtype, **options)


def _check_options(reduction: Any, ignore_index: Any, label_smoothing: Any, softcap: Any) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise OperandError(f"`reduction` must be 'none', 'sum' or 'mean', not {reduction!r}")
    if not isinstance(ignore_index, numbers.Integral):
        raise OperandError(f"`ignore_index` must be an int, not {ignore_index!r}")
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= float(label_smoothing) <= 1):
        raise OperandError(f"`label_smoothing` must be a number between 0 and 1, not {label_smoothing!r}")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 0 < float(softcap) < math.inf):
        raise OperandError(f"`softcap` must be a positive number or None, not {softcap!r}")


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any) -> None:
    given = {"input": x, "linear_weight": weight, "target": target} | ({} if bias is None else {"linear_bias": bias})
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise OperandError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in _DTYPES + (torch.int64, torch.int32, torch.uint8) * (name == "target"):
            raise OperandError(f"`{name}` cannot be {tensor.dtype}")
    if x.dim() < 1 or weight.dim() < 2 or x.shape[-1] != weight.shape[-1] or not weight.shape[0]:
        raise OperandError(
            f"`input` {tuple(x.shape)} and `linear_weight` {tuple(weight.shape)} give no logits",
            advice="They must be (..., K) and (classes, K), with at least one class.",
        )
    wanted = {
        "target": x.shape[:-1] + weight.shape[0 if target.is_floating_point() else 1 : -1],
        "linear_bias": weight.shape[:-1],
    }
    for name, shape in wanted.items():
        if name in given and not _has_shape(given[name], shape):
            raise OperandError(
                f"`{name}` is {tuple(given[name].shape)}, but `input` {tuple(x.shape)} and `linear_weight` "
                f"{tuple(weight.shape)} need {tuple(shape)}"
            )


def _has_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """While tracing, two sizes that depend on tensors' values are taken to agree, which is checked at run time."""
    if not torch.compiler.is_compiling() or tensor.dim() != len(shape):
        return tensor.shape == shape
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, and loaded by now

    for given, wanted in zip(tensor.shape, shape, strict=True):
        if guard_or_false(given != wanted):
            return False
        private.check(given == wanted)
    return True
