"""`grouped_gemm`, the plan that it is the default form of, and its list forms. `ragged.py` has the others."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from evtc import private
from evtc.api import meanings
from evtc.api.gemm import product
from evtc.api.meanings import LISTS
from evtc.api.plan import Plan, Request
from evtc.api.planner import Planner
from evtc.api.report import Compiled
from evtc.api.scaled import taken_apart
from evtc.compiler.operands import autocast, check_tensor
from evtc.compiler.outputs import as_outputs
from evtc.errors import EvtcError, OperandError
from evtc.frontend import epilogue
from evtc.frontend.composer import Composer, Function, Result, kind
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.results import Pack
from evtc.frontend.scaled import Scaled
from evtc.frontend.spec import PerGroup
from evtc.pytorch.capture import is_traced

Tensors = Tensor | Scaled | Sequence[Tensor]


@contextmanager
def _naming(group: int) -> Iterator[None]:
    """An error within says which group it is about."""
    try:
        yield
    except EvtcError as error:
        error.reason = f"in group {group}, {error.reason}"
        error.args = (error.reason,)
        raise


@kind("lists")
def _lists(call: Composer, groups: int, count_a: int, count_b: int, outs: Sequence[int] | None) -> Result:
    """Its operands are each `a` and then each `b`. In a traced call, `outs` counts each group's entries of `out`.

    The backward is three launches: the epilogues, every `a`'s gradient and every `b`'s. A shared `a` has one sum.
    """
    pairs = [(min(group, count_a - 1), count_a + min(group, count_b - 1)) for group in range(groups)]
    for group, pair in enumerate(pairs):
        with _naming(group):
            _check_group([call.operands[i] for i in pair], [call.operands[i] for i in pairs[0]])
    sides = ("a", count_a), ("b", count_b)
    nodes = call.declare([f"{name}[{i}]" if count > 1 else name for name, count in sides for i in range(count)])
    results = []
    for group, pair in enumerate(pairs):
        with _naming(group):
            accumulator, is_shared = product(call, "ab", [nodes[i] for i in pair], False), len(call.functions) == 1
            results.append(call.apply(0 if is_shared else group, accumulator, "" if is_shared else f"[{group}]"))
            if outs is not None:
                _check_count(outs[group], len(results[-1].outputs), is_traced=True)
    packs = [(result.pack, len(result.outputs)) for result in results]
    is_flat = all(count == 1 and pack([True]) is True for pack, count in packs)
    return Result(
        [node for result in results for node in result.outputs],
        [label for result in results for label in result.labels],
        list if is_flat else functools.partial(_pack_all, packs),
        is_listed=True,
        flatten_out=functools.partial(_flat_outputs, [count for _, count in packs]),
    )


def _check_group(operands: Sequence[Any], first: Sequence[Any]) -> None:
    """What a group must be beyond a valid plain call. `first` are the first group's operands."""
    for name, x, like in zip("ab", operands, first, strict=True):
        check_tensor(name, x)
        if (x.dtype, x.device) != (like.dtype, like.device):
            raise OperandError(
                f"`{name}` is {x.dtype} on {x.device}, but in group 0 it is {like.dtype} on {like.device}",
                advice="One launch has one dtype and one device. Make a call for each.",
            )
    if len(operands[1].shape) != 2:
        raise OperandError(f"`b` is {tuple(operands[1].shape)}, but it must be a matrix (K, N)")


def _check_count(given: int, returned: int, is_traced: bool = False) -> None:
    if given != returned:
        raise OperandError(
            f"the function returns {returned} tensors, but `out` has {given}",
            advice="In a traced program, give this group a tuple with an entry, or None, for each." * is_traced,
        )


def _pack_all(packs: Sequence[tuple[Pack, int]], outputs: Sequence[Any]) -> list[Any]:
    """Each group's result, from its `pack` and how many tensors that takes."""
    start = 0
    return [pack(outputs[start : (start := start + count)]) for pack, count in packs]


def _flat_outputs(counts: Sequence[int], out: Sequence[Any]) -> list[Any]:
    """`out` with an entry for each tensor of each group."""
    outs: list[Any] = []
    for group, (entry, count) in enumerate(zip(out, counts, strict=True)):
        with _naming(group):
            own = [None] * count if entry is None else as_outputs(entry)
            _check_count(len(own), count)
        outs += own
    return outs


def _spread(a: Any, b: Any, function: Function, out: Any, may_trace: bool = True) -> Request:
    """The call's operands, and its function with its arguments: once if all groups share them, or else for each."""
    fn, args, kwargs = function
    if type(a) is Scaled or type(b) is Scaled:
        raise OperandError("block scales go with `offs`, and not with lists", advice="Stack the weights as (G, K, N).")
    sides = [x if isinstance(x, LISTS) else None for x in (a, b)]
    if sides[0] is None and sides[1] is None:
        raise OperandError(
            "`a` and `b` are not lists, and there is no `offs` to cut them into groups",
            advice="Pass lists with an entry for each group, or pass `offs`, or use evtc.gemm.",
        )
    lead, groups = ("b", len(b)) if sides[0] is None else ("a", len(a))
    if out is not None and not isinstance(out, (list, tuple)):
        raise OperandError("`out` must be a list, with an entry for each group")
    lists = [("b", sides[1]), ("fn", fn if isinstance(fn, LISTS) else None), ("out", out)]
    values = [
        x.tensor.unbind(0) if type(x) is PerGroup else x if type(x) is list else None for x in (*args, *kwargs.values())
    ]
    for name, entries in (*lists, *zip((*range(len(args)), *kwargs), values, strict=True)):
        if entries is not None and len(entries) != groups:
            raise _unequal(name, len(entries), lead, groups)
    operands = [x for side in (a, b) for x in (side if isinstance(side, LISTS) else (side,))]
    if private.any_autocast():
        operands = [autocast(operand) for operand in operands]
    functions = [function]
    if lists[1][1] is not None or any(entries is not None for entries in values):
        given = zip((fn, *args, *kwargs.values()), (lists[1][1], *values), strict=True)
        columns, end = [[x] * groups if entries is None else entries for x, entries in given], 1 + len(args)
        rows = zip(*columns, strict=True)
        functions = [_function(row[0], row[1:end], dict(zip(kwargs, row[end:], strict=True))) for row in rows]
    counts = None
    if out is not None and groups and may_trace and is_traced(operands[0]):
        out, counts = _traced_outputs(out)
    return (
        (groups, 1 if sides[0] is None else groups, 1 if sides[1] is None else groups, counts),
        operands,
        functions,
        out,
    )


