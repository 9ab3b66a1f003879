"""Adds the steps that compute nodes of a graph of matrices: at once, or a chunk of rows or classes at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.compiler.builder import Builder, contiguous
from evtc.compiler.scheduler import add_graph
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype, tensors_under
from evtc.ir.schedule import Launch, View
from evtc.ir.shapes import Shape, Shapes, resized
from evtc.lowering.ragged import SHARED, STACKED
from evtc.operators.ragged.group import GroupGraph, add_group
from evtc.passes import products
from evtc.passes.outline import outline
from evtc.passes.rowwise import M, N, widened
from evtc.passes.simplify import simplify

Outs = Mapping[Node, View | None]  # each node, and where it goes if that is not a new tensor


class Steps:
    """`views` has the nodes that are in memory, `sizes` what each stand-in is here, and `numbers` their formulas."""

    def __init__(self, builder: Builder, shapes: Shapes, sizes: Mapping[int, int], given: Mapping[Node, Any]) -> None:
        self.builder, self.shapes, self.sizes = builder, shapes, sizes
        self.views: dict[Node, View] = {node: x for node, x in given.items() if not node.is_host}
        self.numbers: dict[Node, Node] = {node: x for node, x in given.items() if node.is_host}
        self.settings = replace(
            builder.target.settings, has_library=True, is_listed=False, may_pass=False, may_join=False
        )

    def empty(self, name: str, dtype: torch.dtype, *shape: int) -> View:
        return self.builder.allocate(contiguous(name, dtype, shape))

    def like(self, node: Node, name: str = "value", dtype: torch.dtype | None = None) -> View:
        return self.empty(name, dtype or node.dtype, *(self.sizes.get(n, n) for n in self.shapes[node]))

    def library(self, op: str, *args: Any, **kwargs: Any) -> View:
        """One of ATen's ops, which writes to an argument. It gives `out`, or else the first."""
        self.builder.library(op, *args, **kwargs)
        return kwargs.get("out", args[0])

    def gather(self, x: View, index: View) -> View:
        """Rows."""
        out = self.empty(x.buffer.name, x.buffer.dtype, *index.buffer.shape[:1], *x.buffer.shape[1:])
        return self.library("index_select.out", x, 0, flat(index), out=out)

    def compute(self, outs: Outs, name: str = "") -> list[View]:
        """Later steps read these nodes from memory. An out may be a tensor that its node reads at the same elements.

        The kernels have the `name`, or else the call's.
        """
        places = [to or self.like(node) for node, to in outs.items()]
        if outs:
            graph, read = self._graph([build.convert(x, to.buffer.dtype) for x, to in zip(outs, places, strict=True)])
            inputs = {own: self.views[node] for own, node in read.items()}
            shapes = Shapes({node: view.buffer.shape for node, view in inputs.items()})
            settings = replace(self.settings, name=name or self.settings.name)
            add_graph(self.builder, graph, shapes, inputs, places, settings=settings, classes=self.sizes[N])
        self.views.update(zip(outs, places, strict=True))
        return places

    def one(self, node: Node, name: str) -> View:
        return self.views.get(node) or self.compute({node: self.like(node, name)}, name)[0]

    def ragged(self, outs: Mapping[Node, View], accumulator: Node, a: View, b: View, offs: View, name: str) -> None:
        """As `grouped_gemm`, but rows past the last group keep what they held. A view may have the groups in front."""
        graph, read = self._graph([build.convert(x, to.buffer.dtype) for x, to in outs.items()], accumulator)
        inputs, by_rows = {own: self.views[node] for own, node in read.items()}, len(b.buffer.shape) == 3

        def placement(node: Node, view: View) -> int:
            return (
                STACKED if len(view.buffer.shape) > node.rank else 0 if by_rows and M in self.shapes[node] else SHARED
            )

        placed = {own: placement(read[own], view) for own, view in inputs.items()}
        results = [0 if by_rows else STACKED] * len(outs)
        group = GroupGraph.of(graph, (a.buffer.dtype, b.buffer.dtype), by_rows, placed, results)
        inputs |= zip(group.graph.inputs, (a, b), strict=False)
        settings = replace(self.settings, name=name, options=replace(self.settings.options.plain, autotune=False))
        add_group(self.builder, group, inputs, offs, a.buffer.shape[not by_rows], [*outs.values()], (), settings)

    def _graph(self, roots: Sequence[Node], accumulator: Node | None = None) -> tuple[Graph, dict[Node, Node]]:
        """With the node that each of its tensors stands for."""
        labels = {node: view.buffer.name for node, view in self.views.items()}
        graph, sources = outline(roots, accumulator, None, self.views.__contains__, labels, {})
        read = {own: node for own, node in sources.items() if not own.is_host and node is not accumulator}

        def rule(old: Node, node: Node, new: Any) -> Node:
            if node.op == "known":
                return build.known(self.sizes[node.attrs[0]] * node.dtype(1))
            if node in read:  # which may be held in a wider dtype
                return build.convert(held[node], node.dtype)
            return self.numbers.get(node, node)

        held = {own: build.tensor(own.attrs[0], self.views[x].buffer.dtype, own.rank) for own, x in read.items()}
        inputs = (*([graph.accumulator] if graph.accumulator else []), *held.values())
        # A logit must be the same number wherever its row's peak is subtracted from it.
        graph = replace(simplify(graph.transform(rule)), inputs=inputs, may_round=False)
        return graph, {held[own]: node for own, node in read.items()}

    def loop(
        self, axis: int, size: int, outs: Mapping[Node, View], prepare: Callable[["Steps"], None] | None = None
    ) -> None:
        """`compute`, for `size` of an axis at a time. A node that lacks the axis is the sum over the chunks.

        `prepare` adds a chunk's first steps. Chunks that are alike are planned once.
        """
        total, planned = self.sizes[axis], {}
        turned = {i for i, to in enumerate(outs.values()) if lies_by_columns(to)}
        roots = simplify(products.orient(Graph((), tuple(outs)), turned)).outputs
        sums = {
            node: to if to.buffer.dtype == compute_dtype(node.dtype) else self._wider(to)
            for node, to in outs.items()
            if axis not in self.shapes[node] and size < total
        }
        start = 0
        while not start or start < total:
            count, is_last = min(size, total - start), start + size >= total
            places = {node: to if is_last else sums.get(node, to) for node, to in outs.items()}
            pairs = [*self.views.items(), *places.items(), *(sums.items() if start else ())]
            given = [cut(view, self.shapes[node], axis, start, count) for node, view in pairs]
            key = count, *((view.buffer.dtype, view.buffer.aligned) for view in given)
            if key not in planned:
                builder = planned[key] = Builder(self.builder.target, [view.buffer for view in given])
                own = iter(builder.given)
                chunk = Steps(builder, self.shapes, {**self.sizes, axis: count}, self.numbers)
                chunk.views = {node: next(own) for node in self.views}
                places, earlier = ({node: next(own) for node in each} for each in (outs, sums if start else ()))
                chunk._chunk(dict(zip(outs, roots, strict=True)), places, earlier, prepare)
            self._repeat(planned[key], given)
            start += max(size, 1)
        self.views.update(outs)

    def _wider(self, to: View) -> View:
        return self.builder.allocate(
            replace(to.buffer, name=f"sum_{to.buffer.name}", dtype=compute_dtype(to.buffer.dtype))
        )

    def _chunk(
        self, roots: Mapping[Node, Node], places: Mapping[Node, View], earlier: Mapping[Node, View], prepare: Any
    ) -> None:
        outs: dict[Node, View] = {}
        copies = []
        for index, (node, root) in enumerate(roots.items()):
            if node in earlier:
                total = self.read(f"sum{index}", earlier[node], self.shapes[node])
                root = build.pointwise("add", widened(root), total)
            if root in outs:
                copies.append((outs[root], places[node]))
            else:
                outs[root] = places[node]
        if prepare is not None:
            prepare(self)
        self.compute(outs)
        for source, to in copies:
            self.builder.copy(source, to)

    def read(self, name: str, view: View, shape: Shape) -> Node:
        """A node for a tensor that is in memory."""
        node = build.tensor(f"<{name} {shape}>", view.buffer.dtype, len(shape))
        self.shapes[node], self.views[node] = shape, view
        return node

    def _repeat(self, planned: Builder, given: Sequence[View]) -> None:
        """Another builder's steps, on these views in the place of the tensors that it was given."""
        slots = [*given, *map(self.builder.allocate, planned.slots[len(given) :])]

        def moved(x: Any) -> Any:
            return View(slots[x.slot].slot, x.buffer, slots[x.slot].offset + x.offset) if isinstance(x, View) else x

        for step in planned.steps:
            keywords: Any = (
                {} if isinstance(step, Launch) else {"kwargs": {key: moved(x) for key, x in step.kwargs.items()}}
            )
            self.builder.steps.append(replace(step, args=tuple(map(moved, step.args)), **keywords))

    def unknown(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes that computing these would take."""
        return [node for node in tensors_under(roots, stop=self.views.__contains__) if node not in self.views]


def cut(view: View, shape: Shape, axis: int, start: int, count: int) -> View:
    """A range of the dimension that `shape`, in stand-ins, has `axis` for."""
    if axis not in shape:
        return view
    dim = shape.index(axis)
    return view.laid_out(
        resized(view.buffer.shape, [dim], count), view.buffer.strides, start * view.buffer.strides[dim]
    )


def flat(column: View) -> View:
    return column.laid_out(column.buffer.shape[:1], column.buffer.strides[:1])


def lies_by_columns(view: View) -> bool:
    return [stride == 1 for stride in view.buffer.strides] == [True, False]
