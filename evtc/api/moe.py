"""`moe`, and the plan that it is the default form of."""

import functools
from typing import Any

import torch
from torch import Tensor

from evtc.api import meanings
from evtc.api.gemm import Operand, Weights, declare, joined, only
from evtc.api.plan import Plan, Request
from evtc.api.report import Compiled
from evtc.api.scaled import taken_apart
from evtc.compiler.operands import autocast
from evtc.frontend.composer import Composer, Function, Result, check_keyword, kind
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.spec import GroupSpec
from evtc.ir.labels import dtype_label
from evtc.operators.ragged.experts import Epilogue, mixture, operand_names


@kind("moe")
def _moe(call: Composer, dtype: str, *scaled: int) -> Result:
    """`dtype` names that of `x`, before any autocast."""
    operands = declare(call, operand_names(len(call.operands) - len(scaled) - 4), scaled)
    if call.functions[1][0] is not None:
        check_keyword(*call.functions[0][:2], "then", "the second layer's function")

    def layer(index: int, accumulator: GroupSpec) -> Epilogue:
        parsed, inputs = call.read(index, accumulator)
        graph = parsed.graph
        return Epilogue(graph, parsed.shapes, {**inputs, graph.seed: call.seed}, parsed.pack(graph.outputs))

    layers = (functools.partial(layer, index) for index in range(2))
    return Result([mixture(operands, getattr(torch, dtype), call.shapes, *layers)], ["output0"], only)


def _request(x: Any, w1: Any, w2: Any, experts: Any, weights: Any, first: Function, then: Any) -> Request:
    multiplied = *joined(x, w1), w2
    dtype = dtype_label(x.dtype) if isinstance(x, Tensor) else "float32"
    operands, scaled = taken_apart([*[autocast(each) for each in multiplied], experts, weights])
    return (dtype, *scaled), operands, (first, (then, (), {})), None


class MoE(Plan):
    """`evtc.moe` with options, which hold for both layers."""

    _kind = "moe"

    def __call__(
        self,
        x: Operand,
        w1: Weights,
        w2: Operand,
        experts: Tensor,
        weights: Tensor,
        /,
        *args: Any,
        then: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        return self._planner(*_request(x, w1, w2, experts, weights, (self.fn, args, kwargs), then))

    def compile(
        self,
        x: Operand,
        w1: Weights,
        w2: Operand,
        experts: Tensor,
        weights: Tensor,
        /,
        *args: Any,
        then: Any = None,
        **kwargs: Any,
    ) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._compile(_request(x, w1, w2, experts, weights, (self.fn, args, kwargs), then))


_default = MoE()._planner


def moe(
    x: Operand,
    w1: Weights,
    w2: Operand,
    experts: Tensor,
    weights: Tensor,
    fn: Any,
    /,
    *args: Any,
    then: Any = None,
    **kwargs: Any,
) -> Tensor:
    """A mixture of experts. Expert e computes `evtc.mlp(rows, w1[e], w2[e], fn, *args, then=then, **kwargs)`.

    Its rows are those of `x (T, K)` that `experts (T, k)` sends it, in their order. Each token gets the sum of its
    results, times `weights (T, k)`, in `x`'s dtype. `w1` and `w2` are (E, N, K), and `w1` may be a tuple. The index E
    adds nothing, and gives its weight a gradient of 0. The routing is saved as three int32 a choice and one an expert.
    `evtc.per_group` marks an argument with an entry for each expert, and `evtc.per_row` one with a row for each token.
    With `x`, `w1`, `w2` and `fn`'s result all from `evtc.scaled`, the result is float32, or what `then` gives.
    """
    return _default(*_request(x, w1, w2, experts, weights, (fn, args, kwargs), then))


MEANINGS.update({moe: meanings.moe, MoE.__call__: meanings.moe_plan})
