"""Checks attention's q, k and v, and lays tensors out as its kernels need them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import parameter_names
from evtc.frontend.spec import ScoresSpec
from evtc.ir.sweep import MAX_LENGTH
from evtc.ir.symbols import sizes_of
from evtc.plans.operands import Operands, check_dtype, check_tensor

MAX_RANK = 5  # a tensor map has no more axes
UNIT = 8  # elements in 16 bytes
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Heads(Operands):
    """Its accumulator is the scores. The batch dimensions have been broadcast already."""

    names: tuple[str, ...] = ("q", "k", "v")

    def normalise(self, tensors: Sequence[Any]) -> tuple[Any, ScoresSpec]:
        for name, tensor in zip(self.names, tensors, strict=False):
            check_tensor(name, tensor)
        scores = self.accumulator(tensors)
        if max(scores.shape[-2:]) > MAX_LENGTH:
            raise OperandError(f"a sequence cannot be longer than {MAX_LENGTH}, but the scores are {scores.shape}")
        return None, scores

    def accumulator(self, specs: Sequence[Any]) -> ScoresSpec:
        q, k, v = specs[:3]
        check_dtype("q", q.dtype, _DTYPES)
        if not q.dtype == k.dtype == v.dtype:
            raise OperandError(
                f"`q` is {q.dtype}, `k` is {k.dtype} and `v` is {v.dtype}",
                advice="Cast them to one dtype, or call under torch.autocast.",
            )
        if fault := _shape_fault(q.shape, k.shape, v.shape):
            raise OperandError(
                f"{fault}: `q` is {tuple(q.shape)}, `k` is {tuple(k.shape)} and `v` is {tuple(v.shape)}",
                advice="Each is (..., heads, length, head size). Pass a (B, S, H, D) tensor as x.transpose(1, 2).",
            )
        return ScoresSpec(sizes_of((*q.shape[:-1], k.shape[-2])), q.dtype)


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


def check_keywords(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: Sequence[str]) -> None:
    """`given` names those of attention's own keywords that the call has."""
    if fn is None and (args or kwargs):
        extra = f"`{next(iter(kwargs))}`" if kwargs else "an argument"
        raise OperandError(
            f"{extra} was given, but no score modifier to take it",
            advice="Pass the modifier by position, after `v`: evtc.attention(q, k, v, lambda s, mask: s + mask, mask).",
        )
    unfilled = parameter_names(fn)[len(args) :] if given and fn is not None else ()
    for name in (name for name in given if name in unfilled):
        raise OperandError(
            f"`{name}=` is ambiguous: it is attention's own, but the score modifier has a parameter `{name}` too",
            advice=f"Pass the modifier's own `{name}` by position.",
        )


def broadcast(operands: Sequence[Any]) -> Sequence[Any]:
    """With the same batch dimensions, if they can have. What is wrong with them is left for `Heads` to say."""
    if not all(isinstance(x, Tensor) and _is_dense(x) and x.dim() >= 2 for x in operands):
        return operands
    q, k, v = operands
    if q.dim() == k.dim() == v.dim() and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        return operands
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in operands))
    except RuntimeError:
        return operands
    return [x.expand(*batch, *(1, *x.shape)[-3:]) for x in operands]


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def has_rows_first(x: Any) -> bool:
    """Whether it lies in memory as (..., length, heads, head size)."""
    if isinstance(x, Tensor) and x.dim() > 2 and 0 < x.stride(-3) < x.stride(-2):  # noqa: SIM103
        return True  # only a branch makes Dynamo settle a comparison of symbols
    return False


def empty_heads(like: Tensor, shape: Sequence[int], rows_first: bool) -> Tensor:
    if not rows_first:
        return like.new_empty(shape)
    order = (*range(len(shape) - 3), len(shape) - 2, len(shape) - 3, len(shape) - 1)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def padded_width(width: int) -> int:
    return (width + UNIT - 1) // UNIT * UNIT if width else UNIT


def as_loadable(x: Tensor) -> Tensor:
    """`x` if its rows are whole, aligned units of 16 bytes, and else a copy whose rows are."""
    *sizes, width = x.shape
    if width % UNIT or not width:
        return F.pad(x, (0, padded_width(width) - width)).contiguous()
    *strides, step = x.stride()
    is_aligned = not (x.data_ptr() % 16 or any(s % UNIT for n, s in zip(sizes, strides, strict=True) if n > 1))
    if is_aligned and step == 1 and (strides[-1] or sizes[-1] == 1):
        return x
    return x.clone(memory_format=torch.contiguous_format)
