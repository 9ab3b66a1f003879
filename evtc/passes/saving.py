"""Chooses what a forward pass keeps for its backward: the fewest bytes from which the gradients follow accurately.

A value is rounded only where eager rounds it too. Whatever is made from a rounded value is computed again from it, so
that it is never compared with, or subtracted from, a reduction of the unrounded one.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch

from evtc.ir.graph import Graph
from evtc.ir.node import VIEWS, Node, held, is_exact, walk
from evtc.ir.shapes import Shapes
from evtc.passes.autodiff import differentiable, differentiate, gradient_inputs
from evtc.passes.cuts import bottlenecks, independent

# Rounding after these loses no more than rounding before them.
_LINEAR = VIEWS | {"add", "sub", "mul", "neg", "relu", "convert", "cast", "cat", "detach"}
# These are constant long before float16 ends, so their operand may be kept clamped to its range.
_SATURATING = frozenset({"gelu_slope", "gelu_tanh_slope", "silu_slope", "sigmoid", "tanh", "erf"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_SHORT = 8  # a reduction of fewer elements is computed again
FLOAT16_MAX = torch.finfo(torch.float16).max


class Kept(NamedTuple):
    """A value that depends on the accumulator."""

    node: int  # its position in `graph.nodes()`
    form: str  # "output", or how one more output holds it: "exact", "rounded" or "clamped"
    output: int  # its position among the forward's outputs


class Saving(NamedTuple):
    """Plain data, which goes with one simplified graph and one set of wanted gradients, whatever the sizes."""

    values: tuple[Kept, ...]
    inputs: tuple[int, ...]  # positions in `graph.inputs`; the accumulator's means that the GEMM runs again


def choose_saving(graph: Graph, shapes: Shapes, wanted: Collection[Node], recompute: bool | None) -> Saving:
    active = differentiable(graph, wanted)
    given = gradient_inputs(graph, [i for i, node in enumerate(graph.outputs) if node in active])
    chooser = _Chooser(graph, shapes, list(differentiate(graph, shapes, wanted, given).values()), active)
    forms = chooser.choose(bool(recompute))
    values, count = [], len(graph.outputs)
    for position, node in enumerate(graph.nodes()):
        if node in forms:
            is_output = forms[node] == "output"
            values.append(Kept(position, forms[node], chooser.outputs[node] if is_output else count))
            count += not is_output
    read = set(chooser.reads(forms.__contains__)) - set(forms)
    return Saving(tuple(values), tuple(i for i, node in enumerate(graph.inputs) if node in read and not node.is_host))


def stored_dtype(node: Node, form: str) -> torch.dtype:
    return held(node.dtype) if form == "exact" and not is_exact(node) else node.dtype


class _Chooser:
    def __init__(self, graph: Graph, shapes: Shapes, gradients: list[Node], active: set[Node]) -> None:
        self.accumulator, self.shapes, self.gradients = graph.accumulator, shapes, gradients
        self.fresh: dict[Node, list[Node]] = {}  # the nodes that depend on the accumulator, and such operands of each
        self.early: set[Node] = set()  # those of them that wait for no reduction
        self.linear: set[Node] = set()
        self.elementwise: set[Node] = set()  # those with a path from the accumulator past no reduction
        for node in graph.nodes():
            operands = [] if node.is_host else [arg for arg in node.args if arg in self.fresh]
            if operands or node is self.accumulator:
                self._classify(node, operands)

        self.outputs: dict[Node, int] = {}
        for position, node in enumerate(graph.outputs):
            for each in (node, node.args[0]) if node.op == "reshape" else (node,):
                self.outputs.setdefault(each, position)
        wide = [node for node in graph.outputs if node in active and node.dtype.itemsize > 2]
        self.feed_wide_outputs = set(walk(wide, stop=lambda node: node.is_host))
        # Which element is the largest cannot be told from rounded ones, nor from another kernel's maximum.
        equalities = (node for node in self.reads(lambda node: False) if node.op == "eq")
        self.compared = {x for node in equalities for x in node.args if x.attrs[:1] in (("amax",), ("amin",))}

    def _classify(self, node: Node, operands: list[Node]) -> None:
        self.fresh[node] = operands
        if node.op == "reduce":
            return
        if self.early.issuperset(operands):
            self.early.add(node)
        if not operands or not self.elementwise.isdisjoint(operands):
            self.elementwise.add(node)
        shifted = node.op in ("add", "sub") and any(arg.op == "scalar" for arg in node.args)
        if not operands or (node.op in _LINEAR and not shifted and self.linear.issuperset(operands)):
            self.linear.add(node)

    def reads(self, is_kept: Callable[[Node], bool]) -> Iterator[Node]:
        """All that the backward computes or loads."""
        return walk(self.gradients, stop=lambda node: node.op == "size" or is_kept(node))

    def frontier(self, allowed: Collection[Node]) -> set[Node]:
        """The last of the allowed nodes on each path from the accumulator to the gradients."""
        reads = self.reads(allowed.__contains__)
        return {node for node in reads if node in allowed or node is self.accumulator}

    def choose(self, recompute: bool) -> dict[Node, str]:
        """The nodes to keep, and the form of each."""
        may_round = not self.compared
        outputs = {node for node in self.outputs if node in self.fresh and self.output_serves(node, may_round)}
        if (needed := self.frontier(outputs)) <= outputs:
            return dict.fromkeys(needed, "output")
        if recompute:
            needed = self.frontier(self.statistics(rounding=False)) - {self.accumulator}
            return {node: self.form(node, rounding=False) for node in needed}
        choices = [forms for rounding in {False, may_round} for forms in self.choices(rounding)]
        return min(choices, key=self.cost)

    def statistics(self, rounding: bool) -> set[Node]:
        """The reductions that are worth keeping. A sum of squares only scales, so it goes with rounded values too."""
        found = set()
        for node in self.fresh:
            if node.op == "reduce" and node not in self.compared:
                x = node.args[0]
                squares = node.attrs[0] == "sum" and x.op == "mul" and x.args[0] is x.args[1]
                if (not rounding or (squares and x in self.linear)) and self.size(x) >= _SHORT * self.size(node):
                    found.add(node)
        return found

    def choices(self, rounding: bool) -> Iterator[dict[Node, str]]:
        statistics = self.statistics(rounding)
        early = {node: operands for node, operands in self.fresh.items() if node in self.early}
        for allowed in (self.early, self.linear):
            frontier = self.frontier(allowed | statistics)
            values, kept = frontier - statistics, frontier & statistics
            single = bottlenecks(early, values)
            # Trying only the last few keeps the work linear in the size of the graph.
            single = [*single[-4:], *[node for node in single if node in self.linear][-4:], *single[:1]]
            for nodes in (independent(self.fresh, values), *([node] for node in single)):
                yield self.forms([*nodes, *kept], rounding)

    def output_serves(self, node: Node, rounding: bool) -> bool:
        if node in self.compared:
            return False
        return is_exact(node) or (rounding and node in self.elementwise and self.rounds(node))

    def rounds(self, node: Node) -> bool:
        """Whether eager has it in 16 bits, and no output has the precision to show that."""
        return node.dtype.itemsize == 2 and node not in self.feed_wide_outputs

    def form(self, node: Node, rounding: bool) -> str:
        if node in self.outputs and self.output_serves(node, rounding):
            return "output"
        if is_exact(node) or not (rounding and node in self.linear and self.rounds(node)):
            return "exact"
        return "clamped" if node.dtype == torch.float16 else "rounded"

    def forms(self, nodes: list[Node], rounding: bool) -> dict[Node, str]:
        forms = {node: self.form(node, rounding) for node in nodes}
        for user in self.reads(forms.__contains__) if "clamped" in forms.values() else ():
            if user not in forms and user.op != "size" and not _saturates(user):
                forms.update((arg, "exact") for arg in user.args if forms.get(arg) == "clamped")
        return forms

    def cost(self, forms: dict[Node, str]) -> tuple[int, ...]:
        """Bytes, statistics aside. Among equals: no rounding, few tensors, none a view, and little to compute again."""
        large = [node for node, form in forms.items() if form != "output" and node.op != "reduce"]
        return (
            sum(self.size(node) * stored_dtype(node, forms[node]).itemsize for node in large),
            any(form != "exact" and not is_exact(node) for node, form in forms.items()),
            len(large),
            sum(node.op in VIEWS for node in large),
            sum(node in self.fresh for node in self.reads(forms.__contains__)),
        )

    def size(self, node: Node) -> int:
        return math.prod(self.shapes[node])


def _saturates(node: Node) -> bool:
    if node.op in _COMPARISONS:
        numbers = [arg.args[0] for arg in node.args if arg.op == "scalar"]
        return any(number.op == "const" and abs(number.attrs[0]) < FLOAT16_MAX for number in numbers)
    return node.op in _SATURATING
