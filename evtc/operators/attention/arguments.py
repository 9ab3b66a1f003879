"""The gradients of a score modifier's tensor arguments, from those of its loads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from evtc.backends.interpreter import view_of
from evtc.ir.node import Node
from evtc.ir.stage import Buffer
from evtc.lowering.modifier import Modifier

_WINDOW_POINTS = 2**26
_WINDOW_ROWS = 128  # a tile's


class ArgumentGradients:
    """A sweep gives a load's share for each query, for each key, or at every point, and the rest is summed here."""

    def __init__(self, modifier: Modifier, wanted: Sequence[Buffer], like: Tensor) -> None:
        self.modifier, self.like = modifier, like
        self.totals = {buffer: like.new_zeros(buffer.shape) for buffer in wanted}
        self.by_query: list[Node] = []
        self.by_key: list[Node] = []
        self.in_full: list[Node] = []
        for load in (load for buffer in wanted for load in modifier.loads_of(buffer)):
            row, col = modifier.reads[load.attrs[0]].strides[-2:]
            (self.in_full if row and col else self.by_key if col else self.by_query).append(load)

    def windows(self) -> list[slice]:
        """The queries of each sweep. Shares at every point are held for a few of them at a time."""
        *batch, queries, keys = self.modifier.sizes
        points = math.prod(batch) * keys * len(self.in_full) * _WINDOW_ROWS
        step = max(_WINDOW_POINTS // points, 1) * _WINDOW_ROWS if points else queries
        return [slice(start, min(start + step, queries)) for start in range(0, queries, step)]

    def of_queries(self, count: int) -> dict[Node, Tensor]:
        *batch, _, keys = self.modifier.sizes
        shares = {load: self.like.new_empty((*batch, count)) for load in self.by_query}
        return shares | {load: self.like.new_zeros((*batch, count, keys)) for load in self.in_full}

    def of_keys(self) -> dict[Node, Tensor]:
        *batch, _, keys = self.modifier.sizes
        return {load: self.like.new_empty((*batch, keys)) for load in self.by_key}

    def add(self, shares: Mapping[Node, Tensor], first_row: int = 0) -> None:
        for load, share in shares.items():
            read = self.modifier.reads[load.attrs[0]]
            assert read.buffer is not None
            if load not in self.in_full:
                share = share.unsqueeze(-2 if load in self.by_key else -1)
            if repeats := [axis for axis, stride in enumerate(read.strides) if not stride and share.shape[axis] > 1]:
                share = share.sum(repeats, keepdim=True)
            window = replace(read, offset=read.offset + first_row * read.strides[-2])
            view, backwards = view_of(self.totals[read.buffer], window, share.shape)
            view.add_(share.flip(backwards) if backwards else share)
