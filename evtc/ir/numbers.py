"""The values of host nodes in one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evtc.errors import EvtcError, OperandError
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
        try:
            for slot, function, args in steps:
                values[slot] = function(*map(fetch, args))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise _refusal(list(slots)[slot], numbers, error) from None
        return list(map(fetch, results))

    return evaluate


def _refusal(node: Node, numbers: Mapping[str, Any], error: Exception) -> OperandError:
    """Python would raise too. The function is not running, so this names the arguments and not a line."""
    reason = error.reason if isinstance(error, EvtcError) else f"{type(error).__name__}: {error}"
    names = [each.attrs[0] for each in walk([node]) if each.op == "number"]
    given = ", ".join(f"`{name}` = {numbers[name]}" for name in names) or "these shapes"
    return OperandError(f"the function's arithmetic on numbers fails for {given}: {reason}")
