"""Orders nests into stages: what the product needs, the product, then the rest, each as early as it can run."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from evtc.ir.stage import Buffer, Segment, Stage, Target
from evtc.lowering import reductions
from evtc.lowering.accumulator import Accumulator
from evtc.lowering.groups import Group
from evtc.lowering.heads import side_by_side
from evtc.lowering.nests import Nest
from evtc.lowering.reductions import Share
from evtc.lowering.segments import Draft

_WINDOW = 128  # nests that one step considers, which keeps the work linear in their number


class Stager:
    """Each nest comes after those that write what it reads. A temporary is written only if a later stage reads it."""

    def __init__(self, target: Target, accumulator: Accumulator | None, outputs: Collection[Buffer]) -> None:
        self.target, self.accumulator = target, accumulator
        # How many of the nests that have no stage yet write, read and reduce into each buffer. Outputs stay read.
        self._writers: Counter[Buffer | None] = Counter()
        self._readers: Counter[Buffer | None] = Counter(outputs)
        self._reducers: Counter[Buffer | None] = Counter()
        self._shares: dict[Buffer | None, list[Share]] = defaultdict(list)
        self._stages: list[tuple[list[Draft], Any]] = []

    def add(self, product: Sequence[Group], nests: Sequence[Nest]) -> None:
        """Append stages. `nests` come after what they read, and none that the product needs depends on it."""
        own = [nest for group in product for nest in group.nests]
        nests = _rows_in_kernel(nests, own)
        self._count([*own, *nests], 1)
        needs = _needs(own, nests)
        before, after = (deque(nest for nest in nests if (nest.result in needs) == early) for early in (True, False))
        while before:
            self._step([], before)
        if product:
            self._step(list(product), after)
        while after:
            self._step([], after)

    def stages(self) -> tuple[Stage, ...]:
        return tuple(Stage(self._segments(drafts), config) for drafts, config in self._stages)

    def _segments(self, drafts: Sequence[Draft]) -> tuple[Segment, ...]:
        return tuple(side_by_side(draft.segment(), self.target) for draft in drafts)

    def _count(self, nests: Iterable[Nest], change: int) -> None:
        for nest in nests:
            uses = [(self._writers, nest.result), *((self._readers, read.buffer) for read in nest.reads)]
            for counter, buffer in uses + [(self._reducers, nest.result)] * bool(nest.kind):
                counter[buffer] += change
                if not counter[buffer]:
                    del counter[buffer]

    def _step(self, groups: list[Group], pending: deque[Nest]) -> None:
        """Run the product's groups and what can join them, or, given none, the pending nests that can run now."""
        is_product, waiting = bool(groups), []
        for nest in [pending.popleft() for _ in range(min(len(pending), _WINDOW))]:
            if any(group.admit(nest, self._writers) for group in groups):
                continue
            if is_product or any(read.buffer in self._writers for read in nest.reads):
                waiting.append(nest)
            else:
                groups.append(Group(nest))
        assert groups, "nests wait for each other"
        self._count((nest for group in groups for nest in group.nests), -1)
        drafts = [draft for group in groups if (draft := Draft(group, self._readers, self.accumulator)).writes]
        self._launch([draft for draft in drafts if draft.has_product])
        self._launch([draft for draft in drafts if not draft.has_product])

        finished = [result for result in self._shares if result is not None and result not in self._reducers]
        finishers = reductions.finish({result: self._shares.pop(result) for result in finished})
        self._count(finishers, 1)
        pending.extendleft(reversed(finishers + waiting))

    def _launch(self, drafts: list[Draft]) -> None:
        limit = self.target.max_segments
        for start in range(0, len(drafts), limit):
            stage = drafts[start : start + limit]
            config, tiles = self.target.schedule(self._segments(stage))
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
    nests = [piece for nest in nests for piece in _unrolled(nest)]
    own = set(nests)
    reused = {read.buffer for nest in nests for read in nest.reads if 0 in read.strides}
    rows = []
    across: set[int] = set()  # the volumes of reductions that leave partial results
    for family in reductions.families([*nests, *product]):
        if own.issuperset(family):
            width = reductions.row_width(family)
            if width and reductions.suits_row_kernel(math.prod(family[0].result.shape), width):
                rows.append((family, width))
            else:
                across.update(piece.volume for piece in family)
    chosen = (f for f, width in rows if width == 1 or f[0].result in reused or f[0].volume not in across)
    return reductions.fold(nests, chosen)


def _unrolled(nest: Nest) -> list[Nest]:
    """A reduction of a few elements into each of many results, as one piece for each, to be combined elementwise."""
    reduced = [axis for axis, stride in enumerate(nest.to.strides) if not stride]
    if nest.kind and len(reduced) == 1:
        count = nest.sizes[reduced[0]]
        if reductions.suits_unrolling(nest.volume // count, count * len(nest.reads)):
            return nest.cut(reduced[0], range(count))
    return [nest]
