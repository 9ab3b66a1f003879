"""Reductions."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from evtc.frontend.ops.creation import positions
from evtc.frontend.ops.operands import Dims, Scalar, apply, axes, axis, floating, promote, select, supported, wrap
from evtc.frontend.ops.table import current, fail, op
from evtc.frontend.values import Value, static
from evtc.ir import build


def reduced_axes(x: Value, dim: Dims) -> list[int]:
    return list(range(x.ndim)) if dim is None or dim in ((), []) else axes(dim, x.ndim)


def count(x: Value, dim: Dims) -> Any:
    """How many elements a reduction over `dim` combines."""
    return math.prod(x.shape[d] for d in reduced_axes(x, dim))


def reduce(kind: str, x: Value, dim: Dims, keepdim: bool) -> Value:
    dims = reduced_axes(x, dim)
    if kind in ("amax", "amin") and any(x.sizes[d] == 0 for d in dims):
        raise fail(f"an empty dimension of shape {x.sizes} has no largest or smallest element")
    if not dims:
        return x - x if kind == "m2" else x.clone()
    y = wrap(build.reduce(kind, x.node, dims))
    return y if keepdim else y.squeeze(dims)


def in_dtype(x: Value, dtype: Any) -> Value:
    """The input of an op that has a `dtype=`."""
    return x if dtype is None or dtype == x.dtype else x.to(dtype)


def _accumulated(kind: str, x: Value, dim: Dims, keepdim: bool, dtype: Any) -> Value:
    x = in_dtype(x, dtype)
    if x.dtype.is_floating_point:
        return reduce(kind, x, dim, keepdim)
    return reduce(kind, x.long(), dim, keepdim).to(supported(dtype or torch.int64))


@op("sum")
def sum_(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _accumulated("sum", x, dim, keepdim, dtype)


@op("prod")
def prod(x: Value, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _accumulated("prod", x, dim, keepdim, dtype)


@op("mean")
def mean(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return reduce("sum", floating(in_dtype(x, dtype)), dim, keepdim) / count(x, dim)


@op("nansum")
def nansum(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return sum_(select(x.isnan(), 0, x), dim, keepdim, dtype=dtype)


@op("nanmean")
def nanmean(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return nansum(floating(x), dim, keepdim, dtype=dtype) / sum_(~x.isnan(), dim, keepdim)


@op("count_nonzero")
def count_nonzero(x: Value, dim: Dims = None) -> Value:
    return sum_(x != 0, dim)


@op("any")
def any_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    found = x.bool().clone() if dim in ((), []) else reduce("sum", x.bool().float(), dim, keepdim) > 0
    return found.byte() if x.dtype == torch.uint8 else found


@op("all")
def all_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    holds = ~any_(~x.bool(), dim, keepdim)
    return holds.byte() if x.dtype == torch.uint8 else holds


def _extreme(kind: str, /, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    if x.dtype.is_floating_point or x.dtype.itemsize >= 4:
        return reduce(kind, x, dim, keepdim)
    return reduce(kind, x.int(), dim, keepdim).to(x.dtype)


class Bounds(NamedTuple):
    min: Value
    max: Value


@op("aminmax")
def aminmax(x: Value, *, dim: int | None = None, keepdim: bool = False) -> Bounds:
    return Bounds(_extreme("amin", x, dim, keepdim), _extreme("amax", x, dim, keepdim))


class Extreme(NamedTuple):
    values: Value
    indices: Value


def _first_extreme(kind: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    dim = dim if dim is None else axis(dim, x.ndim)
    if dim is None or not x.ndim:
        first = _first_extreme(kind, x.flatten(), 0, keepdim=False)
        return first.reshape([1] * x.ndim) if keepdim else first
    found = (x == _extreme(kind, x, dim, keepdim=True)) | x.isnan()
    return reduce("amin", select(found, positions(x, dim), x.shape[dim]), dim, keepdim)


def _extremes(name: str, kind: str, elementwise: str) -> None:
    op(kind)(partial(_extreme, kind))

    @op(f"arg{name}")
    def index(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if x.dtype == torch.bool:
            raise fail(f"arg{name} does not take a bool tensor", "Cast it with .int().")
        return _first_extreme(kind, x, dim, keepdim)

    @op(name)
    def value(x: Value, dim: Value | int | None = None, keepdim: bool = False, *, other: Value | None = None) -> Any:
        if isinstance(dim, Value):
            return apply(elementwise, x, dim)
        if other is not None:
            return apply(elementwise, x, other)
        if dim is None:
            return _extreme(kind, x, dim, keepdim)
        values = _extreme(kind, x, dim, keepdim=True)
        values = apply("first", values) if x.ndim and x.dtype.is_floating_point else values
        return Extreme(values if keepdim else values.squeeze(dim), _first_extreme(kind, x, dim, keepdim))


_extremes("max", "amax", "maximum")
_extremes("min", "amin", "minimum")


@op("logsumexp")
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    return reduce("logsumexp", promote(x, to_float=True)[0], dim, keepdim)


def _guarded(total: Value) -> Value:
    """The same values, but no gradient passes at 0, where a root's is infinite and PyTorch takes it to be 0."""
    return select(total == 0, 0, total)


@op("torch.linalg.vector_norm")
def vector_norm(x: Value, ord: Scalar = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    x, p = floating(in_dtype(x, dtype)), static(ord)
    if math.isinf(p):
        return reduce("amax" if p > 0 else "amin", x.abs(), dim, keepdim)
    if p in (0, 1):
        return reduce("sum", x.abs() if p else select(x != 0, 1, 0, x.dtype), dim, keepdim)
    powers = x * x if p == 2 else _guarded(x.abs()) ** p
    return _guarded(reduce("sum", powers, dim, keepdim)) ** (1 / p)


@op("norm")
def norm(
    x: Value, p: int | float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if isinstance(p, str) and p != "fro":
        raise fail(f"the {p!r} norm is not supported", "Vector norms and the Frobenius norm are.")
    return vector_norm(x, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


@op("torch.linalg.norm")
def linalg_norm(
    x: Value, ord: int | float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    if ord not in (None, "fro") and len(reduced_axes(x, dim)) != 1:
        raise fail(f"the matrix norm of order {ord!r} is not supported", "Use torch.linalg.vector_norm for elements.")
    return norm(x, ord, dim, keepdim, dtype)


def _spread(name: str, root: bool, with_mean: bool) -> None:
    @op(name)
    def implementation(
        x: Value,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: Scalar | None = None,
    ) -> Any:
        if isinstance(dim, bool):  # var(x, unbiased)
            dim, unbiased = None, dim
        correction = int(unbiased is not False) if correction is None else correction
        y = reduce("m2", floating(x), dim, keepdim) / current().host("max", count(x, dim) - correction, 0)
        y = _guarded(y).sqrt() if root else y
        return (y, mean(x, dim, keepdim)) if with_mean else y


for _name in ("var", "std", "var_mean", "std_mean"):
    _spread(_name, root=_name.startswith("std"), with_mean=_name.endswith("mean"))
