"""Checks each workload's result against float64, then times evtc beside its rivals on the same tensors."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from evtc.bench import costs, rows
from evtc.bench.workloads import WORKLOADS
from evtc.errors import EvtcError

IDS = [*WORKLOADS, "costs"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="evtc bench", description=__doc__)
    add_arguments(parser)
    return run(parser.parse_args(argv))


def run(options: argparse.Namespace) -> int:
    """The status is 1 if anything raised or gave a wrong result. A missed target is only printed."""
    _check(options)
    workloads = {key: WORKLOADS[key] for key in options.ids if key in WORKLOADS}
    if options.shape:
        workloads = {key: replace(workload, shape=options.shape) for key, workload in workloads.items()}
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "CPU, through the interpreter"
    print(f"{machine}, torch {torch.__version__}. Times without a unit are multiples of bare cuBLAS's.", flush=True)
    if options.device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        rows.precompile(list(workloads.values()), options.config, f"sm_{major}{minor}")
    if workloads:
        print(rows.HEADER, flush=True)

    results: dict[str, Any] = {}
    for key in options.ids:
        try:
            if key == "costs":
                results[key] = costs.measure(options.device)
                print(costs.format_rows(results[key]), flush=True)
            else:
                results[key] = rows.measure(workloads[key], options.device, options.rivals, options.config)
                print(rows.format_row(key, workloads[key], results[key]), flush=True)
        except Exception as error:
            results[key] = {"errors": {key: rows.describe(error)}}
            print(f"{key:9}FAILED: {rows.describe(error)}", flush=True)
        if options.json:  # after every row, so that a run that is cut short leaves what it had
            report = {"machine": machine, "torch": torch.__version__, "results": results}
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    return int(any(result.get("errors") for result in results.values()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help=f"the rows, by default all: {' '.join(IDS)}")
    parser.add_argument("--rivals", type=lambda text: text.split(","), default=rows.RIVALS, help=",".join(rows.RIVALS))
    parser.add_argument("--config", type=config, action="append", default=[], help="race evtc with this config too")
    parser.add_argument("--shape", type=shape, metavar="MxNxK", help="in place of each row's own")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")


def _check(options: argparse.Namespace) -> None:
    options.ids = options.ids or IDS
    for given, known in [(options.ids, IDS), (options.rivals, rows.RIVALS)]:
        if unknown := [name for name in given if name not in known]:
            raise EvtcError(f"unknown: {', '.join(unknown)} (choose from {', '.join(known)})")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise EvtcError("no GPU was found. To try a row without one: W1 --device cpu --shape 64x768x64 --rivals bare")


def config(text: str) -> Any:
    """JSON, or a kernel's bare name."""
    return text if text.isalpha() else json.loads(text)


def shape(text: str) -> tuple[int, int, int]:
    m, n, k = map(int, text.split("x"))
    return m, n, k


if __name__ == "__main__":
    sys.exit(main())
