"""Runs a forward or a backward: steps on numbered slots of memory, each of which is kernels or one of ATen's ops."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import driver

Data = Mapping[str, Any]


class TensorLayout:
    def __init__(self, facts: Data) -> None:
        self.shape, self.strides = tuple(facts["shape"]), tuple(facts["strides"])
        self.dtype, self.on_host = getattr(torch, facts["dtype"]), facts["host"]

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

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


class ExportedSchedule:
    """`inputs` are the positions of the tensors that it reads, among those of its call."""

    def __init__(self, facts: Data, folder: Path) -> None:
        self.inputs, self.steps, self._slots = facts["inputs"], facts["steps"], [*map(TensorLayout, facts["slots"])]
        self._outputs = [(view, TensorLayout(layout)) for view, layout in facts["outputs"]]
        self.reads_host = any(self._slots[slot].on_host for slot in self.inputs)
        self._launchers = [x.get("launches") and driver.CubinLauncher(x["launches"], folder) for x in self.steps]

    def allocate(self, device: torch.device) -> list[Tensor]:
        return [layout.empty(device) for _, layout in self._outputs]

    def run(self, device: torch.device, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return self.run(device, tensors, numbers)
        live = {slot: self._slots[slot].for_kernel(x) for slot, x in zip(self.inputs, tensors, strict=True)}
        for step, launcher in zip(self.steps, self._launchers, strict=True):
            for slot in step["new"]:
                live[slot] = self._slots[slot].empty(device)
            if launcher:
                size = step["workspace"]
                workspace = [torch.empty(size, dtype=torch.uint8, device=device)] if size else []
                launcher.run(device, [*map(live.__getitem__, step["slots"]), *workspace], numbers)
                del workspace
            elif "op" in step:
                _call(step, live, device)
            for slot in step["free"]:
                del live[slot]
        # `.data` is no view, so it may be changed in place.
        return [_decoded(x, live, device).data if x["view"] else live[x["slot"]] for x, _ in self._outputs]


def _call(step: Data, live: dict[int, Tensor], device: torch.device) -> None:
    name, overload = step["op"].split(".")
    keywords = {key: _decoded(value, live, device) for key, value in step["kwargs"].items()}
    result = getattr(getattr(torch.ops.aten, name), overload)(*_decoded(step["args"], live, device), **keywords)
    if step["result"] is not None:
        live[step["result"]] = result


def _decoded(value: Any, live: Mapping[int, Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decoded(each, live, device) for each in value]
    if not isinstance(value, dict):
        return value
    if "slot" not in value:
        return getattr(torch, value["torch"]) if "torch" in value else device
    x, view = live[value["slot"]], value["view"]
    return x.as_strided(view[0], view[1], x.storage_offset() + view[2]) if view else x
