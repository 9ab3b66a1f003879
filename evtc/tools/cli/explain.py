"""`evtc explain`: each step from a function to its kernels."""

import argparse
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from evtc.api.planner import Described
from evtc.api.report import Compiled, report_of
from evtc.compiler.compiled import shapes_of
from evtc.compiler.cuda import CudaProgram, describe_device
from evtc.compiler.pipeline import rewrite
from evtc.compiler.training import Backwards
from evtc.ir.graph import Graph
from evtc.ir.node import PRODUCTS
from evtc.ir.picture import to_svg
from evtc.ir.schedule import Launch
from evtc.ir.text import to_text
from evtc.passes.simplify import simplify
from evtc.tools import loader
from evtc.tools.cli.trees import stages_text

_SECTIONS = {
    "ir": "The graph, as parsed",
    "simplified": "The graph, after simplification",
    "tree": "The visitor trees",
    "backward": "The backward's graph",
    "source": "The C++",
    "kernels": "The schedule and its kernels",
}
_SHOW = (
    "print this part alone; may be repeated. ir, simplified and backward are graphs, and compile nothing; tree is the "
    "forward's visitor trees; source is the C++; schedule is the steps and their temporaries; kernels adds each one's "
    "config, registers and spills. With --grad, the last three include the backward."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loader.add_arguments(parser)
    parser.add_argument("--show", action="append", choices=[*_SECTIONS, "schedule"], help=_SHOW)
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write a picture of the simplified graph")


def run(args: argparse.Namespace) -> int:
    example = loader.load(args)
    explanation, shown = _Explanation(example), args.show or list(_SECTIONS)
    if args.svg:
        args.svg.write_text(to_svg(explanation.graph), encoding="utf-8")
    if len(shown) == 1:  # bare, so that it can be sent to a file
        print(getattr(explanation, shown[0])())
        return 0
    print(example)
    for name in shown:
        print(f"\n== {_SECTIONS.get(name, 'The schedule')} ==\n{getattr(explanation, name)()}", flush=True)
    return 0


class _Explanation:
    """It has a method for each section, and compiles only for those that need a kernel."""

    def __init__(self, example: loader.Example) -> None:
        arch = example.arch or describe_device(torch.device("cuda", torch.cuda.current_device()))[0]
        self.example, self.device = replace(example, arch=arch), example.blank_device()
        self.request = self.example.request(self.device)
        self.described: Described = self.request.describe()

    @cached_property
    def compiled(self) -> Compiled:
        return report_of(self.request)

    @cached_property
    def parsed(self) -> Graph:
        return [each for each in self.described.composer.readings if not each.function][-1].bound.parsed.graph

    @cached_property
    def graph(self) -> Graph:
        """The function's own, unless it has products, which the rewrites move among those of its call."""
        if not any(node.op in PRODUCTS for node in self.parsed.nodes()) and self.example.call != "mlp":
            return simplify(self.parsed)
        whole = self.described.compiled
        return rewrite(whole.graph, shapes_of(whole.graph, self.described.tensors), whole.settings)

    def ir(self) -> str:
        return to_text(self.parsed, notes=True)

    def simplified(self) -> str:
        return to_text(self.graph, notes=True)

    def tree(self) -> str:
        _ = self.compiled  # first, so that the time which it reports has all the compiling
        programs = [step.program for step in self.request.planned().forward.steps if isinstance(step, Launch)]
        stages = [stage for each in programs if isinstance(each, CudaProgram) for stage in each.program.stages]
        if not stages and any(each.kernels for each in programs):
            return "none: attention's kernels have the function in their loops"
        return stages_text(stages) or f"none: {'the interpreter' if programs else 'PyTorch'} runs it all"

    def backward(self) -> str:
        described = replace(self.example, grad=True).request(self.device).describe()
        if (training := described.training) is None:
            return "none: no output has a gradient"
        backward = Backwards(training, described.tensors).given(training.differentiable)
        return to_text(backward.compiled.graph, notes=True)

    def schedule(self) -> str:
        report = self.compiled
        lines = [*report.steps, *report.backward_choices[:1], *report.backward_steps]
        return "\n".join([*lines, f"compiled in {report.seconds:.2f} s"])

    def source(self) -> str:
        kernels = [*self.compiled.kernels, *self.compiled.backward_kernels]
        return "\n".join(f"// {kernel.name}\n{kernel.source}" for kernel in kernels).rstrip() or "// no kernel"

    def kernels(self) -> str:
        return str(self.compiled)
