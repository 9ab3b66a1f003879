"""A graph becomes nests: each output, each reduction and each stored value is pulled through it at an affine index.

Views vanish into the index. A reshape may factor an axis of the loop, and a cat may cut the loop into pieces. A value
whose index cannot be affine, or that would be computed too often, is stored in a temporary. So is a `take`'s table.
"""

import heapq
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from evtc.ir import philox
from evtc.ir.node import VIEWS, Node, compute_dtype, walk
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape
from evtc.ir.stage import Access, Buffer
from evtc.lowering import axes, reductions
from evtc.lowering.axes import Change, Index
from evtc.lowering.lookups import Lookups
from evtc.lowering.nests import Body, Nest, as_stored, convert, temporary
from evtc.lowering.problem import Problem

# These keep the work linear in the size of the graph.
_MAX_INDICES = 16  # at which one nest computes one node
_MAX_PIECES = 16  # of one loop, after which a cat is stored rather than cut

_TRANSPARENT = VIEWS | {"cat", "detach", "first", "input"}  # they pass a value on; the input is the accumulator
_READ_THROUGH = VIEWS | {"detach", "convert", "cast"}  # a table that is made by these is read where its source lies

Step = Node | list[int] | Lookups


@dataclass(frozen=True)
class Materialized:
    """The values that the product's stage leaves in memory, and the nodes that read them in place of the product."""

    buffers: Mapping[Node, Buffer] = field(default_factory=dict)
    late: frozenset[Node] = frozenset()


@dataclass(frozen=True)
class _Root:
    """A loop over `node`'s shape that fills `to`. `owner` is the node whose value `to` then holds."""

    owner: Node
    node: Node
    to: Buffer
    kind: str = ""


class _Split(Exception):
    def __init__(self, changes: Sequence[Change]) -> None:
        self.changes = changes


class Pull:
    """`nests` are in the graph's order. `stored` is what was asked for, and whatever else had to be."""

    def __init__(self, problem: Problem, stored: set[Node], materialized: Materialized) -> None:
        self.problem, self.shapes, self.materialized = problem, problem.shapes, materialized
        self.stored = set(stored)
        self.owners: dict[Buffer, Node] = {to: node for node, to in problem.outputs}
        self.in_memory: dict[Node, Buffer] = {}  # the reductions and stored values that some nest reads
        self.reached: set[Node] = set()
        self._order = list(problem.position)
        self._numbers: dict[Node, Node] = {}
        self._tables: dict[Node, int] = {}
        self._roots = [_Root(node, node, to) for node, to in problem.outputs]
        handed = {buffer: node for node, buffer in materialized.buffers.items()}  # an output may stand for its operand
        pulled = []
        for number, root in enumerate(self._roots):  # it grows meanwhile
            pulled.append(((problem.position[handed.get(root.to, root.owner)], -number), self._pieces(root)))
        self.nests = [nest for _, nests in sorted(pulled, key=lambda pair: pair[0]) for nest in nests]

    def _pieces(self, root: _Root) -> list[Nest]:
        node = root.node
        while not root.kind and self.problem.is_reshape(node) and axes.is_dense(root.to):
            if self._buffer(root, node) is not None:
                break
            self.reached.add(node)
            node = self.problem.operands(node)[0]
        shape = self.shapes[node]
        strides = root.to.strides if node is root.node else axes.row_major(shape)
        if root.kind:
            strides = tuple(stride if n > 1 else 0 for n, stride in zip(root.to.shape, strides, strict=True))
        whole = axes.select(shape, (dim for dim, n in enumerate(shape) if n > 1))
        dims = range(len(shape))
        index = tuple(whole(Access(None, 0, tuple(int(dim == each) for each in dims))) for dim in dims)
        loops = deque([(whole.sizes, index, whole(Access(root.to, 0, strides)))])
        nests: list[Nest] = []
        while loops:
            sizes, index, to = loops.popleft()
            loop = _Loop(self, root, sizes, crowded=len(nests) + len(loops) >= _MAX_PIECES)
            try:
                nests += loop.body.nest(sizes, loop.value(node, index), to, root.kind).bounded()
            except _Split as split:
                loops.extend((change.sizes, tuple(map(change, index)), change(to)) for change in split.changes)
        if root.kind and not reductions.are_aligned(nests):
            self.stored.add(node)
            return self._pieces(root)
        over_group = root.kind and self.problem.reduces_group(root.owner)
        return list(map(reductions.over_group, nests)) if over_group else nests

    def _buffer(self, root: _Root, node: Node) -> Buffer | None:
        """Where this root finds a node's value in memory, if it does. A temporary's own root is queued here."""
        if node in self.problem.inputs:
            return self.problem.inputs[node]
        if root.owner in self.materialized.late and node in self.materialized.buffers:
            return self._filled(_Root(node, node, self.materialized.buffers[node]))
        if node in self.in_memory:
            return None if root.to is self.in_memory[node] else self.in_memory[node]
        if node.op == "reduce" and math.prod(self.shapes[node.args[0]]) > math.prod(self.shapes[node]):
            own = _Root(node, node.args[0], self._temporary(node), node.attrs[0])
        elif node in self.stored:
            own = _Root(node, node, self._temporary(node))
        else:
            return None
        self.in_memory[node] = own.to
        return self._filled(own)

    def _filled(self, root: _Root) -> Buffer:
        if root.to not in self.owners:
            self.owners[root.to] = root.owner
            self._roots.append(root)
        return root.to

    def _temporary(self, node: Node) -> Buffer:
        return temporary(self.problem.name(node), compute_dtype(node.dtype), self.shapes[node])

    def serial(self, table: Node) -> int:
        """It keeps apart the sizes of two tables that happen to be equal, which would make another kernel."""
        return self._tables.setdefault(table, len(self._tables))

    def _number(self, number: Node) -> Node:
        """A host node with the call's sizes worked into it."""
        new = self._numbers
        for node in walk([number], stop=lambda node: node in new or self.shapes.value(node) is not None):
            if node in new:
                continue
            value = self.shapes.value(node)
            if value is None or node.op == "const":
                new[node] = node.with_args(new[arg] for arg in node.args)
            else:
                # The serial number keeps sizes apart that happen to be equal, which would make another kernel.
                new[node] = Node("known", (), (value, len(new)), node.dtype)
        return new[number]


