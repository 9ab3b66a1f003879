"""A score modifier's graph becomes the scalar bodies of attention's sweeps, and is differentiated point by point."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from evtc.errors import EpilogueError, Origin
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import PRODUCTS, VIEWS, Node, compute_dtype, walk
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.stage import Access, Buffer
from evtc.ir.sweep import IS_PLAIN, MAX_LENGTH
from evtc.ir.terms import Term
from evtc.lowering import axes
from evtc.lowering.masks import Mask, find_mask
from evtc.lowering.nests import convert, temporary
from evtc.lowering.problem import Problem
from evtc.lowering.pull import Materialized, Pull
from evtc.passes.autodiff import differentiate
from evtc.passes.simplify import simplify
from evtc.passes.unslice import known_sizes

# No parameter of a user's can have these names.
SCALE, ROW_OFFSET = build.number("(scale)", float), build.number("(q_offset)", int)
_POINTWISE = "A score modifier works on each score alone."
# How large an int can be, from how large its operands can.
_REACH: dict[str, Callable[[list[int]], int]] = {
    **dict.fromkeys(("add", "sub"), sum),
    **dict.fromkeys(("neg", "abs", "relu", "minimum", "maximum", "clamp_min", "clamp_max"), max),
    **dict.fromkeys(("floordiv", "truncdiv", "remainder", "fmod", "in_range", "where"), max),
    "mul": math.prod,
}


def check_modifier(graph: Graph, shapes: Shapes) -> None:
    """Refuse what is not pointwise in the scores. Views of arguments are free, and so are their products."""
    assert graph.accumulator is not None
    shape, touched = shapes[graph.accumulator], {graph.accumulator}
    own = set(walk(graph.outputs, stop=lambda node: node.op in PRODUCTS))
    for node in graph.nodes():
        origin = graph.origins.get(node)
        if node.op in PRODUCTS and touched.intersection(node.args):
            advice = f"{_POINTWISE} For `scores @ w`, pass `w.mT @ k` as the keys."
            raise EpilogueError("a score modifier cannot multiply the scores by a matrix", origin, advice)
        is_pointwise = node.op not in ("reduce", "cat") or node not in own
        if not is_pointwise or (node.op in ("reduce", "cat", "take") and touched.intersection(node.args)):
            action = {"reduce": "reduce", "cat": "join tensors", "take": "use the scores in a lookup"}[node.op]
            advice = _POINTWISE if touched.intersection(node.args) else "Do that before the call, and pass the result."
            raise EpilogueError(f"a score modifier cannot {action}", origin, advice)
        if node.is_host or touched.isdisjoint(node.args):
            continue
        if shapes[node] != shape:
            raise EpilogueError(f"this changes the scores' shape from {shape} to {shapes[node]}", origin, _POINTWISE)
        if node.op in VIEWS and (node.op == "permute" or (node.op == "slice" and node.attrs[1] != 1)):
            raise EpilogueError("a score modifier cannot rearrange the scores", origin, _POINTWISE)
        touched.add(node)
    result, origin = graph.outputs[0], graph.origins.get(graph.outputs[-1])
    if len(graph.outputs) != 1 or not result.dtype.is_floating_point:
        raise EpilogueError("a score modifier must return one tensor of floats", origin)
    sizes = shapes[result]
    if len(sizes) > len(shape) or any(n != 1 and n != full for n, full in zip(sizes[::-1], shape[::-1], strict=False)):
        raise EpilogueError(f"the modifier returns the shape {sizes}, but the scores have {shape}", origin)


@dataclass(frozen=True)
class Modifier:
    """A body over the points `sizes`. Its loads read each argument as if it were contiguous."""

    sizes: Shape
    value: Node  # of `scores`, and of the leaves of `ir.stage`
    scores: Node
    reads: tuple[Access, ...]
    arguments: tuple[Buffer, ...]  # the graph's tensor inputs after the accumulator, then the seed
    origins: Mapping[Node, Origin]
    mask: Mask | None

    def loads_of(self, argument: Buffer) -> list[Node]:
        """Its lookups too."""
        loads = (node for node in walk([self.value]) if node.op in ("load", "lookup"))
        return [node for node in loads if self.reads[node.attrs[0]].buffer is argument]

    def placed(self, arguments: Sequence[Buffer], first_row: int = 0) -> list[Access]:
        """Its reads, of these buffers in its arguments' place, for the queries from `first_row` on."""
        given, reads = dict(zip(self.arguments, arguments, strict=True)), []
        for read in self.reads:
            placed = place(read, self.sizes, given[read.buffer]) if read.buffer in given else read
            assert placed is not None
            reads.append(replace(placed, offset=placed.offset + first_row * placed.strides[-2]))
        return reads

    def gradients(self, weight: Node, delta: Node, leaves: Collection[Node]) -> dict[Node, Node]:
        """Of the scores or of loads, at a point whose softmax is `weight`. `delta` is its row's sum of `do * o`."""
        inputs = {leaf: build.tensor(str(number), leaf.dtype, 0) for number, leaf in enumerate(leaves)}
        graph = Graph((), (self.value,)).transform(lambda old, node, new: inputs.get(old, node))
        g = Term(weight) * (Term(part(1, weight.dtype)) - Term(delta))
        given = convert(g.node, self.value.dtype)
        shapes = Shapes({node: () for node in walk([*graph.outputs, given]) if not node.is_host})
        found = differentiate(graph, shapes, inputs.values(), {0: given})
        back, zero = {node: leaf for leaf, node in inputs.items()}, Term(weight).like(0).node
        outputs = tuple(convert(found.get(node, zero), weight.dtype) for node in inputs.values())
        return dict(zip(inputs, Graph((), outputs).rewrite(lambda node: back.get(node, node)).outputs, strict=True))

    def finish(self, values: Sequence[Node], reads: Sequence[Access]) -> Graph:
        """Values as a kernel computes them, from the product of q and k."""
        dtype = compute_dtype(self.scores.dtype)
        scaled = build.pointwise("mul", part(0, dtype), build.scalar(SCALE, dtype))
        usual = self.mask.usual if self.mask else {}

        def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
            if old in usual:
                return build.pointwise("where", IS_PLAIN, usual[old], node)
            return convert(scaled, node.dtype) if node is self.scores else node

        graph = simplify(Graph((), tuple(values), origins=self.origins).transform(rule))
        return graph.rewrite(_one_factor).rewrite(_ShortIndices(self.sizes, reads))

    def alone(self, values: Sequence[Node], reads: Sequence[Access]) -> Graph:
        """As `finish`, for a kernel that has no scores."""
        return simplify(Graph((), tuple(values), origins=self.origins)).rewrite(_ShortIndices(self.sizes, reads))


