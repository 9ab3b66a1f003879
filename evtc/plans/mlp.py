"""Two linear layers, in whose backward the first one's function is the epilogue of the second one's GEMM."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import EpilogueError, OperandError
from evtc.frontend import Parsed, TensorSpec, parameter_names
from evtc.ir import build
from evtc.ir.node import Node
from evtc.plans.calls import Args, Call, Kwargs, Planner, as_parts
from evtc.plans.gemm import Plan, Weights
from evtc.plans.operands import ACCUMULATORS, autocast, check_dtype
from evtc.plans.options import Options
from evtc.plans.report import Compiled, Rehearsal, exportable
from evtc.plans.training import Builder, Training, two_layer_backward
from evtc.torch_ops.autograd import EvtcMLP
from evtc.torch_ops.capture import is_traced, traced_call


class FirstLayer(Planner):
    """`linear(x, w1, fn, ...).to(dtype)`. `has_then` says whether the call gave `then=`."""

    def __init__(self, options: Options, dtype: torch.dtype, has_then: bool) -> None:
        super().__init__(options, ("x", "w1"), transposed=True)
        self.dtype, self.has_then = dtype, has_then

    def parse(self, fn: Any, accumulator: TensorSpec, device: torch.device, args: Args, kwargs: Kwargs) -> Parsed:
        if self.has_then:
            check_then(fn, args)
        return with_hidden(super().parse(fn, accumulator, device, args, kwargs), self.dtype)


def check_then(fn: Any, args: Args) -> None:
    if "then" in parameter_names(fn)[len(args) :]:
        raise OperandError(
            "`then=` is ambiguous: it names the second layer's function, but the first has a parameter `then` too",
            advice="Pass the function's own `then` by position.",
        )


def with_hidden(parsed: Parsed, dtype: torch.dtype) -> Parsed:
    """The first layer's function, with its one result cast to `dtype`."""
    hidden = parsed.pack(parsed.graph.outputs)
    if not isinstance(hidden, Node):
        raise EpilogueError(
            f"the function between two layers must return one tensor, not a {type(hidden).__name__}",
            advice="For more outputs, call evtc.linear for each layer.",
        )
    check_dtype("w2", dtype, ACCUMULATORS)
    outputs = (hidden if hidden.dtype == dtype else build.cast(hidden, dtype),)
    return replace(parsed, graph=replace(parsed.graph, outputs=outputs, output_names=("hidden",)))


