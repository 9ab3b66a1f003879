"""Arithmetic, rounding and clamping."""

import math
from collections.abc import Iterable
from functools import partial, reduce

import torch

from evtc.frontend.ops.operands import (
    Operand,
    Scalar,
    apply,
    binary,
    floating,
    is_bool,
    narrow_bound,
    not_bool,
    peek,
    promote,
    reflected,
    representable,
    result_type,
    same_dtype,
    select,
    some_tensor,
    typed,
    unary,
    wrap,
)
from evtc.frontend.ops.table import fail, formula, op
from evtc.frontend.values import Number, Value, on_host
from evtc.ir.host import FUNCTIONS
from evtc.ir.terms import POWERS, Term

# From this version on, two tensors that tie in a clamp, `fmax` or `fmin` share the gradient, and a tensor that ties
# with a number gets none. Before it, the first operand got all.
_SHARES_TIES = torch.__version__ >= "2.14.0.dev0"


def _scaled(x: Operand, other: Operand, alpha: Scalar) -> Operand:
    if not isinstance(alpha, Number) and alpha == 1:
        return other
    if not result_type(x, other).is_floating_point and isinstance(peek(alpha), float):
        raise fail("alpha cannot be a float when the operands are integers")
    return promote(x, other)[1] * alpha if isinstance(other, Value) else other * alpha


@op("add __add__")
def add(x: Operand, other: Operand, *, alpha: Scalar = 1) -> Value:
    return _as_type_of(apply("add", x, _scaled(x, other, alpha)), x, other)


@op("sub subtract __sub__")
def sub(x: Operand, other: Operand, *, alpha: Scalar = 1) -> Value:
    if any(each.dtype == torch.bool if isinstance(each, Value) else is_bool(each) for each in (x, other)):
        raise fail("a bool cannot take part in a subtraction", "Write ~mask to invert it, or cast it first.")
    return _as_type_of(apply("sub", x, _scaled(x, other, alpha)), x, other)


def _as_type_of(result: Value, *operands: Operand) -> Value:
    is_right = result.dtype.is_complex or result.dtype == result_type(*operands)
    return result if is_right else result.to(result_type(*operands))


@op("rsub __rsub__", in_place=False)
def rsub(x: Value, other: Operand, *, alpha: Scalar = 1) -> Value:
    return sub(other, x, alpha=alpha)


