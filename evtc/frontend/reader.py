"""Reads what lies outside the function (arguments, globals, cells, attributes) and records how, for a `Binding`.

Tensors and numbers become inputs. Constants are guarded by value. Tuples and lists are copied, item by item. Anything
else stays itself, an *outside object*: it is guarded by its type, and each use of it is one more read.
"""

import itertools
import numbers
import re
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from evtc.errors import OperandError
from evtc.frontend import cutlass, ops
from evtc.frontend.binding import Binding, Guard, Read, Same
from evtc.frontend.kinds import ARITHMETIC, CONSTANTS, is_literal, is_record, own_operators, package_of
from evtc.frontend.spec import PerGroup, PerRow, TensorSpec
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Number, Value, as_pairs, static
from evtc.ir.shapes import ROWS

_LIBRARIES = frozenset({"math", "numpy", "torch"})  # whose numbers, such as `math.pi`, are literals
_LONGEST_COPY = 1024
_TENSOR_OPERATORS = frozenset(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "iter", "len"))


class Reader:
    def __init__(self, tracer: Tracer, names: set[str]) -> None:
        self.tracer = tracer
        self._group = tracer.group  # the call's own, and never that of a ragged call inside the function
        self._reads: dict[Read, int] = {}
        self._found: list[Any] = []  # what each read gave, which also keeps every id below in use
        self._labels: list[str] = []
        self._values: dict[int, Any] = {}  # by read: what the function sees
        self._places: dict[int, int] = {}  # by id of an outside object: its first read
        self._guards: dict[Guard, None] = {}
        self._names = set(names)
        self._tensors: dict[str, tuple[int, Any]] = {}
        self._numbers: dict[str, int] = {}
        self._copies: list[tuple[Any, list[Any], Any]] = []
        self._open: set[int] = set()  # the lists that are being copied, one of which may hold itself
        self.inputs: dict[int, int] = {}  # by id of a `Value` that stands for a caller's tensor: its read
        self.sources: dict[int, int] = {}  # likewise, for whatever stands for an object that may have attributes

    def record(self, kind: str, parent: int, key: Any, found: Any, label: str = "") -> int:
        """Note that a step gave `found`, and return the read's number."""
        index = self._reads.setdefault(Read(kind, parent, key), len(self._found))
        if index == len(self._found):
            self._found.append(found)
            self._labels.append(label or self._labels[parent])
        return index

    def guard(self, kind: str, read: int, expected: Any) -> None:
        self._guards[Guard(kind, read, expected)] = None

    def is_outside(self, thing: Any) -> bool:
        return id(thing) in self._places

    def original(self, thing: Any) -> Any:
        """The object that `thing` stands for, or else `thing`."""
        return self._found[self.sources[id(thing)]] if id(thing) in self.sources else thing

    def given(self, thing: Any) -> Any:
        """What the function sees of something that Python came by itself, such as a dict's key."""
        if isinstance(thing, torch.Tensor):
            raise self.tracer.error("a tensor cannot be a dict's key or a field's default here", "Pass it in.")
        return thing if is_literal(thing) else self.value(self.record("constant", -1, Same(thing), thing, "constant"))

    def adopt(self, thing: Any) -> int:
        """The read that gives `thing`. A class or function that the function came by in another way is a constant."""
        if id(thing) in self.sources:
            return self.sources[id(thing)]
        if not self.is_outside(thing):
            self._places[id(thing)] = self.record("constant", -1, Same(thing), thing, "constant")
        return self._places[id(thing)]

    def take(self, kind: str, owner: Any, key: Any, found: Any, label: str = "") -> Any:
        """What the function sees of `found`, which a step from the outside object `owner` gave."""
        index = self.record(kind, self.adopt(owner), key, found, label)
        if isinstance(owner, ModuleType) and package_of(owner) in _LIBRARIES and type(found) in (int, float):
            self._guard_number(index)
            return found
        return self.value(index)

    def attribute(self, owner: Any, name: str) -> Any:
        label = "" if name.startswith("__") else name
        return self.take("attribute", owner, name, getattr(self.original(owner), name), label)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(key, slice):
            parts = static((key.start, key.stop, key.step))
            return self.take("slice", owner, parts, owner[slice(*parts)])
        label = key if isinstance(key, str) else f"{self._labels[self.adopt(owner)]}_{key}"
        return self.take("item", owner, key, owner[key], label)

    def fact(self, function: Any, owner: Any) -> Any:
        """`function(owner)`, which is a bool, an int or another constant, and must stay so."""
        index = self.record("apply", self.adopt(owner), function, function(self.original(owner)))
        self.guard("equal", index, self._found[index])
        return self._found[index]

    def has(self, owner: Any, name: str) -> bool:
        index = self.record("has", self.adopt(owner), name, hasattr(self.original(owner), name))
        self.guard("is", index, self._found[index])
        return bool(self._found[index])

    def contents(self, owner: Any) -> Any:
        """A copy of an outside dict, or of what any other outside object gives when iterated."""
        if isinstance(owner, Iterator):
            raise self.tracer.error("an iterator would be used up by the first call", "Pass a tuple instead.")
        if isinstance(owner, dict):
            self.guard("keys", self.adopt(owner), tuple(owner))
            return self.watch({self.given(key): self.item(owner, key) for key in owner})
        return self._copy(self.record("apply", self.adopt(owner), tuple, tuple(owner)))

    def pin(self, thing: Any) -> None:
        """Make the graph hold only for this very object."""
        self.guard("same", self.adopt(thing), Same(thing))

    def keep_apart(self, one: Any, other: Any) -> None:
        """Make the graph hold only while two outside objects are not the same one."""
        first, second = sorted((self.adopt(one), self.adopt(other)))
        if first != second:
            self.guard("distinct", second, first)

    def keep_inputs_apart(self) -> None:
        """Each read gives a tensor or a list of its own, which `is` would tell apart even if they were one."""
        reads = {*self.inputs.values(), *(read for read in self.sources.values() if type(self._found[read]) is list)}
        reads = {read for read in reads if not isinstance(self._found[read], TensorSpec)}
        for first, second in itertools.combinations(sorted(reads), 2):
            if self._found[first] is self._found[second]:
                kind = "list" if isinstance(self._found[first], list) else "tensor"
                raise self.tracer.error(
                    f"the function uses `is`, and two of its arguments are one {kind}, which it would not see",
                    "Test that outside, and pass the answer as a bool.",
                )
            self.guard("distinct", second, first)

    def symbols(self) -> list[Value | Number]:
        """Those that stand for a caller's object."""
        return [each for each in map(self.value, self.sources.values()) if isinstance(each, Value | Number)]

    def class_of(self, thing: Any, guarded: bool = True) -> type:
        """The exact class of what `thing` stands for, such as `nn.Parameter`. A call's signature has a tensor's."""
        found = self.original(thing)
        if isinstance(found, Value | TensorSpec):
            return torch.Tensor
        if guarded:
            self.guard("type", self.adopt(thing), type(found))
        return type(found)

    def value(self, index: int) -> Any:
        """What the function sees of a read."""
        if index not in self._values:
            value = self._values[index] = self._convert(index, self._found[index])
            if not self.is_outside(value) and _may_differ(value, self._found[index]):
                self.sources[id(value)] = index
        return self._values[index]

    def _convert(self, index: int, found: Any) -> Any:
        if isinstance(found, torch.Tensor | TensorSpec):
            return self._tensor(index, found)
        if type(found) in (PerGroup, PerRow):
            return self._marked(index, found)
        if found is None or isinstance(found, bool):
            self.guard("is", index, found)
            return found
        if isinstance(found, CONSTANTS):
            self.guard("type", index, type(found))
            if isinstance(found, torch.finfo | torch.iinfo):  # which cannot be hashed
                self.guard("equal", self.record("attribute", index, "dtype", found.dtype), found.dtype)
            else:
                self.guard("equal", index, found)
            if not is_literal(found):  # it has attributes or methods, which are read as any other object's are
                return self._object(index, found)
            return self.tracer.short(found) if isinstance(found, range) else found
        is_flag = package_of(type(found)) == "numpy" and "bool" in type(found).__name__
        if is_flag or (isinstance(found, numbers.Real) and not own_operators(type(found))):
            return self._number(index, found)
        if isinstance(found, slice):
            self.guard("type", index, slice)
            parts = (self.record("attribute", index, name, getattr(found, name)) for name in ("start", "stop", "step"))
            return slice(*map(self.value, parts))
        is_sequence = type(found) in (tuple, list, torch.Size) or _is_plain_record(found)
        if is_sequence and len(found) <= _LONGEST_COPY and id(found) not in self._open:
            self.guard("type", index, type(found))
            return self._copy(index)
        return self._object(index, found)

    def _marked(self, index: int, found: PerGroup | PerRow) -> Value:
        group, label = self._group, self._labels[index]
        if type(found) is PerRow and (group is None or group.total is None):
            raise OperandError(
                f"`{label}` comes from evtc.per_row, which is for a grouped_gemm of ragged rows",
                advice="Pass the tensor itself.",
            )
        if group is None:
            raise OperandError(
                f"`{label}` comes from evtc.per_group, which is for a grouped_gemm with `offs`",
                advice="With lists of operands, pass a list that has an entry for each group.",
            )
        self.guard("type", index, type(found))
        index = self.record("item", index, 0, found.tensor)
        return self._tensor(index, self._found[index], type(found))

    def _tensor(self, index: int, found: Any, mark: type | None = None) -> Value:
        self.guard("tensor", index, None)
        if own := sorted(own_operators(type(found)) & (ARITHMETIC | _TENSOR_OPERATORS)):
            raise self.tracer.error(
                f"`{self._labels[index]}` is a {type(found).__name__}, whose {own[0]} would not be run",
                "Pass its .as_subclass(torch.Tensor), and write that operation out.",
            )
        if isinstance(found, torch.Tensor) and found.is_complex():
            index = self.record("apply", index, as_pairs, as_pairs(found))
            return ops.SPELLINGS["torch.view_as_complex"](self.tracer, self._tensor(index, self._found[index], mark))
        name, shape, group = self._name(index), self._shape(found), self._group
        if mark is PerGroup:
            shape = shape[1:]
        elif mark is PerRow or (group and name in group.sliced):
            shape = (ROWS, *shape[1:])
        value = self.tracer.input(name, shape, found.dtype)
        self._tensors[name] = index, value.node
        self.tracer.origins.setdefault(value.node, self.tracer.origin)
        self.inputs[id(value)] = index
        return value

    def _shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def _number(self, index: int, found: Any) -> Any:
        self.guard("type", index, type(found))
        if type(found) not in (int, float):
            kind = int if isinstance(found, numbers.Integral) else float if isinstance(found, numbers.Real) else bool
            return self.value(self.record("apply", index, kind, kind(found)))
        name = self._name(index)
        self._numbers[name] = index
        return self.tracer.number(name, found)

    def _guard_number(self, index: int) -> None:
        found = self._found[index]
        self.guard("type", index, type(found))
        if isinstance(found, float) and (found == 0 or found != found):
            self.guard("bits", index, found.hex())
        else:
            self.guard("equal", index, found)

    def _copy(self, index: int) -> Any:
        found, label = self._found[index], self._labels[index]
        self.guard("length", index, len(found))
        self._open.add(id(found))
        names = getattr(found, "_fields", range(len(found)))
        items = [self.value(self.record("item", index, i, found[i], f"{label}_{n}")) for i, n in enumerate(names)]
        self._open.discard(id(found))
        if isinstance(found, list):
            return self.watch(items)
        return type(found)._make(items) if is_record(found) else tuple(items)

    def _object(self, index: int, found: Any) -> Any:
        first = self._places.setdefault(id(found), index)
        if first != index:  # what is read through either path is read through the first
            self.guard("alias", max(first, index), min(first, index))
        elif isinstance(found, FunctionType) and _may_be_made_again(found):
            self.guard("code", index, Same(found.__code__))
        elif isinstance(found, FunctionType | BuiltinFunctionType | ModuleType | type) or is_known(found):
            self.guard("same", index, Same(found))
        else:
            self.guard("type", index, type(found))
        return found

    def _name(self, index: int) -> str:
        label = self._labels[index]
        name = stem = label if label.isidentifier() else re.sub(r"\W", "_", label) or "value"
        suffix = len(self._names)
        while name in self._names:
            name, suffix = f"{stem}_{suffix}", suffix + 1
        self._names.add(name)
        return name

    def watch(self, copy: Any) -> Any:
        self._copies.append((copy, members(copy), self.tracer.origin))
        return copy

    def binding(self) -> Binding:
        for copy, before, origin in self._copies:
            if list(map(id, members(copy))) != list(map(id, before)):
                self.tracer.origin = origin
                raise self.side_effect(f"a {type(copy).__name__} from outside it")
        for name in self.tracer.assumed:
            self._guard_number(self._numbers[name])
        tensors = tuple((name, index) for name, (index, _) in self._tensors.items())
        nodes = tuple(node for _, node in self._tensors.values())
        numbers, conditions = tuple(self._numbers.items()), tuple(self.tracer.conditions.items())
        return Binding(tuple(self._reads), tuple(self._guards), tensors, numbers, conditions, nodes)

    def side_effect(self, target: str) -> Exception:
        return self.tracer.error(
            f"an epilogue is compiled, not run on each call, so it cannot change {target}",
            "Return the value, and store it after the call.",
        )


