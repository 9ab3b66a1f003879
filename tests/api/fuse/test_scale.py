"""Compiling is linear in the number of products. Work is counted in calls, so that a busy machine changes nothing."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler import cuda
from evtc.runtime.nvrtc import Kernel
from tests.api.fuse.programs import WIDE
from tests.support import calls_made


def deep(x, gain, weights):
    total = x
    for i, w in enumerate(weights):
        x = x @ w if i % 10 else x + F.silu(F.linear(F.rms_norm(x, x.shape[-1:], gain), w))
        total = total + x
    return total


def wide(x, gain, weights):
    normed = F.rms_norm(x, x.shape[-1:], gain)
    return sum(x[i : i + 8] @ w for i, w in enumerate(weights[::2])), [normed @ w for w in weights[1::2]]


def work(fn, count):
    x, gain, *weights = (
        torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
        for shape in [(256, WIDE), (WIDE,), *[(WIDE, WIDE)] * count]
    )
    return calls_made(evtc.fuse(fn).compile, x, gain, weights)


@pytest.mark.parametrize("fn", [deep, wide])
def test_forward_and_backward_are_linear(fn):
    work(fn, 2)  # the first call imports, and reads the source
    assert work(fn, 200) < 12 * work(fn, 20)


def layers(x, weights):
    for gain, up, down in weights:
        x = x + F.silu(F.linear(F.rms_norm(x, x.shape[-1:], gain), up)) @ down
    return x


def test_like_layers_share_their_kernels(monkeypatch):
    def kernels(count):
        meta = partial(torch.empty, dtype=torch.bfloat16, device="meta", requires_grad=True)
        weights = [(meta(WIDE), meta(512, WIDE), meta(512, WIDE)) for _ in range(count)]
        compiled = evtc.fuse(layers, arch="sm_90a").compile(meta(256, WIDE), weights)
        return {kernel.source for kernel in (*compiled.kernels, *compiled.backward_kernels)}

    monkeypatch.setattr(cuda, "compile_kernels", lambda sources, arch: [Kernel(*each, b"", 0, 0) for each in sources])
    assert kernels(7) == kernels(4)
