"""`table[index]` as an operand of a ragged product, along its rows and along K."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from evtc.compiler import cuda
from tests.api.grouped.common import ends, spans
from tests.gradients import check_against
from tests.support import poisoned, randn

SIZES, ROWS = (5, 0, 577, 1, 130), 61  # the longest group takes several turns to look its rows up
TILES = [(64, 64, True, 1), (128, 128, True, 2), (192, 128, True, 2), (256, 64, False, 1)]
TABLES = {
    "plain": lambda x: x,
    "padded": lambda x: F.pad(x, (8, 16), value=torch.nan)[:, 8:-16],
    "repeated": lambda x: x[:1].expand_as(x),
    "unaligned": lambda x: F.pad(x, (1, 7), value=torch.nan)[:, 1:-7],
    "narrow": lambda x: x[:, :-3],
    "by columns": lambda x: x.T.contiguous().T,
}


def products(table, w, g, index, offs):
    """The table's rows are A's rows, A's K, and B's K."""
    return (
        evtc.grouped_gemm(table[index], w, F.silu, offs=offs),
        evtc.grouped_gemm(table[index].T, g, offs=offs),
        evtc.grouped_gemm(g.T, table[index], offs=offs),
    )


def loop(table, w, g, index, offs):
    groups = [(table[index[rows]], g[rows]) for rows in spans(offs)]
    joined = torch.cat([F.silu(rows @ each) for (rows, _), each in zip(groups, w, strict=True)])
    summed = torch.stack([rows.T @ each for rows, each in groups])
    return F.pad(joined, (0, 0, 0, len(index) - len(joined))), summed, summed.mT


def inputs(device, layout="plain", dtype=torch.bfloat16, sizes=SIZES):
    """Three rows belong to no group. They name the table's last, which is NaN."""
    table, total = randn(ROWS, 200, device=device, dtype=dtype), sum(sizes) + 3
    index = torch.randint(ROWS - 1, (total,), device=device)
    table[-1], index[-3:] = torch.nan, ROWS - 1
    table = TABLES[layout](table)
    w = randn(len(sizes), table.shape[1], 72, device=device, dtype=dtype, scale=0.1)
    return table, w, randn(total, 72, device=device, dtype=dtype), index, ends(sizes, device)


def check_values(plan, *given):
    with poisoned():
        got = plan(*given)
    want = loop(*(x.double() if x.is_floating_point() else x for x in given))
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours.double(), theirs, rtol=0.01, atol=0.01)
    return got


def copies(*given, **options):
    with cuda.drafting():
        compiled = evtc.fuse(products, **options).compile(*(x.to("meta") for x in given))
    return sum("copies the gathered rows" in line for line in compiled.choices)


@pytest.mark.odd
@pytest.mark.parametrize("layout", TABLES)
def test_any_table(layout, device):
    check_values(evtc.fuse(products), *inputs(device, layout))


@pytest.mark.parametrize("sizes", [(0, 0, 0), (0, 1, 0), (0, 0, 1400)])
def test_empty_groups_and_one_that_has_all_rows(sizes, device):
    check_values(evtc.fuse(products), *inputs(device, sizes=sizes))


def test_gradients(device):
    table, *others = inputs(device, dtype=torch.float16)
    check_against(evtc.fuse(products), loop, table.nan_to_num(), *others)


@pytest.mark.cuda
@pytest.mark.odd
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_gives_the_same_bits_every_time(tile):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    config = dict(zip(("tile_m", "tile_n", "pingpong", "cluster"), tile, strict=True))
    plan, given = evtc.fuse(products, config=config), inputs("cuda", sizes=SIZES * 40)
    first = check_values(plan, *given)
    for _ in range(20):
        assert all(map(torch.equal, plan(*given), first))


def test_only_hopper_gathers_in_place_and_only_an_aligned_a_of_16_bits():
    assert copies(*inputs("cpu"), arch="sm_90a") == 1
    assert copies(*inputs("cpu"), arch="sm_80") == 3
    assert copies(*inputs("cpu", "narrow"), arch="sm_90a") == 3
    assert copies(*inputs("cpu", dtype=torch.float32), arch="sm_90a") == 3


def test_new_sizes(device):
    plan = evtc.fuse(products)
    for rows in (20, 31, 47, 64):
        check_values(plan, *inputs(device, sizes=(3, 0, rows)))
