"""Takes a norm's factor for each row across the product that follows, so that the norm needs no pass of its own.

Forward, `(r * x) @ w` is `r * (x @ w)`: the kernel that makes x reduces it, and the product's epilogue scales.
Backward, whatever y is linear in `r * x` gives r the gradient `sum(dy * y) / r`. That sum comes one product early, so
the norm's backward is the epilogue of the next.

Both move roundings, so they are for bfloat16, whose range is float32's.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import VIEWS, Node
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import are_equal, example, is_one
from evtc.ir.terms import Term
from evtc.passes.owners import Owners
from evtc.passes.products import have_one_shape

_DEPTH = 12  # of the casts, gains and reshapes between a factor and its product
_REACH = 96  # of the nodes after a product that are looked at
_SHORT_ROW = 256  # up to this, a row is normalised in the registers of the kernel that makes it
_CHANGES = ("convert", "cast")

Rows = tuple[int, ...]  # the dimensions of a tensor that count the product's rows
New = Mapping[Node, Node]


@dataclass(frozen=True)
class _Norm:
    """`scaled` is a tensor times or over `factor`. `path` leads from there to the product, as (node, its argument)."""

    scaled: Node
    factor: Node
    path: tuple[tuple[Node, Node], ...]

    @property
    def x(self) -> Node:
        return self.scaled.args[self.scaled.args[0] is self.factor]

    def operand(self, value: Node, new: New, rounds: bool) -> Node:
        """The product's left operand, with `value` in the place of `scaled`."""
        for node, arg in self.path:
            args = [value if each is arg else new[each] for each in node.args]
            value = build.convert(value, node.dtype) if node.op == "cast" and not rounds else node.with_args(args)
        return value

    def terms(self, new: New) -> tuple[Term, Term]:
        """The factor r, which takes no gradient; and something whose gradient is that of log(r)."""
        source = _unconverted(new[self.factor])
        if self.scaled.op == "div":
            r = (1 / Term(source)).apply("detach")
            return r, Term(source) * -r
        r = Term(source).apply("detach")
        return r, Term(source.args[0]) * (r * r * -0.5)


def move_factors(graph: Graph, shapes: Shapes) -> Graph:
    finder = _Finder(graph, shapes)
    exits: dict[Node, list[tuple[Node, Rows]]] = defaultdict(list)  # the factors that each output is linear in

    def moved(old: Node, node: Node, norm: _Norm, new: New) -> Node:
        x, (r, logarithm), rows = norm.x, norm.terms(new), tuple(range(node.rank - 1))
        owner = finder.owners[x]
        moves = owner is not None and owner.op == "matmul" and x not in finder.owners.reduced
        moves = moves and example(shapes[x][-1]) > _SHORT_ROW
        value = node
        if moves:
            unscaled = node.with_args([norm.operand(new[x], new, rounds=False), *node.args[1:]])
            value = build.pointwise("mul", unscaled, _along(r.node, unscaled, rows))
        linear = finder.linear_outputs(old)
        if linear == {}:  # the sum would take a pass of its own, and perhaps one more saved tensor
            return build.surrogate(value, node) if moves else node
        if not moves or finder.passes_through(old):
            # A gradient that is already rounded is not scaled and rounded again: the operand is scaled instead.
            # Rounding twice would give the weight's gradient 1.22 times eager's error.
            still = build.pointwise("detach", new[norm.factor])
            scaled = norm.scaled.with_args(still if arg is norm.factor else new[arg] for arg in norm.scaled.args)
            proxy = node.with_args([norm.operand(scaled, new, rounds=True), *node.args[1:]])
            value = build.surrogate(value, proxy) if moves else proxy
        if linear is None and (pieces := finder.pieces_with_an_output(old)):  # that one need not be saved again
            linear = dict.fromkeys(pieces, rows)
        for output, dims in (linear or {}).items():
            exits[output].append((logarithm.node, dims))
        return value if linear else _scaling(value, logarithm.node, rows)

    def rule(old: Node, node: Node, new: New) -> Node:
        if old.op == "matmul" and old in finder.users and (norm := finder.norm(old)):
            return moved(old, node, norm, new)
        for logarithm, rows in exits.get(old, ()):
            node = _scaling(node, logarithm, rows)
        return node

    return graph.transform(rule)


def _along(r: Node, y: Node, rows: Rows) -> Node:
    sizes = [build.size(y, dim) if dim in rows else 1 for dim in range(y.rank)]
    return build.convert(build.reshape(r, sizes), y.dtype)


def _scaling(y: Node, logarithm: Node, rows: Rows) -> Node:
    """`y`, differentiated as a multiple of the factor."""
    return build.surrogate(y, (Term(y) + Term(y).apply("detach") * Term(_along(logarithm, y, rows))).node)


def _unconverted(node: Node) -> Node:
    while node.op in _CHANGES and _is_wide_ranged(node) and _is_wide_ranged(node.args[0]):
        node = node.args[0]
    return node


def _is_wide_ranged(node: Node) -> bool:
    return node.dtype in (torch.bfloat16, torch.float32)


