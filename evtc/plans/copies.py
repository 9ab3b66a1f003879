"""Padded copies of the operands that a kernel cannot load, or would load slowly."""

import math
from collections.abc import Sequence
from dataclasses import replace

from evtc.codegen.access import Operand, Side, dtype_of, side_a, side_b
from evtc.codegen.tiling import round_up
from evtc.ir.node import Node
from evtc.ir.stage import Access, Buffer, Segment, Store


def needs_copy(side: Side, segment: Segment, kernel: str) -> bool:
    if kernel == "hopper":
        return not side.suits_wgmma
    return not side.wide and is_large(segment)


def is_large(segment: Segment) -> bool:
    """Whether loading an operand element by element would cost more than a copy's launch."""
    return segment.depth > 512 or (segment.depth >= 16 and math.prod(segment.sizes) * segment.depth > 2**26)


class Copies:
    """Collects the segments that copy, one for each distinct operand."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.segments: list[Segment] = []
        self.buffers: list[Buffer] = []
        self._made: dict[tuple[Access, tuple[int, ...]], Buffer] = {}

    def apply(self, segment: Segment) -> Segment:
        a, b = side_a(segment), side_b(segment)
        if needs_copy(a, segment, self.kernel):
            buffer, batch, row, k = self._copy(a.operands[0], a)
            segment = replace(segment, a=Access(buffer, 0, (*batch, row, 0, k)))
        if needs_copy(b, segment, self.kernel):
            spread = len(segment.b) // len(b.operands)
            parts = []
            for operand in b.operands:
                buffer, batch, col, k = self._copy(operand, b)
                parts += [Access(buffer, i * col, (*batch, 0, spread * col, k)) for i in range(spread)]
            segment = replace(segment, b=tuple(parts))
        return segment

    def _copy(self, operand: Operand, side: Side) -> tuple[Buffer, Sequence[int], int, int]:
        """The copy, and its strides: the batch's, a row's or column's, and K's."""
        assert operand.access.buffer is not None
        dtype = dtype_of(operand.access)
        k_major = side.k_major or (self.kernel == "hopper" and dtype.itemsize != 2)
        k_major = operand.ragged_axis == "extent" if operand.ragged_axis else k_major
        matrix = [(operand.extent, operand.stride), (operand.depth, operand.k_stride)]
        batch = [(size, stride) for size, stride in zip(operand.batch, operand.batch_strides, strict=True) if stride]
        sizes, strides = zip(*batch, *(matrix if k_major else matrix[::-1]), strict=True)
        source = Access(operand.access.buffer, operand.access.offset, strides)
        if (source, sizes) not in self._made:
            shape = (*sizes[:-1], round_up(sizes[-1], (128 if sizes[-1] >= 512 else 16) // dtype.itemsize))
            packed = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            copy = self._made[source, sizes] = Buffer(operand.access.buffer.name, dtype, shape, packed)
            self.buffers.append(copy)
            store = Store(Node("load", (), (0,), dtype), Access(copy, 0, packed))
            self.segments.append(Segment(sizes, (source,), (store,)))
        copy = self._made[source, sizes]
        kept = iter(copy.strides)
        batch_strides = [next(kept) if stride else 0 for stride in operand.batch_strides]
        line = copy.strides[-2]
        return copy, batch_strides, *((line, 1) if k_major else (1, line))
