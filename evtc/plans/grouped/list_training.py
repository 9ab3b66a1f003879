"""The backward of the list forms: one launch for the groups' epilogues, one for each operand's gradients."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evtc.frontend import TensorSpec
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import held
from evtc.ir.stage import Buffer, Product
from evtc.plans.grouped.batch import Batch, Member, picker
from evtc.plans.memo import Memo
from evtc.plans.operands import ACCUMULATORS, Operands
from evtc.plans.options import Options
from evtc.plans.products import Launch, is_column_major
from evtc.plans.runner import Executable, Runner, draw_seed
from evtc.plans.training import Gradients, Training

_PATTERNS = 16  # of outputs that have gradients, kept for each call
_FUSED_TERMS = 8  # a sum of more groups' gradients is left to PyTorch


class ListTraining:
    """As `Training`, for a batch of forwards. `trainings` has None for each group that takes no gradient."""

    def __init__(self, batch: Batch, trainings: Sequence[Training | None], tensors: Sequence[Tensor]) -> None:
        self.runner, self.trainings, self.results = batch, trainings, batch.results
        self.layouts = [(tuple(x.shape), x.dtype, is_column_major(x)) for x in tensors]
        self.needs = [False] * len(tensors)
        self.constant: list[int] = []
        positions = []  # of what each group saves: among the call's tensors, then the seed, then the outputs
        for member, writes, training in zip(batch.members, batch.writes, trainings, strict=True):
            pool = [*member.reads, len(tensors), *(len(tensors) + 1 + i for i in writes)]
            positions.append([pool[i] for i in training.saved] if training else [])
            self.constant += [writes[i] for i in training.constant] if training else writes
            for position, needed in zip(member.reads, training.needs if training else (), strict=False):
                self.needs[position] |= needed
        self.saved = sorted({position for each in positions for position in each})
        slots = {position: slot for slot, position in enumerate(self.saved)}
        self.slots = [[slots[position] for position in each] for each in positions]
        self.seed = slots.get(len(tensors))
        self._pick_saved = picker(self.saved)
        self._backwards: Memo[_Backward] = Memo(_PATTERNS)

    def forward(
        self,
        tensors: Sequence[Tensor],
        numbers: Mapping[str, Any],
        seed: Tensor | None = None,
        executable: Executable | None = None,
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        if seed is None and self.runner.random:
            seed = draw_seed(tensors[0].device)
        outputs = (self.runner if executable is None else executable.run)(tensors, numbers, (), seed)
        return outputs[: self.results], self._pick_saved([*tensors, seed, *outputs])

    def backward(
        self, saved: list[Tensor], numbers: Mapping[str, Any], gradients: Gradients, *, launch: Launch | None = None
    ) -> Sequence[Tensor | None]:
        given = tuple([g is not None for g in gradients])
        backward = self._backwards.get(given) or self._backwards.store(given, _Backward(self, given))
        pool: list[Any] = [*saved, *gradients, None]
        seed = None if self.seed is None else saved[self.seed]
        for step, pick in backward.tape:
            if type(step) is Batch:
                pool += (launch or Batch.__call__)(step, pick(pool), numbers, (), seed)
            else:
                pool.append(step(*pick(pool)))
        return backward.pick_found(pool)


@dataclass(frozen=True)
class _Factor:
    """A matrix in the pool, or its transpose."""

    place: int
    transposed: bool = False

    @property
    def T(self) -> "_Factor":
        return _Factor(self.place, not self.transposed)


class _Backward:
    """The steps to take when certain outputs have gradients. Each appends its results to a pool of tensors."""

    def __init__(self, training: ListTraining, given: Sequence[bool]) -> None:
        self.training, self.batch = training, training.runner
        self.tape: list[tuple[Any, Callable[[Sequence[Any]], Sequence[Any]]]] = []
        nothing = len(training.saved) + len(given)
        self.size = nothing + 1
        self.terms: dict[int, list[int]] = defaultdict(list)  # of each tensor's gradient
        accumulators = self._epilogues(given)
        for operand in (1, 0):
            self._products(operand, accumulators)
        found = self._sums()
        self.pick_found = picker([found.get(position, nothing) for position in range(len(training.needs))])

    def _apply(self, function: Callable[..., Tensor], *places: int) -> int:
        self.tape.append((function, picker(places)))
        self.size += 1
        return self.size - 1

    def _launch(self, work: Sequence[tuple[int, Runner, Sequence[int]]]) -> list[list[int]]:
        """Run each group's runner on these places, and give those of its outputs."""
        if not work:
            return []
        members: list[Member] = []
        places: list[int] = []
        for group, runner, reads in work:
            members.append(Member(group, runner, range(len(places), len(places) + len(reads))))
            places += reads
        batch, start = Batch(members, self.batch.own_numbers), self.size
        self.tape.append((batch, picker(places)))
        self.size += batch.count
        return [[start + i for i in writes] for writes in batch.writes]

    def _epilogues(self, given: Sequence[bool]) -> dict[int, int]:
        """Finds the arguments' gradients, and gives the place of each group's accumulator's."""
        found: list[tuple[int, int, int]] = []  # a group, the position of one of its tensors, and a place
        work, steps, first = [], [], len(self.training.saved)
        for group, (training, writes) in enumerate(zip(self.training.trainings, self.batch.writes, strict=True)):
            if training is None or not (own := tuple(i for i in range(training.results) if given[writes[i]])):
                continue
            step, pool = training.step(own), [*self.training.slots[group], *(first + i for i in writes)]
            for position, place, shape in step.views:
                fits = training.shapes[training.graph.outputs[place - len(training.saved)]] == shape
                found.append((group, position, pool[place] if fits else self._apply(_as(shape), pool[place])))
            if step.results:
                work.append((group, step.runner, [pool[place] for place in step.reads]))
                steps.append(step)
        for (group, _, _), step, outputs in zip(work, steps, self._launch(work), strict=True):
            found += [(group, position, outputs[output]) for position, output in step.results]
        for group, position, place in found:
            if position:
                self.terms[self.batch.members[group].reads[position]].append(place)
        return {group: place for group, position, place in sorted(found) if not position}

    def _products(self, operand: int, accumulators: Mapping[int, int]) -> None:
        """The gradients of each `a`, or of each `b`, in its own layout."""
        work, results, options = [], [], self.batch.options
        for group, place in accumulators.items():
            training, reads = self.training.trainings[group], self.batch.members[group].reads
            if training is None or not training.needs[operand]:
                continue
            (shape, dtype, column_major), other = self.training.layouts[reads[operand]], 1 - operand
            a_shape, b_shape = (self.training.layouts[position][0] for position in reads[:2])
            rows, wide = math.prod(a_shape[:-1]), ACCUMULATORS[dtype]
            saved = self.training.slots[group][training.slot(other)]
            if len(a_shape) != 2:
                place = self._apply(_as((rows, b_shape[1])), place)
                column_major &= operand == 1
            if wide != dtype or (operand and len(a_shape) != 2):
                saved = self._apply(_as((rows, a_shape[-1]) if operand else b_shape, wide), saved)
            x, y = (_Factor(saved, True), _Factor(place)) if operand else (_Factor(place), _Factor(saved, True))
            x, y = (y.T, x.T) if column_major else (x, y)
            runner = _gemm_runner(options.plain, wide, x.transposed, y.transposed)
            work.append((group, runner, (x.place, y.place)))
            results.append(
                (reads[operand], column_major, _as(shape, dtype) if len(shape) != 2 or wide != dtype else None)
            )
        for (position, column_major, restore), (place,) in zip(results, self._launch(work), strict=True):
            place = self._apply(Tensor.t, place) if column_major else place
            self.terms[position].append(self._apply(restore, place) if restore else place)

    def _sums(self) -> dict[int, int]:
        """The place of each tensor's gradient, which is a sum if several groups read it."""
        found, positions = {}, []
        work: list[tuple[int, Runner, Sequence[int]]] = []
        for position, places in self.terms.items():
            shape, dtype, _ = self.training.layouts[position]
            if len(places) == 1:
                found[position] = places[0]
            elif len(places) > _FUSED_TERMS:
                found[position] = self._apply(_total, *places)
            else:
                work.append((len(work), _sum_runner(self.batch.options.arch, dtype, len(shape), len(places)), places))
                positions.append(position)
        return found | {position: place for position, (place,) in zip(positions, self._launch(work), strict=True)}


