"""A dense MLP is one fused call of its own `forward`."""

from typing import Any

from torch import nn

from evtc.api.fuse import fuse
from evtc.transformers.experts import is_experts
from evtc.transformers.stock import Forward, attempt


def is_mlp(module: nn.Module) -> bool:
    """Some models give that name to a router with its experts."""
    return type(module).__name__.endswith(("MLP", "Mlp", "FeedForward")) and not any(map(is_experts, module.modules()))


def fused(stock: Forward) -> Forward:
    plan = fuse(stock)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = attempt(self, "forward", plan, self, *args, **kwargs)
        return stock(self, *args, **kwargs) if result is None else result

    return forward
