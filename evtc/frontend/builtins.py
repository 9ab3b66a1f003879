"""The functions of Python and its libraries that are run at parse time, since they change nothing outside."""

import contextlib
import enum
import functools
import itertools
import numbers
import operator
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, ModuleType
from typing import Any

import torch

from evtc.frontend import contexts
from evtc.frontend.objects import Objects
from evtc.frontend.reader import package_of
from evtc.frontend.values import Number, Value, static

Handler = Callable[..., Any]  # takes the `Objects`, then the function's own arguments

# These work on symbolic values as they stand.
_GENERIC = (
    *(all, any, dict, divmod, enumerate, frozenset, list, next, reversed, set, slice, sum, tuple, zip),
    *(OrderedDict, itertools.chain, itertools.islice, itertools.pairwise, itertools.zip_longest),
)
# These need the values of numbers.
_STATIC = (
    *(ascii, chr, format, issubclass, ord, repr, str),
    *(torch.device, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast, torch.broadcast_shapes),
)
_OPERATORS = """
    add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift abs neg pos invert eq ne lt le gt ge
"""
_SETTINGS = (
    *(torch.get_default_dtype, torch.is_inference_mode_enabled),
    *(torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling),
)
_SEARCHES = frozenset({"count", "get", "index", "pop", "remove", "setdefault", "add", "discard"})
_MISSING = object()


def find(function: Any) -> Handler | None:
    """How to evaluate a call of `function`, where this module knows."""
    if id(function) in _HANDLERS:
        return _HANDLERS[id(function)]
    if isinstance(function, type):
        return _constructor(function)
    if isinstance(function, MethodDescriptorType) and function.__objclass__ in (str, list, tuple, dict):
        return lambda objects, owner, *args, **kwargs: objects.call(
            objects.attribute(owner, function.__name__), args, kwargs
        )
    if isinstance(function, BuiltinFunctionType | MethodWrapperType):
        owner = function.__self__
        if isinstance(owner, ModuleType):
            return functools.partial(_math, function) if owner.__name__ == "math" else None
        return None if owner is None else functools.partial(_method, function)
    if type(function).__name__ == "ufunc" and package_of(type(function)) == "numpy":
        return functools.partial(_numpy, function)
    return None


def _constructor(cls: type) -> Handler | None:
    if issubclass(cls, BaseException) or (tuple in cls.__mro__ and hasattr(cls, "_fields")):
        return lambda objects, *args, **kwargs: cls(*args, **kwargs)
    if package_of(cls) == "numpy" and issubclass(cls, numbers.Real):
        return functools.partial(_numpy, cls)
    if issubclass(cls, enum.Enum):
        return functools.partial(_static, cls)
    if issubclass(cls, torch.nn.Module) and cls.__module__.startswith("torch.nn.modules"):
        return functools.partial(_module, cls)
    return None


def _generic(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(objects.plain, args), **kwargs)


