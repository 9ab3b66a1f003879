"""Products that are not dense, and steps that sort. Each is a `call` node, with several results.

A call's attrs are its kind and its body, which is JSON: whatever else it depends on, such as a score modifier's graph.
Its arguments are tensors, which it reads from memory, and numbers.
"""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from evtc.ir.graph import Graph
from evtc.ir.node import Node


class Place(NamedTuple):
    """Where a result is wanted. An operator may give any other view, which is then copied."""

    to: Any = None  # a `View` to write to, or a `Buffer` with the layout for a new tensor
    overwrites: Collection[int] = ()  # the positions of the arguments that are that very tensor


class Operator:
    """One kind of call, made from its body. A subclass names its kind: `class Ragged(Operator, kind="ragged")`."""

    kinds: ClassVar[dict[str, type["Operator"]]] = {}

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            Operator.kinds[kind] = cls

    def __init__(self, body: Any) -> None:
        self.body = body

    def types(self, args: Sequence[Node]) -> Sequence[tuple[torch.dtype, int]]:
        """Each result's dtype and rank. Results that only a backward reads are among them."""
        raise NotImplementedError

    def shapes(self, *args: Any) -> Sequence[tuple[Any, ...]]:
        """Each result's, from each tensor's shape and each number's value, or None. Sizes may be symbolic."""
        raise NotImplementedError

    def depends(self, result: int) -> Collection[int] | None:
        """The positions of the arguments that a result passes its gradient to. None stands for all."""
        return None

    @staticmethod
    def rewrite(graph: Graph, shapes: Any, moves_roundings: bool) -> Graph:
        """Applies this kind's own rules to a function's graph that has calls of it."""
        return graph

    @staticmethod
    def rewrite_backward(graph: Graph) -> Graph:
        return graph

    @staticmethod
    def rewrite_last(graph: Graph, shapes: Any) -> Graph:
        """For a graph that is about to be scheduled."""
        return graph

    def for_training(self, node: Node, active: Sequence[bool], shapes: Any, options: Any) -> Node:
        """The call with each choice made of what it saves, when the `active` arguments get gradients.

        Its first results are those of `node`. It must hold for other sizes too, since a traced program keeps it.
        """
        return node

    def gradients(
        self, node: Node, given: Mapping[int, Node], active: Sequence[bool], shapes: Any
    ) -> Sequence[Node | None]:
        """Each argument's gradient, or None, from those of some results. Any result that it reads is saved."""
        raise NotImplementedError

    def schedule(self, builder: Any, node: Node, views: Sequence[Any], used: Mapping[int, Place]) -> Mapping[int, Any]:
        """Add its steps to a `compiler.builder.Builder`, and give a view of each result that is `used`.

        `views` has a view for each tensor among the arguments, and a node that holds no `size` for each number.
        """
        raise NotImplementedError


def call(kind: str, body: str, args: Sequence[Node]) -> Node:
    """The dtype is a stand-in. `body` is JSON text."""
    return Node("call", args, (kind, body), torch.float32)


def result(node: Node, index: int) -> Node:
    return Node("result", (node,), (index,), *operator_of(node).types(node.args)[index])


def kinds_in(graph: Graph) -> list[type[Operator]]:
    return [Operator.kinds[kind] for kind in dict.fromkeys(x.attrs[0] for x in graph.nodes() if x.op == "call")]


def operator_of(node: Node) -> Operator:
    return _operator(*node.attrs)


@functools.lru_cache(maxsize=1024)
def _operator(kind: str, body: str) -> Operator:
    return Operator.kinds[kind](json.loads(body))
