"""The elementwise primitives: one record each, with its meaning in torch and in C++, and its derivative.

Operands share a dtype and arrive in its `compute_dtype`. The C++ names are those of `templates/math.cuh`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.errors import OperandError
from evtc.ir.labels import dtype_label
from evtc.ir.node import Node, compute_dtype
from evtc.ir.terms import Term, where

Gradient = Callable[..., Any]
DType = torch.dtype  # in `Primitive`, `torch` is a field
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


class FaultError(OperandError, IndexError, RuntimeError):
    """A tensor holds a value that an op cannot take. Eager raises either of the last two, depending on the op."""


@dataclass(frozen=True)
class Primitive:
    name: str
    torch: Callable[..., Tensor]
    cuda: str  # an expression; each of {0}, {1}, ... is a variable or a literal in brackets
    fast: str = ""  # for floats that reach only outputs of 16 bits or fewer: may use hardware approximations
    takes: str = "f"  # the kinds of dtype that it is defined on: floats, integers, booleans
    gives: DType | None = None  # its result's dtype, if that is not its operands'
    cost: int = 1  # roughly, instructions an element
    fast_cost: int = 0  # the same for `fast`
    grad: Gradient | None = None  # (g, y, *operands) as `Term`s -> a term, or None for zero, for each operand
    fault: Callable[..., Term] | None = None  # (*operands) -> where `torch` raises, and so a kernel asserts

    @property
    def arity(self) -> int:
        return sum(f"{{{i}}}" in self.cuda for i in range(3))


def kind_of(dtype: torch.dtype) -> str:
    """The letter that stands for `dtype` in `Primitive.takes`."""
    return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"


def gradients(node: Node, g: Node) -> tuple[Node | None, ...]:
    """What each operand of a float primitive gets of its gradient `g`, before summing over broadcasts; None is zero."""
    grad = PRIMITIVES[node.op].grad
    if grad is None:
        raise NotImplementedError(f"{node.op} has no derivative")
    terms = grad(Term(g), Term(node), *map(Term, node.args))
    return tuple(term.node if term else None for term in (terms if isinstance(terms, tuple) else (terms,)))


def _flat(g: Term, y: Term, *operands: Term) -> tuple[None, ...]:
    return (None,) * len(operands)


def _sign(x: Term) -> Term:
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))


def _share(g: Term, loses: Term, ties: Term) -> Term:
    return where(loses, 0, where(ties, g * 0.5, g))


def _pow_grad(g: Term, y: Term, x: Term, p: Term) -> tuple[Term, Term]:
    return where(p.equals(0), 0, g * (p * x.apply("pow", p - 1))), g * where(
        x.equals(0) & (p >= 0), 0, y * x.apply("log")
    )


def _atan2_grad(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    radius2 = a * a + b * b
    scale = g * where(radius2.equals(0), 0, 1 / radius2)
    return scale * b, -(scale * a)


def _times_log(name: str, log: str, pole: int, fast: str) -> Primitive:
    """`x * log(v)`, which is 0 where x is 0, unless v is NaN."""

    def grad(g: Term, y: Term, x: Term, v: Term) -> tuple[Term, Term]:
        return where(x.equals(0) & (v <= pole), 0, g.apply(name, v)), g * x / (v - pole if pole else v)

    cuda, fast = (f"{{0}} * {each}({{0}} == 0.f && {{1}} == {{1}} ? {pole + 1}.f : {{1}})" for each in (log, fast))
    return Primitive(name, getattr(torch.special, name), cuda, fast, cost=28, fast_cost=12, grad=grad)


def _log_add_exp(name: str, exp: str, log: float) -> Primitive:
    """`log` is that of its base. Equal infinities have no difference."""
    gap = f"{{0}} == {{1}} ? 0.f : fabsf({{0}} - {{1}}) * {-log}f"
    cuda, fast = (f"fmaxf({{0}}, {{1}}) + {x} * {1 / log}f" for x in (f"log1pf(expf({gap}))", f"fast::softplus({gap})"))
    return Primitive(name, getattr(torch, name), cuda, fast, cost=40, fast_cost=22,
                     grad=lambda g, y, a, b: (g / (1 + (b - a).apply(exp)), g / (1 + (a - b).apply(exp))))  # fmt: skip


def _math(name: str, grad: Gradient, cost: int = 25, cuda: str = "", fast: str = "", fast_cost: int = 0) -> Primitive:
    """A torch function of one float, by default CUDA's function of the same name."""
    call = f"{cuda or name + 'f'}({{0}})"
    return Primitive(name, getattr(torch, name), call, fast and f"{fast}({{0}})", "f", None, cost, fast_cost, grad)


