"""Cuts a graph into regions: each product with the values that belong to it, and streams for those that have none.

A region stores what is an output or an operand. Of the rest that later regions need, it stores the fewest bytes, and
they compute again whatever follows cheaply from memory.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import PRODUCTS, VIEWS, Node, compute_dtype, is_exact, tensors_under
from evtc.ir.products import IN_MEMORY, is_view, view_chain
from evtc.ir.schedule import View, contiguous_strides
from evtc.ir.shapes import Shapes
from evtc.ir.stage import Buffer
from evtc.passes.owners import Owners

_RECOMPUTED = 32  # the most nodes that a region computes again for one value, which keeps the work linear
_SHORT = 8  # a value with so many times fewer elements than its product is a statistic, and is never rounded


@dataclass(frozen=True)
class Write:
    value: Node
    output: int | None = None  # its position among the graph's outputs, unless it is a temporary
    dtype: torch.dtype | None = None  # a temporary's, if that is wider than the value's

    @property
    def node(self) -> Node:
        return build.convert(self.value, self.dtype or self.value.dtype)


@dataclass(frozen=True)
class Region:
    product: Node | None  # a `call` has no writes: those that follow it are streams
    writes: tuple[Write, ...]
    reads: dict[Node, Node]  # each value that comes from memory, and the node that is stored for it


@dataclass(frozen=True)
class Partition:
    regions: tuple[Region, ...]  # in the order that they run
    stored: dict[Node, Node]  # each value that is in memory after some region, and the node that was written for it
    unwritten: tuple[int, ...]  # the outputs that no region writes, since they are views of what is in memory anyway


@dataclass(frozen=True)
class Outputs:
    """What is asked of a graph's outputs."""

    dense: Collection[int]  # the positions of those that are contiguous
    may_pass: bool  # whether one may be an input itself
    may_join: bool  # whether several may be runs of one tensor
    are_together: bool  # whether those that wait for no product are written with the last one
    are_few: bool = False  # whether a value is computed again unless it is far smaller than what it is made from


def partition(graph: Graph, shapes: Shapes, outputs: Outputs) -> Partition:
    return _Partitioner(graph, shapes, outputs).partition()


