"""Chooses the visitor node for each of a segment's reads, reductions and writes, and shares out the scratch memory.

A scalar, or a value for each row or column, is loaded before the mainloop. A full tensor with aligned rows moves
through a warp's scratch, by TMA or in 16-byte units. One with misaligned rows is prefetched into L2, and stored a row
at a time. Any other takes plain loads and stores.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import alternate, dtype_of, outer_strides, ragged_axis, starts_on
from evtc.backends.cuda.cpp import TYPES, held_type, template
from evtc.backends.cuda.record import Record
from evtc.backends.cuda.tiling import Frame, round_up
from evtc.ir.node import Node
from evtc.ir.stage import Access, PartialReduce, Segment, Store

_FOLDS = {"sum": "Plus", "prod": "Times", "amax": "Greatest", "amin": "Least"}
_REDUCERS = {"logsumexp": ("LogSumExp", 8), "sumexp": ("SumExp", 8), "sumgap": ("SumGap", 12), "m2": ("Deviations", 12),
             "sumexpgap": ("SumExpGap", 12)}  # fmt: skip
_SLOT_POINTS = 16 * 32
_LOAD_BARRIERS = 16


@dataclass(eq=False)
class Visitor:
    """One node of the tree. It gives or takes one value, or two that are neighbours in memory."""

    type: str
    hint: str
    values: tuple[Node, ...]
    parameter: Callable[[Record], str] | None = None  # adds its field to the record, and gives the field's type
    dtype: torch.dtype | None = None  # a store's
    uniform: bool = False  # it gives one value for the whole fragment


@dataclass
class Visitors:
    sources: list[Visitor] = field(default_factory=list)
    lookups: dict[Node, Visitor] = field(default_factory=dict)  # these give one point at a time
    reductions: dict[Node, Visitor] = field(default_factory=dict)
    sinks: list[Visitor] = field(default_factory=list)
    sent: list[Visitor] = field(default_factory=list)  # the sinks that `send_fragments` finishes
    scratch: int = 0  # bytes for each warp
    staged: int = 0  # how many tensors move asynchronously
    barriers: int = 0  # that each warp's loads wait on

    def reserve(self, size: int, alignment: int = 128) -> int:
        offset = round_up(self.scratch, alignment)
        self.scratch = round_up(offset + size, 128)
        return offset


@dataclass(frozen=True)
class Accessed:
    """An access, in pairs of elements where it has two values."""

    access: Access
    values: tuple[Node, ...]

    @property
    def itemsize(self) -> int:
        return dtype_of(self.access).itemsize * len(self.values)

    @property
    def type(self) -> str:
        element = TYPES[dtype_of(self.access)]
        return element if len(self.values) == 1 else f"Pair<{element}>"

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride // len(self.values) for stride in self.access.strides)


class Chooser:
    """A warp may use `budget` bytes to stage tensors: `depth` fragments of each load, and `copies` of each store.

    With `lean`, one of several stores goes straight from registers, if it is of 32 bits and so fills whole sectors.
    """

    def __init__(
        self, segment: Segment, frame: Frame, kernel: str, budget: int, depth: int, copies: int, lean: bool = False
    ) -> None:
        self.segment, self.frame, self.kernel, self.budget, self.lean = segment, frame, kernel, budget, lean
        self.depth = min(depth, frame.blocks * frame.chunks)
        self.copies, self.rank = copies, len(segment.sizes)
        self.chosen = Visitors()

    def choose(self) -> Visitors:
        segment, chosen = self.segment, self.chosen
        nodes = list(analysis.body(segment))
        self._stores([(write.to, write.value) for write in segment.writes if isinstance(write, Store)])
        chosen.sinks += map(self._partial, analysis.partials(segment))
        if fault := analysis.fault(segment):
            chosen.sinks.append(Visitor(template("Assert", "F", self.kernel == "stream"), "check", (fault,)))
        chosen.reductions = {node: self._row_reduction(node) for node in nodes if node.op == "row_reduce"}
        chosen.sources += [self._coordinates(node) for node in nodes if node.op in ("index", "uniform", "bound")]
        loads = [(segment.reads[node.attrs[0]], node) for node in nodes if node.op == "load"]
        self._loads([(access, node) for access, node in loads if access.buffer and not access.buffer.on_host])
        chosen.lookups = {node: self._lookup(node) for node in nodes if node.op == "lookup"}
        return chosen

    # Tensors

    def _paired(self, accesses: list[tuple[Access, Node]]) -> Iterator[Accessed]:
        """Accesses of stride 2 that fill each other's gaps become one access of pairs."""
        waiting = sorted(enumerate(accesses), key=lambda item: item[1][0].offset)
        evens: dict[Access, tuple[int, Node]] = {}
        found: dict[int, Accessed] = {}
        for position, (access, value) in waiting:
            before = Access(access.buffer, access.offset - 1, access.strides)
            if before in evens and alternate(before, access, self.rank - 1):
                first, other = evens.pop(before)
                found[first] = Accessed(before, (other, value))
                continue
            found[position] = Accessed(access, (value,))
            if (
                access.strides[self.rank - 1] == 2
                and dtype_of(access).itemsize < 8
                and starts_on(access, access.strides, 2)
            ):
                evens[access] = position, value
        return (found[position] for position in sorted(found))

    def _is_wide(self, tensor: Accessed, width: int) -> bool:
        """Whether runs of `width` contiguous points are aligned."""
        access = tensor.access
        unit = min(width * tensor.itemsize, 16) // dtype_of(access).itemsize
        strides = [*outer_strides(access, self.segment.sizes), *access.strides[self.rank :]]
        return tensor.strides[self.rank - 1] == 1 and starts_on(access, strides, unit)

    def _has_whole_units(self, tensor: Accessed) -> bool:
        """Whether each row is a whole number of aligned units of 16 bytes."""
        return self._is_wide(tensor, 16 // tensor.itemsize) and self.segment.sizes[-1] * tensor.itemsize % 16 == 0

    def _has_room(self, size: int, alignment: int) -> bool:
        return round_up(self.chosen.scratch, alignment) + size <= self.budget

    def _width(self, tensor: Accessed) -> int:
        run = self.frame.run
        return run if self.segment.sizes[-1] % run == 0 and self._is_wide(tensor, run) else 1

    def _can_stage(self, tensor: Accessed) -> bool:
        return self.kernel != "stream" and tensor.itemsize <= 4 and tensor.strides[self.rank - 1] == 1

    def _visitor(self, tensor: Accessed, name: str, *arguments: object) -> Visitor:
        assert tensor.access.buffer is not None

        def parameter(record: Record) -> str:
            return record.access(tensor.access, self.rank, len(tensor.values))

        kind = template(name, "F", tensor.type, *arguments)
        return Visitor(kind, tensor.access.buffer.name, tensor.values, parameter, dtype_of(tensor.access))

    def _loads(self, loads: list[tuple[Access, Node]]) -> None:
        tensors = list(self._paired(loads))
        earlier = set(analysis.pass_nodes([node.args[0] for node in self.chosen.reductions]))
        staged: dict[Accessed, int] = {}
        for tensor in tensors:
            slot = _SLOT_POINTS * tensor.itemsize
            period = slot // 2 if self.kernel == "hopper" else 128  # of TMA's swizzle, which goes by the address
            if (
                self._can_stage(tensor)
                and tensor.strides[self.rank - 2]
                and self._has_whole_units(tensor)
                and (self.kernel != "hopper" or self._has_map(tensor))
                and earlier.isdisjoint(tensor.values)
                and not analysis.writes_only_rows(self.segment)
                and self._has_room(self.depth * slot, period)
                and self.depth * (len(staged) + 1) <= _LOAD_BARRIERS
            ):
                staged[tensor] = self.chosen.reserve(self.depth * slot, period)
        for tensor, offset in staged.items():
            if self.kernel == "hopper":
                is_late = self.depth > 2 and bool(self.chosen.sent)
                is_ahead = is_late and len(staged) == 1 and tensor.itemsize <= 2  # it takes registers
                ring = offset, self.depth, self.chosen.barriers, is_late, is_ahead
                self.chosen.barriers += self.depth
                visitor = self._mapped_visitor(tensor, False, "TmaLoad", *ring)
            else:
                visitor = self._visitor(tensor, "StagedLoad", offset, self.depth, len(staged))
            self.chosen.sources.append(visitor)
        self.chosen.sources += [self._unstaged_load(tensor) for tensor in tensors if tensor not in staged]
        self.chosen.staged += len(staged)

    def _unstaged_load(self, tensor: Accessed) -> Visitor:
        row, col = tensor.strides[self.rank - 2 : self.rank]
        mma = self.kernel != "stream"
        if tensor.access.terms:
            reading = "kSummed"
        elif col == 0:
            visitor = self._visitor(tensor, "RowLoad" if row else "ScalarLoad")
            visitor.uniform = not row
            return visitor
        elif row == 0 and mma:
            return self._visitor(tensor, "ColumnLoad")
        else:
            reading = "kColumns" if row == 0 else "kPrefetched" if mma and col == 1 else "kPlain"
        return self._visitor(tensor, "DirectLoad", self._width(tensor), f"Reading::{reading}")

    def _lookup(self, node: Node) -> Visitor:
        number, unit = node.attrs
        tensor, is_by_row = Accessed(self.segment.reads[number], (node,)), analysis.is_by_row(self.segment, node)
        is_run = unit % self.frame.run == 0 and analysis.is_by_row(self.segment, node.args[0])
        return self._visitor(tensor, "Lookup", self._width(tensor) if is_run else 1, is_by_row)

    def _stores(self, stores: list[tuple[Access, Node]]) -> None:
        tensors = list(self._paired(stores))
        staged = [tensor for tensor in tensors if self._can_stage(tensor)]
        wide = [tensor for tensor in staged if self._has_whole_units(tensor)]
        of_32_bits = [tensor for tensor in wide if dtype_of(tensor.access).itemsize == 4]
        if self.lean and len(wide) > 1 and of_32_bits:
            staged.remove(of_32_bits[-1])
            wide.remove(of_32_bits[-1])
        mapped: dict[Accessed, int] = {}
        for tensor in wide:
            slot = _SLOT_POINTS * tensor.itemsize
            if self.kernel == "hopper" and self._has_map(tensor) and self._has_room(self.copies * slot, slot // 2):
                mapped[tensor] = self.chosen.reserve(self.copies * slot, slot // 2)
        slot = self.chosen.reserve(_SLOT_POINTS * max((t.itemsize for t in staged if t not in mapped), default=0))
        self.chosen.staged += len(mapped)
        for tensor in tensors:
            if tensor in mapped:
                ragged = ragged_axis(self.segment) == "rows"
                visitor = self._mapped_visitor(tensor, ragged, "TmaStore", mapped[tensor], self.copies)
                self.chosen.sent.append(visitor)
            elif tensor in staged:
                visitor = self._visitor(tensor, "StagedStore", slot, tensor in wide)
            elif self._has_whole_columns(tensor):
                visitor = self._visitor(tensor, "TransposedStore", self.chosen.reserve(_SLOT_POINTS * tensor.itemsize))
            elif tensor.strides[-1] == 0:
                visitor = self._visitor(tensor, "RowStore")
            else:
                visitor = self._visitor(tensor, "DirectStore", self._width(tensor))
            self.chosen.sinks.append(visitor)

    def _has_whole_columns(self, tensor: Accessed) -> bool:
        """Whether a product's 16-bit result lies transposed, each column in a whole number of aligned units."""
        *batch, row, col = tensor.access.strides
        is_plain = self.kernel == "hopper" and not self.segment.groups and dtype_of(tensor.access).itemsize == 2
        if not is_plain or row != 1 or not col or len(tensor.values) > 1 or self.segment.sizes[-2] % 8:
            return False
        return starts_on(tensor.access, (*batch, col), 8) and self._has_room(_SLOT_POINTS * 2, 128)

    def _has_map(self, tensor: Accessed) -> bool:
        steps_down = tensor.strides[self.rank - 2] != 0 or self.segment.sizes[-2] == 1
        return steps_down and all(0 <= stride < 2**36 for stride in outer_strides(tensor.access, self.segment.sizes))

    def _mapped_visitor(self, tensor: Accessed, also_plain: bool, name: str, *arguments: object) -> Visitor:
        *batch, rows, cols = self.segment.sizes

        def parameter(record: Record) -> str:
            row, packed = tensor.access.strides[-2], len(tensor.values)
            record.align(8 if also_plain else 4)
            kind = record.tensor_map(tensor.access, batch, (cols, rows), row, (32, 16), packed)
            if also_plain:
                record.access(tensor.access, self.rank, packed)
            return "MappedAndPlain<F>" if also_plain else kind

        visitor = self._visitor(tensor, name, *arguments)
        visitor.parameter = parameter
        return visitor

    # Indices and reductions

    def _coordinates(self, node: Node) -> Visitor:
        if node.op == "bound":
            return Visitor(template("Bound", "F", bool(node.attrs[0])), "bound", (node,), uniform=True)
        access, sizes = self.segment.reads[node.attrs[0]], self.segment.sizes
        if node.op == "index":
            reach = abs(access.offset) + sum(abs(s) * n for s, n in zip(access.strides, sizes, strict=True))
            steps = [step if step in (0, 1) else -1 for step in access.strides[self.rank - 2 : self.rank]]
            kind = template("Index", "F", "int" if reach < 2**31 else "int64_t", *steps)
            return Visitor(kind, "index", (node,), lambda record: record.access(access, self.rank))
        most = 16 if (self.frame.lanes, self.frame.run) == (4, 2) else min(self.frame.run, 2)
        aligned = math.gcd(access.offset, *outer_strides(access, sizes), most) if access.strides[-1] == 1 else 1
        kind = template("Uniform", "F", node.attrs[1], aligned if aligned == 16 else min(aligned, 2))
        return Visitor(kind, "random", (node,), lambda record: record.seeded_access(access, self.rank))

    def _reducer(self, kind: str, value: Node) -> tuple[str, int]:
        """Its type, and at least its size."""
        if kind in _REDUCERS:
            return _REDUCERS[kind]
        return template("Fold", held_type(value.dtype), _FOLDS[kind]), max(value.dtype.itemsize, 4)

    def _row_scratch(self, size: int) -> int:
        return self.chosen.reserve(2 * self.frame.blocks * size) if self.frame.lanes > 32 else 0

    def _row_reduction(self, node: Node) -> Visitor:
        reducer, size = self._reducer(node.attrs[0], node.args[0])
        return Visitor(template("RowReduce", "F", reducer, self._row_scratch(size)), node.attrs[0], node.args)

    def _partial(self, write: PartialReduce) -> Visitor:
        reducer, size = self._reducer(write.kind, write.value)
        if not write.over_rows:
            name, offset = "RowPartial", self._row_scratch(size)
        elif write.over_cols:
            name, offset = "TilePartial", self.chosen.reserve(size)
        elif self.kernel == "stream" and analysis.takes_whole_rows(self.segment):
            name, offset = "ChunkPartial", self.chosen.reserve(2 * size * 8 * self.frame.lanes)
        else:
            name, offset = "ColumnPartial", self.chosen.reserve(size * self.frame.cols)

        def parameter(record: Record) -> str:
            kinds = [record.access(access, self.rank) for access in write.to]
            return f"{kinds[0]}[{len(kinds)}]"

        kind = template(name, "F", reducer, offset, TYPES[dtype_of(write.to[0])])
        return Visitor(kind, write.kind, (write.value,), parameter)
