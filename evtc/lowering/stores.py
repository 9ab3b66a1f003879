"""The values that go through memory whatever the layout: for right results, or so that work stays linear."""

from collections import Counter, defaultdict

from evtc.ir.node import VIEWS, Node
from evtc.lowering.problem import Problem

_MAX_CHAIN = 48  # of the weights below, along a path on which nothing is stored
_CHAIN_WEIGHTS = {"reduce": 4, "cat": 6, "reshape": 1}
_MAX_TAPS = 8  # shared nodes that one reduction reads, for each of them to weigh 1 more
_MAX_NESTS, _LARGE = 32, 64  # no more nests than the first compute a formula of as many nodes as the second
_SMALL_JOB = 2**14  # nodes that are computed in all


def values_to_store(problem: Problem) -> set[Node]:
    stored = _links(problem) | _wide_cats(problem) | _compared_with_extremes(problem) | _reduced_by_group(problem)
    return stored | _widely_shared(problem, stored)


def _links(problem: Problem) -> set[Node]:
    """The shared values to store, so that no nest computes again a long chain of nodes that have nests of their own."""
    users = Counter(arg for node in problem.position for arg in problem.operands(node))
    tapped = _tapped(problem, users)
    depth: dict[Node, int] = {}
    stored = set()
    for node in problem.position:
        weight = _CHAIN_WEIGHTS.get(node.op, 0) + (node in tapped)
        depth[node] = max((depth[arg] for arg in problem.operands(node)), default=0) + weight
        if depth[node] >= _MAX_CHAIN and users[node] > 1:
            stored.add(node)
            depth[node] = 0
    return stored


def _tapped(problem: Problem, users: Counter[Node]) -> set[Node]:
    """The shared nodes that small reductions read. One that gathers a whole chain computes it only once."""
    tapped: set[Node] = set()
    for root in (node for node in problem.position if node.op == "reduce"):
        shared, branch = set(), [root]
        while branch:
            for arg in problem.operands(branch.pop()):
                if users[arg] > 1:
                    shared.add(arg)
                elif arg.op != "reduce":
                    branch.append(arg)
        tapped.update(shared if len(shared) <= _MAX_TAPS else ())
    return tapped


def _wide_cats(problem: Problem) -> set[Node]:
    """Those whose pieces must not each compute the rest of a large graph."""
    most = max(_MAX_NESTS, _SMALL_JOB // max(len(problem.position), 1))
    return {node for node in problem.position if node.op == "cat" and len(node.args) > most}


def _widely_shared(problem: Problem, stored: set[Node]) -> set[Node]:
    """The further values to store, so that no large formula is computed by very many nests."""
    size: dict[Node, int] = {}  # of a node's formula written out, as far as that matters
    for node in problem.position:
        operands = (1 if arg in stored or arg.op == "reduce" else size[arg] for arg in problem.operands(node))
        size[node] = min(1 + sum(operands), _LARGE)
    found = set()
    nests: dict[Node, set[object]] = defaultdict(set)  # those that would compute each node
    for node, to in problem.outputs:
        nests[node].add(to)
    for node in reversed(problem.position):
        own = nests.pop(node, set())
        if len(own) > _MAX_NESTS and size[node] == _LARGE:
            found.add(node)
        if node in found or node in stored or node.op == "reduce":
            own = {node}
        for number, arg in enumerate(problem.operands(node)):
            if size[arg] == _LARGE:
                nests[arg] |= own
                if node.op == "cat" and number:  # it cuts one more piece off the loop
                    nests[arg].add((node, number))
    return found


def _reduced_by_group(problem: Problem) -> set[Node]:
    """The values to store, since a kernel with a product cannot reduce them over a group's rows."""
    reduces = (node for node in problem.after_product if node.op == "reduce")
    return {node.args[0] for node in reduces if problem.reduces_group(node)}


def _compared_with_extremes(problem: Problem) -> set[Node]:
    """The values to store so that they equal their own maximum: two kernels may compute one formula differently."""
    stored = set()
    for node in problem.position:
        for x, extreme in (node.args, node.args[::-1]) if node.op == "eq" else ():
            while extreme.op == "reduce" and extreme.args[0] is not x:  # over a group's rows, it takes two steps
                extreme = extreme.args[0]
            if extreme.op == "reduce" and x.dtype.is_floating_point:
                source = x
                while source.op in VIEWS or source.op in ("convert", "detach"):
                    source = source.args[0]
                if source.op != "input":
                    stored.add(x)
    return stored
