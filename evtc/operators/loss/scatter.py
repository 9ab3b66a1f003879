"""Adds each row to its target's class, in a fixed order: as a ragged product of one-hot rows, by blocks of classes."""

from collections.abc import Callable

import torch

from evtc.ir import build
from evtc.ir.node import Node, compute_dtype
from evtc.ir.schedule import View
from evtc.ir.terms import Term, where
from evtc.operators.loss.steps import Steps, cut, flat
from evtc.operators.ragged.group import MAX_GROUPS
from evtc.passes.rowwise import M, N, widened

BLOCK = 128
PADDED = 4  # the stand-in for the classes, in whole blocks
MAX_CLASSES = BLOCK * (MAX_GROUPS - 1)


class Scatter:
    """Rows whose `factor` is 0 are left out."""

    def __init__(self, steps: Steps, index: Node, factor: Term) -> None:
        self.steps, self.count, rows = steps, steps.sizes[PADDED] // BLOCK, steps.sizes[M]
        blocks = where(factor.equals(0), MAX_GROUPS - 1, Term(index).apply("floordiv", BLOCK))
        unsorted = flat(steps.one(build.cast(blocks.node, torch.int16), "blocks"))
        ordered, self.order = steps.empty("blocks", torch.int16, rows), steps.empty("order", torch.int64, rows)
        steps.library("sort.values_stable", unsorted, stable=True, values=ordered, indices=self.order)
        numbers = steps.library("arange.out", self.count, out=steps.empty("numbers", torch.int16, self.count))
        self.ends = steps.empty("ends", torch.int64, self.count)
        steps.library("searchsorted.Tensor_out", ordered, numbers, right=True, out=self.ends)
        place = Term(steps.read("sorted_index", steps.gather(steps.views[index], self.order), (M, 1)))
        self.is_target = Term(build.reshape(build.iota(BLOCK), [1, BLOCK])).equals(place & (BLOCK - 1))

    def rows(self, rows: View, dtype: torch.dtype) -> View:
        """Their sums."""
        one = Term(build.scalar(1.0, rows.buffer.dtype))
        one_hot = self.steps.one(where(self.is_target, one, 0).node, "one_hot")
        return self._product(one_hot, self.steps.gather(rows, self.order), self.ends, lambda x: x.node, dtype)

    def multiples(
        self, factor: Term, rows: View, sums: View, finish: Callable[[Term], Node], dtype: torch.dtype
    ) -> View:
        """`finish` of `sums` with each row times its factor. A row comes twice, since a factor takes two numbers."""
        steps, count, narrow = self.steps, self.steps.sizes[M], rows.buffer.dtype
        factor = Term(steps.read("factors", steps.gather(steps.one(factor.node, "factors"), self.order), (M, 1)))
        high = Term(widened(build.cast(factor.node, narrow)))
        halves = [build.convert(where(self.is_target, x, 0).node, narrow) for x in (high, factor - high)]
        one_hot = steps.one(build.cat(halves, 1), "one_hot").laid_out((2 * count, BLOCK), (BLOCK, 1))
        twice = steps.builder.copy(self.order.laid_out((count, 2), (1, 0))).laid_out((2 * count,), (1,))
        ends = steps.library("mul.out", self.ends, 2, out=steps.empty("ends", torch.int64, self.count))
        total = Term(steps.read("sums", self._blocks(sums), (BLOCK, 1)))
        return self._product(one_hot, steps.gather(rows, twice), ends, lambda x: finish(x + total), dtype)

    def _blocks(self, view: View) -> View:
        (_, width), (row, col) = view.buffer.shape, view.buffer.strides
        return view.laid_out((self.count, BLOCK, width), (BLOCK * row, row, col))

    def _product(
        self, one_hot: View, rows: View, ends: View, finish: Callable[[Term], Node], dtype: torch.dtype
    ) -> View:
        steps, accumulator = self.steps, build.tensor("accum", rows.buffer.dtype, 2)
        result = steps.empty("gradient", dtype, steps.sizes[PADDED], rows.buffer.shape[1])
        value = finish(Term(build.convert(accumulator, compute_dtype(accumulator.dtype))))
        steps.ragged({value: self._blocks(result)}, accumulator, one_hot.permuted((1, 0)), rows, ends, "add_targets")
        return cut(result, (PADDED, 1), PADDED, 0, steps.sizes[N])
