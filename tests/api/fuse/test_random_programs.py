"""Random functions of several products against eager float64, in values and gradients. None may be refused."""

import pytest
import torch

import evtc
from tests.api.fuse.programs import random_program
from tests.gradients import gradients_of, leaves_like
from tests.support import poisoned


def assert_agrees(program, device, dtype, **options):
    """Rewrites move roundings, and a program may make one draw's luck large. test_accuracy.py has the tight bounds."""
    tensors, weights = program.tensors(device, dtype), []
    baseline = gradients_of(program.calling(program.eager(dtype)), leaves_like(tensors), weights)
    want = gradients_of(program.calling(program.eager(torch.float64)), leaves_like(tensors, torch.float64), weights)
    with poisoned():
        got = gradients_of(program.calling(evtc.fuse(program.source(dtype), **options)), leaves_like(tensors), weights)
    for kind, *results in zip(("output", "gradient"), got, want, baseline, strict=True):
        for i, (ours, exact, eagers) in enumerate(zip(*results, strict=True)):
            assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype), f"{kind} {i} of\n{program.text}"
            error, eager_error = ((x - exact).norm().item() for x in (ours.detach(), eagers.detach()))
            ulps = {torch.float64: 1e5, torch.float32: 32}.get(dtype, 0.5 if exact.numel() > 8 else 4)
            floor = ulps * torch.finfo(dtype).eps * max(exact.norm().item(), 1)
            assert error <= 2 * eager_error + floor, f"{kind} {i}: {error:.3g}, eager {eager_error:.3g}\n{program.text}"


@pytest.mark.parametrize("seed", range(30))
def test_in_float64(seed):
    assert_agrees(random_program(seed, widths=(24, 12, 10)), "cpu", torch.float64, recompute=seed % 5 == 4)


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_in_bfloat16(seed):
    assert_agrees(random_program(seed), "cpu", torch.bfloat16, recompute=seed % 5 == 4, precise=seed % 7 == 6)


@pytest.mark.parametrize("seed", range(2000, 2012))
def test_short_ones(seed, device):
    dtype = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)[seed % 4]
    assert_agrees(random_program(seed, (0, 1)), device, dtype)
