"""`attention`, and the plan that it is the default form of."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from evtc.errors import OperandError
from evtc.frontend import Parsed, function_key
from evtc.passes.modifier import check_modifier
from evtc.plans.attention.attender import Attender, Inputs, Setting, with_settings
from evtc.plans.attention.operands import Heads, broadcast, check_keywords, has_rows_first
from evtc.plans.calls import Args, Kwargs, Planner
from evtc.plans.gemm import Plan
from evtc.plans.memo import Memo
from evtc.plans.operands import autocast, is_host_scalar
from evtc.plans.options import Options
from evtc.plans.report import Compiled, as_meta, describe, exportable
from evtc.plans.runner import draw_seed
from evtc.plans.training import Builder
from evtc.torch_ops.attention import EvtcAttention, attention_numbers, turn
from evtc.torch_ops.capture import is_traced, traced_call

Keywords = tuple[Any, Any, Any, Any]  # scale, is_causal, q_offset, return_lse


class _Planner(Planner):
    """Its calls' runners are `Attender`s, which build what they need when they run."""

    builds = False

    def __init__(self, options: Options) -> None:
        super().__init__(options, ("q", "k"), transposed=True)
        self._unambiguous: Memo[bool] = Memo(self.remembered)

    def operands(self, given: Sequence[Any]) -> Heads:
        return Heads()

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Attender:
        check_modifier(parsed.graph, parsed.shapes)
        attender = Attender(parsed.graph, self.options, name)
        attender.device(tensors)
        return attender

    def training(self, runner: Any, tensors: Sequence[Tensor], out: Any) -> None:
        if any(duals := runner.needs([forward_ad.unpack_dual(x).tangent is not None for x in tensors])):
            raise OperandError(f"`{runner.names[duals.index(True)]}` has a tangent: evtc has no forward-mode AD")

    def attend(self, fn: Any, given: Sequence[Any], args: Args, kwargs: Kwargs, keywords: Keywords) -> Any:
        operands = broadcast([autocast(x) for x in given])
        if not is_traced(operands[0]):
            return self._attend(fn, operands, args, kwargs, keywords)
        scale, is_causal, q_offset, return_lse = keywords
        # The op's results and gradients are contiguous, so it is given each tensor in the order that it lies in.
        turned = tuple([has_rows_first(x) for x in operands])
        named = _given((scale, is_causal, int(not _is_surely_zero(q_offset)), return_lse))
        settings = self.options.constants(), bool(is_causal), bool(return_lse), turned, named
        functions: Any = [(fn, args, kwargs), (attention_numbers, (scale, q_offset), {})]
        eager = functools.partial(self._as_the_op, fn, operands, args, kwargs, keywords)
        results = traced_call("attention", settings, turn(operands, turned), functions, None, eager)
        out, *lse = turn(results, turned[:1])
        return (out, *lse) if return_lse else out

    def _as_the_op(self, fn: Any, operands: Sequence[Any], args: Args, kwargs: Kwargs, keywords: Keywords) -> Any:
        result = self._attend(fn, operands, args, kwargs, keywords)
        return turn(result if keywords[3] else [result], [has_rows_first(operands[0])])

    def _attend(self, fn: Any, operands: Sequence[Any], args: Args, kwargs: Kwargs, keywords: Keywords) -> Any:
        attender, inputs, needs = self._bind(fn, operands, args, kwargs, keywords)
        if attender.graph.seed is not None:
            inputs = inputs._replace(seed=draw_seed(inputs.tensors[0].device))
        call = attender, inputs, needs
        results = EvtcAttention.call(call, *inputs.tensors) if needs else attender.forward(inputs, saves=False)
        return tuple(results) if inputs.setting.lse else results[0]

    def rehearse(self, fn: Any, given: Sequence[Any], args: Args, kwargs: Kwargs, keywords: Keywords) -> Compiled:
        attender, inputs, needs = self._bind(fn, broadcast([autocast(x) for x in given]), args, kwargs, keywords)
        has_gpu = self.options.machine(inputs.tensors[0].device, running=False) is not None
        has_kernels = has_gpu and not attender.has_float64
        tensors = [x.detach() if is_host_scalar(x) else as_meta(x) for x in inputs.tensors]
        seed = torch.empty(2, dtype=torch.int64, device="meta") if attender.graph.seed else None
        inputs, builder = inputs._replace(tensors=tensors, seed=seed), Builder() if has_kernels else None
        outputs = attender.forward(inputs, bool(needs), builder)
        results, saved = outputs[: 1 + inputs.setting.lse], outputs[1 + inputs.setting.lse :]
        sides = zip(attender.names[:3], tensors, strict=False), zip(("out", "lse"), results, strict=False)
        title = f"{attender.name}: " + " -> ".join(", ".join(describe(*each) for each in side) for side in sides)
        if builder is None:
            reason = "float64 runs" if has_gpu else "CPU tensors run"
            return Compiled(title, [], [f"no kernel: {reason} in the interpreter"])
        compiled, builder = Compiled(title, builder.kernels, builder.report), Builder()
        if not needs:
            return compiled
        attender.backward(inputs, (results[0], *saved), results, needs, builder)
        return compiled.with_backward(["its inputs", "out", *map(describe, ("statistics", "residual"), saved)], builder)

    def _bind(
        self, fn: Any, operands: Sequence[Any], args: Args, kwargs: Kwargs, keywords: Keywords
    ) -> tuple[Attender, Inputs, tuple[bool, ...]]:
        """With which tensors get a gradient, or nothing if none does."""
        if (key := (function_key(fn), len(args), bool(kwargs), _given(keywords))) not in self._unambiguous:
            check_keywords(fn, args, kwargs, key[3])
            self._unambiguous.store(key, True)
        call, tensors, given = self.plan(fn, operands[0], operands[1:], args, kwargs, None)
        attender, (scale, is_causal, q_offset, return_lse) = call.runner, keywords
        assert isinstance(attender, Attender)
        scale = None if scale is None else _number("scale", scale, float)
        values = with_settings(given, scale, _number("q_offset", q_offset, int), tensors[0])
        setting = Setting(bool(is_causal), bool(return_lse), [has_rows_first(x) for x in tensors[:3]])
        asks = [x.requires_grad for x in tensors] if torch.is_grad_enabled() else []
        needs = attender.needs(asks) if any(asks) else ()
        return attender, Inputs(tensors, values, None, setting), needs if any(needs) else ()


