"""What `plan.compile` gives."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from evtc import private
from evtc.api.planner import Described, Functions, Planner, bind_function
from evtc.compiler.operands import allows_tf32, is_host_scalar
from evtc.compiler.outputs import as_outputs, find_aliases
from evtc.compiler.training import Backward, Backwards
from evtc.frontend.autocast import autocast_dtype
from evtc.frontend.composer import KINDS, Composer, function_name
from evtc.ir.graph import Graph
from evtc.ir.labels import dtype_label
from evtc.ir.schedule import Launch, Schedule
from evtc.ir.stage import Buffer


def ambient_modes() -> tuple[Any, ...]:
    """The settings of PyTorch that change a call's kernels, apart from grad mode."""
    return autocast_dtype("cpu"), autocast_dtype("cuda"), allows_tf32(), torch.get_default_dtype()


@dataclass(frozen=True)
class Planned:
    """A call's schedules, built and not run."""

    described: Described
    forward: Schedule

    @property
    def active(self) -> tuple[int, ...]:
        """The outputs that take a gradient."""
        training = self.described.training
        return training.differentiable if training else ()

    @functools.cached_property
    def backward(self) -> Schedule | None:
        return self.backward_for(self.active)[1] if self.active else None

    def backward_for(self, given: tuple[int, ...], may_join: bool = True) -> tuple[Backward, Schedule]:
        """For a contiguous gradient of each of these outputs."""
        training, tensors = self.described.training, self.described.tensors
        assert training is not None
        seed = [torch.empty(2, dtype=torch.int64, device="meta")] * (training.graph.seed is not None)
        outputs = [_blank(view.buffer) for view in self.forward.outputs]
        pool = [*(x.detach() if is_host_scalar(x) else as_meta(x) for x in tensors), *seed, *outputs]
        derived = Backwards(training, tensors, may_join).given(given)
        saved = [*(pool[position] for position in training.saved), *(outputs[i] for i in given)]
        return derived, derived.compiled.build(saved, running=False, device=training.forward.device(tensors)).schedule


@dataclass(frozen=True, eq=False, repr=False)
class Request:
    """A call of `plan.compile`, which an export plans again."""

    planner: Planner
    settings: tuple[Any, ...]
    operands: Sequence[Any]
    functions: Functions
    out: Any
    grad: bool = field(default_factory=torch.is_grad_enabled)
    modes: tuple[Any, ...] = field(default_factory=ambient_modes)

    @property
    def name(self) -> str:
        fn = self.functions[0][0]
        return "attention" if fn is None and self.planner.kind == "attention" else function_name(fn)

    @functools.cached_property
    def device(self) -> torch.device:
        return self.operands[0].device if self.operands else self.describe().composer.device()

    def describe(self) -> Described:
        return self.planner.describe(self.settings, self.operands, self.functions, self.out)

    def graph_on(self, device: torch.device) -> Graph:
        """What the call would mean there, under that device's autocast."""
        bind = functools.partial(bind_function, self.functions)
        composer = Composer(self.operands, self.functions, False, lambda index, spec, _: bind(index, spec, device))
        return composer.graph(KINDS[self.planner.kind](composer, *self.settings))

    def planned(self) -> Planned:
        described = self.describe()
        compiled, tensors = described.forward, described.tensors
        outs = () if self.out is None else as_outputs(described.result.flatten_out(self.out))
        aliases = find_aliases(tensors, compiled.names, compiled.operands, outs)
        return Planned(described, compiled.build(tensors, outs, aliases, running=False).schedule)


@dataclass(frozen=True, repr=False)
class Compiled:
    """A call's kernels, each with `.name`, `.source`, `.cubin`, `.registers` and `.spill_bytes`. It prints a report."""

    title: str
    kernels: Sequence[Any]
    choices: Sequence[str]  # which kernel and config, and any copy
    backward_kernels: Sequence[Any] = ()  # when every output has a gradient; the GEMMs left to PyTorch are not here
    backward_choices: Sequence[str] = ()  # what is saved, then as `choices`
    request: Request | None = field(default=None, compare=False)
    steps: Sequence[str] = ()  # the schedule: what each step reads and writes, and each temporary's bytes
    backward_steps: Sequence[str] = ()
    seconds: float = field(default=0.0, compare=False)  # from the function's source to loadable kernels
    exporter: ClassVar[Callable[..., Path]]  # `evtc.tools` sets it

    def __repr__(self) -> str:
        forward = [*self.steps, *self.choices, *map(str, self.kernels)]
        backward = [*self.backward_choices[:1], *self.backward_steps, *self.backward_choices[1:]]
        spent = [f"compiled in {self.seconds:.2f} s"] * bool(self.seconds)
        return "\n  ".join([self.title, *forward, *backward, *map(str, self.backward_kernels), *spent])

    def export(
        self,
        folder: str | os.PathLike[str],
        kind: str = "extension",
        *,
        name: str | None = None,
        also: Iterable["Compiled"] = (),
        multiprocessors: int | None = None,
    ) -> Path:
        """Write this call out, for use where nothing is to be compiled, and give the folder.

        Args:
            folder: New, empty, or an earlier export of the same kind.
            kind: "extension", a PyTorch op that needs no evtc; "evt", a header for stock CUTLASS; or "cache", a
                folder for `EVTC_CACHE_DIR`.
            name: The package's, or the header's and its namespace's. By default `evtc_` and the function's.
            also: More results of `compile`: the extension's other shapes and GPUs, or any calls for the cache.
            multiprocessors: Those of the GPU that will run it, if that is not the best-known card of the plan's `arch`.
        """
        return Compiled.exporter([self, *also], folder, kind, name, multiprocessors)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is the report alone: the request holds the user's function and tensors."""
        return {**vars(self), "request": None}


