"""Long runs: memory stays flat, and every run gives the same bits."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import evtc
from evtc.api import planner
from evtc.runtime import driver
from evtc.tools.bench.functions import quantised_swiglu
from tests.api.test_scaled import blocks
from tests.gradients import leaves_like
from tests.operators.attention.common import biased, qkv
from tests.support import operands, poisoned, randn

pytestmark = pytest.mark.slow


def memory():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "objects": sys.getallocatedblocks(),
        "resident": resident,
        "tensors": torch.cuda.memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "kernels": len(driver._functions),
    }


def scaled_sums(accum, bias, rate):
    y = F.relu(accum + bias) * rate
    return y, y.float().sum(0)


def test_calls_over_changing_shapes_hold_memory_flat(device, monkeypatch):
    """100,000 calls on a GPU, of 400 shapes. The plan forgets early, so that it is full after the first fifth."""
    shapes, repeats = (400, 250) if device == "cuda" else (150, 3)
    monkeypatch.setattr(planner, "_CALLS", 8)
    plan = evtc.Gemm(scaled_sums, config={"tile_m": 128, "tile_n": 128, "cluster": 1, "splits": 1})
    (a, b), bias = operands(256 + shapes, 64, 32, device), randn(64, device=device)

    def run(sizes):
        for m in sizes:
            rows = a[: 256 + m]
            for step in range(repeats):
                plan(rows, b, bias, 1 / (m + step + 1))

    run(range(0, shapes, 5))
    before = memory()
    run(m for m in range(shapes) if m % 5)
    grown = {name: size - before[name] for name, size in memory().items()}
    # One plan that is kept is hundreds of objects. The allocator may take one more segment, of 2 MiB.
    allowed = {"objects": 2000, "resident": 2**23, "tensors": 0, "reserved": 2**21, "kernels": 2}
    assert all(grown[name] <= allowed[name] for name in grown), grown


def elementwise(accum, bias, full):
    return F.gelu(accum + bias) + full


def normalised(accum, bias, full):
    return F.layer_norm(accum + full, bias.shape, bias)


def reductions(accum, bias, full):
    y = (accum + bias + full).float()
    return y.sum(0), y.logsumexp(1), y.square().sum(), y.var(1)


FAMILIES = {
    "ping-pong": (elementwise, {"kernel": "hopper", "tile_m": 128, "tile_n": 128, "pingpong": True, "cluster": 2}),
    "cooperative": (elementwise, {"kernel": "hopper", "tile_m": 128, "tile_n": 256, "pingpong": False, "cluster": 2}),
    "swapped": (elementwise, {"kernel": "hopper", "tile_m": 128, "tile_n": 160, "pingpong": True, "swap": True}),
    "portable": (elementwise, {"kernel": "portable"}),
    "split-K": (elementwise, {"tile_m": 64, "tile_n": 128, "splits": 3}),
    "stream": (normalised, None),
    "reductions": (reductions, None),
    "portable-reductions": (reductions, {"kernel": "portable"}),
}


@pytest.fixture
def assert_repeats(device, request):
    """Outputs start as NaN, or an element that one run skipped would still hold the last run's value."""

    def check(call):
        with poisoned():
            first = tree_leaves(call())
            differing = torch.zeros((), dtype=torch.int64, device=device)
            for _ in range(request.config.getoption("--runs") if device == "cuda" else 1):
                for got, want in zip(tree_leaves(call()), first, strict=True):
                    differing += (got.reshape(-1).view(torch.uint8) != want.reshape(-1).view(torch.uint8)).any()
        assert all(each.isfinite().all() for each in first)
        assert differing == 0

    return check


@pytest.mark.parametrize("family", FAMILIES)
def test_a_thousand_runs_give_the_same_bits(device, family, assert_repeats):
    fn, config = FAMILIES[family]
    if device == "cuda" and "pingpong" in (config or ()) and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    m, n, k = (2504, 2440, 328) if device == "cuda" else (72, 40, 328)
    plan = evtc.Gemm(fn, config=config)
    args = *operands(m, n, k, device), randn(n, device=device), randn(m, n, device=device)
    assert_repeats(lambda: plan(*args))


def test_a_thousand_runs_of_narrowed_tiles_give_the_same_bits(device, assert_repeats):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    m, n, k = (530, 12008, 328) if device == "cuda" else (72, 40, 328)
    plan = evtc.Gemm(elementwise, config=FAMILIES["swapped"][1] | {"splits": 1})
    args = *operands(m, n, k, device, layout="rc"), randn(n, device=device), randn(m, n, device=device)
    assert_repeats(lambda: plan(*args))


@pytest.mark.parametrize("rows", [1, 128])
def test_a_thousand_block_scaled_runs_give_the_same_bits(device, rows, assert_repeats):
    m, n, k = (4500, 2304, 528) if device == "cuda" else (72, 256, 272)
    x, weight = blocks(m, k, rows=1, device=device), blocks(n, k, rows=rows, device=device)
    assert_repeats(lambda: [each.float() for each in evtc.linear(x, weight, quantised_swiglu)])


@pytest.mark.parametrize("form", ["lists", "ragged rows", "ragged K"])
def test_a_thousand_grouped_runs_give_the_same_bits(device, form, assert_repeats):
    counts, n, k = ([700, 0, 1301, 3, 500], 1224, 328) if device == "cuda" else ([7, 0, 13], 24, 16)
    a, b = randn(sum(counts), k, device=device), randn(len(counts), k, n, device=device, scale=k**-0.5)
    other, offs = randn(sum(counts), n, device=device), torch.tensor(counts, device=device).cumsum(0)
    calls = {
        "lists": lambda: evtc.grouped_gemm(list(a.split(counts)), list(b), F.gelu),
        "ragged rows": lambda: evtc.grouped_gemm(a, b, F.gelu, offs=offs),
        "ragged K": lambda: evtc.grouped_gemm(a.T, other, F.gelu, offs=offs),
    }
    assert_repeats(calls[form])


def gathered(table, index, weights, other, offs):
    return evtc.grouped_gemm(table[index], weights, offs=offs), evtc.grouped_gemm(table[index].T, other, offs=offs)


def test_a_thousand_gathering_runs_give_the_same_bits(device, assert_repeats):
    counts, n, k = ([700, 0, 1301, 3, 500] * 8, 760, 328) if device == "cuda" else ([7, 0, 13], 24, 16)
    table, index = randn(61, k, device=device), torch.randint(61, (sum(counts),), device=device)
    weights, other = randn(len(counts), k, n, device=device), randn(sum(counts), n, device=device)
    plan, offs = evtc.fuse(gathered), torch.tensor(counts, device=device).cumsum(0)
    assert_repeats(lambda: plan(table, index, weights, other, offs))


@pytest.mark.parametrize("config", [None, "portable"])
def test_a_thousand_steps_of_attention_give_the_same_bits(device, config, assert_repeats):
    length, heads = (520, 32) if device == "cuda" else (40, 2)
    inputs = leaves_like([*qkv(device, length, length, counts=(heads, 2, 2)), randn(length, length, device=device)])
    plan, g = evtc.Attention(biased, config=config), torch.randn_like(inputs[0])

    def step():
        out = plan(*inputs, is_causal=True)
        return out.detach(), torch.autograd.grad(out, inputs, g)

    assert_repeats(step)
