"""Cutting into pieces, and joining them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from evtc.frontend.limits import MAX_PIECES
from evtc.frontend.ops.casts import view_of
from evtc.frontend.ops.operands import (
    Dims,
    Scalar,
    axes,
    axis,
    by_part,
    common_dtype,
    extent,
    listed,
    peek,
    size_node,
    wrap,
)
from evtc.frontend.ops.table import fail, op
from evtc.frontend.values import Complex, Value
from evtc.ir import build


def _dimension(x: Value, dim: int) -> int:
    if not x.ndim:
        raise fail("a 0-dim tensor cannot be cut")
    return axis(dim, x.ndim)


def _count(pieces: int) -> range:
    if pieces > MAX_PIECES:
        raise fail(f"{pieces} pieces are more than the limit of {MAX_PIECES}", "Work on the whole tensor at once.")
    return range(pieces)


@by_part
def piece(x: Value, dim: int, start: Any, length: Any, step: int = 1) -> Value:
    return view_of(x, build.slice_(x.node, dim, size_node(start), size_node(length), step))


def sliced(x: Value, dim: int, start: Any, stop: Any, step: int = 1) -> Value:
    """`x[start:stop:step]` along `dim`, by Python's rules."""
    size = x.shape[dim]

    def clipped(bound: Any) -> Any:
        bound = extent(bound, x.sizes[dim])
        bound = bound + size if peek(bound) < 0 else bound
        return 0 if peek(bound) < 0 else size if peek(bound) > peek(size) else bound

    first, last = 0 if start is None else clipped(start), size if stop is None else clipped(stop)
    span = last if start is None else last - first
    length = 0 if peek(span) < 0 else span if step == 1 else (span + (step - 1)) // step
    return piece(x, dim, first, length, step)


@op("narrow")
def narrow(x: Value, dim: int, start: Scalar, length: Scalar) -> Value:
    dim, start, length = _dimension(x, dim), extent(start), extent(length)
    start = start + x.shape[dim] if peek(start) < 0 else start
    if not 0 <= peek(start) <= peek(start) + peek(length) <= x.sizes[dim]:
        raise fail(f"{peek(length)} elements from {peek(start)} do not lie within a dimension of size {x.sizes[dim]}")
    return piece(x, dim, start, length)


@op("select")
def select_index(x: Value, dim: int, index: Scalar) -> Value:
    dim = _dimension(x, dim)
    if not -x.sizes[dim] <= peek(extent(index)) < x.sizes[dim]:
        raise fail(f"index {peek(index)} is out of range for a dimension of size {x.sizes[dim]}")
    return narrow(x, dim, index, 1).squeeze(dim)


