"""Compiled and exported calls are held to evtc's eager ones, which the other tests hold to PyTorch's."""

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.support import randn


def leaf(*shape, device, dtype=torch.bfloat16):
    return randn(*shape, device=device, dtype=dtype, scale=0.5).requires_grad_()


def compiled(fn, backend="aot_eager", **options):
    """`fn` with no graph break allowed, and the counter of its compiles."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(fn, backend=counter, fullgraph=True, **options), counter


def step(fn, args, parameters=()):
    """The result, and the gradient of everything that requires one."""
    torch.manual_seed(0)
    result = fn(*args)
    outputs = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.requires_grad]
    leaves = [x for x in (*tree_leaves(args), *parameters) if torch.is_tensor(x) and x.requires_grad]
    given = [torch.arange(x.numel(), device=x.device).sin().view(x.shape).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, leaves, given, allow_unused=True) if outputs else ()
    return result, gradients


def assert_same(traced, fn, *args, parameters=()):
    parameters = list(parameters)
    (got, got_gradients), (want, gradients) = step(traced, args, parameters), step(fn, args, parameters)
    assert type(got) is type(want)
    assert_close(got, want)
    assert_close(got_gradients, gradients)
