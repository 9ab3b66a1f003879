"""The two ways to reduce: whole rows within a kernel, or a partial result for each tile and then a finishing nest.

A reduction whose operand was cut comes in several pieces. Those that add to the same results form a family.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch

from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.peaks import finite_below
from evtc.ir.shapes import ROWS, Shape
from evtc.ir.stage import Access, Buffer
from evtc.ir.terms import Term
from evtc.lowering import axes
from evtc.lowering.nests import Body, Nest, temporary
from evtc.passes.one_pass import FROM_PEAK

_COMBINE = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_OF_NONE = {"sum": 0, "prod": 1, "logsumexp": -math.inf, "m2": 0, "sumexp": 0, "sumgap": 0, "sumexpgap": 0}
_PARTIALS = {"m2": ("count", "mean"), "sumexp": ("peak",), "sumgap": ("count", "peak"), "sumexpgap": ("peak", "sumexp")}

# One block of threads reduces a row, so a few very long rows would leave the device idle.
_LONG_ROW, _ENOUGH_ROWS = 2**18, 128
# Very short rows leave most threads idle. Where that matters, one thread loads all of a row.
_MANY_ROWS, _FEW_LOADS = 2**16, 16
_MANY_SLOTS = 32
_TWO_LEVELS = 512  # from so many slots on, they are merged as a tensor's rows are: in tiles, and then finished


def of_none(kind: str, dtype: torch.dtype) -> Node:
    value = _OF_NONE[kind]
    return build.scalar(float(value) if dtype.is_floating_point else value, dtype)


def of_one(kind: str, x: Node) -> Node:
    if kind in FROM_PEAK:
        return _from_peak(kind, x, finite_below(x))
    return build.pointwise("sub", x, x) if kind == "m2" else x  # not 0, since an infinity gives NaN


def partials_of(kind: str) -> tuple[str, ...]:
    """What a tile leaves of a reduction. The last is its result over that tile."""
    return *_PARTIALS.get(kind, ()), kind


def partials_of_one(kind: str, x: Node) -> list[Node]:
    values = {"count": build.scalar(1.0, x.dtype), "mean": x}
    return [finite_below(x) if name == "peak" else values.get(name) or of_one(name, x) for name in partials_of(kind)]


def suits_row_kernel(rows: int, cols: int) -> bool:
    return cols <= _LONG_ROW or rows >= _ENOUGH_ROWS


def suits_unrolling(rows: int, loads: int) -> bool:
    return rows >= _MANY_ROWS and 0 < loads <= _FEW_LOADS


def combine(kind: str, x: Node, y: Node) -> Node | None:
    """One value whose reduction is that of both, if there is one."""
    return build.pointwise(_COMBINE[kind], x, y) if kind in _COMBINE else None


def families(nests: Iterable[Nest]) -> list[list[Nest]]:
    found: dict[axes.Footprint, list[Nest]] = {}
    for nest in nests:
        if nest.kind:
            found.setdefault(axes.region(nest.sizes, nest.to), []).append(nest)
    return list(found.values())


def are_aligned(pieces: Sequence[Nest]) -> bool:
    """Whether any two pieces of one reduction write either the same results or none in common."""
    regions = {axes.region(piece.sizes, piece.to) for piece in pieces}
    return sum(axes.volume(terms) for _, _, terms in regions) == math.prod(pieces[0].result.shape)


def row_width(family: Sequence[Nest]) -> int:
    """How many elements each piece reduces, if those are its last axis and the pieces can share a loop. Else 0."""
    if len({axes.footprint(piece.sizes, piece.to) for piece in family}) > 1:
        return 0
    sizes = axes.common_sizes(*(piece.sizes for piece in family))
    if sizes is None:
        return 0
    strides = family[0].refined(sizes).to.strides
    if 0 in strides[:-1]:
        return 0
    return sizes[-1] if 0 in strides else 1


def fold(nests: Sequence[Nest], chosen: Iterable[Sequence[Nest]]) -> list[Nest]:
    """`nests`, with each chosen family, which has a `row_width`, as one nest that stores its finished results."""
    folded: dict[Nest, list[Nest]] = {}
    for family in chosen:
        folded.update({piece: [] for piece in family} | {family[0]: [_as_row(family)]})
    return [each for nest in nests for each in folded.get(nest, [nest])]


def over_group(nest: Nest) -> Nest:
    """A reduction over a group's rows, finished in one kernel: the host does not know how many tiles they make."""
    order = sorted(range(len(nest.sizes)), key=lambda axis: nest.sizes[axis] == ROWS)
    return _as_row([nest.changed(axes.select(nest.sizes, order))])


