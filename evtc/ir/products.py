"""Dense products. One `matmul` node is all that one accumulator holds: a sum of products, which may differ in K.

Every operand has at least two dimensions, and batches broadcast as in `torch.matmul`. Operands are rounded to their
dtype. The result is not.

A product of 8-bit operands may have block scales. It is then a sum of one, its result is float32, its arguments end
with the scales, and its attrs say whether `a` and whether the parts have them.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

import torch

from evtc.errors import OperandError
from evtc.ir import build
from evtc.ir.node import VIEWS, Node, compute_dtype

_MAX_SUMMANDS = 16  # a kernel's parameters describe each of their operands
BLOCK = 128  # elements that share a scale along K, and perhaps along the other axis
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


def with_scales(node: Node, scales: Sequence[Node | None]) -> Node:
    """A product of one summand, with float32 scales or None for each operand."""
    if not any(scales):
        return node
    attrs = (node.attrs[0], int(scales[0] is not None), int(scales[1] is not None))
    return Node("matmul", (*node.args, *filter(None, scales)), attrs, torch.float32, node.rank)


def as_scales(x: Node) -> Node:
    return x if x.dtype == torch.float32 else build.cast(x, torch.float32)


def scales_of(node: Node) -> list[Node | None]:
    """For `a` and each part. It is empty if none has any."""
    parts, *sides = node.attrs
    rest = iter(node.args[1 + parts :])
    return [next(rest) if sides[min(i, 1)] else None for i in range(1 + parts)] if sides else []


def check_gradient(node: Node, active: Collection[Node]) -> None:
    """For a product, given the nodes that require a gradient."""
    if scales_of(node) and any(arg in active for arg in node.args):
        raise OperandError(
            "an operand or a scale of a block-scaled product requires a gradient, and evtc gives these none",
            advice="Pass its .detach(), or call under torch.no_grad(). The function's own arguments do get gradients.",
        )


def total(terms: Sequence[Summand], dtype: torch.dtype) -> Node:
    """As `matmul`, for any number of summands. No partial sum is rounded."""
    if len(terms) <= _MAX_SUMMANDS:
        return matmul(terms, dtype)
    runs = (matmul(terms[i : i + _MAX_SUMMANDS], compute_dtype(dtype)) for i in range(0, len(terms), _MAX_SUMMANDS))
    return build.convert(reduce(partial(build.pointwise, "add"), runs), dtype)


def summands(node: Node) -> list[Summand]:
    step = 1 + node.attrs[0]
    end = step if len(node.attrs) > 1 else len(node.args)
    return [Summand(node.args[i], node.args[i + 1 : i + step]) for i in range(0, end, step)]


def multiply(a: Node, parts: Sequence[Node], scales: Sequence[Node | None] = ()) -> Node:
    """`a @ cat(parts, -1)`. As in PyTorch, a vector is a matrix that loses its 1 afterwards."""
    rows, cols = a.rank > 1, parts[0].rank > 1

    def matrix(position: int, x: Node) -> Node:
        return x if x.rank > 1 else build.reshape(x, [*build.sizes(x), 1] if position else [1, *build.sizes(x)])

    left, *right = (matrix(*each) for each in enumerate((a, *parts)))
    product = with_scales(
        matmul([Summand(left, tuple(right))]), [x and matrix(i, as_scales(x)) for i, x in enumerate(scales)]
    )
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
