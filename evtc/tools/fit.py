"""`evtc fit`: times many tilings of many products on a Hopper GPU, and fits the cost model's constants to them."""

import argparse
import json
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from evtc.backends.cuda import config, cost
from evtc.backends.cuda.machine import Costs, Machine
from evtc.backends.cuda.tiling import Tiling
from evtc.compiler import cuda
from evtc.compiler.tuning.compilers import compile_all
from evtc.errors import EvtcError
from evtc.ir.schedule import Launch
from evtc.ir.stage import Segment
from evtc.tools.bench import race
from evtc.tools.bench.shapes import SHAPES
from evtc.tools.bench.workloads import SWEEP, WORKLOADS, Problem

FORMAT = 1
ARCH = "sm_90a"
Data = dict[str, Any]

_HEAVY = ("W3", "W4", "W6", "W8", "B1-swiglu", "B1-residual")  # the benchmark's rows whose epilogues are timed
_SIZES = [(16384, 1024, 1024), (16384, 3072, 768), (8192, 4096, 4096), (4096, 2048, 2048), (2000, 5120, 1280)]
_AWKWARD = 16  # products with a random M
_TILINGS = 10  # for each product
_HELD_OUT = 3  # one product in so many is not fitted to
_LEVEL = 0.8  # of the error that all of a product's tilings share is forgiven, since only their order matters
_PRIOR = 0.12  # what a factor of e from a present constant costs, beside one in a time
_ITERATIONS, _DELTA = 6, 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", type=Path, default=Path("evtc-fit.json"), metavar="FILE", help="where the times are written")
    add("--from", dest="stored", type=Path, metavar="FILE", help="measure nothing, and fit to these times")


def run(args: argparse.Namespace) -> int:
    if args.stored:
        data = _load(args.stored)
    else:
        data = measure()
        args.json.write_text(json.dumps(data, separators=(",", ":")) + "\n", encoding="utf-8")
    machine = Machine(ARCH, data["multiprocessors"], False, data["memory_rate"])
    products = [Product.of(each) for each in data["products"]]
    held_out, fitted = products[::_HELD_OUT], [x for i, x in enumerate(products) if i % _HELD_OUT]
    better = replace(machine, costs=fit(fitted, machine))
    print(f"On {data['card']}, the default config's time over the fastest, as geometric mean and worst:\n")
    for title, chosen in (("fitted to", fitted), ("held out", held_out)):
        found = ([each.regret(model) for each in chosen] for model in (machine, better))
        present, new = (f"{statistics.geometric_mean(each):.3f}, {max(each):.2f}" for each in found)
        print(f"{len(chosen)} products {title}: {present} with the present constants; {new} with these")
    print(*(f"\n    {name}: float = {value:g}" for name, value in better.costs._asdict().items()), sep="")
    return 0


def _load(path: Path) -> Data:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] == FORMAT and len(data["products"]) > 1:
            return data
    except (LookupError, TypeError, ValueError):
        pass
    raise EvtcError(f"{path} does not hold times in format {FORMAT}", advice="Run `evtc fit` without --from.")


# Measuring


def problems() -> Iterator[tuple[str, tuple[int, int, int]]]:
    """Each is a row of the benchmark, and a shape for it."""
    draw = random.Random(0)
    yield from (("S1", shape) for _, shape in SHAPES)
    yield from (("S1", (round(2 ** draw.uniform(7, 12)), *shape[1:])) for _, shape in draw.sample(SHAPES, _AWKWARD))
    yield from ((row, shape) for row in _HEAVY for shape in dict.fromkeys([WORKLOADS[row].shape, *_SIZES]))


def _case(row: str, shape: Sequence[int], device: str) -> Any:
    return (WORKLOADS | SWEEP)[row].make(Problem(*shape, device))  # type: ignore[call-arg,arg-type]


def _lowered(row: str, shape: Sequence[int]) -> tuple[Sequence[Segment], cost.Exact]:
    """The product's segments, and which of their writes are exact."""
    with cuda.drafting():
        report = _case(row, shape, "meta").compile(arch=ARCH, config={"splits": 1, "swap": False})
        schedule = report.request.planned().forward
    (launch,) = (step for step in schedule.steps if isinstance(step, Launch))
    segments = next(stage.segments for stage in launch.program.program.stages if stage.segments[0].a)
    return segments, "wide" if any(view.buffer.dtype.itemsize > 2 for view in schedule.outputs) else "none"


