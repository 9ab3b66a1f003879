"""`evtc explain`: each step from a function to its kernels."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evtc import loader
from evtc.cli.trees import program_text
from evtc.frontend import Parsed
from evtc.ir.graph import Graph
from evtc.ir.picture import to_svg
from evtc.ir.text import to_text
from evtc.plans.calls import Call, Planner
from evtc.plans.cuda import describe_device
from evtc.plans.report import Compiled
from evtc.plans.runner import Runner, cuda_target

_SECTIONS = {
    "ir": "The graph, as parsed",
    "simplified": "The graph, after simplification",
    "tree": "The visitor trees",
    "backward": "The backward's graph",
    "source": "The C++",
    "kernels": "The kernels",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loader.add_arguments(parser)
    parser.add_argument(
        "--show", action="append", choices=list(_SECTIONS), help="print this part alone; may be repeated"
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write a picture of the simplified graph")


def run(args: argparse.Namespace) -> int:
    example = loader.load(args)
    explanation, shown = _Explanation(example), args.show or list(_SECTIONS)
    if args.svg:
        args.svg.write_text(to_svg(explanation.runner.graph), encoding="utf-8")
    if len(shown) == 1:  # bare, so that it can be sent to a file
        print(getattr(explanation, shown[0])())
        return 0
    print(example)
    for name in shown:
        print(f"\n== {_SECTIONS[name]} ==\n{getattr(explanation, name)()}", flush=True)
    return 0


class _Recorder(Planner):
    """Keeps the graph as it was parsed, and builds nothing."""

    builds = False

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        self.parsed = parsed
        return super().runner(parsed, operands, tensors, name)


class _Explanation:
    """It has a method for each section, and compiles only for those that need a kernel."""

    def __init__(self, example: loader.Example) -> None:
        self.example = example
        self.device = example.blank_device()
        call, self.tensors, self.graph = self._planned(example)
        self.runner = call.runner

    def _plan(self) -> Any:
        arch = self.example.arch or describe_device(torch.device("cuda", torch.cuda.current_device()))[0]
        return self.example.plan(self.device, arch=arch)

    def _planned(self, example: loader.Example) -> tuple[Call, list[Tensor], Graph]:
        plan, ((a, b, *args), kwargs) = self._plan(), example.inputs(self.device, fill=False)
        recorder = _Recorder(plan.options, example.operand_names, example.call == "linear")
        call, tensors, _ = recorder.plan(plan.fn, a, b, tuple(args), kwargs, None)
        return call, tensors, recorder.parsed.graph

    @cached_property
    def compiled(self) -> Compiled:
        args, kwargs = self.example.inputs(self.device, fill=False)
        return self._plan().compile(*args, **kwargs)

    def ir(self) -> str:
        return to_text(self.graph, notes=True)

    def simplified(self) -> str:
        return to_text(self.runner.graph, notes=True)

    def tree(self) -> str:
        runner, device = self.runner, self.tensors[0].device
        machine = runner.options.machine(device, running=False)
        if machine is None or runner.has_float64:
            return "none: float64 runs in the interpreter"
        lowering = runner.lowering(self.tensors, (), (), device, True)
        return program_text(lowering(cuda_target(runner.options, machine, [lowering])))

    def backward(self) -> str:
        training = self._planned(replace(self.example, grad=True))[0].training
        if training is None:
            return "none: no output has a gradient"
        step = training.step(tuple(range(training.results)))
        if not step.runner.graph.outputs:
            return "none: the outputs' gradients pass through unchanged"
        return to_text(step.runner.graph, notes=True)

    def source(self) -> str:
        kernels = [*self.compiled.kernels, *self.compiled.backward_kernels]
        return "\n".join(f"// {kernel.name}\n{kernel.source}" for kernel in kernels).rstrip() or "// no kernel"

    def kernels(self) -> str:
        return str(self.compiled)
