"""`evtc doctor`: each check says what it found, or raises an error that says what to install."""

import argparse
import functools
import importlib.metadata
import platform
import re
import tempfile
import textwrap
from collections.abc import Callable

import torch

from evtc.api.gemm import Linear
from evtc.compiler import cuda
from evtc.epilogues import bias_gelu
from evtc.errors import CompileError, EvtcError
from evtc.runtime import cache, driver, nvrtc, toolchain
from evtc.tools.cli.cache import usage

_TESTED_TORCH = (2, 11), (2, 16)


class _Note(EvtcError):
    """Worth knowing, but evtc works."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 1 if a check fails. A machine with no GPU passes: it can compile, and use the CPU."
    )


def run(args: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "evtc": _evtc,
        "torch": _torch,
        "driver": _driver,
        "GPU": _gpus,
        "NVRTC": lambda: "{}.{}".format(*nvrtc.version()),
        "CUTLASS": lambda: str(toolchain.cutlass_dir()),
        "CCCL": lambda: str(toolchain.cccl_dir()),
        "headers": lambda: str(toolchain.runtime_dir(nvrtc.version()[0])),
        "cache": _cache,
    }
    failed = {name for name, check in checks.items() if not _report(name, check)}
    if failed - {"cache"}:
        print("No kernel was tried, because of what failed above.")
        return 1
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    passed = [_report("compile", _compile), *(_report("run", functools.partial(_run, each)) for each in devices)]
    return int(bool(failed) or not all(passed))


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        status, text = "ok", check()
    except EvtcError as error:
        status, text = "note" if isinstance(error, _Note) else "FAIL", str(error)
    except Exception as error:  # a broken installation can raise anything
        status, text = "FAIL", f"{type(error).__name__}: {error}"
    print(f"{status:5} {name:8} {textwrap.indent(text, ' ' * 15).lstrip()}", flush=True)
    return status != "FAIL"


def _evtc() -> str:
    try:
        version = importlib.metadata.version("evtc")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return f"{version}, on Python {platform.python_version()}, with its kernels in {toolchain.templates_dir()}"


def _torch() -> str:
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "the CPU"
    found = f"{torch.__version__}, built for {built}"
    version, (oldest, newest) = tuple(map(int, re.findall("[0-9]+", torch.__version__)[:2])), _TESTED_TORCH
    if version < oldest:
        raise CompileError(
            f"{found}, is too old", advice='Install a newer one: pip install "torch>={}.{}"'.format(*oldest)
        )
    if version > newest:
        raise _Note(f"{found}, is newer than any that evtc was tested with")
    return found


def _driver() -> str:
    try:
        version = driver.checked(driver.api().cuDriverGetVersion(), "give its version")
    except CompileError as error:
        has_gpu = torch.cuda.is_available() and not torch.version.hip
        if isinstance(error.__cause__, OSError | RuntimeError) and not has_gpu:
            raise _Note("none was found", advice="To use an NVIDIA GPU, install driver 580 or later.") from None
        raise
    return f"supports CUDA {version // 1000}.{version % 1000 // 10}"


def _gpus() -> str:
    if not torch.cuda.is_available():
        if _gpus_of_driver():
            raise CompileError("the driver has one, but this torch cannot use it", advice="Install torch for CUDA.")
        raise _Note("none", advice="CPU tensors run in the interpreter. Kernels can be compiled, and not run.")
    found = []
    for index in range(torch.cuda.device_count()):
        arch, multiprocessors = cuda.describe_device(torch.device("cuda", index))
        kernel = "Hopper" if arch == "sm_90a" else "portable"
        name = torch.cuda.get_device_name(index)
        found.append(f"cuda:{index} is {name}: {arch}, {multiprocessors} multiprocessors, the {kernel} kernel")
    return "\n".join(found)


def _gpus_of_driver() -> int:
    try:
        api = driver.api()
        driver.checked(api.cuInit(0), "start")
        return driver.checked(api.cuDeviceGetCount(), "count its GPUs")
    except CompileError:
        return 0


def _cache() -> str:
    folder, advice = cache.cache_dir(), "Each process compiles what is not there. Set EVTC_CACHE_DIR to keep kernels."
    if folder is None:
        raise _Note("none, since this user has no home", advice=advice)
    found = f"{folder}; kernels: {usage(folder)}"
    try:
        (folder / cache.FORMAT).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder / cache.FORMAT, buffering=0) as probe:
            probe.write(bytes(2**16))
    except OSError as error:
        raise _Note(f"{found}; it cannot be written: {error.strerror}", advice=advice) from None
    return found


def _operands(device: str) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = (264, 136), (200, 136), (200,)
    return [torch.randn(shape, generator=generator, device="cpu").div(3).bfloat16().to(device) for shape in shapes]


def _compile() -> str:
    arch = cuda.describe_device(torch.device("cuda", 0))[0] if torch.cuda.is_available() else "sm_90a"
    kernel = Linear(bias_gelu, arch=arch).compile(*_operands("meta")).kernels[0]
    if kernel.cache_hit:  # which shows nothing about the compiler
        kernel = nvrtc.compile_source(kernel.name, kernel.source, arch)
    return f"bias + GELU for {arch}, in {kernel.compile_seconds:.1f} s"


def _run(device: str) -> str:
    got = Linear(bias_gelu)(*_operands(device)).cpu()
    x, weight, bias = (each.double() for each in _operands("cpu"))
    want = bias_gelu(x @ weight.T, bias)
    error = float((got - want).norm() / want.norm())
    if not error < torch.finfo(got.dtype).eps / 2:
        raise EvtcError(f"bias + GELU on {device} is wrong: its relative error is {error:.1e}")
    return f"bias + GELU on {device}, within {error:.1e} of float64"
