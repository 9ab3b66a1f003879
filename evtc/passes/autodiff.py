"""Reverse mode on the graph.

Which dimensions broadcast, and which slices tile a dimension, depend on sizes, so a derivative holds for one call's
shapes. Its sizes are `known` nodes, which compile nothing. A gradient has the shape and dtype of what it belongs to.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce

import torch

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype
from evtc.ir.operators import call, operator_of, result
from evtc.ir.primitives import PRIMITIVES, gradients
from evtc.ir.products import Summand, as_multiplied, check_gradient, cut, matmul, summands, total
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.terms import Term, where
from evtc.passes.unslice import Piece, known_sizes, unslice, zeros

Shares = Iterator[tuple[Node, Node | None]]  # what each of some nodes gets of a gradient; None is zero


def differentiable(graph: Graph, wanted: Collection[Node]) -> set[Node]:
    """The nodes that would require grad in eager, given the inputs that do."""
    found: set[Node] = set()
    for node in graph.nodes():
        passes_on = not node.is_host and node.dtype.is_floating_point and node.op != "detach"
        if passes_on and (node in wanted or not found.isdisjoint(_sources(node))):
            found.add(node)
    return found


def reached(roots: Iterable[Node], active: Collection[Node]) -> set[Node]:
    """The `active` nodes that the gradients of `roots` pass through."""
    found, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) in active and node not in found:
            found.add(node)
            stack += _sources(node)
    return found


def _sources(node: Node) -> Sequence[Node]:
    """The nodes that it passes its gradient to."""
    if node.op != "result":
        return node.args
    args, positions = node.args[0].args, operator_of(node.args[0]).depends(node.attrs[0])
    return node.args if positions is None else [args[i] for i in positions]


def primal(graph: Graph) -> Graph:
    """Without what is only there to be differentiated."""

    def rule(node: Node) -> Node:
        return node.args[0] if node.op == "surrogate" else build.take(*node.args[:2]) if node.op == "take" else node

    return graph.rewrite(rule) if graph.count("surrogate") or graph.count("take") else graph


def differentiate(
    graph: Graph, shapes: Shapes, wanted: Collection[Node], given: Mapping[int, Node]
) -> dict[Node, Node]:
    """The gradient of each wanted input, from those `given` for outputs by position. One with no path is left out."""
    active = differentiable(graph, wanted)
    # A node's terms, by the shape that it was broadcast to: those of one shape are added before they are reduced.
    terms: dict[Node, dict[Shape, list[Node]]] = defaultdict(lambda: defaultdict(list))
    pieces: dict[Node, list[Piece]] = defaultdict(list)
    for position, gradient in given.items():
        shapes[gradient] = shapes[graph.outputs[position]]
        terms[graph.outputs[position]][shapes[gradient]].append(gradient)
    results: dict[Node, dict[int, Node]] = defaultdict(dict)
    found = {}
    for node in reversed(list(graph.nodes())):
        if node in results:
            shares = operator_of(node).gradients(node, results[node], [arg in active for arg in node.args], shapes)
            for arg, share in zip(node.args, shares, strict=True):
                if share is not None and arg in active:
                    terms[arg][shapes[arg]].append(share)
        if node not in active or node not in terms:
            continue
        parts = [_summed(_total(each), shape, shapes[node]) for shape, each in terms[node].items()]
        parts += unslice(pieces[node], shapes[node])
        for arg in _sources(node):  # it is reached, even if only by zeros
            terms.setdefault(arg, defaultdict(list))
        if node.op == "input":
            found[node] = _total(parts) if parts else zeros(shapes[node], node.dtype)
        elif node.op == "result":
            if parts:
                results[node.args[0]][node.attrs[0]] = _total(parts)
        elif parts and node.op == "matmul":
            for arg, share in _matmul(node, _total(parts), shapes, active):
                terms[arg][shapes[share]].append(share)
        elif parts and node.op == "slice":
            start, length = map(shapes.value, node.args[1:])
            pieces[node.args[0]].append(Piece(node.attrs[0], start, length, node.attrs[1], _total(parts)))
        elif parts:
            broadcasts = node.op == "expand" or (node.op in PRIMITIVES and node.op != "first")
            for arg, share in _shares(node, _total(parts), shapes):
                if share is not None and arg in active:
                    terms[arg][shapes[node if broadcasts else arg]].append(share)
    return found


def _total(terms: Sequence[Node]) -> Node:
    return reduce(partial(build.pointwise, "add"), terms)


def _shares(node: Node, g: Node, shapes: Shapes) -> Shares:
    """Before any sum over a broadcast."""
    x = node.args[0]
    if shortcut := _softmax(node, g) or _log_softmax(node, g):
        yield shortcut
    elif node.op == "cast" and node.dtype != x.dtype and g.op != "input":
        yield x, build.convert(build.cast(g, node.dtype), x.dtype)  # it rounds on the way back too, as eager's does
    elif node.op in ("convert", "cast", "expand"):
        yield x, build.convert(g, x.dtype)
    elif node.op == "surrogate":
        yield node.args[1], g
    elif node.op == "reshape":
        yield x, _reshaped(g, shapes[node], shapes[x])
    elif node.op == "permute":
        yield x, build.permute(g, [node.attrs.index(dim) for dim in range(node.rank)])
    elif node.op == "take":
        yield x, _take(node, g, shapes) if 0 not in (*shapes[node], *shapes[node.args[1]]) else None
    elif node.op == "cat":
        yield from _cat(node, g, shapes)
    elif node.op == "reduce":
        yield x, _REDUCTIONS[node.attrs[0]](Term(g), Term(node), Term(x), shapes[x]).node
    elif node.op == "first" and x.op == "reduce":
        yield x.args[0], _first(Term(g), Term(x), Term(x.args[0]), shapes[x.args[0]]).node
    else:
        yield from zip(node.args, gradients(node, g), strict=True)


def _matmul(node: Node, g: Node, shapes: Shapes, active: Collection[Node]) -> Iterator[tuple[Node, Node]]:
    """Before any sum over a batch. The accumulator of fp8 operands, and so its gradient, is float32."""
    check_gradient(node, active)
    for a, parts in summands(node):
        widths = known_sizes(shapes[part][-1] for part in parts)
        pieces = cut(g, -1, widths) if len(parts) > 1 else [g]
        if a in active:
            rights = (build.transpose(build.convert(as_multiplied(b), g.dtype)) for b in parts)
            terms = [Summand(x, (b,)) for x, b in zip(pieces, rights, strict=True)]
            yield a, build.convert(total(terms, g.dtype), a.dtype)
        left = build.convert(as_multiplied(a), g.dtype)
        if parts[0].rank == 2:  # the batches of `a` are just more rows
            left, whole, *pieces = (_as_matrix(x, shapes[x]) for x in (left, g, *pieces))
        left = build.transpose(left)
        if len(parts) > 1 and all(part in active and part.rank == 2 for part in parts):
            shares = cut(matmul([Summand(left, (whole,))]), -1, widths)
        else:
            shares = [matmul([Summand(left, (piece,))]) for piece in pieces]
        yield from ((b, build.convert(share, b.dtype)) for b, share in zip(parts, shares, strict=True) if b in active)


def _take(node: Node, g: Node, shapes: Shapes) -> Node:
    table, index, *inverse = node.args
    if inverse and g.op == "add" and all(arg.op == "result" for arg in g.args):  # which then need no sum in memory
        return _total([_take(node, arg, shapes) for arg in g.args])
    if inverse:
        return build.take(g, *inverse)
    rows, rest = shapes[table][0], shapes[table][1:]
    terms = build.expand(
        build.reshape(g, known_sizes((*shapes[index][:-1], 1, *rest))), known_sizes(shapes[index] + rest)
    )
    inside = (
        Term(index).apply("clamp_min", 0).apply("clamp_max", Term(build.scalar(build.known(rows - 1), index.dtype)))
    )
    args = build.convert(terms, compute_dtype(g.dtype)), inside.node, build.known(rows)
    return build.convert(result(call("index_add", "null", args), 0), g.dtype)


def _as_matrix(x: Node, shape: Shape) -> Node:
    return _reshaped(x, shape, (math.prod(shape[:-1]), shape[-1]))


def _reshaped(g: Node, shape: Shape, to: Shape) -> Node:
    return g if shape == to else build.reshape(g, known_sizes(to))


def _summed(g: Node, shape: Shape, to: Shape) -> Node:
    """Undoes a broadcast from `to`."""
    padded = (1,) * (len(shape) - len(to)) + to
    dims = [dim for dim, n in enumerate(shape) if n != padded[dim]]
    return _reshaped(build.reduce("sum", g, dims) if dims else g, padded, to)


def _cat(node: Node, g: Node, shapes: Shapes) -> Shares:
    dim, start = node.attrs[0], 0
    for arg in node.args:
        length = shapes[arg][dim]
        yield arg, build.slice_(g, dim, build.known(start), build.known(length))
        start += length


# Reductions: (the result's gradient, the result, the operand, its shape) -> the operand's gradient.


def _over(kind: str, x: Term, like: Term) -> Term:
    """A reduction along the same dimensions as `like`."""
    return Term(build.reduce(kind, x.node, like.node.attrs[1:]))


def _sum(g: Term, y: Term, x: Term, shape: Shape) -> Term:
    return Term(build.expand(g.node, known_sizes(shape)))


def _prod(g: Term, y: Term, x: Term, shape: Shape) -> Term:
    """The product of the others, which dividing by a zero would lose."""
    is_zero = x.equals(0)
    factors, zero = where(is_zero, 1, x), where(is_zero, 1, x.like(0))
    return g * where(_over("sum", zero, y) > zero, 0, _over("prod", factors, y) / factors)


def _extreme(g: Term, y: Term, x: Term, shape: Shape) -> Term:
    ties = where(x.equals(y), 1, x.like(0))
    return ties * (g / _over("sum", ties, y))


def _first(g: Term, y: Term, x: Term, shape: Shape) -> Term:
    """All goes to the element that `max(dim).indices` names."""
    dim = y.node.attrs[1]
    size = build.known(shape[dim])
    positions = Term(build.reshape(build.iota(size), [size, *[1] * (len(shape) - 1 - dim)]))
    found = x.equals(y) | Term(build.pointwise("ne", x.node, x.node))
    first = _over("amin", where(found, positions, Term(build.scalar(size, torch.int64))), y)
    return where(positions.equals(first), g, 0)


def _logsumexp(g: Term, y: Term, x: Term, shape: Shape) -> Term:
    return g * (x - y).apply("exp")


def _m2(g: Term, y: Term, x: Term, shape: Shape) -> Term:
    count = build.known(math.prod((shape[dim] for dim in y.node.attrs[1:]), start=1.0))
    return (g * 2) * (x - _over("sum", x, y) / Term(build.scalar(count, x.node.dtype)))


_REDUCTIONS = {"sum": _sum, "prod": _prod, "amax": _extreme, "amin": _extreme, "logsumexp": _logsumexp, "m2": _m2}


# These two are differentiated whole, since their results then determine their derivatives.


def _is_sum_of(total: Node, x: Node) -> bool:
    return total.op == "reduce" and total.attrs[0] == "sum" and total.args[0] is x


def _softmax(node: Node, g: Node) -> tuple[Node, Node] | None:
    """`exp(x) * (1 / sum(exp(x)))`."""
    if [each.op for each in (node, *node.args)] != ["mul", "exp", "div"]:
        return None
    weights, (one, total) = node.args[0], node.args[1].args
    if one is not Term(node).like(1).node or not _is_sum_of(total, weights):
        return None
    y = Term(node)
    return weights.args[0], (y * (Term(g) - _over("sum", Term(g) * y, Term(total)))).node


def _log_softmax(node: Node, g: Node) -> tuple[Node, Node] | None:
    """`x - log(sum(exp(x)))`."""
    if node.op != "sub" or node.args[1].op != "log":
        return None
    x, total = node.args[0], node.args[1].args[0]
    if not _is_sum_of(total, Term(x).apply("exp").node):
        return None
    return x, (Term(g) - Term(node).apply("exp") * _over("sum", Term(g), Term(total))).node


def gradient_inputs(graph: Graph, positions: Sequence[int]) -> dict[int, Node]:
    """An input for the gradient of each of these outputs."""
    names = Names(graph)
    outputs = [(i, graph.outputs[i], graph.output_names[i] if graph.output_names else f"output{i}") for i in positions]
    return {i: build.tensor(names.new(f"grad_{name}"), node.dtype, node.rank) for i, node, name in outputs}


class Names:
    """Inputs of one name are one node, so each new input needs a name of its own."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {node.attrs[0] for node in graph.inputs}

    def new(self, name: str) -> str:
        while name in self._taken:
            name += f"_{len(self._taken)}"
        self._taken.add(name)
        return name
