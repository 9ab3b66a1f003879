"""Dropout and random tensors. Each call is a new site, independent of the others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from evtc.frontend.ops.creation import chosen_dtype
from evtc.frontend.ops.operands import Scalar, floating, listed, select, size_nodes, typed, wrap
from evtc.frontend.ops.table import current, op
from evtc.frontend.values import Number, Value


def uniform(sizes: Sequence[Any]) -> Value:
    return current().random(size_nodes(sizes))


@op("F.dropout", in_place=False)
def dropout(x: Value, p: Scalar = 0.5, training: bool = True, inplace: bool = False) -> Value:
    chance = current().host("probability", p)
    if not training or (not isinstance(p, Number) and p == 0):
        return x
    # A product, as in PyTorch: a dropped NaN or infinity gives NaN.
    scale = current().host("reciprocal", 1 - chance)
    return floating(x) * select(uniform(x.shape) < chance, 0, scale, x.dtype)


@op("torch.dropout")
def dropout_function(x: Value, p: Scalar, train: bool) -> Value:
    return dropout(x, p, train)


@op("bernoulli", in_place=False)
def bernoulli(x: Value, p: Scalar | None = None) -> Value:
    return select(uniform(x.shape) < (floating(x) if p is None else current().host("probability", p)), 1, 0, x.dtype)


def _rand(sizes: Sequence[Any], dtype: torch.dtype) -> Value:
    x = floating(wrap(typed(uniform(sizes), dtype)))
    # A narrow float must not round up to 1 on the way out.
    return x.clamp_max(1 - torch.finfo(dtype).eps / 2) if dtype.itemsize < 4 else x


def _randn(sizes: Sequence[Any], dtype: torch.dtype) -> Value:
    centred = (uniform(sizes) * 2 - (1 - 2**-24)).clamp_max(1 - 2**-24)  # strictly between -1 and 1
    return floating(wrap(typed(centred.erfinv() * math.sqrt(2), dtype)))


def _factories(name: str, draw: Callable[[Sequence[Any], torch.dtype], Value]) -> None:
    @op(f"torch.{name}")
    def sized(*sizes: Any, size: Any = None, **options: Any) -> Value:
        return draw(listed(sizes, size), chosen_dtype(options, torch.get_default_dtype()))

    @op(f"torch.{name}_like")
    def like(x: Value, **options: Any) -> Value:
        return draw(x.shape, chosen_dtype(options, x.dtype))


_factories("rand", _rand)
_factories("randn", _randn)
