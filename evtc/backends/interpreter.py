"""Runs a program with torch ops, on any device, holding and rounding values as kernels do."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from evtc.ir import philox
from evtc.ir.accesses import with_accesses
from evtc.ir.host import reciprocal
from evtc.ir.node import Node, compute_dtype, walk
from evtc.ir.numbers import evaluator
from evtc.ir.primitives import PRIMITIVES, FaultError
from evtc.ir.products import BLOCK
from evtc.ir.stage import Access, Buffer, PartialReduce, Program, Scales, Segment, Store


@dataclass(frozen=True)
class InterpreterTarget:
    """Small odd tiles and a short row, so that small problems take the paths that large ones take on a GPU."""

    max_parts: int = 4
    max_segments: int = 4
    tile: tuple[int, int] = (13, 29)
    row: int = 128

    def row_limit(self, parts: int) -> int:
        return self.row // parts if parts else 2**63

    def schedule(self, segments: Sequence[Segment]) -> tuple[Any, list[tuple[int, int]]]:
        return None, [self.tile] * len(segments)


TARGET = InterpreterTarget()


def run(program: Program, tensors: Sequence[torch.Tensor], numbers: Mapping[str, Any]) -> None:
    """Fill the outputs. `tensors` has one tensor for each of `program.buffers`."""
    if not program.stages:
        return
    device, scalars = tensors[-1].device, _scalars(program, numbers)
    with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
        memory = {buffer: tensor.detach().to(device) for buffer, tensor in zip(program.buffers, tensors, strict=True)}
        memory.update((buffer, _temporary(buffer, device)) for buffer in program.temporaries)
        for stage in program.stages:
            for segment in stage.segments:
                operands = (access.buffer for access in (segment.a, *segment.b) if access and access.buffer)
                memory.update({x: _gathered(x, memory) for x in operands if x.gather and x not in memory})
                for each, bounds in _by_group(segment, memory):
                    _Loop(each, memory, scalars, device, bounds).run()


def view_of(tensor: torch.Tensor, access: Access, sizes: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    """The elements of an access, and the axes along which they are reversed, since torch has no negative stride."""
    backwards = [axis for axis, stride in enumerate(access.strides) if stride < 0]
    first = access.offset + sum(access.strides[axis] * (sizes[axis] - 1) for axis in backwards)
    strides = [abs(stride) for stride in access.strides]
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + first), backwards


def _scalars(program: Program, numbers: Mapping[str, Any]) -> dict[Node, Any]:
    """The numbers that tensors are made from. Working them out may raise, and then nothing has been written."""
    values = [write.value for stage in program.stages for segment in stage.segments for write in segment.writes]
    hosts = [node.args[0] for node in walk(values) if node.op == "scalar"]
    return dict(zip(hosts, evaluator(hosts)(numbers), strict=True))


def _by_group(segment: Segment, memory: Mapping[Any, torch.Tensor]) -> Iterator[tuple[Segment, tuple[int, int]]]:
    """A plain segment for each group that has points or results, with the group's bounds."""
    groups = segment.groups
    if groups is None:
        yield segment, (0, 0)
        return
    edges = [0]
    for end in memory[groups.offs].tolist():
        edges.append(min(max(end, edges[-1]), groups.total))
    spans = [(edges[-1], groups.total)] if groups.axis == "rest" else pairwise(edges)
    rank = len(segment.sizes)
    axis = {"rows": rank - 2, "rest": rank - 2, "cols": rank - 1, "depth": rank, "none": None}[groups.axis]
    for group, (start, end) in enumerate(spans):
        if start < end or axis != rank - 2:
            one = _narrowed(segment, 0, group, 1)
            yield one if axis is None else _narrowed(one, axis, start, end - start), (start, end)


def _narrowed(segment: Segment, axis: int, start: int, length: int) -> Segment:
    """A range of one axis. K comes after the last."""

    def moved(access: Access) -> Access:
        steps = axis < len(access.strides) - bool(access.terms)
        return replace(access, offset=access.offset + start * access.strides[axis]) if steps else access

    *sizes, depth = (length if each == axis else n for each, n in enumerate((*segment.sizes, segment.depth)))
    return replace(with_accesses(segment, moved), sizes=tuple(sizes), depth=depth)


def _temporary(buffer: Buffer, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device=device)
    # A read of what no stage wrote must show.
    return tensor.fill_(torch.nan if buffer.dtype.is_floating_point else 1)


def _gathered(buffer: Buffer, memory: Mapping[Any, torch.Tensor]) -> torch.Tensor:
    assert buffer.gather is not None
    table, index = (memory[x].as_strided(x.shape, x.strides) for x in buffer.gather)
    rows = table.new_empty(len(index), max(buffer.strides))[:, : table.shape[1]]
    return rows.copy_(table[index.long().clamp(0, len(table) - 1)])


