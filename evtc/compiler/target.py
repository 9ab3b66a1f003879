"""What a graph is compiled for: the machine, and how its products are to run there."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc.backends import interpreter
from evtc.compiler.options import Options
from evtc.ir import stage
from evtc.ir.stage import Buffer, Program

Lowering = Callable[[stage.Target], Program]

_LARGE = 2**26  # multiplications; under it, no kernel is worth compiling to avoid a slow one of cuBLAS's
_HUGE = 2**34  # and under this, none is worth compiling to gain a few percent on a fast one
_SHALLOW = 8192  # of K: evtc's gain is in overlapping each tile's stores, and past this cuBLAS is as fast
_FULL = 0.93  # of the multiprocessors' time, on average over the waves of tiles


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
        from evtc.backends.cuda.analysis import is_narrow
        from evtc.compiler import cuda, tuned  # with them come the driver and NVRTC, which a CPU never needs

        options = options.plain if is_plain else options
        exact = "all" if options.precise else "none" if all(map(is_narrow, outputs)) else "wide"
        target = cuda.CudaTarget(*self.machine, cuda.check_config(options.config), exact, self.tf32)  # type: ignore[arg-type]
        listed = self.settings.is_listed
        lower = functools.partial(cuda.together, lowerings) if listed else lowerings[0]
        if options.autotune:
            return tuned.build(lower, target, name, examples, self.device, listed)
        return cuda.build(lower(target), target, name, listed)

    def prefers_library(self, a: Buffer, b: Buffer) -> bool:
        """For a product with no epilogue."""
        if not self.settings.has_library or not a.dtype.is_floating_point or a.dtype.itemsize == 1:
            return False
        (m, k), n = a.shape[-2:], b.shape[-1]
        work = math.prod(a.shape) * n
        if self.machine is None or a.dtype.itemsize != 2 or work < _LARGE:
            return True
        if n % 8 or not (_has_aligned_rows(a) and _has_aligned_rows(b)):  # cuBLAS is then several times slower
            return False
        is_matrix = len(a.shape) == len(b.shape) == 2
        return not (is_matrix and work >= _HUGE and k <= _SHALLOW and _fills_hopper(m, n, self.machine))


def _has_aligned_rows(x: Buffer) -> bool:
    """Whether its rows, or its columns if those are contiguous, start and end on 16 bytes."""
    row, col = x.strides[-2:]
    return x.aligned and not (row | x.shape[-1] if col == 1 else col | x.shape[-2]) % 8


def _fills_hopper(m: int, n: int, machine: tuple[str, int]) -> bool:
    """Where its tiles keep the whole card busy, the Hopper kernel is faster than cuBLAS."""
    if machine[0] != "sm_90a":
        return False
    waves = ((math.ceil(math.ceil(m / 256) * 2 * math.ceil(n / width) / machine[1]), width) for width in (128, 192))
    return any(count > 1 and m * n >= _FULL * count * machine[1] * 128 * width for count, width in waves)
