"""Chooses what a forward pass keeps for its backward: the fewest bytes from which the gradients follow accurately.

A value is rounded only where eager rounds it too. Whatever is made from a rounded value is computed again from it, so
that it is never compared with, or subtracted from, a reduction of the unrounded one. Saving GELU's slope in place of
its input would make an MLP's step 2% faster, but can be less accurate than eager.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import PRODUCTS, VIEWS, Node, compute_dtype, is_exact, tensors_under, walk
from evtc.ir.products import IN_MEMORY, as_multiplied, view_chain
from evtc.ir.shapes import Shapes
from evtc.ir.terms import Term
from evtc.passes.autodiff import differentiable, differentiate, gradient_inputs, primal
from evtc.passes.cuts import bottlenecks, independent
from evtc.passes.owners import Owners

# Rounding after these loses no more than rounding before them.
_LINEAR = VIEWS | {"add", "sub", "mul", "neg", "relu", "convert", "cast", "cat", "detach"}
# These are constant long before float16 ends, so their operand may be kept clamped to its range.
_SATURATING = frozenset({"gelu_slope", "gelu_tanh_slope", "silu_slope", "sigmoid", "tanh", "erf"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_SHORT = 8  # a reduction of fewer elements is computed again
# Two more values of `recompute`. With the first, a loss of any size takes the fastest form that holds no more than its
# logits, and all else is as with None. With the second, it takes the forms of a large one, and the rest is as True.
LEAN, CHUNKED = "lean", "chunked"
Recompute = bool | str | None
FLOAT16_MAX = torch.finfo(torch.float16).max


class Saving(NamedTuple):
    """It goes with one graph and one set of wanted gradients, whatever the sizes."""

    extra: tuple[Node, ...]  # the forward's outputs after the function's own
    values: tuple[tuple[Node, int], ...]  # each value that the backward reads, and the output that holds it
    inputs: tuple[Node, ...]  # and the inputs that it reads


def choose_saving(graph: Graph, shapes: Shapes, wanted: Collection[Node], recompute: Recompute) -> Saving:
    """Each product chooses among its own values. What it computes again from an earlier one's is asked of that one."""
    active = differentiable(graph, wanted)
    given = gradient_inputs(graph, [i for i, node in enumerate(graph.outputs) if node in active])
    gradients = primal(Graph((), tuple(differentiate(graph, shapes, wanted, given).values()))).outputs
    graph = primal(graph)
    saver = _Saver(graph, shapes, [graph.outputs[i] for i in given])
    saver.ask(gradients)
    for product in reversed(saver.owners.products):
        if saver.asked.get(product):
            saver.keep(_Chooser(saver, product), bool(recompute) and recompute != LEAN)
    return saver.saving()


class _Saver:
    def __init__(self, graph: Graph, shapes: Shapes, active: list[Node]) -> None:
        self.graph, self.shapes, self.owners = graph, shapes, Owners(graph)
        self.members: dict[Node | None, list[Node]] = defaultdict(list)
        for node, owner in self.owners.items():
            self.members[owner].append(node)
        self.outputs: dict[Node, Node] = {}  # the values that are stored anyway, and the output that holds each
        for node in graph.outputs:
            self._stored(node, node)
        wide = [node for node in active if node.dtype.itemsize > 2]
        self.feed_wide_outputs = set(tensors_under(wide, stop=lambda node: node.op in PRODUCTS))
        self._feed_products = set(tensors_under(self.owners.products))
        owners = self.owners
        passed_on = (x for node, owner in owners.items() for x in node.operands if owners[x] is not owner)
        self.crossing = set(tensors_under(passed_on))  # what a later product, or its epilogue, needs
        chains = (view_chain(as_multiplied(arg)) for product in self.owners.products for arg in product.operands)
        self._operands = {x for chain in chains for x in chain[1:] if x.op == "cast" and chain[0].op not in IN_MEMORY}
        self.asked: dict[Node, list[Node]] = defaultdict(list)  # of each dense product: its values that are read
        self.readers: dict[Node | None, list[Node]] = defaultdict(list)  # and what reads them
        self.kept: dict[Node, Node] = {}  # each value, and the output that holds it
        self._seen: set[Node] = set()

    def _stored(self, node: Node, output: Node) -> None:
        for each in (node, node.args[0]) if node.op == "reshape" else (node,):
            self.outputs.setdefault(each, output)

    def product_of(self, node: Node) -> Node | None:
        owner = self.owners.get(node)
        return owner if owner is not None and owner.op == "matmul" else None

    def ask(self, roots: Iterable[Node]) -> None:
        """The backward needs these."""
        stack = list(roots)
        while stack:
            if (node := stack.pop()) in self._seen or node.is_host:
                continue
            self._seen.add(node)
            if node in self._operands:
                self.kept[node] = self.outputs.get(node.args[0], node)
                self._stored(node.args[0], node)
            elif product := self.product_of(node):
                self.asked[product].append(node)
            elif (node.op == "result" and node.args[0] in self.owners) or self._is_summary(node):
                self.kept[node] = self.outputs.get(node, node)
            elif node in self._feed_products and node.op == "reduce" and node.attrs[0] in ("sum", "m2"):
                self.kept[node] = _stored(node, "exact")
            else:
                self._read_by(node, node.operands)
                stack += node.operands

    def _is_summary(self, node: Node) -> bool:
        """Whether it is loaded by index from a larger result, and rounded, as a mixture of experts' output is."""
        source = node.args[0] if node.op == "cast" else node
        tables = source.args[:1] if source.op == "take" and is_exact(node) and node in self.owners else ()
        return any(x.op == "result" and math.prod(self.shapes[x]) >= math.prod(self.shapes[node]) for x in tables)

    def _read_by(self, node: Node, operands: Iterable[Node]) -> None:
        for product in {self.product_of(arg) for arg in operands}:
            self.readers[product].append(node)

    def keep(self, chooser: "_Chooser", recompute: bool) -> None:
        forms = chooser.choose(recompute)
        for node, form in forms.items():
            self.kept[node] = self.outputs[node] if form == "output" else _stored(node, form)
        for node in list(chooser.reads(forms.__contains__)):
            if node in chooser.fresh and node not in forms:
                self._read_by(node, others := [arg for arg in node.operands if arg not in chooser.fresh])
                self.ask(others)

    def saving(self) -> Saving:
        order = {node: position for position, node in enumerate(self.owners)}
        kept = sorted(self.kept.items(), key=lambda pair: order.get(pair[0], order.get(pair[0].args[0], 0)))
        outputs = {node: position for position, node in reversed(list(enumerate(self.graph.outputs)))}
        extra = tuple(dict.fromkeys(output for _, output in kept if output not in outputs))
        outputs.update((node, position) for position, node in enumerate(extra, len(self.graph.outputs)))
        inputs = tuple(node for node in self.graph.inputs if node in self._seen)
        return Saving(extra, tuple((node, outputs[output]) for node, output in kept), inputs)


