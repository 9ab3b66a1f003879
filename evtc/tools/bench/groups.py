"""Workloads of many GEMMs: a mixture of experts, and LoRA adapters."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import evtc
from evtc.tools.bench.cases import Case, as_rival
from evtc.tools.bench.functions import route, routed_experts, swiglu
from evtc.tools.bench.race import Call
from evtc.tools.bench.training import step

EXPERTS, BUSY_EXPERTS, ADAPTERS = 128, 4, 64
CHECKED_GROUPS = 6  # beside the first and the last
COMPARED = 2**22  # elements of each result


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


class Mixture(Case):
    """A step of a layer with its router. M counts the tokens, N is an expert's hidden width, and K the model's."""

    def __init__(self, p, experts, top) -> None:
        x, router = p.random(p.m, p.k), p.random(experts, p.k, scale=p.k**-0.5)
        while not x.is_meta and len(close := _near_ties(x, router, top)):  # so that all entrants route as float64 does
            x[close] = p.random(len(close), p.k)
        w1, w2 = p.random(experts, 2 * p.n, p.k, scale=p.k**-0.5), p.random(experts, p.k, p.n, scale=p.n**-0.5)
        self.problem, self.top, self.g = p, top, p.random(p.m, p.k)
        self.leaves = [leaf.requires_grad_() for leaf in (x, router, w1, w2)]

    def compile(self, **options: Any) -> Any:
        with torch.enable_grad():
            return evtc.fuse(routed_experts, **options).compile(*self.leaves, self.top)

    def fused(self, **options: Any) -> Call:
        return partial(step, evtc.fuse(routed_experts, **options), self.leaves, [self.top], self.g)

    def rival(self, name: str) -> Call:
        if name != "bare":
            return partial(step, as_rival(name, _sorted_experts), self.leaves, [self.top], self.g)
        p, weights = self.problem, [leaf.detach() for leaf in self.leaves[2:]]
        rows = -(-p.m * self.top // len(weights[0]))
        triples = [(p.random(len(w), rows, w.shape[2]), w, p.random(len(w), rows, w.shape[1])) for w in weights]
        return lambda: [(x @ w.mT, g @ w, g.mT @ x) for x, w, g in triples]

    def work(self) -> tuple[float, Sequence[Any]]:
        return 18 * self.top * self.problem.m * self.problem.n * self.problem.k, [*self.leaves, self.g]

    def compare(self, result: Any) -> tuple[Any, Any]:
        return _sample(result), self._exact

    @cached_property
    def _exact(self) -> list[Tensor]:
        leaves = [leaf.detach().double().requires_grad_() for leaf in self.leaves]
        return _sample(step(_looped_experts, leaves, [self.top], self.g.double()))


def _near_ties(x, router, top):
    """The tokens whose last choice rounding could change. They are drawn again, so that all route as float64 does."""
    last, runner_up = F.linear(x.float(), router.float()).topk(top + 1).values[:, -2:].unbind(1)
    return (last - runner_up < 2**-6 * last.abs()).nonzero()[:, 0]


def _sorted_experts(x, router, w1, w2, top):
    """As transformers does it."""
    weights, chosen = route(x, router, top)
    experts, order = chosen.flatten().sort()
    offs = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    rows = torch._grouped_mm(swiglu(torch._grouped_mm(x[order // top], w1.mT, offs)), w2.mT, offs)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(len(x), top, -1) * weights[..., None]).sum(1)


def _looped_experts(x, router, w1, w2, top):
    (weights, chosen), y = route(x, router, top), torch.zeros_like(x)
    for expert, (up, down) in enumerate(zip(w1.unbind(), w2.unbind(), strict=True)):
        tokens, choices = torch.where(chosen == expert)
        y.index_add_(0, tokens, F.linear(swiglu(F.linear(x[tokens], up)), down) * weights[tokens, choices, None])
    return y


def _sample(results):
    return [x.flatten()[:: x.numel() // COMPARED | 1].clone() for x in results]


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
