"""A block-scaled fp8 layer, as DeepSeek-V3 has: SwiGLU of the product, quantised for the next one."""

from collections.abc import Sequence
from typing import Any

import torch

import evtc
from evtc.tools.bench.cases import SAMPLE_ROWS, Case, as_rival
from evtc.tools.bench.functions import quantised_swiglu
from evtc.tools.bench.race import Call


class ScaledSwiglu(Case):
    def __init__(self, p: Any) -> None:
        def operand(rows: int, count: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
            scales = p.random(count, -(-p.k // 128), dtype=torch.float32).abs() + 0.5
            return p.random(rows, p.k, dtype=torch.float8_e4m3fn), scales * scale

        data, scales = operand(p.m, p.m, 1.0)
        self.x = evtc.scaled(data, scales.T.contiguous().T)  # torch._scaled_mm takes them in no other strides
        self.weight = evtc.scaled(*operand(p.n, -(-p.n // 128), p.k**-0.5))

    def compile(self, **options: Any) -> Any:
        return evtc.Linear(quantised_swiglu, **options).compile(self.x, self.weight)

    def fused(self, **options: Any) -> Call:
        plan = evtc.Linear(quantised_swiglu, **options)
        return lambda: plan(self.x, self.weight)

    def rival(self, name: str) -> Call:
        x, b = self.x, self.weight.mT

        def bare() -> torch.Tensor:
            if not x.data.is_cuda:
                return (x @ b).bfloat16()
            return torch._scaled_mm(x.data, b.data, x.scales, b.scales, out_dtype=torch.bfloat16)

        return bare if name == "bare" else as_rival(name, lambda: quantised_swiglu(bare()))

    def compare(self, result: Any) -> tuple[Any, Any]:
        rows = slice(None, None, max(len(self.x.data) // SAMPLE_ROWS, 1))
        got, x = (evtc.scaled(data[rows], scales[rows]) for data, scales in (result, self.x))
        want = quantised_swiglu(x.dequantize(torch.float64) @ self.weight.dequantize(torch.float64).T)
        return got.dequantize(), want.dequantize(torch.float64)

    def work(self) -> tuple[float, Sequence[Any]]:
        return 2 * len(self.x.data) * self.weight.data.numel(), [*self.x, *self.weight]
