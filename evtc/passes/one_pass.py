"""Sums that wait for a peak become reductions that find it as they go, so a loss reads its logits once.

Only lowering sees these two kinds, whose peak is that of `ir.peaks`:

| kind | meaning |
|---|---|
| "sumexp" | `sum(exp(x - peak))` |
| "sumgap" | `sum(x - peak)` |
"""

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.peaks import peak_of

FROM_PEAK = frozenset({"sumexp", "sumgap"})


def in_one_pass(graph: Graph) -> Graph:
    return graph.rewrite(_from_peak)


def _from_peak(node: Node) -> Node:
    if node.op != "reduce" or node.attrs[0] != "sum" or not node.dtype.is_floating_point:
        return node
    term, dims = node.args[0], node.attrs[1:]
    kind, gap = ("sumexp", term.args[0]) if term.op == "exp" else ("sumgap", term)
    if gap.op != "sub":
        return node
    x, shift = gap.args
    is_peak = (shift.args[0] if shift.op == "detach" else shift) is peak_of(x, dims)
    return build.reduce(kind, x, dims) if is_peak else node
