"""A mask becomes a program that says, of each cell of the scores, whether it is surely hidden or surely plain.

It bounds the mask over the cell by interval arithmetic. What varies along one side alone, such as a document's number,
is first evaluated along that side, so only a mask that has no such form, as a tensor has not, is evaluated everywhere.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shape
from evtc.ir.stage import Access, Buffer, Program, Segment, Stage, Store, Target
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

    names = itertools.count()
    loops: dict[Sides, _Loop] = {}
    writes: dict[Sides, list[Store]] = defaultdict(list)
    last = _Loop(conditions, reads, sizes, cells.shape, (), names)
    bounds: dict[Node, Bounds] = {}
    sure = Term(build.scalar(True, torch.bool))  # that nothing overflows
    for node in walk(conditions.outputs, stop=lambda node: node not in derived):
        if node in derived and (rule := _rule(node)):
            bounds[node] = rule(*(bounds[arg] for arg in node.args))
            for low, high in (bounds[arg] for arg in node.args if node.op in _ARITHMETIC):
                limit = 2 ** (8 * node.dtype.itemsize - 2)
                sure = sure & (low > -limit) & (high < limit)
        elif along := sides[node]:
            if along not in loops:
                shape = (*cells.shape[:-2], *(cells.shape[axis] for axis in along), CELL ** len(along))
                loops[along] = _Loop(conditions, reads, sizes, shape, along, names)
            dtype, ends = torch.int64 if node.dtype == torch.int64 else torch.int32, []
            for kind in ("amin", "amax"):
                to = temporary(kind, dtype, loops[along].sizes[:-1])
                value = Node("row_reduce", (build.convert(loops[along].value(node), dtype),), (kind,), dtype)
                writes[along].append(Store(value, Access(to, 0, (*to.strides, 0))))
                steps = dict(zip(along, to.strides[-len(along) :], strict=True))
                strides = (*to.strides[: -len(along)], steps.get(-2, 0), steps.get(-1, 0))
                ends.append(_int(Term(last.body.load(Access(to, 0, strides)))))
            bounds[node] = Bounds(*ends)
        else:
            bounds[node] = Bounds(*[_int(Term(last.value(node)))] * 2)

    hidden, plain = (bounds[node].low for node in conditions.outputs)
    state = build.cast(where(sure, hidden * HIDDEN + plain * PLAIN, 0).node, cells.dtype)
    first = [loop.segment(writes[along]) for along, loop in loops.items()]
    stages = (first, [last.segment([Store(state, Access(cells, 0, cells.strides))])])
    temporaries = tuple(write.to.buffer for each in writes.values() for write in each if write.to.buffer)
    return Program(tuple(buffers), temporaries, tuple(Stage(tuple(x), target.schedule(x)[0]) for x in stages if x))


class _Loop:
    """Over the cells `along` these sides, and then over each one's points. Past an edge, it repeats the last point."""

    def __init__(
        self,
        conditions: Graph,
        reads: Sequence[Access],
        points: Shape,
        sizes: Shape,
        along: Sides,
        names: "itertools.count[int]",
    ) -> None:
        self.conditions, self.reads, self.sizes, self.names = conditions, reads, sizes, names
        self.body, self.batch = Body(), len(points) - 2
        self.coordinates: dict[int, Term] = {}
        for number, axis in enumerate(along):
            within = self._index(len(sizes) - 1, 1)
            if len(along) == 2:
                within = within & CELL - 1 if number else within.apply("rshift", CELL.bit_length() - 1)
            last = self._known(points[axis] - 1, torch.int32)
            self.coordinates[axis] = _int((self._index(self.batch + number, CELL) + within).apply("minimum", last))
        self._values: dict[Node, Node] = {}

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

    def _moved(self, node: Node, new: Mapping[Node, Node]) -> Node:
        args = [new[arg] for arg in node.args]
        if node.op not in _READS:
            return node.with_args(args)
        read = self.reads[node.attrs[0]]
        first = Access(read.buffer, read.offset, (*read.strides[:-2], *[0] * (len(self.sizes) - self.batch)))
        steps = [(x, read.strides[axis]) for axis, x in self.coordinates.items() if read.strides[axis]]
        terms = [*map(Term, args), *(x if step == 1 else x * self._known(step, torch.int64) for x, step in steps)]
        if node.op == "index":
            return sum(terms, Term(self.body.leaf("index", first, node.dtype))).node
        return self.body.lookup(first, sum(terms[1:], terms[0]).node, 1) if terms else self.body.load(first)

    def _index(self, axis: int, step: int) -> Term:
        strides = tuple(step * (each == axis) for each in range(len(self.sizes)))
        return Term(build.convert(self.body.leaf("index", Access(None, 0, strides), torch.int64), torch.int32))

    def _known(self, value: int, dtype: torch.dtype) -> Term:
        """Its number keeps it apart from a size that happens to be equal, which would make another kernel."""
        return Term(build.scalar(Node("known", (), (value, "cells", next(self.names)), int), dtype))
