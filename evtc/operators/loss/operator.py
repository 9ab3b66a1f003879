"""A linear layer and its cross-entropy as a `call` node, and its backward as another, with three GEMMs or four."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.builder import Builder
from evtc.errors import OperandError
from evtc.ir import operators
from evtc.ir.labels import dtype_label
from evtc.ir.node import Node, compute_dtype
from evtc.ir.primitives import FaultError
from evtc.ir.products import as_multiplied
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.spec import TensorSpec
from evtc.ir.stage import Buffer
from evtc.operators.loss import chunked_loss, cross_entropy
from evtc.operators.loss.cross_entropy import Loss
from evtc.operators.loss.tape import Tape

_TRAINED = "x", "weight", "bias"


def class_loss(args: Mapping[str, Node | None], reduction: str, dtype: torch.dtype, may_chunk: bool) -> Node:
    """`args` has the tensors and numbers of a `Loss`, by name. `may_chunk` is from `chunked_loss.suits_numbers`."""
    body = {"reduction": reduction, "dtype": dtype_label(dtype), "may_chunk": may_chunk}
    return operators.result(_call("cross_entropy", body | {"is_chunked": False}, args), 0)


def _call(kind: str, body: Mapping[str, Any], args: Mapping[str, Node | None]) -> Node:
    given = {name: node for name, node in args.items() if node is not None}
    return operators.call(kind, json.dumps({**body, "names": list(given)}), list(given.values()))


class _Named(operators.Operator):
    """Its body names its arguments."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self.form: Any = chunked_loss if body["is_chunked"] else cross_entropy

    def named(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.body["names"], args, strict=True))

    def schedule(self, builder: Builder, node: Node, views: Sequence[Any], used: Collection[int]) -> dict[int, View]:
        tape = Tape(builder)
        with private.no_dispatch_modes():
            args = self.named([tape.tensor(view) if isinstance(view, View) else view for view in views])
            args |= {"reduction": self.body["reduction"], "dtype": self.dtype}
            results = self.record(tape, Loss._make(map(args.get, Loss._fields)), args, used)
            return {index: tape.view(results[index]) for index in used}

    def record(self, tape: Tape, loss: Loss, args: Mapping[str, Any], used: Collection[int]) -> Sequence[Any]:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.body["dtype"])


class CrossEntropy(_Named, kind="cross_entropy"):
    """Its results are the loss, and then its form's `Saved`."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        loss, *saved = self.shapes(*((1,) * arg.rank for arg in args))
        return [(self.dtype, len(loss)), *((compute_dtype(args[0].dtype), len(shape)) for shape in saved)]

    def shapes(self, *args: Any) -> list[Shape]:
        x, weight = args[:2]
        return [x[:1] if self.body["reduction"] == "none" else (), *self.form.saved_shapes(x, weight)]

    def for_training(self, node: Node, active: Sequence[bool], shapes: Shapes, options: Any) -> Node:
        x, weight = (TensorSpec(shapes[arg], arg.dtype) for arg in node.args[:2])
        needs = [self.named(active).get(name, False) for name in _TRAINED]
        is_chunked = self.body["may_chunk"] and chunked_loss.suits(self.body["reduction"], x, weight, needs)
        return _call("cross_entropy", self.body | {"is_chunked": is_chunked}, self.named(node.args))

    def gradients(
        self, node: Node, given: Mapping[int, Node], active: Sequence[bool], shapes: Shapes
    ) -> list[Node | None]:
        args = self.named([arg if arg.is_host else as_multiplied(arg) for arg in node.args])
        unread = {f"of_{name}" for name in _TRAINED if not self.named(active).get(name)}
        fields = enumerate(self.form.Saved._fields, 1)
        saved = {name: operators.result(node, i) for i, name in fields if name not in unread}
        backward = _call("cross_entropy_backward", self.body, {**args, "g": given[0], **saved})
        return [operators.result(backward, _TRAINED.index(name)) if name in _TRAINED else None for name in args]

    def record(self, tape: Tape, loss: Loss, args: Mapping[str, Any], used: Collection[int]) -> Sequence[Any]:
        target = tape.view(loss.target)
        if target.buffer.on_host:
            raise OperandError("`target` is on the CPU, but `input` is not", advice="Move it to the same device.")
        if tape.machine is None:
            tape.builder.launch(_CheckTargets(target.buffer, len(loss.weight)), [target], {"": loss.ignore_index})
        saved = {name for i, name in enumerate(self.form.Saved._fields, 1) if i in used}
        return self.form.forward(tape, loss, [f"of_{name}" in saved for name in _TRAINED])


class CrossEntropyBackward(_Named, kind="cross_entropy_backward"):
    """Its results are the gradients of `x`, the weight and any bias."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(x.dtype, x.rank) for x in map(self.named(args).get, _TRAINED) if x is not None]

    def shapes(self, *args: Any) -> list[Any]:
        return [*map(self.named(args).get, _TRAINED)]

    def record(self, tape: Tape, loss: Loss, args: Mapping[str, Any], used: Collection[int]) -> Sequence[Any]:
        saved = self.form.Saved._make(map(args.get, self.form.Saved._fields))
        return self.form.backward(tape, loss, args["g"], saved, [i in used for i in range(3)])


@dataclass(frozen=True)
class _CheckTargets:
    """A program for the CPU. A GPU is not made to wait: there, a bad row puts NaN in all that it reaches."""

    target: Buffer
    classes: int
    kernels = report = ()

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        target, (ignore_index,) = tensors[0].as_strided(self.target.shape, self.target.strides), numbers.values()
        for wrong in target[(target != ignore_index) & ((target < 0) | (target >= self.classes))][:1]:
            raise FaultError(f"the target {int(wrong)} is out of range for {self.classes} classes")