def report(planner: Planner, settings: Any, operands: Any, functions: Functions, out: Any) -> Compiled:
    return report_of(Request(planner, settings, *_without_history((operands, functions, out))))


def report_of(request: Request) -> Compiled:
    start, planned = time.perf_counter(), request.planned()
    described, forward = planned.described, planned.forward
    compiled, training = described.compiled, described.training
    inputs = zip(compiled.names[: compiled.operands or None], described.tensors, strict=False)
    outputs = (view.buffer for view in forward.outputs[: len(compiled.graph.outputs)])
    sides = [describe(*each) for each in inputs], [describe(x.name, x) for x in outputs]
    title = f"{compiled.settings.name}: {' -> '.join(map(_listed, sides))}"
    kernels: Sequence[Any] = ()
    choices: Sequence[str] = ()
    if training and planned.backward:
        pool = [*forward.slots[: len(compiled.names)], *(view.buffer for view in forward.outputs)]
        saved = [describe(pool[i].name, pool[i]) for i in training.saved]
        kernels, choices = _programs(planned.backward)
        choices = [f"saved for backward: {', '.join(saved) or 'nothing'}", *choices]
    steps = schedule_lines(forward), schedule_lines(planned.backward) if planned.backward else ()
    return Compiled(title, *_programs(forward), kernels, choices, request, *steps, time.perf_counter() - start)


def _programs(schedule: Schedule) -> tuple[list[Any], list[str]]:
    programs = [step.program for step in schedule.steps if isinstance(step, Launch)]
    lines = [line for report in dict.fromkeys(tuple(program.report) for program in programs) for line in report]
    return [kernel for program in programs for kernel in program.kernels], lines


def schedule_lines(schedule: Schedule) -> list[str]:
    """A step reads what is before its arrow, and is the first to write what follows it."""
    lifetimes, lines = schedule.lifetimes(), []
    returned = {view.slot for view in schedule.outputs}

    counts = Counter(buffer.name for buffer in schedule.slots)
    names = [x.name + f".{slot}" * (counts[x.name] > 1) for slot, x in enumerate(schedule.slots)]

    def made(slot: int) -> str:
        buffer = schedule.slots[slot]
        freed = f" ({buffer.span * buffer.dtype.itemsize:,} bytes, until step {lifetimes[slot][1] + 1})"
        return describe(names[slot], buffer) + freed * (slot not in returned)

    for time_, step in enumerate(schedule.steps):
        new = [slot for slot, (first, _) in lifetimes.items() if first == time_ and slot >= schedule.given]
        old = dict.fromkeys(view.slot for view in step.views if view.slot not in new)
        if isinstance(step, Launch):
            what = " + ".join(kernel.name for kernel in step.program.kernels) or "the interpreter"
            scratch = getattr(step.program, "workspace_bytes", 0)
        else:
            what, scratch = f"torch.{step.op.partition('.')[0]}", 0
        line = f"{time_ + 1}. {what}: {_listed([names[slot] for slot in old])}"
        lines.append(
            line + f" -> {_listed([*map(made, new)])}" * bool(new) + f"; {scratch:,} bytes of scratch" * bool(scratch)
        )
    return lines


def _listed(items: Sequence[str], most: int = 12) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)


def _without_history(call: Any) -> Any:
    """A kept autograd graph holds its saved tensors, and ties its leaves to a stream that no CUDA graph can capture."""
    made = {id(x): x for x in private.tree_leaves(call) if isinstance(x, Tensor) and x.grad_fn is not None}
    leaves = {key: x.detach().requires_grad_() for key, x in made.items()}
    return private.tree_map(lambda x: leaves.get(id(x), x), call) if leaves else call


def _blank(buffer: Buffer) -> Tensor:
    return torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device="meta")


def as_meta(x: Tensor) -> Tensor:
    """With the same strides and alignment."""
    meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return meta.as_strided(x.shape, x.stride(), x.data_ptr() % 16 // x.itemsize)


def describe(name: str, x: Any) -> str:
    return f"{name} {dtype_label(x.dtype)}{list(x.shape)}"