def _stored(node: Node, form: str) -> Node:
    """The output that holds a value: "exact", "rounded" or "clamped"."""
    if form == "clamped":
        return Term(node).apply("clamp_max", FLOAT16_MAX).apply("clamp_min", -FLOAT16_MAX).node
    return build.convert(node, _stored_dtype(node, form))


def _stored_dtype(node: Node, form: str) -> torch.dtype:
    return compute_dtype(node.dtype) if form == "exact" and not is_exact(node) else node.dtype


class _Chooser:
    """For one dense product."""

    def __init__(self, saver: _Saver, product: Node) -> None:
        self.accumulator, self.shapes, self.saver = product, saver.shapes, saver
        self.outputs, self.feed_wide_outputs = saver.outputs, saver.feed_wide_outputs
        self.fresh: dict[Node, list[Node]] = {}  # the nodes that belong to the product, and such operands of each
        self.early: set[Node] = set()  # those of them that wait for no reduction
        self.linear: set[Node] = set()
        self.elementwise: set[Node] = set()  # those with a path from the accumulator past no reduction
        for node in saver.members[product]:
            self._classify(node, [arg for arg in node.args if arg in self.fresh])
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
        """What the backward computes or loads of the product's values, with their operands and their readers."""
        yield from self.saver.readers[self.accumulator]
        yield from walk(self.saver.asked[self.accumulator], stop=lambda node: node not in self.fresh or is_kept(node))

    def frontier(self, allowed: Collection[Node]) -> set[Node]:
        """The last of the allowed nodes on each path from the accumulator to the gradients."""
        reads = self.reads(allowed.__contains__)
        return {node for node in reads if node in allowed or node is self.accumulator}

    def choose(self, recompute: bool) -> dict[Node, str]:
        """The nodes to keep, and the form of each."""
        may_round = not self.compared
        outputs = {node for node in self.fresh if node in self.outputs and self.output_serves(node, may_round)}
        # Or a later product's backward would wait for a pass of its own over the output.
        outputs |= self.statistics(may_round) & self.saver.crossing
        if (needed := self.frontier(outputs)) <= outputs:
            return {node: self.form(node, may_round) for node in needed}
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
        reads = [node for node in self.reads(forms.__contains__) if node in self.fresh]
        others = {arg for node in reads if node not in forms for arg in node.operands if arg not in self.fresh}
        earlier = [node for node in others if self.saver.product_of(node) and node not in self.saver.owners.reduced]
        return (
            sum(self.size(node) * _stored_dtype(node, forms.get(node, "")).itemsize for node in (*large, *earlier)),
            any(form != "exact" and not is_exact(node) for node, form in forms.items()),
            len(large),
            sum(node.op in VIEWS for node in large),
            len(reads),
        )

    def size(self, node: Node) -> int:
        return math.prod(self.shapes[node])


def _saturates(node: Node) -> bool:
    if node.op in _COMPARISONS:
        numbers = [arg.args[0] for arg in node.args if arg.op == "scalar"]
        return any(number.op == "const" and abs(number.attrs[0]) < FLOAT16_MAX for number in numbers)
    return node.op in _SATURATING
