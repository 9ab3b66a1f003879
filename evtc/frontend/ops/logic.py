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
from evtc.frontend.ops.table import current, fail, formula, op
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


formula("eq __eq__", lambda x, other: _compare("eq", x, other), other=Operand)
formula("ne not_equal __ne__", lambda x, other: _compare("ne", x, other), other=Operand)
formula("lt less __lt__", lambda x, other: _compare("lt", x, other), other=Operand)
formula("le less_equal __le__", lambda x, other: _compare("le", x, other), other=Operand)
formula("gt greater __gt__", lambda x, other: _compare("lt", other, x), other=Operand)
formula("ge greater_equal __ge__", lambda x, other: _compare("le", other, x), other=Operand)
formula("bitwise_not __invert__", lambda x: x ^ {torch.bool: True, torch.uint8: 255}.get(x.dtype, -1))
formula("logical_not", lambda x: ~x.bool())
formula("logical_and", lambda x, other: apply("and", x.bool(), other.bool()))
formula("logical_or", lambda x, other: apply("or", x.bool(), other.bool()))
formula("logical_xor", lambda x, other: apply("xor", x.bool(), other.bool()))
formula("isnan", lambda x: x != x)
formula("isinf", lambda x: apply("abs", *promote(x, to_float=True)) == math.inf)
formula("isfinite", lambda x: apply("abs", *promote(x, to_float=True)) < math.inf)
formula("isposinf", lambda x: x == math.inf)
formula("isneginf", lambda x: x == -math.inf)
formula("signbit", lambda x: apply("copysign", 1, x) < 0)


@op("torch.where")
def where(condition: Value, x: Operand | None = None, other: Operand | None = None) -> Value:
    if x is None or other is None:
        raise fail("a result's shape cannot depend on values", "Write torch.where(condition, a, b).")
    if not (dtype := result_type(x, other)).is_floating_point:
        x, other = representable(x, dtype), representable(other, dtype)
    return select(condition, x, other)


formula("Tensor.where", lambda x, condition, other: where(condition, x, other), other=Operand)


@op("masked_fill")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    if isinstance(value, Value) and value.ndim:
        raise fail("masked_fill takes a number or a 0-dim tensor", "Write torch.where(mask, value, x).")
    return select(mask, representable(value, x.dtype), x, x.dtype)


@op("isclose")
def isclose(x: Value, other: Value, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False) -> Value:
    same_dtype(x, other)
    if current().holds(rtol < 0) or current().holds(atol < 0):
        raise fail("rtol and atol cannot be negative")
    a, b = promote(x, other, to_float=True)
    gap = (a - b).abs()
    close = (x == other) | (gap.isfinite() & (gap <= atol + (rtol * b).abs()))
    return close | (x.isnan() & other.isnan()) if equal_nan else close
