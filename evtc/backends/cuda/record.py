"""A kernel's one parameter: a struct whose constant fields are filled here, and whose others a launch fills."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from evtc.backends.cuda.access import dtype_of
from evtc.backends.cuda.cpp import held_type
from evtc.errors import EpilogueError
from evtc.ir.node import Node, compute_dtype
from evtc.ir.stage import Access, Buffer, Gather, Groups, Segment

MAP_BYTES = 128
MAX_BYTES = 32704  # within CUDA's limit on a kernel's parameters
_ACCESS_BYTES = 56  # at least; a tensor map takes more
_CLIPPED, _EXACT, _HAS_TAIL = 8, 16, 32


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise EpilogueError("the function reads or returns too many values for one kernel", advice="Split it in two.")


def check_accesses(segment: Segment) -> None:
    """Refuses, before any work on it, what `check_size` would. Two accesses may become one of pairs."""
    in_memory = [read for read in segment.reads if read.buffer is not None and not read.buffer.on_host]
    check_size((len(in_memory) + len(segment.writes)) // 2 * _ACCESS_BYTES)


@dataclass(frozen=True)
class Pointer:
    position: int
    buffer: Buffer
    offset: int  # bytes


@dataclass(frozen=True)
class TensorMap:
    """Sizes and box go from the innermost axis out; strides, in bytes, start at the second."""

    at: Pointer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    itemsize: int
    round_to_tf32: bool
    # The lines of a second map's box. 0 only keeps its place, so that no size is another kernel.
    tail: int | None = None


@dataclass(frozen=True)
class Scalar:
    position: int
    source: Node | Buffer  # a host node, or a 0-dim tensor on the host
    dtype: torch.dtype  # a compute dtype


@dataclass
class Record:
    """The layouts are those of `Problem` and `Access` in tile.cuh, and of `Offsets`, `Mapped` and `Gathered`."""

    size: int = 0
    tiles: int = 0  # the most that the launch has, where a cluster's count as one
    constants: list[tuple[int, str, Sequence[int]]] = field(default_factory=list)  # each's position, format and values
    pointers: list[Pointer] = field(default_factory=list)
    maps: list[TensorMap] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)

    def packed(self) -> bytearray:
        """With the constants filled in. They are packed last, since a template's are not yet numbers."""
        data = bytearray(self.size)
        for position, layout, values in self.constants:
            struct.pack_into(layout, data, position, *values)
        return data

    def add(self, layout: str, *values: int) -> None:
        """Constant fields, as `struct` describes them."""
        self.constants.append((self.size, layout, values))
        self.size += struct.calcsize(layout)

    def align(self, to: int) -> int:
        self.size += -self.size % to
        return self.size

    def extend(self, other: "Record") -> None:
        start = self.align(64)
        self.size += other.size
        self.constants += [(position + start, layout, values) for position, layout, values in other.constants]
        self.pointers += [replace(pointer, position=pointer.position + start) for pointer in other.pointers]
        self.maps += [replace(each, at=replace(each.at, position=each.at.position + start)) for each in other.maps]
        self.scalars += [replace(scalar, position=scalar.position + start) for scalar in other.scalars]

    def problem(self, facts: Sequence[int], groups: Groups | None) -> str:
        self.add(f"{len(facts)}I", *facts)
        if groups is not None:
            offs, itemsize = groups.offs, groups.offs.dtype.itemsize
            self.pointers.append(Pointer(self.align(8), offs, 0))
            self.add("2q3i4x", 0, offs.strides[0] * itemsize, offs.shape[0], groups.total, itemsize)
        return "F::Problem"

    def access(self, access: Access, rank: int, packed: int = 1) -> str:
        """`rank` is the segment's. The kernel takes `packed` elements as one. A pointer includes the offset."""
        position = self.align(8)
        if access.buffer is not None:
            self.pointers.append(Pointer(position, access.buffer, access.offset * access.buffer.dtype.itemsize))
        *batch, row, col = (stride // packed for stride in access.strides[:rank])
        step = access.strides[rank] if len(access.strides) > rank else 0
        values = [0, access.offset, row, col, step, access.terms, *(batch or [0])]
        self.add(f"{len(values)}q", *values)
        return "F::Access"

    def seeded_access(self, access: Access, rank: int) -> str:
        """The offset and strides count random numbers; the pointer and the step lead to the seed's two words."""
        assert access.buffer is not None
        self.pointers.append(Pointer(self.align(8), access.buffer, 0))
        return self.access(Access(None, access.offset, (*access.strides, *access.buffer.strides)), rank)

    def gather(self, gather: Gather) -> None:
        (table, index), position = gather, self.align(8)
        self.pointers += Pointer(position, table, 0), Pointer(position + 8, index, 0)
        self.add("3q2i", 0, 0, index.strides[0], table.strides[0] * table.dtype.itemsize, table.shape[0] - 1)

    def tensor_map(
        self,
        access: Access,
        batch: Sequence[int],
        sizes: tuple[int, int],
        stride: int,
        box: tuple[int, int],
        packed: int = 1,
        tf32: bool = False,
        clipped: bool = False,
        exact: bool = False,
        tail: int | None = None,
    ) -> str:
        """`sizes` and `box` are (inner, outer), and `stride` is the outer axis's. For the flags, see tma.cuh."""
        assert access.buffer is not None
        itemsize = dtype_of(access).itemsize
        outer = [(sizes[1], stride), *zip(batch, access.strides, strict=False)]
        outer = [(size, step * itemsize) if size > 1 and step else (1, 16) for size, step in outer]
        flags = sum(1 << axis for axis, (size, _) in enumerate(outer[1:]) if size > 1)
        if clipped:
            outer[1], flags = outer[0], flags | _CLIPPED
        counts, steps = zip(*outer, strict=True)
        at = Pointer(self.align(4), access.buffer, access.offset * itemsize)
        whole_box = (*box, *[1] * len(batch))
        self.maps.append(TensorMap(at, (sizes[0], *counts), steps, whole_box, packed * itemsize, tf32, tail))
        flags |= _EXACT * exact | _HAS_TAIL * bool(tail)
        self.add("2HI", 0, flags, box[0] * box[1] * packed * itemsize)
        return "Mapped"

    def place_maps(self) -> list[str]:
        """Ends a tree's parameters with its tensor maps, and declares them. They would pad any field between."""
        start, fields, self.maps = self.align(64), self.maps, []
        check_size(start + sum(MAP_BYTES * (1 + (each.tail is not None)) for each in fields))
        for each in fields:
            position = self.size
            self.constants.append((each.at.position, "H", (position - each.at.position,)))
            self.maps.append(replace(each, at=replace(each.at, position=position)))
            if each.tail:
                box = (each.box[0], each.tail, *each.box[2:])
                self.maps.append(replace(each, at=replace(each.at, position=position + MAP_BYTES), box=box))
            self.size += MAP_BYTES * (1 + (each.tail is not None))
        return [f"alignas(64) char tensor_maps[{(self.size - start) // MAP_BYTES}][128];"] if fields else []

    def scalar(self, source: Node | Buffer, dtype: torch.dtype) -> str:
        size = compute_dtype(dtype).itemsize
        self.scalars.append(Scalar(self.align(size), source, compute_dtype(dtype)))
        self.size += size
        return held_type(dtype)