def modifier_inputs(graph: Graph) -> list[Node]:
    """All but the scores: the tensors, then the seed, then the numbers."""
    inputs = (node for node in graph.inputs if node is not graph.accumulator)
    return sorted(inputs, key=lambda node: (node.is_host, node is graph.seed))


def lower_modifier(graph: Graph, shapes: Sequence[Shape], sizes: Shape) -> Modifier:
    """`sizes` is the scores' shape, perhaps after some 1s. `shapes` are those of the other tensors."""
    assert graph.accumulator is not None
    scores, inputs = graph.accumulator, modifier_inputs(graph)[: len(shapes)]
    buffers = {
        node: temporary(node.attrs[0], node.dtype, shape)
        for node, shape in zip([scores, *inputs], [sizes[len(sizes) - scores.rank :], *shapes], strict=True)
    }
    # Pulling drops a `detach`, but keeps an op that it does not know.
    offset = build.scalar(ROW_OFFSET, torch.int64)
    graph = graph.rewrite(lambda node: offset if node.op == "bound" else _renamed(node, "detach", "detached"))
    result = build.expand(graph.outputs[0], known_sizes(sizes))
    whole = replace(graph, outputs=(result,), accumulator=None)
    pull = Pull(Problem(whole, None, buffers, [temporary("result", result.dtype, sizes)]), set(), Materialized())

    steps = tuple(n for n in sizes if n > 1)
    nest = pull.nests[0]
    if len(pull.nests) > 1 or axes.common_sizes(nest.sizes, steps) != steps:
        views = [node for node in graph.nodes() if node.op == "reshape" and node in graph.origins]
        raise EpilogueError(
            "a score modifier cannot read an argument through this change of shape",
            graph.origins[next((node for node in views if node in pull.stored), views[-1])] if views else None,
            "Do that before the call, and pass the result.",
        )
    order = iter(range(len(steps)))
    nest = nest.refined(steps).changed(axes.select(steps, [next(order) if n > 1 else None for n in sizes]))

    def restore(node: Node) -> Node:
        is_scores = node.op == "load" and nest.reads[node.attrs[0]].buffer is buffers[scores]
        return leaf if is_scores else _renamed(node, "detached", "detach")

    leaf = build.tensor("(scores)", scores.dtype, 0)
    body = Graph((), (nest.value,), origins=nest.origins).rewrite(restore)
    (value,), arguments = body.outputs, tuple(buffers[node] for node in inputs)
    mask = find_mask(value, nest.reads)
    return Modifier(sizes, value, leaf, nest.reads, arguments, body.origins, mask)


