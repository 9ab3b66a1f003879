"""Measures one workload: every entrant is checked, and then those that are right race."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from evtc.tools.bench import race
from evtc.tools.bench.cases import Case
from evtc.tools.bench.machine import floor_microseconds
from evtc.tools.bench.oracle import assert_accurate, relative_error
from evtc.tools.bench.workloads import Problem, Workload

RIVALS = ("bare", "eager", "compile", "max-autotune", "cublaslt", "quack", "flash_attn", "autotune", "alone")
_RIVAL_ERROR = 0.02  # and four times eager's: a rival is held to no promise, only to computing the same thing


@dataclass(frozen=True)
class Field:
    """Who races, beside evtc at its default config."""

    rivals: Sequence[str] = RIVALS
    configs: Sequence[Any] = ()

    def plans(self, workload: Workload) -> dict[str, dict[str, Any]]:
        """The options of evtc's entrants."""
        found: dict[str, dict[str, Any]] = {"evtc": {"config": workload.config}}
        if "autotune" in self.rivals and workload.has_plan:
            found["autotune"] = {"config": workload.config, "autotune": True}
        return found | {f"config={json.dumps(config)}": {"config": config} for config in self.configs}

    def others(self, workload: Workload) -> list[str]:
        return [name for name in (*workload.rivals, *workload.peers) if name.split()[0] in self.rivals]


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def made(workload: Workload, device: str) -> Iterator[Case]:
    with matmul_precision(workload.precision), torch.no_grad():
        torch.manual_seed(0)
        yield workload.make(Problem(*workload.shape, device))


def call_of(name: str, workload: Workload, case: Case, field: Field) -> race.Call:
    if options := field.plans(workload).get(name):
        return case.fused(**options)
    return workload.peers[name](case) if name in workload.peers else case.rival(name)


def measure(workload: Workload, device: str, field: Field, failed: Mapping[str, str] | None = None) -> dict[str, Any]:
    """A row of the results. `failed` has the reason of each entrant that is known to fail."""
    failures, plans, calls, kernels = dict(failed or {}), field.plans(workload), {}, {}
    with made(workload, device) as case:
        judge = _Judge(case)
        for name in [name for name in (*plans, *field.others(workload)) if name not in failures]:
            with _recording(failures, name):
                call = call_of(name, workload, case, field)
                judge.check(name, call(), is_own=name in plans)
                if name in plans and (compiled := case.compile(**plans[name])):
                    kernels[name] = _kernels(compiled)
                calls[name] = call
        weighed = [name for name in calls if name != "bare"] if workload.memory and device == "cuda" else []
        memory = {name: race.peak_bytes(calls[name]) for name in weighed}
        timers = {}
        for name, call in calls.items():
            with _recording(failures, name):
                timers[name] = race.timer(call, device, workload.graphs, case.period)
                if workload.held and name != "alone" and device == "cuda":
                    from evtc.tools.bench.sharing import sharing  # with it comes the driver

                    timers[name] = sharing(timers[name], workload.held)
        times, (flops, inputs) = race.medians(timers), case.work()
        moved = _bytes(inputs) + judge.result_bytes
        floor = floor_microseconds(flops, moved, inputs[0].dtype) if device == "cuda" else None
    return {
        **outline(workload),
        "microseconds": {name: round(time, 2) for name, time in times.items()},
        "errors": judge.errors,
        "failures": failures,
        "floor": {"flops": flops, "bytes": moved, "microseconds": floor},
        "kernels": kernels,
        "peak_bytes": memory,
    }


def outline(workload: Workload) -> dict[str, Any]:
    """A row with no figures."""
    facts = {"title": workload.title, "shape": workload.shape, "target": workload.target, "memory": workload.memory}
    return facts | {key: {} for key in ("microseconds", "errors", "failures", "floor", "kernels", "peak_bytes")}


class _Judge:
    """Holds evtc to its promise, and notes each entrant's error against float64."""

    def __init__(self, case: Case) -> None:
        self.case, self.result_bytes = case, 0
        self.errors: dict[str, float] = {}
        self.eager = None
        if compared := case.compare(case.rival("eager")()):
            self.eager, self.errors["eager"] = None if case.is_random else compared[0], relative_error(*compared)

    def check(self, name: str, result: Any, is_own: bool) -> None:
        if name in ("bare", "eager"):
            return
        self.result_bytes = self.result_bytes or _bytes(result)
        if compared := self.case.compare(result):
            self.errors[name] = error = relative_error(*compared)
            if is_own:
                assert_accurate(*compared, self.eager)
            elif not error <= _RIVAL_ERROR + 4 * self.errors.get("eager", 0):
                raise AssertionError(f"its result is off by {error:.2g} of the norm")


def _bytes(tensors: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(tensors) if isinstance(x, Tensor))


def _kernels(compiled: Any) -> dict[str, Any]:
    built = [*compiled.kernels, *compiled.backward_kernels]
    return {
        "choices": [*compiled.choices, *compiled.backward_choices],
        "registers": [kernel.registers for kernel in built],
        "spill_bytes": sum(kernel.spill_bytes for kernel in built),
    }


@contextlib.contextmanager
def _recording(failures: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures[name] = describe(error)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1500]
