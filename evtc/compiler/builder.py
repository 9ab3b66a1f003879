"""Collects a schedule's slots and steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc.compiler.target import Target
from evtc.ir.node import Node
from evtc.ir.schedule import Launch, Library, Schedule, Step, View, contiguous_strides
from evtc.ir.shapes import Shape
from evtc.ir.stage import Buffer


def contiguous(name: str, dtype: torch.dtype, shape: Shape) -> Buffer:
    return Buffer(name, dtype, shape, contiguous_strides(shape))


class Builder:
    """`given` are the layouts of the tensors that the caller passes, and `examples` the first few of those tensors."""

    def __init__(self, target: Target, given: Sequence[Buffer], examples: Sequence[Tensor] = ()) -> None:
        self.target, self._examples = target, examples
        self.slots: list[Buffer] = []
        self.steps: list[Step] = []
        self.given = [self.allocate(buffer) for buffer in given]

    def allocate(self, buffer: Buffer) -> View:
        self.slots.append(buffer)
        return View(len(self.slots) - 1, buffer)

    def launch(self, program: Any, views: Sequence[View], numbers: Mapping[str, Node] | None = None) -> None:
        self.steps.append(Launch(program, tuple(views), numbers))

    def library(self, op: str, *args: Any, **kwargs: Any) -> None:
        self.steps.append(Library(op, args, kwargs))

    def reshaped(self, view: View, shape: tuple[int, ...]) -> View:
        """A copy, if no view has that shape."""
        return view.reshaped(shape) or self.copy(view).laid_out(shape, contiguous_strides(shape))

    def copy(self, view: View, to: View | None = None) -> View:
        """By default to a new contiguous tensor."""
        to = to or self.allocate(contiguous(view.buffer.name, view.buffer.dtype, view.buffer.shape))
        self.library("copy_.default", to, view)
        return to

    def example(self, view: View) -> Tensor | None:
        """A tensor with the view's address, if the caller gave one."""
        return self._examples[view.slot] if view.slot < len(self._examples) and not view.offset else None

    def schedule(self, outputs: Sequence[View]) -> Schedule:
        return Schedule(tuple(self.slots), len(self.given), tuple(self.steps), tuple(outputs))


def own_buffer(view: View, name: str = "") -> Buffer:
    """A program tells its buffers apart by identity, so each use of a view gets its own."""
    return replace(view.buffer, name=name or view.buffer.name)
