"""A ragged call's node, taken apart and put together."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from evtc.ir import build, operators
from evtc.ir.node import Node
from evtc.ir.text import to_text
from evtc.operators.ragged.group import GroupGraph
from evtc.passes.autodiff import Names


class Call(NamedTuple):
    group: GroupGraph
    args: Mapping[Node, Node]  # the outer node for each input of the group's graph
    cut: Sequence[Node]  # `offs`, the length that it cuts, and any tensors that the call waits for

    @staticmethod
    def of(node: Node) -> "Call":
        group: GroupGraph = operators.operator_of(node).group  # type: ignore[attr-defined]
        return Call(group, dict(zip(group.graph.inputs, node.args, strict=False)), node.args[len(group.graph.inputs) :])

    @property
    def offs(self) -> Node:
        return self.cut[0]

    def node(self, saving: Any = None) -> Node:
        group = self.group
        body = {each.name: getattr(group, each.name) for each in fields(group)}
        body |= {"graph": to_text(group.graph), "may_round": group.graph.may_round, "saving": saving}
        return operators.call("ragged", json.dumps(body), [*map(self.args.__getitem__, group.graph.inputs), *self.cut])

    def results(self) -> list[Node]:
        node = self.node()
        return [operators.result(node, index) for index in range(len(self.group.results))]

    def returning(self, outputs: Sequence[Node]) -> "Call":
        return self._replace(group=replace(self.group, graph=replace(self.group.graph, outputs=tuple(outputs))))

    def reading(self, name: str, outer: Node, placement: int | None, rank: int) -> tuple["Call", Node]:
        """With an input of its epilogue for `outer`, which is a number if it has no placement; and that input."""
        group, graph = self.group, self.group.graph
        operands = group.product.args if group.product else ()
        for x in graph.inputs[2:]:
            if self.args[x] is outer and group.placed.get(x) == placement and x not in operands:
                return self, x
        name = Names(graph).new(name)
        own = build.number(name, outer.dtype) if placement is None else build.tensor(name, outer.dtype, rank)
        placements = [*group.placements, *[placement] * (placement is not None)]
        group = replace(group, graph=replace(graph, inputs=(*graph.inputs, own)), placements=placements)  # type: ignore[arg-type]
        return Call(group, {**self.args, own: outer}, self.cut), own
