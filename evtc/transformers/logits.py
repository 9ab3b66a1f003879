"""A head's logits, not yet computed. They note how they are scaled or capped on their way to the loss."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evtc import private

Step = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and its arguments after the logits
Modes = tuple[bool, bool, torch.dtype]


def modes(hidden: Tensor) -> Modes:
    """Whether grad and autocast are on, and the latter's dtype."""
    kind = hidden.device.type
    return torch.is_grad_enabled(), torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)


def replayed(logits: Tensor, steps: Sequence[Step]) -> Tensor:
    for function, args in steps:
        logits = function(logits, *args)
    return logits


def computed(value: Any) -> Any:
    return value.tensor() if isinstance(value, Logits) else value


class Logits:
    """`steps` follow `head(hidden)`, and `source` is before the last. A use that is not noted computes them."""

    def __init__(self, head: nn.Module, hidden: Tensor, steps: tuple[Step, ...] = (), source: Any = None) -> None:
        self.head, self.hidden, self.steps, self.source, self.modes = head, hidden, steps, source, modes(hidden)
        self.value: Tensor | None = None
        self.is_spent = False  # whether a fused loss was made from them

    def can_wait(self) -> bool:
        return (
            self.value is None and modes(self.hidden) == self.modes and (self.source is None or self.source.can_wait())
        )

    def tensor(self) -> Tensor:
        if self.value is None:
            grad, is_cast, dtype = self.modes
            with torch.set_grad_enabled(grad), torch.autocast(self.hidden.device.type, dtype, is_cast):
                self.value = replayed(self.source.tensor(), self.steps[-1:]) if self.steps else self.head(self.hidden)
        return self.value

    def then(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.can_wait() and all(isinstance(arg, (int, float, Tensor)) for arg in args):
            return Logits(self.head, self.hidden, (*self.steps, (function, args)), self)
        return function(self.tensor(), *[computed(arg) for arg in args])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.tanh, torch.sigmoid, F.tanh, F.sigmoid) and not kwargs:
            return args[0].then(function)
        args, kwargs = private.tree_map(computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self.then(function, *args)


def _computing(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.tensor(), name)(*[computed(arg) for arg in args])


def _define_methods() -> None:
    """Python looks an operator up in the class, past `__getattr__`."""
    others = (
        "getitem setitem len iter bool eq ne lt le gt ge abs pos pow rpow rsub rtruediv floordiv mod matmul rmatmul"
    )
    for name in others.split():
        setattr(Logits, f"__{name}__", _computing(f"__{name}__"))
    for name in ("add", "sub", "mul", "truediv", "neg"):
        setattr(Logits, f"__{name}__", _noting(getattr(operator, name)))
    for name, function in (("__radd__", operator.add), ("__rmul__", operator.mul)):
        setattr(Logits, name, _noting(function))
    for name in ("tanh", "sigmoid", "float", "contiguous"):
        setattr(Logits, name, _noting(getattr(Tensor, name)))


_define_methods()
