"""Roots, exponentials, logarithms, trigonometric and error functions."""

import math

import torch

from evtc.frontend.ops.operands import Scalar, apply, binary, floating, promote, select, unary
from evtc.frontend.ops.table import current, formula, op
from evtc.frontend.values import Value

for _name in ("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv"):
    unary(_name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    unary(_name)
    unary(f"a{_name}", f"a{_name} arc{_name}")
unary("sigmoid", "sigmoid expit")
formula("atan2 arctan2", lambda x, other: apply("atan2", x, other))
unary("entr")
binary("xlogy", "xlogy")
binary("xlog1py", "xlog1py")
formula("logaddexp", lambda x, other: apply("logaddexp", *map(floating, promote(x, other))))
formula("logaddexp2", lambda x, other: apply("logaddexp2", *map(floating, promote(x, other))))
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
    if eps is not None and not current().holds(eps < 0):
        p = select(p < eps, eps, select(p > 1 - eps, 1 - eps, p))
    return apply("logit", p)