class _Finder:
    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        self.shapes, self.users, self.owners = shapes, graph.users(), Owners(graph)
        self.position = {node: position for position, node in enumerate(self.users)}

    def norm(self, product: Node) -> _Norm | None:
        """The norm of a product's left operand, if nothing but such products needs the normalised values."""
        a = product.args[0]

        def takes_it(user: Node | None) -> bool:
            is_single = user is not None and user.op == "matmul" and len(user.args) == 1 + user.attrs[0]
            return user is not None and is_single and a not in user.args[1:] and user.args[1].rank == 2

        return self._search(a, ()) if a.dtype == torch.bfloat16 and all(map(takes_it, self.users[a])) else None

    def _search(self, node: Node, path: tuple[tuple[Node, Node], ...]) -> _Norm | None:
        shapes = self.shapes
        if len(path) > _DEPTH or not _is_wide_ranged(node) or (path and len(self.users[node]) > 1):
            return None
        for x, r in [node.args, node.args[::-1]][: {"mul": 2, "div": 1}.get(node.op, 0)]:
            is_norm = r in self.owners.reduced and (node.op == "div" or _unconverted(r).op == "rsqrt")
            if is_norm and x is not r and self._is_per_row(r, node) and have_one_shape(shapes[x], shapes[node]):
                return _Norm(node, r, path)
        for arg in node.operands if node.op in ("mul", "reshape", *_CHANGES) else ():
            kept = -1 if node.op == "reshape" else 0
            if have_one_shape(shapes[arg][kept:], shapes[node][kept:]) and (
                found := self._search(arg, ((node, arg), *path))
            ):
                return found
        return None

    def _is_per_row(self, r: Node, x: Node) -> bool:
        return (
            r.rank == x.rank > 0
            and is_one(self.shapes[r][-1])
            and have_one_shape(self.shapes[r][:-1], self.shapes[x][:-1])
        )

    def passes_through(self, product: Node) -> bool:
        """Whether some of its gradient is that of an output, unchanged."""
        reached: list[Node | None] = [product]
        for node in reached:
            if node is None or len(reached) > _REACH:
                return True
            reached += (
                x
                for x in self.users[node]
                if x is None or x.op in VIEWS or x.op in ("add", "sub", "neg", "cat", *_CHANGES)
            )
        return False

    def pieces_with_an_output(self, product: Node) -> list[Node]:
        """The runs of its columns, if it is only read through them and one is an output as it stands."""
        pieces = [x for x in self.users[product] if x and x.op == "slice" and x.attrs[0] == product.rank - 1]
        views = [*pieces, *(user for x in pieces for user in self.users[x] if user and user.op == "reshape")]
        has_output = any(None in self.users[x] for x in views)
        return [*dict.fromkeys(pieces)] if has_output and len(pieces) == len(self.users[product]) else []

    def linear_outputs(self, product: Node) -> dict[Node, Rows] | None:
        """The outputs that its values end in, if they are linear in it and their backward has a kernel anyway.

        Empty if they are any other affine function of it. None if it has a use that is not, which saves it.
        """
        rows: dict[Node, Rows | None] = {product: tuple(range(product.rank - 1))}  # None where only affine
        heap, outputs = [(0, product)], {}
        while heap:
            node = heapq.heappop(heap)[1]
            if node is not product:
                args = [arg for arg in node.operands if arg in rows]
                is_affine = node.op in VIEWS or node.op in ("add", "sub", "neg", "cat", *_CHANGES)
                if not (is_affine or (node.op == "mul" and len(args) == 1)) or len(rows) > _REACH:
                    return None
                is_linear = node.op == "mul" or len(args) == len(node.operands)
                rows[node] = self._rows(node, args[0], rows[args[0]]) if is_linear else None
                if any((rows[arg], arg.rank) != (rows[args[0]], args[0].rank) for arg in args) or not _is_wide_ranged(
                    node
                ):
                    rows[node] = None
            if None in self.users[node]:
                outputs[node] = rows[node] if set(self.users[node]) == {None} else None
            for user in self.users[node]:
                if user is not None and (self.position[user], user) not in heap:
                    heapq.heappush(heap, (self.position[user], user))
        linear = {node: dims for node, dims in outputs.items() if dims is not None}
        return linear if len(linear) == len(outputs) and any(node.op == "mul" for node in rows) else {}

    def _rows(self, node: Node, arg: Node, rows: Rows | None) -> Rows | None:
        shape, old = self.shapes[node], self.shapes[arg]
        if rows is None or node.op == "expand":
            return None
        if node.op == "permute":
            moved = tuple(map(node.attrs.index, rows))
            return moved if list(moved) == sorted(moved) else None
        if node.op in ("slice", "cat"):
            return None if node.attrs[0] in rows else rows
        if node.op == "reshape":
            count, is_first = math.prod(old[: len(rows)]), rows == tuple(range(len(rows)))
            lengths = (n for n in range(1, node.rank + 1) if is_first and are_equal(math.prod(shape[:n]), count))
            return next((tuple(range(n)) for n in lengths), None)
        return rows if have_one_shape(shape, old) else None
