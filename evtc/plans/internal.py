"""Planners for functions that evtc writes itself, in two forms that no public call has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from evtc.frontend import Parsed, TensorSpec
from evtc.plans.calls import Planner
from evtc.plans.grouped.ragged import RaggedOperands, RaggedRunner, prepare
from evtc.plans.operands import Operands
from evtc.plans.options import Options
from evtc.plans.runner import Runner


@dataclass(frozen=True)
class _OneTensor(Operands):
    def normalise(self, tensors: Sequence[Any]) -> tuple[Any, TensorSpec]:
        return None, TensorSpec(tuple(tensors[0].shape), tensors[0].dtype)


class Streamer(Planner):
    """Runs `fn(first, *args)`, with no product."""

    def __init__(self) -> None:
        super().__init__(Options(), ("first", ""), transposed=False)

    def __call__(self, fn: Any, first: Tensor, *args: Any, out: Any = None) -> Any:
        return self._run(fn, first, (), args, {}, out)

    def operands(self, given: Sequence[Any]) -> Operands:
        return _OneTensor(self.names[:1])

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        return Runner(replace(parsed.graph, accumulator=None), None, self.options, name)


class Spans(Planner):
    """The ragged forms of `grouped_gemm`, except that rows past the last group keep what `out` held.

    With one group, the device thus decides how many of a GEMM's rows are computed, which may be none.
    """

    def __init__(self) -> None:
        super().__init__(Options(), ("a", "b"), transposed=False)

    def __call__(self, fn: Any, a: Tensor, b: Tensor, offs: Tensor, *args: Any, out: Any = None) -> Any:
        return self._run(fn, a, (b, offs), args, {}, out)

    def operands(self, given: Sequence[Any]) -> Operands:
        return RaggedOperands()

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        graph, placements = prepare(parsed, tensors[3:])
        return RaggedRunner(graph, operands, self.options, name, placements, zeroed=0)
