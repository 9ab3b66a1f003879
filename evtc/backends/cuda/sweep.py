"""One of attention's sweeps becomes a kernel's source, and the record that launches it."""

import math
from collections.abc import Sequence

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.cpp import TYPES, boolean, indent, template
from evtc.backends.cuda.kernel import Generated, with_entry
from evtc.backends.cuda.machine import Machine
from evtc.backends.cuda.mainloops import MMA_ATOMS, WGMMA_TYPES, shared_limit
from evtc.backends.cuda.nodes import Accessed, Chooser, Visitor
from evtc.backends.cuda.record import Pointer, Record
from evtc.backends.cuda.scores import ScoreWriter
from evtc.backends.cuda.sweep_helpers import PIECE, Workspace, kernels_around
from evtc.backends.cuda.tiling import MMA_WIDTHS, Frame, Tiling, ceil_div, round_up
from evtc.ir.node import Node
from evtc.ir.stage import Access, Buffer, PartialReduce
from evtc.ir.sweep import Sweep

_BARRIER_BYTES = 384
_MOST_STAGES = 4
_LEAD = 8  # steps that a tile should start after the one whose dq it adds to


class _Chooser(Chooser):
    """Adds the nodes of attention.cuh."""

    def _stores(self, stores: list[tuple[Access, Node]]) -> None:
        self.handed = [Visitor("Handed<F>", "handed", (value,)) for to, value in stores if to.buffer is None]
        self.chosen.sinks += self.handed
        super()._stores([(to, value) for to, value in stores if to.buffer is not None])

    def _unstaged_load(self, tensor: Accessed) -> Visitor:
        size, is_columns = 4 * self.frame.cols, tensor.access.strides[-2:] == (0, 1) and tensor.itemsize <= 4
        if self.kernel != "stream" and is_columns and self._has_room(size, 128):
            return self._visitor(tensor, "SharedColumns", self.chosen.reserve(size))
        return super()._unstaged_load(tensor)

    def _partial(self, write: PartialReduce) -> Visitor:
        return Visitor("RowTotal<F>", "total", (write.value,), lambda record: record.access(write.to[0], self.rank))


def padded_widths(sweep: Sweep) -> list[int]:
    return [next(padded for padded in MMA_WIDTHS if padded >= width) for width in sweep.widths]


