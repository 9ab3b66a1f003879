"""Finds the mask in a score modifier: where its result is surely -inf, and what it is made of where it does nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from evtc.ir import build
from evtc.ir.node import Node, walk
from evtc.ir.stage import Access
from evtc.ir.terms import Term

NEVER, ALWAYS = build.scalar(False, torch.bool), build.scalar(True, torch.bool)
_KEEPS = frozenset({"convert", "cast", "detach"})
_PASSES = _KEEPS | {"where", "add", "sub", "mul"}  # -inf may come through these
# Floats that any two kernels compute alike. A product may be fused with a sum in one of them alone.
_REPEATABLE = _KEEPS | {"load", "lookup", "scalar", "where", "add", "sub", "neg", "abs", "minimum", "maximum", "floor"}


@dataclass(frozen=True)
class Mask:
    """Nothing here depends on the scores."""

    hidden: Node  # where it holds, the result is -inf, unless a NaN or +inf was added to that
    usual: Mapping[Node, Node]  # the conditions and addends that mask, each with the constant that it is elsewhere

    @property
    def plain(self) -> Node:
        """Whether each has its usual value."""
        found = ALWAYS
        for node, usual in self.usual.items():
            found = _both(found, Term(node).equals(Term(usual)).node)
        return found


def find_mask(value: Node, reads: Sequence[Access]) -> Mask | None:
    """`value` is a modifier's body. A finite fill hides nothing, since a row that has only those is their mean."""
    known = _repeatable(value)
    hidden: dict[Node, Node] = {}
    usual: dict[Node, Node] = {}

    def is_scanned(node: Node) -> bool:
        """Floats that vary by head, query and key are a bias, which would take as long to scan as to use."""
        return node.op == "load" and not all(reads[node.attrs[0]].strides[-3:])

    def is_fill(node: Node) -> bool:
        source = _source(node)
        is_number = source.op == "load" and not any(reads[source.attrs[0]].strides[-2:])
        return hidden[node] is ALWAYS or is_number or (source.op == "scalar" and _literal(source) != 0)

    for node in walk([value], stop=lambda node: node.op not in _PASSES or not _has_infinity(node)):
        args, found = [hidden.get(arg, NEVER) for arg in node.args], NEVER
        if not _has_infinity(node):
            pass
        elif _literal(node) is not None:
            found = ALWAYS if _literal(node) == -math.inf else NEVER
        elif node.op == "scalar" or is_scanned(node):
            found = Term(node).equals(-math.inf).node
        elif node.op == "log" and node.args[0] in known:
            found = Term(node.args[0]).equals(0).node
        elif node.op in _KEEPS or node.op == "sub":
            found = args[0]
        elif node.op == "mul" and node.args[1].op == "scalar":
            found = _both(args[0], (Term(node.args[1]) > 0).node)
        elif node.op == "add":
            found = _either(*args)
            usual |= {x: Term(x).like(0).node for x in map(_source, node.args) if is_scanned(x) and _has_infinity(x)}
        elif node.op == "where":
            condition, a, b = node.args
            found = _both(args[1], args[2])  # implied by the next two, but not by their bounds
            if condition in known:
                found = _either(found, _both(condition, args[1]))
                found = _either(found, _both(Term(condition).equals(False).node, args[2]))
                if is_fill(a) != is_fill(b):
                    usual[condition] = ALWAYS if is_fill(b) else NEVER
        hidden[node] = found
    mask = Mask(hidden[value], usual)
    leaves = (node for node in walk([mask.hidden, mask.plain]) if node.op in ("load", "lookup", "index"))
    return mask if any(any(reads[node.attrs[0]].strides[-2:]) for node in leaves) else None


def _repeatable(value: Node) -> set[Node]:
    """The values that a kernel can work out with no scores and no random numbers, and get the sweeps' bits."""
    found: set[Node] = set()
    for node in walk([value], stop=lambda node: node.op == "scalar"):
        is_exact = node.op in _REPEATABLE or not node.dtype.is_floating_point
        if node.op == "scalar" or (is_exact and found.issuperset(node.args)):
            found.add(node)
    return found


def _has_infinity(node: Node) -> bool:
    return not node.is_host and node.dtype.is_floating_point and node.dtype.itemsize > 1


def _source(node: Node) -> Node:
    while node.op in _KEEPS:
        node = node.args[0]
    return node


def _literal(node: Node) -> float | None:
    return node.args[0].attrs[0] if node.op == "scalar" and node.args[0].op == "const" else None


def _both(a: Node, b: Node) -> Node:
    return b if a is ALWAYS or b is NEVER else a if b is ALWAYS or a is NEVER else build.pointwise("and", a, b)


def _either(a: Node, b: Node) -> Node:
    return b if a is NEVER or b is ALWAYS else a if b is NEVER or a is ALWAYS else build.pointwise("or", a, b)
