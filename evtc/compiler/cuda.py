"""A program of stages becomes kernels for one kind of GPU."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.config import Choices, check_config, judge_tilings, ranked
from evtc.backends.cuda.copies import Copies
from evtc.backends.cuda.cost import Exact
from evtc.backends.cuda.kernel import Generated, KernelWriter
from evtc.backends.cuda.machine import MEMORY_RATES, Machine
from evtc.backends.cuda.record import check_accesses
from evtc.backends.cuda.tiling import Tiling, frame_of, part_width
from evtc.errors import OperandError
from evtc.ir.node import Node
from evtc.ir.stage import Buffer, Program, Segment, Stage
from evtc.lowering.split_k import split_k
from evtc.lowering.swap import swapped
from evtc.runtime import driver
from evtc.runtime.cache import Kernel, compile_kernel, compile_kernels
from evtc.runtime.context import holding
from evtc.runtime.launch import Launcher

__all__ = ["CudaProgram", "CudaTarget", "build", "check_config", "describe_device", "together", "write"]

_RETRIES = 3  # other tilings that are tried when a kernel spills
_HARMLESS = 128  # bytes of spills, which cost Hopper's kernel less than a smaller tile does
Drafts = set[tuple[str, tuple[str, str]]]  # each kernel's architecture, and its name and source
_drafts: ContextVar[Drafts | None] = ContextVar("drafts", default=None)
_assumed_rate: ContextVar[float | None] = ContextVar("memory_rate", default=None)


@cache
def describe_device(device: torch.device) -> tuple[str, int]:
    if torch.version.hip:
        raise OperandError(
            "this torch is built for ROCm, and evtc's kernels run only on NVIDIA's GPUs",
            advice="Call the function in plain PyTorch, or move the tensors to the CPU.",
        )
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise OperandError(
            f"{properties.name} has compute capability {properties.major}.{properties.minor}, and evtc needs 8.0",
            advice="Use a GPU from Ampere on, or move the tensors to the CPU.",
        )
    arch = f"sm_{properties.major}{properties.minor}"
    return "sm_90a" if arch == "sm_90" else arch, properties.multi_processor_count


def memory_rate(device: torch.device, arch: str | None = None) -> float:
    """What the cost model takes the card's to be. With an `arch`, tensors that are on no GPU stand for none here."""
    if assumed := _assumed_rate.get():
        return assumed
    if device.type != "cuda" and (arch or not torch.cuda.is_available()):
        return MEMORY_RATES[-1]
    found = driver.memory_rate(torch.cuda.current_device() if device.index is None else device.index) / 1e9
    return min(MEMORY_RATES, key=lambda rate: abs(rate - found))


def assuming_memory(rate: float) -> contextlib.AbstractContextManager[float]:
    return holding(_assumed_rate, rate)


@dataclass(frozen=True)
class CudaTarget:
    arch: str
    multiprocessors: int
    config: Choices
    exact: Exact
    tf32: bool
    memory_rate: float = MEMORY_RATES[-1]
    pinned: tuple[Tiling, ...] = ()  # every product's config, where several programs share their kernels
    max_parts = 4
    max_segments = 8

    @property
    def machine(self) -> Machine:
        return Machine(self.arch, self.multiprocessors, self.tf32, self.memory_rate)

    def row_limit(self, parts: int) -> int:
        return part_width(dict(self.config).get("tile_n", 256), parts, 256) if parts else 2**31

    def schedule(self, segments: Sequence[Segment]) -> tuple[tuple[Tiling, ...], list[tuple[int, int]]]:
        """The config is the chosen tiling, then those that could take its place."""
        for segment in segments:
            check_accesses(segment)
        if segments[0].a is None:
            return (Tiling(),), _tiles(segments, Tiling())
        if self.pinned:
            return self.pinned, _tiles(segments, self.pinned[0])
        tilings = judge_tilings(segments, self.machine, self.config, self.exact)
        best = next(ranked(tilings))
        tiles = _tiles(segments, best)
        others = [x for x in tilings if x is not best and _expansion(x) == _expansion(best)]
        if any(analysis.partials(segment) for segment in segments):
            others = [other for other in others if _tiles(segments, other) == tiles]
        return (best, *others), tiles


def _expansion(tiling: Tiling) -> tuple[object, ...]:
    """What `_expand` goes by."""
    return tiling.kernel, tiling.splits, tiling.swap


def _tiles(segments: Sequence[Segment], tiling: Tiling) -> list[tuple[int, int]]:
    if tiling.splits > 1:
        segments = [split_k(segment, tiling.splits)[1] for segment in segments]
    return [frame_of(segment, tiling).tile(segment) for segment in segments]


class CudaProgram:
    def __init__(self, program: Program, built: Sequence[tuple[Generated, Kernel]], report: Sequence[str]) -> None:
        self.program, self.built = program, built
        self.kernels = [kernel for _, kernel in built]
        self.report = list(report)
        self._launcher = Launcher(program, built)
        self.places, self.workspace_bytes = self._launcher.places, self._launcher.workspace_bytes
        self.run: Callable[..., None] = self._launcher.run

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """For a template, whose copies are only run."""
        return CudaProgram, (replace(self.program, stages=()), self.built, self.report)


