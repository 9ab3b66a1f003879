"""Roots, exponentials, logarithms, trigonometric and error functions."""

import math

import torch

from evtc.frontend.ops.operands import Operand, Scalar, apply, floating, promote, select, some_tensor, unary
from evtc.frontend.ops.table import formula, op
from evtc.frontend.values import Value

for _name in ("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv"):
    unary(_name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    unary(_name)
    unary(f"a{_name}", f"a{_name} arc{_name}")
unary("sigmoid", "sigmoid expit")
formula("atan2 arctan2", lambda x, other: apply("atan2", x, other))
formula("deg2rad", lambda x: x * (math.pi / 180))
formula("rad2deg", lambda x: x * (180 / math.pi))
formula("ndtr", lambda x: 0.5 * (x * -math.sqrt(0.5)).erfc())


@op("ldexp")
def ldexp(x: Value, other: Value) -> Value:
    # In two steps where that is exact, since 2 ** other may be out of range when the result is not.
    parts = [other] if other.dtype.is_floating_point or other.dtype == torch.bool else [other // 2, other - other // 2]
    for part in parts:
        x, exponent = promote(x, part, to_float=True)
        x = x * exponent.exp2()
    return x


@op("sinc")
def sinc(x: Value) -> Value:
    angle = select(x == 0, 1, x * math.pi)
    return select(x == 0, 1, angle.sin() / angle)


@op("logit")
def logit(x: Value, eps: Scalar | None = None) -> Value:
    (p,) = promote(x, to_float=True)
    if eps is not None:
        p = select(p < eps, eps, select(p > 1 - eps, 1 - eps, p))
    return (p / (1 - p)).log()


@op("logaddexp")
def logaddexp(x: Value, other: Value) -> Value:
    # Equal infinities have no difference.
    gap = select(floating(x) == other, 0, x - other).abs()
    return x.maximum(other) + apply("softplus", -gap)


@op("logaddexp2")
def logaddexp2(x: Value, other: Value) -> Value:
    gap = select(floating(x) == other, 0, x - other).abs()
    return x.maximum(other) + apply("softplus", gap * -math.log(2)) / math.log(2)


def _times_log(x: Operand, other: Operand, logarithm: str, pole: float) -> Value:
    """0 where x is 0, unless the other is NaN. Only there is the logarithm kept from its pole and beyond."""
    some_tensor(x, other)
    x, other = promote(x, other, to_float=True)
    unused = (x == 0) & ((other <= pole) | (other == math.inf))
    return x * apply(logarithm, select(unused, pole + 1, other))


formula("xlogy", lambda x, other: _times_log(x, other, "log", 0), x=Operand, other=Operand)
formula("xlog1py", lambda x, other: _times_log(x, other, "log1p", -1), x=Operand, other=Operand)
formula("entr", lambda x: select(x < 0, -math.inf, -_times_log(x, x, "log", 0)))
