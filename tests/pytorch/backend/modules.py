"""Seeded random modules: products among views, updates in place, changes of mode, and ops that evtc does not have."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12


def zeroed(x, y, m):
    x = x * 2
    x[..., :3] = 0
    return x


def through_a_view(x, y, m):
    x = m(x)
    before = x * 3
    x[:, 1:].mul_(0.5)
    return x + before


def added_in_place(x, y, m):
    x = m(x)
    x += y
    return F.relu(x, True)


def seen_by_two(x, y, m):
    x = m(x)
    rows = x.transpose(0, 1)
    x.mul_(0.5)
    return rows.transpose(0, 1) + x


def counted(x, y, m):
    before = m(x) + m.count
    m.count.add_(0.25)
    return before + m.count


def without_gradient(x, y, m):
    with torch.no_grad():
        gate = m(y).sigmoid()
    return x * gate


def heads(x, y, m):
    q = m(x).view(*x.shape[:2], 3, -1).transpose(1, 2)
    q = q * 0.5 + torch.cat((-q[..., 2:], q[..., :2]), -1)
    return q.transpose(1, 2).reshape(x.shape)


def gated(x, y, m):
    a, b = m(x).chunk(2, -1)
    return torch.cat([F.silu(a) * b, b], -1)


# Each takes two earlier values and a linear layer, and gives a value of the same shape.
PRODUCTS = [
    lambda x, y, m: m(x),
    lambda x, y, m: m(x) + y,
    lambda x, y, m: x @ m.weight.T + y @ m.weight,
    lambda x, y, m: torch.addmm(m.bias, x.reshape(-1, WIDTH), m.weight).view(x.shape),
    lambda x, y, m: m(x.transpose(0, 1)).tanh().transpose(0, 1),
    lambda x, y, m: (x @ y.mT).softmax(-1) @ y,
    lambda x, y, m: m(F.rms_norm(x, (WIDTH,), m.bias)),
    lambda x, y, m: m(x.mean(1, keepdim=True)).expand_as(y),
    *(through_a_view, added_in_place, seen_by_two, counted, without_gradient, heads, gated),
]
OTHERS = [
    lambda x, y, m: F.gelu(x),
    lambda x, y, m: x * y.sigmoid(),
    lambda x, y, m: F.layer_norm(x, (WIDTH,), m.bias),
    lambda x, y, m: x / x.shape[1] + y.detach(),
    lambda x, y, m: torch.where(y > 0.1, x, 0.5 * y),
    lambda x, y, m: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    lambda x, y, m: x.view_as(y),
    lambda x, y, m: x.cumsum(1) / 3,
    lambda x, y, m: x.sort(-1).values + y,
    lambda x, y, m: x - y.max(-1, keepdim=True).values,
    lambda x, y, m: (x + y).tanh_(),
    zeroed,
]


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("count", torch.randn(WIDTH))


class RandomModule(nn.Module):
    def __init__(self, seed, length=9):
        super().__init__()
        rng = random.Random(seed)
        self.layers = nn.ModuleList(Layer().requires_grad_(rng.random() < 0.8) for _ in range(length))
        self.steps = [
            (rng.choice(PRODUCTS if i % 2 == 0 else OTHERS), i - rng.choice([0, 0, 0, min(i, 1)]), rng.randint(0, i))
            for i in range(length)
        ]
        self.results = [length, *rng.sample(range(1, length), 2)]

    def forward(self, x):
        values = [x]
        for (function, first, second), layer in zip(self.steps, self.layers):  # noqa: B905
            values.append(function(values[first], values[second], layer))
        return [values[i] for i in self.results]
