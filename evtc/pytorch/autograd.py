"""The autograd function of eager calls: a thin shell around a forward and a backward that know nothing of autograd."""

import atexit
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.operands import check_tensor
from evtc.compiler.training import Backwards, Gradients
from evtc.errors import OperandError
from evtc.runtime.executor import Executor

Numbers = Mapping[str, Any]


@atexit.register
def _let_autograd_finish() -> None:
    """After a backward on a GPU has returned, autograd's thread still needs the GIL, to free a Python function's node.

    If Python is ending by then, the process aborts. There is no way to join that thread, so this gives it a turn.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.05)


class EvtcCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Executor, Backwards, Numbers], *tensors: Tensor) -> tuple[Tensor, ...]:
        execute, ctx.backwards, ctx.numbers = call
        training = ctx.backwards.training
        outputs = execute([*tensors], ctx.numbers)
        ctx.save_for_backward(*map([*tensors, *outputs].__getitem__, training.saved))
        ctx.set_materialize_grads(False)
        if training.constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in training.constant])
        return tuple(outputs[: training.results])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given, saved = plain_gradients(gradients), [*ctx.saved_tensors]
        private.release_saved(ctx)  # unless the graph is retained
        return None, *_owned(ctx, ctx.backwards(saved, ctx.numbers, given), given, gradients)


_apply = private.direct_apply(EvtcCall)


def record(call: tuple[Executor, Backwards, Numbers], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`EvtcCall.apply`, without its search for torch.func's tensors, which planning has already refused."""
    if private.in_func_transform():
        raise OperandError(
            "evtc cannot record a gradient inside a torch.func transform, such as vmap",
            advice="Make this call outside the transform, or call the function itself: fn(a @ b, ...).",
        )
    return _apply(call, *tensors)


def _owned(ctx: Any, found: Gradients, given: Gradients, gradients: Gradients) -> Gradients:
    """`found`, with a copy of each gradient that passed through and would be kept: by a leaf, or by `autograd.grad`.

    Any other goes on as the very tensor that came, as it does through `+`. `given` is `plain_gradients(gradients)`.
    """
    came = dict(zip(map(id, given), gradients, strict=True))
    came.pop(id(None), None)
    if came.keys().isdisjoint(map(id, found)):
        return found
    found, is_returned = list(found), not private.is_plain_backward()
    for i, (g, (node, _)) in enumerate(zip(found, ctx.next_functions, strict=True)):
        if g is not None and id(g) in came:
            is_kept = is_returned or (hasattr(node, "variable") and node.variable.grad is None)
            found[i] = g.clone() if is_kept else came[id(g)]
    return found


def plain_gradients(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The outputs' gradients as tensors whose memory a kernel can read."""
    if torch.is_grad_enabled():
        raise OperandError(
            "evtc's backward cannot be differentiated again, so create_graph=True is not supported",
            advice="For a gradient of a gradient, call the function itself: fn(a @ b, ...).",
        )
    return [*map(_plain, gradients)]


def _plain(g: Tensor | None) -> Tensor | None:
    if g is None:
        return None
    if type(g) is not Tensor:
        g = private.waited(g)
    if private.is_zero_tensor(g):
        return torch.zeros((), dtype=g.dtype, device=g.device).expand(g.shape)
    if g.is_sparse:  # as an embedding gives
        return g.to_dense()
    if not private.has_storage(g):
        raise OperandError("a gradient comes from vmap, as with is_grads_batched, which evtc does not support")
    if type(g) is not Tensor:
        check_tensor("an output's gradient", g)
    return g.resolve_neg() if g.is_neg() else g
