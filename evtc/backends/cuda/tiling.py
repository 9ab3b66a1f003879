"""A kernel's configuration, and how it lays each segment over threads."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cache

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import dtype_of, has_wide_rows, is_promoted, ragged_axis, side_b
from evtc.ir.stage import WARP_ROW, Access, Segment, Store
from evtc.ir.variables import minimum

MMA_WIDTHS = (32, 64, 96, 128, 192, 256)
FILLING_WIDTH = 160  # only where a tile is so wide, since its MMA takes longer to compile
STREAM_THREADS = 256
_SMALL = 2**19  # points


@dataclass(frozen=True)
class Tiling:
    """`tile_n` counts the columns of all parts together. 0 leaves a choice to the code generator."""

    kernel: str = "stream"  # or "hopper", "portable"
    tile_m: int = 0
    tile_n: int = 0
    pingpong: bool = False
    cluster: int = 1  # tiles that share an operand: Hopper's lie one above another, the portable kernel's side by side
    splits: int = 1
    stages: int = 0
    band: int = 0  # rows of clusters that are walked together
    unroll: int = 0  # the most fragments that one turn of the epilogue's loop visits
    swap: bool = False  # whether it is the transposed product that is tiled
    cycles: float = field(default=0, compare=False, repr=False)  # what it is ranked by, for one stage

    def __str__(self) -> str:
        if self.kernel == "stream":
            return "no mainloop"
        facts = [f"{self.kernel} {self.tile_m}×{self.tile_n}"]
        if self.kernel == "hopper":
            facts.append("ping-pong" if self.pingpong else "cooperative")
        if self.cluster > 1:
            facts.append(f"clusters of {self.cluster}")
        if self.swap:
            facts.append("operands swapped")
        return ", ".join([*facts, *([f"K split {self.splits} ways"] if self.splits > 1 else [])])

    @property
    def tile_threads(self) -> int:
        return 256 if self.kernel == "hopper" and not self.pingpong else 128

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return (self.cluster, 1) if self.kernel == "hopper" else (1, self.cluster)

    @property
    def thread_share(self) -> int:
        """The most points of the product that one thread holds."""
        return self.tile_m * self.tile_n // self.tile_threads


@dataclass(frozen=True)
class Frame:
    """The geometry of `Frame` in tile.cuh."""

    threads: int
    lanes: int
    run: int
    blocks: int
    chunks: int  # 0 for whole rows
    trim: int = 0  # columns that the last chunk lacks

    @property
    def rows(self) -> int:
        return self.blocks * 2 * self.threads // self.lanes

    @property
    def cols(self) -> int:
        return self.chunks * 8 * self.lanes - self.trim

    def tile(self, segment: Segment) -> tuple[int, int]:
        return self.rows, self.cols or segment.sizes[-1]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def part_width(tile_n: int, parts: int, cols: int) -> int:
    """How many columns of each part a tile takes; 0 if it is too narrow for so many parts."""
    widths = _part_widths(tile_n, parts)
    return widths[min(bisect_left(widths, cols), len(widths) - 1)]


@cache
def _part_widths(tile_n: int, parts: int) -> list[int]:
    widths = sorted({*MMA_WIDTHS, tile_n})
    return [n // parts for n in widths if n <= tile_n and n % (32 * parts) == 0] or [0]


def mma_width(cols: int, is_promoted: bool) -> int:
    """Of each of Hopper's MMAs, in a tile of so many columns. Promoted products are held twice."""
    return cols // 2 if is_promoted and cols == MMA_WIDTHS[-1] else cols


