"""What a graph is compiled for: the machine, and how its products are to run there."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc.backends import interpreter
from evtc.backends.cuda.analysis import is_narrow
from evtc.backends.cuda.cost import fills_hopper
from evtc.compiler.options import Options
from evtc.ir import stage
from evtc.ir.stage import Buffer, Program

Lowering = Callable[[stage.Target], Program]

_LARGE = 2**26  # multiplications; under it, no kernel is worth compiling to avoid a slow one of cuBLAS's
_HUGE = 2**34  # and under this, none is worth compiling to gain a few percent on a fast one
_SHALLOW = 8192  # of K: evtc's gain is in overlapping each tile's stores, and past this cuBLAS is as fast
_BEHIND = ("sm_100", "sm_103")  # whose tensor cores cuBLAS drives with instructions that evtc's kernels lack
# Of K, of M and N, and of multiplications: from these on, a slow mainloop costs more than a further pass.
_DEEP, _TALL, _WORTHWHILE = 512, 128, 2**31
_HELD = 2**26  # elements of a product that may be stored, although the function only reduces it


@dataclass(frozen=True)
class Settings:
    """All that a schedule depends on beside its graph, its layouts and the machine."""

    name: str
    options: Options
    has_library: bool = False  # whether a product with no epilogue may go to PyTorch
    is_listed: bool = False  # whether the products are many and small, and share launches where they can
    added: Sequence[int] = ()  # the tensors that the function as written only adds: eager passes them a gradient itself
    is_backward: bool = False
    may_pass: bool = False  # whether outputs may be inputs
    may_join: bool = False  # whether outputs may be runs of one tensor

    def backward(self) -> "Settings":
        return replace(self, name=f"{self.name}_backward", has_library=not self.is_listed, is_backward=True)


@dataclass(frozen=True)
class Interpreted:
    """A built program, as `backends.cuda` gives one, that has no kernel."""

    programs: Sequence[Program]
    report: Sequence[str]
    kernels = ()

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
        start = 0
        for program in self.programs:
            interpreter.run(program, tensors[start : (start := start + len(program.buffers))], numbers)


@dataclass(frozen=True)
class Target:
    settings: Settings
    device: torch.device
    machine: tuple[str, int] | None  # the architecture and its multiprocessors; None where the CPU is to run it
    tf32: bool

    def build(
        self,
        lowerings: Sequence[Lowering],
        outputs: Sequence[Buffer],
        examples: Sequence[Tensor | None] = (),
        *,
        name: str = "",
        is_plain: bool = False,
        dtypes: Sequence[torch.dtype] = (),
    ) -> Any:
        """One program that runs these at once, on all of their buffers in turn.

        `examples` are tensors for its first buffers, or None, for tuning to read. `dtypes` are those that it uses.
        """
        name, options = name or self.settings.name, self.settings.options
        if self.machine is None or torch.float64 in dtypes:
            reason = "CPU tensors run" if self.machine is None else "float64 runs"
            programs = [lower(interpreter.TARGET) for lower in lowerings]
            return Interpreted(programs, [f"no kernel: {reason} in the interpreter"])
        from evtc.compiler import cuda, tuned  # with them come the driver and NVRTC, which a CPU never needs

        options = options.plain if is_plain else options
        exact = "all" if options.precise else "none" if all(map(is_narrow, outputs)) else "wide"
        rate = cuda.memory_rate(self.device, options.arch)
        target = cuda.CudaTarget(*self.machine, cuda.check_config(options.config), exact, self.tf32, rate)  # type: ignore[arg-type]
        listed = self.settings.is_listed
        lower = functools.partial(cuda.together, lowerings) if listed else lowerings[0]
        if options.autotune:
            return tuned.build(lower, target, name, examples, self.device, listed)
        return cuda.build(lower(target), target, name, listed)

    def prefers_library(self, a: Buffer, b: Buffer) -> bool:
        """For a product with no epilogue."""
        if self.is_behind_library(a, b):
            return True
        if not self.settings.has_library or not a.dtype.is_floating_point or a.dtype.itemsize == 1:
            return False
        (m, k), n = a.shape[-2:], b.shape[-1]
        work = math.prod(a.shape) * n
        if self.machine is None or a.dtype.itemsize != 2 or work < _LARGE:
            return True
        if n % 8 or not (_has_aligned_rows(a) and _has_aligned_rows(b)):  # cuBLAS is then several times slower
            return False
        is_matrix = len(a.shape) == len(b.shape) == 2
        if not is_matrix or work < _HUGE or k > _SHALLOW or self.machine[0] != "sm_90a":
            return True
        return not fills_hopper(m, n, self.machine[1])  # if it does, evtc's kernel is the faster

    def is_behind_library(self, a: Buffer, b: Buffer) -> bool:
        """Whether cuBLAS's product and a further kernel for the epilogue are faster than evtc's mainloop."""
        settings = self.settings
        if self.machine is None or settings.options.config is not None or settings.is_listed:
            return False
        if a.dtype == torch.float32:
            is_slow = not self.tf32 or self.machine[0] in _BEHIND
        else:
            is_slow = a.dtype.itemsize == 2 and self.machine[0] in _BEHIND
        (m, k), n = a.shape[-2:], b.shape[-1]
        if not is_slow or k < _DEEP or min(m, n) < _TALL or math.prod(a.shape) * n < _WORTHWHILE:
            return False
        return a.dtype == torch.float32 or (_has_aligned_rows(a) and _has_aligned_rows(b) and not n % 8)


def may_store(elements: int, written: int) -> bool:
    """Whether a product may be held in float32 for an epilogue that writes so many elements."""
    return elements <= _HELD or elements <= 4 * written


def has_float32_product(dtype: torch.dtype) -> bool:
    """Whether PyTorch gives one for such operands. It raises for float16 while it may accumulate in that."""
    return dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def _has_aligned_rows(x: Buffer) -> bool:
    """Whether its rows, or its columns if those are contiguous, start and end on 16 bytes."""
    row, col = x.strides[-2:]
    return x.aligned and not (row | x.shape[-1] if col == 1 else col | x.shape[-2]) % 8
