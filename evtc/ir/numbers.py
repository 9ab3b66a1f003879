"""The values of host nodes in one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evtc.errors import EvtcError, OperandError
from evtc.ir.host import FUNCTIONS
from evtc.ir.node import Node, walk

TOO_WIDE = "an int that meets an integer tensor must fit in 64 bits"


def evaluator(nodes: Sequence[Node], unbounded: bool = False) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from the run-time numbers, by name, to the values of `nodes`, which hold no `size`.

    Those go into tensors, so an int among them must fit in 64 bits, unless they are `unbounded`.
    """
    slots = {node: slot for slot, node in enumerate(walk(nodes))}
    fixed: list[Any] = [node.attrs[0] if node.op in ("const", "known") else None for node in slots]
    named = [(slot, node.attrs[0]) for node, slot in slots.items() if node.op == "number"]
    steps = [
        (slot, FUNCTIONS[node.attrs[0]], [slots[arg] for arg in node.args])
        for node, slot in slots.items()
        if node.op not in ("const", "known", "number")
    ]
    results = [slots[node] for node in nodes]
    ints = [] if unbounded else [slots[node] for node in nodes if node.dtype is int]

    def evaluate(numbers: Mapping[str, Any]) -> list[Any]:
        values = fixed.copy()
        for slot, name in named:
            values[slot] = numbers[name]
        fetch = values.__getitem__
        try:
            for slot, function, args in steps:
                values[slot] = function(*map(fetch, args))
            for slot in ints:
                if not -(2**63) <= values[slot] < 2**63:
                    raise OperandError(TOO_WIDE)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise _refusal(list(slots)[slot], numbers, error) from None
        return list(map(fetch, results))

    return evaluate


def _refusal(node: Node, numbers: Mapping[str, Any], error: Exception) -> OperandError:
    """Python would raise too. The function is not running, so this names the arguments and not a line."""
    reason = error.reason if isinstance(error, EvtcError) else f"{type(error).__name__}: {error}"
    names = [each.attrs[0] for each in walk([node]) if each.op == "number"]
    given = ", ".join(f"`{name}` = {_shown(numbers[name])}" for name in names) or "these shapes"
    return OperandError(f"the function's arithmetic on numbers fails for {given}: {reason}")


def _shown(number: Any) -> str:
    """Python refuses to print a very long int."""
    is_long = isinstance(number, int) and number.bit_length() > 256
    return f"an int of {number.bit_length():,} bits" if is_long else str(number)
