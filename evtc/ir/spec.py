"""A tensor's shape and dtype, with no data."""

import operator
from dataclasses import dataclass

import torch

from evtc.errors import OperandError
from evtc.ir.variables import Variable

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


@dataclass(frozen=True)
class TensorSpec:
    """Stands for a tensor where only its shape and dtype matter."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        try:
            shape = tuple(n if type(n) in (torch.SymInt, Variable) else operator.index(n) for n in self.shape)
        except TypeError:
            raise OperandError(f"a shape is a sequence of ints, not {self.shape!r}") from None
        if any(size < 0 for size in shape):
            raise OperandError(f"a shape has no negative sizes, but this is {shape}")
        if not isinstance(self.dtype, torch.dtype):
            raise OperandError(f"a TensorSpec takes a torch dtype, such as torch.float32, not {self.dtype!r}")
        object.__setattr__(self, "shape", shape)
