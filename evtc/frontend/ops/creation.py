"""Constants and ranges."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from evtc import indices
from evtc.frontend.limits import MAX_LITERAL
from evtc.frontend.ops.casts import cast, check_device
from evtc.frontend.ops.operands import (
    Operand,
    Scalar,
    common_dtype,
    dtype_of,
    listed,
    peek,
    representable,
    select,
    size_node,
    supported,
    typed,
    wrap,
)
from evtc.frontend.ops.table import Op, current, fail, op, register
from evtc.frontend.values import Value
from evtc.ir import build

_DEFAULTS = {"layout": (None, torch.strided), "requires_grad": (None, False), "generator": (None,), "names": (None,)}


def chosen_dtype(options: dict[str, Any], default: torch.dtype) -> torch.dtype:
    """The dtype that a factory's keywords ask for; the rest of them are checked."""
    for name, value in options.items():
        if name == "device":
            check_device(value)
        elif name not in ("dtype", "memory_format", "pin_memory") and value not in _DEFAULTS.get(name, ()):
            raise fail(f"{name}={value!r} is not supported on a tensor that is made in an epilogue")
    return supported(default if options.get("dtype") is None else options["dtype"])


def _constant(value: Operand, default: torch.dtype, options: dict[str, Any]) -> Value:
    x = wrap(typed(value, chosen_dtype(options, default)))
    return cast(x, x.dtype).clone() if options.get("dtype") else x


def _filled(value: Operand, sizes: Sequence[Any], default: torch.dtype, options: dict[str, Any]) -> Value:
    representable(value, chosen_dtype(options, default))
    return _constant(value, default, options).expand(sizes).clone()


@op("torch.full")
def full(size: tuple | list, fill_value: Operand, **options: Any) -> Value:
    return _filled(fill_value, size, dtype_of(fill_value), options)


@op("torch.full_like")
def full_like(x: Value, fill_value: Operand, **options: Any) -> Value:
    return _filled(fill_value, x.shape, x.dtype, options)


@op("Tensor.new_full")
def new_full(x: Value, size: Any, fill_value: Operand, **options: Any) -> Value:
    return _filled(fill_value, size, x.dtype, options)


def factories(name: str, make: Callable[[Sequence[Any], torch.dtype, dict[str, Any]], Value]) -> None:
    """Those of `name`'s forms that PyTorch has. `make` takes the sizes, the default dtype and the keywords."""

    @op(f"torch.{name}")
    def sized(*sizes: Any, size: Any = None, **options: Any) -> Value:
        return make(listed(sizes, size), torch.get_default_dtype(), options)

    @op(f"torch.{name}_like")
    def like(x: Value, **options: Any) -> Value:
        return make(x.shape, x.dtype, options)

    @op(f"Tensor.new_{name}")
    def new(x: Value, *sizes: Any, size: Any = None, **options: Any) -> Value:
        return make(listed(sizes, size), x.dtype, options)


factories("zeros", partial(_filled, 0))
factories("empty", partial(_filled, 0))
factories("ones", partial(_filled, 1))


@op("torch.as_tensor")
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Value:
    if isinstance(data, Value):
        return data.to(dtype=dtype, device=device)
    return tensor(data, dtype=dtype, device=device)


@op("torch.tensor")
def tensor(data: Any, **options: Any) -> Value:
    if isinstance(data, Value):
        return _constant(data.detach(), data.dtype, options)
    sizes, items = [], [data]
    while items and isinstance(items[0], tuple | list):
        sizes.append(len(items[0]))
        if any(not isinstance(row, tuple | list) or len(row) != sizes[-1] for row in items):
            raise fail("the rows of a tensor must have the same length")
        items = [item for row in items for item in row]
        if len(items) > MAX_LITERAL:
            raise fail(f"a tensor in the function can list at most {MAX_LITERAL} elements", "Pass it as an argument.")
    if any(isinstance(item, Value) for item in items):
        raise fail("torch.tensor takes a list of numbers", "Join tensors with torch.stack.")
    default = common_dtype([dtype_of(item) for item in items] or [torch.get_default_dtype()])
    x = _constant(items[0] if items else 0, default, options)
    position = iota(len(items))
    for i, item in enumerate(items[1:], 1):
        x = select(position == i, _constant(item, default, options), x)
    return x.expand(len(items)).reshape(sizes).clone() if sizes else x


