"""The ragged product as a node. Its operands get their gradients from its own two forms."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import compress
from typing import Any

import torch

from evtc.compiler.builder import Builder, contiguous
from evtc.compiler.scheduler import is_rough
from evtc.frontend import TensorSpec
from evtc.ir import build, operators, products
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype, tensors_under, walk
from evtc.ir.operators import Operator, Place
from evtc.ir.products import as_multiplied
from evtc.ir.schedule import View
from evtc.ir.shapes import ROWS, Shape, Shapes
from evtc.ir.stage import Buffer
from evtc.ir.text import from_text
from evtc.lowering.ragged import SHARED, STACKED
from evtc.operators.indexing.index_add import as_reduction
from evtc.operators.indexing.steps import on_device
from evtc.operators.ragged import rewrites
from evtc.operators.ragged.calls import Call
from evtc.operators.ragged.group import Gathered, GroupGraph, add_group, placement_of
from evtc.passes.autodiff import Names, differentiable, reached
from evtc.passes.backward import backward_graph, saved_outputs
from evtc.passes.saving import Saving, choose_saving
from evtc.passes.unslice import known_sizes

_ONES = 8  # rows of the operand that sums another's, so that its lines fill 16 bytes


def ragged(group: GroupGraph, operands: Sequence[Node], inputs: Mapping[Any, Node]) -> list[Node]:
    """A user's call, on `a`, `b` and `offs`. `inputs` has a node for each of the function's."""
    (a, b, offs), graph = operands, group.graph
    args = {**inputs, graph.inputs[0]: a, graph.inputs[1]: b}
    cut = offs, build.size(a, int(b.rank == 2))
    return Call(replace(group, zeroed=len(group.results), checks=True), args, cut).results()


class Ragged(Operator, kind="ragged"):
    """Its arguments are its group's inputs, `offs`, the length that `offs` cuts, the index of each gathered operand,
    and any tensors that it waits for.

    In training, the graph returns the function's results, what else is saved, and then the values that those hold.
    """

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self._graph = replace(from_text(body["graph"]), may_round=body["may_round"])
        graph = replace(self._graph, outputs=self._graph.outputs[: len(body["results"])])
        self.group = GroupGraph(graph, *(body[each.name] for each in fields(GroupGraph)[1:]))

    @staticmethod
    def rewrite(graph: Graph, shapes: Shapes, moves_roundings: bool) -> Graph:
        return rewrites.move_factors(graph, shapes) if moves_roundings else graph

    @staticmethod
    def rewrite_backward(graph: Graph) -> Graph:
        return rewrites.join_epilogues(graph)

    @staticmethod
    def rewrite_last(graph: Graph, shapes: Shapes) -> Graph:
        return rewrites.gather_operands(graph, shapes)

    def _split(self, args: Sequence[Any]) -> tuple[dict[Node, Any], Any, Any]:
        inputs = self._graph.inputs
        return dict(zip(inputs, args, strict=False)), args[len(inputs)], args[len(inputs) + 1]

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        placed = zip(self.group.graph.outputs, self.group.results, strict=True)
        return [(node.dtype, node.rank + (placement == STACKED)) for node, placement in placed]

    def shapes(self, *args: Any) -> list[Shape]:
        whole, (groups,), total = self._split(args)
        return [spec.shape for spec in self._specs(whole, groups, total)]

    def _specs(self, whole: dict[Node, Shape], groups: int, total: int) -> list[TensorSpec]:
        for position in self.group.gathered:
            x = self._graph.inputs[position]
            whole[x] = (total, whole[x][1])[:: -1 if self.group.is_turned(position) else 1]
        return self.group.specs(whole, groups, total)

    def depends(self, result: int) -> list[int]:
        return self._depends[result]

    @functools.cached_property
    def _depends(self) -> list[list[int]]:
        graph = self.group.graph
        active = differentiable(graph, graph.tensors)
        found = (reached([node], active) for node in graph.outputs)
        return [[i for i, node in enumerate(graph.inputs) if node in each] for each in found]

    def schedule(
        self, builder: Builder, node: Node, views: Sequence[Any], used: Mapping[int, Place]
    ) -> dict[int, View]:
        group, (inputs, offs, total), order = self.group, self._split(views), sorted(used)
        graph, total = group.graph, Shapes({}).value(total)
        specs = self._specs({x: inputs[x].buffer.shape for x in graph.tensors}, offs.buffer.shape[0], total)
        for position, index in zip(group.gathered, views[len(inputs) + 2 :], strict=False):
            x = graph.inputs[position]
            inputs[x] = Gathered(on_device(builder, inputs[x]), on_device(builder, index), group.is_turned(position))
        used = {i: place if {0, 1}.isdisjoint(place.overwrites) else Place() for i, place in used.items()}
        outputs = [used[i].to or _temporary(specs[i], graph.outputs[i]) for i in order]
        if group.is_plain and group.results[0] == STACKED:
            to = outputs[0] if isinstance(outputs[0], View) else builder.allocate(outputs[0])
            outputs, (a, b) = [to], graph.inputs
            if to.buffer.strides[2] != 1:  # its transpose is the product that lies by rows
                turned = {a: inputs[b].permuted((1, 0)), b: inputs[a].permuted((1, 0))}
                add_group(builder, group, turned, offs, total, [to.permuted((0, 2, 1))])
                return {0: to}
        group = replace(
            group,
            graph=replace(graph, outputs=tuple(graph.outputs[i] for i in order)),
            results=[group.results[i] for i in order],
            zeroed=sum(i < group.zeroed for i in order),
        )
        aliases = [(n, graph.inputs[arg]) for n, i in enumerate(order) for arg in used[i].overwrites]
        return dict(zip(order, add_group(builder, group, inputs, offs, total, outputs, aliases), strict=True))

    def _opened(self, node: Node, active: Sequence[bool], outer: Shapes) -> tuple[Graph, Shapes, set[Node]]:
        """The graph with one more input, the last, that gets the accumulator's gradient; its shapes; what is wanted."""
        graph, product = self.group.graph, self.group.product
        whole, (groups,), total = self._split([*map(outer.value, node.args)])
        shapes = self.group.shapes(whole, groups, total)
        dtype = product.dtype if product else products.ACCUMULATORS[graph.inputs[0].dtype]
        proxy = build.tensor(Names(graph).new("accum"), dtype, 2)
        if product is not None:
            products.check_gradient(product, set(compress(graph.inputs, active)))
        shapes[proxy] = shapes[graph.inputs[0]][0], shapes[graph.inputs[1]][1]
        graph = graph.rewrite(lambda x: build.surrogate(x, proxy) if x is product else x)
        wanted = set(compress((proxy, *graph.inputs[2:]), (any(active[:2]), *active[2:])))
        return replace(graph, inputs=(*graph.inputs, proxy)), shapes, wanted

    def for_training(self, node: Node, active: Sequence[bool], shapes: Shapes, options: Any) -> Node:
        group = self.group
        opened, inner, wanted = self._opened(node, active, shapes)
        recompute = group.recomputes if options.recompute is None else options.recompute
        extra, values, inputs = choose_saving(opened, inner, wanted, recompute)
        graph = replace(group.graph, outputs=(*group.graph.outputs, *extra, *(value for value, _ in values)))
        results = [*group.results, *(placement_of(inner[x]) for x in extra)]
        saving = [position for _, position in values], [*map(graph.inputs.index, inputs)]
        return Call.of(node)._replace(group=replace(group, graph=graph, results=results)).node(saving)

    def recomputed(self, node: Node, index: int, shapes: Shapes) -> Node | None:
        """A result with rows, from what the call saves anyway, if that takes no product."""
        (group, args, (offs, total, *_)), positions = Call.of(node), (self.body["saving"] or [[]])[0]
        if index in positions or group.results[index] != 0:
            return None
        whole, (groups,), rows = self._split([*map(shapes.value, node.args)])
        inner, names = group.shapes(whole, groups, rows), Names(group.graph)
        read = {x: (_read_again(outer, shapes), group.placed.get(x)) for x, outer in args.items()}
        new: dict[Node, Node] = {}
        for value, position in zip(self._graph.outputs[len(group.results) :], positions, strict=True):
            if (source := group.graph.outputs[position]) is build.convert(value, source.dtype):  # and so not clamped
                own = build.tensor(names.new("saved"), source.dtype, source.rank)
                read[own] = operators.result(node, position), group.results[position]
                new[value] = build.convert(own, value.dtype)
        for x in walk([root := group.graph.outputs[index]], stop=lambda x: x in new or x.op == "size"):
            if x not in new:
                new[x] = build.known(inner.value(x)) if x.op == "size" else x.with_args(map(new.__getitem__, x.args))
        graph = _trimmed(replace(group.graph, inputs=tuple(read), outputs=(new[root],)))
        if graph.count("matmul") or args.keys() >= {*graph.inputs}:
            return None
        again = GroupGraph(graph, [read[x][1] for x in graph.tensors], [0])  # type: ignore[misc]
        cut = as_multiplied(offs), build.known(shapes.value(total))
        return Call(again, {x: read[x][0] for x in graph.inputs}, cut).results()[0]

    def gradients(
        self, node: Node, given: Mapping[int, Node], active: Sequence[bool], shapes: Shapes
    ) -> list[Node | None]:
        group, (args, offs, total) = self.group, self._split(node.args)
        graph, inner, wanted = self._opened(node, active, shapes)
        (positions, inputs), count, proxy = self.body["saving"], group.zeroed, graph.inputs[-1]
        values = tuple(zip(self._graph.outputs[len(group.results) :], positions, strict=True))
        saving = Saving(self.group.graph.outputs[count:], values, tuple(graph.inputs[i] for i in inputs))
        backward = backward_graph(replace(graph, outputs=graph.outputs[:count]), inner, wanted, saving, sorted(given))
        operands = {x: _operand(args[x], offs, shapes) for x in graph.inputs[:2]}
        sources = [
            *((operands.get(x) or _read_again(args[x], shapes), group.placed[x]) for x in saving.inputs),
            *((operators.result(node, i), group.results[i]) for i in saved_outputs(saving)),
            *((given[i], group.results[i]) for i in sorted(given)),
        ]
        read = dict(zip(backward.graph.tensors, sources, strict=True))
        cut = as_multiplied(offs), build.known(shapes.value(total))

        found = dict(zip(backward.targets, backward.graph.rewrite(as_reduction).outputs, strict=True))
        g = found.pop(proxy, None)
        biases = [x for x, y in found.items() if g and inner[proxy][0] == ROWS and _is_row_sum(y, g)]
        shared = [x for x in found if group.placed[x] == SHARED]  # whose sum over groups is rounded only once
        found = {
            x: build.convert(y, compute_dtype(y.dtype)) if x in shared else y
            for x, y in found.items()
            if x not in biases
        }
        # The accumulator's gradient comes last, since only kernels read it, and none reads past the last group.
        zeroed, is_passed = len(found), g in backward.graph.tensors[-len(given) :]
        found |= {proxy: g} if g and not is_passed else {}
        epilogue = _trimmed(replace(backward.graph, outputs=tuple(found.values())))
        own = GroupGraph(
            epilogue, [read[x][1] for x in epilogue.tensors], [placement_of(inner[x]) for x in found], zeroed
        )
        own_args = {x: args[x] if x.is_host else read[x][0] for x in epilogue.inputs}
        found = dict(zip(found, Call(own, own_args, cut).results(), strict=True))

        if g is not None:
            g = read[g][0] if is_passed else found[proxy]
            if biases:
                ones = build.convert(build.expand(build.scalar(1.0, torch.float32), [cut[1], _ONES]), g.dtype)
                sums = build.slice_(_product(build.transpose(ones), g, cut, torch.float32), 1, 0, 1)
                found |= {x: build.reshape(sums, known_sizes((*shapes[offs], *inner[x]))) for x in biases}
            shares = _of_operands([*operands.values()], g, cut, active[1], node.args[1].op == "expand")
            found |= compress(zip(operands, shares, strict=True), active)
        found |= {x: build.reshape(build.reduce("sum", found[x], [0]), known_sizes(inner[x])) for x in shared}
        return [*(build.convert(found[x], x.dtype) if x in found else None for x in args), None, None]


