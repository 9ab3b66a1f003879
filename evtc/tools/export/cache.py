"""A kernel cache with all that some calls look up, for a deployment that is to compile nothing."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from evtc.api.report import Request, report_of
from evtc.backends.cuda.machine import MEMORY_RATES
from evtc.compiler.cuda import assuming_memory
from evtc.errors import OperandError
from evtc.ir.schedule import Library
from evtc.runtime import cache, nvrtc, toolchain
from evtc.tools.export.calls import on_its_machine
from evtc.tools.export.folder import Contents


def _is_left_to_torch(request: Request) -> bool:
    steps = request.planned().forward.steps
    return bool(steps) and all(isinstance(step, Library) for step in steps)


def contents(requests: Sequence[Request], multiprocessors: int | None, earlier: Mapping[str, Any]) -> Contents:
    versions = {"nvrtc": list(nvrtc.version()), "headers": toolchain.headers_digest()}
    files: dict[str, bytes] = {}
    calls = list(earlier.get("calls", ())) if earlier.get("toolchain") == versions else []
    for request in requests:
        if request.planner.options.autotune:
            raise OperandError(
                "an autotuned plan would time, and so compile, other kernels on the deployment's GPU",
                advice="Give it a `config` instead. Or make its calls once on that GPU, with EVTC_CACHE_DIR set.",
            )
        # A plan looks up more than it keeps: it learns from a kernel that it spills, and then tries another.
        with on_its_machine(request, multiprocessors) as (arch, count), cache.recording() as kernels:
            for rate in MEMORY_RATES if arch == "sm_90a" else MEMORY_RATES[-1:]:  # the deployment's may be any
                with assuming_memory(rate):
                    compiled = report_of(request)
            is_left_to_torch = not compiled.kernels and _is_left_to_torch(request)
        if not (compiled.kernels or compiled.backward_kernels or is_left_to_torch):
            raise OperandError(f"there is no kernel to export for {compiled!r}")
        calls.append(f"{compiled.title}, for {arch} with {count} multiprocessors")
        files.update(cache.entry(key, kernel) for key, kernel in kernels.items())
    if earlier and earlier.get("toolchain") != versions:
        warnings.warn(
            "the folder's earlier kernels stay, but serve only the version of evtc, NVRTC and CUTLASS that made them",
            stacklevel=5,
        )
    return files, {"toolchain": versions, "calls": list(dict.fromkeys(calls))}
