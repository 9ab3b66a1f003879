"""The work of every call: patch pointers and scalars into each kernel's record, and launch. It never synchronises."""

import ctypes
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evtc.backends.cuda.kernel import Generated
from evtc.ir.node import Node
from evtc.ir.numbers import evaluator
from evtc.ir.stage import Buffer, Program
from evtc.private import current_device, raw_stream, sm_carveout
from evtc.runtime import driver
from evtc.runtime.memory import Allocator, allocator
from evtc.runtime.nvrtc import Kernel

Places = Mapping[Buffer, tuple[int, int]]  # a buffer's tensor, by position, and its offset there in bytes

_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}
_WORKSPACE_ALIGNMENT = 256


class Launcher:
    def __init__(self, program: Program, built: Sequence[tuple[Generated, Kernel]]) -> None:
        self.built = built
        self.places = {buffer: (position, 0) for position, buffer in enumerate(program.buffers)}
        self.workspace_bytes = 0
        for buffer in program.temporaries:
            self.places[buffer] = len(program.buffers), self.workspace_bytes
            self.workspace_bytes += (
                math.ceil(buffer.span * buffer.dtype.itemsize / _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
            )
        self._on_device = next((i for i, buffer in enumerate(program.buffers) if not buffer.on_host), 0)
        self._loaded: dict[int, tuple[Any, int, list[_Launch], Allocator]] = {}
        self._lock = threading.Lock()  # the records are patched in place

    def run(self, tensors: Sequence[torch.Tensor], numbers: Mapping[str, Any]) -> None:
        if not self.built:
            return
        device = tensors[self._on_device].get_device()
        api, context, launches, empty = self._loaded.get(device) or self._load(device)
        if self.workspace_bytes:
            tensors = [*tensors, empty((self.workspace_bytes,), (1,), torch.uint8)]
        stream = raw_stream(device)
        current = int(api.cuCtxGetCurrent()[1])  # perhaps another GPU's, or none, as on autograd's threads
        if current != context:
            # A thread with none keeps its own device's, as after any op of PyTorch's: cuBLAS would warn without.
            current = context if not current and current_device() == device else current
            driver.checked(api.cuCtxSetCurrent(context), "use the GPU")
        try:
            with self._lock:
                # Host arithmetic may raise, and then nothing is launched.
                for launch in launches:
                    if launch.has_scalars:
                        launch.set_scalars(tensors, numbers)
                for launch in launches:
                    launch.start(tensors, stream)
        finally:
            if current != context:
                api.cuCtxSetCurrent(current)

    def _load(self, device: int) -> "tuple[Any, int, list[_Launch], Allocator]":
        api, context = driver.api(), driver.primary_context(device)
        overlap = torch.cuda.get_device_capability(device) >= (9, 0)
        driver.checked(api.cuCtxPushCurrent(context), "use the GPU")
        try:
            launches = [
                _Launch(generated, kernel, number, self.places, device, overlap)
                for generated, kernel in self.built
                for number in range(len(generated.launches))
            ]
        finally:
            api.cuCtxPopCurrent()
        return self._loaded.setdefault(device, (api, int(context), launches, allocator(torch.device("cuda", device))))


class _Launch:
    """One of a kernel's launches, on one device."""

    def __init__(
        self, generated: Generated, kernel: Kernel, number: int, places: Places, device: int, overlap: bool
    ) -> None:
        (record, blocks), api = generated.launches[number], driver.api()
        self._name, self._api = kernel.name, api
        self._function, counters = driver.load(kernel, device, generated.shared_bytes)
        self._config = driver.launch_config(blocks, generated.threads, generated.shared_bytes, overlap)
        self._stream: int | None = None
        self._counters = counters if generated.takes_counter(record, blocks) else None
        self._cluster, self._blocks, self._device = generated.cluster, blocks, device
        self._carveout: int | None = None

        self._storage = ctypes.create_string_buffer(record.size + 64)
        skipped = -ctypes.addressof(self._storage) % 64  # tensor maps lie on 64 bytes
        start = ctypes.addressof(self._storage) + skipped
        memory: Any = memoryview(self._storage).cast("B")[skipped : skipped + record.size]
        memory[:] = record.packed()
        self._counter = ctypes.c_uint()
        self._arguments = (ctypes.c_void_p * 2)(start, ctypes.addressof(self._counter))
        self._arguments_at = ctypes.addressof(self._arguments)

        self._words = memory.cast("Q")
        for each in record.maps:
            driver.encode(each, start + each.at.position)
        pointers = [*record.pointers, *(each.at for each in record.maps)]
        self._pointers = [(p.position // 8, places[p.buffer][0], places[p.buffer][1] + p.offset) for p in pointers]

        scalars = sorted(record.scalars, key=lambda scalar: isinstance(scalar.source, Buffer))
        self.has_scalars = bool(scalars)
        self._evaluate = evaluator([scalar.source for scalar in scalars if isinstance(scalar.source, Node)])
        self._on_host = [places[scalar.source][0] for scalar in scalars if isinstance(scalar.source, Buffer)]
        self._slots = [_slot(memory, scalar.position, scalar.dtype) for scalar in scalars]

    def set_scalars(self, tensors: Sequence[torch.Tensor], numbers: Mapping[str, Any]) -> None:
        values = self._evaluate(numbers)
        for position in self._on_host:
            values.append(tensors[position].item())
        for (view, index, convert), value in zip(self._slots, values, strict=True):
            view[index] = convert(value)

    def start(self, tensors: Sequence[torch.Tensor], stream: int) -> None:
        api, words = self._api, self._words
        for index, position, offset in self._pointers:
            words[index] = tensors[position].data_ptr() + offset
        # The default stream cannot be captured, so it keeps its counter.
        if self._counters is not None and (stream or stream != self._stream):
            self._counter.value = self._counters[stream, stream and driver.capture_id(stream)]
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        if self._cluster and sm_carveout() != self._carveout:
            self._leave_free(sm_carveout())
        result = api.cuLaunchKernelEx(self._config, self._function, self._arguments_at, 0)
        if result[0]:
            driver.checked(result, f"launch {self._name}")

    def _leave_free(self, carveout: int | None) -> None:
        free = torch.cuda.get_device_properties(self._device).multi_processor_count - (carveout or 0)
        self._config.gridDimX = min(self._blocks, max(free // self._cluster, 1) * self._cluster)
        self._carveout = carveout


def _slot(memory: Any, position: int, dtype: torch.dtype) -> tuple[Any, int, Any]:
    """A view of the record, an index into it, and what turns a Python number into that field's value."""
    size = dtype.itemsize
    if dtype.is_floating_point:
        return memory.cast("f"), position // size, float
    modulus = 256**size
    return memory.cast(_UNSIGNED[size]), position // size, bool if dtype == torch.bool else lambda n: int(n) % modulus
