"""`epilogue`, and the objects that stand for a function: one made from a string, and one that has been traced."""

import ast
import functools
import hashlib
import io
import linecache
import math
import sys
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

import torch

from evtc.errors import EpilogueError, EvtcError, Origin
from evtc.frontend import cutlass
from evtc.frontend.results import flatten
from evtc.frontend.spec import TensorSpec
from evtc.ir.graph import Graph
from evtc.ir.text import to_text

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


@overload
def epilogue(fn: str) -> Callable[..., Any]: ...
@overload
def epilogue(fn: Decorated) -> Decorated: ...
def epilogue(fn: Any) -> Any:
    """Mark a function whose first parameter is the accumulator. It stays callable as plain Python.

    Names resolve by the object that they refer to, so aliases work. Helpers that torch writes in plain Python, such as
    FlexAttention's `and_masks`, are inlined as your own are.

    A string is run as Python, with `torch`, `F`, `math` and `evtc` in scope; the epilogue is the last function that
    it defines, or the lambda that it ends with.
    """
    if isinstance(fn, str):
        return from_source(fn)
    check_callable(fn)
    return fn


def check_callable(fn: Any) -> None:
    if isinstance(fn, type) and not cutlass.helper(fn):
        raise EpilogueError(f"{fn.__name__} is a class", advice=f"Pass an instance of it: {fn.__name__}(...).")
    if not callable(fn):
        raise EpilogueError(
            f"an epilogue is a function, but this is a {type(fn).__name__}",
            advice="Pass a function whose first parameter is the accumulator, and then its other arguments.",
        )


class FromSource:
    """A function that pickles as the string that it was made from."""

    def __init__(self, source: str, function: Callable[..., Any]) -> None:
        self.source, self.function = source, function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return epilogue, (self.source,)


@functools.lru_cache(maxsize=256)
def from_source(source: str) -> FromSource:
    text = textwrap.dedent(io.StringIO(source.removeprefix("\ufeff"), newline=None).read())
    file = f"<epilogue {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}>"
    linecache.cache[file] = len(text), None, io.StringIO(text).readlines(), file
    scope = {"__name__": "<epilogue>", "torch": torch, "F": torch.nn.functional, "math": math}
    scope["evtc"] = sys.modules["evtc"]
    try:
        function = _run(ast.parse(text, file), file, scope)
    except SyntaxError as error:
        start, line = (error.offset or 1) - 1, (error.text or "").rstrip("\n")
        origin = Origin(file, error.lineno or 1, "<module>", line, start, start + 1)
        raise EpilogueError(f"the source is not valid Python: {error.msg}", origin) from None
    except Exception as error:
        advice = "A string is Python source. Pass an activation itself, such as F.gelu." if text.isidentifier() else ""
        raise EpilogueError(f"running the source raised {type(error).__name__}: {error}", advice=advice) from error
    if not callable(function):
        raise EpilogueError("the source defines no function", advice="Write `def name(accum): ...` or a lambda.")
    return FromSource(source, function)


def _run(tree: ast.Module, file: str, scope: dict[str, Any]) -> Any:
    if tree.body and isinstance(last := tree.body[-1], ast.Expr) and not isinstance(last.value, ast.Constant):
        exec(compile(ast.Module(tree.body[:-1], []), file, "exec", dont_inherit=True), scope)
        return eval(compile(ast.Expression(last.value), file, "eval", dont_inherit=True), scope)
    exec(compile(tree, file, "exec", dont_inherit=True), scope)
    names = [statement.name for statement in tree.body if isinstance(statement, ast.FunctionDef)]
    return scope[names[-1]] if names else None


@dataclass(frozen=True)
class Casts:
    """What a trace's examples add to its function."""

    float32_accumulator: bool = False
    outputs: tuple[torch.dtype | None, ...] = ()  # empty where no example names an output
    layouts: tuple[tuple[bool, ...], ...] = ()  # for each, its last dimensions: False is a new one of size 1

    def before(self, accum: Any) -> Any:
        return accum.to(torch.float32) if self.float32_accumulator and accum.dtype != torch.float64 else accum

    def after(self, result: Any) -> Any:
        if not self.outputs:
            return result
        tensors, structure = flatten(result)
        if len(tensors) != len(self.outputs):
            raise EpilogueError(
                f"the function returned {len(self.outputs)} tensors when it was traced, but {len(tensors)} now",
                advice="Trace it again with examples like this call's arguments.",
            )
        for index, (dtype, layout) in enumerate(zip(self.outputs, self.layouts, strict=True)):
            x = tensors[index] if dtype is None else tensors[index].to(dtype)
            tensors[index] = x if all(layout) else x[(..., *(slice(None) if is_old else None for is_old in layout))]
        return structure.pack(tensors)


class Traced:
    """A function, parsed and typed from examples. It goes wherever the function goes, with other shapes too."""

    def __init__(self, function: Any, casts: Casts, examples: dict[str, Any]) -> None:
        self.function, self.casts, self.examples = function, casts, examples
        self.graph = Graph((), ())
        self.inputs: dict[str, TensorSpec] = {}
        self.outputs: dict[str, TensorSpec] = {}

    def __call__(self, accum: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.casts.after(self.function(self.casts.before(accum), *args, **kwargs))

    def __repr__(self) -> str:
        return to_text(self.graph, notes=True)

    def _repr_svg_(self) -> str | None:
        """For notebooks, which show the text where this is None."""
        from evtc.ir import picture

        try:
            return picture.to_svg(self.graph) if picture.fits(self.graph) else None
        except EvtcError as error:
            warnings.warn(str(error), stacklevel=1)
            return None


def identity(accum: Any) -> Any:
    return accum


def resolve(fn: Any) -> Any:
    """The callable that a call's `fn` stands for."""
    return identity if fn is None else from_source(fn) if isinstance(fn, str) else fn


def function_key(fn: Any) -> Any:
    """A cheap hashable that is the same for a lambda, partial or module made again, and keeps none of them alive.

    It only sorts functions into buckets: `Binding.read` says whether a graph holds.
    """
    kind = type(fn)
    if kind is FunctionType:
        return id(fn.__code__)  # a code object's hash is worked out afresh each time, from all of its constants
    if kind is functools.partial:
        return kind, function_key(fn.func)
    if kind is MethodType:
        return kind, function_key(fn.__func__)
    if kind is Traced or kind is FromSource:
        return kind, function_key(fn.function)
    return fn if kind is str else getattr(fn, "__name__", None) if kind is type(len) else kind
