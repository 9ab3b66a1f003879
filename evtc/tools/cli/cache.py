"""`evtc cache`."""

import argparse
import shutil
import time
from pathlib import Path

from evtc.errors import EvtcError, OperandError
from evtc.runtime import cache, housekeeping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["size", "list", "clear"], default="size", help="default: size")
    parser.add_argument(
        "what", nargs="?", choices=["kernels", "tuning"], default="kernels", help="to list or clear (default: kernels)"
    )


def run(args: argparse.Namespace) -> int:
    folder = cache.cache_dir()
    if folder is None:
        raise OperandError("there is no cache, since this user has no home", advice="Set EVTC_CACHE_DIR.")
    if args.action == "size":
        results = _tuning_files(folder)
        print(f"folder   {folder}\nkernels  {usage(folder)}")
        print(f"tuning   {len(results)} files, {_bytes(sum(file.stat().st_size for file in results))}")
    elif args.what == "tuning":
        _tuning(folder, args.action)
    elif args.action == "list":
        _list(folder)
    else:
        _clear(folder)
    return 0


def usage(folder: Path) -> str:
    kernels = housekeeping.entries(folder)
    return f"{len(kernels)}, taking {_bytes(sum(each.size for each in kernels))} of {_bytes(housekeeping.limit())}"


def _list(folder: Path) -> None:
    print(f"{'last used':16}  {'size':>10}  registers  kernel")
    for entry in reversed(housekeeping.entries(folder)):
        current = entry.path.parent.name == cache.FORMAT
        kernel = cache.stored_kernel(entry.path) if current else None
        name = kernel.name if kernel else "(damaged)" if current else "(of another version of evtc)"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        print(f"{used}  {_bytes(entry.size):>10}  {kernel.registers if kernel else '':9}  {name}")


def _clear(folder: Path) -> None:
    kernels = housekeeping.entries(folder)
    housekeeping.clear(folder)
    if left := {each.path for each in kernels} & {each.path for each in housekeeping.entries(folder)}:
        raise EvtcError(f"{len(left)} of {len(kernels)} kernels could not be removed", advice=f"Is {folder} read-only?")
    print(f"Removed {len(kernels)} kernels, {_bytes(sum(each.size for each in kernels))}.")
    if _tuning_files(folder):
        print("Tuning results are kept. `evtc cache clear tuning` removes them.")


def _tuning(folder: Path, action: str) -> None:
    files = _tuning_files(folder)
    if action == "list":
        print(*files, sep="\n", end="\n" * bool(files))
        return
    if files:
        shutil.rmtree(folder / "tuning")
    print(f"Removed {len(files)} files of tuning results.")


def _tuning_files(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / "tuning").rglob("*") if path.is_file() and path.suffix != ".lock")


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