def _may_differ(value: Any, found: Any) -> bool:
    """Whether `found`, which `value` stands for, may have another identity, class or attributes."""
    if isinstance(value, Value):
        return isinstance(found, torch.Tensor | TensorSpec)  # of a marked one, the function sees only a part
    if isinstance(value, Number):
        return type(found) not in (int, float)
    return isinstance(value, list) or (isinstance(value, tuple) and len(value) > 0) or hasattr(value, "__dict__")


def _is_plain_record(found: Any) -> bool:
    """Whether it is a named tuple that a copy can stand for."""
    return is_record(found) and own_operators(type(found)) <= ARITHMETIC and not getattr(found, "__dict__", None)


def _may_be_made_again(function: FunctionType) -> bool:
    """Whether its code says what it does. Other functions mean something by their identity."""
    is_named = ops.lookup(function) or cutlass.helper(function)
    return not is_named and (package_of(function) != "torch" or function.__closure__ is not None)


def is_known(thing: Any) -> bool:
    """Whether `thing` is a callable that means something by its identity, though it is no function or class."""
    if not callable(thing):
        return False
    return type(thing).__name__ in ("ufunc", "method_descriptor", "wrapper_descriptor") or ops.lookup(thing) is not None


def members(container: Any) -> list[Any]:
    """A dict's are its keys, then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
