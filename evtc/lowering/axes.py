"""Affine functions of a loop's axes, and the changes of axes that keep them affine.

An `Access` serves for any such function: with no buffer it is a plain index.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from evtc.ir.shapes import Shape
from evtc.ir.stage import MAX_AXIS, Access, Buffer

Index = tuple[Access, ...]  # one for each dimension of a tensor
Terms = tuple[tuple[int, int], ...]  # (size, stride), outermost first
Footprint = tuple[Buffer | None, int, Terms]


@dataclass(frozen=True)
class Change:
    """New axes for a loop. Each is (size, old axis, step): one step along it is `step` along the old axis."""

    axes: tuple[tuple[int, int, int], ...]
    starts: tuple[tuple[int, int], ...] = ()  # (old axis, where the new loop starts on it)

    @property
    def sizes(self) -> Shape:
        return tuple(size for size, _, _ in self.axes)

    def __call__(self, access: Access) -> Access:
        old = access.strides
        offset = access.offset + sum(old[axis] * start for axis, start in self.starts)
        return Access(access.buffer, offset, tuple(step and old[axis] * step for _, axis, step in self.axes))


def select(sizes: Shape, order: Iterable[int | None]) -> Change:
    """The axes in this order. None stands for a new axis of size 1."""
    return Change(tuple((1, 0, 0) if axis is None else (sizes[axis], axis, 1) for axis in order))


def _replace(sizes: Shape, axis: int, new: Iterable[tuple[int, int]], start: int = 0) -> Change:
    axes = [(size, each, 1) for each, size in enumerate(sizes)]
    axes[axis : axis + 1] = [(size, axis, step) for size, step in new if size != 1]
    return Change(tuple(axes), ((axis, start),))


def factor(sizes: Shape, axis: int, inner: int) -> Change:
    return _replace(sizes, axis, [(sizes[axis] // inner, inner), (inner, 1)])


def cut(sizes: Shape, axis: int, points: Iterable[int]) -> list[Change]:
    """The pieces of a loop between those `points` that lie inside an axis."""
    edges = sorted({0, sizes[axis], *(point for point in points if 0 < point < sizes[axis])})
    return [_replace(sizes, axis, [(stop - start, 1)], start) for start, stop in pairwise(edges)]


def ascending(sizes: Shape, access: Access) -> Change:
    """The order and direction of axes in which an access has positive strides, the largest first."""
    strides = access.strides
    order = sorted(range(len(sizes)), key=lambda axis: -abs(strides[axis]))
    axes = tuple((sizes[axis], axis, -1 if strides[axis] < 0 else 1) for axis in order)
    return Change(axes, tuple((axis, sizes[axis] - 1) for axis in order if strides[axis] < 0))


def merge(sizes: Shape, accesses: Sequence[Access], apart: int | None = None) -> Change:
    """Drop axes of size 1, and join neighbours that every access steps through evenly, among the first `apart`."""
    axes: list[tuple[int, int, int]] = []
    for axis in reversed(range(len(sizes))):
        if sizes[axis] == 1:
            continue
        if axes and (apart is None or axes[-1][1] < apart):
            size, inner, _ = axes[-1]
            even = all(access.strides[axis] == access.strides[inner] * size for access in accesses)
            if even and size * sizes[axis] <= MAX_AXIS:
                axes[-1] = (size * sizes[axis], inner, 1)
                continue
        axes.append((sizes[axis], axis, 1))
    return Change(tuple(reversed(axes)))


def common_sizes(*loops: Shape) -> Shape | None:
    """The fewest axes into which each of these loops of one volume factors, if there are any."""
    edges = sorted({math.prod(sizes[axis:]) for sizes in loops for axis in range(len(sizes) + 1)}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(edges)):
        return None
    return tuple(outer // inner for outer, inner in pairwise(edges))


def refine(sizes: Shape, finer: Shape) -> Change:
    """Factor a loop into what `common_sizes` gave."""
    axes, axis, step = [], len(sizes) - 1, 1
    for size in reversed(finer):
        axes.append((size, axis, step))
        step *= size
        if step == sizes[axis]:
            axis, step = axis - 1, 1
    return Change(tuple(reversed(axes)))


def footprint(sizes: Shape, access: Access) -> Footprint:
    """Equal for accesses that visit the same elements in the same order, however their loops are factored."""
    terms: list[tuple[int, int]] = []
    for size, stride in zip(sizes, access.strides, strict=True):
        if terms and terms[-1][1] == size * stride:
            terms[-1] = (terms[-1][0] * size, stride)
        elif size > 1:
            terms.append((size, stride))
    return access.buffer, access.offset, tuple(terms)


def region(sizes: Shape, access: Access) -> Footprint:
    """Equal for accesses that visit the same elements, in any order and however often."""
    change = ascending(sizes, access)
    buffer, offset, terms = footprint(change.sizes, change(access))
    return buffer, offset, tuple(term for term in terms if term[1])


def volume(terms: Terms) -> int:
    return math.prod(size for size, _ in terms)


def bounds(sizes: Shape, index: Access) -> tuple[int, int]:
    """The least and the greatest value that an index takes."""
    spans = [stride * (size - 1) for size, stride in zip(sizes, index.strides, strict=True)]
    return index.offset + sum(span for span in spans if span < 0), index.offset + sum(s for s in spans if s > 0)


def address(buffer: Buffer | None, strides: Sequence[int], index: Index, axes: int) -> Access:
    """Where `index` lies among elements with these strides."""
    offset, steps = 0, [0] * axes
    for stride, each in zip(strides, index, strict=True):
        offset += stride * each.offset
        for axis, step in enumerate(each.strides):
            steps[axis] += stride * step
    return Access(buffer, offset, tuple(steps))


def unravel(sizes: Shape, flat: Access, shape: Shape) -> Index | Change | None:
    """The index into `shape` of a row-major position; or a factoring that brings it nearer to being affine; or None."""
    index = []
    for n in reversed(shape):
        inner = tuple(step if step % n else 0 for step in flat.strides)
        low, high = bounds(sizes, Access(None, flat.offset, inner))
        if low // n != high // n:
            axis = max(range(len(sizes)), key=lambda each: abs(inner[each]) * sizes[each])
            period, rest = divmod(n, abs(inner[axis]))
            return None if rest or sizes[axis] <= period or sizes[axis] % period else factor(sizes, axis, period)
        index.append(Access(None, flat.offset - low // n * n, inner))
        flat = Access(None, low // n, tuple(0 if step % n else step // n for step in flat.strides))
    return tuple(reversed(index))


def separate(sizes: Shape, index: Access, edges: Sequence[int]) -> list[Change]:
    """Pieces of the loop, by its coarsest axis, for an index that runs across some of `edges`."""
    axis = max(range(len(sizes)), key=lambda each: abs(index.strides[each]))
    step = index.strides[axis]
    low, high = bounds((*sizes[:axis], 1, *sizes[axis + 1 :]), index)
    # For each edge, the first point at which the finer axes reach it, and the first at which all of them have passed.
    if step > 0:
        return cut(sizes, axis, (-((end - edge) // step) for edge in edges for end in (low, high)))
    return cut(sizes, axis, ((end - edge) // -step + 1 for edge in edges for end in (low, high)))


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def is_dense(buffer: Buffer) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(buffer.shape, buffer.strides, row_major(buffer.shape), strict=True))
