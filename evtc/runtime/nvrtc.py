"""CUDA C++ to a cubin, through NVRTC. It needs neither a GPU nor a driver."""

import contextlib
import ctypes
import functools
import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evtc.errors import CompileError
from evtc.runtime import precompiled, toolchain

OPTIONS = (
    *("-std=c++17", "-default-device", "-DNDEBUG", "--ptxas-options=-v"),
    # CCCL's <type_traits> has the preprocessor unroll its type lists. At the default, 16, that is a third of a compile.
    "-D_CCCL_META_UNROLL_LIMIT=4",
)
_LOG_LINES = 60
_DRIVERS = {12: 525, 13: 580}  # the first that runs the cubins of each NVRTC


@dataclass(frozen=True)
class Kernel:
    name: str  # the `extern "C"` entry
    source: str = field(repr=False)
    cubin: bytes = field(repr=False)
    registers: int
    spill_bytes: int  # spill stores and spill loads together
    log: str = field(default="", repr=False)  # NVRTC's warnings and ptxas's report
    compile_seconds: float | None = None  # None when it came from the cache

    @property
    def cache_hit(self) -> bool:
        return self.compile_seconds is None

    def __str__(self) -> str:
        made = "cache hit" if self.cache_hit else f"compiled in {self.compile_seconds:.1f} s"
        return f"{self.name}: {self.registers} registers, {self.spill_bytes} bytes spilled, {made}"


@functools.cache
def _library() -> Any:
    """cuda-bindings takes the NVRTC that is loaded already, and that of torch's own CUDA suits the driver."""
    if (torch := sys.modules.get("torch")) and torch.version.cuda:  # a process that only compiles has no torch
        with contextlib.suppress(OSError):
            ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}")
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the shared library is loaded by the first call
    except (ImportError, OSError, RuntimeError) as error:
        advice = f"Install it: {toolchain.INSTALL_TOOLKIT}"
        raise CompileError(f"NVRTC could not be loaded: {error}", advice=advice) from error
    return nvrtc


def library_paths() -> list[str]:
    """The files of the NVRTC in use, which another process loads to compile alike."""
    major = version()[0]
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return list(dict.fromkeys(re.findall(rf"/.*/libnvrtc(?:-builtins)?\.so\.{major}[.\d]*$", maps, re.MULTILINE)))


@functools.cache
def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def check_driver(supported: int) -> None:
    """`supported` is the CUDA version that the driver gives, such as 12080."""
    major = version()[0]
    if supported // 1000 >= major:
        return
    advice = f"Install driver {_DRIVERS[major]} or later." if major in _DRIVERS else "Install a newer driver."
    if supported >= 12000:
        advice += f" Or install a build of torch for CUDA {supported // 1000}: evtc uses the NVRTC that it brings."
    found = f"{supported // 1000}.{supported % 1000 // 10}"
    raise CompileError(f"the driver supports CUDA {found}, and NVRTC {major}'s kernels need {major}.0", advice=advice)


def target(arch: str) -> str:
    """What NVRTC compiles for. A GPU that is newer than it runs the code of its family's first."""
    number, known = int(arch.strip("sm_a")), _checked(_library().nvrtcGetSupportedArchs())
    if number in known:
        return arch
    if number - number % 10 in known:
        return f"sm_{number - number % 10}"
    raise CompileError(
        "NVRTC {}.{} cannot compile for {}: it knows no GPU of that family".format(*version(), arch),
        advice="Install a build of torch for a CUDA that supports this GPU: evtc uses the NVRTC that it brings.",
    )


def compile_source(name: str, source: str, arch: str) -> Kernel:
    start = time.perf_counter()
    options = [f"-arch={target(arch)}", *OPTIONS, *(f"-I{folder}" for folder in toolchain.include_dirs(version()[0]))]
    result = None
    if version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache would start the driver and store each kernel again
        context = (*options, toolchain.headers_digest())
        # A failure may be the temporary folder's, so only one without the shortcut is reported.
        with contextlib.suppress(CompileError, OSError), precompiled.options(source, context) as shortcut:
            result = _compile(name, source, arch, options + shortcut) if shortcut else None
    cubin, log = result or _compile(name, source, arch, options)
    return Kernel(name, source, cubin, *_resources(name, log), log, time.perf_counter() - start)


def _compile(name: str, source: str, arch: str, options: list[str]) -> tuple[bytes, str]:
    nvrtc = _library()
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        log = log.rstrip("\0\n")
        if int(status):
            excerpt = "\n".join(log.splitlines()[:_LOG_LINES])
            raise CompileError(f"NVRTC {version()[0]}.{version()[1]} could not compile {name} for {arch}:\n{excerpt}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _resources(name: str, log: str) -> tuple[int, int]:
    """The entry's registers, and the bytes spilled by it and by the functions that it calls."""
    registers = re.search(rf"entry function '{re.escape(name)}'.*?Used (\d+) registers", log, re.DOTALL)
    if registers is None:
        raise CompileError(f'the source has no extern "C" kernel named {name}')
    return int(registers[1]), sum(map(int, re.findall(r"(\d+) bytes spill (?:stores|loads)", log)))


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_checked(get_size(program)))
    _checked(get(program, data))
    return bytes(data)


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise CompileError(f"NVRTC failed: {result[0]!r}")
    return result[-1]
