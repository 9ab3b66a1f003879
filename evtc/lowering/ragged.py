"""Lowers a ragged call: the program of one group is made as usual, and each of its segments is given the group axis.

A tensor is *joined* if it has a group's rows, which lie end to end along one dimension; *stacked* if its first
dimension counts groups; or else *shared* by all.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from evtc.ir import build
from evtc.ir.accesses import with_accesses
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.shapes import ROWS
from evtc.ir.stage import Access, Buffer, Groups, Product, Program, Segment, Stage, Store, Target
from evtc.lowering import axes
from evtc.lowering.lower import lower

SHARED, STACKED = -2, -1  # any other placement is the dimension along which a tensor is joined
RANDOM_STEP = 2**34  # between two groups' positions in one stream of random numbers
_STACK_ALIGNMENT = 16  # elements, so that each group's part of a temporary is aligned


@dataclass(frozen=True)
class Grouping:
    """How `offs` cuts a call into groups: along K if `depth`, and else along the rows."""

    offs: Buffer
    total: int
    depth: bool
    is_checked: bool = False  # whether a kernel must stop at a bad `offs`


def _one_group(buffer: Buffer, placement: int) -> Buffer:
    """What one group's program sees of a tensor."""
    if placement == SHARED:
        return buffer
    if placement == STACKED:
        return replace(buffer, shape=buffer.shape[1:], strides=buffer.strides[1:])
    shape, strides = list(buffer.shape), list(buffer.strides)
    shape[placement], strides[placement] = ROWS, strides[placement] or int(shape[placement] <= 1)
    return replace(buffer, shape=tuple(shape), strides=tuple(strides))


def lower_ragged(
    graph: Graph,
    product: Product | None,
    inputs: Mapping[Node, Buffer],
    outputs: Sequence[Buffer],
    aliases: Collection[tuple[int, Node]],
    grouping: Grouping,
    placements: Mapping[Buffer, int],
    zeroed: int,
    target: Target,
) -> Program:
    """As `lower`, for the whole call's buffers, with `offs` after the product's.

    The first `zeroed` outputs get zeros in the rows past the last group.
    """
    grouper = _Grouper(target, grouping)
    operands = product.buffers if product else ()
    views = {each: grouper.view(each, placements[each]) for each in (*operands, *inputs.values(), *outputs)}
    program = lower(
        graph,
        product
        and Product(views[product.a], (views[product.b[0]],), (), tuple(x and views[x] for x in product.scales)),
        {node: views[buffer] for node, buffer in inputs.items()},
        [views[buffer] for buffer in outputs],
        grouper,
        aliases,
    )
    stages = [
        Stage(segments, stage.config)
        for stage in program.stages
        if (segments := tuple(grouper.segment(each) for each in stage.segments if grouper.has_points(each)))
    ]
    joined = [each for each in outputs[:zeroed] if placements[each] >= 0 and 0 not in each.shape]
    rests = [_rest(each, placements[each], grouping) for each in joined]
    temporaries = tuple(grouper.whole(each)[0] for each in program.temporaries if grouper.groups)
    if grouping.is_checked and grouper.groups and not rests:  # it is the search for those rows that checks `offs`
        temporaries += (Buffer("<unused>", torch.float32, (grouper.rows,), (1,)),)
        rests.append(_rest(temporaries[-1], 0, grouping))
    _add_to(stages, rests, target)
    given = (buffer for each in operands for buffer in each.gather or (each,))
    return Program((*given, grouping.offs, *inputs.values(), *outputs), temporaries, tuple(stages))


