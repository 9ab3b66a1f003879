"""`linear_cross_entropy` as a routine. Its tensors are `x`, the weight, the target, and the bias if there is one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.frontend import TensorSpec
from evtc.ir.node import held
from evtc.plans.cross_entropy import Loss
from evtc.plans.operands import common_device
from evtc.torch_ops.routine import Bind, Gradients, Inputs, Recipe, Routine


def loss_numbers(accum: Tensor, ignore_index: int, smoothing: float, softcap: float | None) -> Tensor:
    """Bound where other calls have a function of the user's, so that the loss's numbers stay run-time ones."""
    return accum


class LossRoutine(Routine, kind="cross_entropy"):
    results = 1

    def __init__(self, body: Any) -> None:
        self.reduction, self.dtype = body["reduction"], getattr(torch, body["dtype"])

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        names = "input", "linear_weight", "target", "linear_bias"
        bind(0, TensorSpec((), torch.float32), common_device(list(zip(names, operands, strict=False)), len(names)))
        return {"reduction": settings[0], "dtype": str(settings[1]).removeprefix("torch.")}

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        rows = tensors[0].shape[:1]
        loss = TensorSpec(rows if self.reduction == "none" else (), self.dtype)
        return [loss, *[TensorSpec(rows, held(tensors[0].dtype))] * 2]

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        count = len(examples)
        return Recipe(requires_grad, [*range(count), count + 1, count + 2], [0], requires_grad)

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        loss, tensors = self._prepare(inputs)
        return list(loss.forward(*tensors))

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        (loss, tensors), (g,) = self._prepare(inputs), gradients
        assert g is not None
        needs = details[0], details[1], any(details[3:])
        x, weight, bias = loss.backward(g, tensors, (outputs[1], outputs[2]), needs)
        return x, weight, None, bias

    def _prepare(self, inputs: Inputs) -> tuple[Loss, tuple[Tensor, Tensor, Tensor | None, Tensor]]:
        (x, weight, target, *bias), (given,) = inputs.tensors, inputs.numbers
        loss = Loss(self.reduction, given["ignore_index"], given["smoothing"], given.get("softcap"), self.dtype)
        return loss, (x, weight, bias[0] if bias else None, target)
