"""Finds the regions of Dynamo's graph that can each become one call.

A region is part of a run of nodes that evtc can take, so no other op, and no change of mode, moves across it. Dynamo's
graph is not functional: memory that is changed in place is left alone, unless only the op that changes it can see it.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from evtc import private
from evtc.frontend.fx import FxReader, example, name_of, tensors_of
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.products import is_view
from evtc.ir.symbols import SYMBOLS, sizes_of

Veto = Callable[[FxReader, Graph], str]  # why a node, which this graph is made of, should be left anyway
IsStable = Callable[[fx.Node], bool]  # whether nothing changes its tensors in place, so that a read of them may move

_MAX_PRODUCTS = 24  # in a region, whose backward holds all that it saved until it ends


@dataclass(frozen=True)
class Region:
    nodes: Sequence[fx.Node]
    products: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    repeated: Sequence[fx.Node]  # views and casts of the outputs, which stay in the graph, so that they alias as before
    updates: Sequence[fx.Node]  # each may write to its first argument


class Finder:
    """`refused` says why each op that cannot be in a region cannot. Nodes `aside` need nothing from one, nor end it."""

    def __init__(self, graph: fx.Graph, veto: Veto, aside: Collection[fx.Node]) -> None:
        _read_sizes_once(graph)
        self.nodes = [node for node in graph.nodes if node.op.startswith("call_") and node not in aside]
        self.refused: dict[fx.Node, str] = {}
        self._products: set[fx.Node] = set()
        self._layouts: set[fx.Node] = set()  # they compute nothing
        self._updates: set[fx.Node] = set()
        self._writes: Counter[int] = Counter()  # by the updates, to each storage
        for node in self.nodes:
            try:
                reason = self._try(node, veto)
            except Exception as error:
                reason = getattr(error, "reason", repr(error))
            if reason:
                self.refused[node] = reason
        self._refuse_changed_memory(graph)

    def _try(self, node: fx.Node, veto: Veto) -> str:
        if not (results := tensors_of(node)):
            return "it gives no tensor"
        if node.meta.get("custom"):
            return "it is annotated, as with a stream of its own"
        reader, is_update = FxReader(results[0].device, is_trial=True), self._is_update(node)
        graph = reader.graph(reader.run(node, is_update))
        is_layout = all(map(_is_layout, graph.outputs))
        if is_update:
            self._updates.add(node)
            self._writes.update(() if is_layout else _storages(node))
        if graph.count("matmul"):
            self._products.add(node)
        if is_layout and not is_update:
            self._layouts.add(node)
        elif not isinstance(example(node), torch.Tensor):
            return "it gives several tensors"
        return veto(reader, graph)

    def _is_update(self, node: fx.Node) -> bool:
        """Whether it returns its first argument, which was just made for it, and is changed in place at some time."""
        x = node.args[0] if node.args else None
        if not isinstance(x, fx.Node) or example(x) is not example(node) or not private.version(example(x)):
            return False
        is_new = x.op.startswith("call_") and not _is_alias(x)
        return len(x.users) == 1 and (is_new or x in self._updates)

    def _refuse_changed_memory(self, graph: fx.Graph) -> None:
        holders = defaultdict(list)
        for node in graph.nodes:
            for x in filter(_has_memory, tensors_of(node)):
                holders[private.storage_id(x)].append((node, private.version(x)))
        for storage, each in holders.items():
            writes = max(version for _, version in each)
            is_known = writes == self._writes[storage] and not any(node in self.refused for node, _ in each[1:])
            for node, _ in each if writes and not is_known else ():
                self.refused.update(dict.fromkeys([node, *node.users], "it has a tensor that is changed in place"))

    def regions(self) -> Iterator[Region]:
        """Each may be replaced before the next is asked for."""
        for run in list(self._runs()):
            nodes = self._members(run)
            inside, outputs, repeated = set(nodes), [], []
            for node in reversed(nodes):
                if not inside.issuperset(node.users):
                    if node in self._layouts or (_is_alias(node) and node not in self._updates):
                        inside.remove(node)
                        repeated.append(node)
                    else:
                        outputs.append(node)
            products, updates = ([node for node in nodes if node in kind] for kind in (self._products, self._updates))
            if products and outputs:
                yield Region(nodes, products, outputs[::-1], repeated[::-1], updates)

    def _runs(self) -> Iterator[list[fx.Node]]:
        run: dict[fx.Node, torch.device] = {}
        products = 0
        for node in self.nodes:
            if isinstance(example(node), (*SYMBOLS, torch.Size)) and run.keys().isdisjoint(node.all_input_nodes):
                continue
            device = None if node in self.refused else tensors_of(node)[0].device
            products += node in self._products
            if device != next(iter(run.values()), device) or products > _MAX_PRODUCTS:
                yield list(run)
                run, products = {}, node in self._products
            if device is not None:
                run[node] = device
        yield list(run)

    def _members(self, run: Sequence[fx.Node]) -> list[fx.Node]:
        """The products, what follows from them, and what only they need, but for the views that come first."""
        members: set[fx.Node] = set()
        for node in run:
            if node in self._products or not members.isdisjoint(node.all_input_nodes):
                members.add(node)
        for node in reversed(run):
            if node.users and members.issuperset(node.users):
                members.add(node)
        for node in run:
            if node in self._layouts and members.isdisjoint(node.all_input_nodes):
                # A cast stays, and so do two views of one tensor, which then has one gradient, in its own dtype.
                sources = (x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor))
                dtype = tensors_of(node)[0].dtype
                if all(example(x).dtype == dtype and len(members.intersection(x.users)) < 2 for x in sources):
                    members.discard(node)
        return [node for node in run if node in members]


def stability(graph: fx.Graph) -> IsStable:
    """A custom op or a kernel of the user's may write to its arguments, and leave no trace in their versions."""
    written: set[int] = set()
    for node in graph.nodes:
        if any(map(private.version, tensors_of(node))):
            written |= _storages(node)
        if private.is_registered_op(node.target):
            written.update(*map(_storages, node.all_input_nodes))
    return lambda node: written.isdisjoint(_storages(node))


