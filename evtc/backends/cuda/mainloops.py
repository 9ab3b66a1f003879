"""What each kind of kernel adds to a tree: its operands' types and parameters, and its use of shared memory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from evtc.backends.cuda.access import Operand, Side, gather_of, is_promoted, scale_run, side_a, side_b
from evtc.backends.cuda.cpp import TYPES, template
from evtc.backends.cuda.record import Record
from evtc.backends.cuda.tiling import FILLING_WIDTH, STREAM_THREADS, Frame, Tiling, mma_width, round_up
from evtc.ir.stage import Segment

SHARED_LIMITS = {"sm_80": 163 << 10, "sm_87": 163 << 10, "sm_90a": 227 << 10, "sm_100": 227 << 10, "sm_103": 227 << 10}
_LEAST_SHARED = 99 << 10
_MANY_LOADS = 8  # at each point of a stream
WGMMA_TYPES = {
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "TF32",
    torch.int8: "S8",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e5m2: "E5M2",
}
MMA_ATOMS = {
    torch.float16: "SM80_16x8x16_F32F16F16F32_TN",
    torch.bfloat16: "SM80_16x8x16_F32BF16BF16F32_TN",
    torch.float32: "SM80_16x8x8_F32TF32TF32F32_TN",
    torch.int8: "SM80_16x8x32_S32S8S8S32_TN",
}


def shared_limit(arch: str) -> int:
    return SHARED_LIMITS.get(arch, _LEAST_SHARED)


class Stream:
    """No product, and the base of the kernels that have one."""

    header = "stream.cuh"
    threads = STREAM_THREADS
    warps = STREAM_THREADS // 32  # that have scratch
    step_bytes = 0  # of K
    least_stages, good_stages, most_stages = 0, 0, 0
    scratch_unit = 128
    fixed_bytes = 0
    scale_count = 0  # floats that each stage has beside its operands
    resident = 8  # thread blocks on an SM, at most

    def __init__(self, segments: Sequence[Segment], frames: Sequence[Frame], tiling: Tiling, arch: str, tf32: bool):
        self.tiling, self.tf32 = tiling, tf32
        self.limit = shared_limit(arch)
        widest = max(frame.cols * len(segment.b) for segment, frame in zip(segments, frames, strict=True))
        self._lines = tiling.tile_m + widest * tiling.cluster_shape[1]
        self._loads = max(sum(read.strides[-1] != 0 for read in segment.reads) for segment in segments)

    @property
    def stage_bytes(self) -> int:
        return self._lines * self.step_bytes

    def shared_bytes(self, stages: int, scratch: int) -> int:
        return self.fixed_bytes + stages * (self.stage_bytes + 4 * self.scale_count) + self.warps * scratch

    def scratch_beside(self, stages: int) -> int:
        """The most that a warp can have."""
        left = self.limit - self.shared_bytes(stages, 0)
        return left // self.warps // self.scratch_unit * self.scratch_unit

    def stages_beside(self, scratch: int) -> int:
        return max((n for n in range(self.most_stages + 1) if scratch <= self.scratch_beside(n)), default=-1)

    def entry(self, stages: int, scratch: int, persistent: bool) -> str:
        """The function that runs the segments."""
        return template("run_tiles", "Stream", persistent)

    def attributes(self) -> str:
        # Many loads would take an SM's registers for one block. Asked for two, ptxas gives light kernels more.
        return f"__launch_bounds__({self.threads}{', 2' * (self._loads >= _MANY_LOADS)})"

    def operands(self, segment: Segment, frame: Frame, record: Record, listed: bool) -> tuple[list[str], list[str]]:
        """A tree's type aliases and its fields, which this adds to `record`."""
        return [], []


def _product_types(segment: Segment, frame: Frame, a: Side, b: Side) -> list[str]:
    parts, element = len(segment.b), "int" if a.dtype == torch.int8 and not segment.scales else "float"
    rows, cols = int(any(segment.scales[:1])), scale_run(segment, frame.cols)
    return [
        f"static constexpr int kParts = {parts}, kScaledRows = {rows}, kScaledCols = {cols};",
        f"using Product = {template('Accumulator', element, 'F', parts, parts > len(b.operands))};",
    ]


