"""Which values Python may be left to work on while a function is parsed.

Python runs a class's own code unseen by the reader, and so only once. It is therefore given only values of its own
types, and of subclasses (enums, named tuples) that add nothing to them.
"""

import enum
from types import EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import torch

CONSTANTS = (
    *(NoneType, EllipsisType, bool, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
UNARY = ("neg", "pos", "abs", "invert")
ARITHMETIC = frozenset(f"__{kind}{name}__" for name in (*BINARY, *UNARY) for kind in ("", "r", "i"))
TEXTS = {"__str__": str, "__repr__": repr, "__format__": format}
# Special methods that no operation on an instance runs. A call is inlined.
_IDLE = frozenset(
    f"__{name}__"
    for name in """
        new new_member init init_subclass class_getitem annotate_func call del
        copy deepcopy reduce reduce_ex getnewargs getstate setstate
    """.split()  # noqa: SIM905
)
_RECORD = ("_fields", "_field_defaults", "_make", "_replace", "_asdict")
_TRUSTED = frozenset({"collections", "enum", "evtc", "numbers", "torch", "typing"})
_HEAP_TYPE = 1 << 9


def package_of(thing: Any) -> str:
    """The top-level package that defines a function, a class or a module."""
    if isinstance(thing, FunctionType):  # `functools.wraps` copies `__module__`, but not the globals
        name = thing.__globals__.get("__name__")
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_record(value: Any) -> bool:
    """Whether `value` is a named tuple."""
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make")


def own_members(cls: type) -> set[str]:
    """The methods, properties and attributes that a user gave `cls` or its bases, but for fields and enum members."""
    stock = {*getattr(cls, "_fields", ()), *getattr(cls, "__members__", ()), *_RECORD}
    bases = [base for base in cls.__mro__ if base.__flags__ & _HEAP_TYPE and package_of(base) not in _TRUSTED]
    return {
        name for base in bases for name, member in vars(base).items() if name not in stock and _is_own(name, member)
    }


def _is_own(name: str, member: Any) -> bool:
    if not name.startswith("_") or not name.endswith("_"):
        return True
    function = getattr(member, "__func__", member)
    package = package_of(function) if isinstance(function, FunctionType) else "enum"
    return name.startswith("__") and package not in _TRUSTED and not package.startswith("namedtuple_")


def own_operators(cls: type) -> set[str]:
    """Those of `own_members` that Python calls by itself, such as `__mul__` and `__getitem__`."""
    return {name for name in own_members(cls) if name.startswith("__")} - _IDLE - TEXTS.keys()


def is_literal(value: Any) -> bool:
    """Whether `value` is a number, a constant or a tuple of them, in which nothing can change."""
    if type(value) is tuple:
        return all(map(is_literal, value))
    if not isinstance(value, (int, float, *CONSTANTS)) or own_members(type(value)):
        return False
    if not all(name.startswith("_") and name.endswith("_") for name in getattr(value, "__dict__", ())):
        return False
    return not isinstance(value, enum.Enum) or is_literal(value.value)
