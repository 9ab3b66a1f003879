"""The forward of the ragged forms. Their third operand is `offs`, and their graphs are those of one group."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import Parsed, TensorSpec
from evtc.frontend.spec import GroupSpec
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.shapes import ROWS, Shape, Shapes
from evtc.ir.stage import Buffer, Product, Program, Target
from evtc.ir.symbols import are_equal, example, sizes_of
from evtc.passes.ragged import SHARED, STACKED, Split, lower_ragged
from evtc.passes.ragged_graph import for_any_rows, rows_last
from evtc.plans.grouped.slicing import for_single_row
from evtc.plans.operands import Operands, as_buffer, check_tensor
from evtc.plans.options import Options
from evtc.plans.outputs import out_name
from evtc.plans.runner import Aliases, Executable, Lowering, Outs, Runner

MAX_GROUPS = 2**15
_FORMS = "With `offs`, pass a (T, K) and b (G, K, N) for ragged rows, or a (M, T) and b (T, N) for ragged K."


@dataclass(frozen=True)
class RaggedOperands(Operands):
    """`a`, `b` and `offs`; or `offs` alone, for a graph with no accumulator."""

    names: tuple[str, ...] = ("a", "b", "offs")

    def normalise(self, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """The product has the whole call's buffers, and the accumulator is one group's."""
        if len(self.names) == 1:
            return None, None
        for name, tensor in zip(self.names, tensors, strict=False):
            check_tensor(name, tensor)
        a, b = map(as_buffer, self.names[:2], tensors)
        return Product(a, (b,)), self.accumulator(tensors)

    def accumulator(self, specs: Sequence[Any]) -> TensorSpec:
        a, b, offs = specs[:3]
        if len(a.shape) != 2 or len(b.shape) not in (2, 3):
            raise OperandError(f"`a` is {tuple(a.shape)} and `b` is {tuple(b.shape)}", advice=_FORMS)
        if len(offs.shape) != 1 or offs.dtype not in (torch.int32, torch.int64):
            raise OperandError(
                f"`offs` is {offs.dtype} of shape {tuple(offs.shape)}",
                advice="It holds each group's end, in one dimension of int32 or int64, as counts.cumsum(0) gives.",
            )
        by_rows = len(b.shape) == 3
        if by_rows and b.shape[0] != offs.shape[0]:
            raise OperandError(f"`b` has {b.shape[0]} groups, but `offs` has {offs.shape[0]}", advice=_FORMS)
        if b.shape[-2] != a.shape[1]:
            raise OperandError(f"`a` {tuple(a.shape)} and `b` {tuple(b.shape)} cannot be multiplied", advice=_FORMS)
        if example(offs.shape[0]) > MAX_GROUPS or example(a.shape[not by_rows]) >= ROWS:
            raise OperandError(f"a ragged call takes at most {MAX_GROUPS} groups, and fewer than {ROWS} rows")
        one = Operands(self.names[:2]).accumulator([a, TensorSpec(b.shape[-2:], b.dtype)])
        return GroupSpec((ROWS, one.shape[1]), one.dtype, one.shape[0]) if by_rows else GroupSpec(one.shape, one.dtype)


def placement_of(shape: Shape) -> int:
    """That of a value which has this shape in each group."""
    return next((dim for dim, n in enumerate(shape) if type(n) is int and n == ROWS), STACKED)


def prepare(parsed: Parsed, tensors: Sequence[Any]) -> tuple[Graph, dict[Node, int]]:
    """The graph for any rows, and the placement of each of its inputs. `tensors` are the call's, from `a` on."""
    graph, shapes, read = parsed.graph, parsed.shapes, dict(zip(parsed.binding.nodes, tensors[3:], strict=True))
    stacked = {node for node, tensor in read.items() if tensor.dim() != node.rank}
    if tensors[1].dim() == 3 and example(tensors[0].shape[0]) == 1:
        shapes = for_single_row(graph, shapes, [node for node in read if node not in stacked])
    placements = {node: STACKED if node in stacked else 0 if ROWS in shapes[node] else SHARED for node in read}
    return for_any_rows(graph, shapes), placements


