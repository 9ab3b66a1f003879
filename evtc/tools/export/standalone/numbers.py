"""Arithmetic among Python numbers, whose results are a kernel's scalar parameters."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def reciprocal(x: float) -> float:
    return 1 / x if x else math.copysign(math.inf, x)


def power(base: float, exponent: float) -> float:
    result = base**exponent
    if isinstance(result, complex):
        raise ValueError(f"{base} to the power {exponent} is not a real number")
    return result


def probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"a probability must be between 0 and 1, not {p}")
    return float(p)


_OPERATORS = "add sub mul truediv floordiv mod neg pos abs and_ or_ xor invert lshift rshift not_ eq ne lt le gt ge"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": value for name, value in vars(math).items() if callable(value) and name[0] != "_"},
    **{function.__name__: function for function in (bool, int, float, min, max, round, reciprocal, probability)},
    "pow": power,
}


def evaluate(formulas: Mapping[str, Any], numbers: Sequence[Any]) -> list[Any]:
    """A step is a constant, one of `numbers`, or a function of earlier steps."""
    values: list[Any] = []
    for name, *args in formulas["steps"]:
        if name == "const":
            values.append(args[0])
        elif name == "number":
            values.append(numbers[args[0]])
        else:
            values.append(FUNCTIONS[name](*[values[i] for i in args]))
    return [values[i] for i in formulas["results"]]


def for_tensors(formulas: Mapping[str, Any], numbers: Sequence[Any]) -> list[Any]:
    values = evaluate(formulas, numbers)
    for value in values:
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError("an int that meets an integer tensor must fit in 64 bits")
    return values