def _activation(
    name: str, function: Callable[..., Tensor], backward: Any, curve: Callable[[Term], Term], cost: int, fast_cost: int
) -> list[Primitive]:
    """An activation and its derivative, which is a primitive too since it has a much cheaper form than its formula."""
    slope = f"{name}_slope"
    return [
        Primitive(name, function, f"{name}({{0}})", f"fast::{name}({{0}})", cost=cost, fast_cost=fast_cost,
                  grad=lambda g, y, x: g * x.apply(slope)),
        Primitive(slope, lambda x: backward(torch.ones_like(x), x), f"{slope}({{0}})", f"fast::{slope}({{0}})",
                  cost=cost + 10, fast_cost=fast_cost + 3, grad=lambda g, y, x: g * curve(x)),
    ]  # fmt: skip


# On some CPUs torch hands GELU to oneDNN, which overflows on the largest floats and gives NaN at infinity.


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) * 0.5


def _gelu_backward(g: Tensor, x: Tensor) -> Tensor:
    return g * (_normal_cdf(x) + x * torch.exp(x * x * -0.5) * (2 * math.pi) ** -0.5)


# Second derivatives.


def _silu_curve(x: Term) -> Term:
    s = x.apply("sigmoid")
    return s * (1 - s) * (2 + x * (1 - 2 * s))


def _gelu_curve(x: Term) -> Term:
    return (x * x * -0.5).apply("exp") * (2 - x * x) * (2 * math.pi) ** -0.5


def _gelu_tanh_curve(x: Term) -> Term:
    k, c = math.sqrt(2 / math.pi), 0.044715
    t, rate = (k * x * (1 + c * x * x)).apply("tanh"), k * (1 + 3 * c * x * x)
    return (1 - t * t) * (rate + x * (3 * k * c * x - t * rate * rate))


def _checked(x: Tensor, is_faulty: Tensor, reason: str) -> Tensor:
    if not x.is_cpu:  # an index of 1 makes torch assert on the device, so the host need not wait
        x.new_zeros(1)[is_faulty.long()]
    elif is_faulty.any():
        raise FaultError(reason)
    return x


def _in_range(index: Tensor, size: Tensor) -> Tensor:
    return _checked(index, (index < 0) | (index >= size), "an index is out of range")


def _divisor(x: Tensor) -> Tensor:
    return _checked(x, x == 0, "ZeroDivisionError: an integer is divided by zero")


def _probability(p: Tensor) -> Tensor:
    return _checked(p, ~((p >= 0) & (p <= 1)), "a probability must be between 0 and 1")


def _compare(name: str, symbol: str) -> Primitive:
    return Primitive(name, getattr(torch, name), f"{{0}} {symbol} {{1}}", takes="fib", gives=torch.bool)


def bits_of(dtype: torch.dtype) -> str:
    return f"bits_of_{dtype_label(dtype)}"


def from_bits(dtype: torch.dtype) -> str:
    return f"{dtype_label(dtype)}_from_bits"


def _bit_casts(dtype: torch.dtype, cpp: str) -> list[Primitive]:
    """Between a float, which is rounded first, and the signed integer of its size."""
    word, cpp_word = WORDS[dtype.itemsize], f"int{8 * dtype.itemsize}_t"
    return [
        Primitive(bits_of(dtype), lambda x: x.to(dtype).view(word), f"bit_cast<{cpp_word}>(narrow<{cpp}>({{0}}))",
                  gives=word, cost=int(dtype.itemsize < 4)),
        Primitive(from_bits(dtype), lambda x: x.view(dtype).to(compute_dtype(dtype)),
                  f"widen(bit_cast<{cpp}>({cpp_word}({{0}})))", takes="i", gives=dtype, cost=int(dtype.itemsize < 4)),
    ]  # fmt: skip


_LN2, _LN10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
_aten = torch.ops.aten

