"""Rewrites that let products share an accumulator or a launch. Each holds for any sizes that broadcast as these do."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import VIEWS, Node
from evtc.ir.products import Summand, cut, matmul, scales_of, summands, total, transposed, with_scales
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import are_equal
from evtc.passes.owners import Owners

_MAX_SIBLINGS = 8  # a kernel has no more segments
_MAX_PIECES = 8
_MAX_PRODUCTS = 32  # in one launch, whose parameters describe each one's operands

New = Mapping[Node, Node]


def have_one_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(are_equal, a, b))


def split_operands(graph: Graph) -> Graph:
    """An operand that is a `cat` is never made: along N it gives parts, and along K summands."""
    owners = Owners(graph)

    def is_scattered(x: Node, dim: int) -> bool:
        """Otherwise one kernel makes all of the pieces, and writes them side by side for nothing."""
        sources = {owners.get(piece) for piece in _pieces(x, dim, bare=True)}
        return len(sources) > 1 or None in sources

    def rule(old: Node, node: Node, new: New) -> Node:
        if node.op != "matmul" or len(node.args) != 2:
            return node
        a, b = node.args
        if len(parts := _pieces(b, -1)) > 1:
            return matmul([Summand(a, tuple(parts))], node.dtype)
        if len(lefts := _pieces(a, -1)) > 1 and is_scattered(old.args[0], -1):
            rights = cut(b, -2, [build.size(piece, piece.rank - 1) for piece in lefts])
        elif len(rights := _pieces(b, -2)) > 1 and is_scattered(old.args[1], -2):
            lefts = cut(a, -1, [build.size(piece, piece.rank - 2) for piece in rights])
        else:
            return node
        return matmul((Summand(x, (y,)) for x, y in zip(lefts, rights, strict=True)), node.dtype)

    return graph.transform(rule)


def _pieces(x: Node, dim: int, bare: bool = False) -> list[Node]:
    """What `x` joins along a dimension: with the transposes and casts that follow the `cat`, unless `bare`."""
    dim, above, node = dim % x.rank, [], x
    while node.op in ("permute", "cast", "convert"):
        dim = node.attrs[dim] if node.op == "permute" else dim
        above.append(node)
        node = node.args[0]
    if node.op != "cat" or node.attrs[0] != dim or len(node.args) > _MAX_PIECES:
        return [x]
    return [reduce(lambda y, op: op.with_args([y]), [] if bare else above[::-1], piece) for piece in node.args]


def join_sums(graph: Graph, shapes: Shapes, may_scale: bool) -> Graph:
    """A sum of products shares an accumulator. With `may_scale`, a number times one moves to its left operand."""
    users, owners = graph.users(), Owners(graph)

    def is_private(node: Node) -> bool:
        return len(users[node]) == 1

    def product_in(term: Node) -> tuple[Node, Node | None] | None:
        """The product that a term is, and the number that scales it."""
        scale = None
        while is_private(term) and term.op in ("convert", "mul") and term.args[0].dtype.is_floating_point:
            if term.op == "mul":
                if scale is not None or term.args[1].op != "scalar":
                    return None
                scale = term.args[1]
            term = term.args[0]
        if term.op != "matmul" or term.attrs != (1,) or not is_private(term):
            return None
        a = term.args[0]
        is_free = may_scale and len(term.args) == 2 and a.dtype == torch.bfloat16 and owners[a] and is_private(a)
        return (term, scale) if scale is None or is_free else None

    def is_inner(node: Node) -> bool:
        (user, *others) = users[node]
        return node.op == "add" and not others and user is not None and user.op == "add"

    def rule(old: Node, node: Node, new: New) -> Node:
        if old.op != "add" or old not in users or is_inner(old):
            return node
        terms, stack = [], list(old.args[::-1])
        while stack:
            term = stack.pop()
            if is_inner(term):
                stack += term.args[::-1]
            else:
                terms.append(term)
        alike: dict[object, list[tuple[Node, list[Summand]]]] = defaultdict(list)
        for term in terms:
            if (found := product_in(term)) and have_one_shape(shapes[term], shapes[old]):
                product, scale = new[found[0]], found[1] and new[found[1]]
                own = [Summand(_scaled(a, scale), parts) for a, parts in summands(product)]
                alike[product.args[0].dtype, product.args[1].dtype].append((term, own))
        joined, rest = [], dict.fromkeys(terms, True)
        for group in alike.values():
            if len(group) > 1:
                every = [each for _, own in group for each in own]
                joined.append(build.convert(total(every, matmul(every[:1]).dtype), node.dtype))
                rest.update((term, False) for term, _ in group)
        others = [new[term] for term in terms if rest[term]]
        return reduce(partial(build.pointwise, "add"), [*joined, *others]) if joined else node

    return graph.transform(rule)


def _scaled(x: Node, scale: Node | None) -> Node:
    return x if scale is None else build.pointwise("mul", x, build.scalar(scale.args[0], x.dtype))


def join_siblings(graph: Graph, shapes: Shapes, apart: Collection[Node] = ()) -> Graph:
    """Products with one left operand share a launch, if their right ones wait for no product. Some stay `apart`."""
    owners = Owners(graph)
    families: dict[object, list[Node]] = defaultdict(list)
    for node in owners:
        if node.op == "matmul" and node not in apart:
            terms = summands(node)
            rights = [part for _, parts in terms for part in parts]
            if all(owners[part] is None and part.rank == 2 for part in rights):
                layouts = frozenset((part.dtype, part.op == "permute") for part in rights)
                lefts = (*(a for a, _ in terms), *scales_of(node)[:1])
                if all(owners[x] is None for x in scales_of(node)[1:] if x):
                    families[lefts, node.attrs[1:], node.dtype, layouts].append(node)
    siblings = {}
    for family in families.values():
        most = min(_MAX_SIBLINGS, _MAX_PRODUCTS // len(summands(family[0])))
        for start in range(0, len(family) - 1, most):
            siblings.update(dict.fromkeys(group := family[start : start + most], group))

    def rule(old: Node, node: Node, new: New) -> Node:
        if old not in siblings:
            return node
        group = siblings[old]
        columns = zip(*map(summands, group), strict=True)
        terms = [
            Summand(a, tuple(part for each in column for part in each.parts))
            for (a, _), column in zip(summands(node), columns, strict=True)
        ]
        widths = [_width(summands(each)[0].parts) for each in group]
        scales = [*scales_of(node)[:1], *(x for each in group for x in scales_of(each)[1:])]
        return cut(with_scales(matmul(terms, node.dtype), scales), -1, widths)[group.index(old)]

    return graph.transform(rule) if siblings else graph


def _width(parts: Sequence[Node]) -> Node:
    return reduce(partial(build.host, "add", int), (build.size(part, 1) for part in parts))


def orient(graph: Graph, column_major: Collection[int]) -> Graph:
    """Swaps the operands of each product that would be written by columns, when these outputs lie that way."""
    swapped: dict[Node, bool] = {}
    for position, node in enumerate(graph.outputs):
        is_turned = position in column_major
        while node.op in ("convert", "cast", "slice", "permute"):
            is_turned ^= node.op == "permute" and node.attrs[-1] == node.rank - 2
            node = node.args[0]
        if node.op == "matmul" and node.attrs == (1,):
            swapped.setdefault(node, is_turned)
    return graph.transform(lambda old, node, new: build.transpose(transposed(node)) if swapped.get(old) else node)


def plain_products(graph: Graph) -> set[Node]:
    """Those that are outputs as they stand."""
    found = set()
    for node in graph.outputs:
        while node.op in VIEWS:
            node = node.args[0]
        found.add(node)
    return {node for node in found if node.op == "matmul"}