@op("div divide true_divide __truediv__")
def div(x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    primitives = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}
    if rounding_mode not in primitives:
        raise fail(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    if rounding_mode == "trunc" and not isinstance(other, Value) and result_type(x, other).is_floating_point:
        return apply("div", x, other).trunc()
    return apply(primitives[rounding_mode], x, other)


@op("__rtruediv__", in_place=False)
def rdiv(x: Value, other: Operand) -> Value:
    """Eager multiplies the reciprocal, which rounds twice."""
    is_one = isinstance(other, int | float) and other == 1
    return div(other, x) if is_one or isinstance(other, Value) else div(1, x) * other


@op("pow __pow__")
def power(x: Operand, exponent: Operand) -> Value:
    some_tensor(x, exponent)
    if not isinstance(exponent, Value) and not result_type(x, exponent).is_floating_point and exponent < 0:
        raise fail("an integer tensor cannot be raised to a negative integer power", "Cast it first, as with .float().")
    if isinstance(exponent, int | float) and exponent in POWERS:
        return wrap(POWERS[exponent](Term(promote(x, exponent)[0].node)).node)
    return apply("pow", x, exponent)


reflected("__radd__", add)
reflected("__rpow__", power)
reflected("__rmul__", binary("mul", "mul multiply __mul__"))
reflected("__rfloordiv__", binary("floordiv", "floor_divide __floordiv__"))
reflected("__rmod__", binary("remainder", "remainder __mod__"))
binary("fmod", "fmod")
binary("copysign", "copysign")
unary("neg", "neg negative __neg__")
unary("abs", "abs absolute __abs__")
formula("positive __pos__", lambda x: not_bool(x))
formula("square", lambda x: power(x, 2))
formula("reciprocal", lambda x: 1 / x)


@op("hypot")
def hypot(x: Value, other: Value) -> Value:
    floating(other if other.dtype.is_floating_point else x)
    return apply("hypot", x, other)


@op("sign sgn")
def sign(x: Value) -> Value:
    if x.dtype.is_floating_point:  # through copysign, the result requires grad as eager's does, and passes on zeros
        return select(x.abs() > 0, apply("copysign", 1, x), 0, x.dtype)
    return select(x > 0, 1, select(x < 0, -1, 0, x.dtype), x.dtype)


@op("addcmul")
def addcmul(x: Value, tensor1: Value, tensor2: Value, *, value: Scalar = 1) -> Value:
    x, tensor1, tensor2 = promote(x, tensor1, tensor2)
    return add(not_bool(x), tensor1 * tensor2, alpha=value)


@op("addcdiv")
def addcdiv(x: Value, tensor1: Value, tensor2: Value, *, value: Scalar = 1) -> Value:
    floating(tensor2 if tensor2.dtype.is_floating_point else tensor1)
    x, tensor1, tensor2 = promote(x, tensor1, tensor2)
    return add(x, tensor1 / tensor2, alpha=value)


@op("lerp")
def lerp(x: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that both ends are exact."""
    same_dtype(x, end, *([weight] if isinstance(weight, Value) and weight.ndim else []))
    start, stop, w = promote(floating(x), end, weight)
    rest = 1 - (w if isinstance(weight, Value) else weight)
    from_start, from_stop = start + w * (stop - start), stop - (stop - start) * rest
    if isinstance(weight, int | float):
        return from_start if abs(weight) < 0.5 else from_stop
    return select(w.abs() < 0.5, from_start, from_stop)


def _whole(primitive: str, x: Value) -> Value:
    return apply(primitive, x) if x.dtype.is_floating_point else not_bool(x).clone()


formula("floor", lambda x: _whole("floor", x))
formula("ceil", lambda x: _whole("ceil", x))
formula("trunc fix", lambda x: _whole("trunc", x))
formula("frac", lambda x: floating(x) - x.trunc())


@op("round")
def round_(x: Value, *, decimals: int | None = None) -> Value:
    if decimals is None and not x.dtype.is_floating_point:
        return not_bool(x).clone()
    if not decimals:
        return apply("round", floating(x))
    scale = 10.0 ** abs(decimals)
    return apply("round", floating(x) * scale) / scale if decimals > 0 else apply("round", floating(x) / scale) * scale


def _limited(name: str, bound: Operand, dtype: torch.dtype) -> Operand:
    """A number past the end of an integer dtype clamps nothing, and must not wrap around."""
    if isinstance(bound, Value) or dtype in (torch.bool, torch.int64):
        return bound
    function, end = ("max", torch.iinfo(dtype).min) if name == "clamp_min" else ("min", torch.iinfo(dtype).max)
    choose = partial(on_host, bound.tracer, function) if isinstance(bound, Number) else FUNCTIONS[function]
    return representable(choose(bound, end), dtype)


@op("clamp clip")
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    bounds = {name: bound for name, bound in (("clamp_min", min), ("clamp_max", max)) if bound is not None}
    if not bounds:
        raise fail("clamp needs min, max or both")
    dtype, by_tensors = result_type(x, *bounds.values()), all(isinstance(each, Value) for each in bounds.values())
    if not by_tensors and any(isinstance(each, Value) and each.ndim for each in bounds.values()):
        raise fail("clamp's bounds must both be numbers, or both be tensors", "Write x.clamp(min=a).clamp(max=b).")
    given = (narrow_bound(x, b) if dtype.is_floating_point else _limited(name, b, dtype) for name, b in bounds.items())
    x, *limits = (wrap(typed(each, dtype)) for each in (x, *given))

    def clamped(names: Iterable[str]) -> Value:
        return reduce(lambda y, step: apply(step[0], y, step[1]), zip(names, limits, strict=True), x)

    if not dtype.is_floating_point:
        return clamped(bounds)
    if not by_tensors:
        return clamped(f"{name}_open" if _SHARES_TIES else name for name in bounds)
    if _SHARES_TIES:
        shared = clamped("maximum" if name == "clamp_min" else "minimum" for name in bounds)
        return shared if len(limits) == 1 else select(limits[0] < limits[1], shared, clamped(bounds))
    y = clamped(bounds)
    return y if len(limits) == 1 else select((x < limits[0]) & (limits[0] == limits[1]), y.detach(), y)


def _skipping_nan(x: Value, other: Value, extreme: Value, wins: Value) -> Value:
    if _SHARES_TIES:
        return select(other.isnan(), x, select(x.isnan(), other, extreme))
    return select(wins | other.isnan(), x, other)


formula("clamp_min", lambda x, min: clamp(x, min=min), min=Operand)
formula("clamp_max", lambda x, max: clamp(x, max=max), max=Operand)
formula("maximum", lambda x, other: apply("maximum", x, other))
formula("minimum", lambda x, other: apply("minimum", x, other))
formula("fmax", lambda x, other: _skipping_nan(x, other, x.maximum(other), x >= other))
formula("fmin", lambda x, other: _skipping_nan(x, other, x.minimum(other), x <= other))


@op("heaviside")
def heaviside(x: Value, values: Value) -> Value:
    same_dtype(x, values)
    return select(x == 0, values, x > 0, x.dtype).detach()


@op("nan_to_num")
def nan_to_num(x: Value, nan: Scalar | None = 0.0, posinf: Scalar | None = None, neginf: Scalar | None = None) -> Value:
    if not x.dtype.is_floating_point:
        return x.clone()
    largest = torch.finfo(x.dtype).max
    # A float16 is held in float32, so what would round to infinity on the way out counts as infinite.
    infinite = 65520.0 if x.dtype == torch.float16 else math.inf
    y = select(x >= infinite, largest if posinf is None else posinf, x)
    y = select(x <= -infinite, -largest if neginf is None else neginf, y)
    return select(x.isnan(), 0.0 if nan is None else nan, y)


@op("outer", in_place=False)
def outer(x: Value, vec2: Value) -> Value:
    if (x.ndim, vec2.ndim) != (1, 1):
        raise fail(f"outer needs two vectors, not shapes {x.sizes} and {vec2.sizes}")
    return x[:, None] * vec2
