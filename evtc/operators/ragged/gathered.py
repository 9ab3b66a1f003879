"""No mainloop loads rows by index, so a gathered operand is copied first, once for all products that read it."""

import weakref
from typing import Any

from evtc.compiler.builder import Builder, contiguous
from evtc.compiler.scheduler import add_graph
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.schedule import View
from evtc.ir.shapes import Shapes

_copies: "weakref.WeakKeyDictionary[Builder, dict[Any, View]]" = weakref.WeakKeyDictionary()


def gathered(builder: Builder, table: View, index: View) -> View:
    """The scheduler has one view for each value, and so one pair for each gathered operand."""
    copies = _copies.setdefault(builder, {})
    if (table, index) not in copies:
        views = {build.tensor(name, x.buffer.dtype, 2): x for name, x in (("table", table), ("index", index))}
        rows, shapes = build.take(*views), Shapes({node: x.buffer.shape for node, x in views.items()})
        to = contiguous("gathered", rows.dtype, shapes[rows])
        (copies[table, index],) = add_graph(builder, Graph(tuple(views), (rows,)), shapes, views, [to])
    return copies[table, index]
