"""A stage becomes one kernel's source, and the record and sizes that launch it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import ragged_axis, side_a
from evtc.backends.cuda.cost import MAX_UNROLLED, outlasts_mainloop
from evtc.backends.cuda.cpp import indent, template, word
from evtc.backends.cuda.machine import Machine
from evtc.backends.cuda.mainloops import MAINLOOPS, Stream
from evtc.backends.cuda.nodes import Chooser, Visitors
from evtc.backends.cuda.record import MAX_BYTES, Record, check_size
from evtc.backends.cuda.tiling import Frame, Tiling, ceil_div, cluster_count, frame_of, round_up, tile_grid
from evtc.backends.cuda.tree import TreeWriter
from evtc.errors import EpilogueError, OperandError
from evtc.ir.node import Node
from evtc.ir.stage import Segment, Store
from evtc.ir.variables import minimum

_RECORD_SIZES = (4032, MAX_BYTES)  # of a list of segments
_FIXED_WAVES = 2  # a cluster takes its second tile as it starts its first
_MAX_STRAIGHT = 4300  # instructions: up to here, cache misses cost Hopper less than a loop's moves of registers
_BAND_ROWS = 2048
_STREAMING_BYTES = 8  # a point: an epilogue that moves more pushes operands out of L2, so its bands are half as high
_SHARED_UNIT = 8192  # bytes
_AMPLE_STAGES = 5
_AMPLE_BYTES = 160 << 10  # of stages, where the epilogue is what a tile waits for


@dataclass(frozen=True)
class Generated:
    """Segments that are too many for one record take several launches, each a record and its thread blocks."""

    name: str
    source: str
    launches: tuple[tuple[Record, int], ...]
    threads: int
    shared_bytes: int
    cluster: int = 0  # if it has a tile scheduler: its thread blocks, of which any number of clusters will do

    def takes_counter(self, record: Record, blocks: int) -> bool:
        """Whether a launch is long enough for its tiles to be handed out as blocks become free."""
        return record.tiles * self.cluster > _FIXED_WAVES * blocks


def helper_kernel(
    header: str, function: str, kind: str, record: Record, blocks: int, threads: int, shared: int = 0
) -> Generated:
    """One with no tree, which calls a header's function on a record of type `kind`."""
    # A kernel is loaded once, with room for its first launch, so each amount needs a source of its own.
    shared = round_up(shared, _SHARED_UNIT)
    lines = [f'#include "{header}"', "using namespace evtc;", "", f"using Record = {kind};"]
    lines += [f"static_assert(sizeof(Record) == {record.align(8)});", f"constexpr int kSharedBytes = {shared};", ""]
    lines.append(f'extern "C" __global__ void __launch_bounds__({threads})')
    entry, source = with_entry(lines, f"{function}(record)", function.partition("<")[0], "helper")
    return Generated(entry, source, ((record, blocks),), threads, shared)


def with_entry(lines: Sequence[str], call: str, name: str, kind: str) -> tuple[str, str]:
    """A kernel's name, which no other source gets, and its source. `lines` end just before that name."""
    parameters = "__grid_constant__ const Record record" + ", unsigned counter" * kind.endswith("hopper")
    digest = hashlib.sha256("\n".join([*lines, f"  {call};"]).encode()).hexdigest()[:8]
    entry = f"evtc_{word(name, 'epilogue')}_{kind}_{digest}"
    return entry, "\n".join([*lines, f"{entry}({parameters}) {{", f"  {call};", "}", ""])


def _lies_within_rows(segment: Segment) -> bool:
    """Whether the last batch axis is stored so, as heads are. Its tiles then run together, for memory's sake."""
    stores = [write.to.strides for write in segment.writes if isinstance(write, Store) and write.to.strides[-1]]
    return bool(stores) and all(abs(strides[-3]) < abs(strides[-2]) for strides in stores)


@dataclass(frozen=True)
class _Written:
    """One segment."""

    tree: str
    params: Record
    clusters: int


