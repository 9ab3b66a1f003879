"""Reshaping, transposing and expanding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from evtc.frontend.ops.bits import reinterpret
from evtc.frontend.ops.casts import maybe_copy, view_of
from evtc.frontend.ops.operands import Dims, axes, axis, by_part, common_shape, extent, listed, peek, size_nodes
from evtc.frontend.ops.table import fail, formula, op, tensor_property
from evtc.frontend.values import Value
from evtc.ir import build
from evtc.ir.node import Node


def _resolved(sizes: Sequence[Any], total: Any, what: Callable[[], str]) -> list[Any]:
    """`sizes` with its -1 worked out, so that they multiply to `total`."""
    sizes = [extent(n) for n in sizes]
    given = [n for n in sizes if peek(n) != -1]
    product, free = math.prod(map(peek, given)), len(sizes) - len(given)
    fits = product == peek(total) if not free else free == 1 and product > 0 and peek(total) % product == 0
    if not fits:
        raise fail(f"{what()} cannot be given the shape {tuple(sizes)}")
    return [total // math.prod(given) if peek(n) == -1 else n for n in sizes]


def _reshaped(x: Value, sizes: Sequence[Any]) -> Node:
    return build.reshape(x.node, size_nodes(_resolved(sizes, x.shape.numel(), lambda: f"a tensor of shape {x.sizes}")))


@op("Tensor.view")
def view(x: Value, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    if dtype is not None or (sizes and isinstance(sizes[0], torch.dtype)):
        return reinterpret(x, dtype or sizes[0])
    return by_part(lambda part: view_of(part, _reshaped(part, listed(sizes, size))))(x)


@op("reshape")
@by_part
def reshape(x: Value, *sizes: Any, shape: Any = None) -> Value:
    return maybe_copy(x, _reshaped(x, listed(sizes, shape)))


@op("flatten ravel")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last, shape = axis(start_dim, x.ndim), axis(end_dim, x.ndim), x.shape
    if first > last:
        raise fail("flatten's start_dim cannot come after its end_dim")
    return reshape(x, [*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]])


@op("unflatten")
def unflatten(x: Value, dim: int, sizes: Any) -> Value:
    dim, shape = axis(dim, x.ndim), x.shape
    parts = _resolved(sizes, shape[dim], lambda: f"a dimension of size {x.sizes[dim]}")
    return view(x, [*shape[:dim], *parts, *shape[dim + 1 :]])


@op("unsqueeze", in_place=False)
def unsqueeze(x: Value, dim: int) -> Value:
    dim, shape = axis(dim, x.ndim + 1), x.shape
    return view(x, [*shape[:dim], 1, *shape[dim:]])


@op("squeeze", in_place=False)
def squeeze(x: Value, *dims: Any, dim: Dims = None) -> Value:
    chosen = axes(listed(dims, dim), x.ndim) if dims or dim is not None else range(x.ndim)
    return view(x, [n for d, n in enumerate(x.shape) if d not in chosen or peek(n) != 1])


@op("permute")
@by_part
def permute(x: Value, *order: Any, dims: Any = None) -> Value:
    chosen = axes(listed(order, dims), x.ndim)
    if len(chosen) != x.ndim:
        raise fail(f"permute needs all {x.ndim} dimensions, not {len(chosen)}")
    return view_of(x, build.permute(x.node, chosen))


@op("transpose swapaxes swapdims", in_place=False)
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    a, b = axis(dim0, x.ndim), axis(dim1, x.ndim)
    return permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.ndim)])


@op("movedim moveaxis")
def movedim(x: Value, source: Dims, destination: Dims) -> Value:
    moved = dict(zip(axes(destination, x.ndim), axes(source, x.ndim), strict=True))
    rest = (dim for dim in range(x.ndim) if dim not in moved.values())
    return permute(x, [moved[dim] if dim in moved else next(rest) for dim in range(x.ndim)])


@tensor_property("T")
def reversed_dims(x: Value) -> Value:
    return permute(x, list(reversed(range(x.ndim))))


@op("t", in_place=False)
def t(x: Value) -> Value:
    if x.ndim > 2:
        raise fail(f"t() takes at most 2 dimensions, not {x.ndim}", "Use .mT or transpose.")
    return reversed_dims(x)


@op("Tensor.expand broadcast_to")
@by_part
def expand(x: Value, *sizes: Any, size: Any = None) -> Value:
    wanted = [extent(n) for n in listed(sizes, size)]
    new = len(wanted) - x.ndim
    if new < 0 or any(n != 1 and peek(m) not in (-1, n) for n, m in zip(x.sizes, wanted[new:], strict=True)):
        raise fail(f"a tensor of shape {x.sizes} cannot be expanded to {tuple(wanted)}")
    kept = [n if peek(m) == -1 else m for n, m in zip(x.shape, wanted[new:], strict=True)]
    return view_of(x, build.expand(x.node, size_nodes([*wanted[:new], *kept])))


@op("broadcast_tensors")
def broadcast_tensors(*tensors: Value) -> tuple[Value, ...]:
    common = common_shape(*tensors)
    shape = [
        next(x.shape[dim] for x in tensors if x.ndim >= -dim and x.sizes[dim] == common[dim])
        for dim in range(-len(common), 0)
    ]
    return tuple(expand(x, shape) for x in tensors)


def _repeated(x: Value, dim: int, times: Any, each: bool) -> Value:
    """Repeats each element along `dim`, or else the whole dimension."""
    new = dim + 1 if each else dim
    copies = expand(unsqueeze(x, new), [times if d == new else -1 for d in range(x.ndim + 1)])
    return flatten(copies, dim, dim + 1)


@op("Tensor.repeat")
def repeat(x: Value, *sizes: Any, repeats: Any = None) -> Value:
    counts = listed(sizes, repeats)
    if len(counts) < x.ndim:
        raise fail(f"repeat needs a count for each of {x.ndim} dimensions")
    size_nodes(counts)
    x = view(x, [*[1] * (len(counts) - x.ndim), *x.shape])
    for dim, times in enumerate(counts):
        x = x if isinstance(times, int) and times == 1 else _repeated(x, dim, times, each=False)
    return x.clone()


@op("tile")
def tile(x: Value, *sizes: Any, dims: Any = None) -> Value:
    counts = listed(sizes, dims)
    return repeat(x, [1] * (x.ndim - len(counts)) + counts)


@op("repeat_interleave")
def repeat_interleave(x: Value, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Value:
    if isinstance(repeats, Value):
        raise fail("a result's shape cannot depend on values", "Give repeats as an int.")
    size_nodes([repeats])
    if dim is None:
        x, dim = flatten(x), 0
    dim = axis(dim, x.ndim)
    if output_size is not None and peek(extent(output_size)) != x.sizes[dim] * peek(repeats):
        raise fail(f"output_size must be {x.sizes[dim] * peek(repeats)}, not {peek(output_size)}")
    return _repeated(x, dim, repeats, each=True).clone()


formula("Tensor.view_as", lambda x, other: view(x, other.shape))
formula("Tensor.reshape_as", lambda x, other: reshape(x, other.shape))
formula("Tensor.expand_as", lambda x, other: expand(x, other.shape))
tensor_property("mT")(lambda x: transpose(x, -2, -1))
