"""The ragged product as a node. Its operands get their gradients from its own two forms."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import compress
from typing import Any

import torch

from evtc.compiler.builder import Builder, contiguous
from evtc.ir import build, operators, products
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype
from evtc.ir.operators import Operator, Place
from evtc.ir.products import as_multiplied
from evtc.ir.schedule import View
from evtc.ir.shapes import ROWS, Shape, Shapes
from evtc.ir.text import from_text, to_text
from evtc.lowering.ragged import SHARED, STACKED
from evtc.operators.ragged.group import GroupGraph, add_group, placement_of
from evtc.passes.autodiff import Names, differentiable, reached
from evtc.passes.backward import backward_graph, saved_outputs
from evtc.passes.saving import Saving, choose_saving
from evtc.passes.unslice import known_sizes

_ONES = 8  # rows of the operand that sums another's, so that its lines fill 16 bytes


def ragged(group: GroupGraph, operands: Sequence[Node], inputs: Mapping[Any, Node]) -> list[Node]:
    """A user's call, on `a`, `b` and `offs`. `inputs` has a node for each of the function's."""
    (a, b, offs), graph = operands, group.graph
    args = [a, b, *(inputs[x] for x in graph.inputs[2:]), offs, build.size(a, int(b.rank == 2))]
    return _results(replace(group, zeroed=len(group.results), checks=True), args)


def _call(group: GroupGraph, args: Sequence[Node], saving: Any = None) -> Node:
    body = {each.name: getattr(group, each.name) for each in fields(group)}
    body |= {"graph": to_text(group.graph), "may_round": group.graph.may_round, "saving": saving}
    return operators.call("ragged", json.dumps(body), args)


def _results(group: GroupGraph, args: Sequence[Node]) -> list[Node]:
    node = _call(group, args)
    return [operators.result(node, index) for index in range(len(group.results))]


class Ragged(Operator, kind="ragged"):
    """Its arguments are its group's inputs, `offs`, the length that `offs` cuts, and any tensors that it waits for.

    In training, the graph returns the function's results, what else is saved, and then the values that those hold.
    """

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self._graph = replace(from_text(body["graph"]), may_round=body["may_round"])
        graph = replace(self._graph, outputs=self._graph.outputs[: len(body["results"])])
        self.group = GroupGraph(graph, *(body[each.name] for each in fields(GroupGraph)[1:]))

    def _split(self, args: Sequence[Any]) -> tuple[dict[Node, Any], Any, Any]:
        inputs = self._graph.inputs
        return dict(zip(inputs, args, strict=False)), args[len(inputs)], args[len(inputs) + 1]

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        placed = zip(self.group.graph.outputs, self.group.results, strict=True)
        return [(node.dtype, node.rank + (placement == STACKED)) for node, placement in placed]

    def shapes(self, *args: Any) -> list[Shape]:
        whole, (groups,), total = self._split(args)
        return [spec.shape for spec in self.group.specs(whole, groups, total)]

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
        specs = group.specs({x: inputs[x].buffer.shape for x in graph.tensors}, offs.buffer.shape[0], total)
        used = {i: place if {0, 1}.isdisjoint(place.overwrites) else Place() for i, place in used.items()}
        outputs = [used[i].to or contiguous("value", specs[i].dtype, specs[i].shape) for i in order]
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
        proxy = build.tensor(Names(graph).new("accum"), products.ACCUMULATORS[graph.inputs[0].dtype], 2)
        shapes[proxy] = shapes[graph.inputs[0]][0], shapes[graph.inputs[1]][1]
        graph = graph.rewrite(lambda x: build.surrogate(x, proxy) if x is product else x)
        wanted = set(compress((proxy, *graph.inputs[2:]), (any(active[:2]), *active[2:])))
        return replace(graph, inputs=(*graph.inputs, proxy)), shapes, wanted

    def for_training(self, node: Node, active: Sequence[bool], shapes: Shapes, options: Any) -> Node:
        group = self.group
        opened, inner, wanted = self._opened(node, active, shapes)
        extra, values, inputs = choose_saving(opened, inner, wanted, options.recompute)
        graph = replace(group.graph, outputs=(*group.graph.outputs, *extra, *(value for value, _ in values)))
        results = [*group.results, *(placement_of(inner[x]) for x in extra)]
        saving = [position for _, position in values], [*map(graph.inputs.index, inputs)]
        return _call(replace(group, graph=graph, results=results), node.args, saving)

    def gradients(
        self, node: Node, given: Mapping[int, Node], active: Sequence[bool], shapes: Shapes
    ) -> list[Node | None]:
        group, (args, offs, total) = self.group, self._split(node.args)
        graph, inner, wanted = self._opened(node, active, shapes)
        (positions, inputs), count, proxy = self.body["saving"], group.zeroed, graph.inputs[-1]
        values = tuple(zip(self._graph.outputs[len(group.results) :], positions, strict=True))
        saving = Saving(self.group.graph.outputs[count:], values, tuple(graph.inputs[i] for i in inputs))
        backward = backward_graph(replace(graph, outputs=graph.outputs[:count]), inner, wanted, saving, sorted(given))
        sources = [
            *((as_multiplied(args[x]), group.placed[x]) for x in saving.inputs),
            *((operators.result(node, i), group.results[i]) for i in saved_outputs(saving)),
            *((given[i], group.results[i]) for i in sorted(given)),
        ]
        read = dict(zip(backward.graph.tensors, sources, strict=True))
        cut = as_multiplied(offs), build.known(shapes.value(total))

        found = dict(zip(backward.targets, backward.graph.outputs, strict=True))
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
        own_args = (args[x] if x.is_host else read[x][0] for x in epilogue.inputs)
        found = dict(zip(found, _results(own, [*own_args, *cut]), strict=True))

        if g is not None:
            g = read[g][0] if is_passed else found[proxy]
            if biases:
                ones = build.convert(build.expand(build.scalar(1.0, torch.float32), [cut[1], _ONES]), g.dtype)
                sums = build.slice_(_product(build.transpose(ones), g, cut, torch.float32), 1, 0, 1)
                found |= {x: build.reshape(sums, known_sizes((*shapes[offs], *inner[x]))) for x in biases}
            found |= compress(zip(graph.inputs, _of_operands(node.args[:2], g, cut, active[1]), strict=False), active)
        found |= {x: build.reshape(build.reduce("sum", found[x], [0]), known_sizes(inner[x])) for x in shared}
        return [*(build.convert(found[x], x.dtype) if x in found else None for x in args), None, None]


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


def _of_operands(operands: Sequence[Node], g: Node, cut: Sequence[Node], b_is_active: bool) -> tuple[Node, Node]:
    """That of `a` waits for the other, so that its zeroing does not come between the two products."""
    (a, b), turned = (build.convert(as_multiplied(x), g.dtype) for x in operands), build.transpose(g)
    is_turned = b.rank == 3 and any(x.op == "permute" for x in products.view_chain(b))
    # A weight that all groups share gets the sum of theirs, which is rounded only once.
    dtype = compute_dtype(g.dtype) if b.rank == 3 and operands[1].op == "expand" else g.dtype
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
    return _results(GroupGraph(graph, placements, [result], zeroed=1, is_plain=True), [a, b, *cut])[0]
