"""`experts_implementation="evtc"`: `evtc.moe`, with the model's own gate as its function."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from evtc.api.moe import moe
from evtc.api.ragged import per_group
from evtc.transformers.stock import attempt, log


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def choose(model: Any) -> None:
    """Makes this a model's implementation, unless its experts are quantised. Those have their own."""
    found = [module for module in model.modules() if is_experts(module)]
    if any(x.dtype.itemsize < 2 or not x.is_floating_point() for module in found for x in module.parameters()):
        log(f"{type(found[0]).__name__} keeps its stock forward: its weights are quantised")
    elif found:
        model.set_experts_implementation("evtc")


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    result = attempt(self, "forward", _fused, self, hidden_states, top_k_index, top_k_weights)
    if result is None:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](self, hidden_states, top_k_index, top_k_weights)
    return result


def _fused(module: Any, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    w1, w2 = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    w1, w2 = (w1.mT, w2.mT) if module.is_transposed else (w1, w2)
    first = second = number = None
    if module.has_bias:
        first = per_group(module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)
        second = per_group(module.down_proj_bias)
    if getattr(module, "has_post_expert_norm", False):
        number = per_group(torch.arange(len(w2), device=x.device))
    then = functools.partial(_down, module=module, bias=second, number=number)
    return moe(x, w1, w2, experts, weights, _up, module, first, then=then)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)  # under autocast the bias is float32, and the sum should not be


def _up(y: Tensor, module: Any, bias: Tensor | None) -> Tensor:
    return module._apply_gate(_biased(y, bias)) if module.has_gate else module.act_fn(_biased(y, bias))


def _down(y: Tensor, module: Any, bias: Any, number: Any) -> Tensor:
    y = _biased(y, bias)
    return y if number is None else module._apply_post_expert_norm(y, number.expand(y.shape[0]))
