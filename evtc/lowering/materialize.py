"""Chooses what the product's stage stores for the nodes that must wait for a later one: the fewest bytes."""

import math
from collections.abc import Collection

import torch

from evtc.ir.node import Node, compute_dtype, is_exact
from evtc.ir.stage import WARP_ROW, Buffer
from evtc.lowering import reductions
from evtc.lowering.nests import temporary
from evtc.lowering.problem import Problem
from evtc.lowering.pull import Materialized, Pull
from evtc.passes.cuts import bottlenecks, independent

_EXACT = frozenset({"reshape", "expand", "permute", "slice", "detach"})  # they change no value


def choose_materialized(problem: Problem, pull: Pull, barriers: Collection[Node]) -> Materialized:
    """`barriers` are reductions and stored values that the product's stage would need before it has finished them."""
    costs = _Costs(problem)
    # A row's reduction can be done by the kernel that uses it, which saves a launch but may need more stored.
    rows = {node for node in barriers if _reduces_rows(problem, node)}
    # It takes like reductions of the arguments too, such as a norm's statistics, which would need their own kernel.
    shapes = [problem.shapes[node.args[0]] for node in problem.position if node in rows]
    early = (node for node in problem.position if node not in problem.after_product and _reduces_rows(problem, node))
    rows.update(x for x in early if (shape := problem.shapes[x.args[0]]) in shapes and shape[-1] <= WARP_ROW)
    with_rows, without = (_cheapest(problem, pull, costs, barriers, late) for late in (rows, set()))
    nodes, late = without if 2 * costs.total(without[0]) < costs.total(with_rows[0]) else with_rows
    return Materialized({node: costs.buffer(node) for node in nodes}, frozenset(late))


def _reduces_rows(problem: Problem, node: Node) -> bool:
    if node.op != "reduce":
        return False
    shape, dims = problem.shapes[node.args[0]], node.attrs[1:]
    cols = math.prod(shape[dim] for dim in dims)
    trailing = cols == math.prod(shape[min((dim for dim in dims if shape[dim] > 1), default=0) :])
    return trailing and reductions.suits_row_kernel(math.prod(problem.shapes[node]), cols)


def _cheapest(
    problem: Problem, pull: Pull, costs: "_Costs", barriers: Collection[Node], late: set[Node]
) -> tuple[list[Node], set[Node]]:
    """The nodes to store, and those that run late: the given ones, and all that wait for a barrier."""
    late = set(late)
    frontier: set[Node] = set()
    fresh: dict[Node, list[Node]] = {}  # early nodes that exist only beside the accumulator, and such operands of each
    for node in problem.position:
        if node not in pull.reached:
            continue
        operands = problem.operands(node)
        if node in late or any(arg in late or arg in barriers for arg in operands):
            late.add(node)
            frontier.update(arg for arg in operands if arg in fresh)
        elif node not in pull.in_memory and (node is problem.product or any(arg in fresh for arg in operands)):
            fresh[node] = [arg for arg in operands if arg in fresh]
    candidates = [_nearest(fresh, frontier, costs), *([node] for node in reversed(bottlenecks(fresh, frontier)))]
    return min(candidates, key=costs.total), late


def _nearest(fresh: dict[Node, list[Node]], frontier: set[Node], costs: "_Costs") -> list[Node]:
    """The frontier, less what follows from the rest of it. A view or a widening gives way to what it is made of."""
    frontier = set(frontier)
    for node in reversed(fresh):
        if node in frontier and (node.op in _EXACT or node.op in ("convert", "cast")):
            source = fresh[node][0]
            if costs.total([source]) < costs.total([node]):
                frontier.remove(node)
                frontier.add(source)
    return independent(fresh, frontier)


class _Costs:
    """Where a node's value would be kept, and the bytes that this moves."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.feed_wide_outputs = problem.ancestors(node for node, to in problem.outputs if to.dtype.itemsize > 2)
        self.outputs: dict[Node, Buffer] = {}
        for node, to in problem.outputs:
            for each in (node, node.args[0]) if node.op == "cast" else (node,):
                if each.dtype == to.dtype and (is_exact(each) or self.may_round(each)):
                    self.outputs.setdefault(each, to)

    def may_round(self, node: Node) -> bool:
        """Eager rounds here too, and no output has the precision to show that we did."""
        return self.problem.graph.may_round and node.dtype.itemsize == 2 and node not in self.feed_wide_outputs

    def dtype(self, node: Node) -> torch.dtype:
        # float16 could overflow where float32 does not.
        narrow = is_exact(node) or (node.dtype == torch.bfloat16 and self.may_round(node))
        return node.dtype if narrow else compute_dtype(node.dtype)

    def buffer(self, node: Node) -> Buffer:
        return self.outputs.get(node) or temporary(self.problem.name(node), self.dtype(node), self.problem.shapes[node])

    def total(self, nodes: Collection[Node]) -> int:
        """A temporary is written and read; an output only read."""
        sizes = (node.dtype.itemsize if node in self.outputs else 2 * self.dtype(node).itemsize for node in nodes)
        return sum(size * math.prod(self.problem.shapes[node]) for node, size in zip(nodes, sizes, strict=True))
