"""Cuts part of a graph out as a graph of its own, for an operator's body."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evtc.errors import Origin
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.passes.autodiff import Names


def outline(
    roots: Sequence[Node],
    accumulator: Node | None,
    seed: Node | None,
    is_read: Callable[[Node], bool],
    labels: Mapping[Node, str],
    origins: Mapping[Node, Origin],
) -> tuple[Graph, dict[Node, Node]]:
    """The graph of `roots`, and the node that each of its inputs stands for.

    It reads the accumulator, any input or number, and the tensors that `is_read` picks. `labels` name some of them.
    """

    def is_input(node: Node) -> bool:
        return node is accumulator or node.op in ("input", "number") or (not node.is_host and is_read(node))

    names, inputs = Names(Graph((), ())), {}
    new: dict[Any, Node] = {}
    for node in walk([accumulator, *roots] if accumulator else roots, stop=is_input):
        if not is_input(node):
            new[node] = node.with_args(new[arg] for arg in node.args)
            continue
        name = labels.get(node, node.attrs[0] if node.op == "input" else origins.get(node, Origin()).variable)
        new[node] = node if node.is_host else build.tensor(names.new(name or "value"), node.dtype, node.rank)
        inputs[new[node]] = node
    kept = {own: origins[node] for node, own in new.items() if node in origins and own not in inputs}
    return Graph(tuple(inputs), tuple(new[x] for x in roots), new.get(accumulator), new.get(seed), (), kept), inputs
