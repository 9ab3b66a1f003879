"""A linear layer and its cross-entropy, written in the language of functions."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.compiler.builder import Builder, contiguous
from evtc.errors import OperandError
from evtc.frontend.ops.operands import typed, wrap
from evtc.frontend.ops.table import current
from evtc.ir import build, operators
from evtc.ir.node import Node, compute_dtype
from evtc.ir.primitives import FaultError
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.stage import Buffer
from evtc.operators.loss import operator  # noqa: F401


def head_loss(x: Any, head: Any, target: Any, bias: Any, softcap: Any, recompute: Any, **options: Any) -> Any:
    """Within an op, for a matrix of rows. It gives the compute dtype. `options` go to `F.cross_entropy`."""
    body = json.dumps(
        {"recompute": recompute and True, "may_smooth": current().holds(options["label_smoothing"] <= 0.5)}
    )
    logits: Any = wrap(operators.result(operators.call("logits", body, [x.node, head.flatten(0, -2).node]), 0))
    logits = wrap(typed(logits if bias is None else logits + bias.flatten(), compute_dtype(x.dtype)))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logits = logits.unflatten(-1, head.shape[:-1]) if head.ndim > 2 else logits
    if target.dtype.is_floating_point:
        return F.cross_entropy(logits, target, **options)

    # A GPU is not made to assert: there, a target that is no class puts NaN in all that it reaches.
    target, ignore_index = target.long(), options["ignore_index"]
    counted, is_class = target != ignore_index, (target >= 0) & (target < head.shape[0])
    args = [target.node, typed(ignore_index, torch.int64).args[0], build.size(head.node, 0)]
    checked = wrap(operators.result(operators.call("check_targets", "{}", args), 0)).sum()
    target = torch.where(counted & ~is_class, 0, target)
    weight, each_row = options["weight"], options | {"reduction": "none"}
    each: Any = 1 if weight is None else wrap(build.take(typed(weight, logits.dtype), target[..., None].node))
    factor = torch.where(counted & ~is_class, math.nan, 1).to(logits.dtype)
    if current().holds(options["label_smoothing"] == 0):  # so that no kernel searches a row for its target's weight
        each_row, factor = each_row | {"weight": None}, factor * each
    losses = F.cross_entropy(logits, target, **cast(Any, each_row)) * factor
    if options["reduction"] == "mean":
        return losses.sum() / torch.where(counted, each, 0).to(losses.dtype).sum() + checked
    return (losses.sum() if options["reduction"] == "sum" else losses) + checked


class Logits(operators.Operator, kind="logits"):
    """Marks a product that `passes.chunking` takes at any size. Its body has options for the call that this makes."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(args[0].dtype, 2)]

    def shapes(self, *args: Any) -> list[Shape]:
        return [(args[0][0], args[1][0])]


class CheckTargets(operators.Operator, kind="check_targets"):
    """On the CPU, it raises for one that is neither a class nor ignored. Its result is empty."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(torch.float32, 1)]

    def shapes(self, *args: Any) -> list[Shape]:
        return [(0,)]

    def schedule(self, builder: Builder, node: Node, views: Sequence[Any], used: Collection[int]) -> dict[int, View]:
        target, ignore_index, classes = views
        if target.buffer.on_host:
            raise OperandError("`target` is on the CPU, but `input` is not", advice="Move it to the same device.")
        if builder.target.machine is None:
            builder.launch(_Check(target.buffer, Shapes({}).value(classes)), [target], {"": ignore_index})
        return {0: builder.allocate(contiguous("checked", torch.float32, (0,)))}


@dataclass(frozen=True)
class _Check:
    target: Buffer
    classes: int
    kernels = report = ()

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        target, (ignore_index,) = tensors[0].as_strided(self.target.shape, self.target.strides), numbers.values()
        for wrong in target[(target != ignore_index) & ((target < 0) | (target >= self.classes))][:1]:
            raise FaultError(f"the target {int(wrong)} is out of range for {self.classes} classes")
