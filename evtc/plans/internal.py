"""Planners for functions that evtc writes itself. They take `out` on trust, and have forms that no public call has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from evtc.frontend import Parsed, TensorSpec
from evtc.plans.calls import Args, Planner
from evtc.plans.grouped.ragged import RaggedOperands, RaggedRunner, prepare
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import Operands
from evtc.plans.options import Options
from evtc.plans.runner import Executable, Runner

Outs = tuple[Tensor | None, ...] | None  # each is one of the function's arguments, or shares no memory with any input


class _Internal(Planner):
    def __init__(self, names: tuple[str, str]) -> None:
        super().__init__(Options(), names, transposed=False)
        self._writers: Memo[Executable] = Memo(self.remembered)

    def _call(self, fn: Any, a: Tensor, b: Any, args: Args, out: Outs) -> Any:
        call, tensors, numbers = self.plan(fn, a, b, args, {}, out)
        if out is None:
            return call.run(tensors, numbers)
        aliases = tuple([(i, j) for i, each in enumerate(out) for j, x in enumerate(tensors) if each is x])
        key = call.runner, aliases, signature(out)  # a runner serves one signature of `tensors`
        executable = self._writers.get(key) or self._writers.store(key, call.runner.build(tensors, out, aliases))
        return call.pack(executable.run(tensors, numbers, out))


class Products(_Internal):
    """Runs `fn(a @ b, *args)`."""

    def __call__(self, fn: Any, a: Tensor, b: Tensor, *args: Any, out: Outs = None) -> Any:
        return self._call(fn, a, b, args, out)


@dataclass(frozen=True)
class _OneTensor(Operands):
    def normalise(self, tensors: Sequence[Any]) -> tuple[Any, TensorSpec]:
        return None, TensorSpec(tuple(tensors[0].shape), tensors[0].dtype)


class Streams(_Internal):
    """Runs `fn(first, *args)`, with no product."""

    def __call__(self, fn: Any, first: Tensor, *args: Any, out: Outs = None) -> Any:
        return self._call(fn, first, (), args, out)

    def operands(self, given: Sequence[Any]) -> Operands:
        return _OneTensor(self.names[:1])

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        return Runner(replace(parsed.graph, accumulator=None), None, self.options, name)


class Spans(_Internal):
    """The ragged forms of `grouped_gemm`, except that rows past the last group keep what `out` held.

    With one group, the device thus decides how many of a GEMM's rows are computed, which may be none.
    """

    def __call__(self, fn: Any, a: Tensor, b: Tensor, offs: Tensor, *args: Any, out: Outs = None) -> Any:
        return self._call(fn, a, (b, offs), args, out)

    def operands(self, given: Sequence[Any]) -> Operands:
        return RaggedOperands()

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        graph, placements = prepare(parsed, tensors[3:])
        return RaggedRunner(graph, operands, self.options, name, placements, zeroed=0)
