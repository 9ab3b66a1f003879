"""A workload's tensors, and each way to run it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

import evtc
from evtc.bench.oracle import assert_accurate, exact
from evtc.bench.race import Call

SAMPLE_ROWS = 256


class Case(Protocol):
    def compile(self, config: Any, arch: str | None = None) -> Any:
        """Build evtc's kernels without running them, as `plan.compile` does."""

    def fused(self, config: Any) -> Call:
        """evtc's call, once its result has been checked."""

    def rival(self, name: str) -> Call:
        """The call of "bare", "eager" or "compile"."""


@dataclass
class Forward:
    """`fn(x @ weight.T, *args)`, where each row of a result depends on that row alone of `x` and of 2-D arguments."""

    fn: Callable[..., Any] | None
    x: Tensor
    weights: list[Tensor]  # calls take turns among several, so that none finds its weight in L2
    args: tuple[Any, ...] = ()
    eager: Callable[..., Any] | None = None  # of `x, weight, *args`, where PyTorch has a better way than the plain one
    bare: Callable[..., Any] = lambda x, weight, *args: F.linear(x, weight)
    verify: Callable[..., None] | None = None  # of a sample's `got, x, weight, *args`, where `fn` is random

    def compile(self, config: Any, arch: str | None = None) -> Any:
        return evtc.Linear(self.fn, arch=arch, config=config).compile(self.x, self.weights[0], *self.args)

    def fused(self, config: Any) -> Call:
        plan = evtc.Linear(self.fn, config=config)
        self._check(plan(self.x, self.weights[0], *self.args))
        return self._bind(plan)

    def rival(self, name: str) -> Call:
        if name == "compile":
            torch.compiler.reset()  # every case compiles the same code object, and Dynamo limits its variants
            return self._bind(torch.compile(self._unfused(), dynamic=False))
        return self._bind(self.bare if name == "bare" else self._unfused())

    def _unfused(self) -> Callable[..., Any]:
        fn = self.fn or (lambda accum: accum)
        return self.eager or (lambda x, weight, *args: fn(F.linear(x, weight), *args))

    def _bind(self, call: Callable[..., Any]) -> Call:
        weights = itertools.cycle(self.weights)
        return lambda: call(self.x, next(weights), *self.args)

    def _check(self, result: Any) -> None:
        m, weight = len(self.x), self.weights[0]
        rows = torch.cat([torch.randperm(m)[:SAMPLE_ROWS], torch.tensor([0, m - 1])]).to(self.x.device)

        def sample(t: Tensor) -> Tensor:
            return t.view(torch.uint8)[rows].view(t.dtype) if t.dtype.itemsize == 1 else t[rows]  # fp8 has no indexing

        got, x = tree_map_only(Tensor, sample, (result, self.x))
        args = tree_map_only(Tensor, lambda t: sample(t) if t.dim() > 1 and len(t) == m else t, self.args)
        if self.verify:
            self.verify(got, x, weight, *args)
        else:
            eager = tree_map_only(Tensor, sample, self._unfused()(self.x, weight, *self.args))
            assert_accurate(got, exact(self.fn, x, weight.T, *args), eager)
