"""`evtc bench`: checks each entrant's result against float64, then times them all on the same tensors."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from evtc import epilogues
from evtc.backends.cuda.config import check_config
from evtc.errors import EvtcError
from evtc.tools import loader
from evtc.tools.bench import chart, costs, machine, models, own, peers, results, rows, tables
from evtc.tools.bench.workloads import SWEEP, WORKLOADS, Selection, Workload, select
from evtc.tools.loader.arguments import HELP, parse_shape
from evtc.tools.loader.functions import find_function

_DEFAULT_JSON = Path("evtc-bench.json")
_OF_A_FUNCTION = ("dtype", "arg", "call", "weights", "grad", "precise")  # as the loader names them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = f"file.py:fn, for your own function; or any of {' '.join(WORKLOADS)} costs sweep (default: all but sweep)"
    what += f"; or models, any of {' '.join(models.MODELS)}, or file.py:fn where fn() gives a module and its arguments"
    parser.add_argument("what", nargs="*", help=what)
    add = parser.add_argument_group("the race").add_argument
    add("--rivals", metavar="NAME,...", help=f"of {','.join(rows.RIVALS)} (default: all that are installed)")
    add("--config", action="append", default=[], help="race evtc with this config too: a kernel's name, or JSON")
    add("--shape", metavar="MxNxK", help="in place of each row's own (for a function, 4096x4096x4096)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the logic without a GPU")
    add("--compile-seconds", type=float, default=900, metavar="S", help="leave out rivals not compiled by then")
    add("--serial", action="store_true", help="compile in this process, one entrant after another")
    add = parser.add_argument_group("your own function's call").add_argument
    add("--dtype", help="the operands' dtype (default: bfloat16)")
    add("--arg", action="append", metavar="NAME=SPEC", help=f"an argument of the function. {HELP}")
    add("--call", choices=["linear", "gemm"], help="weights are (N, K), the default, or (K, N)")
    add("--weights", type=int, metavar="COUNT", help="divide N among a tuple of this many weights")
    add("--grad", action="store_true", default=None, help="time the backward too")
    add("--precise", action="store_true", default=None, help="use no hardware approximation")
    add = parser.add_argument_group("a model's step").add_argument
    add("--whole", action="store_true", help="compile it whole, not block by block")
    add("--inference", action="store_true", help="time the forward alone, with no gradients")
    add = parser.add_argument_group("the results").add_argument
    add("--json", type=Path, metavar="FILE", help=f"where they are written (default: {_DEFAULT_JSON})")
    add("--chart", type=Path, metavar="FILE", help="where their chart is written (default: beside the JSON, as .svg)")
    add("--commit", help="the commit to record, for a copy of evtc that has no .git")
    add("--from", dest="stored", type=Path, nargs="+", metavar="FILE", help="measure nothing, and read these results")
    add("--update", type=Path, nargs="+", default=[], metavar="PAGE", help="rewrite these pages' marked tables")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if an entrant raised or gave a wrong result. A missed target is only printed."""
    if args.stored and args.what:
        raise EvtcError(f"--from reads results, so {args.what[0]} would not be measured", advice="Give only one.")
    path = args.json or (None if args.stored else _DEFAULT_JSON)
    picture = args.chart or (path and path.with_suffix(".svg"))
    if path and path == picture:
        raise EvtcError(f"the chart would overwrite the results in {path}", advice="Give --chart another name.")
    if picture and not importlib.util.find_spec("matplotlib"):
        advice = "Install it: pip install matplotlib"
        if args.chart:
            raise EvtcError("the chart needs matplotlib", advice=advice)
        print(f"{picture} will not be drawn, since it needs matplotlib. {advice}", file=sys.stderr)
        picture = None
    found = results.load(args.stored) if args.stored else _measure(args, path or _DEFAULT_JSON)
    if path:
        results.save(found, path)
    print(tables.report(found))
    if picture:
        picture.write_text(chart.draw(found), encoding="utf-8")
    for page in args.update:
        page.write_text(tables.updated(page, found), encoding="utf-8")
    if written := [str(each) for each in (path, picture, *args.update) if each]:
        print(f"\nWrote {', '.join(written)}.")
    return int(not args.stored and results.has_failures(found))


