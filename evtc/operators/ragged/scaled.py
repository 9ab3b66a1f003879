"""A ragged product of operands with block scales, which become further inputs of its group's graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.compiler.operands import check_scales
from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.ir import build, products
from evtc.ir.node import Node
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import are_equal
from evtc.lowering.ragged import SHARED, STACKED
from evtc.operators.ragged.group import GroupGraph, accumulator_of
from evtc.operators.ragged.inner_products import ragged_calls
from evtc.operators.ragged.operator import ragged
from evtc.passes.autodiff import Names


def as_parsed(operands: Sequence[Node], scales: Sequence[Node | None], shapes: Shapes) -> list[TensorSpec]:
    """The specs of `a`, `b` and `offs` to parse the function for. With scales, even int8's product is float32."""
    specs = [TensorSpec(shapes[x], x.dtype) for x in operands]
    if not any(scales):
        return specs
    accumulator_of(*specs)
    if operands[1].rank != 3:
        raise OperandError(
            "block scales go with ragged rows, and not with ragged K, whose groups would cut blocks in two",
            advice="Pass each operand's .dequantize(torch.bfloat16).",
        )
    check_scales(("`a`", "`b`"), specs[:2], [x and TensorSpec(shapes[x], x.dtype) for x in scales], False)
    return [*(TensorSpec(x.shape, torch.float8_e4m3fn) for x in specs[:2]), specs[2]]


def scaled_calls(
    group: GroupGraph,
    operands: Sequence[Node],
    scales: Sequence[Node | None],
    inputs: Mapping[Any, Node],
    shapes: Shapes,
) -> list[Node]:
    """As `ragged_calls`, for a group that was parsed with `as_parsed`."""
    if not any(scales):
        return ragged_calls(group, operands, inputs, shapes)
    graph, names = group.graph, Names(group.graph)
    if any(node.op == "matmul" and node.args != graph.inputs[:2] for node in graph.nodes()):
        raise OperandError(
            "the function of a ragged call with block scales cannot have products of its own",
            advice="Return their operands, and multiply those in another call.",
        )
    a, b = (build.tensor(own.attrs[0], x.dtype, 2) for own, x in zip(graph.inputs[:2], operands, strict=False))
    own = [
        x and build.tensor(names.new(f"{name}_scales"), torch.float32, 2) for name, x in zip("ab", scales, strict=True)
    ]
    product, typed = products.multiply(a, [b], own), {graph.inputs[0]: a, graph.inputs[1]: b}
    graph = graph.rewrite(lambda x: product if x.op == "matmul" else typed.get(x, x))
    graph = replace(graph, inputs=(a, b, *graph.inputs[2:], *filter(None, own)))
    # Blocks of 128 rows are counted from the call's first row, so no group has its own.
    by_row = scales[0] is not None and are_equal(shapes[scales[0]][0], shapes[operands[0]][0])
    placements = [place for place, x in zip((0 if by_row else SHARED, STACKED), scales, strict=True) if x]
    given = {x: products.as_scales(each) for x, each in zip(own, scales, strict=True) if each}
    group = replace(group, graph=graph, placements=[*group.placements, *placements])
    return ragged(group, operands, {**inputs, **given})
