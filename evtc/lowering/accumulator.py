"""The product as a buffer that nests can read, though it is never in memory."""

from bisect import bisect_right
from itertools import accumulate

import torch

from evtc.ir.stage import Access, Buffer, Product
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
        *outer, column = self._index(read)
        which = bisect_right(self.edges, column.offset) - 1
        a, b = product.a, product.b[which]
        column = Access(None, column.offset - self.edges[which], column.strides)
        rank = len(read.strides)
        return (
            axes.address(a, a.strides[:-1], tuple(outer), rank),
            axes.address(b, (*b.strides[:-2], b.strides[-1]), (*outer[:-1], column), rank),
        )

    def _index(self, read: Access) -> list[Access]:
        """A read's index in each dimension. Its strides are positive."""
        index, offset, strides = [], read.offset, read.strides
        for pitch in self.buffer.strides:
            index.append(Access(None, offset // pitch, tuple(stride // pitch for stride in strides)))
            offset, strides = offset % pitch, tuple(stride % pitch for stride in strides)
        return index
