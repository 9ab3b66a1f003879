"""Attention in a graph: one call for its forward, and one for its backward."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.compiler.builder import Builder
from evtc.compiler.memo import Memo
from evtc.compiler.recording import Recording
from evtc.compiler.training import needed_gradients
from evtc.errors import Origin
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype
from evtc.ir.operators import Operator, call, result
from evtc.ir.products import as_multiplied, view_chain
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.symbols import is_one
from evtc.ir.terms import Term
from evtc.ir.text import from_text, to_text
from evtc.lowering.modifier import ROW_OFFSET, SCALE, modifier_inputs
from evtc.operators.attention.operands import padded_width, turned, turned_node
from evtc.operators.attention.steps import Setting, Steps
from evtc.passes.outline import outline
from evtc.passes.simplify import simplify
from evtc.passes.unslice import zeros

OUT, LSE, STATISTICS, RESIDUAL = range(4)
_DIVISIONS = ("floordiv", "truncdiv", "remainder", "fmod")
_origins: Memo[Mapping[Node, Origin]] = Memo(1024)  # by a modifier's text, which has no names or lines of the user's


def attend(
    operands: Sequence[Node],
    modifier: Graph,
    shapes: Shapes,
    inputs: Mapping[Any, Node],
    scale: Node | None,
    q_offset: Node,
    setting: Setting,
) -> list[Node]:
    """The output and perhaps the logsumexp. `inputs` has a node for each input of the modifier but the scores."""
    q, modifier = operands[0], simplify(modifier)
    if earlier := _done_earlier(modifier, shapes):
        modifier, inputs = _without(earlier, modifier, operands, inputs, q_offset)
    if scale is None:
        width = build.host("max", int, build.size(q, q.rank - 1), build.const(1))
        scale = build.host("reciprocal", float, build.host("math.sqrt", float, width))
    _origins.store(text := to_text(modifier), modifier.origins)
    args = [*operands, *(inputs[node] for node in modifier_inputs(modifier)), scale, q_offset]
    node = call("attention", json.dumps({"modifier": text, "setting": setting}), args)
    return [turned_node(result(node, OUT), setting.rows_first[0]), *[result(node, LSE)] * setting.lse]


def _done_earlier(modifier: Graph, shapes: Shapes) -> set[Node]:
    """What is better read from memory: products, computed tables, and lookups and quotients along one side alone."""

    def is_one_sided(shape: Shape) -> bool:
        return len(shape) < 2 or any(map(is_one, shape[-2:]))

    found, scored = set(), {modifier.accumulator}
    for node in (node for node in modifier.nodes() if not node.is_host):
        if not scored.isdisjoint(node.args):
            scored.add(node)
        elif node.op in ("matmul", "result") or (node.op in _DIVISIONS and node.rank and is_one_sided(shapes[node])):
            found.add(node)
        elif node.op == "take":
            found.add(node if is_one_sided(shapes[node.args[1]][:-1]) else view_chain(node.args[0])[0])
    return {node for node in found if node.op != "input"}


def _without(
    earlier: Collection[Node], modifier: Graph, operands: Sequence[Node], inputs: Mapping[Any, Node], q_offset: Node
) -> tuple[Graph, dict[Node, Node]]:
    """Each becomes an argument, which the outer graph computes. None needs more of the scores than their shape."""
    q, k, _ = operands
    blank = build.expand(build.scalar(0.0, q.dtype), [*build.sizes(q)[:-1], build.size(k, k.rank - 2)])
    given = {**inputs, modifier.accumulator: blank, build.bound(0): build.scalar(q_offset, torch.int64)}
    modifier, read = outline(
        modifier.outputs,
        modifier.accumulator,
        modifier.seed,
        earlier.__contains__,
        {},
        modifier.origins,
    )
    outer = Graph((), tuple(read.values())).transform(lambda old, node, new: given.get(old, node))
    return modifier, dict(zip(read, outer.outputs, strict=True))


class _Sweeps(Operator):
    """Its arguments are q, k, v, the modifier's tensors and numbers, the scale and the row offset.

    A result that lies as (..., length, heads, head size) has that shape, so that it is contiguous, saved or returned.
    """

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self.modifier, self.setting = from_text(body["modifier"]), Setting(*body["setting"])
        self.inputs = modifier_inputs(self.modifier)
        self.tensors = 3 + sum(not node.is_host for node in self.inputs)

    def steps(self, recording: Recording, views: Sequence[Any]) -> Steps:
        names = [node.attrs[0] for node in (*self.inputs, SCALE, ROW_OFFSET) if node.is_host]
        numbers = dict(zip(names, views[self.tensors :], strict=False))
        modifier = replace(self.modifier, origins=_origins.get(self.body["modifier"], {}))
        return Steps(recording, modifier, self.setting, [*map(recording.tensor, views[: self.tensors])], numbers)


class AttentionForward(_Sweeps, kind="attention"):
    """The residual is what rounding took from the output.

    From the rounded output alone, dq and dk would have up to ten times eager's error where v is far from 0. The
    statistics are a row's peak and its sum apart, since a float32 logsumexp loses the sum under a mask such as -1e9.
    """

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        dtype, rank = args[0].dtype, args[0].rank
        return [(dtype, rank), (compute_dtype(dtype), rank - 1), (compute_dtype(dtype), rank), (dtype, rank)]

    def shapes(self, *args: Any) -> list[Shape]:
        rows, width = args[0][:-1], args[2][-1]
        return [turned((*rows, width), self.setting.rows_first[0]), rows, (2, *rows), (*rows, padded_width(width))]

    @functools.cached_property
    def _scored(self) -> list[int]:
        """The arguments that the modified scores pass a gradient to."""
        tensors = self.modifier.tensors
        needs = dict(zip(tensors, needed_gradients(self.modifier, [True] * len(tensors)), strict=True))
        return [0, 1] * needs[tensors[0]] + [i for i, node in enumerate(self.inputs, 3) if needs.get(node)]

    def depends(self, result: int) -> list[int]:
        return [*self._scored, 2] if result == OUT else self._scored if result == LSE else []

    def for_training(self, node: Node, active: Sequence[bool], shapes: Shapes, options: Any) -> Node:
        # An argument's gradient may weigh a whole row alike, and must then find that the row sums to 0.
        sweeps_delta = any(active[i] and (i > 2 or options.precise) for i in self._scored)
        return call("attention", json.dumps({**self.body, "sweeps_delta": sweeps_delta}), node.args)

    def gradients(
        self, node: Node, given: Mapping[int, Node], active: Sequence[bool], shapes: Shapes
    ) -> list[Node | None]:
        needs, rows_first = {i for each in given for i in self.depends(each) if active[i]}, self.setting.rows_first
        out = turned_node(result(node, OUT), rows_first[0])
        g = as_multiplied(turned_node(given[OUT], rows_first[0])) if OUT in given else zeros(shapes[out], out.dtype)
        others = {"g": g}
        if needs - {2} and not self.body["sweeps_delta"]:
            others["delta"] = _delta(g, out, result(node, RESIDUAL) if self.setting.residual else None, shapes[out][-1])
        if LSE in given:
            others["of_lse"] = given[LSE]
        others["statistics"] = result(node, STATISTICS)
        args = [*(arg if arg.is_host else as_multiplied(arg) for arg in node.args), *others.values()]
        backward = call("attention_backward", json.dumps({**self.body, "others": [*others]}), args)
        return [
            turned_node(result(backward, i), i < 3 and rows_first[i]) if i in needs else None
            for i in range(len(node.args))
        ]

    def schedule(self, builder: Builder, node: Node, views: Sequence[Any], used: Collection[int]) -> dict[int, View]:
        with Recording(builder) as recording:
            results = self.steps(recording, views).forward(has_residual=RESIDUAL in used)
        return {i: recording.view(results[i]) for i in used}


def _delta(g: Node, out: Node, residual: Node | None, width: int) -> Node:
    """Each row's sum of `do * o`, which the softmax's backward subtracts."""
    dtype = compute_dtype(out.dtype)
    do, exact = (Term(build.convert(x, dtype)) for x in (g, out))
    if residual is not None:
        if width != padded_width(width):
            residual = build.slice_(residual, out.rank - 1, 0, build.known(width))
        exact = exact + Term(build.convert(residual, dtype))
    return build.reduce("sum", (do * exact).node, [out.rank - 1])


class AttentionBackward(_Sweeps, kind="attention_backward"):
    """After the forward's arguments come the `others` of `Steps.backward`. It has a result for each tensor."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(x.dtype, x.rank) for x in args[: self.tensors]]

    def shapes(self, *args: Any) -> list[Shape]:
        return [*map(turned, args, self.setting.rows_first), *args[3 : self.tensors]]

    def schedule(self, builder: Builder, node: Node, views: Sequence[Any], used: Collection[int]) -> dict[int, View]:
        names = self.body["others"]
        with Recording(builder) as recording:
            others = dict(zip(names, map(recording.tensor, views[-len(names) :]), strict=True))
            results = self.steps(recording, views).backward(used, **others)
        return {i: recording.view(results[i], "gradient") for i in used}
