"""Finds products that are only reduced along their rows, and writes what follows from them as a graph of matrices.

In that graph every tensor has at most two dimensions, and floats are in their compute dtype. Its shapes are made of
the stand-ins `M`, `N` and `K`, so they say along which axes a value varies, whatever the sizes.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch

from evtc.ir import build, products
from evtc.ir.graph import Graph
from evtc.ir.node import VIEWS, Node, compute_dtype, is_exact, tensors_under
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.shapes import Shape, Shapes, resized
from evtc.ir.symbols import are_equal, example, is_one
from evtc.ir.terms import Term
from evtc.passes.autodiff import Names
from evtc.passes.products import have_one_shape

M, N, K = 3, 5, 7  # each further weight's K is the next number
POSITIONS = build.reshape(build.iota(build.known(N)), [1, build.known(N)])
CLASSES = build.cast(POSITIONS, torch.int32)  # a kernel compares these in half the registers

Cuts = tuple[Node, ...]  # slices of the rows, in the order that they are taken


def is_elementwise(node: Node) -> bool:
    return node.op in PRIMITIVES or node.op in ("convert", "cast")


def widened(node: Node) -> Node:
    return build.convert(node, compute_dtype(node.dtype))


def is_class(mask: Node) -> Term:
    """Which rows of a one-hot mask, `CLASSES == target`, have a 1."""
    target = Term(mask.args[1])
    return (target >= 0) & (target < Term(build.scalar(build.known(N), torch.int32)))


def factors_of(node: Node) -> tuple[Node, Node] | None:
    """The rows and the (N, K) weight of a product that this pass can take. A loss marks its own as `logits`."""
    if node.op == "result" and node.args[0].attrs[0] == "logits":
        return node.args[0].args[0], node.args[0].args[1]
    is_single = node.op == "matmul" and len(node.args) == 2 and node.args[1].rank == 2
    return (node.args[0], build.transpose(node.args[1])) if is_single and node.dtype == node.args[0].dtype else None


class Refused(Exception):
    """A product's values are used in some other way than to reduce its rows."""


class Group:
    """Products whose values meet, the `wide` values that follow with their axis of classes, and those for each row.

    It takes no value for each row that waits for one of the `other` products.
    """

    def __init__(self, graph: Graph, shapes: Shapes, first: Node, others: Collection[Node]) -> None:
        self.shapes, self.users, self.products, self.classes = shapes, graph.users(), [first], shapes[first][-1]
        while more := self._follow(others):
            self.products += more
        ends = [
            node for node in self.rows if not all(user in self.rows or user in self.wide for user in self.users[node])
        ]
        self.ends, counts = ends, [math.prod(shapes[node]) for node in ends]
        if any(None in self.users[node] for node in self.wide) or not all(are_equal(n, counts[0]) for n in counts):
            raise Refused

    def _follow(self, others: Collection[Node]) -> list[Node]:
        """Gives any further products that turn out to belong."""
        self.wide: dict[Node, int] = {}  # counted from the right
        self.rows: dict[Node, None] = {}
        self.across: list[Node] = []  # reductions of several rows at once, which have to be split first
        self.later: set[Node] = set()  # all that waits for the products
        waits = set(others) - set(self.products)
        for node in self.users:
            own = [arg for arg in node.operands if arg in self.later]
            if own or node in self.products:
                self.later.add(node)
            elif not waits.isdisjoint(node.operands):
                waits.add(node)
            is_inside = all(arg in self.wide or arg in self.rows for arg in own)
            if node in self.products or any(arg in self.wide for arg in own):
                if not is_inside or (own and node in self.products):
                    raise Refused
                if own and (more := [x for arg in node.operands if arg not in own for x in self._under(arg)]):
                    return [*dict.fromkeys(more)]
                self._add_wide(node, own)
            elif own and is_inside and waits.isdisjoint(node.operands):
                keeps_order = is_elementwise(node) or (products.is_view(node) and node.op != "permute")
                if keeps_order and all(are_equal(*(math.prod(self.shapes[x]) for x in (node, arg))) for arg in own):
                    self.rows[node] = None
        return []

    def _under(self, operand: Node) -> list[Node]:
        """The products of as many classes that an operand is elementwise in."""

        def ends(node: Node) -> bool:
            return not (is_elementwise(node) or node.op in ("reshape", "permute", "slice"))

        found = (node for node in tensors_under([operand], stop=ends) if factors_of(node))
        return [node for node in found if are_equal(self.shapes[node][-1], self.classes)]

    def _add_wide(self, node: Node, own: Sequence[Node]) -> None:
        if not own:
            self.wide[node] = -1
            return
        shapes, axis = self.shapes, next(self.wide[arg] for arg in own if arg in self.wide)
        dim, shape = axis % node.args[0].rank if node.args[0] in self.wide else None, shapes[node]
        if node.op == "reduce" and node.attrs[1:] == (dim,):
            self.rows[node] = None
        elif node.op == "reduce" and dim in node.attrs[1:] and node.attrs[0] in ("sum", "logsumexp"):
            self.across.append(node)
        elif node.op == "permute" and (rest := [each for each in node.attrs if each != dim]) == sorted(rest):
            self.wide[node] = node.attrs.index(dim) - node.rank
        elif (
            (node.op == "reshape" and axis == -1 and node.rank and are_equal(shape[-1], self.classes))
            or (node.op == "slice" and node.attrs[0] != dim)
            or (is_elementwise(node) and all(self._lines_up(arg, shape, axis) for arg in own))
        ):
            self.wide[node] = axis
        else:
            raise Refused

    def _lines_up(self, arg: Node, shape: Shape, axis: int) -> bool:
        wanted = shape if arg in self.wide else resized(shape, [len(shape) + axis], 1)
        padded = (1,) * (len(shape) - arg.rank) + self.shapes[arg]
        return self.wide.get(arg, axis) == axis and have_one_shape(padded, wanted)

    def split(self, graph: Graph) -> Graph:
        """With each reduction that is `across` rows as two."""

        def rule(old: Node, node: Node, new: object) -> Node:
            if old not in self.across:
                return node
            (kind, *dims), dim = node.attrs, self.wide[old.args[0]] % node.rank
            return build.reduce(kind, build.reduce(kind, node.args[0], [dim]), [each for each in dims if each != dim])

        return graph.transform(rule)


