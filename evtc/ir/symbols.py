"""Sizes that torch.compile and torch.export leave open. Any question asked of one becomes a guard of theirs."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from evtc.ir.variables import fixed

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXACT: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos")},
    **{"min": torch.sym_min, "max": torch.sym_max, "int": lambda n: n},
}
_UNKNOWN = {torch.SymInt: 1024, torch.SymFloat: 1.0, torch.SymBool: True}  # for a value that depends on a tensor's


def is_open(values: Iterable[Any]) -> bool:
    return any(isinstance(value, SYMBOLS) for value in values)


def is_one(size: Any) -> bool:
    """A size that depends on a tensor's values is taken not to broadcast, as in PyTorch."""
    return not (isinstance(size, torch.SymInt) and size.node.hint is None) and bool(size == 1)


def are_equal(a: Any, b: Any) -> bool:
    """Sizes that depend on a tensor's values, or that differ in an exported example, are taken to differ always."""
    same = a == b
    if not isinstance(same, torch.SymBool):
        return bool(same)
    if torch.compiler.is_exporting() and example(a) != example(b):
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, and loaded by now

    return guard_or_false(same)


def example(value: Any) -> Any:
    """What `value` is in the call that is being traced. This adds no guard."""
    if not isinstance(value, SYMBOLS):
        return value
    return _UNKNOWN[type(value)] if value.node.hint is None else value.node.hint


def settle(value: Any) -> Any:
    """`value` as a Python number, which the traced program is then tied to."""
    if isinstance(value, SYMBOLS):
        return bool(value) if isinstance(value, torch.SymBool) else value.node.pytype(value)
    return fixed(value)


def sizes_of(shape: Iterable[Any]) -> tuple[Any, ...]:
    """With an int for each size that has been settled."""
    return tuple(n.node.maybe_as_int() or n if isinstance(n, torch.SymInt) else n for n in shape)


def exact(function: str, values: Sequence[Any]) -> Any:
    """One of `ir.host.FUNCTIONS` as a formula in open sizes, or None where it would have to settle them."""
    whole = all(type(value) in (int, torch.SymInt) for value in values)
    return _EXACT[function](*values) if whole and function in _EXACT else None
