"""One group's graph, which stands for all groups of a ragged call, and the steps that run it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtc.compiler.builder import Builder, own_buffer
from evtc.compiler.operands import check_product, check_scales
from evtc.compiler.outputs import out_name
from evtc.compiler.scheduler import Aliases
from evtc.compiler.target import Interpreted, Settings
from evtc.errors import EpilogueError, OperandError
from evtc.frontend import Parsed, TensorSpec
from evtc.frontend.spec import GroupSpec
from evtc.ir import build, products
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.schedule import View
from evtc.ir.shapes import ROWS, Shape, Shapes, resized
from evtc.ir.stage import Buffer, Product
from evtc.ir.symbols import are_equal, example
from evtc.lowering.lookups import gathered
from evtc.lowering.ragged import SHARED, STACKED, Grouping, lower_ragged
from evtc.operators.ragged.slicing import for_single_row
from evtc.passes.autodiff import Names, primal
from evtc.passes.ragged_graph import for_any_rows, rows_last
from evtc.passes.simplify import simplify

MAX_GROUPS = 2**15
_FORMS = "With `offs`, pass a (T, K) and b (G, K, N) for ragged rows, or a (M, T) and b (T, N) for ragged K."


def accumulator_of(a: Any, b: Any, offs: Any) -> GroupSpec:
    """One group's, from anything with the operands' shapes and dtypes."""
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
    if example(offs.shape[0]) > MAX_GROUPS:
        raise OperandError(f"a ragged call takes at most {MAX_GROUPS} groups")
    check_product("ab", [a, TensorSpec(b.shape[-2:], b.dtype)], False)
    m, n, dtype = a.shape[0], b.shape[-1], products.ACCUMULATORS[a.dtype]
    return GroupSpec((ROWS, n), dtype, m) if by_rows else GroupSpec((m, n), dtype)


def placement_of(shape: Shape) -> int:
    """That of a value which has this shape in each group."""
    return next((dim for dim, n in enumerate(shape) if type(n) is int and n == ROWS), STACKED)


@dataclass(frozen=True)
class GroupGraph:
    """Once `inner_products` has cut it, the graph has at most one product, which is of its first two inputs.

    `lowering.ragged` explains placements.
    """

    graph: Graph
    placements: Sequence[int]  # of its tensors
    results: Sequence[int]  # and of its outputs
    zeroed: int = 0  # how many of the outputs are zero past the last group; the others are not written there
    checks: bool = False  # whether `offs` comes from the user
    is_plain: bool = False  # whether it is an operand's gradient, which a plan's config is not meant for
    recomputes: bool = False  # what stands for a plan's `recompute` where that is None
    gathered: Sequence[int] = ()  # the operands that are given as a table, with an index for each of the rows

    @staticmethod
    def of(
        graph: Graph,
        dtypes: Sequence[torch.dtype],
        by_rows: bool,
        placed: Mapping[Node, int],
        results: Sequence[int] = (),
    ) -> "GroupGraph":
        """From an epilogue that holds for any rows, and the dtypes of the operands."""
        for node in graph.nodes():
            if node.op == "matmul" and products.scales_of(node):
                raise EpilogueError(
                    "a product inside the function of a ragged call cannot have block scales",
                    graph.origins.get(node),
                    "Make it a call of its own, before or after this one.",
                )
        names = Names(graph)
        left, right = (build.tensor(names.new(name), dtype, 2) for name, dtype in zip("ab", dtypes, strict=True))
        product, accumulator = products.multiply(left, [right]), graph.accumulator
        graph = simplify(graph.rewrite(lambda node: product if node is accumulator else node))
        unused = None if graph.seed in set(graph.nodes()) else graph.seed
        inputs = (left, right, *(node for node in graph.inputs if node not in (accumulator, unused)))
        graph = replace(graph, inputs=inputs, accumulator=None, seed=None if unused else graph.seed)
        placed = {**placed, left: 0, right: STACKED} if by_rows else placed
        return GroupGraph(graph, [placed.get(node, SHARED) for node in graph.tensors], results)

    @staticmethod
    def parsed(parsed: Parsed, a: Any, b: Any, tensors: Sequence[Any]) -> "GroupGraph":
        """`tensors` are those that the function reads. Parse it through `with_fewest_sliced`."""
        return GroupGraph.traced(
            parsed.graph, parsed.shapes, a, b, dict(zip(parsed.binding.nodes, tensors, strict=True))
        )

    @staticmethod
    def traced(graph: Graph, shapes: Shapes, a: Any, b: Any, read: Mapping[Node, Any]) -> "GroupGraph":
        """From an epilogue for `ROWS` rows, and the whole tensor that each of its inputs is read from."""
        whole = [node for node, tensor in read.items() if len(tensor.shape) == node.rank]
        if len(b.shape) == 3 and example(a.shape[0]) == 1:
            shapes = for_single_row(graph, shapes, whole)
        placed = dict.fromkeys(read, STACKED) | {node: 0 if ROWS in shapes[node] else SHARED for node in whole}
        results = [placement_of(shapes[node]) for node in graph.outputs]
        return GroupGraph.of(for_any_rows(graph, shapes), (a.dtype, b.dtype), len(b.shape) == 3, placed, results)

    @functools.cached_property
    def product(self) -> Node | None:
        return next((node for node in self.graph.nodes() if node.op == "matmul"), None)

    @functools.cached_property
    def placed(self) -> dict[Node, int]:
        return dict(zip(self.graph.tensors, self.placements, strict=True))

    def is_turned(self, operand: int) -> bool:
        """Whether `offs` cuts its second dimension."""
        return operand == 0 and self.placements[1] != STACKED

    def shapes(self, whole: Mapping[Node, Shape], groups: int, total: int) -> Shapes:
        """One group's, from those of the call's tensors."""
        shapes = Shapes({})
        for node, placement in self.placed.items():
            shape = shapes[node] = whole[node]
            if any(example(n) >= ROWS for n in shape):
                raise OperandError(
                    f"each size in a ragged call must be under {ROWS:,}, but `{node.attrs[0]}` is {shape}"
                )
            if placement == STACKED and shape[0] != groups:
                raise OperandError(f"`{node.attrs[0]}` has {shape[0]} groups, but `offs` has {groups}")
            if placement >= 0 and not are_equal(shape[placement], total):
                raise OperandError(f"`{node.attrs[0]}` has {shape[placement]} rows, not {total}")
            if placement != SHARED:
                shapes[node] = shape[1:] if placement == STACKED else resized(shape, [placement], ROWS)
        return shapes

    def specs(self, whole: Mapping[Node, Shape], groups: int, total: int) -> list[TensorSpec]:
        """Those of the call's results."""
        shapes = self.shapes(whole, groups, total)
        return [
            TensorSpec((groups, *shapes[x]) if dim == STACKED else resized(shapes[x], [dim], total), x.dtype)
            for x, dim in zip(self.graph.outputs, self.results, strict=False)
        ]


