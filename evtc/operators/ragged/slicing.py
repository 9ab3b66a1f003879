"""Which of a function's tensors a ragged call slices with its rows. Their uses decide that, and their sizes do not."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from evtc import private
from evtc.errors import EpilogueError, EvtcError, OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.spec import GroupSpec
from evtc.frontend.values import Complex, Value
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.rows import RowCheck
from evtc.ir.shapes import ROWS, Shapes
from evtc.ir.symbols import example

Result = TypeVar("Result")
_MOST_PARSES = 1024
_ALL_ROWS = "A tensor that meets a group's rows must have all of `a`'s along its first dimension."


def with_fewest_sliced(parse: Callable[[TensorSpec], Result], accumulator: TensorSpec, advice: str = "") -> Result:
    """Parses with no unmarked tensor sliced, and again with more each time that an op fails for the lack of them.

    No size equals `ROWS`, so a use that lines a whole tensor's rows up with the accumulator's always fails.
    """
    if not isinstance(accumulator, GroupSpec) or accumulator.total is None:
        return parse(accumulator)
    choices: list[frozenset[str]] = [frozenset()]
    errors: list[tuple[int, EvtcError]] = []  # each with how far its parse got
    for sliced in choices:
        attempt = replace(accumulator, sliced=sliced, running=[])
        try:
            return parse(attempt)
        except EvtcError as error:
            operands = [x for x in private.tree_leaves(attempt.running) if isinstance(x, Value)]
            errors.append((len(operands[0].tracer.origins) if operands else ROWS, error))
        wider = (sliced | names for names in _suspects(operands, example(accumulator.total)))
        choices += [each for each in dict.fromkeys(wider) if each not in choices][: _MOST_PARSES - len(choices)]
    raise naming_rows(max(reversed(errors), key=lambda pair: pair[0])[1], _ALL_ROWS, advice)


def _suspects(operands: Sequence[Value], total: int) -> Iterator[frozenset[str]]:
    """For each dimension of size `total`, the tensors whose rows lie along it."""
    for x in (each.real if isinstance(each, Complex) else each for each in operands):
        for dim in (dim for dim, n in enumerate(x.sizes) if example(n) == total):
            names = sorted(node.attrs[0] for node, own in sources(x.node, dim, x.tracer.shapes) if own == 0)
            if total == 1:  # the others may broadcast
                yield from (frozenset([name]) for name in names)
            else:
                yield frozenset(names)


def sources(root: Node, dim: int, shapes: Shapes) -> set[tuple[Node, int]]:
    """The inputs' dimensions that lie along one of a node's."""
    found, pending = {(root, dim)}, [(root, dim)]
    while pending:
        new = set(_carried(*pending.pop(), shapes)) - found
        found |= new
        pending += new
    return {(node, dim) for node, dim in found if node.op == "input"}


def _carried(node: Node, dim: int, shapes: Shapes) -> Iterator[tuple[Node, int]]:
    """The dimensions of other nodes that this one of a node's is made from."""
    shape, sizes = shapes[node], [arg for arg in node.args if arg.is_host]
    if node.op in ("iota", "random", "expand", "reshape") and sizes[dim].op == "size":
        yield sizes[dim].args[0], sizes[dim].attrs[0]
    if node.op == "take":
        table, index = node.args[:2]
        yield (index, dim) if dim < index.rank - 1 else (table, dim - index.rank + 2)
    operands = [] if node.op in ("random", "take") else node.operands
    if node.op == "matmul" and dim >= node.rank - 2:  # its rows are the left operand's, and its columns the others'
        operands = operands[:1] if dim == node.rank - 2 else operands[1:]
    for arg in operands:
        if node.op == "reshape":
            dims = [d for d in range(arg.rank) if math.prod(shapes[arg][:d]) == math.prod(shape[:dim])]
        else:
            dims = [node.attrs[dim] if node.op == "permute" else dim + arg.rank - node.rank]
        yield from ((arg, d) for d in dims if d >= 0 and shapes[arg][d] == shape[dim])


def _has_rows(node: Node, shapes: Shapes) -> bool:
    return not node.is_host and ROWS in shapes[node]


def naming_rows(error: EvtcError, *advice: str) -> EvtcError:
    """It then speaks of a group's rows, and not of the number that stands for them."""
    if str(ROWS) in error.reason:
        error.reason = error.reason.replace(str(ROWS), "rows")
        error.args = (error.reason,)
        error.advice = "\n".join(filter(None, [error.advice, *advice]))
    return error


def for_single_row(graph: Graph, shapes: Shapes, whole: Sequence[Node]) -> Shapes:
    """In a call of one row, a whole tensor of one row broadcasts, so no op has failed to say that it is sliced.

    It is sliced if that changes nothing, as it may then be `out` too. If a result would tell, the call is refused.
    """
    inputs = {node: shapes[node] for node in graph.inputs if not node.is_host}
    single = [node for node in whole if shapes[node][:1] == (1,)]
    for chosen in [*([node] for node in single), *[single] * (len(single) > 1)]:
        sliced = inputs | {node: (ROWS, *inputs[node][1:]) for node in chosen}
        before, after = Shapes(inputs), Shapes(sliced)
        if not _holds(graph, after):
            continue
        changed = {node for node in graph.nodes() if not node.is_host and before[node] != after[node]}
        if not any(_has_rows(node, before) and not changed.isdisjoint(node.args) for node in graph.nodes()):
            continue
        totals = {node for node in graph.nodes() if _covers_rows(node, changed, after)}
        stacked = [node for node in graph.outputs if not _has_rows(node, before)]
        if not changed.isdisjoint(stacked) or not totals.isdisjoint(walk(stacked)):
            name = next(node.attrs[0] for node in chosen if node in changed)
            raise OperandError(
                f"`{name}` has one row, as `a` does, and the results depend on whether it is sliced or shared",
                advice=f"Pass evtc.per_row({name}) to slice it, or {name}[0] to share it among the groups.",
            )
        inputs = inputs if totals else sliced
    return Shapes(inputs)


def _covers_rows(node: Node, among: set[Node], shapes: Shapes) -> bool:
    """Whether it reduces or counts the rows of one of `among`."""
    if node.op == "scalar":
        sizes = (each for each in walk([node], lambda each: each.op == "size") if each.op == "size")
        return any(each.args[0] in among and shapes.value(each) == ROWS for each in sizes)
    return node.op in ("reduce", "matmul") and not among.isdisjoint(node.args) and ROWS not in shapes[node]


def _holds(graph: Graph, shapes: Shapes) -> bool:
    """Whether a graph that was parsed with some rows whole is also one for these shapes."""
    rows = RowCheck(shapes)
    for node in graph.nodes():
        try:
            rows.check(node, None)
        except EpilogueError:
            return False
        if node.op == "matmul" and any(shapes[b][-2] != shapes[node.args[0]][-1] for b in node.args[1:]):
            return False
        if node.is_host or node.op in ("reshape", "permute", "slice", "reduce", "random", "take", "matmul"):
            continue
        for arg in node.operands:
            pairs = zip(reversed(shapes[arg]), reversed(shapes[node]), strict=False)
            if any(n != m and (n != 1 or node.op == "cat") for n, m in pairs if ROWS in (n, m)):
                return False
    return True
