"""Under autocast, the ops inside a function give the dtypes that they give in eager PyTorch."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode

import evtc
from evtc.frontend import TensorSpec, parse
from tests import op_cases
from tests.support import assert_accurate, exact, operands, randn

ALIASES = op_cases.cases("""
    x.arccos(); x.arcsin(); x.clone().exp_(); x.sum(1, dtype=torch.bfloat16); x.softmax(1, dtype=torch.float16)
    x.prod(); x.sum(); F.prelu(x, w); torch.exp(x, out=torch.empty_like(x)); F.pad(x, (1, 1)); x.norm(2, 1)
""")


@contextlib.contextmanager
def autocast_on(kind):
    """As `torch.autocast`, which turns itself off for CUDA where there is no GPU."""
    before = torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, True)
    torch.set_autocast_dtype(kind, torch.bfloat16)
    try:
        yield
    finally:
        torch.set_autocast_enabled(kind, False)
        torch.set_autocast_dtype(kind, before)


@pytest.mark.parametrize("others", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_op_gives_eagers_dtype(kind, others):
    real = kind == "cpu" or torch.cuda.is_available()
    cases = op_cases.POINTWISE + op_cases.STRUCTURAL + op_cases.RANDOM + ALIASES
    cases.remove("x.heaviside(y)")  # real tensors must have one dtype, though fake ones need not
    cases = [case for case in cases if "complex(" not in case]  # whose parts cannot be bfloat16
    wrong, compared = [], 0
    with contextlib.nullcontext() if real else FakeTensorMode():
        x = torch.zeros(7, 12, dtype=torch.bfloat16, device=kind)
        y, w = (torch.ones(shape, dtype=others, device=kind) for shape in ((7, 12), (12,)))
        args = y, 0.75, w, torch.zeros(7, dtype=torch.int64, device=kind)
        for case in cases:
            fn = op_cases.plain(case, "x, y, s, w, t")
            with autocast_on(kind):
                try:
                    want = fn(x, *args).dtype
                except (RuntimeError, AssertionError):  # mixed dtypes that eager refuses, or it needs a real GPU
                    continue
                got = parse(fn, TensorSpec(x.shape, x.dtype), kind, args, {}).graph.outputs[0].dtype
            compared += 1
            if got != want:
                wrong.append(f"{case}: {got}, not {want}")
    assert not wrong
    assert compared > 0.75 * len(cases)


def test_a_call_is_planned_anew_when_autocast_is_turned_on(device):
    def fn(accum, other):
        return accum.exp(), accum.prod(1), torch.nn.functional.mse_loss(accum, other)

    a, b = operands(67, 3, 24, device)
    other = randn(67, 3, device=device)
    for enabled in (False, True, False):
        with torch.autocast(device, torch.bfloat16, enabled):
            got, baseline = evtc.gemm(a, b, fn, other), fn(a @ b, other)
        assert got[1].dtype == (torch.float32 if enabled else torch.bfloat16)
        assert_accurate(got, exact(fn, a, b, other), baseline)
