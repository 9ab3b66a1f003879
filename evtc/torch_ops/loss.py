"""`linear_cross_entropy` as an autograd function and as a routine, each in the form of three GEMMs or of four."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.frontend import TensorSpec
from evtc.ir.node import held
from evtc.ir.primitives import FaultError
from evtc.plans import chunked_loss
from evtc.plans.cross_entropy import Loss, Needs, Tensors
from evtc.plans.operands import common_device
from evtc.torch_ops.autograd import plain_gradients, record
from evtc.torch_ops.routine import Bind, Gradients, Inputs, Recipe, Routine


def _forward(loss: Loss, chunked: bool, tensors: Tensors, needs: Needs) -> list[Tensor]:
    """The loss, and then what its backward needs."""
    if chunked:
        result, saved = chunked_loss.forward(loss, tensors, needs)
        results = [result, *saved]
    else:
        results = list(loss.forward(*tensors))
    _check_targets(loss, tensors[3], len(tensors[1]))  # after the operands, whose faults say more
    return results


def _check_targets(loss: Loss, target: Tensor, classes: int) -> None:
    """A GPU is not made to wait: there, such a row puts NaN in the loss and in each gradient that it reaches."""
    if target.is_cpu:
        for wrong in target[(target != loss.ignore_index) & ((target < 0) | (target >= classes))][:1]:
            raise FaultError(f"the target {int(wrong)} is out of range for {classes} classes")


def _backward(loss: Loss, chunked: bool, g: Tensor, tensors: Tensors, saved: Any, needs: Needs) -> Gradients:
    if chunked:
        return chunked_loss.backward(loss, g, tensors, chunked_loss.Sums(*saved), needs)
    return loss.backward(g, tensors, saved, needs)


class EvtcCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Loss, chunked: bool, *tensors: Any) -> Tensor:
        result, *saved = _forward(loss, chunked, tensors, ctx.needs_input_grad[2:5])
        ctx.form = loss, chunked
        return record(ctx, [result], [*tensors, *saved], ())[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (g,), saved, (loss, chunked) = plain_gradients(gradients), ctx.saved_tensors, ctx.form
        if g is None:
            return (None,) * 6
        return None, None, *_backward(loss, chunked, g, saved[:4], saved[4:], ctx.needs_input_grad[2:5]), None


def loss_numbers(accum: Tensor, ignore_index: int, smoothing: float, softcap: float | None) -> Tensor:
    """Bound where other calls have a function of the user's, so that the loss's numbers stay run-time ones."""
    return accum


class LossRoutine(Routine, kind="cross_entropy"):
    """Its tensors are `x`, the weight, the target, and the bias if there is one.

    `details` says which of them require a gradient. For the chunked form, that list is under the key "chunked".
    """

    results = 1

    def __init__(self, body: Any) -> None:
        self.reduction, self.dtype = body["reduction"], getattr(torch, body["dtype"])
        self.may_chunk = body.get("may_chunk", False)

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        names = "input", "linear_weight", "target", "linear_bias"
        bind(0, TensorSpec((), torch.float32), common_device(list(zip(names, operands, strict=False)), len(names)))
        return {"reduction": settings[0], "dtype": str(settings[1]).removeprefix("torch."), "may_chunk": settings[2]}

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        rows = tensors[0].shape[:1]
        loss = TensorSpec(rows if self.reduction == "none" else (), self.dtype)
        chunked, needs = _form(details)
        if chunked:
            return [loss, *chunked_loss.sum_specs(tensors[0], tensors[1], needs)]
        return [loss, *(TensorSpec(shape, held(tensors[0].dtype)) for shape in (rows, (2, *rows)))]

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        chunked = self.may_chunk and chunked_loss.suits(
            self.reduction, examples[0], examples[1], _form(requires_grad)[1]
        )
        details, count = {"chunked": requires_grad} if chunked else requires_grad, len(examples)
        saved = [*range(count), *range(count + 1, count + len(self.outputs(examples, details)))]
        return Recipe(requires_grad, saved, [0], details)

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        (loss, tensors), (chunked, needs) = self._prepare(inputs), _form(details)
        return _forward(loss, chunked, tensors, needs)

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        (loss, tensors), (g,) = self._prepare(inputs), gradients
        assert g is not None
        chunked, needs = _form(details)
        x, weight, bias = _backward(loss, chunked, g, tensors, outputs[1:], needs)
        return x, weight, None, bias

    def _prepare(self, inputs: Inputs) -> tuple[Loss, Tensors]:
        (x, weight, target, *bias), (given,) = inputs.tensors, inputs.numbers
        loss = Loss(self.reduction, given["ignore_index"], given["smoothing"], given.get("softcap"), self.dtype)
        return loss, (x, weight, bias[0] if bias else None, target)


def _form(details: Any) -> tuple[bool, Needs]:
    chunked = isinstance(details, dict)
    asks = details["chunked"] if chunked else details or (False, False)
    return chunked, (asks[0], asks[1], any(asks[3:]))
