"""What the cost model chooses. Nothing is compiled."""

import pytest
import torch

import evtc
from evtc.plans import config, runner, tuned


@pytest.fixture
def facts(monkeypatch):
    """From a plain GEMM's sizes to what `rank_tilings` and `candidates` take."""

    class Lowered(Exception):
        pass

    def stop(lower, target, *rest):
        raise Lowered(tuned._products(lower(target)), target.machine, target.config, target.exact)

    def of(m, n, k, arch="sm_90a", **choices):
        x, weight = (torch.empty(rows, k, device="meta", dtype=torch.bfloat16) for rows in (m, n))
        with pytest.raises(Lowered) as caught:
            evtc.Linear(arch=arch, config=choices).compile(x, weight)
        return caught.value.args

    monkeypatch.setattr(runner, "build_program", stop)
    return of


@pytest.mark.parametrize("shape", [(3072, 1024, 4096), (1024, 4096, 4096), (4096, 768, 3072), (16384, 3072, 768)])
def test_the_last_wave_is_nearly_full(facts, shape):
    best = config.rank_tilings(*facts(*shape))[0]
    tiles = -(-shape[0] // best.tile_m) * -(-shape[1] // best.tile_n)
    assert best.splits == 1 and tiles / (-(-tiles // 132) * 132) > 0.9


def test_k_is_split_only_where_tiles_are_too_few_and_long(facts):
    splits = [
        config.rank_tilings(*facts(*shape))[0].splits for shape in [(64, 64, 65536), (64, 64, 256), (1, 16384, 4096)]
    ]
    assert splits[0] > 8 and splits[1:] == [1, 1]


def test_bands_are_low_while_the_weight_stays_in_l2_and_leave_no_sliver(facts):
    def band_rows(*shape):
        best = config.rank_tilings(*facts(*shape))[0]
        return best.band * best.tile_m * best.cluster

    assert (band_rows(16384, 3072, 768), band_rows(16384, 16384, 4096)) == (512, 1024)
    assert band_rows(1100, 16384, 4096) >= 1100
    assert config.rank_tilings(*facts(16384, 3072, 768, band=7))[0].band == 7


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("shape", [(1, 8, 4096), (300, 520, 264), (8192, 4096, 4096)])
def test_candidates_are_few_distinct_configs_that_each_name_one_tiling(facts, shape, arch):
    found = config.candidates(*facts(*shape, arch))
    assert 1 < len(found) <= 20 and len(set(map(config.check_config, found))) == len(found)
    assert all(len(config.rank_tilings(*facts(*shape, arch, **each))) == 1 for each in found)
