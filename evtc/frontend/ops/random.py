"""Dropout and random tensors. Each call is a new site, independent of the others."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from evtc.frontend.ops.creation import chosen_dtype, factories
from evtc.frontend.ops.operands import Operand, Scalar, apply, floating, listed, peek, select, size_nodes, typed, wrap
from evtc.frontend.ops.table import Op, current, fail, formula, op, register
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


@op("bernoulli", in_place=False)
def bernoulli(x: Value, p: Scalar | None = None, *, generator: None = None) -> Value:
    return _coins(x, x if p is None else p)


def _coins(x: Value, p: Operand = 0.5, *, generator: None = None) -> Value:
    if not isinstance(p, Value):
        return select(uniform(x.shape) < current().host("probability", p), 1, 0, x.dtype)
    return select(uniform(x.shape) < apply("probability", floating(p).detach()), 1, 0, x.dtype)


formula("torch.dropout", lambda x, p, train: dropout(x, p, train), p=Scalar, train=bool)
register(Op("bernoulli_", _coins, in_place=True), "Tensor.bernoulli_", torch.Tensor.bernoulli_)


def _rand(sizes: Sequence[Any], dtype: torch.dtype) -> Value:
    x = floating(wrap(typed(uniform(sizes), dtype)))
    # A narrow float must not round up to 1 on the way out.
    return x.clamp_max(1 - torch.finfo(dtype).eps / 2) if dtype.itemsize < 4 else x


def _randn(sizes: Sequence[Any], dtype: torch.dtype) -> Value:
    centred = (uniform(sizes) * 2 - (1 - 2**-24)).clamp_max(1 - 2**-24)  # strictly between -1 and 1
    return floating(wrap(typed(centred.erfinv() * math.sqrt(2), dtype)))


factories("rand", lambda sizes, dtype, options: _rand(sizes, chosen_dtype(options, dtype)))
factories("randn", lambda sizes, dtype, options: _randn(sizes, chosen_dtype(options, dtype)))


@op("Tensor.uniform")
def uniform_(x: Value, low: Scalar = 0.0, to: Scalar = 1.0, *, generator: None = None) -> Value:
    if not current().holds(low <= to):
        raise fail("uniform_ needs a lower bound that is at most its upper one")
    y = (uniform(x.shape) * (to - low) + low).to(floating(x).dtype)
    return select(y == to, low, y)


@op("Tensor.normal")
def normal_(x: Value, mean: Scalar = 0.0, std: Scalar = 1.0, *, generator: None = None) -> Value:
    if current().holds(std < 0):
        raise fail("std cannot be negative")
    return _randn(x.shape, x.dtype) * std + mean


@op("Tensor.exponential")
def exponential_(x: Value, lambd: Scalar = 1.0, *, generator: None = None) -> Value:
    if not current().holds(lambd > 0):
        raise fail("lambd must be positive")
    below_one = (uniform(x.shape) + 2**-25).clamp_max(1 - 2**-24)  # so that the result is finite, and never 0
    return floating(wrap(typed(below_one.log() / -lambd, x.dtype)))


def _randint(sizes: Sequence[Any], bounds: Sequence[Any], dtype: torch.dtype) -> Value:
    """A draw has 24 bits. Unless the range divides that evenly, 48 or 63 bits keep the bias small."""
    if len(bounds) not in (1, 2) or not all(isinstance(peek(n), int | torch.SymInt) for n in bounds):
        raise fail("the bounds must be ints: high, or low and high")
    low, high = (0, *bounds)[-2:]
    holds, span = current().holds, high - low
    if not (holds(span > 0) and holds(span < 2**63)):
        raise fail("high must be above low, by less than 2**63")
    if not dtype.is_floating_point:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if holds(low < least) or holds(high - 1 > most):
            raise fail(f"these bounds do not fit {dtype}")

    def draw(count: Scalar) -> Value:
        return (uniform(sizes) * count).int()

    if holds(2**24 % span == 0):
        offset = draw(span).long()
    else:
        word = draw(2**24).long() << 24 | draw(2**24)
        offset = (word if holds(span < 2**28) else word << 15 | draw(2**15)) % span
    return (offset + low).to(dtype)


@op("torch.randint")
def randint(*args: Any, low: Any = None, high: Any = None, size: Any = None, **options: Any) -> Value:
    *bounds, sizes = [*args, *(each for each in (low, high, size) if each is not None)]
    return _randint(listed([sizes]), bounds, chosen_dtype(options, torch.int64))


@op("torch.randint_like")
def randint_like(x: Value, *args: Any, low: Any = None, high: Any = None, **options: Any) -> Value:
    bounds = [*args, *(each for each in (low, high) if each is not None)]
    return _randint(x.shape, bounds, chosen_dtype(options, x.dtype))


@op("Tensor.random")
def random_(x: Value, *bounds: Any, generator: None = None) -> Value:
    return _randint(x.shape, bounds, x.dtype)
