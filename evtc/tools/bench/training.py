"""Workloads of a forward and a backward pass."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import evtc
from evtc.tools.bench import functions
from evtc.tools.bench.cases import Case, Forward, as_rival
from evtc.tools.bench.functions import add_bias, bias_gelu, swiglu
from evtc.tools.bench.race import Call

ORACLE_ROWS = 2048  # at a time, so that float64 logits fit
COMPARED_ROWS = 4096  # of each result


@dataclass
class Step(Case):
    """`stock(x, *parameters, *target)` and the gradients of `x` and the parameters, given `g` for its result.

    The result has a row for each of `x`, or is a mean over them.
    """

    stock: Callable[..., Tensor]
    plan: Callable[..., Callable[..., Tensor]]  # from a plan's options to evtc's form of `stock`
    build: Callable[..., Any]  # from a plan's options to its compiled kernels
    bare: Callable[[], Call]
    leaves: Sequence[Tensor]
    g: Tensor
    target: tuple[Tensor, ...] = ()

    def __post_init__(self) -> None:
        for leaf in self.leaves:
            leaf.requires_grad_()

    def compile(self, **options: Any) -> Any:
        with torch.enable_grad():
            return self.build(**options)

    def fused(self, **options: Any) -> Call:
        return self.bind(self.plan(**options))

    def rival(self, name: str) -> Call:
        return self.bare() if name == "bare" else self.bind(as_rival(name, self.stock))

    def work(self) -> tuple[float, Sequence[Any]]:
        x, *parameters = self.leaves
        return 6 * len(x) * sum(each.numel() for each in parameters if each.dim() == 2), [*self.leaves, self.g]

    def bind(self, forward: Callable[..., Tensor]) -> Call:
        return partial(step, forward, self.leaves, self.target, self.g)

    def compare(self, result: Any) -> tuple[Any, Any]:
        return self._sample(result), self._exact

    @functools.cached_property
    def _rows(self) -> Tensor:
        return torch.randperm(max(len(leaf) for leaf in self.leaves), device=self.g.device)[:COMPARED_ROWS]

    def _sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        shaped = [x.reshape(like.shape) for x, like in zip(results, [self.g, *self.leaves], strict=True)]
        return [x[self._rows % len(x)] if x.dim() and len(x) > COMPARED_ROWS else x for x in shaped]

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        x, *parameters = (leaf.detach().double().requires_grad_() for leaf in self.leaves)
        results, of_x, sums = [], [], [torch.zeros_like(each) for each in parameters]
        for start in range(0, len(x), ORACLE_ROWS):
            rows = slice(start, start + ORACLE_ROWS)
            part, target = x[rows].detach().requires_grad_(), [each[rows] for each in self.target]
            share = len(part) / len(x)
            g = self.g[rows].double() if self.g.dim() else self.g.double() * share
            result, *gradients = step(self.stock, [part, *parameters], target, g)
            results.append(result if result.dim() else result * share)
            of_x.append(gradients.pop(0))
            sums = [total.add_(gradient) for total, gradient in zip(sums, gradients, strict=True)]
        result = torch.cat(results) if self.g.dim() else torch.stack(results).sum()
        return self._sample([result, torch.cat(of_x), *sums])


def step(forward, leaves, target, g):
    """The result, and if it has a gradient `g`, the leaves' too."""
    if g is None:
        return [forward(*leaves, *target)]
    with torch.enable_grad():
        result = forward(*leaves, *target)
        return [result.detach(), *torch.autograd.grad(result, leaves, g)]


def bare_layers(p, *layers):
    """The three GEMMs of each layer, which is (N, K), on tensors of their own."""
    triples = [(p.random(p.m, k), p.random(n, k, scale=k**-0.5), p.random(p.m, n)) for n, k in layers]

    def call():
        for x, weight, g in triples:
            F.linear(x, weight), g @ weight, g.T @ x

    return call


def weight(p, n, k):
    return p.random(n, k, scale=k**-0.5)


def _mlp(p, fn, stock, arrange, parameters, wide):
    """`arrange(call, x, *parameters)` makes the call that `evtc.mlp` takes."""
    leaves = [p.random(p.m, p.k), *parameters]
    return Step(
        stock,
        lambda **options: partial(arrange, evtc.MLP(fn, **options)),
        lambda **options: arrange(evtc.MLP(fn, **options).compile, *leaves),
        partial(bare_layers, p, (wide * p.n, p.k), (p.k, p.n)),
        leaves,
        p.random(p.m, p.k),
    )


def gelu_mlp(p):
    def stock(x, w1, b1, w2, b2):
        return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)

    def arrange(call, x, w1, b1, w2, b2):
        return call(x, w1, w2, b1, then=partial(add_bias, bias=b2))

    return _mlp(
        p, bias_gelu, stock, arrange, [weight(p, p.n, p.k), p.random(p.n), weight(p, p.k, p.n), p.random(p.k)], 1
    )


def swiglu_mlp(p):
    def stock(x, w1, w2):
        return F.linear(swiglu(F.linear(x, w1)), w2)

    return _mlp(
        p, swiglu, stock, lambda call, *leaves: call(*leaves), [weight(p, 2 * p.n, p.k), weight(p, p.k, p.n)], 2
    )


def llama_mlp(p):
    def stock(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    def arrange(call, x, gate, up, down):
        return call(x, (gate, up), down)

    return _mlp(p, swiglu, stock, arrange, [weight(p, p.n, p.k), weight(p, p.n, p.k), weight(p, p.k, p.n)], 2)


def gelu_slope(p):
    # The weight lies as (K, N), as it does in a backward pass.
    return ColumnSums(
        functions.gelu_slope, p.random(p.m, p.k), [p.random(p.k, p.n, scale=p.k**-0.5).T], (p.random(p.m, p.n),)
    )


class ColumnSums(Forward):
    """Its results depend on every row, so no sample of rows will do."""

    def compare(self, result: Any) -> tuple[Any, Any]:
        return result, self._unfused()(*(x.double() for x in (self.x, self.weights[0], *self.args)))
