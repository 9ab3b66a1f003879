"""A causal model's head and loss as one fused call.

The model's own `forward` runs on a stand-in for the model, whose head gives `Logits` and computes nothing. When they
reach the loss function, it is traced with the head and with the steps between.
"""

import inspect
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from evtc.api.fuse import fuse
from evtc.passes.saving import CHUNKED
from evtc.transformers.logits import Logits, computed, replayed
from evtc.transformers.stock import Forward, attempt, log


def has_causal_loss(module: nn.Module) -> bool:
    is_generator = isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin)
    return is_generator and isinstance(getattr(module, "lm_head", None), nn.Module)


def fused(stock: Forward) -> Forward:
    if "super" in inspect.unwrap(stock).__code__.co_names:  # which a stand-in cannot serve
        log(f"{stock.__qualname__} keeps its stock loss: it calls super()")
        return lambda self, *args, **kwargs: stock(self, *args, **kwargs)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and torch.is_grad_enabled() and kwargs.get("labels") is not None):
            return stock(self, *args, **kwargs)
        output = stock(_Model(self), *args, **kwargs)
        if isinstance(output, dict):
            return type(output)(**{name: _returned(self, value) for name, value in output.items()})
        return tuple([_returned(self, each) for each in output]) if type(output) is tuple else _returned(self, output)

    return forward


def _returned(model: nn.Module, value: Any) -> Any:
    if not isinstance(value, Logits):
        return value
    if not value.is_spent and not torch.compiler.is_compiling():
        log(f"{type(model).__name__} holds its logits: its loss is not fused")
    return None if value.is_spent else value.tensor()


def _head_and_loss(head: nn.Module, hidden: Tensor, steps: Any, loss: Forward, args: Any, kwargs: Any) -> Any:
    return loss(replayed(head(hidden), steps), *args, **kwargs)


_plan = fuse(_head_and_loss, recompute=cast(Any, CHUNKED))


class _Head:
    _head: Any = None

    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __call__(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        return self._head(hidden, *args, **kwargs) if args or kwargs else Logits(self._head, hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


class _Model:
    """The model, but for its head and its loss."""

    _model: Any = None  # Dynamo looks at an object before its `__init__` has run

    def __init__(self, model: Any) -> None:
        object.__setattr__(self, "_model", model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    @property
    def lm_head(self) -> _Head:
        return _Head(self._model.lm_head)

    def loss_function(self, logits: Any, *args: Any, **kwargs: Any) -> Any:
        model, loss = self._model, None
        if isinstance(logits, Logits) and logits.can_wait():
            given = logits.head, logits.hidden, logits.steps, model.loss_function, args, kwargs
            loss = attempt(model, "loss", _plan, *given)
            logits.is_spent = loss is not None
        return model.loss_function(computed(logits), *args, **kwargs) if loss is None else loss
