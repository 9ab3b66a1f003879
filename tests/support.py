"""Random operands, and the oracle: the user's own function, run by eager PyTorch in float64."""

import contextlib
import cProfile

import torch

import evtc
from evtc.tools.bench.oracle import FEW, FP8, FP8_ACCUMULATION, assert_accurate, eager, exact, randn

__all__ = [
    "FEW",
    "FP8",
    "FP8_ACCUMULATION",
    "assert_accurate",
    "calls_made",
    "check",
    "eager",
    "exact",
    "operands",
    "poisoned",
    "randn",
    "said",
]


def operands(m, n, k, device, dtype=torch.bfloat16, *, batch=(), layout="rc"):
    """`a (*batch, m, k)` and `b (k, n)`, whose product has unit variance. Each is row- or column-major by `layout`."""

    def matrix(batch, rows, cols, order, scale):
        if order == "r":
            return randn(*batch, rows, cols, device=device, dtype=dtype, scale=scale)
        return randn(*batch, cols, rows, device=device, dtype=dtype, scale=scale).mT

    return matrix(batch, m, k, layout[0], 1.0), matrix((), k, n, layout[1], max(k, 1) ** -0.5)


@contextlib.contextmanager
def poisoned():
    """Within, `torch.empty` and its kin give NaN, or an integer's maximum, so an unwritten element shows."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public setter imports all of Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def said(pattern):
    """Matches an error's reason or advice. The indented line that it quotes may be the one that holds the pattern."""
    return rf"(?m)^(?! ).*(?:{pattern})"


def calls_made(function, /, *args):
    """How many functions, Python's or C's, run in `function(*args)`: its work, however busy the machine."""
    profile = cProfile.Profile()
    profile.runcall(function, *args)
    return sum(entry.callcount for entry in profile.getstats())


def check(fn, a, b, /, *args, via=None, **kwargs):
    """Run `evtc.gemm(a, b, fn, ...)`, or the plan `via(a, b, ...)`; hold it to the promise; and return its result."""
    with torch.no_grad():
        want, baseline = exact(fn, a, b, *args, **kwargs), eager(fn, a, b, *args, **kwargs)
    with poisoned():
        got = evtc.gemm(a, b, fn, *args, **kwargs) if via is None else via(a, b, *args, **kwargs)
    floor = FP8_ACCUMULATION if a.dtype in FP8 and a.is_cuda else 0.0
    assert_accurate(got, want, baseline, floor=floor, flips=1e-4 + 100 * floor if a.is_floating_point() else 0.0)
    return got
