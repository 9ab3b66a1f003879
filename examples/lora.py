"""LoRA adapters of different ranks in one batch, each on its own rows: two launches forward, however many there are.

Run it as `python examples/lora.py`. It checks the results and the gradients against a loop in PyTorch.
"""

import random
import time

import torch
from torch import Tensor, nn

import evtc


def add_scaled(accum, base, scale):
    return base + accum * scale


class MultiLoRA(nn.Module):
    """A frozen linear layer, and for adapter i the update `x @ down[i] @ up[i] * alpha / rank`."""

    def __init__(self, base: nn.Linear, ranks: list[int], alpha: float = 16.0) -> None:
        super().__init__()
        k, n = base.in_features, base.out_features
        self.base = base.requires_grad_(False)
        self.down = nn.ParameterList(torch.randn(k, rank) * k**-0.5 for rank in ranks)
        self.up = nn.ParameterList(torch.zeros(rank, n) for rank in ranks)
        self.scales = [alpha / rank for rank in ranks]

    def forward(self, x: Tensor, counts: list[int]) -> list[Tensor]:
        """`counts[i]` rows of `x`, in turn, go to adapter i."""
        low = evtc.grouped_gemm(list(x.split(counts)), list(self.down))
        return evtc.grouped_gemm(low, list(self.up), add_scaled, list(self.base(x).split(counts)), self.scales)

    def stock(self, x: Tensor, counts: list[int]) -> list[Tensor]:
        each = zip(x.split(counts), self.down, self.up, self.base(x).split(counts), self.scales, strict=True)
        return [add_scaled(rows @ down @ up, base, scale) for rows, down, up, base, scale in each]


def main(device: str, adapters: int, width: int) -> None:
    draw = random.Random(0)
    ranks = [draw.choice([8, 16, 32, 64]) for _ in range(adapters)]
    counts = [draw.randint(16, 512) for _ in range(adapters)]
    layer = MultiLoRA(nn.Linear(width, width), ranks).to(device, torch.bfloat16)
    for up in layer.up:
        nn.init.normal_(up, std=0.1)  # as after some training; at zero, `down` would have no gradient to check
    x, g = torch.randn(2, sum(counts), width, device=device, dtype=torch.bfloat16)
    parameters, gradients = [*layer.down, *layer.up], g.split(counts)

    def step(forward):
        ys = forward(x, counts)
        return [*ys, *torch.autograd.grad(ys, parameters, gradients)]

    pairs = zip(step(layer), step(layer.stock), strict=True)
    worst = max(((got - want).float().norm() / want.float().norm()).item() for got, want in pairs)
    print(f"{adapters} adapters on {len(x)} rows: results and gradients are within {worst:.1e} of the loop's")
    assert worst < 2e-2
    for name, forward in [("evtc", layer), ("loop", layer.stock)] if device == "cuda" else ():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            step(forward)
        torch.cuda.synchronize()
        print(f"{name}: {(time.perf_counter() - start) * 1e3 / 20:.2f} ms forward and backward")


if __name__ == "__main__":
    main(*(("cuda", 64, 4096) if torch.cuda.is_available() else ("cpu", 6, 128)))
