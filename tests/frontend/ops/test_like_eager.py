"""Where a plain formula and eager part ways: rounded numbers, divisions, the types of numbers, and refusals."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests.frontend.ops.test_op_graphs import gradients_agree
from tests.frontend.ops.test_ops import factors
from tests.op_cases import cases, function, plain


def agree(expressions, parameters, x, *args):
    got = evtc.gemm(*factors(x), function(expressions, parameters), *args)
    for case, each in zip(expressions, got, strict=True):
        want = plain(case, parameters)(x, *args)
        assert_close(each, want, rtol=0, atol=0, msg=lambda text, case=case: f"{case}\n{text}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_is_rounded_to_be_compared(dtype, device):
    expressions = cases("""
        x.masked_fill(m <= -10001, 0); m < s; m > s; m >= s; s == m; m != s; -m >= -s; m.abs() < -s; x <= s; x > s
        (x * 0 + m) <= s; m.masked_fill(m == 0, s) <= s; x.clamp(min=s) >= s; x.clamp(min=s) > s; m <= z; z >= x
        m == torch.full_like(m, s); torch.full_like(m, s) < m; m <= t; m.amin(1) <= s; m.clamp(max=s).float()
    """)
    values = torch.tensor([0, -10001, 0.1, -0.1, 1, 0.3, -0.3, 2049], device=device).to(dtype)
    x, m = values[:, None].expand(-1, 19), values[torch.randint(8, (8, 19))]
    for s in (-10001.0, 0.1, -0.1, 0.3):
        z, t = torch.tensor(s, device=device), torch.tensor([-10001], device=device)
        agree(expressions, "x, m, s, z, t", x, m, s, z, t)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_quotient_is_truncated_as_on_that_device(dtype, device):
    expressions = cases("""
        (x * 41 / 41).long(); (x * n / n).floor(); torch.div(x * n, n, rounding_mode="trunc"); x * n // n
        ((x * 19) / x.shape[1]).int()
    """)
    x = torch.arange(64, dtype=dtype, device=device)[:, None].expand(-1, 19)
    for n in (41, 49):
        agree(expressions, "x, n", x, n)


def test_a_number_over_a_tensor_is_a_product_with_its_reciprocal():
    agree(["(41 * 3 / x).long()", "(n / x).long()"], "x, n", torch.arange(1.0, 64)[:, None].expand(-1, 19), 47)


def test_min_and_max_have_the_type_of_their_winner(device):
    expressions = ["t * min(n, s)", "t + (max(s, n, 1) * 2 - 1)", "torch.full_like(t, 1) * -max(2, s)", "x * min(n, s)"]
    x, t = torch.ones(5, 19, device=device), torch.randint(99, (5, 19), device=device)
    for n, s in ((3, 2.5), (2, 2.5), (2, 1.5), (2, 2.0)):
        agree(expressions, "x, t, n, s", x, t, n, s)


def test_a_float_tensor_does_not_tie_the_graph_to_a_winner():
    traced = evtc.trace(lambda x, s: (x - min(1, s)) * (2 * max(s, 0)), {"x": torch.ones(3, 4), "s": 0.5})
    assert {node.attrs[0] for node in traced.graph.nodes() if node.op == "host"} >= {"min", "max"}


@pytest.mark.parametrize("case", cases("x.clamp(y, z); x.clamp(max=y); x.clamp(0, 1); x.clamp(1, 1); x.fmin(y)"))
def test_ties_follow_the_installed_torch(case):
    x, y, z = torch.tensor([*itertools.product(range(3), repeat=3)], dtype=torch.float64).T.clone()
    gradients_agree(plain(case, "x, y, z"), x=x.clone(), y=y.clone(), z=z.clone())


@pytest.mark.parametrize(
    "case",
    cases("""
        x.lerp(h, 0.5); x.lerp(x, h); x.isclose(h); x.isclose(x, rtol=-1); torch.maximum(x, 1); x.hypot(1); x.atan2(1)
        x.heaviside(h); F.prelu(x, h[0]); F.rrelu(x, 0.5, 0.1); x.addcdiv(c, c); x * 2**64; F.one_hot(c.int(), 3)
        h.masked_fill(x > 0, -1e9); torch.full_like(h, n); c.masked_fill(x > 0, n); c.clamp(min=300)
        torch.where(x > 0, c, 300); c.int().fill_(n * n); x.__setitem__(slice(1, None), x[:-1]); x.add_(x.T)
        torch.fmod(2, x); torch.pow(2, 3); c.hypot(c); c.round(decimals=0); (x > 0).floor(); +(x > 0)
        x.tril(0.5); x.relu(True); x.clamp(0, x); x.repeat_interleave(2, 0, output_size=7)
    """),
)
def test_what_eager_refuses_is_refused(case):
    x, h, c = torch.randn(4, 4), torch.randn(4, 4).half(), torch.ones(4, 4, dtype=torch.int8)
    with pytest.raises((RuntimeError, TypeError, OverflowError)):
        plain(case, "x, h, c, n")(x.clone(), h, c, 70000)
    with pytest.raises(evtc.EpilogueError):
        evtc.gemm(x, x, function([f"({case}, x)[1]"], "x, h, c, n"), h, c, 70000)


def test_ranges_of_integers():
    x = torch.ones(3, 4)
    agree(["torch.linspace(4.3, -3, 50, dtype=torch.int64)", "torch.arange(0.0, 9, 2.0, dtype=torch.int32)"], "x", x)
    with pytest.raises(evtc.EpilogueError, match="whole numbers"):
        agree(["torch.arange(0, 3.1, dtype=torch.int64)"], "x", x)


def test_a_bound_past_an_integer_dtype_does_not_wrap():
    x, c = torch.ones(3, 4), torch.tensor([-128, 0, 100, 127], dtype=torch.int8)
    for got in evtc.gemm(
        *factors(x), lambda x, c, n: (c.clamp(-300, 300), c.clamp(-n, n), F.hardtanh(c, -200.5, n)), c, 300
    ):
        assert torch.equal(got, c)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_thresholds_that_a_16_bit_argument_rounds_to(dtype, device):
    def fn(m):
        return F.threshold(m, -1e4, 7.0), F.threshold(m, 0.3, 7.0), F.hardtanh(m, -0.1, 0.1), F.hardtanh(m, -0.3, 0.3)

    m = torch.tensor([-1e4, 0.1, 0.3, -0.3, -0.1], device=device).to(dtype).requires_grad_()
    got, want = ([(y, *torch.autograd.grad(y.sum(), m, retain_graph=True)) for y in f(m)] for f in (evtc.fuse(fn), fn))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_an_int_to_a_power_that_was_negative_is_an_int_again():
    plan, x = evtc.fuse(lambda x, k: x * 2**k), torch.arange(5)
    for k in (-1, 2, -3):
        torch.testing.assert_close(plan(x, k), x * 2**k)


def test_a_size_that_overflows_a_fill_is_refused():
    plan = evtc.fuse(lambda x: torch.full_like(x, x.shape[0] * 40))
    for m in range(2, 7):
        assert plan(torch.zeros(m, dtype=torch.uint8)).tolist() == [40 * m] * m
    with pytest.raises(evtc.EpilogueError, match="280 overflows"):
        plan(torch.zeros(7, dtype=torch.uint8))


def test_a_negative_pad_cuts_no_border():
    plan, x = evtc.fuse(lambda x: F.pad(x, (2, -4))), torch.randn(5)
    assert torch.equal(plan(x), F.pad(x, (2, -4)))
    with pytest.raises(evtc.EpilogueError):
        plan(x[:3])
