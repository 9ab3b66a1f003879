"""Chooses a stage's kernel and tiling, by a model of the cycles that each would take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from evtc.codegen import analysis
from evtc.codegen.access import ragged_axis, side_a, side_b
from evtc.codegen.kernel import MAX_UNROLLED, Machine
from evtc.codegen.tiling import MMA_WIDTHS, Tiling, ceil_div, cluster_count, frame_of, part_width
from evtc.errors import OperandError
from evtc.ir.stage import Segment, Store
from evtc.passes.split_k import GRAIN
from evtc.plans.copies import is_large

Choices = tuple[tuple[str, Any], ...]

_ALLOWED: dict[str, Sequence[Any]] = {
    "kernel": ("hopper", "portable"),
    "tile_m": (64, 128, 256),
    "tile_n": MMA_WIDTHS,
    "pingpong": (False, True),
    "cluster": (1, 2),
    "splits": range(1, 257),
    "stages": range(2, 13),
    "band": range(1, 1025),
    "unroll": range(1, 17),
}
# In order of preference: (tile_m, tile_n, pingpong).
_HOPPER_TILES = [
    (128, 128, True), (128, 192, True), (256, 128, False), (128, 256, False), (64, 256, True), (128, 128, False),
    (128, 192, False), (64, 128, True), (128, 64, True), (128, 64, False), (64, 64, True), (64, 32, True),
]  # fmt: skip
_PORTABLE_TILES = [(64, 64), (64, 128), (128, 64), (128, 128), (256, 64), (64, 192), (64, 256), (64, 32)]
_L2_BYTES = 52  # that an SM gets in a cycle
_MEMORY_BYTES = 13  # that memory gives in a cycle, for each SM
_CANDIDATES = 16
_SAMPLE = 8  # segments
_LAUNCH = 5000  # cycles that one more kernel adds
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_config(config: object) -> Choices:
    """The choices that a user has made."""
    if config is None:
        return ()
    choices = {"kernel": config} if isinstance(config, str) else config
    if not isinstance(choices, Mapping):
        raise OperandError(f"config is a {type(config).__name__}", advice='Give None, "hopper", "portable" or a dict.')
    for key, value in choices.items():
        if key not in _ALLOWED:
            raise OperandError(f"config has no choice {key!r}", advice=f"The choices are {', '.join(_ALLOWED)}.")
        allowed = _ALLOWED[key]
        if type(value) is not type(allowed[0]) or value not in allowed:
            options = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else ", ".join(map(repr, allowed))
            raise OperandError(f"config's {key} cannot be {value!r}", advice=f"It can be {options}.")
    return tuple(sorted(choices.items()))


@dataclass(frozen=True)
class _Work:
    """What the model needs of a segment."""

    segment: Segment
    weight: int
    registers: int  # beside the accumulator's, roughly
    whole_rows: bool
    row_reductions: int
    dtype: torch.dtype  # A's


def rank_tilings(segments: Sequence[Segment], machine: Machine, choices: Choices, precise: bool) -> list[Tiling]:
    """The tilings that can run these segments of a product, the best first."""
    wanted = dict(choices)
    kernel = _kernel(segments, machine, wanted.pop("kernel", None))
    work = [_work(segment, precise) for segment in segments]
    tilings = [tiling for tiling in _tilings(kernel, wanted) if all(_can_run(tiling, each) for each in work)]
    if not tilings and kernel == "hopper" and not wanted:
        tilings = [tiling for tiling in _tilings("portable", {}) if all(_can_run(tiling, each) for each in work)]
    if not tilings:
        raise OperandError(
            f"no {kernel} kernel with the config {wanted} can run this call", advice="Fix fewer choices."
        )
    most = _most_splits(work, tilings[0].kernel)
    # A long list is judged by a sample, on a machine that is smaller in proportion.
    sample = work[:: ceil_div(len(work), _SAMPLE)]
    machine = replace(machine, multiprocessors=ceil_div(machine.multiprocessors * len(sample), len(work)))
    tilings = [split for tiling in tilings for split in _splits(tiling, sample, machine, wanted.get("splits"), most)]
    cycles = {tiling: _cycles(tiling, sample, machine) for tiling in tilings}
    # Near ties go to the order of preference, so that neighbouring sizes share a kernel.
    close = min(cycles.values()) + 1500
    return sorted(cycles, key=lambda tiling: max(cycles[tiling], close))


def candidates(segments: Sequence[Segment], machine: Machine, choices: Choices, precise: bool) -> list[dict[str, Any]]:
    """The configs that are worth timing."""
    tilings = rank_tilings(segments, machine, choices, precise)[:_CANDIDATES]
    return [
        {key: getattr(tiling, key) for key in _ALLOWED if getattr(tiling, key) or key == "pingpong"}
        for tiling in tilings
    ]


def _kernel(segments: Sequence[Segment], machine: Machine, wanted: str | None) -> str:
    if wanted == "hopper" and machine.arch != "sm_90a":
        raise OperandError(f"the hopper kernel cannot run on {machine.arch}", advice='Use config="portable" or None.')
    if wanted == "portable" or machine.arch != "sm_90a":
        return "portable"
    for segment in segments:
        a, b = side_a(segment), side_b(segment)
        if segment.depth == 0 or len(segment.sizes) > 5 or (a.dtype == torch.float32 and not machine.tf32):
            return "portable"
        if ragged_axis(segment) == "depth" and a.dtype.itemsize != 2:  # wgmma needs K contiguous, and TMA then aligned
            return "portable"
        # TMA would need a copy. A transposing one pays only if its elements are then used many times.
        for side, uses in ((a, segment.sizes[-1]), (b, segment.sizes[-2])):
            pays = is_large(segment) and (not side.wide or uses > 256)
            if not (side.suits_wgmma or pays or wanted):
                return "portable"
    return "hopper"


def _work(segment: Segment, precise: bool) -> _Work:
    stores = [write for write in segment.writes if isinstance(write, Store)]
    wide = [store for store in stores if precise or not analysis.is_narrow(store.to.buffer)]
    exact = analysis.exact_nodes(segment, [*wide, *analysis.partials(segment)])  # where those end is not yet known
    registers = sum(store.to.buffer.dtype.itemsize * 4 for store in stores[1:] if store.to.buffer)
    registers += sum(16 if write.over_rows and not write.over_cols else 8 for write in analysis.partials(segment))
    for node in analysis.body(segment):
        if node.op == "load":
            row, col = segment.reads[node.attrs[0]].strides[-2:]
            registers += 14 if col else 4 if row else 1
        registers += {"row_reduce": 12, "uniform": 16, "index": 4}.get(node.op, 0)
    whole_rows = sum(node.op == "row_reduce" for node in analysis.body(segment))
    across_tiles = sum(not write.over_rows for write in analysis.partials(segment))
    return _Work(
        segment,
        analysis.weight(segment, exact),
        registers,
        whole_rows > 0,
        whole_rows + across_tiles,
        side_a(segment).dtype,
    )


def _tilings(kernel: str, wanted: Mapping[str, Any]) -> Iterator[Tiling]:
    if kernel == "hopper":
        usual = [Tiling(kernel, m, n, pingpong, cluster) for m, n, pingpong in _HOPPER_TILES for cluster in (2, 1)]
    else:
        usual = [Tiling(kernel, m, n) for m, n in _PORTABLE_TILES] + [Tiling(kernel, 256, 64, cluster=2)]
        wanted = {key: value for key, value in wanted.items() if key != "pingpong"}
    return iter(dict.fromkeys(replace(tiling, **{**wanted, "splits": 1}) for tiling in usual))


def _can_run(tiling: Tiling, work: _Work) -> bool:
    segment = work.segment
    width = part_width(tiling.tile_n, len(segment.b), segment.sizes[-1])
    promoted = tiling.kernel == "hopper" and work.dtype in _FP8  # one block's products are then held twice
    registers = width * len(segment.b) * (tiling.tile_m / tiling.tile_threads + promoted / 2)
    return (
        width >= (segment.sizes[-1] if work.whole_rows else 1)
        and 2 * tiling.tile_m >= tiling.tile_threads
        and registers <= (192 if tiling.kernel == "hopper" else 128)
    )


def _tiles(tiling: Tiling, segment: Segment) -> int:
    frame = frame_of(segment, tiling)
    clusters = cluster_count(segment, frame, tiling)
    if ragged_axis(segment) == "rows":  # on average, half of a group's last tile is empty
        clusters = (
            clusters + cluster_count(replace(segment, sizes=segment.sizes[1:], groups=None), frame, tiling)
        ) // 2
    return clusters * tiling.cluster * tiling.splits


def _most_splits(work: Sequence[_Work], kernel: str) -> int:
    for each in work:
        over_rows = any(write.over_rows for write in analysis.partials(each.segment))
        full_map = kernel == "hopper" and len(each.segment.sizes) == 5  # a split is one more batch axis
        if each.segment.groups or (each.whole_rows and over_rows) or full_map:
            return 1
    return max(ceil_div(min(each.segment.depth for each in work), GRAIN), 1)


def _splits(tiling: Tiling, work: Sequence[_Work], machine: Machine, wanted: int | None, most: int) -> Iterator[Tiling]:
    """The tiling itself, and with K split as many ways as fill the machine."""
    if wanted:
        yield replace(tiling, splits=min(wanted, most))
        return
    yield tiling
    slots = machine.multiprocessors * (1 if tiling.kernel == "hopper" else 2)
    splits = min(slots // sum(_tiles(tiling, each.segment) for each in work), most // 2)
    if splits > 1:
        yield replace(tiling, splits=splits)


def _cycles(tiling: Tiling, work: Sequence[_Work], machine: Machine) -> float:
    counts = [_tiles(tiling, each.segment) for each in work]
    times = [_tile_cycles(tiling, each, machine) for each in work]
    mainloop, epilogue = (
        sum(n * t for n, t in zip(counts, ts, strict=True)) / sum(counts) for ts in zip(*times, strict=True)
    )
    wide = tiling.cluster_shape[1]
    rounds = ceil_div(sum(counts), machine.multiprocessors * wide) * wide
    if tiling.pingpong:
        busy = (rounds - 1) * max(mainloop, (mainloop + epilogue) / 2) + mainloop + epilogue
    elif tiling.kernel == "portable" and rounds == 1:
        busy = 1.5 * mainloop + epilogue  # a thread block alone on its SM waits at each barrier
    else:
        busy = rounds * (mainloop + epilogue)
    points = sum(math.prod(each.segment.sizes) * len(each.segment.b) for each in work)
    operands = sum((s.sizes[-2] + s.sizes[-1] * len(s.b)) * s.depth for s in (each.segment for each in work))
    bandwidth = _MEMORY_BYTES * machine.multiprocessors
    memory = operands * work[0].dtype.itemsize / bandwidth
    finishing = _LAUNCH + 8 * points * tiling.splits / bandwidth if tiling.splits > 1 else 0
    return max(busy, memory) + 0.2 * min(busy, memory) + finishing


def _tile_cycles(tiling: Tiling, work: _Work, machine: Machine) -> tuple[float, float]:
    """One tile's mainloop and epilogue."""
    segment, m = work.segment, tiling.tile_m
    dtype, cols = work.dtype, frame_of(segment, tiling).cols
    n = cols * len(segment.b)
    high, wide = tiling.cluster_shape
    fetched = 128 * (min(m, segment.sizes[-2]) / wide + n / high) / _L2_BYTES
    if tiling.kernel == "hopper":
        step = max(m / 64 * max(2 * n, 64 + n), 160)
        if dtype in _FP8:  # adding up a block's products takes time, which only the other warpgroup's MMAs can fill
            step = max(step * 1.7 if tiling.pingpong else step, m / tiling.tile_threads * 2 * (3 * n + 200) + 100)
    elif dtype == torch.float32 and not machine.tf32:
        step = max(m * n / 4, 2 * m + 36 * n) + 300 * tiling.cluster  # arithmetic, or reads of shared memory
    else:
        step = max(m * n / 20, m + 4 * n + 2 * (m / wide + n)) + 100
    shares = segment.sizes[0] if ragged_axis(segment) == "depth" else tiling.splits
    steps = ceil_div(ceil_div(segment.depth * dtype.itemsize, 128), shares)
    weight = 3 if tiling.splits > 1 else work.weight + 2
    epilogue = m * cols / 128 * weight * (4.2 if tiling.pingpong else 2) + 1500  # beside MMAs, code runs slowly
    epilogue += 1000 * work.row_reductions * m / tiling.tile_threads
    is_heavy = work.registers > 24 or m * cols // tiling.tile_threads * work.weight > MAX_UNROLLED
    if tiling.splits == 1 and m * n > 128 * tiling.tile_threads and is_heavy:
        return 2 * steps * step, 2 * epilogue  # it would spill
    return steps * (max(step, fetched) + 0.1 * min(step, fetched)), epilogue
