"""Chooses a sweep's kernel, and builds it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.backends.cuda import analysis
from evtc.backends.cuda.config import best_kernel
from evtc.backends.cuda.cost import MAX_UNROLLED
from evtc.backends.cuda.kernel import Generated
from evtc.backends.cuda.machine import Machine
from evtc.backends.cuda.scores import exact_in
from evtc.backends.cuda.sweep import SweepWriter, padded_widths
from evtc.backends.cuda.sweep_helpers import Workspace, workspace
from evtc.backends.cuda.tiling import Tiling
from evtc.compiler import cuda
from evtc.compiler.options import Options
from evtc.compiler.tuned import Given, Postponed, Scratch
from evtc.compiler.tuning import Candidate, Card, Config, Search, bucket, tune
from evtc.compiler.tuning.card import Call
from evtc.errors import OperandError
from evtc.ir.checks import unchecked_sweep
from evtc.ir.stage import Program
from evtc.ir.sweep import MAX_WIDTH, PLAIN, Sweep
from evtc.lowering.modifier import ROW_OFFSET
from evtc.runtime import toolchain
from evtc.runtime.cache import Kernel
from evtc.runtime.launch import Launcher

_CHOICES = ("kernel", "tile_n", "pingpong", "stages")
_STEPS = {"hopper": (128, 96, 64, 32), "portable": (64, 32)}  # columns
_SMALL_SPILL = 64  # bytes, which cost less than a shorter step would
_MASKED_SPILL = 400  # the same under a mask, where a plain step has few; and with dq, which saves a sweep
_SMALL_SUMS = 2**24  # elements
_Compiled = list[tuple[Generated, Kernel]]


def check_config(config: Any) -> None:
    for key in dict(cuda.check_config(config)).keys() - _CHOICES:
        raise OperandError(f"attention's config has no choice {key!r}", advice=f"It has {', '.join(_CHOICES)}.")


def build(
    sweep: Sweep, options: Options, gpu: tuple[str, int], name: str, examples: Given, device: torch.device
) -> cuda.CudaProgram | None:
    """`examples` are for tuning. A config that is also for other products may have choices that are passed over.

    None, if the sweep is to give dq too, and no kernel does that well.
    """
    _check(sweep)
    machine = Machine(*gpu, tf32=False)
    choices = {key: value for key, value in cuda.check_config(options.config) if key in _CHOICES}
    writers = _writers(sweep, machine, choices)
    if sweep.dq and not any(map(_fits_cache, writers)):
        return None
    space = workspace(sweep, [writer.tiling for writer in writers])
    if sweep.dq and space.pieces and space.pieces.span > 4 * math.prod(sweep.dq.shape) + _SMALL_SUMS:
        return None  # a few queries, or a narrow head, would be padded to whole pieces
    program = Program(sweep.buffers, tuple(filter(None, space)), ())
    tiling, compiled = _default(writers, name, space)
    if sweep.dq and _own(compiled).spill_bytes > _MASKED_SPILL:
        return None
    card, tuned = Card.find(device, machine.arch) if options.autotune else None, None
    if options.autotune and not sweep.dq:
        given = [*examples]
        if sweep.cells and card:  # the mask is not known yet
            given[-1] = torch.full((sweep.cells.span,), PLAIN, dtype=sweep.cells.dtype, device=card.device)
        tuned = tune(_search(sweep, machine, choices, tiling, name, space, Scratch(program, given, card)), card)
        if tuned.config:
            tiling = replace(tiling, **tuned.config)
            compiled = _compile(SweepWriter(sweep, tiling, machine), name, space)
    line = f"{_own(compiled).name}: {tiling.kernel}, {tiling.tile_m} rows by {tiling.tile_n} columns a step"
    line += ", with dq" * bool(sweep.dq)
    built = cuda.CudaProgram(program, compiled, [line, tuned.note] if tuned else [line])
    if tuned and tuned.postponed and card:
        inputs = [tensor is not None for tensor in examples]
        rebuild: Any = functools.partial(build, sweep, options, gpu, name)  # without dq, it gives a program
        built.run = Postponed(built.run, card, inputs, rebuild)
    return built


def _check(sweep: Sweep) -> None:
    if sweep.streamed[0].dtype == torch.float32:
        raise OperandError(
            "attention's kernels take bfloat16 or float16, and `q` is float32",
            advice="Cast q, k and v, or call under torch.autocast.",
        )
    if max(sweep.widths) > MAX_WIDTH:
        raise OperandError(f"attention's kernels take head sizes up to {MAX_WIDTH}, not {max(sweep.widths)}")


def _writers(sweep: Sweep, machine: Machine, choices: Mapping[str, Any]) -> list[SweepWriter]:
    """Those whose step fits shared memory and, by its accumulators, the registers. The longest is first."""
    kernel = best_kernel(machine, choices.get("kernel"))
    summed = sum(width for width, to in zip(padded_widths(sweep), sweep.sums, strict=True) if to)
    # In registers: a forward holds one step's scores beside the packed weights of the step before.
    longest = (176 - summed / 2) / 0.75 if sweep.kind == "forward" else (192 - summed / 2) * 2 / len(sweep.resident)
    steps = [n for n in _STEPS[kernel] if n <= max(min(longest, choices.get("tile_n", n)), 32)]
    rows, pingpong = 128 if kernel == "hopper" else 64, choices.get("pingpong", True)
    tilings = [Tiling(kernel, rows, n, pingpong, stages=choices.get("stages", 0)) for n in steps]
    writers = [writer for tiling in tilings if (writer := SweepWriter(sweep, tiling, machine)).fits]
    if not writers and not sweep.dq:
        raise OperandError(f"no {kernel} kernel has the shared memory for these head sizes on {machine.arch}")
    return writers


def _default(writers: Sequence[SweepWriter], name: str, space: Workspace) -> tuple[Tiling, _Compiled]:
    """The longest step whose code fits the instruction cache and does not spill."""
    built = []
    for writer in [*filter(_fits_cache, writers)] or writers[-1:]:
        compiled = _compile(writer, name, space)
        built.append((_own(compiled).spill_bytes, writer.tiling, compiled))
        if built[-1][0] <= (_MASKED_SPILL if writer.sweep.cells else _SMALL_SPILL):
            break
    return min(built, key=lambda each: each[0])[1:]


def _fits_cache(writer: SweepWriter) -> bool:
    return writer.tiling.tile_n // 2 * analysis.weight(writer.sweep.segment, exact_in(writer.sweep)) <= MAX_UNROLLED


def _own(compiled: _Compiled) -> Kernel:
    return next(kernel for generated, kernel in compiled if generated.shared_bytes)


def _compile(writer: SweepWriter, name: str, space: Workspace) -> _Compiled:
    written = writer.write(name, space)
    return [*zip(written, cuda.compiled(written, writer.machine.arch), strict=True)]


def _search(
    sweep: Sweep,
    machine: Machine,
    choices: Mapping[str, Any],
    default: Tiling,
    name: str,
    space: Workspace,
    scratch: Scratch,
) -> Search:
    steps = [writer.tiling.tile_n for writer in _writers(sweep, machine, choices)]
    turns = [True, False] if default.kernel == "hopper" and "pingpong" not in choices else [default.pingpong]
    configs: list[Config] = [{"tile_n": n, "pingpong": each} for n in steps[:3] for each in turns]
    configs = [{}, *(config for config in configs if replace(default, **config) != default)]

    def candidate(config: Config) -> Candidate:
        if config not in configs:
            raise OperandError(f"attention cannot run with the config {config}")
        writer = SweepWriter(unchecked_sweep(sweep), replace(default, **config), machine)
        generated = writer.write(name, space)
        return Candidate([(each.name, each.source) for each in generated], functools.partial(bind, generated))

    def with_shift_alone(generated: Generated) -> Generated:
        ((record, blocks),) = generated.launches
        record = replace(record, scalars=[x for x in record.scalars if x.source is sweep.shift])
        return replace(generated, launches=((record, blocks),))

    def bind(generated: Sequence[Generated], kernels: Sequence[Kernel]) -> Call:
        # The modifier's numbers change no kernel's time, and are left at 0. The queries are taken to be the last.
        launcher = Launcher(scratch.program, [*zip(map(with_shift_alone, generated), kernels, strict=True)])
        ahead = (rows - cols if sweep.kind == "keys" else cols - rows) if sweep.causal else 0
        return functools.partial(launcher.run, scratch.sets[0], {ROW_OFFSET.attrs[0]: max(ahead, 0)})

    *batch, rows, cols = sweep.segment.sizes
    sizes = [bucket(n) for n in (math.prod(batch), rows, cols)]
    key = repr((candidate({}).sources[-1][0], sizes, sweep.causal, sorted(choices.items()), toolchain.headers_digest()))
    return Search(f"{name} attention, {sweep.kind} {rows}×{cols}", key, lambda: configs, candidate)
