"""Where evtc's mainloop is behind cuBLAS's, PyTorch multiplies in float32 and a kernel runs the epilogue."""

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler import cuda, target
from evtc.tools.bench.functions import bias_gelu, softcap_logsumexp, swiglu
from tests.support import check, operands, randn


def kinds(fn, m, n, k, dtype, **options):
    x, weight = (randn(rows, k, device="meta", dtype=dtype) for rows in (m, n))
    report = evtc.Linear(fn, **options).compile(x, weight)
    return {each.name.split("_")[-2] for each in report.kernels} | ({"mm"} if "torch.mm" in str(report) else set())


def test_only_large_products_on_slow_mainloops_are_given_away():
    assert kinds(F.relu, 4096, 4096, 4096, torch.float32, arch="sm_90a") == {"mm", "stream"}
    assert kinds(F.relu, 4096, 4096, 4096, torch.bfloat16, arch="sm_100") == {"mm", "stream"}
    assert kinds(None, 4096, 4096, 4096, torch.bfloat16, arch="sm_100") == {"mm"}
    assert kinds(F.relu, 4096, 4096, 4096, torch.bfloat16, arch="sm_100", config="portable") == {"portable"}
    assert kinds(F.relu, 16384, 4096, 64, torch.bfloat16, arch="sm_100") == {"portable"}
    assert "mm" not in kinds(softcap_logsumexp, 8192, 50304, 768, torch.bfloat16, arch="sm_100")


def test_float16_is_kept_where_pytorch_has_no_float32_result_for_it(request):
    with cuda.drafting():
        assert kinds(F.relu, 4096, 4096, 4096, torch.float16, arch="sm_100") == {"mm", "stream"}
        request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        assert kinds(F.relu, 4096, 4096, 4096, torch.float16, arch="sm_100") == {"portable"}


@pytest.fixture
def behind(monkeypatch):
    """Every product is taken to be slow, and this gives those that were asked about."""
    asked = []
    monkeypatch.setattr(target.Target, "is_behind_library", lambda self, a, b: asked.append(b.shape) or True)
    return asked


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_epilogue_reads_an_unrounded_product(device, dtype, behind):
    if device == "cpu" and dtype != torch.float32:
        pytest.skip("the CPU has no product with a wider result")
    a, b = operands(70, 136, 200, device, dtype, batch=(3,))
    check(bias_gelu, a, b, randn(136, device=device, dtype=dtype), via=evtc.Gemm(bias_gelu))
    check(swiglu, a, (b, b.flip(0)), via=evtc.Gemm(swiglu))
    wide = evtc.Gemm(lambda accum: accum.float() + 1)(a, b)
    torch.testing.assert_close(wide.double(), a.double() @ b.double() + 1, rtol=0, atol=1e-4)
    assert len(behind) == 4


def test_gradients_and_updates_in_place(device, behind):
    x, w1, w2 = (torch.randn(s, device=device, requires_grad=True) for s in [(70, 40), (144, 40), (24, 72)])
    got, want = evtc.MLP(swiglu)(x, w1, w2), F.linear(swiglu(F.linear(x.double(), w1.double())), w2.double())
    for g, w in zip(*((y, *torch.autograd.grad(y.sum(), (x, w1, w2))) for y in (got, want)), strict=True):
        assert (g - w).norm() < 1e-5 * w.norm()
    total = torch.randn(70, 144, device=device)
    with torch.no_grad():
        want = total + x @ w1.T
        evtc.Linear(lambda accum, total: total + accum)(x, w1, total, out=total)
    torch.testing.assert_close(total, want, rtol=0, atol=1e-4)
    assert behind


def test_an_operand_may_require_a_gradient_that_no_output_gives(device, behind):
    a, b = (torch.randn(s, device=device, requires_grad=True) for s in [(70, 40), (40, 24)])
    for got in (evtc.Gemm(lambda accum: accum.detach() + 1)(a, b), evtc.fuse(lambda a, b: (a @ b).detach())(a, b) + 1):
        assert not got.requires_grad
        torch.testing.assert_close(got, a.detach() @ b.detach() + 1, rtol=0, atol=1e-4)
