"""Attention's forward and backward as plain functions of tensors, which know nothing of autograd."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtc import sweep_interpreter
from evtc.errors import OperandError
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, held
from evtc.ir.stage import Buffer
from evtc.ir.sweep import MAX_LENGTH, UNMASKED, Sweep
from evtc.ir.terms import Term
from evtc.passes.modifier import ROW_OFFSET, SCALE, Modifier, lower_modifier, place
from evtc.passes.sweeps import DELTA, Sweeper
from evtc.plans.attention.arguments import ArgumentGradients
from evtc.plans.attention.operands import Heads, as_loadable, empty_heads, padded_width
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import as_buffer, is_host_scalar
from evtc.plans.options import Options
from evtc.plans.runner import Runner
from evtc.plans.training import Builder, needed_gradients

Numbers = Mapping[str, Any]
Launch = Callable[[Sequence[Tensor], Numbers], None]
_LAYOUTS = 512  # kept for each modifier
_WIDEST_SUMS = 256  # the head sizes of dk and dv together, for both to stay in registers
_ENOUGH_TILES = 256  # to fill a GPU


class Setting(NamedTuple):
    causal: bool
    lse: bool
    rows_first: Sequence[bool]  # of q, k and v, for their gradients; the output follows q


class Inputs(NamedTuple):
    tensors: Sequence[Tensor]  # q, k, v, then the modifier's
    numbers: Numbers  # from `with_settings`
    seed: Tensor | None
    setting: Setting


def with_settings(numbers: Numbers, scale: float | None, q_offset: int, q: Tensor) -> Numbers:
    """The modifier's numbers, and attention's own."""
    if abs(q_offset) > MAX_LENGTH:
        raise OperandError(f"`q_offset` must be within {MAX_LENGTH} of 0, not {q_offset}")
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    return {**numbers, SCALE.attrs[0]: scale, ROW_OFFSET.attrs[0]: q_offset}


class Attender(Runner):
    """A score modifier's graph. With a `builder`, its methods take meta tensors, and only build their kernels."""

    def __init__(self, graph: Graph, options: Options, name: str) -> None:
        super().__init__(graph, Heads(), options, name)
        assert graph.accumulator is not None
        self.has_float64 |= graph.accumulator.dtype == torch.float64  # even if the modifier ignores the scores
        self.launches: Memo[Launch] = Memo(_LAYOUTS)
        self._modifiers: Memo[Modifier] = Memo(_LAYOUTS)
        self._needs: dict[tuple[bool, ...], tuple[bool, ...]] = {}

    def needs(self, requires_grad: Sequence[bool]) -> tuple[bool, ...]:
        """Which of the call's tensors get a gradient."""
        key = tuple(requires_grad)
        if key not in self._needs:
            q, k, _, *arguments = needed_gradients(self, [*key[:2], False, *key[3:]])
            self._needs[key] = q, k, key[2], *arguments
        return self._needs[key]

    def modifier(self, tensors: Sequence[Tensor]) -> Modifier:
        q, k, _, *arguments = tensors
        key = (1, 1, *q.shape[:-1], k.shape[-2])[-max(q.dim(), 4) :], *(tuple(x.shape) for x in arguments)
        if (modifier := self._modifiers.get(key)) is None:
            seed = [self.graph.seed] if self.graph.seed else []
            modifier = lower_modifier(self.graph, [*self.inputs, *seed], [*key[1:], *[(2,)] * len(seed)], key[0])
            self._modifiers.store(key, modifier)
        return modifier

    def forward(self, inputs: Inputs, saves: bool, builder: Builder | None = None) -> list[Tensor]:
        """The output and perhaps the logsumexp; then, if it `saves`, the statistics and the output's residual.

        From the rounded output alone, dq and dk would have up to ten times eager's error where v is far from 0.
        """
        (q, k, v, *_), setting = inputs.tensors, inputs.setting
        rows, dtype = q.shape[:-1], held(q.dtype)
        out = empty_heads(q, (*rows, v.shape[-1]), setting.rows_first[0])
        lse, statistics = [q.new_empty(rows, dtype=dtype)] if setting.lse else [], q.new_empty(2, *rows, dtype=dtype)
        residual = [q.new_empty(*rows, padded_width(v.shape[-1]))] if saves else []
        saved = [statistics, *residual] if saves else []
        if not math.prod(rows) * k.shape[-2]:
            return [out.zero_(), *(x.fill_(-math.inf) for x in lse), *(x.zero_() for x in saved)]
        call, total, end = _Call(self, inputs, builder), _Total(out, out.shape[:-2]), 4 + saves
        tensors = [*map(as_loadable, (q, k, v)), total.tensor, *residual, *statistics.unbind(), *lse]
        call.sweep("forward", 0, [*map(call.lifted, tensors)], lambda by, x: by.forward(x[:3], x[3:end], x[end:]))
        return [total.finish(), *lse, *saved]

    def backward(
        self,
        inputs: Inputs,
        saved: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        needs: Sequence[bool],
        builder: Builder | None = None,
    ) -> list[Tensor | None]:
        """A gradient or None for each tensor, from the output and what was saved, and the results' gradients."""
        (q, k, *_), (g, *rest) = inputs.tensors, gradients
        if not math.prod(q.shape[:-1]) * k.shape[-2]:
            return [torch.zeros_like(x) if needed else None for x, needed in zip(inputs.tensors, needs, strict=True)]
        g, of_lse = torch.zeros_like(saved[0]) if g is None else g, next(iter(rest), None)
        found = _Backward(self, inputs, builder, saved, g, needs).run(of_lse)
        reach = q.shape[-2] + inputs.numbers[ROW_OFFSET.attrs[0]] if inputs.setting.causal else UNMASKED
        if min(k.shape[-2], reach) > 1 or builder:
            return found
        # A lone key weighs 1 whatever its score, so all that the output gave the scores was rounding.
        dq, dk, _, *others = _Backward(self, inputs, builder, saved, g * 0, needs).run(of_lse)
        return [dq, dk, found[2], *others]


