"""A prime stands for the number of a group's rows. No size or number of a user's may be taken for it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from evtc.ir.shapes import ROWS
from evtc.lowering import problem, reductions, segments
from tests import random_epilogues
from tests.api.grouped.common import by_rows, ends, ragged_operands
from tests.lowering.test_random_epilogues import assert_agrees

HUGE = ROWS, 2 * ROWS
AS_NUMBERS = [
    "y * n + (len(y) == n) + (evtc.rows(y) < n)",
    "y + len(y) // n + len(y) % n + n % (len(y) + 1)",
    "y * (len(y) - n) + min(len(y), n) + max(len(y), n)",
    "y ** (len(y) // n)",
    "y.clamp(max=n).triu(1 - n) + y.tril(n)",
    "F.cross_entropy(y, y.argmax(1), ignore_index=n, reduction='none')",
]
# Eager raises for each of these, or it depends on the number of rows, or it makes a tensor of that size.
AS_SIZES = [
    *("y[n:]", "y[:-n]", "y[n - 1]", "y[-n]", "y[::n]", "y[: len(y) % n]", "y[:, : len(y) // n + 1]"),
    *("y.view(n, -1)", "y.expand(n, 6)", "y.unflatten(0, (n, 1))", "y.reshape(len(y) * len(y) // n, 6)"),
    *("y.narrow(0, 0, n)", "y.split([n])[0]", "y.roll(n, 0)", "y.repeat(len(y) // n, 1)"),
    *("y.repeat_interleave(1, 0, output_size=n)", "F.pad(y, (0, 0, n, -n))", "y.mean(0).expand(n, 6) + y"),
    *("F.layer_norm(y, (n, 6))", "F.rms_norm(y, (n, 6))", "F.group_norm(y[None], n)"),
    *("y + torch.ones(n, 1)", "y.T @ torch.ones(n, 2)", "y * torch.ones(n).sum()", "y + torch.arange(n + 1)[-6:]"),
    *("y if len(y) == n else -y", "y if y.shape == (n, 6) else -y", "y * (1, 2)[len(y) // n]"),
]


def sources(expression, n):
    """With `n` as an argument, and as a literal."""
    return [f"def fn(y, given):\n    n = {value}\n    return {expression}" for value in ("given", n)]


@pytest.mark.parametrize("n", HUGE)
@pytest.mark.parametrize("expression", AS_NUMBERS)
def test_as_a_number_it_means_what_it_does_in_eager(expression, n):
    a, b, offs = ragged_operands((5, 2, 3), 6, 8, "cpu", torch.float64)
    for source in sources(expression, n):
        exec(source, scope := {"F": F, "evtc": evtc})
        assert_close(evtc.grouped_gemm(a, b, source, n, offs=offs), by_rows(scope["fn"], a, b, offs, [n], "a"))


@pytest.mark.parametrize("n", HUGE)
@pytest.mark.parametrize("expression", AS_SIZES)
def test_as_a_size_it_is_refused(expression, n):
    a, b, offs = ragged_operands((5, 2, 3), 6, 8, "cpu", torch.float64)
    for source in sources(expression, n):
        with pytest.raises(evtc.EpilogueError) as caught:
            evtc.grouped_gemm(a, b, source, n, offs=offs)
        assert caught.value.origin.line == 3


@pytest.mark.parametrize("n", HUGE)
@pytest.mark.parametrize(
    "shapes",
    [
        *([("n", 8), (2, 8, 6), ()], [(4, "n"), (2, "n", 6), ()], [(4, 8), (2, 8, "n"), ()]),
        *([("n", 8), (8, 6), ()], [(4, "n"), ("n", 6), ()], [(4, 8), (8, "n"), ()]),
        *([(4, 8), b, t] for b in [(2, 8, 6), (8, 6)] for t in [("n",), (4, "n")]),
    ],
    ids=str,
)
def test_a_tensor_of_that_size_is_refused(shapes, n):
    a, b, t = (torch.empty([n if size == "n" else size for size in shape], device="meta") for shape in shapes)
    plan = evtc.GroupedGemm(lambda y, t: y + t.sum(), arch="sm_90a")
    with pytest.raises(evtc.EvtcError, match=r"must be under|must each have under|cuts across"):
        plan.compile(a, b, t, offs=ends([1, 3], "meta"))


@pytest.mark.parametrize("number", range(30))
def test_a_dense_call_may_have_that_size(number, monkeypatch):
    """It only steers lowering's choices there. A small prime takes its place, so that the call can be run."""
    for module in (problem, reductions, segments):
        monkeypatch.setattr(module, "ROWS", (random_epilogues.ROWS, 3, 2)[number % 3])
    program = random_epilogues.random_epilogue(number, ragged=number % 3 == 0)
    assert_agrees(program, program.tensors("cpu", torch.float64), 1e-9)
