"""`trace`: parses a function from examples of its arguments."""

import copyreg
import inspect
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from evtc.errors import OperandError
from evtc.frontend.parameters import innermost, signature_of
from evtc.frontend.parse import Parsed, parse
from evtc.frontend.spec import TensorSpec, as_spec
from evtc.frontend.wrappers import Casts, Traced, check_callable, resolve
from evtc.ir.node import Node


def trace(fn: Any, example_tensors: Mapping[str, Any]) -> Traced:
    """Parse and type `fn` from examples by parameter name.

    An example is a tensor on any device, a number, None, a `TensorSpec`, or anything with CUTLASS's `element` and
    `shape`. One under the name of a returned variable sets that output's dtype, as a final cast would, and must have
    its shape. A float32 example for the accumulator makes it float32 for narrower operands too.
    """
    function = resolve(fn)
    check_callable(function)
    if not isinstance(example_tensors, Mapping):
        raise OperandError(f"the examples are a dict by parameter name, not a {type(example_tensors).__name__}")
    examples = {name: _described(example) for name, example in example_tensors.items()}
    accum, args, kwargs, others = _arrange(function, examples)
    casts = Casts(float32_accumulator=accum.dtype == torch.float32)
    parsed = parse(function, accum, "meta", args, kwargs)
    names = parsed.graph.output_names
    if dtypes := _output_dtypes(function, parsed, others):
        layouts = (_layout(parsed, *output, others) for output in zip(names, parsed.graph.outputs, strict=True))
        casts = replace(casts, outputs=dtypes, layouts=tuple(layouts))
        parsed = parse(Traced(function, casts, examples), accum, "meta", args, kwargs)
    traced = Traced(function, casts, examples)
    traced.graph = graph = replace(parsed.graph, output_names=names)
    traced.inputs = {node.attrs[0]: _spec(parsed, node) for node in graph.inputs if node is not graph.seed}
    traced.outputs = {name: _spec(parsed, node) for name, node in zip(names, graph.outputs, strict=True)}
    return traced


copyreg.pickle(Traced, lambda traced: (trace, (traced.function, traced.examples)))


def _spec(parsed: Parsed, node: Any) -> TensorSpec:
    """A Python number has the spec of the 0-dim tensor that holds it exactly."""
    if node.is_host:
        return TensorSpec((), torch.float64 if node.dtype is float else torch.int64)
    return TensorSpec(parsed.shapes[node], node.dtype)


def _described(example: Any) -> Any:
    """`example` with specs for its tensors, so that a trace keeps none alive."""
    if type(example) is dict:
        return {key: _described(each) for key, each in example.items()}
    if isinstance(example, tuple) and hasattr(example, "_make") and not hasattr(example, "element"):
        return example._make(map(_described, example))
    if type(example) in (tuple, list):
        return type(example)(map(_described, example))
    return example if isinstance(example, numbers.Number) else as_spec(example) or example


def _arrange(function: Any, examples: dict[str, Any]) -> tuple[TensorSpec, list[Any], dict[str, Any], dict[str, Any]]:
    """The accumulator, the positional and keyword arguments, and the examples that are for no parameter."""
    parameters = signature_of(function)
    first = parameters[0].name if parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL else "accum"
    others = dict(examples)
    accum = others.pop(first if first in others else "accum", None)
    if not isinstance(accum, TensorSpec):
        raise OperandError(
            f"the examples have no tensor for {first!r}, the accumulator",
            advice=f"Add {first!r}: evtc.TensorSpec((M, N), torch.float32).",
        )
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for index, each in enumerate(parameters[1:]):
        if each.name not in others:
            continue
        example = others.pop(each.name)
        if each.kind is each.VAR_POSITIONAL:
            args.extend(example)
        elif each.kind is each.VAR_KEYWORD:
            kwargs.update(example)
        elif each.kind is not each.KEYWORD_ONLY and index == len(args):
            args.append(example)
        else:
            kwargs[each.name] = example
    return accum, args, kwargs, others


def _output_dtypes(function: Any, parsed: Parsed, examples: dict[str, Any]) -> tuple[torch.dtype | None, ...]:
    graph = parsed.graph
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    # CUTLASS's tracer takes examples for variables that are not returned, too. They change nothing.
    variables = {origin.variable for origin in graph.origins.values()}
    variables.update(getattr(getattr(innermost(function), "__code__", None), "co_varnames", ()))
    for name, example in examples.items():
        if name not in outputs and name not in variables:
            raise OperandError(
                f"the example {name!r} is for neither a parameter nor a returned variable",
                advice=f"The function returns {', '.join(outputs)}.",
            )
        if not isinstance(example, TensorSpec):
            raise OperandError(f"the example for the output {name!r} must be a tensor or a TensorSpec")
    dtypes = tuple(examples[name].dtype if name in examples else None for name in outputs)
    return dtypes if any(dtypes) else ()


def _layout(parsed: Parsed, name: str, output: Node, examples: dict[str, Any]) -> tuple[bool, ...]:
    """Check an output's shape against its example's. A reduction of CUTLASS's takes the example's dimensions of 1."""
    shape = tuple(parsed.shapes[output])
    wanted = examples[name].shape if name in examples else shape
    if wanted == shape:
        return ()
    if output in parsed.kept:
        kept, sizes = (False,) * len(wanted) + parsed.kept[output], iter(shape)
        whole = tuple(next(sizes) if is_kept else 1 for is_kept in kept)
        start = len(kept) - len(wanted)
        if whole == (1,) * start + wanted:
            return kept[start:]
    elif [n for n in wanted if n != 1] == [n for n in shape if n != 1]:
        return ()
    raise OperandError(
        f"the function gives {name!r} the shape {shape}, but its example has the shape {wanted}",
        parsed.graph.origins.get(output),
        "Change the one that is wrong. PyTorch's `dim` counts the tensor's own dimensions, and that of CUTLASS's `sum` "
        "and `max` counts (batch, M, N).",
    )