@op("unbind")
def unbind(x: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(select_index(x, dim, i) for i in _count(x.sizes[_dimension(x, dim)]))


@op("split_with_sizes")
def split_with_sizes(x: Value, split_sizes: Any, dim: int = 0) -> tuple[Value, ...]:
    dim, lengths = _dimension(x, dim), [extent(n) for n in split_sizes]
    _count(len(lengths))
    if sum(map(peek, lengths)) != x.sizes[dim] or any(peek(n) < 0 for n in lengths):
        raise fail(f"the sizes {lengths} do not add up to the dimension's size, {x.sizes[dim]}")
    return tuple(piece(x, dim, start, n) for start, n in zip(accumulate(lengths, initial=0), lengths, strict=False))


@op("Tensor.split")
def split(x: Value, split_size: Any, dim: int = 0) -> tuple[Value, ...]:
    if isinstance(split_size, tuple | list):
        return split_with_sizes(x, split_size, dim)
    size = x.shape[_dimension(x, dim)]
    each = extent(split_size, peek(size))
    if peek(each) < 0 or (peek(size) and not peek(each)):
        raise fail(f"a dimension of size {peek(size)} cannot be split into pieces of {peek(each)}")
    whole = len(_count((peek(size) - 1) // peek(each))) if peek(size) else 0
    return split_with_sizes(x, [each] * whole + [size - each * whole], dim)


@op("torch.split")
def split_function(tensor: Value, split_size_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    return split(tensor, split_size_or_sections, dim)


@op("chunk")
def chunk(x: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    if chunks < 1:
        raise fail(f"the number of chunks must be positive, not {chunks}")
    size = x.shape[_dimension(x, dim)]
    return split(x, (size + (chunks - 1)) // chunks if peek(size) else [0 for _ in _count(chunks)], dim)


@op("tensor_split")
def tensor_split(x: Value, indices_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    dim = _dimension(x, dim)
    if isinstance(indices_or_sections, tuple | list):
        return tuple(sliced(x, dim, *bounds) for bounds in pairwise([None, *indices_or_sections, None]))
    pieces = peek(extent(indices_or_sections))
    longer = x.sizes[dim] % pieces
    return split_with_sizes(x, [x.shape[dim] // pieces + int(i < longer) for i in _count(pieces)], dim)


@op("flip")
def flip(x: Value, *chosen: Any, dims: Dims = None) -> Value:
    for dim in axes(listed(chosen, dims), x.ndim):
        x = piece(x, dim, x.shape[dim] - 1, x.shape[dim], -1) if x.sizes[dim] else x
    return x.clone()


@op("roll")
def roll(x: Value, shifts: Any, dims: Dims = None) -> Value:
    if dims is None:
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    for shift, dim in zip(listed([shifts]), listed([dims]), strict=True):
        dim = _dimension(x, dim)
        cut = -extent(shift) % x.shape[dim] if x.sizes[dim] else 0
        x = cat([sliced(x, dim, cut, None), sliced(x, dim, None, cut)], dim)
    return x


def _tensors(tensors: Any) -> Sequence[Value]:
    if not isinstance(tensors, tuple | list) or not tensors or not all(isinstance(x, Value) for x in tensors):
        raise fail("expected a list or a tuple of one or more tensors")
    _count(len(tensors))
    return tensors


@op("cat concat concatenate")
def cat(tensors: Any, dim: int = 0) -> Value:
    if all(isinstance(x, Complex) for x in _tensors(tensors)):
        return Complex(cat([x.real for x in tensors], dim), cat([x.imag for x in tensors], dim))
    dtype = common_dtype([x.dtype for x in tensors])
    parts = [x for x in tensors if x.sizes != (0,)] or tensors  # PyTorch skips empty vectors, whatever the rank
    dim = axis(dim, parts[0].ndim)
    others = [(x.ndim, x.sizes[:dim], x.sizes[dim + 1 :]) for x in parts]
    if not parts[0].ndim or any(each != others[0] for each in others):
        raise fail(f"the shapes {', '.join(str(x.sizes) for x in parts)} cannot be joined along dimension {dim}")
    nodes = [build.convert(x.node, dtype) for x in [x for x in parts if x.sizes[dim]] or parts[:1]]
    return wrap(build.cat(nodes, dim) if len(nodes) > 1 else nodes[0])


@op("stack")
def stack(tensors: Any, dim: int = 0) -> Value:
    if any(x.sizes != tensors[0].sizes for x in _tensors(tensors)):
        raise fail(f"stack needs equal shapes, not {', '.join(str(x.sizes) for x in tensors)}")
    return cat([x.unsqueeze(dim) for x in tensors], dim)


@op("hstack")
def hstack(tensors: Any) -> Value:
    parts = [x if x.ndim else x[None] for x in _tensors(tensors)]
    return cat(parts, min(parts[0].ndim - 1, 1))


@op("vstack row_stack")
def vstack(tensors: Any) -> Value:
    return cat([x[(None,) * (2 - x.ndim)] for x in _tensors(tensors)])


@op("F.pad")
def pad(x: Value, pad: Any, mode: str = "constant", value: Scalar | None = None) -> Value:
    if mode != "constant":
        raise fail(f"only constant padding is supported, not {mode!r}")
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise fail(f"pad needs a pair of sizes for each of at most {x.ndim} dimensions")
    # What is cut off comes first, as in eager, so that no cut reaches into a border.
    for i, amount in sorted(enumerate(map(extent, pad)), key=lambda each: bool(peek(each[1]) >= 0)):
        dim, at_end = x.ndim - 1 - i // 2, i % 2
        if peek(amount) < 0:
            x = narrow(x, dim, 0 if at_end else -amount, x.shape[dim] + amount)
        else:
            border = x.new_full([*x.shape[:dim], amount, *x.shape[dim + 1 :]], 0 if value is None else value)
            x = cat([x, border] if at_end else [border, x], dim)
    return x.clone()
