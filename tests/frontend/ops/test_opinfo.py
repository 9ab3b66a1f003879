"""Every op that evtc takes, on the samples that PyTorch tests it with: values, dtypes, shapes, gradients and errors.

Each op gets a seeded few of its samples. `--samples 1000` takes them all.
"""

import contextlib
import random
import zlib
from collections import Counter

import pytest
import torch

from tests import opinfo

SHARDS = 4
pytestmark = pytest.mark.filterwarnings("ignore")  # some samples are deprecated on purpose
sharded = pytest.mark.parametrize("shard", range(SHARDS))


@pytest.fixture
def most(request):
    return request.config.getoption("--samples")


def infos_of(shard):
    return [info for info in opinfo.infos() if zlib.crc32(info.name.encode()) % SHARDS == shard]


def outcomes(cases):
    """How many cases had each outcome. Every fault is reported, not only the first."""
    found, faults = Counter(), []
    for case in cases:
        try:
            found[opinfo.compare(case, "cpu")] += 1
        except Exception as error:
            faults.append(f"{case}: {type(error).__name__}: {error}")
    assert not faults, "\n".join(faults)
    return found


def sample_cases(infos, dtype, most):
    for info in infos:
        supported = info.supported_dtypes("cpu")
        if dtype in supported:
            yield from opinfo.sample_cases(info, dtype, "cpu", most)
        elif dtype == torch.float32 and torch.complex64 in supported:
            yield from opinfo.sample_cases(info, torch.complex64, "cpu", most)


def test_most_ops_have_samples():
    assert len({info.name for info in opinfo.infos()}) > 200


@sharded
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_samples(dtype, shard, most):
    found = outcomes(sample_cases(infos_of(shard), dtype, most if dtype == torch.float32 else most // 3))
    assert found["compared"] > 0.7 * found.total(), found


@sharded
def test_no_op_is_always_refused(shard):
    def is_taken(info):
        cases = (case for dtype in (torch.float32, torch.int64) for case in sample_cases([info], dtype, 1000))
        return any(map(opinfo.is_taken, cases))

    names = {info.name for info in infos_of(shard)}
    assert names == {name for name in names if any(is_taken(info) for info in infos_of(shard) if info.name == name)}


@sharded
def test_extreme_values(shard, most):
    infos = [info for info in infos_of(shard) if torch.float32 in info.supported_dtypes("cpu")]
    found = outcomes(case for info in infos for case in opinfo.extreme_cases(info, most // 2))
    assert found["compared"] > 0.7 * found.total(), found


def test_where_eager_raises_evtc_gives_no_number():
    found = outcomes(case for info in opinfo.infos() for case in opinfo.error_cases(info, 1000))
    assert found["raises"] > 0.9 * found.total(), found


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
def test_a_dtype_that_eager_takes_on_no_device_is_refused(dtype):
    cases = []
    for info in opinfo.infos():
        if dtype not in {*info.supported_dtypes("cpu"), *info.supported_dtypes("cuda")}:
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # its samples cannot be made in this dtype
                cases += opinfo.sample_cases(info, dtype, "cpu", 2)
    found = outcomes(cases)
    assert found["raises"] > 0.7 * found.total(), found


@pytest.mark.cuda
@pytest.mark.parametrize("draw", range(8))
def test_a_few_samples_on_a_gpu(draw):
    """Each costs a few kernels."""
    dtype, rng = (torch.float32, torch.bfloat16)[draw % 2], random.Random(draw)
    infos = [info for info in opinfo.infos() if info.supports_autograd and dtype in info.supported_dtypes("cuda")]
    cases = (case for info in rng.sample(infos, 20) for case in opinfo.sample_cases(info, dtype, "cuda", 1))
    large = (case for case in cases if case.is_product and case.input.numel() > 1)
    assert any(opinfo.compare(case, "cuda") == "compared" for case in large)
