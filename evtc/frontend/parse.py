"""From a function and one call's arguments to a graph."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from evtc.errors import EvtcError
from evtc.frontend import limits, ops
from evtc.frontend.autocast import autocast_dtype
from evtc.frontend.binding import Binding
from evtc.frontend.evaluator import Evaluator
from evtc.frontend.kinds import package_of
from evtc.frontend.parameters import innermost, signature_of
from evtc.frontend.reader import Reader
from evtc.frontend.results import Structure, flatten
from evtc.frontend.spec import GroupSpec, ScoresSpec, TensorSpec
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Value
from evtc.frontend.wrappers import check_callable, from_source, identity, resolve
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shapes


@dataclass(frozen=True)
class Parsed:
    """Holds for the shapes and dtypes that it was parsed with, while `binding.read` finds nothing changed."""

    graph: Graph
    binding: Binding
    pack: Callable[[Sequence[Any]], Any]  # from a tensor for each of the graph's outputs to what the function returns
    assumed: Mapping[str, Any]  # the run-time numbers that were needed statically; `binding` guards them
    shapes: Shapes
    kept: Mapping[Node, tuple[bool, ...]]  # see `Tracer.kept`


def parse(
    fn: Any,
    accum: TensorSpec | None,
    device: torch.device | str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    new_reader: Callable[[Tracer, set[str]], Reader] = Reader,
) -> Parsed:
    """The graph of `fn(accum, *args, **kwargs)`, or with no `accum` of `fn(*args, **kwargs)`.

    A `TensorSpec` may stand for a tensor, and None for the identity.
    """
    function = resolve(fn)
    check_callable(function)
    names = _positional_names(function, (accum is not None) + len(args))
    tracer = Tracer(device, accum if isinstance(accum, GroupSpec) else None)
    tracer.autocast = autocast_dtype(tracer.device.type)
    tracer.offsets_rows = isinstance(accum, ScoresSpec)
    reader = new_reader(tracer, set(names[:1] if accum else ()))
    given = [tracer.input(names.pop(0), accum.shape, accum.dtype, mutable=True)] if accum else []
    tracer.enter(accumulator := given[0].node if given else None)
    try:
        with ExitStack() as cleanup:
            evaluator = Evaluator(reader, innermost(function), cleanup)
            values, keywords = _read_arguments(reader, names, args, kwargs)
            result = evaluator.call(_read_function(reader, fn), [*given, *values], keywords)
            outputs, structure = outputs_of(evaluator, result)
    except EvtcError:
        raise
    except RecursionError:
        raise tracer.error("the function is nested too deeply", "Give its parts names of their own.") from None
    except Exception as error:
        raise _explained(error, tracer) from error
    nodes = tuple(output.node for output in outputs)
    origins = {node: tracer.origins[node] for node in walk(nodes) if node in tracer.origins}
    output_names = _output_names(evaluator, outputs, structure)
    graph = Graph(tuple(tracer.inputs), nodes, accumulator, tracer.seed, output_names, origins)
    parsed = Parsed(graph, reader.binding(), structure.pack, dict(tracer.assumed), tracer.shapes, tracer.kept)
    # These are part of cycles, which would keep the caller's tensors until a collection.
    for spent in (evaluator, reader) if new_reader is Reader else ():
        vars(spent).clear()
    return parsed


def _explained(error: Exception, tracer: Tracer) -> EvtcError:
    """What Python raised in the user's function, with the names of the types that it would have met there."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType) and package_of(error.obj) == "torch":
        return ops.unsupported(f"{error.obj.__name__.replace('torch.nn.functional', 'F')}.{error.name}", tracer.origin)
    text = str(error).replace("'Value'", "'Tensor'").replace("'Number'", "'number'")
    is_none = isinstance(error, TypeError | AttributeError) and "'NoneType'" in text
    advice = "Test an optional argument first: `if bias is not None:`." if is_none else ""
    return tracer.error(type(error).__name__ + (f": {text}" if text else ""), advice)


def _positional_names(function: Any, count: int) -> list[str]:
    parameters = signature_of(function)
    names = [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD] or ["accum"]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "arg")
    return [*names, *(f"{rest}_{index}" for index in range(count - len(names)))][:count]


def _read_function(reader: Reader, fn: Any) -> Any:
    root = reader.record("call", -1, "fn", fn, "fn")
    if isinstance(fn, str):
        return reader.value(reader.record("apply", root, from_source, from_source(fn)))
    function = reader.value(root)
    return identity if function is None else function


def _read_arguments(
    reader: Reader, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def read(root: str, given: Any, labels: dict[Any, str]) -> list[Any]:
        index = reader.record("call", -1, root, given, root)
        reader.guard("length", index, len(given))
        return [reader.value(reader.record("item", index, key, given[key], label)) for key, label in labels.items()]

    values = read("args", args, dict(enumerate(names)))
    keywords = dict(zip(kwargs, read("kwargs", kwargs, {name: name for name in kwargs}), strict=True))
    if len(kwargs) > 1:  # a function that takes `**kwargs` sees their order
        reader.guard("keys", reader.record("call", -1, "kwargs", kwargs, "kwargs"), tuple(kwargs))
    return values, keywords


def outputs_of(evaluator: Evaluator, result: Any) -> tuple[list[Value], Structure]:
    parts = itertools.count(1)

    def opened(part: Any) -> Any:
        if next(parts) > limits.MAX_RESULTS:  # a few lines can nest one tuple in another exponentially
            raise evaluator.tracer.error(f"what the function returns passes the limit of {limits.MAX_RESULTS:,} items")
        return evaluator.contents(part) if isinstance(part, dict) else part

    outputs, structure = flatten(result, opened)
    advice = "Return a tensor, or tuples, lists and dicts of tensors."
    if not outputs:
        raise evaluator.tracer.error("the function returns no tensor", advice)
    for output in outputs:
        if not isinstance(output, Value):
            kind = evaluator.type_of(output).__name__
            raise evaluator.tracer.error(f"the function returns a{'n' * (kind[0] in 'aeiou')} {kind}", advice)
    return outputs, structure


def _output_names(evaluator: Evaluator, outputs: Sequence[Value], structure: Structure) -> tuple[str, ...]:
    """A key or field, else the variable that was returned, else the one that first held the value. Each is unique."""
    returned: dict[int, list[str]] = {}
    for name, value in evaluator.returned:
        returned.setdefault(id(value), []).append(name)
    names: dict[str, None] = {}
    for index, (output, label) in enumerate(zip(outputs, structure.labels(), strict=True)):
        origin = evaluator.tracer.origins.get(output.alias.first)
        choices = [label, *returned.get(id(output), ()), origin.variable if origin else ""]
        name = next((name for name in choices if name and name not in names), f"output{index}")
        while name in names:
            name += "_"
        names[name] = None
    return tuple(names)
