"""Attention's autograd function, and its routine for traced programs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.ir.node import held
from evtc.passes.modifier import check_modifier
from evtc.plans.attention.attender import Attender, Setting, with_settings
from evtc.plans.attention.attender import Inputs as Given
from evtc.plans.attention.operands import Heads, check_keywords, padded_width
from evtc.torch_ops.autograd import ShellFunction, plain_gradients, record, take_saved
from evtc.torch_ops.layers import Layer, bind_layer, options_of
from evtc.torch_ops.routine import Bind, Gradients, Inputs, Recipe, Routine


class EvtcAttention(ShellFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Attender, Given, Sequence[bool]], *tensors: Tensor) -> tuple[Tensor, ...]:
        attender, given, needs = call
        *results, statistics, residual = attender.forward(given, saves=True)
        ctx.call = attender, given.numbers, given.setting, needs
        constant = [1] if given.setting.lse and not _reaches_lse(needs) else []
        return record(ctx, results, [*tensors, given.seed, results[0], statistics, residual], constant)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given, (attender, numbers, setting, needs) = plain_gradients(gradients), ctx.call
        *tensors, seed, out, statistics, residual = take_saved(ctx)
        needs = [a and b for a, b in zip(needs, _reached(len(needs), given[0] is not None), strict=True)]
        if all(g is None for g in given):
            return (None,) * (1 + len(needs))
        inputs = Given(tensors, numbers, seed, setting)
        return None, *attender.backward(inputs, (out, statistics, residual), given, needs)


def _reaches_lse(needs: Sequence[bool]) -> bool:
    return any([*needs[:2], *needs[3:]])


def _reached(count: int, by_output: bool) -> list[bool]:
    """The logsumexp alone gives v no gradient."""
    return [by_output or position != 2 for position in range(count)]


def attention_numbers(scores: Tensor, scale: float | None, q_offset: int) -> Tensor:
    """Bound beside the score modifier, so that attention's own numbers stay run-time ones."""
    return scores


def turn(tensors: Sequence[Any], turned: Sequence[bool]) -> list[Any]:
    """Swaps the heads and the rows of some of the first few."""
    flags = [*turned, *[False] * len(tensors)]
    return [x.transpose(-3, -2) if flag and x is not None else x for x, flag in zip(tensors, flags, strict=False)]


class _Modifier(Layer):
    runner: Attender

    def new_runner(self, body: dict[str, Any]) -> Attender:
        plain = super().new_runner(body)
        return Attender(plain.graph, plain.options, plain.name)


class AttentionRoutine(Routine, kind="attention"):
    """Its tensors are q, k, v and the modifier's. Those whose rows lie first come and go with that axis first."""

    def __init__(self, body: Any) -> None:
        self.modifier, self.setting = _Modifier(body["modifier"]), Setting(*body["setting"])
        self.results, self.seeds, self.turned = 1 + self.setting.lse, self.modifier.seeds, self.setting.rows_first

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        (options, *setting, keywords), (fn, args, kwargs) = settings, functions[0]
        check_keywords(fn, args, kwargs, keywords)
        parsed = bind_layer(bind, 0, Heads(), turn(operands, setting[2]), operands[0].device).parsed
        check_modifier(parsed.graph, parsed.shapes)
        own = bind(1, TensorSpec((), torch.float32), operands[0].device).parsed
        kinds = {node.attrs[0]: node.dtype for node in own.graph.inputs if node.is_host}
        if kinds.get("q_offset") is not int or ("scale" in keywords and "scale" not in kinds):
            raise OperandError("in a traced program, `scale` must be a Python float and `q_offset` a Python int")
        return {"modifier": Layer.describe(parsed, fn, Heads(), options_of(options)), "setting": setting}

    @staticmethod
    def pack(packs: Any, outputs: Sequence[Any]) -> Any:
        return list(outputs)

    def check(self, tensors: Sequence[Tensor]) -> None:
        self.modifier.check(turn(tensors, self.turned))

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        q, _, v = turn(tensors[:3], self.turned)
        out, dtype = TensorSpec((*tensors[0].shape[:-1], v.shape[-1]), q.dtype), held(q.dtype)
        rows = q.shape[:-1]
        saved = [TensorSpec((2, *rows), dtype), TensorSpec((*rows, padded_width(v.shape[-1])), q.dtype)]
        return [out, *[TensorSpec(rows, dtype)] * self.setting.lse, *(saved if details else [])]

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        needs, count = self.modifier.runner.needs(requires_grad), len(examples)
        active = range(self.results if _reaches_lse(needs) else 1)
        saved = [*range(count + 1), count + self.results, count + self.results + 1]
        return Recipe(needs, saved, [*active], needs) if any(needs) else None

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        return turn(self.modifier.runner.forward(self._given(inputs), bool(details)), self.turned[:1])

    def reached(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> Sequence[bool]:
        return _reached(len(examples), 0 in given)

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        saved, gradients = turn([outputs[0], *outputs[-2:]], self.turned[:1]), turn(gradients, self.turned[:1])
        return turn(self.modifier.runner.backward(self._given(inputs), saved, gradients, details), self.turned)

    def _given(self, inputs: Inputs) -> Given:
        tensors, (numbers, own) = turn(inputs.tensors, self.turned), inputs.numbers
        numbers = with_settings(numbers, own.get("scale"), own["q_offset"], tensors[0])
        return Given(tensors, numbers, next(iter(inputs.seeds), None), self.setting)
