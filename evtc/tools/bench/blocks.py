"""Workloads of several products, which `evtc.fuse` takes as they are written."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

import evtc
from evtc.tools.bench import functions
from evtc.tools.bench.cases import Case, Forward, as_rival
from evtc.tools.bench.race import Call
from evtc.tools.bench.training import COMPARED_ROWS, bare_layers, weight

_HEAD, _RANK = 128, 16


class Block(Case):
    """A step of a Llama block, from one attention to the next. N is the MLP's width, and K the model's."""

    def __init__(self, p, qkv):
        head = min(_HEAD, p.k)
        gains, angles, qkv = 1 + p.random(2, p.k, scale=0.2), p.random(p.m, 1, head // 2), qkv if p.k > _HEAD else head
        self.layers = (p.k, p.k), (2 * p.n, p.k), (p.k, p.n), (qkv, p.k)
        w_o, w_in, w_down, w_qkv = (weight(p, *layer) for layer in self.layers)
        self.leaves = [
            p.random(p.m, p.k),
            p.random(p.m, p.k),
            w_o,
            gains[0].clone(),
            w_in,
            w_down,
            gains[1].clone(),
            w_qkv,
        ]
        self.problem, self.tables, self.seeds = (
            p,
            (angles.cos(), angles.sin()),
            (p.random(p.m, p.k), p.random(p.m, qkv)),
        )
        for leaf in self.leaves:
            leaf.requires_grad_()

    def compile(self, **options: Any) -> Any:
        with torch.enable_grad():
            return evtc.fuse(functions.block, **options).compile(*self.leaves, *self.tables)

    def fused(self, **options: Any) -> Call:
        return functools.partial(_step, evtc.fuse(functions.block, **options), self.leaves, self.tables, self.seeds)

    def rival(self, name: str) -> Call:
        if name == "bare":
            return bare_layers(self.problem, *self.layers)
        return functools.partial(_step, as_rival(name, functions.block), self.leaves, self.tables, self.seeds)

    def work(self) -> tuple[float, Sequence[Any]]:
        return 6 * self.problem.m * sum(n * k for n, k in self.layers), [*self.leaves, *self.seeds]

    def compare(self, result: Any) -> tuple[Any, Any]:
        return _sample(result), self._exact

    @functools.cached_property
    def _exact(self) -> list[torch.Tensor]:
        leaves = [leaf.detach().double().requires_grad_() for leaf in self.leaves]
        return _sample(_step(functions.block, leaves, *([x.double() for x in xs] for xs in (self.tables, self.seeds))))


def _step(forward, leaves, tables, seeds):
    with torch.enable_grad():
        results = forward(*leaves, *tables)
        return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, seeds)]


def _sample(results):
    return [x[:: max(len(x) // COMPARED_ROWS, 1)].clone() for x in results]


class Adapted(Forward):
    """`eager` is the whole function, with its products."""

    def compile(self, **options: Any) -> Any:
        return evtc.fuse(self.eager, **options).compile(self.x, self.weights[0], *self.args)

    def fused(self, **options: Any) -> Call:
        return self.bind(evtc.fuse(self.eager, **options))

    @functools.cached_property
    def _exact(self) -> Any:
        return self._unfused()(*(x.double() for x in (self._sample(self.x), self.weights[0], *self.args)))


def lora_linear(p):
    adapter = weight(p, _RANK, p.k), weight(p, p.n, _RANK)
    return Adapted(None, p.random(p.m, p.k), [weight(p, p.n, p.k)], adapter, functions.lora_silu)
