"""What evtc costs the host: a first call with a cold and with a warm disk cache, and each later call."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F

import evtc
from evtc.bench.functions import bias_gelu
from evtc.bench.race import race_on_host, synchronize

COLD_SECONDS, WARM_SECONDS = 4.0, 0.3


def _tensors(m: int, n: int, k: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in [(m, k), (n, k), (n,)]]


def measure(device: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_first_call_in_new_process(device, cache) for _ in range(2))
    x, weight, bias = _tensors(256, 256, 64, device)  # small enough for the device to keep up
    calls = {
        "evtc": lambda: evtc.linear(x, weight, bias_gelu, bias),
        "eager": lambda: F.gelu(F.linear(x, weight, bias)),
        "F.linear": lambda: F.linear(x, weight, bias),
    }
    return {"cold_seconds": cold, "warm_seconds": warm, **race_on_host(calls, 100 if device == "cuda" else 1)}


def format_rows(costs: Mapping[str, float]) -> str:
    def row(title: str, reached: float, limit: float, unit: str, note: str = "") -> str:
        return (
            f"{'costs':9}{title:42}{reached:8.2f} / {limit:.2f} {unit} {'ok' if reached <= limit else 'MISSED'}{note}"
        )

    rivals = f" (the target is eager's; F.linear alone takes {costs['F.linear']:.2f} µs)"
    rows = [
        row("first call, compiling", costs["cold_seconds"], COLD_SECONDS, "s"),
        row("first call, from a warm disk cache", costs["warm_seconds"], WARM_SECONDS, "s"),
        row("host time of a warm call", costs["evtc"], costs["eager"], "µs", rivals),
    ]
    return "\n".join(rows)


def _first_call_in_new_process(device: str, cache: str) -> float:
    root = str(Path(__file__).resolve().parents[2])
    path = os.pathsep.join([root, *map(os.path.abspath, filter(None, sys.path))])
    environment = os.environ | {"EVTC_CACHE_DIR": cache, "PYTHONPATH": path}
    child = subprocess.run([sys.executable, "-m", __name__, device], env=environment, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr[-1200:])
    return float(child.stdout.split()[-1])


def _first_call(device: str) -> float:
    x, weight, bias = _tensors(*((16384, 3072, 768) if device == "cuda" else (64, 64, 64)), device)
    synchronize()
    start = time.perf_counter()
    evtc.linear(x, weight, bias_gelu, bias)
    synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_first_call(sys.argv[1]))
