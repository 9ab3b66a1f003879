"""A workload's tensors, and each way to run it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

import evtc
from evtc.tools.bench.oracle import exact
from evtc.tools.bench.race import Call

SAMPLE_ROWS = 256
_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}  # the race has its own graphs


class Case:
    """`options` are a plan's. Every call but bare's returns the same results."""

    is_random = False  # then each result has its own truth, and eager's is no yardstick for another's
    period = 1  # calls take turns among this many sets of tensors

    def compile(self, **options: Any) -> Any:
        """Build evtc's kernels without running them, as `plan.compile` does. None where there is no plan."""

    def fused(self, **options: Any) -> Call:
        """evtc's call."""
        raise NotImplementedError

    def rival(self, name: str) -> Call:
        """The call of "bare", "eager", "compile" or "max-autotune"."""
        raise NotImplementedError

    def compare(self, result: Any) -> tuple[Any, Any]:
        """The first result of a call, or a sample of it that is the same each time; and its value in float64."""
        raise NotImplementedError

    def work(self) -> tuple[float, Sequence[Any]]:
        """The FLOPs of bare's GEMMs, and the tensors that a call must read, an operand first."""
        raise NotImplementedError


def as_rival(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """`stock` itself for "eager", and else what torch.compile makes of it."""
    if name not in _MODES:
        return stock
    # Dynamo keeps its variants on the code object, which many cases share, and limits their number.
    code = stock.__code__.replace()
    own = FunctionType(code, stock.__globals__, stock.__name__, stock.__defaults__, stock.__closure__)
    return torch.compile(own, dynamic=False, mode=_MODES[name])


@dataclass
class Forward(Case):
    """`fn(x @ weight.T, *args)`, where each row of a result depends on that row alone of `x` and of 2-D arguments."""

    fn: Callable[..., Any] | None
    x: Tensor
    weights: list[Tensor]  # calls take turns among several, so that none finds its weight in L2
    args: tuple[Any, ...] = ()
    eager: Callable[..., Any] | None = None  # of `x, weight, *args`, where PyTorch has a better way than the plain one
    bare: Callable[..., Any] = lambda x, weight, *args: F.linear(x, weight)
    truth: Callable[..., Any] | None = None  # of a sample's `got, x, weight, *args`, where `fn` is random

    def __post_init__(self) -> None:
        self.is_random, self.period = self.truth is not None, len(self.weights)

    def compile(self, **options: Any) -> Any:
        return evtc.Linear(self.fn, **options).compile(self.x, self.weights[0], *self.args)

    def fused(self, **options: Any) -> Call:
        return self.bind(evtc.Linear(self.fn, **options))

    def rival(self, name: str) -> Call:
        return self.bind(self.bare if name == "bare" else as_rival(name, self._unfused()))

    def work(self) -> tuple[float, Sequence[Any]]:
        return 2 * len(self.x) * self.weights[0].numel(), [self.x, self.weights[0], *self.args]

    def bind(self, call: Callable[..., Any], weights: Sequence[Tensor] = ()) -> Call:
        turns = itertools.cycle(weights or self.weights)
        return lambda: call(self.x, next(turns), *self.args)

    def _unfused(self) -> Callable[..., Any]:
        fn = self.fn or (lambda accum: accum)
        return self.eager or (lambda x, weight, *args: fn(F.linear(x, weight), *args))

    def compare(self, result: Any) -> tuple[Any, Any]:
        got = tree_map_only(Tensor, self._sample, result)
        return got, self.truth(got, *self._sampled_inputs) if self.truth else self._exact

    @functools.cached_property
    def _rows(self) -> Tensor:
        m = len(self.x)
        return torch.cat([torch.randperm(m)[:SAMPLE_ROWS], torch.tensor([0, m - 1])]).to(self.x.device)

    def _sample(self, t: Tensor) -> Tensor:
        rows = self._rows
        return t.view(torch.uint8)[rows].view(t.dtype) if t.dtype.itemsize == 1 else t[rows]  # fp8 has no indexing

    @property
    def _sampled_inputs(self) -> tuple[Any, ...]:
        args = tree_map_only(
            Tensor, lambda t: self._sample(t) if t.dim() > 1 and len(t) == len(self.x) else t, self.args
        )
        return self._sample(self.x), self.weights[0], *args

    @functools.cached_property
    def _exact(self) -> Any:
        x, weight, *args = self._sampled_inputs
        return exact(self.fn, x, weight.T, *args)
