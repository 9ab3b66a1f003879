"""Algebraic simplification. Every rule keeps NaN, infinities, signed zeros, shapes and gradients.

Interning has already merged common subexpressions, and a graph holds only what its outputs need.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.host import FUNCTIONS
from evtc.ir.node import Node, compute_dtype
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.terms import POWERS, Term

Rule = Callable[..., Node | None]  # (node, *its arguments) -> a replacement, or None
_RULES: dict[str, list[Rule]] = {}


def simplify(graph: Graph) -> Graph:
    return graph.rewrite(_simplified)


def _simplified(node: Node) -> Node:
    """Rewrite a node whose arguments are already simple, until no rule applies."""
    while True:
        results = (rule(node, *node.args) for rule in _RULES.get(node.op, ()))
        new = next((result for result in results if result is not None), None)
        if new is None:
            return node
        node = new


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        return rule

    return add


def _literal(node: Node) -> Any:
    """The value of a constant tensor; None for any other."""
    return node.args[0].attrs[0] if node.op == "scalar" and node.args[0].op == "const" else None


def _host(function: str, *numbers: Node) -> Node:
    return _simplified(build.host(function, float, *numbers))


# Constants


@_rule("host")
def _fold_numbers(node: Node, *numbers: Node) -> Node | None:
    if any(number.op != "const" for number in numbers):
        return None
    try:
        return build.const(node.dtype(FUNCTIONS[node.attrs[0]](*(number.attrs[0] for number in numbers))))
    except (ArithmeticError, TypeError, ValueError):
        return None  # the call raises it


@_rule("host")
def _times_one(node: Node, *numbers: Node) -> Node | None:
    if node.attrs != ("mul",) or build.const(1) not in numbers:
        return None
    other = numbers[numbers[0] is build.const(1)]
    return other if other.dtype is node.dtype else None


@_rule(*PRIMITIVES, "convert", "cast")
def _fold_tensors(node: Node, *operands: Node) -> Node | None:
    if any(_literal(x) is None for x in operands):
        return None
    try:
        values = [torch.tensor(_literal(x), dtype=compute_dtype(x.dtype), device="cpu") for x in operands]
        if node.op in PRIMITIVES:
            result = PRIMITIVES[node.op].torch(*values)
        else:
            result = values[0].to(node.dtype if node.op == "cast" else compute_dtype(node.dtype))
    except (OverflowError, RuntimeError):
        return None  # such as an integer division by zero, which may never be selected
    return build.scalar(result.item(), node.dtype)


@_rule("add", "sub", "mul", "neg")
def _on_the_host(node: Node, *operands: Node) -> Node | None:
    """Only what Python does as a tensor would, without raising."""
    if not all(x.op == "scalar" and x.dtype.is_floating_point and x.args[0].dtype is float for x in operands):
        return None
    return build.scalar(_host(node.op, *(x.args[0] for x in operands)), node.dtype)


# Arithmetic


@_rule("add", "mul", "and", "or", "xor", "eq", "ne")
def _scalar_last(node: Node, a: Node, b: Node) -> Node | None:
    return node.with_args((b, a)) if a.op == "scalar" and b.op != "scalar" else None


@_rule("mul")
def _unit_factor(node: Node, a: Node, b: Node) -> Node | None:
    if _literal(b) == -1:
        return build.pointwise("neg", a)
    return a if _literal(b) == 1 else None


@_rule("add", "sub")
def _zero_term(node: Node, a: Node, b: Node) -> Node | None:
    if _literal(b) != 0:
        return None
    keeps_negative_zero = (math.copysign(1, _literal(b)) < 0) == (node.op == "add")
    return a if keeps_negative_zero or not node.dtype.is_floating_point else None


@_rule("neg")
def _double_negation(node: Node, x: Node) -> Node | None:
    return x.args[0] if x.op == "neg" else None


@_rule("div")
def _scalar_divisor(node: Node, a: Node, b: Node) -> Node | None:
    """As eager does on CUDA; but not for a constant whose reciprocal would overflow or lose digits.

    Eager divides on the CPU, so the factor is marked wherever that could give other bits.
    """
    value = _literal(b)
    if b.op != "scalar" or (value and math.isfinite(value) and not 2.0**-126 <= abs(value) <= 2.0**126):
        return None
    is_exact = value is not None and abs(math.frexp(value)[0]) == 0.5
    if b.dtype == torch.float64 and not is_exact:  # no kernel has it
        return None
    factor = Node("scalar", [_host("reciprocal", b.args[0])], () if is_exact else ["reciprocal"], b.dtype)
    return build.pointwise("mul", a, factor)


@_rule("div")
def _over_a_root(node: Node, a: Node, b: Node) -> Node | None:
    if a.op != "scalar" or b.op != "sqrt":
        return None
    return build.pointwise("mul", build.pointwise("rsqrt", *b.args), a)


@_rule("pow")
def _small_power(node: Node, x: Node, exponent: Node) -> Node | None:
    value = _literal(exponent)
    if value not in POWERS or (value < 0 and not node.dtype.is_floating_point):
        return None
    return POWERS[value](Term(x)).node


@_rule("where")
def _settled_choice(node: Node, condition: Node, a: Node, b: Node) -> Node | None:
    """An operand with dimensions must stay, since it may give the result its shape."""
    if _literal(condition) is None:
        return a if a is b and not condition.rank else None
    taken, dropped = (a, b) if _literal(condition) else (b, a)
    return taken if not dropped.rank or dropped is taken else None


# Dtypes


@_rule("convert")
def _no_conversion(node: Node, x: Node) -> Node | None:
    if x.op == "convert" and all(n.dtype.is_floating_point for n in (node, x, *x.args)) and _same_held(x, x.args[0]):
        return build.convert(x.args[0], node.dtype)
    return x if x.dtype == node.dtype else None


def _same_held(a: Node, b: Node) -> bool:
    return compute_dtype(a.dtype) == compute_dtype(b.dtype)


@_rule("cast")
def _already_rounded(node: Node, x: Node) -> Node | None:
    """Not so an input: the accumulator has the operands' dtype, and is held in float32."""
    source = x.args[0] if x.op == "convert" and _same_held(x, x.args[0]) else x
    exact = source.op == "cast" or compute_dtype(source.dtype) == source.dtype
    return source if source.dtype == node.dtype and exact else None


# Views


@_rule("reshape")
def _reshape_twice(node: Node, x: Node, *sizes: Node) -> Node | None:
    return node.with_args((x.args[0], *sizes)) if x.op == "reshape" else None


@_rule("reshape", "expand")
def _same_shape(node: Node, x: Node, *sizes: Node) -> Node | None:
    return x if sizes == tuple(build.size(x, dim) for dim in range(x.rank)) else None


@_rule("permute")
def _permute_twice(node: Node, x: Node) -> Node | None:
    if x.op == "permute":
        return build.permute(x.args[0], [x.attrs[dim] for dim in node.attrs])
    return x if node.attrs == tuple(range(node.rank)) else None