def ancestors(root: fx.Node, is_entered: Callable[[fx.Node], Any]) -> Iterator[fx.Node]:
    """With the root itself, and each before its own, so that a search can stop early."""
    found, seen = [root], {root}
    for node in found:
        yield node
        new = [x for x in node.all_input_nodes if x not in seen] if is_entered(node) else []
        seen.update(new)
        found += new


def originals(node: fx.Node) -> Iterator[fx.Node]:
    """The graph's inputs that a backward may be given in its place, since Inductor drops a clone and its like."""
    found = ancestors(node, lambda node: sum(bool(tensors_of(x)) for x in node.all_input_nodes) == 1)
    return (x for x in found if x.op == "placeholder")


def _has_memory(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and private.has_storage(x)


def _storages(node: fx.Node) -> set[int]:
    return {private.storage_id(x) for x in tensors_of(node) if _has_memory(x)}


def _is_alias(node: fx.Node) -> bool:
    return any(_storages(node) & _storages(x) for x in node.all_input_nodes)


def _is_layout(node: Node) -> bool:
    """A widening cast counts too: it is cheaper where it is read."""
    while is_view(node) or node.op == "convert":
        node = node.args[0]
    return node.op == "input"


def _read_sizes_once(graph: fx.Graph) -> None:
    """Where a size is known already, it is not read from a tensor, which may then need no memory."""
    known: dict[object, fx.Node] = {}
    for node in graph.nodes:
        if isinstance(x := example(node), torch.SymInt) and known.setdefault(x.node.expr, node) is not node:
            node.replace_all_uses_with(known[x.node.expr])
        elif isinstance(x, torch.Size) and node.op == "call_method":
            sizes = [known.get(n.node.expr) if isinstance(n, torch.SymInt) else n for n in sizes_of(x)]
            if None not in sizes:
                node.op, node.target, node.args = "call_function", torch.Size, (sizes,)
    for node in reversed(graph.nodes):
        is_size = name_of(node) in ("size", "Size") or (node.target is operator.getitem and not tensors_of(node))
        if is_size and not node.users:
            graph.erase_node(node)
