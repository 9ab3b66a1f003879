"""A script may end right after a backward, while autograd's thread for the GPU is still freeing the graph."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import torch, evtc
a, b = (torch.randn(8, 8, dtype=torch.float64, device="cuda", requires_grad=True) for _ in range(2))
torch.autograd.grad(evtc.gemm(a, b, torch.tanh), (a, b), torch.ones_like(a))
"""


@pytest.mark.cuda
def test_a_script_that_ends_with_a_backward():
    """It is a race, so several run at once."""
    scripts = [subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2]) for _ in range(6)]
    try:
        assert [script.wait(100) for script in scripts] == [0] * len(scripts)
    finally:
        for script in scripts:
            script.kill()
