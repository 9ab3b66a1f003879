"""Attention's workloads. Bare is cuDNN's attention with no modifier, and compile is FlexAttention."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import evtc
from evtc.tools.bench.cases import Case, as_rival
from evtc.tools.bench.functions import same_document, sliding_window, softcap
from evtc.tools.bench.race import Call
from evtc.tools.bench.training import step

FLASH = {"flash_attn": lambda case: case.flash(False), "flash_attn deterministic": lambda case: case.flash(True)}


class Attending(Case):
    """M counts the queries of all heads, N is the length, and K the head size. The last head is compared.

    It has at most one of a softcap, a `window` of earlier keys, and documents of one length.
    """

    def __init__(
        self,
        p: Any,
        heads: int = 16,
        cap: float = 0.0,
        window: int = 0,
        document: int = 0,
        backward: bool = False,
        **options: Any,
    ) -> None:
        count = max(p.m // p.n, 1)
        heads = math.gcd(count, heads)
        *self.leaves, g = (p.random(count // heads, heads, p.n, p.k) for _ in range(4))
        self.cap, self.options, self.g = cap, options, g if backward else None
        self.causal, self.scale = options.get("is_causal", False), options.get("scale", p.k**-0.5)
        self.window, self.ids = window, torch.arange(p.n, device=p.device) // document if document else None
        self.fn: Any = same_document if document else sliding_window if window else softcap if cap else None
        self.args = [self.ids if document else window or cap] if self.fn else []
        for leaf in self.leaves:
            leaf.requires_grad_(backward)

    def compile(self, **options: Any) -> Any:
        with torch.enable_grad():
            return evtc.Attention(self.fn, **options).compile(*self.leaves, *self.args, **self.options)

    def fused(self, **options: Any) -> Call:
        plan = evtc.Attention(self.fn, **options)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            result = plan(q, k, v, *self.args, **self.options)
            return result if isinstance(result, Tensor) else result[0]

        return functools.partial(step, attend, self.leaves, (), self.g)

    def rival(self, name: str) -> Call:
        if name == "eager":  # it holds the scores, so it is only the yardstick of errors
            return functools.partial(self._last_head, self.leaves[0].dtype)
        return functools.partial(step, self._cudnn if name == "bare" else self._flex(name), self.leaves, (), self.g)

    def compare(self, result: Any) -> tuple[Any, Any]:
        return [x[-1:, -1:] for x in result], self._last_head(torch.float64)

    def work(self) -> tuple[float, Sequence[Any]]:
        q = self.leaves[0]
        index = torch.arange(q.shape[-2], device=q.device)
        products = (2 if self.g is None else 7) * self._sees(index[:, None], index).float().mean().item()
        return 2 * products * q.numel() * q.shape[-2], [*self.leaves, self.g]

    def flash(self, deterministic: bool) -> Call:
        """FlashAttention-4's call. It reads the same tensors, whose heads lie first."""
        from flash_attn.cute import flash_attn_func

        window = (self.window - 1, 0) if self.window else (None, None)
        options = {"softmax_scale": self.scale, "causal": self.causal, "window_size": window, "softcap": self.cap}

        def attend(*operands: Tensor) -> Tensor:
            result = flash_attn_func(*(x.transpose(1, 2) for x in operands), deterministic=deterministic, **options)
            return result[0].transpose(1, 2)

        return functools.partial(step, attend, self.leaves, (), self.g)

    def _sees(self, i: Tensor, j: Tensor) -> Tensor:
        seen = i >= j if self.causal else i + j >= 0
        seen = seen & (i - j < self.window) if self.window else seen
        return seen if self.ids is None else seen & (self.ids[i] == self.ids[j])

    def _last_head(self, dtype: torch.dtype) -> list[Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            scores = q @ k.mT * self.scale
            scores = softcap(scores, self.cap) if self.cap else scores
            return scores.masked_fill(~self._sees(evtc.rows(scores), evtc.cols(scores)), -math.inf).softmax(-1) @ v

        leaves = [x[-1:, -1:].detach().to(dtype).requires_grad_(self.g is not None) for x in self.leaves]
        return step(attend, leaves, (), None if self.g is None else self.g[-1:, -1:].to(dtype))

    def _cudnn(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=self.scale)

    def _flex(self, name: str) -> Callable[..., Tensor]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        cap, scale, length, mask = self.cap, self.scale, self.leaves[0].shape[-2], None
        if self.causal:
            mask = create_block_mask(
                lambda b, h, i, j: self._sees(i, j), None, None, length, length, self.leaves[0].device
            )

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
            return flex_attention(q, k, v, (lambda s, *_: cap * torch.tanh(s / cap)) if cap else None, mask, scale)

        return as_rival(name, attend)
