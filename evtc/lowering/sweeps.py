"""A modifier and one call's buffers become the sweeps of attention's forward and backward."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from evtc.ir import build
from evtc.ir.checks import unchecked_sweep
from evtc.ir.node import Node, compute_dtype
from evtc.ir.stage import Access, Buffer, PartialReduce, Segment, Store
from evtc.ir.sweep import UNMASKED, Sweep
from evtc.ir.terms import Term, where
from evtc.lowering.modifier import ROW_OFFSET, SCALE, Modifier, part
from evtc.lowering.nests import convert

# Stands among the loads whose gradients are wanted, for each row's sum of `do * o` with `o` not rounded.
DELTA = build.tensor("delta", torch.float32, 0)


@dataclass(frozen=True)
class Sweeper:
    """Makes the sweeps of the queries from `first_row` on. What has a value for each query starts at that row too."""

    modifier: Modifier
    arguments: Sequence[Buffer]  # in place of the modifier's
    causal: bool
    precise: bool
    lse: bool  # whether the forward returns the logsumexp, which is a float32 output
    first_row: int = 0
    cells: Buffer | None = None  # if the modifier has a mask; they lie as the sweep's points do

    def forward(self, operands: Sequence[Buffer], outputs: Sequence[Buffer], statistics: Sequence[Buffer]) -> Sweep:
        """`outputs` is the output, and perhaps its residual."""
        (q, k, v), (out, residual, *_) = operands, (*outputs, None)
        value = convert(self.modifier.value, compute_dtype(q.dtype))
        segment, score = self._segment(q, self._reads(), [Store(value, self._handed())])
        exact = segment.writes if self.precise or self.lse else ()
        buffers = (*operands, *outputs, *statistics, *self._last())
        sweep = partial(Sweep, "forward", segment, exact, score, bool(exact), buffers, (q,), (k, v), (None, out))
        return sweep(self._shift(), SCALE, self.causal, 1, tuple(statistics), residual, self.cells)

    def backward(
        self,
        kind: str,
        operands: Sequence[Buffer],
        statistics: Sequence[Buffer],
        sums: Sequence[Buffer | None],
        shares: Mapping[Node, Buffer],
        fold: int = 1,
        dq: Buffer | None = None,
    ) -> Sweep:
        """`operands` are q, k, v and do. `statistics` are the forward's first two, and each row's sum of `do * o`.

        `shares` takes the gradients of some loads: at every point, or added up along the sweep's rows.
        """
        (q, k, v, do), modifier, reads = operands, self.modifier, self._reads()
        dtype, keys = compute_dtype(q.dtype), kind == "keys"

        def leaf(op: str, access: Access, dtype: torch.dtype) -> Term:
            reads.append(access)
            return Term(Node(op, (), (len(reads) - 1,), dtype))

        peak, log_factor, delta = (leaf("load", Access(x, 0, (*x.strides, 0)), dtype) for x in statistics)
        weight = ((Term(convert(modifier.value, dtype)) - peak) * math.log2(math.e) + log_factor).apply("exp2").node
        found = modifier.gradients(weight, delta.node, [modifier.scores, *shares])
        found[DELTA] = (Term(weight) * Term(part(1, dtype))).node
        handed = zip((found[modifier.scores], weight), sums, strict=True)
        writes: list[Store | PartialReduce] = [Store(value, self._handed()) for value, to in handed if to]
        lead = leaf("index", Access(None, 0, (*[0] * (len(modifier.sizes) - 2), -1, 1)), torch.int64)
        visible = lead <= Term(build.scalar(self._shift(), torch.int64))
        for load, to in shares.items():
            value = where(visible, Term(found[load]), 0).node if self.causal else found[load]
            if len(to.shape) == len(modifier.sizes):
                writes.append(Store(value, Access(to, 0, to.strides)))
            else:
                writes.append(PartialReduce(value, "sum", False, True, (Access(to, 0, (*to.strides, 0)),)))

        segment, score = self._segment(q, reads, writes)
        wide = [load.dtype.itemsize > 2 for load in shares]
        exact = [w for w, is_wide in zip(segment.writes[::-1], wide[::-1], strict=False) if is_wide]
        if keys:
            sizes = (*segment.sizes[:-2], *segment.sizes[:-3:-1])
            turned = tuple(replace(read, strides=(*read.strides[:-2], *read.strides[:-3:-1])) for read in segment.reads)
            segment = replace(segment, sizes=sizes, reads=turned)
        resident, streamed = ((k, v), (q, do)) if keys else ((q, do), (k, v))
        buffers = (*operands, *statistics, *filter(None, (*sums, dq)), *shares.values(), *self._last())
        sweep = Sweep(
            kind,
            segment,
            segment.writes if self.precise else tuple(exact),
            score,
            self.precise or self.lse,
            buffers,
            resident if sums[0] or shares else resident[:1],
            streamed,
            tuple(sums),
            self._shift(),
            SCALE,
            self.causal,
            fold,
            cells=self.cells,
            dq=dq,
        )
        return unchecked_sweep(sweep)  # the forward has checked the same points, and a trap costs many registers

    def _last(self) -> list[Buffer]:
        return [*self.arguments, *filter(None, [self.cells])]

    def _shift(self) -> Node:
        # The name keeps it apart from a size that happens to be equal, which would make another kernel.
        known = Node("known", (), (self.first_row if self.causal else UNMASKED, "shift"), int)
        return build.host("add", int, ROW_OFFSET, known) if self.causal else known

    def _handed(self) -> Access:
        return Access(None, 0, (*[0] * (len(self.modifier.sizes) - 1), 1))

    def _reads(self) -> list[Access]:
        return self.modifier.placed(self.arguments, self.first_row)

    def _segment(
        self, q: Buffer, reads: Sequence[Access], writes: Sequence[Store | PartialReduce]
    ) -> tuple[Segment, Node]:
        """With the score in its body."""
        graph = self.modifier.finish(
            [*(w.value for w in writes), convert(self.modifier.value, compute_dtype(q.dtype))], reads
        )
        *values, score = graph.outputs
        finished = tuple(replace(write, value=value) for write, value in zip(writes, values, strict=True))
        return Segment((*q.shape[:-1], self.modifier.sizes[-1]), tuple(reads), finished, origins=graph.origins), score
