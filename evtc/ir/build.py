"""Constructors of well-typed nodes. `ir.node` says what each op means."""

from collections.abc import Sequence

import torch

from evtc.ir.node import Node
from evtc.ir.primitives import PRIMITIVES

Size = int | Node


def const(value: bool | int | float) -> Node:
    return Node("const", (), (value,), value.__class__)


def number(name: str, kind: type) -> Node:
    return Node("number", (), (name,), kind)


def size(x: Node, dim: int) -> Node:
    return Node("size", (x,), (dim,), int)


def known(value: bool | int | float) -> Node:
    return Node("known", (), (value,), value.__class__)


def host(function: str, kind: type, *numbers: Node) -> Node:
    return Node("host", numbers, (function,), kind)


def tensor(name: str, dtype: torch.dtype, rank: int) -> Node:
    return Node("input", (), (name,), dtype, rank)


def scalar(value: Node | bool | int | float, dtype: torch.dtype) -> Node:
    return Node("scalar", (value if isinstance(value, Node) else const(value),), (), dtype)


def pointwise(name: str, *args: Node) -> Node:
    """Apply a primitive to operands that share a dtype (`where`'s condition aside)."""
    dtype = PRIMITIVES[name].gives or args[-1].dtype
    return Node(name, args, (), dtype, max(arg.rank for arg in args))


def convert(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else Node("convert", (x,), (), dtype, x.rank)


def cast(x: Node, dtype: torch.dtype) -> Node:
    return Node("cast", (x,), (), dtype, x.rank)


def iota(n: Size) -> Node:
    return Node("iota", _sizes([n]), (), torch.int64, 1)


def bound(end: int) -> Node:
    return Node("bound", (), (end,), torch.int64)


def random(seed: Node, sizes: Sequence[Size], site: int, stream: int = 0) -> Node:
    return Node("random", (seed, *_sizes(sizes)), (site, stream) if stream else (site,), torch.float32, len(sizes))


def reshape(x: Node, sizes: Sequence[Size]) -> Node:
    return Node("reshape", (x, *_sizes(sizes)), (), x.dtype, len(sizes))


def expand(x: Node, sizes: Sequence[Size]) -> Node:
    return Node("expand", (x, *_sizes(sizes)), (), x.dtype, len(sizes))


def permute(x: Node, order: Sequence[int]) -> Node:
    return Node("permute", (x,), order, x.dtype, x.rank)


def slice_(x: Node, dim: int, start: Size, length: Size, step: int = 1) -> Node:
    return Node("slice", (x, *_sizes([start, length])), (dim, step), x.dtype, x.rank)


def cat(xs: Sequence[Node], dim: int) -> Node:
    return Node("cat", xs, (dim,), xs[0].dtype, xs[0].rank)


def take(table: Node, index: Node, inverse: Node | None = None) -> Node:
    """An index out of range reads the nearest row, so a user's comes through `in_range`. The table has a row.

    Where both have two dimensions, `inverse` may list, for each of the table's rows, the result's rows that read it.
    The gradient is then a `take` too.
    """
    args = (table, index, inverse) if inverse else (table, index)
    return Node("take", args, (), table.dtype, index.rank + table.rank - 2)


def reduce(kind: str, x: Node, dims: Sequence[int]) -> Node:
    return Node("reduce", (x,), (kind, *sorted(dims)), x.dtype, x.rank)


def sizes(x: Node) -> list[Node]:
    return [size(x, dim) for dim in range(x.rank)]


def transpose(x: Node) -> Node:
    """`x.mT`."""
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return x.args[0] if x.op == "permute" and list(x.attrs) == order else permute(x, order)


def surrogate(value: Node, proxy: Node) -> Node:
    return Node("surrogate", (value, proxy), (), value.dtype, value.rank)


def _sizes(sizes: Sequence[Size]) -> list[Node]:
    return [n if isinstance(n, Node) else const(n) for n in sizes]
