"""A model of the cycles that a tiling takes. It only has to rank tilings of one kernel.

Hopper's constants, in `machine.py`, are a fit to measured times, and the portable kernel's are estimates. `evtc fit`
judges a change, on products that it holds out. The terms for ragged groups and gathered operands are set by hand from
measured tilings, and are not part of the fit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import gather_of, is_promoted, ragged_axis, side_a
from evtc.backends.cuda.machine import Machine
from evtc.backends.cuda.tiling import Tiling, ceil_div, cluster_count, frame_of, mma_width
from evtc.ir.node import Node
from evtc.ir.stage import Segment, Store
from evtc.ir.variables import maximum, minimum
from evtc.lowering.swap import swapped

# Which of a program's writes need exact arithmetic. A partial result may end in any of its outputs.
Exact = Literal["all", "wide", "none"]

_STEP_BYTES = 128  # of K, in each line of a tile's operands
_SHARED_BYTES = 226 << 10
_HIDES_SPILLS = 2048  # of K: from here on, the other warpgroup's mainloop covers a few spilled registers
_GATHERED_LINE = 1.5  # cycles that `cp.async` takes from the MMAs, as measured
_LONG_GROUP = 384  # rows, on average
_PORTABLE_MEMORY = 16  # bytes that memory gives an SM in a cycle
_FULL = 0.93  # of the multiprocessors' time, on average over the waves of tiles
FULL_TILE = 128, 256  # of a GEMM that runs at full speed
MAX_UNROLLED = 2600  # instructions: past about 32 KiB of code, warps wait for the instruction cache


@dataclass(frozen=True)
class Work:
    """What the model needs of a segment."""

    segment: Segment
    weight: int  # instructions a point
    moved: int  # bytes a point
    registers: int  # beside the accumulator's, roughly
    whole_rows: bool
    row_reductions: int
    dtype: torch.dtype  # A's


def work_of(segment: Segment, exact: Exact) -> Work:
    stores = [write for write in segment.writes if isinstance(write, Store)]
    wide = [store for store in stores if exact == "all" or not analysis.is_narrow(store.to.buffer)]
    exact_nodes = analysis.exact_nodes(segment, [] if exact == "none" else [*wide, *analysis.partials(segment)])
    registers = sum(store.to.buffer.dtype.itemsize * 4 for store in stores[1:] if store.to.buffer)
    registers += sum(16 if write.over_rows and not write.over_cols else 8 for write in analysis.partials(segment))
    for node in analysis.body(segment):
        if node.op == "load":
            row, col = segment.reads[node.attrs[0]].strides[-2:]
            registers += 14 if col else 4 if row else 1
        registers += {"row_reduce": 12, "uniform": 16, "index": 4}.get(node.op, 0)
    whole_rows = sum(node.op == "row_reduce" for node in analysis.body(segment))
    across_tiles = sum(not write.over_rows for write in analysis.partials(segment))
    weight, moved, dtype = analysis.weight(segment, exact_nodes), analysis.bytes_moved(segment), side_a(segment).dtype
    return Work(segment, weight, moved, registers, whole_rows > 0, whole_rows + across_tiles, dtype)


def as_tiled(work: Sequence[Work], swap: bool) -> list[Work]:
    return [replace(each, segment=swapped(each.segment)) if swap else each for each in work]


def outlasts_mainloop(segment: Segment, exact: frozenset[Node]) -> bool:
    """Whether the epilogue does on Hopper, by their rough cycles for each 128 points."""
    epilogue = 2.5 * analysis.weight(segment, exact) + 12.5 * analysis.bytes_moved(segment)
    return epilogue > len(segment.b) * segment.total_depth * side_a(segment).dtype.itemsize / 32


def waves(m: int, n: int, multiprocessors: int) -> float:
    """Of a product's full tiles. Few tiles split K."""
    tiles = math.ceil(m / FULL_TILE[0]) * math.ceil(n / FULL_TILE[1])
    return math.ceil(tiles / multiprocessors) if tiles > multiprocessors else tiles and 1 / (multiprocessors // tiles)


def fills_hopper(m: int, n: int, multiprocessors: int) -> bool:
    """Whether a usual tiling keeps the whole card busy, for several waves."""
    tiles = ((math.ceil(m / 256) * 2 * math.ceil(n / width), width) for width in (128, 192))
    rounds = ((math.ceil(count / multiprocessors), width) for count, width in tiles)
    return any(count > 1 and m * n >= _FULL * count * multiprocessors * 128 * width for count, width in rounds)


def has_long_groups(segment: Segment) -> bool:
    """Of ragged rows. A cluster then gains less by sharing their weights than it loses at each group's end."""
    return ragged_axis(segment) == "rows" and segment.sizes[-2] >= _LONG_GROUP * segment.sizes[0]


def tile_count(tiling: Tiling, segment: Segment) -> int:
    frame = frame_of(segment, tiling)
    clusters = cluster_count(segment, frame, tiling)
    if ragged_axis(segment) == "rows":  # on average, half of a group's last tile is empty
        one_group = replace(segment, sizes=segment.sizes[1:], groups=None)
        clusters = (clusters + cluster_count(one_group, frame, tiling)) // 2
    return clusters * tiling.cluster * tiling.splits


def padded_points(tiling: Tiling, work: Sequence[Work], machine: Machine) -> float:
    """That the busiest SM multiplies."""
    tiles = sum(tile_count(tiling, each.segment) for each in work)
    width = tiling.tile_n - frame_of(work[0].segment, tiling).trim
    return ceil_div(tiles, machine.multiprocessors) * tiling.tile_m * width / tiling.splits


def operand_bytes(work: Work) -> tuple[int, int]:
    """Of A and of B, each read once."""
    segment, axis = work.segment, ragged_axis(work.segment)
    found = []
    for operand, lines in ((segment.a, segment.sizes[-2]), (segment.b[0], segment.sizes[-1] * len(segment.b))):
        assert operand is not None
        batch = math.prod(size for size, stride in zip(segment.sizes[:-2], operand.strides, strict=False) if stride)
        found.append((1 if axis == "depth" else batch) * lines * segment.total_depth * work.dtype.itemsize)
    return found[0], found[1]


def cycles(tiling: Tiling, work: Sequence[Work], machine: Machine) -> float:
    counts, sms = [tile_count(tiling, each.segment) for each in work], machine.multiprocessors
    tiles, wide, costs = sum(counts), tiling.cluster_shape[1], machine.costs
    rounds = ceil_div(tiles, sms * wide) * wide
    one_tile = _hopper_tile if tiling.kernel == "hopper" else _portable_tile
    by_tile = zip(*(one_tile(tiling, each, rounds, machine) for each in work), strict=True)
    busy, fetched = (sum(n * cost for n, cost in zip(counts, each, strict=True)) / tiles for each in by_tile)
    rate = costs.memory * machine.memory_rate if machine.arch == "sm_90a" else _PORTABLE_MEMORY * sms
    memory = sum(sum(operand_bytes(each)) for each in work) / rate
    finish = 0.0
    if tiling.splits > 1:
        partials = sum(_points(each.segment) for each in work) * tiling.splits
        finish = costs.finish + costs.term * tiling.splits + costs.term_bytes * partials / (16 * sms)
    if tiling.kernel != "hopper":
        return maximum(busy, 1.3 * memory) + 0.2 * minimum(busy, 1.3 * memory) + finish
    slowed = 1 + costs.throttle * busy / (busy + costs.throttle_after)
    on_chip = _overlapped(costs.l2_overlap, busy, tiles * fetched / (costs.l2 * sms))
    launch = costs.start + costs.crowded * (2 * tiles > sms)
    return launch + _overlapped(costs.memory_overlap, slowed * on_chip, memory) + finish


def _overlapped(sharpness: float, *times: float) -> float:
    """Of things that happen at once: the longest, and more where another comes near it."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _points(segment: Segment) -> int:
    return math.prod(segment.sizes) * len(segment.b)


def _steps(tiling: Tiling, work: Work) -> int:
    shares = work.segment.sizes[0] if ragged_axis(work.segment) == "depth" else tiling.splits
    steps = (ceil_div(each.depth * work.dtype.itemsize, _STEP_BYTES) for each in work.segment.factors)
    return ceil_div(sum(steps), shares)


def may_spill(tiling: Tiling, work: Work, is_alone: bool) -> bool:
    """Hopper's kernel has more registers for the epilogue if it has only one segment."""
    share = tiling.tile_m * frame_of(work.segment, tiling).cols // tiling.tile_threads
    registers, weight = (36, 28) if is_alone else (24, MAX_UNROLLED // share)
    is_alone = is_alone and ragged_axis(work.segment) != "rows"  # whose stores have a second form
    if is_alone and tiling.pingpong and work.dtype.itemsize == 2 and work.segment.total_depth >= _HIDES_SPILLS:
        registers, weight = 64, 32
    is_heavy = work.registers > registers or work.weight > weight
    return tiling.splits == 1 and share * len(work.segment.b) > 128 and is_heavy


def _hopper_tile(tiling: Tiling, work: Work, rounds: int, machine: Machine) -> tuple[float, float]:
    """An SM's cycles for so many tiles, and the bytes that one tile moves through L2."""
    segment, m, steps, costs = work.segment, tiling.tile_m, _steps(tiling, work), machine.costs
    rows, cols = segment.sizes[-2], frame_of(segment, tiling).cols
    n, a_lines = cols * len(segment.b), minimum(m, rows)
    # Few tiles share a group's weights, so these come from memory, and a cluster that shares them waits less.
    ragged = ragged_axis(segment) == "rows"
    b_lines = n * (1.6 if tiling.cluster == 1 else 0.7) if ragged and not has_long_groups(segment) else n
    weight, moved = (0, 0) if tiling.splits > 1 else (work.weight, work.moved)
    instructions = weight + costs.transposed * moved * tiling.swap

    multiply, blocks = m * n / 32, m * 2 // tiling.tile_threads
    if ragged and blocks > 1:  # a group's last tile often skips a block
        tiles_down = tile_count(tiling, segment) / ceil_div(segment.sizes[-1], cols)
        multiply *= 1 - 0.3 * minimum(segment.sizes[0] / tiles_down, 1) / blocks
    multiply += _GATHERED_LINE * m * bool(gather_of(segment.a))
    if is_promoted(segment):  # adding up a block's products takes time, which only the other warpgroup's MMAs can fill
        multiply = maximum(
            multiply * 1.7 if tiling.pingpong else multiply,
            m / tiling.tile_threads * (6 * n + 400 * n / mma_width(n, True)) + 100,
        )
    stages = minimum(maximum((_SHARED_BYTES - costs.scratch * moved) / ((m + n) * _STEP_BYTES), 2), 12)
    limits, load = (multiply, costs.latency / (stages - 1)), costs.line * (a_lines + b_lines)
    mainloop = steps * _overlapped(costs.step_overlap, *limits, load) + costs.mainloop

    def epilogue(instruction: float, byte: float) -> float:
        reducing = costs.reduction * work.row_reductions * blocks
        return m * cols / 128 * (instruction * instructions + byte * moved) + reducing + costs.epilogue

    if tiling.pingpong:  # beside the other warpgroup's MMAs, an instruction takes three or four cycles
        if n <= 128 and rounds > 1:  # narrow MMAs leave the epilogue none of shared memory's time
            mainloop += costs.contention * moved * m * cols / 128
        alone = mainloop + epilogue(costs.hidden_instruction, costs.hidden_byte)
        last = mainloop + epilogue(costs.last_instruction, costs.last_byte)
        busy = (rounds - 1) * _overlapped(costs.turn_overlap, mainloop, alone / 2) + last
    else:
        busy = rounds * (mainloop + epilogue(costs.shared_instruction, costs.shared_byte))
    return busy, steps * (a_lines + b_lines / (1 if ragged else tiling.cluster)) * _STEP_BYTES + m * cols * moved


def _portable_tile(tiling: Tiling, work: Work, rounds: int, machine: Machine) -> tuple[float, float]:
    segment, m, wide = work.segment, tiling.tile_m, tiling.cluster
    cols = frame_of(segment, tiling).cols
    n = cols * len(segment.b)
    if work.dtype == torch.float32 and not machine.tf32:
        step = maximum(m * n / 4, 2 * m + 36 * n) + 300 * wide  # arithmetic, or reads of shared memory
    else:
        step = maximum(m * n / 20, m + 4 * n + 2 * (m / wide + n)) + 100
    load = 2.5 * (minimum(m, segment.sizes[-2]) / wide + n)
    mainloop = _steps(tiling, work) * (maximum(step, load) + 0.1 * minimum(step, load))
    epilogue = m * cols / 64 * (3 if tiling.splits > 1 else work.weight + 2) + 1500
    epilogue += 1000 * work.row_reductions * m / tiling.tile_threads
    # A thread block that is alone on its SM waits at each barrier.
    return (1.5 * mainloop + epilogue if rounds == 1 else rounds * (mainloop + epilogue)), 0
