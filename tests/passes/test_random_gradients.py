"""The gradients of random programs against eager float64."""

import pytest
import torch

import evtc
from tests.gradients import gradients_of, leaves_like
from tests.random_epilogues import random_epilogue
from tests.support import eager, poisoned

LINES_ON_A_GPU = 11  # a longer program's backward takes too long to compile


def is_long(program):
    return program.source.count("\n") > LINES_ON_A_GPU


def assert_agrees(number, device, dtype, tolerance, steps=(2, 7)):
    program = random_epilogue(number, steps)
    if device == "cuda" and is_long(program):
        pytest.skip("takes too long to compile")
    fn, tensors, weights = program.function(), program.tensors(device, dtype), []
    with poisoned():
        plan = evtc.Gemm(fn, recompute=number % 4 == 3)
        got = gradients_of(plan, leaves_like(tensors), weights)
    want = gradients_of(lambda *inputs: eager(fn, *inputs), leaves_like(tensors, torch.float64), weights)
    for ours, theirs in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        limit = tolerance * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(
            ours.double(), theirs, rtol=0, atol=limit, msg=lambda text: f"{text}\n{program}\n{program.source}"
        )


@pytest.mark.parametrize("number", range(60))
def test_in_float32(number, device):
    assert_agrees(number, device, torch.float32, 2e-4)


def test_most_of_those_run_on_a_gpu():
    assert sum(not is_long(random_epilogue(number)) for number in range(60)) > 40


@pytest.mark.parametrize("number", range(60, 260))
def test_in_float64(number):
    assert_agrees(number, "cpu", torch.float64, 1e-9, (2, 7) if number < 200 else (6, 10))
