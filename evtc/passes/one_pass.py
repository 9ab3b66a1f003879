"""Sums that wait for a peak become reductions that find it as they go, so a loss reads its logits once.

Only lowering sees these kinds, whose peak is that of `ir.peaks`:

| kind | meaning |
|---|---|
| "sumexp" | `sum(exp(x - peak))` |
| "sumgap" | `sum(x - peak)` |
| "sumexpgap" | `sum(exp(x - peak) * (x - peak))` |
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product
from operator import add

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, tensors_under
from evtc.ir.peaks import peak_of
from evtc.ir.terms import Term, where

FROM_PEAK = frozenset({"sumexp", "sumgap", "sumexpgap"})

# By the powers of a softmax and of its `x - peak`: their coefficients, which stay the same along a row.
Polynomial = list[tuple[int, int, Term]]


def in_one_pass(graph: Graph) -> Graph:
    return graph.rewrite(_from_peak)


def _from_peak(node: Node) -> Node:
    if node.op != "reduce" or node.attrs[0] != "sum" or not node.dtype.is_floating_point:
        return node
    term, dims = node.args[0], node.attrs[1:]
    kind, gap = ("sumexp", term.args[0]) if term.op == "exp" else ("sumgap", term)
    if term.op == "mul" and term.args[0] is Term(term.args[1]).apply("exp").node:
        kind, gap = "sumexpgap", term.args[1]
    if gap.op != "sub":
        return node
    x, shift = gap.args
    is_peak = (shift.args[0] if shift.op == "detach" else shift) is peak_of(x, dims)
    return build.reduce(kind, x, dims) if is_peak else node


def row_sum(x: Term) -> Term:
    return Term(build.reduce("sum", x.node, [1]))


class Softmax:
    """Its parts, along the rows of a matrix. They do not depend on which `peak` is subtracted."""

    def __init__(self, x: Node, peak: Node | None = None) -> None:
        self.x, self.peak = x, Term(peak or peak_of(x, [1])).apply("detach")
        self.gap = Term(x) - self.peak
        self.weights = self.gap.apply("exp")
        self.total = row_sum(self.weights)
        self.gaps = row_sum(self.weights * self.gap)
        self.probabilities = self.weights * (1 / self.total)
        self.logarithms = self.gap - self.total.apply("log")

    def mean(self, polynomial: Polynomial) -> Node:
        """The sum along each row, of one whose every term has the softmax."""
        sums = self.total, self.gaps
        return reduce(add, (sums[power] / self.total * factor for _, power, factor in polynomial)).node


def sum_by_softmaxes(graph: Graph, is_wide: Callable[[Node], bool]) -> Graph:
    """Writes each sum that a softmax weighs, such as an entropy, with sums that take one pass. Values are matrices."""
    known: dict[Node, Softmax] = {}

    def rule(node: Node) -> Node:
        if node.op == "reduce" and node.attrs == ("logsumexp", 1):
            own = known.setdefault(node.args[0], Softmax(node.args[0]))
            return where(own.peak.equals(math.inf), own.peak, own.peak + own.total.apply("log")).node
        if node.op == "reduce" and node.attrs == ("sum", 1):
            for own in known.values():
                terms = _expanded(node.args[0], own, is_wide)
                if terms and all(weighs == 1 and power <= 1 for weighs, power, _ in terms):
                    return own.mean(terms)
        gap = node.args[0] if node.op in ("sub", "mul") else node
        gap = gap.args[0] if gap.op == "exp" else gap
        if gap.op == "sub" and gap.args[0].rank == 2 and is_wide(x := gap.args[0]):
            written = Softmax(x, build.reduce("amax", x, [1]))
            if node in (written.probabilities.node, written.logarithms.node):
                own = known.setdefault(x, Softmax(x))
                return (own.probabilities if node.op == "mul" else own.logarithms).node
        return node

    return graph.rewrite(rule)


def share_exponentials(graph: Graph, is_target: Node, is_class: Term) -> Graph:
    """A target's log-probability sums the other classes. An entropy beside it adds the target's term to those sums."""
    mask, nodes = Term(is_target), set(graph.nodes())
    new: dict[Node, Term] = {}
    for x in (node.args[2] for node in graph.nodes() if node.op == "where" and node.args[0] is is_target):
        if x.rank != 2 or not x.dtype.is_floating_point:
            continue
        whole, others, lowest = Softmax(x), Softmax(where(mask, -math.inf, Term(x)).node), torch.finfo(x.dtype).min
        if whole.gaps.node in nodes and others.total.node in nodes:
            rest = Softmax(where(mask, lowest, Term(x)).node)  # since 0 * -inf is NaN
            total = rest.total - where(is_class & rest.peak.equals(lowest), 1, rest.total.like(0))
            chosen = row_sum(where(mask, Term(x), 0))
            peak = rest.peak.apply("maximum", where(is_class, chosen, lowest)).apply("detach")
            drop, gap = rest.peak - peak, where(is_class, chosen - peak, 0)
            factor, own = drop.apply("exp"), where(is_class, gap.apply("exp"), 0)
            new |= {others.peak.node: rest.peak, others.total.node: total, whole.peak.node: peak}
            new[whole.total.node] = total * factor + own
            new[whole.gaps.node] = rest.gaps * factor + total * factor * drop + own * gap
    return graph.transform(lambda old, node, _: new[old].node if old in new else node)


def _expanded(root: Node, own: Softmax, is_wide: Callable[[Node], bool]) -> Polynomial | None:
    one = own.total.like(1)
    found: dict[Node, Polynomial] = {own.x: [(0, 1, one), (0, 0, own.peak)], own.gap.node: [(0, 1, one)]}
    found[own.probabilities.node] = found[own.logarithms.apply("exp").node] = [(1, 0, one)]
    for node in tensors_under([root], stop=lambda node: node in found or not is_wide(node)):
        if node in found:
            continue
        if not is_wide(node):
            found[node] = [(0, 0, Term(node))]
            continue
        match node.op, [found[arg] for arg in node.operands]:
            case "add", [a, b]:
                found[node] = _collected([*a, *b])
            case "sub", [a, b]:
                found[node] = _collected([*a, *((i, j, -factor) for i, j, factor in b)])
            case "neg", [a]:
                found[node] = [(i, j, -factor) for i, j, factor in a]
            case "mul", [a, b]:
                found[node] = _collected((i + k, j + n, x * y) for (i, j, x), (k, n, y) in product(a, b))
            case "div", [a, [(0, 0, divisor)]]:
                found[node] = [(i, j, factor / divisor) for i, j, factor in a]
            case _:
                return None
        if any(i > 1 or j > 1 for i, j, _ in found[node]):
            return None
    return found[root]


def _collected(terms: Iterable[tuple[int, int, Term]]) -> Polynomial:
    sums: dict[tuple[int, int], Term] = {}
    for i, j, factor in terms:
        sums[i, j] = sums[i, j] + factor if (i, j) in sums else factor
    return [(i, j, factor) for (i, j), factor in sums.items()]
