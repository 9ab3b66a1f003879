"""The compiler, top to bottom: rewrite a graph, perhaps differentiate it, and schedule it for its tensors' layouts."""

from collections.abc import Collection, Sequence

from evtc.compiler.builder import Builder
from evtc.compiler.scheduler import Aliases, add_graph
from evtc.compiler.target import Settings
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.operators import kinds_in
from evtc.ir.products import view_chain
from evtc.ir.schedule import Schedule, View
from evtc.ir.shapes import Shapes
from evtc.ir.stage import Buffer
from evtc.passes import products
from evtc.passes.autodiff import primal
from evtc.passes.chunking import chunk_products
from evtc.passes.factors import move_factors
from evtc.passes.simplify import simplify


def compile_graph(
    graph: Graph, shapes: Shapes, builder: Builder, outputs: Sequence[View | Buffer], aliases: Aliases
) -> Schedule:
    """For a graph that has been rewritten. Its tensors are the first that `builder` was given."""
    inputs = dict(zip(graph.tensors, builder.given, strict=False))
    graph = primal(graph)
    for kind in kinds_in(graph):
        graph = kind.rewrite_last(graph, shapes)
    return builder.schedule(add_graph(builder, graph, shapes, inputs, outputs, aliases))


def rewrite(graph: Graph, shapes: Shapes, settings: Settings, wanted: Collection[Node] = ()) -> Graph:
    """A function's own graph, whose `wanted` inputs get a gradient.

    The result holds for any sizes that pass the guards which symbolic `shapes` get.
    """
    moves_roundings = not settings.options.precise
    graph = chunk_products(graph, shapes, settings.options.recompute, wanted)
    for kind in kinds_in(graph):
        graph = kind.rewrite(graph, shapes, moves_roundings)
    dense = [node for node in graph.nodes() if node.op == "matmul"]
    is_simple = len(dense) < 2 and all(view_chain(x)[0].op == "input" for node in dense for x in node.args)
    if settings.is_listed or is_simple:
        return graph
    graph = products.split_operands(graph)
    graph = products.join_sums(graph, shapes, may_scale=moves_roundings)
    graph = products.join_siblings(graph, shapes)
    return simplify(move_factors(graph, shapes) if moves_roundings else graph)


def rewrite_backward(graph: Graph, shapes: Shapes, settings: Settings, column_major: Collection[int]) -> Graph:
    """`column_major` are the outputs that are to lie so."""
    for kind in kinds_in(graph):
        graph = kind.rewrite_backward(graph)
    graph = products.join_sums(graph, shapes, may_scale=False)
    graph = products.orient(graph, column_major)
    if not settings.is_listed:
        graph = products.join_siblings(graph, shapes, apart=products.plain_products(graph))
    return simplify(graph)
