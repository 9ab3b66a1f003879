"""Cuts a sum as another nest is cut, so that the two share one pass over a tensor."""

from collections import defaultdict
from collections.abc import Sequence

from evtc.ir.stage import Buffer
from evtc.lowering import axes, reductions
from evtc.lowering.columns import cut_to_match
from evtc.lowering.nests import Nest

_MAX_PIECES = 4


def share_passes(nests: Sequence[Nest]) -> list[Nest]:
    """For nests with no product, such as a rotary embedding's backward, in halves of heads, and a sum of its rows."""
    readers: dict[Buffer | None, list[Nest]] = defaultdict(list)
    for nest in nests:
        for buffer in dict.fromkeys(read.buffer for read in nest.reads):
            readers[buffer].append(nest)

    def pieces(nest: Nest) -> list[Nest]:
        # A sum that is used again at each element stays whole, for one kernel to finish it and use it.
        if nest.kind != "sum" or any(other.volume * _MAX_PIECES >= nest.volume for other in readers[nest.result]):
            return [nest]
        for read in nest.reads:
            if read.buffer is None or min(read.strides, default=0) <= 0:
                continue
            for other in readers[read.buffer][:_MAX_PIECES]:
                if not other.kind and other.volume < nest.volume <= other.volume * _MAX_PIECES:
                    theirs = next(each for each in other.reads if each.buffer is read.buffer)
                    ordered = nest.changed(axes.ascending(nest.sizes, read))
                    cut = cut_to_match(ordered, read.buffer, axes.footprint(other.sizes, theirs))
                    if all(piece.volume == other.volume for piece in cut) and _are_alike(nest, cut):
                        return cut
        return [nest]

    return [piece for nest in nests for piece in pieces(nest)]


def _are_alike(nest: Nest, pieces: Sequence[Nest]) -> bool:
    """Whether each piece adds to all of the nest's results."""
    return [*map(len, reductions.families([nest, *pieces]))] == [1 + len(pieces)]
