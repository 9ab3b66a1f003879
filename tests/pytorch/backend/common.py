import copy
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from evtc.pytorch.backend import backend

FORCE = {"backend": backend, "options": {"evtc.force": True}}


class QuickInductor(torch._TorchCompileInductorWrapper):
    """It traces and partitions the graph, but writes no C++, which takes seconds."""

    def __init__(self, mode, options):
        super().__init__(mode, options, None)

    def __call__(self, module, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


class Block(nn.Module):
    """A transformer's, with five products."""

    def __init__(self, width=12, hidden=20):
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        batch, length, width = x.shape
        qkv = self.qkv(x.view(-1, width)).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        h = x + self.out(attended.transpose(1, 2).reshape(x.size()))
        n = self.norm(h)
        up = self.up(n.flatten(0, 1)).view(n.size()[:-1] + (-1,))  # noqa: RUF005
        return h + self.down(F.silu(self.gate(n)) * up).view(h.size())


class Around(nn.Module):
    """A function of two linear layers and a tensor."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(12, 20), nn.Linear(20, 12)

    def forward(self, x):
        return self.function(self.first, self.second, x)


def mlp(first, second, x):
    return second(F.gelu(first(x))) + x


def rows(*shape, device="cpu"):
    return torch.randn(*shape or (3, 5), 12, device=device, requires_grad=True)


def counts(reports):
    """The products that were fused, and those that were left, in all graphs."""
    found = [[*map(int, re.match(r"fused (\d+) of (\d+)", report).groups())] for report in reports()]
    return sum(fused for fused, _ in found), sum(total - fused for fused, total in found)


def step(model, call, *args):
    """The results, the arguments and buffers as they end up, and every gradient."""
    args = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
    results = [x for x in tree_leaves(call(*args)) if torch.is_tensor(x)]
    outputs = [x for x in results if x.requires_grad]
    leaves = [x for x in (*tree_leaves(args), *model.parameters()) if torch.is_tensor(x) and x.requires_grad]
    # The same values in every dtype: a bias's gradient sums them, and so is mostly their rounding.
    given = [torch.arange(x.numel(), device=x.device).sin().bfloat16().view(x.shape).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, leaves, given, materialize_grads=True) if outputs else ()
    return results, [*filter(torch.is_tensor, tree_leaves(args)), *model.buffers(), *gradients]


def assert_like_eager(model, *args, compiled=None, tolerance=2e-5, **options):
    """Against the model in float64. Results also have eager's dtypes and strides."""
    exact, stock = copy.deepcopy(model).double(), copy.deepcopy(model)
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    compiled = torch.compile(model, **FORCE, **options) if compiled is None else compiled
    got, want = step(model, compiled, *args), step(exact, exact, *wide)
    for x, y in zip(got[0], step(stock, stock, *args)[0], strict=True):
        assert (x.dtype, x.shape, x.requires_grad) == (y.dtype, y.shape, y.requires_grad)
        assert all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), y.stride(), strict=True))
    got, want = ([x.detach().double() for x in tree_leaves(each)] for each in (got, want))
    scale = max(y.norm() for y in want)  # a gradient that is 0, as that of the keys' bias is, has only its noise
    for position, (x, y) in enumerate(zip(got, want, strict=True)):
        assert (x - y).norm() <= tolerance * (y.norm() + 1e-3 * scale), position
