"""The autograd functions of eager calls. Each is a thin shell around a plan's forward and backward."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.plans.operands import check_tensor
from evtc.plans.runner import Executable
from evtc.plans.training import Training

Numbers = Mapping[str, Any]


class EvtcGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Training, Executable, Numbers], *tensors: Tensor) -> tuple[Tensor, ...]:
        training, executable, numbers = call
        outputs, saved = training.forward(tensors, numbers, None, executable)
        ctx.training, ctx.numbers = training, numbers
        return record(ctx, outputs, saved, training.constant)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = plain_gradients(gradients)
        return None, *ctx.training.backward(take_saved(ctx), ctx.numbers, given)


def record(ctx: Any, outputs: Sequence[Tensor], saved: Sequence[Any], constant: Sequence[int]) -> tuple[Tensor, ...]:
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    if constant:
        ctx.mark_non_differentiable(*[outputs[i] for i in constant])
    return tuple(outputs)


def take_saved(ctx: Any) -> list[Tensor]:
    """The saved tensors, which autograd lets go of here unless the graph is retained."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def plain_gradients(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The outputs' gradients as tensors whose memory a kernel can read."""
    if torch.is_grad_enabled():
        raise OperandError(
            "evtc's backward cannot be differentiated again, so create_graph=True is not supported",
            advice="For a gradient of a gradient, call the function itself: fn(a @ b, ...).",
        )
    return [None if g is None else _plain(g) for g in gradients]


def _plain(g: Tensor) -> Tensor:
    if g._is_zerotensor():
        return torch.zeros((), dtype=g.dtype, device=g.device).expand(g.shape)
    if g.is_sparse:  # as an embedding gives
        return g.to_dense()
    if type(g) is not Tensor or not torch._C._has_storage(g):
        if not torch._C._has_storage(g):
            raise OperandError("a gradient comes from vmap, as with is_grads_batched, which evtc does not support")
        check_tensor("an output's gradient", g)
    return g.resolve_neg()
