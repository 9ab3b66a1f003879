"""A property: whatever the sizes, strides, offsets, dtypes and broadcasts, the result is eager's.

Each seed is a test of its own, so that the compiles spread over xdist's workers.
"""

import random

import pytest
import torch

import evtc
from tests.support import FP8, check, randn

SIZES = [1, 2, 7, 8, 16, 33, 64, 65, 127, 136, 200, 257]
DTYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.int8, *FP8]
GUARD = 77  # every byte around a tensor: finite and far from 0 in every dtype


def scale_and_shift(accum, scale, shift):
    return accum * scale + shift


def laid_out(rng, values, may_expand=True):
    """A view with `values`' shape and a random order of dimensions, padding, step and offset; and its bytes."""
    order = list(reversed(range(values.dim())))
    if rng.random() < 0.4:
        rng.shuffle(order)
    tidy = rng.random() < 0.5  # padded so that TMA can take it
    strides, reach = [0] * values.dim(), 1 if tidy else rng.choice([1, 1, 2])
    for dim in order:
        strides[dim] = reach
        reach *= values.shape[dim]
        reach += -reach % 16 if tidy else rng.choice([0, 1, 5])
    offset = rng.choice([0, 16] if tidy else [0, 1, 3])
    last = offset + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    memory = torch.full(((last + 1) * values.element_size(),), GUARD, dtype=torch.uint8, device=values.device)
    view = memory.view(values.dtype).as_strided(values.shape, strides, offset).copy_(values)
    if may_expand and values.dim() and rng.random() < 0.15:
        view = view.narrow(rng.randrange(values.dim()), 0, 1).expand(values.shape)
    return view, memory


def broadcastable(rng, shape):
    return [size if rng.random() < 0.6 else 1 for size in shape[rng.choice([0, rng.randint(0, len(shape))]) :]]


@pytest.mark.odd
@pytest.mark.parametrize("example", range(40))
def test_any_layout_gives_eagers_result(device, example):
    rng = random.Random(example)
    m, n, k = (rng.choice(SIZES) for _ in range(3))
    batch, dtype = rng.choice([(), (), (3,), (2, 3)]), rng.choice(DTYPES)

    def tensor(shape, dtype):
        return laid_out(rng, randn(*shape, device=device, dtype=dtype))[0]

    a, b = tensor((*broadcastable(rng, batch), m, k), dtype), tensor((*broadcastable(rng, batch), k, n), dtype)
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    args = [tensor(broadcastable(rng, shape), rng.choice([torch.bfloat16, torch.float32])) for _ in range(2)]
    if rng.random() < 0.5:
        check(scale_and_shift, a, b, *args)
        return

    result = evtc.gemm(a.to("meta"), b.to("meta"), scale_and_shift, *(arg.to("meta") for arg in args))
    out, memory = laid_out(rng, torch.full_like(result, torch.nan, device=device), may_expand=False)
    before = memory.clone()
    check(scale_and_shift, a, b, *args, via=lambda a, b, *args: evtc.gemm(a, b, scale_and_shift, *args, out=out))
    untouched = before.view(out.dtype).as_strided(out.shape, out.stride(), out.storage_offset())
    untouched.copy_(out)
    assert torch.equal(memory, before), "memory around `out` was written to"
