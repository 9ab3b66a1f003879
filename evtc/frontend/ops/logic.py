"""Comparisons, masks and bits."""

import math

import torch

from evtc.frontend.ops.operands import Operand, Scalar, apply, binary, promote, reflected, select, typed, wrap
from evtc.frontend.ops.table import current, fail, op
from evtc.frontend.values import Value
from evtc.ir import build
from evtc.ir.node import held

binary("lt", "lt less __lt__")
binary("le", "le less_equal __le__")
for _name in ("and", "or", "xor"):
    reflected(f"__r{_name}__", binary(_name, f"bitwise_{_name} __{_name}__"))
reflected("__rlshift__", binary("lshift", "bitwise_left_shift __lshift__"))
reflected("__rrshift__", binary("rshift", "bitwise_right_shift __rshift__"))


@op("eq __eq__")
def eq(x: Value, other: Operand) -> Value:
    return apply("eq", x, _rounded_like(x, other))


@op("ne not_equal __ne__")
def ne(x: Value, other: Operand) -> Value:
    return apply("ne", x, _rounded_like(x, other))


def _rounded_like(x: Value, other: Operand) -> Operand:
    """A 16-bit argument that was filled with -1e9 must equal -1e9, so the number is rounded as the tensor was."""
    if isinstance(other, Value) or held(x.dtype) == x.dtype:
        return other
    source = current().viewed(x.node)
    is_rounded = source.op == "cast" or (source.op == "input" and source is not current().inputs[0])
    return wrap(build.cast(typed(other, x.dtype), x.dtype)) if is_rounded and x.dtype.itemsize == 2 else other


@op("gt greater __gt__")
def gt(x: Value, other: Operand) -> Value:
    return apply("lt", other, x)


@op("ge greater_equal __ge__")
def ge(x: Value, other: Operand) -> Value:
    return apply("le", other, x)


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
    return select(condition, x, other)


@op("Tensor.where")
def where_method(x: Value, condition: Value, other: Operand) -> Value:
    return select(condition, x, other)


@op("masked_fill")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    if isinstance(value, Value) and value.ndim:
        raise fail("masked_fill takes a number or a 0-dim tensor", "Write torch.where(mask, value, x).")
    return select(mask, value, x, x.dtype)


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
    a, b = promote(x, other, to_float=True)
    gap = (a - b).abs()
    close = (x == other) | (gap.isfinite() & (gap <= atol + (rtol * b).abs()))
    return close | (x.isnan() & other.isnan()) if equal_nan else close
