"""PyTorch's default device is for the user's own tensors. No call of evtc's depends on it."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._device import _device_constructors

import evtc
from tests.support import operands, randn

ROOT = Path(evtc.__file__).parent


def test_every_tensor_that_evtc_makes_is_given_a_device():
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    calls = [
        (f"{file.relative_to(ROOT)}:{node.lineno}", {keyword.arg for keyword in node.keywords})
        for file in ROOT.rglob("*.py")
        if ROOT / "tools" / "bench" not in file.parents
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in factories
    ]
    assert len(calls) > 10
    assert [place for place, keywords in calls if "device" not in keywords] == []


def test_compiling_under_the_meta_device():
    with torch.device("meta"):
        a, b = torch.empty(37, 16).bfloat16(), torch.empty(16, 24).bfloat16()
        (inside,) = evtc.Gemm(lambda z: z / 2, arch="sm_90a").compile(a, b).kernels
    (outside,) = evtc.Gemm(lambda z: z / 2, arch="sm_90a").compile(a, b).kernels
    assert inside.cubin and inside.source == outside.source


def steps(device):
    """Each kind of call, with a plan of its own, so that its first call parses and builds."""
    x, w = randn(40, 16, device=device).requires_grad_(), randn(24, 16, device=device).requires_grad_()
    q, stack = randn(1, 2, 40, 64, device=device).requires_grad_(), randn(2, 16, 24, device=device)
    target, offs = torch.arange(40, device=device) % 24, torch.tensor([16, 40], dtype=torch.int32, device=device)
    return {
        "linear": lambda: (evtc.Linear(lambda z: F.dropout(z / 2 + 1.5, 0.5).softmax(-1))(x, w), x),
        "mlp": lambda: (evtc.mlp(x, w, w.T, lambda z: F.gelu(z) / 3), x),
        "loss": lambda: (evtc.linear_cross_entropy(x, w, target, softcap=30.0), x),
        "ragged": lambda: (evtc.GroupedGemm(lambda z: z / 3)(x, stack, offs=offs), x),
        "attention": lambda: (evtc.Attention(lambda s: s / 3)(q, q, q), q),
    }


@pytest.mark.parametrize("kind", ["linear", "mlp", "loss", "ragged", "attention"])
def test_a_first_call_under_the_meta_device(kind):
    def run():
        torch.manual_seed(0)
        y, x = step()
        return y, torch.autograd.grad(y.square().sum(), x)

    step = steps("cpu")[kind]
    with torch.device("meta"):
        got = run()
    assert_close(got, run(), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_first_call_under_the_cuda_device_does_not_synchronise():
    a, b = operands(37, 24, 16, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.device("cuda"):
            got = evtc.Gemm(lambda z: z / 2)(a, b)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(got, a @ b / 2, rtol=0.02, atol=0.02)
