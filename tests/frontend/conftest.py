import pytest
import torch

from tests.frontend.common import K, M, N, with_source, without_source
from tests.support import operands


@pytest.fixture
def ab(device):
    return operands(M, N, K, device, torch.float32)


@pytest.fixture(params=[with_source, without_source])
def either(request):
    """Each way of reading a function: by its source, and by running its bytecode."""
    return request.param