class _Call:
    """Runs the sweeps of one forward or one backward."""

    def __init__(self, attender: Attender, inputs: Inputs, builder: Builder | None) -> None:
        self.attender, self.inputs, self.builder = attender, inputs, builder
        self.modifier = attender.modifier(inputs.tensors)
        self._missing = (None,) * (len(self.modifier.sizes) - inputs.tensors[0].dim())
        given = [*inputs.tensors[3:], *([] if inputs.seed is None else [inputs.seed])]
        self.arguments = [self._readable(*pair) for pair in zip(given, self.modifier.arguments, strict=True)]

    def lifted(self, x: Tensor) -> Tensor:
        """With a batch axis and a head axis."""
        return x[self._missing] if self._missing else x

    def _readable(self, x: Tensor, stand_in: Buffer) -> Tensor:
        reads = () if x.is_contiguous() else [read for read in self.modifier.reads if read.buffer is stand_in]
        return x if all(place(read, self.modifier.sizes, as_buffer("", x)) for read in reads) else x.contiguous()

    def sweep(
        self, kind: Any, first_row: int, own: Sequence[Tensor], make: Callable[[Sweeper, Sequence[Buffer]], Sweep]
    ) -> None:
        """`make` is given a buffer for each of `own`. `kind` is whatever else it depends on."""
        attender, numbers, (causal, lse, _) = self.attender, self.inputs.numbers, self.inputs.setting
        tensors = [*own, *self.arguments]
        key = kind, first_row, causal, lse, self.modifier.sizes, signature(tensors)
        launch = None if self.builder else attender.launches.get(key)
        if launch is None:
            options, device = attender.options, own[0].device
            machine = options.machine(device, running=not self.builder)
            has_kernel = machine is not None and not attender.has_float64
            named = zip(self.modifier.arguments, self.arguments, strict=True)
            arguments = [as_buffer(each.name, x, has_kernel and is_host_scalar(x)) for each, x in named]
            sweeper = Sweeper(self.modifier, arguments, causal, options.precise, lse, first_row)
            names = ["q", "k", "v", *(["out"] if kind == "forward" else ["grad_out", "peak", "log_factor", "delta"])]
            sweep = make(sweeper, [as_buffer((names[i:] or ["result"])[0], x) for i, x in enumerate(own)])
            launch, lasting = functools.partial(sweep_interpreter.run, sweep), True
            if machine and has_kernel:
                from evtc.plans.attention import kernels  # with it come the driver and NVRTC

                built, lasting = kernels.build(sweep, options, machine, attender.name, tensors, numbers)
                launch = built.run
                if self.builder:
                    self.builder.kernels += built.kernels
                    self.builder.report += built.report
            if self.builder or device.type == "meta":
                return
            if lasting:
                attender.launches.store(key, launch)
        launch(tensors, numbers)


