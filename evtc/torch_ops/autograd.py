"""The autograd functions of eager calls. Each is a thin shell around a plan's forward and backward."""

import atexit
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.plans.operands import check_tensor
from evtc.plans.runner import Executable
from evtc.plans.training import Gradients, Layer, Training, two_layer_backward

Numbers = Mapping[str, Any]


@atexit.register
def _let_autograd_finish() -> None:
    """After a backward on a GPU has returned, autograd's thread still needs the GIL, to free a Python function's node.

    If Python is ending by then, the process aborts. There is no way to join that thread, so this gives it a turn.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.05)


class ShellFunction(torch.autograd.Function):
    _apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        cls._apply = private.direct_apply(cls)

    @classmethod
    def call(cls, *args: Any) -> Any:
        """`apply`, without its search for torch.func's tensors, which planning has already refused."""
        if private.in_func_transform():
            raise OperandError(
                "evtc cannot record a gradient inside a torch.func transform, such as vmap",
                advice="Make this call outside the transform, or call the function itself: fn(a @ b, ...).",
            )
        return cls._apply(*args)


class EvtcGemm(ShellFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Training, Executable, Numbers], *tensors: Tensor) -> tuple[Tensor, ...]:
        training, executable, numbers = call
        outputs, saved = training.forward(tensors, numbers, None, executable)
        ctx.training, ctx.numbers = training, numbers
        return record(ctx, outputs, saved, training.constant)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = plain_gradients(gradients)
        return None, *_owned(ctx, ctx.training.backward(take_saved(ctx), ctx.numbers, given), given, gradients)


class EvtcMLP(ShellFunction):
    """The first layer has already run, since the second cannot be planned without its result."""

    @staticmethod
    def forward(ctx: Any, layers: tuple[Layer, tuple[Any, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        (first, first_saved, first_numbers), (second, executable, second_tensors, numbers) = layers
        outputs, saved = second.forward(second_tensors, numbers, None, executable)
        ctx.layers = first, first_numbers, second, numbers
        return record(ctx, outputs, [*first_saved, *saved], second.constant)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = plain_gradients(gradients)
        first, first_numbers, second, numbers = ctx.layers
        saved, count = take_saved(ctx), len(first.saved)
        saved, later = saved[:count], saved[count:]
        found = two_layer_backward((first, saved, first_numbers), (second, later, numbers), given)
        return None, *_owned(ctx, found, given, gradients)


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


def record(ctx: Any, outputs: Sequence[Tensor], saved: Sequence[Any], constant: Sequence[int]) -> tuple[Tensor, ...]:
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    if constant:
        ctx.mark_non_differentiable(*[outputs[i] for i in constant])
    return tuple(outputs)


def take_saved(ctx: Any) -> list[Tensor]:
    """The saved tensors, which autograd lets go of here unless the graph is retained."""
    saved = list(ctx.saved_tensors)
    private.release_saved(ctx)
    return saved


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
