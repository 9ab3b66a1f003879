"""Comparisons, masks and bits."""

import math

import torch

from evtc.frontend.ops.operands import (
    Operand,
    Scalar,
    apply,
    as_rounded,
    binary,
    is_constant,
    is_rounded,
    promote,
    reflected,
    representable,
    result_type,
    same_dtype,
    select,
)
from evtc.frontend.ops.table import current, fail, op
from evtc.frontend.values import Value

for _name in ("and", "or", "xor"):
    reflected(f"__r{_name}__", binary(_name, f"bitwise_{_name} __{_name}__"))
reflected("__rlshift__", binary("lshift", "bitwise_left_shift __lshift__"))
reflected("__rrshift__", binary("rshift", "bitwise_right_shift __rshift__"))


def _compare(name: str, a: Operand, b: Operand) -> Value:
    """Eager rounds a number, or a tensor that it promotes, to the other side's narrow float.

    That side is held in float32 here. If nothing has rounded it, it may be the number or the rounded number, as where a
    mask's -1e9 was added or where -1e9 was filled in. Both count as equal.
    """
    for x, other, order in ((a, b, 1), (b, a, -1)):
        if isinstance(x, Value) and (rounded := as_rounded(other, x)) is not None:
            if is_rounded(x):
                return apply(name, *(x, rounded)[::order])
            if is_constant(x):
                return apply(name, *(x.to(x.dtype), rounded)[::order])
            if name in ("eq", "le"):
                return apply(name, a, b) | apply("eq", x, rounded)
            return apply(name, a, b) & apply("ne", x, rounded)
    return apply(name, a, b)


def _comparison(primitive: str, names: str, order: int = 1) -> None:
    @op(names)
    def implementation(x: Value, other: Operand) -> Value:
        return _compare(primitive, *(x, other)[::order])


_comparison("eq", "eq __eq__")
_comparison("ne", "ne not_equal __ne__")
_comparison("lt", "lt less __lt__")
_comparison("le", "le less_equal __le__")
_comparison("lt", "gt greater __gt__", -1)
_comparison("le", "ge greater_equal __ge__", -1)


@op("bitwise_not __invert__")
def bitwise_not(x: Value) -> Value:
    return x ^ (True if x.dtype == torch.bool else 255 if x.dtype == torch.uint8 else -1)


@op("logical_not")
def logical_not(x: Value) -> Value:
    return ~x.bool()


def _logical(name: str) -> None:
    @op(f"logical_{name}")
    def implementation(x: Value, other: Value) -> Value:
        return apply(name, x.bool(), other.bool())


for _name in ("and", "or", "xor"):
    _logical(_name)


@op("torch.where")
def where(condition: Value, x: Operand | None = None, other: Operand | None = None) -> Value:
    if x is None or other is None:
        raise fail("a result's shape cannot depend on values", "Write torch.where(condition, a, b).")
    if not (dtype := result_type(x, other)).is_floating_point:
        x, other = representable(x, dtype), representable(other, dtype)
    return select(condition, x, other)


@op("Tensor.where")
def where_method(x: Value, condition: Value, other: Operand) -> Value:
    return where(condition, x, other)


@op("masked_fill")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    if isinstance(value, Value) and value.ndim:
        raise fail("masked_fill takes a number or a 0-dim tensor", "Write torch.where(mask, value, x).")
    return select(mask, representable(value, x.dtype), x, x.dtype)


@op("isnan")
def isnan(x: Value) -> Value:
    return x != x


@op("isinf")
def isinf(x: Value) -> Value:
    return apply("abs", *promote(x, to_float=True)) == math.inf


@op("isfinite")
def isfinite(x: Value) -> Value:
    return apply("abs", *promote(x, to_float=True)) < math.inf


@op("isposinf")
def isposinf(x: Value) -> Value:
    return x == math.inf


@op("isneginf")
def isneginf(x: Value) -> Value:
    return x == -math.inf


@op("signbit")
def signbit(x: Value) -> Value:
    return apply("copysign", 1, x) < 0


@op("isclose")
def isclose(x: Value, other: Value, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False) -> Value:
    same_dtype(x, other)
    if current().holds(rtol < 0) or current().holds(atol < 0):
        raise fail("rtol and atol cannot be negative")
    a, b = promote(x, other, to_float=True)
    gap = (a - b).abs()
    close = (x == other) | (gap.isfinite() & (gap <= atol + (rtol * b).abs()))
    return close | (x.isnan() & other.isnan()) if equal_nan else close