def _function(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Function:
    """A group with no function has None in the place of each argument that the others' take."""
    if fn is None and all(x is None for x in (*args, *kwargs.values())):
        return None, (), {}
    return fn, args, kwargs


def _unequal(name: str | int, count: int, lead: str, groups: int) -> OperandError:
    what = f"`{name}`" if isinstance(name, str) else f"the function's argument {name + 1}"
    lacking = f"`{lead}`" if count > groups else what
    return OperandError(
        f"{what} has {count} entries, but `{lead}` has {groups}: {lacking} has none for group {min(count, groups)}",
        advice="A list has an entry for each group. To give all groups the same sequence, make it a tuple.",
    )


def _traced_outputs(out: Sequence[Any]) -> tuple[list[Any] | None, tuple[int, ...] | None]:
    """`out` as one list, and each group's share of it. A group with None is taken to return as much as any other."""
    entries = [each if each is None or isinstance(each, (list, tuple)) else (each,) for each in out]
    width = max([0 if each is None else len(each) for each in entries])
    filled = [(None,) * width if each is None else each for each in entries]
    return ([x for each in filled for x in each], tuple([len(each) for each in filled])) if width else (None, None)


class GroupedGemm(Plan):
    """`evtc.grouped_gemm` with options. `fn` may be a list, with a function or None for each group."""

    _kind = "lists"

    def __init__(self, fn: Any = None, **options: Any) -> None:
        listed = isinstance(fn, LISTS)
        super().__init__(None if listed else fn, **options)
        if listed:
            self.fn = [None if each is None else epilogue(each) for each in fn]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._ragged = Planner("ragged", self.options)

    def __call__(
        self, a: Tensors, b: Tensors, /, *args: Any, offs: Tensor | None = None, out: Any = None, **kwargs: Any
    ) -> Any:
        return self._run(a, b, (self.fn, args, kwargs), offs, out)

    def compile(
        self, a: Tensors, b: Tensors, /, *args: Any, offs: Tensor | None = None, out: Any = None, **kwargs: Any
    ) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        function = self.fn, args, kwargs
        if offs is not None:
            return self._compile(_ragged_request(a, b, function, offs, out), self._ragged)
        request = _spread(a, b, function, out, may_trace=False)
        return self._compile(request) if request[0][0] else Compiled("no groups", [], [])

    def _run(self, a: Any, b: Any, function: Function, offs: Any, out: Any) -> Any:
        if offs is not None:
            return self._ragged(*_ragged_request(a, b, function, offs, out))
        request = _spread(a, b, function, out)
        return self._planner(*request) if request[0][0] else []


def _ragged_request(a: Any, b: Any, function: Function, offs: Any, out: Any) -> Request:
    is_scaled = type(a) is Scaled or type(b) is Scaled
    operands, positions = taken_apart([a, b, offs]) if is_scaled else ([autocast(a), autocast(b), offs], ())
    if isinstance(operands[0], LISTS) or isinstance(operands[1], LISTS) or isinstance(function[0], LISTS):
        raise OperandError(
            "`offs` goes with one tensor for `a`, one for `b` and one function, not with lists",
            advice="Stack the weights as (G, K, N), or pass lists and leave `offs` out.",
        )
    if not isinstance(offs, Tensor):
        raise OperandError(f"`offs` must be a tensor on the operands' device, not {type(offs).__name__}")
    return positions, operands, (function,), out


_default = GroupedGemm()


def grouped_gemm(
    a: Tensors, b: Tensors, fn: Any = None, /, *args: Any, offs: Tensor | None = None, out: Any = None, **kwargs: Any
) -> Any:
    """`fn(a @ b, *args, **kwargs)` for each of many groups, in one launch.

    - Lists: `a` and `b` are lists, or `a` is one tensor for all. `fn` and each argument may be a list too, with an
      entry for each group. It returns a list. Operands and functions may also come in a tuple, an `nn.ParameterList` or
      an `nn.ModuleList`, and an `a` may be batched. Each entry of `out` is a tensor, a tuple, or None to allocate.
    - Ragged rows: `a (T, K)`, `b (G, K, N)`, and `offs (G,)` with each group's end row. A tensor is sliced with `a` if
      a use lines its rows up with the accumulator's, or as `evtc.per_row(t)`, and `evtc.per_group(t)` gives `t[g]`.
      Results with rows are joined, and zero past `offs[-1]`. Others are stacked as `(G, ...)`.
    - Ragged K: `a (M, T)`, `b (T, N)` and `offs`. Results are stacked.
    """
    return _default._run(a, b, (fn, args, kwargs), offs, out)


MEANINGS.update({grouped_gemm: meanings.grouped_gemm, GroupedGemm.__call__: meanings.grouped_plan})
