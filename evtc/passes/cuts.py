"""Sets of values from which later ones follow without the product.

`fresh` has the nodes that are made from the product, in order, and such operands of each. `frontier` is what is wanted.
"""

import math

from evtc.ir.node import Node


def independent(fresh: dict[Node, list[Node]], frontier: set[Node]) -> list[Node]:
    """The frontier, less what follows from the rest of it."""
    chosen = []
    lost: set[Node] = set()  # what cannot be computed from the chosen
    for node, operands in fresh.items():
        if not operands or not lost.isdisjoint(operands):
            if node in frontier:
                chosen.append(node)
            else:
                lost.add(node)
    return chosen


def bottlenecks(fresh: dict[Node, list[Node]], frontier: set[Node]) -> list[Node]:
    """The nodes through which every path from the product to the frontier goes, in order."""
    last_use: dict[Node, float] = dict.fromkeys(frontier, math.inf)
    for position, node in reversed(list(enumerate(fresh))):
        if node in last_use:
            for arg in fresh[node]:
                last_use.setdefault(arg, position)
    found, reach = [], 0.0
    for position, node in enumerate(fresh):
        if node in last_use:
            if reach <= position:
                found.append(node)
            reach = max(reach, last_use[node])
    return found
