"""What a graph reads from outside its function, as data, and the quick function that reads it again on each call."""

import keyword
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import torch

from evtc.ir.node import Node
from evtc.ir.numbers import evaluator

Inputs = tuple[tuple[torch.Tensor, ...], dict[str, Any]]


class Read(NamedTuple):
    """One step of a path that starts at the call: `kind` takes `key` from what the read numbered `parent` gave."""

    kind: str  # one of _STEPS
    parent: int
    key: Any


class Guard(NamedTuple):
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


def called(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`operator.call`, which Python 3.10 lacks."""
    return function(*args, **kwargs)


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
        return _written(self)


def _written(binding: Binding) -> Any:
    """A binding as straight-line Python. Keys and expected values go in as objects, never as text."""
    scope: dict[str, Any] = {"Tensor": torch.Tensor, "FunctionType": FunctionType}

    def constant(value: object) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def step(kind: str, parent: int, key: Any) -> str:
        if kind == "attribute" and key.isascii() and key.isidentifier() and not keyword.iskeyword(key):
            return f"v{parent}.{key}"
        return _STEPS[kind].format(parent=f"v{parent}", key=key if kind == "call" else constant(key))

    steps = [[f"v{index} = {step(*read)}"] for index, read in enumerate(binding.reads)]
    for kind, read, expected in binding.guards:
        expected = f"v{expected}" if kind in ("alias", "distinct") else constant(expected)
        steps[read].append(f"if not ({_TESTS[kind].format(value=f'v{read}', expected=expected)}): return None")
    body = [line for lines in steps for line in lines]
    body.append(f"numbers = {{{', '.join(f'{constant(name)}: v{index}' for name, index in binding.numbers)}}}")
    if binding.conditions:
        nodes, outcomes = zip(*binding.conditions, strict=True)
        evaluate = constant(evaluator(nodes, unbounded=True))
        body.append(f"if tuple(map(bool, {evaluate}(numbers))) != {constant(outcomes)}: return None")
    lines = [
        "def read(fn, args, kwargs):",
        "    try:",
        *(f"        {line}" for line in body),
        "    except Exception:",  # the path is gone; parsing again says why, at the user's line
        "        return None",
        f"    return ({''.join(f'v{index}, ' for _, index in binding.tensors)}), numbers",
    ]
    exec(compile("\n".join(lines), "<evtc binding>", "exec"), scope)
    return scope.pop("read")
