"""A stage becomes one kernel's source, and the record and sizes that launch it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from evtc.codegen import analysis
from evtc.codegen.access import dtype_of
from evtc.codegen.cpp import indent, template, word
from evtc.codegen.mainloops import MAINLOOPS, Stream
from evtc.codegen.nodes import Chooser, Visitors
from evtc.codegen.record import Record
from evtc.codegen.tiling import Frame, Tiling, ceil_div, frame_of, round_up
from evtc.codegen.tree import TreeWriter
from evtc.errors import EpilogueError, OperandError
from evtc.ir.node import Node
from evtc.ir.stage import Segment

_MAX_RECORD = 32764  # CUDA's limit on a kernel's parameters
MAX_UNROLLED = 2400  # instructions: past about 32 KiB of code, warps wait for the instruction cache
_BAND_ROWS = 2048


@dataclass(frozen=True)
class Generated:
    name: str
    source: str
    record: Record
    blocks: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Machine:
    arch: str
    multiprocessors: int
    tf32: bool


class KernelWriter:
    def __init__(
        self, segments: Sequence[Segment], exact: Sequence[frozenset[Node]], tiling: Tiling, machine: Machine
    ) -> None:
        self.segments, self.exact, self.tiling, self.machine = segments, exact, tiling, machine
        self.frames = [frame_of(segment, tiling) for segment in segments]
        self.mainloop: Stream = MAINLOOPS[tiling.kernel](segments, self.frames, tiling, machine.arch, machine.tf32)
        self.visitors = self._choose_visitors()
        self.scratch = self._scratch(self.visitors)
        self.stages = min(self.mainloop.stages_beside(self.scratch), tiling.stages or self.mainloop.most_stages)

    @property
    def fits(self) -> bool:
        return self.stages >= self.mainloop.least_stages

    def _scratch(self, visitors: Sequence[Visitors]) -> int:
        return round_up(max(chosen.scratch for chosen in visitors), self.mainloop.scratch_unit)

    def _choose_visitors(self) -> list[Visitors]:
        """Stage as many tensors as fit beside a good pipeline, and deeper where that is free."""
        mainloop, kernel = self.mainloop, self.tiling.kernel
        budget = mainloop.scratch_beside(self.tiling.stages or mainloop.good_stages)
        pairs = list(zip(self.segments, self.frames, strict=True))
        shallow = [Chooser(s, frame, kernel, budget, 2).choose() for s, frame in pairs]
        if not any(visitor.type.startswith("StagedLoad") for chosen in shallow for visitor in chosen.sources):
            return shallow
        deep = [Chooser(s, frame, kernel, 1 << 20, 4).choose() for s, frame in pairs]
        stages = min(mainloop.stages_beside(self._scratch(shallow)), self.tiling.stages or 5)
        return deep if mainloop.stages_beside(self._scratch(deep)) >= stages else shallow

    def write(self, name: str) -> Generated:
        if not self.fits:
            raise EpilogueError(
                "the function has more reductions over rows than shared memory can hold",
                advice="Return fewer of them from one call.",
            )
        mainloop, record = self.mainloop, Record()
        count = len(self.segments)
        lines = [f'#include "{mainloop.header}"', "using namespace evtc;", ""]
        for number in range(count):
            lines += [f"struct Tree{number} {{", *indent(self._tree(number, record)), "};", ""]
        if len(record.data) > _MAX_RECORD:
            raise EpilogueError(
                "the function reads or returns too many values for one kernel", advice="Split it in two."
            )
        run = template("run", mainloop.kernel_type(self.stages, self.scratch), *(f"Tree{i}" for i in range(count)))
        lines += [
            f"struct Record {{{''.join(f' Tree{i}::Params tree{i};' for i in range(count))} }};",
            f"static_assert(sizeof(Record) == {len(record.data)});",
            "",
            f'extern "C" __global__ void {mainloop.attributes()}',
        ]
        call = f"  {run}({', '.join(f'record.tree{i}' for i in range(count))});"
        digest = hashlib.sha256("\n".join([*lines, call]).encode()).hexdigest()[:8]
        entry = f"evtc_{word(name, 'epilogue')}_{self.tiling.kernel}_{digest}"
        lines += [f"{entry}(__grid_constant__ const Record record) {{", call, "}", ""]
        shared = mainloop.warps * self.scratch + self.stages * mainloop.stage_bytes + mainloop.fixed_bytes
        return Generated(entry, "\n".join(lines), record, self._blocks(), mainloop.threads, shared)

    def _tree(self, number: int, record: Record) -> list[str]:
        segment, frame, exact = self.segments[number], self.frames[number], self.exact[number]
        if analysis.partials(segment):
            assert segment.tile == frame.tile(segment), "partial results were laid out for another tile"
        batch = segment.sizes[:-2]
        geometry = (frame.threads, frame.lanes, frame.run, frame.blocks, frame.chunks, len(batch), self.scratch)
        problem = record.problem(self._problem(segment, frame), batch)
        types, fields = self.mainloop.operands(segment, frame, record)
        writer = TreeWriter(segment, self.visitors[number], exact, record)
        tree = writer.write(self._unroll(segment, frame, exact))
        record.align(64)
        return [
            f"using F = {template('Frame', *geometry)};",
            *types,
            "struct alignas(64) Params {",
            *indent([f"{problem} problem;", *fields, *writer.fields]),
            "};",
            "",
            "Params const& params;",
            *tree,
        ]

    def _unroll(self, segment: Segment, frame: Frame, exact: frozenset[Node]) -> int:
        """The whole tile if that fits the instruction cache. Else two fragments: more only take registers."""
        if segment.a is None:
            return 1
        fitting = MAX_UNROLLED // (16 * max(analysis.weight(segment, exact), 1))
        most = self.tiling.unroll or (fitting if fitting >= frame.blocks * frame.chunks else min(fitting, 2))
        counts = (chunks * frame.blocks for chunks in range(1, frame.chunks + 1) if frame.chunks % chunks == 0)
        return max((count for count in counts if count <= most), default=1)

    def _tiles(self, segment: Segment, frame: Frame) -> tuple[int, int, int]:
        """In all, down and across. A cluster's tiles count as one."""
        *batch, rows, cols = segment.sizes
        down, across = ceil_div(rows, frame.rows * self.tiling.cluster), ceil_div(cols, frame.tile(segment)[1])
        return math.prod(batch) * down * across, down, across

    def _problem(self, segment: Segment, frame: Frame) -> list[int]:
        *batch, rows, cols = segment.sizes
        steps, fold, band = 0, 1, 1
        if segment.a is not None:
            span = segment.split_depth or segment.depth
            steps = ceil_div(span * dtype_of(segment.a).itemsize, self.mainloop.step_bytes)
            fold = batch[-1] if batch and segment.a.strides[-4] == 0 and segment.b[0].strides[-4] else 1
            band = self.tiling.band or _BAND_ROWS // (frame.rows * self.tiling.cluster)
        tiles, down, across = self._tiles(segment, frame)
        if tiles >= 2**31:
            raise OperandError(f"a batch of {math.prod(batch)} is more than one launch can take", advice="Split it.")
        return [rows, cols, segment.depth, steps, segment.split_depth, tiles, down, across, fold, min(band, down)]

    def _blocks(self) -> int:
        tiles = sum(self._tiles(segment, frame)[0] for segment, frame in zip(self.segments, self.frames, strict=True))
        if self.tiling.kernel != "hopper":
            return tiles
        return min(tiles, self.machine.multiprocessors // self.tiling.cluster) * self.tiling.cluster