class _Loop:
    """One segment. A value is a tensor with the segment's axes, of size 1 along those that it does not vary on."""

    def __init__(
        self,
        segment: Segment,
        memory: Mapping[Any, torch.Tensor],
        scalars: Mapping[Node, Any],
        device: torch.device,
        bounds: tuple[int, int],
    ) -> None:
        self.segment, self.sizes, self.bounds = segment, segment.sizes, bounds
        self.memory, self.scalars, self.device = memory, scalars, device

    def run(self) -> None:
        writes = self.segment.writes
        results: list[tuple[Access, torch.Tensor]] = []
        for write, value in zip(writes, self.evaluate([write.value for write in writes]), strict=True):
            if isinstance(write, Store):
                # The value may be a view of a buffer that another write overwrites.
                cols = self.sizes[-1] if write.to.strides[-1] else 1  # an empty group's row has a result too
                results.append((write.to, value[..., :cols].expand(*self.sizes[:-1], cols).clone()))
            else:
                results += zip(write.to, self.partial_results(write, value.expand(self.sizes)), strict=True)
        for to, value in results:
            if to.strides[-1] == 0:
                value = value[..., :1]
            view, backwards = view_of(self.memory[to.buffer], to, value.shape)
            view.copy_(value.flip(backwards) if backwards else value)

    def evaluate(self, roots: Sequence[Node]) -> list[torch.Tensor]:
        order = [node for node in walk(roots) if not node.is_host]
        values = dict(self.scalars)
        uses = Counter([*roots, *(arg for node in order for arg in node.args)])
        for node in order:
            values[node] = self.compute(node, *(values[arg] for arg in node.args)).to(compute_dtype(node.dtype))
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
        return [values[root] for root in roots]

    def compute(self, node: Node, *args: Any) -> torch.Tensor:
        reads = self.segment.reads
        match node.op:
            case "scalar":
                exact = torch.float64 if node.dtype.is_floating_point or isinstance(args[0], float) else torch.int64
                return torch.full((1,) * len(self.sizes), args[0], dtype=exact, device=self.device)
            case "part":
                scales = self.segment.scales[:1] + self.segment.scales[1 + node.attrs[0] :][:1]
                each = (
                    self.part(a, b[node.attrs[0]], depth, compute_dtype(node.dtype), scales)
                    for a, b, depth in self.segment.factors
                )
                return functools.reduce(torch.add, each)
            case "load":
                access = reads[node.attrs[0]]
                if access.terms:
                    return self.read(access, (*self.sizes, access.terms)).sum(-1)
                return self.read(access, self.sizes)
            case "lookup":
                access = reads[node.attrs[0]]
                assert access.buffer is not None
                elements = self.memory[access.buffer].as_strided((access.buffer.span,), (1,))
                return elements[self.index(access) + args[0]]
            case "bound":
                return torch.full((1,) * len(self.sizes), self.bounds[node.attrs[0]], device=self.device)
            case "index":
                return self.index(reads[node.attrs[0]])
            case "uniform":
                access = reads[node.attrs[0]]
                return philox.uniform(self.memory[access.buffer], self.index(access), node.attrs[1])
            case "row_reduce" if not self.sizes[-1] and node.attrs[0] in ("amax", "amin"):
                return _extreme_of_none(node.attrs[0], args[0])
            case "row_reduce":
                return _REDUCE[node.attrs[0]](args[0].expand(*args[0].shape[:-1], self.sizes[-1]), -1)
            case "convert":
                return args[0]
            case "cast":
                return args[0].to(node.dtype)
            case "mul" if node.args[1].op == "scalar" and node.args[1].attrs and self.device.type == "cpu":
                return args[0] / reciprocal(self.scalars[node.args[1].args[0]])
            case "div" if node.args[1].op == "scalar" and node.dtype == torch.float64:
                return args[0] / self.scalars[node.args[1].args[0]]  # torch treats a number as the device's eager does
        try:
            return PRIMITIVES[node.op].torch(*args)
        except FaultError as error:
            raise FaultError(error.reason, self.segment.origins.get(node)) from None

    def read(self, access: Access, sizes: Sequence[int]) -> torch.Tensor:
        sizes = [n if s else 1 for n, s in zip(sizes, access.strides, strict=True)]
        view, backwards = view_of(self.memory[access.buffer], access, sizes)
        value = view.to(compute_dtype(view.dtype))
        return value.flip(backwards) if backwards else value

    def index(self, access: Access) -> torch.Tensor:
        index = torch.full((1,) * len(self.sizes), access.offset, device=self.device)
        for axis, stride in enumerate(access.strides):
            if stride:
                index = index + stride * self.coordinate(axis, self.sizes[axis])
        return index

    def coordinate(self, axis: int, size: int) -> torch.Tensor:
        return torch.arange(size, device=self.device).view(size, *(1,) * (len(self.sizes) - 1 - axis))

    def part(
        self, a: Access, b: Access, depth: int, dtype: torch.dtype, scales: Sequence[Scales | None]
    ) -> torch.Tensor:
        segment = self.segment
        if depth == 0:
            return torch.zeros((1,) * len(self.sizes), dtype=dtype, device=self.device)
        # float64 adds products of int8 exactly, and every device can multiply it.
        exact = dtype if dtype.is_floating_point else torch.float64
        left, right = (self.read(access, (*self.sizes, depth)).to(exact) for access in (a, b))
        if scales:
            left, right = (
                x * self.scales(each, depth) if each else x for x, each in zip((left, right), scales, strict=True)
            )
        left = left.squeeze(-2).expand(*left.shape[:-2], depth)
        right = right.squeeze(-3).expand(*right.shape[:-3], -1, depth).mT
        if segment.split_depth:
            ranges = zip(left.split(segment.split_depth, -1), right.split(segment.split_depth, -2), strict=True)
            product = torch.cat([x @ y for x, y in ranges])
        else:
            product = left @ right
        return product if dtype.is_floating_point else product.long()

    def scales(self, scales: Scales, depth: int) -> torch.Tensor:
        """For each element of their operand."""
        tensor, at = self.memory[scales.at.buffer], scales.at
        first = self.index(replace(at, strides=at.strides[:-1])) + self.index(scales.lines) // BLOCK * scales.step
        positions = first[..., None] + torch.arange(depth, device=self.device) // BLOCK * at.strides[-1]
        return tensor.as_strided((int(positions.max()) + 1,), (1,))[positions]

    def partial_results(self, write: PartialReduce, value: torch.Tensor) -> list[torch.Tensor]:
        rows, cols = self.segment.tile
        tile = (rows if write.over_rows else 1, cols if write.over_cols else 1)
        bands = [
            torch.cat([_reduce_tiles(write.kind, block, tile) for block in _whole_then_rest(band, -1, tile[1])], -1)
            for band in _whole_then_rest(value, -2, tile[0])
        ]
        return list(torch.cat(bands, -2))


