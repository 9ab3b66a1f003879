"""Plans for new sizes without planning again: a template is a plan with its sizes left open, and its guards.

The first sizes are planned as they are. Those that a later call changes become `ir.variables`, and planning is traced.
Where a replay fails a guard, planning is traced again, so the templates form a tree that branches as planning does.
"""

import io
import logging
import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import torch

from evtc.compiler.memo import Memo
from evtc.errors import EvtcError, Origin
from evtc.ir.node import Node, walk
from evtc.ir.shapes import Shape
from evtc.ir.variables import Instruction, Trace, Variable

Plan = TypeVar("Plan")
_KEYS = 256
_TEMPLATES, _STEPS = 64, 200_000  # for each key. Past either, planning is no longer traced
_PATIENCE = 8  # nor after so many traces in a row, until a template serves again: each may hold for one size alone
_logger = logging.getLogger("evtc")


@dataclass
class _Template:
    steps: Sequence[Instruction]  # those that it does not share with its parent
    start: int  # how many values it takes over from that
    fill: Callable[[list[Any]], Any] | None  # from all of the values to the plan; None if it could not be traced
    children: "dict[tuple[int, Any], _Template]" = field(default_factory=dict)  # by the failed guard and what it gave

    def replay(self, values: list[Any]) -> tuple[int, Any] | None:
        """Appends to the values, and gives the guard that failed if one did."""
        del values[self.start :]
        fetch, append = values.__getitem__, values.append
        for function, operands, expected in self.steps:
            if function is None:
                value = expected
            elif len(operands) == 2:  # most are, and this is twice as quick
                value = function(values[operands[0]], values[operands[1]])
            else:
                value = function(*map(fetch, operands))
            if expected is not None and value is not expected and value != expected:
                return len(values), value
            append(value)
        return None


@dataclass
class _Tree:
    sizes: Sequence[int]  # the first that it saw
    varying: frozenset[int] = frozenset()
    roots: dict[Any, _Template] = field(default_factory=dict)
    count: int = 0
    steps: int = 0
    misses: int = 0


class Templates:
    """The templates of one function of sizes. Unless its plans `have_sizes`, one serves uncopied wherever it holds."""

    def __init__(self, have_sizes: bool) -> None:
        self._have_sizes = have_sizes
        self._trees: Memo[_Tree] = Memo(_KEYS)

    def get(self, key: Hashable, shapes: Sequence[Shape], plan: Callable[[Sequence[Shape]], Plan]) -> Plan:
        """`plan(shapes)`, which may be strides too. The key has all else that it depends on."""
        ranks = tuple(map(len, shapes))

        def plan_sizes(sizes: Sequence[int]) -> Plan:
            rest = iter(sizes)
            return plan([tuple(islice(rest, rank)) for rank in ranks])

        return self._get((key, ranks), [size for shape in shapes for size in shape], plan_sizes)

    def _get(self, key: Hashable, sizes: Sequence[int], plan: Callable[[Sequence[int]], Plan]) -> Plan:
        tree = self._trees.get(key) or self._trees.store(key, _Tree(sizes))
        varying = {i for i, (first, size) in enumerate(zip(tree.sizes, sizes, strict=True)) if first != size}
        if not varying <= tree.varying:
            tree = self._trees.store(key, _Tree(tree.sizes, tree.varying | varying))
        values, branch, siblings = list(sizes), None, tree.roots
        shared: list[Instruction] = []
        while (template := siblings.get(branch)) and template.fill:
            try:
                branch, siblings = template.replay(values), template.children
            except (ArithmeticError, ValueError, EvtcError):  # planning raises too, and says why
                return plan(sizes)
            if branch is None:
                tree.misses = 0
                return template.fill(values)
            shared[template.start - len(sizes) :] = template.steps[: len(values) - template.start]
        if template or not tree.varying or tree.count >= _TEMPLATES or tree.steps >= _STEPS or tree.misses >= _PATIENCE:
            return plan(sizes)
        tree.count, misses = tree.count + 1, tree.misses + 1
        try:
            template = self._traced(Trace(sizes), tree.varying, plan, shared)
        except Exception as error:  # if the fault is the call's own, planning raises it again
            found = plan(sizes)
            _logger.debug("each new size will be planned afresh: %r", error, exc_info=True)
            siblings[branch] = _Template((), 0, None)
            return found
        siblings[branch], tree.steps = template, tree.steps + len(template.steps)
        found, tree.misses = self._get(key, sizes, plan), misses
        return found

    def _traced(
        self, trace: Trace, varying: frozenset[int], plan: Callable[[Sequence[int]], Any], shared: Sequence[Instruction]
    ) -> _Template:
        try:
            found = plan(trace.variables(varying))
            fill = _Pickler().filler(found) if self._have_sizes else lambda values: found
        finally:
            trace.close()
        pairs = enumerate(zip(trace.steps, shared, strict=False))
        common = next((i for i, (own, other) in pairs if not _are_same(own, other)), min(len(trace.steps), len(shared)))
        return _Template(trace.steps[common:], len(trace.sizes) + common, fill)


def _are_same(a: Instruction, b: Instruction) -> bool:
    return a == b and type(a.expected) is type(b.expected)


class _Pickler(pickle.Pickler):
    """Pickling reaches every variable in a plan or else raises, and its loading makes the copy quickly.

    A table has what is not pickled: the variables, the nodes, which may lie too deep, and what all copies share.
    """

    def __init__(self) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self._file = file
        self._table: list[Any] = []
        self._places: dict[int, int] = {}  # by id

    def filler(self, plan: Any) -> Callable[[list[Any]], Any]:
        self.dump(plan)
        slots = {place: x.slot for place, x in enumerate(self._table) if type(x) is Variable}
        nodes: dict[int, tuple[Any, ...]] = {}  # those that are made of variables, each after its parts
        for place, x in enumerate(self._table):
            if type(x) is Node:
                args, attrs = ([self._places[id(part)] for part in parts] for parts in (x.args, x.attrs))
                if any(part in slots or part in nodes for part in args + attrs):
                    nodes[place] = x.op, args, attrs, x.dtype, x.rank
        shared = [None if place in slots or place in nodes else x for place, x in enumerate(self._table)]
        data = self._file.getvalue()

        def fill(values: list[Any]) -> Any:
            table: list[Any] = shared.copy()
            fetch = table.__getitem__
            for place, slot in slots.items():
                table[place] = values[slot]
            for place, (op, args, attrs, dtype, rank) in nodes.items():
                table[place] = Node(op, map(fetch, args), map(fetch, attrs), dtype, rank)
            unpickler = pickle.Unpickler(io.BytesIO(data))
            unpickler.persistent_load = fetch  # type: ignore[method-assign]
            return unpickler.load()

        return fill

    def persistent_id(self, thing: Any) -> int | None:
        if type(thing) is Node:
            for node in walk([thing], stop=lambda node: id(node) in self._places):
                for part in (*node.attrs, node):
                    self._place(part)
        is_apart = type(thing) in (Node, Variable, Templates, Origin, torch.dtype, bytes) or isinstance(thing, type)
        return self._place(thing) if is_apart else None

    def _place(self, thing: Any) -> int:
        if id(thing) not in self._places:
            self._places[id(thing)] = len(self._table)
            self._table.append(thing)
        return self._places[id(thing)]
