"""The two graphs of a training step: a forward with more outputs, and a backward that reads them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shapes
from evtc.ir.terms import Term
from evtc.passes.autodiff import Names, differentiate, gradient_inputs
from evtc.passes.saving import FLOAT16_MAX, Kept, Saving, stored_dtype
from evtc.passes.simplify import simplify
from evtc.passes.unslice import known_sizes


@dataclass(frozen=True)
class Backward:
    """`graph` has an output for each of `targets`. It has the forward's accumulator only if the GEMM runs again."""

    graph: Graph
    targets: tuple[Node, ...]  # the forward's inputs that get a gradient
    gradients: Mapping[int, Node]  # the input that takes each output's gradient, by the output's position
    values: tuple[Node, ...]  # the input that takes each of `Saving.values`


def forward_graph(graph: Graph, saving: Saving) -> Graph:
    """The function's outputs, then those that only its backward needs."""
    added = [(kept, node) for kept, node in _kept(graph, saving) if kept.form != "output"]
    names = graph.output_names and (*graph.output_names, *(_name(graph, node) for _, node in added))
    outputs = (*graph.outputs, *(_stored(node, kept.form) for kept, node in added))
    return replace(graph, outputs=outputs, output_names=names)


def backward_graph(
    graph: Graph, shapes: Shapes, wanted: Collection[Node], saving: Saving, given: Sequence[int]
) -> Backward:
    """For these shapes, when the outputs at the positions `given` have gradients."""
    gradients = gradient_inputs(graph, given)
    found = differentiate(graph, shapes, wanted, gradients)
    names = Names(replace(graph, inputs=(*graph.inputs, *gradients.values())))
    new: dict[Node, Node] = {}
    values = []
    for kept, node in _kept(graph, saving):
        source = graph.outputs[kept.output] if kept.form == "output" else node
        values.append(build.tensor(names.new(_name(graph, node)), stored_dtype(node, kept.form), source.rank))
        value = build.convert(values[-1], node.dtype)
        new[node] = value if source is node else build.reshape(value, known_sizes(shapes[node]))
    for node in walk(found.values(), stop=lambda node: node in new or node.op == "size"):
        if node.op == "size":
            new[node] = build.known(shapes.value(node))
        elif node not in new:
            new[node] = node.with_args(new[arg] for arg in node.args)

    targets = tuple(node for node in graph.inputs if node in found)
    outputs = tuple(new[found[node]] for node in targets)
    used = set(walk(outputs))
    inputs = (*gradients.values(), *(node for node in (*values, *graph.inputs) if node in used))
    roles = [node if node in used else None for node in (graph.accumulator, graph.seed)]
    origins = {new[node]: origin for node, origin in graph.origins.items() if node in new}
    labels = tuple(f"grad_{node.attrs[0]}" for node in targets)
    # Eager rounds neither a slope nor any other factor that is made from the accumulator again.
    backward = Graph(inputs, outputs, roles[0], roles[1], labels, origins, may_round=roles[0] is None)
    return Backward(simplify(backward), targets, gradients, tuple(values))


def _kept(graph: Graph, saving: Saving) -> list[tuple[Kept, Node]]:
    nodes = list(graph.nodes())
    return [(kept, nodes[kept.node]) for kept in saving.values]


def _stored(node: Node, form: str) -> Node:
    if form == "clamped":
        return Term(node).apply("clamp_max", FLOAT16_MAX).apply("clamp_min", -FLOAT16_MAX).node
    return build.convert(node, stored_dtype(node, form))


def _name(graph: Graph, node: Node) -> str:
    origin = graph.origins.get(node)
    default = node.attrs[0] if node.op in ("input", "reduce") else "value"
    return f"saved_{(origin and origin.variable) or default}"