def _as_row(family: Sequence[Nest]) -> Nest:
    width, kind, body = row_width(family), family[0].kind, Body()
    sizes = axes.common_sizes(*(piece.sizes for piece in family))
    assert sizes is not None
    values = [body.absorb(piece.refined(sizes)) for piece in family]
    value = _rows(kind, values, width)
    return body.nest(sizes, value, family[0].refined(sizes).to, width=width if width > 1 else 0)


def _rows(kind: str, values: Sequence[Node], width: int) -> Node:
    """The reduction of all these values together, each over `width` columns."""
    if len(values) == 1:
        return _row(kind, values[0], width)
    if kind == "m2":
        mean = _divided(_rows("sum", values, width), width * len(values))
        return _rows("sum", [_square(build.pointwise("sub", x, mean)) for x in values], width)
    if kind in FROM_PEAK:
        peak = finite_below(_rows("amax", values, width))
        return _rows("sum", [_from_peak(kind, x, peak) for x in values], width)
    if kind == "logsumexp":
        return _logsumexp([_row(kind, x, width) for x in values])
    return _row(kind, reduce(partial(build.pointwise, _COMBINE[kind]), values), width)


def _row(kind: str, x: Node, width: int) -> Node:
    return Node("row_reduce", (x,), (kind,), x.dtype) if width > 1 else of_one(kind, x)


def _from_peak(kind: str, x: Node, peak: Node) -> Node:
    gap = build.pointwise("sub", x, peak)
    weight = build.pointwise("exp", gap)
    return {"sumgap": gap, "sumexp": weight, "sumexpgap": build.pointwise("mul", weight, gap)}[kind]


def _square(x: Node) -> Node:
    return build.pointwise("mul", x, x)


def _divided(x: Node, count: int) -> Node:
    return build.pointwise("div", x, build.scalar(build.known(count * 1.0), x.dtype))


def _logsumexp(values: Sequence[Node]) -> Node:
    top = reduce(partial(build.pointwise, "maximum"), values)
    zero = build.scalar(0.0, top.dtype)
    is_finite = build.pointwise("eq", build.pointwise("sub", top, top), zero)
    shift = build.pointwise("where", is_finite, top, zero)
    total = _rows("sum", [build.pointwise("exp", build.pointwise("sub", x, shift)) for x in values], 1)
    return build.pointwise("add", build.pointwise("log", total), shift)


