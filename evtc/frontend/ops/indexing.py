"""Selecting by position. Subscripts are here too."""

from typing import Any

import torch

from evtc.frontend.limits import MAX_GATHERED
from evtc.frontend.ops.casts import copy
from evtc.frontend.ops.creation import iota, positions
from evtc.frontend.ops.norms import against_others, logits_of
from evtc.frontend.ops.operands import Operand, Scalar, apply, axis, extent, peek, representable, select
from evtc.frontend.ops.pieces import cat, narrow, select_index, sliced
from evtc.frontend.ops.table import assign, fail, formula, op
from evtc.frontend.values import Value, check_overlap, static


def _entries(x: Value, index: Any) -> list[Any]:
    """A subscript with its `...` spelled out."""
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise fail(f"too many indices for a tensor of shape {x.sizes}")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def _is_row_index(x: Value, index: Any) -> bool:
    return isinstance(index, Value) and index.node.op == "iota" and index.sizes == x.sizes[:1]


@op("Tensor.__getitem__", in_place=False)
def getitem(x: Value, index: Any) -> Value:
    entries = _entries(x, index)
    if len(entries) == x.ndim == 2 and _is_row_index(x, entries[0]) and isinstance(entries[1], Value):
        columns = integer_index(entries[1]).expand(x.shape[:1])
        return gather(x, 1, select(columns < 0, columns + x.shape[1], columns)[:, None])[:, 0]
    dim, lists = 0, [entry for entry in entries if isinstance(entry, list | tuple)]
    for entry in entries:
        if isinstance(entry, Value) or len(lists) > 1:
            raise fail(
                "a tensor cannot be indexed by a tensor or by several lists",
                "Use torch.where for a mask, gather for one column a row, or index outside the function.",
            )
        if entry is None:
            x = x.unsqueeze(dim)
        elif isinstance(entry, list | tuple):
            x = cat([select_index(x, dim, extent(each)).unsqueeze(dim) for each in entry], dim)
        elif not isinstance(entry, slice):
            x, dim = select_index(x, dim, extent(entry)), dim - 1
        elif any(part is not None for part in (entry.start, entry.stop, entry.step)):
            step = 1 if entry.step is None else static(extent(entry.step))
            if step < 1:
                raise fail("a slice's step must be positive", "Use flip to reverse a dimension.")
            x = sliced(x, dim, entry.start, entry.stop, step)
        dim += 1
    return x


@op("Tensor.__setitem__", in_place=False)
def setitem(x: Value, index: Any, value: Operand) -> None:
    if isinstance(index, Value) and index.dtype == torch.bool:
        if index.sizes != x.sizes[: index.ndim] or (isinstance(value, Value) and value.ndim):
            raise fail("a mask of the tensor's shape can be assigned one value", "Write torch.where(mask, value, x).")
        assign(x, x.masked_fill(index[(..., *[None] * (x.ndim - index.ndim))], value))
        return
    if any(isinstance(entry, Value | list | tuple) for entry in _entries(x, index)):
        raise fail("elements cannot be assigned by a tensor or a list of indices", "Use torch.where with evtc.cols.")
    target = getitem(x, index)
    while isinstance(value, Value) and value.ndim > target.ndim and value.sizes[0] == 1:
        value = value[0]
    if not isinstance(value, Value) or value.node is not target.node:  # x[i] += y has already written it
        check_overlap(target, [value])
        assign(target, copy(target, representable(value, x.dtype)))


def pick(x: Value, dim: int, index: Value) -> Value:
    """The element along `dim` that `index`, of size 1 there, names; 0 if it names none."""
    return select(positions(x, dim) == index, x, 0, x.dtype).sum(dim, keepdim=True, dtype=x.dtype)


def in_range(index: Value, size: Any) -> Value:
    """`index`. Where a result depends on an element of it that is out of range, the call raises or asserts."""
    return apply("in_range", integer_index(index), size)


def integer_index(index: Value) -> Value:
    if index.dtype not in (torch.int64, torch.int32):
        is_mask = index.dtype in (torch.bool, torch.uint8)
        advice = "A result's shape cannot depend on a mask. Use torch.where." if is_mask else "Cast them with .long()."
        raise fail(f"indices must be int64 or int32, not {index.dtype}", advice)
    return index


def _long_index(index: Value) -> Value:
    if integer_index(index).dtype != torch.int64:
        raise fail(f"this op's indices must be int64, not {index.dtype}", "Cast them with .long().")
    return index


def at_target(x: Value, dim: int, target: Value) -> Value:
    expected = x.sizes[:dim] + x.sizes[dim + 1 :]
    if integer_index(target).sizes != expected:
        raise fail(f"target has shape {target.sizes}, but an input of shape {x.sizes} needs {expected}")
    return pick(x, dim, target.unsqueeze(dim)).squeeze(dim)


def surprise(x: Value, dim: int, target: Value) -> tuple[Value, Value]:
    """-log_softmax at the target, and its mean over the classes, from one pass over the logits."""
    return against_others(x, dim, at_target(x, dim, target), positions(x, dim) == target.unsqueeze(dim))


@op("gather")
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    dim, others = axis(dim, x.ndim), [d for d in range(x.ndim) if d != axis(dim, x.ndim)]
    if not x.ndim or integer_index(index).ndim != x.ndim or any(index.sizes[d] > x.sizes[d] for d in others):
        raise fail(f"an index of shape {index.sizes} cannot gather from shape {x.sizes}")
    if not 1 <= index.sizes[dim] <= MAX_GATHERED:
        raise fail(
            f"gather can take 1 to {MAX_GATHERED} elements along a dimension, not {index.sizes[dim]}",
            "Gather outside the function.",
        )
    is_bad = in_range(index, x.shape[dim]) < 0  # never, but so each index is checked once, and not at each element
    logits = logits_of(x, dim) if index.sizes[dim] == 1 else None
    x = x if logits is None else logits
    for d in others:
        x = x if index.sizes[d] == x.sizes[d] else narrow(x, d, 0, index.shape[d])
    if logits is None:
        picked = cat([pick(x, dim, one) for one in (index.split(1, dim) if index.sizes[dim] > 1 else [index])], dim)
    else:  # one pass, where log_softmax would have the logits stored
        picked = -surprise(x, dim, index.squeeze(dim))[0].unsqueeze(dim)
    return select(is_bad, 0, picked, picked.dtype)


@op("take_along_dim")
def take_along_dim(x: Value, indices: Value, dim: int) -> Value:
    dim = axis(dim, x.ndim)
    indices = _long_index(indices).expand([-1 if d == dim else n for d, n in enumerate(x.shape)])
    return gather(x, dim, select(indices < 0, indices + x.shape[dim], indices))


@op("one_hot")
def one_hot(tensor: Value, num_classes: Scalar = -1) -> Value:
    if peek(extent(num_classes)) < 1:
        raise fail("a result's shape cannot depend on values", "Give num_classes.")
    return (in_range(_long_index(tensor), num_classes)[..., None] == iota(num_classes)).long()


def _diagonals(x: Value, diagonal: Scalar) -> Value:
    if isinstance(peek(diagonal), float):
        raise fail("a diagonal must be an int")
    if x.ndim < 2:
        raise fail(f"a triangle needs at least 2 dimensions, not shape {x.sizes}")
    return positions(x, -1) - positions(x, -2)


formula("tril", lambda x, diagonal=0: select(_diagonals(x, diagonal) <= diagonal, x, 0, x.dtype), diagonal=Scalar)
formula("triu", lambda x, diagonal=0: select(_diagonals(x, diagonal) >= diagonal, x, 0, x.dtype), diagonal=Scalar)
