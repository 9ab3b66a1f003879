"""Which regions are taken on Hopper. The CPU stands in for it, and nothing is run."""

import pytest
import torch
import torch.nn.functional as F

from evtc import EvtcError
from evtc.compiler import cuda
from evtc.compiler.options import Options
from evtc.pytorch import backend, gain
from evtc.runtime.cache import Kernel
from evtc.runtime.launch import Launcher
from tests.pytorch.backend.common import FORCE, QuickInductor, counts

TRACED = QuickInductor.__call__


@pytest.fixture
def kernels(monkeypatch, quick):
    """The names of those that would be compiled."""
    names = []

    def compile_all(sources, arch):
        names.extend(name for name, _ in sources)
        return {}

    monkeypatch.setattr(gain, "is_tuned", lambda device: True)
    monkeypatch.setattr(Options, "machine", lambda *args, **kwargs: ("sm_90a", 132))
    monkeypatch.setattr(backend, "compile_all", compile_all)
    monkeypatch.setattr(QuickInductor, "__call__", lambda *args: lambda *inputs: inputs[:1])
    return names


def swiglu(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def judge(function, rows=16384, hidden=3072, dtype=torch.bfloat16, requires_grad=True):
    shapes = (rows, 1024), (hidden, 1024), (hidden, 1024), (1024, hidden)
    tensors = [torch.empty(shape, dtype=dtype, requires_grad=requires_grad) for shape in shapes]
    torch.compile(function, backend=backend.backend, dynamic=False)(*tensors)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_large_mlp_is_taken(requires_grad, kernels, reports):
    judge(swiglu, requires_grad=requires_grad)
    assert reports() == ["fused 3 of 3 products, in 1 region"]
    assert any("backward_hopper" in name for name in kernels) == requires_grad


def test_the_kernels_that_are_compiled_ahead_are_those_that_a_step_runs(kernels, monkeypatch):
    def compile_kernels(sources, arch):
        wanted.extend(name for name, _ in sources)
        return [Kernel(*source, b"", 0, 0) for source in sources]

    wanted, shapes = [], [(4096, 1024), (512, 1024), (512, 1024), (1024, 512)]
    monkeypatch.setattr(cuda, "compile_kernels", compile_kernels)
    monkeypatch.setattr(Launcher, "run", lambda *args: None)
    monkeypatch.setattr(QuickInductor, "__call__", TRACED)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    torch.compile(swiglu, **FORCE)(*tensors).backward(tensors[0].detach())
    assert len(kernels) >= 3 and set(wanted) == set(kernels)


def test_a_kernel_that_does_not_compile_leaves_the_graph_to_inductor(kernels, monkeypatch, caplog):
    def inductor(self, module, inputs):
        graphs.append(str(module.graph))
        return lambda *inputs: inputs[:1]

    graphs = []
    monkeypatch.setattr(QuickInductor, "__call__", inductor)
    monkeypatch.setattr(backend, "compile_all", lambda sources, arch: dict.fromkeys(sources, EvtcError("no headers")))
    judge(swiglu)
    assert ["evtc.call" in graph for graph in graphs] == [True, False] and "no headers" in caplog.text
    caplog.clear()


@pytest.mark.parametrize(
    ("function", "sizes", "reason"),
    [
        (swiglu, {"rows": 1, "requires_grad": False}, "would gain too little"),
        (swiglu, {"rows": 64}, "would gain too little"),
        (lambda x, w, *_: F.linear(x, w, w[:, 0]), {"requires_grad": False}, "would gain too little"),
        (swiglu, {"dtype": torch.float32}, "it is in torch.float32"),
        (swiglu, {"hidden": 3071}, "no multiple of 8"),
        (lambda x, *_: (x.view(16, -1, 64) @ x.view(16, 64, -1)).softmax(-1), {"rows": 256}, "it is batched"),
    ],
)
def test_what_is_left_compiles_no_kernel(function, sizes, reason, kernels, reports):
    judge(function, **sizes)
    fused, left = counts(reports)
    assert not fused and reports()[0].count(reason) == left > 0 and not kernels


@pytest.mark.parametrize(("dtype", "is_taken"), [(torch.bfloat16, True), (torch.float16, False)], ids=str)
def test_a_loss_is_taken_unless_it_needs_a_fourth_gemm(dtype, is_taken, kernels, reports):
    target = torch.zeros(8192, dtype=torch.int64)
    judge(lambda x, head, *_: F.cross_entropy(F.linear(x, head).float(), target), 8192, 8000, dtype)
    assert counts(reports) == (is_taken, not is_taken)
    assert any("exponentials" in name for name in kernels) == is_taken


def attend(queries=2048, keys=2048, batch=8, width=64, dtype=torch.bool, heads=1):
    lengths = queries, keys, keys
    tensors = [torch.empty(batch, 16, n, width, dtype=torch.bfloat16, requires_grad=True) for n in lengths]
    mask = torch.empty(batch, heads, queries, keys, dtype=dtype)
    torch.compile(lambda *args: F.scaled_dot_product_attention(*args), backend=backend.backend)(*tensors, mask)


@pytest.mark.parametrize("sizes", [{}, {"dtype": torch.bfloat16, "width": 128}])
def test_a_large_masked_attention_is_taken_and_compiled_ahead(sizes, kernels, reports):
    attend(**sizes)
    assert "1 attention taken" in reports()[0] and sum("sdpa" in name for name in kernels) >= 2


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"queries": 1, "batch": 64}, "too few queries"),
        ({"queries": 512, "batch": 1}, "too few queries"),
        ({"keys": 128, "batch": 256}, "too few queries or keys"),
        ({"queries": 512, "keys": 512}, "would gain too little"),
        ({"width": 20}, "no multiple of 8"),
        ({"dtype": torch.bfloat16}, "additive"),
        ({"dtype": torch.bfloat16, "width": 128, "heads": 16}, "additive"),
    ],
)
def test_an_attention_that_is_left(sizes, reason, kernels, reports):
    attend(**sizes)
    assert reason in reports()[0] and not kernels
