"""Finds or changes the accesses of a segment."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from evtc.ir.node import Node, walk
from evtc.ir.stage import Access, Factors, PartialReduce, Segment, Store


def looked_up(values: Iterable[Node]) -> set[int]:
    """The numbers of the reads whose elements only the device knows."""
    return {node.attrs[0] for node in walk(values, stop=lambda node: node.op == "scalar") if node.op == "lookup"}


def with_accesses(segment: Segment, change: Callable[[Access], Access]) -> Segment:
    def moved(write: Store | PartialReduce) -> Store | PartialReduce:
        if isinstance(write, Store):
            return Store(write.value, change(write.to))
        return replace(write, to=tuple(map(change, write.to)))

    return replace(
        segment,
        reads=tuple(map(change, segment.reads)),
        writes=tuple(map(moved, segment.writes)),
        a=segment.a and change(segment.a),
        b=tuple(map(change, segment.b)),
        more=tuple(Factors(change(a), tuple(map(change, b)), depth) for a, b, depth in segment.more),
        scales=tuple(each and each.changed(change) for each in segment.scales),
    )