_TABLE = [
    # Arithmetic
    Primitive("add", torch.add, "{0} + {1}", takes="fib", grad=lambda g, y, a, b: (g, g)),
    Primitive("sub", torch.sub, "{0} - {1}", takes="fi", grad=lambda g, y, a, b: (g, -g)),
    Primitive("mul", torch.mul, "{0} * {1}", takes="fib", grad=lambda g, y, a, b: (g * b, g * a)),
    Primitive("neg", torch.neg, "-{0}", takes="fi", cost=0, grad=lambda g, y, x: -g),
    Primitive("abs", torch.abs, "magnitude({0})", takes="fi", cost=0, grad=lambda g, y, x: g * _sign(x)),
    Primitive("div", torch.div, "divide({0}, {1})", "fast::divide({0}, {1})", cost=12, fast_cost=3,
              grad=lambda g, y, a, b: (g / b, -(g * (y / b)))),
    Primitive("floordiv", torch.floor_divide, "floor_divide({0}, {1})", takes="fi", cost=40, grad=_flat),
    Primitive("truncdiv", partial(torch.div, rounding_mode="trunc"), "trunc_divide({0}, {1})", takes="fi", cost=25,
              grad=_flat),
    Primitive("remainder", torch.remainder, "floor_modulo({0}, {1})", takes="fi", cost=35,
              grad=lambda g, y, a, b: (g, -(g * a.apply("floordiv", b)))),
    Primitive("fmod", torch.fmod, "trunc_modulo({0}, {1})", takes="fi", cost=30,
              grad=lambda g, y, a, b: (g, -(g * a.apply("truncdiv", b)))),
    Primitive("pow", torch.pow, "power({0}, {1})", takes="fi", cost=70, grad=_pow_grad),
    Primitive("copysign", torch.copysign, "copysignf({0}, {1})",
              grad=lambda g, y, a, b: (g * where(a.equals(0), 0, y / a), None)),
    Primitive("hypot", torch.hypot, "hypotf({0}, {1})", cost=25, grad=lambda g, y, a, b: (g * (a / y), g * (b / y))),
    Primitive("detach", torch.detach, "{0}", takes="fib", cost=0, grad=_flat),
    # Marks an amax or amin whose gradient goes to the first of its ties, as that of `max(dim).values` does.
    Primitive("first", torch.clone, "{0}", cost=0, grad=lambda g, y, x: g),
    # Checks, which give their first operand
    Primitive("in_range", _in_range, "(void({1}), {0})", takes="i", cost=0, fault=lambda i, n: (i < 0) | (i >= n)),
    Primitive("divisor", _divisor, "{0}", takes="i", cost=0, fault=lambda x: x.equals(0)),
    Primitive("probability", _probability, "{0}", cost=0, fault=lambda p: ((p >= 0) & (p <= 1)).equals(False)),
    # Rounding
    _math("floor", _flat, 2),
    _math("ceil", _flat, 2),
    _math("trunc", _flat, 2),
    _math("round", _flat, 2, "rintf"),
    # Roots, exponentials and logarithms
    _math("sqrt", lambda g, y, x: g / (2 * y), 12, "root", "fast::root", 3),
    _math("rsqrt", lambda g, y, x: -0.5 * g * (y * y * y), 4),
    _math("exp", lambda g, y, x: g * y, 8, fast="fast::exp", fast_cost=4),
    _math("exp2", lambda g, y, x: g * y * _LN2, 4, fast="hardware::exp2", fast_cost=2),
    _math("expm1", lambda g, y, x: g * (y + 1), fast="fast::expm1", fast_cost=10),
    _math("log", lambda g, y, x: g / x, 22, fast="__logf", fast_cost=5),
    _math("log2", lambda g, y, x: g / (x * _LN2)),
    _math("log10", lambda g, y, x: g / (x * _LN10)),
    _math("log1p", lambda g, y, x: g / (x + 1), fast="fast::log1p", fast_cost=11),
    # As formulas, these would not have eager's gradients at their poles, or beyond them
    _times_log("xlogy", "logf", 0, "__logf"),
    _times_log("xlog1py", "log1pf", -1, "fast::log1p"),
    _log_add_exp("logaddexp", "exp", 1.0),
    _log_add_exp("logaddexp2", "exp2", _LN2),
    Primitive("entr", torch.special.entr, "({0} < 0.f ? 1.f : -{0}) * logf({0} < 0.f ? 0.f : {0} == 0.f ? 1.f : {0})",
              cost=27, grad=lambda g, y, x: -(g * (1 + x.apply("log")))),
    Primitive("logit", torch.logit, "logf(divide({0}, 1.f - {0}))", "__logf(fast::divide({0}, 1.f - {0}))", cost=35,
              fast_cost=9, grad=lambda g, y, x: where((x < 0) | (x > 1), math.nan, g / (x * (1 - x)))),
    # Trigonometric and hyperbolic functions
    _math("sin", lambda g, y, x: g * x.apply("cos"), 60, "sine"),
    _math("cos", lambda g, y, x: -(g * x.apply("sin")), 60, "cosine"),
    _math("tan", lambda g, y, x: g * (1 + y * y), 70, "tangent"),
    _math("asin", lambda g, y, x: g * (1 - x * x).apply("rsqrt")),
    _math("acos", lambda g, y, x: -(g * (1 - x * x).apply("rsqrt"))),
    _math("atan", lambda g, y, x: g / (x * x + 1)),
    Primitive("atan2", torch.atan2, "atan2f({0}, {1})", cost=50, grad=_atan2_grad),
    _math("sinh", lambda g, y, x: g * x.apply("cosh")),
    _math("cosh", lambda g, y, x: g * x.apply("sinh")),
    _math("tanh", lambda g, y, x: g * (1 - y * y), 15, cuda="hyperbolic_tangent", fast="fast::tanh", fast_cost=2),
    _math("asinh", lambda g, y, x: g * (x * x + 1).apply("rsqrt"), 45),
    _math("acosh", lambda g, y, x: g * (x * x - 1).apply("rsqrt"), 45),
    _math("atanh", lambda g, y, x: g / (1 - x * x), 40),
    # Error functions and activations
    _math("erf", lambda g, y, x: g * _ERF_SLOPE * (-(x * x)).apply("exp")),
    _math("erfc", lambda g, y, x: g * -_ERF_SLOPE * (-(x * x)).apply("exp"), 45),
    _math("erfinv", lambda g, y, x: g * (1 / _ERF_SLOPE) * (y * y).apply("exp"), 30),
    _math("sigmoid", lambda g, y, x: g * (1 - y) * y, 11, "sigmoid", "fast::sigmoid", 5),
    Primitive("softplus", lambda x: -F.logsigmoid(-x), "softplus({0})", "fast::softplus({0})", cost=35, fast_cost=17,
              grad=lambda g, y, x: g * x.apply("sigmoid")),
    Primitive("relu", torch.relu, "relu({0})", takes="fi", grad=lambda g, y, x: where(y <= 0, 0, g)),
    *_activation("silu", F.silu, _aten.silu_backward, _silu_curve, 12, 5),
    *_activation("gelu", lambda x: x * _normal_cdf(x), _gelu_backward, _gelu_curve, 30, 9),
    *_activation("gelu_tanh", partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh"),
                 _gelu_tanh_curve, 16, 6),
    # Choices. A clamp differs from `maximum` and `minimum` only in who gets the gradient at a tie: its first
    # operand or, if it is open, neither.
    Primitive("maximum", torch.maximum, "maximum({0}, {1})", takes="fib",
              grad=lambda g, y, a, b: (_share(g, a < b, a.equals(b)), _share(g, b < a, a.equals(b)))),
    Primitive("minimum", torch.minimum, "minimum({0}, {1})", takes="fib",
              grad=lambda g, y, a, b: (_share(g, b < a, a.equals(b)), _share(g, a < b, a.equals(b)))),
    Primitive("clamp_min", torch.clamp_min, "maximum({0}, {1})", takes="fi",
              grad=lambda g, y, x, low: (where(x >= low, g, 0), where(x < low, g, 0))),
    Primitive("clamp_max", torch.clamp_max, "minimum({0}, {1})", takes="fi",
              grad=lambda g, y, x, high: (where(x <= high, g, 0), where(x > high, g, 0))),
    Primitive("clamp_min_open", torch.clamp_min, "maximum({0}, {1})",
              grad=lambda g, y, x, low: (where(x > low, g, 0), None)),
    Primitive("clamp_max_open", torch.clamp_max, "minimum({0}, {1})",
              grad=lambda g, y, x, high: (where(x < high, g, 0), None)),
    Primitive("where", torch.where, "{0} ? {1} : {2}", takes="fib",
              grad=lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))),
    # Comparisons and bits
    _compare("eq", "=="),
    _compare("ne", "!="),
    _compare("lt", "<"),
    _compare("le", "<="),
    Primitive("and", torch.bitwise_and, "{0} & {1}", takes="ib"),
    Primitive("or", torch.bitwise_or, "{0} | {1}", takes="ib"),
    Primitive("xor", torch.bitwise_xor, "{0} ^ {1}", takes="ib"),
    Primitive("lshift", torch.bitwise_left_shift, "shift_left({0}, {1})", takes="i", cost=3),
    Primitive("rshift", torch.bitwise_right_shift, "shift_right({0}, {1})", takes="i", cost=3),
    *_bit_casts(torch.float64, "double"),
    *_bit_casts(torch.float32, "float"),
    *_bit_casts(torch.bfloat16, "bf16"),
    *_bit_casts(torch.float16, "f16"),
    *_bit_casts(torch.float8_e4m3fn, "e4m3"),
    *_bit_casts(torch.float8_e5m2, "e5m2"),
    *_bit_casts(torch.float8_e8m0fnu, "e8m0"),
]  # fmt: skip

PRIMITIVES = {primitive.name: primitive for primitive in _TABLE}
