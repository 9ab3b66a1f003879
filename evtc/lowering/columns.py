"""Lines up the nests that read the accumulator, so that each of its elements is computed once, in one group."""

import math
from collections import defaultdict
from collections.abc import Sequence

from evtc.ir.stage import Access, Buffer, Target
from evtc.lowering import axes, reductions
from evtc.lowering.accumulator import Accumulator
from evtc.lowering.groups import Group
from evtc.lowering.nests import Nest

_MAX_PIECES, _MAX_READS = 64, 32  # each piece is compared with each distinct read


class Unmappable(Exception):
    """The accumulator is read in a way that no kernel with a product can, so it must be stored first."""


def group_by_columns(nests: Sequence[Nest], accumulator: Accumulator, target: Target) -> tuple[list[Group], list[Nest]]:
    """The groups that compute the product, and the nests that do not read it."""
    buffer = accumulator.buffer
    nests = [piece for nest in nests for piece in _unrolled(nest, accumulator, target.max_parts)]
    nests = reductions.fold(nests, (f for f in reductions.families(nests) if reductions.row_width(f) == 1))
    rest = [nest for nest in nests if not _parts(nest, buffer)]
    readers = _aligned([_oriented(nest, buffer, target.max_parts) for nest in nests if _parts(nest, buffer)], buffer)

    pieces = defaultdict(list)
    for nest in (*readers, *rest):
        pieces[nest.result].append(nest)
    if not all(reductions.are_aligned(each) for each in pieces.values() if any(piece.kind for piece in each)):
        raise Unmappable

    families = {family[0]: family for family in reductions.families([*readers, *rest])}
    groups, computed = [], 0
    for members in _connected(readers, accumulator, target.max_parts):
        offsets = {part.offset for nest in members for part in _parts(nest, buffer)}
        if len(offsets) > target.max_parts or len({offset // accumulator.pitch for offset in offsets}) > 1:
            raise Unmappable
        computed += len(offsets) * members[0].volume
        together = set(members)
        whole = [families[nest] for nest in members if nest in families and together.issuperset(families[nest])]
        groups.append(_group(members, whole, accumulator, target.row_limit(len(offsets))))
    if computed > math.prod(buffer.shape):
        raise Unmappable
    return groups, rest


def _parts(nest: Nest, buffer: Buffer) -> list[Access]:
    return [read for read in nest.reads if read.buffer is buffer]


def _unrolled(nest: Nest, accumulator: Accumulator, limit: int) -> list[Nest]:
    """Cut a short axis of columns into parts, if it is the finest or is reduced, so that a long one spans the tile."""
    parts = _parts(nest, accumulator.buffer)
    strides = parts[0].strides if parts else ()
    columns = [axis for axis, stride in enumerate(strides) if stride and accumulator.is_column(stride)]
    columns.sort(key=lambda axis: abs(strides[axis]))
    for axis in columns:
        size = nest.sizes[axis]
        short = size * len(parts) <= limit and any(nest.sizes[other] > size for other in columns)
        if short and (axis == columns[0] or nest.to.strides[axis] == 0):
            return nest.cut(axis, range(size))
    return [nest]


def _oriented(nest: Nest, buffer: Buffer, max_parts: int) -> Nest:
    """With its axes in the accumulator's order."""
    first, *others = _parts(nest, buffer)
    if len(others) >= max_parts or 0 in first.strides or any(other.strides != first.strides for other in others):
        raise Unmappable
    return nest.changed(axes.ascending(nest.sizes, first)).merged()


def _aligned(nests: list[Nest], buffer: Buffer) -> list[Nest]:
    """Cut nests until, as far as can be done, any two reads cover the same elements or none in common."""
    while len(nests) <= _MAX_PIECES:
        reads = {axes.footprint(nest.sizes, part) for nest in nests for part in _parts(nest, buffer)}
        count = len(nests)
        for other in sorted(reads, key=lambda read: read[1:]) if 1 < len(reads) <= _MAX_READS else ():
            nests = [piece for nest in nests for piece in cut_to_match(nest, buffer, other)]
            if len(nests) > _MAX_PIECES:
                break
        if len(nests) == count:
            break
    return nests


def cut_to_match(nest: Nest, buffer: Buffer, other: axes.Footprint) -> list[Nest]:
    for number, read in enumerate(nest.reads):
        if read.buffer is buffer and (pieces := _coarsest_cut(nest, number, other)):
            return pieces
    return [nest]


def _coarsest_cut(nest: Nest, number: int, other: axes.Footprint) -> list[Nest] | None:
    """If a read overlaps `other` in part, cut the nest where `other` starts and stops. Compares axis by axis."""
    gap, theirs = other[1] - nest.reads[number].offset, list(other[2])
    axis, pieces = 0, None
    while axis < len(nest.sizes):
        mine = list(zip(nest.sizes, nest.reads[number].strides, strict=True))[axis:]
        (size, step), (count, stride) = mine[0], theirs[0] if theirs else (1, mine[0][1])
        if stride < step:  # give them an axis with my step
            if count * stride <= step:
                theirs.insert(0, (1, step))
            elif step % stride or count * stride % step:
                return pieces
            else:
                theirs[:1] = [(count * stride // step, step), (step // stride, stride)]
        elif stride >= size * step:  # all of me is within one of their steps
            which = max((-gap - _extent(theirs[1:])) // stride + 1, 0)
            if which >= count:
                return None
            gap, theirs = gap + which * stride, theirs[1:]
        elif stride > step:  # give me an axis with their step
            inner, rest = divmod(stride, step)
            if rest:
                return pieces
            if size % inner or gap % stride + _extent(theirs[1:]) > stride:
                ends = nest.cut(axis, [gap // step, gap // step + count * inner])
                return pieces or (ends if len(ends) > 1 else None)
            nest = nest.changed(axes.factor(nest.sizes, axis, inner))
        else:
            start, gap = divmod(gap, step)
            if gap >= _extent(mine[1:]):
                start, gap = start + 1, gap - step
            if gap + _extent(theirs[1:]) <= 0 or start >= size or start + count <= 0:
                return None
            if pieces is None and (start > 0 or start + count < size):
                pieces = nest.cut(axis, [start, start + count])
            axis, theirs = axis + 1, theirs[1:]
    return pieces


def _extent(terms: Sequence[tuple[int, int]]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in terms)


def _connected(nests: Sequence[Nest], accumulator: Accumulator, limit: int) -> list[list[Nest]]:
    """Nests, in their order, by the parts that they share. Interleaved columns count as shared: they load together."""
    parents: dict[object, object] = {}

    def find(key: object) -> object:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    for nest in nests:
        for part in _parts(nest, accumulator.buffer):
            _, offset, terms = axes.footprint(nest.sizes, part)
            step = terms[-1][1] if terms else 1
            phase = offset % accumulator.pitch % step if step <= limit else 0
            parents[find((offset - phase, terms))] = find(nest)
    members = defaultdict(list)
    for nest in nests:
        members[find(nest)].append(nest)
    return list(members.values())


def _group(nests: list[Nest], families: list[list[Nest]], accumulator: Accumulator, row_limit: int) -> Group:
    """One group of nests that read the same parts. It finishes those families that reduce just its columns."""
    sizes = axes.common_sizes(*(nest.sizes for nest in nests))
    if sizes is None:
        raise Unmappable
    widths = [1]
    strides = _parts(nests[0].refined(sizes), accumulator.buffer)[0].strides
    if sizes and sizes[-1] <= row_limit and accumulator.is_column(strides[-1]):
        widths.append(sizes[-1])
    first, *others = reductions.fold(nests, (family for family in families if reductions.row_width(family) in widths))
    group = Group(first, product=True)
    for nest in others:
        group.add(nest)
    return group
