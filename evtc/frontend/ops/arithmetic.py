"""Arithmetic, rounding and clamping."""

import math

import torch

from evtc.frontend.ops.operands import (
    Operand,
    Scalar,
    apply,
    binary,
    dtype_of,
    floating,
    peek,
    promote,
    reflected,
    result_type,
    select,
    unary,
    wrap,
)
from evtc.frontend.ops.table import fail, op
from evtc.frontend.values import Number, Value
from evtc.ir.terms import POWERS, Term


def _scaled(x: Operand, other: Operand, alpha: Scalar) -> Operand:
    if not isinstance(alpha, Number) and alpha == 1:
        return other
    if isinstance(peek(alpha), float) and not result_type(x, other).is_floating_point:
        raise fail("alpha cannot be a float when the operands are integers")
    return promote(x, other)[1] * alpha if isinstance(other, Value) else other * alpha


@op("add __add__")
def add(x: Operand, other: Operand, *, alpha: Scalar = 1) -> Value:
    return _as_type_of(apply("add", x, _scaled(x, other, alpha)), x, other)


@op("sub subtract __sub__")
def sub(x: Operand, other: Operand, *, alpha: Scalar = 1) -> Value:
    if torch.bool in (dtype_of(x), dtype_of(other)):
        raise fail("a bool cannot take part in a subtraction", "Write ~mask to invert it, or cast it first.")
    return _as_type_of(apply("sub", x, _scaled(x, other, alpha)), x, other)


def _as_type_of(result: Value, *operands: Operand) -> Value:
    return result if result.dtype == result_type(*operands) else result.to(result_type(*operands))


@op("rsub __rsub__", in_place=False)
def rsub(x: Value, other: Operand, *, alpha: Scalar = 1) -> Value:
    return sub(other, x, alpha=alpha)


@op("div divide true_divide __truediv__")
def div(x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    primitives = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}
    if rounding_mode not in primitives:
        raise fail(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    return apply(primitives[rounding_mode], x, other)


@op("pow __pow__")
def power(x: Operand, exponent: Operand) -> Value:
    if not isinstance(exponent, Value) and not result_type(x, exponent).is_floating_point and exponent < 0:
        raise fail("an integer tensor cannot be raised to a negative integer power", "Cast it first, as with .float().")
    if isinstance(exponent, int | float) and exponent in POWERS:
        return wrap(POWERS[exponent](Term(promote(x, exponent)[0].node)).node)
    return apply("pow", x, exponent)


reflected("__radd__", add)
reflected("__rtruediv__", div)
reflected("__rpow__", power)
reflected("__rmul__", binary("mul", "mul multiply __mul__"))
reflected("__rfloordiv__", binary("floordiv", "floor_divide __floordiv__"))
reflected("__rmod__", binary("remainder", "remainder __mod__"))
for _name in ("fmod", "copysign", "hypot", "maximum", "minimum"):
    binary(_name, _name)
unary("neg", "neg negative __neg__")
unary("abs", "abs absolute __abs__")


@op("positive __pos__")
def positive(x: Value) -> Value:
    return x


@op("square")
def square(x: Value) -> Value:
    return power(x, 2)


@op("reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@op("sign sgn")
def sign(x: Value) -> Value:
    if x.dtype.is_floating_point:  # through copysign, the result requires grad as eager's does, and passes on zeros
        return select(x.abs() > 0, apply("copysign", 1, x), 0, x.dtype)
    return select(x > 0, 1, select(x < 0, -1, 0, x.dtype), x.dtype)


@op("addcmul")
def addcmul(x: Value, tensor1: Value, tensor2: Value, *, value: Scalar = 1) -> Value:
    x, tensor1, tensor2 = promote(x, tensor1, tensor2)
    return add(x, tensor1 * tensor2, alpha=value)


@op("addcdiv")
def addcdiv(x: Value, tensor1: Value, tensor2: Value, *, value: Scalar = 1) -> Value:
    x, tensor1, tensor2 = promote(x, tensor1, tensor2)
    return add(x, floating(tensor1) / tensor2, alpha=value)


@op("lerp")
def lerp(x: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that both ends are exact."""
    start, stop, w = promote(floating(x), end, weight)
    rest = 1 - (w if isinstance(weight, Value) else weight)
    from_start, from_stop = start + w * (stop - start), stop - (stop - start) * rest
    if isinstance(weight, int | float):
        return from_start if abs(weight) < 0.5 else from_stop
    return select(w.abs() < 0.5, from_start, from_stop)


def _rounding(primitive: str, names: str) -> None:
    @op(names)
    def implementation(x: Value) -> Value:
        return apply(primitive, x) if x.dtype.is_floating_point else x.clone()


_rounding("floor", "floor")
_rounding("ceil", "ceil")
_rounding("trunc", "trunc fix")


@op("round")
def round_(x: Value, *, decimals: int = 0) -> Value:
    if not decimals:
        return apply("round", x) if x.dtype.is_floating_point else x.clone()
    scale = 10.0 ** abs(decimals)
    return apply("round", floating(x) * scale) / scale if decimals > 0 else apply("round", floating(x) / scale) * scale


@op("frac")
def frac(x: Value) -> Value:
    return floating(x) - x.trunc()


@op("clamp clip")
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    bounds = {name: bound for name, bound in (("clamp_min", min), ("clamp_max", max)) if bound is not None}
    if not bounds:
        raise fail("clamp needs min, max or both")
    x, *limits = promote(x, *bounds.values())
    for name, limit in zip(bounds, limits, strict=True):
        x = apply(name, x, limit)
    return x


@op("clamp_min")
def clamp_min(x: Value, min: Operand) -> Value:
    return clamp(x, min=min)


@op("clamp_max")
def clamp_max(x: Value, max: Operand) -> Value:
    return clamp(x, max=max)


@op("fmax")
def fmax(x: Value, other: Value) -> Value:
    return select((x >= other) | other.isnan(), x, other)


@op("fmin")
def fmin(x: Value, other: Value) -> Value:
    return select((x <= other) | other.isnan(), x, other)


@op("heaviside")
def heaviside(x: Value, values: Value) -> Value:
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
