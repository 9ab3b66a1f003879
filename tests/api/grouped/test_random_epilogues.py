"""Random functions in the ragged forms, against eager float64."""

import random

import pytest
import torch

import evtc
from tests.api.grouped.common import ends, marked, spans
from tests.gradients import gradients_of, leaves_like
from tests.random_epilogues import ROWS, random_epilogue
from tests.support import poisoned, randn

SIZES, SPARE = (5, 30, 2, 87), 3  # no program has a size of their sum


def by_groups(fn, dims, offs, kinds, a, b, *args):
    """`dims` has the dimension along which each output is joined, or None."""
    results = []
    for group, span in enumerate(spans(offs)):
        own = [x if kind == "a" else x[span if kind == "r" else group] for x, kind in zip(args, kinds, strict=True)]
        results.append(fn(a[span] @ b[group] if b.dim() == 3 else a[:, span] @ b[span], *own))
    return [
        torch.stack(parts) if dim is None else torch.cat([*parts, 0 * parts[1].detach().narrow(dim, 0, SPARE)], dim)
        for parts, dim in zip(zip(*results, strict=True), dims, strict=True)
    ]


def assert_agrees(number, by_rows, dtype=torch.float64, tolerance=1e-9):
    program = random_epilogue(number, batched=False, ragged=by_rows)
    draw, total = random.Random(number), sum(SIZES) + SPARE
    (m, n, k), shapes, fn = program.sizes, program.argument_shapes, program.function()
    kinds = ["r" if by_rows and shape[:-1] == (ROWS,) else draw.choice("ag") for shape in shapes]
    args = [{"a": s, "g": (len(SIZES), *s), "r": (total, *s[1:])}[kind] for s, kind in zip(shapes, kinds, strict=True)]
    operands = [(total, k), (len(SIZES), k, n)] if by_rows else [(m, total), (total, n)]
    tensors = [randn(*shape, device="cpu", dtype=dtype, scale=0.5) for shape in (*operands, *args)]
    offs, plan, weights = ends(SIZES, "cpu"), evtc.GroupedGemm(fn, recompute=number % 4 == 3), []
    with poisoned():
        got = gradients_of(
            lambda a, b, *args: plan(a, b, *marked(args, kinds), offs=offs), leaves_like(tensors), weights
        )
    dims = [y.shape.index(total) if by_rows and total in y.shape else None for y in got[0]]
    want = gradients_of(lambda *x: by_groups(fn, dims, offs, kinds, *x), leaves_like(tensors, torch.float64), weights)
    for x, y in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        limit = tolerance * max(y.abs().max().item(), 1)
        torch.testing.assert_close(x.double(), y, rtol=0, atol=limit, msg=lambda text: f"{text}\n{program.source}")


@pytest.mark.parametrize("number", range(40))
def test_ragged_rows(number):
    assert_agrees(number, by_rows=True)


@pytest.mark.parametrize("number", range(16))
def test_ragged_k(number):
    assert_agrees(number, by_rows=False)


@pytest.mark.parametrize("data", range(10))
def test_a_maximum_over_rows_and_heads_finds_its_element(data):
    """In float32, two kernels can compute one formula differently, and then nothing would equal the maximum."""
    torch.manual_seed(data)
    assert_agrees(20503, by_rows=True, dtype=torch.float32, tolerance=5e-4)
