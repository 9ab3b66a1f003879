"""A graph, scheduled once for each layout of its tensors. It knows nothing of Python functions or of autograd."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.builder import Builder, contiguous
from evtc.compiler.memo import Memo, are_aligned, signature
from evtc.compiler.operands import allows_tf32, as_buffer, check_dtype, common_device, is_host_scalar
from evtc.compiler.outputs import check_outputs, find_aliases, out_name
from evtc.compiler.pipeline import compile_graph, rewrite
from evtc.compiler.target import Settings, Target
from evtc.compiler.templates import Templates
from evtc.ir.graph import Graph
from evtc.ir.labels import shown
from evtc.ir.node import PRODUCTS, Node
from evtc.ir.schedule import Schedule, View
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.spec import DTYPES, TensorSpec
from evtc.ir.stage import Buffer
from evtc.ir.symbols import sizes_of
from evtc.runtime.executor import Executor, executor

Outs = Sequence[Tensor | None]
_LAYOUTS = 256  # kept for each graph


@dataclass(frozen=True)
class Executable:
    """`run` takes the graph's tensors, and then each `out` that it was built for."""

    schedule: Schedule
    device: torch.device

    @functools.cached_property
    def run(self) -> Executor:
        return executor(self.schedule, self.device)


def shapes_of(graph: Graph, tensors: Sequence[Any]) -> Shapes:
    """From the tensors' own, which may be symbolic. The seed may be left out."""
    shapes = Shapes({node: sizes_of(tensor.shape) for node, tensor in zip(graph.tensors, tensors, strict=False)})
    if graph.seed is not None:
        shapes[graph.seed] = (2,)
    return shapes


