"""Seeded group sizes around the edges of tiles, forward and backward."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.api.grouped.common import check_lists, check_ragged, ends, list_operands, ragged_operands
from tests.support import randn

pytestmark = [pytest.mark.odd, pytest.mark.parametrize("case", range(6))]


def draw_sizes(draw):
    choices = [0, 0, 1, 2, 7, 8, 15, 17, 63, 64, 65, 127, 128, 129, 257]
    sizes = [draw.choice([draw.choice(choices), draw.randrange(300)]) for _ in range(draw.randint(1, 7))]
    return sizes if sum(sizes) > 64 else [*sizes, 65]


def gated(accum, bias, weight):
    gate, up = (accum + bias).chunk(2, dim=-1)
    return F.silu(gate) * up * weight


def test_ragged_rows(device, case):
    draw = random.Random(case)
    sizes, (n, k) = draw_sizes(draw), (26, 13) if case % 4 == 3 else (176, 8 * draw.randint(9, 15))
    a, b, offs = ragged_operands(sizes, n, k, device, spare=draw.choice([0, 1, 140]), layout="c")
    check_ragged(gated, a, b, offs, randn(len(sizes), n, device=device), randn(len(a), 1, device=device), kinds="gr")


def test_ragged_k(device, case):
    draw = random.Random(100 + case)
    sizes, dtype = draw_sizes(draw), torch.float32 if case % 4 == 3 else torch.bfloat16
    total, m, n = sum(sizes) + draw.choice([0, 3, 70]), 8 * draw.randint(9, 15), 8 * draw.randint(9, 15)
    a, b = randn(total, m, device=device, dtype=dtype), randn(total, n, device=device, dtype=dtype)
    a, b = (a.mT.contiguous(), b.mT.contiguous().mT) if case % 4 == 2 else (a.mT, b)
    check_ragged(None, a, b, ends(sizes, device))


def test_lists(device, case):
    draw = random.Random(200 + case)
    step = 1 if case % 4 == 3 else 8
    shapes = [(m, step * draw.randint(12, 16), step * draw.randint(12, 16)) for m in draw_sizes(draw)]
    check_lists(*list_operands(shapes, device), F.silu)
