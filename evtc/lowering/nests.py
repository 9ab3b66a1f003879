"""A loop nest with one write: the unit that lowering cuts, orders and fuses into segments."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from evtc.errors import Origin
from evtc.ir import build
from evtc.ir.node import Node, compute_dtype, walk
from evtc.ir.shapes import Shape
from evtc.ir.stage import MAX_AXIS, Access, Buffer
from evtc.lowering import axes


@dataclass(frozen=True, eq=False)
class Nest:
    """Writes `value`, a body as in `ir.stage` whose leaves number `reads`. The accumulator is still a `load` here."""

    sizes: Shape
    value: Node
    reads: tuple[Access, ...]
    to: Access
    kind: str = ""  # if given, the reduction to apply along the axes on which `to` stands still
    width: int = 0  # if not 0, the size of the last axis, over which `value` has a `row_reduce`
    origins: Mapping[Node, Origin] = field(default_factory=dict)

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    @property
    def result(self) -> Buffer:
        assert self.to.buffer is not None
        return self.to.buffer

    def changed(self, change: axes.Change) -> "Nest":
        reads = tuple(map(change, self.reads))
        return Nest(change.sizes, self.value, reads, change(self.to), self.kind, self.width, self.origins)

    def merged(self) -> "Nest":
        change = axes.merge(self.sizes, (self.to, *self.reads))
        return self if change.sizes == self.sizes else self.changed(change)

    def refined(self, sizes: Shape) -> "Nest":
        return self if sizes == self.sizes else self.changed(axes.refine(self.sizes, sizes))

    def cut(self, axis: int, points: range | list[int]) -> list["Nest"]:
        return [self.changed(piece).merged() for piece in axes.cut(self.sizes, axis, points)]

    def repeated(self, width: int) -> "Nest":
        """With a last axis along which nothing varies."""
        return self.changed(axes.Change((*axes.select(self.sizes, range(len(self.sizes))).axes, (width, 0, 0))))

    def bounded(self) -> list["Nest"]:
        """In pieces whose coordinates fit a kernel's."""
        for axis, size in enumerate(self.sizes):
            if size > MAX_AXIS:
                return [each for piece in self.cut(axis, range(0, size, MAX_AXIS)) for each in piece.bounded()]
        return [self]


class Body:
    """Collects the reads and the origins of a body under construction."""

    def __init__(self) -> None:
        self.reads: dict[Access, int] = {}
        self.origins: dict[Node, Origin] = {}

    def leaf(self, op: str, access: Access, dtype: torch.dtype, *attrs: Any) -> Node:
        return Node(op, (), (self.reads.setdefault(access, len(self.reads)), *attrs), dtype)

    def load(self, access: Access) -> Node:
        assert access.buffer is not None
        return self.leaf("load", access, access.buffer.dtype)

    def lookup(self, access: Access, distance: Node, unit: int) -> Node:
        load = self.load(access)
        return Node("lookup", (distance,), (*load.attrs, unit), load.dtype)

    def absorb(self, nest: Nest, load: Callable[[Access], Node] | None = None) -> Node:
        """A nest's value in this body, which has the same axes. `load` may give something else for a load."""
        return self.rebuild([nest.value], nest.reads, nest.origins, load or self.load)[0]

    def rebuild(
        self,
        values: Sequence[Node],
        reads: Sequence[Access],
        origins: Mapping[Node, Origin],
        load: Callable[[Access], Node],
    ) -> list[Node]:
        """Values whose leaves number `reads`, with leaves that number this body's."""
        new: dict[Node, Node] = {}
        for node in walk(values, stop=lambda node: node.op == "scalar"):
            if node.op == "load":
                value = load(reads[node.attrs[0]])
            elif node.op in ("index", "uniform"):
                value = self.leaf(node.op, reads[node.attrs[0]], node.dtype, *node.attrs[1:])
            elif node.op == "lookup":
                value = self.lookup(reads[node.attrs[0]], new[node.args[0]], node.attrs[1])
            elif node.op == "convert":
                value = convert(new[node.args[0]], node.dtype)
            else:
                args = node.args if node.op == "scalar" else tuple(new[arg] for arg in node.args)
                value = node if args == node.args else node.with_args(args)
            new[node] = value
            if node in origins:
                self.origins.setdefault(value, origins[node])
        return [new[value] for value in values]

    def nest(self, sizes: Shape, value: Node, to: Access, kind: str = "", width: int = 0) -> Nest:
        return Nest(sizes, value, tuple(self.reads), to, kind, width, self.origins).merged()


def convert(x: Node, dtype: torch.dtype) -> Node:
    """As `build.convert`, but undoes a conversion that changed nothing in the held value."""
    if x.op == "convert" and compute_dtype(x.args[0].dtype) == compute_dtype(x.dtype):
        x = x.args[0]
    return build.convert(x, dtype)


def as_stored(x: Node, dtype: torch.dtype) -> Node:
    """What a load would give after `x` was stored in a buffer of `dtype`."""
    if compute_dtype(x.dtype) == dtype or (x.op == "cast" and x.dtype == dtype):
        return convert(x, dtype)
    return build.cast(x, dtype)


def temporary(name: str, dtype: torch.dtype, shape: Shape) -> Buffer:
    return Buffer(name, dtype, shape, axes.row_major(shape))


def copy(source: Buffer, to: Buffer) -> list[Nest]:
    body = Body()
    return body.nest(to.shape, body.load(Access(source, 0, source.strides)), Access(to, 0, to.strides)).bounded()
