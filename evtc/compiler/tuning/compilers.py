"""Compiles many kernels at once. NVRTC takes one process's kernels in turn, so each core gets a process.

Those import neither torch nor the user's program.
"""

import contextlib
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evtc.errors import EvtcError
from evtc.runtime import nvrtc
from evtc.runtime.cache import Kernel, compile_kernel, is_cached, remember

Source = tuple[str, str]  # a kernel's name and its text
_WORKER = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 32  # each needs about 0.5 GB


def cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def compile_all(
    sources: Sequence[Source], arch: str, progress: Callable[[], object] = lambda: None
) -> dict[Source, Kernel | EvtcError]:
    """Each source's kernel, or why it has none. They reach the disk cache too. `progress` is called after each."""
    waiting: queue.SimpleQueue[Source] = queue.SimpleQueue()
    found: dict[Source, Kernel | EvtcError] = {}
    for source in sources:
        if is_cached(*source, arch):
            found[source] = compile_kernel(*source, arch)
            progress()
        else:
            waiting.put(source)
    reporting = threading.Lock()

    def serve(worker: _Worker) -> None:
        with contextlib.suppress(queue.Empty):
            while not worker.is_closed:
                source = waiting.get_nowait()
                found[source] = worker.compile(*source, arch)
                with reporting:
                    progress()

    count = min(cores(), waiting.qsize())
    # The workers are closed first, so that an interrupt does not wait for their compiles.
    with ThreadPoolExecutor(max(count, 1)) as threads, contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker())) for _ in range(count)]
        list(threads.map(serve, workers))
    return found


class _Worker:
    """A process that compiles. If it cannot be started, or dies, this process does its work."""

    def __init__(self) -> None:
        self.is_closed = False
        self.process: subprocess.Popen[bytes] | None = None
        if sys.executable and not getattr(sys, "frozen", False):  # a frozen program's executable is not Python
            command = [sys.executable, str(_WORKER), json.dumps(nvrtc.library_paths()), *map(str, sys.path)]
            with contextlib.suppress(OSError):
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                )

    def compile(self, name: str, source: str, arch: str) -> Kernel | EvtcError:
        if self.process and self.process.stdin and self.process.stdout:
            try:
                pickle.dump((name, source, arch), self.process.stdin)
                self.process.stdin.flush()
                if self.process.stdout.readline() == b"done\n":
                    if isinstance(reply := pickle.load(self.process.stdout), Kernel):
                        remember(reply, arch)
                    return reply
            except (OSError, EOFError, ValueError, pickle.UnpicklingError):
                pass
            self._stop()
        try:
            return EvtcError("compiling was interrupted") if self.is_closed else compile_kernel(name, source, arch)
        except EvtcError as error:
            return error

    def close(self) -> None:
        self.is_closed = True
        self._stop()

    def _stop(self) -> None:
        if process := self.process:
            with contextlib.suppress(OSError, ValueError), process:  # which closes its pipes, and waits for it
                process.kill()