class _Grouper:
    """Turns one group's segments into those of all groups. As a target, it has the real one schedule the latter."""

    def __init__(self, target: Target, grouping: Grouping) -> None:
        self.target, self.grouping = target, grouping
        self.max_parts, self.max_segments, self.row_limit = target.max_parts, target.max_segments, target.row_limit
        self.groups, self.rows = grouping.offs.shape[0], max(grouping.total, 1)
        self._given: dict[Buffer, tuple[Buffer, int]] = {}  # the call's buffer and its stride between groups
        self._temporaries: dict[Buffer, tuple[Buffer, int]] = {}

    def schedule(self, segments: Sequence[Segment]) -> tuple[Any, list[tuple[int, int]]]:
        return self.target.schedule(list(map(self.segment, segments)))

    def view(self, buffer: Buffer, placement: int) -> Buffer:
        view = _one_group(buffer, placement)
        self._given[view] = buffer, buffer.strides[0] if placement == STACKED and self.groups > 1 else 0
        return view

    def whole(self, buffer: Buffer) -> tuple[Buffer, int]:
        if buffer in self._given:
            return self._given[buffer]
        if buffer not in self._temporaries:
            size = math.prod(buffer.shape)
            step = 0 if size % ROWS == 0 else -(-size // _STACK_ALIGNMENT) * _STACK_ALIGNMENT
            whole = step * self.groups or self.with_rows(size)
            self._temporaries[buffer] = Buffer(buffer.name, buffer.dtype, (whole,), (1,)), step
        return self._temporaries[buffer]

    def with_rows(self, n: int) -> int:
        """A size, an offset or a stride in a temporary, with the call's rows in the place of `ROWS`."""
        multiple = (n + ROWS // 2) // ROWS
        return n + multiple * (self.rows - ROWS)

    def has_points(self, segment: Segment) -> bool:
        return self.groups > 0 and (self.grouping.total > 0 or segment.sizes[-2] != ROWS)

    def segment(self, segment: Segment) -> Segment:
        assert ROWS not in segment.sizes[:-2]
        rank = len(segment.sizes)
        ragged = segment.sizes.index(ROWS) if ROWS in segment.sizes else None
        values = walk((write.value for write in segment.writes), stop=lambda node: node.op == "scalar")
        leaves = [node for node in values if not node.args]
        random = {segment.reads[node.attrs[0]] for node in leaves if node.op == "uniform"}

        def grouped(access: Access) -> Access:
            if access.buffer is None:
                return Access(None, access.offset, (0, *access.strides))
            buffer, step = self.whole(access.buffer)
            if access in random and (ragged is None or not access.strides[ragged]):
                step = RANDOM_STEP
            if access.buffer in self._temporaries and not step:
                access = Access(buffer, self.with_rows(access.offset), tuple(map(self.with_rows, access.strides)))
            return Access(buffer, access.offset, (step, *access.strides))

        axis = "none" if any(node.op == "bound" for node in leaves) else ""
        if ragged is not None:
            axis = "rows" if ragged == rank - 2 else "cols"
        elif self.grouping.depth and segment.a is not None and self.grouping.total:
            axis = "depth"
        return replace(
            with_accesses(segment, grouped),
            sizes=(max(self.groups, 1), *(self.rows if n == ROWS else n for n in segment.sizes)),
            groups=Groups(self.grouping.offs, self.grouping.total, axis) if axis else None,
        )


def _rest(output: Buffer, dim: int, grouping: Grouping) -> Segment:
    """Zeros for the rows of a joined output that belong to no group."""
    others = sorted((each for each in range(len(output.shape)) if each != dim), key=lambda each: -output.strides[each])
    order = axes.select(output.shape, others)
    row = order(Access(output, 0, output.strides))
    merged = axes.merge(order.sizes, [row])
    *batch, cols = zip(merged.sizes, merged(row).strides, strict=True) if merged.sizes else [(1, 0)]
    sizes, strides = zip((1, 0), *batch, (output.shape[dim], output.strides[dim]), cols, strict=True)
    zero = Store(build.scalar(0.0 if output.dtype.is_floating_point else 0, output.dtype), Access(output, 0, strides))
    return Segment(
        sizes, (), (zero,), groups=Groups(grouping.offs, grouping.total, "rest") if grouping.offs.shape[0] else None
    )


def _add_to(stages: list[Stage], segments: list[Segment], target: Target) -> None:
    """Put segments that depend on nothing into stages that have room and no product, or else into new ones."""
    for position in (*range(len(stages)), *[None] * len(segments)):
        held = () if position is None else stages[position].segments
        room = 0 if held and held[0].a is not None else target.max_segments - len(held)
        taken, segments = segments[:room], segments[room:]
        if not taken:
            continue
        config, tiles = target.schedule([*held, *taken])
        added = (replace(each, tile=tile) for each, tile in zip(taken, tiles[len(held) :], strict=True))
        stage = Stage((*held, *added), config)
        if position is None:
            stages.append(stage)
        else:
            stages[position] = stage
