"""Dropout in Dynamo's graph as a product with a mask, which a region can take while Inductor draws it.

So a mask is the same whatever is fused. A reentrant checkpoint relies on that: its two forwards are two graphs, and a
region may gain in only one of them.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from evtc.frontend.fx import example, insert, is_plain
from evtc.ir.symbols import sizes_of


@contextlib.contextmanager
def as_products(graph: fx.Graph) -> Iterator[set[fx.Node]]:
    """It gives the nodes that draw the masks. Each dropout that no region took is put back afterwards."""
    sizes: dict[Any, fx.Node] = {}
    rewritten = {}
    for node in list(graph.nodes):
        if isinstance(example(node), torch.SymInt):
            sizes.setdefault(example(node).node.expr, node)
        elif node.target in (F.dropout, torch.dropout):
            x, p = _drawn(*node.args, **node.kwargs)
            if p and (added := _masked(node, x, p, sizes)):
                rewritten[node] = node.target, p, added
                node.target, node.args, node.kwargs = operator.mul, (added[-1], 1 / (1 - p)), {}
    yield {each for *_, added in rewritten.values() for each in added[:-1]}
    left = set(graph.nodes)
    for node, (target, p, added) in reversed(rewritten.items()):
        if node in left and added[-1] in left:
            node.target, node.args = target, (added[-1].args[0], p, True)
            for each in reversed(added):
                if not each.users:  # a size may have found another use
                    graph.erase_node(each)


def _drawn(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True
) -> tuple[Any, float]:
    """From either function's arguments. The probability is 0 for a dropout that stays as it is."""
    is_plain = training is True and train is True and inplace is False and isinstance(p, float) and p < 1
    return input, p if is_plain else 0


def _masked(node: fx.Node, source: fx.Node, p: float, sizes: Mapping[Any, fx.Node]) -> list[fx.Node]:
    """Adds nodes, of which the last is `source` times the mask. A draw depends on the layout too."""
    x, added = example(source), []
    if not is_plain(x) or not _is_contiguous(x):
        return []
    shape = [[n] if isinstance(n, int) else _factors(n.node.expr, sizes) for n in sizes_of(x.shape)]
    if any(None in factors for factors in shape):
        return []

    def emit(function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        added.append(insert(node, function, *args, **kwargs))
        return added[-1]

    lengths = [functools.reduce(functools.partial(emit, operator.mul), factors) for factors in shape]
    ones = emit(torch.ones, lengths, dtype=x.dtype, device=x.device)
    emit(operator.mul, source, emit(operator.ne, emit(node.target, ones, p, True), 0))
    return added


def _is_contiguous(x: torch.Tensor) -> bool:
    """From the start of its memory. This adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import, and loaded by now

    step = 1
    for n, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if not (statically_known_true(n == 1) or statically_known_true(stride == step)):
            return False
        step = step * n
    return statically_known_true(x.storage_offset() == 0)


def _factors(size: Any, known: Mapping[Any, fx.Node]) -> list[Any]:
    """Of a formula in open sizes: ints, nodes, and None for any that the graph does not have."""
    factors = size.args if size.is_Mul and size not in known else [size]
    return [int(n) if n.is_Integer else known.get(n) for n in factors]
