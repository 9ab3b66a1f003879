"""`attention`, and the plan that it is the default form of."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.api import meanings
from evtc.api.gemm import declare
from evtc.api.plan import Plan, Request
from evtc.api.report import Compiled
from evtc.compiler.operands import autocast, is_host_scalar
from evtc.frontend import TensorSpec, parameter_names
from evtc.frontend.builtins import HANDLERS
from evtc.frontend.composer import Composer, Result, function_name, kind
from evtc.ir.symbols import SYMBOLS
from evtc.lowering.modifier import check_modifier
from evtc.operators.attention import inlined
from evtc.operators.attention.operands import broadcast, check_keywords, check_offset, not_a_number, turned_node
from evtc.operators.attention.operator import attend
from evtc.operators.attention.steps import Setting


@kind("attention")
def _attention(call: Composer, is_causal: bool, return_lse: bool, has_offset: bool, *rows_first: bool) -> Result:
    """An operand whose rows lie first comes with that axis first, and the output goes as `q` came."""
    (fn, _, _), (_, (scale, _), _) = call.functions
    check_keywords(call.functions[0], parameter_names(fn), (scale is not None, is_causal, has_offset, return_lse))
    operands, scores = broadcast([*map(turned_node, declare(call, "qkv"), rows_first)], call.shapes)
    parsed, inputs = call.read(0, scores)
    check_modifier(parsed.graph, parsed.shapes)
    own = {node.attrs[0]: number for node, number in call.read(1, TensorSpec((), torch.float32))[1].items()}
    setting, seed = Setting(function_name(fn), is_causal, return_lse, rows_first), {parsed.graph.seed: call.seed}
    out, *lse = attend(operands, parsed.graph, parsed.shapes, inputs | seed, own.get("scale"), own["q_offset"], setting)
    return Result([turned_node(out, rows_first[0]), *lse], ("out", "lse")[: 1 + return_lse], tuple)


def _request(
    operands: Sequence[Any],
    fn: Any,
    /,
    *args: Any,
    scale: Any = None,
    is_causal: Any = False,
    q_offset: Any = 0,
    return_lse: Any = False,
    **kwargs: Any,
) -> Request:
    """A call's results and gradients are contiguous, so it is given each tensor in the order that it lies in."""
    if private.any_autocast():
        operands = [autocast(x) for x in operands]
    rows_first = [_has_rows_first(x) for x in operands]
    if any(rows_first):
        operands = [x.transpose(-3, -2) if first else x for x, first in zip(operands, rows_first, strict=True)]
    own = None if scale is None else _number("scale", scale, float), _number("q_offset", q_offset, int)
    settings = bool(is_causal), bool(return_lse), not _is_surely_zero(own[1]), *rows_first
    return settings, operands, ((fn, args, kwargs), (meanings.attention_numbers, own, {})), None


def _results(request: Request, results: Sequence[Tensor]) -> Any:
    _, return_lse, _, rows_first, _, _ = request[0]
    out = results[0].transpose(-3, -2) if rows_first else results[0]
    return (out, results[1]) if return_lse else out


def _has_rows_first(x: Any) -> bool:
    """Whether it lies in memory as (..., length, heads, head size)."""
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    if is_dense and x.dim() > 2 and 0 < x.stride(-3) < x.stride(-2):  # noqa: SIM103
        return True  # only a branch makes Dynamo settle a comparison of symbols
    return False


def _is_surely_zero(value: Any) -> bool:
    """Comparing a symbol with 0 would tie a traced program to the answer."""
    if not torch.compiler.is_dynamo_compiling():
        return type(value) is int and value == 0
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import, and loaded by now

    return statically_known_true(value == 0)


def _number(name: str, value: Any, kind: type) -> Any:
    if type(value) is kind:
        return value
    if isinstance(value, Tensor):
        value = value.item() if is_host_scalar(value) and not value.requires_grad else value
    elif getattr(value, "ndim", None) == 0:  # torch.compile turns NumPy's numbers into arrays
        value = value.item()
    if not isinstance(value, (numbers.Integral, torch.SymInt) if kind is int else (numbers.Real, *SYMBOLS)):
        raise not_a_number(name, kind, type(value))
    return value if isinstance(value, SYMBOLS) else kind(value)


class Attention(Plan):
    """`evtc.attention` with options. Its backward always computes the scores again, whatever `recompute` is."""

    _kind = "attention"

    def _check_config(self, config: Any) -> None:
        from evtc.operators.attention import kernels

        kernels.check_config(config)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """It takes the keywords of `evtc.attention`."""
        request = _request((q, k, v), self.fn, *args, **kwargs)
        return _results(request, self._planner(*request))

    def compile(self, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        check_offset(_number("q_offset", kwargs.get("q_offset", 0), int))
        return self._compile(_request((q, k, v), self.fn, *args, **kwargs))


_default = Attention()._planner


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any = None,
    /,
    *args: Any,
    scale: float | None = None,
    is_causal: bool = False,
    q_offset: int = 0,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`softmax(score_mod(q @ k.mT * scale, *args, **kwargs)) @ v`, without the scores in memory.

    Each tensor is `(..., heads, length, head size)`, and `k` and `v` may each have fewer heads than `q`. `q_offset` is
    added to the row index, for `is_causal` and for `evtc.rows`. A fully masked row gives 0. With `return_lse`, the
    result is the output and each row's logsumexp.
    """
    request = _request(
        (q, k, v),
        score_mod,
        *args,
        scale=scale,
        is_causal=is_causal,
        q_offset=q_offset,
        return_lse=return_lse,
        **kwargs,
    )
    return _results(request, _default(*request))


HANDLERS.update({id(attention): inlined.attention, id(Attention.__call__): inlined.attention_plan})
