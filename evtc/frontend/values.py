"""Symbolic tensors and numbers. Operating on them builds the graph, through the table in `frontend.ops`."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from evtc.frontend.aliases import Alias, AliasError, overlap
from evtc.ir import build, symbols
from evtc.ir.host import FUNCTIONS
from evtc.ir.node import Node

if TYPE_CHECKING:
    from evtc.frontend.tracer import Tracer

Plain = bool | int | float
TABLE = SimpleNamespace()  # `frontend.ops`, which is written in terms of this module's classes, fills it
_BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift"


def plain(value: Any) -> Plain:
    """A real number as exactly one of Python's own types, which NumPy's and enums are not."""
    if isinstance(value, bool):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def static(value: Any) -> Any:
    """`value` with each `Number` in it, in tuples and lists too, replaced by its value, which is then assumed."""
    if isinstance(value, Number):
        value = value.settled()
        value.tracer.check_static(value.node)
        value.assume()
        return symbols.settle(value.value)
    if isinstance(value, tuple):
        return tuple(map(static, value))
    return list(map(static, value)) if isinstance(value, list) else value


class _Symbol:
    tracer: "Tracer"
    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        flat = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, tuple | list) else [arg])]
        tracer = next(x.tracer for x in flat if isinstance(x, _Symbol))
        op = TABLE.lookup(function)
        if op is None:
            raise TABLE.unsupported(function, tracer.origin)
        return op(tracer, *args, **kwargs)

    if TYPE_CHECKING:  # the operators are filled in from tables, below

        def _operator(self, other: Any) -> Any: ...
        def __neg__(self) -> Any: ...
        def __invert__(self) -> Any: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __and__ = __or__ = __xor__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _operator


class Number(_Symbol):
    """A Python number or a size. `value` is what it is in this call; `static` reads that and records having done so."""

    def __init__(self, tracer: "Tracer", node: Node, value: Any, sources: Sequence[Any] = ()) -> None:
        self.tracer, self.node, self.value = tracer, node, value
        self.is_run_time = bool(sources)
        self._sources = sources  # a parameter's own name, or else run-time operands and open symbols
        self.settle: Callable[[], Number] | None = None

    def settled(self) -> "Number":
        """The number with Python's own type.

        The `min` or `max` of an int and a float, and whatever is made from it, is held as a float, so that the graph
        serves whichever wins. Only where the type matters is the graph tied to the winner.
        """
        return self.settle() if self.settle else self

    def assume(self) -> None:
        """Tie the graph to the values of all that it is made from, each of which is visited only once in a parse."""
        stack = [self]
        while stack:
            number = stack.pop()
            sources, number._sources = number._sources, ()
            for source in sources:
                if isinstance(source, Number):
                    stack.append(source)
                elif isinstance(source, str):
                    self.tracer.assumed[source] = number.value
                else:
                    symbols.settle(source)

    def __repr__(self) -> str:
        return repr(static(self) if self.is_run_time else self.value)

    def __str__(self) -> str:
        return str(static(self))

    def __format__(self, spec: str) -> str:
        return format(static(self), spec)

    def __hash__(self) -> int:
        return hash(static(self))

    def __bool__(self) -> bool:
        self.tracer.check_static(self.node)
        return bool(static(self) if self.is_run_time else self.value)

    def __int__(self) -> int:
        return int(static(self))

    def __float__(self) -> float:
        return float(static(self))

    def __index__(self) -> int:
        if isinstance(self.settled().value, float):
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(static(self))

    def __round__(self, digits: Any = None) -> "Number":
        return on_host(self.tracer, "round", self, *([] if digits is None else [digits]))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


def on_host(tracer: "Tracer", function: str, *operands: Any) -> Number:
    """`tracer.host`, for a user's numbers: see `Number.settled`."""

    def settled() -> Number:
        exact = [x.settled() if isinstance(x, Number) else x for x in operands]
        if function in ("min", "max"):
            first, second = exact
            winner = second if tracer.holds(second < first if function == "min" else second > first) else first
            return tracer.host(type(winner).__name__, winner) if isinstance(winner, Plain) else winner
        return tracer.host(function, *exact)

    if function in ("and_", "or_", "xor", "invert", "lshift", "rshift"):  # a float has none of these
        return settled()
    result = tracer.host(function, *operands)
    kinds = {x.node.dtype if isinstance(x, Number) else type(plain(x)) for x in operands}
    is_open = function in ("min", "max") and len(kinds) > 1
    is_open = is_open or any(isinstance(x, Number) and x.settle for x in operands)
    if is_open and result.node.dtype is float and function != "float" and not function.startswith("math."):
        result.settle = cache(settled)
    return result


