"""`gemm`, `linear` and `mlp`, and the plans that they are the default form of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from evtc import private
from evtc.api import meanings
from evtc.api.plan import Plan, Request
from evtc.api.report import Compiled
from evtc.api.scaled import taken_apart
from evtc.compiler.operands import autocast, check_dtype, check_product, check_scales, check_tensor
from evtc.errors import EpilogueError, OperandError, Origin
from evtc.frontend import TensorSpec
from evtc.frontend.composer import Composer, Result, check_keyword, kind
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.scaled import Scaled
from evtc.ir import build, products
from evtc.ir.node import Node

Operand = Tensor | Scaled
Weights = Operand | Sequence[Operand]


def operand_names(a: str, b: str, parts: int) -> list[str]:
    if not parts:
        raise OperandError(f"`{b}` is empty; it needs at least one tensor")
    return [a, b] if parts == 1 else [a, *(f"{b}[{i}]" for i in range(parts))]


def declare(call: Composer, names: Sequence[str], scaled: Sequence[int] = ()) -> list[Any]:
    """A node for each name, or a `Scaled` of two at the positions `scaled`."""
    every = [*names, *(f"{names[i]}_scales" for i in scaled)]
    for name, operand in zip(every, call.operands, strict=True):
        check_tensor(name, operand)
    nodes = call.declare(every)
    scales = dict(zip(scaled, nodes[len(names) :], strict=True))
    return [Scaled(x, scales[i]) if i in scales else x for i, x in enumerate(nodes[: len(names)])]


def split_scales(operands: Sequence[Any]) -> tuple[list[Node], list[Node | None]]:
    pairs = [x if type(x) is Scaled else (x, None) for x in operands]
    return [data for data, _ in pairs], [scales for _, scales in pairs]


def product(call: Composer, names: Sequence[str], operands: Sequence[Any], transposed: bool) -> Node:
    """The first operand times the others side by side. If `transposed`, each of those is (N, K)."""

    def specs(nodes: Sequence[Any]) -> list[Any]:
        return [x and TensorSpec(call.shapes[x], x.dtype) for x in nodes]

    def turned(nodes: Sequence[Any]) -> list[Any]:
        return [nodes[0], *(build.transpose(b) if transposed and b and b.rank > 1 else b for b in nodes[1:])]

    data, scales = split_scales(operands)
    check_product(names, specs(data), transposed)
    check_scales([f"`{name}`" for name in names], specs(data), specs(scales), transposed)
    a, *parts = turned(data)
    return products.multiply(a, parts, turned(scales))


@kind("gemm")
def _gemm(call: Composer, a: str, b: str, transposed: bool, *scaled: int) -> Result:
    names = operand_names(a, b, len(call.operands) - len(scaled) - 1)
    return call.apply(0, product(call, names, declare(call, names, scaled), transposed))


@kind("mlp")
def _mlp(call: Composer, split: int, *scaled: int) -> Result:
    """`split` counts `x` and the parts of `w1`."""
    inner = operand_names("x", "w1", split - 1)
    outer = operand_names("hidden", "w2", len(call.operands) - len(scaled) - split)
    nodes = declare(call, inner + outer[1:], scaled)
    if len(call.functions) > 1:
        check_keyword(*call.functions[0][:2], "then", "the second layer's function")
    first = call.apply(0, product(call, inner, nodes[:split], True))
    if not isinstance(hidden := first.pack(first.outputs), Node | Scaled):
        raise EpilogueError(
            f"the function between two layers must return one tensor, not a {type(hidden).__name__}",
            advice="For more outputs, use evtc.fuse.",
        )
    check_dtype("w2", nodes[split].dtype, products.ACCUMULATORS)
    if isinstance(hidden, Node):
        hidden = hidden if hidden.dtype == nodes[split].dtype else build.cast(hidden, nodes[split].dtype)
        call.origins[hidden] = replace(call.origins.get(hidden, Origin()), variable="hidden")
    y = product(call, outer, [hidden, *nodes[split:]], True)
    return call.apply(1, y) if len(call.functions) > 1 else replace(first, outputs=[y], labels=["output0"], pack=only)


def only(outputs: Sequence[Any]) -> Any:
    return outputs[0]


def joined(a: Any, b: Any) -> tuple[Any, ...]:
    return (a, *b) if isinstance(b, (tuple, list)) and type(b) is not Scaled else (a, b)


def _request(settings: tuple[Any, ...], a: Any, b: Any, functions: Any, out: Any) -> Request:
    """Autocast leaves a call with block scales alone."""
    operands = (a, b) if type(b) is Tensor else joined(a, b)
    for operand in operands:
        if type(operand) is Scaled:
            tensors, positions = taken_apart(operands)
            return (*settings, *positions), tensors, functions, out
    return settings, [autocast(x) for x in operands] if private.any_autocast() else operands, functions, out


class _OneProduct(Plan):
    _kind = "gemm"
    _settings: ClassVar[tuple[str, str, bool]]

    def __call__(self, a: Operand, b: Weights, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return self._planner(*_request(self._settings, a, b, ((self.fn, args, kwargs),), out))

    def compile(self, a: Operand, b: Weights, /, *args: Any, out: Any = None, **kwargs: Any) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._compile(_request(self._settings, a, b, ((self.fn, args, kwargs),), out))


class Gemm(_OneProduct):
    """`evtc.gemm` with options: `Gemm(fn)(a, b, *args)` is `fn(a @ b, *args)`."""

    _settings = "a", "b", False


class Linear(_OneProduct):
    """`evtc.linear` with options: `Linear(fn)(x, weight, *args)` is `fn(x @ weight.mT, *args)`."""

    _settings = "x", "weight", True


class MLP(Plan):
    """`evtc.mlp` with options, which hold for both layers."""

    _kind = "mlp"

    def __call__(self, x: Operand, w1: Weights, w2: Weights, /, *args: Any, then: Any = None, **kwargs: Any) -> Any:
        return self._planner(*_two_layers(x, w1, w2, (self.fn, args, kwargs), then))

    def compile(self, x: Operand, w1: Weights, w2: Weights, /, *args: Any, then: Any = None, **kwargs: Any) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._compile(_two_layers(x, w1, w2, (self.fn, args, kwargs), then))


def _two_layers(x: Any, w1: Any, w2: Any, first: Any, then: Any) -> Request:
    inner, functions = joined(x, w1), (first,) if then is None else (first, (then, (), {}))
    return _request((len(inner),), x, [*inner[1:], *joined(None, w2)[1:]], functions, None)


_default_gemm, _default_linear, _default_mlp = Gemm()._planner, Linear()._planner, MLP()._planner


def gemm(a: Operand, b: Weights, fn: Any = None, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """`fn(a @ b, *args, **kwargs)`, with `fn` fused into the GEMM. Batches and vectors are as in `torch.matmul`.

    A tuple for `b` stands for its concatenation along N, which is never made. `out` is a tensor, or a tuple with an
    entry for each tensor that `fn` returns (None has it allocated). It may be the very tensor that is passed as an
    argument of the same shape, for an update in place. Each entry's version counter is bumped.
    """
    return _default_gemm(*_request(("a", "b", False), a, b, ((fn, args, kwargs),), out))


def linear(x: Operand, weight: Weights, fn: Any = None, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """`evtc.gemm` for a weight of shape (N, K), as `torch.nn.Linear` holds it, or for a tuple of them."""
    return _default_linear(*_request(("x", "weight", True), x, weight, ((fn, args, kwargs),), out))


def mlp(x: Operand, w1: Weights, w2: Weights, fn: Any, /, *args: Any, then: Any = None, **kwargs: Any) -> Any:
    """`linear(linear(x, w1, fn, *args, **kwargs).to(w2.dtype), w2, then)`, for a `fn` that returns one tensor.

    In backward, the derivative of `fn` is the epilogue of the GEMM that gives the hidden layer's gradient, which is
    stored only with `recompute=True`, in float32. Bind the arguments of `then` with `functools.partial`.
    """
    return _default_mlp(*_two_layers(x, w1, w2, (fn, args, kwargs), then))


MEANINGS.update({gemm: meanings.gemm, linear: meanings.linear, mlp: meanings.mlp})
MEANINGS.update({_OneProduct.__call__: meanings.one_product, MLP.__call__: meanings.mlp_plan})