@dataclass(eq=False)
class Share:
    """One piece's partial results. `finish` settles `to`, once every piece of the reduction has its tiles."""

    kind: str
    sizes: Shape  # its segment's
    result: Access
    to: tuple[Access, ...] = ()
    tile: tuple[int, int] = (1, 1)
    prefix: "Share | None" = None  # a reduction beside it, such as its peak, whose partial results are its own first

    @property
    def reduced(self) -> list[bool]:
        return [size > 1 and not stride for size, stride in zip(self.sizes, self.result.strides, strict=True)]

    @property
    def counts(self) -> Shape:
        """How many partial results it leaves along each axis."""
        tile = (*(1,) * (len(self.sizes) - 2), *self.tile)
        return tuple(-(-n // t) if reduced else 1 for n, t, reduced in zip(self.sizes, tile, self.reduced, strict=True))


def finish(reductions: Mapping[Buffer, Sequence[Share]]) -> list[Nest]:
    """Give the shares of each reduction their places in a temporary, and return the nests that combine them."""
    whole = {shares[0] for shares in reductions.values() if len(shares) == 1}
    borrowers = {share.result.buffer: share.prefix for share in whole if share.prefix in whole}
    order = sorted(reductions, key=lambda result: len(partials_of(reductions[result][0].kind)))
    lenders = set(borrowers.values())
    nests = {x: _finish(x, reductions[x], borrowers.get(x), reductions[x][0] in lenders) for x in order}
    return [nest for result in reductions for nest in nests[result]]


def _finish(result: Buffer, shares: Sequence[Share], prefix: Share | None, is_lent: bool) -> list[Nest]:
    starts: dict[Share, int] = {}
    totals: dict[axes.Footprint, int] = {}  # for each family
    for share in shares:
        family = axes.region(share.sizes, share.result)
        starts[share] = totals.get(family, 0)
        totals[family] = starts[share] + math.prod(share.counts)
    kind, results, slots = shares[0].kind, math.prod(result.shape), max(totals.values())
    # A lent peak lies as its borrower's sums do. A group's rows are a tile's rows, so slots could not be.
    again = kind in _COMBINE and not (shares[0].reduced[-1] or is_lent) and slots >= _TWO_LEVELS and results % ROWS != 0
    # A result's slots lie together, for the warp that merges them; but a few over rows lie as a tile writes them.
    result_step, slot_step = (
        (slots, 1) if shares[0].reduced[-1] or (slots >= _MANY_SLOTS and not again) else (1, results)
    )
    buffers = [temporary(f"partial_{name}", result.dtype, (results * slots,)) for name in partials_of(kind)]
    if slots == 1:
        buffers[-1] = result
    if prefix is not None:
        buffers[: len(prefix.to)] = [to.buffer for to in prefix.to if to.buffer]
    for share in shares:
        steps = zip(share.result.strides, axes.row_major(share.counts), share.reduced, strict=True)
        strides = tuple(slot * slot_step if reduced else kept * result_step for kept, slot, reduced in steps)
        offset = share.result.offset * result_step + starts[share] * slot_step
        share.to = tuple(Access(buffer, offset, strides) for buffer in buffers)
    if slots == 1:
        return []
    if len(set(totals.values())) == 1 and sum(axes.volume(terms) for _, _, terms in totals) == results:
        totals = {(result, 0, ((results, 1),)): slots}
    return [
        nest
        for family, count in totals.items()
        for nest in _finisher(kind, family, count, buffers, result_step, slot_step, again).bounded()
    ]


def _finisher(
    kind: str,
    family: axes.Footprint,
    count: int,
    buffers: Sequence[Buffer],
    result_step: int,
    slot_step: int,
    again: bool,
) -> Nest:
    result, offset, terms = family
    assert result is not None
    terms = _rows_apart(terms, result)
    body, width = Body(), 1 if not again and suits_unrolling(axes.volume(terms), count * len(buffers)) else count
    strides = (*(stride * result_step for _, stride in terms), slot_step)
    starts = [offset * result_step + slot * slot_step for slot in range(count // width)]
    partials = [[body.load(Access(buffer, start, strides)) for start in starts] for buffer in buffers]
    sizes, to = (*(size for size, _ in terms), width), Access(result, offset, (*(stride for _, stride in terms), 0))
    if again:
        return body.nest(sizes, partials[0][0], to, kind)
    value = _MERGES[kind](partials, width) if kind in _MERGES else _rows(kind, partials[0], width)
    return body.nest(sizes, value, to, width=width if width > 1 else 0)


def _rows_apart(terms: axes.Terms, buffer: Buffer) -> axes.Terms:
    """With a group's rows, if the buffer has them, as a term of their own."""
    if ROWS not in buffer.shape:
        return terms
    pitch = buffer.strides[buffer.shape.index(ROWS)]
    apart: list[tuple[int, int]] = []
    for size, stride in terms:
        if size % ROWS:
            apart.append((size, stride))
        else:
            apart += (size * stride // (ROWS * pitch), ROWS * pitch), (ROWS, pitch), (pitch // stride, stride)
    return tuple(term for term in apart if term[0] > 1)


def _chan(partials: Sequence[Sequence[Node]], width: int) -> Node:
    """The squared deviations of the whole, by Chan's formula, from counts, means and squared deviations."""
    mul = partial(build.pointwise, "mul")
    counts, means, _ = partials
    whole = build.pointwise("div", _rows("sum", list(map(mul, counts, means)), width), _rows("sum", counts, width))
    terms = [
        build.pointwise("add", m2, mul(count, _square(build.pointwise("sub", mean, whole))))
        for count, mean, m2 in zip(*partials, strict=True)
    ]
    return _rows("sum", terms, width)


def _drops(peaks: Sequence[Node], width: int) -> list[Term]:
    """From the peak of the whole to each of these."""
    return [Term(peak) - Term(_rows("amax", peaks, width)) for peak in peaks]


def _sumexp(partials: Sequence[Sequence[Node]], width: int) -> Node:
    peaks, sums = partials
    terms = zip(sums, _drops(peaks, width), strict=True)
    return _rows("sum", [(Term(total) * drop.apply("exp")).node for total, drop in terms], width)


def _sumgap(partials: Sequence[Sequence[Node]], width: int) -> Node:
    counts, peaks, sums = partials
    terms = zip(sums, counts, _drops(peaks, width), strict=True)
    return _rows("sum", [(Term(total) + Term(count) * drop).node for total, count, drop in terms], width)


def _sumexpgap(partials: Sequence[Sequence[Node]], width: int) -> Node:
    peaks, weights, sums = partials
    terms = zip(map(Term, sums), map(Term, weights), _drops(peaks, width), strict=True)
    return _rows("sum", [(x * drop.apply("exp") + n * drop.apply("exp") * drop).node for x, n, drop in terms], width)


_MERGES = {"m2": _chan, "sumexp": _sumexp, "sumgap": _sumgap, "sumexpgap": _sumexpgap}
