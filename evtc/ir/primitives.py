"""The elementwise primitives: one record each, with its meaning in torch and in C++.

Operands share a dtype and arrive in its held type. The C++ names are those of `templates/math.cuh`.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Primitive:
    name: str
    torch: Callable[..., torch.Tensor]
    cuda: str  # an expression; each of {0}, {1}, ... is a variable or a literal in brackets
    fast: str = ""  # for floats that reach only outputs of 16 bits or fewer: may use hardware approximations
    takes: str = "f"  # the kinds of dtype that it is defined on: floats, integers, booleans
    predicate: bool = False  # whether it gives a bool
    cost: int = 1  # roughly, instructions an element
    fast_cost: int = 0  # the same for `fast`

    @property
    def arity(self) -> int:
        return sum(f"{{{i}}}" in self.cuda for i in range(3))


def _libm(name: str, cuda: str = "", cost: int = 25) -> Primitive:
    return Primitive(name, getattr(torch, name), f"{cuda or name + 'f'}({{0}})", cost=cost)


def _compare(name: str, symbol: str) -> Primitive:
    return Primitive(name, getattr(torch, name), f"{{0}} {symbol} {{1}}", takes="fib", predicate=True)


_TABLE = [
    Primitive("add", torch.add, "{0} + {1}", takes="fib"),
    Primitive("sub", torch.sub, "{0} - {1}", takes="fi"),
    Primitive("mul", torch.mul, "{0} * {1}", takes="fib"),
    Primitive("neg", torch.neg, "-{0}", takes="fi", cost=0),
    Primitive("div", torch.div, "divide({0}, {1})", "fast::divide({0}, {1})", cost=12, fast_cost=3),
    Primitive("sqrt", torch.sqrt, "root({0})", "fast::root({0})", cost=12, fast_cost=3),
    Primitive("rsqrt", torch.rsqrt, "rsqrtf({0})", cost=4),
    Primitive("exp", torch.exp, "expf({0})", "fast::exp({0})", cost=8, fast_cost=4),
    Primitive("log", torch.log, "logf({0})", cost=22),
    Primitive("tanh", torch.tanh, "tanhf({0})", "fast::tanh({0})", cost=18, fast_cost=2),
    Primitive("sigmoid", torch.sigmoid, "sigmoid({0})", "fast::sigmoid({0})", cost=20, fast_cost=5),
    Primitive("silu", F.silu, "{0} * sigmoid({0})", "{0} * fast::sigmoid({0})", cost=21, fast_cost=6),
    Primitive("gelu", F.gelu, "gelu({0})", "fast::gelu({0})", cost=30, fast_cost=13),
    Primitive("gelu_tanh", partial(F.gelu, approximate="tanh"), "gelu_tanh({0})", "fast::gelu_tanh({0})",
              cost=25, fast_cost=8),
    Primitive("relu", torch.relu, "maximum({0}, decltype({0})(0))", takes="fi"),
    Primitive("maximum", torch.maximum, "maximum({0}, {1})", takes="fib"),
    Primitive("minimum", torch.minimum, "minimum({0}, {1})", takes="fib"),
    Primitive("where", torch.where, "{0} ? {1} : {2}", takes="fib"),
    Primitive("floordiv", operator.floordiv, "floor_divide({0}, {1})", takes="fi", cost=40),
    _libm("erf"),
    _compare("eq", "=="),
    _compare("ne", "!="),
    _compare("lt", "<"),
    _compare("le", "<="),
]  # fmt: skip

PRIMITIVES = {primitive.name: primitive for primitive in _TABLE}
