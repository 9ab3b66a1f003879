"""The gradient of every op."""

import pytest
import torch

import evtc
from tests import op_cases
from tests.frontend.ops.test_op_graphs import NO_EAGER_GRADIENT
from tests.frontend.ops.test_ops import factors
from tests.gradients import check_gradients, gradients_of, leaves_like
from tests.op_cases import KINKS, ORDINARY, function, grid, groups, plain
from tests.support import operands, poisoned, randn

# Finite differences cannot follow a value that is detached, or rounded to 16 bits.
NOT_NUMERICAL = ("detach", "data", "float16", "half")
POINTWISE = [case for case in op_cases.POINTWISE if case not in NO_EAGER_GRADIENT]


def numerical(cases):
    return [case for case in cases if not any(word in case for word in NOT_NUMERICAL)]


def gradcheck(plan, *inputs):
    def call(*inputs):
        torch.manual_seed(0)
        return tuple(y for y in plan(*inputs) if y.is_floating_point())

    assert torch.autograd.gradcheck(call, leaves_like(inputs), fast_mode=True)


@pytest.mark.parametrize("case", numerical([*op_cases.POINTWISE, *op_cases.RANDOM, *op_cases.DOUBLE]))
def test_gradcheck_of_a_pointwise_op(case):
    a, b, y = (torch.rand(shape, dtype=torch.float64) * 0.5 + 0.2 for shape in [(3, 2), (2, 4), (3, 4)])
    gradcheck(evtc.Gemm(function(["x * y", case])), a + 3 * ("acosh" in case), b, y, 0.75)


@pytest.mark.parametrize("case", numerical(op_cases.STRUCTURAL))
def test_gradcheck_of_a_structural_op(case):
    _, *args = op_cases.structural_inputs().values()
    gradcheck(evtc.Gemm(function(["x * y", case], "x, y, s, w, t")), *operands(7, 12, 3, "cpu", torch.float64), *args)


def separately(cases, parameters, copies):
    """A function that gives each case its own copy of `x` and `y`, as a term added to each, so no NaN spreads."""
    names = [f"{name}{i}" for i in range(len(cases)) for name in copies]
    lines = [f"def case(accum, {parameters}, {', '.join(names)}):"]
    for i, case in enumerate(cases):
        lines += [f"x = accum + x{i}", f"y = y{i}", f"r{i} = {case}"]
    return evtc.epilogue("\n    ".join([*lines, "return " + "".join(f"r{i}, " for i in range(len(cases)))]))


def compare_with_eager(cases, parameters, a, b, y, shared, **tolerance):
    """Each case's gradients of `x` and `y`, elementwise, against float64 on the CPU."""
    inputs, weights = [each for _ in cases for each in (torch.zeros_like(y), y)], []
    fn, exact = separately(cases, parameters, "xy"), [x.cpu().double() for x in inputs]
    with poisoned():
        _, got = gradients_of(lambda *leaves: evtc.gemm(a, b, fn, *shared, *leaves), leaves_like(inputs), weights)
    shared = [x.cpu().double() if torch.is_tensor(x) and x.is_floating_point() else x for x in shared]
    shared = [x.cpu() if torch.is_tensor(x) else x for x in shared]
    for i, case in enumerate(cases):
        call = plain(case, f"x, y, {parameters}")
        _, want = gradients_of(
            lambda x, y, call=call: call(a.cpu().double() @ b.cpu().double() + x, y, *shared),
            leaves_like(exact[2 * i : 2 * i + 2]),
            [weights[i].cpu()],
        )
        for ours, theirs in zip(got[2 * i : 2 * i + 2], want, strict=True):
            # Outside an op's domain and at its poles, there is no derivative to agree on.
            defined = theirs.to(ours.dtype).isfinite()
            torch.testing.assert_close(
                ours.cpu().double()[defined],
                theirs[defined],
                msg=lambda text, case=case: f"{case}\n{text}",
                **tolerance,
            )


@pytest.mark.parametrize("group", groups(POINTWISE, 14), ids=lambda group: group[0])
def test_pointwise_ops_and_their_kinks(group, device):
    group = [case for case in group if "float16" not in case and "half" not in case]
    x, y = (each.to(device) for each in grid(KINKS + ORDINARY[:-2], KINKS + ORDINARY[:-2], torch.float32))
    cancels = any("sinc" in case for case in group)  # near 0, its slope is a difference of terms over 100
    compare_with_eager(group, "s", *factors(x), y, [0.75], rtol=1e-4, atol=2e-4 if cancels else 1e-5)


@pytest.mark.parametrize("group", groups(op_cases.STRUCTURAL, 30), ids=lambda group: group[0])
def test_structural_ops(group):
    _, y, *shared = op_cases.structural_inputs().values()
    compare_with_eager(group, "s, w, t", *operands(7, 12, 16, "cpu", torch.float64), y, shared, rtol=1e-9, atol=1e-9)


def test_activations_in_bfloat16(device):
    cases = ["F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "x.tanh()", "x.sigmoid()", "F.softplus(x)"]
    fn = function([f"({case}) * y[{i}]" for i, case in enumerate([*cases, "F.mish(x)", "F.elu(x, s)"])])
    check_gradients(fn, *operands(135, 72, 40, device), randn(8, 72, device=device), 0.75)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_rounds_the_gradient_too(dtype):
    a, b = operands(7, 12, 16, "cpu", torch.float32)
    check_gradients(lambda x, y: x.to(dtype).to(x.dtype) * y, a, b, torch.randn(7, 12))


TIES = ["x.amax(1)", "x.max(1).values", "x.min(0, keepdim=True).values", "x.max()", "x.prod(1)", "x.norm(dim=1)"]


def test_ties_and_zeros(device):
    y = torch.randint(-1, 3, (7, 4), device=device).float()
    y[0], y[1], y[2] = 0, 2, torch.tensor([0, 1, 2, -1])
    cases = [case.replace("x.", "(x + y).", 1) for case in TIES]
    compare_with_eager(cases, "s", *factors(torch.zeros_like(y)), y, [0.75], rtol=1e-5, atol=1e-6)


SLICES = op_cases.cases("""
    x[:, 1::3] * x[:, 2::3]; x[:, ::5]; x[:, 3::4] + x[:, :3]; x[1:, 2:7] * x[:-1, 4:9]; x[:, 11::7]; x[:, 5:5]
    x.flip(1)[:, ::2] * x[:, ::2]; x[::2, ::2].sum() * x[1::2, 1::2]; x[:, :11][:, ::2].sum() * x[:, :11][:, 1::2]
    sum(x[:, i : i + 4] * i for i in range(9)); x[:, ::2].sum() * x[:, ::3]; torch.cat([x, x[:2], y[:0]])
""")


def test_slices_that_overlap_interleave_and_leave_gaps():
    a, b = operands(7, 12, 16, "cpu", torch.float64)
    compare_with_eager(SLICES, "s", a, b, torch.randn(7, 12).double(), [0.75], rtol=1e-9, atol=1e-9)
