"""How a call behaves under PyTorch's autograd."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import evtc
from tests.gradients import check_against, check_gradients, frozen, gradients_of, leaves_like, saved_by
from tests.support import assert_accurate, eager, operands, randn

M, N, K = 135, 72, 40


def bias_gelu(accum, bias):
    return F.gelu(accum + bias)


def bias_dropout(accum, bias):
    return F.dropout(accum + bias, 0.5)


def squared_relu(accum):
    return F.relu(accum) ** 2


def problem(device, dtype=torch.bfloat16):
    return *operands(M, N, K, device, dtype), randn(N, device=device, dtype=dtype)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def assert_agrees(ours, theirs, *inputs):
    weights = []
    assert_close(*(gradients_of(call, leaves_like(inputs), weights) for call in (ours, theirs)))


@pytest.mark.parametrize("still", [(), (0,), (1,), (2,)], ids=str)
def test_three_gradients(still, device):
    check_gradients(bias_gelu, *[frozen(x) if i in still else x for i, x in enumerate(problem(device))])


def test_every_kind_of_broadcast_in_one_pass(device):
    def fn(accum, row, col, scale, full, batch):
        return F.silu(accum * row + col) * scale + full * batch

    args = [randn(*shape, device=device) for shape in [(3, M, 1), (N,), (), (M, N), (3, 1, 1)]]
    check_gradients(fn, *operands(M, N, K, device, batch=(3,)), *args, floor=2e-2)


def test_the_gradient_of_relu_at_zero_is_zero(device):
    a, b = leaves_like((torch.zeros(M, K, device=device), torch.ones(K, N, device=device)))
    evtc.gemm(a, b, F.relu).sum().backward()
    assert not a.grad.any() and not b.grad.any()


@pytest.mark.parametrize("use", [torch.sum, lambda y: y.mean(0), lambda y: y.T.contiguous(), lambda y: y[1:, ::2]])
def test_expanded_and_strided_gradients(use, device):
    def step(gemm):
        return lambda a, b: use(gemm(a, b).float().bfloat16())

    ours, theirs = step(lambda a, b: evtc.gemm(a, b, squared_relu)), step(lambda a, b: squared_relu(a @ b))
    inputs, weights = operands(M, N, K, device), []
    results = [gradients_of(call, leaves_like(inputs), weights)[1] for call in (ours, theirs)]
    want = gradients_of(lambda a, b: use(squared_relu(a @ b)), leaves_like(inputs, torch.float64), weights)[1]
    assert_accurate(results[0], want, results[1])


@pytest.mark.parametrize("fn", [None, squared_relu])
def test_a_gradient_with_no_strides(fn, device):
    def total(gemm):
        return lambda a, b: gemm(a, b).sum()

    check_against(total(evtc.Gemm(fn)), total(lambda a, b: eager(fn, a, b)), *operands(M, N, K, device), floor=4e-3)


SHAPES = [
    [(5,), (5, 4)], [(3, 5), (5,)], [(5,), (5,)], [(2, 3, 3, 5), (5, 4)], [(3, 5), (2, 5, 4)], [(5,), (2, 5, 4)],
    [(2, 1, 3, 5), (6, 5, 4)], [(2, 3, 5), (5,)], [(0, 5), (5, 4)], [(3, 0), (0, 4)], [(3, 5), (5, 0)],
    [(1, 1), (1, 1)], [(0, 3, 5), (1, 5, 4)],
]  # fmt: skip


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("recompute", [None, True])
def test_batches_vectors_and_empty_operands(shapes, recompute):
    a, b, bias = doubles(*shapes, ())
    assert_agrees(evtc.Gemm(bias_gelu, recompute=recompute), lambda *t: eager(bias_gelu, *t), a, b, bias)
    weight = b.mT.contiguous() if b.dim() > 1 else b
    linear = evtc.Linear(bias_gelu, recompute=recompute)
    assert_agrees(linear, lambda a, w, bias: bias_gelu(a @ (w.mT if w.dim() > 1 else w), bias), a, weight, bias)


def test_a_dimension_that_broadcasts_in_one_call_and_not_in_the_next():
    for shapes in [[(3, 5), (1, 4)], [(3, 5), (3, 4)], [(1, 5), (3, 4)], [(3, 5), (3, 1)], [(1, 5), (1, 1)]]:
        a, bias, b = doubles(*shapes, (5, 4))
        assert_agrees(evtc.Gemm(bias_gelu), lambda *t: eager(bias_gelu, *t), a, b, bias)
        assert_agrees(lambda a, b, c: evtc.gemm(a, b, bias_gelu, c), lambda *t: eager(bias_gelu, *t), a, b, bias)


@pytest.mark.parametrize("layout", ["rr", "rc", "cr", "cc"])
def test_gradients_are_laid_out_as_their_operands(layout):
    a, b = operands(M, N, K, "cpu", layout=layout)
    assert [g.stride() for g in check_gradients(squared_relu, a, b)] == [a.stride(), b.stride()]
    gradients = check_against(evtc.Linear(squared_relu), lambda x, weight: squared_relu(x @ weight.T), a, b.T)
    assert [g.stride() for g in gradients] == [a.stride(), b.T.stride()]


@pytest.mark.parametrize("still", [(), (1,)], ids=str)
def test_a_tuple_of_weights(still, device):
    weights = tuple(randn(n, K, device=device) for n in (32, 16, 24))
    weights = tuple(frozen(w) if i in still else w for i, w in enumerate(weights))
    gradients = check_against(
        evtc.linear, lambda x, w: F.linear(x, torch.cat(w)), randn(3, 45, K, device=device), weights
    )
    assert all(g.is_contiguous() for g in gradients)


def test_tuples_of_batches_and_a_tensor_given_twice():
    a, first, second = doubles((3, 5), (2, 5, 4), (2, 5, 2))
    assert_agrees(evtc.Gemm(torch.tanh), lambda *t: eager(torch.tanh, *t), a, (first, second))

    def fn(accum, x):
        return accum[:, 2:5] * x

    assert_agrees(lambda x: evtc.gemm(x, (x, x), fn, x), lambda x: eager(fn, x, (x, x), x), *doubles((3, 3)))


def several(accum, bias, other):
    return {
        "gelu": F.gelu(accum + bias),
        "sum": accum.sum(-1),
        "other": other,
        "mask": accum > 0,
        "held": accum.detach(),
    }


@pytest.mark.parametrize("used", [["gelu"], ["sum"], ["other"], ["sum", "other"], ["gelu", "sum", "other"]], ids=str)
def test_unused_outputs(used):
    inputs = doubles((3, 5), (5, 4), (4,), (2,))
    found = []
    for call in (evtc.Gemm(several), lambda *t: eager(several, *t)):
        leaves = leaves_like(inputs)
        outputs = call(*leaves)
        sum(outputs[name].square().sum() for name in used).backward()
        found.append(([x.grad for x in leaves], [y.requires_grad for y in outputs.values()]))
    assert_close(*found)


def test_steps_give_zeros_and_detached_inputs_give_none():
    a, b, bias, scale = leaves_like(doubles((3, 5), (5, 4), (4,), (4,)))
    evtc.gemm(
        a, b, lambda x, bias, scale: x * scale.detach() + bias.floor() * bias.sign(), bias, scale
    ).sum().backward()
    assert scale.grad is None and bias.grad.tolist() == [0] * 4
    assert evtc.gemm(a, b, torch.sign).requires_grad and not evtc.gemm(a, b, torch.detach).requires_grad
    with torch.no_grad():
        assert saved_by(evtc.Gemm(bias_gelu), a, b, bias)[1] == []


def test_tensors_from_closures_and_modules():
    def call(gemm, a, b, shift):
        def fn(accum):
            return norm(accum + shift)

        return gemm(a, b, fn)

    norm = torch.nn.LayerNorm(4).double()
    inputs, found = doubles((3, 5), (5, 4), (4,)), []
    for gemm in (evtc.gemm, lambda a, b, fn: fn(a @ b)):
        leaves = leaves_like(inputs)
        found.append(torch.autograd.grad(call(gemm, *leaves).sin().sum(), [*leaves, *norm.parameters()]))
    assert_close(*found)


def test_a_scalar_on_the_cpu_gets_its_gradient_there(device):
    a, b = operands(M, N, K, device, torch.float32)
    (*_, gradient) = check_gradients(lambda x, scale: (x * scale).tanh(), a, b, torch.tensor(0.5), floor=1e-4)
    assert gradient.is_cpu


def test_quantised_operands():
    a, b = operands(M, N, K, "cpu", torch.int8)
    check_gradients(lambda x, scale: (x * scale).tanh(), a, b, torch.rand(N) * 1e-4)
    a, b = leaves_like(operands(M, N, K, "cpu", torch.float8_e4m3fn))
    got, want = (torch.autograd.grad(y.sum(), (a, b)) for y in (evtc.gemm(a, b, F.gelu), eager(F.gelu, a, b)))
    assert_close([g.float() for g in got], [g.float() for g in want], rtol=0.13, atol=0.01)
    assert got[0].dtype == a.dtype


def test_the_backward_has_the_numbers_of_its_own_forward():
    a, b = leaves_like(doubles((3, 5), (5, 4)))
    first, second = (evtc.gemm(a, b, lambda x, scale: x * scale, scale).sum() for scale in (2.0, 3.0))
    assert_close(1.5 * torch.autograd.grad(first, a)[0], torch.autograd.grad(second, a)[0])


def test_retain_graph(device):
    leaves = leaves_like(problem(device))
    y = evtc.gemm(*leaves[:2], bias_gelu, leaves[2])
    g = torch.randn_like(y)
    first = torch.autograd.grad(y, leaves, g, retain_graph=True)
    assert_close(torch.autograd.grad(y, leaves, g), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(y, leaves, g)


def test_a_change_in_place_is_followed_or_noticed():
    assert_agrees(
        lambda *t: evtc.Gemm(bias_gelu)(*t).mul_(2), lambda *t: 2 * eager(bias_gelu, *t), *doubles((3, 5), (5, 4), (4,))
    )
    for change in (lambda y, b: y.add_(1), lambda y, b: b.detach().add_(1)):
        a, b = leaves_like(doubles((3, 5), (5, 4)))
        y = evtc.gemm(a, b, F.relu)
        change(y, b)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_result_is_freed_without_the_garbage_collector():
    leaves = leaves_like(doubles((3, 5), (5, 4)))
    evtc.gemm(*leaves, F.relu)
    gc.disable()
    try:
        result = weakref.ref(evtc.gemm(*leaves, F.relu))
        assert result() is None
    finally:
        gc.enable()


def test_a_new_shape_keeps_no_argument_until_a_collection():
    def step(rows):
        a, b, residual, scale = leaves_like(doubles((rows, 5), (5, 4), (rows, 4), (rows, 1)))
        evtc.gemm(a, b, lambda x, residual: F.gelu(x) * scale + residual, residual).sum().backward()
        return [weakref.ref(x) for x in (a, b, residual, scale)]

    step(2)
    gc.disable()
    try:
        assert [ref() for ref in step(3)] == [None] * 4
    finally:
        gc.enable()


def test_weight_tying_and_accumulation_over_batches_of_any_size():
    def gradients(mlp, loss):
        embedding, weight, bias = leaves = leaves_like(inputs)
        for tokens in batches:
            x = F.embedding(tokens, embedding)
            hidden = mlp(x, weight, weight.T, bias_gelu, bias, then=lambda y, x=x: y + x)
            loss(hidden.mul_(2), embedding, tokens.roll(1), reduction="sum").div_(4).backward()
        return [x.grad for x in leaves]

    def mlp(x, w1, w2, fn, bias, then):
        return then(F.linear(fn(F.linear(x, w1), bias), w2))

    def loss(x, weight, target, reduction):
        return F.cross_entropy(F.linear(x, weight), target, reduction=reduction)

    inputs, batches = doubles((9, 5), (7, 5), (7,)), [torch.randint(9, (n,)) for n in (6, 1, 0, 6, 5)]
    assert_close(gradients(evtc.mlp, evtc.linear_cross_entropy), gradients(mlp, loss))


def test_a_loss_scale_that_overflows_shows_in_the_gradients():
    x, weight = leaves_like([randn(*shape, device="cpu", dtype=torch.float16) for shape in [(M, K), (N, K)]])
    loss = evtc.linear_cross_entropy(x, weight, torch.randint(N, (M,))).float()
    for scale, is_finite in [(2.0**10, True), (2.0**30, False)]:
        gradients = torch.autograd.grad(loss * scale, (x, weight), retain_graph=True)
        assert [bool(g.isfinite().all()) for g in gradients] == [is_finite] * 2


def test_unusual_gradients():
    def uses(y, sparse):
        return F.embedding(torch.tensor([0, 2]), y[0], sparse=sparse), torch._neg_view(y[1])

    def two(x):
        return x.tanh(), x.sin()

    inputs = doubles((3, 5), (5, 4))
    assert_agrees(lambda a, b: uses(evtc.gemm(a, b, two), True), lambda a, b: uses(two(a @ b), False), *inputs)
    a, b = leaves_like(inputs)
    assert not torch.autograd.grad(evtc.gemm(a, b, torch.tanh).sgn().sum(), a)[0].any()


def test_what_is_refused():
    a, b = leaves_like(doubles((3, 5), (5, 4)))
    with pytest.raises(evtc.OperandError, match="create_graph"):
        torch.autograd.grad(evtc.gemm(a, b, F.gelu).sum(), a, create_graph=True)
    with pytest.raises(evtc.OperandError, match="is_grads_batched"):
        torch.autograd.grad(evtc.gemm(a, b, F.gelu), a, *doubles((2, 3, 4)), is_grads_batched=True)
    with pytest.raises(evtc.OperandError, match=r"torch\.func"):
        torch.func.grad(lambda a: evtc.gemm(a, b).sum())(a)
    with pytest.raises(evtc.OperandError, match=r"torch\.func"):
        torch.vmap(lambda x: evtc.gemm(a, b) * x)(torch.ones(2))


def test_autocast(device):
    def layer(linear):
        def call(x, weight, bias):
            with torch.autocast(device, torch.bfloat16):
                return linear(x, weight, bias)

        return call

    ours = layer(lambda x, weight, bias: evtc.linear(x, weight, bias_gelu, bias.bfloat16()))
    a, b, bias = problem(device, torch.float32)
    check_against(ours, layer(lambda *t: F.gelu(F.linear(*t))), a, b.T, bias)


def assert_dropout_agrees(y, gradients, a, b, bias, g):
    kept = (y != 0).double() * 2
    assert 0.9 < kept.mean() < 1.1
    leaves = leaves_like((a, b, bias), torch.float64)
    want = torch.autograd.grad((leaves[0] @ leaves[1] + leaves[2]) * kept, leaves, g.double())
    assert_accurate(gradients, want, floor=4e-3)


def test_dropout_is_the_same_under_checkpointing_and_any_tiling(device):
    inputs, g, found = problem(device), randn(M, N, device=device), []
    plans = [evtc.Gemm(bias_dropout, config=config) for config in (None, "portable")]
    checkpointed = [lambda *t, r=r: checkpoint(plans[0], *t, use_reentrant=r) for r in (False, True)]
    for call in [*plans, *checkpointed]:
        leaves = leaves_like(inputs)
        torch.manual_seed(1)
        y = call(*leaves)
        y.backward(g)
        found.append((y == 0, [x.grad for x in leaves]))
        assert_close(found[-1], found[0], rtol=0, atol=0)
    assert_dropout_agrees(y, found[0][1], *inputs, g)
    assert [x.numel() for x in saved_by(plans[0], *leaves)[1]] == [2]


def test_threads(device):
    def step(inputs):
        leaves = leaves_like(inputs)
        return torch.autograd.grad(evtc.gemm(*leaves[:2], bias_gelu, leaves[2]), leaves, g)

    problems, g = [problem(device) for _ in range(16)], randn(M, N, device=device)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(step, problems)), list(map(step, problems)), rtol=0, atol=0)


@pytest.mark.cuda
def test_a_side_stream():
    inputs, g, plan = problem("cuda"), randn(M, N, device="cuda"), evtc.Gemm(bias_gelu)
    want = gradients_of(plan, leaves_like(inputs), [g])
    late, late_g, stream = [torch.zeros_like(x) for x in inputs], torch.zeros_like(g), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would find zeros
        for to, x in zip([*late, late_g], [*inputs, g], strict=True):
            to.copy_(x)
        got = gradients_of(plan, leaves_like(late), [late_g])
    stream.synchronize()
    assert_close(got, want, rtol=0, atol=0)


@pytest.mark.cuda
def test_cuda_graphs_of_two_forwards_and_then_their_backwards():
    plan, g = evtc.Gemm(bias_dropout), randn(M, N, device="cuda")
    problems = [leaves_like(problem("cuda")) for _ in range(2)]
    gradients_of(plan, leaves_like(problems[0]), [g])
    graphs, ys, gradients = [torch.cuda.CUDAGraph() for _ in range(4)], {}, {}
    for graph, i in zip(graphs, [0, 1, 1, 0], strict=True):
        with torch.cuda.graph(graph):
            if i in ys:
                gradients[i] = torch.autograd.grad(ys[i], problems[i], g, retain_graph=True)
            else:
                ys[i] = plan(*problems[i])
    masks = []
    for _ in range(2):
        for graph in graphs:
            graph.replay()
        for i in range(2):
            assert_dropout_agrees(ys[i], gradients[i], *problems[i], g)
            masks.append(ys[i] == 0)
    assert not any(torch.equal(mask, other) for i, mask in enumerate(masks) for other in masks[:i])


@pytest.mark.cuda
def test_a_whole_step_in_one_cuda_graph():
    def step():
        hidden = evtc.mlp(x, w1, w2, bias_gelu, bias)
        return torch.autograd.grad(evtc.linear_cross_entropy(hidden, w1, target), (x, w1, w2, bias))

    x, w1, w2, bias = leaves_like([randn(*shape, device="cuda") for shape in [(M, K), (N, K), (K, N), (N,)]])
    target, graph = torch.randint(N, (M,), device="cuda"), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        got = step()
    x.detach().normal_()
    graph.replay()
    assert_close(got, step())


def test_the_manuals_example():
    manual, scope = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], scope)
    x, w1, bias, w2 = (scope[name] for name in ("x", "w1", "bias", "w2"))
    assert_close(scope["y"], F.linear(F.gelu(F.linear(x, w1, bias)), w2))
    assert all(scope[name].grad.any() for name in ("x", "w1", "bias", "w2"))
