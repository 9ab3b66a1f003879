"""A function as a graph of nodes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from evtc.errors import Origin
from evtc.ir.node import Node, tensors_under, walk


@dataclass(frozen=True)
class Graph:
    """Two graphs are equal when they compute the same outputs from the same inputs, whatever their names."""

    inputs: tuple[Node, ...]  # `input` and `number` nodes, the unused ones too
    outputs: tuple[Node, ...]
    accumulator: Node | None = None  # the input that a GEMM gives
    seed: Node | None = None  # the input that `random` nodes read: two int64, drawn afresh for each call
    output_names: tuple[str, ...] = field(default=(), compare=False)
    origins: Mapping[Node, Origin] = field(default_factory=dict, compare=False)
    may_round: bool = True  # whether eager rounds each 16-bit node, so that a later kernel may read it rounded

    @cached_property
    def tensors(self) -> tuple[Node, ...]:
        """The inputs that are tensors, in order."""
        return tuple(node for node in self.inputs if not node.is_host)

    def nodes(self) -> Iterator[Node]:
        """Each after its arguments."""
        return iter(self._order)

    @cached_property
    def _order(self) -> list[Node]:
        return list(walk(self.outputs))

    def count(self, op: str) -> int:
        return sum(node.op == op for node in self._order)

    def users(self) -> dict[Node, list[Node | None]]:
        """What reads each tensor's values, once for each time that it does. None stands for being an output."""
        users: dict[Node, list[Node | None]] = {node: [] for node in tensors_under(self.outputs)}
        for node in users:
            for arg in node.operands:
                users[arg].append(node)
        for node in self.outputs:
            users[node].append(None)
        return users

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """Apply `rule` to every node, arguments first. A replacement inherits the origin of what it replaces."""
        return self.transform(lambda old, node, new: rule(node))

    def transform(self, rule: Callable[[Node, Node, Mapping[Node, Node]], Node]) -> "Graph":
        """As `rewrite`, for a rule that is given a node, that node on new arguments, and what earlier ones became."""
        new: dict[Node, Node] = {}
        origins: dict[Node, Origin] = {}
        for node in self.nodes():
            args = tuple([new[arg] for arg in node.args])
            new[node] = rule(node, node if args == node.args else node.with_args(args), new)
            if node in self.origins:
                origins.setdefault(new[node], self.origins[node])
        return replace(self, outputs=tuple(new[node] for node in self.outputs), origins=origins)
