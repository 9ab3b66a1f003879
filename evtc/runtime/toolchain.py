"""Where the headers are that a kernel is compiled against: evtc's own, CUTLASS's and the CUDA toolkit's."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from evtc.errors import CompileError

INSTALL_TOOLKIT = 'pip install "cuda-bindings>=12.9.4" "nvidia-cuda-nvrtc>=13" "nvidia-cuda-runtime>=13"'
_COPIES = Path(__file__).resolve().parents[1] / "include"  # made by setup.py, and laid out as site-packages is
_CUTLASS_VERSION = "cutlass/version.h"
_CCCL_VERSION = "cuda/std/__cccl/version.h"


def templates_dir() -> Path:
    """A wheel holds the templates inside the package; a checkout, installed or not, holds them beside it."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "templates", package.parent / "templates"):
        if (folder / "__init__.py").is_file():
            return folder
    raise CompileError(f"evtc's CUDA headers are missing from {package}", advice="Reinstall evtc.")


def cutlass_dir() -> Path:
    # Found, never imported: the package's Python half does not import with every cuda-bindings.
    folders = (site / "cutlass_library/source/include" for site in _sites())
    if folder := _first(folders, _CUTLASS_VERSION, r"CUTLASS_MAJOR +4\s+#define CUTLASS_MINOR +2\b"):
        return folder
    advice = 'Reinstall evtc, or install them: pip install --no-deps "nvidia-cutlass==4.2.0.0"'
    raise CompileError("the headers of CUTLASS 4.2 were not found", advice=advice)


def cccl_dir() -> Path:
    """That of CUDA 13.0. Later ones declare `std::tuple_size` in a way that clashes with CUTLASS 4.2."""
    if folder := _first((toolkit / "cccl" for toolkit in _toolkits()), _CCCL_VERSION, r"CCCL_VERSION +3000\d{3}\b"):
        return folder
    advice = 'Reinstall evtc, or install them: pip install "nvidia-cuda-cccl==13.0.*"'
    raise CompileError("the headers of CUDA 13.0's CCCL, which CUTLASS 4.2 needs, were not found", advice=advice)


def runtime_dir(major: int) -> Path:
    """The CUDA runtime's headers for this version of NVRTC, whose built-in types they use."""
    if folder := _first(_toolkits(), "cuda_runtime_api.h", rf"CUDART_VERSION +{major}\d{{3}}\b"):
        return folder
    package = "nvidia-cuda-runtime-cu12" if major == 12 else f'"nvidia-cuda-runtime=={major}.*"'
    raise CompileError(
        f"the headers of CUDA {major}'s runtime, which NVRTC {major} needs, were not found",
        advice=f"Install them: pip install {package}\nOr set CUDA_HOME to a CUDA {major} toolkit.",
    )


def _first(folders: Iterable[Path], header: str, version: str) -> Path | None:
    files = ((folder, folder / header) for folder in folders if os.path.isfile(folder / header))
    return next((folder for folder, file in files if re.search(version.encode(), file.read_bytes())), None)


def _sites() -> list[Path]:
    return [_COPIES, *(Path(entry).absolute() for entry in sys.path)]


def _toolkits() -> Iterator[Path]:
    for site in _sites():
        yield from (site / "nvidia" / folder / "include" for folder in ("cu13", "cuda_runtime"))
    for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if home:
            yield Path(home, "include").absolute()


@functools.cache
def include_dirs(major: int) -> tuple[Path, ...]:
    """For this version of NVRTC. From 13 on, CUTLASS includes <cccl/...>, which must not be another toolkit's."""
    cccl = cccl_dir()
    return templates_dir(), cutlass_dir(), cccl, *([cccl.parent] if major >= 13 else []), runtime_dir(major)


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


@functools.cache
def _version_headers() -> tuple[Path, Path]:
    return cutlass_dir() / _CUTLASS_VERSION, cccl_dir() / _CCCL_VERSION


def _read_digest() -> str:
    files = [*sorted(templates_dir().rglob("*.cuh")), *_version_headers()]
    digest = hashlib.sha256()
    for file in files:
        text = file.read_bytes()
        digest.update(f"{file.name}:{len(text)}:".encode() + text)
    return digest.hexdigest()