def _measure(args: argparse.Namespace, path: Path) -> results.Results:
    words = args.what or [*WORKLOADS, "costs"]
    functions = [
        word
        for word in dict.fromkeys(words)
        if word not in {*WORKLOADS, *SWEEP, *models.MODELS, "models", "costs", "sweep"}
    ]
    if unknown := [word for word in functions if ":" not in word and not hasattr(epilogues, word)]:
        raise EvtcError(
            f"there is no row {unknown[0]}", advice=f"Give file.py:fn, or {' '.join(WORKLOADS)} costs sweep models."
        )
    if not functions and (given := [name for name in _OF_A_FUNCTION if getattr(args, name) is not None]):
        raise EvtcError(f"--{given[0]} describes the call of your own function, and none was given")
    field = rows.Field(_rivals(args.rivals, args.device), [_config(text) for text in args.config])
    if args.device == "cuda" and not torch.cuda.is_available():
        raise EvtcError("no GPU was found", advice="To try a row without one: W1 --device cpu --shape 64x768x64")
    ids = [key for word in words for key in (SWEEP if word == "sweep" else [word]) if key in WORKLOADS or key in SWEEP]
    selection = Selection(tuple(dict.fromkeys(ids)), parse_shape(args.shape) if args.shape else None)
    loaded = {word: find_function(word) for word in functions}
    makers = {name: make for name, make in models.MODELS.items() if name in words or "models" in words}
    makers |= {word: loaded.pop(word) for word in functions if models.is_maker(loaded[word])}
    if not makers and (args.whole or args.inference):
        raise EvtcError("--whole and --inference describe a model's step, and no model was given")
    workloads = select(selection) | {word: own.workload(_example(word, fn, args)) for word, fn in loaded.items()}

    found = results.new(machine.describe(args.device, args.commit))
    results.save(found, path)  # a path that cannot be written is found out now
    failed: Mapping[str, Mapping[str, str]] = {}
    if ids and not args.serial and args.device == "cuda":
        from evtc.tools.bench.warmup import warm_up

        failed = warm_up(selection, field, args.device, args.compile_seconds)
    for key, workload in workloads.items():
        row = found["sweep" if key in SWEEP else "rows"][key] = _row(workload, args.device, field, failed.get(key))
        print(tables.progress(key, row), file=sys.stderr, flush=True)
        results.save(found, path)  # after every row, so that a run that is cut short leaves what it had
    for name, make in makers.items():
        key = f"{name}, {'whole' if args.whole else 'by blocks'}" + ", inference" * args.inference  # so that runs join
        found["models"][key] = models.measure(make, args.device, field.rivals, args.whole, not args.inference)
        results.save(found, path)
    if "costs" in words:
        try:
            found["costs"] = costs.measure(args.device)
        except Exception as error:
            found["costs"] = {"failures": {"evtc": rows.describe(error)}}
    return found


def _row(workload: Workload, device: str, field: rows.Field, failed: Mapping[str, str] | None) -> dict[str, Any]:
    try:
        return rows.measure(workload, device, field, failed)
    except Exception as error:
        return rows.outline(workload) | {"failures": {"evtc": rows.describe(error)}}


def _rivals(text: str | None, device: str) -> list[str]:
    if text is None:
        usual = rows.RIVALS if device == "cuda" else ("bare", "eager")
        return [name for name in usual if not peers.is_missing(name)]
    names = [name for name in text.split(",") if name]
    if unknown := [name for name in names if name not in rows.RIVALS]:
        raise EvtcError(f"there is no rival {unknown[0]}", advice=f"Choose from {','.join(rows.RIVALS)}.")
    for name in filter(peers.is_missing, names):
        raise EvtcError(f"{name} is not installed", advice=f'Install it: pip install "{peers.PACKAGES[name]}"')
    return names


def _config(text: str) -> Any:
    try:
        config = text if text.isidentifier() else json.loads(text)
    except ValueError as error:
        advice = """Write --config portable, or --config '{"tile_n": 128}'."""
        raise EvtcError(f"--config is not valid JSON: {error}", advice=advice) from None
    check_config(config)
    return config


def _example(function: str, fn: Any, args: argparse.Namespace) -> loader.Example:
    parser = argparse.ArgumentParser()
    loader.add_arguments(parser)
    given = {name: value for name in ("shape", *_OF_A_FUNCTION) if (value := getattr(args, name)) is not None}
    return loader.load(parser.parse_args(["--", function], argparse.Namespace(**given)), fn)
