"""A group becomes a segment: one body for all of its nests, and axes that are batches, rows and columns."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from evtc.errors import Origin
from evtc.ir.node import Node, walk
from evtc.ir.peaks import finite_below
from evtc.ir.shapes import ROWS, Shape
from evtc.ir.stage import Access, Buffer, Factors, PartialReduce, Scales, Segment, Store
from evtc.ir.variables import computed
from evtc.lowering import axes, reductions
from evtc.lowering.accumulator import Accumulator
from evtc.lowering.groups import Group
from evtc.lowering.nests import Body, Nest, as_stored
from evtc.lowering.reductions import Share

_FEW_COLUMNS, _FEW_ROWS = 16, 64
_FLAT_ROW = 1024  # a loop with one axis is folded into rows of this length, or of a good part of it


class Draft:
    """A segment whose partial results may have no place yet. Only what goes to a `needed` buffer is written."""

    def __init__(self, group: Group, needed: Container[Buffer | None], accumulator: Accumulator | None) -> None:
        nest_values, body = _one_body(group)
        kept = _combined([(nest, value) for nest, value in nest_values if nest.result in needed])
        values, reads, parts, origins = _renumbered([value for _, value in kept], body, accumulator)
        tos = [nest.to for nest, _ in kept]
        products = accumulator.products if accumulator and parts else ()
        scales: list[Scales | None] = []
        if accumulator is not None and parts:
            operands = [[accumulator.operands(part, product) for part in parts] for product in products]
            lefts, rights = [pairs[0][0] for pairs in operands], [b for pairs in operands for _, b in pairs]
            columns = sum(map(accumulator.is_column, parts[0].strides))
            if products[0].scales:
                scales = [accumulator.scales(parts[0])[0], *(accumulator.scales(part)[1] for part in parts)]
                lefts += scales[0][:2] if scales[0] else ()
                rights += [access for each in scales[1:] if each for access in each[:2]]
            changes = _product_axes(group, columns, lefts, rights, [*reads, *tos])
        else:
            changes = [_plain_axes(group, reads, tos)]

        def moved(access: Access, *more: int) -> Access:
            for change in changes:
                access = change(access)
            return replace(access, strides=(*access.strides, *more))

        sizes = changes[-1].sizes
        self._segment = Segment(sizes, tuple(map(moved, reads)), (), origins=origins)
        if products:
            factors = [
                Factors(
                    moved(pairs[0][0], product.a.strides[-1]),
                    tuple(moved(b, b.buffer.strides[-2]) for _, b in pairs if b.buffer),
                    product.a.shape[-1],
                )
                for product, pairs in zip(products, operands, strict=True)
            ]
            along_k = (
                x and Scales(moved(x.at, x.at.buffer.strides[-2 if i else -1]), moved(x.lines), x.step)  # type: ignore[union-attr]
                for i, x in enumerate(scales)
            )
            self._segment = replace(self._segment.with_factors(factors), scales=tuple(along_k))
        self.writes = [
            (value, Share(nest.kind, sizes, moved(nest.to)) if nest.kind else moved(nest.to))
            for (nest, _), value in zip(kept, values, strict=True)
        ]
        self.shares = [to for _, to in self.writes if isinstance(to, Share)]
        by_value = {(to.kind, x, replace(to.result, buffer=None)): to for x, to in self.writes if isinstance(to, Share)}
        for (kind, x, place), share in by_value.items():
            if kind in ("sumexp", "sumexpgap"):
                total = by_value.get(("sumexp", x, place)) if kind == "sumexpgap" else None
                share.prefix = total or by_value.get(("amax", finite_below(x), place))

    @property
    def has_product(self) -> bool:
        return self._segment.a is not None

    def set_tile(self, tile: tuple[int, int]) -> None:
        self._segment = replace(self._segment, tile=tile)
        for share in self.shares:
            share.tile = tile

    def segment(self) -> Segment:
        served = [x.prefix for x in self.shares if x.prefix and x.to and x.to[: len(x.prefix.to)] == x.prefix.to]
        writes = (each for value, to in self.writes if to not in served for each in _writes(value, to))
        return replace(self._segment, writes=tuple(writes))


def _writes(value: Node, to: Access | Share) -> Sequence[Store | PartialReduce]:
    if isinstance(to, Access):
        return [Store(value, to)]
    places = to.to or (to.result,) * len(reductions.partials_of(to.kind))
    over_rows, over_cols = to.reduced[-2:]
    if over_rows or over_cols:
        return [PartialReduce(value, to.kind, over_rows, over_cols, places)]
    # Over batches alone, each element is a partial result.
    return [Store(*pair) for pair in zip(reductions.partials_of_one(to.kind, value), places, strict=True)]


def _one_body(group: Group) -> tuple[list[tuple[Nest, Node]], Body]:
    body, values = Body(), []
    written: dict[Access, Node] = {}

    def load(access: Access) -> Node:
        return written[access] if access in written else body.load(access)

    for member in group.nests:
        nest = member.refined(group.sizes)
        value = body.absorb(nest, load)
        values.append((nest, value))
        if not nest.kind:
            written[nest.to] = as_stored(value, nest.result.dtype)
    return values, body


def _combined(writes: list[tuple[Nest, Node]]) -> list[tuple[Nest, Node]]:
    """Pieces that reduce into the same results do so as one."""
    found: dict[object, tuple[Nest, Node]] = {}
    for nest, value in writes:
        if nest.to not in found:
            found[nest.to] = nest, value
        elif both := reductions.combine(nest.kind, found[nest.to][1], value):
            found[nest.to] = nest, both
        else:
            found[nest] = nest, value
    return list(found.values())


def _renumbered(
    values: list[Node], body: Body, accumulator: Accumulator | None
) -> tuple[list[Node], list[Access], list[Access], dict[Node, Origin]]:
    """The values with only the reads that they use, and with parts, from left to right, for the accumulator's."""
    old, new = list(body.reads), Body()
    order = list(walk(values, stop=lambda node: node.op == "scalar"))
    loads = (old[node.attrs[0]] for node in order if node.op == "load")
    parts = sorted((x for x in loads if accumulator and x.buffer is accumulator.buffer), key=lambda x: x.offset)

    def load(access: Access) -> Node:
        if accumulator is not None and access.buffer is accumulator.buffer:
            return Node("part", (), (parts.index(access),), accumulator.buffer.dtype)
        return new.load(access)

    return new.rebuild(values, old, body.origins, load), list(new.reads), parts, new.origins


