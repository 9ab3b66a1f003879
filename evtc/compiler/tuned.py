"""Autotuning for programs of stages: their key, their candidate configs, and scratch tensors to time them on."""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc.backends.cuda import analysis
from evtc.backends.cuda.access import gather_of, ragged_axis
from evtc.backends.cuda.config import candidates, check_config, estimate
from evtc.backends.cuda.kernel import Generated
from evtc.backends.cuda.tiling import ceil_div
from evtc.compiler import cuda
from evtc.compiler.cuda import CudaProgram, CudaTarget
from evtc.compiler.tuning import Candidate, Card, Config, Search, bucket, tune
from evtc.compiler.tuning.card import MOST_REPEATS, Call
from evtc.ir.checks import unchecked
from evtc.ir.stage import Access, Buffer, Program, Segment, Store
from evtc.runtime import toolchain
from evtc.runtime.cache import Kernel
from evtc.runtime.launch import Launcher

Given = Sequence[Tensor | None]  # for each of a program's first buffers, a tensor that it only reads, or None
Lower = Callable[[CudaTarget], Program]
_BORROWING = 1.05  # within a bucket, one size's best tiles may leave another's last wave nearly empty


def build(
    lower: Lower, target: CudaTarget, name: str, given: Given, device: torch.device, listed: bool = False
) -> CudaProgram:
    """`cuda.build`, with the config that is fastest."""
    program = lower(target)
    if not _products(program):
        return cuda.build(program, target, name, listed)
    card = Card.find(device, target.arch)
    tuned = tune(search(lower, program, target, name, listed, Scratch(program, given, card)), card)
    chosen, note = _with(target, tuned.config or {}), tuned.note
    if tuned.borrowed and _estimate(program, chosen) > _BORROWING * _estimate(program, target):
        chosen, note = target, "autotuned for another size, whose config suits this one less than the default does"
    built = cuda.build(program if chosen == target else lower(chosen), chosen, name, listed)
    built.report.append(note)
    if tuned.postponed and card:
        inputs = [tensor is not None for tensor in given]
        built.run = Postponed(built.run, card, inputs, functools.partial(build, lower, target, name, listed=listed))
    return built


def search(lower: Lower, program: Program, target: CudaTarget, name: str, listed: bool, scratch: "Scratch") -> Search:
    segments = _products(program)

    def configs() -> list[Config]:
        return [{}, *candidates(_heaviest(program), target.machine, target.config, target.exact)]

    def candidate(config: Config) -> Candidate:
        """It checks no index or divisor, since scratch tensors are random. One that spills may still win."""
        chosen = _with(target, config)
        if config:
            expanded, written = cuda.write(unchecked(lower(chosen)), chosen, name, listed)
        else:  # which kernel is the default depends on which spill
            built = cuda.build(unchecked(program), target, name, listed)
            expanded, written = built.program, [generated for generated, _ in built.built]
        return Candidate([(each.name, each.source) for each in written], functools.partial(bind, expanded, written))

    def bind(expanded: Program, written: Sequence[Generated], kernels: Sequence[Kernel]) -> Call:
        launcher = Launcher(expanded, list(zip(map(_without_scalars, written), kernels, strict=True)))
        turns = itertools.cycle(scratch.sets)
        return lambda: launcher.run(next(turns), {})

    sizes = _sizes(segments, listed)
    facts = sorted({repr(_kind(segment)) for segment in segments})
    key = repr((facts, sizes, listed, target.config, target.exact, target.tf32, toolchain.headers_digest()))
    first = segments[0]
    exact = (*first.sizes[:-1], first.sizes[-1] * len(first.b), first.total_depth)
    title = f"{name} {'×'.join(map(str, exact))}" + f" and {len(segments) - 1} more" * (len(segments) > 1)
    return Search(title, key, configs, candidate)


def _products(program: Program) -> list[Segment]:
    return [segment for stage in program.stages for segment in stage.segments if segment.a is not None]


def _heaviest(program: Program) -> Sequence[Segment]:
    """The segments of the stage that multiplies most."""
    return max(
        (stage.segments for stage in program.stages), key=lambda xs: sum(math.prod(x.sizes) * x.total_depth for x in xs)
    )


def _estimate(program: Program, target: CudaTarget) -> float:
    return estimate(_heaviest(program), target.machine, target.config, target.exact)


def _with(target: CudaTarget, config: Config) -> CudaTarget:
    return replace(target, config=check_config({**config, **dict(target.config)}))


def _sizes(segments: Sequence[Segment], listed: bool) -> list[tuple[int, ...]]:
    """The batch, M, N and K. Those that count tokens are bucketed, which in a list of groups may be any."""
    sizes = [(math.prod(s.sizes[:-2]), s.sizes[-2], s.sizes[-1] * len(s.b), s.total_depth) for s in segments]
    if listed:
        batches, *others = zip(*sizes, strict=True)
        return [(bucket(sum(batches)), *(bucket(round(statistics.mean(each))) for each in others))]
    return [
        (bucket(batch), bucket(m), n, bucket(k) if ragged_axis(segment) == "depth" else k)
        for segment, (batch, m, n, k) in zip(segments, sizes, strict=True)
    ]


