"""What a plan remembers between calls, what it refuses, and how it lives beside the rest of PyTorch."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import evtc
from evtc.api import planner
from tests.support import assert_accurate, check, exact, operands, randn


def bias_relu(accum, bias):
    return F.relu(accum + bias)


def scaled(accum, scale):
    return accum * scale


@pytest.fixture
def parses(monkeypatch):
    """Grows by one for each call that is planned afresh."""
    seen, parse = [], planner.parse
    monkeypatch.setattr(planner, "parse", lambda *args: seen.append(None) or parse(*args))
    return seen


def test_new_tensors_and_numbers_of_a_known_signature_plan_nothing(device, parses):
    plan = evtc.Gemm(scaled)
    # The first size that changes is traced into two templates.
    for m, scale, count in [(72, 2.0, 1), (136, 3.0, 2), (72, -1.5, 0), (136, 0.25, 0)]:
        parses.clear()
        check(scaled, *operands(m, 40, 24, device), scale, via=plan)
        assert len(parses) == count


def test_a_lambda_made_again_plans_nothing_and_reads_its_own_cell(device, parses):
    def times(scale):
        return lambda accum: accum * scale

    for scale in (2.0, 3.0):
        check(times(scale), *operands(72, 40, 24, device))
    assert len(parses) == 1


def test_static_arguments_alternate_without_planning_again(device, parses):
    def maybe_bias(accum, bias):
        return accum if bias is None else F.relu(accum + bias)

    a, b = operands(72, 40, 24, device)
    for bias in [None, randn(40, device=device)] * 2:
        check(maybe_bias, a, b, bias)
    assert len(parses) == 2


def test_plans_are_kept_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(planner, "_CALLS", 3)
    plan = evtc.Gemm()
    for m in [*range(1, 8), 1]:
        check(None, *operands(m, 8, 8, "cpu"), via=plan)
    assert len(plan._planner._calls) == 3


def test_no_tensor_is_kept_alive(device):
    def call():
        a, b = operands(72, 40, 24, device)
        bias, out = randn(40, device=device), randn(72, 40, device=device)
        results = [evtc.gemm(a, b, lambda accum: F.relu(accum + bias)), evtc.gemm(a, b, bias_relu, bias, out=out)]
        return [weakref.ref(tensor) for tensor in (a, b, bias, *results)]

    references = call()
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_a_used_plan_can_be_copied_and_pickled(device):
    args = (*operands(72, 40, 24, device), randn(40, device=device))
    plan = evtc.Gemm(bias_relu, precise=True)
    want = plan(*args)
    for twin in (copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert twin.options == plan.options and torch.equal(twin(*args), want)


def test_the_default_dtype_is_read_on_each_call():
    a, b = operands(9, 8, 8, "cpu", torch.int8)
    assert evtc.gemm(a, b, scaled, 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert evtc.gemm(a, b, scaled, 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_only_a_random_function_draws_from_the_generator():
    def unused(accum):
        F.dropout(accum, 0.5)
        return accum

    a, b = operands(72, 40, 24, "cpu")
    state = torch.get_rng_state()
    evtc.gemm(a, b, unused)
    assert torch.equal(state, torch.get_rng_state())
    evtc.gemm(a, b, lambda accum: F.dropout(accum, 0.5))
    assert not torch.equal(state, torch.get_rng_state())


def test_threads_share_a_plan(device):
    plan = evtc.Gemm(bias_relu)
    jobs = [(*operands(136 + 8 * (i % 3), 40, 24, device), randn(40, device=device)) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda job: [plan(*job) for _ in range(5)], jobs))
    for job, each in zip(jobs, results, strict=True):
        assert_accurate(each, [exact(bias_relu, *job)] * 5)


@pytest.mark.cuda
def test_a_call_runs_on_the_current_stream():
    a, b = operands(264, 200, 136, "cuda")
    late = torch.zeros_like(a)
    evtc.gemm(late, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would run before the copy
        got = evtc.gemm(late.copy_(a), b)
    torch.cuda.synchronize()
    assert_accurate(got, exact(None, a, b))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(264, 200, 136), (5, 19, 37), (16, 136, 8192)], ids=["plain", "copied", "split"])
def test_a_cuda_graph_replays_with_new_data_and_device_scalars(shape):
    a, b = operands(*shape, "cuda")
    scale, graph = torch.tensor(2.0, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which refuses any synchronisation, in this first call too
        got = evtc.Gemm(scaled)(a, b, scale)
    for value in (2.0, -0.5):
        scale.fill_(value), a.normal_(), got.fill_(torch.nan)
        graph.replay()
        assert_accurate(got, exact(scaled, a, b, scale))


@pytest.mark.cuda
def test_each_replay_of_a_cuda_graph_has_its_own_dropout_mask():
    a, b = operands(264, 200, 136, "cuda")
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        got = evtc.gemm(a, b, lambda accum: F.dropout(accum, 0.5))
    for _ in range(2):
        graph.replay()
        masks.append(got == 0)
    assert 0.45 < (masks[0] != masks[1]).float().mean() < 0.55


def ones(*shape, dtype=torch.bfloat16, **options):
    return torch.ones(shape, dtype=dtype, **options)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "a list": (lambda: evtc.gemm([[1.0]], ones(8, 8)), "`a` must be a tensor, not list"),
    "no b": (lambda: evtc.gemm(ones(8, 8), None), "`b` must be a tensor, not NoneType"),
    "no weights": (lambda: evtc.linear(ones(8, 8), ()), "`weight` is empty"),
    "a scalar": (lambda: evtc.gemm(ones(), ones(8, 8)), "`a` has no dimensions"),
    "K": (lambda: evtc.linear(ones(4, 8), ones(8, 4)), r"`x` \(4, 8\) and `weight` \(8, 4\) cannot be multiplied"),
    "K of a part": (lambda: evtc.gemm(ones(4, 8), (ones(8, 4), ones(9, 4))), r"`b\[1\]` \(9, 4\)"),
    "vectors joined": (lambda: evtc.gemm(ones(4, 8), (ones(8), ones(8))), "joined along N"),
    "batches": (lambda: evtc.gemm(ones(2, 4, 8), ones(3, 8, 4)), "do not broadcast"),
    "two dtypes": (lambda: evtc.gemm(ones(8, 8), ones(8, 8).half()), "`a` is torch.bfloat16, but `b` is torch.float16"),
    "complex": (lambda: evtc.gemm(*[ones(8, 8, dtype=torch.complex64)] * 2), "`a` is torch.complex64"),
    "an argument of another dtype": (
        lambda: evtc.gemm(ones(8, 8), ones(8, 8), scaled, ones(8, dtype=torch.uint16)),
        "`scale` is torch.uint16",
    ),
    "freed memory": (lambda: evtc.gemm(ones(8, 8), freed(ones(8, 8))), "`b` has no memory"),
    "no function": (lambda: evtc.linear(ones(8, 8), ones(8, 8), bias=ones(8)), "`bias` was given, but no function"),
    "two devices": (lambda: evtc.gemm(ones(8, 8), ones(8, 8, device="meta")), "`b` is on meta, but `a` is on cpu"),
    "an argument's device": (
        lambda: evtc.gemm(*[ones(8, 8, device="meta")] * 2, bias_relu, ones(8)),
        "`bias` is on cpu",
    ),
    "sparse": (lambda: evtc.gemm(ones(8, 8).to_sparse(), ones(8, 8)), "`a` is a sparse"),
    "a sparse argument": (lambda: evtc.gemm(ones(8, 8), ones(8, 8), bias_relu, ones(8).to_sparse()), "`bias` is a sp"),
    "vmap": (lambda: torch.vmap(lambda a: evtc.gemm(a, ones(8, 8)))(ones(2, 8, 8)), "torch.func"),
    "`out` with a gradient": (
        lambda: evtc.gemm(ones(8, 8), ones(8, 8), bias_relu, ones(8, requires_grad=True), out=ones(8, 8)),
        "`bias` requires a gradient",
    ),
    "an old GPU": (lambda: evtc.Gemm(arch="sm_75"), "Ampere"),
    "no arch": (lambda: evtc.Gemm(arch=90), "sm_90a"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_operands_are_refused_by_name(case):
    evtc.gemm(ones(8, 8), ones(8, 8)), evtc.gemm(ones(8, 8), ones(8, 8), bias_relu, ones(8))  # plans to be misled by
    call, message = REFUSED[case]
    with pytest.raises(evtc.OperandError, match=message):
        call()


def test_a_gradient_is_never_dropped_by_a_plan_made_without_one():
    a, b = ones(8, 8), ones(8, 8, requires_grad=True)
    with torch.no_grad():
        evtc.gemm(a, b)
    assert evtc.gemm(a, b).requires_grad
    evtc.gemm(a, a)
    with forward_ad.dual_level(), pytest.raises(evtc.OperandError, match="`a` has a tangent"):
        evtc.gemm(forward_ad.make_dual(a, a), a)


def test_a_result_that_can_have_no_gradient_is_not_refused():
    assert evtc.gemm(ones(8, 8), ones(8, 8, requires_grad=True), lambda accum: accum > 0).all()


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [((), {}, "bias"), ((ones(8),), {"bais": 1}, "bais"), ((ones(7),), {}, r"accum \+ bias")],
    ids=["missing", "unknown", "shape"],
)
def test_bad_arguments_are_refused_by_name(args, kwargs, message):
    evtc.gemm(ones(8, 8), ones(8, 8), bias_relu, ones(8))
    with pytest.raises(evtc.EvtcError, match=message):
        evtc.gemm(ones(8, 8), ones(8, 8), bias_relu, *args, **kwargs)


def test_a_function_may_name_its_parameters_as_the_call_does():
    def shadowing(accum, a, b, fn, self):
        return accum * a + b * fn - self

    assert (evtc.Gemm(shadowing)(ones(8, 8), ones(8, 8), a=2, b=3, fn=4, self=5) == 23).all()
    assert (evtc.gemm(ones(8, 8), ones(8, 8), shadowing, a=2, b=3, fn=4, self=5) == 23).all()
