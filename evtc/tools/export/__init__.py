"""Writes compiled calls out: as a PyTorch extension, as a header for stock CUTLASS, or as a warm kernel cache."""

import keyword
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from evtc import private
from evtc.api.report import Compiled
from evtc.errors import OperandError
from evtc.tools.export import cache, evt, extension
from evtc.tools.export.calls import request_of
from evtc.tools.export.folder import Folder

KINDS = ("extension", "evt", "cache")
# pip takes a name in any case, and would replace the installed package.
_PACKAGES = "torch evtc numpy triton sympy filelock tqdm pip setuptools wheel cuda cutlass nvidia setup build csrc"
_CPP = """alignas alignof asm auto bool case catch char concept const consteval constexpr constinit const_cast cute
decltype default delete do double dynamic_cast enum explicit export extern false float friend goto half inline int long
main mutable namespace new noexcept nullptr private protected public register reinterpret_cast requires short signed
sizeof static static_assert static_cast std switch template this thread_local throw true typedef typeid typename union
unsigned using virtual void volatile xor"""


def export(
    calls: Sequence[Compiled], path: str | os.PathLike[str], kind: str, name: str | None, multiprocessors: int | None
) -> Path:
    """See `Compiled.export`. Nothing is written until all of it has been made."""
    if kind not in KINDS:
        raise OperandError(f"an export cannot be of the kind {kind!r}", advice=f"Choose from {', '.join(KINDS)}.")
    if multiprocessors is not None and not (type(multiprocessors) is int and 2 <= multiprocessors <= 4096):
        raise OperandError(f"`multiprocessors` cannot be {multiprocessors!r}", advice="Give an int from 2 to 4096.")
    requests = [request_of(call) for call in calls]
    name = f"evtc_{requests[0].name}" if name is None else _checked(name, kind)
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


def _checked(name: str, kind: str) -> str:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,62}[A-Za-z0-9]", name):
        raise OperandError(
            f"an export cannot be named {name!r}",
            advice="Use 2 to 64 ASCII letters, digits and inner underscores, starting with a letter.",
        )
    if _is_taken(name, kind):
        raise OperandError(f"an export cannot be named {name!r}, which is taken", advice=f"Try 'my_{name}'.")
    return name


def _is_taken(name: str, kind: str) -> bool:
    if keyword.iskeyword(name) or name in sys.stdlib_module_names or name.lower() in _PACKAGES.split():
        return True
    if kind == "evt":
        return name in _CPP.split()
    ops = [op for op in private.op_names() if op.startswith(f"{name}::")]
    return bool(ops) and f"{name}::_launch" not in ops  # which an earlier export has, if this process imported it
