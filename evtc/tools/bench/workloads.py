"""The benchmark's rows: what each computes, at what size, and the time that it is held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from evtc.tools.bench import attention, blocks, functions, groups, losses, peers, training
from evtc.tools.bench.cases import Case, Forward
from evtc.tools.bench.functions import DROPOUT, HEAD, dequantise, gelu_tanh
from evtc.tools.bench.oracle import randn
from evtc.tools.bench.race import Call
from evtc.tools.bench.scaled import ScaledSwiglu
from evtc.tools.bench.shapes import SHAPES


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    device: str

    def random(self, *shape, dtype=torch.bfloat16, scale=1.0):
        return randn(*shape, device=self.device, dtype=dtype, scale=scale)

    def operands(self, dtype=torch.bfloat16, weights=1):
        x = self.random(self.m, self.k, dtype=dtype)
        return x, [self.random(self.n, self.k, dtype=dtype, scale=self.k**-0.5) for _ in range(weights)]


@dataclass(frozen=True)
class Workload:
    title: str
    shape: tuple[int, int, int]  # M, N, K
    make: Callable[[Problem], Case]
    target: tuple[float, str] | None  # evtc's time is to be at most this multiple of that rival's
    rivals: tuple[str, ...] = ("bare", "eager", "compile", "max-autotune")
    config: str | None = None
    precision: str = "highest"  # for torch.set_float32_matmul_precision
    graphs: bool = True  # whether calls are replayed from CUDA graphs, which leaves the host's time out
    memory: str = ""  # what bounds evtc's peak: a rival's, or "logits", a quarter of theirs beside the results
    peers: Mapping[str, Callable[[Any], Call]] = field(default_factory=dict)  # other libraries' calls, from a case
    has_plan: bool = True  # or else it can be neither tuned nor compiled without running
    held: int = 0  # SMs that another stream holds while each entrant but "alone" is timed


def plain(p):
    padded = p.random(-(-p.n // 64) * 64, p.k, scale=p.k**-0.5)  # cuBLAS at its best: N rounded up
    return Forward(None, p.random(p.m, p.k), [padded[: p.n]], bare=lambda x, weight: F.linear(x, padded))


def bias_then(activation, p, dtype=torch.bfloat16, weights=1):
    return Forward(
        functions.bias_then(activation),
        *p.operands(dtype, weights),
        (p.random(p.n, dtype=dtype),),
        eager=lambda x, weight, bias: activation(F.linear(x, weight, bias)),
    )


def adam(p):
    m, v = (p.random(p.m, p.n, dtype=torch.float32) for _ in range(2))
    return Forward(functions.adam, *p.operands(), (0.9, 0.999, 1e-8, m, v.square()))


def swiglu(p):
    return Forward(functions.swiglu, *p.operands())


def dropout_residual(p):
    def truth(got, x, weight, bias, residual):
        update = F.linear(x.double(), weight.double(), bias.double()) / (1 - DROPOUT)
        kept = (got - (residual + update)).abs() < (got - residual).abs()
        telling = kept[update.abs() > 0.1]  # a smaller update may be rounded away
        rate = 1 - telling.double().mean()
        assert abs(rate - DROPOUT) < 2 / len(telling) ** 0.5, f"{rate:.4f} of the elements were dropped"
        return residual + update * kept

    def eager(x, weight, bias, residual):
        return F.dropout(F.linear(x, weight, bias), DROPOUT) + residual

    return Forward(functions.dropout_residual, *p.operands(), (p.random(p.n), p.random(p.m, p.n)), eager, truth=truth)


def softcap_logsumexp(p):
    return Forward(functions.softcap_logsumexp, *p.operands())


def _scales(p, size):
    row, col = (p.random(*shape, dtype=torch.float32).abs() + 0.5 for shape in [(p.m, 1), (1, p.n)])
    return row, col / size, p.random(p.n)


def int8(p):
    def bare(x, weight, *args):
        return torch._int_mm(x, weight.T)

    def eager(x, weight, *args):
        return dequantise(bare(x, weight), *args)

    return Forward(dequantise, *p.operands(torch.int8), _scales(p, 74**2 * p.k**0.5), eager, bare)


def fp8(p):
    def scaled_mm(x, weight, row_scale, col_scale, bias):
        return torch._scaled_mm(x, weight.T, row_scale, col_scale, bias, out_dtype=torch.bfloat16)

    x, weight = (p.random(rows, p.k, dtype=torch.float8_e4m3fn) for rows in (p.m, p.n))
    return Forward(dequantise, x, [weight], _scales(p, p.k**0.5), scaled_mm, scaled_mm)


def residual_rms_norm(p):
    return Forward(functions.residual_rms_norm, *p.operands(), (p.random(p.m, p.n), p.random(p.n)))


def residual_and_factor(p):
    return Forward(functions.residual_and_factor, *p.operands(), (p.random(p.m, p.n), p.random(p.n)))


def swiglu_backward(p):
    weight, factor = p.random(p.k, p.n, scale=p.k**-0.5).T, p.random(p.m, 1, dtype=torch.float32).abs() + 0.5
    return Forward(functions.swiglu_backward, p.random(p.m, p.k), [weight], (p.random(p.m, 2 * p.n), factor))


def qkv_rotary(p):
    angle = p.random(p.m, 1, HEAD // 2, dtype=torch.float32).repeat(1, 1, 2)
    return Forward(functions.qkv_rotary, *p.operands(), (angle.cos().bfloat16(), angle.sin().bfloat16()))


def swept(p):
    """With enough weights that a turn through them empties L2, as a model's other layers would."""
    cache = torch.cuda.get_device_properties().L2_cache_size if p.device == "cuda" else 0
    room = 2 * cache - 2 * p.m * (p.n + p.k)
    return bias_then(F.gelu, p, weights=max(min(-(-room // (2 * p.n * p.k)), _MOST_WEIGHTS), 1))


def _softcap(title, shape, target=(1.0, "compile"), **options):
    make = partial(attention.Attending, **{"cap": 30.0, **options})
    return Workload(title, shape, make, target, ("bare", "compile"))


def _masked(title, target, peers=attention.FLASH, **options):
    make = partial(attention.Attending, backward=True, **{"is_causal": True, **options})
    return Workload(title, (262144, 8192, 128), make, target, ("bare", "compile"), peers=peers)


_ATTENTION, _SHORT = (262144, 4096, 128), {"heads": 4, "cap": 0.8, "scale": 0.123, "return_lse": True}
_MOST_WEIGHTS = 128
_STOCK, _UNCOMPILED = ("bare", "eager", "compile"), ("bare", "eager")
_MOE, _MLP, _LLAMA, _CUBE = (65536, 1536, 2048), (16384, 3072, 768), (16384, 2816, 1024), (4096, 4096, 4096)
_swiglu = partial(Workload, "SwiGLU", make=swiglu, peers=peers.quack_swiglu())
_experts = partial(Workload, shape=_MOE, peers=peers.quack_experts())
_gelu_mlp = partial(Workload, shape=_MLP, make=training.gelu_mlp, peers=peers.quack_gelu_mlp())
_loss = partial(
    Workload, make=losses.cross_entropy, graphs=False, memory="logits", peers=peers.quack_loss(), has_plan=False
)
_fastest_loss = partial(
    _loss,
    "cross-entropy step, recompute=False",
    make=partial(losses.cross_entropy, recompute=False),
    target=(1.04, "bare"),
    rivals=("bare", "compile"),
    memory="compile",
    peers={},
)
_decode = partial(
    Workload,
    "bias + SiLU, weights past L2",
    make=partial(bias_then, F.silu, weights=4),
    target=(1.0, "eager"),
    rivals=_UNCOMPILED,
    peers=peers.quack_activation("silu"),
)
_float32 = partial(
    Workload,
    "bias + ReLU",
    _CUBE,
    partial(bias_then, F.relu, dtype=torch.float32),
    (1.2, "eager"),
    _UNCOMPILED,
    peers=peers.cublaslt(gelu=False),
)


def _block(shape, qkv, target):
    make = partial(blocks.Block, qkv=qkv)
    return Workload("Llama block step, by evtc.fuse", shape, make, (target, "bare"), _STOCK, memory="compile")


def _mixture(shape, top, experts, target):
    title, make = f"MoE layer step, {top} of {experts} experts", partial(groups.Mixture, experts=experts, top=top)
    return Workload(title, shape, make, (target, "bare"), _STOCK, memory="compile")


def _shared(held):
    """The target is for a card of 132 SMs."""
    target, alone = (round(1.05 * 132 / (132 - held), 2), "alone"), {"alone": lambda case: case.fused()}
    return Workload(
        f"plain, with {held} SMs held", (16384, 8192, 2048), plain, target, ("bare",), peers=alone, held=held
    )


def _scaled(shape):
    title = "block-scaled fp8, SwiGLU, quantised (bare: _scaled_mm)"
    return Workload(title, shape, ScaledSwiglu, (1.03, "bare"), _UNCOMPILED)


WORKLOADS = {
    "W1": Workload(
        "bias + tanh GELU",
        _MLP,
        partial(bias_then, gelu_tanh),
        (0.87, "bare"),
        peers=peers.cublaslt(gelu=True) | peers.quack_activation("gelu_tanh_approx"),
    ),
    "W2": Workload(
        "bias + exact GELU",
        (8192, 16384, 4096),
        partial(bias_then, F.gelu),
        (0.94, "bare"),
        peers=peers.quack_activation("gelu_erf"),
    ),
    "W3": Workload("Adam, 3 float32 outputs", (4096, 4096, 2048), adam, (1.45, "bare")),
    "W4": _swiglu((16384, 5632, 1024), target=(0.86, "bare")),
    "W5": _swiglu((8192, 28672, 4096), target=(0.94, "bare")),
    "W6": Workload("bias + dropout + residual", (16384, 1024, 1024), dropout_residual, (1.35, "bare")),
    "W7": Workload("softcap + row logsumexp", (8192, 50304, 768), softcap_logsumexp, (1.10, "bare")),
    "W8": Workload(
        "× GELU′ and its column sum", _MLP, training.gelu_slope, (1.12, "bare"), peers=peers.quack_gelu_slope()
    ),
    "W9": _experts("128 SwiGLU experts (_grouped_mm)", make=groups.experts, target=(0.85, "bare")),
    "W9-skew": _experts(
        "W9, half the rows on four", make=partial(groups.experts, skewed=True), target=(1.0, "compile"), rivals=_STOCK
    ),
    "W9-step": Workload("W9 step", _MOE, partial(groups.experts, backward=True), (1.0, "compile"), _STOCK),
    "W10": Workload("plain (bare: N rounded up)", (16384, 50257, 768), plain, (1.20, "bare")),
    "T1": _gelu_mlp("GELU MLP step", target=(1.03, "bare"), memory="compile"),
    "T1-host": _gelu_mlp("T1 without CUDA graphs", target=(0.9, "eager"), rivals=_STOCK, graphs=False),
    "T2": Workload(
        "SwiGLU MLP step", _LLAMA, training.swiglu_mlp, (1.05, "bare"), memory="compile", peers=peers.quack_swiglu_mlp()
    ),
    "T2-pair": Workload("T2, gate and up apart", _LLAMA, training.llama_mlp, (1.15, "bare"), _STOCK, memory="compile"),
    "T3": _loss("LM head + cross-entropy step", (16384, 50304, 768), target=(1.07, "bare")),
    "T3-large": _loss("T3 at Llama 3's size", (16384, 128256, 4096), target=(1.40, "bare"), rivals=("bare",)),
    "T4": _fastest_loss((8192, 128256, 2048)),
    "T4-wide": _fastest_loss((4096, 151936, 4096)),
    "T5": Workload(
        "log-probability and entropy step",
        (8192, 151936, 2048),
        losses.each_token,
        (1.40, "bare"),
        ("bare", "compile"),
        graphs=False,
        memory="logits",
    ),
    "B1": _block((16384, 3072, 1024), 3072, 1.05),
    "B2": _block((16384, 8192, 2048), 3072, 1.00),
    "B3": _block((8192, 14336, 4096), 6144, 1.02),
    "B1-swiglu": Workload("B1's SwiGLU backward", (16384, 3072, 1024), swiglu_backward, (1.20, "bare"), _STOCK),
    "B1-residual": Workload("B1's residual + factor", (16384, 1024, 1024), residual_and_factor, (1.10, "bare"), _STOCK),
    "L1": Workload("SiLU of a LoRA linear, rank 16", (16384, 8192, 2048), blocks.lora_linear, (1.03, "bare"), _STOCK),
    "E1": _mixture((16384, 768, 2048), 8, 128, 1.28),
    "E2": _mixture((8192, 3584, 4096), 2, 8, 1.10),
    "A1": _softcap("softcap attention (bare: cuDNN, no cap)", _ATTENTION, target=(1.50, "bare")),
    "A2": _softcap("A1 step", _ATTENTION, target=(1.50, "bare"), backward=True),
    "A1-causal": _softcap("A1, causal", _ATTENTION, is_causal=True),
    "A2-causal": _softcap("A2, causal", _ATTENTION, backward=True, is_causal=True),
    "A1-lse": _softcap("A1, cap 0.8, with the logsumexp", (12288, 1024, 128), **_SHORT),
    "A2-lse": _softcap("A2, cap 0.8, with the logsumexp", (12288, 1024, 128), backward=True, **_SHORT),
    "A3": _masked("causal attention step", (1.15, "flash_attn")),
    "A3-window": _masked("A3, a window of 1,024 (bare: causal)", (1.20, "flash_attn"), window=1024),
    "A3-documents": _masked("A3, documents of 700 (bare: causal)", (0.80, "compile"), {}, document=700),
    "A3-softcap": _masked("A3, a softcap and not causal", (0.70, "flash_attn"), cap=30.0, is_causal=False),
    "lora": Workload(
        "64 pairs up to this size, step", (512, 64, 4096), groups.Adapters, (0.45, "eager"), _UNCOMPILED, graphs=False
    ),
    "rms": Workload("residual + RMS norm", (16384, 4096, 4096), residual_rms_norm, (1.0, "compile"), _STOCK),
    "rotary": Workload("QKV + rotary", (16384, 6144, 4096), qkv_rotary, (1.0, "compile"), _STOCK),
    "int8": Workload("scales + bias (bare: _int_mm)", (8192, 8192, 8192), int8, (1.05, "bare"), _UNCOMPILED),
    "fp8": Workload("scales + bias (bare: _scaled_mm)", (8192, 8192, 8192), fp8, (1.05, "bare"), ("bare",)),
    "F1": _scaled((4096, 7168, 16384)),
    "F2": _scaled((16384, 4096, 2048)),
    **{f"held{count}": _shared(count) for count in (4, 16)},
    **{f"M{m}": _decode((m, 14336, 4096)) for m in (1, 16, 128)},
    "M300": Workload("bias + GELU, weights past L2", (300, 14336, 4096), swept, (1.03, "bare"), _UNCOMPILED),
    "fp32": _float32(),
    "tf32": _float32(precision="high"),
    "portable": Workload("plain, on mma.sync", _CUBE, plain, (1.8, "bare"), ("bare",), "portable"),
}
SWEEP = {
    f"S{number}": Workload(layer, shape, swept, (1.0, "eager"), _UNCOMPILED)
    for number, (layer, shape) in enumerate(SHAPES, 1)
}


class Selection(NamedTuple):
    ids: tuple[str, ...]
    shape: tuple[int, int, int] | None = None  # in place of each row's own


def select(selection: Selection) -> dict[str, Workload]:
    known = WORKLOADS | SWEEP
    return {key: replace(known[key], shape=selection.shape or known[key].shape) for key in selection.ids}
