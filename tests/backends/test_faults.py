"""Indices out of range and integers divided by zero: the CPU raises, and a kernel stops."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import evtc
from tests.op_cases import function, plain
from tests.support import operands, poisoned

ROWS, COLS = 37, 19
# Each has a value that `t`, one int for each row, must not hold.
FAULTS = [
    ("x * F.one_hot(t, 19)", 19),
    ("x * F.one_hot(t, 19)", -1),
    ("x.gather(1, t[:, None])", -1),
    ("(x > 0).long().gather(1, t[:, None])", 19),
    ("x.log_softmax(1).gather(1, t[:, None])", 19),
    ("x.take_along_dim(t[:, None], 1)", 19),
    ("x[torch.arange(37, device=x.device), t]", -20),
    ("F.cross_entropy(x, t)", -1),
    ("F.nll_loss(x, t, reduction='none')", 19),
    ("x * torch.bernoulli(t[:, None] / 19)", 20),
    ("x + 7 // t[:, None]", 0),
    ("x + 7 % t[:, None]", 0),
    ("(x > 0).long().fmod(t[:, None]).sum(1)", 0),
    ("evtc.cols(x).div(t[:, None], rounding_mode='trunc') > 2", 0),
    ("x * (99 // (evtc.cols(x) - 18 - t[:, None])).amax(1, keepdim=True).gt(0)", 0),
]


def inputs(device, value=None):
    a, b = operands(ROWS, COLS, 16, device, torch.float32)
    t = torch.randint(1, COLS, (ROWS,), device=device)
    if value is not None:
        t[-1] = value
    return a, b, t


@pytest.mark.parametrize(("case", "value"), FAULTS)
def test_the_cpu_raises(case, value):
    a, b, t = inputs("cpu")
    evtc.gemm(a, b, function([case], "x, t"), t)
    t[-1] = value
    with pytest.raises(evtc.EvtcError, match=r"(?s)(out of range|between 0 and 1|divided by zero).*in case") as caught:
        evtc.gemm(a, b, function([case], "x, t"), t)
    assert isinstance(caught.value, IndexError) and isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(("case", "value"), FAULTS[::3])
def test_the_kernels_check_and_keep_their_mmas_pipelined(case, value):
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((ROWS, 64), (COLS, 64)))
    t = torch.empty(ROWS, dtype=torch.int64, device="meta")
    kernels = evtc.Gemm(function([case], "x, t"), arch="sm_90a").compile(a, b.T, t).kernels
    assert any("Assert<" in kernel.source for kernel in kernels)
    assert not any("serialized" in kernel.log or kernel.spill_bytes for kernel in kernels)


def test_padding_is_no_fault(device):
    """A tile's padding loads zeros, and its columns run on past the last."""
    cases = ["x + 7 // t[:, None]", "x + 99 % (19 - evtc.cols(x))", "x.gather(1, t[:, None] - 1)"]
    a, b, t = inputs(device)
    with poisoned():
        got = evtc.gemm(a, b, function(cases, "x, t"), t)
    assert_close(got, tuple(plain(case, "x, t")(a @ b, t) for case in cases), rtol=1e-5, atol=1e-5)


@pytest.mark.cuda
def test_a_quotient_that_is_not_selected_is_no_fault():
    case = "torch.where(t[:, None] != 0, (x > 0).long() * 50 // t[:, None] + 1, -1)"
    a, b, t = inputs("cuda", 0)
    assert_close(evtc.gemm(a, b, function([case], "x, t"), t)[0], plain(case, "x, t")(a @ b, t))


def stop(number):
    case, value = FAULTS[number]
    a, b, t = inputs("cuda")
    fn = function([case], "x, t")
    for _ in range(2):
        evtc.gemm(a.bfloat16(), b.bfloat16(), fn, t)
        torch.cuda.synchronize()
        print("finished", flush=True)
        t[-1] = value


@pytest.mark.cuda
@pytest.mark.parametrize("number", [0, len(FAULTS) - 1])
def test_the_gpu_stops(number):
    command = [sys.executable, "-c", f"from tests.backends.test_faults import stop; stop({number})"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert done.stdout.count("finished") == 1 and done.returncode and "CUDA" in done.stderr, done.stderr


def test_a_number_is_checked_on_each_call(device):
    a, b, t = inputs(device)
    plan = evtc.Gemm(lambda x, t, n: x + (t.to(torch.uint8) % n)[:, None])
    assert_close(plan(a, b, t, 3), a @ b + (t % 3)[:, None], rtol=1e-5, atol=1e-5)
    for zero in (0, 256):
        with pytest.raises(evtc.EvtcError, match="divided by zero"):
            plan(a, b, t, zero)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.parametrize("case", ["x[torch.arange(37), t]", "x.take_along_dim(t[:, None], 1)"])
def test_a_mask_is_not_taken_for_indices(case, dtype):
    a, b, t = inputs("cpu")
    with pytest.raises(evtc.EpilogueError, match=r"torch\.where"):
        evtc.gemm(a, b, function([case], "x, t"), (t > 5).to(dtype))