def _math(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    objects.tracer.check_bits(function.__name__, [arg.value if isinstance(arg, Number) else arg for arg in args])
    return _generic(function, objects, *args, **kwargs)


def _static(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    return function(*(static(objects.plain(arg)) for arg in args), **{k: static(v) for k, v in kwargs.items()})


def _method(method: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a string or of a container that the function made itself."""
    owner, name = method.__self__, method.__name__
    if objects.reader.is_outside(owner) or objects.reader.is_outside(method):
        raise cannot_call(objects, method)
    if isinstance(owner, list):
        objects.tracer.check_length(len(owner))
    if name in _SEARCHES:
        objects.identify([*args[:1], *owner])
    elif name not in ("append", "insert"):
        args = tuple(map(objects.plain, args))
    return method(*args, **_with_key(objects, kwargs))


def _numpy(function: Any, objects: Objects, /, *args: Any) -> Any:
    if not all(isinstance(arg, Number | int | float) for arg in args):
        raise objects.tracer.error(
            f"numpy.{function.__name__} takes only numbers here", "Use torch's function instead."
        )
    return function(*static(args)).item()


def _module(cls: type, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    module = cls(*static(args), **{name: static(value) for name, value in kwargs.items()})
    if list(module.parameters(recurse=False)) or list(module.buffers(recurse=False)):
        raise objects.tracer.error(
            f"a new {cls.__name__} would have new parameters on each call", "Make it outside the function."
        )
    return module


def _forwarded(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _callback(objects: Objects, function: Any) -> Callable[..., Any]:
    return lambda *args: objects.call(function, args, {})


def _with_key(objects: Objects, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "key": _callback(objects, kwargs["key"])} if callable(kwargs.get("key")) else kwargs


def _higher_order(function: Any, objects: Objects, callback: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(_callback(objects, callback or bool), *map(objects.plain, args), **kwargs)


def _partial(objects: Objects, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Given a partial, Python would copy that one's arguments, unseen by the reader.
    return functools.partial(_forwarded, function, *args, **kwargs)


def _sorted(objects: Objects, items: Any, /, **kwargs: Any) -> Any:
    return sorted(objects.contents(items), **_with_key(objects, kwargs))


def _accumulate(objects: Objects, items: Any, func: Any = operator.add, **kwargs: Any) -> Any:
    return itertools.accumulate(objects.contents(items), _callback(objects, func), **kwargs)


def _product(objects: Objects, *factors: Any, repeat: Any = 1) -> Any:
    return objects.iterate(itertools.product(*map(objects.contents, factors), repeat=static(repeat)))


def _iter(objects: Objects, source: Any, *sentinel: Any) -> Any:
    """With a sentinel it may never end."""
    return objects.iterate(iter(_callback(objects, source), *sentinel)) if sentinel else iter(objects.plain(source))


def _range(objects: Objects, *args: Any) -> range:
    return objects.tracer.short(range(*args))


def _isinstance(objects: Objects, thing: Any, classes: Any) -> bool:
    if isinstance(thing, Value) and issubclass(torch.Tensor, classes):
        return True
    if isinstance(thing, Value | Number | tuple):
        return issubclass(objects.type_of(thing), classes)
    return isinstance(thing, classes)


def _getattr(objects: Objects, owner: Any, name: str, default: Any = _MISSING) -> Any:
    return objects.attribute(owner, name) if default is _MISSING or objects.has(owner, name) else default


def _print(objects: Objects, *args: Any, **kwargs: Any) -> None:
    """Prints once, when the function is parsed. Showing a number does not tie the graph to its value."""
    print(*(arg.value if isinstance(arg, Number) else arg for arg in args), **kwargs)


def _check(objects: Objects, condition: Any, message: Any = None) -> None:
    if not objects.truth(condition):
        raise RuntimeError(objects.call(message, [], {}) if message else "a condition given to torch._check is false")


def _setting(getter: Any, objects: Objects) -> Any:
    return objects.reader.fact(_ask, getter)


def _ask(getter: Callable[[], Any]) -> Any:
    return getter()


def _operator(function: Any, objects: Objects, *operands: Any) -> Any:
    return objects.operate(function, *operands)


def cannot_call(objects: Objects, function: Any) -> Exception:
    name = getattr(function, "__qualname__", None) or f"a {objects.type_of(function).__name__}"
    return objects.tracer.error(
        f"{name} cannot be called in an epilogue", "Call it outside the function, and pass the result as an argument."
    )


def _handlers() -> dict[int, Handler]:
    handlers: dict[Any, Handler] = {
        abs: functools.partial(_operator, operator.abs),
        pow: functools.partial(_operator, pow),
        bool: Objects.truth,
        callable: lambda objects, thing: callable(thing),
        getattr: _getattr,
        hasattr: Objects.has,
        isinstance: _isinstance,
        iter: _iter,
        len: Objects.length,
        print: _print,
        range: _range,
        sorted: _sorted,
        super: lambda objects, *args: super(*args),
        type: Objects.type_of,
        functools.partial: _partial,
        _forwarded: lambda objects, function, /, *args, **kwargs: objects.call(function, args, kwargs),
        itertools.accumulate: _accumulate,
        itertools.product: _product,
        operator.getitem: Objects.item,
        operator.not_: lambda objects, thing: not objects.truth(thing),
        torch.is_tensor: lambda objects, thing: isinstance(thing, Value),
        torch._check: _check,
        torch.is_grad_enabled: lambda objects: (
            objects.tracer.untracked is None and _setting(torch.is_grad_enabled, objects)
        ),
        torch.no_grad: contexts.no_grad,
        torch.autocast: contexts.autocast,
        torch.cuda.amp.autocast: lambda objects, enabled=True, dtype=torch.float16: contexts.autocast(
            objects, "cuda", dtype, enabled
        ),
        torch.profiler.record_function: contexts.no_effect,
        contextlib.nullcontext: contexts.no_effect,
        torch.Size: lambda objects, sizes=(): tuple(objects.contents(sizes)),
    }
    groups: list[tuple[Handler, Any]] = [
        (_generic, _GENERIC),
        (_static, _STATIC),
        (_higher_order, (filter, map, functools.reduce, itertools.starmap)),
        (_operator, [getattr(operator, name) for name in _OPERATORS.split()]),
        (_setting, _SETTINGS),
    ]
    for handler, functions in groups:
        handlers.update({function: functools.partial(handler, function) for function in functions})
    return {id(function): handler for function, handler in handlers.items()}


_HANDLERS = _handlers()
