"""What a run was made on, and the least time that the card could take."""

import contextlib
import datetime
import functools
import importlib.metadata
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("evtc", "triton", "quack-kernels", "flash-attn-4", "nvidia-cutlass")
# By compute capability, an SM's dense FLOPs a cycle: on tensor cores in 16 bits, and in float32 without them.
_FLOPS = {(8, 0): (2048, 128), (8, 6): (1024, 256), (8, 9): (1024, 256), (9, 0): (4096, 256), (10, 0): (8192, 256),
          (12, 0): (1024, 256)}  # fmt: skip


def describe(device: str, commit: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if device == "cuda":
        from evtc.runtime import nvrtc

        versions["NVRTC"] = ".".join(map(str, nvrtc.version()))
        if driver := _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"):
            versions["driver"] = driver.split()[0]
    return {
        "card": torch.cuda.get_device_name() if device == "cuda" else "CPU, through the interpreter",
        "versions": versions,
        "commit": commit or _commit(),
        "date": datetime.date.today().isoformat(),
    }


def _commit() -> str | None:
    root = Path(__file__).resolve().parents[3]
    if not (root / ".git").exists():  # git would look further up, and find another project
        return None
    return _output("git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*")


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def floor_microseconds(flops: float, moved: int, dtype: torch.dtype) -> float | None:
    """The longer of the FLOPs at the card's highest clock and the bytes at its memory's. None for an unknown card."""
    cycles, bandwidth = _rates()
    if (rates := _FLOPS.get(torch.cuda.get_device_capability())) is None or dtype == torch.float64:
        return None
    is_plain = dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    rate = rates[1] if is_plain else rates[0] * 2 / dtype.itemsize
    return round(1e6 * max(flops / (rate * cycles), moved / bandwidth), 2)


@functools.cache
def _rates() -> tuple[float, float]:
    """The cycles a second of all SMs together, and memory's bytes a second."""
    from evtc.runtime import driver

    device = torch.cuda.current_device()
    cycles = 1e3 * driver.fact(device, "CLOCK_RATE") * driver.fact(device, "MULTIPROCESSOR_COUNT")
    return cycles, driver.memory_rate(device)
