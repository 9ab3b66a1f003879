"""Rules for ragged calls: for those that follow one another on the same `offs`, and for gathered operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from evtc.ir import build, operators
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype, tensors_under
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import is_one
from evtc.lowering.ragged import STACKED
from evtc.operators.ragged.calls import Call

_WIDE_RANGED = (torch.bfloat16, torch.float32, torch.float64)  # a factor would overflow or flush any other operand
_GATHERED_WIDTH = 1536  # gathering slows each tile by about a tenth, so past so many columns one copy costs less


def _calls(graph: Graph) -> dict[Node, Call]:
    return {node: Call.of(node) for node in graph.nodes() if node.op == "call" and node.attrs[0] == "ragged"}


def _multiplies_rows(call: Call) -> bool:
    return call.group.product is not None and call.group.placements[1] == STACKED


def _waits_for(nodes: Sequence[Node], call: Node) -> bool:
    return call in tensors_under(nodes, stop=lambda node: node is call)


# A factor for each row commutes


def move_factors(graph: Graph, shapes: Shapes) -> Graph:
    """`(a @ b + c) * r` becomes `(r * a) @ b + c * r`, where the call that makes `a` can scale it.

    The gradient of r then needs no product to be saved: it is a sum over the rows of `a`'s gradient.
    """
    while (moved := next(_moved(graph, shapes), None)) is not None:
        graph = moved
    return graph


def _moved(graph: Graph, shapes: Shapes) -> Iterator[Graph]:
    calls, users = _calls(graph), graph.users()
    for node, call in calls.items():
        group, a = call.group, node.args[0]
        if not _multiplies_rows(call) or len(group.results) > 1 or a.dtype not in _WIDE_RANGED or a.op != "result":
            continue
        maker, (output,) = calls.get(a.args[0]), group.graph.outputs
        if not maker or maker.offs is not call.offs or maker.group.results[a.attrs[0]] or users.get(a) != [node]:
            continue
        scaled = _unconverted(output, a.dtype)
        for y, r in (scaled.args, scaled.args[::-1]) if scaled.op == "mul" else ():
            r = _unconverted(r, None)
            if r.rank != 2 or group.placed.get(r) != 0 or not is_one(shapes[call.args[r]][1]):
                continue
            if (value := _distributed(y, r, group.product)) and not _waits_for([call.args[r]], a.args[0]):
                yield _with_bodies(
                    graph,
                    {
                        node: call.returning([build.convert(value, output.dtype)]),
                        a.args[0]: _scaling(maker, a.attrs[0], call.args[r]),
                    },
                )


def _unconverted(node: Node, operands: torch.dtype | None) -> Node:
    """Past the changes of type that a product of such operands may drop."""
    casts = (torch.bfloat16, torch.float32) if operands == torch.bfloat16 else (operands,)
    while node.op == "convert" or (node.op == "cast" and node.dtype in casts):
        if not (node.dtype.is_floating_point and node.args[0].dtype.is_floating_point):
            break
        node = node.args[0]
    return node


def _times(x: Node, r: Node) -> Node:
    dtype = torch.promote_types(compute_dtype(x.dtype), compute_dtype(r.dtype))
    return build.pointwise("mul", build.convert(x, dtype), build.convert(r, dtype))


def _distributed(y: Node, r: Node, product: Node | None) -> Node | None:
    """`y * r` for a product that is already scaled, if y is that product plus what does not depend on it."""
    assert product is not None
    y = _unconverted(y, product.dtype)
    if y is product:
        return y
    for own, other in (y.args, y.args[::-1]) if y.op == "add" else ():
        if not _waits_for([other], product) and (value := _distributed(own, r, product)):
            term = _times(other, r)
            return build.pointwise("add", build.convert(value, term.dtype), term)
    return None


def _scaling(call: Call, index: int, factor: Node) -> Call:
    call, r = call.reading("factor", factor, 0, 2)
    outputs = list(call.group.graph.outputs)
    dtype = outputs[index].dtype
    outputs[index] = build.convert(_times(_unconverted(outputs[index], dtype), r), dtype)
    return call.returning(outputs)


def _with_bodies(graph: Graph, calls: Mapping[Node, Call]) -> Graph:
    def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
        if old not in calls:
            return node
        changed = calls[old].node()
        return changed.with_args(new.get(arg, arg) for arg in changed.args)

    return graph.transform(rule)


# A value belongs to the last product that it waits for


def join_epilogues(graph: Graph) -> Graph:
    """A call with no product joins one whose result it reads, or whose epilogue reads the same rows.

    So an activation's derivative, and the activation again, are the epilogue of the next layer's input gradient.
    """
    while (joined := next(_joined(graph), None)) is not None:
        graph = joined
    return graph


def _joined(graph: Graph) -> Iterator[Graph]:
    calls = _calls(graph)
    hosts = {node: call for node, call in calls.items() if _multiplies_rows(call)}
    for node, guest in calls.items():
        rows = {guest.args[x] for x, placement in guest.group.placed.items() if placement == 0}
        for host_node, host in hosts.items() if rows and guest.group.product is None else ():
            if host.offs is not guest.offs:
                continue
            own = {x for x in rows if x.args == (host_node,) and host.group.results[x.attrs[0]] == 0}
            others = [outer for x, outer in guest.args.items() if outer not in own or guest.group.placed[x]]
            if not (own or rows <= {*host_node.args[2:]}) or _waits_for(others, host_node):
                continue
            if not _waits_for([*host.args.values()], node):
                yield _with_results(graph, _join(host, host_node, guest, node))


def _join(host: Call, host_node: Node, guest: Call, guest_node: Node) -> dict[Node, Node]:
    """What each result of either becomes."""
    new: dict[Node, Node] = {}
    for x, outer in guest.args.items():
        if outer.args == (host_node,):
            new[x] = host.group.graph.outputs[outer.attrs[0]]
        else:
            host, new[x] = host.reading(x.attrs[0], outer, guest.group.placed.get(x), x.rank)
    first, second = host.group, guest.group
    added = second.graph.transform(lambda old, node, _: new.get(old, node))
    results = [
        (i >= group.zeroed, operators.result(node, i), output, group.results[i])
        for node, group, outputs in ((host_node, first, first.graph.outputs), (guest_node, second, added.outputs))
        for i, output in enumerate(outputs)
    ]
    unzeroed, old, outputs, placements = zip(*sorted(results, key=lambda each: each[0]), strict=True)
    graph = replace(
        first.graph,
        outputs=outputs,
        seed=first.graph.seed or (second.graph.seed and new[second.graph.seed]),
        may_round=first.graph.may_round and second.graph.may_round,
    )
    group = replace(first, graph=graph, results=placements, zeroed=unzeroed.count(False), is_plain=False)
    return dict(zip(old, Call(group, host.args, host.cut[:2]).results(), strict=True))


def _with_results(graph: Graph, results: Mapping[Node, Node]) -> Graph:
    return graph.transform(lambda old, node, _: results.get(old, node))


# Gathered rows are an operand


def gather_operands(graph: Graph, shapes: Shapes) -> Graph:
    """A call gets the table and the index in place of rows that only narrow ragged products read.

    Either way, the backward gathers them again, so they are not saved.
    """
    calls, users = {node: call for node, call in _calls(graph).items() if call.group.product}, graph.users()

    def is_operand(x: Node) -> bool:
        return all(
            x not in user.args[2:] if user in calls else user and user.op == "permute" and is_operand(user)
            for user in users[x]
        )

    def widths(x: Node) -> Iterator[int]:
        """The rows or columns that it meets in each product."""
        for user in filter(None, users[x]):
            if user not in calls:
                yield from widths(user)
            else:
                yield shapes[user.args[1]][-1] if user.args[0] is x else shapes[user.args[0]][0]

    changed = {}
    for node, call in calls.items():
        for position, own in enumerate(call.group.graph.inputs[: 1 if _multiplies_rows(call) else 2]):
            x, is_turned = call.args[own], call.group.is_turned(position)
            rows = x if not is_turned else x.args[0] if x.op == "permute" and x.attrs == (1, 0) else None
            if rows and rows.op == "take" and rows.args[0].rank == 2 == rows.args[1].rank and is_operand(rows):
                table, index = rows.args
                if shapes[index][1] == 1 and sum(widths(rows)) <= _GATHERED_WIDTH:
                    group = replace(call.group, gathered=[position, *call.group.gathered])
                    call = changed[node] = Call(group, {**call.args, own: table}, [*call.cut[:2], index, *call.cut[2:]])
    return _with_bodies(graph, changed) if changed else graph