class _Partitioner:
    def __init__(self, graph: Graph, shapes: Shapes, outputs: Outputs) -> None:
        self.graph, self.shapes, self.owners = graph, shapes, Owners(graph)
        self.are_few = outputs.are_few
        self.writes: dict[Node | None, list[Write]] = defaultdict(list)
        self.stored: dict[Node, Node] = {}  # the values that a later region can read, and the node that holds each
        self.homes: dict[Node, Node | None] = {}
        self.unwritten: list[int] = []
        chains = [view_chain(node) for node in graph.outputs]
        operands = [view_chain(arg) for product in self.owners.products for arg in product.operands]
        awaited = {chain[0] for chain in operands}
        last = next((x for x in self.owners.products[-1:] if outputs.are_together and x.op == "matmul"), None)
        joined = _joined(chains, shapes) if outputs.may_join else set()
        for position, chain in enumerate(chains):
            source, node = chain[0], chain[-1]
            is_same = all(x.op == "reshape" for x in chain[1:]) and shapes[source] == shapes[node]
            is_passed = source.op == "input" and outputs.may_pass and is_same
            if source.op == "result" or is_passed or source in joined:
                self.unwritten.append(position)
                operands.append(chain[:1])
            elif self.owners[node] is None and last is not None and source not in awaited:
                self.writes[last].append(Write(node, position))
            else:
                self._write(Write(node, position), position in outputs.dense)
        for chain in sorted(operands, key=lambda chain: any(node.op == "slice" for node in chain)):
            if chain[0].op not in IN_MEMORY and (source := self._source(chain)) not in self.stored:
                self._write(Write(source), True)
        self._find_homes()
        self.cuts: dict[Node, tuple[frozenset[Node], int]] = {}

    def _write(self, write: Write, is_dense: bool) -> None:
        node = write.node
        self.writes[self.owners[node]].append(write)
        while node.op not in IN_MEMORY:
            self.stored.setdefault(node, write.node)
            self.homes[node] = self.owners[node]
            is_same = (
                node.op == "convert"
                and node.dtype == compute_dtype(node.args[0].dtype)
                and node.dtype.is_floating_point
            )
            if not (is_same or (is_view(node) and node.op not in VIEWS) or (node.op == "reshape" and is_dense)):
                break
            node = node.args[0]

    def _source(self, chain: Sequence[Node]) -> Node:
        """What to store, for an operand that is a view of a computed value."""
        source, view = chain[0], self._whole(chain[0])
        for node in chain[1:]:
            is_cut = node.op == "slice" and not self._serves(source)
            if is_cut or (following := view.through(node, self.shapes)) is None:
                is_laid_out = node.op == "reshape" and self._serves(node.args[0])  # as for another reshape of it
                source, following = node.args[0] if is_laid_out else node, self._whole(node)
            view = following
        if source in self.stored and not self._serves(source):
            del self.stored[source]
        return source

    def _serves(self, node: Node) -> bool:
        return node in self.stored and self.stored[node].dtype == node.dtype

    def _whole(self, node: Node) -> View:
        return View(0, Buffer("", node.dtype, self.shapes[node], contiguous_strides(self.shapes[node])))

    def _find_homes(self) -> None:
        """A value that belongs to no dense product is computed where it is used, if that is one place."""
        places: dict[Node, set[Node | None]] = defaultdict(set)
        for home, writes in self.writes.items():
            for write in writes:
                places[write.node].add(home)
        streamed = [x.value for home, writes in self.writes.items() if not home or home.op == "call" for x in writes]
        shared = {node for node in tensors_under(streamed, stop=lambda node: node.op in IN_MEMORY) if node.rank > 1}
        shared.update(x for x in self.owners if x.op not in PRODUCTS and not shared.isdisjoint(x.operands))
        for node, owner in reversed(self.owners.items()):
            is_free = node not in self.homes and node.op not in PRODUCTS and (owner is None or owner.op == "call")
            is_free &= node.op != "reduce" or node not in shared  # it may share a stream's pass
            home = self.homes[node] = next(iter(places[node])) if is_free and len(places[node]) == 1 else owner
            for arg in node.operands if node.op not in PRODUCTS else ():
                places[arg].add(home)

    def partition(self) -> Partition:
        has_call = any(node.op == "call" for node in self.owners.products)  # a reduction may stay before its streams
        if has_call or len(self.owners.products) + bool(self.writes.get(None)) > 1:
            for node in self.owners:
                self.cuts[node] = self._cut(node)
        regions: list[Region] = []
        for home in reversed([None, *self.owners.products]):
            is_stream, writes = home is None or home.op == "call", self.writes[home]
            for each in self._streams(home, writes) if is_stream else [writes]:
                regions.append(Region(None if is_stream else home, tuple(each), self._reads(home, each)))
            if home is not None and is_stream:
                regions.append(Region(home, (), {}))
        return Partition(self._ordered(regions[::-1]), self.stored, tuple(self.unwritten))

    def _dtype(self, node: Node) -> torch.dtype:
        """That in which a value crosses. Eager rounds bfloat16 there too, but float16 could overflow."""
        owner = self.owners[node]
        if is_exact(node) or node.dtype != torch.bfloat16 or owner is None or owner.op != "matmul":
            return node.dtype if is_exact(node) else compute_dtype(node.dtype)
        is_statistic = node in self.owners.reduced and _SHORT * self._count(node) <= self._count(owner)
        return node.dtype if self.graph.may_round and not is_statistic and node.op != "reduce" else torch.float32

    def _count(self, node: Node) -> int:
        return math.prod(self.shapes[node])

    def _cut(self, node: Node) -> tuple[frozenset[Node], int]:
        """What must be stored for another region to have this value, and how many nodes that then computes."""
        if node.op in IN_MEMORY or node in self.stored or node.op == "call":
            return frozenset(), 0
        if node.op not in ("matmul", "reduce"):
            cuts = [self.cuts[arg] for arg in node.operands]
            nodes, work = frozenset[Node]().union(*(cut for cut, _ in cuts)), 1 + sum(work for _, work in cuts)
            saved = self._bytes([node]) - self._bytes(nodes)
            if self.are_few:  # or several values of one product's size might all be stored
                is_smaller = node.dtype.is_floating_point and 3 * self._bytes([node]) < 2 * self._bytes(nodes)
                return (frozenset([node]) if is_smaller else nodes), 0
            if work <= _RECOMPUTED and (
                saved > 0 or not nodes or (saved == 0 and (is_view(node) or node.op == "convert"))
            ):
                return nodes, work
        return frozenset([node]), 0

    def _bytes(self, nodes: Collection[Node]) -> int:
        return sum(self._count(node) * self._dtype(node).itemsize for node in nodes)

    def _reads(self, home: Node | None, writes: Sequence[Write]) -> dict[Node, Node]:
        reads = {}

        def is_read(node: Node) -> bool:
            if node.op in IN_MEMORY:
                reads[node] = node
            elif self.homes[node] is not home:
                if node not in self.stored and node in self.cuts[node][0]:
                    self.writes[self.homes[node]].append(write := Write(node, dtype=self._dtype(node)))
                    self.stored[node] = write.node
                if node in self.stored:
                    reads[node] = self.stored[node]
            return node in reads or node is home

        tensors_under((write.value for write in writes), stop=is_read)
        return reads

    def _streams(self, home: Node | None, writes: Sequence[Write]) -> list[list[Write]]:
        """Writes share a region if they share work, or a tensor that they read all of."""
        parents: dict[Node, Node] = {}

        def root(node: Node) -> Node:
            while parents.setdefault(node, node) is not node:
                parents[node] = node = parents[parents[node]]
            return node

        def is_outside(node: Node) -> bool:
            return node.op in IN_MEMORY or self.homes[node] is not home

        for node in tensors_under((write.value for write in writes), stop=is_outside):
            for arg in () if is_outside(node) else node.operands:
                if arg.rank and (not is_outside(arg) or node.op == "cat" or self._count(arg) >= self._count(node)):
                    parents[root(arg)] = root(node)
        streams = defaultdict(list)
        for write in writes:
            streams[root(write.value)].append(write)
        return list(streams.values())[::-1]

    def _ordered(self, regions: Sequence[Region]) -> tuple[Region, ...]:
        """A stream whose results others read waits until the first of them."""
        streams = (region for region in regions if region.product is None)
        writers = {write.node: each for each in streams for write in each.writes if write.node.op not in IN_MEMORY}

        def awaited(region: Region) -> list[Region]:
            operands = region.product.operands if region.product else ()
            stored = (self.stored.get(node) for operand in operands for node in view_chain(operand))
            return [writers[node] for node in (*stored, *region.reads.values()) if node in writers]

        waits = {id(region): awaited(region) for region in regions}
        deferred = {id(each) for streams in waits.values() for each in streams}
        order: dict[int, Region] = {}
        stack = [region for region in reversed(regions) if id(region) not in deferred]
        while stack:
            if first := [each for each in waits[id(stack[-1])] if id(each) not in order]:
                stack += first[::-1]
            else:
                order.setdefault(id(stack[-1]), stack.pop())
        return tuple(order.values())


def _joined(chains: Sequence[Sequence[Node]], shapes: Shapes) -> set[Node]:
    """The products whose rows are dealt out among several outputs, as the gradients of joined weights are."""
    ranges: dict[Node, list[tuple[int, int]]] = defaultdict(list)
    for source, *views in chains:
        dim, cuts = 0, []
        for node in views:
            cuts += [node] * (node.op != "permute")
            dim = node.attrs.index(dim) if node.op == "permute" and not cuts else dim
        is_run = len(cuts) == 1 and cuts[0].op == "slice" and cuts[0].attrs == (dim, 1)
        if source.op == "matmul":
            start, length = map(shapes.value, cuts[0].args[1:]) if is_run else (-1, 0)
            ranges[source].append((start, start + length))
    edges = {node: [edge for pair in sorted(pairs) for edge in pair] for node, pairs in ranges.items()}
    return {node for node, each in edges.items() if each[0] == 0 and each[1:-1:2] == each[2::2] and len(each) > 2}