def together(lowerings: Sequence[Callable[[CudaTarget], Program]], target: CudaTarget) -> Program:
    """Independent programs in the launches of one. It runs on all of their buffers, one program's after another's."""
    provisional = replace(target, pinned=(Tiling("portable", 64, 256),))
    programs = [lowering(provisional) for lowering in lowerings]
    products = [[s for stage in program.stages for s in stage.segments if s.a is not None] for program in programs]
    config = target.schedule([s for segments in products for s in segments])[0] if any(products) else ()
    for number, segments in enumerate(products):
        if any(map(analysis.partials, segments)):  # only where partial results go depends on the tiling
            programs[number] = lowerings[number](replace(target, pinned=config))

    stages = []
    queues = [deque(program.stages) for program in programs]
    while queues := [queue for queue in queues if queue]:
        multiplying = [queue for queue in queues if any(stage.segments[0].a is not None for stage in queue)]
        # Every product goes in the same launch, so what must come before one goes first.
        ready = [queue for queue in multiplying if queue[0].segments[0].a is None] or multiplying or queues
        segments = [segment for queue in ready for segment in queue.popleft().segments]
        stages.append(Stage(tuple(segments), (Tiling(),) if segments[0].a is None else config))
    buffers = tuple(buffer for program in programs for buffer in program.buffers)
    temporaries = tuple(buffer for program in programs for buffer in program.temporaries)
    return Program(buffers, temporaries, tuple(stages))


def drafting() -> contextlib.AbstractContextManager[Drafts]:
    """Within, `build` compiles nothing, so its programs cannot run. It only adds their kernels to the set."""
    return holding(_drafts, set())


def drafted(sources: Sequence[tuple[str, str]], arch: str) -> list[Kernel]:
    """Within `drafting`, a blank kernel for each. Outside it, none."""
    if (drafts := _drafts.get()) is None:
        return []
    drafts.update((arch, source) for source in sources)
    return [Kernel(*source, b"", 0, 0) for source in sources]


def build(program: Program, target: CudaTarget, name: str, listed: bool = False) -> CudaProgram:
    """A program from `together` is `listed`."""
    program, copied = _expand(program)
    choices = _choose(program, target, name, listed)
    sources = [(choice.generated.name, choice.generated.source) for choice in choices]
    kernels = drafted(sources, target.arch) or compile_kernels(sources, target.arch)
    built = [choice.without_spills(kernel) for choice, kernel in zip(choices, kernels, strict=True)]
    report = [f"{choice.generated.name}: {choice.tiling}" for choice in choices]
    report += [
        f"copies {buffer.name} into padded rows, since its strides or alignment suit no wide load" for buffer in copied
    ]
    return CudaProgram(program, built, report)


def write(program: Program, target: CudaTarget, name: str, listed: bool) -> tuple[Program, list[Generated]]:
    """What `build` would compile first, and the program that those kernels run."""
    program, _ = _expand(program)
    return program, [choice.generated for choice in _choose(program, target, name, listed)]


def _choose(program: Program, target: CudaTarget, name: str, listed: bool) -> "list[_Choice]":
    exact = analysis.exact_by_stage(program, target.exact == "all")
    return [_Choice(stage, nodes, target, name, listed) for stage, nodes in zip(program.stages, exact, strict=True)]


def _expand(program: Program) -> tuple[Program, list[Buffer]]:
    """Adds the stages that copy operands and that finish split-K, and says what was copied."""
    stages: list[Stage] = []
    copied: list[Buffer] = []
    sums: list[Buffer] = []
    for stage in program.stages:
        tiling = stage.config[0]
        if tiling.kernel == "stream":
            stages.append(stage)
            continue
        copies = Copies(tiling.kernel)
        stage = replace(stage, segments=tuple(copies.apply(swapped(x) if tiling.swap else x) for x in stage.segments))
        if copies.segments:
            stages.append(Stage(tuple(copies.segments), (Tiling(),)))
            copied += copies.buffers
        if tiling.splits == 1:
            stages.append(stage)
            continue
        multiply, finish, buffers = zip(*(split_k(segment, tiling.splits) for segment in stage.segments), strict=True)
        stages += [Stage(multiply, stage.config), Stage(finish, (Tiling(),))]
        sums += buffers
    return Program(program.buffers, (*program.temporaries, *copied, *sums), tuple(stages)), copied


class _Choice:
    """A stage's kernel: with the first tiling that fits shared memory, and the registers too if any does."""

    def __init__(
        self, stage: Stage, exact: Sequence[frozenset[Node]], target: CudaTarget, name: str, listed: bool
    ) -> None:
        self.name, self.arch = name, target.arch
        tilings = chain(stage.config[:1], ranked(stage.config[1:]))
        self.writers = (KernelWriter(stage.segments, exact, tiling, target.machine, listed) for tiling in tilings)
        first = next(self.writers)
        writer = first if first.fits else next((other for other in self.writers if other.fits), first)
        self.tiling, self.generated = writer.tiling, writer.write(name)

    def without_spills(self, kernel: Kernel) -> tuple[Generated, Kernel]:
        share, tries = self.tiling.thread_share, 0
        while kernel.spill_bytes > (_HARMLESS if self.tiling.kernel == "hopper" else 0) and tries < _RETRIES:
            writer = next((w for w in self.writers if w.fits and w.tiling.thread_share < share), None)
            if writer is None:
                break
            share, tries = writer.tiling.thread_share, tries + 1
            generated = writer.write(self.name)
            other = compile_kernel(generated.name, generated.source, self.arch)
            if other.spill_bytes < kernel.spill_bytes:
                self.tiling, self.generated, kernel = writer.tiling, generated, other
        return self.generated, kernel
