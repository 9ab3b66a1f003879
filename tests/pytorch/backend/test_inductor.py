"""Through Inductor itself, on graphs that leave it little C++ to compile."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import evtc
from evtc.compiler.target import Interpreted
from evtc.pytorch.backend import backend
from tests.pytorch.backend.common import FORCE, Around, Block, assert_like_eager, counts, mlp, rows, step

pytestmark = pytest.mark.timeout(400)


def test_a_checkpointed_block_of_any_size(device, reports):
    model = Around(lambda first, second, x: checkpoint(first, x, use_reentrant=False))
    model.first = Block()
    compiled = torch.compile(model.to(device), dynamic=True, fullgraph=True, **FORCE)
    for shape in (3, 5), (2, 9):
        assert_like_eager(model, rows(*shape, device=device), compiled=compiled)
    assert set(reports()) == {"fused 5 of 5 products, in 2 regions"}


@pytest.mark.parametrize("fused_in_training", [False, True])
def test_a_reentrant_checkpoint_has_one_mask_though_only_one_forward_is_fused(
    fused_in_training, device, reports, monkeypatch
):
    monkeypatch.setattr(
        "evtc.pytorch.backend._draft", lambda *args: set() if any(args[2]) == fused_in_training else None
    )
    model = Around(lambda first, second, x: nn.functional.dropout(first(x), 0.5)).to(device)
    y = checkpoint(torch.compile(model, **FORCE), rows(9, 31, device=device), use_reentrant=True)
    y.sum().backward()
    torch.testing.assert_close(model.first.bias.grad, (y != 0).sum((0, 1)) * 2.0)
    assert counts(reports) == (1, 1)


def test_pytorchs_caches_serve_only_the_same_program(device):
    model, hits = Around(None).to(device), []
    for scale in torch.rand(2).tolist() * 2:  # the same graph, but for a literal inside the call
        torch._dynamo.reset()
        model.function = lambda first, second, x, scale=scale: second((first(x) * scale).tanh())
        before = counters["aot_autograd"]["autograd_cache_hit"]
        assert_like_eager(model, rows(device=device))
        hits.append(counters["aot_autograd"]["autograd_cache_hit"] - before)
    assert hits[2:] == [1, 1]


def test_a_graph_can_be_retained(device):
    model, x = Around(mlp).to(device), rows(device=device)
    y = torch.compile(model, **FORCE)(x).sum()
    with torch._functorch.config.patch(donated_buffer=False):
        first, second = (torch.autograd.grad(y, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close([first, second], [torch.autograd.grad(model(x).sum(), x)] * 2)


def test_the_backward_frees_what_was_saved_as_it_goes(monkeypatch):
    """So its peak is that of an eager call, which has no op between it and its buffers."""
    monkeypatch.setattr(Interpreted, "run", lambda *args: None)  # its own temporaries would count

    def peak(call):
        call(x).backward(x)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            call(x).backward(x)
        events = sorted((e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events())
        return torch.tensor([change for _, change in events]).cumsum(0).max()

    model = nn.Sequential(nn.Linear(12, 200), nn.GELU(), nn.Linear(200, 200), nn.GELU(), nn.Linear(200, 12))
    x = torch.randn(1000, 12)
    assert 800_000 < peak(torch.compile(model, **FORCE)) <= 1.05 * peak(evtc.fuse(model))


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_large_block_is_taken_on_hopper(mode, reports):
    model = Block(256, 4096).cuda().bfloat16()
    x = torch.randn(64, 256, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    compiled = torch.compile(model, backend=backend, mode=mode)
    for _ in range(3):  # a CUDA graph is warmed up, recorded, and then replayed
        step(model, compiled, x)
    assert_like_eager(model, x, compiled=compiled, tolerance=3e-2)
    assert (counts(reports)[0] >= 4) == (torch.cuda.get_device_capability() == (9, 0)), reports()


def test_a_copy_of_an_input_that_is_then_overwritten(reports):
    class Remembering(Around):
        def forward(self, x):
            result = self.second(torch.nn.functional.gelu(self.first(x) + self.memory.clone()))
            self.memory.zero_()
            return result

    model = Remembering(None)
    model.register_buffer("memory", torch.randn(3, 5, 20))
    assert_like_eager(model, rows())
    assert "an input that is changed in place" in reports()[0]
