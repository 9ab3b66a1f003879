"""Padded copies of the operands that a kernel cannot load, or would load slowly."""

import math
from collections.abc import Sequence

from evtc.backends.cuda.access import Operand, Side, dtype_of, side_a, side_b
from evtc.backends.cuda.tiling import round_up
from evtc.ir.node import Node
from evtc.ir.stage import Access, Buffer, Factors, Segment, Store


def needs_copy(side: Side, segment: Segment, kernel: str) -> bool:
    if kernel == "hopper":
        return not side.suits_wgmma
    return not side.wide and is_large(segment)


def is_large(segment: Segment) -> bool:
    """Whether loading an operand element by element would cost more than a copy's launch."""
    depth = segment.total_depth
    return depth > 512 or (depth >= 16 and math.prod(segment.sizes) * depth > 2**26)


class Copies:
    """Collects the segments that copy, one for each distinct operand."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.segments: list[Segment] = []
        self.buffers: list[Buffer] = []
        self._made: dict[tuple[Access, tuple[int, ...]], Buffer] = {}

    def apply(self, segment: Segment) -> Segment:
        a, b, factors = side_a(segment), side_b(segment), segment.factors
        spread = len(segment.b) // len(b.operands)
        for i, (left, parts, depth) in enumerate(factors):
            if made := self._copy(a.summands[i][0], a, segment):
                buffer, batch, row, k = made
                left = Access(buffer, 0, (*batch, row, 0, k))
            new = list(parts)
            for j, operand in enumerate(b.summands[i]):
                if made := self._copy(operand, b, segment):
                    buffer, batch, col, k = made
                    for phase in range(spread):
                        new[j + phase] = Access(buffer, phase * col, (*batch, 0, spread * col, k))
            factors[i] = Factors(left, tuple(new), depth)
        return segment.with_factors(factors)

    def _copy(self, operand: Operand, side: Side, segment: Segment) -> tuple[Buffer, Sequence[int], int, int] | None:
        """The copy, if one is needed, and its strides: the batch's, a row's or column's, and K's."""
        assert operand.access.buffer is not None
        dtype = dtype_of(operand.access)
        k_major = side.k_major or (self.kernel == "hopper" and dtype.itemsize != 2)
        k_major = operand.ragged_axis == "extent" if operand.ragged_axis else k_major
        if not needs_copy(side, segment, self.kernel) or operand.is_wide(k_major):
            return None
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
