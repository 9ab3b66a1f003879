"""The primitives and the host's arithmetic, in C++ that needs none of evtc's headers. A bool is a float, 0 or 1."""

import re

from evtc.ir.primitives import PRIMITIVES

STOCK = {
    "add": "cutlass::plus",
    "sub": "cutlass::minus",
    "mul": "cutlass::multiplies",
    "div": "cutlass::divides",
    "neg": "cutlass::negate",
    "identity": "cutlass::epilogue::thread::Identity",
}
REDUCERS = {  # with their identities
    "sum": ("cutlass::plus", "0.f"),
    "prod": ("cutlass::multiplies", "1.f"),
    "amax": ("cutlass::maximum_with_nan_propagation", "-INFINITY"),
    "amin": ("cutlass::minimum_with_nan_propagation", "INFINITY"),
}
ON_BOOLS = {"and", "or", "xor", "eq", "ne", "where", "detach"}

_LARGER, _SMALLER = "{0} > {1} || {0} != {0} ? {0} : {1}", "{0} < {1} || {0} != {0} ? {0} : {1}"
_OWN = {
    "abs": "fabsf({0})",
    "sqrt": "sqrtf({0})",
    "pow": "powf({0}, {1})",
    "fmod": "fmodf({0}, {1})",
    "truncdiv": "truncf({0} / {1})",
    **{name: f"{name}f({{0}})" for name in ("sin", "cos", "tan", "tanh")},
    "sigmoid": "1.f / (1.f + expf(-{0}))",
    "logit": "logf({0} / (1.f - {0}))",
    "softplus": "fmaxf({0}, 0.f) + log1pf(expf(-fabsf({0})))",
    "relu": "{0} < 0.f ? 0.f : {0}",
    "silu": "{0} / (1.f + expf(-{0}))",
    "gelu": "0.5f * {0} * erfcf(-0.707106781f * {0})",
    "gelu_tanh": "{0} / (1.f + expf(-{0} * (1.59576912f + 0.0713548163f * {0} * {0})))",
    **dict.fromkeys(("maximum", "clamp_min", "clamp_min_open"), _LARGER),
    **dict.fromkeys(("minimum", "clamp_max", "clamp_max_open"), _SMALLER),
    "and": "{0} * {1}",
    "or": "fmaxf({0}, {1})",
    "xor": "{0} != {1}",
    "nonzero": "{0} != 0.f",
}

_MATH = "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh erf floor ceil trunc fabs"
# On doubles, which hold a Python int exactly up to 2**53.
HOST = {
    **{"add": "({0} + {1})", "sub": "({0} - {1})", "mul": "({0} * {1})", "truediv": "({0} / {1})"},
    **{"eq": "double({0} == {1})", "ne": "double({0} != {1})", "lt": "double({0} < {1})", "le": "double({0} <= {1})"},
    **{"gt": "double({0} > {1})", "ge": "double({0} >= {1})", "bool": "double({0} != 0)", "not_": "double({0} == 0)"},
    **{"neg": "(-{0})", "pos": "{0}", "float": "{0}", "reciprocal": "(1 / {0})", "int": "std::trunc({0})"},
    **{"abs": "std::fabs({0})", "min": "std::fmin({0}, {1})", "max": "std::fmax({0}, {1})"},
    **dict.fromkeys(("pow", "math.pow"), "std::pow({0}, {1})"),
    **{f"math.{name}": f"std::{name}({{0}})" for name in _MATH.split()},
}


def expression(function: str) -> str | None:
    """Of floats `{0}`, `{1}` and `{2}`. A primitive's own C++ will do if it calls nothing but CUDA's library."""
    if function in _OWN:
        return _OWN[function]
    primitive = PRIMITIVES.get(function)
    if primitive is None or "f" not in primitive.takes or "bit_cast" in primitive.cuda:
        return None
    return primitive.cuda if all(name.endswith("f") for name in re.findall(r"(\w+)\(", primitive.cuda)) else None


def arity(text: str) -> int:
    return sum(f"{{{i}}}" in text for i in range(3))
