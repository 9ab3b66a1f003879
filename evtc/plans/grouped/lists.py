"""The list forms. Each group is planned as a plain call, and a warm call looks all of them up at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.frontend import function_key, parameter_names
from evtc.frontend.spec import PerGroup
from evtc.passes.members import number_name
from evtc.plans.calls import Args, Call, Kwargs, Planner, modes_of, resolved
from evtc.plans.grouped.batch import Batch, Member, naming
from evtc.plans.grouped.list_training import ListTraining
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import autocast, check_tensor
from evtc.plans.options import Options
from evtc.plans.outputs import as_outputs, find_aliases
from evtc.plans.report import Compiled, Rehearsal
from evtc.plans.runner import Runner
from evtc.plans.training import Builder, Training

Function = tuple[Any, Args, Kwargs]
Reading = tuple[Any, Sequence[Tensor], Mapping[str, Any]]  # a binding's `read`, and what it gave
Shape = tuple[int, int, int]  # how many groups there are, and how many tensors for `a` and for `b`
_CALLS = 256
LISTS = (list, tuple, torch.nn.ParameterList, torch.nn.ModuleList)  # of operands, or of functions


def spread(a: Any, b: Any, fn: Any, args: Args, kwargs: Kwargs, out: Any) -> tuple[Shape, list[Any], list[Function]]:
    """The call's operands, and its function with its arguments: once if all groups share them, or else for each."""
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
    operands = [*((a,) if sides[0] is None else a), *((b,) if sides[1] is None else b)]
    if private.any_autocast():
        operands = [autocast(operand) for operand in operands]
    shape = groups, 1 if sides[0] is None else groups, 1 if sides[1] is None else groups
    if lists[1][1] is None and all(entries is None for entries in values):
        return shape, operands, [(fn, args, kwargs)]
    given = zip((fn, *args, *kwargs.values()), (lists[1][1], *values), strict=True)
    columns = [[x] * groups if entries is None else entries for x, entries in given]
    rows, end = list(zip(*columns, strict=True)), 1 + len(args)
    return shape, operands, [_function(row[0], row[1:end], dict(zip(kwargs, row[end:], strict=True))) for row in rows]


def _function(fn: Any, args: Args, kwargs: Kwargs) -> Function:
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


def operand_positions(shape: Shape, group: int) -> tuple[int, int]:
    _, count_a, count_b = shape
    return min(group, count_a - 1), count_a + min(group, count_b - 1)


def check_group(operands: Sequence[Any], first: Sequence[Any]) -> None:
    """What a group must be beyond a valid plain call. `first` are the first group's operands."""
    if len(operands[1].shape) != 2:
        raise OperandError(f"`b` is {tuple(operands[1].shape)}, but it must be a matrix (K, N)")
    for name, x, like in zip("ab", operands, first, strict=False):
        if (x.dtype, x.device) != (like.dtype, like.device):
            raise OperandError(
                f"`{name}` is {x.dtype} on {x.device}, but in group 0 it is {like.dtype} on {like.device}",
                advice="One launch has one dtype and one device. Make a call for each.",
            )


def check_offs_keyword(fn: Any, args: Args) -> None:
    if "offs" in parameter_names(fn)[len(args) :]:
        raise OperandError(
            "`offs=` is ambiguous: it names the groups' ends, but the function has a parameter `offs` too",
            advice="Pass the function's own `offs` by position.",
        )


