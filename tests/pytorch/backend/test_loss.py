"""An unchanged head and its loss."""

import pytest
import torch
import torch.nn.functional as F

from tests.gradients import check_against, leaves_like, saved_by
from tests.operators.loss.common import problem
from tests.pytorch.backend.common import FORCE, counts

LOSSES = {
    "cross_entropy": lambda x, w, t: F.cross_entropy(F.linear(x.view(3, 45, -1), w).float().view(-1, len(w)), t),
    "smoothed": lambda x, w, t: F.cross_entropy(F.linear(x, w).float(), t, label_smoothing=0.1),
    "linear_cross_entropy": lambda x, w, t: F.linear_cross_entropy(x, w, t),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_saves_no_more_than_its_logits(name, device, quick, reports):
    if name == "linear_cross_entropy" and not hasattr(F, name):
        pytest.skip("this torch has no F.linear_cross_entropy")

    def loss(x, *args):
        return LOSSES[name](x, *args).to(x.dtype)

    torch.compiler.reset()
    inputs, compiled = problem(device)[:3], torch.compile(loss, **FORCE)
    check_against(compiled, loss, *inputs)
    share = sum(x.nbytes for x in saved_by(compiled, *leaves_like(inputs))[1]) / (2 * 135 * 1003)
    assert not counts(reports)[1] and (share < 0.05 if name == "smoothed" else 1 < share < 1.05)
