"""Runs a fixed sequence of evtc's own functions, with little work for the host and in forms that no public call has."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from evtc.frontend import Parsed, TensorSpec
from evtc.plans.calls import Args, Call, Planner, modes_of
from evtc.plans.grouped.plan import RaggedPlanner
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import Operands
from evtc.plans.options import Options
from evtc.plans.runner import Executable, Runner

# Each is one of the function's arguments, or shares no memory with any input. Any None, to allocate, is last.
Outs = tuple[Tensor | None, ...] | None
_TAPES, _WRITERS = 256, 2048


@dataclass(frozen=True)
class _OneTensor(Operands):
    def normalise(self, tensors: Sequence[Any]) -> tuple[Any, TensorSpec]:
        return None, TensorSpec(tuple(tensors[0].shape), tensors[0].dtype)


class _Streams(Planner):
    def operands(self, given: Sequence[Any]) -> Operands:
        return _OneTensor(self.names[:1])

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        return Runner(replace(parsed.graph, accumulator=None), None, self.options, name)


class _Spans(RaggedPlanner):
    zeroed = 0


_products, _streams, _spans = (kind(Options(), ("a", "b"), transposed=False) for kind in (Planner, _Streams, _Spans))
_tapes: Memo[dict[int, tuple[Call, Executable]]] = Memo(_TAPES)
_writers: Memo[Executable] = Memo(_WRITERS)


class Tape:
    """One run of a sequence of calls. The first is planned, and later ones launch what it built and check no tensor.

    So `key` and the signature of `tensors` must settle the calls and all their layouts. No tensor is a negated view.
    """

    def __init__(self, key: Hashable, tensors: Sequence[Tensor | None]) -> None:
        key = key, modes_of(tensors, None), signature(tensors)
        self._steps, self._position = _tapes.get(key) or _tapes.store(key, {}), 0

    def product(self, fn: Any, a: Tensor, b: Tensor, *args: Any, out: Outs = None) -> Any:
        """`fn(a @ b, *args)`."""
        return self._call(_products, fn, (a, b), args, out)

    def stream(self, fn: Any, first: Tensor, *args: Any, out: Outs = None) -> Any:
        """`fn(first, *args)`, with no product."""
        return self._call(_streams, fn, (first,), args, out)

    def spans(self, fn: Any, a: Tensor, b: Tensor, offs: Tensor, *args: Any, out: Outs = None) -> Any:
        """The ragged forms of `grouped_gemm`, except that rows past the last group keep what `out` held.

        With one group, the device thus decides how many of a GEMM's rows are computed, which may be none.
        """
        return self._call(_spans, fn, (a, b, offs), args, out)

    def _call(self, planner: Planner, fn: Any, operands: tuple[Tensor, ...], args: Args, out: Outs) -> Any:
        self._position += 1
        step = self._steps.get(self._position)
        if step and (inputs := step[0].read(fn, args, {})):
            (call, executable), tensors, numbers = step, [*operands, *inputs[0]], inputs[1]
        else:
            call, tensors, numbers = planner.plan(fn, operands[0], operands[1:], args, {}, out)
            executable = call.executable or _writer(call, tensors, out or ())
            self._steps[self._position] = call, executable
        if out is None or out[-1] is None:
            return call.pack(executable.run(tensors, numbers, out or ()))
        executable.launch([*tensors, *out], numbers)  # type: ignore[list-item]
        return call.pack(out)  # type: ignore[arg-type]


def _writer(call: Call, tensors: Sequence[Tensor], outs: Sequence[Tensor | None]) -> Executable:
    aliases = tuple((i, j) for i, out in enumerate(outs) for j, x in enumerate(tensors) if out is x)
    key = call.runner, aliases, signature(outs)  # a runner serves one signature of `tensors`
    return _writers.get(key) or _writers.store(key, call.runner.build(tensors, outs, aliases))
