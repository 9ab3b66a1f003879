"""The sizes of a graph's nodes in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from evtc.ir import symbols
from evtc.ir.host import apply
from evtc.ir.node import Node, walk
from evtc.ir.operators import operator_of

Shape = tuple[int, ...]

# Stands for the number of a group's rows, which only the device knows. It is a prime just short of a kernel's longest
# axis, so lowering never factors, cuts or merges such an axis, and can tell it by its size.
ROWS = 2_147_418_083


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """The common shape of shapes that broadcast. The frontend has checked that they do."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((n for n in sizes if not symbols.is_one(n)), 1) for sizes in zip(*padded, strict=True))


class Shapes:
    """Gives `shapes[node]` for any tensor built on the inputs, and `shapes.value(node)` for a size."""

    def __init__(self, inputs: Mapping[Node, Shape]) -> None:
        self._facts: dict[Node, Any] = dict(inputs)

    def __getitem__(self, node: Node) -> Shape:
        return self.value(node)

    def __setitem__(self, node: Node, shape: Shape) -> None:
        self._facts[node] = shape

    def value(self, node: Node) -> Any:
        """A host node's value, or None where that depends on a run-time `number`."""
        facts = self._facts
        if node not in facts:
            for each in walk([node], stop=facts.__contains__):
                if each not in facts:
                    facts[each] = _RULES.get(each.op, _pointwise)(each, *(facts[arg] for arg in each.args))
        return facts[node]


def _pointwise(node: Node, *shapes: Shape) -> Shape:
    return broadcast(shapes)


def _matmul(node: Node, a: Shape, *others: Shape) -> Shape:
    parts = others[: node.attrs[0]]
    return (*broadcast([x[:-2] for x in (a, *others)]), a[-2], sum(part[-1] for part in parts))


def _host(node: Node, *values: Any) -> Any:
    if any(value is None for value in values):
        return None
    return symbols.exact(node.attrs[0], values) if symbols.is_open(values) else apply(node.attrs[0], values)


def resized(shape: Shape, dims: Iterable[int], size: int) -> Shape:
    return tuple(size if dim in dims else n for dim, n in enumerate(shape))


_RULES: dict[str, Callable[..., Any]] = {
    "const": lambda node: node.attrs[0],
    "known": lambda node: node.attrs[0],
    "number": lambda node: None,
    "size": lambda node, x: x[node.attrs[0]],
    "host": _host,
    "scalar": lambda node, value: (),
    "bound": lambda node: (),
    "iota": lambda node, n: (n,),
    "random": lambda node, seed, *sizes: sizes,
    "reshape": lambda node, x, *sizes: sizes,
    "expand": lambda node, x, *sizes: sizes,
    "permute": lambda node, x: tuple(x[dim] for dim in node.attrs),
    "slice": lambda node, x, start, length: resized(x, node.attrs[:1], length),
    "cat": lambda node, *xs: resized(xs[0], node.attrs, sum(x[node.attrs[0]] for x in xs)),
    "take": lambda node, table, index, *inverse: (*index[:-1], *table[1:]),
    "matmul": _matmul,
    "call": lambda node, *facts: operator_of(node).shapes(*facts),
    "result": lambda node, shapes: shapes[node.attrs[0]],
    "reduce": lambda node, x: resized(x, node.attrs[1:], 1),
}
