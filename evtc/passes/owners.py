"""The order of a graph's products, and the one that each value belongs to: the last that it waits for."""

from evtc.ir.graph import Graph
from evtc.ir.node import PRODUCTS, Node, tensors_under


class Owners(dict[Node, Node | None]):
    """Maps each tensor, in the graph's order, to its product. One that waits for none has None."""

    def __init__(self, graph: Graph) -> None:
        nodes = tensors_under(graph.outputs)
        awaited: set[Node] = set()
        for node in reversed(nodes):
            if node in awaited or node.op in PRODUCTS:
                awaited.update(node.args)
        times: dict[Node | None, tuple[int, int]] = {None: (-1, 0)}
        self.reduced: set[Node] = set()  # the values that wait for a reduction of their owner's
        for position, node in enumerate(nodes):
            operands = node.operands
            last = self[node] = max(map(self.__getitem__, operands), key=times.__getitem__, default=None)
            if node.op in PRODUCTS:
                # Each runs when it is needed. One that no other needs, such as a weight's gradient, runs as soon as it
                # can, so that its operands can be freed.
                self[node], times[node] = node, (position, 0) if node in awaited else (times[last][0], position)
            elif node.op == "reduce" or any(arg in self.reduced and self[arg] is last for arg in operands):
                self.reduced.add(node)
        self.products: list[Node] = sorted((node for node in times if node), key=times.__getitem__)
