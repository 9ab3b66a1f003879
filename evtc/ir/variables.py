"""Stand-ins for sizes, which record the arithmetic that planning does on them and each branch that it takes.

Planning needs to know nothing of them. Whatever needs a real int, such as `range` or a kernel's source, gets the
example's, and the record then holds for that value alone. `compiler.templates` replays the record for other sizes.

A record for one value is safe, but slow. So format a message only when raising it, and write `minimum` and `maximum`
where the winner decides nothing. A plan that cannot be traced is made afresh, and the logger says why at DEBUG.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

_MAX_STEPS = 200_000  # past this, a replay would save too little for its memory


class Untraceable(Exception):
    """Planning did something with a variable that a replay could not do again."""


class Instruction(NamedTuple):
    """Appends `function` of some earlier values to them. Without a function, it appends `expected`."""

    function: Callable[..., Any] | None
    operands: tuple[int, ...]
    expected: Any = None  # for a guard, what the function must give


class Trace:
    """Its values are the sizes, and then one for each step."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.is_open = sizes, True
        self.steps: list[Instruction] = []
        self.hashed: dict[int, Variable] = {}
        self._known: dict[tuple[Any, ...], Variable] = {}

    def variables(self, varying: Iterable[int]) -> list[Any]:
        """The sizes, with a variable at each of these positions. Those that are equal are taken to be one."""
        sizes: list[Any] = list(self.sizes)
        first: dict[tuple[type, int], Variable] = {}
        for position in sorted(varying):
            own = Variable(self, position, self.sizes[position])
            sizes[position] = first.setdefault((type(own.value), own.value), own)
            if sizes[position] is not own:
                self.apply(operator.eq, (sizes[position], own), is_guard=True)
        return sizes

    def apply(self, function: Callable[..., Any], operands: Sequence[Any], is_guard: bool = False) -> "Variable":
        if not self.is_open or len(self.steps) > _MAX_STEPS:
            raise Untraceable("the trace is too long" if self.is_open else "a variable has outlived its trace")
        variables = [x if type(x) is Variable and x.trace is self else self._constant(x) for x in operands]
        key = function, tuple([x.slot for x in variables]), is_guard
        if (known := self._known.get(key)) is None:
            value = function(*[x.value for x in variables])
            known = self._known[key] = self._add(Instruction(function, key[1], value if is_guard else None), value)
        return known

    def close(self) -> None:
        """A set or a dict compares only what hashes alike, so this guards that the other values stay apart."""
        constants = [step.expected for step in self.steps if step.function is None]
        others = {n for n in (0, 1, *constants) if type(n) is int}
        others.update(n for n in self.sizes if all(n != x.value for x in self.hashed.values()))
        examples = tuple(x.value for x in self.hashed.values())
        try:
            self.apply(_stay_apart, (frozenset(others), examples, *self.hashed.values()), is_guard=True)
        finally:
            self.is_open, self._known = False, {}

    def _constant(self, value: Any) -> "Variable":
        if type(value) is Variable:
            raise Untraceable("a variable is from another trace")
        if (known := self._known.get(key := (type(value), value))) is None:
            known = self._known[key] = self._add(Instruction(None, (), value), value)
        return known

    def _add(self, step: Instruction, value: Any) -> "Variable":
        self.steps.append(step)
        return Variable(self, len(self.sizes) + len(self.steps) - 1, value)


def _stay_apart(others: frozenset[int], examples: Sequence[int], *values: int) -> bool:
    was: dict[int, int] = {}
    pairs = zip(examples, values, strict=True)
    return all((new == old or new not in others) and was.setdefault(new, old) == old for old, new in pairs)


class Variable:
    """A number that is `value` in the call that is being traced."""

    __slots__ = ("slot", "trace", "value")

    def __init__(self, trace: Trace, slot: int, value: Any) -> None:
        self.trace, self.slot, self.value = trace, slot, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, which is a branch too: `2 ** (m - 7)` is an int only for some m."""
        return guarded(type, self) if self.trace.is_open else type(self.value)

    def __hash__(self) -> int:
        self.trace.hashed[self.slot] = self
        return hash(self.value)

    def __bool__(self) -> bool:
        return guarded(bool, self)

    def __index__(self) -> int:
        return guarded(operator.index, self)

    def __int__(self) -> int:
        return guarded(int, self)

    def __float__(self) -> float:
        return guarded(float, self)

    def __format__(self, spec: str) -> str:
        return format(fixed(self), spec)

    def __repr__(self) -> str:
        return repr(fixed(self))

    def bit_length(self) -> Any:
        return computed(int.bit_length, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return computed(operator.floordiv, self, other), computed(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return computed(operator.floordiv, other, self), computed(operator.mod, other, self)


def computed(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` as one step, whatever branches it takes within."""
    for x in operands:
        if type(x) is Variable:
            return x.trace.apply(function, operands)
    return function(*operands)


def guarded(function: Callable[..., Any], *operands: Any) -> Any:
    """The same as a plain value, which a replay must find again."""
    for x in operands:
        if type(x) is Variable:
            return x.trace.apply(function, operands, is_guard=True).value
    return function(*operands)


def fixed(value: Any) -> Any:
    return guarded(operator.pos, value) if type(value) is Variable else value


def for_error(shape: Sequence[Any]) -> str:
    """With no guard, for an error that planning may catch. One that it does not is raised again with plain sizes."""
    return str(tuple(n.value if type(n) is Variable else n for n in shape))


def minimum(*values: Any) -> Any:
    """`min`, with no guard on which is the least."""
    return computed(min, *values)


def maximum(*values: Any) -> Any:
    return computed(max, *values)


def _is_number(value: Any) -> bool:
    return type(value) is Variable or isinstance(value, int | float)  # which would add a guard


def _arithmetic(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Variable, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        # Most products of strides and indices are of these kinds, and so need no step.
        if type(other) is int and other == 0 and function in (operator.add, operator.mul):
            return self if function is operator.add else self.value * 0
        if type(other) is int and other == 1 and function is operator.mul:
            return self
        return self.trace.apply(function, (other, self) if reflected else (self, other))

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Variable, other: Any) -> Any:
        return guarded(function, self, other) if _is_number(other) else NotImplemented

    return method


def _define_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
        for prefix in ("", "r"):
            setattr(Variable, f"__{prefix}{name}__", _arithmetic(getattr(operator, f"__{name}__"), bool(prefix)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Variable, f"__{name}__", _comparison(getattr(operator, name)))
    for function in (operator.neg, operator.pos, abs, round, math.ceil, math.floor, math.trunc):
        setattr(
            Variable, f"__{function.__name__}__", lambda *operands, function=function: computed(function, *operands)
        )


_define_operators()
