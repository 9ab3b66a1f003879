"""The CUDA driver: contexts, loaded kernels and tensor maps."""

import ctypes
import threading
from functools import cache
from typing import Any

import torch

from evtc.backends.cuda.record import MAP_BYTES, TensorMap
from evtc.errors import CompileError
from evtc.runtime import nvrtc, toolchain
from evtc.runtime.counters import Counters
from evtc.runtime.nvrtc import Kernel

_SOME_ADDRESS = 0x7F1234567890

# By source: a name's digest is too short to tell all kernels apart.
_functions: dict[tuple[int, str], tuple[Any, Counters]] = {}
_loading = threading.Lock()


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver

        _, version = driver.cuDriverGetVersion()
    except ImportError as error:
        raise CompileError("cuda-bindings is missing", advice=f"Install it: {toolchain.INSTALL_TOOLKIT}") from error
    except (OSError, RuntimeError) as error:
        raise CompileError(
            f"the CUDA driver could not be loaded: {error}", advice="Install driver 580 or later."
        ) from error
    nvrtc.check_driver(version)
    return driver


def checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0]:
        raise CompileError(f"CUDA could not {action}: {result[0].name}")
    return result[-1]


@cache
def primary_context(device: int) -> Any:
    """The context that torch uses. It is retained for good."""
    driver = api()
    checked(driver.cuInit(0), "start")
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device), "find the GPU")), "open the GPU")


def fact(device: int, name: str) -> int:
    driver = api()
    checked(driver.cuInit(0), "start")
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    found = checked(driver.cuDeviceGet(device), "find the GPU")
    return checked(driver.cuDeviceGetAttribute(attribute, found), "describe the GPU")


@cache
def memory_rate(device: int) -> float:
    """Its peak, in bytes a second."""
    return 2e3 * fact(device, "MEMORY_CLOCK_RATE") * fact(device, "GLOBAL_MEMORY_BUS_WIDTH") / 8


def load(kernel: Kernel, device: int, shared_bytes: int) -> tuple[Any, Counters]:
    """Load into the current context, once. Nothing is unloaded: that would break a CUDA graph being captured."""
    driver = api()
    with _loading:
        if (device, kernel.source) not in _functions:
            module = checked(driver.cuModuleLoadData(kernel.cubin), f"load {kernel.name}")
            function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()), f"find {kernel.name}")
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, attribute, shared_bytes), "reserve shared memory")
            _functions[device, kernel.source] = function, Counters()
        return _functions[device, kernel.source]


def capture_id(stream: int) -> int:
    """0 unless the stream is being captured into a CUDA graph."""
    if not torch.cuda.is_current_stream_capturing():  # which is several times as quick
        return 0
    return int(api().cuStreamGetCaptureInfo(stream)[2] or 0) + 1


def launch_config(blocks: int, threads: int, shared_bytes: int, overlap: bool) -> Any:
    """With `overlap`, the kernel may set itself up while the one before it in the stream is finishing."""
    driver = api()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    if overlap:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def encode(layout: TensorMap, into: int) -> None:
    """Write a tensor map to host memory at `into`. Its first word is the address, which a launch sets itself: a call
    of `cuTensorMapReplaceAddress` for each of a list's hundreds of maps would cost more than the kernel."""
    driver = api()
    kind = "TFLOAT32" if layout.round_to_tf32 else f"UINT{8 * layout.itemsize}"
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(layout.sizes),
        _SOME_ADDRESS,
        list(map(driver.cuuint64_t, layout.sizes)),
        list(map(driver.cuuint64_t, layout.strides)),
        list(map(driver.cuuint32_t, layout.box)),
        [driver.cuuint32_t(1)] * len(layout.box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.box[0] * layout.itemsize}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    ctypes.memmove(into, checked(encoded, f"describe {layout.at.buffer.name} to TMA").getPtr(), MAP_BYTES)
    if ctypes.c_uint64.from_address(into).value != _SOME_ADDRESS:
        raise CompileError("this driver lays out tensor maps in an unknown way", advice='Use config="portable".')
