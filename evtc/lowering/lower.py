"""A graph and one call's buffers become a program of stages.

`pull` makes a loop nest of each output and each reduction. `columns` groups the nests that read the accumulator, and
`materialize` chooses what they store for any that must wait. `staging` fuses and orders the rest, and `segments` gives
each group its body and its axes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from evtc.ir.accesses import looked_up
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.stage import Access, Buffer, Product, Program, Segment, Stage, Store, Target
from evtc.lowering.columns import Unmappable, group_by_columns
from evtc.lowering.groups import Group
from evtc.lowering.materialize import choose_materialized
from evtc.lowering.nests import Nest, copy, temporary
from evtc.lowering.problem import Problem
from evtc.lowering.pull import Materialized, Pull
from evtc.lowering.sharing import share_passes
from evtc.lowering.staging import Stager
from evtc.lowering.stores import values_to_store
from evtc.passes.one_pass import in_one_pass

_ATTEMPTS = 3


def lower(
    graph: Graph,
    product: Product | None,
    inputs: Mapping[Node, Buffer],
    outputs: Sequence[Buffer],
    target: Target,
    aliases: Collection[tuple[int, Node]] = (),
) -> Program:
    """The stages that compute `graph`. The program's buffers are the product's, `inputs`' in order, then `outputs`.

    `inputs` has each tensor input but the accumulator (the seed too), and `aliases` a pair (output's position, input)
    wherever an output is the very tensor of an input.
    """
    graph = in_one_pass(graph)
    detours: dict[Buffer, Buffer] = {}  # outputs that are copied into place last, since their old values are read
    while True:
        problem = Problem(graph, product, inputs, [detours.get(output, output) for output in outputs])
        stager = Stager(target, problem.accumulator, [*outputs, *detours.values()])
        stager.add(*_nests(problem, target))
        stager.add([], [nest for output, detour in detours.items() for nest in copy(detour, output)])
        stages = stager.stages()
        unsafe = [outputs[i] for i, node in aliases if _is_overwritten_early(stages, inputs[node], outputs[i])]
        unsafe = [output for output in unsafe if output not in detours]
        if not unsafe:
            break
        detours.update((output, temporary(f"new_{output.name}", output.dtype, output.shape)) for output in unsafe)
    buffers = (*(product.buffers if product else ()), *inputs.values(), *outputs)
    written = dict.fromkeys(to.buffer for stage in stages for segment in stage.segments for to in _written(segment))
    given = set(buffers)
    return Program(buffers, tuple(each for each in written if each is not None and each not in given), stages)


def _nests(problem: Problem, target: Target) -> tuple[list[Group], list[Nest]]:
    """The groups that compute the product, and the other nests. All is first tried in one kernel."""
    stored, materialized = values_to_store(problem), Materialized()
    if problem.accumulator is None or problem.product is None:
        return [], share_passes(Pull(problem, stored, materialized).nests)
    barriers: set[Node] = set()
    for _ in range(_ATTEMPTS):
        pull = Pull(problem, stored, materialized)
        try:
            groups, rest = group_by_columns(pull.nests, problem.accumulator, target)
        except Unmappable:
            break
        unready = {buffer for buffer, owner in pull.owners.items() if owner in problem.after_product}
        lacking = {each for group in groups for nest in group.nests for each in group.lacks(nest, unready)}
        if not lacking:
            return groups, rest
        barriers.update(owner for buffer, owner in pull.owners.items() if buffer in lacking)
        stored, materialized = pull.stored, choose_materialized(problem, pull, barriers)
    # With the whole product in memory, every graph maps.
    return group_by_columns(
        Pull(problem, stored | {problem.product}, Materialized()).nests, problem.accumulator, target
    )


def _written(segment: Segment) -> Iterator[Access]:
    for write in segment.writes:
        yield from (write.to,) if isinstance(write, Store) else write.to


def _is_overwritten_early(stages: Sequence[Stage], old: Buffer, new: Buffer) -> bool:
    """Whether an element of `old` may be read after `new`, the same tensor, is written, other than at that point."""
    started = False
    for stage in stages:
        writes = [[to for to in _written(segment) if to.buffer is new] for segment in stage.segments]
        started = started or any(writes)
        for segment, tos in zip(stage.segments, writes, strict=True) if started else ():
            # A value for each row is read by every column, while one of them writes it.
            safe = {(to.offset, to.strides) for to in tos if to.strides[-1] or segment.sizes[-1] == 1}
            if any(read.buffer is old and (read.offset, read.strides) not in safe for read in segment.reads):
                return True
            if any(segment.reads[i].buffer is old for i in looked_up(write.value for write in segment.writes)):
                return True
    return False
