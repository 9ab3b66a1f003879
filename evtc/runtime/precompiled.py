"""NVRTC's precompiled headers. Parsing CUTLASS is most of a compile, and a process need do it only twice.

NVRTC can read a precompiled header only in the process that made it. Each is over 100 MB, so it is kept as an open
file with no name, which the system frees however the process ends.
"""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path

_LIMIT = 6
_DESCRIPTORS = "/proc/self/fd"
_QUIET = "--pch-messages=false"

_seen: set[Hashable] = set()
_headers: dict[Hashable, int | None] = {}  # None while it is being made, or if that failed
_lock = threading.Lock()


@contextlib.contextmanager
def options(source: str, context: Hashable) -> Iterator[list[str]]:
    """For one compile, the options that make or use a precompiled header of the source's first include.

    Making one slows that compile, so the first under each `context` gets none: a lone kernel pays nothing.
    """
    first = re.search(r"^#.*", source, re.MULTILINE)
    key = (first and first[0], context)
    wanted = first is not None and first[0].startswith("#include") and os.path.isdir(_DESCRIPTORS)
    with _lock:
        make = wanted and key in _seen and key not in _headers and len(_headers) < _LIMIT
        _seen.add(key)
        descriptor = _headers.setdefault(key, None) if make else _headers.get(key)
    if not make:
        yield [] if descriptor is None else [f"--use-pch={_DESCRIPTORS}/{descriptor}", _QUIET]
        return
    with tempfile.TemporaryDirectory(prefix="evtc-") as folder:
        path = Path(folder, "headers.pch")
        yield [f"--create-pch={path}", _QUIET]
        if path.exists():
            _headers[key] = os.open(path, os.O_RDONLY)
