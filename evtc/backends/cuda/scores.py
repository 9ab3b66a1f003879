"""Gives a score the same bits in each of attention's kernels.

The backward computes it again and subtracts the forward's peak. Under a mask of -1e9, its last bit is then a factor of
exp(64). So how it is approximated, and where it is rounded, follow from the score alone and not from its other uses.
"""

from collections import Counter
from dataclasses import replace

from evtc.backends.cuda import analysis
from evtc.backends.cuda.nodes import Visitors
from evtc.backends.cuda.record import Record
from evtc.backends.cuda.tree import TreeWriter
from evtc.ir.node import Node, compute_dtype, walk
from evtc.ir.stage import Access, Store
from evtc.ir.sweep import IS_PLAIN, Sweep

_SAME = ("convert", "detach", "probability")  # only the forward has checks


def exact_in(sweep: Sweep) -> frozenset[Node]:
    """The nodes that must do without approximations."""
    write = Store(sweep.score, Access(None, 0, ()))
    forward = analysis.exact_nodes(replace(sweep.segment, writes=(write,)), [write] * sweep.exact_score)
    shared = set(analysis.pass_nodes([sweep.score])) - _softcap(sweep.score)
    return (analysis.exact_nodes(sweep.segment, sweep.exact) - shared) | (forward & shared)


def _softcap(score: Node) -> set[Node]:
    """The tanh of a score that is `cap * tanh(...)`. No mask magnifies its error, so each kernel may choose."""
    factors = [_value(x) for x in _value(score).args] if _value(score).op == "mul" else []
    return {x for x in factors if x.op == "tanh"} if any(x.op in ("scalar", "load") for x in factors) else set()


def _value(node: Node) -> Node:
    """Past the ops that change no bit."""
    while node.op in _SAME and compute_dtype(node.args[0].dtype) == compute_dtype(node.dtype):
        node = node.args[0]
    return node


class ScoreWriter(TreeWriter):
    """Spells out which of the score's products are fused with a sum, which a compiler decides by their other uses.

    Under a mask, pass 1 is pass 0 for a plain step: the same arithmetic, without what only the mask needs.
    """

    def __init__(self, sweep: Sweep, visitors: Visitors, record: Record) -> None:
        super().__init__(sweep.segment, visitors, exact_in(sweep), record)
        self.score, self.has_mask, self.is_plain = sweep.score, bool(sweep.cells), False
        nodes = [node for node in analysis.pass_nodes([sweep.score]) if _value(node) is node and node.op != "scalar"]
        uses = Counter(_value(arg) for node in nodes for arg in node.args)
        arithmetic = [node for node in nodes if node.op in ("add", "sub", "mul") and node.dtype.is_floating_point]
        self.rounded |= set(arithmetic)
        self.fused: dict[Node, int] = {}  # a sum, and which of its operands is the product
        for node in arithmetic:
            for side, x in enumerate(map(_value, node.args)):
                if node.op != "mul" and x.op == "mul" and uses[x] == 1:
                    self.fused.setdefault(node, side)

    def write(self, unroll: int) -> list[str]:
        lines, self.is_plain = super().write(unroll), True
        return [*lines, "", *self._pass("Pass<1>", self.visitors.sinks)] if self.has_mask else lines

    def _needed(self, values: list[Node]) -> list[Node]:
        if not self.is_plain:
            return super()._needed(values)
        nodes = list(walk(values, stop=lambda node: node.op == "scalar" or IS_PLAIN in node.args))
        return list(dict.fromkeys([*(node.args[1] for node in nodes if IS_PLAIN in node.args), *nodes]))

    def _compute(self, node: Node, lines: list[str]) -> None:
        if node is IS_PLAIN or IS_PLAIN in node.args:
            self.text[node] = self.text[node.args[1 if self.is_plain else 2]] if node.args else ""
            return None
        if (side := self.fused.get(node)) is None:
            return super()._compute(node, lines)
        a, b, other = (self.text[x] for x in (*_value(node.args[side]).args, node.args[1 - side]))
        signs = ["", "-" * (node.op == "sub")]
        self.text[node] = self.names.fresh()
        return lines.append(f"float {self.text[node]} = fmaf({signs[side]}{a}, {b}, {signs[1 - side]}{other});")