class TwoLayers:
    """Runs `linear(linear(x, w1, fn, ...).to(w2.dtype), w2, then)` under one set of options."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.second = Planner(options, ("hidden", "w2"), transposed=True)
        self._first: dict[tuple[torch.dtype, bool], FirstLayer] = {}

    def first(self, w2: Any, then: Any) -> FirstLayer:
        weight = w2[0] if isinstance(w2, (tuple, list)) and w2 else w2
        if not isinstance(weight, Tensor):
            raise OperandError(f"`w2` must be a tensor or a tuple of tensors, not {weight!r:.40}")
        key = weight.dtype, then is not None
        return self._first.get(key) or self._first.setdefault(key, FirstLayer(self.options, *key))

    def run(self, fn: Any, x: Any, w1: Any, w2: Any, args: Args, kwargs: Kwargs, then: Any) -> Any:
        if is_traced(x):
            operands, split = [autocast(each) for each in (x, *as_parts(w1), *as_parts(w2))], 1 + len(as_parts(w1))
            settings, functions = (self.options.constants(), split), [(fn, args, kwargs), (then, (), {})]
            eager = functools.partial(
                self._run, fn, operands[0], operands[1:split], operands[split:], args, kwargs, then
            )
            return traced_call("mlp", settings, operands, functions, None, eager)
        return self._run(fn, x, w1, w2, args, kwargs, then)

    def _run(self, fn: Any, x: Any, w1: Any, w2: Any, args: Args, kwargs: Kwargs, then: Any) -> Any:
        w2 = _autocast(w2)
        first, tensors, numbers = self.first(w2, then).plan(fn, x, w1, args, kwargs, None)
        if first.training is None or not fuses(first.training, w2):
            return self.second.run(then, first.run(tensors, numbers), w2, (), {}, None)
        (hidden,), saved = first.training.forward(tensors, numbers, None, first.executable)
        second, more, more_numbers = self.second.plan(then, hidden.requires_grad_(), w2, (), {}, None)
        hidden.requires_grad_(False)  # it was only for the plan: autograd never sees this tensor
        if second.training is None:
            return second.run(more, more_numbers)
        layers = (first.training, saved, numbers), (second.training, second.executable, more, more_numbers)
        return second.pack(EvtcMLP.call(layers, *tensors, *more[1:]))

    def compile(self, fn: Any, x: Any, w1: Any, w2: Any, args: Args, kwargs: Kwargs, then: Any) -> Compiled:
        w2 = _autocast(w2)
        first, tensors, before = self.first(w2, then).build(fn, x, w1, args, kwargs, None)
        assert first.executable is not None
        result = first.executable.outputs[0]
        hidden = torch.empty(result.shape, dtype=result.dtype, device=tensors[0].device)
        hidden.requires_grad_(first.training is not None)
        second, more, after = self.second.build(then, hidden, w2, (), {}, None)
        compiled = Compiled(
            f"{before.title}; {after.title}", [*before.kernels, *after.kernels], [*before.choices, *after.choices]
        )
        layers = [layer for layer in (_rehearsed(first, tensors), _rehearsed(second, more)) if layer]
        if second.training is None:
            return compiled
        builder, last = Builder(), layers[-1]
        if last.has_kernels and first.training and fuses(first.training, w2):
            two_layer_backward(
                (first.training, layers[0].saved, {}), (last.training, last.saved, {}), last.outputs, builder
            )
        elif last.has_kernels:
            for layer in reversed(layers):
                layer.training.backward(layer.saved, {}, layer.outputs, launch=builder)
        return compiled.with_backward([name for layer in layers for name in layer.described], builder)


def fuses(first: Training, w2: Any) -> bool:
    """A kernel has one product, of two matrices."""
    return not first.recomputes and isinstance(w2, Tensor) and w2.dim() == 2 and w2.element_size() > 1


def _autocast(w2: Any) -> Any:
    if isinstance(w2, (tuple, list)):
        return autocast(w2[0]) if len(w2) == 1 else tuple(map(autocast, w2))
    return autocast(w2) if private.any_autocast() else w2


def _rehearsed(call: Call, tensors: Sequence[Tensor]) -> Rehearsal | None:
    return Rehearsal(call.training, tensors, call.executable) if call.training and call.executable else None


class MLP(Plan):
    """`evtc.mlp` with options, which hold for both layers."""

    def _prepare(self) -> None:
        self._layers = TwoLayers(self.options)

    def __call__(self, x: Tensor, w1: Weights, w2: Weights, /, *args: Any, then: Any = None, **kwargs: Any) -> Any:
        return self._layers.run(self.fn, x, w1, w2, args, kwargs, then)

    @exportable
    def compile(self, x: Tensor, w1: Weights, w2: Weights, /, *args: Any, then: Any = None, **kwargs: Any) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._layers.compile(self.fn, x, w1, w2, args, kwargs, then)


_mlp = MLP()._layers


def mlp(x: Tensor, w1: Weights, w2: Weights, fn: Any, /, *args: Any, then: Any = None, **kwargs: Any) -> Any:
    """`linear(linear(x, w1, fn, *args, **kwargs).to(w2.dtype), w2, then)`, for a `fn` that returns one tensor.

    In backward, the derivative of `fn` is the epilogue of the GEMM that gives the hidden layer's gradient, which is
    never stored. Bind the arguments of `then` with `functools.partial`.
    """
    return _mlp.run(fn, x, w1, w2, args, kwargs, then)
