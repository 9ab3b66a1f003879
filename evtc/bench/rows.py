"""Measures one workload, and prints it as a row of the table."""

import contextlib
import json
import multiprocessing
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from evtc.bench.race import peak_bytes, race
from evtc.bench.workloads import Problem, Workload

RIVALS = ("bare", "eager", "compile")
HEADER = (
    f"{'':9}{'':33}{'M×N×K':18}{'bare µs':>9}{'eager':>7}{'compile':>8}{'evtc':>7}{'evtc µs':>9}"
    f"  {'reached / target':31}{'registers':11}spilled"
)


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def precompile(workloads: Sequence[Workload], configs: Sequence[Any], arch: str) -> None:
    """Fill the kernel cache from meta tensors, in forked processes: NVRTC takes one process's kernels in turn."""
    cases = [(workload, workload.make(Problem(*workload.shape, "meta"))) for workload in workloads]
    jobs = [(workload, case, config) for workload, case in cases for config in [workload.config, *configs]]
    count = min(len(jobs), os.cpu_count() or 1)

    def work(first: int) -> None:
        for workload, case, config in jobs[first::count]:
            with matmul_precision(workload.precision), contextlib.suppress(Exception):  # its row reports a failure
                case.compile(config, arch)

    workers = [multiprocessing.get_context("fork").Process(target=work, args=(i,)) for i in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def measure(workload: Workload, device: str, rivals: Sequence[str], configs: Sequence[Any]) -> dict[str, Any]:
    """Each entrant's microseconds, each evtc entrant's kernels, and the error of each that failed."""
    entrants = {"evtc": workload.config} | {f"evtc {json.dumps(config)}": config for config in configs}
    calls, kernels = {}, {}
    errors: dict[str, str] = {}
    with matmul_precision(workload.precision), torch.no_grad():
        torch.manual_seed(0)
        case = workload.make(Problem(*workload.shape, device))
        for name, config in entrants.items():
            with _recording(errors, name):
                compiled = case.compile(config)
                built = [*compiled.kernels, *compiled.backward_kernels]
                kernels[name] = [(k.name, k.registers, k.spill_bytes) for k in built]
                calls[name] = case.fused(config)
        for name in rivals:
            if calls and name in workload.rivals:
                with _recording(errors, name):
                    call = case.rival(name)
                    call()
                    calls[name] = call
        weighed = [name for name in calls if name != "bare"] if workload.memory and device == "cuda" else []
        memory = {name: peak_bytes(calls[name]) for name in weighed}
        times = race(calls, device, workload.graphs)
        return {"microseconds": times, "kernels": kernels, "errors": errors, "bytes": memory}


@contextlib.contextmanager
def _recording(errors: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors[name] = describe(error)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1500]


def format_row(key: str, workload: Workload, result: Mapping[str, Any]) -> str:
    """Times are multiples of bare's. Each further config has a line of its own."""
    times = result["microseconds"]

    def ratio(name: str) -> str:
        return f"{times[name] / times['bare']:.2f}" if name in times and "bare" in times else "-"

    def fused(name: str) -> str:
        kernels = result["kernels"][name]
        registers, spilled = "+".join(str(k[1]) for k in kernels) or "-", sum(k[2] for k in kernels)
        return f"{ratio(name):>7}{times[name]:9.1f}  {_verdict(times, name, workload):31}{registers:10} {spilled}"

    bare = f"{times['bare']:.1f}" if "bare" in times else "-"
    start = f"{key:9}{workload.title:33}{'×'.join(map(str, workload.shape)):18}{bare:>9}"
    start += f"{ratio('eager'):>7}{ratio('compile'):>8}"
    lines = [start + fused("evtc") if "evtc" in times else start]
    lines += [f"{'':9}{name:{len(start) - 9}}{fused(name)}" for name in times if name.startswith("evtc ")]
    lines += [f"{'':9}{_memory(result['bytes'], workload)}"] if "evtc" in result.get("bytes", ()) else []
    lines += [f"{'':9}{name} FAILED: {error}" for name, error in result["errors"].items()]
    return "\n".join(lines)


def _memory(found: Mapping[str, tuple[int, int]], workload: Workload) -> str:
    """From each entrant's peak, and the bytes that its results keep."""
    text = "peak MB: " + ", ".join(f"{name} {peak / 1e6:.1f}" for name, (peak, _) in found.items())
    peak, results = found["evtc"]
    if workload.memory == "logits":
        m, n, _ = workload.shape
        reached, limit, bound = peak - results, 2 * m * n / 4, "beside the gradients, of a quarter of the logits"
    elif workload.memory in found:
        reached, limit, bound = peak, found[workload.memory][0], f"of {workload.memory}"
    else:
        return text
    return f"{text}; {reached / 1e6:.1f} / {limit / 1e6:.1f} {bound} {'ok' if reached <= limit else 'MISSED'}"


def _verdict(times: Mapping[str, float], name: str, workload: Workload) -> str:
    limit, rival = workload.target
    if rival not in times:
        return f"   - / {limit:.2f} of {rival}"
    reached = times[name] / times[rival]
    return f"{reached:.2f} / {limit:.2f} of {rival} {'ok' if reached <= limit else 'MISSED'}"