def _band(heads: int, tiles: int, steps: int, multiprocessors: int) -> int:
    """How many heads take turns, each with so many tiles of so many steps on average.

    A band starts with its longest tiles, which may take twice the average. So each fills the GPU twice over, or the
    last band's would end long after all the others.
    """
    count = min(ceil_div(heads, ceil_div(_LEAD * multiprocessors, steps)), heads * tiles // (2 * multiprocessors))
    return ceil_div(heads, max(count, 1))


class SweepWriter:
    """The tiling's `tile_n` is the columns of one step, and its `pingpong` has Hopper's warpgroups take turns."""

    def __init__(self, sweep: Sweep, tiling: Tiling, machine: Machine) -> None:
        self.sweep, self.tiling, self.machine, self.hopper = sweep, tiling, machine, tiling.kernel == "hopper"
        self.frame = Frame(2 * tiling.tile_m, 4, 2, 1, tiling.tile_n // 32)
        self.widths, self.warps = padded_widths(sweep), tiling.tile_m // 16
        lines = [2 * (round_up(width, 64) if self.hopper else width) for width in self.widths]
        fixed = tiling.tile_m * sum(lines[: len(sweep.resident)]) + _BARRIER_BYTES * self.hopper
        fixed += 2 * 2 * tiling.tile_m * tiling.tile_n + 3 * 4 * PIECE if sweep.dq else 0  # as in `DqEngine`
        stage, room, least = tiling.tile_n * sum(lines), shared_limit(machine.arch) - fixed, 1 + self.hopper

        # On Hopper, a step's part of a full tensor comes by `cp.async`, as in the portable GEMM, and sums leave through
        # the scratch. The portable engine has neither the memory for that, nor `cp.async`'s counter to spare.
        budget, style = (room - least * stage) // self.warps, "portable" if self.hopper else "stream"
        self.chooser = _Chooser(sweep.segment, self.frame, style, budget, self.frame.chunks, 1)
        self.visitors = self.chooser.choose()
        slots = [16 * 32 * to.dtype.itemsize for to in sweep.sums if to and self.hopper]
        self.scratch = max([self.visitors.scratch, *slots])
        most = min(tiling.stages or _MOST_STAGES, _MOST_STAGES) if self.hopper else 1
        self.stages = min((room - self.warps * self.scratch) // stage, most)
        # A step's dq must be two pieces of 64 by 64, one for each warpgroup.
        has_pieces = self.hopper and tiling.pingpong and (tiling.tile_n, lines[0] // 2) in ((128, 64), (64, 128))
        self.fits = self.stages >= least and (has_pieces or not sweep.dq)
        self.shared_bytes = fixed + self.warps * self.scratch + self.stages * stage

    def write(self, name: str, space: Workspace) -> list[Generated]:
        before, after = kernels_around(self.sweep, self.frame, space)
        return [*before, self._kernel(name, space), *after]

    def _kernel(self, name: str, space: Workspace) -> Generated:
        sweep, frame, record = self.sweep, self.frame, Record()
        tiles, fields = self._problem(record), self._fields(record)
        if lists := space.lists:
            strides = (stride if n > 1 else 0 for n, stride in zip(lists.shape[:-1], lists.strides, strict=False))
            fields.append(f"{record.access(Access(lists, 0, (*strides, 1)), len(lists.shape))} lists;")
        for kind, member, buffer in (("unsigned", "counts", space.counts), ("float", "pieces", space.pieces)):
            if buffer:
                record.pointers.append(Pointer(record.align(8), buffer, 0))
                record.add("q", 0)
                fields.append(f"{kind}* {member};")
        writer = ScoreWriter(sweep, self.visitors, record)
        tree = writer.write(frame.chunks)
        maps = record.place_maps()
        pairs = [number for number, to in enumerate(sweep.sums) if to]
        body = [
            *self._types(),
            "struct alignas(64) Params {",
            *indent([*fields, *writer.fields, *maps]),
            "};",
            f"static_assert(sizeof(Params) == {record.size});",
            "",
            "Params const& params;",
            f"static constexpr bool kListed = {boolean(bool(lists))}, kHasDq = {boolean(bool(sweep.dq))};",
            f"static constexpr bool kHeadsInner = {boolean(self._has_heads_inner())};",
            *tree,
            *(
                f"CUTLASS_DEVICE auto const& handed{pair}() const {{ return {writer.members[visitor]}.values; }}"
                for pair, visitor in zip(pairs, self.chooser.handed, strict=True)
            ),
        ]
        threads, kernel = frame.threads + 128 * self.hopper, self.tiling.kernel
        lines = [
            f'#include "attention_{"dq" if sweep.dq else kernel}.cuh"',
            "using namespace evtc;",
            "",
            "struct Tree {",
            *indent(body),
            "};",
        ]
        lines += ["using Record = Tree::Params;", "", f'extern "C" __global__ void __launch_bounds__({threads}, 1)']
        run = template("run_sweep", "Tree", *([self.stages, self.tiling.pingpong] if self.hopper else []))
        run = template("run_sweep_with_dq", "Tree", self.stages) if sweep.dq else run
        call = f"{run}({'counter, ' * self.hopper}record)"
        entry, source = with_entry(lines, call, name, f"attention_{sweep.kind}_{kernel}")
        record.tiles = tiles
        blocks = min(tiles, self.machine.multiprocessors) if self.hopper else tiles
        return Generated(entry, source, ((record, blocks),), threads, self.shared_bytes, cluster=int(self.hopper))

    def _has_heads_inner(self) -> bool:
        """Whether a tile's heads take each step together. A sum over one head's steps rules that out."""
        sweep = self.sweep
        is_shared = all(x.shape[-3] < sweep.segment.sizes[-3] for x in sweep.resident)
        return bool(sweep.dq) and is_shared and not analysis.partials(sweep.segment)

    def _types(self) -> list[str]:
        sweep, frame, dtype = self.sweep, self.frame, self.sweep.streamed[0].dtype
        geometry = frame.threads, 4, 2, 1, frame.chunks, len(sweep.segment.sizes) - 2, self.scratch
        sums = [TYPES[to.dtype] if to else "void" for to in sweep.sums]
        shape = TYPES[dtype], f"Kind::k{sweep.kind.title()}", len(sweep.resident), *self.widths, *sums
        types = {
            "F": template("Frame", *geometry),
            "Shape": template("SweepShape", *shape),
            "Product": template("Accumulator", "float", "F", len(sweep.resident), False),
        }
        if self.hopper:
            atom = f"gmma::MMA_64x{{}}x16_F32{WGMMA_TYPES[dtype] * 2}_{{}}<gmma::Major::K, gmma::Major::{{}}>"
            types["Multiply"] = atom.format(frame.cols, "SS", "K")
            types |= {f"Accumulate{i}": atom.format(width, "RS", "MN") for i, width in enumerate(self.widths)}
            if sweep.dq:
                types["Transposed"] = atom.format(64, "SS", "MN").replace("Major::K", "Major::MN")
        else:
            types["Atom"] = f"cute::{MMA_ATOMS[dtype]}"
        return [f"using {alias} = {kind};" for alias, kind in types.items()]

    def _problem(self, record: Record) -> int:
        """Adds the fields of `Sizes` in tile.cuh, as `each_tile` reads them, and gives the number of places."""
        sweep = self.sweep
        *batch, heads, rows, cols = sweep.segment.sizes
        batch, down = [*batch, heads // sweep.fold], ceil_div(rows, self.frame.rows)
        is_masked, multiprocessors = sweep.causal or bool(sweep.cells), self.machine.multiprocessors
        steps = ceil_div(cols, self.frame.cols * (1 + is_masked)) * sweep.fold
        band = _band(math.prod(batch), down, steps, multiprocessors) if sweep.dq else 0
        is_paired = is_masked and not sweep.dq and math.prod(batch) * down > multiprocessors
        places = ceil_div(down, 2) if is_paired else down
        tiles = math.prod(batch) * places
        record.problem([rows, cols, 0, 0, tiles, down, places, band, sweep.fold, *batch], None)
        return tiles

    def _fields(self, record: Record) -> list[str]:
        sweep, rank = self.sweep, len(self.sweep.segment.sizes)
        record.scalar(sweep.shift, torch.int32)
        record.scalar(sweep.scale, torch.float32)
        operands = sweep.resident[0], sweep.resident[-1], *sweep.streamed
        record.add("6i", *(sweep.segment.sizes[-3] // x.shape[-3] for x in operands), *sweep.widths)
        source = self._operands(sweep.resident, self.frame.rows, record)
        self._operands(sweep.streamed, self.frame.cols, record)
        for to in sweep.sums:
            record.access(Access(to, 0, to.strides if to else (0,) * rank), rank)
        if sweep.residual:
            record.access(Access(sweep.residual, 0, sweep.residual.strides), rank)
        for to in sweep.statistics:
            record.access(Access(to, 0, (*to.strides, 0)), rank)
        return [
            "F::Problem problem;",
            "int shift;",
            "float scale;",
            "int groups[4], widths[2];",
            f"{source} resident[{len(sweep.resident)}], streamed[2];",
            f"F::Access sums[{3 if sweep.residual else 2}];",
            *([f"F::Access statistics[{len(sweep.statistics)}];"] if sweep.statistics else []),
        ]

    def _operands(self, operands: Sequence[Buffer], rows: int, record: Record) -> str:
        for x in operands:
            access, (*batch, length, width) = Access(x, 0, x.strides), x.shape
            if self.hopper:
                record.tensor_map(access, batch, (width, length), x.strides[-2], (64, rows))
            else:
                record.access(access, len(x.shape))
        return "Mapped" if self.hopper else "F::Access"
