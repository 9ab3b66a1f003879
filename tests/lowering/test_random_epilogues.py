"""Random programs against eager float64."""

import pytest
import torch

import evtc
from evtc.backends import interpreter
from tests.random_epilogues import random_epilogue
from tests.support import exact, poisoned


def assert_agrees(program, tensors, tolerance):
    fn = program.function()
    with poisoned():
        results = evtc.Gemm(fn)(*tensors)
    for got, want in zip(results, exact(fn, *tensors), strict=True):
        torch.testing.assert_close(
            got.double(), want, rtol=tolerance, atol=tolerance, msg=lambda text: f"{text}\n{program}\n{program.source}"
        )


@pytest.mark.parametrize("number", range(200))
def test_random_epilogue(number, device):
    """float32 after the product, so that no wrong element can hide in rounding."""
    program = random_epilogue(number)
    assert_agrees(program, program.tensors(device, torch.bfloat16, torch.float32), 1e-4)


@pytest.mark.parametrize("number", range(200, 260))
def test_longer_ones_under_other_limits(number, monkeypatch):
    target = interpreter.InterpreterTarget(1 + number % 4, 1 + number % 3, (4, 8), 16 << number % 5)
    monkeypatch.setattr(interpreter, "TARGET", target)
    program = random_epilogue(number, steps=(6, 10))
    assert_agrees(program, program.tensors("cpu", torch.float64), 1e-9)
