"""Chooses a stage's kernel and tiling, by the cycles that `cost.py` gives each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import is_promoted, ragged_axis, side_a, side_b
from evtc.backends.cuda.copies import is_large
from evtc.backends.cuda.cost import (
    Exact,
    Work,
    as_tiled,
    cycles,
    has_long_groups,
    may_spill,
    operand_bytes,
    padded_points,
    tile_count,
    work_of,
)
from evtc.backends.cuda.machine import Machine
from evtc.backends.cuda.tiling import FILLING_WIDTH, MMA_WIDTHS, Tiling, ceil_div, frame_of, mma_width, part_width
from evtc.errors import OperandError
from evtc.ir.stage import Segment
from evtc.ir.variables import guarded, maximum, minimum
from evtc.lowering.split_k import GRAIN
from evtc.lowering.swap import can_swap

Choices = tuple[tuple[str, Any], ...]

_ALLOWED: dict[str, Sequence[Any]] = {
    "kernel": ("hopper", "portable"),
    "tile_m": (64, 128, 192, 256),
    "tile_n": sorted({*MMA_WIDTHS, FILLING_WIDTH}),
    "pingpong": (False, True),
    "cluster": (1, 2),
    "swap": (False, True),
    "splits": range(1, 257),
    "stages": range(2, 13),
    "band": range(1, 1025),
    "unroll": range(1, 17),
}
# Each new tiling costs a compile, so the default keeps to these (tile_m, tile_n, pingpong, cluster), in this order.
_USUAL = [
    (64, 64, True, 1), (64, 64, True, 2), (128, 192, True, 2), (128, 128, True, 2), (192, 128, True, 2),
    (64, 256, True, 2), (128, 192, False, 2), (128, 64, False, 2),
]  # fmt: skip
_UNUSUAL, _LEAST_GAIN = 0.05, 1000  # any other must save this share of the cycles, and so many more
_AMPLE_GAIN = 8000  # or so many in all
_OTHER_TILES = [
    (128, 256, False), (256, 128, False), (128, 128, False), (128, 96, False), (256, 96, False), (256, 64, False),
    (192, 96, True), (64, 192, True), (64, 128, True), (64, 96, True), (128, 96, True), (128, 64, True),
    (64, 32, True), (128, 32, True),
]  # fmt: skip
# With swapped operands, for a deep product whose rows fill the others badly.
_SWAPPED_TILES = [(128, 160, False), (128, 160, True), (256, 160, False)]
_SWAPPED_ROWS, _SWAPPED_DEPTH = range(257, 4097), 2048
_FEWER_POINTS = 0.96  # and only if it then multiplies at most this share of the points, padding included
_PORTABLE_TILES = [(64, 64), (64, 128), (128, 64), (128, 128), (256, 64), (64, 192), (64, 256), (64, 32)]
_SAMPLE = 8  # segments
_TIE_CYCLES = 1500  # among portable tilings, whose estimates are rough
_BRIEF_CYCLES = 9000  # below this, the launch is most of any tiling's time
_SPILL = 1.5  # only a measurement can show that a spill is harmless
_RESIDENT_BYTES = 32 << 20  # of B, that stay in L2
_BAND_BYTES = 6 << 20  # of A, that stay there while a larger B passes through
_CANDIDATES, _CANDIDATE_SLACK = 14, 1.4  # at most so many tilings are timed, and none estimated so much slower
_BANDED, _BAND_ROWS = 2, (256, 1024, 4096)  # the best tilings are timed with these bands too, which compile nothing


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


def judge_tilings(segments: Sequence[Segment], machine: Machine, choices: Choices, exact: Exact) -> list[Tiling]:
    """The tilings that can run these segments of a product, each with the `cycles` that `ranked` goes by."""
    tilings, work = _estimates(segments, machine, choices, exact)
    estimates = []
    for tiling in tilings:
        found = tiling.cycles
        cluster = 3 - tiling.cluster if has_long_groups(work[0].segment) else tiling.cluster  # those go alone
        is_usual = (tiling.tile_m, tiling.tile_n, tiling.pingpong, cluster) in _USUAL and not tiling.swap
        # fp8 holds each product twice, so other tiles suit it.
        if tiling.kernel == "hopper" and not is_usual and not is_promoted(work[0].segment):
            found += minimum(found * _UNUSUAL + _LEAST_GAIN, _AMPLE_GAIN)
        spills = tiling.thread_share > 128 and any(may_spill(tiling, each, len(segments) == 1) for each in work)
        estimates.append(found * _SPILL if spills else found)
    # Near ties go to the order of preference, so that neighbouring sizes share a kernel.
    best = minimum(math.inf, *estimates)
    close = maximum(best, _BRIEF_CYCLES) if tiling.kernel == "hopper" else best + _TIE_CYCLES
    judged = [replace(tiling, cycles=maximum(found, close)) for tiling, found in zip(tilings, estimates, strict=True)]
    plain = [tiling for tiling in judged if not tiling.swap]
    if not plain or len(plain) == len(judged):
        return judged
    most, turned = _FEWER_POINTS * padded_points(next(ranked(plain)), work, machine), as_tiled(work, True)
    return plain + [x for x in judged if x.swap and x.splits == 1 and padded_points(x, turned, machine) <= most]


def ranked(tilings: Iterable[Tiling]) -> Iterator[Tiling]:
    """The best first. Each is found when it is asked for, so that a template depends on no more of the order."""
    left = list(tilings)
    while left:
        yield left.pop(guarded(_position_of_least, *(tiling.cycles for tiling in left)))


def _position_of_least(*values: float) -> int:
    return values.index(min(values))


def estimate(segments: Sequence[Segment], machine: Machine, choices: Choices, exact: Exact) -> float:
    """The cycles of the tiling that these choices lead to."""
    best = next(ranked(judge_tilings(segments, machine, choices, exact)))
    return next(tiling.cycles for tiling in _estimates(segments, machine, choices, exact)[0] if tiling == best)


def candidates(segments: Sequence[Segment], machine: Machine, choices: Choices, exact: Exact) -> list[dict[str, Any]]:
    """The configs that are worth timing. They leave the band to the size, but for a few."""
    estimates = list(ranked(_estimates(segments, machine, choices, exact)[0]))
    distinct: dict[Any, Tiling] = {}  # several widths can give a narrow product the same tile
    for tiling in (each for each in estimates if each.cycles <= estimates[0].cycles * _CANDIDATE_SLACK):
        frames = frozenset(frame_of(segment, tiling) for segment in segments)
        distinct.setdefault((frames, tiling.cluster, tiling.splits, tiling.swap), replace(tiling, band=0))
    tilings, rows = list(distinct.values())[:_CANDIDATES], max(segment.sizes[-2] for segment in segments)
    if "band" not in dict(choices) and rows > 2 * _BAND_ROWS[1]:
        tilings += [replace(x, band=_clusters(x, height)) for x in tilings[:_BANDED] for height in _BAND_ROWS]
    return [as_config(tiling) for tiling in tilings]


def as_config(tiling: Tiling) -> dict[str, Any]:
    """Without the choices that are left open."""
    return {key: value for key in _ALLOWED if (value := getattr(tiling, key)) or key == "pingpong"}


def _estimates(
    segments: Sequence[Segment], machine: Machine, choices: Choices, exact: Exact
) -> tuple[list[Tiling], list[Work]]:
    """Each tiling with its cycles, in the order of preference, and the segments that they were judged by."""
    wanted = dict(choices)
    kernel = _kernel(segments, machine, wanted.pop("kernel", None))
    work = [work_of(segment, exact) for segment in segments]
    tilings = [x for x in _tilings(kernel, wanted) if not x.swap and all(_can_run(x, each) for each in work)]
    turned = as_tiled(work, True) if _may_swap(segments, wanted) else []
    tilings += [x for x in _tilings(kernel, wanted) if x.swap and turned and all(_can_run(x, each) for each in turned)]
    if not tilings and kernel == "hopper" and not wanted:
        tilings = [tiling for tiling in _tilings("portable", {}) if all(_can_run(tiling, each) for each in work)]
    if not tilings and kernel == "hopper" and wanted.get("cluster") == 2 and any(x.scales for x in segments):
        raise OperandError("the hopper kernel takes block scales only with `cluster` 1", advice="Leave `cluster` out.")
    if not tilings:
        raise OperandError(
            f"no {kernel} kernel with the config {wanted} can run this call", advice="Fix fewer choices."
        )
    most = _most_splits(work, tilings[0].kernel)
    # A long list is judged by a sample, on a machine that is smaller in proportion.
    sample, turned = (each[:: ceil_div(len(work), _SAMPLE)] for each in (work, turned))
    multiprocessors = ceil_div(machine.multiprocessors * len(sample), len(work))
    machine = replace(
        machine, multiprocessors=multiprocessors, memory_rate=machine.memory_rate * len(sample) / len(work)
    )
    seen = {False: sample, True: turned}
    tilings = [split for x in tilings for split in _splits(x, seen[x.swap], machine, wanted.get("splits"), most)]
    return [replace(_banded(x, seen[x.swap]), cycles=cycles(x, seen[x.swap], machine)) for x in tilings], sample


def _may_swap(segments: Sequence[Segment], wanted: Mapping[str, Any]) -> bool:
    """A config that gives a tile means that of the product as it is written, unless it says otherwise."""
    if "swap" in wanted:
        return wanted["swap"] and all(map(can_swap, segments))
    first = segments[0]
    if len(segments) > 1 or "tile_m" in wanted or "tile_n" in wanted or not can_swap(first):
        return False
    # Only 16 bits leave quickly when they are transposed, and no tensor arrives so.
    is_light = side_a(first).dtype.itemsize == 2 and analysis.bytes_moved(first) == 2
    is_light = is_light and len(first.writes) == 1 and first.total_depth >= _SWAPPED_DEPTH
    return is_light and _SWAPPED_ROWS.start <= first.sizes[-2] < _SWAPPED_ROWS.stop and first.sizes[-1] % 8 == 0


def _banded(tiling: Tiling, work: Sequence[Work]) -> Tiling:
    """Each band of rows reads all of B. Low ones keep A in L2, which is best while B stays there too."""
    if tiling.band or tiling.kernel != "hopper" or len(work) > 1 or work[0].segment.groups:
        return tiling
    *batch, rows, _ = work[0].segment.sizes
    height, row_bytes = 512, work[0].segment.total_depth * work[0].dtype.itemsize
    if operand_bytes(work[0])[1] > _RESIDENT_BYTES * math.prod(batch):
        height = minimum(maximum(_BAND_BYTES // row_bytes, 1024), 4096)
    bands = maximum(round(rows / height), 1)  # of one height, so that none is a sliver
    return replace(tiling, band=_clusters(tiling, ceil_div(rows, bands)))


def _clusters(tiling: Tiling, rows: int) -> int:
    return ceil_div(rows, tiling.tile_m * tiling.cluster_shape[0])


def best_kernel(machine: Machine, wanted: str | None) -> str:
    """The kind that the machine and a config allow."""
    if wanted == "hopper" and machine.arch != "sm_90a":
        raise OperandError(f"the hopper kernel cannot run on {machine.arch}", advice='Use config="portable" or None.')
    return wanted or ("hopper" if machine.arch == "sm_90a" else "portable")


def _kernel(segments: Sequence[Segment], machine: Machine, wanted: str | None) -> str:
    if best_kernel(machine, wanted) == "portable":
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


def _tilings(kernel: str, wanted: Mapping[str, Any]) -> Iterator[Tiling]:
    if kernel == "hopper":
        tiles = [*(usual[:3] for usual in _USUAL), *_OTHER_TILES]
        known = [Tiling(kernel, *facts) for facts in (*_USUAL, *((*tile, size) for tile in tiles for size in (2, 1)))]
        known += [Tiling(kernel, *tile, 2, swap=True) for tile in _SWAPPED_TILES if wanted.get("swap", True)]
    else:
        known = [Tiling(kernel, m, n) for m, n in _PORTABLE_TILES] + [Tiling(kernel, 256, 64, cluster=2)]
        wanted = {key: value for key, value in wanted.items() if key != "pingpong"}
    return iter(dict.fromkeys(replace(tiling, **{**wanted, "splits": 1}) for tiling in known))


def _can_run(tiling: Tiling, work: Work) -> bool:
    segment = work.segment
    width = part_width(tiling.tile_n, len(segment.b), segment.sizes[-1])
    registers = (cols := width * len(segment.b)) * tiling.tile_m / tiling.tile_threads
    if tiling.kernel == "hopper" and is_promoted(segment):  # one MMA's products are then held twice
        registers += mma_width(cols, True) / 2
    return (
        width >= (segment.sizes[-1] if work.whole_rows else 1)
        and 2 * tiling.tile_m % tiling.tile_threads == 0
        and not (tiling.kernel == "hopper" and tiling.cluster > 1 and segment.scales)  # see `promoting_mainloop`
        and registers <= (192 if tiling.kernel == "hopper" else 128)
    )


def _most_splits(work: Sequence[Work], kernel: str) -> int:
    for each in work:
        over_rows = any(write.over_rows for write in analysis.partials(each.segment))
        full_map = kernel == "hopper" and len(each.segment.sizes) == 5  # a split is one more batch axis
        if each.segment.groups or each.segment.more or (each.whole_rows and over_rows) or full_map:
            return 1
    return max(ceil_div(min(each.segment.depth for each in work), GRAIN), 1)


def _splits(tiling: Tiling, work: Sequence[Work], machine: Machine, wanted: int | None, most: int) -> Iterator[Tiling]:
    """The tiling itself, and with K split as many ways as fill the machine, or a part of it."""
    if wanted:
        yield replace(tiling, splits=min(wanted, most))
        return
    yield tiling
    slots = machine.multiprocessors * (1 if tiling.kernel == "hopper" else 2)
    filling = min(slots // sum(tile_count(tiling, each.segment) for each in work), most // 2)
    for splits in (filling, filling // 2, filling // 4):
        if splits > 1:
            yield replace(tiling, splits=splits)
