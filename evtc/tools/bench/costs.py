"""What evtc costs the host: its import, a first call that compiles, loads or autotunes, planning, and a later call."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import evtc
from evtc.compiler.tuning.compilers import cores
from evtc.tools.bench.functions import HEAD, bias_gelu, layers, qkv_rotary
from evtc.tools.bench.race import race_on_host, synchronize

_IMPORT = "import time, torch; start = time.perf_counter(); import evtc; print(time.perf_counter() - start)"


def _tensors(m: int, n: int, k: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in [(m, k), (n, k), (n,)]]


def measure(device: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_first_call_in_new_process(device, cache) for _ in range(2))
    with tempfile.TemporaryDirectory() as cache:
        tuning = _first_call_in_new_process(device, cache, autotune=True)
    imported = _seconds_in_new_process("-c", _IMPORT)  # last, when its bytecode has been cached
    x, weight, bias = _tensors(256, 256, 64, device)  # small enough for the device to keep up
    calls = {
        "evtc": lambda: evtc.linear(x, weight, bias_gelu, bias),
        "eager": lambda: F.gelu(F.linear(x, weight, bias)),
        "F.linear": lambda: F.linear(x, weight, bias),
    }
    seconds = {"import_seconds": imported, "cold_seconds": cold, "warm_seconds": warm, "tuning_seconds": tuning}
    seconds |= {"cores": cores(), "new_size_ms": 1000 * _new_size_seconds(device)}
    seconds |= {f"{count}_products_seconds": _planning_seconds(count, device) for count in (20, 200)}
    return {key: round(x, 3) for key, x in (seconds | race_on_host(calls, 100 if device == "cuda" else 1)).items()}


def _new_size_seconds(device: str) -> float:
    """The host's median time for a step of QKV + rotary whose M is new."""
    n, k, least, count = (6144, 4096, 2048, 100) if device == "cuda" else (6 * HEAD, 16, 16, 8)
    weight, times = _tensors(1, n, k, device)[1].requires_grad_(), []
    for m in random.Random(0).sample(range(least, 8 * least), count):
        x, angles = weight.new_ones(m, k).requires_grad_(), weight.new_ones(m, 1, HEAD)
        synchronize()
        start = time.perf_counter()
        with torch.enable_grad():
            results = evtc.linear(x, weight, qkv_rotary, angles, angles.clone())
            torch.autograd.grad(results, (x, weight), results)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _planning_seconds(products: int, device: str) -> float:
    """Of a function with so many products and its backward, once their few kernels are compiled."""
    x, *weights = (_tensors(1, 256, 256, device)[1].requires_grad_() for _ in range(products + 1))
    with torch.enable_grad():
        evtc.fuse(layers).compile(x, weights[:4])
        start = time.perf_counter()
        evtc.fuse(layers).compile(x, weights)
    return time.perf_counter() - start


def _first_call_in_new_process(device: str, cache: str, autotune: bool = False) -> float:
    return _seconds_in_new_process("-m", __name__, device, *["autotune"] * autotune, EVTC_CACHE_DIR=cache)


def _seconds_in_new_process(*arguments: str, **variables: str) -> float:
    root = str(Path(__file__).resolve().parents[3])
    path = os.pathsep.join([root, *map(os.path.abspath, filter(None, sys.path))])
    environment = os.environ | variables | {"PYTHONPATH": path}
    child = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr[-1200:])
    return float(child.stdout.split()[-1])


def _first_call(device: str, autotune: bool) -> float:
    x, weight, bias = _tensors(*((16384, 3072, 768) if device == "cuda" else (64, 64, 64)), device)
    synchronize()
    start = time.perf_counter()
    evtc.Linear(bias_gelu, autotune=autotune)(x, weight, bias)
    synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_first_call(sys.argv[1], len(sys.argv) > 2))
