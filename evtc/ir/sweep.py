"""What attention is lowered to: sweeps, each of which is one kernel.

A sweep has two pairs of operands, each `(*batch, heads, length, width)`. Its points are `(*batch, heads, rows, cols)`,
and `part` i of its body is `resident[i] @ streamed[i].mT` there. `sums[i]` gets `weights @ streamed[i]`, where the
weights are a value that the body hands over.

| kind | rows | resident | streamed | handed over | sums |
|---|---|---|---|---|---|
| "forward" | queries | q | k, v | the scores, whose softmax is the weights | None, the output |
| "queries" | queries | q, do | k, v | the scores' gradient | dq, None |
| "keys" | keys | k, v | q, do | the scores' gradient, their softmax | dk, dv |
"""

from dataclasses import dataclass

import torch

from evtc.ir.node import Node
from evtc.ir.stage import Buffer, PartialReduce, Segment, Store

# Of a length, and of the row offset: a kernel adds them up, and the shift that masks nothing, in an int32.
MAX_LENGTH = 2**28
UNMASKED = 2**30
MAX_WIDTH = 256  # of a head, in a kernel. It is the widest MMA's
# A cell is a square of points. Its byte has the first bit if all are surely masked, and the second if none is.
CELL, HIDDEN, PLAIN = 64, 1, 2
# A body's leaf, which may hold only in a plain cell. It is a `where`'s condition, which then does without the mask.
IS_PLAIN = Node("plain", (), (), torch.bool)


@dataclass(frozen=True)
class Sweep:
    """An operand with fewer heads than the segment serves neighbouring heads with each of its own.

    A `Store` with no buffer hands its value over, one for each of the sums, in order. A `PartialReduce` adds up whole
    rows. Key j is visible to query i if `j <= i + shift`: elsewhere the weights are 0, and the other writes must be 0
    too, since a kernel may skip those points. The same holds in a hidden cell.
    """

    kind: str
    segment: Segment
    exact: tuple[Store | PartialReduce, ...]  # the writes that must do without approximations
    score: Node  # in the segment's body: the modifier's result, whose bits all of a call's sweeps must agree on
    exact_score: bool  # whether the forward does without approximations
    buffers: tuple[Buffer, ...]  # it runs on one tensor for each
    resident: tuple[Buffer, ...]
    streamed: tuple[Buffer, ...]
    sums: tuple[Buffer | None, ...]
    shift: Node
    scale: Node  # a backward's first sum is multiplied by it
    causal: bool
    fold: int = 1  # neighbouring heads whose sums are added up; they share their resident operands
    # What a forward writes for each row: its peak, log2 of the factor that makes exp(score - peak) its softmax, and
    # perhaps its logsumexp.
    statistics: tuple[Buffer, ...] = ()
    residual: Buffer | None = None  # takes what rounding took from a forward's output
    cells: Buffer | None = None  # (*batch, heads, rows, cols) in cells, with 1 where they are shared
    dq: Buffer | None = None  # a sweep over keys may also give it, as `weights.mT @ resident[0]`

    @property
    def widths(self) -> list[int]:
        return [buffer.shape[-1] for buffer in self.streamed]
