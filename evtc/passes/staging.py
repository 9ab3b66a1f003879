"""Orders nests into stages: what the product needs, the product, then the rest, each as early as it can run."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from evtc.ir.stage import Buffer, Stage, Target
from evtc.passes import reductions
from evtc.passes.accumulator import Accumulator
from evtc.passes.groups import Group
from evtc.passes.nests import Nest
from evtc.passes.reductions import Share
from evtc.passes.segments import Draft


class Stager:
    """Each nest comes after those that write what it reads. A temporary is written only if a later stage reads it."""

    def __init__(self, target: Target, accumulator: Accumulator | None, outputs: Collection[Buffer]) -> None:
        self.target, self.accumulator, self.outputs = target, accumulator, set(outputs)
        self._pending: list[Nest] = []
        self._held_back: list[Nest] = []  # the product's, until their turn
        self._shares: dict[Buffer | None, list[Share]] = defaultdict(list)
        self._stages: list[tuple[list[Draft], Any]] = []

    def add(self, product: Sequence[Group], nests: Sequence[Nest]) -> None:
        """Append stages. The product's groups must not wait for a nest that waits for them."""
        self._pending = _rows_in_kernel(nests, [nest for group in product for nest in group.nests])
        self._held_back = [nest for group in product for nest in group.nests]
        before = _needs(self._held_back, self._pending)
        while early := [nest for nest in self._pending if nest.result in before]:
            self._step([], early)
        if product:
            self._step(list(product), self._pending)
        while self._pending:
            self._step([], self._pending)

    def stages(self) -> tuple[Stage, ...]:
        return tuple(Stage(tuple(draft.segment() for draft in drafts), config) for drafts, config in self._stages)

    def _step(self, groups: list[Group], candidates: Sequence[Nest]) -> None:
        """Run the product's groups and what can join them, or, given none, every candidate that can run now."""
        is_product = bool(groups)
        unready: set[Buffer | None] = {nest.result for nest in (*self._pending, *self._held_back)}
        taken = set()
        for nest in candidates:
            if any(group.admit(nest, unready) for group in groups):
                taken.add(nest)
            elif not is_product and not any(read.buffer in unready for read in nest.reads):
                groups.append(Group(nest))
                taken.add(nest)
        assert groups, "nests wait for each other"
        self._pending = [nest for nest in self._pending if nest not in taken]
        if is_product:
            self._held_back = []
        waiting = [*self._pending, *self._held_back]
        needed = self.outputs | {read.buffer for nest in waiting for read in nest.reads if read.buffer}
        drafts = [draft for group in groups if (draft := Draft(group, needed, self.accumulator)).writes]
        self._launch([draft for draft in drafts if draft.has_product])
        self._launch([draft for draft in drafts if not draft.has_product])

        unfinished = {nest.result for nest in waiting if nest.kind}
        finished = [result for result in self._shares if result is not None and result not in unfinished]
        self._pending[:0] = [nest for each in finished for nest in reductions.finish(each, self._shares.pop(each))]

    def _launch(self, drafts: list[Draft]) -> None:
        limit = self.target.max_segments
        for start in range(0, len(drafts), limit):
            stage = drafts[start : start + limit]
            config, tiles = self.target.schedule([draft.segment() for draft in stage])
            for draft, tile in zip(stage, tiles, strict=True):
                draft.set_tile(tile)
                for share in draft.shares:
                    self._shares[share.result.buffer].append(share)
            self._stages.append((stage, config))


def _needs(nests: Sequence[Nest], earlier: Sequence[Nest]) -> set[Buffer | None]:
    """The buffers that `nests` read and do not write, directly or through `earlier` ones."""
    own = {nest.result for nest in nests}
    needed = {read.buffer for nest in nests for read in nest.reads} - own
    for nest in reversed(earlier):
        if nest.result in needed:
            needed.update(read.buffer for read in nest.reads)
    return needed


def _rows_in_kernel(nests: Sequence[Nest], product: Sequence[Nest]) -> list[Nest]:
    """Finish each reduction of whole rows in its own kernel, unless it can share a pass with one across rows."""
    own = set(nests)
    reused = {read.buffer for nest in nests for read in nest.reads if 0 in read.strides}
    rows, across = [], set()
    for family in reductions.families([*nests, *product]):
        if own.issuperset(family):
            width = reductions.row_width(family)
            if width and reductions.suits_row_kernel(math.prod(family[0].result.shape), width):
                rows.append((family, width))
            else:
                across.update(piece.volume for piece in family)
    chosen = (f for f, width in rows if width == 1 or f[0].result in reused or f[0].volume not in across)
    return reductions.fold(nests, chosen)
