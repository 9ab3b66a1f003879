"""The gradient of a lookup: each row of a table gets the sum of the terms whose index names it, in a fixed order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evtc.compiler.builder import Builder, contiguous
from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.operators import Operator, Place
from evtc.ir.schedule import Library, View
from evtc.ir.shapes import Shape, Shapes


class IndexAdd(Operator, kind="index_add"):
    """Its arguments are the terms, an index in range of their leading shape, and the table's rows."""

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(args[0].dtype, args[0].rank - args[1].rank + 1)]

    def shapes(self, *args: Any) -> list[Shape]:
        terms, index, rows = args
        return [(rows, *terms[len(index) :])]

    def schedule(
        self, builder: Builder, node: Node, views: Sequence[Any], used: Mapping[int, Place]
    ) -> dict[int, View]:
        """PyTorch's `index_put_` uses atomics only on the CPU, and its gradient of an embedding only on the GPU."""
        terms, index, rows = views
        (shape,) = self.shapes(terms.buffer.shape, index.buffer.shape, Shapes({}).value(rows))
        count, width = math.prod(index.buffer.shape), math.prod(shape[1:])
        sums = builder.allocate(contiguous("sums", terms.buffer.dtype, (shape[0], width)))
        terms, index = builder.reshaped(terms, (count, width)), builder.reshaped(index, (count,))
        if builder.target.machine:
            builder.library("zero_.default", sums)
            builder.library("index_put_.default", sums, [index], terms, True)
        else:
            args = terms, index, shape[0], -1, False
            builder.steps.append(Library("embedding_dense_backward.default", args, result=sums.slot))
        return {0: builder.reshaped(sums, shape)}


def as_reduction(node: Node) -> Node:
    """A rule for a ragged group's graph, which can hold no call. Each term is compared with every row."""
    if node.op != "result" or node.args[0].attrs[0] != "index_add":
        return node
    terms, index, rows = node.args[0].args
    outer, ones = build.sizes(index), [1] * (node.rank - 1)
    rest = build.sizes(terms)[index.rank :]
    wanted = build.reshape(build.convert(index, torch.int64), [*outer, 1, *ones])
    is_named = build.pointwise("eq", wanted, build.reshape(build.iota(rows), [rows, *ones]))
    named = build.pointwise("where", is_named, build.reshape(terms, [*outer, 1, *rest]), build.scalar(0.0, node.dtype))
    return build.reshape(build.reduce("sum", named, range(index.rank)), [rows, *rest])
