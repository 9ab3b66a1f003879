"""A function as a graph of nodes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from evtc.errors import Origin
from evtc.ir.node import Node, walk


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

    def nodes(self) -> Iterator[Node]:
        return walk(self.outputs)

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """Apply `rule` to every node, arguments first. A replacement inherits the origin of what it replaces."""
        new: dict[Node, Node] = {}
        origins: dict[Node, Origin] = {}
        for node in self.nodes():
            new[node] = rule(node.with_args(new[arg] for arg in node.args))
            if node in self.origins:
                origins.setdefault(new[node], self.origins[node])
        return replace(self, outputs=tuple(new[node] for node in self.outputs), origins=origins)