class _Place(NamedTuple):
    """Where a tensor is used: in a node of the group, with that node's axis of classes if it is wide."""

    user: Node
    axis: int | None
    cuts: Cuts


class Flattener:
    """`args` has the tensor or the number that each input of the graph of matrices stands for."""

    def __init__(self, group: Group) -> None:
        self.group, self.outer, self.shapes = group, group.shapes, Shapes({})
        self._inputs: dict[tuple[Node, Shape | None], Node] = {}
        self._names = Names(Graph((), ()))
        self._depths: dict[Node, int] = {}
        self._known: dict[tuple[Node, Cuts], Node] = {}

    @property
    def args(self) -> dict[Node, Node]:
        return {own: node for (node, _), own in self._inputs.items()}

    def flat(self, root: Node, cuts: Cuts = ()) -> Node:
        """A node of the group."""
        group = self.group

        def ends(node: Node) -> bool:
            is_inner = node in group.rows or (node in group.wide and node not in group.products and node.op != "slice")
            return not is_inner or (node, cuts) in self._known

        for node in tensors_under([root], stop=ends):
            if (node in group.wide or node in group.rows) and (node, cuts) not in self._known:
                self._known[node, cuts] = self._flat(node, _Place(node, group.wide.get(node), cuts))
        return widened(self._known[root, cuts])

    def _flat(self, node: Node, place: _Place) -> Node:
        if node in self.group.products and (factors := factors_of(node)):
            depth = self._depths.setdefault(factors[1], K + len(self._depths))
            rows = self._input(self._matrix(factors[0], -1, place.cuts), (M, depth), "x")
            return products.multiply(rows, [build.transpose(self._input(factors[1], (N, depth), "weight"))])
        if node.op == "slice" and place.axis is not None:
            return self.flat(node.args[0], (node, *place.cuts))
        if node.op in VIEWS:
            return self._known[node.args[0], place.cuts]
        if node.op == "reduce":
            return build.reduce(node.attrs[0], self.flat(node.args[0], place.cuts), [1])
        args = [self.operand(arg, place) for arg in node.args]
        if node.op == "add" and any(arg in self.group.products for arg in node.args):
            # It keeps the product's dtype, since eager rounds after a bias.
            return build.pointwise("add", *(build.convert(_unwidened(arg), node.dtype) for arg in args))
        return _rebuilt(node, args)

    def by_row(self, node: Node, user: Node) -> Node:
        """A tensor from outside that broadcasts against one of the group's values for each row."""
        return self.operand(node, _Place(user, None, ()))

    def operand(self, node: Node, place: _Place) -> Node:
        if node in self.group.later:
            return self.flat(node, place.cuts)
        source = _unshaped(node)
        if source.op == "scalar":
            number = source.args[0] if source.args[0].op == "const" else self._input(source.args[0], None, "number")
            return Node("scalar", [number], source.attrs, compute_dtype(source.dtype))
        has_rows, has_classes = self._varies(node, place)
        if has_classes and self._is_positions(node):
            return build.convert(POSITIONS, node.dtype)
        if has_rows and has_classes and (found := self._one_hot(node, place)):
            return found
        if node.op == "expand":
            return self.operand(node.args[0], place)
        is_free = has_classes and (has_rows or any(map(self._is_positions, node.operands)))
        if (is_free and is_elementwise(node)) or (node.op == "convert" and node.args[0].dtype.is_floating_point):
            return _rebuilt(node, [self.operand(arg, place) for arg in node.args])
        shape = (M if has_rows else 1, N if has_classes else 1) if has_rows or has_classes else ()
        is_stored = products.view_chain(node)[0].op in products.IN_MEMORY or is_exact(node) or shape == (M, N)
        node = node if is_stored else widened(node)
        if has_rows:
            sizes: list[build.Size] = [*build.sizes(place.user)]
            if place.axis is not None and not has_classes:
                sizes[place.axis] = 1
            is_whole = node.rank == len(sizes) and have_one_shape(
                self.outer[node], self.outer[build.expand(node, sizes)]
            )
            node = self._matrix(node if is_whole else build.expand(node, sizes), place.axis, place.cuts)
        elif node.rank:
            node = build.reshape(node, [1, _count(build.sizes(node))] if has_classes else [])
        return widened(self._input(node, shape, "value"))

    def _varies(self, node: Node, place: _Place) -> tuple[bool, bool]:
        """From row to row, and from class to class."""
        long = {dim - node.rank for dim, n in enumerate(self.outer[node]) if not is_one(n)}
        return bool(long - {place.axis}), place.axis in long

    def _is_positions(self, node: Node) -> bool:
        while node.op == "reshape" or (node.op in ("cast", "convert") and node.dtype in (torch.int32, torch.int64)):
            node = node.args[0]
        return node.op == "iota" and example(self.outer[node][0]) == example(self.group.classes)

    def _one_hot(self, node: Node, place: _Place) -> Node | None:
        for positions, target in (node.args, node.args[::-1]) if node.op == "eq" else ():
            axes = [self._varies(each, place) for each in (positions, target)]
            if self._is_positions(positions) and axes == [(False, True), (True, False)]:
                classes = Term(build.scalar(_count(build.sizes(positions)), torch.int64))
                index = Term(build.convert(target, torch.int64)).apply("maximum", -1).apply("minimum", classes)
                return build.pointwise("eq", CLASSES, self.operand(build.cast(index.node, torch.int32), place))
        return None

    def _matrix(self, node: Node, axis: int | None, cuts: Cuts) -> Node:
        """With its rows in one dimension, and then its `axis` or else 1."""
        if axis not in (None, -1):
            dim = node.rank + (axis or 0)
            node = build.permute(node, [*(each for each in range(node.rank) if each != dim), dim])
        sizes = build.sizes(node)
        width: build.Size = 1 if axis is None else sizes.pop()
        for cut in cuts:
            dim, sizes = cut.rank + self.group.wide[cut], build.sizes(cut.args[0])
            del sizes[dim]
            along = cut.attrs[0] - (cut.attrs[0] > dim)
            node = build.slice_(build.reshape(node, [*sizes, width]), along, cut.args[1], cut.args[2], cut.attrs[1])
            sizes[along] = cut.args[2]
        return node if node.rank == 2 and axis is not None else build.reshape(node, [_count(sizes), width])

    def _input(self, node: Node, shape: Shape | None, name: str) -> Node:
        if (node, shape) not in self._inputs:
            source = products.view_chain(node)[0]
            name = self._names.new(source.attrs[0] if source.op == "input" else name)
            own = build.number(name, node.dtype) if shape is None else build.tensor(name, node.dtype, len(shape))
            self._inputs[node, shape] = own
            if shape is not None:
                self.shapes[own] = shape
        return self._inputs[node, shape]


def _rebuilt(node: Node, args: Sequence[Node]) -> Node:
    if node.op == "convert":
        return build.convert(args[0], compute_dtype(node.dtype))
    return widened(build.cast(args[0], node.dtype) if node.op == "cast" else build.pointwise(node.op, *args))


def _unwidened(node: Node) -> Node:
    return node.args[0] if node.op == "convert" and widened(node.args[0]) is node else node


def _unshaped(node: Node) -> Node:
    while node.op in ("reshape", "expand"):
        node = node.args[0]
    return node


def _count(sizes: Sequence[Node]) -> Node:
    return reduce(partial(build.host, "mul", int), sizes) if sizes else build.const(1)
