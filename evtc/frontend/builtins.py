"""The functions of Python and its libraries that are run at parse time, since they change nothing outside."""

import abc
import contextlib
import enum
import functools
import itertools
import numbers
import operator
import typing
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, ModuleType, UnionType
from typing import Any

import torch

from evtc import private
from evtc.frontend import contexts, ops
from evtc.frontend.binding import Applied, called
from evtc.frontend.kinds import ARITHMETIC, is_literal, own_members, own_operators, package_of
from evtc.frontend.objects import Inner, Objects
from evtc.frontend.spec import TensorSpec
from evtc.frontend.values import Number, Value, static

Handler = Callable[..., Any]  # takes the `Objects`, then the function's own arguments

# These only move items about, so the items may be anything.
_MOVERS = (enumerate, list, reversed, tuple, zip, itertools.chain, itertools.islice, itertools.pairwise)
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
    *(torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting),
)
_SEARCHES = frozenset({"count", "get", "index", "pop", "remove", "setdefault", "add", "discard"})
_MISSING = object()
# The tests of `isinstance` that look only at a class.
_BY_CLASS = tuple(meta.__instancecheck__ for meta in (type, abc.ABCMeta, type(torch.nn.Parameter)))
_LEGACY_TYPE = type(torch.BoolTensor)


def find(function: Any) -> Handler | None:
    """How to evaluate a call of a class, a method or a function of numbers, where this module knows."""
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
    if issubclass(cls, BaseException):
        return lambda objects, *args, **kwargs: cls(*args, **kwargs)
    if tuple in cls.__mro__ and hasattr(cls, "_fields"):
        is_plain = own_operators(cls) <= ARITHMETIC and not own_members(cls) & {"__new__", "__init__"}
        return functools.partial(_record, cls) if is_plain else None
    if package_of(cls) == "numpy" and issubclass(cls, numbers.Real):
        return functools.partial(_numpy, cls)
    if issubclass(cls, enum.Enum):
        return lambda objects, value: objects.reader.given(_static(cls, objects, value))
    if issubclass(cls, torch.nn.Module) and cls.__module__.startswith("torch.nn.modules"):
        return functools.partial(_module, cls)
    return None


