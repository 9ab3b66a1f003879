"""The values of host nodes in one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evtc.ir.host import FUNCTIONS
from evtc.ir.node import Node, walk


def evaluator(nodes: Sequence[Node]) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from the run-time numbers, by name, to the values of `nodes`, which hold no `size`."""
    slots = {node: slot for slot, node in enumerate(walk(nodes))}
    fixed = [node.attrs[0] if node.op in ("const", "known") else None for node in slots]
    named = [(slot, node.attrs[0]) for node, slot in slots.items() if node.op == "number"]
    steps = [
        (slot, FUNCTIONS[node.attrs[0]], [slots[arg] for arg in node.args])
        for node, slot in slots.items()
        if node.op not in ("const", "known", "number")
    ]
    results = [slots[node] for node in nodes]

    def evaluate(numbers: Mapping[str, Any]) -> list[Any]:
        values = fixed.copy()
        for slot, name in named:
            values[slot] = numbers[name]
        fetch = values.__getitem__
        for slot, function, args in steps:
            values[slot] = function(*map(fetch, args))
        return list(map(fetch, results))

    return evaluate
