"""Selecting by position. Subscripts are here too."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from evtc.frontend.limits import MAX_GATHERED
from evtc.frontend.ops.casts import copy, maybe_copy
from evtc.frontend.ops.creation import iota, positions
from evtc.frontend.ops.norms import against_others, logits_of
from evtc.frontend.ops.operands import (
    Operand,
    Scalar,
    apply,
    axis,
    by_part,
    common_shape,
    extent,
    not_bool,
    peek,
    representable,
    select,
    size_node,
    wrap,
)
from evtc.frontend.ops.pieces import cat, narrow, select_index, sliced
from evtc.frontend.ops.reductions import Extreme
from evtc.frontend.ops.table import assign, current, fail, formula, op
from evtc.frontend.values import Value, check_overlap, static
from evtc.ir import build, operators


def _entries(x: Value, index: Any) -> list[Any]:
    """A subscript with its `...` spelled out."""
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise fail(f"too many indices for a tensor of shape {x.sizes}")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def _picks_from_rows(x: Value, entries: list[Any]) -> bool:
    """Whether it is `x[arange(len(x)), columns]`."""
    if len(entries) != 2 or x.ndim != 2 or not all(isinstance(entry, Value) for entry in entries):
        return False
    rows, columns = entries
    return rows.node.op == "iota" and rows.sizes == x.sizes[:1] and columns.sizes in ((), (1,), rows.sizes)


def _wrapped(index: Value, size: Any) -> Value:
    """A negative one counts from the end."""
    return select(integer_index(index) < 0, index + size, index)


@by_part
def looked_up(x: Value, indices: Mapping[int, Value]) -> Value:
    """With a tensor for each of some dimensions. Their common shape stands where they stood, if that is one place."""
    dims, count = sorted(indices), len(common_shape(*indices.values()))
    if any(x.sizes[dim] == 0 for dim in dims) and 0 not in common_shape(*indices.values()):
        raise fail(f"an empty dimension of shape {x.sizes} cannot be indexed")
    flat = in_range(indices[dims[0]], x.shape[dims[0]])
    for dim in dims[1:]:
        flat = flat.long() * x.shape[dim] + in_range(indices[dim], x.shape[dim])
    table = x.permute([*dims, *(dim for dim in range(x.ndim) if dim not in indices)]).flatten(0, len(dims) - 1)
    y, before = wrap(build.take(table.node, flat[..., None].node)), dims[0] * (dims[-1] - dims[0] < len(dims))
    return y.permute([*range(count, count + before), *range(count), *range(count + before, y.ndim)]).clone()


@by_part
def _selected(x: Value, dim: int, index: Value) -> Value:
    """Eager gives a view for an index with no dimensions."""
    return maybe_copy(x, looked_up(x, {dim: index}).node)


@op("Tensor.__getitem__", in_place=False)
def getitem(x: Value, index: Any) -> Value:
    entries = _entries(x, index)
    if _picks_from_rows(x, entries):
        return gather(x, 1, _wrapped(entries[1].expand(x.shape[:1]), x.shape[1])[:, None])[:, 0]
    lists = [entry for entry in entries if isinstance(entry, list | tuple)]
    if lists and len(lists) + sum(isinstance(entry, Value) and entry.ndim > 0 for entry in entries) > 1:
        raise fail("a list cannot be one of several indices", "Make it a tensor, as with torch.tensor.")
    dim, tensors = 0, {}
    for entry in entries:
        if isinstance(entry, Value) and entry.ndim:
            tensors[dim] = _wrapped(entry, x.shape[dim])
        elif isinstance(entry, Value):
            x, dim = _selected(x, dim, _wrapped(entry, x.shape[dim])), dim - 1
        elif entry is None:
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
    return looked_up(x, tensors) if tensors else x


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
        return looked_up(x, {d: index if d == dim else positions(index, d) for d in range(x.ndim)})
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
    return gather(x, dim, _wrapped(indices, x.shape[dim]))


@op("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    if index.ndim > 1 or (not x.ndim and index.numel() != 1):
        raise fail(f"an index of shape {index.sizes} cannot select from shape {x.sizes}", "Write x[index].")
    y = looked_up(x if x.ndim else x[None], {axis(dim, x.ndim): index.reshape(-1)})
    return y if x.ndim else y[0]


@op("take")
def take(x: Value, index: Value) -> Value:
    return looked_up(x.reshape(-1), {0: _wrapped(_long_index(index), x.numel())})


@op("F.embedding")
def embedding(
    x: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: int | float | None = None,
    norm_type: int | float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise fail("an embedding cannot have max_norm, scale_grad_by_freq or sparse", "Call it outside the function.")
    if weight.ndim != 2 or not (padding_idx is None or -weight.sizes[0] <= padding_idx < weight.sizes[0]):
        raise fail(f"an embedding needs a matrix that has its padding_idx, not shape {weight.sizes}")
    y = looked_up(weight, {0: x})
    if padding_idx is None:
        return y
    return select((x == padding_idx + weight.shape[0] * (padding_idx < 0))[..., None], y.detach(), y)


@op("topk")
def topk(x: Value, k: Scalar, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extreme:
    """Always sorted. The kernel for short rows of floats takes the first of equal elements; others go to PyTorch."""
    tracer, rows = current(), not_bool(x if x.ndim else x[None]).movedim(axis(dim, x.ndim), -1)
    if tracer.group or tracer.offsets_rows:
        raise fail("topk cannot be in a ragged call's function or a score modifier", "Apply it to the call's result.")
    if not 0 <= peek(extent(k)) <= rows.sizes[-1]:
        raise fail(f"topk cannot take {peek(k)} of a dimension's {rows.sizes[-1]} elements")
    node = operators.call("topk", json.dumps(largest), [rows.node, size_node(k)])
    values, indices = (wrap(operators.result(node, i)) for i in range(2))
    if x.dtype.is_floating_point:
        values = wrap(build.surrogate(values.node, gather(rows, -1, indices).node))
    return Extreme(*(y.movedim(-1, axis(dim, x.ndim)).clone() if x.ndim else y[0] for y in (values, indices)))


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