class _Loop:
    """One attempt at the body of one piece. It raises `_Split` if the loop must change first."""

    def __init__(self, pull: Pull, root: _Root, sizes: Shape, crowded: bool) -> None:
        self.pull, self.problem, self.shapes = pull, pull.problem, pull.shapes
        self.root, self.sizes, self.crowded = root, sizes, crowded
        self.body = Body()
        self.zero = Access(None, 0, (0,) * len(sizes))
        self.wanted: dict[Node, dict[Index, int]] = {}  # each node's indices, each with a slot for its value
        self.heap: list[int] = []
        self.slots = 0

    def value(self, node: Node, index: Index) -> Node:
        """Indices go down the graph, users first, so that all of a node's are known together; values come back up."""
        self.want(node, index)
        steps = []
        while self.heap:
            node = self.pull._order[-heapq.heappop(self.heap)]
            self.pull.reached.add(node)
            indices = self.wanted[node]
            if len(indices) > _MAX_INDICES and node is not self.problem.product and self.problem.operands(node):
                self.pull.stored.add(node)
            steps += [(slot, node, self.step(node, index)) for index, slot in indices.items()]
        values: dict[int, Node] = {}
        for slot, node, step in reversed(steps):
            if isinstance(step, Lookups):
                value = step.total(self.body, [values[arg] for arg in step.slots])
            else:
                value = step if isinstance(step, Node) else _apply(node, [values[arg] for arg in step])
            values[slot] = self.rounded(node, value)
            if node in self.problem.graph.origins:
                self.body.origins.setdefault(values[slot], self.problem.graph.origins[node])
        return values[0]

    def want(self, node: Node, index: Index) -> int:
        if node not in self.wanted:
            self.wanted[node] = {}
            heapq.heappush(self.heap, -self.problem.position[node])
        slot = self.wanted[node].setdefault(index, self.slots)
        self.slots += slot == self.slots
        return slot

    def rounded(self, node: Node, value: Node) -> Node:
        """Later stages compare an early reduction with the values handed over, so it must see them as stored."""
        materialized = self.pull.materialized
        if self.root.kind and node in materialized.buffers and self.root.owner not in materialized.late:
            return convert(as_stored(value, materialized.buffers[node].dtype), node.dtype)
        return value

    def step(self, node: Node, index: Index) -> Step:
        """A node's value if it is a leaf, or else the slots of its operands."""
        buffer = self.pull._buffer(self.root, node)
        if buffer is not None:
            return convert(self.body.load(self.address(buffer, buffer.strides, index)), node.dtype)
        if self.problem.is_reshape(node):
            return self.reshape(node, index)
        match node.op:
            case "product":
                return self.product(index)
            case "scalar":
                return node.with_args([self.pull._number(node.args[0])])
            case "iota":
                return self.body.leaf("index", index[0], node.dtype)
            case "random":
                position = self.address(self.problem.inputs[node.args[0]], axes.row_major(self.shapes[node]), index)
                position = replace(position, offset=position.offset + philox.STREAM * sum(node.attrs[1:]))
                return self.body.leaf("uniform", position, node.dtype, node.attrs[0])
            case "permute":
                return [self.want(node.args[0], tuple(index[node.attrs.index(dim)] for dim in range(node.rank)))]
            case "slice":
                dim, step = node.attrs
                return [self.want(node.args[0], _moved(index, dim, self.shapes.value(node.args[1]), step))]
            case "cat":
                return self.cat(node, index)
            case "take":
                return self.take(node, index)
            case "reduce" if not math.prod(self.shapes[node.args[0]]):
                return reductions.of_none(node.attrs[0], node.dtype)
        return [self.want(arg, self.broadcast(node, arg, index)) for arg in self.problem.operands(node)]

    def address(self, buffer: Buffer | None, strides: Shape, index: Index) -> Access:
        return axes.address(buffer, strides, index, len(self.sizes))

    def broadcast(self, node: Node, arg: Node, index: Index) -> Index:
        shape = self.shapes[arg]
        if shape == self.shapes[node]:
            return index
        return tuple(self.zero if n == 1 else i for n, i in zip(shape, index[len(index) - len(shape) :], strict=True))

    def reshape(self, node: Node, index: Index) -> Step:
        source = self.problem.operands(node)[0]
        if self.shapes[source] == self.shapes[node]:
            return [self.want(source, index)]
        flat = self.address(None, axes.row_major(self.shapes[node]), index)
        buffer = self.pull._buffer(self.root, source)
        if buffer is not None and axes.is_dense(buffer):
            self.pull.reached.add(source)
            return convert(self.body.load(Access(buffer, flat.offset, flat.strides)), node.dtype)
        found = axes.unravel(self.sizes, flat, self.shapes[source])
        if isinstance(found, Change):
            raise _Split([found])
        if found is None:
            self.pull.stored.add(node)
            return self.step(node, index)
        return [self.want(source, found)]

    def cat(self, node: Node, index: Index) -> Step:
        dim, edges = node.attrs[0], self.problem.edges(node)
        which = self.within(index[dim], edges)
        if which is not None:
            return [self.want(node.args[which], _moved(index, dim, -edges[which], 1))]
        if not self.crowded or self.root.to is self.pull.in_memory.get(node):
            raise _Split(axes.separate(self.sizes, index[dim], edges))
        self.pull.stored.add(node)
        return self.step(node, index)

    def take(self, node: Node, index: Index) -> Step:
        table, rows = node.args
        count, outer = self.shapes[rows][-1], rows.rank - 1
        if not count:
            return reductions.of_none("sum", node.dtype)
        buffer, view, changes = self.table(table)
        row = self.address(buffer, view.buffer.strides[1:], index[outer:])
        slots = [self.want(rows, (*index[:outer], replace(self.zero, offset=j))) for j in range(count)]
        first = replace(row, offset=row.offset + view.offset)
        return Lookups(slots, first, self.shapes[table][0], view.buffer.strides[0], changes, self.pull.serial(table))

    def table(self, node: Node) -> tuple[Buffer, View, list[Node]]:
        """Where it lies, and the nodes whose dtypes each element then takes in turn."""
        chain = [node]
        while (buffer := self.pull._buffer(self.root, chain[-1])) is None:
            if chain[-1].op in _READ_THROUGH:
                chain.append(chain[-1].args[0])
            else:
                self.pull.stored.add(chain[-1])
        if buffer.on_host:  # it has no address that a kernel could read
            self.pull.stored.add(node)
            return self.table(node)
        self.pull.reached.update(chain)
        view = View(0, buffer)
        for each in chain[-2::-1]:
            if (following := view.through(each, self.shapes)) is None:
                self.pull.stored.add(each)
                return self.table(node)
            view = following
        source = chain.pop()
        changes = [x for x in chain[::-1] if x.op in ("convert", "cast")]
        return buffer, view, [Node("convert", (source,), (), source.dtype), *changes]

    def product(self, index: Index) -> Node:
        accumulator = self.problem.accumulator
        assert accumulator is not None
        if self.within(index[-1], accumulator.edges) is None:
            raise _Split(axes.separate(self.sizes, index[-1], accumulator.edges))
        return self.body.load(self.address(accumulator.buffer, accumulator.buffer.strides, index))

    def within(self, index: Access, edges: list[int]) -> int | None:
        """The interval between `edges` that holds all of an index's values, if one does."""
        low, high = axes.bounds(self.sizes, index)
        which = bisect_right(edges, low) - 1
        return which if high < edges[which + 1] else None


def _apply(node: Node, args: list[Node]) -> Node:
    if node.op == "reduce":
        return reductions.of_one(node.attrs[0], args[0])
    return args[0] if node.op in _TRANSPARENT else Node(node.op, args, node.attrs, node.dtype)


def _moved(index: Index, dim: int, start: int, step: int) -> Index:
    moved = Access(None, start + step * index[dim].offset, tuple(step * stride for stride in index[dim].strides))
    return (*index[:dim], moved, *index[dim + 1 :])
