"""Loads and launches kernels through the CUDA driver's C interface."""

import base64
import ctypes
import functools
import struct
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .counters import Counters
from .numbers import for_tensors

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _PROGRAMMATIC_STREAM_SERIALIZATION = 8, 6
_UINT, _TFLOAT32, _SWIZZLE, _L2_128B = {1: 0, 2: 1, 4: 2, 8: 4}, 11, {32: 1, 64: 2, 128: 3}, 2

_SOME_ADDRESS = 0x7F1234567890
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
_sm_carveout = getattr(torch._C, "_get_sm_carveout_experimental", lambda: None)
_FIELDS = {"float32": "f", "bool": "?", "uint8": "B", "int8": "B", "int16": "H", "int32": "I", "int64": "Q"}


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def describe(device: torch.device) -> tuple[str, int]:
    """Its architecture and multiprocessors."""
    if device.type != "cuda":
        raise ValueError(f"an exported op runs only on an NVIDIA GPU, and this call's tensors are on {device}")
    properties = torch.cuda.get_device_properties(device)
    arch = f"sm_{properties.major}{properties.minor}"
    return "sm_90a" if arch == "sm_90" else arch, properties.multi_processor_count


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} failed: {(name.value or b'unknown error').decode()}")


def _check_version(major: int) -> None:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    if version.value // 1000 < major:
        raise RuntimeError(
            f"these kernels were compiled with CUDA {major}, and the driver supports only {version.value // 1000}: "
            "install a newer driver, or export them again beside a torch for that CUDA"
        )


@functools.cache
def _context(index: int) -> c_void_p:
    """The one that torch uses."""
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@functools.cache
def _function(path: Path, index: int, shared_bytes: int) -> tuple[c_void_p, Counters]:
    """In the current context, that of GPU `index`. It is never unloaded, which would break a CUDA graph's capture."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), path.read_bytes())
    _call("cuModuleGetFunction", byref(function), module, path.stem.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function, Counters()


def _capture_id(stream: int) -> int:
    """0 unless the stream is being captured into a CUDA graph."""
    status, number = c_int(), c_uint64()
    _call("cuStreamGetCaptureInfo", c_void_p(stream), byref(status), byref(number))
    return status.value and number.value + 1


class CubinLauncher:
    """The launches of one step, whose cubins are in `folder`."""

    def __init__(self, launches: Sequence[Mapping[str, Any]], folder: Path) -> None:
        self._launches, self._folder = launches, folder
        self._loaded: dict[int, list[_CubinLaunch]] = {}
        self._lock = threading.Lock()  # the records are patched in place

    def run(self, device: torch.device, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        # Host arithmetic may raise, and then nothing is launched.
        scalars = [
            [*for_tensors(each["formulas"], numbers), *[tensors[i].item() for i in each["host_tensors"]]]
            for each in self._launches
        ]
        index, addresses = device.index, [x.data_ptr() for x in tensors]
        stream = _raw_stream(index)
        _call("cuCtxPushCurrent_v2", _context(index))  # autograd's threads may have none
        try:
            with self._lock:
                if index not in self._loaded:
                    self._loaded[index] = [_CubinLaunch(each, self._folder, index) for each in self._launches]
                for launch, values in zip(self._loaded[index], scalars, strict=True):
                    launch(addresses, values, stream)
        finally:
            _call("cuCtxPopCurrent_v2", None)


class _CubinLaunch:
    """A kernel takes a record, whose constant fields are exported, and perhaps the number of a tile counter."""

    def __init__(self, facts: Mapping[str, Any], folder: Path, index: int) -> None:
        _check_version(facts["cuda"])
        self._function, counters = _function(folder / f"{facts['kernel']}.cubin", index, facts["shared_bytes"])
        self._counter, self._counters = c_uint(), counters if facts.get("takes_counter") else None
        self._cluster, self._blocks = facts.get("cluster", 0), facts["blocks"]
        self._multiprocessors = describe(torch.device("cuda", index))[1]
        self._config = _Config((facts["blocks"], 1, 1), (facts["threads"], 1, 1), facts["shared_bytes"])
        if torch.cuda.get_device_capability(index) >= (9, 0):  # it sets itself up while the kernel before it finishes
            self._config.attributes = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
            self._config.attribute_count = 1

        data = base64.b64decode(facts["record"])
        self._storage = ctypes.create_string_buffer(len(data) + 64)
        skipped = -ctypes.addressof(self._storage) % 64  # tensor maps lie on 64 bytes
        start = ctypes.addressof(self._storage) + skipped
        self._memory = memoryview(self._storage).cast("B")[skipped : skipped + len(data)]
        self._memory[:] = data
        self._arguments = (c_void_p * 2)(start, ctypes.addressof(self._counter))
        for position, *layout in facts["maps"]:
            _encode(start + position, *layout)
        self._words = self._memory.cast("Q")
        self._pointers = [(position // 8, tensor, offset) for position, tensor, offset in facts["pointers"]]
        self._scalars = [(position, _FIELDS[dtype]) for position, dtype in facts["scalars"]]
        self._floats: Any = self._memory.cast("f")

    def __call__(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        for word, tensor, offset in self._pointers:
            self._words[word] = addresses[tensor] + offset
        for (position, field), value in zip(self._scalars, scalars, strict=True):
            if field == "f":  # unlike `struct`, this overflows to infinity
                self._floats[position // 4] = float(value)
            else:
                whole = bool(value) if field == "?" else int(value) % 256 ** struct.calcsize(field)
                struct.pack_into(field, self._memory, position, whole)
        self._config.stream = stream
        if self._counters is not None:
            self._counter.value = self._counters[stream, stream and _capture_id(stream)]
        if self._cluster:
            free = self._multiprocessors - (_sm_carveout() or 0)
            self._config.grid[0] = min(self._blocks, max(free // self._cluster, 1) * self._cluster)
        _call("cuLaunchKernelEx", byref(self._config), self._function, self._arguments, None)


def _encode(into: int, sizes: list[int], strides: list[int], box: list[int], itemsize: int, tf32: bool) -> None:
    """A tensor map. Its first word is the tensor's address, which each launch sets."""
    rank = len(sizes)
    shape = (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*strides), (c_uint * rank)(*box), (c_uint * rank)(*[1] * rank)
    kind, swizzle = _TFLOAT32 if tf32 else _UINT[itemsize], _SWIZZLE[box[0] * itemsize]
    _call(
        "cuTensorMapEncodeTiled", c_void_p(into), kind, rank, c_void_p(_SOME_ADDRESS), *shape, 0, swizzle, _L2_128B, 0
    )
    if c_uint64.from_address(into).value != _SOME_ADDRESS:
        raise RuntimeError('this driver lays out tensor maps in an unknown way: export with config="portable"')
