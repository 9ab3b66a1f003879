"""Which of a backward's plain GEMMs are evtc's own."""

import pytest
import torch

import evtc
from evtc.plans import products
from evtc.plans.options import Options
from tests.gradients import check_gradients
from tests.support import operands


@pytest.mark.parametrize(
    ("m", "n", "arch", "own"),
    [(16384, 768, "sm_90a", True), (3072, 768, "sm_90a", False), (5632, 1024, "sm_90a", False),
     (16384, 768, "sm_80", False)],
)  # fmt: skip
def test_they_are_where_tiles_fill_hopper(m, n, arch, own):
    launched, x, y = [], *(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(m, 8192), (8192, n)])
    multiplier = products.Multiplier(Options(arch), lambda *args: launched.append(args) or [x @ y])
    assert multiplier.mm(x, y).shape == multiplier.product(x, y).shape == (m, n)
    assert len(launched) == 2 * own


@pytest.mark.parametrize("layout", ["rc", "rr"])
def test_their_gradients(layout, device, monkeypatch):
    asked = []
    monkeypatch.setattr(products, "_HUGE", 0)
    monkeypatch.setattr(products, "_fills_hopper", lambda *args: not asked.append(args))
    a, b = operands(136, 72, 40, device, layout=layout)
    assert check_gradients(None, a, b, via=evtc.Gemm())[1].stride() == b.stride()
    assert len(asked) == 2
