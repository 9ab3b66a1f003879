"""`evtc.scaled`, and how a call takes such operands apart: their scales follow all of its other operands."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from evtc.api import meanings
from evtc.compiler.operands import check_scaled
from evtc.errors import OperandError
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.scaled import Scaled


def scaled(t: Tensor, scales: Tensor) -> Scaled:
    """An 8-bit operand with a scale for each block. It means each element of `t` times its block's scale.

    The blocks' size follows from the shapes: 1×128 or 128×128, where the 128 lie along K. Those at an edge may be
    short. `scales` has `t`'s dimensions, in any strides; any float but float32 takes a small kernel to convert. `.mT`
    transposes both tensors. Neither gets a gradient. In a tuple of weights all have scales, and on Hopper it is fastest
    if each part starts on a block.
    """
    if not isinstance(t, Tensor) or not isinstance(scales, Tensor):
        raise OperandError(f"evtc.scaled takes two tensors, not {type(t).__name__} and {type(scales).__name__}")
    check_scaled("the operand", t, scales)
    return Scaled(t, scales)


def taken_apart(operands: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The call's tensors, and the positions of those that have scales."""
    positions = tuple([i for i, x in enumerate(operands) if type(x) is Scaled])
    return [
        *[x.data if type(x) is Scaled else x for x in operands],
        *[operands[i].scales for i in positions],
    ], positions


MEANINGS[scaled] = meanings.scaled
