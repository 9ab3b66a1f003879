"""The gradients of a GEMM's operands, from that of its accumulator."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import held
from evtc.plans.operands import Operands
from evtc.plans.options import Options
from evtc.plans.runner import Runner

Launch = Callable[..., list[Tensor]]  # `Runner.__call__`, or something that only builds
Product = Callable[[Tensor, Tensor], Tensor]
_LARGE = 2**26  # multiplications; under it, no kernel is worth compiling to avoid a slow one of cuBLAS's
_HUGE = 2**34  # and under this, none is worth compiling to gain a few percent on a fast one
_SHALLOW = 8192  # of K: evtc's gain is in overlapping each tile's stores, and past this cuBLAS is as fast
_FULL = 0.93  # of the multiprocessors' time, on average over the waves of tiles


class Multiplier:
    """Plain GEMMs: PyTorch's where it is fast, and evtc's where that is faster or a sum must be exact."""

    def __init__(self, options: Options, launch: Launch = Runner.__call__) -> None:
        self.options, self.launch = Options(options.arch, autotune=options.autotune), launch

    def product(self, x: Tensor, y: Tensor, column_major: bool = False, out: Tensor | None = None) -> Tensor:
        """`x @ y`, laid out as asked. `out` has that layout."""
        if column_major:
            return self.product(y.mT, x.mT, False, None if out is None else out.mT).mT
        if not (_is_slow_in_cublas(x, y) or self._is_faster(x, y)):
            return x @ y if out is None else torch.matmul(x, y, out=out)
        return self.add(None, x, y, x.dtype, out)

    def mm(self, x: Tensor, y: Tensor) -> Tensor:
        """`x @ y`, for matrices that suit cuBLAS."""
        return self.add(None, x, y, x.dtype) if self._is_faster(x, y) else torch.mm(x, y)

    def _is_faster(self, x: Tensor, y: Tensor) -> bool:
        if x.dim() != 2 or y.dim() != 2 or x.element_size() != 2 or x.numel() * y.shape[1] < _HUGE:
            return False
        machine = self.options.machine(x.device, running=self.launch is Runner.__call__)
        return x.shape[1] <= _SHALLOW and _fills_hopper(len(x), y.shape[1], machine)

    def add(self, total: Tensor | None, x: Tensor, y: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """`total + x @ y`, rounded once, to `dtype`. `total` is not narrower than float32, and may be `out`."""
        runner = _sum_runner(self.options, x.dtype, max(x.dim(), y.dim()), total is not None, dtype)
        return self.launch(runner, (x, y) if total is None else (x, y, total), {}, () if out is None else (out,))[0]

    def sum(self, xs: Sequence[Tensor], ys: Sequence[Tensor], column_major: bool) -> Tensor:
        """The sum of `x @ y` over pairs."""
        if len(xs) == 1:
            return self.product(xs[0], ys[0], column_major)
        total = None
        for x, y in zip(xs[:-1], ys, strict=False):
            total = self.add(total, x, y, held(x.dtype), total)
        return self.add(total, xs[-1], ys[-1], xs[-1].dtype)


@functools.cache
def _sum_runner(options: Options, dtype: torch.dtype, rank: int, adds: bool, result: torch.dtype) -> Runner:
    accumulator, total = build.tensor("accum", dtype, rank), build.tensor("total", held(dtype), rank)
    value = build.pointwise("add", build.convert(accumulator, held(dtype)), total) if adds else accumulator
    graph = Graph((accumulator, total)[: 1 + adds], (build.convert(value, result),), accumulator)
    return Runner(graph, Operands(("x", "y")), options, "gemm_add" if adds else "gemm")


@functools.lru_cache(maxsize=1024)
def _fills_hopper(m: int, n: int, machine: tuple[str, int] | None) -> bool:
    """Where its tiles keep the whole card busy, the Hopper kernel is faster than cuBLAS."""
    if machine is None or machine[0] != "sm_90a":
        return False
    waves = ((math.ceil(math.ceil(m / 256) * 2 * math.ceil(n / width) / machine[1]), width) for width in (128, 192))
    return any(count > 1 and m * n >= _FULL * count * machine[1] * 128 * width for count, width in waves)


def _is_slow_in_cublas(x: Tensor, y: Tensor) -> bool:
    """It is several times slower on 16-bit matrices whose lines do not start and end on 16 bytes."""
    n = y.shape[-1]
    if not (2 * n | _misalignment(x) | _misalignment(y)) & 15:
        return False
    return not x.is_cpu and x.element_size() == 2 and x.numel() * n >= _LARGE


def _misalignment(x: Tensor) -> int:
    """In its low bits: that of the address, the lines' pitch and their length."""
    row, col = x.stride()[-2:]
    return x.data_ptr() | 2 * (row | x.shape[-1] if col == 1 else col | x.shape[-2])


def _suits_cublas(operands: Sequence[Tensor]) -> bool:
    """Whether `a` is dense by rows and `b` a dense matrix, and every line of either and of their product is aligned."""
    a, b = operands
    if a.dim() < 2 or b.dim() != 2 or a.dtype is not b.dtype or a.element_size() == 1:
        return False
    offsets = (a.storage_offset(), b.storage_offset(), *b.shape)
    is_aligned = a.element_size() > 2 or not any(each % 8 for each in offsets)
    return is_aligned and a.is_contiguous() and (b.is_contiguous() or b.mT.is_contiguous())


