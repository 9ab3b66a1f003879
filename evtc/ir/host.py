"""Arithmetic among Python numbers, which is done on the host, by Python."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from evtc.errors import OperandError
from evtc.ir.variables import computed

_OPERATORS = "add sub mul truediv floordiv mod neg pos abs and_ or_ xor invert lshift rshift not_ eq ne lt le gt ge"
_MATH = (
    "sqrt exp expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf "
    "erfc gamma lgamma floor ceil trunc fabs fmod copysign hypot degrees radians isnan isinf isfinite"
)


def reciprocal(x: float) -> float:
    """1 / x as a tensor would give it: infinite at 0, where Python raises."""
    return 1 / x if x else math.copysign(math.inf, x)


def power(base: float, exponent: float) -> float:
    result = base**exponent
    if isinstance(result, complex):
        raise OperandError(f"{base} to the power {exponent} is not a real number")
    return result


def probability(p: float) -> float:
    """`p`, checked on every call."""
    if not 0 <= p <= 1:
        raise OperandError(f"a probability must be between 0 and 1, not {p}")
    return float(p)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    **{function.__name__: function for function in (bool, int, float, min, max, round, reciprocal, probability)},
    "pow": power,
}


def apply(function: str, values: Iterable[Any]) -> Any:
    """A template does it again for each size, but is tied to the outcome of a test."""
    value = computed(FUNCTIONS[function], *values)
    return bool(value) if isinstance(value, bool) else value
