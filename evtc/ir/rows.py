"""What may be done with a ragged group's rows: their dimension is carried, broadcast, transposed or reduced."""

import math

from evtc.errors import EpilogueError, Origin
from evtc.ir.node import Node, walk
from evtc.ir.shapes import ROWS, Shape, Shapes

_OTHER_ROWS = 1_048_573  # a second prime: a size that is the same with both does not depend on the rows
_LONGEST_ROW = ROWS // 2  # so that a position in a temporary tells its multiples of ROWS from the rest
_ADVICE = (
    "A group's rows are counted only on the device. They can be broadcast, transposed and reduced, but not sliced, "
    "joined or reshaped. For those, pass lists of operands."
)


class RowCheck:
    """Refuses any node with a size that depends on the rows and is not just their number."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._others = shapes, Shapes({})
        self._checked: set[Node] = set()

    def check(self, root: Node, origin: Origin | None) -> None:
        """It and all that it is made of."""
        for node in walk([root], stop=self._checked.__contains__):
            if node not in self._checked and not node.is_host:
                self._check(node, origin)
            self._checked.add(node)

    def _check(self, node: Node, origin: Origin | None) -> None:
        shape = self._shapes[node]
        other = tuple(_OTHER_ROWS if n == ROWS else n for n in shape)
        if node.op == "input":
            self._others[node] = other
        if shape.count(ROWS) > 1 or not self._keeps_rows(node, shape) or self._others[node] != other:
            raise EpilogueError("this cuts across the rows of a ragged group", origin, _ADVICE)
        if ROWS in shape and math.prod(shape) // ROWS >= _LONGEST_ROW:
            raise EpilogueError(f"a ragged group's rows must each have under {_LONGEST_ROW} elements", origin)

    def _keeps_rows(self, node: Node, shape: Shape) -> bool:
        """Whether each row of a view is the same row of its operand."""
        if node.op not in ("slice", "reshape"):
            return True
        old = self._shapes[node.args[0]]
        if node.op == "slice":
            if old[node.attrs[0]] == ROWS:
                return shape == old and node.attrs[1] == 1
            return self._shapes.value(node.args[1]) == self._others.value(node.args[1])
        if ROWS not in old or ROWS not in shape:
            return ROWS not in old
        return math.prod(shape[: shape.index(ROWS)]) == math.prod(old[: old.index(ROWS)]) or 0 in shape
