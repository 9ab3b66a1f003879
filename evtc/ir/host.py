"""Arithmetic among Python numbers, which is done on the host, by Python."""

import math
import operator
from collections.abc import Callable
from typing import Any

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs and_ or_ xor invert lshift rshift not_ eq ne lt le gt ge"
_MATH = (
    "sqrt exp expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf "
    "erfc gamma lgamma floor ceil trunc fabs fmod copysign hypot degrees radians isnan isinf isfinite"
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    **{function.__name__: function for function in (bool, int, float, min, max, round)},
}
