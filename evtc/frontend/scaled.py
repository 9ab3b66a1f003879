"""An 8-bit operand with a scale for each block. It holds tensors, or whatever stands for them while compiling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtc.frontend.ops.products import accumulate
from evtc.frontend.ops.table import Op
from evtc.frontend.values import Value
from evtc.ir.products import BLOCK


class Scaled(NamedTuple):
    """What `evtc.scaled` gives: each element of `data` times its block's entry of `scales`."""

    data: Any
    scales: Any

    @property
    def mT(self) -> "Scaled":
        return Scaled(self.data.mT, self.scales.mT)

    @property
    def T(self) -> "Scaled":
        return Scaled(self.data.T, self.scales.T)

    @property
    def shape(self) -> Any:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Its values, by plain PyTorch."""
        scales = self.scales.to(dtype)
        for dim, size in enumerate(self.data.shape):
            if scales.shape[dim] != size:
                scales = scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
        return self.data.to(dtype) * scales

    def __matmul__(self, other: Any) -> Any:
        if isinstance(self.data, Value):
            data, scales = other if type(other) is Scaled else (other, None)
            return Op("matmul", accumulate)(self.data.tracer, self.data, [data], [self.scales, scales])
        return self.dequantize() @ (other.dequantize() if type(other) is Scaled else other.float())
