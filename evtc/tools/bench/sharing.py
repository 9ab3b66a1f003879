"""Holds some of the card's SMs from another stream, as NCCL's kernels do during a distributed backward."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from evtc.compiler.cuda import describe_device
from evtc.runtime import driver
from evtc.runtime.cache import compile_kernel
from evtc.tools.bench.race import Timer

_SHARED_BYTES = 96 << 10  # so that no GEMM's block fits beside one, on Hopper
# It gives up after about a second, since a first launch may load code, which waits for the whole card.
_SOURCE = """
extern "C" __global__ void hold(int volatile* released) {
  for (long long start = clock64(); !*released && clock64() - start < 2000000000;) __nanosleep(2000);
}
"""


@contextlib.contextmanager
def holding(multiprocessors: int) -> Iterator[None]:
    """Until the work that is queued within, on the current stream, has ended."""
    released, stream = torch.zeros((), dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    kernel = compile_kernel("hold", _SOURCE, describe_device(released.device)[0])
    function, _ = driver.load(kernel, released.get_device(), _SHARED_BYTES)
    config = driver.launch_config(multiprocessors, 1024, _SHARED_BYTES, overlap=False)
    config.hStream, pointer = stream.cuda_stream, ctypes.c_void_p(released.data_ptr())
    arguments = ctypes.pointer(pointer)
    torch.cuda.synchronize()
    driver.checked(driver.api().cuLaunchKernelEx(config, function, ctypes.addressof(arguments), 0), "hold some SMs")
    try:
        yield
    finally:
        released.fill_(1)
        torch.cuda.synchronize()


def sharing(timer: Timer, multiprocessors: int) -> Timer:
    def turn() -> float:
        with holding(multiprocessors):
            return timer()

    return turn