class Size(tuple[Number, ...]):
    """A tensor's `.shape`."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Size(part) if isinstance(index, slice) else part

    def numel(self) -> Any:
        return math.prod(self)


class Value(_Symbol):
    """A tensor. `sizes` are its sizes in this call, as ints; `shape` has them as `Number`s."""

    def __init__(self, tracer: "Tracer", alias: Alias) -> None:
        self.tracer, self.alias = tracer, alias
        if tracer.untracked is not None:
            tracer.untracked[alias] = self

    @property
    def node(self) -> Node:
        """What the tensor holds now: an in-place op on it, or on an alias, changes this."""
        try:
            return self.alias.read()
        except AliasError as error:
            raise self.tracer.error(*error.args) from None

    @property
    def dtype(self) -> torch.dtype:
        return self.alias.first.dtype

    @property
    def ndim(self) -> int:
        return self.alias.first.rank

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.tracer.shapes[self.alias.first]

    @property
    def shape(self) -> Size:
        return Size(Number(self.tracer, build.size(self.alias.first, dim), n) for dim, n in enumerate(self.sizes))

    @property
    def device(self) -> torch.device:
        return self.tracer.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("tracer", "alias"):
            raise AttributeError(name)
        return TABLE.attribute(self, name)

    def __repr__(self) -> str:
        return f"<tensor {self.dtype} {list(self.sizes)}>"

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> NoReturn:
        raise self.tracer.error(
            "a branch cannot depend on a tensor's values", "Write torch.where(condition, ..., ...) instead."
        )

    def __float__(self) -> NoReturn:
        raise self.tracer.error(
            "a tensor's values cannot become Python numbers", "Keep it a tensor, and use torch's functions on it."
        )

    __int__ = __index__ = __float__

    def __len__(self) -> int:
        if not self.ndim:
            raise self.tracer.error("a 0-dim tensor has no length")
        self.tracer.check_static(self.shape[0].node)
        return self.sizes[0]

    def __iter__(self) -> Iterator["Value"]:
        return iter(self.unbind(0))

    def __getitem__(self, index: Any) -> "Value":
        return TABLE.attribute(self, "__getitem__")(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        TABLE.attribute(self, "__setitem__")(index, value)


class Complex(Value):
    """A complex tensor. It has no node of its own, so every op that does not know it refuses it."""

    def __init__(self, real: Value, imag: Value) -> None:
        self.tracer, self.real, self.imag = real.tracer, real, imag

    @property
    def alias(self) -> Alias:  # type: ignore[override]
        return self.real.alias

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    @property
    def node(self) -> NoReturn:
        raise self.tracer.error(
            "a complex tensor can only be reshaped, sliced, and used in +, -, *, / and exp, out of place",
            "Take torch.view_as_real of it, or its .real and .imag.",
        )


def as_pairs(x: torch.Tensor) -> torch.Tensor:
    """A complex argument, as the real tensor that the graph takes."""
    return torch.view_as_real(x.resolve_conj())


def check_overlap(target: Any, operands: Sequence[Any]) -> None:
    """Refuse an update in place from operands that PyTorch would find to be other elements of the same memory."""
    for x in operands if isinstance(target, Value) else ():
        if isinstance(x, Value) and overlap(target.alias, x.alias, x.tracer.shapes):
            raise x.tracer.error("this update in place reads elements that it writes", "clone() the operand first.")


def _tensor_operator(name: str) -> Callable[..., Any]:
    def method(self: Value, *others: Any) -> Any:
        if others and type(others[0]) is complex:
            number = partial(TABLE.SPELLINGS["torch.scalar_tensor"], self.tracer)
            dtype = torch.promote_types(self.dtype, torch.float32).to_real()
            others = (Complex(number(others[0].real, dtype=dtype), number(others[0].imag, dtype=dtype)),)
        if not all(isinstance(other, _Symbol | numbers.Real | torch.Tensor) for other in others):
            return NotImplemented
        return TABLE.attribute(self, name)(*others)

    return method


def _number_operator(function: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(isinstance(other, Number | numbers.Real) for other in others):
            return on_host(self.tracer, function, *operands)
        if isinstance(others[0], torch.Tensor):
            return FUNCTIONS[function](*(x if x is self else self.tracer.capture(others[0]) for x in operands))
        return NotImplemented

    return method


def _define_operators() -> None:
    for function in _BINARY.split():
        name = function.rstrip("_")
        setattr(Number, f"__{name}__", _number_operator(function))
        setattr(Number, f"__r{name}__", _number_operator(function, reflected=True))
        for prefix in ("", "r", "i"):
            setattr(Value, f"__{prefix}{name}__", _tensor_operator(f"__{prefix}{name}__"))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
        setattr(Number, f"__{name}__", _number_operator(name))
        setattr(Value, f"__{name}__", _tensor_operator(f"__{name}__"))
    for name in ("floor", "ceil", "trunc"):
        setattr(Number, f"__{name}__", _number_operator(f"math.{name}"))
    for name in ("__matmul__", "__rmatmul__"):
        setattr(Value, name, _tensor_operator(name))


_define_operators()