def _scale_count(segment: Segment, frame: Frame) -> int:
    """`Scaling::kCount` in scales.cuh."""
    run = scale_run(segment, frame.cols)
    return frame.rows * any(segment.scales[:1]) + (run and frame.cols * len(segment.b) // run)


def _fields(operand: str, segment: Segment, b: Side, record: Record) -> list[str]:
    """Declares the operands, which `record` has, and adds their depths if they are summed, and their scales."""
    left = ["A::From"] if gather_of(segment.a) else []
    fields = [f"{template('Factors', operand, len(b.operands), *left)} factors[{len(b.summands)}];"]
    if segment.more:
        record.add(f"{len(b.summands)}I", *(each.depth for each in segment.factors))
        fields.append(f"unsigned depths[{len(b.summands)}];")
    if scales := [each for each in segment.scales if each]:
        for at, lines, step in scales:
            record.access(at, len(segment.sizes))
            record.access(replace(lines, strides=(*lines.strides, step)), len(segment.sizes))
        fields.append(f"Scales<F> scales[{len(scales)}];")
    return fields


def _extent_b(segment: Segment, frame: Frame, b: Side) -> int:
    return frame.cols * len(segment.b) // len(b.operands)


class Hopper(Stream):
    header = "hopper.cuh"
    threads, warps = 384, 8
    step_bytes = 128
    least_stages, good_stages, most_stages = 2, 4, 12
    scratch_unit = 1024  # the period of TMA's swizzle
    fixed_bytes = 1024 + 16 * most_stages + 192  # barriers, and the scheduler's ring
    resident = 1

    def __init__(self, segments: Sequence[Segment], frames: Sequence[Frame], tiling: Tiling, arch: str, tf32: bool):
        super().__init__(segments, frames, tiling, arch, tf32)
        self.scale_count = round_up(max(map(_scale_count, segments, frames)), 2)
        self.gathers = bool(gather_of(segments[0].a))
        self.header = "hopper_extended.cuh" if tiling.tile_n == FILLING_WIDTH else self.header

    def entry(self, stages: int, scratch: int, persistent: bool) -> str:
        memory = stages, self.stage_bytes, scratch, self.scale_count, *[True] * self.gathers
        kernel = template("Hopper", self.tiling.pingpong, self.tiling.cluster, *memory)
        return template("run_hopper", kernel)

    def attributes(self) -> str:
        return f"__launch_bounds__({self.threads}, 1) __cluster_dims__({self.tiling.cluster}, 1, 1)"

    def operands(self, segment: Segment, frame: Frame, record: Record, listed: bool) -> tuple[list[str], list[str]]:
        a, b = side_a(segment), side_b(segment)
        assert a.suits_wgmma and b.suits_wgmma
        types = []
        sides = [("A", a, frame.rows, 1), ("B", b, _extent_b(segment, frame, b), self.tiling.cluster)]
        if gather := gather_of(segment.a):
            tile = template("GatheredTile", TYPES[a.dtype], a.k_major, frame.rows, TYPES[gather.indices.dtype])
            types.append(f"using A = {tile};")
            record.gather(gather)
            sides = sides[1:]
        for name, side, extent, sharers in sides:
            types.append(
                f"using {name} = {template('SwizzledTile', TYPES[side.dtype], side.k_major, extent, sharers)};"
            )
        for i in range(len(a.summands)):
            for _, side, extent, sharers in sides:
                for operand in side.summands[i]:
                    self._map(operand, side, extent, sharers, record, listed)
        size, result = a.dtype.itemsize, "S32" if a.dtype == torch.int8 else "F32"
        shape = f"64x{mma_width(frame.cols * len(segment.b), is_promoted(segment))}x{32 // size}"
        mma = f"MMA_{shape}_{result}{WGMMA_TYPES[a.dtype]}{WGMMA_TYPES[b.dtype]}_SS"
        mma += "<A::kMajor, B::kMajor>" if size == 2 else "_TN" if a.dtype == torch.int8 else "_TN<>"
        types.append(f"using Mma = gmma::{mma};")
        return types + _product_types(segment, frame, a, b), _fields("Mapped", segment, b, record)

    def _map(self, operand: Operand, side: Side, extent: int, sharers: int, record: Record, listed: bool) -> None:
        """The boxes are those that `SwizzledTile` asks for. A list has no room for second maps."""
        depth, exact, tail = self.step_bytes // side.dtype.itemsize, False, None
        if side.k_major:
            sizes, stride = (operand.depth, operand.extent), operand.stride
            box = (depth, min(extent // sharers, operand.extent))
            if not operand.ragged_axis:
                tail = None if listed else operand.extent % box[1]
                exact = not listed or operand.extent % box[1] == 0
        else:
            sizes, stride = (operand.extent, operand.depth), operand.k_stride
            box = (32 if extent % 64 else 64, depth // sharers)
        tf32, clipped = side.dtype == torch.float32, operand.ragged_axis == "depth"
        record.tensor_map(operand.access, operand.batch, sizes, stride, box, 1, tf32, clipped, exact, tail)


def _line_kind(side: Side) -> str:
    lengths = ((first.depth if side.k_major else first.extent) * side.dtype.itemsize for first, *_ in side.summands)
    return "Lines::kAny" if not side.wide else "Lines::kRagged" if any(n % 16 for n in lengths) else "Lines::kWhole"


class Portable(Stream):
    header = "portable.cuh"
    least_stages, good_stages, most_stages = 2, 3, 4

    def __init__(self, segments: Sequence[Segment], frames: Sequence[Frame], tiling: Tiling, arch: str, tf32: bool):
        super().__init__(segments, frames, tiling, arch, tf32)
        self.dtype = side_a(segments[0]).dtype
        self.threads, self.warps, self.resident = 128 * tiling.cluster, 4 * tiling.cluster, 2 // tiling.cluster
        # Eight warps on an SM, if they fit, and then the longer step. A thread block costs 1 KiB more than it asks for.
        whole, share = self.limit, (self.limit + 1024) // self.resident - 1024
        for choice in ((share, 128), (share, 64), (whole, 64)):
            self.limit, self.step_bytes = choice
            if self.scratch_beside(self.good_stages) >= 2048:
                break

    def entry(self, stages: int, scratch: int, persistent: bool) -> str:
        if self.dtype == torch.float32 and not self.tf32:
            multiplier = "FloatUnits"
        else:
            multiplier = f"TensorCores<cute::{MMA_ATOMS[self.dtype]}>" if self.dtype in MMA_ATOMS else "WidenedFp8"
        return template(
            "run_tiles", template("Portable", multiplier, self.tiling.cluster, stages, self.stage_bytes), persistent
        )

    def attributes(self) -> str:
        return f"__launch_bounds__({self.threads}, {self.resident})"

    def operands(self, segment: Segment, frame: Frame, record: Record, listed: bool) -> tuple[list[str], list[str]]:
        a, b = side_a(segment), side_b(segment)
        types = []
        for name, side, extent, threads in (
            ("A", a, frame.rows, self.threads),
            ("B", b, _extent_b(segment, frame, b), 128),
        ):
            depth = self.step_bytes // side.dtype.itemsize
            tile = template("OperandTile", TYPES[side.dtype], side.k_major, _line_kind(side), extent, depth, threads)
            types.append(f"using {name} = {tile};")
        for left, right in zip(a.summands, b.summands, strict=True):
            for operand in (*left, *right):
                record.access(operand.access, len(segment.sizes))
        return types + _product_types(segment, frame, a, b), _fields("F::Access", segment, b, record)


MAINLOOPS: dict[str, type[Stream]] = {"stream": Stream, "hopper": Hopper, "portable": Portable}
