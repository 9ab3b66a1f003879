"""Which of a backward's plain GEMMs are evtc's own."""

import pytest
import torch

import evtc
from evtc.compiler import target
from tests.gradients import check_gradients
from tests.support import operands


@pytest.mark.parametrize(
    ("m", "n", "arch", "own"),
    [(16384, 768, "sm_90a", True), (3072, 768, "sm_90a", False), (5632, 1024, "sm_90a", False),
     (16384, 768, "sm_80", False)],
)  # fmt: skip
def test_they_are_where_tiles_fill_hopper(m, n, arch, own):
    x, y = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(m, 8192), (8192, n)])
    compiled = evtc.fuse(torch.matmul, arch=arch).compile(x, y)
    assert len(compiled.kernels) == own and ("torch.mm" in compiled.steps[0]) != own


@pytest.mark.parametrize("layout", ["rc", "rr"])
def test_their_gradients(layout, device, monkeypatch):
    monkeypatch.setattr(target.Target, "prefers_library", lambda *args: False)
    a, b = operands(136, 72, 40, device, layout=layout)
    assert check_gradients(None, a, b, via=evtc.Gemm())[1].stride() == b.stride()
