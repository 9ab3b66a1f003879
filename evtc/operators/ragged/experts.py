"""A mixture of experts as a graph: a sort, a load by index, two ragged products, and a sum of loads by index."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from evtc.compiler.operands import check_dtype, check_product, check_scales
from evtc.errors import EpilogueError, EvtcError, OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.scaled import Scaled
from evtc.frontend.spec import GroupSpec
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.products import FP8, multiply
from evtc.ir.shapes import ROWS, Shapes
from evtc.ir.symbols import are_equal, example
from evtc.lowering.ragged import SHARED, STACKED
from evtc.operators.indexing.routing import MAX_EXPERTS, route
from evtc.operators.ragged.calls import Call
from evtc.operators.ragged.group import GroupGraph
from evtc.operators.ragged.scaled import scaled_calls
from evtc.operators.ragged.slicing import naming_rows
from evtc.passes.ragged_graph import for_any_rows

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FORMS = "Pass x (T, K), w1 (E, N, K), w2 (E, width, hidden), experts (T, k) and weights (T, k)."
_SCALES = (
    "Pass x, one w1 and w2 all as evtc.scaled, with a row of scales for each token, and have the function return "
    "evtc.scaled too. Or pass their .dequantize(torch.bfloat16)."
)
_ROWS = "To give each expert its own tokens' rows of a tensor, pass evtc.per_row(t)."


class Epilogue(NamedTuple):
    """A function on one expert's rows."""

    graph: Graph
    shapes: Shapes
    inputs: Mapping[Any, Node]  # the outer node for each of the graph's but the accumulator
    result: Any  # the graph's outputs, as the function returned them


Layer = Callable[[GroupSpec], Epilogue]


def operand_names(parts: int) -> list[str]:
    if not parts:
        raise OperandError("`w1` is empty; it needs at least one tensor")
    return ["x", *(["w1"] if parts == 1 else [f"w1[{i}]" for i in range(parts)]), "w2", "experts", "weights"]


def mixture(given: Sequence[Node | Scaled], dtype: torch.dtype, shapes: Shapes, first: Layer, second: Layer) -> Node:
    """The operands are as `operand_names` has them. `dtype` is the result's, unless they have block scales."""
    operands = [each.data if isinstance(each, Scaled) else each for each in given]
    scales = [each.scales if isinstance(each, Scaled) else None for each in given]
    _check(operands, scales, shapes)
    (x, *w1, w2, experts, weights), is_scaled = operands, any(scales)
    routes = route(experts, build.size(w2, 0))
    tokens, k = shapes[experts]

    def dispatched(t: Node) -> Node:
        if shapes[t][0] != tokens:
            raise OperandError(f"a tensor from evtc.per_row has {shapes[t][0]} rows, but `x` has {tokens}")
        return build.take(t, routes.tokens, routes.positions)

    def layer(name: str, function: Layer, parts: Sequence[Node]) -> Call:
        accumulator, multiplied = (torch.float32, FP8[0]) if is_scaled else (x.dtype, x.dtype)
        try:
            epilogue = function(GroupSpec((ROWS, sum(shapes[part][1] for part in parts)), accumulator, tokens * k))
        except EvtcError as error:
            raise naming_rows(error, _ROWS) from None
        _check_result(name, epilogue, is_scaled and function is first)
        return _with_parts(_call(epilogue, multiplied, dispatched), parts[1:])

    def run(call: Call, a: Node, weight: Node, of_a: Node | None, of_weight: Node | None) -> list[Node]:
        turned = [of_a, of_weight and build.transpose(of_weight)]
        return scaled_calls(call.group, [a, build.transpose(weight), routes.offs], turned, call.args, shapes)

    up = layer("the function between two layers", first, w1)
    up = up if is_scaled else up.returning([build.cast(up.group.graph.outputs[0], w2.dtype)])
    hidden, *hidden_scales = run(up, dispatched(x), w1[0], scales[0] and dispatched(scales[0]), scales[1])
    if shapes[hidden][1] != shapes[w2][2]:
        reason = f"`w2` is {shapes[w2]}, but the function gives rows of {shapes[hidden][1]}, not {shapes[w2][2]}"
        raise OperandError(reason, advice=_FORMS)
    if is_scaled:
        _check_scaled(("the function's result", "w2"), (hidden, w2), (*hidden_scales, scales[2]), shapes)

    column, wide = (
        build.sizes(routes.order),
        torch.float64 if torch.float64 in (x.dtype, weights.dtype) else torch.float32,
    )
    pairs = build.reshape(build.convert(weights, wide), column)
    ordered = build.take(pairs, routes.order, build.reshape(routes.positions, column))
    down, weight = _drawing_after(up, layer("`then`", second, [w2])).reading("weight", ordered, 0, 2)
    down = down._replace(group=replace(down.group, recomputes=True))
    down = down.returning([_weighted(down.group.graph.outputs[0], weight)])
    (rows,) = run(down, hidden, w2, next(iter(hidden_scales), None), scales[-3])
    return build.cast(build.take(rows, routes.positions, routes.tokens), rows.dtype if is_scaled else dtype)


def _weighted(y: Node, weight: Node) -> Node:
    dtype = y.dtype if y.dtype in _FLOATS else weight.dtype
    wide = torch.promote_types(dtype, weight.dtype)
    return build.convert(build.pointwise("mul", build.convert(y, wide), build.convert(weight, wide)), dtype)


