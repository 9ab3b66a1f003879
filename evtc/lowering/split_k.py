"""Split-K: several thread blocks share one tile's product, and the epilogue runs on the sum of their results."""

import math
from dataclasses import replace

import torch

from evtc.ir.node import Node, walk
from evtc.ir.stage import Access, Buffer, Segment, Store

GRAIN = 128  # a split's depth is a whole number of any kernel's steps


def split_k(segment: Segment, splits: int) -> tuple[Segment, Segment, Buffer]:
    """The segment that multiplies, the one that sums in order and finishes, and the temporary between them."""
    assert segment.a is not None and segment.a.buffer is not None
    depth = -(-segment.depth // (splits * GRAIN)) * GRAIN
    splits = -(-segment.depth // depth)
    dtype = torch.int32 if segment.a.buffer.dtype == torch.int8 and not segment.scales else torch.float32
    shape = (len(segment.b), splits, *segment.sizes[:-1], -(-segment.sizes[-1] // 4) * 4)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    sums = Buffer("partial products", dtype, shape, strides)
    parts = range(len(segment.b))

    def widened(operand: Access) -> Access:
        return replace(operand, strides=(0, *operand.strides))

    stores = [Store(Node("part", (), (i,), dtype), Access(sums, i * strides[0], strides[1:])) for i in parts]
    a, b = widened(segment.a), tuple(map(widened, segment.b))
    scales = tuple(each and each.changed(widened) for each in segment.scales)
    multiply = Segment((splits, *segment.sizes), (), tuple(stores), a, b, segment.depth, depth, scales=scales)

    new: dict[Node, Node] = {}
    for node in walk(write.value for write in segment.writes):
        if node.op == "part":
            new[node] = Node("load", (), (len(segment.reads) + node.attrs[0],), dtype)
        else:
            new[node] = node.with_args(new[arg] for arg in node.args)
    terms = [Access(sums, i * strides[0], (*strides[2:], strides[1]), splits) for i in parts]
    finish = Segment(
        segment.sizes,
        (*segment.reads, *terms),
        tuple(replace(write, value=new[write.value]) for write in segment.writes),
        tile=segment.tile,
        origins={new[node]: origin for node, origin in segment.origins.items() if node in new},
    )
    return multiply, finish, sums
