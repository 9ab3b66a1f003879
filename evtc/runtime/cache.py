"""Compiled kernels, kept in memory and on disk. A fault of the disk costs a compile and nothing else.

An entry is one file: the SHA-256 of its key and of the rest, a line of JSON, then the cubin.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from evtc.runtime import housekeeping, nvrtc, recompiles, toolchain
from evtc.runtime.context import holding
from evtc.runtime.nvrtc import Kernel

__all__ = ["Kernel", "cache_dir", "compile_kernel", "compile_kernels", "entry", "recording", "stored_kernel"]

FORMAT = "v1"
_MEMORY_ENTRIES = 1024
_LOCK_SECONDS = 120  # after so long, whoever holds an entry's lock is taken to be stuck
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_memory: dict[str, Kernel] = {}
_compiling: "weakref.WeakValueDictionary[str, threading.Lock]" = weakref.WeakValueDictionary()
_tables = threading.Lock()
_unwritable: set[Path] = set()  # folders that have been warned of
_recorded: ContextVar[dict[str, Kernel] | None] = ContextVar("kernels", default=None)
_logger = logging.getLogger("evtc")


def compile_kernel(name: str, source: str, arch: str) -> Kernel:
    """`name` is the source's `extern "C"` entry. Threads and processes that want one kernel share one compile."""
    return compile_kernels([(name, source)], arch)[0]


def compile_kernels(sources: Sequence[tuple[str, str]], arch: str) -> list[Kernel]:
    """Compile each `(name, source)`. NVRTC takes them in turn, but waits on other processes' compiles overlap."""
    if len(sources) <= 1:
        kernels = [_obtain(name, source, arch) for name, source in sources]
    else:
        with ThreadPoolExecutor(min(len(sources), os.cpu_count() or 1)) as pool:
            kernels = list(pool.map(lambda pair: _obtain(pair[0], pair[1], arch), sources))
    recompiles.note(kernels)
    if (recorded := _recorded.get()) is not None:
        recorded.update((_key(*pair, arch), kernel) for pair, kernel in zip(sources, kernels, strict=True))
    return kernels


def is_cached(name: str, source: str, arch: str) -> bool:
    key, folder = _key(name, source, arch), cache_dir()
    return key in _memory or (folder is not None and os.path.isfile(folder / _place(key)))


def remember(kernel: Kernel, arch: str) -> None:
    """In memory, which is all there is if the process that compiled it could not write to the disk."""
    _remember(_key(kernel.name, kernel.source, arch), kernel)


def _remember(key: str, kernel: Kernel) -> None:
    with _tables:
        _memory[key] = replace(kernel, compile_seconds=None)
        if len(_memory) > _MEMORY_ENTRIES:
            del _memory[next(iter(_memory))]


def recording() -> contextlib.AbstractContextManager[dict[str, Kernel]]:
    """Gives every kernel that this thread asks for within, by its key."""
    return holding(_recorded, {})


def entry(key: str, kernel: Kernel) -> tuple[str, bytes]:
    """A kernel's path within a cache, and that file's bytes."""
    facts = {"name": kernel.name, "registers": kernel.registers, "spill_bytes": kernel.spill_bytes, "log": kernel.log}
    body = json.dumps(facts).encode() + b"\n" + kernel.cubin
    return _place(key), _checksum(key, body) + body


def _place(key: str) -> str:
    return f"{FORMAT}/{key}.kernel"


def cache_dir() -> Path | None:
    """`EVTC_CACHE_DIR`, else `evtc` in the user's cache folder. None for a user with no home."""
    if chosen := os.environ.get("EVTC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "evtc")
    return None


def _obtain(name: str, source: str, arch: str) -> Kernel:
    key = _key(name, source, arch)
    with _tables:
        lock = _compiling.setdefault(key, threading.Lock())
    with lock:
        kernel = _memory.get(key) or _load_or_compile(key, name, source, arch)
        _remember(key, kernel)
    return kernel


def _key(name: str, source: str, arch: str) -> str:
    facts = (FORMAT, name, source, arch, nvrtc.OPTIONS, nvrtc.version(), toolchain.headers_digest())
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _load_or_compile(key: str, name: str, source: str, arch: str) -> Kernel:
    folder = cache_dir()
    if folder is None:
        return _compile(name, source, arch)
    path = folder / _place(key)
    kernel = stored_kernel(path)
    if kernel is None:
        with _locked(path):
            kernel = stored_kernel(path)  # another process may have made it while this one waited
            if kernel is None:
                kernel = _compile(name, source, arch)
                _store(folder, path, kernel)
                return kernel
    _logger.debug("read %s from %s", name, path)
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return replace(kernel, source=source)


def _compile(name: str, source: str, arch: str) -> Kernel:
    kernel = nvrtc.compile_source(name, source, arch)
    _logger.info("%s, for %s", kernel, arch)
    return kernel


def _store(folder: Path, path: Path, kernel: Kernel) -> None:
    if toolchain.headers_changed():  # the key describes the old ones, which may come back
        _logger.warning("evtc's headers have changed since this process started, so %s is not cached", kernel.name)
        return
    try:
        _write(path, kernel)
    except OSError as error:
        if folder not in _unwritable:
            _unwritable.add(folder)
            _logger.warning("the next process must compile again, since %s cannot be written: %s", folder, error)
    housekeeping.trim(folder)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the entry's lock where one can be had. The system frees it if the process dies."""
    from filelock import FileLock  # slow to import, and a hit does not need it

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # a timeout is an OSError too
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        yield


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def stored_kernel(path: Path) -> Kernel | None:
    """An entry, which holds no source. None if it is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(path.stem, body):
        return None
    header, _, cubin = body.partition(b"\n")
    facts = json.loads(header)
    return Kernel(facts["name"], "", cubin, facts["registers"], facts["spill_bytes"], facts["log"])


def _write(path: Path, kernel: Kernel) -> None:
    # A file in a private folder, unlike one from mkstemp, gets the umask's permissions, so a cache can be shared.
    with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(entry(path.stem, kernel)[1])
        os.replace(draft, path)