def _kind(segment: Segment) -> tuple[Any, ...]:
    """What a segment's speed depends on beside its sizes."""

    def layout(access: Access | None) -> Any:
        if access is None or access.buffer is None:
            return None
        dtype, strides = access.buffer.dtype, access.strides[len(segment.sizes) - 2 :]
        steps = [
            stride if stride in (0, 1) else "odd" if stride * dtype.itemsize % 16 else "wide" for stride in strides
        ]
        return dtype, access.buffer.aligned, steps, *["gathered"] * bool(access.buffer.gather)

    ops = [(node.op, node.dtype) for node in analysis.body(segment)]
    writes = [layout(w.to) if isinstance(w, Store) else (w.kind, w.over_rows, w.over_cols) for w in segment.writes]
    read = (segment.a, *segment.b, *segment.reads, *(each and each.at for each in segment.scales))
    return ops, writes, [*map(layout, read)], ragged_axis(segment)


def _without_scalars(generated: Generated) -> Generated:
    """Numbers are left at 0. They change no kernel's time, and a backward that is only compiled has none."""
    launches = tuple((replace(record, scalars=[]), blocks) for record, blocks in generated.launches)
    return replace(generated, launches=launches)


class Scratch:
    """Tensors to run a program on: the user's where it only reads them, and new ones in place of the rest."""

    def __init__(self, program: Program, given: Given, card: Card | None) -> None:
        self.program, self.given, self.card = program, given, card

    @functools.cached_property
    def sets(self) -> list[list[Tensor]]:
        """Calls take turns among several with their own weights, since a model finds no weight in L2."""
        assert self.card is not None
        device, buffers = self.card.device, self.program.buffers
        generator = torch.Generator(device).manual_seed(0)
        segments = [segment for stage in self.program.stages for segment in stage.segments]
        totals = {segment.groups.offs: segment.groups.total for segment in segments if segment.groups}
        weights = {part.buffer for segment in segments for each in segment.factors for part in each.b}
        gathers = (gather_of(operand) for segment in segments for operand in (segment.a, *segment.b))
        rows = {gather.indices: max(gather.table.shape[0], 1) for gather in gathers if gather}

        def tensor(buffer: Buffer, given: Tensor | None) -> Tensor:
            if given is not None and given.device == device:
                return given
            if buffer in rows:  # random bytes would be clamped to two rows, which stay in the cache
                return torch.randint(rows[buffer], (buffer.span,), generator=generator, device=device).to(buffer.dtype)
            return _offsets(buffer, totals[buffer], device) if buffer in totals else _random(buffer, generator)

        first = [tensor(*pair) for pair in itertools.zip_longest(buffers, self.given)]
        size = sum(buffer.span * buffer.dtype.itemsize for buffer in buffers if buffer in weights)
        copies = min(ceil_div(2 * self.card.cache_bytes, max(size, 1)), MOST_REPEATS) - 1
        pairs = list(zip(buffers, first, strict=True))
        return [first, *([_random(b, generator) if b in weights else x for b, x in pairs] for _ in range(copies))]


def _random(buffer: Buffer, generator: torch.Generator) -> Tensor:
    """A kernel takes only its address. It is not zeros, on which a GPU draws less power and runs faster."""
    span, dtype, device = buffer.span, buffer.dtype, generator.device
    if dtype.is_floating_point:
        drawn = dtype if dtype.itemsize > 1 else torch.float16
        return torch.randn(span, generator=generator, dtype=drawn, device=device).to(dtype)
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (span * dtype.itemsize,), generator=generator, dtype=torch.uint8, device=device)


def _offsets(buffer: Buffer, total: int, device: torch.device) -> Tensor:
    """Groups as uneven as if each row chose one at random."""
    count, draw = buffer.shape[0], random.Random(0)
    mean = max(total / max(count, 1), 1)
    ends = list(itertools.accumulate(max(draw.gauss(mean, mean**0.5), 0.5) for _ in range(count)))
    offs = torch.tensor([round(end * total / ends[-1]) for end in ends], dtype=buffer.dtype, device="cpu")
    return offs.repeat_interleave(max(buffer.strides[0], 1)).to(device)


class Postponed:
    """Runs a program that was built in a graph capture, and tunes it on its first call outside one."""

    def __init__(self, run: Any, card: Card, inputs: Sequence[bool], rebuild: Callable[..., CudaProgram]) -> None:
        self.run, self.card, self.inputs = run, card, inputs
        self.rebuild: Callable[..., CudaProgram] | None = rebuild

    def __call__(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        if self.rebuild and not self.card.is_capturing():
            given = [tensor if is_input else None for tensor, is_input in zip(tensors, self.inputs, strict=False)]
            self.run, self.rebuild = self.rebuild(given, self.card.device).run, None
        self.run(tensors, numbers)
