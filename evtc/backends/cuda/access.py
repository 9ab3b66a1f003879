"""What an access's strides and alignment allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from evtc.ir.products import BLOCK, FP8
from evtc.ir.stage import Access, Gather, Segment


def dtype_of(access: Access) -> torch.dtype:
    assert access.buffer is not None
    return access.buffer.dtype


def gather_of(access: Access | None) -> Gather | None:
    return access.buffer.gather if access and access.buffer else None


def ragged_axis(segment: Segment) -> str:
    return segment.groups.axis if segment.groups else ""


def starts_on(access: Access, strides: Sequence[int], unit: int) -> bool:
    """Whether every run that these strides lead to starts on a multiple of `unit` elements (up to 16 bytes)."""
    assert access.buffer is not None
    return access.buffer.aligned and all(step % unit == 0 for step in (access.offset, *strides))


def outer_strides(access: Access, sizes: Sequence[int]) -> list[int]:
    """The strides of the batch axes and rows, where there is more than one point to step to."""
    return [stride for stride, size in zip(access.strides, sizes[:-1], strict=False) if size > 1]


def has_wide_rows(access: Access, sizes: Sequence[int], unit: int) -> bool:
    return access.strides[len(sizes) - 1] == 1 and starts_on(access, outer_strides(access, sizes), unit)


def alternate(first: Access, second: Access, cols_axis: int) -> bool:
    """Whether the two are the even and odd elements of the same rows."""
    return first.strides[cols_axis] == 2 and second == replace(first, offset=first.offset + 1)


@dataclass(frozen=True)
class Operand:
    """A or one of B's parts: `extent` rows or columns, `stride` apart."""

    access: Access
    batch: tuple[int, ...]
    extent: int
    stride: int
    depth: int
    ragged_axis: str = ""  # "extent" or "depth", if tiles start anywhere along it

    @property
    def k_stride(self) -> int:
        return self.access.strides[-1]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return tuple(s if n > 1 else 0 for s, n in zip(self.access.strides, self.batch, strict=False))

    def is_wide(self, k_major: bool) -> bool:
        """Whether it can be moved 16 bytes at a time, by TMA too, with K or the other axis contiguous."""
        axes = [(self.depth, self.k_stride), (self.extent, self.stride)]
        (length, inner), (lines, outer) = axes if k_major else axes[::-1]
        strides = [*self.batch_strides, *([outer] if lines > 1 else [])]
        return (
            (inner == 1 or length == 1)
            and self.ragged_axis != ("depth" if k_major else "extent")
            and (lines == 1 or outer > 0)
            and all(0 <= stride < 2**36 for stride in strides)
            and starts_on(self.access, strides, 16 // dtype_of(self.access).itemsize)
        )


@dataclass(frozen=True)
class Side:
    """A, or all of B: operands that one type loads."""

    summands: tuple[tuple[Operand, ...], ...]  # those of each product in the sum
    k_major: bool
    wide: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.summands[0]

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.operands[0].access)

    @property
    def suits_wgmma(self) -> bool:
        return self.wide and (self.k_major or self.dtype.itemsize == 2)


def _side(summands: Sequence[Sequence[Operand]]) -> Side:
    """Where the operands differ, the largest says which way they are to lie."""
    every, grouped = [operand for each in summands for operand in each], tuple(map(tuple, summands))
    for k_major in (True, False):
        if all(operand.is_wide(k_major) for operand in every):
            return Side(grouped, k_major, True)
    deepest = max(every, key=lambda operand: operand.depth)
    return Side(grouped, deepest.stride == 0 or abs(deepest.k_stride) <= abs(deepest.stride), False)


def is_promoted(segment: Segment) -> bool:
    """Whether Hopper's kernel multiplies each step alone, and adds that to the accumulator itself."""
    return segment.a is not None and (bool(segment.scales) or dtype_of(segment.a) in FP8)


def scale_run(segment: Segment, width: int) -> int:
    """How many of an MMA's neighbouring columns share a scale, where each part has `width`. 0 if B has no scales.

    Where no 32 do, as with a scale for each column, each element takes a further multiplication.
    """
    parts = [each for each in segment.scales[1:] if each]
    if not parts:
        return 0
    if len(side_b(segment).operands) < len(parts):  # they alternate
        even, odd = parts
        if (even.at, even.step) != (odd.at, odd.step) or not alternate(even.lines, odd.lines, -1):
            return 1
        parts, width = [even._replace(lines=replace(even.lines, strides=(*even.lines.strides[:-1], 1)))], 2 * width

    def is_shared(lines: Access, run: int) -> bool:
        span = run * lines.strides[-1]
        return not span or not (BLOCK % span or any(step % span for step in (lines.offset, *lines.strides[:-1])))

    runs = (run for run in (128, 64, 32) if width % run == 0 and not any(each.at.strides[-2] for each in parts))
    return next((run for run in runs if all(is_shared(each.lines, run) for each in parts)), 1)


def side_a(segment: Segment) -> Side:
    *batch, rows, _ = segment.sizes
    ragged = {"rows": "extent", "depth": "depth"}.get(ragged_axis(segment), "")
    return _side([[Operand(a, tuple(batch), rows, a.strides[-3], depth, ragged)] for a, _, depth in segment.factors])


def side_b(segment: Segment) -> Side:
    """Two parts that alternate in memory are loaded as one operand, and told apart in registers."""
    *batch, _, cols = segment.sizes
    ragged, factors = "depth" if ragged_axis(segment) == "depth" else "", segment.factors
    parts = [b for _, b, _ in factors]
    if len(segment.b) == 2 and all(alternate(b[0], b[1], -2) for b in parts):
        parts, cols = [(replace(b, strides=(*b.strides[:-2], 1, b.strides[-1])),) for b, _ in parts], 2 * cols
    pairs = zip(parts, factors, strict=True)
    return _side([[Operand(x, tuple(batch), cols, x.strides[-2], each.depth, ragged) for x in b] for b, each in pairs])