class KernelWriter:
    """With `listed`, segments whose trees are the same text share one, and their number is not part of the source."""

    def __init__(
        self,
        segments: Sequence[Segment],
        exact: Sequence[frozenset[Node]],
        tiling: Tiling,
        machine: Machine,
        listed: bool,
    ) -> None:
        self.listed = listed
        self.persistent = tiling.kernel == "hopper" or listed or any(segment.groups for segment in segments)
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
        """Stage as many tensors as fit beside a good pipeline, and as deeply as costs it nothing that it needs.

        An epilogue that waits for memory, such as Adam's, gains nothing from more loads in flight: it shares L2 with
        the operands. Prefetching into L2 is 15% slower, and trading stages for deeper loads 9% slower.
        """
        mainloop, kernel = self.mainloop, self.tiling.kernel
        budget = mainloop.scratch_beside(self.tiling.stages or mainloop.good_stages)
        pairs = list(zip(self.segments, self.frames, strict=True))
        ample = _AMPLE_STAGES
        if kernel == "hopper" and any(map(outlasts_mainloop, self.segments, self.exact)):
            ample = min(ample, ceil_div(_AMPLE_BYTES, mainloop.stage_bytes))

        def choose(depth: int, copies: int, lean: bool = False) -> list[Visitors]:
            return [Chooser(segment, frame, kernel, budget, depth, copies, lean).choose() for segment, frame in pairs]

        def merit(visitors: list[Visitors]) -> tuple[int, int]:
            stages = mainloop.stages_beside(self._scratch(visitors))
            return sum(chosen.staged for chosen in visitors), min(stages, self.tiling.stages or ample)

        least = choose(1, 1)
        if kernel == "hopper" and merit(least)[1] < ample:
            lean = choose(1, 1, lean=True)
            if merit(lean)[1] > merit(least)[1]:  # a stage of the pipeline is worth more than a store by TMA
                return lean
        deeper = (choose(*depths) for depths in ((4, 2), (2, 2), (2, 1)) if merit(least)[0])
        return next((visitors for visitors in deeper if merit(visitors) >= merit(least)), least)

    def write(self, name: str) -> Generated:
        if not self.fits:
            raise EpilogueError(
                "the function has more reductions over rows than shared memory can hold",
                advice="Return fewer of them from one call.",
            )
        mainloop = self.mainloop
        written = [self._tree(number) for number in range(len(self.segments))]
        trees = sorted({each.tree for each in written}) if self.listed else [each.tree for each in written]
        launches = self._list(written, trees) if self.listed else [self._join(written)]
        size = launches[0][0].size
        for record, _ in launches:
            check_size(record.size)

        lines = [f'#include "{mainloop.header}"', "using namespace evtc;", ""]
        lines += [f"struct Tree{number} {{\n{tree}\n}};\n" for number, tree in enumerate(trees)]
        fields = [f"{'Many' if self.listed else 'One'}<Tree{number}> tree{number};" for number in range(len(trees))]
        fields += [f"char lists[{size - 8 * len(trees)}];"] * self.listed
        lines += ["struct alignas(64) Record {", *indent(fields), "};", f"static_assert(sizeof(Record) == {size});", ""]
        lines.append(f'extern "C" __global__ void {mainloop.attributes()}')
        run = mainloop.entry(self.stages, self.scratch, self.persistent)
        arguments = ["counter"] * (self.tiling.kernel == "hopper") + [f"record.tree{n}" for n in range(len(trees))]
        entry, source = with_entry(lines, f"{run}({', '.join(arguments)})", name, self.tiling.kernel)
        shared = mainloop.shared_bytes(self.stages, self.scratch)
        cluster = self.tiling.cluster if self.tiling.kernel == "hopper" else 0
        return Generated(entry, source, tuple(launches), mainloop.threads, shared, cluster)

    def _join(self, written: Sequence[_Written], header: Sequence[int] = ()) -> tuple[Record, int]:
        record = Record()
        record.add(f"{len(header)}i", *header)
        for each in written:
            record.extend(each.params)
        clusters, high = sum(each.clusters for each in written), self.tiling.cluster_shape[0]
        if clusters >= 2**31:
            raise OperandError("the batch is more than one launch can take", advice="Split it.")
        record.tiles = clusters
        resident = self.machine.multiprocessors * self.mainloop.resident // high
        return record, high * (minimum(clusters, resident) if self.persistent else clusters)

    def _list(self, written: Sequence[_Written], trees: Sequence[str]) -> list[tuple[Record, int]]:
        """A record starts with each tree's `Many`."""
        start = round_up(8 * len(trees), 64)
        batches: list[list[_Written]] = []
        used = _RECORD_SIZES[-1]
        for each in written:
            if used + each.params.size > _RECORD_SIZES[-1]:
                batches.append([])
                used = start
            batches[-1].append(each)
            used += each.params.size
        size = _RECORD_SIZES[0] if len(batches) == 1 and used <= _RECORD_SIZES[0] else _RECORD_SIZES[-1]
        launches = []
        for batch in batches:
            lists = [[each for each in batch if each.tree == tree] for tree in trees]
            header: list[int] = []
            position = start
            for items in lists:
                header += position - 4 * len(header), len(items)
                position += sum(each.params.size for each in items)
            record, blocks = self._join([each for items in lists for each in items], header)
            record.size = max(size, record.size)
            launches.append((record, blocks))
        return launches

    def _tree(self, number: int) -> _Written:
        segment, frame, exact = self.segments[number], self.frames[number], self.exact[number]
        if analysis.partials(segment):
            assert segment.tile == frame.tile(segment), "partial results were laid out for another tile"
        geometry = [
            frame.threads,
            frame.lanes,
            frame.run,
            frame.blocks,
            frame.chunks,
            len(segment.sizes) - 2,
            self.scratch,
        ]
        span: list[object] = [f"Span::k{segment.groups.axis.title()}"] if segment.groups else []
        span = ["Span::kDense", frame.trim] if frame.trim else span
        record = Record()
        problem = record.problem(self._problem(segment, frame), segment.groups)
        types, fields = self.mainloop.operands(segment, frame, record, self.listed)
        writer = TreeWriter(segment, self.visitors[number], exact, record)
        tree = writer.write(self._unroll(segment, frame, exact))
        maps, is_hopper = record.place_maps(), self.tiling.kernel == "hopper"
        lines = [
            f"using F = {template('Frame', *geometry, *span)};",
            *types,
            *[f"static constexpr int kLoadBarriers = {self.visitors[number].barriers};"] * is_hopper,
            "struct alignas(64) Params {",
            *indent([f"{problem} problem;", *fields, *writer.fields, *maps]),
            "};",
            f"static_assert(sizeof(Params) == {record.size});",
            "",
            "Params const& params;",
            *tree,
        ]
        return _Written("\n".join(indent(lines)), record, cluster_count(segment, frame, self.tiling))

    def _unroll(self, segment: Segment, frame: Frame, exact: frozenset[Node]) -> int:
        """The whole tile if its code is short enough. Else a few fragments: more only take registers."""
        if segment.a is None:
            return 1
        instructions, fragments = 16 * max(analysis.weight(segment, exact), 1), frame.blocks * frame.chunks
        is_hopper = self.tiling.kernel == "hopper"
        longest = _MAX_STRAIGHT if is_hopper and not analysis.guessed_nodes(segment, exact) else MAX_UNROLLED
        few = min(MAX_UNROLLED // instructions, 4 if is_hopper and analysis.bytes_moved(segment) <= 4 else 2)
        most = self.tiling.unroll or (fragments if fragments * instructions <= longest else few)
        counts = (chunks * frame.blocks for chunks in range(1, frame.chunks + 1) if frame.chunks % chunks == 0)
        return max((count for count in counts if count <= most), default=1)

    def _problem(self, segment: Segment, frame: Frame) -> list[int]:
        """The fields of `Sizes` in tile.cuh."""
        *batch, rows, cols = segment.sizes
        down, across = tile_grid(segment, frame, self.tiling)
        inner = batch[1:] if segment.groups else batch
        tiles = math.prod(inner) * across * (1 if ragged_axis(segment) in ("rows", "rest") else down)
        fold, band = 1, 1
        if segment.a is None and inner and _lies_within_rows(segment):
            fold = inner[-1]
        if segment.a is not None:
            fold = inner[-1] if inner and segment.a.strides[-4] == 0 and segment.b[0].strides[-4] else 1
            height = _BAND_ROWS // (2 if analysis.bytes_moved(segment) > _STREAMING_BYTES else 1)
            band = self.tiling.band or height // (frame.rows * self.tiling.cluster_shape[0])
        depth = segment.depth
        if segment.more:  # each product takes whole steps
            step = self.mainloop.step_bytes // side_a(segment).dtype.itemsize
            depth = sum(round_up(each.depth, step) for each in segment.factors)
        sizes = [rows, cols, depth, segment.split_depth]
        return [*sizes, min(tiles, 2**31), down, across, minimum(band, down), fold, *batch]
