"""Lets an operator write its steps as plain PyTorch on meta tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.builder import Builder
from evtc.ir.schedule import Library, View
from evtc.ir.stage import Buffer

_UNNAMED = "value"


class Recording(private.TorchDispatchMode):
    """Within, a new meta tensor becomes a slot, and an op that computes becomes a step. A view costs nothing."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder
        self._wholes: dict[int, Tensor] = {}  # by slot
        self._slots: dict[int, int] = {}  # by storage

    def tensor(self, view: View) -> Tensor:
        with private.no_dispatch_modes():
            if view.slot not in self._wholes:
                whole = self.builder.slots[view.slot]
                self._add(view.slot, torch.empty_strided(whole.shape, whole.strides, dtype=whole.dtype, device="meta"))
            return self._wholes[view.slot].as_strided(view.buffer.shape, view.buffer.strides, view.offset)

    def view(self, tensor: Tensor, name: str = "") -> View:
        """A `name` is given to its slot too, for reports."""
        slots, slot = self.builder.slots, self._slots[private.storage_id(tensor)]
        if name and slots[slot].name == _UNNAMED:
            slots[slot] = replace(slots[slot], name=name)
        assert tensor.dtype == slots[slot].dtype
        whole = View(slot, replace(slots[slot], name=name or slots[slot].name))
        return whole.laid_out(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _add(self, slot: int, tensor: Tensor) -> None:
        self._wholes[slot], self._slots[private.storage_id(tensor)] = tensor, slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in private.tree_leaves(result) if isinstance(x, Tensor) and x.is_meta]
        new = [x for x in tensors if private.storage_id(x) not in self._slots]
        if not tensors or not (new or private.writes_arguments(func)):
            return result
        assert len(new) <= 1 and func.namespace == "aten", f"{func} cannot be recorded"
        slot = None
        for x in new:
            slot = self.builder.allocate(Buffer(_UNNAMED, x.dtype, tuple(x.shape), x.stride())).slot
            self._add(slot, x)
        if "empty" not in func.__name__:
            args, kwargs = private.tree_map(lambda x: self.view(x) if isinstance(x, Tensor) else x, (args, kwargs))
            self.builder.steps.append(Library(func.__name__, tuple(args), kwargs or {}, slot))
        return result