def is_column_major(x: Tensor) -> bool:
    return x.dim() > 1 and x.stride(-2) == 1 and x.stride(-1) != 1


def as_operand(x: Tensor) -> Tensor:
    """With a unit stride, so that an expanded gradient is copied once and not by each GEMM that reads it."""
    strides = x.stride()[-2:]
    return x if 1 in strides and 0 not in strides else x.contiguous()


class OperandGradients:
    """For one signature of the operands. Each gradient has its operand's layout, which autograd then need not copy."""

    def __init__(self, operands: Sequence[Tensor], transposed: bool, needs: Sequence[bool]) -> None:
        self.needs, self.transposed = needs, transposed
        self.shapes, self.dtypes = [x.shape for x in operands], [x.dtype for x in operands]
        a, *parts = self._matrices(operands)
        self.widths = [part.shape[-1] for part in parts]
        self.column_major = [is_column_major(x) for x in (a, *parts)]
        self.matrix_shapes = [x.shape for x in (a, *parts)]
        self.folded = parts[0].dim() == 2  # then the batches of `a` are just more rows
        batch = () if self.folded else torch.broadcast_shapes(a.shape[:-2], parts[0].shape[:-2])
        self.rows = (math.prod(a.shape[:-1]),) if self.folded else (*batch, a.shape[-2])
        self.column_major[0] &= a.dim() == 2 or not self.folded
        # Weights that lie as (N, K) take their gradients as runs of one tensor, from one GEMM.
        self.joined = self.folded and len(parts) > 1 and all(needs[1:]) and all(self.column_major[1:])
        self.is_plain = self.folded and len(parts) == 1 and _suits_cublas(operands)
        self.is_huge = a.numel() * self.widths[0] >= _HUGE
        self._flattens, self._b_by_rows = operands[0].dim() > 2, self.column_major[1] == transposed

    def is_ready(self, g: Tensor) -> bool:
        """Whether the `plain_` methods can take this gradient of the accumulator. They spend less time on the host."""
        return self.is_plain and g.is_contiguous() and not g.data_ptr() & 15

    def plain_of_a(self, g: Tensor, b: Tensor, mm: Product) -> Tensor:
        """`g` is a matrix."""
        found = mm(g, b if self.transposed else b.t())
        return self._shaped(found, 0) if self._flattens or found.dtype is not self.dtypes[0] else found

    def plain_of_b(self, g: Tensor, a: Tensor, mm: Product) -> Tensor:
        a = a.flatten(0, -2) if self._flattens else a
        found = mm(g.t(), a) if self.column_major[1] else mm(a.t(), g)
        found = found if self._b_by_rows else found.t()
        return found if found.dtype is self.dtypes[1] else found.to(self.dtypes[1])

    def _matrices(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [self._a(operands[0]), *map(self._b, operands[1:])]

    def _a(self, a: Tensor) -> Tensor:
        return a if a.dim() > 1 else a[None]

    def _b(self, b: Tensor) -> Tensor:
        return b[:, None] if b.dim() == 1 else b.mT if self.transposed else b

    def matrix(self, g: Tensor) -> Tensor:
        shape = (*self.rows, sum(self.widths))
        return as_operand(g if g.shape == shape else g.reshape(shape))

    def of_a(self, g: Tensor, parts: Sequence[Tensor], multiplier: Multiplier) -> Tensor:
        """`g` is from `matrix`."""
        pieces = g.split(self.widths, -1) if len(parts) > 1 else [g]
        found = multiplier.sum(pieces, [_like(self._b(part), g).mT for part in parts], self.column_major[0])
        return self._shaped(found if self.folded else found.sum_to_size(self.matrix_shapes[0]), 0)

    def of_b(self, g: Tensor, a: Tensor, multiplier: Multiplier) -> list[Tensor | None]:
        a = _like(self._a(a), g)
        a = (a.flatten(0, -2) if self.folded else a).mT
        if self.joined:
            whole = multiplier.product(a, g, column_major=True)
            found: Sequence[Tensor | None] = whole.unsafe_split_with_sizes(self.widths, -1)  # each has its own version
        else:
            pieces = g.split(self.widths, -1) if len(self.widths) > 1 else [g]
            found = [
                multiplier.product(a, piece, self.column_major[i]) if self.needs[i] else None
                for i, piece in enumerate(pieces, 1)
            ]
        return [None if x is None else self._as_given(x, i) for i, x in enumerate(found, 1)]

    def _as_given(self, gradient: Tensor, index: int) -> Tensor:
        gradient = gradient if self.folded else gradient.sum_to_size(self.matrix_shapes[index])
        return self._shaped(gradient.mT if self.transposed else gradient, index)

    def _shaped(self, gradient: Tensor, index: int) -> Tensor:
        shape, dtype = self.shapes[index], self.dtypes[index]
        gradient = gradient if gradient.shape == shape else gradient.reshape(shape)
        return gradient if gradient.dtype is dtype else gradient.to(dtype)


def _like(operand: Tensor, g: Tensor) -> Tensor:
    """The accumulator of fp8 operands, and so its gradient, is float32."""
    return operand if operand.dtype is g.dtype else operand.to(g.dtype)
