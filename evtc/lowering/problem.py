"""What is fixed while one call is lowered: the graph, its shapes and its buffers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import ROWS, Shape, Shapes
from evtc.ir.stage import Buffer, Product
from evtc.lowering.accumulator import Accumulator


class Problem:
    """Here the graph's accumulator is a reshape of one more node, `product`, which has the product's own shape."""

    def __init__(
        self,
        graph: Graph,
        product: Product | None,
        inputs: Mapping[Node, Buffer],
        outputs: Sequence[Buffer],
    ) -> None:
        self.graph, self.inputs = graph, inputs
        self.outputs = [(node, to) for node, to in zip(graph.outputs, outputs, strict=True) if math.prod(to.shape)]
        self.shapes = Shapes({node: buffer.shape for node, buffer in inputs.items()})
        self.accumulator: Accumulator | None = None
        self.product: Node | None = None
        order = [node for node in walk(graph.outputs, stop=lambda node: node.is_host) if not node.is_host]
        if product is not None and graph.accumulator is not None:
            self.accumulator = Accumulator(product, graph.accumulator.dtype)
            shape = self.accumulator.buffer.shape
            self.product = Node("product", (), (), graph.accumulator.dtype, len(shape))
            self.shapes[self.product] = shape
            self.shapes[graph.accumulator] = _squeezed(shape, graph.accumulator.rank)
            order.insert(0, self.product)
        self.position = {node: position for position, node in enumerate(order)}
        self._edges: dict[Node, list[int]] = {}
        self.after_product: set[Node] = set()
        for node in order:
            if node is self.product or not self.after_product.isdisjoint(self.operands(node)):
                self.after_product.add(node)

    def operands(self, node: Node) -> list[Node]:
        """The tensors whose values a node reads."""
        if node is self.graph.accumulator and self.product is not None:
            return [self.product]
        return [arg for arg in node.args if not arg.is_host]

    def is_reshape(self, node: Node) -> bool:
        return node.op == "reshape" or (node is self.graph.accumulator and self.product is not None)

    def reduces_group(self, reduction: Node) -> bool:
        return [self.shapes[reduction.args[0]][dim] for dim in reduction.attrs[1:]] == [ROWS]

    def edges(self, cat: Node) -> list[int]:
        """Where each of its operands starts, and where the last ends."""
        if cat not in self._edges:
            self._edges[cat] = list(accumulate((self.shapes[arg][cat.attrs[0]] for arg in cat.args), initial=0))
        return self._edges[cat]

    def name(self, node: Node) -> str:
        """A name for a temporary that holds this node."""
        origin = self.graph.origins.get(node)
        return (origin and origin.variable) or (node.attrs[0] if node.op == "reduce" else "value")

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all whose values they need."""
        found = set(nodes)
        for node in reversed(self.position):
            if node in found:
                found.update(self.operands(node))
        return found


def _squeezed(shape: Shape, rank: int) -> Shape:
    """The product's shape without the 1 that each vector operand gave it."""
    *batch, m, n = shape
    return (*batch, *[(m, n), (m * n,), ()][len(shape) - rank])
