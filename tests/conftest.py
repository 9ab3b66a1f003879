import os
import tempfile
import zlib
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--kernel", choices=["portable", "hopper"], help="the config of every plan that names none")
    parser.addoption("--runs", type=int, default=1000, help="how often a GPU must give the same bits")
    parser.addoption("--samples", type=int, default=6, help="the most of PyTorch's samples to take for an op and dtype")


def pytest_configure(config):
    # One folder for all of xdist's workers and for later runs, apart from the user's own cache.
    folder = config.cache.mkdir("kernels") if hasattr(config, "cache") else Path(tempfile.mkdtemp())
    os.environ.setdefault("EVTC_CACHE_DIR", str(folder))
    torch.set_num_threads(1)  # the tensors are small, and OpenMP's threads spin when the cores are shared


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", *([pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed(request):
    """Each test has its own random data, the same in every run and in any order."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True, scope="session")
def chosen_kernel(request):
    kernel = request.config.getoption("--kernel")
    with pytest.MonkeyPatch.context() as patch:
        if kernel:
            from evtc.compiler import cuda

            check_config = cuda.check_config
            patch.setattr(cuda, "check_config", lambda config: check_config(kernel if config is None else config))
        yield kernel