def _temporary(spec: TensorSpec, value: Node) -> Buffer:
    return replace(contiguous("value", spec.dtype, spec.shape), approximate=is_rough(tensors_under([value])))


def _operand(x: Node, offs: Node, shapes: Shapes) -> Node:
    """As the backward reads it. An activation between two calls is not saved beside what it is made from."""
    maker = operators.operator_of(x.args[0]) if x.op == "result" else None
    is_made = isinstance(maker, Ragged) and Call.of(x.args[0]).offs is offs
    return (is_made and maker.recomputed(x.args[0], x.attrs[0], shapes)) or _read_again(x, shapes)  # type: ignore[union-attr]


def _read_again(x: Node, shapes: Shapes) -> Node:
    """Gathered rows are gathered again, unless their table is the larger and would have to be saved for that."""
    if x.is_host:
        return x
    if x.op == "take" and shapes[x.args[1]][-1] == 1:
        table, index = x.args[:2]
        if products.view_chain(table)[0].op == "input" or math.prod(shapes[table]) <= math.prod(shapes[x]):
            return build.take(as_multiplied(table), as_multiplied(index))
    return as_multiplied(x)


def _trimmed(graph: Graph) -> Graph:
    used = set(graph.nodes())
    inputs = tuple(node for node in graph.inputs if node in used)
    return replace(graph, inputs=inputs, seed=graph.seed if graph.seed in used else None)