def _product_axes(
    group: Group, columns: int, lefts: list[Access], bs: list[Access], others: list[Access]
) -> list[axes.Change]:
    """The group's last `columns` axes step along N. Of the rest, those that fold into the rows do."""
    fold = axes.merge(group.sizes, [*lefts, *bs, *others], apart=len(group.sizes) - columns)
    sizes, a, bs = fold.sizes, fold(lefts[0]), [fold(b) for b in bs]
    first = len(sizes) - columns
    rows = [axis for axis in reversed(range(first)) if not any(b.strides[axis] for b in bs)]
    row = max(rows, key=sizes.__getitem__, default=None)
    col = len(sizes) - 1 if columns else None
    if columns and not group.width and sizes[-1] < _FEW_COLUMNS:
        col = max(reversed(range(first, len(sizes))), key=sizes.__getitem__)
    # Axes along which A stands still come last, so that tiles that share its rows run together.
    batch = sorted((axis for axis in range(len(sizes)) if axis not in (row, col)), key=lambda axis: not a.strides[axis])
    return [fold, axes.select(sizes, [*batch, row, col])]


def _plain_axes(group: Group, reads: list[Access], tos: list[Access]) -> axes.Change:
    """Columns run along memory. Rows are a group's, or else the longest other axis, a reduced one if any is."""
    sizes = group.sizes
    inner = computed(math.gcd, sizes[0], _FLAT_ROW) if len(sizes) == 1 and not group.width else 0
    if inner >= _FLAT_ROW // 4 and inner < sizes[0]:
        return axes.factor(sizes, 0, inner)
    ragged = sizes.index(ROWS) if ROWS in sizes and group.width != ROWS else None
    others = [axis for axis in reversed(range(len(sizes))) if axis != ragged]
    col = (
        len(sizes) - 1 if group.width else max(others, key=lambda x: _along_memory(sizes, x, reads, tos), default=None)
    )
    others = [axis for axis in others if axis != col]
    # A tile that reduces its columns leaves few partial results anyway, and is better full.
    few = _FEW_ROWS if col is not None and any(not to.strides[col] for to in tos) else 0
    reduced = [axis for axis in others if sizes[axis] >= few and any(not to.strides[axis] for to in tos)]
    row = max(reduced or others, key=sizes.__getitem__, default=None)
    row = row if ragged is None else ragged
    return axes.select(sizes, [*(axis for axis in reversed(others) if axis != row), row, col])


def _along_memory(sizes: Shape, axis: int, reads: list[Access], tos: list[Access]) -> tuple[bool, float]:
    """How good an axis is for columns: long enough, then by the bytes that it goes through in order."""
    score = 0.0
    for access, weight in [*((read, 1) for read in reads), *((to, 2) for to in tos)]:
        if access.buffer is not None and access.strides[axis]:
            elements = math.prod(size for size, stride in zip(sizes, access.strides, strict=True) if stride)
            score += weight * elements * access.buffer.dtype.itemsize / abs(access.strides[axis])
    return sizes[axis] >= min(_FEW_COLUMNS, max(sizes)), score
