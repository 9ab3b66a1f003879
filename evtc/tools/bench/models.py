"""Whole models: a step in eager PyTorch, under torch.compile's default backend, and under evtc's."""

import copy
import functools
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from evtc.errors import EvtcError
from evtc.pytorch.backend import backend
from evtc.tools.bench import race, rows

_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "num_hidden_layers": 4}
_QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_key_value_heads": 8, "num_attention_heads": 16}
_LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
_QWEN3_MOE = {"num_hidden_layers": 2, "head_dim": 128, "norm_topk_prob": True}  # the defaults have its other widths
_SIX = {"num_hidden_layers": 6}
_BACKENDS: dict[str, Any] = {"eager": None, "compile": "inductor", "evtc": backend}
_WORST = 4  # times eager's error, past which a result is wrong


def _stock(kind: str, config: dict[str, Any], shape: Sequence[int], lora: bool = False) -> tuple[nn.Module, Tensor]:
    """From transformers, with random weights, no head and no dropout."""
    try:
        import transformers

        settings = transformers.AutoConfig.for_model(kind, use_cache=False, **config)
        model = transformers.AutoModel.from_config(settings)
        if lora:
            import peft

            adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, adapters)
    except ImportError as error:
        raise EvtcError(f"this model needs {error.name}", advice=f"Install it: pip install {error.name}") from None
    x = torch.randn(shape).bfloat16() if kind == "vit" else torch.randint(settings.vocab_size, shape)
    return model.bfloat16().eval(), x


MODELS = {
    "llama": functools.partial(_stock, "llama", _LLAMA, (8, 2048)),
    "qwen3": functools.partial(_stock, "qwen3", _QWEN3 | _SIX, (8, 2048)),
    "llama-lora": functools.partial(_stock, "llama", _LLAMA, (8, 2048), lora=True),
    "vit": functools.partial(_stock, "vit", _SIX, (128, 3, 224, 224)),
    "gpt2": functools.partial(_stock, "gpt2", _SIX, (16, 1024)),
    "bert": functools.partial(_stock, "bert", _SIX, (32, 512)),
    "llama-8b": functools.partial(_stock, "llama", _LLAMA_8B, (4, 2048)),
    "qwen3-moe": functools.partial(_stock, "qwen3_moe", _QWEN3_MOE, (8, 2048)),
}


def is_maker(fn: Any) -> bool:
    """Whether it makes a model. An epilogue has a parameter."""
    return inspect.isfunction(fn) and not inspect.signature(fn).parameters


def measure(make: Callable[[], Any], device: str, rivals: Sequence[str], whole: bool, grad: bool) -> dict[str, Any]:
    """`make` gives a module and then its arguments. The entrants share its parameters."""
    torch.compiler.reset()
    with torch.device(device):
        made = make()
    if not isinstance(made, tuple | list) or not made or not isinstance(made[0], nn.Module):
        raise EvtcError("the function must return a module and then its arguments", advice="return model, x")
    model, args = made[0].to(device), tree_map_only(Tensor, lambda x: x.to(device), made[1:])
    exact = _exact(model, args, grad)
    facts = ("microseconds", "host_microseconds", "peak_bytes", "first_seconds", "errors", "failures")
    row: dict[str, Any] = {fact: {} for fact in facts}
    row["errors"]["eager"], calls = _error(_step(model, args, grad), exact), {}
    for name in [name for name in _BACKENDS if name in (*rivals, "evtc")]:
        try:
            call = functools.partial(_step, _compiled(model, _BACKENDS[name], whole), args, grad)
            row["first_seconds"][name] = _first_seconds(call)
            error = row["errors"][name] = _error(call(), exact)
            if not error <= _WORST * row["errors"]["eager"] + 1e-6:
                raise AssertionError(f"its error is {error:.2e}, and eager's is {row['errors']['eager']:.2e}")
            row["peak_bytes"] |= {name: race.peak_bytes(call)[0]} if device == "cuda" else {}
            calls[name] = call
        except Exception as error:
            row["failures"][name] = rows.describe(error)
    row["microseconds"] = race.medians({name: race.timer(call, device, graphs=False) for name, call in calls.items()})
    row["host_microseconds"] = race.race_on_host(calls, repeats=1)
    return row


def _compiled(model: nn.Module, backend: Any, whole: bool) -> Any:
    """The blocks are the items of the outermost `ModuleList`s."""
    if backend is None:
        return model
    model = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    if backend is _BACKENDS["evtc"] and hasattr(model, "set_experts_implementation"):
        from evtc.transformers import experts

        experts.choose(model)
    stack, blocks = [model], list[nn.Module]()
    for module in stack:
        (blocks if isinstance(module, nn.ModuleList) else stack).extend(module.children())
    if whole or not blocks:
        return torch.compile(model, backend=backend)
    for block in blocks:
        block.compile(backend=backend)
    return model


def _step(model: Any, args: Sequence[Any], grad: bool) -> list[Tensor]:
    """The first result, and the gradients that a fixed pattern there gives the parameters."""
    with torch.set_grad_enabled(grad):
        y = next(x for x in tree_leaves(model(*args)) if isinstance(x, Tensor) and x.is_floating_point())
    if not y.requires_grad:
        return [y]
    # A parameter that only another result needs, such as a pooler's, gets None in eager and zeros when compiled whole.
    trained = [x for x in model.parameters() if x.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, trained, _pattern(y.shape, y.dtype, y.device), materialize_grads=True)]


@functools.lru_cache(maxsize=1)
def _pattern(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, device=device, generator=generator).bfloat16().to(dtype)


def _exact(model: nn.Module, args: Sequence[Any], grad: bool) -> list[Tensor]:
    """In float32 for a model in 16 bits, since attention in float64 would hold all of its scores."""
    dtype = torch.float32 if any(x.dtype.itemsize == 2 for x in model.parameters()) else torch.float64
    wide = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
    return _step(copy.deepcopy(model).to(dtype), wide, grad)


def _error(got: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The result's or the gradients', as a share of its norm."""
    norms = torch.stack([torch.stack([(x - y).norm(), y.norm()]) for x, y in zip(got, exact, strict=True)])
    parts = torch.stack([part.norm(dim=0) for part in (norms[:1], norms[1:]) if len(part)])
    return float((parts[:, 0] / parts[:, 1].clamp_min(1e-30)).max())


def _first_seconds(call: Callable[[], Any]) -> float:
    """It prints what the backend says of each graph."""
    log, handler, start = logging.getLogger("evtc"), logging.StreamHandler(), time.perf_counter()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        call()
        race.synchronize()
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return time.perf_counter() - start
