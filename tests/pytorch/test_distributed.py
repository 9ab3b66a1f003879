"""Two processes over gloo on loopback. They take seconds to start, so one pair makes every check in `ranks`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(240)
def test_two_ranks(tmp_path):
    own = {"GLOO_SOCKET_IFNAME": "lo", "EVTC_CACHE_DIR": str(tmp_path / "kernels"), "CUDA_VISIBLE_DEVICES": ""}
    root, command = Path(__file__).parents[2], [sys.executable, "-m", "tests.pytorch.ranks"]
    ranks = [subprocess.Popen([*command, rank, tmp_path], cwd=root, env=os.environ | own) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert errors and not any(errors.values()), "\n".join(filter(None, errors.values()))
