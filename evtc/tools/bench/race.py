"""Times rivals against each other. A card throttles as it heats, so they take shuffled turns."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Call = Callable[[], Any]
Timer = Callable[[], float]  # takes one turn, and gives the microseconds a call
ROUNDS = 15
REPEATS = 8  # calls in one CUDA graph
REPLAY_MICROSECONDS = 6000  # a slow call is repeated less, to keep its graph near this


def timer(call: Call, device: str, graphs: bool = True, period: int = 1) -> Timer:
    """Replay of a CUDA graph leaves the host's time out. Each turn makes a multiple of `period` calls.

    A graph holds only addresses, so keep `call`, and with it its tensors, for as long as the timer.
    """
    if device != "cuda":
        return _host_timer(call)
    call()  # whatever compiles or tunes does so before the capture
    repeats = max(1, min(REPEATS, round(REPLAY_MICROSECONDS / _device_microseconds(call))))
    repeats = -(-repeats // period) * period

    def calls() -> None:
        for _ in range(repeats):
            call()

    if not graphs:  # calls follow each other with no wait, so the slower of the host and the device sets the time
        return lambda: _device_microseconds(calls) / repeats
    try:
        graph = _captured(calls)
    except Exception:
        _captured(lambda: torch.ones(1, device=device))  # until a capture ends well, torch draws no random number
        raise
    return lambda: _device_microseconds(graph.replay) / repeats


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # A capture that fails leaves its own stream current, unless one is restored around it.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        call()
    return graph


def peak_bytes(call: Call) -> tuple[int, int]:
    """The most GPU memory that a call has at once beyond what was in use before it, and what its results keep."""
    with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread holds its last gradients a while
        call()  # a library's workspace is allocated once, and then stays
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = call()
    peak, kept = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    del results
    return peak, kept


def race_on_host(calls: Mapping[str, Call], repeats: int = 100) -> dict[str, float]:
    """The median microseconds that a call keeps the host, which does not wait for the device."""
    return medians({name: _host_timer(call, repeats) for name, call in calls.items()})


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def medians(timers: Mapping[str, Timer]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name in random.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(samples) for name, samples in times.items()}


def _device_microseconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the device busy while the timed call is queued
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


def _host_timer(call: Call, repeats: int = 1) -> Timer:
    def microseconds() -> float:
        synchronize()  # a full launch queue would block the host
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return 1e6 * (time.perf_counter() - start) / repeats

    call()
    return microseconds
