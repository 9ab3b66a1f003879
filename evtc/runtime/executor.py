"""Runs a schedule as straight-line Python, which is written once. It checks nothing."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from evtc.ir.numbers import evaluator
from evtc.ir.schedule import Launch, Schedule, Step, View
from evtc.runtime.memory import allocator

Executor = Callable[[list[Tensor], Mapping[str, Any]], list[Tensor]]


def executor(schedule: Schedule, device: torch.device) -> Executor:
    """`run(tensors, numbers)` gives the outputs. It empties `tensors`, so that each is freed at its last use."""
    return _Writer(schedule, device).function()


class _Writer:
    """Constants go in as objects, never as text."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.schedule, self.device = schedule, device
        self.scope: dict[str, Any] = {"empty": allocator(device), "records": torch.is_grad_enabled}

    def function(self) -> Executor:
        schedule, lifetimes = self.schedule, self.schedule.lifetimes()
        born: dict[int, list[int]] = defaultdict(list)
        dead: dict[int, list[str]] = defaultdict(list)
        for slot, (first, last) in lifetimes.items():
            born[first] += [slot] * (slot >= schedule.given)
            dead[last].append(f"t{slot}")
        lines = [f"[{', '.join(f't{i}' if i in lifetimes else '_' for i in range(schedule.given))}] = tensors"]
        lines += ["tensors.clear()", "_ = None"]
        # A tensor may require a gradient that no output gives it, and PyTorch's ops would then refuse `out=`.
        seen = {view.slot for step in schedule.steps if not isinstance(step, Launch) for view in step.views}
        given = seen.intersection(range(schedule.given))
        lines += [f"if t{i}.requires_grad and records(): t{i} = t{i}.detach()" for i in given]
        for time, step in enumerate([*schedule.steps, None]):
            made = None if self.device.type == "meta" else getattr(step, "result", None)
            lines += [f"t{slot} = {self.allocation(slot)}" for slot in born[time] if slot != made]
            if step is not None:
                lines += [self.step(step)] if self.device.type != "meta" else []
                lines += [f"del {', '.join(dead[time])}"] * bool(dead[time])
        # `.data` is no view, and has a version of its own.
        outputs = (self.view(view) + ".data" * (not schedule.is_whole(view)) for view in schedule.outputs)
        lines.append(f"return [{', '.join(outputs)}]")
        exec(compile("\n    ".join(["def run(tensors, numbers):", *lines]), "<evtc schedule>", "exec"), self.scope)
        return self.scope.pop("run")

    def allocation(self, slot: int) -> str:
        buffer = self.schedule.slots[slot]
        return f"empty({', '.join(map(self.constant, (buffer.shape, buffer.strides, buffer.dtype)))})"

    def step(self, step: Step) -> str:
        if isinstance(step, Launch):
            tensors = "".join(f"{self.view(view) if view.offset else f't{view.slot}'}, " for view in step.args)
            return f"{self.constant(step.program)}.run(({tensors}), {self.numbers(step)})"
        name, overload = step.op.split(".")
        # The bindings are quicker than the dispatcher's own objects.
        function = (
            getattr(torch, name) if name in ("mm", "matmul") else getattr(getattr(torch.ops.aten, name), overload)
        )
        arguments = [*map(self.value, step.args), *(f"{key}={self.value(x)}" for key, x in step.kwargs.items())]
        return f"{'' if step.result is None else f't{step.result} = '}{self.constant(function)}({', '.join(arguments)})"

    def numbers(self, step: Launch) -> str:
        if step.numbers is None:
            return "numbers"
        names, evaluate = self.constant(list(step.numbers)), self.constant(evaluator(list(step.numbers.values())))
        return f"dict(zip({names}, {evaluate}(numbers)))"

    def value(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, View):
            return self.view(value)
        return self.constant(self.device if isinstance(value, torch.device) else value)

    def view(self, view: View) -> str:
        tensor, buffer = f"t{view.slot}", view.buffer
        if self.schedule.is_whole(view):
            return tensor
        if len(buffer.shape) == 2 and self.schedule.is_whole(view.permuted((1, 0))):
            return f"{tensor}.t()"
        offset = f", {tensor}.storage_offset() + {view.offset}" * bool(view.offset)
        return f"{tensor}.as_strided({self.constant(buffer.shape)}, {self.constant(buffer.strides)}{offset})"

    def constant(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name
