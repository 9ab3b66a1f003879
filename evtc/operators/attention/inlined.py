"""Attention inside a function. Its modifier is inlined on a stand-in for the scores, and then cut out as a graph."""

import numbers
from collections import ChainMap
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import parameter_names
from evtc.frontend.composer import function_name
from evtc.frontend.evaluator import Evaluator
from evtc.frontend.expressions import Closure
from evtc.frontend.parameters import Parameters
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Number, Value
from evtc.ir import build
from evtc.ir.node import PRODUCTS, Node, tensors_under
from evtc.ir.shapes import Shapes
from evtc.lowering.modifier import check_modifier
from evtc.operators.attention.operands import broadcast, check_keywords, not_a_number, turned
from evtc.operators.attention.operator import attend
from evtc.operators.attention.steps import Setting
from evtc.passes.outline import outline


def attention(
    evaluator: Evaluator,
    q: Any,
    k: Any,
    v: Any,
    fn: Any = None,
    /,
    *args: Any,
    scale: Any = None,
    is_causal: Any = False,
    q_offset: Any = 0,
    return_lse: Any = False,
    **kwargs: Any,
) -> Any:
    tracer = evaluator.tracer
    if tracer.group or tracer.offsets_rows:
        place = "a ragged call's function" if tracer.group else "a score modifier"
        raise tracer.error(f"{place} cannot call attention", "Call it outside, and pass the result.")
    nodes = [_operand(tracer, *each) for each in zip("qkv", (q, k, v), strict=True)]
    setting = Setting(function_name(fn), bool(is_causal), bool(return_lse), [*map(_has_rows_first, nodes)])
    try:
        own = (
            None if scale is None else _number(tracer, "scale", scale, float),
            _number(tracer, "q_offset", q_offset, int),
        )
        names = Parameters.of_syntax(fn.node.args).named[1:] if isinstance(fn, Closure) else parameter_names(fn)
        has_offset = "q_offset" in names and q_offset != 0
        check_keywords((fn, args, kwargs), names, (scale is not None, setting.causal, has_offset, setting.lse))
        operands, spec = broadcast(nodes, tracer.shapes)
    except OperandError as error:
        raise tracer.error(error.reason, error.advice) from None

    stand_in = build.tensor(f"<scores {len(tracer.origins)}>", spec.dtype, len(spec.shape))
    tracer.shapes[stand_in] = spec.shape
    scores, earlier, tracer.offsets_rows = tracer.value(stand_in), len(tracer.origins), True
    outer = tracer.enter(stand_in)
    modified = scores if fn is None else evaluator.call(fn, [scores, *args], kwargs)
    tracer.enter(outer)
    tracer.offsets_rows = False
    if not isinstance(modified, Value):
        raise tracer.error("a score modifier must return one tensor of floats")
    # What it made is forgotten, or a later modifier that makes the same would take it for the function's.
    made = dict(tracer.origins.popitem() for _ in range(len(tracer.origins) - earlier))

    def is_earlier(node: Node) -> bool:
        # A write into part of a tensor leaves a `cat` that no op has made.
        return node not in made and (node in tracer.origins or node.op == "cat") and bool(node.operands)

    origins = ChainMap(made, tracer.origins)
    modifier, inputs = outline([modified.node], stand_in, tracer.seed, is_earlier, {stand_in: "scores"}, origins)
    shapes = Shapes({node: tracer.shapes[inputs[node]] for node in modifier.tensors})
    check_modifier(modifier, shapes)
    results = [*map(tracer.value, attend(operands, modifier, shapes, inputs, *own, setting))]
    return tuple(results) if setting.lse else results[0]


def attention_plan(evaluator: Evaluator, plan: Any, q: Any, k: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
    return attention(evaluator, q, k, v, evaluator.attribute(plan, "fn"), *args, **kwargs)


def _operand(tracer: Tracer, name: str, x: Any) -> Node:
    x = tracer.capture(x) if isinstance(x, Tensor) else x
    if not isinstance(x, Value):
        raise tracer.error(f"`{name}` must be a tensor, not {type(x).__name__}")
    is_cast = tracer.autocast and x.dtype.is_floating_point and x.dtype != torch.float64
    return (x.to(tracer.autocast) if is_cast else x).node


def _has_rows_first(x: Node) -> bool:
    """Whether it is made from a (..., length, heads, head size) tensor, so that eager would keep that order."""
    nodes = tensors_under([x], stop=lambda node: node.op in PRODUCTS)
    return x.rank > 2 and any(node.op == "permute" and node.attrs == turned(range(x.rank), True) for node in nodes)


def _number(tracer: Tracer, name: str, value: Any, kind: type) -> Node:
    value = value.settled() if isinstance(value, Number) and kind is int else value
    found = value.node.dtype if isinstance(value, Number) else type(value)
    if not issubclass(found, numbers.Integral if kind is int else numbers.Real):
        raise not_a_number(name, kind, Tensor if isinstance(value, Value) else found)
    return tracer.host(kind.__name__, value).node
