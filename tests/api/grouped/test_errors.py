import pytest
import torch

import evtc
from evtc import EpilogueError, OperandError, grouped_gemm, per_group
from tests.support import said

A, B = torch.ones(9, 4), torch.ones(3, 4, 6)
OFFS = torch.tensor([2, 2, 8])
X, W, SUMS = torch.ones(5, 4), torch.ones(4, 6), torch.ones(3, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grouped_gemm([X, X, X], [W, W]), "`b` has none for group 2"),
        (lambda: grouped_gemm([X], [W, W]), "`a` has none for group 1"),
        (lambda: grouped_gemm(X, [W, W], [None]), "`fn` has none for group 1"),
        (lambda: grouped_gemm(X, [W, W], torch.add, [1.0]), "argument 1 has none for group 1"),
        (lambda: grouped_gemm(X, [W, W], out=[None]), "`out` has none for group 1"),
        (lambda: grouped_gemm([X, X], [W, W.T]), "in group 1, `a` .* cannot be multiplied"),
        (lambda: grouped_gemm([X, X.half()], [W, W.half()]), "in group 1, `a` is torch.float16"),
        (lambda: grouped_gemm([X, X.to("meta")], [W, W.to("meta")]), "in group 1, `a` is .* on meta"),
        (lambda: grouped_gemm([X, None], [W, W]), "in group 1, `a` must be a tensor"),
        (lambda: grouped_gemm([X, X], [W, B]), "in group 1, .* must be a matrix"),
        (lambda: grouped_gemm(X, [W, W], out=[None, torch.ones(5, 7)]), r"`out\[1\]` is \(5, 7\)"),
        (lambda: grouped_gemm(X, [W, W.clone().requires_grad_()], out=[X @ W, None]), r"`b\[1\]` requires a gradient"),
        (lambda: grouped_gemm(X, [W, W], out=[X @ W] * 2), r"`out\[1\]` overlaps `out\[0\]`"),
        (
            lambda: grouped_gemm(X, [W] * 12, out=[*map(torch.clone, [X @ W] * 10), *[X @ W] * 2]),
            r"`out\[11\]` overlaps",
        ),
        (lambda: grouped_gemm(X, W), "there is no `offs`"),
        (lambda: grouped_gemm([A], [B], offs=OFFS), "not with lists"),
        (lambda: grouped_gemm(A, B, offs=[2, 2, 8]), "`offs` must be a tensor"),
        (lambda: grouped_gemm(A, B, offs=OFFS.float()), "`offs` is torch.float32"),
        (lambda: grouped_gemm(A, B, offs=OFFS[:2]), "`b` has 3 groups, but `offs` has 2"),
        (lambda: grouped_gemm(A, B, offs=OFFS.to("meta")), "`offs` is on meta"),
        (lambda: grouped_gemm(A, B.mT, offs=OFFS), "cannot be multiplied"),
        (lambda: grouped_gemm(A[None], B, offs=OFFS), r"`a` is \(1, 9, 4\)"),
        (lambda: grouped_gemm(A, B, offs=torch.tensor([5, 3, 9])), "group 1 end at 3, before its start, 5"),
        (lambda: grouped_gemm(A, B, offs=torch.tensor([-1, 3, 9])), "group 0 end at -1"),
        (lambda: grouped_gemm(A, B, offs=torch.tensor([5, 6, 10])), "group 2 end at 10, past the 9"),
        (lambda: grouped_gemm(A, W, offs=OFFS), "group 2 end at 8, past the 4"),
        (lambda: grouped_gemm(A, W, offs=torch.zeros(2**15 + 1, dtype=torch.int32)), "at most 32768 groups"),
        (
            lambda: grouped_gemm(A, B, torch.add, per_group(torch.ones(2, 6)), offs=OFFS),
            "has 2 groups, but `offs` has 3",
        ),
        (lambda: grouped_gemm(A, B, lambda accum, offs=1: accum, offs=OFFS), "`offs=` is ambiguous"),
        (lambda: grouped_gemm(A, B, lambda x, y: x.sum(0) + y.sum(0), SUMS, offs=OFFS, out=SUMS), "alike"),
        (lambda: evtc.gemm(X, W, torch.add, per_group(W)), "is for a grouped_gemm with `offs`"),
        (lambda: per_group([W, W]), "this is a list"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(OperandError, match=message):
        call()


def test_a_functions_error_names_its_group():
    with pytest.raises(EpilogueError, match=r"in group 1, the shapes \(5, 6\) and \(7,\) do not broadcast"):
        grouped_gemm(X, [W, W], torch.add, [torch.ones(6), torch.ones(7)])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda accum: accum[1:], "cuts across the rows"),
        (lambda accum: accum[:2], "cuts across the rows"),
        (lambda accum: accum[-1], "cuts across the rows"),
        (lambda accum: accum.flip(0), "cuts across the rows"),
        (lambda accum: accum.flatten(), "cuts across the rows"),
        (lambda accum: accum if len(accum.flatten()) > 99 else -accum, "cuts across the rows"),
        (lambda accum: accum.view(6, -1), "cuts across the rows"),
        (lambda accum: torch.cat([accum, accum]), "cuts across the rows"),
        (lambda accum: evtc.rows(accum) + evtc.rows(accum).T, "cuts across the rows"),
        (lambda accum: accum[:, : len(accum)].sum(1), "cuts across the rows"),
        (lambda accum: accum[:, -len(accum) :], "cuts across the rows"),
        (lambda accum: accum[: 2 * len(accum) - 5], "cuts across the rows"),
        (lambda accum: accum.split(len(accum), 1)[0], "cuts across the rows"),
        (lambda accum: accum.roll(len(accum), 1), "cuts across the rows"),
        (lambda accum: accum[:, : len(accum) % 2], "cuts across the rows"),
        (lambda accum: accum * accum[:, : len(accum)].shape[1], "cuts across the rows"),
        (lambda accum: accum * torch.ones(min(len(accum), 4)).sum(), "cuts across the rows"),
        (lambda accum: accum * torch.ones(max(len(accum), 4)).sum(), "cuts across the rows"),
        (lambda accum: accum * 2 ** len(accum), "known only on the device"),
        (lambda accum: accum * (len(accum) - 3) ** (len(accum) - 4), "known only on the device"),
        (lambda accum: accum if accum.shape[0] > 4 else -accum, "known only on the device"),
        (lambda accum: accum * sum(1 for _ in range(accum.shape[0])), "known only on the device"),
        (lambda accum: accum * (accum.shape[0] << 2), "known only on the device"),
        (lambda accum: accum * torch.ones(9)[:, None], r"\(rows, 6\) and \(9, 1\) do not broadcast"),
    ],
)
def test_what_a_ragged_group_cannot_do_is_refused_at_its_line(fn, message):
    with pytest.raises(EpilogueError, match=said(message)) as caught:
        grouped_gemm(A, B, fn, offs=OFFS)
    assert "lambda accum" in str(caught.value)


def test_a_warm_call_still_checks_offs():
    offs = OFFS.clone()
    grouped_gemm(A, B, offs=offs)
    offs[1] = 1
    with pytest.raises(OperandError, match="group 1"):
        grouped_gemm(A, B, offs=offs)


def test_offs_changed_before_the_backward_is_noticed():
    offs = OFFS.clone()
    y = grouped_gemm(A.clone().requires_grad_(), B, offs=offs)
    offs[1] = 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
