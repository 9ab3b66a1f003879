"""Other libraries' fused kernels. Each function gives a `Workload`'s `peers`: from a name to a maker of its call.

Of several entrants whose names start with the same word, a row shows the fastest.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.tools.bench.race import Call
from evtc.tools.bench.training import step

Peers = dict[str, Callable[[Any], Call]]
PACKAGES = {"quack": "quack-kernels==0.6.5", "flash_attn": "flash-attn-4==4.0.0b43"}  # by the name of rival and module
# (tile_m, tile_n, pingpong) on Hopper. quack's own tuner would compile for minutes; the first is its default.
_QUACK_TILES = [(128, 192, True), (128, 128, True), (256, 192, False), (128, 256, False)]


def is_missing(rival: str) -> bool:
    """FlashAttention 2 has the same name as 4, but not its subpackage."""
    modules = [rival, *["flash_attn.cute"] * (rival == "flash_attn")]
    return rival in PACKAGES and not all(map(importlib.util.find_spec, modules))


def cublaslt(gelu: bool) -> Peers:
    """Its epilogues are a bias with ReLU or with the tanh GELU."""

    def call(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch._addmm_activation(bias, x, weight.T, use_gelu=gelu)

    return {"cublaslt": lambda case: case.bind(call)}


def _each_config(make: Callable[[Any, Any], Call]) -> Peers:
    def bind(m: int, n: int, pingpong: bool, case: Any) -> Call:
        from quack.gemm_config import GemmConfig

        config = GemmConfig(tile_m=m, tile_n=n, pingpong=pingpong, is_dynamic_persistent=False)
        return make(case, config if torch.cuda.get_device_capability()[0] == 9 else None)

    return {f"quack {m}×{n}": partial(bind, m, n, pingpong) for m, n, pingpong in _QUACK_TILES}


def _activated(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    from quack.gemm_interface import gemm_act

    return gemm_act(x, weight.mT, bias=bias, store_preact=False, tuned=False, **options)[1]


def _interleaved(weight: Tensor) -> Tensor:
    """quack is fastest when the rows of gate and up alternate, so it gets such a weight, made before the race."""
    return weight.detach().unflatten(-2, (2, -1)).transpose(-2, -3).flatten(-3, -2)


def quack_activation(name: str) -> Peers:
    return _each_config(lambda case, config: case.bind(partial(_activated, activation=name, config=config)))


def quack_swiglu() -> Peers:
    def make(case: Any, config: Any) -> Call:
        weights = list(map(_interleaved, case.weights))
        return case.bind(partial(_activated, activation="swiglu", config=config), weights)

    return _each_config(make)


def quack_experts() -> Peers:
    def make(case: Any, config: Any) -> Call:
        weight, starts = _interleaved(case.weight), F.pad(case.offs, (1, 0))
        return lambda: [_activated(case.x, weight, activation="swiglu", config=config, cu_seqlens_m=starts)]

    return _each_config(make)


def quack_gelu_slope() -> Peers:
    def make(case: Any, config: Any) -> Call:
        from quack.epilogue.library import dact_dbias_mod

        def call(x: Tensor, weight: Tensor, saved: Tensor) -> tuple[Tensor, Tensor]:
            found = dact_dbias_mod("gelu_erf")(x, weight.mT, saved, config=config, tuned=False)
            return found["D"], found["dwb"].reshape(-1).to(x.dtype)

        return case.bind(call)

    return _each_config(make)


def quack_gelu_mlp() -> Peers:
    def make(case: Any) -> Call:
        from quack.mlp import mlp_func

        return case.bind(lambda x, w1, b1, w2, b2: mlp_func(x, w1, w2, "gelu_erf", b1, b2, tuned=False))

    return {"quack": make}


def quack_swiglu_mlp() -> Peers:
    def make(case: Any) -> Call:
        from quack.mlp import mlp_func

        x, w1, w2 = case.leaves
        leaves, forward = (
            [x, _interleaved(w1).requires_grad_(), w2],
            partial(mlp_func, activation="swiglu", tuned=False),
        )

        def call() -> list[Tensor]:
            result, of_x, of_w1, of_w2 = step(forward, leaves, (), case.g)
            return [result, of_x, of_w1.unflatten(0, (-1, 2)).transpose(0, 1), of_w2]  # a view in the case's order

        return call

    return {"quack": make}


def quack_loss() -> Peers:
    def make(case: Any) -> Call:
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        return case.bind(partial(chunked_linear_cross_entropy, tuned=False))

    return {"quack": make}