class RaggedRunner(Runner):
    """Its first `zeroed` outputs, by default all, are zero past the last group. With no product, it needs `total`.

    It `checks` an `offs` that comes from the user.
    """

    def __init__(
        self,
        graph: Graph,
        operands: Operands,
        options: Options,
        name: str,
        placements: Mapping[Node, int],
        zeroed: int | None = None,
        total: int = 0,
        checks: bool = False,
    ) -> None:
        super().__init__(graph, operands, options, name)
        self.placements, self.zeroed = placements, len(graph.outputs) if zeroed is None else zeroed
        self._total, self._checks = total, checks

    def with_graph(self, graph: Graph) -> Runner:
        assert self.operands is not None
        settings = self.options, self.name, self.placements, self.zeroed
        return RaggedRunner(graph, self.operands, *settings, checks=self._checks)

    def total(self, tensors: Sequence[Any]) -> Any:
        """The length that `offs` cuts."""
        return tensors[0].shape[0 if len(tensors[1].shape) == 3 else 1] if self.first_input == 3 else self._total

    def shapes(self, tensors: Sequence[Any]) -> Shapes:
        shapes, groups = super().shapes(tensors), tensors[self.first_input - 1].shape[0]
        for node in self.inputs:
            shape, placement = shapes[node], self.placements[node]
            if placement == STACKED and shape[0] != groups:
                raise OperandError(f"`{node.attrs[0]}` has {shape[0]} groups, but `offs` has {groups}")
            if placement >= 0 and not are_equal(shape[placement], self.total(tensors)):
                raise OperandError(f"`{node.attrs[0]}` has {shape[placement]} rows, not {self.total(tensors)}")
            if placement != SHARED:
                shapes[node] = shape[1:] if placement == STACKED else _resized(shape, placement, ROWS)
        return shapes

    def specs(self, tensors: Sequence[Any]) -> list[TensorSpec]:
        groups, total = sizes_of(tensors[self.first_input - 1].shape), self.total(tensors)
        placed = ((spec, placement_of(spec.shape)) for spec in super().specs(tensors))
        return [
            TensorSpec((*groups, *spec.shape) if dim == STACKED else _resized(spec.shape, dim, total), spec.dtype)
            for spec, dim in placed
        ]

    def lowering(
        self, tensors: Sequence[Tensor], outs: Outs, aliases: Aliases, device: torch.device, for_gpu: bool
    ) -> Lowering:
        plain, shapes = super().lowering(tensors, outs, aliases, device, for_gpu), self.shapes(tensors)
        placements = {buffer: self.placements.get(node, SHARED) for node, buffer in plain.inputs.items()}
        placements.update(zip(plain.outputs, (placement_of(shapes[node]) for node in self.graph.outputs), strict=True))
        for index, node in plain.aliases:
            if placements[plain.outputs[index]] != self.placements[node]:
                name = out_name(index, len(outs))
                raise OperandError(f"`{name}` is `{node.attrs[0]}`, but the groups do not divide the two alike")
        depth = plain.product is not None and len(plain.product.b[0].shape) == 2
        if plain.product is not None:
            placements[plain.product.a], placements[plain.product.b[0]] = (SHARED, SHARED) if depth else (0, STACKED)
        split = Split(as_buffer("offs", tensors[self.first_input - 1]), self.total(tensors), depth, self._checks)
        graph = rows_last(self.graph, {node: shapes[node] for node in self.graph.inputs if not node.is_host})
        return _RaggedLowering(
            **{**vars(plain), "graph": graph}, split=split, placements=placements, zeroed=self.zeroed
        )

    def build(
        self, tensors: Sequence[Tensor], outs: Outs = (), aliases: Aliases = (), running: bool = True
    ) -> Executable:
        if self.options.autotune and not running:  # the tuner runs the example, whose `offs` may hold anything
            at = self.first_input - 1
            tensors = [*tensors[:at], _in_range(tensors[at], self.total(tensors)), *tensors[at + 1 :]]
        executable = super().build(tensors, outs, aliases, running)
        is_interpreted = executable.device.type == "cpu" or (executable.device.type == "cuda" and self.has_float64)
        if not (self._checks and is_interpreted):
            return executable
        return replace(executable, launch=functools.partial(_checked, executable.launch, self.total(tensors)))


def _in_range(offs: Tensor, total: int) -> Tensor:
    """A valid copy, with the same stride."""
    ends, stride = offs.clamp(0, total).cummax(0).values, offs.stride(0)
    return ends.repeat_interleave(max(stride, 1)).as_strided(offs.shape, (stride,))


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


@dataclass(frozen=True, kw_only=True)
class _RaggedLowering(Lowering):
    split: Split
    zeroed: int
    placements: Mapping[Buffer, int]

    def __call__(self, target: Target) -> Program:
        grouping = self.split, self.placements, self.zeroed
        return lower_ragged(self.graph, self.product, self.inputs, self.outputs, target, self.aliases, *grouping)


def _checked(launch: Any, total: int, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
    _check_offs(tensors[2], total)
    launch(tensors, numbers)


def _check_offs(offs: Tensor, total: int) -> None:
    """For the interpreter, which reads `offs` on the host anyway."""
    start = 0
    for group, end in enumerate(offs.tolist()):
        if not start <= end <= total:
            reason = f"past the {total} that there are" if end > total else f"before its start, {start}"
            raise OperandError(
                f"`offs` has group {group} end at {end}, {reason}",
                advice="`offs` holds each group's end, as counts.cumsum(0) gives, and never decreases.",
            )
        start = end
