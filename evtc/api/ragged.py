"""The ragged forms of `grouped_gemm`, and the marks of their arguments."""

from typing import Any

from torch import Tensor

from evtc.api import meanings
from evtc.api.gemm import declare, split_scales
from evtc.errors import OperandError
from evtc.frontend.composer import Composer, Result, check_keyword, kind
from evtc.frontend.evaluator import MEANINGS
from evtc.frontend.spec import PerGroup, PerRow
from evtc.operators.ragged.group import GroupGraph, accumulator_of
from evtc.operators.ragged.scaled import as_parsed, scaled_calls
from evtc.operators.ragged.slicing import with_fewest_sliced


@kind("ragged")
def _ragged(call: Composer, *scaled: int) -> Result:
    operands, scales = split_scales(declare(call, ("a", "b", "offs"), scaled))
    check_keyword(*call.functions[0][:2], "offs", "the groups' ends")
    a, b, offs = as_parsed(operands, scales[:2], call.shapes)
    parsed, inputs = with_fewest_sliced(lambda attempt: call.read(0, attempt), accumulator_of(a, b, offs))
    group = GroupGraph.parsed(parsed, a, b, call.tensors[len(call.operands) :])
    outputs = scaled_calls(group, operands, scales[:2], {**inputs, parsed.graph.seed: call.seed}, call.shapes)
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