def frame_of(segment: Segment, tiling: Tiling) -> Frame:
    if segment.a is None:
        return _stream_frame(segment)
    width = part_width(tiling.tile_n, len(segment.b), segment.sizes[-1])
    trim = _trim(segment) if tiling.swap and tiling.kernel == "hopper" and width == FILLING_WIDTH else 0
    return Frame(tiling.tile_threads, 4, 2, 2 * tiling.tile_m // tiling.tile_threads, width // 32, trim)


def _trim(segment: Segment) -> int:
    """As much as takes no further tile. The epilogue's wide accesses along a row would need whole chunks."""
    accesses = [*segment.reads, *(write.to for write in segment.writes if isinstance(write, Store))]
    is_wide = any(each.buffer and each.strides[len(segment.sizes) - 1] in (1, 2) for each in accesses)  # 2 for pairs
    b = side_b(segment)
    if is_wide or is_promoted(segment) or not b.k_major or b.dtype == torch.int8:  # whose MMAs are 16 columns apart
        return 0
    cols = segment.sizes[-1]
    return minimum(FILLING_WIDTH - round_up(ceil_div(cols, ceil_div(cols, FILLING_WIDTH)), 8), 24)


def tile_grid(segment: Segment, frame: Frame, tiling: Tiling) -> tuple[int, int]:
    """How many clusters of tiles lie down and across."""
    (rows, cols), (high, wide) = frame.tile(segment), tiling.cluster_shape
    return ceil_div(segment.sizes[-2], rows * high), ceil_div(segment.sizes[-1], cols * wide)


def cluster_count(segment: Segment, frame: Frame, tiling: Tiling) -> int:
    """The most that a segment can have. Each group of ragged rows may end in a part of one."""
    (down, across), batch = tile_grid(segment, frame, tiling), segment.sizes[:-2]
    if ragged_axis(segment) == "rows":
        return min(down + batch[0] - 1, segment.sizes[-2]) * math.prod(batch[1:]) * across
    return math.prod(batch) * down * across


def _stream_frame(segment: Segment) -> Frame:
    rows, cols = segment.sizes[-2:]
    stores = [write.to for write in segment.writes if isinstance(write, Store)]
    loads = [segment.reads[node.attrs[0]] for node in analysis.body(segment) if node.op == "load"]
    axis = len(segment.sizes) - 1
    full = [access for access in loads + stores if access.strides[axis] and (rows == 1 or access.strides[axis - 1])]
    transposed = any(abs(access.strides[axis - 1]) == 1 and abs(access.strides[axis]) > 2 for access in full)
    over_rows = any(write.over_rows for write in analysis.partials(segment))
    whole_rows = analysis.takes_whole_rows(segment)
    if ragged_axis(segment) == "cols":
        return Frame(STREAM_THREADS, 4 if transposed else 32, 1, 1, 0)
    # Little work takes the same time on any frame, so it gets one that a new size seldom changes.
    small = math.prod(segment.sizes) <= _SMALL
    if (over_rows and not whole_rows) or (not small and (transposed or cols <= 32)):
        lanes, chunks = 4, 1 if not small and cols <= 32 else 4
    elif not small and cols <= 128:
        lanes, chunks = 8 if cols <= 64 else 16, 1
    else:
        few_rows = rows == 1 or (cols > WARP_ROW and (whole_rows or rows < 8))
        lanes, chunks = 256 if few_rows else 32, 4 if analysis.partials(segment) else 1
    run = 1 if math.prod(segment.sizes) <= _SMALL // 16 else _run(full, segment)
    if whole_rows:  # with no loop over chunks, addresses take half the registers
        chunks = 1 if not small and cols <= 8 * lanes else 0
    return Frame(STREAM_THREADS, lanes, run, 1, chunks)


def _run(full: list[Access], segment: Segment) -> int:
    """A thread takes 16 bytes of the narrowest tensor, unless some contiguous tensor could not be moved that way."""
    axis = len(segment.sizes) - 1
    contiguous = [access for access in full if access.strides[axis] == 1]
    longest = 8 if any(dtype_of(access).itemsize < 4 for access in contiguous) else 4
    for run in (longest, 4, 2):
        if segment.sizes[-1] % run == 0 and all(has_wide_rows(access, segment.sizes, run) for access in contiguous):
            return run
    return 1