def _call(epilogue: Epilogue, dtype: torch.dtype, dispatched: Callable[[Node], Node]) -> Call:
    """It has no operands or `offs` yet."""
    graph, shapes, args, placed = epilogue.graph, epilogue.shapes, dict(epilogue.inputs), {}
    for own in (node for node in graph.tensors if node not in (graph.accumulator, graph.seed)):
        placed[own] = STACKED if args[own].rank > own.rank else 0 if ROWS in shapes[own] else SHARED
        args[own] = dispatched(args[own]) if placed[own] == 0 else args[own]
    group = GroupGraph.of(for_any_rows(graph, shapes), (dtype, dtype), True, placed, [0] * len(graph.outputs))
    return Call(group, args, ())


def _with_parts(call: Call, weights: Sequence[Node]) -> Call:
    """Each further weight has a product of its own, so that none is copied."""
    a, *parts = call.group.graph.inputs[:2]
    for weight in weights:
        call, part = call.reading("part", build.transpose(weight), STACKED, 2)
        parts.append(part)
    joined, product = build.cat([multiply(a, [part]) for part in parts], 1), call.group.product
    return call.returning(call.group.graph.rewrite(lambda x: joined if weights and x is product else x).outputs)


def _drawing_after(first: Call, second: Call) -> Call:
    """The second, with random numbers of its own."""
    sites = max((node.attrs[0] + 1 for node in first.group.graph.nodes() if node.op == "random"), default=0)

    def rule(node: Node) -> Node:
        return build.random(node.args[0], node.args[1:], node.attrs[0] + sites) if node.op == "random" else node

    return second.returning(second.group.graph.rewrite(rule).outputs)


def _check(operands: Sequence[Node], scales: Sequence[Node | None], shapes: Shapes) -> None:
    named = dict(zip(operand_names(len(operands) - 4), operands, strict=True))
    x, *w1, w2, experts, weights = operands
    if any(scales) and [*map(bool, scales)] != [True, True, True, False, False]:
        have = ", ".join(f"`{name}`" for name, each in zip(named, scales, strict=True) if each)
        raise OperandError(f"block scales were given for {have}", advice=_SCALES)
    for (name, node), each in zip(named.items(), scales, strict=True):
        if not each:
            check_dtype(name, node.dtype, (torch.int64, torch.int32) if name == "experts" else _FLOATS)
        if node.rank != (3 if name[:2] in ("w1", "w2") else 2):
            raise OperandError(f"`{name}` is {shapes[node]}, which has the wrong number of dimensions", advice=_FORMS)
        if node.rank == 3 and node.dtype != x.dtype and not each:
            raise OperandError(
                f"`x` is {x.dtype}, but `{name}` is {node.dtype}",
                advice="Cast them to one dtype, or call under torch.autocast.",
            )
    for name, part in zip([*named][1:], w1, strict=False):
        if shapes[part][2] != shapes[x][1]:
            raise OperandError(f"`{name}` is {shapes[part]}, but `x` has rows of {shapes[x][1]}", advice=_FORMS)
        if shapes[part][0] != shapes[w2][0]:
            raise OperandError(f"`{name}` has {shapes[part][0]} experts, but `w2` has {shapes[w2][0]}", advice=_FORMS)
    if shapes[experts][0] != shapes[x][0]:
        raise OperandError(f"`experts` is {shapes[experts]}, but `x` has {shapes[x][0]} tokens", advice=_FORMS)
    if shapes[weights] != shapes[experts]:
        raise OperandError(f"`weights` is {shapes[weights]}, but `experts` is {shapes[experts]}", advice=_FORMS)
    if not 0 < example(shapes[w2][0]) <= MAX_EXPERTS:
        raise OperandError(f"`w2` has {shapes[w2][0]} experts, and there must be 1 to {MAX_EXPERTS:,}")
    if any(scales):
        _check_scaled(("x", "w1"), operands[:2], scales[:2], shapes)


def _check_scaled(names: Sequence[str], operands: Sequence[Node], scales: Sequence[Any], shapes: Shapes) -> None:
    """Rows, and the weight that they meet."""
    (rows, weight), own = ([TensorSpec(shapes[x], x.dtype) for x in each] for each in (operands, scales))
    check_product(names, [rows, weight], True)
    check_scales([f"`{name}`" for name in names], [rows, weight], own, True)
    if not are_equal(own[0].shape[0], rows.shape[0]):
        raise OperandError(f"`{names[0]}` has blocks of 128 tokens, which go to different experts", advice=_SCALES)


def _check_result(name: str, epilogue: Epilogue, is_scaled: bool) -> None:
    result = epilogue.result
    if is_scaled and not isinstance(result, Scaled):
        raise EpilogueError(f"`w2` has block scales, so {name} must return evtc.scaled", advice=_SCALES)
    if not is_scaled and not isinstance(result, Node):
        raise EpilogueError(f"{name} must return one tensor, not a {type(result).__name__}")
    for node in epilogue.graph.outputs:
        if node.rank != 2 or example(epilogue.shapes[node][0]) != ROWS:
            reason = f"{name} must return a matrix with a row for each token"
            raise EpilogueError(reason, epilogue.graph.origins.get(node))