def part(number: int, dtype: torch.dtype) -> Node:
    """0 is the product of q and k, and 1 that of `do` and v."""
    return Node("part", (), (number,), dtype)


def place(read: Access, sizes: Shape, buffer: Buffer) -> Access | None:
    """A modifier's read, in the argument's own strides. None if only a contiguous copy can be read that way."""
    if axes.is_dense(buffer):
        return replace(read, buffer=buffer)
    index = axes.unravel(sizes, replace(read, buffer=None), buffer.shape)
    return axes.address(buffer, buffer.strides, index, len(sizes)) if isinstance(index, tuple) else None


def _renamed(node: Node, old: str, new: str) -> Node:
    return Node(new, node.args, node.attrs, node.dtype, node.rank) if node.op == old else node


def _one_factor(node: Node) -> Node:
    """Two numbers that multiply a value in turn, as the scale and a softcap do, are multiplied on the host."""
    if node.op != "mul" or node.args[1].op != "scalar" or not node.dtype.is_floating_point:
        return node
    inner = convert(node.args[0], compute_dtype(node.dtype))
    inner = inner.args[0] if inner.op == "convert" and compute_dtype(inner.args[0].dtype) == inner.dtype else inner
    if inner.op != "mul" or inner.args[1].op != "scalar":
        return node
    factor = build.host("mul", float, inner.args[1].args[0], node.args[1].args[0])
    return convert(inner.with_args([inner.args[0], build.scalar(factor, inner.dtype)]), node.dtype)


class _ShortIndices:
    """A rule that does arithmetic on indices in 32 bits wherever they cannot overflow."""

    def __init__(self, sizes: Shape, reads: Sequence[Access]) -> None:
        self.sizes, self.reads = sizes, reads
        self.short: dict[Node, tuple[Node, int]] = {}  # an int64's twin, and how large it can be

    def __call__(self, node: Node) -> Node:
        if node.dtype != torch.int64:
            return node
        if node.op == "index":
            twin, reach = convert(node, torch.int32), max(map(abs, axes.bounds(self.sizes, self.reads[node.attrs[0]])))
        elif node.op == "scalar":
            value = MAX_LENGTH if node.args[0] is ROW_OFFSET else Shapes({}).value(node.args[0])
            twin, reach = build.scalar(node.args[0], torch.int32), abs(value) if isinstance(value, int) else 2**63
        elif node.op in _REACH and all(arg in self.short or arg.dtype == torch.bool for arg in node.args):
            twins, reaches = zip(*(self.short.get(arg, (arg, 0)) for arg in node.args), strict=True)
            twin, reach = build.pointwise(node.op, *twins), _REACH[node.op](list(reaches))
        else:
            return node
        if reach >= 2**31:
            return node
        wide = build.convert(twin, torch.int64) if node.op in _REACH else node
        self.short[wide] = twin, reach
        return wide
