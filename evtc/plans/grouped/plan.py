"""`grouped_gemm`, the plan that it is the default form of, and the marks of its arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import Parsed, TensorSpec, epilogue
from evtc.frontend.spec import PerGroup, PerRow
from evtc.plans.calls import Args, Kwargs, Planner
from evtc.plans.gemm import Plan
from evtc.plans.grouped.lists import LISTS, ListPlanner, check_offs_keyword, spread
from evtc.plans.grouped.ragged import RaggedOperands, RaggedRunner, prepare
from evtc.plans.grouped.ragged_training import RaggedTraining
from evtc.plans.grouped.slicing import with_fewest_sliced
from evtc.plans.operands import Operands, autocast
from evtc.plans.report import Compiled, exportable
from evtc.plans.runner import Runner
from evtc.torch_ops.capture import is_traced, traced_call

Tensors = Tensor | Sequence[Tensor]


def per_group(tensor: Tensor) -> PerGroup:
    """Marks an argument of `grouped_gemm` whose first dimension counts groups: group g's function sees `tensor[g]`."""
    _check_marked(tensor, "evtc.per_group", "groups")
    return PerGroup(tensor)


def per_row(tensor: Tensor) -> PerRow:
    """Marks an argument of `grouped_gemm` that has `a`'s rows: each group's function sees its own, in any use."""
    _check_marked(tensor, "evtc.per_row", "rows")
    return PerRow(tensor)


def _check_marked(tensor: Any, mark: str, counted: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        given = "has no dimensions" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise OperandError(f"{mark} takes a tensor whose first dimension counts {counted}, but this {given}")


class RaggedPlanner(Planner):
    training_class = RaggedTraining
    zeroed: int | None = None  # how many outputs are zero past the last group, if not all

    def operands(self, given: Sequence[Any]) -> Operands:
        return RaggedOperands()

    def parse(self, fn: Any, accumulator: TensorSpec, device: torch.device, args: Args, kwargs: Kwargs) -> Parsed:
        check_offs_keyword(fn, args)
        parse = functools.partial(super().parse, fn, device=device, args=args, kwargs=kwargs)
        return with_fewest_sliced(parse, accumulator)

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        graph, placements = prepare(parsed, tensors)
        return RaggedRunner(graph, operands, self.options, name, placements, self.zeroed, checks=self.zeroed is None)


class GroupedGemm(Plan):
    """`evtc.grouped_gemm` with options. `fn` may be a list, with a function or None for each group."""

    def __init__(self, fn: Any = None, **options: Any) -> None:
        listed = isinstance(fn, LISTS)
        super().__init__(None if listed else fn, **options)
        if listed:
            self.fn = [None if each is None else epilogue(each) for each in fn]

    def _prepare(self) -> None:
        self._lists, self._ragged = ListPlanner(self.options), RaggedPlanner(self.options, ("a", "b"), False)

    def __call__(
        self, a: Tensors, b: Tensors, /, *args: Any, offs: Tensor | None = None, out: Any = None, **kwargs: Any
    ) -> Any:
        return self._run(self.fn, a, b, args, kwargs, offs, out)

    @exportable
    def compile(
        self, a: Tensors, b: Tensors, /, *args: Any, offs: Tensor | None = None, out: Any = None, **kwargs: Any
    ) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        if offs is not None:
            _check_ragged(self.fn, a, b, offs)
            return self._ragged.compile(self.fn, a, (b, offs), args, kwargs, out)
        shape, operands, functions = spread(a, b, self.fn, args, kwargs, out)
        return self._lists.compile(shape, operands, functions, out) if shape[0] else Compiled("no groups", [], [])

    def _run(self, fn: Any, a: Any, b: Any, args: Args, kwargs: Kwargs, offs: Any, out: Any) -> Any:
        if offs is not None:
            _check_ragged(fn, a, b, offs)
            if not is_traced(a):
                return self._ragged._run(fn, a, (b, offs), args, kwargs, out)
            settings, a, b = (self.options.constants(), out is not None), autocast(a), autocast(b)
            eager = functools.partial(self._ragged._run, fn, a, (b, offs), args, kwargs, out)
            return traced_call("ragged", settings, [a, b, offs], [(fn, args, kwargs)], out, eager)
        shape, operands, functions = spread(a, b, fn, args, kwargs, out)
        if not shape[0]:
            return []
        if not is_traced(operands[0]):
            return self._lists.run(shape, operands, functions, out)
        outs, counts = (None, None) if out is None else _traced_outputs(out)
        eager = functools.partial(self._lists.run, shape, operands, functions, out)
        return traced_call("lists", (self.options.constants(), shape, counts), operands, functions, outs, eager)


def _check_ragged(fn: Any, a: Any, b: Any, offs: Any) -> None:
    if isinstance(a, LISTS) or isinstance(b, LISTS) or isinstance(fn, LISTS):
        raise OperandError(
            "`offs` goes with one tensor for `a`, one for `b` and one function, not with lists",
            advice="Stack the weights as (G, K, N), or pass lists and leave `offs` out.",
        )
    if not isinstance(offs, Tensor):
        raise OperandError(f"`offs` must be a tensor on the operands' device, not {type(offs).__name__}")


def _traced_outputs(out: Sequence[Any]) -> tuple[list[Any] | None, tuple[int, ...] | None]:
    """`out` as one list, and each group's share of it. A group with None is taken to return as much as any other."""
    entries = [each if each is None or isinstance(each, (list, tuple)) else (each,) for each in out]
    width = max([0 if each is None else len(each) for each in entries])
    filled = [(None,) * width if each is None else each for each in entries]
    return ([x for each in filled for x in each], tuple([len(each) for each in filled])) if width else (None, None)


_default = GroupedGemm()


def grouped_gemm(
    a: Tensors, b: Tensors, fn: Any = None, /, *args: Any, offs: Tensor | None = None, out: Any = None, **kwargs: Any
) -> Any:
    """`fn(a @ b, *args, **kwargs)` for each of many groups, in one launch.

    - Lists: `a` and `b` are lists, or `a` is one tensor for all. `fn` and each argument may be a list too, with an
      entry for each group. It returns a list.
    - Ragged rows: `a (T, K)`, `b (G, K, N)`, and `offs (G,)` with each group's end row. A tensor is sliced with `a` if
      a use lines its rows up with the accumulator's, or as `evtc.per_row(t)`, and `evtc.per_group(t)` gives `t[g]`.
      Results with rows are joined, and zero past `offs[-1]`. Others are stacked as `(G, ...)`.
    - Ragged K: `a (M, T)`, `b (T, N)` and `offs`. Results are stacked.
    """
    return _default._run(fn, a, b, args, kwargs, offs, out)
