"""`attn_implementation="evtc"`: `evtc.attention` for masks, softcaps and sinks, and stock code for all else."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from evtc.api.attention import attention
from evtc.errors import EvtcError
from evtc.ir.sweep import MAX_WIDTH

_FEW = 32  # queries, as in decoding. They would leave most of each tile empty, and plan anew for each length
_LARGE = 2**27  # elements of repeated keys. From here on, eager attention's copies of them cost more than that


def mask(config: Any = None, **given: Any) -> Tensor | None:
    """That of SDPA. Where a causal one is left out, the queries are the last, as in FlashAttention."""
    if not (support := _support(type(config))):
        return eager_mask(config=config, **given)
    if support != "sdpa" or (given["q_length"] != 1 and given["q_length"] != given["kv_length"]):
        given["allow_is_causal_skip"] = False
    return sdpa_mask(config=config, **given)


def forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if kwargs.get("indices") is not None or kwargs.get("block_indices") is not None:
        raise _refusal(module, "picks its keys by index")
    (queries, keys), operands = (query.shape[-2], key.shape[-2]), (query, key, value)
    softcap, sinks, is_causal = kwargs.get("softcap"), kwargs.get("s_aux"), kwargs.get("is_causal")
    support = _support(type(module))
    # `mask` sees only the config, which may be a stock one under a layer of the user's.
    may_lack_mask = "sdpa" in (support, _support(type(getattr(module, "config", None))))
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(is_causal and may_lack_mask and attention_mask is None and queries > 1)
    has_extras = softcap is not None or sinks is not None
    if queries < _FEW:
        has_gain = has_extras and query.shape[0] * query.shape[1] * keys * key.shape[-1] >= _LARGE
    else:
        has_gain = has_extras or (attention_mask is not None and attention_mask.dtype == torch.bool)
    if support and has_gain and _has_kernel(query, value, kwargs):
        options: dict[str, Any] = {
            "scale": kwargs.get("scaling"),
            "is_causal": is_causal,
            "q_offset": keys - queries if is_causal else 0,
        }
        if sinks is None:
            out = attention(*operands, _modified, softcap, attention_mask, **options)
        else:  # a sink is one more score, whose value is 0
            out, lse = attention(*operands, _modified, softcap, attention_mask, return_lse=True, **options)
            out = (out * torch.sigmoid(lse - sinks.reshape(-1, 1))[..., None]).to(out.dtype)
        return out.transpose(1, 2).contiguous(), None
    is_eager = has_extras or support != "sdpa" or kwargs.get("output_attentions")
    if is_causal and (is_eager or queries != keys):
        attention_mask = query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    if is_eager:
        return _eager(module, operands, attention_mask, kwargs)
    return sdpa_attention_forward(module, *operands, attention_mask, **kwargs)


def _modified(scores: Tensor, softcap: float | None, mask: Tensor | None) -> Tensor:
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


def _has_kernel(query: Tensor, value: Tensor, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("dropout") or kwargs.get("output_attentions") or kwargs.get("position_bias") is not None:
        return False
    if max(query.shape[-1], value.shape[-1]) > MAX_WIDTH:
        return False
    if not query.is_cuda or torch.version.hip or torch.cuda.get_device_properties(query.device).major < 8:
        return query.is_cpu
    return query.dtype.itemsize == 2 or torch.is_autocast_enabled("cuda")


def _eager(module: nn.Module, operands: tuple[Tensor, ...], mask: Tensor | None, kwargs: dict[str, Any]) -> Any:
    if not (place := _eager_function(type(module))):
        raise _refusal(module, "needs its own eager attention here, which evtc cannot find")
    if mask is not None and mask.dtype == torch.bool:
        mask = operands[0].new_zeros(()).where(mask, torch.finfo(operands[0].dtype).min)
    return getattr(sys.modules[place[0]], place[1])(module, *operands, mask, **kwargs)


def _refusal(module: nn.Module, reason: str) -> EvtcError:
    return EvtcError(f"{type(module).__name__} {reason}", advice='Load the model with attn_implementation="eager".')


def _of_class(function: Callable[[type], Any]) -> Callable[[type], Any]:
    """It is run once for each class, and Dynamo does not trace it."""
    cached = functools.cache(function)
    return torch.compiler.assume_constant_result(lambda kind: cached(kind))


@_of_class
def _support(kind: type) -> str:
    """For a config or a layer: "sdpa" or "flex" if all the models beside it support that, and else nothing.

    With neither, a model may add the mask to its scores itself. With only the second, its `is_causal` may be wrong.
    """
    models = [PreTrainedModel]
    for model in models:
        models += model.__subclasses__()
    for base in kind.__mro__:
        if own := [model for model in models if _package(model) == _package(base)]:
            if all(model._supports_sdpa for model in own):
                return "sdpa"
            return "flex" if all(model._supports_sdpa or model._supports_flex_attn for model in own) else ""
    return ""


def _package(kind: type) -> str:
    return kind.__module__.rpartition(".")[0] or kind.__module__


@_of_class
def _eager_function(kind: type) -> tuple[str, ...]:
    """The module and the name of the one that a layer's `forward` uses, if any. Dynamo can hold no function here."""
    for forward in (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)):
        for name in forward.__code__.co_names:
            if "eager_attention_forward" in name and name in forward.__globals__:
                return forward.__globals__["__name__"], name
    return ()
