"""Python's data model (attributes, items, truth, operators), with every look at an outside object recorded."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterator, Mapping, MappingView, Sequence, Sized
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from evtc.frontend import limits
from evtc.frontend.binding import Applied
from evtc.frontend.kinds import CONSTANTS, TEXTS, is_record, own_members, own_operators
from evtc.frontend.reader import Reader, is_known, members
from evtc.frontend.spec import TensorSpec
from evtc.frontend.values import Number, Size, Value, static

_CONTAINERS = (tuple, list, set, frozenset, dict, MappingView)
_JOINS = frozenset({"add", "iadd", "mul", "imul", "or_", "ior"})  # these look at none of a container's items


class Inner:
    """A function that is defined inside the epilogue."""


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
        if name == "__class__":
            return self.type_of(owner)
        if self.reader.is_outside(owner) or isinstance(owner, type):
            return self._outside_attribute(owner, name)
        if isinstance(owner, Value | Number):
            return self._symbols_attribute(owner, name)
        if is_record(owner) and name in own_members(type(owner)):
            return self._bound(self.reader.attribute(type(owner), name), type(owner), name, owner)
        return getattr(owner, name)

    def _outside_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if isinstance(owner, dict) and name in vars(dict) and name not in own_members(kind):
            if own := sorted(own_operators(kind) & {"__getitem__", "__iter__"}):
                raise self.tracer.error(
                    f"this {kind.__name__} has its own {own[0]}, which its `{name}` does not use", "Index it instead."
                )
            return getattr(self.reader.contents(owner), name)
        if isinstance(owner, str) and name in vars(str) and name not in own_members(kind):
            return getattr(str.__str__(owner), name)
        if name == "get" and getattr(kind, name, None) is Mapping.get and not hasattr(kind, "__missing__"):
            # Python's own is written with an exception.
            return lambda key, default=None: self.item(owner, key) if self.contains(owner, key) else default
        if isinstance(owner, ContextVar) and name == "get":
            return lambda *default: self._context_value(owner, *default)
        return self.reader.attribute(owner, name)

    def _symbols_attribute(self, owner: Value | Number, name: str) -> Any:
        """A caller's tensor may have attributes of its own, as `p.scale = 2.0` gives it."""
        if id(owner) in self.reader.sources:
            found = self.reader.original(owner)
            base = torch.Tensor if isinstance(owner, Value) else owner.node.dtype
            if not hasattr(base, name):
                if self.reader.has(owner, name):  # Dynamo knows attributes that its fake tensor lacks
                    return self.reader.take("attribute", owner, name, getattr(found, name, None), name)
            elif self.shadows(owner, name):
                return self.reader.attribute(owner, name)
        return getattr(owner if isinstance(owner, Value) else static(owner), name)

    def shadows(self, symbol: Value | Number, name: str) -> bool:
        """Whether the caller's object, or its class, has `name` from the user."""
        own = getattr(self.reader.original(symbol), "__dict__", ())
        is_spec = isinstance(self.reader.original(symbol), TensorSpec)
        return not is_spec and (name in own or name in own_members(self.reader.class_of(symbol, guarded=False)))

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
        if isinstance(owner, Value) and hasattr(torch.Tensor, name):
            return True
        if self.reader.is_outside(owner) or id(owner) in self.reader.sources or isinstance(owner, type):
            return self.reader.has(owner, name)
        if isinstance(owner, Value | Number | Inner):
            return hasattr(self.type_of(owner), name)
        return hasattr(type(owner) if is_record(owner) else owner, name)

    def type_of(self, thing: Any) -> type:
        if isinstance(thing, Value) or id(thing) in self.reader.sources:
            return self.reader.class_of(thing)
        if isinstance(thing, Size | Inner):
            return torch.Size if isinstance(thing, Size) else FunctionType
        return thing.settled().node.dtype if isinstance(thing, Number) else type(thing)

    def item(self, owner: Any, key: Any) -> Any:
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
        return owner[self.plain(key)]

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if self.reader.is_outside(owner):
            raise self.reader.side_effect(f"a {type(owner).__name__} from outside it")
        if isinstance(owner, dict):
            self.identify(key)
            owner[key] = value
        elif isinstance(owner, Value):
            owner[self.plain(key)] = self.plain(value)
        else:
            owner[self.plain(key)] = self.contents(value) if isinstance(key, slice) else value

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
        elif not isinstance(thing, Iterator):  # it may never end
            self.tracer.check_length(sum(1 for _ in itertools.islice(thing, limits.MAX_UNROLLING + 1)))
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
        if self.reader.is_outside(container) and hasattr(type(container), "__contains__"):
            if isinstance(thing, Value):
                raise self.tracer.error(
                    f"whether a tensor is in a {type(container).__name__} is not known when the function is compiled",
                    "Test that outside, and pass the answer as a bool.",
                )
            self.identify(thing)
            return bool(self.reader.fact(Applied(operator.contains, (static(thing),)), container))
        container = self.contents(container)
        if isinstance(container, Iterator):
            return any(each is thing or self.truth(self.operate(operator.eq, each, thing)) for each in container)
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
            for name, (first, *others) in _methods(function, operands) if any(map(is_record, operands)) else ():
                if is_record(first) and name in own_operators(type(first)):
                    return self.call(self.attribute(type(first), name), [first, *others], {})
            operands = tuple(self._operand(x, function.__name__ in _JOINS) for x in operands)
            self._check_growth(function, *operands)
        return function(*operands)

    def _operand(self, thing: Any, is_join: bool) -> Any:
        if self.reader.is_outside(thing) and not isinstance(thing, (type, dict, *CONSTANTS)):
            raise self._opaque(thing)
        return self.contents(thing) if is_join and isinstance(thing, _CONTAINERS) else self.plain(thing)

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
        if left is not right and self._may_be_one(left, right):
            kind = "tensor" if isinstance(left, Value) else self.type_of(left).__name__
            raise self.tracer.error(
                f"whether two arguments are one {kind} is not known when the function is compiled",
                "Test that outside, and pass the answer as a bool.",
            )
        if self.reader.is_outside(left) and self.reader.is_outside(right):
            self.reader.keep_apart(left, right)
        left, right = (static(x) if isinstance(x, Number) and isinstance(x.value, bool) else x for x in (left, right))
        return left, right

    def _may_be_one(self, left: Any, right: Any) -> bool:
        """Whether they may stand for one object: each read makes a symbol or a copy of its own."""
        if any(isinstance(x, Number) and x.is_run_time and not isinstance(x.value, bool) for x in (left, right)):
            return self.type_of(left) is self.type_of(right)
        if isinstance(left, Value) and isinstance(right, Value):
            return {id(left), id(right)} <= {*self.reader.inputs, *self.reader.sources}
        return (
            isinstance(left, tuple | list)
            and type(left) is type(right)
            and {id(left), id(right)} <= {*self.reader.sources}
        )

    def identify(self, thing: Any) -> None:
        """Tie the graph to the outside objects in `thing`, which is about to be compared or hashed."""
        for each in self._outside_parts(thing):
            if isinstance(each, CONSTANTS) and not own_operators(type(each)) & {"__eq__", "__ne__", "__hash__"}:
                continue
            if type(each).__eq__ is not object.__eq__ and not _is_named(each):
                raise self._opaque(each)
            self.reader.pin(each)

    def plain(self, thing: Any) -> Any:
        """`thing` as an argument for code that is not evaluated here, which may do anything with it and its parts."""
        if isinstance(thing, Value | Number):
            return thing
        if isinstance(thing, tuple | list) or type(thing) in (dict, OrderedDict):
            thing = thing if own_operators(type(thing)) else self.contents(thing)
        elif isinstance(thing, Iterator) and not self.reader.is_outside(thing):
            return map(self.plain, thing)
        for each in self._outside_parts(thing, records=True):
            if isinstance(each, CONSTANTS) and not own_operators(type(each)):
                for name in sorted(own_members(type(each)) & TEXTS.keys()):
                    self.reader.fact(TEXTS[name], each)
            elif _is_named(each) or isinstance(each, FunctionType):
                self.reader.pin(each)
            else:
                raise self._opaque(each)
        return thing

    def _outside_parts(self, thing: Any, records: bool = False) -> Iterator[Any]:
        """The outside objects in nested containers. With `records`, named tuples with special methods count too."""
        stack, seen = [thing], set()
        while stack:
            thing = stack.pop()
            if self.reader.is_outside(thing) or (records and is_record(thing) and _has_special_methods(thing)):
                yield thing
            elif isinstance(thing, slice):
                stack += thing.start, thing.stop, thing.step
            elif isinstance(thing, _CONTAINERS) and id(thing) not in seen:
                seen.add(id(thing))
                stack += itertools.chain(*thing) if isinstance(thing, ItemsView) else members(thing)

    def _opaque(self, thing: Any) -> Exception:
        return self.tracer.error(
            f"an epilogue cannot compute with a {type(thing).__name__}",
            "Pass a tensor, a number, a bool, a string, a dtype, or a tuple, list or dict of them.",
        )


def _is_named(thing: Any) -> bool:
    """Whether it is a class or a built-in function, which has no value apart from its identity."""
    return isinstance(thing, type | BuiltinFunctionType) or is_known(thing)


def _has_special_methods(record: Any) -> bool:
    return bool(own_operators(type(record)) or own_members(type(record)) & TEXTS.keys())


def _methods(function: Callable[..., Any], operands: tuple[Any, ...]) -> list[tuple[str, tuple[Any, ...]]]:
    """The special methods that Python tries for an operator, in order, each with its arguments."""
    name = function.__name__.rstrip("_")
    stem = name if name == "invert" else name.removeprefix("i")
    return [(f"__{name}__", operands), (f"__{stem}__", operands), (f"__r{stem}__", operands[::-1])]


def _is_set(variable: ContextVar[Any]) -> bool:
    return variable.get(_is_set) is not _is_set
