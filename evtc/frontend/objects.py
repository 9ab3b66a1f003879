"""Python's data model (attributes, items, truth, operators), with every look at an outside object recorded."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

import torch

from evtc.frontend import limits
from evtc.frontend.reader import CONSTANTS, Reader, is_record
from evtc.frontend.values import Number, Size, Value, static


class Objects:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.tracer = reader, reader.tracer
        self._unrolled = 0

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def count_step(self) -> None:
        """Called for each loop iteration and each helper call."""
        self._unrolled += 1
        self.tracer.check_length(self._unrolled)
        self.check_size()

    def check_size(self) -> None:
        if len(self.tracer.origins) > limits.MAX_NODES:
            raise self.tracer.error(
                f"the function passes the limit of {limits.MAX_NODES:,} nodes", "Move some work out of the epilogue."
            )

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, super):
            return self._inherited(owner, name)
        if self.reader.is_outside(owner) or isinstance(owner, type):
            if isinstance(owner, dict) and name in vars(dict):
                return getattr(self.reader.contents(owner), name)
            if isinstance(owner, ContextVar) and name == "get":
                return lambda *default: self._context_value(owner, *default)
            return self.reader.attribute(owner, name)
        if isinstance(owner, Number):
            owner = static(owner)
        elif is_record(owner) and name not in owner._fields and not name.startswith("_") and not hasattr((), name):
            return self._bound(self.reader.attribute(type(owner), name), type(owner), name, owner)
        return getattr(owner, name)

    def _context_value(self, variable: ContextVar[Any], *default: Any) -> Any:
        """It is read on each call, as a global is."""
        if default and not self.reader.fact(_is_set, variable):
            return default[0]
        return self.reader.take("apply", variable, ContextVar.get, variable.get(), variable.name)

    def _inherited(self, proxy: Any, name: str) -> Any:
        classes = proxy.__self_class__.__mro__
        for cls in classes[classes.index(proxy.__thisclass__) + 1 :]:
            if name in vars(cls):
                return self._bound(self.reader.attribute(cls, name), cls, name, proxy.__self__)
        raise AttributeError(f"'super' object has no attribute {name!r}")

    def _bound(self, member: Any, cls: type, name: str, owner: Any) -> Any:
        """A member that was read from the class, as the instance gives it."""
        if isinstance(member, property):
            return self.call(self.attribute(member, "fget"), [owner], {})
        is_method = isinstance(member, FunctionType) and not isinstance(vars(cls).get(name), staticmethod)
        return MethodType(member, owner) if is_method else member

    def has(self, owner: Any, name: str) -> bool:
        if isinstance(owner, Value):
            return hasattr(torch.Tensor, name)
        if isinstance(owner, Number):
            return hasattr(owner.value, name)
        return self.reader.has(owner, name) if self.reader.is_outside(owner) else hasattr(owner, name)

    def type_of(self, thing: Any) -> type:
        if isinstance(thing, Value):
            return self.reader.class_of(thing)
        if isinstance(thing, Size):
            return torch.Size
        return thing.settled().node.dtype if isinstance(thing, Number) else type(thing)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Value):
            return owner[key]
        if self.reader.is_outside(owner):
            if isinstance(key, Value):
                raise self.tracer.error(
                    f"a {type(owner).__name__} cannot be indexed by a tensor", "Make it a tensor, and pass it in."
                )
            self.identify(key)
            return self.reader.item(owner, static(key))
        if isinstance(owner, dict):
            self.identify([key, *owner])
        return owner[key]

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if self.reader.is_outside(owner):
            raise self.reader.side_effect(f"a {type(owner).__name__} from outside it")
        self.identify(key)
        owner[key] = self.plain(value) if isinstance(owner, Value) else value

    def truth(self, thing: Any) -> bool:
        if self.reader.is_outside(thing) and (hasattr(type(thing), "__bool__") or isinstance(thing, Sized)):
            return bool(self.reader.fact(bool, thing))
        return self.tracer.holds(thing)

    def length(self, thing: Any) -> Any:
        return self.reader.fact(len, thing) if self.reader.is_outside(thing) else len(thing)

    def contents(self, thing: Any) -> Any:
        """Something that Python's own functions may iterate over in `thing`'s place."""
        if not self.reader.is_outside(thing):
            return thing
        if isinstance(thing, Sized):
            self.tracer.check_length(len(thing))
        return self.reader.contents(thing)

    def iterate(self, thing: Any) -> Iterator[Any]:
        origin = self.tracer.origin
        for each in self.contents(thing):
            self.tracer.origin = origin
            self.count_step()
            yield each

    def mapping(self, thing: Any) -> dict[Any, Any]:
        """What `**thing` gives."""
        if isinstance(thing, dict):
            return dict(self.contents(thing))
        if not isinstance(thing, Mapping):
            raise TypeError(f"what follows ** must be a mapping, not {self.type_of(thing).__name__}")
        return {key: self.item(thing, key) for key in self.contents(thing)}

    def contains(self, container: Any, thing: Any) -> bool:
        container = self.contents(container)
        self.identify([thing, *container] if isinstance(container, dict | set) else [thing, container])
        return static(thing) in container

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply one of the `operator` module's functions."""
        if function in (operator.is_, operator.is_not):
            return function(*self._identities(*operands))
        if function in (operator.eq, operator.ne) and not any(isinstance(x, Value | Number) for x in operands):
            operands = tuple(self.contents(x) if isinstance(x, dict) else x for x in operands)
            self.identify(operands)
        elif not all(isinstance(x, Value | Number) for x in operands):
            operands = tuple(map(self._operand, operands))
            self._check_growth(function, *operands)
        return function(*operands)

    def _operand(self, thing: Any) -> Any:
        if self.reader.is_outside(thing) and not isinstance(thing, type | dict):
            raise self._opaque(thing)
        return self.contents(thing) if isinstance(thing, dict) else thing

    def _check_growth(self, function: Callable[..., Any], *operands: Any) -> None:
        """Refuse `10 ** 10 ** 10` and `[x] * 10 ** 9` before Python starts on them."""
        name = function.__name__.removeprefix("i")
        if not any(isinstance(x, Number) for x in operands):  # else `Tracer.host` does it
            self.tracer.check_bits(name, operands)
        values = [x.value if isinstance(x, Number) else x for x in operands]
        for sequence, other in zip(values, reversed(values), strict=True):
            if isinstance(sequence, list | tuple | str | bytes):
                self.tracer.check_length(len(sequence) * (other if name == "mul" and isinstance(other, int) else 1))

    def _identities(self, left: Any, right: Any) -> tuple[Any, Any]:
        """The operands of `is`, once the graph is tied to whatever decides the answer."""
        if left is not right and {id(left), id(right)} <= self.reader.inputs.keys():
            raise self.tracer.error(
                "whether two arguments are one tensor is not known when the function is compiled",
                "Test that outside, and pass the answer as a bool.",
            )
        if self.reader.is_outside(left) and self.reader.is_outside(right):
            self.reader.keep_apart(left, right)
        left, right = (static(x) if isinstance(x, Number) and isinstance(x.value, bool) else x for x in (left, right))
        return left, right

    def identify(self, thing: Any) -> None:
        """Tie the graph to the outside objects in `thing`, which is about to be compared or hashed."""
        if self.reader.is_outside(thing):
            if type(thing).__eq__ is not object.__eq__ and not callable(thing):
                raise self._opaque(thing)
            self.reader.pin(thing)
        elif isinstance(thing, tuple | list | set | frozenset | dict):
            for each in thing.items() if isinstance(thing, dict) else thing:
                if not isinstance(each, CONSTANTS):
                    self.identify(each)

    def plain(self, thing: Any) -> Any:
        """`thing` as an argument for code that is not evaluated here, and so must not look inside outside objects."""
        if not self.reader.is_outside(thing):
            return thing
        if isinstance(thing, Iterable) and not isinstance(thing, type):
            return self.contents(thing)
        if not callable(thing):
            raise self._opaque(thing)
        self.reader.pin(thing)
        return thing

    def _opaque(self, thing: Any) -> Exception:
        return self.tracer.error(
            f"an epilogue cannot compute with a {type(thing).__name__}",
            "Pass a tensor, a number, a bool, a string, a dtype, or a tuple, list or dict of them.",
        )


def _is_set(variable: ContextVar[Any]) -> bool:
    return variable.get(_is_set) is not _is_set
