"""Nodes with Python's operators, so that derivatives and rewrites read as formulas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from evtc.ir.node import Node


def _binary(op: str, reflected: bool = False, predicate: bool = False) -> Callable[[Any, "Term | float"], "Term"]:
    def method(self: "Term", other: "Term | float") -> "Term":
        args = (self.node, self.like(other).node)[:: -1 if reflected else 1]
        return Term(Node(op, args, (), torch.bool if predicate else self.node.dtype, max(arg.rank for arg in args)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """Nothing is promoted: terms share a dtype, and a number takes it."""

    node: Node

    def like(self, value: "Term | float") -> "Term":
        if isinstance(value, Term):
            return value
        dtype = self.node.dtype
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        return Term(Node("scalar", (Node("const", (), (kind(value),), kind),), (), dtype))

    def apply(self, op: str, other: "Term | float | None" = None) -> "Term":
        """A primitive of one or two operands that keeps their dtype."""
        if other is not None:
            return _binary(op)(self, other)
        return Term(Node(op, (self.node,), (), self.node.dtype, self.node.rank))

    def __neg__(self) -> "Term":
        return self.apply("neg")

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __gt__ = _binary("lt", predicate=True), _binary("lt", reflected=True, predicate=True)
    __le__, __ge__ = _binary("le", predicate=True), _binary("le", reflected=True, predicate=True)
    __and__, __or__ = _binary("and"), _binary("or")
    equals = _binary("eq", predicate=True)


def where(condition: Term, a: Term | float, b: Term | float) -> Term:
    model = a if isinstance(a, Term) else b
    assert isinstance(model, Term)
    args = (condition.node, model.like(a).node, model.like(b).node)
    return Term(Node("where", args, (), model.node.dtype, max(arg.rank for arg in args)))


# The exponents that PyTorch itself does not hand to pow, and 4.
POWERS: dict[float, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: x.apply("rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / x) * (1 / x),  # the gradient of 1 / (x * x) is NaN at 0, not infinite
}
