"""New tensors for a kernel to write."""

from collections.abc import Callable, Sequence

import torch

from evtc import private

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]  # of a shape, strides and a dtype


def allocator(device: torch.device) -> Allocator:
    """Inductor's way to make a tensor takes a third of the time, but knows no other GPU and fills nothing with NaN."""

    def anywhere(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return anywhere
    quick, index, current, fills = private.empty_cuda, device.index, private.current_device, private.is_deterministic

    def on_gpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return (quick if index == current() and not fills() else anywhere)(shape, strides, dtype)

    return on_gpu
