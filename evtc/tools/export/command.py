"""`evtc export`."""

import argparse
import contextlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from evtc.api.report import Compiled
from evtc.compiler.options import MULTIPROCESSORS
from evtc.errors import OperandError
from evtc.tools import loader
from evtc.tools.export import KINDS
from evtc.tools.export.folder import MANIFEST, Folder
from evtc.tools.loader.arguments import arrange

MAX_SIZES = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loader.add_arguments(parser)
    add = parser.add_argument_group("the export").add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="new, empty, or an earlier export of the same kind")
    add("--kind", choices=KINDS, default="extension", help="a PyTorch op (the default), a CUTLASS header, or a cache")
    add("--name", help="the package's or the header's (default: evtc_ and the function's)")
    add("--rows", metavar="SIZES", help="more values of M, such as 1-64,128-8192/128")
    add("--tf32", action="store_true", help="float32 operands may be multiplied as TF32")
    counts = ", ".join(f"{count} for {arch}" for arch, count in MULTIPROCESSORS.items())
    usual = f"the GPU's multi_processor_count, if it is not the best-known card of --arch: {counts}"
    add("--multiprocessors", type=int, metavar="COUNT", help=usual)


def run(args: argparse.Namespace) -> int:
    example = loader.load(args)
    sizes = list(dict.fromkeys([example.shape[0], *(parse_sizes(args.rows) if args.rows is not None else ())]))
    if args.kind == "evt" and len(sizes) > 1:
        raise OperandError("a header serves every size", advice="Leave --rows out.")
    Folder(args.output, args.kind)  # it refuses a folder now, and not after minutes of compiling
    with _exporting(args.tf32):
        first, *others = _compile(args, example, sizes)
        folder = first.export(args.output, args.kind, name=args.name, also=others, multiprocessors=args.multiprocessors)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    print(f"Wrote {example}{f', and {len(sizes) - 1} more values of M,' * (len(sizes) > 1)} to {folder}")
    if args.kind == "extension":
        print(f"Run `pip install` on that folder, then call {manifest['name']}.{manifest['signature']}")
    elif args.kind == "evt":
        print(f"Include {manifest['name']}.cuh, as {manifest['name']}_gemm.cu does.")
    else:
        print(f"It holds {len(manifest['files'])} kernels. Point EVTC_CACHE_DIR at it.")
    return 0


@contextlib.contextmanager
def _exporting(tf32: bool) -> Iterator[None]:
    """Many kernels for one function are expected here, so there is no warning of them."""
    logger, matmul = logging.getLogger("evtc"), torch.backends.cuda.matmul
    with contextlib.ExitStack() as undo:
        logger.addFilter(is_news := lambda record: record.module != "recompiles")
        undo.callback(logger.removeFilter, is_news)
        if tf32:
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32"
        yield


def parse_sizes(text: str) -> list[int]:
    sizes: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([1-9][0-9]{0,9})(?:-([1-9][0-9]{0,9})(?:/([1-9][0-9]{0,9}))?)?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)) if match else range(0)
        if not span:
            raise OperandError(
                f"--rows cannot hold {part!r}", advice="Write sizes and FIRST-LAST/STEP: 1-64,128-8192/128."
            )
        if len(sizes) + len(span) > MAX_SIZES:
            raise OperandError(f"--rows takes at most {MAX_SIZES} sizes", advice="Give a step, and pad M up to it.")
        sizes += span
    return sizes


def _compile(args: argparse.Namespace, example: loader.Example, sizes: list[int]) -> Iterator[Compiled]:
    device = example.blank_device()
    plan = example.plan(device)
    for rows in sizes:
        shape = (rows, *example.shape[1:])
        _, values, keywords = arrange(example.fn, args.arg, shape, example.dtype, example.call != "fuse")
        given, kwargs = replace(example, shape=shape, args=values, kwargs=keywords).inputs(device, fill=False)
        yield plan.compile(*given, **kwargs)
        if example.grad and args.kind == "cache":  # an extension has its kernels for inference anyway
            with torch.no_grad():
                inference = plan.compile(*given, **kwargs)
            yield inference
