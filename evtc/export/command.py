"""`evtc export`."""

import argparse
import contextlib
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch

from evtc import loader
from evtc.errors import OperandError
from evtc.export import KINDS
from evtc.export.folder import MANIFEST, Folder
from evtc.loader.arguments import arrange
from evtc.plans.grouped.plan import GroupedGemm, per_group, per_row
from evtc.plans.report import Compiled

MAX_SIZES = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loader.add_arguments(parser)
    add = parser.add_argument_group("the export").add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="new, empty, or an earlier export of the same kind")
    add("--kind", choices=KINDS, default="extension", help="a PyTorch op (the default), a CUTLASS header, or a cache")
    add("--name", help="the package's or the header's (default: evtc_ and the function's)")
    add("--rows", metavar="SIZES", help="more values of M, such as 1-64,128-8192/128")
    add("--groups", type=int, metavar="G", help="a grouped GEMM of ragged rows, with G weights and `offs`")
    add("--per-group", action="append", default=[], metavar="NAME", help="each group has its own of this argument")
    add("--per-row", action="append", default=[], metavar="NAME", help="each group sees its rows of this argument")
    add("--tf32", action="store_true", help="float32 operands may be multiplied as TF32")
    add("--multiprocessors", type=int, metavar="COUNT", help="the GPU's, if it is not the best-known card of --arch")


def run(args: argparse.Namespace) -> int:
    example = loader.load(args)
    _check_groups(args, example)
    sizes = list(dict.fromkeys([example.shape[0], *(parse_sizes(args.rows) if args.rows is not None else ())]))
    if args.kind == "evt" and len(sizes) > 1:
        raise OperandError("a header serves every size", advice="Leave --rows out.")
    Folder(args.output, args.kind)  # it refuses a folder now, and not after minutes of compiling
    with _expecting_many_kernels(), _allowing_tf32() if args.tf32 else contextlib.nullcontext():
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
def _expecting_many_kernels() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return record.module != "recompiles"

    logging.getLogger("evtc").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("evtc").removeFilter(is_news)


@contextlib.contextmanager
def _allowing_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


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


def _check_groups(args: argparse.Namespace, example: loader.Example) -> None:
    marked = [*(("--per-group", name) for name in args.per_group), *(("--per-row", name) for name in args.per_row)]
    if args.groups is None and marked:
        raise OperandError(f"{marked[0][0]} goes with --groups")
    if args.groups is not None and (not 1 <= args.groups < 2**31 or example.weights > 1):
        raise OperandError("--groups takes a positive count, and one weight for each group")
    given = dict(zip(example.names, example.args, strict=True)) | dict(example.kwargs)
    for option, name in marked:
        if not isinstance(given.get(name), loader.arguments.Blank):
            raise OperandError(f"{option} {name!r} names no tensor argument of the function")
        if name in args.per_group and name in args.per_row:
            raise OperandError(f"{name!r} cannot be both --per-group and --per-row")


def _compile(args: argparse.Namespace, example: loader.Example, sizes: list[int]) -> Iterator[Compiled]:
    device = example.blank_device()
    plan: Any = example.plan(device)
    if args.groups is not None:
        plan = GroupedGemm(example.function(device), arch=example.arch, config=example.config, precise=example.precise)
    for rows in sizes:
        shape = (rows, *example.shape[1:])
        _, values, keywords = arrange(example.fn, args.arg, shape, example.dtype)
        call = loader.Example(**{**vars(example), "shape": shape, "args": values, "kwargs": keywords})
        given, kwargs = call.inputs(device, fill=False)
        if args.groups is not None:
            given, kwargs = _grouped(call, given, kwargs, args)
        yield plan.compile(*given, **kwargs)
        if example.grad and args.kind == "cache":  # an extension has its kernels for inference anyway
            with torch.no_grad():
                inference = plan.compile(*given, **kwargs)
            yield inference


def _grouped(
    example: loader.Example, given: tuple[Any, ...], keywords: dict[str, Any], args: argparse.Namespace
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def stack(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(args.groups, *x.shape).requires_grad_(x.requires_grad)

    def argument(name: str, value: Any) -> Any:
        return per_group(stack(value)) if name in args.per_group else per_row(value) if name in args.per_row else value

    a, b, *values = given
    kwargs = {name: argument(name, value) for name, value in keywords.items()}
    b = stack(b).mT if example.call == "linear" else stack(b)
    offs = torch.empty(args.groups, dtype=torch.int32, device=a.device)
    return (a, b, *map(argument, example.names, values)), {**kwargs, "offs": offs}
