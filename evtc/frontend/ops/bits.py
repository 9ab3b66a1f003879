"""A tensor's bits, read as another dtype."""

import operator
from functools import reduce

import torch

from evtc.frontend.ops.casts import cast, maybe_copy
from evtc.frontend.ops.operands import supported, wrap
from evtc.frontend.ops.table import fail
from evtc.frontend.values import Value
from evtc.ir import build
from evtc.ir.primitives import WORDS, bits_of, from_bits


def reinterpret(x: Value, dtype: torch.dtype) -> Value:
    """`x.view(dtype)`. Elements are little-endian, so the last dimension grows or shrinks from its lowest bits up."""
    if supported(dtype) == x.dtype:
        return x
    old, new = x.dtype.itemsize, dtype.itemsize
    if old != new and (not x.ndim or x.sizes[-1] * old % new):
        raise fail(f"the last dimension of shape {x.sizes} in {x.dtype} does not hold a whole number of {dtype}")
    words, wide = _words(x), WORDS[max(old, new)]
    if old > new:
        shifts = wrap(build.iota(old // new)).to(wide) * (8 * new)
        words = (words[..., None] >> shifts).flatten(-2)
    elif old < new:
        pieces = (words.to(wide) & (256**old - 1)).unflatten(-1, (-1, new // old)).unbind(-1)
        words = reduce(operator.or_, (piece << (8 * old * i) for i, piece in enumerate(pieces)))
    words = cast(words, WORDS[new])
    if not dtype.is_floating_point:
        return maybe_copy(x, cast(words, dtype).node)
    # The cast changes nothing, but shows that the dtype holds the value.
    return maybe_copy(x, build.cast(build.pointwise(from_bits(dtype), words.node), dtype))


def _words(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return cast(x, WORDS[x.dtype.itemsize])
    node = x.node
    if node.op == "cast" and node.args[0].op == from_bits(x.dtype):  # as a float, a NaN could lose its bits
        return wrap(node.args[0].args[0])
    return wrap(build.pointwise(bits_of(x.dtype), node))