def _record(cls: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    passed = {*cls._fields[: len(args)], *kwargs}
    items = zip(cls._fields, cls(*args, **kwargs), strict=True)
    return cls._make(item if name in passed else objects.reader.given(item) for name, item in items)


def _plainly(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(objects.plain, args), **objects.plain(kwargs))


def _mover(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(objects.contents, args), **objects.plain(kwargs))


def _iterables(objects: Objects, args: Iterable[Any]) -> list[Any]:
    return [objects.contents(arg) if isinstance(arg, Iterable) else arg for arg in args]


def _math(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    objects.tracer.check_bits(function.__name__, [arg.value if isinstance(arg, Number) else arg for arg in args])
    return _plainly(function, objects, *_iterables(objects, args), **kwargs)


def _static(function: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    keywords = {name: static(value) for name, value in objects.plain(kwargs).items()}
    return function(*(static(objects.plain(arg)) for arg in args), **keywords)


def _method(method: Any, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a string or of a container that the function made itself."""
    owner, name = method.__self__, method.__name__
    if objects.reader.is_outside(owner) or objects.reader.is_outside(method):
        raise cannot_call(objects, method)
    if isinstance(owner, list):
        objects.tracer.check_length(len(owner))
    if isinstance(owner, dict) and name == "update":
        return method(_dict(dict, objects, *args, **kwargs))
    if isinstance(owner, list) and name == "sort":
        return method(**_ordering(objects, **kwargs))
    if not isinstance(owner, list | tuple | dict | set):
        return _plainly(method, objects, *(map(objects.contents, args) if name == "join" else args), **kwargs)
    if isinstance(owner, list | tuple) and name in ("index", "insert", "pop"):
        objects.plain(args[1:] if name == "index" else args[:1])  # these are positions
    if name in _SEARCHES:
        objects.identify([*args[:1], *owner])
    elif name == "extend":
        args = tuple(map(objects.contents, args))
    elif name not in ("append", "insert"):
        args = tuple(map(objects.plain, _iterables(objects, args)))
    return method(*args, **kwargs)


def _numpy(function: Any, objects: Objects, /, *args: Any) -> Any:
    if not all(isinstance(arg, Number | int | float) for arg in args):
        raise objects.tracer.error(
            f"numpy.{function.__name__} takes only numbers here", "Use torch's function instead."
        )
    return function(*static(args)).item()


def _module(cls: type, objects: Objects, /, *args: Any, **kwargs: Any) -> Any:
    if cls.__module__.endswith(".container"):  # it only holds other modules
        module = cls(*(args if cls is torch.nn.Sequential else map(objects.contents, args)), **objects.plain(kwargs))
    else:
        module = _static(cls, objects, *args, **kwargs)
    if list(module.parameters(recurse=False)) or list(module.buffers(recurse=False)):
        raise objects.tracer.error(
            f"a new {cls.__name__} would have new parameters on each call", "Make it outside the function."
        )
    return module


def _callback(objects: Objects, function: Any) -> Callable[..., Any]:
    return lambda *args: objects.call(function, args, {})


def _ordering(objects: Objects, key: Any = None, **options: Any) -> dict[str, Any]:
    """The keywords of a function that compares items."""
    return {"key": lambda x: objects.plain(x if key is None else objects.call(key, [x], {})), **objects.plain(options)}


def _sorted(objects: Objects, items: Any, /, **kwargs: Any) -> Any:
    return sorted(objects.contents(items), **_ordering(objects, **kwargs))


def _choose(function: Any, objects: Objects, /, *args: Any, default: Any = _MISSING, **kwargs: Any) -> Any:
    """`min` and `max`."""
    items = list(objects.contents(args[0]) if len(args) == 1 else args)
    if not items and default is not _MISSING:
        return default
    return function(items, **_ordering(objects, **kwargs)) if kwargs else _op(function, objects, items)


def _op(function: Any, objects: Objects, *args: Any) -> Any:
    """The form of a built-in function that leaves numbers to be read at run time."""
    return objects.call(ops.lookup(function), [objects.tracer, *args], {})


def _conversion(function: Any, objects: Objects, /, *args: Any) -> Any:
    """`float` and `int`. An outside object is asked again on each call."""
    if len(args) == 1 and objects.reader.is_outside(args[0]):
        return objects.reader.take("apply", args[0], function, function(args[0]))
    return _op(function, objects, *args)


def _sum(objects: Objects, items: Any, /, start: Any = 0) -> Any:
    terms = list(objects.contents(items))
    if all(type(term) in (int, float) for term in (start, *terms)):
        return sum(terms, start)
    return functools.reduce(functools.partial(objects.operate, operator.add), terms, start)


def _set(kind: Any, objects: Objects, items: Any = (), /) -> Any:
    items = list(objects.contents(items))
    objects.identify(items)
    return kind(items)


def _dict(kind: Any, objects: Objects, source: Any = (), /, **kwargs: Any) -> Any:
    pairs = objects.mapping(source).items() if isinstance(source, Mapping) else objects.contents(source)
    result = kind(map(objects.contents, pairs), **kwargs)
    objects.identify(list(result))
    return result


def _map(objects: Objects, function: Any, /, *sources: Any, **kwargs: Any) -> Any:
    return _mover(functools.partial(map, _callback(objects, function)), objects, *sources, **kwargs)


def _filter(objects: Objects, test: Any, items: Any, /) -> Any:
    return (x for x in objects.contents(items) if objects.truth(x if test is None else objects.call(test, [x], {})))


def _starmap(objects: Objects, function: Any, rows: Any, /) -> Any:
    return itertools.starmap(_callback(objects, function), map(objects.contents, objects.contents(rows)))


def _reduce(objects: Objects, function: Any, items: Any, /, *initial: Any) -> Any:
    return functools.reduce(_callback(objects, function), objects.contents(items), *initial)


def _partial(objects: Objects, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, functools.partial):  # Python would copy that one's arguments, unseen by the reader
        return functools.partial(called, function, *args, **kwargs)
    return functools.partial(function, *args, **kwargs)


def _accumulate(objects: Objects, items: Any, func: Any = operator.add, **kwargs: Any) -> Any:
    return itertools.accumulate(objects.contents(items), _callback(objects, func), **kwargs)


def _product(objects: Objects, *factors: Any, repeat: Any = 1) -> Any:
    return objects.iterate(itertools.product(*map(objects.contents, factors), repeat=static(repeat)))


def _iter(objects: Objects, source: Any, *sentinel: Any) -> Any:
    """With a sentinel it may never end."""
    if not sentinel:
        return iter(objects.contents(source))
    return objects.iterate(iter(lambda: objects.plain(objects.call(source, [], {})), *objects.plain(sentinel)))


def _range(objects: Objects, *args: Any) -> range:
    return objects.tracer.short(_plainly(range, objects, *args))


def _isinstance(objects: Objects, thing: Any, classes: Any) -> bool:
    if isinstance(classes, tuple):
        return any(_isinstance(objects, thing, each) for each in classes)
    reader = objects.reader
    if origin := typing.get_origin(classes):
        reader.pin(classes) if reader.is_outside(classes) else None
        return _isinstance(objects, thing, typing.get_args(classes) if origin in (typing.Union, UnionType) else origin)
    is_symbol = isinstance(thing, Value | Number | Inner)
    if type(classes).__instancecheck__ in _BY_CLASS if isinstance(classes, type) else True:
        if isinstance(thing, Value) and issubclass(torch.Tensor, classes):
            return True
        return issubclass(objects.type_of(thing), classes) or (not is_symbol and isinstance(thing, classes))
    found = reader.original(thing)
    if isinstance(classes, _LEGACY_TYPE):  # such as torch.BoolTensor, which stands for a dtype and a device
        if not isinstance(thing, Value):
            return False
        device = found.device if isinstance(found, torch.Tensor) else thing.device
        wanted = classes.dtype, "cuda" if classes.is_cuda else "cpu", classes.layout
        return (thing.dtype, device.type, torch.strided) == wanted
    if reader.is_outside(thing) or (found is not thing and not isinstance(found, TensorSpec)):
        return bool(reader.fact(Applied(_passes, (type(classes).__instancecheck__, classes)), thing))
    if isinstance(thing, Value) and package_of(classes) == "torch":
        return isinstance(torch.empty(0, device="meta"), classes)
    if isinstance(thing, Number) or is_literal(thing):
        return isinstance(static(thing), classes)
    raise objects.tracer.error(
        f"{classes.__name__} has its own test for instances, which cannot be run on a value that the function makes",
        "Test the value's type, dtype or shape instead.",
    )


def _passes(thing: Any, check: Callable[[type, Any], bool], cls: type) -> bool:
    """Dynamo follows this call, and guards what it reads. Given `isinstance`, it would only run it once."""
    return type(thing) is cls or check(cls, thing)


def _getattr(objects: Objects, owner: Any, name: str, default: Any = _MISSING) -> Any:
    return objects.attribute(owner, name) if default is _MISSING or objects.has(owner, name) else default


def _print(objects: Objects, *args: Any, **kwargs: Any) -> None:
    """Prints once, when the function is parsed. Showing a number does not tie the graph to its value."""
    print(*(arg.value if isinstance(arg, Number) else arg for arg in args), **kwargs)


def _check(objects: Objects, condition: Any, message: Any = None) -> None:
    if not objects.truth(condition):
        raise RuntimeError(objects.call(message, [], {}) if message else "a condition given to torch._check is false")


def _setting(getter: Any, objects: Objects) -> Any:
    return objects.reader.fact(called, getter)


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
        all: lambda objects, items: all(map(objects.truth, objects.contents(items))),
        any: lambda objects, items: any(map(objects.truth, objects.contents(items))),
        bool: lambda objects, x=False: _op(bool, objects, x) if isinstance(x, Number) else objects.truth(x),
        filter: _filter,
        map: _map,
        next: lambda objects, items, *default: next(objects.contents(items), *default),
        sum: _sum,
        callable: lambda objects, thing: callable(thing),
        getattr: _getattr,
        hasattr: Objects.has,
        isinstance: _isinstance,
        iter: _iter,
        len: lambda objects, x: _op(len, objects, x) if isinstance(x, Value) else objects.length(x),
        print: _print,
        range: _range,
        sorted: _sorted,
        super: lambda objects, *args: super(*args),
        type: Objects.type_of,
        functools.partial: _partial,
        called: lambda objects, function, /, *args, **kwargs: objects.call(function, args, kwargs),
        itertools.accumulate: _accumulate,
        itertools.product: _product,
        itertools.starmap: _starmap,
        itertools.zip_longest: lambda objects, *sources, **fill: itertools.zip_longest(
            *map(objects.contents, sources), **fill
        ),
        functools.reduce: _reduce,
        operator.getitem: Objects.item,
        operator.not_: lambda objects, thing: not objects.truth(thing),
        torch.is_tensor: lambda objects, thing: isinstance(thing, Value),
        private.check: _check,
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
        (_mover, _MOVERS),
        (_plainly, (divmod, slice)),
        (_static, _STATIC),
        (_choose, (min, max)),
        (_conversion, (float, int)),
        (_set, (set, frozenset)),
        (_dict, (dict, OrderedDict)),
        (_operator, [getattr(operator, name) for name in _OPERATORS.split()]),
        (_setting, _SETTINGS),
    ]
    for handler, functions in groups:
        handlers.update({function: functools.partial(handler, function) for function in functions})
    return {id(function): handler for function, handler in handlers.items()}


HANDLERS = _handlers()  # by id of the function
