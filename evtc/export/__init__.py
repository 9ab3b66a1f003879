"""Writes compiled calls out: as a PyTorch extension, as a header for stock CUTLASS, or as a warm kernel cache."""

import keyword
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from evtc.errors import OperandError
from evtc.export import cache, evt, extension
from evtc.export.calls import request_of
from evtc.export.folder import Folder
from evtc.plans.calls import function_name
from evtc.plans.report import Compiled

KINDS = ("extension", "evt", "cache")
_TAKEN = {"torch", "evtc", "aten", "prim", "prims", "numpy", "setup", "build", "csrc", "cutlass", "cute", "cuda", "std"}


def export(
    calls: Sequence[Compiled], path: str | os.PathLike[str], kind: str, name: str | None, multiprocessors: int | None
) -> Path:
    """See `Compiled.export`. Nothing is written until all of it has been made."""
    if kind not in KINDS:
        raise OperandError(f"an export cannot be of the kind {kind!r}", advice=f"Choose from {', '.join(KINDS)}.")
    if multiprocessors is not None and not (type(multiprocessors) is int and 2 <= multiprocessors <= 4096):
        raise OperandError(f"`multiprocessors` cannot be {multiprocessors!r}", advice="Give an int from 2 to 4096.")
    requests = [request_of(call) for call in calls]
    name = f"evtc_{function_name(requests[0].plan.fn)}" if name is None else _checked(name)
    folder = Folder(path, kind)
    if kind == "cache":
        folder.write(*cache.contents(requests, multiprocessors, folder.earlier), keep=True)
    elif kind == "extension":
        folder.write(*extension.contents(requests, name, multiprocessors))
    elif len(requests) > 1:
        raise OperandError("a header serves every size, so it is made from one call", advice="Leave `also` out.")
    else:
        folder.write(*evt.contents(requests[0], name))
    return folder.path


def _checked(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,62}[A-Za-z0-9]", name):
        raise OperandError(
            f"an export cannot be named {name!r}",
            advice="Use 2 to 64 ASCII letters, digits and inner underscores, starting with a letter.",
        )
    if keyword.iskeyword(name) or name in _TAKEN or name in sys.stdlib_module_names:
        raise OperandError(f"an export cannot be named {name!r}, which is taken", advice=f"Try 'my_{name}'.")
    return name
