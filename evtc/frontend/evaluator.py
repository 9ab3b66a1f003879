"""Calls: an op adds to the graph, a built-in runs now, and a Python function is inlined."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch

from evtc import private
from evtc.errors import EpilogueError, OperandError
from evtc.frontend import builtins, contexts, cutlass, limits, ops
from evtc.frontend.binding import Applied, called
from evtc.frontend.expressions import Closure, Code, Scope
from evtc.frontend.kinds import is_literal, is_record, package_of
from evtc.frontend.native import Native
from evtc.frontend.objects import Objects
from evtc.frontend.parameters import BindError, Parameters, binding_advice
from evtc.frontend.reader import Reader
from evtc.frontend.source import Definition, find_definition
from evtc.frontend.statements import Statements, can_evaluate
from evtc.frontend.values import Number, Value, static
from evtc.frontend.wrappers import FromSource, Traced

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_RECORD_METHODS = ("_make", "_replace", "_asdict")
# Of evtc's own Python, only these parts are written in the language of epilogues.
_INLINED = (
    "evtc.epilogues",
    "evtc.api.losses",
    "evtc.api.meanings",
    "evtc.tools.bench.functions",
    "evtc.nn",
    "evtc.transformers",
)
MEANINGS: dict[Any, Any] = {}  # for each of evtc's own calls, a function that is inlined in its place


class Evaluator(Objects):
    """The state of one parse. `entry` is the function that the call's own arguments go to."""

    def __init__(self, reader: Reader, entry: Any, cleanup: ExitStack) -> None:
        super().__init__(reader)
        self.entry = entry
        self.returned: list[tuple[str, Value]] = []  # the variables in the latest `return` that had any
        self._native = Native(self, cleanup)
        self._definitions: dict[int, Definition | None] = {}  # by id of the code
        self._depth = 0
        self._in_user_code = False

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(function, Closure):
            return self._inline_closure(function, args, kwargs)
        if _is_custom_apply(function):
            raise self.tracer.error(
                "an autograd.Function cannot be inlined, since its backward would be lost",
                "Write its forward as plain PyTorch: the backward is derived from that.",
            )
        if handler := builtins.HANDLERS.get(id(function)):
            return handler(self, *args, **kwargs)
        if op := ops.lookup(function) or cutlass.helper(function):
            return self._apply(functools.partial(op, self.tracer), args, kwargs)
        if handler := builtins.find(function):
            return handler(self, *args, **kwargs)
        if isinstance(function, ops.Op):
            return self._apply(function, args, kwargs)
        if isinstance(function, FunctionType):
            return self._call_function(function, args, kwargs)
        return self._call_object(function, args, kwargs)

    def _apply(self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return op(*map(self.plain, args), **{name: self.plain(value) for name, value in kwargs.items()})

    def _call_object(self, thing: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        get = functools.partial(self.attribute, thing)
        if isinstance(thing, MethodType):
            return self.call(get("__func__"), [get("__self__"), *args], kwargs)
        if type(thing) is functools.partial:
            return self.call(get("func"), [*get("args"), *args], {**self.mapping(get("keywords")), **kwargs})
        if isinstance(thing, FromSource):
            return self.call(get("function"), args, kwargs)
        if isinstance(thing, Traced):
            casts = self.reader.fact(_casts_of, thing)
            return casts.after(self.call(get("function"), [casts.before(args[0]), *args[1:]], kwargs))
        if isinstance(thing, functools._lru_cache_wrapper):
            return self._call_cached(thing, args, kwargs)
        if isinstance(thing, torch.nn.Module) and private.is_compiled_module(thing):
            return self.call(get(private.COMPILED_MODULE), args, kwargs)
        if not callable(thing):
            raise TypeError(f"{self.type_of(thing).__name__!r} object is not callable")
        is_python = not isinstance(thing, type) and isinstance(type(thing).__call__, FunctionType)
        if is_python and (package_of(type(thing)) != "torch" or isinstance(thing, torch.nn.Module)):
            return self.call(self.attribute(type(thing), "__call__"), [thing, *args], kwargs)
        if "torch" in (package_of(thing), package_of(type(thing)), package_of(getattr(thing, "__objclass__", None))):
            raise ops.unsupported(thing, self.tracer.origin)
        raise builtins.cannot_call(self, thing)

    def _call_cached(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """With static arguments it is the cache that knows the answer, so that is asked on each call."""
        if not all(map(_is_static, (*args, *kwargs.values()))):
            return self.call(self.attribute(function, "__wrapped__"), args, kwargs)
        step = Applied(called, static(tuple(args)), static(tuple(kwargs.items())))
        return self.reader.take("apply", function, step, step(function), function.__name__)

    def _call_function(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function = MEANINGS.get(function, function)
        module = str(dict.get(function.__globals__, "__name__"))
        if function is torch.nn.Module.__call__:
            return self._call_module(args[0], args[1:], kwargs)
        if function is private.is_plain_linear:
            return self.reader.fact(function, args[0])
        if self._native.owns(function):
            return self._native.call(function, args, kwargs)
        if module.startswith("evtc.frontend."):  # a method of a value
            return function(*args, **kwargs)
        if module == "collections" and function.__code__.co_name in _RECORD_METHODS:
            if is_record(args[0]) and self.reader.is_outside(args[0]):
                raise builtins.cannot_call(self, function)
            return function(args[0], *map(self.contents, args[1:]), **kwargs)
        if package_of(function) == "torch" and not module.startswith("torch.nn.modules."):
            return self._call_torch(function, args, kwargs)
        if package_of(function) == "evtc" and not module.startswith(_INLINED):
            raise builtins.cannot_call(self, function)
        return self._inline(function, args, kwargs)

    def _call_torch(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A function of torch's that is no op. It may be plain Python, as FlexAttention's `and_masks` is."""
        if private.COMPILED_FUNCTION in vars(function):
            return self.call(self.attribute(function, private.COMPILED_FUNCTION), args, kwargs)
        if block := contexts.decorator_of(self, function):
            return block(self.attribute(function, "__wrapped__"))(*args, **kwargs)
        origin = self.tracer.origin
        if ops.is_public(function):
            raise ops.unsupported(function, origin)
        try:
            return self._inline(function, args, kwargs)
        except EpilogueError as error:
            if error.origin and error.origin != origin and not error.origin.file.startswith(_TORCH):
                raise  # from a function of the user's that it called
            reason = f"torch's {function.__name__} cannot be compiled: {error.reason}"
            raise EpilogueError(reason, origin, ops.GENERAL_ADVICE) from error

    def _call_module(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        reader = self.reader
        if reader.fact(_has_hooks, module) if reader.is_outside(module) else reader.fact(_any_hooks, type(module)):
            raise self.tracer.error(
                f"this {type(module).__name__} has hooks, which a compiled epilogue would not run",
                "Remove the hooks, or call its `forward` to leave them out.",
            )
        return self.call(self.attribute(module, "forward"), args, kwargs)

    def _inline(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        code = function.__code__
        if id(code) not in self._definitions:
            self._definitions[id(code)] = find_definition(code, function.__globals__)
        definition = self._definitions[id(code)]
        is_library = _is_library(function)
        place = Code(function, code.co_name, definition.lines if definition else (), is_library and self._in_user_code)
        parameters = Parameters.of_code(code)
        if self._depth == 0:
            self.tracer.origin = place.origin(code.co_firstlineno)
        variables = self._bind(function, parameters, args, kwargs)
        with self._entered(is_library):
            cells = dict(self._cells(function))
            if definition is None or not can_evaluate(definition.node):
                return self._native.run(place, parameters, variables, cells)
            return Statements(self, place, Scope({**cells, **variables}, parameters)).run(definition.node)

    def _inline_closure(self, closure: Closure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        parameters = Parameters.of_syntax(closure.node.args)
        try:
            variables = {**closure.defaults, **parameters.bind(args, kwargs, list(closure.defaults))}
        except BindError as error:
            raise self.tracer.error(f"{closure.place.name}({parameters}) {error}") from None
        with self._entered(_is_library(closure.place.function)):
            return Statements(self, closure.place, Scope(variables, parameters, closure.scope)).run(closure.node)

    def _bind(
        self, function: FunctionType, parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        defaults, keyword_defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        positions = dict(zip(reversed(parameters.positional), range(-1, -1 - len(defaults), -1), strict=False))
        try:
            variables = parameters.bind(args, kwargs, [*positions, *keyword_defaults])
        except BindError as error:
            reason = f"{function.__name__}({parameters}) {error}"
            if self._depth and function is not self.entry:
                raise self.tracer.error(reason) from None
            raise OperandError(reason, self.tracer.origin, binding_advice(kwargs, parameters)) from None
        reader = self.reader
        for name in (name for name in parameters.named if name not in variables):
            attribute, key = ("__defaults__", positions[name]) if name in positions else ("__kwdefaults__", name)
            holder = getattr(function, attribute)
            read = reader.record("attribute", reader.adopt(function), attribute, holder)
            variables[name] = reader.value(reader.record("item", read, key, holder[key], name))
        return variables

    def _cells(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        for index, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ):
            try:
                contents = cell.cell_contents
            except ValueError:  # not yet assigned, which matters only if it is used
                continue
            yield name, self.reader.take("cell", function, index, contents, name)

    @contextmanager
    def _entered(self, is_library: bool) -> Iterator[None]:
        """After an exception the origin stays where that arose."""
        self.count_step()
        if self._depth >= limits.MAX_DEPTH:
            raise self.tracer.error(
                f"helpers are inlined, and these pass the limit of {limits.MAX_DEPTH} calls within calls",
                "A recursive helper must stop on a static value; a loop has no such limit.",
            )
        origin, in_user_code = self.tracer.origin, self._in_user_code
        self._depth, self._in_user_code = self._depth + 1, in_user_code or not is_library
        try:
            yield
        finally:
            self._depth, self._in_user_code = self._depth - 1, in_user_code
        self.tracer.origin = origin

    def global_value(self, function: Any, name: str) -> Any:
        if name in function.__code__.co_freevars:
            raise NameError(f"the variable {name!r} of the enclosing function has no value yet")
        if name in function.__globals__:
            return self.reader.take("global", function, name, function.__globals__[name], name)
        if name in function.__builtins__:
            return self.reader.take("builtin", function, name, function.__builtins__[name], name)
        raise NameError(f"name {name!r} is not defined")

    def import_module(self, function: FunctionType, name: str, members: Sequence[str], level: int) -> Any:
        module = __import__(name, function.__globals__, None, members, level)
        self.reader.adopt(module)
        return module

    def name_value(self, name: str, value: Any) -> None:
        """Note the variable that first held a tensor, for generated code and for the names of outputs."""
        origin = self.tracer.origins.get(value.alias.first) if isinstance(value, Value) else None
        if origin is not None and not origin.variable and value.alias.first.op != "input":
            self.tracer.origins[value.alias.first] = replace(origin, variable=name)


def _is_library(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return is_standard or package_of(function) in ("torch", "evtc", "numpy")


def _is_custom_apply(function: Any) -> bool:
    """`apply` is written in Python up to torch 2.13, and in C from 2.14."""
    owner = function.__self__ if isinstance(function, MethodType | BuiltinMethodType) else None
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply"


def _has_hooks(module: torch.nn.Module) -> bool:
    return private.has_own_hooks(module) or any(private.GLOBAL_HOOKS)


def _any_hooks(cls: type) -> bool:
    """For a module that the function has just made."""
    return any(private.GLOBAL_HOOKS)


def _is_static(thing: Any) -> bool:
    return all(map(_is_static, thing)) if isinstance(thing, tuple) else isinstance(thing, Number) or is_literal(thing)


def _casts_of(traced: Traced) -> Any:
    return traced.casts
