"""Products in a ragged call's function. Each becomes a product of the outer graph, so that a group has at most one.

One of a group's rows is a ragged call with its own epilogue. One that sums over them is a call of ragged K. Any other
is dense, with the groups as its batch if they differ.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evtc.errors import EpilogueError
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, tensors_under
from evtc.ir.products import Summand, matmul, transposed
from evtc.ir.shapes import ROWS, Shapes
from evtc.lowering.ragged import SHARED, STACKED
from evtc.operators.ragged.group import GroupGraph, placement_of
from evtc.operators.ragged.operator import ragged
from evtc.passes.outline import outline


def ragged_calls(group: GroupGraph, operands: Sequence[Node], inputs: Mapping[Any, Node], shapes: Shapes) -> list[Node]:
    """As `ragged`, for a function with any products. `shapes` are the outer graph's."""
    (a, b, offs), graph = operands, group.graph
    given = {**inputs, graph.inputs[0]: a, graph.inputs[1]: b}
    whole = {node: shapes[given[node]] for node in graph.tensors}
    own = group.shapes(whole, shapes[offs][0], shapes[a][b.rank == 2])  # it refuses a marked tensor of the wrong length
    if all(node.args == graph.inputs[:2] for node in graph.nodes() if node.op == "matmul"):
        return ragged(group, operands, given)
    return _Splitter(group, operands, given, own).outputs()


class _Whole(NamedTuple):
    """A value of every group, as one tensor of the outer graph."""

    node: Node
    placement: int


