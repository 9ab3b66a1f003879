"""Every op through the whole compiler, a dozen to a kernel."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests import op_cases
from tests.op_cases import KINKS, ORDINARY, SPECIAL, function, grid, groups, plain
from tests.support import check, operands, poisoned, randn


def factors(x, k=16):
    """Operands whose product is exactly `x`, each of whose rows is one value."""
    a, b = x.new_zeros(len(x), k), x.new_zeros(k, x.shape[1])
    a[:, 0], b[0] = x[:, 0], 1
    return a, b


def compare(expressions, results, inputs, parameters="x, y, s", **tolerance):
    """Elementwise, against eager on the CPU: in float64 for values, as given for dtypes."""
    inputs = [x.cpu() if torch.is_tensor(x) else x for x in inputs]
    doubled = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    for case, got in zip(expressions, results, strict=True):
        fn = plain(case, parameters)
        want = fn(*doubled).to(fn(*inputs).dtype)
        limits = tolerance if want.is_floating_point() else {}
        assert_close(got.cpu(), want, equal_nan=True, msg=lambda text, case=case: f"{case}\n{text}", **limits)


# The largest float depends on the dtype, and the oracle is float64.
LARGEST = {"x.nan_to_num()": "x.nan_to_num().clamp(-1e30, 1e30)"}


@pytest.mark.parametrize("group", groups(op_cases.POINTWISE), ids=lambda group: group[0])
def test_pointwise(group, device):
    group = [LARGEST.get(case, case) for case in group]
    x, y = grid(KINKS + ORDINARY + SPECIAL, [*KINKS, *ORDINARY, *SPECIAL, -0.0, 2.0], torch.float32)
    with poisoned():
        got = evtc.gemm(*factors(x.to(device)), function(group), y.to(device), 0.75)
    compare(group, got, (x, y, 0.75), rtol=4e-6, atol=1e-6)


@pytest.mark.parametrize("group", groups(op_cases.APPROXIMATED), ids=lambda group: group[0])
def test_approximations(group, device):
    x, y = grid(KINKS + ORDINARY + SPECIAL, [*KINKS, *ORDINARY, *SPECIAL, -0.0], torch.bfloat16)
    with poisoned():
        got = evtc.gemm(*factors(x.to(device)), function(group), y.to(device), 0.75)
    compare(group, got, (x, y, 0.75), rtol=2**-7, atol=1e-9)
    check(function(group), *operands(135, 24, 16, device), randn(135, 24, device=device), 0.75)


@pytest.mark.parametrize("group", groups(op_cases.INTEGER, 14), ids=lambda group: group[0])
def test_integers(group, device):
    a, b = operands(37, 19, 16, device, torch.int8)
    y = randn(37, 19, device=device, dtype=torch.int8)
    y[y == 0] = -1
    with poisoned():
        got = evtc.gemm(a, b, function(group), y, 0.75)
    compare(group, got, (a.cpu().int() @ b.cpu().int(), y, 0.75))


@pytest.mark.parametrize("group", groups(op_cases.STRUCTURAL, 8), ids=lambda group: group[0])
def test_structure(group, device):
    a, b = operands(7, 12, 16, device, torch.float32)
    _, *args = (x.to(device) if torch.is_tensor(x) else x for x in op_cases.structural_inputs(torch.float32).values())
    with poisoned():
        got = evtc.gemm(a, b, function(group, "x, y, s, w, t"), *args)
    compare(group, got, (a @ b, *args), "x, y, s, w, t", rtol=1e-5, atol=1e-5)


def test_large_angles(device):
    a, b = operands(64, 127, 16, device, torch.float32)
    y = (torch.randn(64, 127).clamp(-1.9, 1.9) * 2.0 ** torch.arange(-127, 127, 2)).to(device)
    got = evtc.gemm(a, b, lambda x, y: (x, y.sin(), y.cos(), y.tan()), y)
    compare(["y.sin()", "y.cos()", "y.tan()"], got[1:], [y], "y", rtol=6e-7, atol=1e-44)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_keeps_the_largest_floats(device, approximate):
    x = torch.tensor([[3e38], [torch.inf]], device=device).expand(2, 40)
    assert torch.equal(evtc.gemm(*factors(x), F.gelu, approximate=approximate), x)


def test_random_tensors(device):
    def draws(x, p):
        noise = torch.rand_like(x), torch.randn_like(x), torch.bernoulli(torch.full_like(x, p))
        return x, F.dropout(torch.ones_like(x), p), *noise

    a, b = operands(301, 333, 16, device)
    _, dropped, uniform, normal, coins = (x.double() for x in evtc.gemm(a, b, draws, 0.75))
    assert dropped.unique().tolist() == [0, 4] and abs(dropped.mean() - 1) < 0.03
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.005
    assert abs(normal.mean()) < 0.015 and abs(normal.std() - 1) < 0.015 and abs(coins.mean() - 0.75) < 0.007
    assert not evtc.gemm(a, b, draws, 1.0)[1].any() and (evtc.gemm(a, b, draws, 0.0)[1] == 1).all()
    with pytest.raises(evtc.EvtcError, match="between 0 and 1"):
        evtc.gemm(a, b, draws, 1.5)


def test_nan_to_num_keeps_a_float16_output_finite(device):
    a = torch.full((5, 16), 100.0, dtype=torch.float16, device=device)
    assert (evtc.gemm(a, a.T, torch.nan_to_num) == 65504).all()


def test_a_narrow_argument_equals_the_number_that_it_was_filled_with(device):
    def masked(x, mask, fill):
        return x.masked_fill(mask == -1e9, 0), mask[0] != fill, x.masked_fill(mask < 0, fill) == fill

    a, b = operands(37, 24, 16, device)
    mask = torch.where(torch.rand(37, 24, device=device) < 0.5, -1e9, 0).bfloat16()
    assert_close(evtc.gemm(a, b, masked, mask, -1e9), masked(a @ b, mask, -1e9))


def test_ldexp_past_the_range_of_a_power_of_two(device):
    x, exponent = torch.tensor([[2.0**-100], [0.0], [2.0**100]]), torch.tensor([[150], [200], [-171]])
    got = evtc.gemm(*factors(x.to(device)), torch.ldexp, exponent.to(device))
    assert got.flatten().tolist() == [2.0**50, 0.0, 2.0**-71]


def test_interleaved_rotary_by_assignment(device):
    def rotary(x, cos, sin):
        y = torch.empty_like(x)
        y[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
        y[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
        return y

    check(rotary, *operands(135, 72, 16, device), *randn(2, 135, 36, device=device))


def test_cross_entropy_of_confident_predictions(device):
    a, b = operands(135, 37, 16, device, torch.float32)
    target = torch.randint(37, (135,), device=device)
    boost = F.one_hot(target, 37) * 14.0
    check(lambda x, boost, t: F.cross_entropy(x + boost, t, reduction="none"), a, b, boost, target)


def test_indices_in_plain_python():
    x = torch.empty(2, 3, 4)
    assert evtc.rows(x).tolist() == [[0], [1], [2]] and evtc.cols(x).tolist() == [0, 1, 2, 3]


def test_is_tensor():
    fn = function(["x + torch.is_tensor(y) + 2 * torch.is_tensor(s)"])
    check(fn, *operands(5, 19, 37, "cpu"), torch.ones(19), 0.5)


MANUAL = (Path(__file__).parents[3] / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_manuals_example():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], scope)
    assert_close((scope["y"], scope["peak"]), scope["gated"](scope["a"] @ scope["b"], scope["bias"], 0.5))


@pytest.mark.parametrize("loss", [F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_of_mixed_dtypes_has_eagers(loss):
    for dtypes in ((torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)):
        x, target = (torch.rand(3, 4).to(dtype) for dtype in dtypes)
        traced = evtc.trace(lambda x, target: loss(x, target), {"x": x, "target": target})
        assert traced.graph.outputs[0].dtype == loss(x, target).dtype
