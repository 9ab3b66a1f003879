"""The gradients of a score modifier's tensor arguments, from those of its loads and lookups."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from evtc.backends.interpreter import view_of
from evtc.compiler.recording import Recording
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shapes
from evtc.ir.stage import Access, Buffer, Program, Segment, Stage, Store, Target
from evtc.ir.terms import Term
from evtc.lowering.modifier import Modifier
from evtc.lowering.nests import Body
from evtc.operators.indexing.index_add import IndexAdd

Lowering = Callable[[Graph, Sequence[Access], Sequence[Buffer], Target], Program]
Fill = Callable[[str, Sequence[Node], Lowering, Tensor, int], None]  # as `Steps._alone`

_WINDOW_POINTS = 2**26
_WINDOW_ROWS = 128  # a tile's
_PARTIAL_SUMS = 2**22


class ArgumentGradients:
    """A sweep gives a load's share for each query, for each key, or at every point, and the rest is summed here."""

    def __init__(
        self, modifier: Modifier, wanted: Sequence[Buffer], like: Tensor, recording: Recording, fill: Fill
    ) -> None:
        self.modifier, self.like, self.recording, self.fill = modifier, like, recording, fill
        self.totals = {buffer: like.new_zeros(buffer.shape) for buffer in wanted}
        self.by_query: list[Node] = []
        self.by_key: list[Node] = []
        self.in_full: list[Node] = []
        for load in (load for buffer in wanted for load in modifier.loads_of(buffer)):
            row, col = modifier.reads[load.attrs[0]].strides[-2:]
            is_full = load.op == "lookup" or (row and col)
            (self.in_full if is_full else self.by_key if col else self.by_query).append(load)

    def windows(self) -> list[slice]:
        """The queries of each sweep. Shares at every point are held for a few of them at a time."""
        *batch, queries, keys = self.modifier.sizes
        points = math.prod(batch) * keys * len(self.in_full) * _WINDOW_ROWS
        step = max(_WINDOW_POINTS // points, 1) * _WINDOW_ROWS if points else queries
        return [slice(start, min(start + step, queries)) for start in range(0, queries, step)]

    def of_queries(self, count: int) -> dict[Node, Tensor]:
        *batch, _, keys = self.modifier.sizes
        shares = {load: self.like.new_empty((*batch, count)) for load in self.by_query}
        return shares | {load: self.like.new_zeros((*batch, count, keys)) for load in self.in_full}

    def of_keys(self) -> dict[Node, Tensor]:
        *batch, _, keys = self.modifier.sizes
        return {load: self.like.new_empty((*batch, keys)) for load in self.by_key}

    def add(self, shares: Mapping[Node, Tensor], first_row: int = 0) -> None:
        for load, share in shares.items():
            read = self.modifier.reads[load.attrs[0]]
            assert read.buffer is not None
            read, total = replace(read, offset=read.offset + first_row * read.strides[-2]), self.totals[read.buffer]
            if load not in self.in_full:
                share = share.unsqueeze(-2 if load in self.by_key else -1)
            if load.op == "lookup":
                share, read = self._by_table_row(load, share, read, first_row)
            if repeats := [axis for axis, stride in enumerate(read.strides) if not stride and share.shape[axis] > 1]:
                share = share.sum(repeats, keepdim=True)
            view, backwards = view_of(total, read, share.shape)
            view.add_(share.flip(backwards) if backwards else share)

    def _by_table_row(self, lookup: Node, share: Tensor, read: Access, first_row: int) -> tuple[Tensor, Access]:
        """The sums over the axes that choose a row, with the table's rows as a first axis; and where they go."""
        row, rows, stride = _row_of(lookup)
        leaves = (node for node in walk([row]) if node.op in ("load", "lookup", "index", "uniform"))
        strides = [self.modifier.reads[leaf.attrs[0]].strides for leaf in leaves]
        chosen = [axis for axis in range(share.dim()) if any(each[axis] for each in strides)]
        kept = [axis for axis in range(share.dim()) if axis not in chosen and read.strides[axis]]
        if repeats := [axis for axis, n in enumerate(share.shape) if n > 1 and axis not in (*chosen, *kept)]:
            share = share.sum(repeats, keepdim=True)
        index = share.new_empty([n if axis in chosen else 1 for axis, n in enumerate(share.shape)], dtype=torch.int64)
        widths = [share.shape[axis] for axis in kept]
        # One thread adds up all the terms of a row, so a short table is dealt out over many copies.
        copies = max(min(_PARTIAL_SUMS // (rows * math.prod(widths)), index.numel() // rows), 1)
        self.fill("index", [row], functools.partial(_dealt_rows, rows, copies), index, first_row)
        terms = share.permute(*(axis for axis in range(share.dim()) if axis not in kept), *kept)
        terms = terms.reshape(index.numel(), *widths)
        views = *map(self.recording.view, (terms, index.flatten())), build.const(copies * rows)
        sums = self.recording.tensor(IndexAdd(None).schedule(self.recording.builder, lookup, views, {})[0])
        access = replace(read, strides=(stride, *(read.strides[axis] for axis in kept)))
        return sums.unflatten(0, (copies, rows)).sum(0), access


def _row_of(lookup: Node) -> tuple[Node, int, int]:
    """The row that it reads, and the table's rows and their stride, as `lowering.lookups` gave them."""
    row, stride = lookup.args[0].args
    last = (row.args[0] if row.op == "convert" else row).args[1]
    return row, Shapes({}).value(last.args[0]) + 1, Shapes({}).value(stride.args[0])


def _dealt_rows(
    rows: int, copies: int, row: Graph, reads: Sequence[Access], buffers: Sequence[Buffer], target: Target
) -> Program:
    """Fills the last buffer with each point's row among `copies` tables, which the points take in turn."""
    body, to = Body(), buffers[-1]
    (value,) = body.rebuild(row.outputs, reads, row.origins, body.load)
    size, count = (
        Term(build.scalar(Node("known", (), each, int), torch.int64)) for each in ((rows, "rows"), (copies, "copies"))
    )
    copy = Term(body.leaf("index", Access(None, 0, to.strides), torch.int64)).apply("remainder", count)
    write = Store((copy * size + Term(value)).node, Access(to, 0, to.strides))
    segment = Segment(to.shape, tuple(body.reads), (write,), origins=body.origins)
    return Program(tuple(buffers), (), (Stage((segment,), target.schedule([segment])[0]),))