class _Splitter:
    def __init__(self, group: GroupGraph, operands: Sequence[Node], given: Mapping[Node, Node], shapes: Shapes) -> None:
        self.operands, self.shapes, self.main = operands, shapes, group.graph.inputs[:2]
        self.graph = _with_plain_sizes(group.graph.rewrite(self._normalised))
        self.stored = {node: _Whole(given[node], placement) for node, placement in group.placed.items()}
        self.outer: dict[Node, Node] = {}  # it has the right shape, and the right values unless the node is `varying`
        self.varying = {node for node, placement in group.placed.items() if placement != SHARED} | {*self.main}
        for node in self.graph.nodes():
            if node in self.stored and self.stored[node].placement != SHARED:
                self.outer[node] = _one_group(*self.stored[node])
            else:
                self.outer[node] = given.get(node) or node.with_args(self.outer[arg] for arg in node.args)
            if not node.is_host and (
                node.op in ("random", "bound") or self._has_rows(node) or not self.varying.isdisjoint(node.operands)
            ):
                self.varying.add(node)

    def _has_rows(self, node: Node) -> bool:
        return placement_of(self.shapes[node]) >= 0

    def _normalised(self, node: Node) -> Node:
        """A product has one part, and any rows of a group in its result are its own rows."""
        if node.op != "matmul":
            return node
        if len(node.args) > 2:
            node = _product(node.args[0], build.cat(node.args[1:], node.args[1].rank - 1))
        return build.transpose(transposed(node)) if node.rank == 2 and placement_of(self.shapes[node]) == 1 else node

    def outputs(self) -> list[Node]:
        products, needed = self._regions()
        for product in products:
            self._multiply(product, needed[product])
        found = {x: self.stored[x].node for x in self.graph.outputs if x in self.stored and x.op != "input"}
        if rest := [x for x in dict.fromkeys(self.graph.outputs) if x not in found]:
            found |= zip(rest, self._call(rest, None, self.operands[:2]), strict=True)
        return [found[x] for x in self.graph.outputs]

    def _regions(self) -> tuple[list[Node], dict[Node | None, dict[Node, None]]]:
        """The products in order, and what each must store of the values that wait for it last.

        The call's own comes as late as it can, so that it keeps its epilogue.
        """
        nodes, late = tensors_under(self.graph.outputs), set[Node]()
        for node in nodes:
            if (node.op, node.args) == ("matmul", self.main) or not late.isdisjoint(node.operands):
                late.add(node)
        products = sorted((x for x in nodes if x.op == "matmul" and x in self.varying), key=late.__contains__)
        times = {product: time for time, product in enumerate([None, *products])}
        owners: dict[Node, Node | None] = {}
        needed: dict[Node | None, dict[Node, None]] = defaultdict(dict)
        for node in nodes:
            last = max((owners[arg] for arg in node.operands), key=times.__getitem__, default=None)
            owners[node] = node if node in times else last
            for arg in (arg for arg in node.operands if owners[arg] is not owners[node]):
                needed[owners[arg]][arg.args[0] if arg.op == "permute" else arg] = None
        for node in self.graph.outputs:
            needed[owners[node]][node] = None
        return products, needed

    def _multiply(self, product: Node, needed: Mapping[Node, None]) -> None:
        a, b = product.args
        if product.rank > 2 and (self._has_rows(a) or self._has_rows(b)):
            raise EpilogueError(
                "a product with a ragged group's rows cannot have batch dimensions",
                self.graph.origins.get(product),
                "Multiply one matrix at a time, as in torch.stack([h @ w for h in x.unbind(1)], 1).",
            )
        if product.args == self.main:
            self._store([*needed], product, self.operands[:2])
        elif self._has_rows(product):
            (left, _), (right, placement) = self._whole(a), self._whole(b)
            if placement == SHARED:
                right = build.expand(right, [build.size(self.operands[2], 0), *build.sizes(right)])
            self._store([*needed], product, [left, right])
        elif self._has_rows(a):
            self._store([product], product, [self._whole(a).node, self._whole(b).node])
        else:
            batched = (_batched(*self._whole(x), product.rank) for x in (a, b))
            self.stored[product] = _Whole(_product(*batched), STACKED)

    def _whole(self, node: Node) -> _Whole:
        if node not in self.varying:
            return _Whole(self.outer[node], SHARED)
        if node not in self.stored and node.op == "permute":
            (x, placement), order = self._whole(node.args[0]), node.attrs
            order = (0, *(dim + 1 for dim in order)) if placement == STACKED else order
            return _Whole(build.permute(x, order), placement_of(self.shapes[node]))
        if node not in self.stored:
            self._store([node], None, self.operands[:2])
        return self.stored[node]

    def _store(self, values: Sequence[Node], product: Node | None, operands: Sequence[Node]) -> None:
        for value, result in zip(values, self._call(values, product, operands), strict=True):
            self.stored[value] = _Whole(result, placement_of(self.shapes[value]))

    def _call(self, values: Sequence[Node], product: Node | None, operands: Sequence[Node]) -> list[Node]:
        """With no `product`, the operands only say what the groups divide."""
        graph, (a, b) = self.graph, operands
        graph, inputs = outline(
            values, product, graph.seed, lambda x: x in self.stored or x.op == "matmul", {}, graph.origins
        )
        tensors = [own for own in graph.tensors if own is not graph.accumulator]
        read = {own: self.stored.get(inputs[own]) or self._whole(inputs[own]) for own in tensors}
        placed, results = {own: x.placement for own, x in read.items()}, [placement_of(self.shapes[x]) for x in values]
        given = {own: self.outer[x] for own, x in inputs.items()} | {own: x.node for own, x in read.items()}
        return ragged(
            GroupGraph.of(graph, (a.dtype, b.dtype), b.rank == 3, placed, results), [a, b, self.operands[2]], given
        )


def _product(a: Node, b: Node) -> Node:
    return matmul([Summand(a, (b,))])


def _batched(x: Node, placement: int, rank: int) -> Node:
    """An operand whose groups, if it has them, come before `rank` dimensions."""
    groups, *sizes = build.sizes(x)
    return (
        build.reshape(x, [groups, *[1] * (rank - len(sizes)), *sizes]) if placement == STACKED and x.rank <= rank else x
    )


def _one_group(x: Node, placement: int) -> Node:
    """Something of one group's shape, from the tensor of all."""
    sizes: list[Node | int] = [ROWS if dim == placement else n for dim, n in enumerate(build.sizes(x))]
    return build.expand(build.scalar(0, x.dtype), sizes[placement == STACKED :])


def _with_plain_sizes(graph: Graph) -> Graph:
    """With each size taken from something that has the same shape and no product, which any group may then hold."""
    plain: dict[Node, Node] = {}

    def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
        plain[old] = old.with_args(plain[arg] for arg in old.args)
        if old.op == "matmul":
            a, b = (build.convert(plain[arg], old.dtype) for arg in old.args)
            plain[old] = build.pointwise(
                "add", build.reduce("sum", a, [a.rank - 1]), build.reduce("sum", b, [b.rank - 2])
            )
        return plain[old] if old.op == "size" else node

    return graph.transform(rule)
