"""Which gathered operands Hopper's kernel reads from their tables, and copies of the others."""

from collections.abc import Sequence
from dataclasses import replace

from evtc.backends.cuda.access import has_wide_rows, side_a
from evtc.ir.accesses import with_accesses
from evtc.ir.stage import Access, Buffer, Segment
from evtc.lowering.lookups import gathering


def can_gather(segment: Segment) -> bool:
    """Whether `GatheredTile` in gather.cuh can load its A."""
    assert segment.a is not None and segment.a.buffer is not None
    buffer, side = segment.a.buffer, side_a(segment)
    if buffer.gather is None or buffer.dtype.itemsize != 2 or segment.more:
        return False
    (a,), table, pitch = side.operands, buffer.gather.table, max(buffer.strides)
    return (
        not (a.access.offset or any(a.batch_strides))
        and (a.stride, a.k_stride) == ((pitch, 1) if side.k_major else (1, pitch))
        and has_wide_rows(Access(table, 0, table.strides), table.shape, 8)
        and table.shape[1] % 8 == 0
        and table.shape[0] < 2**31
        and table.strides[0] < 2**30
    )


def copy_gathered(segments: Sequence[Segment], kernel: str) -> tuple[list[Segment], list[Segment], list[Buffer]]:
    """A stage's segments, without the gathered operands that it cannot read; those that copy these; and the copies."""
    stays = kernel == "hopper" and all(map(can_gather, segments))
    operands = (access.buffer for each in segments for access in (*each.b, *[each.a] * (not stays)) if access)
    copies = {buffer: replace(buffer, gather=None) for buffer in operands if buffer and buffer.gather}

    def copied(access: Access) -> Access:
        return replace(access, buffer=copies[access.buffer]) if access.buffer in copies else access

    copying = [gathering(buffer, to) for buffer, to in copies.items() if 0 not in to.shape]
    return [with_accesses(each, copied) if copies else each for each in segments], copying, [*copies.values()]
