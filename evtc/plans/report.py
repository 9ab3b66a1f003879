"""What `plan.compile` gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc.plans.operands import is_host_scalar
from evtc.plans.runner import Executable, Runner
from evtc.plans.training import Builder, Training


@dataclass(frozen=True, repr=False)
class Compiled:
    """A call's kernels, each with `.name`, `.source`, `.cubin`, `.registers` and `.spill_bytes`. It prints a report."""

    title: str
    kernels: Sequence[Any]
    choices: Sequence[str]  # which kernel and config, and any copy
    backward_kernels: Sequence[Any] = ()  # when every output has a gradient; the GEMMs left to PyTorch are not here
    backward_choices: Sequence[str] = ()  # what is saved, then as `choices`

    def __repr__(self) -> str:
        backward = [*self.backward_choices, *map(str, self.backward_kernels)]
        return "\n  ".join([self.title, *self.choices, *map(str, self.kernels), *backward])

    def with_backward(self, saved: Sequence[str], builder: Builder) -> "Compiled":
        choices = [f"saved for backward: {', '.join(saved) or 'nothing'}", *builder.report]
        return replace(self, backward_kernels=builder.kernels, backward_choices=choices)


def report(runner: Runner, tensors: Sequence[Tensor], executable: Executable, results: int) -> Compiled:
    operands = zip(runner.names[: runner.first_input], tensors, strict=False)
    described = [_describe(name, tensor) for name, tensor in operands]
    outputs = [_describe(buffer.name, buffer) for buffer in executable.outputs[:results]]
    title = f"{runner.name}: {', '.join(described)} -> {', '.join(outputs)}"
    return Compiled(title, list(executable.kernels), executable.report)


class Rehearsal:
    """What a forward would give and save, as tensors without data on which its backward can be built."""

    def __init__(self, training: Training, tensors: Sequence[Tensor], executable: Executable) -> None:
        self.training, runner = training, training.runner
        self.has_kernels = runner.options.machine(tensors[0].device, running=False) is not None
        seed = torch.empty(2, dtype=torch.int64, device="meta")
        outputs = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in executable.outputs]
        inputs = [x.detach() if is_host_scalar(x) else _as_meta(x) for x in tensors]
        pool = [*inputs, seed, *outputs]
        names = [*runner.names, "the seed", *(buffer.name for buffer in executable.outputs)]
        self.inputs, self.outputs = inputs, outputs[: training.results]
        self.saved = [pool[position] for position in training.saved]
        self.described = [_describe(names[position], pool[position]) for position in training.saved]


def _as_meta(x: Tensor) -> Tensor:
    """With the same strides and alignment."""
    meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return meta.as_strided(x.shape, x.stride(), x.data_ptr() % 16 // x.itemsize)


def _describe(name: str, x: Any) -> str:
    return f"{name} {str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
