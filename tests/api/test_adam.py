"""Adam's update as an epilogue, in each way that it can be written and called."""

import enum
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import evtc
from evtc.compiler.cuda import _HARMLESS
from tests.support import assert_accurate, check, exact, operands, poisoned


@evtc.epilogue
def adam(accum, beta1, beta2, eps, exp_avg, exp_avg2):
    D = beta1 * exp_avg + (1 - beta1) * accum
    E = beta2 * exp_avg2 + (1 - beta2) * accum * accum
    return D, E, D / (torch.sqrt(E) + eps)


@pytest.fixture
def state(device):
    a, b = operands(4096, 128, 72, device)
    return a, b, torch.randn(4096, 128, device=device), torch.rand(4096, 128, device=device)


def assert_float32_accurate(got, want):
    assert [x.dtype for x in got] == [torch.float32] * 3
    assert_accurate(got, want, floor=1e-6)


def test_traced_and_then_in_place(state):
    a, b, m, v = state
    want = exact(adam, a, b, 0.9, 0.999, 1e-8, m, v)
    examples = {"accum": evtc.TensorSpec((4096, 128), torch.float32), "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
    traced = evtc.trace(adam, {**examples, "exp_avg": m, "exp_avg2": v})
    with poisoned():
        D, E, step = evtc.Gemm(traced)(a, b, 0.9, 0.999, 1e-8, m, v)
    assert_float32_accurate((D, E, step), want)

    step.fill_(torch.nan)
    evtc.gemm(a, b, adam, 0.9, 0.999, 1e-8, m, v, out=(m, v, step))
    assert_float32_accurate((m, v, step), want)


@pytest.mark.odd
def test_one_store_leaves_shared_memory_to_the_pipeline(device):
    config = {"kernel": "hopper", "tile_m": 128, "tile_n": 128, "pingpong": True}
    a, b = operands(*((2501, 2436, 328) if device == "cuda" else (131, 132, 328)), device)
    m, v = torch.randn(len(a), b.shape[1], device=device), torch.rand(len(a), b.shape[1], device=device)
    args = a, b, 0.9, 0.999, 1e-8, m, v
    (kernel,) = evtc.Gemm(adam, config=config, arch="sm_90a").compile(*args).kernels
    assert (kernel.source.count("TmaStore<"), kernel.source.count("DirectStore<")) == (2, 1)
    assert kernel.spill_bytes <= _HARMLESS  # this tile takes every register, and NVRTC 13.2 spills three words
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")

    plan, want = evtc.Gemm(adam, config=config), exact(adam, *args)
    with poisoned():
        assert_float32_accurate(plan(*args), want)
    step = torch.full_like(m, torch.nan)
    plan(*args, out=(m, v, step))
    assert_float32_accurate((m, v, step), want)


def test_new_numbers_take_effect(state):
    a, b, m, v = state
    for beta1, beta2, eps in [(0.9, 0.999, 1e-8), (0.5, 0.25, 1.0)]:
        check(adam, a, b, beta1, beta2, eps, m, v)
    check(adam, a, b, exp_avg2=v, exp_avg=m, eps=0.1, beta2=0.75, beta1=0.125)


def test_as_written_for_cutlasss_tracer(state):
    def adam(accum, one, beta1, beta2, eps, exp_avg, exp_avg2):
        D = beta1 * exp_avg + (one - beta1) * accum
        E = beta2 * exp_avg2 + (one - beta2) * accum * accum
        F = D / (E**0.5 + eps)
        return D, E, F

    a, b, m, v = state
    one, DataType = torch.tensor(1.0), enum.Enum("DataType", ["f32"])
    accum = SimpleNamespace(element=DataType.f32, shape=(4096, 128), layout_tag="RowMajor")
    examples = {"accum": accum, "one": one, "beta1": 0.9, "beta2": 0.75, "eps": 1e-8, "exp_avg": m, "exp_avg2": v}
    traced = evtc.trace(adam, {**examples, "D": m, "E": v, "F": m})
    with poisoned():
        got = evtc.Gemm(traced)(a, b, one, 0.9, 0.75, 1e-8, m, v)
    assert_float32_accurate(got, exact(adam, a, b, one, 0.9, 0.75, 1e-8, m, v))


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "adam.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "registers, 0 bytes spilled" in printed
    assert ("times as fast" in printed) == torch.cuda.is_available()
