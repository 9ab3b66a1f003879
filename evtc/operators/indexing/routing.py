"""Sorts the pairs of a token and one of its choices by expert. An expert's tokens stay in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtc.backends.cuda.cpp import TYPES
from evtc.compiler.builder import Builder, contiguous
from evtc.compiler.target import Interpreted
from evtc.ir import operators
from evtc.ir.node import Node
from evtc.ir.operators import Operator, Place
from evtc.ir.primitives import FaultError
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.stage import Buffer
from evtc.ir.variables import maximum
from evtc.operators.indexing.steps import THREADS, WARPS, Sorting, launch, on_device

MAX_EXPERTS = 2**14  # shared memory holds a count for each
_BLOCKS, _LEAST_CHUNK = 128, 1024  # each block reads the counts of all


class Routes(NamedTuple):
    """All are int32. The pairs whose index is the number of experts come last, and belong to no group."""

    offs: Node  # (E,): where each expert's rows end
    order: Node  # (T * k, 1): each row's pair
    tokens: Node  # (T * k, 1): each row's token
    positions: Node  # (T, k): each pair's row


def route(experts: Node, groups: Node) -> Routes:
    node = operators.call("routing", "null", [experts, groups])
    return Routes(*(operators.result(node, i) for i in range(len(Routes._fields))))


class Routing(Operator, kind="routing"):
    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(torch.int32, rank) for rank in (1, 2, 2, 2)]

    def shapes(self, *args: Any) -> list[Shape]:
        (tokens, k), groups = args
        return [(groups,), (tokens * k, 1), (tokens * k, 1), (tokens, k)]

    def schedule(
        self, builder: Builder, node: Node, views: Sequence[Any], used: Mapping[int, Place]
    ) -> dict[int, View]:
        given, groups = on_device(builder, views[0]), Shapes({}).value(views[1])
        experts = given.buffer
        shapes = zip(Routes._fields, self.shapes(experts.shape, groups), strict=True)
        results = [builder.allocate(contiguous(name, torch.int32, shape)) for name, shape in shapes]
        if builder.target.machine is None:
            builder.launch(_OnTheHost((), (), experts, groups), [given, *results])
            return dict(enumerate(results))
        pairs = experts.shape[0] * experts.shape[1]
        chunk = maximum(-(-pairs // (_BLOCKS * THREADS)) * THREADS, _LEAST_CHUNK)
        blocks, constants = maximum(-(-pairs // chunk), 1), (*experts.strides, pairs, experts.shape[1], groups, chunk)
        kernels = [
            Sorting(name, f"Routing<{TYPES[experts.dtype]}>", "2q4i", constants, blocks, 4 * (groups + 1 + WARPS))
            for name in ["count_pairs"] * (blocks > 1) + ["place_pairs"]
        ]
        launch(builder, kernels, [given, *results], [contiguous("counts", torch.int32, (blocks, groups + 1))])
        return dict(enumerate(results))


@dataclass(frozen=True)
class _OnTheHost(Interpreted):
    experts: Buffer
    groups: int

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        given, offs, order, tokens, positions = tensors
        experts = given.as_strided(self.experts.shape, self.experts.strides).flatten()
        if len(bad := experts[(experts < 0) | (experts > self.groups)]):
            raise FaultError(
                f"`experts` has the index {int(bad[0])}, which is out of range for {self.groups} experts",
                advice=f"An index is from 0 to {self.groups - 1}, or {self.groups} for a choice that adds nothing.",
            )
        pairs = experts.argsort(stable=True)
        offs.copy_(experts.bincount(minlength=self.groups)[: self.groups].cumsum(0))
        order.copy_(pairs[:, None])
        tokens.copy_(pairs[:, None] // max(self.experts.shape[1], 1))
        positions.copy_(pairs.argsort().view_as(positions))
