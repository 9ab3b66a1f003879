"""Finds the function that `file.py:fn` names."""

import contextlib
import functools
import importlib.util
import inspect
import linecache
import os
import sys
import traceback
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from evtc import epilogues
from evtc.api.fuse import Fused
from evtc.errors import EpilogueError, OperandError, Origin
from evtc.frontend import epilogue

_FORMS = "Write file.py:fn, package.module:fn, or one of evtc's own: " + ", ".join(epilogues.__all__) + "."


def find_function(target: str) -> Any:
    if target in epilogues.__all__:
        return getattr(epilogues, target)
    place, colon, name = target.rpartition(":")
    if not colon or os.path.isfile(target):
        place, name = target, ""
    path = Path(os.path.expanduser(place))
    if path.is_file():
        module = _run_file(path)
    elif colon and not place.endswith(".py") and all(part.isidentifier() for part in place.split(".")):
        module = _import(place)
    else:
        raise OperandError(f"there is no file {place!r}", advice=_FORMS)

    defined = [key for key, each in vars(module).items() if _is_defined_in(each, module) and not key.startswith("_")]
    if not name and len(defined) == 1:
        name = defined[0]
    advice = f"Write {place}:NAME. It defines {', '.join(defined)}." if defined else "It defines no public function."
    if not name:
        raise OperandError(f"which function of {place}?", advice=advice)
    try:
        # As Python normalises a file's identifiers.
        found: Any = functools.reduce(getattr, unicodedata.normalize("NFKC", name.strip()).split("."), module)
    except AttributeError:
        raise OperandError(f"{place} has no {name!r}", advice=advice) from None
    return epilogue(found)


def _is_defined_in(value: Any, module: ModuleType) -> bool:
    return (inspect.isfunction(value) or isinstance(value, Fused)) and value.__module__ == module.__name__


def _run_file(path: Path) -> ModuleType:
    """As an import of it would, beside its neighbours, but from its text alone: bytecode on disk can be stale."""
    path = path.resolve()
    module = ModuleType("__epilogue__")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        source = importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError) as error:
        raise EpilogueError(f"Python cannot read {path}: {error}", advice="Save it as UTF-8.") from None
    linecache.cache.pop(str(path), None)
    with _running(str(path), str(path.parent)):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str) -> ModuleType:
    with _running(name, os.getcwd()):
        return importlib.import_module(name)


@contextlib.contextmanager
def _running(name: str, folder: str) -> Iterator[None]:
    """The user's code finds its neighbours, sees none of this command's options, and prints beside its output."""
    if folder not in sys.path:
        sys.path.insert(0, folder)  # for good, since a function may import when it is called
    argv, sys.argv = sys.argv, [name]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SyntaxError as error:
        start, line = (error.offset or 1) - 1, (error.text or "").rstrip("\r\n")
        origin = Origin(error.filename or name, error.lineno or 1, "<module>", line, max(start, 0), start + 1)
        raise EpilogueError(f"{name} is not valid Python: {error.msg}", origin) from None
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        text = frames[0].line or "" if frames else ""
        place = Origin(frames[0].filename, frames[0].lineno or 1, "<module>", text, 0, len(text)) if frames else None
        advice = 'Put what it should do only as a script under `if __name__ == "__main__":`.' if frames else _FORMS
        if isinstance(error, ImportError) and frames:
            advice = "If the file is part of a package, name it as package.module:fn."
        raise EpilogueError(f"loading {name} raised {type(error).__name__}: {error}", place, advice) from error
    finally:
        sys.argv = argv
