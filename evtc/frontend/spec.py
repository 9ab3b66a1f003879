"""What stands for a tensor in a parse: kinds of accumulator, marked arguments, and examples."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from evtc.errors import OperandError
from evtc.ir.spec import TensorSpec


@dataclass(frozen=True)
class GroupSpec(TensorSpec):
    """One group's accumulator in a ragged call. If it is the rows that are ragged, `total` counts them all."""

    total: int | None = None
    sliced: frozenset[str] = frozenset()  # the unmarked tensors that have a group's rows, by name
    running: list[Any] = field(default_factory=list, compare=False)  # the arguments of each op that has not returned


@dataclass(frozen=True)
class ScoresSpec(TensorSpec):
    """Attention's scores, whose rows `evtc.rows` counts from an offset."""


class PerGroup(NamedTuple):
    """What `evtc.per_group` gives: the function sees `tensor[g]` in group g."""

    tensor: torch.Tensor


class PerRow(NamedTuple):
    """What `evtc.per_row` gives: the function sees its group's rows of `tensor`."""

    tensor: torch.Tensor


# The members of CUTLASS's DataType, which is matched by name because its package cannot always be imported.
_CUTLASS_NAMES = {
    "b1": "bool",
    "u8": "uint8",
    "s8": "int8",
    "s16": "int16",
    "s32": "int32",
    "s64": "int64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "f32": "float32",
    "f64": "float64",
}


def as_spec(example: Any) -> TensorSpec | None:
    """The spec of a tensor, of an array, or of anything with CUTLASS's `element` and `shape`; else None."""
    if isinstance(example, TensorSpec):
        return example
    if hasattr(example, "element") and hasattr(example, "shape"):
        return TensorSpec(example.shape, _as_dtype(example.element))
    if isinstance(example, torch.Tensor) or (hasattr(example, "dtype") and len(getattr(example, "shape", ())) > 0):
        return TensorSpec(tuple(example.shape), _as_dtype(example.dtype))
    return None


def _as_dtype(element: Any) -> torch.dtype:
    if isinstance(element, torch.dtype):
        return element
    # numpy's scalar types have a `__name__`; its dtypes and CUTLASS's enum have a `name`.
    name = element.__name__ if isinstance(element, type) else str(getattr(element, "name", element))
    dtype = vars(torch).get(_CUTLASS_NAMES.get(name, name.removesuffix("_")))
    if not isinstance(dtype, torch.dtype) or element is float or element is int:
        raise OperandError(f"the element type {element!r} has no torch dtype", advice="Give a torch dtype instead.")
    return dtype
