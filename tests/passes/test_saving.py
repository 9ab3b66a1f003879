"""What a forward pass saves, how accurate that leaves the gradients, and the kernels of the backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import evtc
from evtc.compiler.training import Backwards, Training
from evtc.lowering import pull
from tests.gradients import check_gradients, frozen, gradients_of, leaves_like, saved_by
from tests.support import calls_made, eager, operands, randn

M, N, K = 135, 72, 40
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def bias_gelu(accum, bias):
    return F.gelu(accum + bias)


def swiglu(accum, bias):
    gate, up = (accum + bias).chunk(2, dim=-1)
    return F.silu(gate) * up


def problem(device, dtype=BF16):
    return *operands(M, N, K, device, dtype), randn(N, device=device, dtype=dtype)


# A function, its operands' dtype, and the dtype and elements of each tensor that is saved beside inputs and outputs.
SAVED = {
    "bias": (lambda x, bias: x + bias, BF16, []),
    "relu": (lambda x, bias: F.relu(x + bias), BF16, []),
    "tanh, reshaped": (lambda x, bias: (x + bias).tanh().view(M, -1, 8), BF16, []),
    "softmax": (lambda x, bias: (x + bias).softmax(-1), BF16, []),
    "log_softmax": (lambda x, bias: (x + bias).log_softmax(-1), BF16, []),
    "the input returned": (lambda x, bias: (x + bias, F.gelu(x + bias)), BF16, []),
    "gelu": (bias_gelu, BF16, [(BF16, M * N)]),
    "gelu in float16": (bias_gelu, F16, [(F16, M * N)]),
    "gelu in float32": (bias_gelu, F32, [(F32, M * N)]),
    "a float32 result": (lambda x, bias: F.gelu(x.float() + bias), BF16, [(F32, M * N)]),
    "an fp8 result": (lambda x, bias: F.gelu(x + bias).to(torch.float8_e4m3fn), BF16, [(BF16, M * N)]),
    "swiglu": (swiglu, BF16, [(BF16, M * N)]),
    "swiglu in float16": (swiglu, F16, [(F32, M * N)]),
    "leaky relu": (lambda x, bias: F.leaky_relu(x + bias), BF16, [(torch.bool, M * N)]),
    "a chain": (lambda x, bias: F.mish(F.gelu(x * bias)).sin(), BF16, [(BF16, M * N)]),
    "half of the columns": (lambda x, bias: (F.gelu(x[:, :36]), x[:, 36:] + bias[36:]), BF16, [(BF16, M * 36)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, (N,), w), BF16, [(BF16, M * N), (F32, M)]),
    "layer_norm": (lambda x, w: F.layer_norm(x, (N,), w), BF16, [(BF16, M * N)]),
    "logsumexp": (lambda x, bias: (x + bias).logsumexp(-1), BF16, [(BF16, M * N)]),
    "amax": (lambda x, bias: F.gelu(x + bias).amax(-1), BF16, [(F32, M * N)]),
    "a function of a sum": (lambda x, bias: (x + bias).sum(-1).sin(), BF16, [(F32, M)]),
}


@pytest.mark.parametrize("case", SAVED)
def test_what_is_saved(case):
    fn, dtype, expected = SAVED[case]
    _, saved = saved_by(evtc.Gemm(fn), *leaves_like(problem("cpu", dtype)))
    assert sorted(((x.dtype, x.numel()) for x in saved), key=str) == expected
    _, saved = saved_by(evtc.Gemm(fn, recompute=True), *leaves_like(problem("cpu", dtype)))
    assert all(x.numel() <= M for x in saved)


@pytest.mark.parametrize("recompute", [None, True])
@pytest.mark.parametrize("case", [case for case in SAVED if "fp8" not in case])
def test_accuracy(case, recompute):
    fn, dtype, _ = SAVED[case]
    check_gradients(fn, *problem("cpu", dtype), via=evtc.Gemm(fn, recompute=recompute))


@pytest.mark.parametrize("recompute", [None, True])
@pytest.mark.parametrize("case", ["swiglu", "amax"])
def test_accuracy_of_kernels(case, recompute, device):
    fn, dtype, _ = SAVED[case]
    check_gradients(fn, *problem(device, dtype), via=evtc.Gemm(fn, recompute=recompute))


@pytest.mark.parametrize("case", ["amax", "logsumexp", "layer_norm"])
def test_recomputing_rounds_an_arguments_gradient_only_once(case):
    fn, (a, b, bias), weights = SAVED[case][0], problem("cpu"), []
    _, got = gradients_of(evtc.Gemm(fn, recompute=True), leaves_like((frozen(a), frozen(b), bias)), weights)
    _, want = gradients_of(lambda *t: eager(fn, *t), leaves_like((a, b, bias), torch.float64), weights)
    assert (got[0] - want[0]).norm() < 1.2 * (want[0].to(BF16) - want[0]).norm()


@pytest.mark.parametrize("recompute", [None, True])
def test_cross_entropy_of_confident_predictions(recompute):
    def loss(logits, target):
        return F.cross_entropy(logits, target)

    b, target = F.normalize(torch.randn(K, N), dim=0), torch.randint(N, (M,))
    a = 9 * b.T[target] + 0.3 * torch.randn(M, K)
    check_gradients(loss, a.to(BF16), b.to(BF16), target, via=evtc.Gemm(loss, recompute=recompute))


@pytest.mark.parametrize(
    "fn", [lambda x: F.gelu(x) * 2**-10, lambda x: (x * 2**-10) * (x * 2**-20)], ids=["gelu", "square"]
)
def test_a_float16_intermediate_does_not_overflow(fn, device):
    a = torch.full((8, 16), 128.0, dtype=F16, device=device)
    weights = [torch.full((8, 8), 0.25, device=device)]
    got = gradients_of(evtc.Gemm(fn), leaves_like((a, a.T)), weights)
    want = gradients_of(lambda a, b: fn(a @ b), leaves_like((a, a.T), torch.float64), weights)
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("still", "kept", "gemms"), [((), "ab", 2), ((0,), "a", 1), ((1,), "b", 1), ((0, 1), "", 0)])
def test_a_frozen_operand_costs_no_gemm_and_saves_nothing(still, kept, gemms):
    a, b, bias = leaves_like([frozen(x) if i in still else x for i, x in enumerate(problem("cpu"))])
    y = evtc.gemm(a, b, lambda x, bias: x + bias, bias)
    assert [id(x) for x in y.grad_fn.saved_tensors] == [id({"a": a, "b": b}[name]) for name in kept]
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == gemms * 2 * M * N * K


@pytest.mark.parametrize(
    ("fn", "stores"),
    [(lambda x, bias: x + bias, 0), (swiglu, 2), (lambda x, bias: F.silu((x + bias)[:, ::2]) * (x + bias)[:, 1::2], 1)],
    ids=["bias", "halves", "interleaved"],
)
def test_the_backward_is_one_pass_and_a_finisher(fn, stores):
    a, b, bias = leaves_like((*operands(4096, 1024, 256, "meta"), randn(1024, device="meta")))
    compiled = evtc.Gemm(fn, arch="sm_90a").compile(a, b, bias)
    first, _ = compiled.backward_kernels
    assert "Tree1" not in first.source and first.source.count("Store<") == stores
    assert "saved for backward: a bfloat16[4096, 256], b bfloat16[256, 1024]" in repr(compiled)
    with torch.no_grad():
        assert not evtc.Gemm(fn, arch="sm_90a").compile(a, b, bias).backward_kernels


def test_a_misaligned_backward_gemm_is_not_left_to_cublas():
    def gemms(n):
        compiled = evtc.Linear(arch="sm_90a").compile(
            *leaves_like([randn(rows, 256, device="meta") for rows in (4096, n)])
        )
        return sum("hopper" in kernel.name for kernel in compiled.backward_kernels)

    assert (gemms(1024), gemms(1001)) == (0, 2)


def test_misaligned_operands(device):
    check_gradients(None, *operands(1024, 1001, 72, device))


def test_a_saving_goes_with_the_text_of_a_graph_to_other_sizes():
    a, b, bias = leaves_like(problem("meta", F32))
    described = evtc.Gemm(swiglu, arch="sm_90a")._planner.describe(
        ("a", "b", False), (a, b), [(swiglu, [bias], {})], None
    )
    training = Training.load(described.training.dump(), described.compiled)
    for rows in (1, 19):
        tensors = *operands(rows, N, K, "cpu", F32), torch.randn(N)
        outputs, weights = training.forward([*tensors], {}), []
        want = gradients_of(lambda *t: eager(swiglu, *t), leaves_like(tensors), weights)
        got = Backwards(training, tensors)([[*tensors, *outputs][i] for i in training.saved], {}, weights)
        torch.testing.assert_close((outputs[:1], got), want, rtol=1e-4, atol=1e-4)


def test_many_arguments_gradients_do_not_each_compute_the_whole_chain(monkeypatch):
    def polynomial(x, *coefficients):
        y = x.tanh()
        for each in coefficients:
            y = y * each + 0.1
        return y

    def steps(count):
        taken.clear()
        check_gradients(polynomial, *operands(3, 4, 5, "cpu", F32), *(1 + 0.01 * torch.randn(count, 4)), floor=1e-5)
        return len(taken)

    taken, step = [], pull._Loop.step
    monkeypatch.setattr(pull._Loop, "step", lambda *args: taken.append(0) or step(*args))
    assert steps(240) < 2.5 * steps(120)


def test_planning_does_work_in_proportion_to_the_function():
    def step(steps):
        def deep(x, bias):
            for _ in range(steps):
                x = torch.tanh(x) * bias + x
            return x

        evtc.gemm(
            *leaves_like(operands(3, 4, 5, "cpu", F32)), deep, torch.randn(4, requires_grad=True)
        ).sum().backward()

    step(3)  # what is done only once
    assert calls_made(step, 200) < 5 * calls_made(step, 50)


def test_a_batch_norm_saves_none_of_its_own_steps_rounded(device):
    def fn(z, weight, bias, mean, variance):
        return F.batch_norm(z, mean, variance, weight, bias)

    a, b = randn(130, 200, device=device), frozen(torch.eye(200, device=device, dtype=torch.bfloat16))
    weight, bias, mean, variance = randn(4, 200, device=device).unbind()
    check_gradients(fn, a, b, weight, bias, frozen(mean), frozen(variance.abs() + 0.5))
