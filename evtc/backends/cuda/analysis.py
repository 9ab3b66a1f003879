"""Facts about a segment's body: its passes, its weight, and which values may be approximate."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

import torch

from evtc.ir import build
from evtc.ir.node import Node, walk
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.stage import Buffer, PartialReduce, Program, Segment, Store
from evtc.ir.terms import Term

# An error in the last bit of these ops' arguments can move the result by a whole step.
_STEPS = frozenset({"floor", "ceil", "round", "trunc", "sign", "floordiv", "truncdiv", "fmod", "remainder"})
_LEAF_COSTS = {"load": 1, "lookup": 4, "index": 2, "uniform": 8, "cast": 2, "row_reduce": 3}
_READS = frozenset({"load", "lookup"})
_FRAGMENT_COLUMNS = 8


def body(segment: Segment) -> Iterator[Node]:
    return walk((write.value for write in segment.writes), stop=lambda node: node.op == "scalar")


def pass_nodes(roots: Sequence[Node]) -> list[Node]:
    """What a pass evaluates to get `roots`. Row reductions among them were finished by earlier passes."""
    return list(walk(roots, stop=lambda node: node.op in ("scalar", "row_reduce")))


def reduction_passes(segment: Segment) -> list[list[Node]]:
    """The row reductions of each pass over a tile. One more pass then does all the writing."""
    ready: dict[Node, int] = {}
    passes: list[list[Node]] = []
    for node in body(segment):
        ready[node] = max((ready.get(arg, 0) for arg in node.args), default=0)
        if node.op == "row_reduce":
            if ready[node] == len(passes):
                passes.append([])
            passes[ready[node]].append(node)
            ready[node] += 1
    return passes


def takes_whole_rows(segment: Segment) -> bool:
    return any(node.op == "row_reduce" for node in body(segment))


def writes_only_rows(segment: Segment) -> bool:
    """Whether the last pass has work only at each row's first point."""
    if not all(isinstance(write, Store) and write.to.strides[-1] == 0 for write in segment.writes):
        return False
    found = fault(segment)
    return found is None or is_by_row(segment, found)


def is_by_row(segment: Segment, node: Node) -> bool:
    return node in _by_row(segment, pass_nodes([node]))


def fault(segment: Segment) -> Node | None:
    """Whether a failed check reaches what a point writes or reduces. It does not pass a `where` that drops it."""
    reached: dict[Node, Node] = {}
    ends = [write.value for write in segment.writes]
    never = build.scalar(False, torch.bool)
    for node in body(segment):
        causes = [reached.get(arg) for arg in node.args]
        if node.op == "row_reduce":
            ends += node.args
            continue
        if node.op == "where" and causes[1] is not causes[2]:
            causes[1:] = [build.pointwise("where", node.args[0], causes[1] or never, causes[2] or never)]
        elif node.op in PRIMITIVES and (check := PRIMITIVES[node.op].fault):
            causes.append(check(*map(Term, node.args)).node)
        if cause := _any_of(causes):
            reached[node] = cause
    return _any_of(map(reached.get, ends))


def _any_of(conditions: Iterable[Node | None]) -> Node | None:
    distinct = list(dict.fromkeys(filter(None, conditions)))
    return reduce(partial(build.pointwise, "or"), distinct) if distinct else None


def partials(segment: Segment) -> list[PartialReduce]:
    return [write for write in segment.writes if isinstance(write, PartialReduce)]


def weight(segment: Segment, exact: frozenset[Node]) -> int:
    """Roughly, the instructions that a point takes."""
    passes = [[node.args[0] for node in reductions] for reductions in reduction_passes(segment)]
    total = sum(
        2 if isinstance(write, Store) else 3 if write.kind in ("sum", "amax") else 9 for write in segment.writes
    )
    # A store's cost has its rounding in it.
    written = [w.value.args[0] if isinstance(w, Store) and w.value.op == "cast" else w.value for w in segment.writes]
    by_row, shared = _by_row(segment, body(segment)), 0
    for roots in [*passes, written]:
        for node in pass_nodes(roots):
            if node not in by_row:
                total += _cost(node, exact)
            elif node.op != "load":  # which is done before the mainloop
                shared += _cost(node, exact)
    return total + shared // _FRAGMENT_COLUMNS


