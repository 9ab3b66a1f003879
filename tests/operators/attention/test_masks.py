"""What a modifier masks is skipped, and nothing else is."""

import copy
import math
import random

import pytest
import torch

import evtc
from evtc.backends import interpreter, sweep_interpreter
from evtc.ir.node import walk
from evtc.ir.sweep import CELL, HIDDEN, PLAIN
from evtc.operators.attention import arguments, steps
from tests.gradients import frozen, gradients_of, leaves_like
from tests.operators.attention.common import biased, check, eager, qkv, softcap, window
from tests.pytorch.common import assert_same, compiled
from tests.support import assert_accurate, randn

pytestmark = pytest.mark.odd


def banded(scores, before, after, prefix, chunk):
    rows, cols = evtc.rows(scores), evtc.cols(scores)
    near = (rows - cols < before) & (cols <= rows + after)
    return torch.where(near | (cols < prefix) | (rows // chunk == cols // chunk), scores, -math.inf)


def documents(scores, ids, lengths, size):
    rows, cols = evtc.rows(scores), evtc.cols(scores)
    scores = softcap(scores, 5.0).masked_fill((ids[:, rows] != ids[:, None, cols])[:, None], -math.inf)
    return scores.masked_fill((cols >= lengths.view(-1, 1, 1, 1)) | ((rows - cols).abs() > size), -math.inf)


def given(scores, mask, fill=-math.inf):
    return scores.masked_fill(~mask, fill)


def random_ids(draw, length, device):
    """Some are in no order."""
    starts = torch.zeros(2, length, dtype=torch.int64)
    for row in starts:
        row[[draw.randrange(length) for _ in range(draw.randint(1, 4))]] = draw.choice([1, 1, 2])
    return (starts.cumsum(-1) % draw.choice([3, 100])).to(device)


def random_blocks(draw, batch, queries, keys, device):
    """Blocks that are visible, hidden or mixed, and a few lone points that differ from theirs."""
    high, wide = draw.choice([64, 100, 128, 200]), draw.choice([64, 100, 128, 200])
    odds = torch.tensor([0, 0, 0, 0.5, 1, 1])[torch.randint(6, (*batch, queries // high + 1, keys // wide + 1))]
    odds = odds.repeat_interleave(high, -2).repeat_interleave(wide, -1)[..., :queries, :keys]
    return ((torch.rand(odds.shape) < odds) ^ (torch.rand(odds.shape) < 2e-5)).to(device)


def random_mask(name, draw, queries, keys, device):
    if name == "banded":
        return banded, draw.randint(1, 300), draw.randint(-70, 150), draw.choice([0, 3, 70]), draw.choice([1, 48, 192])
    if name == "documents":
        lengths = torch.tensor([keys, draw.randint(0, keys)], device=device)
        return documents, random_ids(draw, max(queries + 70, keys), device), lengths, draw.randint(50, 500)
    mask = random_blocks(draw, (1, 4) if name == "by-head" else (2, 1), queries, keys, device)
    if name == "additive":
        return biased, frozen(torch.where(mask, 0, -math.inf).bfloat16())
    return given, mask


@pytest.mark.parametrize("name", ["banded", "documents", "boolean", "by-head", "additive"])
def test_random_masks(name, device, monkeypatch):
    for seed in range(6):
        monkeypatch.setattr(steps, "_ENOUGH_TILES", 1 if seed > 2 else 256)  # a tile of keys takes both its heads
        draw = random.Random(f"{name} {seed}")
        torch.manual_seed(seed)
        queries, keys = draw.randint(130, 450), 16 * draw.randint(13, 40)
        keys += draw.randrange(16) * (name in ("banded", "documents", "by-head"))
        fn, *args = random_mask(name, draw, queries, keys, device)
        options = {"is_causal": seed % 2 == 1, "q_offset": draw.choice([0, 0, 70])}
        check(fn, *qkv(device, queries, keys, counts=(4, 2, 2)), *args, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("config", ["portable", {"tile_n": 96}, {"tile_n": 32}], ids=str)
def test_each_length_of_step(config):
    for seed in range(4):
        fn, *args = random_mask("banded", random.Random(seed), 700, 1100, "cuda")
        check(fn, *qkv("cuda", 700, 1100), *args, config=config, is_causal=seed == 3)


@pytest.mark.cuda
def test_a_masked_forward_is_tuned():
    q, k, v = qkv("cuda", 700, 1100)
    got = evtc.Attention(window, autotune=True, config={"tile_n": 64, "pingpong": True})(q, k, v, 90)
    assert_accurate(got, eager(q.double(), k.double(), v.double(), window, 90), eager(q, k, v, window, 90))


@pytest.mark.cuda
@pytest.mark.parametrize("shared", [8, 16])
def test_more_tiles_than_multiprocessors_and_more_steps_than_lanes(shared):
    q, k, v = qkv("cuda", 4500, 4500, batch=(1,), counts=(16, shared, shared), widths=(128, 128))
    check(banded, q, k, v, 300, 0, 3, 1)


def cells_of(monkeypatch, *args, **options):
    """Those of the forward, for each point."""
    found, run = [], sweep_interpreter.run

    def spy(sweep, tensors, numbers):
        found.append(sweep.cells and tensors[-1].clone())
        run(sweep, tensors, numbers)

    monkeypatch.setattr(sweep_interpreter, "run", spy)
    evtc.Attention(args[0], precise=True)(*qkv("cpu", 300, 500, widths=(8, 8)), *args[1:], **options)
    return found[0]


def by_cell(holds):
    """Whether it holds at all of a cell's points."""
    bands = [torch.stack([x.all(-1).all(-1) for x in band.split(CELL, -1)], -1) for band in holds.split(CELL, -2)]
    return torch.stack(bands, -2)


IDS = torch.arange(600).div(170, rounding_mode="floor")
BLOCKS = IDS[:300, None] >= IDS[:500]
EXACT = {
    "window": (window, 100),
    "prefix": (lambda s, n: s.where((evtc.cols(s) <= evtc.rows(s)) | (evtc.cols(s) < n), -math.inf), 130),
    "chunks": (lambda s, n: s.masked_fill(evtc.rows(s) // n != evtc.cols(s) // n, -math.inf), 150),
    "lengths": (lambda s, n: s.masked_fill(evtc.cols(s) >= n.view(-1, 1, 1, 1), -math.inf), torch.tensor([70, 300])),
    "documents": (lambda s, ids: torch.where(ids[evtc.rows(s)] == ids[evtc.cols(s)], s, -math.inf), IDS),
    "sliced-ids": (lambda s, ids: s.masked_fill(ids[:300, None] != ids[:500], -math.inf) / 2, IDS.int()),
    "stripes": (lambda s, n: s.masked_fill((evtc.rows(s) - evtc.cols(s)) % n > 200, -math.inf), 400),
    "triangle": (lambda s: s + torch.full_like(s, -math.inf).triu(70),),
    "boolean": (given, BLOCKS, -math.inf),
    "transposed": (given, BLOCKS.mT.contiguous().mT),
    "additive": (biased, torch.where(BLOCKS, 0, -math.inf)),
    "finite": (given, BLOCKS, -1e9),
    "finite-additive": (biased, torch.where(BLOCKS, 0, -1e9)),
}


@pytest.mark.parametrize("name", EXACT)
def test_every_cell_that_is_hidden_or_plain_is_found(name, monkeypatch):
    fn, *args = EXACT[name]
    cells, scores = cells_of(monkeypatch, fn, *args), fn(torch.zeros(2, 3, 300, 500), *args)
    assert cells.shape[1] == 1
    assert ((cells & HIDDEN).bool() == by_cell(scores.isneginf())).all()
    assert ((cells & PLAIN).bool() == by_cell(scores == 0)).all()


@pytest.mark.parametrize(
    "case",
    [
        (softcap, 3.0),
        (biased, torch.zeros(3, 300, 500)),
        (lambda s: s.masked_fill(s < 0, -math.inf),),
        (lambda s: window(s, 9).tanh(),),
    ],
    ids=["softcap", "bias", "by-score", "undone"],
)
def test_a_modifier_with_no_mask_has_no_cells(case, monkeypatch):
    assert cells_of(monkeypatch, *case) is None


@pytest.mark.parametrize("name", ["sliced-ids", "boolean", "stripes"])
def test_a_tiles_padding_looks_up_nothing_out_of_bounds(name, monkeypatch):
    """A kernel clamps the point of a load, but not the distance of a lookup."""
    checked = []

    def run(self, original=interpreter._Loop.run):
        reads, values = self.segment.reads, [write.value for write in self.segment.writes]
        padded = copy.copy(self)
        padded.sizes = (*self.sizes[:-2], self.sizes[-2] + 300, self.sizes[-1] + 300)
        for lookup in (node for node in walk(values) if node.op == "lookup"):
            if all(node.op != "load" for node in walk(lookup.args)):
                read = reads[lookup.attrs[0]]
                places = self.index(read).max() + padded.evaluate(lookup.args)[0]
                checked.append(bool(places.max() < read.buffer.span))
        original(self)

    monkeypatch.setattr(interpreter._Loop, "run", run)
    cells_of(monkeypatch, *EXACT[name])
    assert checked and all(checked)


def test_a_sum_that_wraps_round_is_not_bounded(device):
    def wrapping(scores, n):
        return scores.masked_fill(evtc.cols(scores) - evtc.rows(scores) + n < 0, -math.inf)

    check(wrapping, *qkv(device, 200, 300), 2**63 - 20)


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_a_row_that_a_fill_masks_wholly_gets_eagers_result(fill, device):
    mask = torch.ones(300, 400, dtype=torch.bool, device=device).tril()
    mask[:140] = False
    check(given, *qkv(device, 300, 400), mask, fill, return_lse=fill == -math.inf)


@pytest.mark.cuda
def test_keys_that_are_skipped_are_not_read():
    q, k, v = qkv("cuda", 300, 700)
    tainted = [q, *(x.index_fill(-2, torch.arange(512, 700, device="cuda"), math.nan) for x in (k, v))]
    weights = []
    got, want = (
        gradients_of(lambda *x: evtc.attention(*x, window, 50), leaves_like(inputs), weights)
        for inputs in (tainted, (q, k, v))
    )
    assert torch.equal(got[0][0], want[0][0]) and torch.equal(got[1][0], want[1][0])


def test_arguments_get_their_gradients_under_a_mask(device, monkeypatch):
    monkeypatch.setattr(arguments, "_WINDOW_POINTS", 1)

    def fn(scores, bias, by_key, by_query):
        return window(scores * by_query + by_key, 70) + bias

    bias = randn(300, 400, device=device)
    bias[:128, :128] = 0
    check(fn, *qkv(device, 300, 400), bias, randn(400, device=device), randn(300, 1, device=device))


def by_distance(scores, table):
    return scores + table[:, (evtc.rows(scores) - evtc.cols(scores)).clamp(-20, 20)]


def by_bucket(scores, table, kinds):
    """The table is computed, its heads lie last, and each sequence has its own index."""
    index = kinds[:, : scores.shape[-2], None] * 3 + kinds[:, None, : scores.shape[-1]]
    return window(scores * table.tanh()[index].permute(0, 3, 1, 2), 100)


def by_token(scores, table, kinds):
    return scores + table[kinds[0, evtc.cols(scores)], 1] * table[kinds[1, evtc.rows(scores)], 2]


@pytest.mark.parametrize("fn", [by_distance, by_bucket, by_token])
def test_a_table_gets_its_gradient_with_the_same_bits_each_time(fn, device, monkeypatch):
    monkeypatch.setattr(arguments, "_WINDOW_POINTS", 1)
    table, kinds = randn(41, 3, device=device), torch.randint(3, (2, 300), device=device)
    args, inputs = (table.mT,) if fn is by_distance else (table, kinds), qkv(device, 150, 270)
    check(fn, *inputs, *args, is_causal=True, q_offset=100)
    leaves, weights = leaves_like([*inputs, *args]), []
    first, second = (gradients_of(lambda *x: evtc.attention(*x[:3], fn, *x[3:]), leaves, weights) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda s, ids: s.masked_fill(ids[evtc.rows(s)] != ids[evtc.cols(s)], -math.inf),
        lambda s, ids: s.masked_fill(ids[evtc.cols(s) - evtc.rows(s)] > 0, -math.inf),
    ],
    ids=["by-side", "by-point"],
)
def test_an_index_out_of_range_raises(fn):
    with pytest.raises(IndexError):
        evtc.attention(*qkv("cpu", 70, 200), fn, torch.zeros(199, dtype=torch.int64))


def test_documents_in_a_fused_function(device):
    def block(attention, q, k, v, ids, lengths):
        return attention(q * 2, k, v, documents, ids + 1, lengths, 200, is_causal=True) + 1

    inputs = *qkv(device, 300, 300), random_ids(random.Random(0), 300, device), torch.tensor([300, 9], device=device)
    fused, weights = evtc.fuse(lambda *x: block(evtc.attention, *x)), []
    got, want = (gradients_of(f, leaves_like(inputs), weights) for f in (fused, lambda *x: block(eager, *x)))
    torch.testing.assert_close(got, want, atol=0.1, rtol=0.05)


def test_a_new_mask_or_length_compiles_nothing():
    def kernels(length, size):
        built = plan.compile(*leaves_like(qkv("meta", length, length, widths=(128, 128))), size)
        return [*built.kernels, *built.backward_kernels]

    plan = evtc.Attention(window, arch="sm_90a")
    first = kernels(4096, 100)
    assert [each.name.split("_")[3] for each in first if "attention" in each.name] == ["forward", "keys"]
    assert not any("Performance Loss" in each.log for each in first)
    assert [each.name for each in kernels(3000, 1000)] == [each.name for each in first]


def test_a_mask_of_few_keys_and_many_queries_is_scanned(device):
    mask = torch.arange(140_000, device=device)[:, None] % 1000 // 30 > torch.arange(24, device=device)
    q, k, v = qkv(device, 140_000, 24, batch=(), counts=(1, 1, 1), widths=(8, 8))
    want = eager(q.double(), k.double(), v.double(), given, mask)
    assert_accurate(evtc.attention(q, k, v, given, mask), want, eager(q, k, v, given, mask))


def test_torch_compile_needs_no_new_graph_for_a_new_mask(device):
    def attend(q, k, v, ids, lengths, size):
        return evtc.attention(q, k, v, documents, ids, lengths, size, is_causal=True)

    traced, counter = compiled(attend, dynamic=True)
    for length in (300, 410):
        _, *args = random_mask("documents", random.Random(length), length, length, device)
        assert_same(traced, attend, *leaves_like(qkv(device, length, length, counts=(4, 4, 4))), *args)
    assert counter.frame_count == 1


@pytest.mark.cuda
def test_a_cuda_graph_follows_its_mask():
    def step():
        out = evtc.attention(*leaves, given, mask)
        return out, *torch.autograd.grad(out, leaves, out.detach())

    mask, graph = random_blocks(random.Random(0), (2, 1), 300, 400, "cuda"), torch.cuda.CUDAGraph()
    leaves = leaves_like(qkv("cuda", 300, 400))
    step()
    with torch.cuda.graph(graph):
        replayed = step()
    for seed in (1, 2):
        mask.copy_(random_blocks(random.Random(seed), (2, 1), 300, 400, "cuda"))
        graph.replay()
        fresh = leaves_like(leaves)
        out = evtc.attention(*fresh, given, mask)
        assert all(map(torch.equal, replayed, (out, *torch.autograd.grad(out, fresh, out.detach()))))
