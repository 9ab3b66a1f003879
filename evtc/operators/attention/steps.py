"""The steps of attention's forward and backward, written on the meta tensors of a `Recording`."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtc import private
from evtc.backends import sweep_interpreter
from evtc.compiler.builder import Builder, contiguous
from evtc.compiler.recording import Recording
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype
from evtc.ir.numbers import evaluator
from evtc.ir.schedule import Launch, View
from evtc.ir.stage import Buffer
from evtc.ir.sweep import CELL, MAX_LENGTH, Sweep
from evtc.lowering.cells import cells_shape, lower_cells
from evtc.lowering.modifier import ROW_OFFSET, lower_modifier, place
from evtc.lowering.sweeps import DELTA, Sweeper
from evtc.operators.attention.arguments import ArgumentGradients, Lowering
from evtc.operators.attention.operands import UNIT, check_offset, check_shapes, padded_width, turned

_WIDEST_SUMS = 256  # the head sizes of dk and dv together, for both to stay in registers
_ENOUGH_TILES = 256  # to fill a GPU
_MOST_CELLS = 2**30  # bytes; past them, a mask skips nothing
_OFFSET = ROW_OFFSET.attrs[0]
_V, _DELTA = 2, 6  # among a backward sweep's buffers


class Setting(NamedTuple):
    name: str  # the modifier's, for kernels
    causal: bool
    lse: bool
    rows_first: Sequence[bool]  # whether q, k and v, and so their gradients, lie so; the output follows q
    residual: bool = True  # without it, the backward is only as accurate as cuDNN's and FlashAttention's


class Steps:
    """Of one forward or one backward. `tensors` are q, k, v and then the modifier's."""

    def __init__(
        self,
        recording: Recording,
        graph: Graph,
        setting: Setting,
        tensors: Sequence[Tensor],
        numbers: Mapping[str, Node],
    ) -> None:
        self.recording, self.setting, self.tensors, self.numbers = recording, setting, tensors, numbers
        q, k, *_ = tensors
        check_shapes(*[[tuple(x.shape) for x in tensors[:3]]] * 2)  # an exported program can be given any
        self.has_float64 = torch.float64 in (q.dtype, *(node.dtype for node in graph.nodes()))
        sizes = (1, 1, *q.shape[:-1], k.shape[-2])[-max(q.dim(), 4) :]
        self.is_empty, self._missing = 0 in sizes, (None,) * (len(sizes) - q.dim())
        if not self.is_empty:
            with private.no_dispatch_modes():
                self.modifier = lower_modifier(graph, [tuple(x.shape) for x in tensors[3:]], sizes)
            self.arguments = [*map(self._readable, tensors[3:], self.modifier.arguments)]
            self.cells = self._cells()

    def forward(self, has_residual: bool) -> list[Any]:
        """The output, the logsumexp, the statistics and the residual."""
        (q, _, v, *_), setting = self.tensors, self.setting
        rows, dtype = q.shape[:-1], compute_dtype(q.dtype)
        out = _Total(q, (*rows, v.shape[-1]), setting.rows_first[0], q.shape[:-2])
        lse, statistics = q.new_empty(rows, dtype=dtype) if setting.lse else None, q.new_empty(2, *rows, dtype=dtype)
        residual = q.new_empty(*rows, padded_width(v.shape[-1])) if has_residual else None
        if self.is_empty:
            blanks = zip((out.result, lse, statistics, residual), (0, -math.inf, 0, 0), strict=True)
            return [None if x is None else x.fill_(value) for x, value in blanks]
        self.recording.view(statistics, "statistics")
        outputs = zip(
            ("out", "residual", "peak", "log_factor", "lse"), (out.tensor, residual, *statistics, lse), strict=True
        )
        own = [*self._operands(), *((name, self._lifted(x)) for name, x in outputs if x is not None)]
        self._launch(own, lambda by, x: by.forward(x[:3], x[3 : 4 + has_residual], x[4 + has_residual :]))
        return [out.finish(), lse, statistics, residual]

    def backward(
        self,
        needs: Collection[int],
        g: Tensor,
        statistics: Tensor,
        delta: Tensor | None = None,
        of_lse: Tensor | None = None,
    ) -> dict[int, Tensor]:
        """The gradients of the tensors at `needs`, from those of the output and of the logsumexp.

        `delta` is each row's sum of `g * out`. Without it, a sweep finds that, with nothing rounded.
        """
        tensors, rows_first = self.tensors, self.setting.rows_first
        if self.is_empty:
            return {i: tensors[i].new_zeros(turned(tensors[i].shape, i < 3 and rows_first[i])) for i in needs}
        self.operands = [x for _, x in self._operands()] + [self._lifted(self._loadable(g))]
        self.of_lse = None if of_lse is None else self._lifted(of_lse.contiguous())
        self.by_query = [*map(self._lifted, statistics)]
        self.by_query.append(self._delta(delta, needs))
        if self.of_lse is not None:
            self.by_query[2] = self.by_query[2] - self.of_lse

        wanted = {i: self.modifier.arguments[i - 3] for i in needs if i >= 3}
        of_arguments = ArgumentGradients(self.modifier, [*wanted.values()], statistics, self.recording, self._alone)
        fold = 1 if self.cells is not None and self.cells.shape[-3] > 1 else _fold(*self.operands[:3])
        shape = tensors[0].shape
        heads = [shape[:-2], *[(*shape[:-3], *(n // fold for n in shape[-3:-2]))] * 2]
        totals = {i: _Total(tensors[i], tensors[i].shape, rows_first[i], heads[i]) for i in range(3) if i in needs}
        for i, total in totals.items():
            self.recording.view(total.result, f"grad_{'qkv'[i]}")
        dq, dk, dv = (self._lifted(totals[i].tensor) if i in totals else None for i in range(3))
        by_key, by_query = of_arguments.of_keys(), of_arguments.by_query or of_arguments.in_full
        apart = dk is not None and sum(x.shape[-1] for x in self.operands[1:3]) > _WIDEST_SUMS
        at_once = len(totals) == 3 and not (apart or by_query)
        if not (at_once and self._sweep("keys", (dk, dv), by_key, fold=fold, dq=dq)):
            for rows in of_arguments.windows() if dq is not None or by_query else ():
                shares = of_arguments.of_queries(rows.stop - rows.start)
                self._sweep("queries", (None if dq is None else dq[..., rows, :], None), shares, rows)
                of_arguments.add(shares, rows.start)
            for sums, each in [((dk, None), by_key), ((None, dv), {})] if apart else [((dk, dv), by_key)]:
                if each or any(to is not None for to in sums):
                    self._sweep("keys", sums, each, fold=fold)
        of_arguments.add(by_key)
        found = {i: total.finish() for i, total in totals.items()}
        return found | {i: of_arguments.totals[buffer].to(buffer.dtype) for i, buffer in wanted.items()}

    def _delta(self, given: Tensor | None, needs: Collection[int]) -> Tensor:
        if given is not None:
            return self._lifted(given.squeeze(-1).contiguous())
        if set(needs) == {2}:
            return self.by_query[0]  # dv alone does not read it
        delta = self.by_query[0].new_empty(self.by_query[0].shape)
        self._sweep("queries", (None, None), {DELTA: delta})
        return delta

    def _sweep(
        self,
        kind: str,
        sums: Sequence[Tensor | None],
        shares: Mapping[Node, Tensor],
        rows: slice = slice(0, None),
        fold: int = 1,
        dq: Tensor | None = None,
    ) -> bool:
        """One of the backward's, over these queries. It is left out if no kernel can give `dq` with the sums."""

        def make(sweeper: Sweeper, buffers: Sequence[Buffer]) -> Sweep:
            rest = iter(buffers[7:])
            *totals, last = (None if to is None else next(rest) for to in (*sums, dq))
            loads = dict(zip(shares, rest, strict=True))
            return sweeper.backward(kind, buffers[:4], buffers[4:7], totals, loads, fold, last)

        q, k, v, g = self.operands
        # The sweep that finds `delta` reads none, and is given its own result in that place.
        by_query = [x[..., rows] for x in [*self.by_query, *shares.values()][:3]]
        names = "q", "k", "v", "grad_out", "peak", "log_factor", "delta"
        own = [*zip(names, (q[..., rows, :], k, v, g[..., rows, :], *by_query), strict=True)]
        own += [("result", to) for to in (*sums, dq, *shares.values()) if to is not None]
        return self._launch(
            own, make, rows.start, None if self.of_lse is None else self.of_lse[..., rows], kind == "keys"
        )

    def _launch(
        self,
        own: Sequence[tuple[str, Tensor]],
        make: Callable[[Sweeper, Sequence[Buffer]], Sweep],
        first_row: int = 0,
        of_lse: Tensor | None = None,
        of_keys: bool = False,
    ) -> bool:
        """`make` is given a buffer for each of `own`."""
        builder, setting, arguments = self.recording.builder, self.setting, self._argument_views()
        views, cells = [*(self.recording.view(x, name) for name, x in own), *arguments], None
        if self.cells is not None:
            views.append(self.recording.view(self.cells.mT if of_keys else self.cells[..., first_row // CELL :, :]))
            cells = views[-1].buffer
        target = builder.target
        buffers, options = [view.buffer for view in views], target.settings.options
        with private.no_dispatch_modes():
            read = [view.buffer for view in arguments]
            sweeper = Sweeper(self.modifier, read, setting.causal, options.precise, setting.lse, first_row, cells)
            sweep, built = make(sweeper, buffers[: len(own)]), None
            if target.machine and not self.has_float64:
                from evtc.operators.attention import kernels  # with it come the driver and NVRTC

                examples = [*map(builder.example, views)]
                built = kernels.build(sweep, options, target.machine, setting.name, examples, target.device)
                if built is None:
                    return False
        program = _SweepProgram(
            sweep, built, "float64 runs" if target.machine else "CPU tensors run", self.modifier.sizes
        )
        builder.launch(program, views if of_lse is None else [*views, self.recording.view(of_lse)], self.numbers)
        return True

    def _cells(self) -> Tensor | None:
        """Which are hidden and which plain, if the modifier has a mask."""
        modifier, mask = self.modifier, self.modifier.mask
        if mask is None:
            return None
        shape = cells_shape([mask.hidden, mask.plain], modifier.reads, modifier.sizes)
        if math.prod(shape) > _MOST_CELLS:
            self.modifier = replace(modifier, mask=None)
            return None
        cells = self.tensors[0].new_empty(shape, dtype=torch.uint8)
        self._alone("mask", [mask.hidden, mask.plain], functools.partial(lower_cells, modifier.sizes), cells)
        return cells

    def _alone(self, name: str, values: Sequence[Node], lower: Lowering, result: Tensor, first_row: int = 0) -> None:
        """Fills `result` by a program that `lower` makes of some of the modifier's values, which need no scores."""
        builder, views = self.recording.builder, [*self._argument_views(), self.recording.view(result, name)]
        buffers, dtypes = [view.buffer for view in views], [torch.float64] * self.has_float64
        with private.no_dispatch_modes():
            reads = self.modifier.placed(buffers[:-1], first_row)
            lowering = functools.partial(lower, self.modifier.alone(values, reads), reads, buffers)
            program = builder.target.build([lowering], buffers[-1:], name=name, is_plain=True, dtypes=dtypes)
        builder.launch(program, views, self.numbers)

    def _argument_views(self) -> list[View]:
        return [
            self.recording.view(x, each.name) for x, each in zip(self.arguments, self.modifier.arguments, strict=True)
        ]

    def _operands(self) -> list[tuple[str, Tensor]]:
        return [(name, self._lifted(self._loadable(x))) for name, x in zip("qkv", self.tensors, strict=False)]

    def _lifted(self, x: Tensor) -> Tensor:
        """With a batch axis and a head axis."""
        return x[self._missing]

    def _readable(self, x: Tensor, stand_in: Buffer) -> Tensor:
        if any(load.op == "lookup" for load in self.modifier.loads_of(stand_in)):
            return x.contiguous()
        reads = () if x.is_contiguous() else [read for read in self.modifier.reads if read.buffer is stand_in]
        buffer = self.recording.view(x).buffer
        return x if all(place(read, self.modifier.sizes, buffer) for read in reads) else x.contiguous()

    def _loadable(self, x: Tensor) -> Tensor:
        """`x` if its rows are whole, aligned units of 16 bytes, and else a copy whose rows are."""
        (*sizes, width), (*strides, step) = x.shape, x.stride()
        if width != padded_width(width):
            padded = x.new_zeros(*sizes, padded_width(width))
            padded[..., :width].copy_(x)
            return padded
        is_aligned = not any(stride % UNIT for n, stride in zip(sizes, strides, strict=True) if n > 1)
        if is_aligned and self.recording.view(x).buffer.aligned and step == 1 and (strides[-1] or sizes[-1] == 1):
            return x
        return x.new_empty(x.shape).copy_(x)


class _SweepProgram:
    """A sweep, with what depends on the row offset, which only a call knows.

    After its buffers, a backward's may be given the logsumexp's gradient, laid out as `delta` is.
    """

    def __init__(self, sweep: Sweep, built: Any, reason: str, sizes: Sequence[int]) -> None:
        self.kernels: Sequence[Any] = built.kernels if built else ()
        self.report: Sequence[str] = built.report if built else [f"no kernel: {reason} in the interpreter"]
        self._built, self._buffers = built, sweep.buffers
        self._run = built.run if built else functools.partial(sweep_interpreter.run, sweep)
        # Up to this offset, no query sees more than one key.
        lone = math.inf if sizes[-1] == 1 else 1 - sizes[-2] if sweep.causal else -math.inf
        self._lone = -math.inf if sweep.kind == "forward" else lone

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        check_offset(q_offset := numbers[_OFFSET])
        own = [*tensors[: len(self._buffers)]]
        if q_offset <= self._lone:
            # A lone key weighs 1 whatever its score, so all that the output could give the scores is rounding.
            for i in (_V, _DELTA):
                own[i] = own[i].as_strided([self._buffers[i].span], [1]) * 0
            for of_lse in tensors[len(own) :]:
                own[_DELTA] -= of_lse.as_strided(own[_DELTA].shape, [1])
        self._run(own, numbers)

    def settle(self, step: Launch, builder: Builder, numbers: Mapping[str, Any]) -> dict[Node, bool]:
        """For an export: adds what `run` does for these numbers as plain steps, and gives the branches that it took."""
        offset, own = (step.numbers or {})[_OFFSET], [*step.args[: len(self._buffers)]]
        is_lone = evaluator([offset])(numbers)[0] <= self._lone
        for i in (_V, _DELTA) if is_lone else ():
            flat, buffer = own[i].laid_out([own[i].buffer.span], [1]), own[i].buffer
            zeros = builder.allocate(contiguous(buffer.name, buffer.dtype, flat.buffer.shape))
            builder.library("mul.Scalar_out", flat, 0, out=zeros)
            own[i] = zeros.laid_out(buffer.shape, buffer.strides)
        for of_lse in step.args[len(own) :] if is_lone else ():
            builder.library("sub_.Tensor", zeros, of_lse.laid_out(zeros.buffer.shape, [1]))
        builder.launch(self._built, own, step.numbers)
        bounds = [(build.host("abs", int, offset), MAX_LENGTH, True), (offset, self._lone, is_lone)]
        return {build.host("le", bool, x, build.const(n)): holds for x, n, holds in bounds if math.isfinite(n)}


class _Total:
    """A new result. A sweep writes to it, or to a tensor with padded rows, or with `heads` that are added up."""

    def __init__(self, like: Tensor, shape: Sequence[int], rows_first: bool, heads: Sequence[int]) -> None:
        self.result = like.new_empty(turned(shape, rows_first))
        self._target = self.result.transpose(-3, -2) if rows_first else self.result
        written, self._is_summed = (*heads, shape[-2], padded_width(shape[-1])), tuple(heads) != tuple(shape[:-2])
        dtype = compute_dtype(like.dtype) if self._is_summed else like.dtype
        self.tensor = self._target if written == tuple(shape) else like.new_empty(written, dtype=dtype)

    def finish(self) -> Tensor:
        target, tensor = self._target, self.tensor
        if tensor is not target:
            tensor = tensor.unflatten(-3, (target.shape[-3], -1)).sum(-3) if self._is_summed else tensor
            target.copy_(tensor[..., : target.shape[-1]])
        return self.result


def _fold(q: Tensor, k: Tensor, v: Tensor) -> int:
    """How many query heads one tile of keys takes: all that share its k and v, if that leaves enough tiles."""
    sharing = math.gcd(q.shape[-3] // k.shape[-3], q.shape[-3] // v.shape[-3])
    tiles = math.prod(q.shape[:-2]) * math.ceil(k.shape[-2] / 128)
    return max(n for n in range(1, sharing + 1) if n == 1 or (sharing % n == 0 and tiles // n >= _ENOUGH_TILES))
