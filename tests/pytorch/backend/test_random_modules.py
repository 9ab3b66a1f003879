import pytest
import torch

from tests.pytorch.backend.common import assert_like_eager, counts
from tests.pytorch.backend.modules import WIDTH, RandomModule


@pytest.mark.parametrize("seed", range(12))
def test_a_random_module(seed, device, quick, reports):
    x = torch.randn(3, 5, WIDTH, device=device, requires_grad=seed % 3 > 0)
    with torch.set_grad_enabled(seed % 4 > 0):
        assert_like_eager(RandomModule(seed).to(device), x, dynamic=seed % 5 == 1, fullgraph=True, tolerance=1e-4)
    assert counts(reports)[0], reports()
