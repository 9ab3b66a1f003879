"""A function's parameters, and which argument each of them gets."""

import ast
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, MethodType
from typing import Any

import torch

from evtc.frontend.wrappers import FromSource, Traced, resolve

_PLAN_OPTIONS = frozenset({"arch", "config", "autotune", "precise", "recompute"})


class BindError(Exception):
    """The arguments do not fit the parameters."""


def binding_advice(keywords: Collection[str], parameters: "Parameters") -> str:
    """For a call whose own arguments do not fit."""
    if options := sorted(_PLAN_OPTIONS.intersection(keywords).difference(parameters.named)):
        return f"Options go on a plan: evtc.Gemm(fn, {options[0]}=...)(a, b)."
    return "The accumulator is its first argument; the others follow the function in the call."


@dataclass(frozen=True)
class Parameters:
    positional: tuple[str, ...]
    position_only: int  # how many of the first take no keyword
    keyword_only: tuple[str, ...]
    rest: str | None  # *args
    extra: str | None  # **kwargs

    @staticmethod
    def of_code(code: CodeType) -> "Parameters":
        count = code.co_argcount + code.co_kwonlyargcount
        starred = iter(code.co_varnames[count:])
        rest = next(starred) if code.co_flags & inspect.CO_VARARGS else None
        extra = next(starred) if code.co_flags & inspect.CO_VARKEYWORDS else None
        positional, keyword_only = code.co_varnames[: code.co_argcount], code.co_varnames[code.co_argcount : count]
        return Parameters(positional, code.co_posonlyargcount, keyword_only, rest, extra)

    @staticmethod
    def of_syntax(node: ast.arguments) -> "Parameters":
        positional = tuple(each.arg for each in (*node.posonlyargs, *node.args))
        keyword_only = tuple(each.arg for each in node.kwonlyargs)
        rest, extra = (each.arg if each else None for each in (node.vararg, node.kwarg))
        return Parameters(positional, len(node.posonlyargs), keyword_only, rest, extra)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], defaults: Sequence[str]) -> dict[str, Any]:
        """The parameters' values, but for those of `defaults` that the call leaves out."""
        bound = dict(zip(self.positional, args, strict=False))
        by_keyword = (*self.positional[self.position_only :], *self.keyword_only)
        extra = {name: value for name, value in kwargs.items() if name not in by_keyword}
        if len(args) > len(self.positional) and not self.rest:
            surplus = len(args) - len(self.positional)
            raise BindError(f"was given {surplus} argument{'s' * (surplus > 1)} too many")
        if extra and not self.extra:
            raise BindError(f"has no parameter {_listed(list(extra))}")
        if twice := [name for name in kwargs if name in bound and name not in extra]:
            raise BindError(f"was given {_listed(twice)} both by position and by keyword")
        bound.update((name, value) for name, value in kwargs.items() if name not in extra)
        if missing := [name for name in self.named if name not in bound and name not in defaults]:
            raise BindError(f"is missing the argument{'s' * (len(missing) > 1)} {_listed(missing)}")
        if self.rest:
            bound[self.rest] = tuple(args[len(self.positional) :])
        if self.extra:
            bound[self.extra] = extra
        return bound

    @property
    def named(self) -> tuple[str, ...]:
        return *self.positional, *self.keyword_only

    def __str__(self) -> str:
        star = [f"*{self.rest or ''}"] if self.rest or self.keyword_only else []
        return ", ".join([*self.positional, *star, *self.keyword_only, *([f"**{self.extra}"] if self.extra else [])])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def signature_of(fn: Any) -> list[inspect.Parameter]:
    """The parameters that a caller of `fn` sees, the accumulator's first."""
    try:
        return list(inspect.signature(_visible(resolve(fn))).parameters.values())
    except (TypeError, ValueError):  # torch's built-in functions have none
        return [inspect.Parameter("accum", inspect.Parameter.POSITIONAL_ONLY)]


def parameter_names(fn: Any) -> tuple[str, ...]:
    """The names of `fn`'s parameters after the accumulator, less `*args`, `**kwargs` and those that a partial fills."""
    filled = fn.keywords if isinstance(fn, functools.partial) else ()
    named = (each.name for each in signature_of(fn)[1:] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return tuple(name for name in named if name not in filled)


def _visible(fn: Any) -> Any:
    if isinstance(fn, Traced | FromSource):
        return _visible(fn.function)
    if isinstance(fn, functools.partial):
        return functools.partial(_visible(fn.func), *fn.args, **fn.keywords)
    return fn.forward if isinstance(fn, torch.nn.Module) else fn


def innermost(fn: Any) -> Any:
    """The function that a call's arguments are meant for, inside any partials, modules and decorators."""
    fn = _visible(fn)
    while isinstance(fn, functools.partial | MethodType):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    return inspect.unwrap(fn)
