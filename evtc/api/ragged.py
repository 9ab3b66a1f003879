"""The ragged forms of `grouped_gemm`, and the marks of their arguments."""

from typing import Any

from torch import Tensor

from evtc.api import meanings
from evtc.api.gemm import declare
from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.composer import Composer, Result, check_keyword, kind
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.spec import PerGroup, PerRow
from evtc.operators.ragged.group import GroupGraph, accumulator_of
from evtc.operators.ragged.inner_products import ragged_calls
from evtc.operators.ragged.slicing import with_fewest_sliced


@kind("ragged")
def _ragged(call: Composer) -> Result:
    operands = declare(call, ("a", "b", "offs"))
    check_keyword(*call.functions[0][:2], "offs", "the groups' ends")
    a, b, offs = (TensorSpec(call.shapes[x], x.dtype) for x in operands)
    parsed, inputs = with_fewest_sliced(lambda attempt: call.read(0, attempt), accumulator_of(a, b, offs))
    group = GroupGraph.parsed(parsed, a, b, call.tensors[3:])
    outputs = ragged_calls(group, operands, {**inputs, parsed.graph.seed: call.seed}, call.shapes)
    return Result(outputs, parsed.graph.output_names, parsed.pack)


def per_group(tensor: Tensor) -> PerGroup:
    """Marks an argument of `grouped_gemm` whose first dimension counts groups: group g's function sees `tensor[g]`."""
    _check_marked(tensor, "evtc.per_group", "groups")
    return PerGroup(tensor)


def per_row(tensor: Tensor) -> PerRow:
    """Marks an argument of `grouped_gemm` that has `a`'s rows: each group's function sees its own, in any use."""
    _check_marked(tensor, "evtc.per_row", "rows")
    return PerRow(tensor)


def _check_marked(tensor: Any, mark: str, counted: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        given = "has no dimensions" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise OperandError(f"{mark} takes a tensor whose first dimension counts {counted}, but this {given}")


MEANINGS.update({per_group: meanings.per_group, per_row: meanings.per_row})