class Gathered(NamedTuple):
    """In place of an operand's view: the table's rows that an index of one column names, or their transpose."""

    table: View
    indices: View
    is_turned: bool

    @property
    def buffer(self) -> Buffer:
        return gathered(own_buffer(self.table), own_buffer(self.indices), self.is_turned)

    def permuted(self, dims: Sequence[int]) -> "Gathered":
        return self._replace(is_turned=self.is_turned != dims[0])


def add_group(
    builder: Builder,
    group: GroupGraph,
    inputs: Mapping[Node, Any],
    offs: View,
    total: int,
    outputs: Sequence[View | Buffer],
    aliases: Aliases = (),
    settings: Settings | None = None,
) -> list[View]:
    """As `add_graph`, for all the groups that `offs` cuts from `total` rows.

    `inputs` has a view for each tensor, and a formula in the call's numbers for any number that is not one of those.
    """
    target = replace(builder.target, settings=replace(settings or builder.target.settings, is_listed=False))
    graph, product, placed = primal(group.graph), group.product, group.placed
    for index, node in aliases:
        if group.results[index] != placed[node]:
            name = out_name(index, len(outputs))
            raise OperandError(f"`{name}` is `{node.attrs[0]}`, but the groups do not divide the two alike")
    operands = product.args if product else ()
    written = [to if isinstance(to, View) else builder.allocate(to) for to in outputs]
    buffers, results = {node: own_buffer(inputs[node]) for node in placed}, [*map(own_buffer, written)]
    shapes = group.shapes({node: x.shape for node, x in buffers.items()}, offs.buffer.shape[0], total)
    graph = rows_last(graph, {node: shapes[node] for node in placed})
    accumulator = build.tensor(Names(graph).new("accum"), product.dtype if product else torch.float32, 2)
    graph = graph.rewrite(lambda x: accumulator if x.op == "matmul" else inputs.get(x, x) if x.is_host else x)
    read = {node: x for node, x in buffers.items() if node not in operands}
    factors = None
    if product:
        a, b = (buffers[node] for node in operands[:2])
        scales = tuple(buffers[x] if x else None for x in products.scales_of(product))
        accumulator_of(a, b, offs.buffer)  # an exported program can be given any sizes
        if scales:
            check_scales(("`a`", "`b`"), (a, b), scales, False)
        graph, factors = replace(graph, accumulator=accumulator), Product(a, (b,), scales=scales)
    lowering = functools.partial(
        lower_ragged,
        graph,
        factors,
        read,
        results,
        [(index, node) for index, node in aliases if node in read],
        Grouping(own_buffer(offs), total, bool(product) and placed[operands[1]] == SHARED, group.checks),
        dict(zip((*buffers.values(), *results), (*group.placements, *group.results), strict=True)),
        group.zeroed,
    )
    first = [view for x in map(inputs.__getitem__, operands) for view in (x[:2] if type(x) is Gathered else [x])]
    views = [*first, offs, *map(inputs.__getitem__, read)]
    examples = [builder.example(view) for view in views]
    if target.settings.options.autotune:
        examples[len(first)] = _in_range(examples[len(first)], offs.buffer, total)
    name, dtypes = "gemm" * group.is_plain, [node.dtype for node in graph.nodes()]
    program = target.build([lowering], results, examples, name=name, is_plain=group.is_plain, dtypes=dtypes)
    if group.checks and isinstance(program, Interpreted):
        program = _Checked(program.programs, program.report, len(first), offs.buffer, total)
    builder.launch(program, [*views, *written])
    return written


def _in_range(offs: Tensor | None, like: Buffer, total: int) -> Tensor | None:
    """A valid copy for the tuner, which runs an example that may hold anything. It does not run in a capture."""
    if offs is None or (offs.is_cuda and torch.cuda.is_current_stream_capturing()):
        return offs
    ends = offs.as_strided(like.shape, like.strides).clamp(0, total).cummax(0).values
    return ends.repeat_interleave(max(like.strides[0], 1)).as_strided(like.shape, like.strides)


@dataclass(frozen=True)
class _Checked(Interpreted):
    """The interpreter reads `offs` on the host anyway, so it can refuse a bad one."""

    position: int
    offs: Buffer
    total: int

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        start = 0
        for group, end in enumerate(tensors[self.position].as_strided(self.offs.shape, self.offs.strides).tolist()):
            if not start <= end <= self.total:
                reason = f"past the {self.total} that there are" if end > self.total else f"before its start, {start}"
                raise OperandError(
                    f"`offs` has group {group} end at {end}, {reason}",
                    advice="`offs` holds each group's end, as counts.cumsum(0) gives, and never decreases.",
                )
            start = end
        super().run(tensors, numbers)
