"""A mask becomes a program that says, of each cell of the scores, whether it is surely hidden or surely plain.

It bounds the mask over the cell by interval arithmetic. What varies along one side alone, such as a document's number,
is first evaluated along that side, so only a mask that has no such form, as a tensor has not, is evaluated everywhere.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shape
from evtc.ir.stage import Access, Buffer, PartialReduce, Program, Segment, Stage, Store, Target
from evtc.ir.sweep import CELL, HIDDEN, PLAIN
from evtc.ir.terms import Term, where
from evtc.lowering.nests import Body, temporary

Sides = tuple[int, ...]  # the axes, of -2 and -1, along which a value varies
_READS = ("load", "lookup", "index")


class Bounds(NamedTuple):
    """In int64. Those of a condition are 0 or 1."""

    low: Term
    high: Term


def _int(x: Term) -> Term:
    return Term(build.convert(x.node, torch.int64))


def _monotone(op: str) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda a, b: Bounds(a.low.apply(op, b.low), a.high.apply(op, b.high))


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(_int((a.high <= b.low) & (b.high <= a.low)), _int((a.low <= b.high) & (b.low <= a.high)))


def _unequal(a: Bounds, b: Bounds) -> Bounds:
    low, high = _equal(a, b)
    return Bounds(1 - high, 1 - low)


def _chosen(c: Bounds, a: Bounds, b: Bounds) -> Bounds:
    either = a.low.apply("minimum", b.low), a.high.apply("maximum", b.high)
    return Bounds(*(where(c.low > 0, x, where(c.high > 0, xy, y)) for x, xy, y in zip(a, either, b, strict=True)))


_ARITHMETIC: dict[str, Callable[..., Bounds]] = {
    "add": _monotone("add"),
    "sub": lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    "neg": lambda a: Bounds(-a.high, -a.low),
    "abs": lambda a: Bounds(a.low.apply("maximum", -a.high).apply("relu"), a.high.apply("maximum", -a.low)),
}
_LOGIC: dict[str, Callable[..., Bounds]] = {"and": _monotone("minimum"), "or": _monotone("maximum"), "xor": _unequal}
_ORDER: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("minimum", "clamp_max"), _monotone("minimum")),
    **dict.fromkeys(("maximum", "clamp_min"), _monotone("maximum")),
    "lt": lambda a, b: Bounds(_int(a.high < b.low), _int(a.low < b.high)),
    "le": lambda a, b: Bounds(_int(a.high <= b.low), _int(a.low <= b.high)),
    "eq": _equal,
    "ne": _unequal,
    "where": _chosen,
}


def _rule(node: Node) -> Callable[..., Bounds] | None:
    dtypes = {x.dtype for x in (node, *node.args)}
    if not dtypes <= {torch.bool, torch.int32, torch.int64}:
        return _ORDER.get(node.op) if not any(dtype.is_floating_point for dtype in dtypes) else None
    if node.op in ("convert", "cast"):
        return (lambda a: a) if node.dtype.itemsize >= node.args[0].dtype.itemsize else None
    return (_LOGIC if node.dtype == torch.bool else _ARITHMETIC).get(node.op) or _ORDER.get(node.op)


def cells_shape(conditions: Sequence[Node], reads: Sequence[Access], sizes: Shape) -> Shape:
    """With 1 for each batch axis that the conditions do not vary along."""
    used = [reads[node.attrs[0]].strides for node in walk(conditions) if node.op in _READS]
    batch = (n if any(strides[axis] for strides in used) else 1 for axis, n in enumerate(sizes[:-2]))
    return (*batch, *((n + CELL - 1) // CELL for n in sizes[-2:]))


def lower_cells(
    sizes: Shape, conditions: Graph, reads: Sequence[Access], buffers: Sequence[Buffer], target: Target
) -> Program:
    """`conditions` gives whether one of the points `sizes` is hidden, and plain. The last buffer is the cells."""
    cells, sides = buffers[-1], dict[Node, Sides]()
    derived: set[Node] = set()  # those whose bounds follow from their operands'
    for node in walk(conditions.outputs, stop=lambda node: node.op == "scalar"):
        own = [axis for axis in (-2, -1) if node.op in _READS and reads[node.attrs[0]].strides[axis]]
        sides[node] = tuple(sorted({*own, *(axis for arg in node.args for axis in sides.get(arg, ()))}))
        is_bounded = (arg in derived or len(sides[arg]) < 2 or arg.dtype == torch.bool for arg in node.args)
        if len(sides[node]) == 2 and _rule(node) and all(is_bounded):
            derived.add(node)
    order = list(walk(conditions.outputs, stop=lambda node: node not in derived))

    last = _Loop(conditions, reads, cells.shape)
    bounds, first = dict[Node, Bounds](), []
    for along in ((-2,), (-1,), (-2, -1)):
        if nodes := [node for node in order if node not in derived and sides[node] == along]:
            is_full = len(along) == 2
            segment, ends = _scan(nodes, sizes, last, target) if is_full else _scan_side(nodes, sizes, last, *along)
            bounds |= {node: Bounds(*map(_int, ends[2 * i : 2 * i + 2])) for i, node in enumerate(nodes)}
            first.append(segment)
    sure = Term(build.scalar(True, torch.bool))  # that nothing overflows
    for node in order:
        if node in derived and (rule := _rule(node)):
            bounds[node] = rule(*(bounds[arg] for arg in node.args))
            for low, high in (bounds[arg] for arg in node.args if node.op in _ARITHMETIC):
                limit = 2 ** (8 * node.dtype.itemsize - 2)
                sure = sure & (low > -limit) & (high < limit)
        elif node not in bounds:
            bounds[node] = Bounds(*[_int(Term(last.value(node)))] * 2)

    hidden, plain = (bounds[node].low for node in conditions.outputs)
    state = build.cast(where(sure, hidden * HIDDEN + plain * PLAIN, 0).node, cells.dtype)
    stages = (first, [last.segment([Store(state, Access(cells, 0, cells.strides))])])
    temporaries = tuple(read.buffer for read in last.body.reads if read.buffer and read.buffer not in buffers)
    return Program(tuple(buffers), temporaries, tuple(Stage(tuple(x), target.schedule(x)[0]) for x in stages if x))


def _extremes(values: Iterable[Node]) -> list[tuple[str, Node]]:
    ints = (x if x.dtype == torch.int64 else build.convert(x, torch.int32) for x in values)
    return [(kind, x) for x in ints for kind in ("amin", "amax")]


def _scan_side(nodes: Sequence[Node], points: Shape, last: "_Loop", axis: int) -> tuple[Segment, list[Term]]:
    """What finds each node's least and greatest value along a cell's side, and how `last` reads those."""
    loop = _Loop(last.conditions, last.reads, (*last.sizes[:-2], last.sizes[axis], CELL))
    position = loop.index(-2) * CELL + loop.index(-1)
    loop.coordinates[axis] = position.apply("minimum", loop.known(points[axis] - 1))  # past the end, the last again
    writes, ends = [], []
    for kind, value in _extremes(map(loop.value, nodes)):
        to = temporary(kind, value.dtype, loop.sizes[:-1])
        writes.append(Store(Node("row_reduce", (value,), (kind,), value.dtype), Access(to, 0, (*to.strides, 0))))
        ends.append(Term(last.body.load(Access(to, 0, (*to.strides[:-1], int(axis == -2), int(axis == -1))))))
    return loop.segment(writes), ends


def _scan(nodes: Sequence[Node], points: Shape, last: "_Loop", target: Target) -> tuple[Segment, list[Term]]:
    """The same over all points. The cells that lie in one of the target's tiles share its bounds."""
    body, origins = Body(), last.conditions.origins
    values = _extremes(body.rebuild(nodes, last.reads, origins, body.load))
    writes = [PartialReduce(value, kind, True, True, ()) for kind, value in values]
    segment = Segment((*last.sizes[:-2], *points[-2:]), tuple(body.reads), tuple(writes), origins=body.origins)
    (tile,) = target.schedule([segment])[1]
    high, wide = ((n + CELL - 1) // CELL for n in tile)  # in cells
    # A kernel's tile is whole cells, or else covers its side. The interpreter takes any tile.
    tile = high * CELL, tile[1] if tile[1] >= points[-1] else wide * CELL
    shape = (*last.sizes[:-2], (last.sizes[-2] + high - 1) // high, (last.sizes[-1] + wide - 1) // wide)
    row, col = (  # a kernel looks up its tiles' padding too
        last.index(axis).apply("floordiv", n).apply("minimum", last.known(shape[axis] - 1))
        for axis, n in ((-2, high), (-1, wide))
    )
    distance, ends = (row * last.known(shape[-1]) + col).node, []
    for number, write in enumerate(writes):
        to = temporary(write.kind, write.value.dtype, shape)
        writes[number] = replace(write, to=(Access(to, 0, to.strides),))
        ends.append(Term(last.body.lookup(Access(to, 0, (*to.strides[:-2], 0, 0)), distance, 1)))
    return replace(segment, writes=tuple(writes), tile=tile), ends


class _Loop:
    """Has the batch axes of the modifier's points, whose row and column it finds at `coordinates`."""

    def __init__(self, conditions: Graph, reads: Sequence[Access], sizes: Shape) -> None:
        self.conditions, self.reads, self.sizes, self.body = conditions, reads, sizes, Body()
        self.coordinates: dict[int, Term] = {}
        self._values: dict[Node, Node] = {}
        self._names = itertools.count()

    def value(self, root: Node) -> Node:
        new = self._values
        for node in walk([root], stop=lambda node: node.op == "scalar" or node in new):
            if node not in new:
                new[node] = node if node.op == "scalar" else self._moved(node, new)
                if node in self.conditions.origins:
                    self.body.origins.setdefault(new[node], self.conditions.origins[node])
        return new[root]

    def segment(self, writes: Sequence[Store]) -> Segment:
        return Segment(self.sizes, tuple(self.body.reads), tuple(writes), origins=self.body.origins)

    def index(self, axis: int) -> Term:
        strides = tuple(int(each == axis) for each in range(-len(self.sizes), 0))
        return Term(self.body.leaf("index", Access(None, 0, strides), torch.int64))

    def known(self, value: int) -> Term:
        """Its number keeps it apart from a size that happens to be equal, which would make another kernel."""
        return Term(build.scalar(Node("known", (), (value, "cells", next(self._names)), int), torch.int64))

    def _moved(self, node: Node, new: Mapping[Node, Node]) -> Node:
        args = [new[arg] for arg in node.args]
        if node.op not in _READS:
            return node.with_args(args)
        read = self.reads[node.attrs[0]]
        first = replace(read, strides=(*read.strides[:-2], 0, 0))
        steps = [(x, read.strides[axis]) for axis, x in self.coordinates.items() if read.strides[axis]]
        terms = [*map(Term, args), *(x * self.known(step) for x, step in steps)]
        if node.op == "index":
            return sum(terms, Term(self.body.leaf("index", first, node.dtype))).node
        return self.body.lookup(first, sum(terms[1:], terms[0]).node, 1) if terms else self.body.load(first)
