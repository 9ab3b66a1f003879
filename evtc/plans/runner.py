"""Runs a graph on tensors and numbers. It knows nothing of Python functions, so a derived graph runs here too."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc import interpreter, private
from evtc.frontend import TensorSpec
from evtc.frontend.ops.operands import DTYPES
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.shapes import Shapes
from evtc.ir.stage import Buffer, Product, Program, Target
from evtc.ir.symbols import sizes_of
from evtc.passes.lower import lower
from evtc.passes.simplify import simplify
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import Operands, allows_tf32, as_buffer, check_dtype, common_device, is_host_scalar
from evtc.plans.options import Options
from evtc.plans.outputs import check_outputs, find_aliases, out_name
from evtc.runtime.memory import Allocator, allocator

Outs = Sequence[Tensor | None]
Aliases = tuple[tuple[int, int], ...]
_LAYOUTS = 256  # kept for each graph


@dataclass(frozen=True)
class Executable:
    """A graph built for one layout of its inputs and outputs. Running it checks nothing."""

    device: torch.device
    outputs: tuple[Buffer, ...]
    random: bool
    launch: Callable[[Sequence[Tensor], Mapping[str, Any]], None]
    kernels: Sequence[Any] = ()
    report: Sequence[str] = ()

    @functools.cached_property
    def empty(self) -> Allocator:
        return allocator(self.device)

    def run(
        self, tensors: Sequence[Tensor], numbers: Mapping[str, Any], outs: Outs = (), seed: Tensor | None = None
    ) -> list[Tensor]:
        """The outputs: those of `outs` that are given, and new tensors. A seed is drawn if one is needed."""
        empty = self.empty
        results = [
            empty(buffer.shape, buffer.strides, buffer.dtype) if out is None else out
            for buffer, out in zip(self.outputs, outs or itertools.repeat(None), strict=False)
        ]
        if self.random:
            tensors = [*tensors, draw_seed(self.device) if seed is None else seed]
        self.launch([*tensors, *results], numbers)
        if outs:
            torch.autograd.graph.increment_version([out for out in outs if out is not None])
        return results


@dataclass(frozen=True)
class Lowering:
    """A graph with one call's buffers. Called with a target, it gives the program."""

    graph: Graph
    product: Product | None
    inputs: Mapping[Node, Buffer]
    outputs: tuple[Buffer, ...]
    aliases: Sequence[tuple[int, Node]] = ()

    def __call__(self, target: Target) -> Program:
        return lower(self.graph, self.product, self.inputs, self.outputs, target, self.aliases)


def build_program(
    lower: Callable[[Any], Program],
    target: Any,
    options: Options,
    name: str,
    inputs: Sequence[Tensor | None],
    device: torch.device,
    listed: bool = False,
) -> Any:
    """`inputs` are the tensors of the program's first buffers, with None for any that it writes. Tuning reads them."""
    if options.autotune:
        from evtc.plans import tuned

        return tuned.build(lower, target, name, inputs, device, listed)
    from evtc.plans import cuda

    return cuda.build(lower(target), target, name, listed)


def cuda_target(options: Options, machine: tuple[str, int], lowerings: Sequence[Lowering]) -> Any:
    from evtc.codegen.analysis import is_narrow
    from evtc.plans import cuda  # with it come the driver and NVRTC, which a CPU never needs

    tf32 = any(each.product and each.product.a.dtype == torch.float32 for each in lowerings) and allows_tf32()
    narrow = all(is_narrow(output) for each in lowerings for output in each.outputs)
    config = cuda.check_config(options.config)
    return cuda.CudaTarget(*machine, config, "all" if options.precise else "none" if narrow else "wide", tf32)


