"""The op table: which implementation each of PyTorch's functions and methods stands for, and how it is called."""

import difflib
import inspect
import numbers
import types
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from evtc.errors import EpilogueError, Origin
from evtc.frontend.aliases import AliasError
from evtc.frontend.autocast import autocasting
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Number, Value, check_overlap, plain, static
from evtc.ir import build

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_NAMESPACES = {
    "torch": torch,
    "F": F,
    "Tensor": torch.Tensor,
    "torch.special": torch.special,
    "torch.linalg": torch.linalg,
}
_KEYWORDS = {"input": "x", "axis": "dim", "keepdims": "keepdim"}
_tracer: ContextVar[Tracer] = ContextVar("tracer")

SPELLINGS: dict[str, "Op"] = {}  # by names such as "torch.sqrt", "F.gelu" and "Tensor.add_"
PROPERTIES: dict[str, "Op"] = {}
_by_identity: dict[int, tuple[Any, "Op"]] = {}  # holding the callable keeps its id in use


def current() -> Tracer:
    """The tracer that the running op was called with."""
    return _tracer.get()


def fail(reason: str, advice: str = "") -> EpilogueError:
    return current().error(reason, advice)


class Op:
    """Called as `op(tracer, *args, **kwargs)`, with the arguments of the PyTorch function that it stands for.

    Arguments are checked against the implementation's annotations, and a `Number` is made static where its
    annotation does not allow one. `out=`, `inplace=True` and the spellings that end in `_` are handled here.
    """

    def __init__(self, name: str, function: Callable[..., Any], in_place: bool = False) -> None:
        self.name, self.function, self.in_place = name, function, in_place

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        token, running = _tracer.set(tracer), tracer.group.running if tracer.group else []
        running.append((args, kwargs))
        try:
            result = self.run(args, kwargs)
            running.pop()
            return result
        except AliasError as error:
            raise fail(*error.args) from None
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, EpilogueError | RecursionError):
                raise
            raise fail(f"{self.name}: {error}") from error
        finally:
            _tracer.reset(token)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {_KEYWORDS.get(name, name): _symbolic(value) for name, value in kwargs.items()}
        out = kwargs.pop("out", None)
        bound = self.signature.bind(*map(_symbolic, args), **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = self._checked(self.signature.parameters[name], value)
        with autocasting(current(), self.name if out is None else "", bound.arguments):
            result = self.function(*bound.args, **bound.kwargs)
        if self.in_place and "inplace" in bound.arguments:  # its next parameter, if it has one, means something else
            raise fail(f"{self.name} is given too many arguments")
        if self.in_place or bound.arguments.get("inplace"):
            out = bound.args[0]
        check_overlap(out, bound.args)
        return result if out is None or out is result else assign(out, result)

    def _checked(self, parameter: inspect.Parameter, value: Any) -> Any:
        allowed = parameter.annotation
        options = allowed.__args__ if isinstance(allowed, types.UnionType) else (allowed,)
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or allowed in (Any, parameter.empty):
            return value
        if Number not in options:
            value = static(value)
        if not isinstance(value, tuple(getattr(option, "__origin__", option) for option in options)):
            name = "input" if parameter.name == "x" else parameter.name
            raise fail(f"{self.name}: '{name}' cannot be {describe(value)}")
        return value


def describe(value: Any) -> str:
    if isinstance(value, Value):
        return "a tensor"
    return "None" if value is None else f"of type {type(value.value if isinstance(value, Number) else value).__name__}"


def _symbolic(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return current().capture(value)
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_symbolic, value))
    return plain(value) if isinstance(value, numbers.Real) else value


def assign(target: Any, result: Any) -> Value:
    """Write `result` into `target` in place."""
    if not isinstance(target, Value) or not isinstance(result, Value):
        raise fail("only a single tensor can be written in place")
    if target.sizes != result.sizes:
        raise fail(f"a result of shape {result.sizes} cannot be written into a tensor of shape {target.sizes}")
    if not torch.can_cast(result.dtype, target.dtype):
        raise fail(f"a {result.dtype} result cannot be written into a {target.dtype} tensor", "Write it out of place.")
    untracked, root = current().untracked, target.alias.root
    if untracked is not None and root not in untracked and not root.argument:
        raise fail(
            "under torch.no_grad, a tensor that was made outside it cannot be changed in place",
            "Write the update out of place (x = x + y).",
        )
    node = build.convert(result.node, target.dtype)
    current().note(node)
    target.alias.write(node, current().shapes)
    return target


def register(implementation: Op, spelling: str, function: Any) -> None:
    SPELLINGS[spelling] = implementation
    _by_identity[id(function)] = function, implementation


