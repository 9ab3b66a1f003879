"""Runs a graph for each group, all in the same launches."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from evtc import interpreter
from evtc.errors import EvtcError, OperandError
from evtc.ir.stage import Buffer, Product, Program, Target
from evtc.passes.members import for_group
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import allows_tf32
from evtc.plans.outputs import find_aliases
from evtc.plans.runner import Aliases, Executable, Lowering, Outs, Runner, build_program, cuda_target

_LAYOUTS = 16  # kept for each batch
_LOWERINGS: "Memo[_Lowered]" = Memo(8192)  # of single groups, which come back in other batches


@contextmanager
def naming(group: int) -> Iterator[None]:
    """An error within says which group it is about."""
    try:
        yield
    except EvtcError as error:
        error.reason = f"in group {group}, {error.reason}"
        error.args = (error.reason,)
        raise


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function from a list to its items at these positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


@dataclass(frozen=True)
class Member:
    group: int
    runner: Runner
    reads: Sequence[int]  # the positions of the runner's tensors among the batch's
    extra: int = 0  # how many of its last outputs are only for a backward


class Batch:
    """Like a `Runner`, for tensors of one set of shapes and dtypes. Its first `first_input` tensors are operands.

    Its outputs are each member's in turn, and then each one's extra ones. With `own_numbers`, each member reads
    numbers that are named for its group.
    """

    def __init__(self, members: Sequence[Member], own_numbers: bool = False, first_input: int = 0) -> None:
        self.members, self.own_numbers, self.first_input = members, own_numbers, first_input
        self.options, self.name = members[0].runner.options, members[0].runner.name
        self.random = any(member.runner.graph.seed is not None for member in members)
        counts = [len(member.runner.graph.outputs) - member.extra for member in members]
        starts = list(accumulate([*counts, *(member.extra for member in members)], initial=0))
        self.results, self.count = starts[len(members)], starts[-1]
        runs = [range(*pair) for pair in pairwise(starts)]
        self.writes = [[*first, *extra] for first, extra in zip(runs, runs[len(members) :], strict=False)]
        self._executables: Memo[Executable] = Memo(_LAYOUTS)

    @functools.cached_property
    def names(self) -> list[str]:
        names: dict[int, str] = {}
        for member in self.members:
            for position, name in zip(member.reads, member.runner.names, strict=True):
                names[position] = name if position in names else f"{name}[{member.group}]"
        return [names[position] for position in range(len(names))]

    def __call__(
        self, tensors: Sequence[Tensor], numbers: Mapping[str, Any], outs: Outs = (), seed: Tensor | None = None
    ) -> list[Tensor]:
        aliases = find_aliases(tensors, self.names, self.first_input, outs) if outs else ()
        layouts = *[x.stride() for x in tensors], *[x.data_ptr() & 15 for x in tensors]
        key = layouts, signature(outs), aliases, tensors[0].device, allows_tf32()
        executable = self._executables.get(key) or self._executables.store(key, self.build(tensors, outs, aliases))
        return executable.run(tensors, numbers, outs, seed)

    def build(
        self, tensors: Sequence[Tensor], outs: Outs = (), aliases: Aliases = (), running: bool = True
    ) -> Executable:
        first = self.members[0]
        device = first.runner.device([tensors[i] for i in first.reads])
        machine = self.options.machine(device, running)
        lowered = list(self._lowerings(tensors, outs, aliases, device, machine is not None))
        buffers = [zip(writes, x.lowering.outputs, strict=True) for writes, x in zip(self.writes, lowered, strict=True)]
        outputs = tuple(map(dict(pair for each in buffers for pair in each).__getitem__, range(self.count)))
        executable = functools.partial(Executable, device, outputs, self.random)
        if running and device.type == "meta":
            return executable(lambda tensors, numbers: None)

        # An executable is run on the batch's tensors, the seed if there is one, and the outputs.
        seed, start = [len(tensors)], len(tensors) + self.random
        places = [
            [*member.reads, *seed * (member.runner.graph.seed is not None), *(start + i for i in writes)]
            for member, writes in zip(self.members, self.writes, strict=True)
        ]
        unaligned = frozenset[str]().union(*(each.unaligned for each in lowered))
        programs = [
            functools.partial(each.program, unaligned, member.group, self.own_numbers)
            for member, each in zip(self.members, lowered, strict=True)
        ]
        if machine is None or any(member.runner.has_float64 for member in self.members):
            reason = "CPU tensors run" if machine is None else "float64 runs"
            run = functools.partial(_interpret, [each(interpreter.TARGET) for each in programs], places)
            return executable(run, report=[f"no kernel: {reason} in the interpreter"])
        from evtc.plans import cuda

        target = cuda_target(self.options, machine, [each.lowering for each in lowered])
        pick, lower = picker([i for each in places for i in each]), functools.partial(cuda.together, programs)
        inputs = pick([*tensors, *[None] * (self.random + self.count)])
        built = build_program(lower, target, self.options, self.name, inputs, device, listed=True)
        return executable(lambda tensors, numbers: built.run(pick(tensors), numbers), built.kernels, built.report)

    def _lowerings(
        self, tensors: Sequence[Tensor], outs: Outs, aliases: Aliases, device: torch.device, for_gpu: bool
    ) -> Iterator["_Lowered"]:
        self._check_aliases(aliases)
        for member, writes in zip(self.members, self.writes, strict=True):
            runner, own, own_outs = member.runner, [tensors[i] for i in member.reads], [outs[i] for i in writes if outs]
            pairs = tuple(
                (writes.index(out), index)
                for out, position in aliases
                for index, read in enumerate(member.reads)
                if read == position
            )
            offsets = tuple(x.storage_offset() for x in own if x.is_meta)  # which stand for their addresses
            key = runner, signature([*own, *own_outs]), offsets, pairs, device, for_gpu
            if (lowered := _LOWERINGS.get(key)) is None:
                with naming(member.group):
                    if (other := runner.device(own)) != device:
                        raise OperandError(f"the tensors are on {other}, but the first group's are on {device}")
                    lowered = _LOWERINGS.store(key, _Lowered(runner.lowering(own, own_outs, pairs, device, for_gpu)))
            yield lowered

    def _check_aliases(self, aliases: Aliases) -> None:
        for member, writes in zip(self.members, self.writes, strict=True):
            for out, position in aliases:
                if position in member.reads and out not in writes:
                    raise OperandError(
                        f"`out` overwrites `{self.names[position]}`, which group {member.group} reads",
                        advice="A group's output may be one of its own arguments, if no other group reads it.",
                    )


def _interpret(
    programs: Sequence[Program], places: Sequence[Sequence[int]], tensors: Sequence[Tensor], numbers: Mapping[str, Any]
) -> None:
    for program, positions in zip(programs, places, strict=True):
        interpreter.run(program, [tensors[position] for position in positions], numbers)


class _Lowered:
    """One group's lowering, and the programs that have been made of it."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        operands = (lowering.product.a, *lowering.product.b) if lowering.product else ()
        buffers = (*operands, *lowering.inputs.values(), *lowering.outputs)
        self.unaligned = {buffer.name for buffer in buffers if not _has_aligned_rows(buffer)}
        self._programs: Memo[Program] = Memo(_LAYOUTS)

    def program(self, unaligned: Collection[str], group: int, own_numbers: bool, target: Target) -> Program:
        """A tensor that is unaligned in one group counts as unaligned in all, so that they can share their code."""
        key: Any = unaligned, target
        program = self._programs.get(key) or self._programs.store(key, _marked(self.lowering, unaligned)(target))
        return for_group(program, group, own_numbers)


def _has_aligned_rows(buffer: Buffer) -> bool:
    steps = (stride for size, stride in zip(buffer.shape, buffer.strides, strict=True) if size > 1 and stride > 1)
    return 0 in buffer.shape or (buffer.aligned and not any(step * buffer.dtype.itemsize % 16 for step in steps))


def _marked(lowering: Lowering, unaligned: Collection[str]) -> Lowering:
    def marked(buffer: Buffer) -> Buffer:
        return replace(buffer, aligned=False) if buffer.name in unaligned else buffer

    product = lowering.product and Product(marked(lowering.product.a), tuple(map(marked, lowering.product.b)))
    inputs = {node: marked(buffer) for node, buffer in lowering.inputs.items()}
    return replace(lowering, product=product, inputs=inputs, outputs=tuple(map(marked, lowering.outputs)))
