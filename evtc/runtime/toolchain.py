"""Where the headers are that a kernel is compiled against: evtc's own, CUTLASS's and the CUDA toolkit's."""

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from evtc.errors import CompileError

INSTALL_TOOLKIT = 'pip install "cuda-python>=12.9.4" "cuda-toolkit[nvrtc,cccl,crt,cudart]==13.0.*"'
_CUTLASS_VERSION = "cutlass/version.h"
_CCCL_VERSION = "cccl/cuda/std/__cccl/version.h"


def templates_dir() -> Path:
    """A wheel holds the templates inside the package; a checkout, installed or not, holds them beside it."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "templates", package.parent / "templates"):
        if (folder / "__init__.py").is_file():
            return folder
    raise CompileError(f"evtc's CUDA headers are missing from {package}", advice="Reinstall evtc.")


def cutlass_dir() -> Path:
    # Found, never imported: the package's Python half does not import with every cuda-bindings.
    spec = importlib.util.find_spec("cutlass_library")
    for location in (spec and spec.submodule_search_locations) or ():
        folder = Path(location, "source", "include")
        if (folder / _CUTLASS_VERSION).is_file():
            return folder
    raise CompileError("CUTLASS's headers were not found", advice='Install them: pip install "nvidia-cutlass==4.2.0.0"')


def toolkit_dir() -> Path:
    for folder in _toolkit_candidates():
        if all((folder / header).is_file() for header in (_CCCL_VERSION, "cuda_fp16.h", "crt/host_defines.h")):
            return folder
    raise CompileError(
        "the headers of CUDA 13 (CCCL, CRT and the runtime's) were not found",
        advice=f"Install them: {INSTALL_TOOLKIT}\nOr set CUDA_HOME to a CUDA 13.0 toolkit.",
    )


def _toolkit_candidates() -> Iterator[Path]:
    for entry in sys.path:
        yield Path(entry, "nvidia", "cu13", "include").absolute()
    for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if home:
            yield Path(home, "include").absolute()


@functools.cache
def include_dirs() -> tuple[Path, ...]:
    toolkit = toolkit_dir()
    return templates_dir(), cutlass_dir(), toolkit, toolkit / "cccl"


@functools.cache
def headers_digest() -> str:
    """Covers the text of evtc's headers and the versions of the others, and no path, so that a cache can move."""
    return _read_digest()


def headers_changed() -> bool:
    """Since `headers_digest` was first asked for, as an upgrade under a running process does."""
    try:
        return _read_digest() != headers_digest()
    except OSError:
        return True


def _read_digest() -> str:
    templates, cutlass, toolkit, _ = include_dirs()
    files = [*sorted(templates.rglob("*.cuh")), cutlass / _CUTLASS_VERSION, toolkit / _CCCL_VERSION]
    digest = hashlib.sha256()
    for file in files:
        text = file.read_bytes()
        digest.update(f"{file.name}:{len(text)}:".encode() + text)
    return digest.hexdigest()
