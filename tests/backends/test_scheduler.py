"""Hopper's tile scheduler: whoever else is on the card, each tile is computed once, with the same bits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.runtime import counters
from evtc.tools.bench.sharing import holding
from tests.operators.attention.common import qkv
from tests.support import check, operands, poisoned, randn


def test_launches_that_may_run_at_once_never_share_a_counter(monkeypatch):
    monkeypatch.setattr(counters, "_COUNTERS", 4)
    own = counters.Counters()
    keys = [(0, 0), (77, 0), (77, 5), (0, 0), (77, 6), (2, 0), (77, 5)]
    assert [own[key] for key in keys] == [1, 2, 3, 1, 0, 0, 3]


def split(accum):
    return F.gelu(accum[:, :1000]), accum[:, 1000:] * 2


def dense(fn=F.gelu, k=328, **config):
    a, b = operands(9000, 4104, k, "cuda")
    plan = evtc.Gemm(fn, config=config or None)
    check(fn, a, b, via=plan)
    return lambda: torch.cat(plan(a, b), 1) if fn is split else plan(a, b)


def ragged():
    a, b = randn(20000, 136, device="cuda"), randn(40, 136, 1224, device="cuda")
    offs = torch.randint(20000, (40,), device="cuda").sort().values
    return lambda: evtc.grouped_gemm(a, b, F.gelu, offs=offs)


def lists():
    a, b = [randn(m, 136, device="cuda") for m in (9000, 1, 7000)], list(randn(3, 136, 1224, device="cuda"))
    return lambda: torch.cat(evtc.grouped_gemm(a, b, F.gelu))


def attention():
    q, k, v = qkv("cuda", 1100, 1100, counts=(64, 64, 64))
    return lambda: evtc.attention(q, k, v, torch.tanh, is_causal=True)


CALLS = {
    "dense": dense,
    "one step": lambda: dense(k=24, tile_m=64, tile_n=64),
    "segments": lambda: dense(split, tile_m=128, tile_n=128, cluster=1),
    "ragged": ragged,
    "lists": lists,
    "attention": attention,
}


@contextlib.contextmanager
def carveout(multiprocessors):
    torch._C._set_sm_carveout_experimental(multiprocessors)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CALLS)
def test_the_same_bits_on_a_shared_card_on_several_streams_and_in_graphs(name, monkeypatch):
    make, streams = CALLS[name], [torch.cuda.Stream() for _ in range(3)]
    with poisoned():
        call = make()
        with monkeypatch.context() as patch, torch.cuda.stream(streams[0]):
            torch.cuda.synchronize()
            patch.setattr(counters, "_COUNTERS", 0)
            patch.setattr(counters, "_PER_THREAD", streams[0].cuda_stream)
            want = call()  # in the fixed order
            torch.cuda.synchronize()
        results = [call(), call()]
        for context in (holding(5), carveout(31), carveout(1000)):
            with context:
                results += [call(), call()]
        torch.cuda.synchronize()

        graphs = [torch.cuda.CUDAGraph() for _ in streams]
        for graph in graphs:  # all are captured on one stream
            with torch.cuda.graph(graph):
                results += [call(), call()]
        with carveout(90):  # so that they have room to overlap
            for _ in range(5):
                for stream, graph in zip(streams, graphs, strict=True):
                    with torch.cuda.stream(stream):
                        graph.replay()
                        results.append(call())
    torch.cuda.synchronize()
    assert [i for i, got in enumerate(results) if not torch.equal(got, want)] == []


@pytest.mark.cuda
def test_a_carveout_leaves_its_multiprocessors_free():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    a, b = operands(9000, 4104, 328, "cuda")
    launcher = evtc.Gemm(F.gelu).compile(a, b).request.describe().compiled.build([a, b]).schedule.steps[0].program
    out, blocks = a.new_empty(9000, 4104), []
    for free in (None, 9, None):
        with carveout(free):
            launcher.run([a, b, out], {})
        blocks += [launch._config.gridDimX for launch in launcher._launcher._loaded[a.get_device()][2]]
    assert blocks[0] - 10 <= blocks[1] <= blocks[0] - 9 and blocks[2] == blocks[0]
