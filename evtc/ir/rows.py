"""What may be done with a ragged group's rows: their dimension is carried, broadcast, transposed or reduced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from evtc.errors import EpilogueError, Origin
from evtc.ir.node import Node, walk
from evtc.ir.shapes import ROWS, Shape, Shapes

_OTHER_ROWS = (1, 2)  # a formula with no steps or bends that is the same for these and for ROWS is constant
_SMOOTH = frozenset({"add", "sub", "mul", "neg", "pos", "int"})
_LONGEST_ROW = ROWS // 2  # so that a position in a temporary tells its multiples of ROWS from the rest
_ADVICE = (
    "A group's rows are counted only on the device. They can be broadcast, transposed and reduced, but not sliced, "
    "joined or reshaped. For those, pass lists of operands."
)


class RowCheck:
    """Refuses any node with a size that depends on the rows and is not just their number."""

    def __init__(self, shapes: Shapes, is_input: Callable[[Node], bool] = lambda node: node.op == "input") -> None:
        self._is_input = is_input
        self._shapes, self._others = shapes, {rows: Shapes({}) for rows in _OTHER_ROWS}
        self._smooth: set[Node] = set()
        self._checked: set[Node] = set()

    def check(self, root: Node, origin: Origin | None) -> None:
        """It and all that it is made of."""
        for node in walk([root], stop=lambda node: node in self._checked or self._is_input(node)):
            if node not in self._checked and not node.is_host:
                self._check(node, origin)
            self._checked.add(node)

    def check_extent(self, size: Node, origin: Origin | None, along: int = ROWS) -> None:
        """A size or a position is either fixed, or the number of rows. The latter cuts no dimension but theirs."""
        self.check(size, origin)
        if self._is_smooth(size):
            value = self._shapes.value(size)
            wanted = {rows: rows if value == ROWS == along else value for rows in self._others}
            if all(other.value(size) == wanted[rows] for rows, other in self._others.items()):
                return
        raise EpilogueError("this cuts across the rows of a ragged group", origin, _ADVICE)

    def _check(self, node: Node, origin: Origin | None) -> None:
        if node.op == "call":  # attention and ragged calls are refused before they get here
            advice = "Write F.cross_entropy(F.linear(x, weight), target)."
            raise EpilogueError("a ragged call's function cannot call linear_cross_entropy", origin, advice)
        if node.op == "take" and ROWS in self._shapes[node.args[0]] and not self._is_input(node):
            advice = "Index the operands before the call, or use gather for a few columns of each row."
            raise EpilogueError("a tensor with a ragged group's rows cannot be indexed by a tensor", origin, advice)
        shape = self._shapes[node]
        if self._is_input(node):
            for rows, other in self._others.items():
                other[node] = _with_rows(shape, rows)
            if node.op != "input":
                return
        sizes = [arg for arg in node.args if arg.is_host and node.op != "scalar"]
        if (
            shape.count(ROWS) > 1
            or not all(map(self._is_smooth, sizes))
            or not self._keeps_rows(node, shape)
            or any(other[node] != _with_rows(shape, rows) for rows, other in self._others.items())
        ):
            raise EpilogueError("this cuts across the rows of a ragged group", origin, _ADVICE)
        if max(shape, default=0) > ROWS:  # lowering could cut or factor it into an axis that passes for the rows
            raise EpilogueError(f"each size in a ragged call must be under {ROWS:,}", origin)
        if ROWS in shape and math.prod(shape) // ROWS >= _LONGEST_ROW:
            raise EpilogueError(f"a ragged group's rows must each have under {_LONGEST_ROW} elements", origin)

    def _is_smooth(self, size: Node) -> bool:
        """Whether one formula gives it for any number of rows, as none does `min(rows, 4)` or `rows % 2`."""
        for node in walk([size], stop=lambda node: node.op != "host" or node in self._smooth):
            if node.op == "host" and node not in self._smooth:
                cases = [list(map(shapes.value, node.args)) for shapes in (self._shapes, *self._others.values())]
                if any(case != cases[0] for case in cases) and not _is_one_formula(node.attrs[0], cases):
                    return False
                self._smooth.add(node)
        return True

    def _keeps_rows(self, node: Node, shape: Shape) -> bool:
        """Whether each row of a view is the same row of its operand."""
        if node.op not in ("slice", "reshape"):
            return True
        old = self._shapes[node.args[0]]
        if node.op == "slice":
            if old[node.attrs[0]] == ROWS:
                return shape == old and node.attrs[1] == 1
            return all(other.value(node.args[1]) == self._shapes.value(node.args[1]) for other in self._others.values())
        if ROWS not in old or ROWS not in shape:
            return ROWS not in old
        return math.prod(shape[: shape.index(ROWS)]) == math.prod(old[: old.index(ROWS)]) or 0 in shape


def _with_rows(shape: Shape, rows: int) -> Shape:
    return tuple(rows if n == ROWS else n for n in shape)


def _is_one_formula(function: str, cases: Sequence[Sequence[Any]]) -> bool:
    """From a function's operands for several numbers of rows."""
    if function == "floordiv":
        return all(divisor != 0 and dividend % divisor == 0 for dividend, divisor in cases)
    if function in ("min", "max"):
        winners = [min(case) if function == "min" else max(case) for case in cases]
        return any(list(operand) == winners for operand in zip(*cases, strict=True))
    return function in _SMOOTH