def _cost(node: Node, exact: frozenset[Node]) -> int:
    if primitive := PRIMITIVES.get(node.op):
        return primitive.fast_cost if primitive.fast and node not in exact else primitive.cost
    if node.op == "cast" and not (node.dtype.is_floating_point or node.args[0].dtype.is_floating_point):
        return 0
    return _LEAF_COSTS.get(node.op, 0)


def guessed_nodes(segment: Segment, exact: frozenset[Node]) -> set[Node]:
    """What `Guess` in fast_math.cuh takes, of an MMA's results. A tanh's argument is small only if it was scaled."""
    of_product: set[Node] = set()
    for node in body(segment):
        if node.op == "part" or not of_product.isdisjoint(node.args):
            of_product.add(node)
    return {
        node
        for node in of_product & exact
        if node.op in ("div", "sqrt") or (node.op == "tanh" and _unconverted(node.args[0]).op in ("mul", "div"))
    }


def _unconverted(node: Node) -> Node:
    while node.op in ("convert", "cast"):
        node = node.args[0]
    return node


def _by_row(segment: Segment, nodes: Iterable[Node]) -> set[Node]:
    """The values that are made only of numbers and of loads that stay the same along a row."""
    found: set[Node] = set()
    for node in nodes:
        if node.op in _READS:
            step = segment.reads[node.attrs[0]].strides[len(segment.sizes) - 1]
            is_constant = step == 0 and found.issuperset(node.args)
        else:
            is_constant = node.op == "scalar" or (bool(node.args) and found.issuperset(node.args))
        if is_constant:
            found.add(node)
    return found


def bytes_moved(segment: Segment) -> int:
    """What the epilogue of a product reads and writes at each point, in tensors that vary by row and by column."""
    loads = [segment.reads[node.attrs[0]] for node in body(segment) if node.op == "load"]
    accesses = [*loads, *(write.to for write in segment.writes if isinstance(write, Store))]
    return sum(each.buffer.dtype.itemsize for each in accesses if each.buffer and all(each.strides[-2:]))


def is_narrow(buffer: Buffer | None) -> bool:
    return buffer is not None and buffer.dtype.is_floating_point and (buffer.dtype.itemsize <= 2 or buffer.approximate)


def exact_nodes(segment: Segment, exact_writes: Sequence[Store | PartialReduce]) -> frozenset[Node]:
    """The nodes that must do without approximations."""
    nodes = list(body(segment))
    exact = {write.value for write in exact_writes}
    for node in reversed(nodes):
        if node in exact or node.op in _STEPS or not node.dtype.is_floating_point:
            exact.update(node.args)
    return frozenset(exact | {node for node in logit_nodes(segment) if node.op == "div"})


def logit_nodes(segment: Segment) -> list[Node]:
    """What goes into a value whose peak may be found by one kernel and subtracted by another.

    Its arithmetic must round alike in both: under a mask of -1e9, the last bit is a factor of exp(64).
    """
    nodes = list(body(segment))
    exponents = [_unconverted(node.args[0]) for node in nodes if node.op == "exp"]
    logits = [node.args[0] for node in exponents if node.op == "sub"]
    logits += [node.args[0] for node in nodes if node.op == "row_reduce" and node.attrs[0] == "sumexp"]
    return pass_nodes(logits + [write.value for write in partials(segment) if write.kind == "sumexp"])


def exact_by_stage(program: Program, precise: bool) -> list[list[frozenset[Node]]]:
    """`exact_nodes` of each segment. A temporary must be exact only if an exact value is made from it."""
    needed = {buffer for buffer in program.buffers if not is_narrow(buffer)}
    result = []
    for stage in reversed(program.stages):
        found = []
        for segment in stage.segments:
            writes = [write for write in segment.writes if precise or _destination(write) in needed]
            found.append(exact_nodes(segment, writes))
        for segment, exact in zip(stage.segments, found, strict=True):
            needed.update(b for node in exact if node.op in _READS and (b := segment.reads[node.attrs[0]].buffer))
        result.append(found)
    return result[::-1]


def _destination(write: Store | PartialReduce) -> Buffer | None:
    return (write.to if isinstance(write, Store) else write.to[0]).buffer
