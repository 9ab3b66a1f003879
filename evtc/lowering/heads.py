"""Puts several narrow heads in one tile, as its parts. A tile of 32 or 64 columns would starve the tensor cores."""

import math
from dataclasses import replace

from evtc.ir.node import Node, walk
from evtc.ir.stage import Access, Factors, Segment, Store, Target

_GOOD_WIDTH, _NARROWEST_PART = 128, 32
_FEW_ROWS, _FEW_POINTS = 64, 2**21  # up to these, more tiles are worth more than wider ones
_MAX_ACCESSES = 16  # each takes registers


def side_by_side(segment: Segment, target: Target) -> Segment:
    """Heads are the points of the last batch axis, if they share A."""
    count = _heads_in_tile(segment, target)
    if count == 1:
        return segment
    assert segment.a is not None
    axis = len(segment.sizes) - 3

    def of_head(access: Access, head: int) -> Access:
        step = access.strides[axis]
        strides = (*access.strides[:axis], step * count, *access.strides[axis + 1 :])
        return Access(access.buffer, access.offset + head * step, strides)

    stores = [write for write in segment.writes if isinstance(write, Store)]
    order = list(walk((store.value for store in stores), stop=lambda node: node.op == "scalar"))
    reads: dict[Access, int] = {}
    writes, origins = [], {}
    for head in range(count):
        new: dict[Node, Node] = {}
        for node in order:
            if node.op == "part":
                new[node] = Node("part", (), (head * len(segment.b) + node.attrs[0],), node.dtype)
            elif node.op in ("load", "lookup", "index", "uniform"):
                number = reads.setdefault(of_head(segment.reads[node.attrs[0]], head), len(reads))
                new[node] = Node(node.op, (new[arg] for arg in node.args), (number, *node.attrs[1:]), node.dtype)
            else:
                new[node] = node if node.op == "scalar" else node.with_args(new[arg] for arg in node.args)
        writes += [Store(new[store.value], of_head(store.to, head)) for store in stores]
        origins.update({new[node]: origin for node, origin in segment.origins.items() if node in new})
    sizes = (*segment.sizes[:axis], segment.sizes[axis] // count, *segment.sizes[-2:])
    factors = [
        Factors(a, tuple(of_head(part, head) for head in range(count) for part in b), depth)
        for a, b, depth in segment.factors
    ]
    return replace(segment, sizes=sizes, reads=tuple(reads), writes=tuple(writes), origins=origins).with_factors(
        factors
    )


def _heads_in_tile(segment: Segment, target: Target) -> int:
    if segment.a is None or len(segment.sizes) < 3 or any(each.a.strides[-4] for each in segment.factors):
        return 1
    heads, rows, cols = segment.sizes[-3:]
    if (
        rows <= _FEW_ROWS
        or segment.scales
        or math.prod(segment.sizes) * len(segment.b) <= _FEW_POINTS
        or not all(isinstance(write, Store) for write in segment.writes)
        or any(part.strides[-2] == 2 for part in segment.b)  # parts that alternate in memory load well only as a pair
    ):
        return 1
    width = -(-cols // _NARROWEST_PART) * _NARROWEST_PART
    for count in range(target.max_parts // len(segment.b), 1, -1):
        parts = count * len(segment.b)
        fits = parts * width <= _GOOD_WIDTH and cols <= target.row_limit(parts)
        if fits and heads % count == 0 and count * (len(segment.reads) + len(segment.writes)) <= _MAX_ACCESSES:
            return count
    return 1
