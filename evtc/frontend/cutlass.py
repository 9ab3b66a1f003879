"""The helpers of `cutlass_cppgen.epilogue`. They are known by module and name, since importing it can crash."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from evtc.frontend.ops.operands import Operand, apply
from evtc.frontend.ops.table import Op, current, fail, lookup
from evtc.frontend.values import Value

_PACKAGES = ("cutlass_cppgen", "cutlass")  # the second is its earlier name
_RANK = 3  # batch, M and N


def _reduction(method: str, /, x: Value, dim: int | tuple | list) -> Value:
    """Its `dim` counts a batch even where the product is a matrix."""
    tracer, given = current(), [dim] if isinstance(dim, int) else list(dim)
    missing = int(x.ndim == (tracer.accumulator or x.node).rank == _RANK - 1)
    rank = x.ndim + missing
    if not given or not all(-rank <= each < rank for each in given):
        raise fail(f"dim={given} does not fit a tensor of {rank} dimensions", "CUTLASS counts (batch, M, N).")
    dims = sorted({each % rank - missing for each in given} - {-1})
    result = getattr(x, method)(dims) if dims else x.clone()
    tracer.kept[result.node] = tuple(each not in dims for each in range(x.ndim))
    return result


def _permute(x: Value, indices: tuple | list) -> Value:
    """Fewer indices than dimensions are for the last ones. A batch that is missing and stays first is left out."""
    order: Sequence[int] = indices
    while len(order) > x.ndim and order[0] == 0:
        order = [each - 1 if each > 0 else each for each in order[1:]]
    x = x[(None,) * (len(order) - x.ndim)] if len(order) > x.ndim else x
    batch = x.ndim - len(order)
    return x.permute(*range(batch), *(each + batch if each >= 0 else each for each in order))


def _reshape(x: Value, new_shape: Any) -> Value:
    return x.reshape(new_shape)


def _extreme(name: str, /, x: Operand, y: Operand) -> Value:
    return apply(name, x, y)


_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "backend.epilogue": {
        **{name: getattr(F, name) for name in ("gelu", "hardswish", "relu", "silu")},
        "identity": lambda x: x,
        "leaky_relu": lambda x, leaky_alpha: F.leaky_relu(x, leaky_alpha),
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
    },
    "epilogue.evt_ops": {
        "exp": torch.exp,
        "max": partial(_reduction, "amax"),
        "maximum": partial(_extreme, "maximum"),
        "minimum": partial(_extreme, "minimum"),
        "multiply_add": lambda x, y, z: x * y + z,
        "permute": _permute,
        "reshape": _reshape,
        "sum": partial(_reduction, "sum"),
    },
}
_OPS = {
    (f"{package}.{module}", name): lookup(function) or Op(name, function)
    for package in _PACKAGES
    for module, functions in _FUNCTIONS.items()
    for name, function in functions.items()
}


def helper(function: Any) -> Op | None:
    """The op that `function` stands for, if it is one of CUTLASS's. Its activations are classes."""
    if not isinstance(function, FunctionType | type):
        return None
    module = function.__globals__.get("__name__") if isinstance(function, FunctionType) else function.__module__
    return _OPS.get((str(module), function.__qualname__))