class _Backward(_Call):
    """`g` is the output's gradient."""

    def __init__(
        self,
        attender: Attender,
        inputs: Inputs,
        builder: Builder | None,
        saved: Sequence[Tensor],
        g: Tensor,
        needs: Sequence[bool],
    ) -> None:
        super().__init__(attender, inputs, builder)
        (self.out, statistics, self.residual), self.g, self.needs = saved, as_loadable(g), needs
        self.operands = [*(self.lifted(as_loadable(x)) for x in inputs.tensors[:3]), self.lifted(self.g)]
        self.statistics = [self.lifted(x) for x in statistics.unbind()]
        self.of_arguments = ArgumentGradients(self.modifier, inputs.tensors[3:], needs[3:], statistics)

    def run(self, of_lse: Tensor | None) -> list[Tensor | None]:
        q, k, v = self.inputs.tensors[:3]
        delta = self._delta()
        by_query = [*self.statistics, delta if of_lse is None else delta - of_lse]
        fold = _fold(*self.operands[:3])
        heads = [q.shape[:-2], *[(*q.shape[:-3], *(n // fold for n in q.shape[-3:-2]))] * 2]
        layouts = zip((q, k, v), self.needs, self.inputs.setting.rows_first, heads, strict=False)
        totals = [
            _Total(empty_heads(x, x.shape, first), each) if needed else None for x, needed, first, each in layouts
        ]
        dq, dk, dv = (self.lifted(total.tensor) if total else None for total in totals)
        if dq is not None or self.of_arguments.by_query or self.of_arguments.in_full:
            self._queries(by_query, dq)
        self._keys(by_query, dk, dv, fold)
        return [*(total.finish() if total else None for total in totals), *self.of_arguments.results()]

    def _delta(self) -> Tensor:
        """Each row's sum of `do * o`, which the softmax's backward subtracts."""
        needs, options, out = self.needs, self.attender.options, self.out
        if any(needs[3:]) or (options.precise and any(needs[:2])):
            # An argument's gradient may weigh a whole row alike, and must then find that the row sums to 0.
            delta = torch.empty_like(self.statistics[0])
            self._sweep("queries", self.operands, [*self.statistics, delta], (None, None), {DELTA: delta})
            return delta
        if not any(needs[:2]):
            return self.statistics[0]  # dv alone does not read it
        given = [x[..., : out.shape[-1]] for x in (self.g, out, self.residual)]
        runner = _delta_runner(out.dtype, out.dim(), options.arch)
        return self.lifted((self.builder or Runner.__call__)(runner, given, {})[0].squeeze(-1))

    def _queries(self, by_query: Sequence[Tensor], dq: Tensor | None) -> None:
        q, k, v, g = self.operands
        for rows in self.of_arguments.windows():
            shares = self.of_arguments.of_queries(rows.stop - rows.start)
            operands, sums = [q[..., rows, :], k, v, g[..., rows, :]], (None if dq is None else dq[..., rows, :], None)
            self._sweep("queries", operands, [x[..., rows] for x in by_query], sums, shares, first_row=rows.start)
            self.of_arguments.add(shares, rows.start)

    def _keys(self, by_query: Sequence[Tensor], dk: Tensor | None, dv: Tensor | None, fold: int) -> None:
        shares = self.of_arguments.of_keys()
        apart = dk is not None and sum(x.shape[-1] for x in self.operands[1:3]) > _WIDEST_SUMS
        for sums, each in [((dk, None), shares), ((None, dv), {})] if apart else [((dk, dv), shares)]:
            if each or any(to is not None for to in sums):
                self._sweep("keys", self.operands, by_query, sums, each, fold)
        self.of_arguments.add(shares)

    def _sweep(
        self,
        kind: str,
        operands: Sequence[Tensor],
        statistics: Sequence[Tensor],
        sums: Sequence[Tensor | None],
        shares: Mapping[Node, Tensor],
        fold: int = 1,
        first_row: int = 0,
    ) -> None:
        def make(sweeper: Sweeper, buffers: Sequence[Buffer]) -> Sweep:
            rest = iter(buffers[7:])
            totals = [None if to is None else next(rest) for to in sums]
            return sweeper.backward(kind, buffers[:4], buffers[4:7], totals, dict(zip(shares, rest, strict=True)), fold)

        tensors = [*operands, *statistics, *(to for to in sums if to is not None), *shares.values()]
        self.sweep((kind, sums[0] is None, *shares), first_row, tensors, make)


class _Total:
    """Where a sweep writes `result`: to itself, or to a tensor with padded rows, or with `heads` that are added up."""

    def __init__(self, result: Tensor, heads: Sequence[int]) -> None:
        *_, length, width = result.shape
        shape, self.is_summed = (*heads, length, padded_width(width)), tuple(heads) != result.shape[:-2]
        dtype = held(result.dtype) if self.is_summed else result.dtype
        self.result, self.tensor = result, result if shape == result.shape else result.new_empty(shape, dtype=dtype)

    def finish(self) -> Tensor:
        result, tensor = self.result, self.tensor
        if tensor is result:
            return result
        tensor = tensor.unflatten(-3, (result.shape[-3], -1)).sum(-3) if self.is_summed else tensor
        return result.copy_(tensor[..., : result.shape[-1]])


def _fold(q: Tensor, k: Tensor, v: Tensor) -> int:
    """How many query heads one tile of keys takes: all that share its k and v, if that leaves enough tiles."""
    sharing = math.gcd(q.shape[-3] // k.shape[-3], q.shape[-3] // v.shape[-3])
    tiles = math.prod(q.shape[:-2]) * math.ceil(k.shape[-2] / 128)
    return max(n for n in range(1, sharing + 1) if n == 1 or (sharing % n == 0 and tiles // n >= _ENOUGH_TILES))


@functools.lru_cache(maxsize=64)
def _delta_runner(dtype: torch.dtype, rank: int, arch: str | None) -> Runner:
    wide = held(dtype)
    inputs = [build.tensor(name, dtype, rank) for name in ("grad_out", "out", "residual")]
    g, out, residual = (Term(build.convert(x, wide)) for x in inputs)
    delta = build.reduce("sum", (g * (out + residual)).node, [rank - 1])
    return Runner(Graph(tuple(inputs), (delta,), output_names=("delta",)), None, Options(arch), "attention_delta")
