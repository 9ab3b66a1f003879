"""Nests that share one loop, and so become one segment."""

from collections.abc import Container, Iterable

from evtc.ir.accesses import looked_up
from evtc.ir.stage import WARP_ROW, Buffer
from evtc.lowering import axes
from evtc.lowering.nests import Nest
from evtc.lowering.reductions import partials_of

_MAX_NESTS = 24  # past this, fusing more saves little and makes a kernel slow to compile
_MAX_INTERLEAVED = 4
_MAX_STATE = 20  # bytes a column, of a row kernel's partial results. Each takes 4 KiB of shared memory


class Group:
    """A member that reads just what an earlier one writes gets the value itself, with no load."""

    def __init__(self, first: Nest, product: bool = False) -> None:
        self.product = product
        self.nests: list[Nest] = []
        self.sizes, self.volume = first.sizes, first.volume
        self.width = 0
        self.written: set[axes.Footprint] = set()
        self._touched: set[object] = set()
        self.add(first)

    def add(self, nest: Nest) -> None:
        sizes = axes.common_sizes(self.sizes, nest.sizes)
        assert sizes is not None
        self.sizes, self.width = sizes, self.width or nest.width
        self.nests.append(nest)
        self._touched.update(_touches(nest))
        if not nest.kind:
            self.written.add(axes.footprint(nest.sizes, nest.to))

    def lacks(self, nest: Nest, unready: Container[Buffer | None]) -> list[Buffer | None]:
        """The unready buffers that a nest of this loop would have to load."""
        reads = {number: read for number, read in enumerate(nest.reads) if read.buffer in unready}
        written = {number for number, read in reads.items() if axes.footprint(nest.sizes, read) in self.written}
        written -= looked_up([nest.value]) if written else set()
        return [read.buffer for number, read in reads.items() if number not in written]

    def admit(self, nest: Nest, unready: Container[Buffer | None]) -> bool:
        """Add a nest with no product, if it can run here and gains by it. Unready buffers cannot be loaded yet."""
        waits = any(read.buffer in unready for read in nest.reads)
        if waits and self.width and not (nest.kind or nest.width) and nest.volume * self.width == self.volume:
            nest = nest.repeated(self.width)  # work on each row's result
        if nest.volume != self.volume or len(self.nests) >= _MAX_NESTS or not self._fits(nest):
            return False
        if waits:
            gains = not self.lacks(nest, unready)
        else:
            # Reductions of like rows stay together, so that what needs them all can join too.
            gains = 0 < nest.width == self.width or not self._touched.isdisjoint(_touches(nest))
        if gains:
            self.add(nest)
        return gains

    def _fits(self, nest: Nest) -> bool:
        sizes = axes.common_sizes(self.sizes, nest.sizes)
        if self.product:
            return sizes == self.sizes and nest.width in (0, self.width)
        width = self.width or nest.width
        if sizes is None or not width:
            return sizes is not None
        state = sum(_state_bytes(each) for each in (nest, *self.nests) if each.kind)
        return (
            sizes[-1] == width
            and nest.width in (0, width)
            and (not state or (width <= WARP_ROW and state <= _MAX_STATE))
        )


def _state_bytes(nest: Nest) -> int:
    return max(nest.result.dtype.itemsize, 4) * (len(partials_of(nest.kind)) + (nest.kind == "logsumexp"))


def _touches(nest: Nest) -> Iterable[object]:
    """What two nests may have in common in memory: a whole read, or the lines that interleaved accesses fall in."""
    for access in (nest.to, *nest.reads):
        if access.buffer is not None and 0 not in access.strides:
            buffer, offset, terms = axes.footprint(nest.sizes, access)
            step = terms[-1][1] if terms else 1
            yield buffer, offset - (offset % step if 1 < step <= _MAX_INTERLEAVED else 0), terms
