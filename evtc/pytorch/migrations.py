"""Reads the calls that exported programs hold in format 1, where each kind of call had a text of its own.

Each kind's graphs are joined as its API joins freshly parsed ones, and written in the present format.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from evtc.compiler.options import Options
from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.composer import Composer, Result
from evtc.frontend.ops.table import Op
from evtc.frontend.tracer import Tracer
from evtc.ir import build, products
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.symbols import example
from evtc.ir.text import from_text
from evtc.operators.attention.operands import broadcast, turned_node
from evtc.operators.attention.operator import attend
from evtc.operators.attention.steps import Setting
from evtc.operators.loss.cross_entropy import head_loss
from evtc.operators.ragged.group import GroupGraph, placement_of
from evtc.operators.ragged.operator import ragged
from evtc.pytorch.serialized import dump, malformed


def upgraded(text: str, numbers: str, tensors: Sequence[Tensor]) -> str:
    """Any other format is returned as it is."""
    is_old = text.startswith('{"format": 1,')
    return _upgraded(text, numbers, tuple(map(_spec, tensors))) if is_old else text


def _spec(x: Tensor) -> TensorSpec:
    return TensorSpec(tuple(map(example, x.shape)), x.dtype)


@functools.lru_cache(maxsize=1024)
def _upgraded(text: str, numbers: str, specs: tuple[TensorSpec, ...]) -> str:
    try:
        program = json.loads(text)
        call = _Stored(specs, json.loads(numbers))
        outputs, layer, is_listed = _KINDS[program["kind"]](call, program["body"])
        options = Options(**layer.get("options", {}), autotune=layer.get("autotune", False))
        result = Result(outputs, (), tuple, is_listed=is_listed)
        return dump(call.graph(result), call.settings(layer["name"], options, result), len(call.operands))
    except (LookupError, TypeError, ValueError) as error:
        if isinstance(error, OperandError):
            raise
        raise malformed(text, error) from None


class _Stored(Composer):
    """Its functions come as graphs, and its tensors as specs."""

    def __init__(self, specs: Sequence[TensorSpec], numbers: Any) -> None:
        super().__init__((), (), False, NotImplemented)
        self._rest, self.count, self.numbers = iter(specs), len(specs), numbers

    def take(self, names: Sequence[str]) -> list[Node]:
        self.operands = [next(self._rest) for _ in names]
        return self.declare(names)

    def function(self, layer: Any, suffix: str = "") -> tuple[Graph, dict[Node, Node]]:
        graph = from_text(layer["graph"])
        nodes = [node for node in graph.tensors if node not in (graph.accumulator, graph.seed)]
        bound = SimpleNamespace(tensors=[next(self._rest) for _ in nodes])
        return graph, self.add_reading(0, bound, graph, nodes, suffix).inputs

    def layer(self, layer: Any, a: Node, parts: Sequence[Node], suffix: str = "") -> tuple[Node, ...]:
        graph, inputs = self.function(layer, suffix)
        product = products.multiply(a, [build.transpose(b) if layer["transposed"] and b.rank > 1 else b for b in parts])
        _check_types({graph.accumulator: product, **inputs})
        return self.inline(graph, inputs, product)

    def device(self) -> Any:
        return None


def _check_types(inputs: Mapping[Any, Node]) -> None:
    for old, new in inputs.items():
        if old is not None and (old.dtype, old.rank) != (new.dtype, new.rank):
            raise OperandError(
                f"`{old.attrs[0]}` is {new.dtype} with {new.rank} dimensions, but this call was traced for "
                f"{old.dtype} with {old.rank}",
                advice="Export the program again, with inputs like these.",
            )


Upgraded = tuple[Sequence[Node], Any, bool]  # the outputs, a layer with the call's name and options, and `is_listed`


def _gemm(call: _Stored, body: Any) -> Upgraded:
    a, *parts = call.take(body["operands"])
    return call.layer(body, a, parts), body, False


def _mlp(call: _Stored, body: Any) -> Upgraded:
    first, second = body
    split, nodes = len(first["operands"]), call.take([*first["operands"], *second["operands"][1:]])
    (hidden,) = call.layer(first, nodes[0], nodes[1:split])
    return call.layer(second, hidden, nodes[split:]), first, False


def _lists(call: _Stored, body: Any) -> Upgraded:
    _, count_a, count_b = body["shape"]
    nodes = call.take([*(f"a[{i}]" for i in range(count_a)), *(f"b[{i}]" for i in range(count_b))])
    outputs: list[Node] = []
    for group, layer in enumerate(body["layers"]):
        a, b = nodes[min(group, count_a - 1)], nodes[count_a + min(group, count_b - 1)]
        outputs += call.layer(layer, a, [b], f"[{group}]")
    return outputs, body["layers"][0], True


def _ragged(call: _Stored, body: Any) -> Upgraded:
    operands, (graph, inputs) = call.take(body["operands"]), call.function(body)
    a, b, offs = call.operands
    placed = {node: body["placements"][node.attrs[0]] for node in inputs if not node.is_host}
    group = GroupGraph.of(graph, (a.dtype, b.dtype), len(b.shape) == 3, placed)
    args = dict(zip(group.graph.inputs, operands[:2], strict=False)) | inputs
    whole = {node: call.shapes[args.get(node, call.seed)] for node in group.graph.tensors}
    shapes = group.shapes(whole, offs.shape[0], a.shape[len(b.shape) == 2])
    group = replace(group, results=[placement_of(shapes[node]) for node in group.graph.outputs])
    return ragged(group, operands, {**inputs, graph.seed: call.seed}), body, False


def _cross_entropy(call: _Stored, body: Any) -> Upgraded:
    """Only its numbers say whether it has smoothing and a softcap."""
    names, given, tracer = ["x", "weight", "target", "bias"][: call.count], call.numbers[0], Tracer()
    nodes, tracer.shapes = call.take(names), call.shapes
    x, weight, target, bias, *_ = *map(tracer.value, nodes), None
    examples = {"smoothing": 0.5 if body.get("may_chunk") else 1.0, "softcap": 1.0}
    numbers = {name: tracer.number(name, value) for name, value in examples.items() if given.get(name)}
    options: Any = {
        "ignore_index": tracer.number("ignore_index", -100),
        "label_smoothing": numbers.get("smoothing", 0.0),
    }
    call.add_reading(0, SimpleNamespace(tensors=()), Graph(tuple(tracer.inputs), ()), ())
    options |= {"weight": None, "reduction": body["reduction"]}
    loss = Op("linear_cross_entropy", head_loss)(
        tracer, x, weight, target, bias, numbers.get("softcap"), None, **options
    )
    return [build.convert(loss.node, getattr(torch, body["dtype"]))], {"name": "linear_cross_entropy"}, False


def _attention(call: _Stored, body: Any) -> Upgraded:
    layer, setting = body["modifier"], Setting(body["modifier"]["name"], *body["setting"])
    operands, _ = broadcast([*map(turned_node, call.take("qkv"), setting.rows_first)], call.shapes)
    graph, inputs = call.function(layer)
    _check_types({graph.accumulator: operands[0], **inputs})
    own = {name: build.number(name, int if name == "q_offset" else float) for name in call.numbers[1]}
    numbers = call.add_reading(1, SimpleNamespace(tensors=()), Graph(tuple(own.values()), ()), ()).inputs
    scale, q_offset = numbers[own["scale"]] if "scale" in own else None, numbers[own["q_offset"]]
    out, *lse = attend(operands, graph, call.shapes, {**inputs, graph.seed: call.seed}, scale, q_offset, setting)
    return [turned_node(out, setting.rows_first[0]), *lse], layer, False


_KINDS: dict[str, Callable[[_Stored, Any], Upgraded]] = {
    "attention": _attention,
    "gemm": _gemm,
    "mlp": _mlp,
    "lists": _lists,
    "ragged": _ragged,
    "cross_entropy": _cross_entropy,
}
