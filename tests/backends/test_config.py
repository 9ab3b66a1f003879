"""What the cost model chooses. Nothing is compiled."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import evtc
from evtc.backends.cuda import config, cost
from evtc.compiler import cuda, tuned
from evtc.tools.bench.functions import dropout_residual, gelu_slope
from tests.support import randn

meta = partial(randn, device="meta")


def rank_tilings(*facts):
    return list(config.ranked(config.judge_tilings(*facts)))


@pytest.fixture
def facts(monkeypatch):
    """From a GEMM's sizes to what `rank_tilings` and `candidates` take."""

    class Lowered(Exception):
        pass

    def stop(program, target, *rest):
        raise Lowered(tuned._products(program), target.machine, target.config, target.exact)

    def of(m, n, k, arch="sm_90a", fn=None, args=(), **choices):
        with pytest.raises(Lowered) as caught:
            evtc.Linear(fn, arch=arch, config=choices).compile(meta(m, k), meta(n, k), *args)
        return caught.value.args

    monkeypatch.setattr(cuda, "build", stop)
    return of


@pytest.mark.parametrize("shape", [(3072, 1024, 4096), (1024, 4096, 4096), (4096, 768, 3072), (16384, 3072, 768)])
def test_the_last_wave_is_nearly_full(facts, shape):
    best = rank_tilings(*facts(*shape))[0]
    tiles = -(-shape[0] // best.tile_m) * -(-shape[1] // best.tile_n)
    assert best.splits == 1 and tiles / (-(-tiles // 132) * 132) > 0.9


def test_k_is_split_only_where_tiles_are_too_few_and_long(facts):
    splits = [rank_tilings(*facts(*shape))[0].splits for shape in [(64, 64, 65536), (64, 64, 256), (1, 16384, 4096)]]
    assert splits[0] > 8 and splits[1:] == [1, 1]


def test_bands_are_low_while_the_weight_stays_in_l2_and_leave_no_sliver(facts):
    def band_rows(*shape):
        best = rank_tilings(*facts(*shape))[0]
        return best.band * best.tile_m * best.cluster

    assert (band_rows(16384, 3072, 768), band_rows(16384, 16384, 4096)) == (512, 1024)
    assert band_rows(16384, 50304, 768) == 4096
    assert band_rows(1100, 16384, 4096) >= 1100
    assert rank_tilings(*facts(16384, 3072, 768, band=7))[0].band == 7


def test_operands_are_swapped_only_where_that_saves_padding(facts):
    shapes = [(300, 14336, 4096), (2056, 1280, 5120), (2048, 8192, 2048), (300, 14336, 256), (16, 14336, 4096)]
    assert [rank_tilings(*facts(*shape))[0].swap for shape in shapes] == [True, True, False, False, False]
    assert rank_tilings(*facts(530, 4096, 14336))[0].swap  # only once its tiles are narrowed
    assert not rank_tilings(*facts(*shapes[0], tile_m=128))[0].swap
    with pytest.raises(evtc.OperandError, match="no hopper kernel"):
        facts(*shapes[0], fn=lambda accum: accum.sum(-1), swap=True)


def test_slower_memory_is_expected_to_slow_only_what_waits_for_it(facts):
    def slowdown(*shape):
        segments, machine, *rest = facts(*shape)
        slower = replace(machine, memory_rate=machine.memory_rate / 2)
        return config.estimate(segments, slower, *rest) / config.estimate(segments, machine, *rest)

    assert slowdown(16, 14336, 4096) > 1.5 and slowdown(8192, 8192, 8192) < 1.02


def test_an_assumed_memory_rate_stands_for_that_of_any_card(device):
    with cuda.assuming_memory(1234):
        assert {cuda.memory_rate(torch.device(each)) for each in (device, "meta", "cuda")} == {1234}


def test_an_epilogue_is_weighed_by_what_it_will_do(facts):
    def work(fn, *args):
        (segment,), _, _, exact = facts(512, 384, 64, fn=fn, args=args)
        return cost.work_of(segment, exact)

    def with_a_wide_sum(accum, saved):
        gradient, _ = gelu_slope(accum, saved)
        return gradient, gradient.sum(0, dtype=torch.float32)

    assert 2 * work(gelu_slope, meta(512, 384)).weight < work(with_a_wide_sum, meta(512, 384)).weight
    assert work(dropout_residual, meta(384), meta(512, 384)).moved == 4  # the seed is read only once


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("shape", [(1, 8, 4096), (300, 520, 264), (8192, 4096, 4096)])
def test_candidates_are_few_distinct_configs_that_each_name_one_tiling(facts, shape, arch):
    found = config.candidates(*facts(*shape, arch))
    assert 1 < len(found) <= 20 and len(set(map(config.check_config, found))) == len(found)
    assert all(len(rank_tilings(*facts(*shape, arch, **each))) == 1 for each in found)
