"""The two graphs of a training step: a forward with more outputs, and a backward that reads them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shapes
from evtc.passes.autodiff import Names, differentiate, gradient_inputs, primal
from evtc.passes.saving import Saving
from evtc.passes.simplify import simplify
from evtc.passes.unslice import known_sizes


@dataclass(frozen=True)
class BackwardGraph:
    """`graph` has an output for each of `targets`.

    Its tensors are `Saving.inputs`, the forward's outputs at `saved_outputs`, and then the gradients that are given.
    """

    graph: Graph
    targets: tuple[Node, ...]  # the forward's inputs that get a gradient


def forward_graph(graph: Graph, saving: Saving) -> Graph:
    """The function's outputs, then those that only its backward needs."""
    graph = primal(graph)
    own = graph.output_names or [f"output{i}" for i in range(len(graph.outputs))]
    names = {position: _name(graph, node) for node, position in saving.values} | dict(enumerate(own))
    return replace(graph, outputs=(*graph.outputs, *saving.extra), output_names=tuple(map(names.get, sorted(names))))  # type: ignore[arg-type]


def saved_outputs(saving: Saving) -> list[int]:
    return sorted({position for _, position in saving.values})


def backward_graph(
    graph: Graph, shapes: Shapes, wanted: Collection[Node], saving: Saving, given: Sequence[int]
) -> BackwardGraph:
    """For these shapes, when the outputs at the positions `given` have gradients."""
    gradients, forward = gradient_inputs(graph, given), forward_graph(graph, saving)
    found = differentiate(graph, shapes, wanted, gradients)
    targets = tuple(node for node in graph.inputs if node in found)
    roots = primal(Graph((), tuple(found[node] for node in targets))).outputs
    names = Names(replace(graph, inputs=(*graph.inputs, *gradients.values())))
    saved: dict[int, Node] = {}
    new: dict[Node, Node] = {}
    for node, position in saving.values:
        source = forward.outputs[position]
        if position not in saved:
            saved[position] = build.tensor(names.new(forward.output_names[position]), source.dtype, source.rank)
        value = build.convert(saved[position], node.dtype)
        new[node] = value if shapes[source] == shapes[node] else build.reshape(value, known_sizes(shapes[node]))
    for node in walk(roots, stop=lambda node: node in new or node.op == "size"):
        if node.op == "size":
            new[node] = build.known(shapes.value(node))
        elif node not in new:
            new[node] = node.with_args(new[arg] for arg in node.args)

    numbers = (node for node in graph.inputs if node.is_host)
    inputs = (*saving.inputs, *map(saved.__getitem__, sorted(saved)), *gradients.values(), *numbers)
    origins = {new[node]: origin for node, origin in forward.origins.items() if node in new}
    labels = tuple(f"grad_{node.attrs[0]}" for node in targets)
    # Eager rounds neither a slope nor any other factor that is made from an accumulator again.
    recomputes = any(node.op == "matmul" and node in new and new[node].op == "matmul" for node in forward.nodes())
    seed = graph.seed if graph.seed in saving.inputs else None
    backward = Graph(inputs, tuple(new[node] for node in roots), None, seed, labels, origins, may_round=not recomputes)
    return BackwardGraph(simplify(backward), targets)


def _name(graph: Graph, node: Node) -> str:
    origin = graph.origins.get(node) or (graph.origins.get(node.args[0]) if node.op == "cast" else None)
    default = node.attrs[0] if node.op == "reduce" else "accum" if node.op == "matmul" else "value"
    return f"saved_{(origin and origin.variable) or default}"
