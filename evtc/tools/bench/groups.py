"""Workloads of many GEMMs: a mixture of experts, and LoRA adapters."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

import evtc
from evtc.tools.bench.cases import Case, as_rival
from evtc.tools.bench.functions import swiglu
from evtc.tools.bench.race import Call
from evtc.tools.bench.training import step

EXPERTS, BUSY_EXPERTS, ADAPTERS = 128, 4, 64
CHECKED_GROUPS = 6  # beside the first and the last


@dataclass
class Experts(Case):
    """SwiGLU experts, each a weight (N, K), on runs of `x`'s rows. With `g`, the backward runs too."""

    x: Tensor
    weight: Tensor
    ends: list[int]
    g: Tensor | None

    def __post_init__(self) -> None:
        self.offs = torch.tensor(self.ends, dtype=torch.int32, device=self.x.device)
        self.leaves = [leaf.requires_grad_(self.g is not None) for leaf in (self.x, self.weight)]

    def compile(self, **options: Any) -> Any:
        with torch.enable_grad():
            return evtc.GroupedGemm(swiglu, **options).compile(self.x, self.weight.mT, offs=self.offs)

    def fused(self, **options: Any) -> Call:
        plan = evtc.GroupedGemm(swiglu, **options)
        return self._bind(lambda x, weight: plan(x, weight.mT, offs=self.offs))

    def rival(self, name: str) -> Call:
        offs = self.offs

        def stock(x, weight):
            return swiglu(torch._grouped_mm(x, weight.mT, offs))

        return self._bare() if name == "bare" else self._bind(as_rival(name, stock))

    def work(self) -> tuple[float, Sequence[Any]]:
        return (2 if self.g is None else 6) * len(self.x) * self.weight[0].numel(), [*self.leaves, self.g]

    def _bind(self, forward: Callable[..., Tensor]) -> Call:
        return partial(step, forward, self.leaves, (), self.g)

    def _bare(self) -> Call:
        x, weight, multiply = self.x.detach(), self.weight.detach(), partial(torch._grouped_mm, offs=self.offs)
        if self.g is None:
            return partial(multiply, x, weight.mT)
        g = self.g.repeat(1, 2)
        return lambda: (multiply(x, weight.mT), multiply(g, weight), multiply(g.mT, x))

    def compare(self, result: Any) -> tuple[Any, Any]:
        runs = [(group, slice(*ends)) for group, ends in enumerate(pairwise([0, *self.ends])) if ends[0] < ends[1]]
        got, want = [], []
        for group, rows in [runs[0], runs[-1], *random.Random(0).sample(runs, min(CHECKED_GROUPS, len(runs)))]:
            leaves = [leaf.detach().double().requires_grad_() for leaf in (self.x[rows], self.weight[group])]
            got.append([(x[group] if number == 2 else x[rows]).clone() for number, x in enumerate(result)])
            want.append(
                step(lambda x, w: swiglu(x @ w.T), leaves, (), None if self.g is None else self.g[rows].double())
            )
        return got, want


def experts(p, skewed=False, backward=False):
    """Each row goes to a random expert, or if `skewed`, every other row to one of a few."""
    run = 8 if backward else 1  # torch's weight gradient needs each group to fill whole runs of 16 bytes
    draw, counts = random.Random(0), [0] * EXPERTS
    busy = draw.sample(range(EXPERTS), BUSY_EXPERTS)
    for row in range(0, p.m, run):
        counts[draw.choice(busy) if skewed and row % 2 else draw.randrange(EXPERTS)] += min(run, p.m - row)
    g = p.random(p.m, p.n // 2) if backward else None
    return Experts(p.random(p.m, p.k), p.random(EXPERTS, p.n, p.k, scale=p.k**-0.5), list(accumulate(counts)), g)


class Adapters(Case):
    """Pairs of up to M rows and a rank of up to N, forward and backward."""

    def __init__(self, p) -> None:
        draw = random.Random(0)
        shapes = [(draw.randint(min(16, p.m), p.m), 8 * draw.randint(1, -(-p.n // 8))) for _ in range(ADAPTERS)]
        self.xs = [p.random(m, p.k).requires_grad_() for m, _ in shapes]
        self.weights = [p.random(p.k, rank, scale=p.k**-0.5).requires_grad_() for _, rank in shapes]
        self.gs = [p.random(*shape) for shape in shapes]

    def compile(self, **options: Any) -> Any:
        with torch.enable_grad():
            return evtc.GroupedGemm(**options).compile(self.xs, self.weights)

    def fused(self, **options: Any) -> Call:
        return self._bind(evtc.GroupedGemm(**options))

    def work(self) -> tuple[float, Sequence[Any]]:
        flops = sum(6 * len(x) * weight.numel() for x, weight in zip(self.xs, self.weights, strict=True))
        return flops, [*self.xs, *self.weights, *self.gs]

    def compare(self, result: Any) -> tuple[Any, Any]:
        wide = [[x.detach().double().requires_grad_() for x in each] for each in (self.xs, self.weights, self.gs)]
        return result, self._step(_loop, *wide)

    def rival(self, name: str) -> Call:
        if name == "eager":
            return self._bind(_loop)
        triples = [(x.detach(), w.detach(), g) for x, w, g in zip(self.xs, self.weights, self.gs, strict=True)]
        return lambda: [(x @ w, g @ w.T, x.T @ g) for x, w, g in triples]

    def _bind(self, forward: Callable[..., list[Tensor]]) -> Call:
        return partial(self._step, forward, self.xs, self.weights, self.gs)

    @staticmethod
    def _step(forward, xs, weights, gs):
        with torch.enable_grad():
            ys = forward(xs, weights)
            return [*ys, *torch.autograd.grad(ys, [*xs, *weights], gs)]


def _loop(xs, weights):
    return [x @ weight for x, weight in zip(xs, weights, strict=True)]
