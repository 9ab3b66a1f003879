"""A graph and one call's buffers become a program of stages."""

from collections.abc import Collection, Mapping, Sequence

from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.stage import Buffer, Product, Program, Target


def lower(
    graph: Graph,
    product: Product | None,
    inputs: Mapping[Node, Buffer],
    outputs: Sequence[Buffer],
    target: Target,
    aliases: Collection[tuple[int, Node]] = (),
) -> Program:
    """The stages that compute `graph`. The program's buffers are the product's, `inputs`' in order, then `outputs`.

    `inputs` has each tensor input but the accumulator (the seed too), and `aliases` a pair (output's position, input)
    wherever an output is the very tensor of an input.
    """
    raise NotImplementedError
