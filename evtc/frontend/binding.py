"""What a graph reads from outside its function, as data, and the quick function that reads it again on each call."""

import keyword
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

import torch

from evtc.ir.node import Node
from evtc.ir.numbers import evaluator

Inputs = tuple[tuple[torch.Tensor, ...], dict[str, Any]]


@dataclass(frozen=True)
class Read:
    """One step of a path that starts at the call: `kind` takes `key` from what the read numbered `parent` gave."""

    kind: str  # one of _STEPS
    parent: int
    key: Any


@dataclass(frozen=True)
class Guard:
    """What the read numbered `read` must give for the graph to hold."""

    kind: str  # one of _TESTS
    read: int
    expected: Any


class Same:
    """Stands for an object by its identity, without keeping it alive where Python allows that."""

    def __init__(self, target: object) -> None:
        self._id = id(target)
        try:
            self.get: Callable[[], object] = weakref.ref(target)
        except TypeError:
            self.get = lambda: target

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._id == other._id and self.get() is other.get()


@dataclass(frozen=True)
class Applied:
    """The key of a read that gives `function(parent, *args, **keywords)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, parent: Any) -> Any:
        return self.function(parent, *self.args, **dict(self.keywords))


_STEPS = {
    "call": "{key}",  # the key is "fn", "args" or "kwargs"
    "constant": "{key}.get()",
    "attribute": "getattr({parent}, {key})",
    "has": "hasattr({parent}, {key})",
    "item": "{parent}[{key}]",
    "slice": "{parent}[slice(*{key})]",  # a slice cannot be hashed before Python 3.12
    "global": "{parent}.__globals__[{key}]",
    "builtin": "{parent}.__globals__.get({key}, {parent}.__builtins__[{key}])",
    "cell": "{parent}.__closure__[{key}].cell_contents",
    "apply": "{key}({parent})",  # the key is a function that changes nothing, such as `len`
}
_TESTS = {
    "tensor": "isinstance({value}, Tensor)",
    "type": "type({value}) is {expected}",
    "equal": "{value} == {expected}",  # follows a "type" guard
    "bits": "{value}.hex() == {expected}",  # for floats: NaN is equal to itself, and -0.0 is not 0.0
    "is": "{value} is {expected}",  # None, True or False
    "same": "{value} is {expected}.get() is not None",
    "alias": "{value} is {expected}",  # the number of an earlier read
    "distinct": "{value} is not {expected}",  # likewise
    "code": "type({value}) is FunctionType and {value}.__code__ is {expected}.get()",
    "length": "len({value}) == {expected}",
    "keys": "tuple({value}) == {expected}",
}


@dataclass(frozen=True)
class Binding:
    """How a call's function and arguments give a graph its inputs. Bindings that read alike are equal."""

    reads: tuple[Read, ...]
    guards: tuple[Guard, ...]
    tensors: tuple[tuple[str, int], ...]  # each tensor input's name and read, in the order of `graph.inputs`
    numbers: tuple[tuple[str, int], ...]
    conditions: tuple[tuple[Node, bool], ...]  # host nodes that the function branched on, and which way
    nodes: tuple[Node, ...] = field(default=(), compare=False)  # the `input` node of each of `tensors`

    @cached_property
    def read(self) -> Callable[[Any, Sequence[Any], Mapping[str, Any]], Inputs | None]:
        """`read(fn, args, kwargs)` gives the tensors, in order, and the numbers, by name.

        The accumulator and the seed are not among them. It gives None where anything static has changed, an assumed
        number included, so that the function must be parsed again. Tensors' shapes, dtypes and devices are the
        caller's to compare: a graph holds only for those that it was parsed with.
        """
        return _Writer(self).function()


class _Writer:
    """Writes a binding as straight-line Python. Keys and expected values go in as objects, never as text."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.scope: dict[str, Any] = {"Tensor": torch.Tensor, "FunctionType": FunctionType}

    def function(self) -> Any:
        binding = self.binding
        steps = [[f"v{index} = {self.step(read)}"] for index, read in enumerate(binding.reads)]
        for guard in binding.guards:
            steps[guard.read].append(f"if not ({self.test(guard)}): return None")
        tensors = "".join(f"v{index}, " for _, index in binding.tensors)
        numbers = ", ".join(f"{self.constant(name)}: v{index}" for name, index in binding.numbers)
        lines = [
            "def read(fn, args, kwargs):",
            "    try:",
            *(f"        {line}" for step in steps for line in step),
            f"        numbers = {{{numbers}}}",
            *self.conditions(),
            "    except Exception:",  # the path is gone; parsing again says why, at the user's line
            "        return None",
            f"    return ({tensors}), numbers",
        ]
        exec(compile("\n".join(lines), "<evtc binding>", "exec"), self.scope)
        return self.scope.pop("read")

    def conditions(self) -> list[str]:
        if not self.binding.conditions:
            return []
        nodes, outcomes = zip(*self.binding.conditions, strict=True)
        evaluate, expected = self.constant(evaluator(nodes, unbounded=True)), self.constant(outcomes)
        return [f"        if tuple(map(bool, {evaluate}(numbers))) != {expected}: return None"]

    def step(self, read: Read) -> str:
        key = read.key
        if read.kind == "attribute" and key.isascii() and key.isidentifier() and not keyword.iskeyword(key):
            return f"v{read.parent}.{key}"
        return _STEPS[read.kind].format(
            parent=f"v{read.parent}", key=key if read.kind == "call" else self.constant(key)
        )

    def test(self, guard: Guard) -> str:
        expected = f"v{guard.expected}" if guard.kind in ("alias", "distinct") else self.constant(guard.expected)
        return _TESTS[guard.kind].format(value=f"v{guard.read}", expected=expected)

    def constant(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name
