"""Functions that stock CUTLASS can express, with examples of their calls."""

import torch
import torch.nn.functional as F

from examples.adam import adam
from tests.support import operands, randn


def adam_call(m, n, k, device):
    moments = randn(m, n, device=device, dtype=torch.float32), torch.rand(m, n, device=device)
    return (*operands(m, n, k, device), 0.9, 0.999, 1e-8, *moments)


def every_node(accum, bias, scale, gain, mask, residual, other, cap):
    y = F.gelu(accum * scale[..., None] + bias).masked_fill(mask, 0.0) * gain
    z = cap * torch.tanh(y / cap) + residual - other.mT.abs().clamp(max=1)
    return y, z.mean(-2), accum.amax(-1), z


def every_node_call(m, n, k, device, batch=3):
    def floats(*shape, dtype=torch.float32):
        return randn(*shape, device=device, dtype=dtype)

    vectors = floats(n, dtype=torch.bfloat16), floats(batch, m), floats()
    matrices = floats(m, n, dtype=torch.bool), floats(batch, m, n, dtype=torch.bfloat16), floats(n, m, dtype=torch.half)
    return (*operands(m, n, k, device, batch=(batch,)), *vectors, *matrices, 3.0)


def bias_silu(accum, bias):
    return F.silu(accum + bias)


def bias_silu_call(m, n, k, device):
    return (*operands(m, n, k, device, layout="rr"), randn(n, device=device))


CASES = {"adam": (adam, adam_call), "every_node": (every_node, every_node_call), "tree": (bias_silu, bias_silu_call)}