def _is_row_sum(node: Node, g: Node) -> bool:
    """Whether it is the sum of the rows of `g`, the accumulator's gradient, as a bias's gradient is.

    A product with ones finds that far sooner than a kernel that walks down each group, and in 16 bits it is exact.
    """
    while node.op == "reshape" or (node.op in ("convert", "cast") and node.dtype.itemsize >= 2):
        node = node.args[0]
    return g.dtype.itemsize == 2 and node is build.reduce("sum", g, [0])


def _of_operands(
    operands: Sequence[Node], g: Node, cut: Sequence[Node], b_is_active: bool, b_is_shared: bool
) -> tuple[Node, Node]:
    """That of `a` waits for the other, so that its zeroing does not come between the two products."""
    (a, b), turned = (build.convert(x, g.dtype) for x in operands), build.transpose(g)
    is_turned = b.rank == 3 and any(x.op == "permute" for x in products.view_chain(b))
    # A weight that all groups share gets the sum of theirs, which is rounded only once.
    dtype = compute_dtype(g.dtype) if b.rank == 3 and b_is_shared else g.dtype
    of_b = (
        build.transpose(_product(turned, a, cut, dtype)) if is_turned else _product(build.transpose(a), g, cut, dtype)
    )
    cut = [*cut, *products.view_chain(of_b)[:1] * b_is_active]
    return _product(g, build.transpose(b), cut) if b.rank == 3 else build.transpose(_product(b, turned, cut)), of_b


def _product(a: Node, b: Node, cut: Sequence[Node], dtype: torch.dtype | None = None) -> Node:
    """With no epilogue. `cut` are the call's arguments from `offs` on."""
    left, right = build.tensor("a", a.dtype, 2), build.tensor("b", b.dtype, 2)
    graph = Graph((left, right), (build.convert(products.multiply(left, [right]), dtype or a.dtype),))
    placements, result = ([0, STACKED], 0) if b.rank == 3 else ([SHARED, SHARED], STACKED)
    group = GroupGraph(graph, placements, [result], zeroed=1, is_plain=True)
    return Call(group, {left: a, right: b}, cut).results()[0]
