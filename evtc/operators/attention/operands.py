"""Checks attention's q, k and v and its keywords, and says how they lie."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from evtc.compiler.operands import check_dtype
from evtc.errors import OperandError
from evtc.frontend.composer import Function
from evtc.frontend.spec import ScoresSpec
from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.shapes import Shapes
from evtc.ir.sweep import MAX_LENGTH
from evtc.ir.symbols import example, is_one

MAX_RANK = 5  # a tensor map has no more axes
UNIT = 8  # elements in 16 bytes
_KEYWORDS = ("scale", "is_causal", "q_offset", "return_lse")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def broadcast(operands: Sequence[Node], shapes: Shapes) -> tuple[Sequence[Node], ScoresSpec]:
    """q, k and v with the same batch dimensions, and their scores."""
    q, k, v = operands
    check_dtype("q", q.dtype, _DTYPES)
    if not q.dtype == k.dtype == v.dtype:
        raise OperandError(
            f"`q` is {q.dtype}, `k` is {k.dtype} and `v` is {v.dtype}",
            advice="Cast them to one dtype, or call under torch.autocast.",
        )
    given, rank = [shapes[x] for x in operands], max(x.rank for x in operands)
    if min(map(len, given)) >= 2 and len({(x.rank, *map(is_one, shapes[x][:-3])) for x in operands}) > 1:
        padded = [[build.const(1)] * (rank - x.rank) + build.sizes(x) for x in operands]
        longest = [max(sizes, key=lambda n: not is_one(shapes.value(n))) for sizes in zip(*padded, strict=True)]
        operands = [
            build.expand(x, [longest[i] if i < rank - 3 and is_one(shapes.value(n)) else n for i, n in enumerate(own)])
            for x, own in zip(operands, padded, strict=True)
        ]
    check_shapes([shapes[x] for x in operands], given)
    return operands, ScoresSpec((*shapes[operands[0]][:-1], given[1][-2]), q.dtype)


def check_shapes(shapes: Sequence[Sequence[int]], shown: Sequence[Sequence[int]]) -> None:
    """`shapes` have been broadcast, and `shown` are the user's."""
    q, k, v = (tuple(map(example, shape)) for shape in shown)
    if fault := _shape_fault(*shapes):
        raise OperandError(
            f"{fault}: `q` is {q}, `k` is {k} and `v` is {v}",
            advice="Each is (..., heads, length, head size). Pass a (B, S, H, D) tensor as x.transpose(1, 2).",
        )
    if max(q[-2], k[-2]) > MAX_LENGTH:
        raise OperandError(f"a sequence cannot be longer than {MAX_LENGTH}, but the scores are {(*q[:-1], k[-2])}")


def _shape_fault(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> str:
    if not 2 <= len(q) == len(k) == len(v) <= MAX_RANK:
        return f"attention takes tensors of 2 to {MAX_RANK} dimensions"
    if not q[:-3] == k[:-3] == v[:-3]:
        return "the batch dimensions do not broadcast"
    if q[-1] != k[-1]:
        return "queries and keys need one head size"
    if k[-2] != v[-2]:
        return "keys and values need one length"
    if len(q) > 2 and any(x[-3] != q[-3] and (x[-3] == 0 or q[-3] % x[-3]) for x in (k, v)):
        return "the number of query heads must be a multiple of the others"
    return ""


def check_offset(q_offset: int) -> None:
    if abs(q_offset) > MAX_LENGTH:
        raise OperandError(f"`q_offset` must be within {MAX_LENGTH} of 0, not {q_offset}")


def not_a_number(name: str, kind: type, found: type) -> OperandError:
    return OperandError(
        f"`{name}` must be a Python {kind.__name__}, not {found.__name__}",
        advice="Pass a tensor to the score modifier, and use it there.",
    )


def check_keywords(function: Function, parameters: Sequence[str], given: Sequence[Any]) -> None:
    """`parameters` are the modifier's after the scores, and `given` says which of attention's keywords the call has."""
    fn, args, kwargs = function
    if fn is None and (args or kwargs):
        extra = f"`{next(iter(kwargs))}`" if kwargs else "an argument"
        raise OperandError(
            f"{extra} was given, but no score modifier to take it",
            advice="Pass the modifier by position, after `v`: evtc.attention(q, k, v, lambda s, mask: s + mask, mask).",
        )
    for name in (name for name in itertools.compress(_KEYWORDS, given) if name in parameters[len(args) :]):
        raise OperandError(
            f"`{name}=` is ambiguous: it is attention's own, but the score modifier has a parameter `{name}` too",
            advice=f"Pass the modifier's own `{name}` by position.",
        )


def turned(shape: Sequence[Any], rows_first: bool) -> tuple[Any, ...]:
    """With the heads and the rows swapped, if `rows_first`."""
    return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if rows_first else tuple(shape)


def turned_node(x: Node, rows_first: bool) -> Node:
    return build.permute(x, turned(range(x.rank), True)) if rows_first else x


def padded_width(width: int) -> int:
    return (width + UNIT - 1) // UNIT * UNIT if width else UNIT
