"""In-place updates over immutable nodes: a view is read again from its base, and written back into it."""

import torch

from evtc import private
from evtc.frontend import limits
from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import example

_OUT_OF_PLACE = "Write the update out of place (x = x + y), or clone() the tensor first."


class AliasError(Exception):
    """Its arguments are a reason and advice."""


class Alias:
    """One tensor's memory: its own, or a view of `base`'s through the op of the node `first`.

    With `maybe_copy`, PyTorch gives a view or a copy of that tensor depending on strides, which a graph does not know.
    The two are then independent until either is written; after that, the other cannot be read.
    """

    def __init__(
        self, first: Node, base: "Alias | None" = None, argument: str = "", maybe_copy: "Alias | None" = None
    ) -> None:
        self.first = self._node = first
        self.base, self.argument = base, argument
        self.root: Alias = base.root if base else self
        self._writes: int = self.root._writes if base else 0  # a view's count is its root's when it was last read
        self._family: list[int] = [0]  # the writes to all the roots that may share this one's memory
        if maybe_copy:
            self.argument, self._family = maybe_copy.root.argument, maybe_copy.root._family
            self._writes = self._family[0]

    def read(self) -> Node:
        root = self.root
        if root._writes != root._family[0]:
            raise AliasError("this tensor may share memory with one that was changed in place", _OUT_OF_PLACE)
        stale, view = [], self
        while view.base and view._writes != root._writes:
            stale.append(view)
            view = view.base
        node = view._node
        for view in reversed(stale):
            node = view._node = view.first.with_args([node, *view.first.args[1:]])
            view._writes = root._writes
        return node

    def write(self, node: Node, shapes: Shapes) -> None:
        """Replace the contents with `node`, which has the same shape and dtype."""
        root = self.root
        if root.argument:
            raise AliasError(
                f"the function cannot change its argument '{root.argument}' in place",
                "Return the new value, and pass the tensor to update as out=.",
            )
        self.read()
        written, view = [(self, node)], self
        while view.base:
            if len(written) > limits.MAX_VIEWS:
                raise AliasError(f"this write passes the limit of {limits.MAX_VIEWS} views of views", _OUT_OF_PLACE)
            node = _write_back(view.first, view.base._node, node, shapes)
            view = view.base
            written.append((view, node))
        root._family[0] += 1
        for view, node in written:
            view._node, view._writes = node, root._family[0]


def overlap(a: Alias, b: Alias, shapes: Shapes) -> bool:
    """PyTorch's test: two contiguous views share memory without being the same elements in the same order."""
    if a.root is not b.root or a is b:
        return False
    with private.no_torch_function(), private.no_dispatch_modes():
        x, y = _span(a, shapes), _span(b, shapes)
    return x is not None and y is not None and x != y and max(x[0], y[0]) < min(x[1], y[1])


def _span(view: Alias, shapes: Shapes) -> tuple[int, int, tuple[int, ...]] | None:
    """A view's start, end and strides in a contiguous root, if its elements leave no gaps."""
    nodes = []
    while view.base:
        nodes.append(view.first)
        view = view.base
    x = torch.empty([example(n) for n in shapes[view.first]], dtype=torch.uint8, device="meta")
    for node in reversed(nodes):
        sizes = [example(n) for n in shapes[node]]
        if node.op == "slice":
            (dim, step), start = node.attrs, example(shapes.value(node.args[1]))
            x = x[(*[slice(None)] * dim, slice(start, start + sizes[dim] * step, step))]
        elif node.op == "permute":
            x = x.permute(node.attrs)
        else:
            x = x.expand(sizes) if node.op == "expand" else x.reshape(sizes)
    is_dense = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()
    start = int(x.storage_offset())
    return (start, start + x.numel(), x.stride()) if is_dense else None


def _write_back(view: Node, base: Node, new: Node, shapes: Shapes) -> Node:
    """`base`, with the elements that `view`'s op picks from it replaced by `new`."""
    source, *sizes = view.args
    if view.op == "permute":
        return build.permute(new, [view.attrs.index(dim) for dim in range(view.rank)])
    if view.op == "detach":
        raise AliasError("a detached tensor cannot be changed in place", _OUT_OF_PLACE)
    if view.op == "reshape" or (view.op == "expand" and shapes[view] == shapes[source]):
        return build.reshape(new, [build.size(source, dim) for dim in range(source.rank)])
    if view.op == "expand":
        raise AliasError("an expanded view cannot be changed in place", _OUT_OF_PLACE)
    (dim, step), (start, length) = view.attrs, sizes
    if step == 1:
        return _replaced(base, dim, start, length, new, shapes)
    if shapes[source][dim] != shapes[view][dim] * step or shapes.value(start) >= step:
        raise AliasError("a strided view can be changed in place only if it spans its dimension", _OUT_OF_PLACE)
    whole = [build.size(source, each) for each in range(source.rank)]
    lanes, lane = (build.reshape(x, [*whole[:dim], length, n, *whole[dim + 1 :]]) for x, n in ((base, step), (new, 1)))
    return build.reshape(_replaced(lanes, dim + 1, start, build.const(1), lane, shapes), whole)


def _replaced(base: Node, dim: int, start: Node, length: Node, new: Node, shapes: Shapes) -> Node:
    stop = build.host("add", int, start, length)
    before = build.slice_(base, dim, 0, start)
    after = build.slice_(base, dim, stop, build.host("sub", int, build.size(base, dim), stop))
    return build.cat([part for part in (before, new, after) if part is new or shapes[part][dim]], dim)