@op("torch.scalar_tensor")
def scalar_tensor(s: Scalar, **options: Any) -> Value:
    return _constant(s, torch.get_default_dtype(), options)


@op("Tensor.new_tensor")
def new_tensor(x: Value, data: Any, **options: Any) -> Value:
    return tensor(data, **{**options, "dtype": options.get("dtype") or x.dtype})


def iota(n: Any) -> Value:
    return wrap(build.iota(size_node(n)))


def positions(x: Value, dim: int) -> Value:
    """Each element's index along `dim`, shaped to broadcast against `x`."""
    trailing = x.ndim - 1 - dim % x.ndim
    return iota(x.shape[dim])[(..., *[None] * trailing)].clone()


@op("torch.eye")
def eye(n: Scalar, m: Scalar | None = None, **options: Any) -> Value:
    return cast(iota(n)[:, None] == iota(n if m is None else m), chosen_dtype(options, torch.get_default_dtype()))


@op("torch.arange")
def arange(start: Scalar | None = None, end: Scalar | None = None, step: Scalar = 1, **options: Any) -> Value:
    first, last = (0, start) if end is None else (0 if start is None else start, end)
    if last is None or not peek(step) or (peek(last) - peek(first)) * peek(step) < 0:
        raise fail("arange needs an end, and a step that leads to it")
    whole = all(isinstance(peek(n), int | torch.SymInt) for n in (first, last, step))
    dtype = chosen_dtype(options, torch.int64 if whole else torch.get_default_dtype())
    if dtype == torch.bool or not (whole or dtype.is_floating_point or all(n % 1 == 0 for n in (first, last, step))):
        raise fail(f"arange cannot give {dtype} from these numbers", "Give whole numbers, or a floating-point dtype.")
    from_zero, by_one = (type(n) is int and n == plain for n, plain in ((first, 0), (step, 1)))
    span = last if from_zero else last - first
    x = iota(span if whole and by_one else -(-span // step) if whole else math.ceil(span / step))
    x = x if by_one else x * step
    x = x if from_zero else x + first
    return cast(x, dtype)


def _end(x: Operand, dtype: torch.dtype) -> Any:
    """One of `linspace`'s, which takes no gradient. Eager truncates it first for an integer dtype."""
    if not isinstance(x, Value):
        return x if dtype.is_floating_point else current().host("int", x)
    if x.ndim:
        raise fail(f"linspace needs ends with no dimensions, not shape {x.sizes}")
    return x.detach().to(torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64)


@op("torch.linspace")
def linspace(start: Operand, end: Operand, steps: Scalar, **options: Any) -> Value:
    if peek(steps) < 0:
        raise fail("linspace needs a number of steps that is not negative")
    dtype = chosen_dtype(options, torch.get_default_dtype())
    if dtype == torch.bool:
        raise fail("linspace is not defined for torch.bool")
    low, high, last = _end(start, dtype), _end(end, dtype), current().host("max", steps - 1, 1)
    if not dtype.is_floating_point:
        return cast((low * last + iota(steps) * (high - low)).div(last, rounding_mode="trunc"), dtype)
    i, step = iota(steps).to(torch.promote_types(dtype, torch.float32)), (high - low) / last
    return cast(select(i * 2 < steps, low + i * step, high - (last - i) * step), dtype)


def _indices(name: str, dim: int) -> None:
    def implementation(accum: Value) -> Value:
        if accum.ndim < -dim:
            raise fail(f"a tensor of shape {accum.sizes} has no {name}")
        if name == "rows" and current().offsets_rows:
            return positions(accum, dim) + current().value(build.bound(0))
        return positions(accum, dim)

    register(Op(name, implementation), f"evtc.{name}", getattr(indices, name))


_indices("rows", -2)
_indices("cols", -1)