def named_by_group(numbers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {number_name(name, group): value for group, each in enumerate(numbers) for name, value in each.items()}


def join(
    runners: Sequence[Runner],
    trainings: Sequence[Training | None],
    reads: Sequence[Sequence[int]],
    tensors: Sequence[Tensor],
    operands: int,
    own_numbers: bool,
) -> tuple[Batch, ListTraining | None]:
    """The forward of all groups, and their training if any has one. A training brings its own runner."""
    members = []
    for group, (runner, training, own) in enumerate(zip(runners, trainings, reads, strict=True)):
        extra = len(training.runner.graph.outputs) - training.results if training else 0
        members.append(Member(group, training.runner if training else runner, own, extra))
    batch = Batch(members, own_numbers, operands)
    return batch, ListTraining(batch, trainings, tensors) if any(trainings) else None


def pack_all(packs: Sequence[tuple[Callable[[Sequence[Any]], Any], int]], outputs: Sequence[Any]) -> list[Any]:
    """Each group's result, from its `pack` and how many tensors that takes."""
    results, start = [], 0
    for pack, count in packs:
        results.append(pack(outputs[start : start + count]))
        start += count
    return results


class _GroupPlanner(Planner):
    builds, remembered = False, 8192

    def read(self, fn: Any, args: Args, kwargs: Kwargs) -> Reading:
        """By the first binding that holds, which is most often the one that the group was planned with."""
        for binding in self._bindings.get(function_key(fn), ()):
            if (inputs := binding.read(fn, args, kwargs)) is not None:
                return binding.read, inputs[0], inputs[1]
        return None, (), {}


class ListPlanner:
    def __init__(self, options: Options) -> None:
        self._groups = _GroupPlanner(options, ("a", "b"), False)
        self._calls: Memo[Call] = Memo(_CALLS)

    def run(self, shape: Shape, operands: list[Any], functions: Sequence[Function], out: Any) -> Any:
        modes = shape, modes_of(operands, out)
        try:
            key, tensors, numbers, _ = _gather(operands, [self._groups.read(*each) for each in functions])
            call = self._calls.get((modes, key))
        except (AttributeError, RuntimeError, TypeError):  # not a dense tensor: planning says which
            call = None
        if call is None:
            calls, readings = self._plan_groups(shape, operands, functions, out)
            key, tensors, numbers, places = _gather(operands, readings)
            call = self._calls.get((modes, key))
            call = call or self._calls.store((modes, key), _joined(shape, calls, tensors, places, out is None))
        return call.run(tensors, numbers, None if out is None else flat_outputs(out, call.runner))

    def compile(self, shape: Shape, operands: list[Any], functions: Sequence[Function], out: Any) -> Compiled:
        calls, readings = self._plan_groups(shape, operands, functions, out)
        _, tensors, _, places = _gather(operands, readings)
        call: Any = _joined(shape, calls, tensors, places, building=False)
        batch, outs = call.runner, () if out is None else as_outputs(flat_outputs(out, call.runner))
        executable = batch.build(tensors, outs, find_aliases(tensors, batch.names, batch.first_input, outs), False)
        compiled = Compiled(f"{batch.name}: {shape[0]} groups", list(executable.kernels), executable.report)
        if call.training is None:
            return compiled
        rehearsal, builder = Rehearsal(call.training, tensors, executable), Builder()
        if rehearsal.has_kernels:
            call.training.backward(rehearsal.saved, {}, rehearsal.outputs, launch=builder)
        return compiled.with_backward(rehearsal.described, builder)

    def _plan_groups(
        self, shape: Shape, operands: Sequence[Any], functions: Sequence[Function], out: Any
    ) -> tuple[list[Call], list[Reading]]:
        calls: list[Call] = []
        readings: list[Reading] = []
        for group in range(shape[0]):
            fn, args, kwargs = functions[min(group, len(functions) - 1)]
            a, b = (private.waited(operands[position]) for position in operand_positions(shape, group))
            with naming(group):
                check_tensor("a", a)
                check_tensor("b", b)
                check_group((a, b), (operands[0], operands[shape[1]]))
                call, tensors, numbers = self._groups.plan(fn, a, b, args, kwargs, out)
            calls.append(call)
            readings.append((call.read, tensors[2:], numbers))
        alike = len(functions) == 1 and all(call.read is calls[0].read for call in calls)
        return calls, readings[:1] if alike else readings


def _gather(operands: list[Any], readings: Sequence[Reading]) -> tuple[Any, list[Tensor], Any, list[Sequence[int]]]:
    """A call's key, tensors and numbers, and the places of each reading's tensors. One that several read comes once."""
    if len(readings) == 1:
        ((read, own, numbers),) = readings
        tensors = resolved([*operands, *own])
        return (read, signature(tensors)), tensors, numbers, [range(len(operands), len(tensors))]
    found = {id(x): x for _, own, _ in readings for x in own}
    positions = dict(zip(found, range(len(operands), len(operands) + len(found)), strict=True))
    places: list[Sequence[int]] = [tuple([positions[id(x)] for x in own]) for _, own, _ in readings]
    tensors = resolved([*operands, *found.values()])
    key = tuple([read for read, _, _ in readings]), tuple(places), signature(tensors)
    return key, tensors, named_by_group([numbers for _, _, numbers in readings]), places


def _joined(
    shape: Shape, calls: Sequence[Call], tensors: Sequence[Tensor], places: Sequence[Sequence[int]], building: bool
) -> Call:
    reads = [(*operand_positions(shape, i), *places[min(i, len(places) - 1)]) for i in range(shape[0])]
    runners, trainings = [call.runner for call in calls], [call.training for call in calls]
    joined: tuple[Any, Any] = join(runners, trainings, reads, tensors, shape[1] + shape[2], len(places) > 1)
    batch, training = joined
    counts = [len(writes) - member.extra for writes, member in zip(batch.writes, batch.members, strict=True)]
    packs: list[Any] = [(call.pack, count) for call, count in zip(calls, counts, strict=True)]
    is_flat = all(count == 1 and pack([True]) is True for pack, count in packs)
    pack = list if is_flat else functools.partial(pack_all, packs)
    return Call(batch, pack, batch.build(tensors) if building else None, training)


def flat_outputs(out: Sequence[Any], batch: Any) -> list[Any]:
    """`out` with an entry for each tensor of each group."""
    outs: list[Any] = []
    for group, (entry, writes) in enumerate(zip(out, batch.writes, strict=True)):
        with naming(group):
            own = [None] * len(writes) if entry is None else as_outputs(entry)
            if len(own) != len(writes):
                raise OperandError(f"the function returns {len(writes)} tensors, but `out` has {len(own)}")
        outs += own
    return outs
