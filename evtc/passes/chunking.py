"""A large product that is only reduced along its rows becomes a call, which computes it in chunks.

The call's body is the graph of matrices from `passes.rowwise`, and `operators.loss` runs it. If one of its outputs is
a `seed`, then every gradient comes through that one. So the forward can find them all but for a factor.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from evtc.ir import build, operators, products
from evtc.ir.graph import Graph
from evtc.ir.node import Node, is_exact, tensors_under
from evtc.ir.primitives import PRIMITIVES, gradients
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import example, is_one
from evtc.ir.text import to_text
from evtc.passes.autodiff import differentiable, reached
from evtc.passes.cuts import bottlenecks
from evtc.passes.one_pass import share_exponentials, sum_by_softmaxes
from evtc.passes.products import have_one_shape
from evtc.passes.rowwise import CLASSES, Flattener, Group, N, Refused, factors_of, is_class, is_elementwise, widened
from evtc.passes.saving import Recompute
from evtc.passes.simplify import simplify

LARGE = 2**30  # bytes of 16-bit logits, past which they are not stored unless that is asked for
SMALL = 2**25  # bytes, under which nothing is worth cutting


def chunk_products(graph: Graph, shapes: Shapes, recompute: Recompute, wanted: Collection[Node]) -> Graph:
    """`wanted` are the inputs that get a gradient. Open sizes are judged by their examples, and get no guard."""
    refused: set[Node] = set()
    while graph.count("reduce"):
        large = [
            x for x in tensors_under(graph.outputs) if x not in refused and _is_large(x, shapes, recompute, wanted)
        ]
        if not large:
            break
        if (unstacked := graph.rewrite(_unstacked)) != graph:
            graph = unstacked
            continue
        active = differentiable(graph, wanted)
        first = min(large, key=active.__contains__)  # so that a frozen model's results are only another's arguments
        try:
            group = Group(graph, shapes, first, large)
        except Refused:
            refused.add(first)
        else:
            graph = group.split(graph) if group.across else _as_call(graph, group, active, recompute)
    return graph.rewrite(_unmarked) if graph.count("call") else graph


def _is_large(node: Node, shapes: Shapes, recompute: Recompute, wanted: Collection[Node]) -> bool:
    if not (factors := factors_of(node)):
        return False
    (n, k), size = map(example, shapes[factors[1]]), 2 * math.prod(map(example, shapes[node]))
    is_asked = recompute is not None and bool(wanted) and (recompute is not True or size > SMALL)
    return (node.op == "result" or (n > k and (is_asked or size > LARGE))) and size > 2 * n > 2 and k > 0


def _unstacked(node: Node) -> Node:
    """A mixture of distributions is often written as a reduction of their `stack`, which is elementwise in them."""
    op = {"sum": "add", "logsumexp": "logaddexp"}.get(node.attrs[0]) if node.op == "reduce" else None
    if op is None or (x := node.args[0]).op != "cat" or x.attrs != node.attrs[1:] or not x.dtype.is_floating_point:
        return node
    is_stack = all(each.op == "reshape" and each.args[1 + x.attrs[0]] is build.const(1) for each in x.args)
    return reduce(partial(build.pointwise, op), x.args) if is_stack else node


def _unmarked(node: Node) -> Node:
    factors = factors_of(node) if node.op == "result" else None
    return products.multiply(factors[0], [build.transpose(factors[1])]) if factors else node


def _as_call(graph: Graph, group: Group, active: Collection[Node], recompute: Recompute) -> Graph:
    flattener, ends = Flattener(group), group.ends
    outputs = [flattener.flat(node) for node in ends]
    outputs = [build.convert(y, node.dtype) if is_exact(node) else y for y, node in zip(outputs, ends, strict=True)]
    used = reached(graph.outputs, active)
    trained = [node for node in ends if node in used]
    loss, weights = _scalar_loss(graph, group, trained, used)
    seed = ends.index(trained[0]) if len(trained) == 1 else None
    if loss is not None:
        terms = (_weighted(flattener.flat(x), flattener.by_row(weights[x], x)) for x in trained)
        seed = len(outputs)
        outputs.append(build.reduce("sum", reduce(_added, terms), [0]))

    inner, args = flattener.shapes, flattener.args
    own = simplify(Graph(tuple(args), tuple(outputs)))
    own = simplify(sum_by_softmaxes(own, lambda node: N in inner[node]))
    for mask in [node for node in own.nodes() if node.args[:1] == (CLASSES,)]:
        own = share_exponentials(own, mask, is_class(mask))
    body: dict[str, Any] = {"graph": to_text(own), "shapes": [inner[x] for x in own.tensors], "seed": seed}
    for mark in (operators.operator_of(x.args[0]).body for x in group.products if x.op == "result"):
        body |= {key: value for key, value in mark.items() if value is not None}
    call = operators.call("rowwise", json.dumps({"recompute": recompute} | body), [*args.values()])

    def result(index: int, like: Node) -> Node:
        return build.convert(build.reshape(operators.result(call, index), build.sizes(like)), like.dtype)

    def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
        node = result(ends.index(old), old) if old in ends else old if old in group.wide or old in group.rows else node
        if old is loss:
            return build.surrogate(node, build.pointwise("add", node, result(len(ends), old)))
        return node

    return graph.transform(rule)


def _weighted(x: Node, weight: Node) -> Node:
    return build.pointwise("mul", x, build.pointwise("detach", weight))


def _added(a: Node, b: Node) -> Node:
    return build.pointwise("add", a, build.convert(b, a.dtype))


def _scalar_loss(
    graph: Graph, group: Group, trained: Sequence[Node], used: Collection[Node]
) -> tuple[Node | None, dict[Node, Node]]:
    """The first number through which all gradients of `trained` come, if it is linear in them; and their weights."""
    source = group.products[0]
    fresh: dict[Node, list[Node]] = {source: [], **{node: [source] for node in trained}}
    for node in group.users:
        if (
            node not in fresh
            and node not in group.wide
            and node not in group.rows
            and (node in used or node.op == "call")
        ):
            fresh.update({node: own} if (own := [arg for arg in node.operands if arg in fresh]) else {})
    cuts = bottlenecks(fresh, {node for node in graph.outputs if node in fresh})
    loss = next((node for node in cuts if node.op != "call" and all(map(is_one, group.shapes[node]))), None)
    weights = _weights(loss, fresh, trained, group.shapes) if loss else {}
    return (loss, weights) if weights and group.later.isdisjoint(tensors_under(weights.values())) else (None, {})


def _weights(loss: Node, fresh: Mapping[Node, list[Node]], trained: Sequence[Node], shapes: Shapes) -> dict[Node, Node]:
    """Gradients, as in `passes.autodiff`, but of the few ops that weigh and add up rows, and for any sizes."""
    terms = {loss: [build.expand(build.scalar(1.0, loss.dtype), build.sizes(loss))]}
    found = {}
    for node in reversed([*fresh]):
        if node not in terms:
            continue
        g, x = reduce(partial(build.pointwise, "add"), terms[node]), node.args[0]
        shares: Sequence[Node | None]
        if node in trained:
            found[node] = widened(g)
            continue
        if node.op == "reshape" or (node.op == "reduce" and node.attrs[0] == "sum"):
            shares = [(build.reshape if node.op == "reshape" else build.expand)(g, build.sizes(x))]
        elif is_elementwise(node) and all(have_one_shape(shapes[arg], shapes[node]) for arg in fresh[node]):
            shares = gradients(node, g) if node.op in PRIMITIVES else [build.convert(g, x.dtype)]
        else:
            return {}
        for arg, share in zip(node.args, shares, strict=False):
            if arg in fresh and share is not None:
                terms.setdefault(arg, []).append(share)
    return found if len(found) == len(trained) else {}
