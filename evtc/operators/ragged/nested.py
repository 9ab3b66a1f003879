"""A ragged call inside a function. Its own function is evaluated in place, on stand-ins for one group's tensors."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.aliases import Alias
from evtc.frontend.builtins import HANDLERS
from evtc.frontend.composer import Function
from evtc.frontend.evaluator import Evaluator
from evtc.frontend.parse import outputs_of
from evtc.frontend.results import Pack
from evtc.frontend.scaled import Scaled
from evtc.frontend.spec import GroupSpec, PerGroup, PerRow
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Value
from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.rows import RowCheck
from evtc.ir.shapes import ROWS, Shapes
from evtc.ir.symbols import example, is_open
from evtc.operators.ragged.experts import Epilogue, mixture
from evtc.operators.ragged.group import GroupGraph, accumulator_of
from evtc.operators.ragged.scaled import as_parsed, scaled_calls
from evtc.operators.ragged.slicing import with_fewest_sliced
from evtc.passes.outline import outline

_CLOSURES = "Inside a function, a tensor is sliced only if it is one of grouped_gemm's arguments."
_serials = itertools.count()  # nodes are interned, so a stand-in's shape needs a name of its own


def ragged_call(
    a: Any, b: Any, offs: Any, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], scales: Any = ()
) -> Any:
    """The meaning of the ragged forms. Only the evaluator can call it."""
    raise NotImplementedError


def experts_call(operands: Sequence[Any], x: Any, first: Function, then: Any) -> Any:
    """Likewise, that of `moe`. The result has the dtype of `x`."""
    raise NotImplementedError


def _ragged(evaluator: Evaluator, a: Any, b: Any, offs: Any, fn: Any, args: Any, kwargs: Any, scales: Any = ()) -> Any:
    tracer = evaluator.tracer
    with _inside(tracer, (a, b, offs)):
        operands, scales = [a.node, b.node, offs.node], [None if x is None else x.node for x in scales]
        left, right, ends = as_parsed(operands, scales, tracer.shapes)
        accumulator, search = accumulator_of(left, right, ends), functools.partial(with_fewest_sliced, advice=_CLOSURES)
        (graph, shapes, inputs, _), pack = _epilogue(evaluator, (fn, args, kwargs), accumulator, search)
        read = {own: TensorSpec(tracer.shapes[inputs[own]], own.dtype) for own in graph.tensors[1:]}
        group = GroupGraph.traced(graph, shapes, left, right, read)
        return pack([*map(tracer.value, scaled_calls(group, operands, scales, inputs, tracer.shapes))])


def _experts(evaluator: Evaluator, operands: Any, x: Any, first: Function, then: Any) -> Any:
    tracer = evaluator.tracer
    second: Function = then, (), {}
    if type(then) is functools.partial and not evaluator.reader.is_outside(then) and not then.args:
        second = then.func, (), then.keywords  # where its marks can be seen

    def layer(function: Function, accumulator: GroupSpec) -> Epilogue:
        return _epilogue(evaluator, function, accumulator, lambda attempt, spec: attempt(spec))[0]

    with _inside(tracer, [each.data if type(each) is Scaled else each for each in operands]):
        nodes = [Scaled(each.data.node, each.scales.node) if type(each) is Scaled else each.node for each in operands]
        layers = (functools.partial(layer, function) for function in (first, second))
        return tracer.value(mixture(nodes, x.dtype, tracer.shapes, *layers))


@contextmanager
def _inside(tracer: Tracer, operands: Sequence[Any]) -> Iterator[None]:
    """An error about the operands points at the call."""
    if tracer.group or tracer.offsets_rows:
        raise tracer.error(
            "a ragged call cannot be inside another, or inside a score modifier",
            "Call it outside, and pass the result.",
        )
    _check_tensors(tracer, operands)
    try:
        yield
    except OperandError as error:
        raise tracer.error(error.reason, error.advice) from None


def _check_tensors(tracer: Tracer, values: Sequence[Any]) -> None:
    if not all(type(x) is Value and x.ndim for x in values):
        raise tracer.error("a ragged call's operands and any marked argument are real tensors with dimensions")


def _epilogue(evaluator: Evaluator, function: Function, spec: GroupSpec, search: Any) -> tuple[Epilogue, Pack]:
    """`search(attempt, spec)` makes the attempts, and so chooses the unmarked tensors that are sliced."""
    (fn, args, kwargs), tracer, origin = function, evaluator.tracer, evaluator.tracer.origin
    given = {**{f"argument_{i + 1}": x for i, x in enumerate(args)}, **kwargs}
    _check_tensors(tracer, [x.tensor for x in given.values() if type(x) in (PerGroup, PerRow)])
    earlier, sites = set(tracer.origins), tracer.sites
    labels: dict[Node, str] = {}  # of the stand-ins
    sources: dict[str, Node] = {}
    # Open sizes were checked with their examples, and each comparison would be a guard.
    is_fixed = not is_open(n for node in tracer.inputs if not node.is_host for n in tracer.shapes[node])

    def is_input(node: Node) -> bool:
        return node.op in ("input", "number") or (node in earlier and not node.is_host and node.op != "scalar")

    def stand_in(label: str, shape: Sequence[int], dtype: Any) -> Value:
        node = build.tensor(f"{label}#{next(_serials)}", dtype, len(shape))
        tracer.shapes[node], labels[node] = tuple(shape), label
        return Value(tracer, Alias(node, argument=label * (label in given)))

    def attempt(spec: Any) -> tuple[Node, list[Value], Any]:
        def own(label: str, x: Any) -> Any:
            if type(tensor := x.tensor if type(x) in (PerGroup, PerRow) else x) is not Value:
                return x
            if type(x) is PerRow and spec.total is None:
                raise tracer.error("evtc.per_row is for a grouped_gemm of ragged rows", "Pass the tensor itself.")
            is_sliced = type(x) is PerRow or any(name.startswith(f"{label}#") for name in spec.sliced)
            sources[label], rest = tensor.node, tensor.sizes[1:]
            shape = rest if type(x) is PerGroup else (ROWS, *rest) if is_sliced else tensor.sizes
            return stand_in(label, shape, tensor.dtype)

        accumulator, values = stand_in("<accum>", spec.shape, spec.dtype), [own(*each) for each in given.items()]
        tracer.group, node = spec, accumulator.node  # an op in place gives the accumulator another
        tracer.rows = RowCheck(tracer.shapes, is_input) if is_fixed and spec.total is not None else None
        outer = tracer.enter(node)
        try:
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            result = accumulator if fn is None else evaluator.call(fn, [accumulator, *values[: len(args)]], keywords)
            return node, *outputs_of(evaluator, result)
        finally:
            tracer.group, tracer.rows = None, None
            tracer.enter(outer)

    accumulator, outputs, structure = search(attempt, spec)
    tracer.origin = origin
    if tracer.sites != sites:
        raise tracer.error("a ragged call inside a function cannot draw random numbers", "Draw them outside it.")
    graph, inputs = outline([x.node for x in outputs], accumulator, None, is_input, labels, tracer.origins)
    shapes = Shapes({own: tuple(map(example, tracer.shapes[inputs[own]])) for own in graph.tensors})
    inputs = {own: sources.get(labels.get(node, ""), node) for own, node in inputs.items()}
    return Epilogue(graph, shapes, inputs, structure.pack(graph.outputs)), structure.pack


HANDLERS.update({id(ragged_call): _ragged, id(experts_call): _experts})