def op(names: str, in_place: bool = True) -> Callable[[Decorated], Decorated]:
    """Implements the named functions. A bare name means that name wherever PyTorch has it, and `name_` too."""

    def define(function: Decorated) -> Decorated:
        for name in names.split():
            prefix, _, name = name.rpartition(".")
            variants = {name: Op(name, function)}
            if in_place:
                mutating = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
                variants[mutating] = Op(mutating, function, in_place=True)
            for variant, implementation in variants.items():
                for space in [prefix] if prefix else ["Tensor"] if name.startswith("__") else _NAMESPACES:
                    found = getattr(_NAMESPACES[space], variant, None)
                    if callable(found) and (prefix or space != "torch.linalg"):
                        register(implementation, f"{space}.{variant}", found)
        return function

    return define


def formula(names: str, function: Callable[..., Any], in_place: bool = True, **annotations: Any) -> None:
    """As `op`, for a lambda. Its parameters are tensors, but for `inplace` and those that `annotations` name."""
    function.__annotations__ = dict.fromkeys(function.__code__.co_varnames, Value) | {"inplace": bool} | annotations
    op(names, in_place)(function)


def own_op(function: Decorated) -> Decorated:
    """An op that PyTorch has no name for. The meanings of evtc's own calls are written with these."""
    _by_identity[id(function)] = function, Op(function.__name__, function)
    return function


def tensor_property(name: str) -> Callable[[Decorated], Decorated]:
    def define(function: Decorated) -> Decorated:
        PROPERTIES[name] = Op(name, function)
        return function

    return define


def lookup(function: Any) -> Op | None:
    """The op that this very object stands for."""
    entry = _by_identity.get(id(function))
    return entry[1] if entry else None


class _NoAttributeError(EpilogueError, AttributeError):
    """So that `hasattr` and `getattr` with a default work on a `Value`."""


def attribute(x: Value, name: str) -> Any:
    """`x.name`: a property's value, or a bound method."""
    if name in PROPERTIES:
        return PROPERTIES[name](x.tracer, x)
    if method := SPELLINGS.get(f"Tensor.{name}"):
        return partial(method, x.tracer, x)
    if x.tracer.attribute and not hasattr(torch.Tensor, name) and (own := x.tracer.attribute(x, name)):
        return own[0]
    error = unsupported(f"Tensor.{name}", x.tracer.origin)
    raise error if hasattr(torch.Tensor, name) else _NoAttributeError(error.reason, error.origin, error.advice)


GENERAL_ADVICE = "Write it with supported ops, or call it outside the function."
_ADVICE = {
    "dot inner vdot tensordot": "Write the product with @ or torch.einsum.",
    "item tolist numpy cpu": "A tensor's values cannot leave the kernel. Keep it a tensor.",
    "nonzero masked_select unique": "A result's shape cannot depend on values. Use torch.where or masked_fill.",
    "requires_grad grad is_contiguous stride data_ptr": "One kernel serves every case. Pass the answer as an argument.",
    "ScriptFunction": "Pass the plain function, without torch.jit.script.",
    "enable_grad set_grad_enabled inference_mode": "Use torch.no_grad() or .detach(), or put it around the call.",
    "cumsum cumprod sort argsort median": "Return its input, and apply it to the result.",
}


def unsupported(function: Any, origin: Origin | None = None) -> EpilogueError:
    """The error for a callable, or the name of one, that is not in the table."""
    name = function if isinstance(function, str) else _spelling(function)
    space, _, short = name.rpartition(".")
    reason = f"{name} is not supported in an epilogue"
    for names, advice in _ADVICE.items():
        if short.strip("_") in names.split():
            return EpilogueError(reason, origin, advice)
    if space not in _NAMESPACES or hasattr(_NAMESPACES[space], short):  # a name that is like another's means nothing
        return EpilogueError(reason, origin, GENERAL_ADVICE)
    known = [spelling.rpartition(".")[2] for spelling in SPELLINGS if spelling.rpartition(".")[0] == space]
    guesses = [f"{space}.{match}" for match in difflib.get_close_matches(short[:100], known, n=2, cutoff=0.7)]
    guesses = [f"{other}.{short}" for other in _NAMESPACES if f"{other}.{short}" in SPELLINGS] or guesses
    return EpilogueError(
        f"PyTorch has no {name}", origin, f"Did you mean {' or '.join(guesses[:2])}?" if guesses else ""
    )


def is_public(function: Any) -> bool:
    """Whether it is in one of the namespaces that ops come from."""
    return _spelling(function).rpartition(".")[0] in _NAMESPACES


def _spelling(function: Any) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    for space, module in _NAMESPACES.items():
        short = name.removeprefix(space.rpartition(".")[2] + "_")  # torch.special.i0 is named special_i0
        if getattr(module, short, None) is function:
            return f"{space}.{short}"
    module_name = getattr(function, "__module__", None)
    return f"{module_name}.{name}" if module_name and module_name != "builtins" else name
