"""A model of the cycles that a tiling takes. It only has to rank tilings of one kernel.

Hopper's constants are a fit to measured times, and the portable kernel's are estimates. `evtc bench sweep` judges a
change: it races the model's choice against the autotuned one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import ragged_axis, side_a
from evtc.backends.cuda.kernel import MAX_UNROLLED, Machine
from evtc.backends.cuda.tiling import Tiling, ceil_div, cluster_count, frame_of
from evtc.ir.stage import Segment, Store
from evtc.ir.variables import maximum, minimum

# Which of a program's writes need exact arithmetic. A partial result may end in any of its outputs.
Exact = Literal["all", "wide", "none"]

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_STEP_BYTES = 128  # of K, in each line of a tile's operands
_MEMORY_BYTES = 16  # that memory gives in a cycle, for each SM
_L2_BYTES = 62  # and L2
_LINE = 1.85  # cycles for TMA to load a line
_LATENCY = 1660  # of a load, which the pipeline's other stages cover
_SHARED_BYTES, _SCRATCH_BYTES = 226 << 10, 6650  # the latter for each byte that the epilogue moves at a point
_CONTENTION = 0.5  # cycles that 128 bytes through that scratch take from the mainloop
_START, _CROWDED = 2620, 1800  # a launch; and more if it leaves the next kernel too few SMs to set itself up on
_FINISH, _TERM = 2000, 1320  # split-K's second kernel, which adds its terms one after another
_HIDES_SPILLS = 2048  # of K: from here on, the other warpgroup's mainloop covers a few spilled registers
_TERM_BYTES = 8.3  # that each partial product costs, as if it came from memory
_THROTTLE, _THROTTLE_CYCLES = 0.29, 650_000  # how much the clock slows under load, and after how long it is half there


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


def tile_count(tiling: Tiling, segment: Segment) -> int:
    frame = frame_of(segment, tiling)
    clusters = cluster_count(segment, frame, tiling)
    if ragged_axis(segment) == "rows":  # on average, half of a group's last tile is empty
        one_group = replace(segment, sizes=segment.sizes[1:], groups=None)
        clusters = (clusters + cluster_count(one_group, frame, tiling)) // 2
    return clusters * tiling.cluster * tiling.splits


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
    tiles, wide = sum(counts), tiling.cluster_shape[1]
    rounds = ceil_div(tiles, sms * wide) * wide
    one_tile = _hopper_tile if tiling.kernel == "hopper" else _portable_tile
    costs = zip(*(one_tile(tiling, each, rounds, machine) for each in work), strict=True)
    busy, fetched = (sum(n * cost for n, cost in zip(counts, each, strict=True)) / tiles for each in costs)
    memory = sum(sum(operand_bytes(each)) for each in work) / (_MEMORY_BYTES * sms)
    finish = 0.0
    if tiling.splits > 1:
        partials = sum(_points(each.segment) for each in work) * tiling.splits
        finish = _FINISH + _TERM * tiling.splits + _TERM_BYTES * partials / (16 * sms)
    if tiling.kernel != "hopper":
        return maximum(busy, 1.3 * memory) + 0.2 * minimum(busy, 1.3 * memory) + finish
    slowed = 1 + _THROTTLE * busy / (busy + _THROTTLE_CYCLES)
    on_chip = _overlapped(4, busy, tiles * fetched / (_L2_BYTES * sms))
    return _START + _CROWDED * (2 * tiles > sms) + _overlapped(2.9, slowed * on_chip, memory) + finish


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
    if is_alone and tiling.pingpong and work.dtype.itemsize == 2 and work.segment.total_depth >= _HIDES_SPILLS:
        registers, weight = 64, 32
    is_heavy = work.registers > registers or work.weight > weight
    return tiling.splits == 1 and share * len(work.segment.b) > 128 and is_heavy


def _hopper_tile(tiling: Tiling, work: Work, rounds: int, machine: Machine) -> tuple[float, float]:
    """An SM's cycles for so many tiles, and the bytes that one tile moves through L2."""
    segment, m, steps = work.segment, tiling.tile_m, _steps(tiling, work)
    rows, cols = segment.sizes[-2], frame_of(segment, tiling).cols
    n, a_lines = cols * len(segment.b), minimum(m, rows)
    # Few tiles share a group's weights, so these come from memory, and a cluster that shares them waits less.
    ragged = ragged_axis(segment) == "rows"
    b_lines = n * (1.6 if tiling.cluster == 1 else 0.7) if ragged else n
    weight, moved = (0, 0) if tiling.splits > 1 else (work.weight, work.moved)

    multiply, blocks = m * n / 32, m * 2 // tiling.tile_threads
    if ragged and blocks > 1:  # a group's last tile often skips a block
        tiles_down = tile_count(tiling, segment) / ceil_div(segment.sizes[-1], cols)
        multiply *= 1 - 0.3 * minimum(segment.sizes[0] / tiles_down, 1) / blocks
    if work.dtype in FP8:  # adding up a block's products takes time, which only the other warpgroup's MMAs can fill
        multiply = maximum(
            multiply * 1.7 if tiling.pingpong else multiply, m / tiling.tile_threads * (6 * n + 400) + 100
        )
    stages = minimum(maximum((_SHARED_BYTES - _SCRATCH_BYTES * moved) / ((m + n) * _STEP_BYTES), 2), 12)
    limits, load = (multiply, _LATENCY / (stages - 1)), _LINE * (a_lines + b_lines)
    mainloop = steps * _overlapped(10, *limits, load) + 300

    def epilogue(instruction: float, byte: float) -> float:
        reducing = 1260 * work.row_reductions * blocks
        return m * cols / 128 * (instruction * weight + byte * moved) + reducing + 260

    if tiling.pingpong:  # beside the other warpgroup's MMAs, code runs slowly
        if n <= 128 and rounds > 1:  # narrow MMAs leave the epilogue none of shared memory's time
            mainloop += _CONTENTION * moved * m * cols / 128
        busy = (
            (rounds - 1) * _overlapped(12, mainloop, (mainloop + epilogue(1.55, 10.8)) / 2)
            + mainloop
            + epilogue(2.45, 1.4)
        )
    else:
        busy = rounds * (mainloop + epilogue(0.78, 5))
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