def draw_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that it follows `torch.manual_seed` and each replay of a CUDA graph draws anew."""
    return private.checkpointed(torch.randint(-(2**63), 2**63 - 1, (2,), dtype=torch.int64, device=device))


def _with_known(graph: Graph, known: Sequence[Node], values: Sequence[Any]) -> Graph:
    new = {x: Node("known", (), (value, *x.attrs[1:]), x.dtype) for x, value in zip(known, values, strict=True)}
    return graph.transform(lambda old, node, _: new.get(old, node)) if new else graph


class CompiledGraph:
    """Its tensors are the graph's, the seed among them. `out` may overlap none of the first `operands`.

    Outputs are contiguous, but for those that are to be `column_major`.
    """

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        operands: int = 0,
        is_rewritten: bool = False,
        column_major: Collection[int] = (),
        templates: Templates | None = None,
    ) -> None:
        self.graph, self.settings, self.operands = graph, settings, operands
        self._is_rewritten, self._column_major = is_rewritten, column_major
        self.names = [shown(node.attrs[0]) for node in graph.tensors]
        products = (node for node in graph.nodes() if node.op in PRODUCTS)
        self.takes_tf32 = any(node.args[0].dtype == torch.float32 for node in products)
        for node in graph.nodes():
            if node.op == "input":
                check_dtype(shown(node.attrs[0]), node.dtype, DTYPES)
        self._executables: Memo[Executable] = Memo(_LAYOUTS)
        self._templates = templates or Templates(have_sizes=True)
        self._recent: tuple[Callable[..., bool], bool, Executor] | None = None  # since a signature is slow to make

    def __reduce__(self) -> tuple[Any, ...]:
        """The copies that a template makes differ only in their `known` sizes, and share their own templates."""
        facts = self.settings, self.operands, self._is_rewritten, self._column_major
        return CompiledGraph, (replace(self.graph), *facts, self._templates)

    def __call__(self, tensors: list[Tensor], numbers: Mapping[str, Any], outs: Outs = ()) -> list[Tensor]:
        """It empties `tensors`."""
        tf32, is_usual = self.takes_tf32 and allows_tf32(), not outs and are_aligned(tensors)
        if is_usual and (recent := self._recent) and recent[1] is tf32 and recent[0](*tensors):
            return recent[2](tensors, numbers)
        aliases = find_aliases(tensors, self.names, self.operands, outs) if outs else ()
        key = signature([*tensors, *outs]), aliases, tf32
        executable = self._executables.get(key) or self._executables.store(key, self.build(tensors, outs, aliases))
        if is_usual and len(set(map(id, tensors))) == len(tensors):
            self._recent = private.matcher(tensors), tf32, executable.run
        if not outs:
            return executable.run(tensors, numbers)
        given = [out for out in outs if out is not None]
        results = executable.run([*tensors, *given], numbers)
        torch.autograd.graph.increment_version(given)
        return results

    def build(
        self,
        tensors: Sequence[Tensor],
        outs: Outs = (),
        aliases: Sequence[tuple[int, int]] = (),
        running: bool = True,
        device: torch.device | None = None,
    ) -> Executable:
        """For these tensors' layouts. Unless it is `running`, meta tensors may stand for those of another `device`."""
        device = device or self.device(tensors)
        machine = self.settings.options.machine(device, running)
        if outs:
            check_outputs(outs, self.specs(tensors), device)
        named = zip(self.names, tensors, strict=False)
        given = [as_buffer(self._buffer_name(name), x, machine is not None and is_host_scalar(x)) for name, x in named]
        given += [contiguous("seed", torch.int64, (2,))] * (len(self.names) - len(given))
        placed = tuple(i for i, out in enumerate(outs) if out is not None)
        given += [as_buffer(self._label(i), out) for i, out in enumerate(outs) if out is not None]
        target = Target(self.settings, device, machine, self.takes_tf32 and allows_tf32())
        if (
            self.settings.options.autotune or not running
        ):  # tuning reads the tensors, and a report tells of each compile
            return Executable(self._schedule(self.graph, Builder(target, given, tensors), placed, aliases), device)
        known = [node for node in self.graph.nodes() if node.op == "known"]

        def plan(sizes: Sequence[Shape]) -> Schedule:
            layouts = zip(given, sizes[1::2], sizes[2::2], strict=True)
            buffers = [replace(x, shape=shape, strides=strides) for x, shape, strides in layouts]
            return self._schedule(_with_known(self.graph, known, sizes[0]), Builder(target, buffers), placed, aliases)

        facts = [(x.dtype, x.aligned, x.on_host) for x in given]
        key = _with_known(self.graph, known, range(len(known))), target.device, machine, target.tf32, placed
        sizes = [tuple(node.attrs[0] for node in known), *(n for x in given for n in (x.shape, x.strides))]
        return Executable(self._templates.get((key, *aliases, *facts), sizes, plan), device)

    def _schedule(
        self, graph: Graph, builder: Builder, placed: Sequence[int], aliases: Sequence[tuple[int, int]]
    ) -> Schedule:
        """The builder was given the graph's tensors, and then the outputs at the positions `placed`."""
        places = dict(zip(placed, builder.given[len(self.names) :], strict=True))
        shapes = shapes_of(graph, builder.slots)
        outputs = [places.get(i) or self._layout(i, node.dtype, shapes[node]) for i, node in enumerate(graph.outputs)]
        pairs = [(out, graph.tensors[index]) for out, index in aliases]
        graph = graph if self._is_rewritten else rewrite(graph, shapes, self.settings)
        return compile_graph(graph, shapes, builder, outputs, pairs)

    def _label(self, output: int) -> str:
        names = self.graph.output_names
        return self._buffer_name((names[output] if names else "") or out_name(output, len(self.graph.outputs)))

    def _buffer_name(self, name: str) -> str:
        """Without its group, so that the groups' code is the same."""
        return re.sub(r"\[\d+\]$", "", name) if self.settings.is_listed else name

    def _layout(self, position: int, dtype: torch.dtype, shape: Shape) -> Buffer:
        buffer = contiguous(self._label(position), dtype, shape)
        if position not in self._column_major:
            return buffer
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        turned = contiguous("", dtype, tuple(shape[dim] for dim in order))
        return replace(buffer, strides=View(0, turned).permuted(order).buffer.strides)

    def device(self, tensors: Sequence[Tensor]) -> torch.device:
        return common_device(list(zip(self.names, tensors, strict=False)), self.operands)

    def specs(self, tensors: Sequence[Any]) -> list[TensorSpec]:
        """The outputs' shapes and dtypes."""
        shapes = shapes_of(self.graph, tensors)
        return [TensorSpec(shapes[node], node.dtype) for node in self.graph.outputs]
