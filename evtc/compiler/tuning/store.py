"""Tuning results, in one JSON file for each model of GPU. A fault of the disk costs a search and nothing else.

A key covers the CUDA headers, so several versions of evtc keep their results in one file.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from evtc.runtime.cache import cache_dir

FORMAT = 1
_MOST_ENTRIES = 4096  # in a file, and in memory; past it the oldest go
_LOCK_SECONDS = 10


class Entry(NamedTuple):
    config: dict[str, Any]  # empty if the default won, which then means whichever is the default now
    microseconds: float
    default_microseconds: float
    title: str  # of the search that measured it


_unsaved: dict[tuple[Path | None, str], Entry] = {}  # what no file would take


def load(card: str, key: str) -> Entry | None:
    path, name = _path(card), _name(card, key)
    return _unsaved.get((path, name)) or _entry((_read(path) or {}).get(name))


def save(card: str, key: str, entry: Entry, replacing: Entry | None = None) -> Entry:
    """Gives the entry that now holds. The first process to save one wins, so that a job's ranks agree."""
    path, name = _path(card), _name(card, key)
    _unsaved.pop((path, name), None)
    if path is not None:
        with contextlib.suppress(OSError), _locked(path):
            if (entries := _read(path)) is not None:
                if (known := _entry(entries.pop(name, None))) and known != replacing:
                    return known
                _write(path, card, dict([*entries.items(), (name, entry._asdict())][-_MOST_ENTRIES:]))
                return entry
    _unsaved[path, name] = entry
    if len(_unsaved) > _MOST_ENTRIES:
        del _unsaved[next(iter(_unsaved))]
    return entry


def _path(card: str) -> Path | None:
    folder = cache_dir()
    return folder and folder / "tuning" / f"{'-'.join(re.findall('[A-Za-z0-9]+', card))[:100]}.json"


def _name(card: str, key: str) -> str:
    return hashlib.sha256(f"{card}\n{key}".encode()).hexdigest()[:32]


def _read(path: Path | None) -> dict[str, Any] | None:
    """A missing or damaged file has no entries. One that is unreadable or of a later format gives None: leave it."""
    try:
        data = json.loads(path.read_bytes()) if path else {}
        if data["format"] > FORMAT:
            warnings.warn(
                f"{path} has format {data['format']}, and this version of evtc reads {FORMAT}, so tuning results are "
                "neither read nor stored. Upgrade evtc, or set EVTC_CACHE_DIR to another folder.",
                RuntimeWarning,
                stacklevel=1,
            )
            return None
        return data["entries"] if data["format"] == FORMAT and isinstance(data["entries"], dict) else {}
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return {}
    except OSError:
        return None


def _entry(data: Any) -> Entry | None:
    kinds: Any = (dict, (int, float), (int, float), str)
    fields = [data.get(name) for name in Entry._fields] if isinstance(data, dict) else []
    return Entry._make(fields) if fields and all(map(isinstance, fields, kinds)) else None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Where no lock can be had, writes are still atomic, but one of two at once may be lost."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        yield


def _write(path: Path, card: str, entries: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps({"format": FORMAT, "card": card, "entries": entries}, indent=1) + "\n")
        os.replace(draft, path)
