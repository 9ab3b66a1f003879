"""What a graph is lowered to for one call's shapes: a program of stages, each of which is one kernel.

A stage is a list of segments. A segment is a loop nest `(*batch, rows, cols)` whose body is made of nodes of rank 0:
primitives, `convert`, `cast`, `scalar`, and these, which hold no sizes, so that new sizes compile nothing.

| op | arguments | attrs | meaning |
|---|---|---|---|
| `part` | | i | this point of the product of `segment.a` and `segment.b[i]` |
| `load` | | i | the element at `segment.reads[i]`; the node has its buffer's dtype |
| `lookup` | distance | i, unit | as `load`, but `distance` elements further on: an int64 that `unit` divides |
| `index` | | i | the int64 `offset + strides · point` of `segment.reads[i]`, which has no buffer |
| `uniform` | | i, site | `ir.philox.uniform` at that same index of `segment.reads[i]`, whose buffer is the seed |
| `bound` | | 0 or 1 | the int64 start or end of this point's group: see `Groups` |
| `row_reduce` | value | kind | the value reduced over all of the segment's columns, within the kernel |
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from evtc.errors import Origin
from evtc.ir.node import Node

MAX_AXIS = 2**31 - 2**16  # kernels hold a coordinate, rounded up to a tile, in an int32; offsets are 64-bit
WARP_ROW = 1024  # one warp reduces a row up to this long, so a tile has enough rows to reduce its columns too


class Gather(NamedTuple):
    """Row i is the table's row `indices[i]`, or the nearest that it has."""

    table: "Buffer"
    indices: "Buffer"  # one dimension, int32 or int64


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor as a plan sees it. Strides and offsets count elements from its first."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # whether its first element lies on 16 bytes
    on_host: bool = False  # a 0-dim CPU tensor, which a kernel takes by value
    approximate: bool = False  # whether what is written to it may be approximate, however wide its dtype is
    # Of a product's operand that is not in memory. Its strides are those that a copy of the rows would have.
    gather: Gather | None = None

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Access:
    """Element `offset + strides · point` of a buffer, with a stride for each axis of the segment.

    An operand of the product has one more stride, the last, for K. So has a read of split-K's partial products,
    which adds up `terms` elements along it, in order.
    """

    buffer: Buffer | None
    offset: int
    strides: tuple[int, ...]
    terms: int = 0


@dataclass(frozen=True)
class Store:
    """Writes `value`, cast to the buffer's dtype. A column stride of 0 writes each row's first value alone."""

    value: Node
    to: Access


@dataclass(frozen=True)
class PartialReduce:
    """Reduces `value` over each tile's rows, columns or both; along those, `to` is indexed by the tile's number.

    `to` has an access for each number that the kind leaves: see `passes.reductions.partials_of`.
    """

    value: Node
    kind: str
    over_rows: bool
    over_cols: bool
    to: tuple[Access, ...]


@dataclass(frozen=True)
class Groups:
    """Makes a segment's first batch axis count groups. Group g spans from the end of group g - 1, or 0, to `offs[g]`,
    which is clamped between that and `total`. The points of group g are those whose `axis` lies in its span:

    - "rows": no `PartialReduce` is over rows.
    - "cols": there is no product and no `PartialReduce`. A `row_reduce` covers the span, which may be empty.
    - "depth": the span of K. An empty one gives a product of 0.
    - "rest": the rows past the last group. The first batch axis has size 1, and there is no product.
    - "none": all points, for a segment that only reads its `bound`s.

    That axis has size `total`, and its coordinates do not restart in each group.
    """

    offs: Buffer  # one dimension, int32 or int64
    total: int
    axis: str


class Factors(NamedTuple):
    """The operands of one product, as `Segment` has them."""

    a: Access
    b: tuple[Access, ...]
    depth: int


class Scales(NamedTuple):
    """An operand's block scales, in float32. A point's lie at `at + lines // 128 * step`, one for each 128 of K.

    Where each row of A, or column of B, has its own, `at` steps along those too and `lines` is 0.
    """

    at: Access  # its last stride is from one block of K to the next
    lines: Access  # with no buffer: the row or column of the operand
    step: int

    def changed(self, change: Callable[[Access], Access]) -> "Scales":
        return Scales(change(self.at), change(self.lines), self.step)


@dataclass(frozen=True)
class Segment:
    """One loop nest. No size is 0 or past `MAX_AXIS`. Every read of a point comes before every write of it."""

    sizes: tuple[int, ...]  # (*batch, rows, cols)
    reads: tuple[Access, ...]
    writes: tuple[Store | PartialReduce, ...]
    a: Access | None = None  # its column stride is 0
    b: tuple[Access, ...] = ()  # one for each part; their row strides are 0
    depth: int = 0  # K
    split_depth: int = 0  # if not 0, point s of the first axis multiplies only K's range [s, s + 1) * split_depth
    tile: tuple[int, int] = (0, 0)  # the rows and columns that one partial result covers
    origins: Mapping[Node, Origin] = field(default_factory=dict, compare=False)
    groups: Groups | None = None
    more: tuple[Factors, ...] = ()  # further products in the same accumulator. There are then no groups, and no split
    scales: tuple[Scales | None, ...] = ()  # if any: for `a`, and for all or none of `b`. There is then no `more`

    @property
    def factors(self) -> list[Factors]:
        """Those of every product that it sums."""
        return [Factors(self.a, self.b, self.depth), *self.more] if self.a else []

    def with_factors(self, factors: Sequence[Factors]) -> "Segment":
        (a, b, depth), *more = factors
        return replace(self, a=a, b=b, depth=depth, more=tuple(more))

    @property
    def total_depth(self) -> int:
        return self.depth + sum(each.depth for each in self.more)


@dataclass(frozen=True)
class Stage:
    """One kernel. Its segments run in no order: none reads what another writes. All or none have a product.

    Without a product, a segment with both a `row_reduce` and a `PartialReduce` has at most `WARP_ROW` columns.
    """

    segments: tuple[Segment, ...]
    config: Any = None  # the target's choice of kernel


@dataclass(frozen=True)
class Product:
    """The accumulator: `a (*batch, M, K)` times the `b (*batch, K, N_i)` side by side, reshaped to its node's shape.

    The batch dimensions are already broadcast, with strides of 0.
    """

    a: Buffer
    b: tuple[Buffer, ...]
    more: tuple["Product", ...] = ()  # added to it: each has another K, and parts of the same widths
    scales: tuple[Buffer | None, ...] = ()  # as in `ir.products.scales_of`

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        operands = (buffer for each in (self, *self.more) for buffer in (each.a, *each.b))
        return (*operands, *filter(None, self.scales))


@dataclass(frozen=True)
class Program:
    """It runs on one tensor for each of `buffers`, and the value of each `number` by name."""

    # The product's a and b, or the table and index of a gathered one; the graph's other tensor inputs; its outputs.
    buffers: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]  # allocated for each run, uninitialised
    stages: tuple[Stage, ...]


class Target(Protocol):
    """What lowering must know of the machine."""

    @property
    def max_parts(self) -> int: ...

    @property
    def max_segments(self) -> int: ...

    def row_limit(self, parts: int) -> int:
        """The most columns that a segment with a `row_reduce` and so many parts of a product can have."""

    def schedule(self, segments: Sequence[Segment]) -> tuple[Any, list[tuple[int, int]]]:
        """A stage's config and each segment's tile. Where partial results go is not yet settled, and not read."""