def draw_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that it follows `torch.manual_seed` and each replay of a CUDA graph draws anew."""
    return private.checkpointed(torch.randint(-(2**63), 2**63 - 1, (2,), dtype=torch.int64, device=device))


class Runner:
    """A graph, planned once for each layout of its tensors.

    These are the operands, if the graph has an accumulator, and then its other tensor inputs but the seed, in order.
    """

    def __init__(self, graph: Graph, operands: Operands | None, options: Options, name: str) -> None:
        self.graph, self.operands, self.options, self.name = simplify(graph), operands, options, name
        self.used = set(self.graph.nodes())
        if self.graph.seed is not None and self.graph.seed not in self.used:
            inputs = tuple(node for node in self.graph.inputs if node is not self.graph.seed)
            self.graph = replace(self.graph, inputs=inputs, seed=None)
        given = (self.graph.accumulator, self.graph.seed)
        self.inputs = [node for node in self.graph.inputs if node.op == "input" and node not in given]
        self.first_input = len(operands.names) if operands else 0
        self.names = [*(operands.names if operands else ()), *(node.attrs[0] for node in self.inputs)]
        for node in self.inputs:
            if node in self.used:
                check_dtype(node.attrs[0], node.dtype, DTYPES)
        self.has_float64 = any(node.dtype == torch.float64 for node in self.used)
        self._executables: Memo[Executable] = Memo(_LAYOUTS)

    def __call__(
        self, tensors: Sequence[Tensor], numbers: Mapping[str, Any], outs: Outs = (), seed: Tensor | None = None
    ) -> list[Tensor]:
        aliases = find_aliases(tensors, self.names, self.first_input, outs) if outs else ()
        key = signature([*tensors, *outs]), aliases, tensors[0].dtype is torch.float32 and allows_tf32()
        executable = self._executables.get(key) or self._executables.store(key, self.build(tensors, outs, aliases))
        return executable.run(tensors, numbers, outs, seed)

    def build(
        self, tensors: Sequence[Tensor], outs: Outs = (), aliases: Aliases = (), running: bool = True
    ) -> Executable:
        """Lower the graph for these tensors' layouts and build it. Only `running` has to be on their device."""
        device = self.device(tensors)
        machine = self.options.machine(device, running)
        lowering = self.lowering(tensors, outs, aliases, device, machine is not None)
        executable = functools.partial(Executable, device, lowering.outputs, self.graph.seed is not None)
        if running and device.type == "meta":
            return executable(lambda tensors, numbers: None)
        if machine is None or self.has_float64:
            reason = "CPU tensors run" if machine is None else "float64 runs"
            run = functools.partial(interpreter.run, lowering(interpreter.TARGET))
            return executable(run, report=[f"no kernel: {reason} in the interpreter"])
        target = cuda_target(self.options, machine, [lowering])
        program = build_program(lowering, target, self.options, self.name, tensors, device)
        return executable(program.run, program.kernels, program.report)

    def device(self, tensors: Sequence[Tensor]) -> torch.device:
        return common_device(list(zip(self.names, tensors, strict=True)), self.first_input)

    def with_graph(self, graph: Graph) -> "Runner":
        """For another graph of the same inputs."""
        return Runner(graph, self.operands, self.options, self.name)

    def shapes(self, tensors: Sequence[Any]) -> Shapes:
        """From the tensors' own, which may be symbolic."""
        given = zip(self.inputs, tensors[self.first_input :], strict=True)
        shapes = Shapes({node: sizes_of(tensor.shape) for node, tensor in given})
        if self.operands and self.graph.accumulator is not None:
            shapes[self.graph.accumulator] = self.operands.accumulator(tensors).shape
        if self.graph.seed is not None:
            shapes[self.graph.seed] = (2,)
        return shapes

    def specs(self, tensors: Sequence[Any]) -> list[TensorSpec]:
        """The outputs' shapes and dtypes."""
        shapes = self.shapes(tensors)
        return [TensorSpec(shapes[node], node.dtype) for node in self.graph.outputs]

    def lowering(
        self, tensors: Sequence[Tensor], outs: Outs, aliases: Aliases, device: torch.device, for_gpu: bool
    ) -> Lowering:
        product = self.operands.normalise(tensors)[0] if self.operands else None
        inputs = {
            node: as_buffer(node.attrs[0], tensor, on_host=for_gpu and is_host_scalar(tensor))
            for node, tensor in zip(self.inputs, tensors[self.first_input :], strict=True)
        }
        if self.graph.seed is not None:
            inputs[self.graph.seed] = Buffer(self.graph.seed.attrs[0], torch.int64, (2,), (1,))
        pairs = [(out, self.inputs[index - self.first_input]) for out, index in aliases]
        return Lowering(self.graph, product, inputs, self._outputs(self.specs(tensors), outs, device), pairs)

    def _outputs(self, specs: Sequence[TensorSpec], outs: Outs, device: torch.device) -> tuple[Buffer, ...]:
        if outs:
            check_outputs(outs, specs, device)
        buffers = []
        for index, spec in enumerate(specs):
            labels, out = self.graph.output_names, outs[index] if outs else None
            name = (labels[index] if labels else "") or out_name(index, len(specs))
            buffers.append(_contiguous(name, spec) if out is None else as_buffer(name, out))
        return tuple(buffers)


def _contiguous(name: str, spec: TensorSpec) -> Buffer:
    strides = [1] * len(spec.shape)
    for dim in reversed(range(len(strides) - 1)):
        strides[dim] = strides[dim + 1] * max(spec.shape[dim + 1], 1)
    return Buffer(name, spec.dtype, spec.shape, tuple(strides))
