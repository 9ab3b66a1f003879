"""Compiles every entrant in other processes before the timing starts, which fills their caches on disk.

An entrant that fails there, crashes or takes too long is left out of the race, and so cannot end the run.
"""

import contextlib
import functools
import multiprocessing
import os
import queue
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch
from filelock import FileLock
from tqdm import tqdm

from evtc.compiler import tuning
from evtc.compiler.tuning.compilers import Source, compile_all, cores
from evtc.tools.bench import race, rows
from evtc.tools.bench.workloads import Selection, select

Job = tuple[str, str]  # a row's id and an entrant
_SLOWEST = ("max-autotune", "evtc", "autotune", "quack", "flash_attn", "compile")  # the order in which they start
_BYTES_A_WORKER = 8 * 2**30  # of the GPU's memory
_INDUCTOR_THREADS = 4  # for max-autotune, which compiles dozens of kernels for each GEMM


def warm_up(selection: Selection, field: rows.Field, device: str, seconds: float) -> dict[str, dict[str, str]]:
    """For each row, why each entrant failed that did."""
    jobs = [(key, name) for key, row in select(selection).items() for name in (*field.plans(row), *field.others(row))]
    order = {name: number for number, name in enumerate(_SLOWEST)}
    jobs = [job for job in reversed(jobs) if job[1] not in ("bare", "eager", "cublaslt")]  # training steps are slowest
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in sorted(jobs, key=lambda job: order.get(job[1].split()[0], 1)):
        waiting.put(job)
    failures: dict[str, dict[str, str]] = {}
    sources: set[tuple[str, Source]] = set()
    deadline = time.monotonic() + seconds

    def serve(worker: _Worker) -> None:
        with contextlib.closing(worker), contextlib.suppress(queue.Empty):
            while not worker.is_closed:
                key, name = waiting.get_nowait()
                reply = worker.run((key, name), deadline)
                if not isinstance(reply, str):
                    sources.update(reply)
                elif name != "evtc":  # which gets another try in the race
                    failures.setdefault(key, {})[name] = reply
                bar.update()

    room = torch.cuda.get_device_properties().total_memory // _BYTES_A_WORKER if device == "cuda" else 2
    count = max(min(cores(), room, len(jobs)), 1)
    with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=len(jobs), desc="compiling", unit=" entrants", mininterval=1))
        facts = selection, field, device, os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "gpu")
        list(threads.map(serve, [stack.enter_context(contextlib.closing(_Worker(facts))) for _ in range(count)]))
    for arch in {arch for arch, _ in sources}:
        with tqdm(total=len(sources), desc="compiling evtc's candidates", unit=" kernels", mininterval=1) as bar:
            compile_all([source for _, source in sources], arch, bar.update)
    return failures


class _Worker:
    """A process that is started when there is work, and again after a failure, which may have spoilt its context."""

    def __init__(self, facts: tuple[Any, ...]) -> None:
        self.facts, self.is_closed = facts, False
        self.process: Any = None

    def run(self, job: Job, deadline: float) -> str | Sequence[tuple[str, Source]]:
        """Why it failed, or the kernels that autotuning it would compile."""
        is_own = job[1] == "evtc"  # without which its row has no use
        reply: Any = "it was not compiled in the time allowed"
        if not is_own and time.monotonic() > deadline:
            return reply
        if self.process is None:
            context = multiprocessing.get_context("spawn")  # importing Inductor starts CUDA, which no fork survives
            self.pipe, other = context.Pipe()
            self.process = context.Process(target=_work, args=(other, *self.facts))
            self.process.start()
            other.close()
        try:
            self.pipe.send(job)
            if self.pipe.poll(None if is_own else max(deadline - time.monotonic(), 0)):
                reply = self.pipe.recv()
        except (OSError, EOFError):
            reply = "the process that compiled it died; --serial does without one"
        if isinstance(reply, str):
            self._stop()
        return reply

    def close(self) -> None:
        self.is_closed = True
        self._stop()

    def _stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it has started
            process.kill()
            process.join()


def _work(pipe: Connection, selection: Selection, field: rows.Field, device: str, lock_file: str) -> None:
    import torch._inductor.config
    from torch._inductor.runtime.benchmarking import benchmarker

    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Inductor logs each candidate that does not fit
    # Inductor chooses kernels by timing them, so only one process at a time may use the GPU.
    gpu, benchmark = functools.partial(FileLock(lock_file).acquire, poll_interval=0.002), benchmarker.benchmark_gpu

    def alone(*args: Any, **kwargs: Any) -> Any:
        with gpu():
            return benchmark(*args, **kwargs)

    vars(benchmarker)["benchmark_gpu"] = alone
    torch._inductor.config.autotune_num_choices_displayed = 0
    workloads: Mapping[str, Any] = select(selection)
    with contextlib.suppress(EOFError):
        while True:
            key, name = pipe.recv()
            torch._inductor.config.compile_threads = _INDUCTOR_THREADS if name == "max-autotune" else 1
            reply: Any = []
            try:
                reply = _compile(workloads[key], name, field, device, gpu)
            except torch.OutOfMemoryError:
                pass  # which the other workers may have caused
            except Exception as error:
                reply = rows.describe(error)
            pipe.send(reply)
            torch.cuda.empty_cache()


def _compile(workload: Any, name: str, field: rows.Field, device: str, gpu: Any) -> list[tuple[str, Source]]:
    options = field.plans(workload).get(name)
    if options and workload.has_plan:
        with rows.made(workload, "meta" if device == "cuda" else device) as case, tuning.listing() as sources:
            case.compile(**options)
        return sources
    with contextlib.ExitStack() as stack:
        with gpu():
            case = stack.enter_context(rows.made(workload, device))
            race.synchronize()
        call = rows.call_of(name, workload, case, field)
        call()
        with gpu():
            race.timer(call, device, workload.graphs, case.period)()
    return []
