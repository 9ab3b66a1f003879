"""What the cache folder holds, and keeping that within its limit.

Only files with the names that the cache gives are ever removed: the folder may hold a user's own, and tuning results.
"""

import contextlib
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from evtc.errors import OperandError

DEFAULT_LIMIT = 2**30
_ABANDONED_SECONDS = 3600  # no compile holds a lock, or a draft, for so long
_FORMAT = re.compile(r"v[0-9]+")
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_LEFTOVER = re.compile(r"[0-9a-f]{64}\.lock|tmp\w{8}\.partial")

_logger = logging.getLogger("evtc")


@dataclass(frozen=True)
class CachedFile:
    path: Path
    size: int
    used: float  # when it was last written or read


def limit() -> int:
    """`EVTC_CACHE_LIMIT` in bytes."""
    text = os.environ.get("EVTC_CACHE_LIMIT", "").strip()
    if not text:
        return DEFAULT_LIMIT
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *(?:([KMGT])I?)?B?", text.upper())
    if match is None:
        raise OperandError(f"EVTC_CACHE_LIMIT cannot be {text!r}", advice="Give a size, such as 500M or 2G.")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def entries(folder: Path) -> list[CachedFile]:
    """The kernels of every version of evtc, the least recently used first."""
    return sorted(_files(folder, _ENTRY), key=lambda entry: entry.used)


def trim(folder: Path) -> None:
    """Remove the least recently used kernels that are over the limit, and what killed processes left behind."""
    try:
        most = limit()
    except OperandError as error:  # the user may have meant more than the default
        _logger.warning("%s, so no kernel is removed from the cache. %s", error.reason, error.advice)
        return
    kernels = entries(folder)
    excess, evicted = sum(entry.size for entry in kernels) - most, []
    for entry in kernels:
        if excess > 0:
            evicted.append(entry)
            excess -= entry.size
    if evicted:
        _logger.info("removing %d kernels from %s, which is over its limit", len(evicted), folder)
    _remove([*evicted, *(each for each in _files(folder, _LEFTOVER) if time.time() - each.used > _ABANDONED_SECONDS)])


def clear(folder: Path) -> None:
    """A compile that loses its lock or its draft to this still succeeds."""
    _remove([*_files(folder, _ENTRY), *_files(folder, _LEFTOVER)])


def _files(folder: Path, pattern: re.Pattern[str]) -> Iterator[CachedFile]:
    for version in _listing(folder, _FORMAT):
        for each in _listing(version.path, pattern):
            with contextlib.suppress(OSError):  # another process may have removed it
                facts = each.stat(follow_symlinks=False)
                yield CachedFile(Path(each.path), facts.st_size, facts.st_mtime)


def _listing(folder: Path | str, pattern: re.Pattern[str]) -> "list[os.DirEntry[str]]":
    try:
        with os.scandir(folder) as found:
            return [each for each in found if pattern.fullmatch(each.name)]
    except OSError:
        return []


def _remove(doomed: Iterable[CachedFile]) -> None:
    for entry in doomed:
        with contextlib.suppress(OSError):
            if entry.path.suffix == ".partial":
                shutil.rmtree(entry.path)
            else:
                entry.path.unlink()
