"""The largest or smallest few of each row, in order. The frontend gives the values their gradient."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evtc.backends.cuda.cpp import TYPES
from evtc.compiler.builder import Builder, contiguous
from evtc.ir.node import Node, compute_dtype
from evtc.ir.operators import Operator, Place
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape, Shapes
from evtc.operators.indexing.steps import WARPS, Sorting, launch, on_device

_SHORT = 8192  # a row's elements times k, each of which a warp looks at. Past this, PyTorch's radix select takes over.


class TopK(Operator, kind="topk"):
    """From a tensor and k, it gives values and indices. Its body says whether the largest are wanted."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(args[0].dtype, args[0].rank), (torch.int64, args[0].rank)]

    def shapes(self, *args: Any) -> list[Shape]:
        return [(*args[0][:-1], args[1])] * 2

    def depends(self, result: int) -> tuple[()]:
        return ()

    def schedule(
        self, builder: Builder, node: Node, views: Sequence[Any], used: Mapping[int, Place]
    ) -> dict[int, View]:
        x, k = on_device(builder, views[0]), Shapes({}).value(views[1])
        (*batch, cols), dtype = x.buffer.shape, x.buffer.dtype
        values = builder.allocate(contiguous("values", dtype, (*batch, k)))
        indices = builder.allocate(contiguous("indices", torch.int64, (*batch, k)))
        rows = math.prod(batch)
        if builder.target.machine and compute_dtype(dtype) == torch.float32 and rows and 0 < k * cols <= _SHORT:
            x = builder.reshaped(x, (rows, cols))
            constants = rows, *x.buffer.strides, cols, k, self.body
            kernel = Sorting("top_k", f"TopK<{TYPES[dtype]}>", "3q3i", constants, -(-rows // WARPS))
            launch(builder, [kernel], [x, values, indices])
        else:
            builder.library("topk.values", x, k, -1, self.body, values=values, indices=indices)
        return {0: values, 1: indices}
