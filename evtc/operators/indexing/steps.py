"""What these operators' steps share: the kernels of `sorting.cuh`."""

from collections.abc import Sequence
from typing import NamedTuple

from evtc.compiler.builder import Builder, own_buffer
from evtc.ir.schedule import View
from evtc.ir.stage import Buffer, Program

THREADS, WARPS = 256, 8


class Sorting(NamedTuple):
    """A kernel whose record has a pointer for each view and each temporary, and then `constants`."""

    function: str
    record: str  # its type
    layout: str  # of the constants, as `struct` describes it
    constants: Sequence[int]
    blocks: int
    shared_bytes: int = 0


def on_device(builder: Builder, view: View) -> View:
    return builder.copy(view) if view.buffer.on_host else view


def launch(
    builder: Builder, kernels: Sequence[Sorting], views: Sequence[View], temporaries: Sequence[Buffer] = ()
) -> None:
    from evtc.backends.cuda.kernel import helper_kernel
    from evtc.backends.cuda.record import Pointer, Record
    from evtc.compiler import cuda  # with it come the driver and NVRTC, which a CPU never needs

    assert builder.target.machine is not None
    program, written = Program(tuple(map(own_buffer, views)), tuple(temporaries), ()), []
    for kernel in kernels:
        record = Record()
        for buffer in (*program.buffers, *temporaries):
            record.pointers.append(Pointer(record.size, buffer, 0))
            record.add("q", 0)
        record.add(kernel.layout, *kernel.constants)
        launched = kernel.blocks, THREADS, kernel.shared_bytes
        written.append(helper_kernel("sorting.cuh", kernel.function, kernel.record, record, *launched))
    compiled = cuda.compiled(written, builder.target.machine[0])
    builder.launch(cuda.CudaProgram(program, [*zip(written, compiled, strict=True)], []), views)
