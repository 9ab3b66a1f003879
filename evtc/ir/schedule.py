"""A schedule: what one call does, as plain data. It is what is cached, reported, exported and run.

Memory is a list of slots, each of which holds one tensor. The first are given. Each other is allocated before the
first step that touches it, and freed after the last unless an output lies in it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evtc.ir.node import Node
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.stage import Buffer


@dataclass(frozen=True, eq=False)
class View:
    """Elements of a slot's tensor, laid out as `buffer` from `offset` elements after its first."""

    slot: int
    buffer: Buffer
    offset: int = 0

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> "View":
        aligned = self.buffer.aligned and skipped * self.buffer.dtype.itemsize % 16 == 0
        buffer = replace(self.buffer, shape=tuple(shape), strides=tuple(strides), aligned=aligned)
        return View(self.slot, buffer, self.offset + skipped)

    def permuted(self, order: Sequence[int]) -> "View":
        return self.laid_out([self.buffer.shape[dim] for dim in order], [self.buffer.strides[dim] for dim in order])

    def expanded(self, shape: Shape) -> "View":
        own = [0 if n == 1 else stride for n, stride in zip(self.buffer.shape, self.buffer.strides, strict=True)]
        return self.laid_out(shape, [0] * (len(shape) - len(own)) + own)

    def reshaped(self, shape: Shape) -> "View | None":
        """None where no strides can follow."""
        if shape == self.buffer.shape:
            return self
        if 0 in shape:
            return self.laid_out(shape, contiguous_strides(shape))
        left = [(n, stride) for n, stride in zip(self.buffer.shape, self.buffer.strides, strict=True) if n != 1]
        strides, run, step = [], 1, 1  # the innermost run of evenly spaced elements that has not been dealt out
        for n in reversed(shape):
            while run % n:
                size, stride = left.pop()
                if run > 1 and stride != run * step:
                    return None
                run, step = run * size, step if run > 1 else stride
            strides.append(step)
            run, step = run // n, step * n
        return self.laid_out(shape, strides[::-1])

    def through(self, node: Node, shapes: Shapes) -> "View | None":
        """What a view's node makes of this one, its operand, if strides can express that."""
        match node.op:
            case "reshape":
                return self.reshaped(shapes[node])
            case "permute":
                return self.permuted(node.attrs)
            case "expand":
                return self.expanded(shapes[node])
            case "slice":
                (dim, step), strides = node.attrs, list(self.buffer.strides)
                skipped, strides[dim] = strides[dim] * shapes.value(node.args[1]), strides[dim] * step
                return self.laid_out(shapes[node], strides, 0 if 0 in shapes[node] else skipped)
        return self

    def has_layout(self, other: Buffer) -> bool:
        pairs = zip(other.shape, self.buffer.strides, other.strides, strict=False)
        return self.buffer.shape == other.shape and all(n <= 1 or mine == theirs for n, mine, theirs in pairs)


@dataclass(frozen=True, eq=False)
class Launch:
    """Runs `program`, which has `.run(tensors, numbers)`, `.kernels` and `.report`. It reads only their addresses."""

    program: Any
    args: tuple[View, ...]
    numbers: Mapping[str, Node] | None = None  # what it takes in place of the call's numbers, as formulas in them

    @property
    def views(self) -> Iterator[View]:
        return iter(self.args)


@dataclass(frozen=True, eq=False)
class Library:
    """An ATen op, such as `mm.out`, which writes to one of its arguments or else makes the tensor of `result`."""

    op: str
    args: tuple[Any, ...]  # views, lists of views, and constants
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    result: int | None = None

    @property
    def views(self) -> Iterator[View]:
        values = (*self.args, *self.kwargs.values())
        flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
        return (each for each in flat if isinstance(each, View))


Step = Launch | Library


@dataclass(frozen=True, eq=False)
class Schedule:
    slots: tuple[Buffer, ...]
    given: int  # how many of the slots: the inputs, and then any `out`
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]

    def is_whole(self, view: View) -> bool:
        """Whether it is its slot's tensor as that stands."""
        return not view.offset and view.has_layout(self.slots[view.slot])

    def lifetimes(self) -> dict[int, tuple[int, int]]:
        """The first and last step of each slot that is used. Those of the outputs last for one step past the end."""
        spans: dict[int, tuple[int, int]] = {}
        touched = [[view.slot for view in step.views] for step in self.steps]
        for slots, step in zip(touched, self.steps, strict=True):
            slots += [step.result] if isinstance(step, Library) and step.result is not None else []
        for time, slots in enumerate([*touched, [view.slot for view in self.outputs]]):
            spans.update((slot, (spans.get(slot, (time,))[0], time)) for slot in slots)
        return spans


def contiguous_strides(shape: Shape) -> Shape:
    """PyTorch's."""
    return tuple(math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