def configs(row: str, shape: Sequence[int], machine: Machine) -> list[Data]:
    """The default's, and those that the model likes best."""
    segments, exact = _lowered(row, shape)
    default = replace(next(config.ranked(config.judge_tilings(segments, machine, (), exact))), band=0)
    found = [config.as_config(default), *config.candidates(segments, machine, (), exact)[:_TILINGS]]
    return [each for i, each in enumerate(found) if "band" not in each and each not in found[:i]]


def measure() -> Data:
    if not torch.cuda.is_available() or cuda.describe_device(device := torch.device("cuda"))[0] != ARCH:
        raise EvtcError("the constants are Hopper's, and no such GPU was found", advice="--from fits to stored times.")
    machine = Machine(*cuda.describe_device(device), False, cuda.memory_rate(device))
    todo = [(row, shape, configs(row, shape, machine)) for row, shape in problems()]
    with cuda.drafting() as drafts:
        for row, shape, own in todo:
            for each in own:
                _case(row, shape, "meta").compile(config=each)
    compile_all([source for _, source in drafts], ARCH)
    facts = {"multiprocessors": machine.multiprocessors, "memory_rate": machine.memory_rate}
    return {"format": FORMAT, "card": torch.cuda.get_device_name(), **facts, "products": [_time(*x) for x in todo]}


def _time(row: str, shape: Sequence[int], own: Sequence[Data]) -> Data:
    case = _case(row, shape, "cuda")
    calls = [case.fused(config=each) for each in own]
    times = race.medians({str(i): race.timer(call, "cuda", period=case.period) for i, call in enumerate(calls)})
    return {"row": row, "shape": shape, "times": [[each, round(times[str(i)], 2)] for i, each in enumerate(own)]}


# Fitting


@dataclass(frozen=True)
class Product:
    segments: Sequence[Segment]
    exact: cost.Exact
    times: dict[Tiling, float]  # of tilings with no band
    works: dict[bool, list[cost.Work]]  # as it is written, and swapped

    @staticmethod
    def of(data: Data) -> "Product":
        segments, exact = _lowered(data["row"], data["shape"])
        times = {Tiling(**each): time for each, time in data["times"]}
        works = [cost.work_of(segment, exact) for segment in segments]
        return Product(segments, exact, times, {x.swap: cost.as_tiled(works, x.swap) for x in times})

    def errors(self, machine: Machine) -> list[float]:
        """The logarithm of each tiling's estimate over its time. Those that may spill are not the model's to tell."""
        fitting = (x for x in self.times if not any(cost.may_spill(x, each, True) for each in self.works[x.swap]))
        return [math.log(cost.cycles(x, self.works[x.swap], machine) / self.times[x]) for x in fitting]

    def regret(self, machine: Machine) -> float:
        """The time of the one that would be chosen among those that were timed, over the least."""
        ranked = (
            replace(x, band=0) for x in config.ranked(config.judge_tilings(self.segments, machine, (), self.exact))
        )
        return next(self.times[x] for x in ranked if x in self.times) / min(self.times.values())


def fit(products: Sequence[Product], machine: Machine) -> Costs:
    """By Gauss-Newton on the constants' logarithms. The clock's rate is whatever leaves no error on average."""

    def costs(logs: torch.Tensor) -> Costs:
        return Costs(*(present * math.exp(x) for present, x in zip(machine.costs, logs.tolist(), strict=True)))

    def residuals(logs: torch.Tensor) -> torch.Tensor:
        model = replace(machine, costs=costs(logs))
        errors = [
            torch.tensor(found, dtype=torch.float64, device="cpu") for each in products if (found := each.errors(model))
        ]
        clock = torch.cat(errors).mean()
        return torch.cat([*(x - clock - _LEVEL * (x.mean() - clock) for x in errors), _PRIOR * logs])

    logs = torch.zeros(len(machine.costs), dtype=torch.float64, device="cpu")
    for _ in range(_ITERATIONS):
        now = residuals(logs)
        slopes = torch.stack(
            [(residuals(logs + _DELTA * unit) - now) / _DELTA for unit in torch.eye(len(logs), device="cpu")], 1
        )
        step = torch.linalg.lstsq(slopes, -now[:, None]).solution[:, 0].clamp(-0.5, 0.5)
        logs = min((logs + share * step for share in (1, 0.5, 0.2, 0)), key=lambda x: float(residuals(x).norm()))
    return Costs(*(float(f"{value:.3g}") for value in costs(logs)))
