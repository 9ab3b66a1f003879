"""The product as a buffer that nests can read, though it is never in memory."""

from bisect import bisect_right
from itertools import accumulate

import torch

from evtc.ir.stage import Access, Buffer, Product, Scales
from evtc.lowering import axes


class Accumulator:
    """Its buffer has the shape `(*batch, M, N)`, padded so that a stride tells which dimension it steps along."""

    def __init__(self, product: Product, dtype: torch.dtype) -> None:
        self.products = (product, *product.more)
        self.edges = list(accumulate((b.shape[-1] for b in product.b), initial=0))  # where each weight's columns start
        shape = (*product.a.shape[:-1], self.edges[-1])
        self.buffer = Buffer("accumulator", dtype, shape, axes.row_major(tuple(2 * n for n in shape)))
        self.pitch = self.buffer.strides[-2]

    def is_column(self, stride: int) -> bool:
        return abs(stride) < self.pitch

    def operands(self, read: Access, product: Product) -> tuple[Access, Access]:
        """The accesses to A and to B, without their strides along K, of a read that stays within one weight."""
        which, outer, column = self._locate(read)
        a, b, rank = product.a, product.b[which], len(read.strides)
        return (
            axes.address(a, a.strides[:-1], tuple(outer), rank),
            axes.address(b, (*b.strides[:-2], b.strides[-1]), (*outer[:-1], column), rank),
        )

    def scales(self, read: Access) -> tuple[Scales | None, Scales | None]:
        """As `operands`, for their scales."""
        (which, (*batch, row), column), product, rank = self._locate(read), self.products[0], len(read.strides)

        def of(scales: Buffer | None, operand: Buffer, dim: int, line: Access) -> Scales | None:
            if scales is None:
                return None
            is_blocked, step = scales.shape[dim] != operand.shape[dim], scales.strides[dim]
            at = axes.address(scales, (*scales.strides[:-2], 0 if is_blocked else step), (*batch, line), rank)
            return Scales(at, line, step) if is_blocked else Scales(at, Access(None, 0, (0,) * rank), 0)

        return of(product.scales[0], product.a, -2, row), of(product.scales[1 + which], product.b[which], -1, column)

    def _locate(self, read: Access) -> tuple[int, list[Access], Access]:
        """The weight that a read lies in, its index in all but the last dimension, and its column of that weight."""
        *outer, column = self._index(read)
        which = bisect_right(self.edges, column.offset) - 1
        return which, outer, Access(None, column.offset - self.edges[which], column.strides)

    def _index(self, read: Access) -> list[Access]:
        """A read's index in each dimension. Its strides are positive."""
        index, offset, strides = [], read.offset, read.strides
        for pitch in self.buffer.strides:
            index.append(Access(None, offset // pitch, tuple(stride // pitch for stride in strides)))
            offset, strides = offset % pitch, tuple(stride % pitch for stride in strides)
        return index
