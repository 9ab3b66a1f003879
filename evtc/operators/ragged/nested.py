"""A ragged call inside a function. Its own function is evaluated in place, on stand-ins for one group's tensors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.aliases import Alias
from evtc.frontend.builtins import HANDLERS
from evtc.frontend.evaluator import Evaluator
from evtc.frontend.parse import outputs_of
from evtc.frontend.spec import PerGroup, PerRow
from evtc.frontend.values import Value
from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.rows import RowCheck
from evtc.ir.shapes import ROWS, Shapes
from evtc.ir.symbols import example, is_open
from evtc.operators.ragged.group import GroupGraph, accumulator_of
from evtc.operators.ragged.inner_products import ragged_calls
from evtc.operators.ragged.slicing import with_fewest_sliced
from evtc.passes.outline import outline

_CLOSURES = "Inside a function, a tensor is sliced only if it is one of grouped_gemm's arguments."
_serials = itertools.count()  # nodes are interned, so a stand-in's shape needs a name of its own


def ragged_call(a: Any, b: Any, offs: Any, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The meaning of the ragged forms. Only the evaluator can call it."""
    raise NotImplementedError


def _evaluate(evaluator: Evaluator, a: Any, b: Any, offs: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    tracer, origin = evaluator.tracer, evaluator.tracer.origin
    given = {**{f"argument_{i + 1}": x for i, x in enumerate(args)}, **kwargs}
    marked = [x.tensor for x in given.values() if type(x) in (PerGroup, PerRow)]
    if tracer.group or tracer.offsets_rows:
        raise tracer.error(
            "a ragged call cannot be inside another, or inside a score modifier",
            "Call it outside, and pass the result.",
        )
    if not all(type(x) is Value and x.ndim for x in (a, b, offs, *marked)):
        raise tracer.error("with `offs`, the operands and any marked argument are real tensors with dimensions")
    earlier, sites, left, right = set(tracer.origins), tracer.sites, _spec(a), _spec(b)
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

    try:
        accumulator, outputs, structure = with_fewest_sliced(
            attempt, accumulator_of(left, right, _spec(offs)), _CLOSURES
        )
        tracer.origin = origin
        if tracer.sites != sites:
            raise tracer.error("a ragged call inside a function cannot draw random numbers", "Draw them outside it.")

        graph, inputs = outline([x.node for x in outputs], accumulator, None, is_input, labels, tracer.origins)
        shapes = Shapes({own: tuple(map(example, tracer.shapes[inputs[own]])) for own in graph.tensors})
        inputs = {own: sources.get(labels.get(node, ""), node) for own, node in inputs.items()}
        read = {own: TensorSpec(tracer.shapes[inputs[own]], own.dtype) for own in graph.tensors[1:]}
        group = GroupGraph.traced(graph, shapes, left, right, read)
        results = ragged_calls(group, [a.node, b.node, offs.node], inputs, tracer.shapes)
        return structure.pack([*map(tracer.value, results)])
    except OperandError as error:
        raise tracer.error(error.reason, error.advice) from None


def _spec(x: Value) -> TensorSpec:
    return TensorSpec(x.sizes, x.dtype)


HANDLERS[id(ragged_call)] = _evaluate
