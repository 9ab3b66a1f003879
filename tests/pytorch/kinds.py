"""A small call of each kind beside its meaning in PyTorch, for behaviour that every kind must have."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import evtc
from evtc.epilogues import swiglu
from tests.support import randn

M, N, K = 9, 16, 24


class Kind(NamedTuple):
    """`fused` and `stock` take a function of the accumulator and one tensor, and then the tensors."""

    fused: Callable
    stock: Callable
    shapes: tuple  # or, for integers, a list of values

    def tensors(self, device, dtype=torch.float64):
        return [
            torch.tensor(x, device=device)
            if isinstance(x, list)
            else randn(*x, device=device, dtype=dtype, scale=0.4).requires_grad_()
            for x in self.shapes
        ]


def add(accum, other):
    return accum + other


def bend(accum, other):
    return torch.tanh(accum + other)


def drop(accum, other):
    return F.dropout(torch.tanh(accum + other), 0.5)


def _ragged(fn, a, b, other, offs):
    return fn(torch.cat([a[:4] @ b[0], a[4:] @ b[1]]), other)


KINDS = {
    "gemm": Kind(
        lambda fn, a, b, r: evtc.gemm(a, b, fn, r), lambda fn, a, b, r: fn(a @ b, r), ((M, K), (K, N), (M, N))
    ),
    "joined": Kind(
        lambda fn, x, u, v, r: evtc.linear(x, (u, v), fn, r),
        lambda fn, x, u, v, r: fn(x @ torch.cat([u, v]).mT, r),
        ((M, K), (N // 2, K), (N // 2, K), (M, N)),
    ),
    "mlp": Kind(
        lambda fn, x, u, v, w, r: evtc.mlp(x, (u, v), w, swiglu, then=partial(fn, other=r)),
        lambda fn, x, u, v, w, r: fn(swiglu(x @ torch.cat([u, v]).mT) @ w.mT, r),
        ((M, K), (8, K), (8, K), (N, 8), (M, N)),
    ),
    "lists": Kind(
        lambda fn, a, c, b, r, s: torch.cat(evtc.grouped_gemm([a, c], b, fn, [r, s])),
        lambda fn, a, c, b, r, s: torch.cat([fn(a @ b, r), fn(c @ b, s)]),
        ((M, K), (3, K), (K, N), (M, N), (3, N)),
    ),
    "ragged": Kind(
        lambda fn, a, b, r, offs: evtc.grouped_gemm(a, b, fn, r, offs=offs),
        _ragged,
        ((M, K), (2, K, N), (M, N), [4, M]),
    ),
    "attention": Kind(
        lambda fn, q, k, v, r: evtc.attention(q, k, v, fn, r, scale=1.0),
        lambda fn, q, k, v, r: fn(q @ k.mT, r).softmax(-1) @ v,
        ((1, 2, M, N), (1, 2, 7, N), (1, 2, 7, N), (M, 7)),
    ),
    "loss": Kind(
        lambda fn, x, w, b, target: evtc.linear_cross_entropy(x, w, target, linear_bias=b),
        lambda fn, x, w, b, target: F.cross_entropy(F.linear(x, w, b), target),
        ((M, K), (N, K), (N,), list(range(M))),
    ),
}


def wanting(tensors):
    return [x for x in tensors if x.requires_grad]


def results(call, tensors, g=None):
    """The result and the gradients, under one seed."""
    torch.manual_seed(0)
    y = call(*tensors)
    g = torch.arange(1, 1 + y.numel(), device=y.device).sin().view(y.shape).to(y.dtype) if g is None else g
    return [y.detach(), *torch.autograd.grad(y, wanting(tensors), g)]
