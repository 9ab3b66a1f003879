"""A product as the transpose of its transpose, so that its rows lie along the MMA's width, which has finer steps."""

from dataclasses import replace

from evtc.ir.accesses import with_accesses
from evtc.ir.node import walk
from evtc.ir.stage import Access, Factors, Segment, Store


def can_swap(segment: Segment) -> bool:
    """Whether it has one part, and treats rows and columns alike."""
    return (
        len(segment.b) == 1
        and not segment.groups
        and not segment.scales
        and all(isinstance(write, Store) and all(write.to.strides[-2:]) for write in segment.writes)
        and all(node.op not in ("row_reduce", "lookup") for node in walk(write.value for write in segment.writes))
    )


def swapped(segment: Segment) -> Segment:
    row = len(segment.sizes) - 2

    def turned(axes: tuple[int, ...]) -> tuple[int, ...]:
        return (*axes[:row], axes[row + 1], axes[row], *axes[row + 2 :])

    def change(access: Access) -> Access:
        return replace(access, strides=turned(access.strides))

    segment = replace(with_accesses(segment, change), sizes=turned(segment.sizes))
    return segment.with_factors([Factors(b, (a,), depth) for a, (b,), depth in segment.factors])
