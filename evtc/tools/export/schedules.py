"""Writes a schedule as the plain data that `standalone/schedules.py` runs."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.backends.cuda.record import Record
from evtc.compiler.builder import Builder
from evtc.errors import EpilogueError, OperandError
from evtc.ir.labels import dtype_label
from evtc.ir.node import Node, walk
from evtc.ir.schedule import Launch, Library, Schedule, View
from evtc.ir.stage import Buffer
from evtc.runtime import nvrtc
from evtc.tools.export.standalone import numbers as host

Data = dict[str, Any]


def layout(x: Buffer) -> Data:
    return {"shape": x.shape, "strides": x.strides, "dtype": dtype_label(x.dtype), "host": x.on_host}


def formulas(roots: Sequence[Node], numbers: Mapping[str, int], given: Mapping[str, Node] | None = None) -> Data:
    """Host arithmetic, for `standalone/numbers.py`. `numbers` has the position of each among the op's.

    With `given`, the roots' own numbers are those formulas in them.
    """
    steps: list[list[Any]] = []

    def add(roots: Sequence[Node], known: Mapping[str, int]) -> list[int]:
        slots: dict[Node, int] = {}
        for node in walk(roots):
            if node.op == "number" and node.attrs[0] in known:
                slots[node] = known[node.attrs[0]]
                continue
            slots[node] = len(steps)
            if node.op in ("const", "known"):
                steps.append(["const", node.attrs[0]])
            elif node.op == "number":
                steps.append(["number", numbers[node.attrs[0]]])
            elif node.attrs[0] in host.FUNCTIONS:
                steps.append([node.attrs[0], *(slots[arg] for arg in node.args)])
            else:
                raise EpilogueError(f"an extension cannot work out {node.attrs[0]} of Python numbers")
        return [slots[node] for node in roots]

    known = dict(zip(given, add([*given.values()], {}), strict=True)) if given and roots else {}
    return {"steps": steps, "results": add(roots, known)}


class Writer:
    """For one call's schedules. It adds their kernels to `kernels`, by name.

    `numbers` has each number's position among the op's, and `values` the example's. The schedules hold while each of
    `conditions` keeps its outcome.
    """

    def __init__(self, numbers: Mapping[str, int], values: Mapping[str, Any], kernels: dict[str, Any]) -> None:
        self.numbers, self.values, self.kernels = numbers, values, kernels
        self.conditions: dict[Node, bool] = {}

    def write(self, schedule: Schedule) -> Data:
        schedule = self._plain(schedule)
        lifetimes = schedule.lifetimes()
        steps = [self._launch(x) if isinstance(x, Launch) else _library(x, schedule) for x in schedule.steps]
        steps = [step | {"new": [], "free": []} for step in (*steps, {})]
        for slot, (first, last) in lifetimes.items():
            steps[first]["new"] += [slot] * (slot >= schedule.given and slot != steps[first].get("result"))
            steps[last]["free"] += [slot] * (last < len(schedule.steps))
        return {
            "slots": [*map(layout, schedule.slots)],
            "inputs": [slot for slot in range(schedule.given) if slot in lifetimes],
            "steps": steps,
            "outputs": [[_encoded(view, schedule), layout(view.buffer)] for view in schedule.outputs],
        }

    def _plain(self, schedule: Schedule) -> Schedule:
        """With no branch. As an op's must, each output starts its memory, and shares it with no other tensor."""
        builder, taken, outputs = Builder(None, schedule.slots), set(range(schedule.given)), []  # type: ignore[arg-type]
        for step in schedule.steps:
            if isinstance(step, Launch) and hasattr(step.program, "settle"):
                self.conditions |= step.program.settle(step, builder, self.values)
            else:
                builder.steps.append(step)
        for view in schedule.outputs:
            outputs.append(builder.copy(view) if view.slot in taken or view.offset else view)
            taken.add(view.slot)
        return replace(builder.schedule(outputs), given=schedule.given)

    def _launch(self, step: Launch) -> Data:
        """Its kernels run on its slots' tensors, and then on a workspace."""
        if not hasattr(step.program, "built"):
            raise OperandError("float64 runs in the interpreter, so there is no kernel to export")
        self.kernels.update((kernel.name, kernel) for kernel in step.program.kernels)
        launches = [
            {
                "kernel": generated.name,
                "cuda": nvrtc.version()[0],
                "blocks": blocks,
                "cluster": generated.cluster,
                "takes_counter": generated.takes_counter(record, blocks),
                "threads": generated.threads,
                "shared_bytes": generated.shared_bytes,
                **self._record(record, step),
            }
            for generated, _ in step.program.built
            for record, blocks in generated.launches
        ]
        return {"launches": launches, "slots": [x.slot for x in step.args], "workspace": step.program.workspace_bytes}

    def _record(self, record: Record, step: Launch) -> Data:
        places, starts = step.program.places, [*(x.offset * x.buffer.dtype.itemsize for x in step.args), 0]
        pointers = [(p, places[p.buffer]) for p in (*record.pointers, *(each.at for each in record.maps))]
        computed = [(x.position, dtype_label(x.dtype), x.source) for x in record.scalars if isinstance(x.source, Node)]
        read = [(x.position, dtype_label(x.dtype), x.source) for x in record.scalars if isinstance(x.source, Buffer)]
        return {
            "record": base64.b64encode(record.packed()).decode(),
            "pointers": [[p.position, tensor, starts[tensor] + offset + p.offset] for p, (tensor, offset) in pointers],
            "maps": [[x.at.position, x.sizes, x.strides, x.box, x.itemsize, x.round_to_tf32] for x in record.maps],
            "scalars": [[position, dtype] for position, dtype, _ in (*computed, *read)],
            "formulas": formulas([node for _, _, node in computed], self.numbers, step.numbers),
            "host_tensors": [places[buffer][0] for _, _, buffer in read],
        }


def _library(step: Library, schedule: Schedule) -> Data:
    keywords = {key: _encoded(value, schedule) for key, value in step.kwargs.items()}
    return {"op": step.op, "args": _encoded(step.args, schedule), "kwargs": keywords, "result": step.result}


def _encoded(value: Any, schedule: Schedule) -> Any:
    if isinstance(value, View):
        return {
            "slot": value.slot,
            "view": None if schedule.is_whole(value) else [value.buffer.shape, value.buffer.strides, value.offset],
        }
    if isinstance(value, list | tuple):
        return [_encoded(each, schedule) for each in value]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    return {"device": None} if isinstance(value, torch.device) else value
