"""A kernel cache with all that some calls look up, for a deployment that is to compile nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from evtc.errors import OperandError
from evtc.export.calls import on_its_machine
from evtc.export.folder import Contents
from evtc.plans.report import Request
from evtc.runtime import cache, nvrtc, toolchain


def contents(requests: Sequence[Request], multiprocessors: int | None, earlier: Mapping[str, Any]) -> Contents:
    versions = {"nvrtc": list(nvrtc.version()), "headers": toolchain.headers_digest()}
    if earlier and earlier.get("toolchain") != versions:
        raise OperandError(
            "the folder holds a cache from another version of evtc, NVRTC or CUTLASS", advice="Export to a new folder."
        )
    files: dict[str, bytes] = {}
    calls = list(earlier.get("calls", ()))
    for request in requests:
        if request.plan.options.autotune:
            raise OperandError(
                "an autotuned plan would time, and so compile, other kernels on the deployment's GPU",
                advice="Give it a `config` instead. Or make its calls once on that GPU, with EVTC_CACHE_DIR set.",
            )
        # A plan looks up more than it keeps: it learns from a kernel that it spills, and then tries another.
        with on_its_machine(request, multiprocessors) as (arch, count), cache.recording() as kernels:
            compiled = request.plan.compile(*request.args, **request.kwargs)
        if not compiled.kernels:
            raise OperandError(f"there is no kernel to export for {compiled!r}")
        calls.append(f"{compiled.title}, for {arch} with {count} multiprocessors")
        files.update(cache.entry(key, kernel) for key, kernel in kernels.items())
    return files, {"toolchain": versions, "calls": list(dict.fromkeys(calls))}
