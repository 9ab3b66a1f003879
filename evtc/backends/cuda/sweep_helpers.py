"""The small kernels that a sweep may need: to list its steps under a mask, and to start and finish its sums for dq."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from evtc.backends.cuda.cpp import TYPES
from evtc.backends.cuda.kernel import Generated, helper_kernel
from evtc.backends.cuda.record import Pointer, Record
from evtc.backends.cuda.tiling import Frame, Tiling, ceil_div
from evtc.ir.stage import Buffer
from evtc.ir.sweep import Sweep
from evtc.lowering.nests import temporary

PIECE = 64 * 64  # elements of dq, as in attention_pieces.cuh
_THREADS = 256


class Workspace(NamedTuple):
    lists: Buffer | None = None
    counts: Buffer | None = None
    pieces: Buffer | None = None


def workspace(sweep: Sweep, tilings: Sequence[Tiling]) -> Workspace:
    """For any of these tilings, which differ only in a step's length. With dq there is one."""
    *batch, rows, cols = sweep.segment.sizes
    steps, space = ceil_div(cols, min(tiling.tile_n for tiling in tilings)), Workspace()
    if sweep.cells:
        shape = *sweep.cells.shape[:-2], ceil_div(rows, tilings[0].tile_m), 1 + steps * (2 if sweep.dq else 1)
        space = Workspace(temporary("steps", torch.int32, shape))
    if sweep.dq:
        count = 2 * math.prod(batch) * steps
        counts, pieces = temporary("counts", torch.int32, (1 + count,)), temporary("dq", torch.float32, (count, PIECE))
        space = Workspace(space.lists, counts, pieces)
    return space


def kernels_around(sweep: Sweep, frame: Frame, space: Workspace) -> tuple[list[Generated], list[Generated]]:
    """Those before the sweep's own, and those after."""
    before = [_listing(sweep, frame, sweep.cells, space.lists)] if sweep.cells and space.lists else []
    if not (sweep.dq and space.counts and space.pieces):
        return before, []
    (*batch, queries, width), count = sweep.dq.shape, space.pieces.shape[0]
    record, missing = _starting_with(space.counts, space.pieces, sweep.dq), 3 - len(batch)
    record.add("4q", sweep.dq.strides[-2], *[0] * missing, *sweep.dq.strides[:-2])
    record.add("7I", *[1] * missing, *batch, count, queries, width, frame.cols)
    record.scalar(sweep.scale, torch.float32)
    functions = {"clear_counts": ceil_div(1 + count, _THREADS), f"round_pieces<{TYPES[sweep.dq.dtype]}>": count}
    clear, finish = (
        helper_kernel("attention_pieces.cuh", name, "Pieces", record, blocks, _THREADS)
        for name, blocks in functions.items()
    )
    return [*before, clear], [finish]


def _listing(sweep: Sweep, frame: Frame, cells: Buffer, lists: Buffer) -> Generated:
    (rows, cols), record = sweep.segment.sizes[-2:], _starting_with(cells, lists)
    batches, down = math.prod(cells.shape[:-2]), ceil_div(rows, frame.rows)
    ranks = ceil_div(cols, frame.cols) if sweep.dq else 0
    record.add("3q", *cells.strides[-3:])
    record.add("9i", batches, down, lists.shape[-1], rows, cols, frame.rows, frame.cols, sweep.kind == "keys", ranks)
    record.scalar(sweep.shift, torch.int32)
    blocks = ceil_div(batches * (down + ranks), _THREADS // 32)
    return helper_kernel("attention_steps.cuh", "list_steps", "Listing", record, blocks, _THREADS)


def _starting_with(*buffers: Buffer) -> Record:
    record = Record(pointers=[Pointer(8 * number, buffer, 0) for number, buffer in enumerate(buffers)])
    record.add(f"{len(buffers)}q", *[0] * len(buffers))
    return record
