"""A graph for one group of `ROWS` rows becomes one that holds for any number of them, found on the device."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import torch

from evtc.errors import EpilogueError
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.rows import RowCheck
from evtc.ir.shapes import ROWS, Shape, Shapes

# The primitives that do what Python does to numbers, once their operands have the result's type.
_ON_DEVICE = {
    **{name: name for name in ("add", "sub", "mul", "floordiv", "pow", "neg", "abs", "eq", "ne", "lt", "le")},
    **{f"math.{name}": name for name in ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "pow", "tanh")},
    **{"truediv": "div", "mod": "remainder", "min": "minimum", "max": "maximum", "gt": "lt", "ge": "le"},
}
_ROUNDINGS = {"int": "trunc", "round": "round", "math.floor": "floor", "math.ceil": "ceil", "math.trunc": "trunc"}


def for_any_rows(graph: Graph, shapes: Shapes) -> Graph:
    """Row indices start at each group's first, and numbers that depend on the rows become tensors."""
    rows = RowCheck(shapes)
    for node in graph.nodes():  # the frontend does not see those that it makes for in-place ops
        rows.check(node, graph.origins.get(node))
    return graph.rewrite(_Counter(graph, shapes).rule)


class _Counter:
    """A rule for `Graph.rewrite`, which gives it each node after its arguments."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        self.shapes, self.origins = shapes, graph.origins
        wide = any(node.dtype is torch.float64 for node in graph.nodes())
        self.dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64 if wide else torch.float32}
        self.count = build.pointwise("sub", build.bound(1), build.bound(0))
        self.tensors: dict[Node, Node | EpilogueError] = {}  # for each number that depends on the rows

    def rule(self, node: Node) -> Node:
        if node.op == "size" and self.shapes.value(node) == ROWS:
            self.tensors[node] = self.count
        elif node.op == "host" and any(arg in self.tensors for arg in node.args):
            try:
                self.tensors[node] = self.on_device(node)
            except EpilogueError as error:  # it may be needed only as a size
                self.tensors[node] = error
        elif node.op == "scalar" and node.args[0] in self.tensors:
            return build.convert(self.tensor(node.args[0]), node.dtype)
        elif node.op == "iota" and self.shapes[node] == (ROWS,):
            return build.pointwise("sub", node, build.bound(0))
        elif node.op == "reduce" and node.attrs[0] == "m2" and _rows_among(node, self.shapes) is not None:
            return self.deviations(node.args[0], node.attrs[1:])
        return node

    def tensor(self, number: Node) -> Node:
        found = self.tensors.get(number) or build.scalar(number, self.dtypes[number.dtype])
        if isinstance(found, EpilogueError):
            raise found
        return found

    def on_device(self, node: Node) -> Node:
        function, dtype, args = node.attrs[0], self.dtypes[node.dtype], list(map(self.tensor, node.args))
        if function in _ROUNDINGS and len(args) == 1:
            x = args[0]
            return build.convert(build.pointwise(_ROUNDINGS[function], x) if x.dtype.is_floating_point else x, dtype)
        if function in ("float", "bool", "pos"):
            return build.convert(args[0], dtype)
        if function == "reciprocal":
            function, args = "truediv", [build.scalar(1.0, dtype), *args]
        if function not in _ON_DEVICE or (function == "math.log" and len(args) > 1):
            raise EpilogueError(
                f"{function} cannot be applied to the number of a group's rows, which is known only on the device",
                self.origins.get(node),
                "Make it a tensor first, as with torch.full((), rows).",
            )
        common = reduce(torch.promote_types, (arg.dtype for arg in args)) if node.dtype is bool else dtype
        args = [build.convert(arg, common) for arg in (args[::-1] if function in ("gt", "ge") else args)]
        apply = partial(build.pointwise, _ON_DEVICE[function])
        return reduce(apply, args) if len(args) > 1 else apply(*args)

    def deviations(self, x: Node, dims: Sequence[int]) -> Node:
        """In two passes, since Chan's formula and its derivative take the count from the host."""
        count = build.convert(self.count, x.dtype)
        for dim in dims:
            if self.shapes[x][dim] != ROWS:
                size = build.scalar(build.host("float", float, build.size(x, dim)), x.dtype)
                count = build.pointwise("mul", count, size)
        mean = build.pointwise("div", build.reduce("sum", x, dims), count)
        deviation = build.pointwise("sub", x, build.pointwise("detach", mean))
        return build.reduce("sum", build.pointwise("mul", deviation, deviation), dims)


def _rows_among(node: Node, shapes: Shapes) -> int | None:
    """Which of a reduction's dimensions is a group's rows."""
    return next((dim for dim in node.attrs[1:] if shapes[node.args[0]][dim] == ROWS), None)


def rows_last(graph: Graph, inputs: Mapping[Node, Shape]) -> Graph:
    """With each reduction over a group's rows over them alone, after one over its other dimensions."""
    shapes = Shapes(inputs)

    def rule(node: Node) -> Node:
        if node.op != "reduce" or len(node.attrs) == 2 or (rows := _rows_among(node, shapes)) is None:
            return node
        kind, *dims = node.attrs
        return build.reduce(kind, build.reduce(kind, node.args[0], [dim for dim in dims if dim != rows]), [rows])

    return graph.rewrite(rule)
