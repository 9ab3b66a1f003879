"""Dense products. One `matmul` node is all that one accumulator holds: a sum of products, which may differ in K.

Every operand has at least two dimensions, and batches broadcast as in `torch.matmul`. Operands are rounded to their
dtype. The result is not.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

import torch

from evtc.ir import build
from evtc.ir.node import VIEWS, Node, compute_dtype

_MAX_SUMMANDS = 16  # a kernel's parameters describe each of their operands
IN_MEMORY = frozenset({"input", "result"})
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
ACCUMULATORS = {  # by the operands' dtype
    **{dtype: dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)},
    **dict.fromkeys(FP8, torch.float32),
    torch.int8: torch.int32,
}


class Summand(NamedTuple):
    """`a` times the `parts` side by side, which are never joined in memory."""

    a: Node
    parts: tuple[Node, ...]


def matmul(terms: Iterable[Summand], dtype: torch.dtype | None = None) -> Node:
    """All summands have the same shape, and parts of the same widths."""
    terms = list(terms)
    args = [operand for a, parts in terms for operand in (a, *parts)]
    rank = max(operand.rank for operand in args)
    return Node("matmul", args, (len(terms[0].parts),), dtype or ACCUMULATORS[args[0].dtype], rank)


def total(terms: Sequence[Summand], dtype: torch.dtype) -> Node:
    """As `matmul`, for any number of summands. No partial sum is rounded."""
    if len(terms) <= _MAX_SUMMANDS:
        return matmul(terms, dtype)
    runs = (matmul(terms[i : i + _MAX_SUMMANDS], compute_dtype(dtype)) for i in range(0, len(terms), _MAX_SUMMANDS))
    return build.convert(reduce(partial(build.pointwise, "add"), runs), dtype)


def summands(node: Node) -> list[Summand]:
    step = 1 + node.attrs[0]
    return [Summand(node.args[i], node.args[i + 1 : i + step]) for i in range(0, len(node.args), step)]


def multiply(a: Node, parts: Sequence[Node]) -> Node:
    """`a @ cat(parts, -1)`. As in PyTorch, a vector is a matrix that loses its 1 afterwards."""
    rows, cols = a.rank > 1, parts[0].rank > 1
    left = a if rows else build.reshape(a, [1, *build.sizes(a)])
    right = tuple(part if cols else build.reshape(part, [*build.sizes(part), 1]) for part in parts)
    product = matmul([Summand(left, right)])
    *batch, m, n = build.sizes(product)
    return product if rows and cols else build.reshape(product, [*batch, *[m] * rows, *[n] * cols])


def is_view(node: Node) -> bool:
    """Of a stored tensor, which is already rounded."""
    if node.op == "slice":
        return node.attrs[1] > 0
    return node.op in VIEWS or node.op == "detach" or (node.op == "cast" and node.dtype == node.args[0].dtype)


def view_chain(node: Node) -> list[Node]:
    """From the tensor that `node` is a view of, up to `node`."""
    chain = [node]
    while is_view(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain[::-1]


def as_multiplied(operand: Node) -> Node:
    """An operand as its product read it, for a backward to read again. The cast marks the tensor to save."""
    chain = view_chain(operand)
    if chain[0].op in IN_MEMORY:
        return operand
    start = max((i for i, node in enumerate(chain) if node.op == "slice"), default=0)
    value = build.cast(chain[start], operand.dtype)
    for node in chain[start + 1 :]:
        value = node.with_args([value, *node.args[1:]]) if node.op in VIEWS else value
    return value


def cut(x: Node, dim: int, lengths: Sequence[Node]) -> list[Node]:
    """`x.split(lengths, dim)`."""
    starts = accumulate(lengths, partial(build.host, "add", int), initial=build.const(0))
    return [build.slice_(x, dim % x.rank, start, length) for start, length in zip(starts, lengths, strict=False)]


def transposed(node: Node) -> Node:
    """The product whose transpose is `node`, which has one part."""
    swapped = (Summand(build.transpose(b), (build.transpose(a),)) for a, (b,) in summands(node))
    return matmul(swapped, node.dtype)
