"""One point of a `take`, as loads whose rows the device finds; and a `take` that is a product's operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch

from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.stage import Access, Buffer, Gather, Segment, Store
from evtc.ir.terms import Term
from evtc.ir.variables import computed
from evtc.lowering.nests import Body, convert

_WIDEST = 16  # elements in one load


@dataclass(frozen=True)
class Lookups:
    slots: Sequence[int]  # of the indices' values
    first: Access  # the point in the table's first row
    rows: int
    stride: int
    changes: Sequence[Node]  # conversions and casts, for each element in turn
    serial: int

    def total(self, body: Body, indices: Sequence[Node]) -> Node:
        return reduce(partial(build.pointwise, "add"), (self._one(body, index) for index in indices))

    def _one(self, body: Body, index: Node) -> Node:
        """The index is clamped even if it was checked: a tile's padding may hold anything, and the check comes last."""
        index = index if self.rows < 2**31 else convert(index, torch.int64)
        row = Term(index).apply("clamp_min", 0).apply("clamp_max", self._known("last", self.rows - 1, index.dtype))
        distance = Term(convert(row.node, torch.int64)) * self._known("stride", self.stride, torch.int64)
        value = body.lookup(self.first, distance.node, computed(math.gcd, self.stride, _WIDEST))
        for change in self.changes:
            value = (build.cast if change.op == "cast" else convert)(value, change.dtype)
        return value

    def _known(self, name: str, value: int, dtype: torch.dtype) -> Term:
        return Term(build.scalar(Node("known", (), (value, name, self.serial), int), dtype))


def gathered(table: Buffer, index: Buffer, is_turned: bool) -> Buffer:
    """The rows that an index of one column names, or their transpose. A copy of them would suit wide loads."""
    (rows, _), width = index.shape, table.shape[1]
    pitch = width + -width % (16 // table.dtype.itemsize)
    gather = Gather(table, replace(index, shape=index.shape[:1], strides=index.strides[:1]))
    order = -1 if is_turned else 1
    return Buffer(table.name, table.dtype, (rows, width)[::order], (pitch, 1)[::order], gather=gather)


def gathering(rows: Buffer, to: Buffer) -> Segment:
    """Copies a gathered operand to a buffer with its strides."""
    assert rows.gather is not None
    (table, index), body = rows.gather, Body()
    lookups = Lookups((), Access(table, 0, (0, table.strides[1])), table.shape[0], table.strides[0], (), 0)
    value = lookups.total(body, [body.load(Access(index, 0, (*index.strides, 0)))])
    store = Store(value, Access(to, 0, (max(to.strides), 1)))
    return Segment((*index.shape, table.shape[1]), tuple(body.reads), (store,))