def _extreme_of_none(kind: str, x: torch.Tensor) -> torch.Tensor:
    low, high = (
        (-torch.inf, torch.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )
    return x.new_full((*x.shape[:-1], 1), low if kind == "amax" else high)


def _whole_then_rest(x: torch.Tensor, dim: int, tile: int) -> list[torch.Tensor]:
    rest = x.shape[dim] % tile
    return [block for block in x.split([x.shape[dim] - rest, rest], dim) if block.numel()]


def _reduce_tiles(kind: str, x: torch.Tensor, tile: tuple[int, int]) -> torch.Tensor:
    """A stack of what `PartialReduce` writes, for a block of tiles that have one size."""
    rows, cols = min(tile[0], x.shape[-2]), min(tile[1], x.shape[-1])
    tiles = x.unflatten(-1, (-1, cols)).unflatten(-3, (-1, rows)).transpose(-3, -2).flatten(-2)
    results = [_REDUCE[kind](tiles, -1).to(x.dtype)]
    if kind == "m2":
        results = [torch.full_like(results[0], rows * cols), tiles.mean(-1, keepdim=True), *results]
    elif kind == "sumgap":
        results = [torch.full_like(results[0], rows * cols), _peak(tiles, -1), *results]
    elif kind == "sumexp":
        results = [_peak(tiles, -1), *results]
    elif kind == "sumexpgap":
        results = [_peak(tiles, -1), _REDUCE["sumexp"](tiles, -1), *results]
    return torch.stack(results).squeeze(-1)


def _peak(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.amax(dim, keepdim=True).clamp_min(torch.finfo(x.dtype).min) if x.shape[dim] else x


_REDUCE: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": lambda x, dim: x.sum(dim, keepdim=True),
    "prod": lambda x, dim: x.prod(dim, keepdim=True),
    "amax": lambda x, dim: x.amax(dim, keepdim=True),
    "amin": lambda x, dim: x.amin(dim, keepdim=True),
    "logsumexp": lambda x, dim: x.logsumexp(dim, keepdim=True),
    "sumexp": lambda x, dim: (x - _peak(x, dim)).exp().sum(dim, keepdim=True),
    "sumgap": lambda x, dim: (x - _peak(x, dim)).sum(dim, keepdim=True),
    "sumexpgap": lambda x, dim: ((gap := x - _peak(x, dim)).exp() * gap).sum(dim, keepdim=True),
    "m2": lambda x, dim: (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=True),
}
