"""Plays a forward or a backward: a list of steps, each of which is a program of kernels or one of PyTorch's ops."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import driver

Data = Mapping[str, Any]


class Layout:
    def __init__(self, facts: Data) -> None:
        self.shape, self.strides = tuple(facts["shape"]), tuple(facts["strides"])
        self.dtype, self.on_host = getattr(torch, facts["dtype"]), facts["host"]

    def has_strides_of(self, x: Tensor) -> bool:
        strides = x.stride()
        return strides == self.strides or all(
            n <= 1 or i == j for n, i, j in zip(self.shape, strides, self.strides, strict=True)
        )

    def conform(self, x: Tensor) -> Tensor:
        """`x`, or a copy of it with the strides that the kernels were planned for."""
        if self.has_strides_of(x):
            return x
        return torch.ops.aten.copy(x.new_empty_strided(self.shape, self.strides), x)  # checkpointing may keep the blank

    def for_kernel(self, x: Tensor) -> Tensor:
        if x.shape != self.shape or x.dtype != self.dtype:
            raise ValueError(f"a kernel for {self.dtype} {self.shape} was given {x.dtype} {tuple(x.shape)}")
        x = self.conform(x.resolve_neg() if x.is_neg() else x)
        if x.data_ptr() % 16 == 0 or self.on_host or 0 in self.shape:
            return x
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return x.as_strided((span,), (1,)).clone().as_strided(self.shape, self.strides)


class Program:
    """Its launches run on its inputs, its outputs, and then its workspace."""

    def __init__(self, facts: Data, folder: Path) -> None:
        self._inputs = [*map(Layout, facts["inputs"])]
        self._outputs = [(shape, strides, getattr(torch, dtype)) for shape, strides, dtype in facts["outputs"]]
        self.reads_host = any(layout.on_host for layout in self._inputs)
        self._workspace = facts["workspace"]
        self.launcher = driver.Launcher(facts["launches"], folder)

    def allocate(self, device: torch.device) -> list[Tensor]:
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in self._outputs
        ]

    def run(self, device: torch.device, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        inputs = [layout.for_kernel(x) for layout, x in zip(self._inputs, tensors, strict=True)]
        outputs = self.allocate(device)
        workspace = [torch.empty(self._workspace, dtype=torch.uint8, device=device)] if self._workspace else []
        self.launcher.run(device, [*inputs, *outputs, *workspace], numbers)
        return outputs


def play(
    tape: Data, inputs: Sequence[Tensor | None], device: torch.device, launch: Callable[[int, list[Any]], list[Tensor]]
) -> list[Any]:
    """Each step appends the tensors that it gives to a pool, which starts as `inputs`."""
    pool: list[Any] = [*inputs]
    for step in tape["steps"]:
        if "program" in step:
            pool += launch(step["program"], [pool[place] for place in step["reads"]])
            continue
        name, overload = step["op"].split(".")
        op = getattr(getattr(torch.ops.aten, name), overload)
        keywords = {key: _decoded(value, pool, device) for key, value in step["kwargs"].items()}
        result = op(*_decoded(step["args"], pool, device), **keywords)
        pool += [result] if isinstance(result, Tensor) else result
    return [None if place is None else pool[place] for place in tape["results"]]


def _decoded(value: Any, pool: Sequence[Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decoded(each, pool, device) for each in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return pool[value["tensor"]]
    return getattr(torch, value["torch"]) if "torch" in value else device