def _total(*terms: Tensor) -> Tensor:
    dtype = terms[0].dtype
    return torch.stack(terms).sum(0, dtype=held(dtype)).to(dtype)


def _as(shape: Sequence[int], dtype: torch.dtype | None = None) -> Callable[[Tensor], Tensor]:
    return lambda x: x.reshape(shape).to(dtype or x.dtype)


@dataclass(frozen=True)
class _Transposable(Operands):
    first_transposed: bool = False

    def _multiply(self, *operands: Buffer) -> tuple[Product, TensorSpec]:
        a, b = operands
        if self.first_transposed:
            a = Buffer(a.name, a.dtype, a.shape[::-1], a.strides[::-1], a.aligned)
        return super()._multiply(a, b)


@functools.cache
def _gemm_runner(options: Options, dtype: torch.dtype, first: bool, second: bool) -> Runner:
    accumulator = build.tensor("accum", dtype, 2)
    graph = Graph((accumulator,), (accumulator,), accumulator)
    return Runner(graph, _Transposable(("x", "y"), second, first), options, "gemm")


@functools.cache
def _sum_runner(arch: str | None, dtype: torch.dtype, rank: int, count: int) -> Runner:
    terms = tuple(build.tensor(f"term{i}", dtype, rank) for i in range(count))
    total = functools.reduce(functools.partial(build.pointwise, "add"), terms)
    return Runner(Graph(terms, (total,)), None, Options(arch), "sum")