def _given(keywords: Keywords) -> tuple[str, ...]:
    """The names of those that are not left at their defaults."""
    scale, is_causal, q_offset, return_lse = keywords
    is_offset = type(q_offset) is not int or q_offset != 0
    flags = ("scale", scale is not None), ("is_causal", is_causal), ("q_offset", is_offset), ("return_lse", return_lse)
    return tuple([name for name, is_given in flags if is_given])


def _is_surely_zero(value: Any) -> bool:
    """Comparing a symbol with 0 would tie a traced program to the answer."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import, and loaded by now

    return type(value) is int and statically_known_true(value == 0)


def _number(name: str, value: Any, kind: type) -> Any:
    if type(value) is kind:
        return value
    if isinstance(value, Tensor):
        value = value.item() if is_host_scalar(value) and not value.requires_grad else value
    elif getattr(value, "ndim", None) == 0:  # torch.compile turns NumPy's numbers into arrays
        value = value.item()
    if not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise OperandError(
            f"`{name}` must be a Python {kind.__name__}, not {type(value).__name__}",
            advice="Pass a tensor to the score modifier, and use it there.",
        )
    return kind(value)


class Attention(Plan):
    """`evtc.attention` with options. Its backward always computes the scores again, whatever `recompute` is."""

    def _prepare(self) -> None:
        if self.options.config is not None:
            from evtc.plans.attention import kernels

            kernels.check_config(self.options.config)
        self._planner = _Planner(self.options)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        /,
        *args: Any,
        scale: float | None = None,
        is_causal: bool = False,
        q_offset: int = 0,
        return_lse: bool = False,
        **kwargs: Any,
    ) -> Any:
        return self._planner.attend(self.fn, (q, k, v), args, kwargs, (scale, is_causal, q_offset, return_lse))

    @exportable
    def compile(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        /,
        *args: Any,
        scale: float | None = None,
        is_causal: bool = False,
        q_offset: int = 0,
        return_lse: bool = False,
        **kwargs: Any,
    ) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._planner.rehearse(self.fn, (q, k, v), args, kwargs, (scale, is_causal, q_offset, return_lse))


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
    return _default.attend(score_mod, (q, k, v), args, kwargs, (scale, is_causal, q_offset, return_lse))
