"""A gradient is its owner's alone: adding to it or scaling it in place changes no other tensor.

Most calls are in float64, which builds no kernel, and shares memory just as the other dtypes do.
"""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import evtc
from tests.pytorch.conftest import fresh_dynamo  # noqa: F401
from tests.pytorch.kinds import KINDS, K, M, N, add, bend, wanting
from tests.support import assert_accurate, randn


@pytest.fixture(params=["eager", "aot_eager"])
def prepare(request):
    return (lambda fn: fn) if request.param == "eager" else partial(torch.compile, backend="aot_eager", fullgraph=True)


def leaves(*shapes, device, dtype=torch.float64):
    return [randn(*shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def assert_apart(gradients, *others):
    """Each gradient is scaled in turn."""
    tensors = [*gradients, *others]
    for gradient in gradients:
        rest = [x for x in tensors if x is not gradient]
        assert len(rest) == len(tensors) - 1
        before = [(x.clone(), x._version) for x in rest]
        gradient.mul_(3)
        assert all(
            torch.equal(x, old) and x._version == version for x, (old, version) in zip(rest, before, strict=True)
        )


def assert_owned(fused, stock, tensors):
    """Under `autograd.grad`, and under three backward passes of one graph from a view of one gradient."""
    inputs, y, exact = wanting(tensors), fused(*tensors), stock(*tensors)
    g = torch.randn(y.numel(), device=y.device, dtype=y.dtype)
    want, before = torch.autograd.grad(exact.flatten(), inputs, g), g.clone()
    found = torch.autograd.grad(y.view(-1) if y.is_contiguous() else y.flatten(), inputs, g)
    assert_close(found, want)
    assert_apart(found, g, y.detach())
    for _ in range(3):
        fused(*tensors).flatten().backward(g)
    assert torch.equal(g, before)
    assert_close([x.grad for x in inputs], [3 * each for each in want])
    assert_apart([x.grad for x in inputs], g)


def test_two_layers_on_one_row(device, prepare):
    f, h = (evtc.nn.FusedLinear(8, 4, device=device) for _ in range(2))
    x, ones = torch.ones(1, 8, device=device), torch.ones(4, device=device)
    both = prepare(lambda x: f(x) + h(x))
    for _ in range(4):
        (both(x) * ones).sum().backward()
    assert f.bias.grad.tolist() == h.bias.grad.tolist() == [4] * 4
    assert_apart([p.grad for layer in (f, h) for p in layer.parameters()])


@pytest.mark.parametrize("fn", [lambda z, r: z + 1.0 * r, lambda z, r: z + r / 1, lambda z, r: z - (-r)])
def test_views_of_leaves_whose_gradients_simplify_to_the_outputs(fn, device, prepare):
    x, w, p, q = leaves((1, 8), (8, 4), (4,), (4,), device=device)
    both = prepare(lambda p, q: evtc.gemm(x, w, fn, p[None]) + evtc.gemm(x, w, fn, q[None]))
    for _ in range(4):
        (both(p, q) * torch.ones(4, device=device)).sum().backward()
    assert p.grad.tolist() == q.grad.tolist() == [4] * 4
    assert_apart([p.grad, q.grad])


def test_the_given_gradient_is_left_alone(device, prepare):
    layer, g = evtc.nn.FusedLinear(8, 4, device=device), torch.ones(1, 4, device=device)
    y = prepare(layer)(torch.ones(1, 8, device=device))
    y.backward(g, retain_graph=True)
    y.backward(g)
    assert g.tolist() == [[1] * 4] and layer.bias.grad.tolist() == [2] * 4


@pytest.mark.parametrize("fn", [add, bend])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind(name, fn, device, prepare):
    kind = KINDS[name]
    assert_owned(prepare(lambda *tensors: kind.fused(fn, *tensors)), partial(kind.stock, fn), kind.tensors(device))


TWO_ARGUMENTS = {
    "residuals": (lambda z, p, q: z + p + q, M, (M, N)),
    "residuals under an activation": (lambda z, p, q: (z + p + q).tanh(), M, (M, N)),
    "biases": (lambda z, p, q: z + p + q, M, (N,)),
    "biases of one row": (lambda z, p, q: z + p + q, 1, (N,)),
    "flat residuals": (lambda z, p, q: z + p.view(M, N) + q.view(M, N), M, (M * N,)),
    "a reshaped result": (lambda z, p, q: (z + p + q).view(M, 2, -1), M, (M, N)),
}
CALLS = {
    "linear": lambda fn, x, w, p, q: evtc.linear(x, w, fn, p, q),
    "mlp": lambda fn, x, w, p, q: evtc.mlp(x, torch.eye(K).to(x), w, None, then=lambda z: fn(z, p, q)),
    "lists": lambda fn, x, w, p, q: evtc.grouped_gemm([x], [w.mT], fn, [p], [q])[0],
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("case", TWO_ARGUMENTS)
def test_one_value_is_the_gradient_of_two_arguments(case, call, prepare):
    fn, rows, shape = TWO_ARGUMENTS[case]
    tensors = leaves((rows, K), (N, K), shape, shape, device="cpu")
    assert_owned(prepare(lambda *given: CALLS[call](fn, *given)), lambda x, w, p, q: fn(x @ w.mT, p, q), tensors)


@pytest.mark.parametrize("rows", [1, M])
@pytest.mark.parametrize("between", [lambda b: b, lambda b: b + 1], ids=["a view", "a sum"])
def test_biases_that_are_no_leaves(between, rows, device):
    def fn(z, p, q):
        return z + p + q

    tensors = leaves((rows, K), (N, K), (1, 1, N), (1, 1, N), device=device)
    assert_owned(
        lambda x, w, p, q: evtc.linear(x, w, fn, between(p.view(N)), between(q.view(N))) * 2,
        lambda x, w, p, q: fn(x @ w.mT, between(p.view(N)), between(q.view(N))) * 2,
        tensors,
    )


def test_ragged_and_attention_arguments_with_one_gradient(device, prepare):
    def fn(z, p, q):
        return z + p + q

    offs = torch.tensor([M], device=device)
    for shape in [(N,), (M, N)]:
        ragged = prepare(lambda a, b, p, q: evtc.grouped_gemm(a, b, fn, p, q, offs=offs))
        assert_owned(
            ragged, lambda a, b, p, q: fn(a @ b[0], p, q), leaves((M, K), (1, K, N), shape, shape, device=device)
        )
    assert_owned(
        prepare(lambda q, k, v, r, s: evtc.attention(q, k, v, fn, r, s, scale=1.0)),
        lambda q, k, v, r, s: fn(q @ k.mT, r, s).softmax(-1) @ v,
        leaves((M, K), (N, K), (N, K), (M, N), (M, N), device=device),
    )


@pytest.mark.slow
def test_inductor_keeps_the_copies():
    def fn(z, p, q):
        return z + p + q

    fused = torch.compile(lambda x, w, p, q: evtc.linear(x, w, fn, p, q), fullgraph=True)
    assert_owned(fused, lambda x, w, p, q: fn(x @ w.mT, p, q), leaves((1, K), (N, K), (N,), (1, N), device="cpu"))


def test_an_exported_program(device):
    class Residual(torch.nn.Module):
        def forward(self, *tensors):
            return KINDS["gemm"].fused(add, *tensors)

    tensors = KINDS["gemm"].tensors(device)
    program = torch.export.export(Residual(), tuple(x.detach() for x in tensors))
    assert_owned(program.module(), partial(KINDS["gemm"].stock, add), tensors)


def test_an_expanded_gradient_can_be_scaled(device):
    x, w, residual = leaves((M, K), (N, K), (M, N), device=device)
    (found,) = torch.autograd.grad(evtc.linear(x, w, add, residual).sum(), residual)
    assert found.mul_(2).eq(2).all()


def test_kernels_write_each_argument_its_own(device):
    def fn(z, p, q, r, s):
        return (z + p + q + r + s).tanh()

    tensors = leaves((70, K), (N, K), (N,), (N,), (70, N), (70, N), device=device, dtype=torch.bfloat16)
    g = randn(70, N, device=device)
    found = torch.autograd.grad(evtc.linear(*tensors[:2], fn, *tensors[2:]), tensors, g)
    wide = [x.detach().double().requires_grad_() for x in tensors]
    want, eager = (torch.autograd.grad(fn(x[0] @ x[1].mT, *x[2:]), x, g.to(x[0].dtype)) for x in (wide, tensors))
    assert_accurate(found, want, eager)
    assert_apart(found, g)


@pytest.mark.parametrize("name", ["gemm", "mlp"])
def test_a_residual_stream_is_not_copied(name, device, prepare):
    kind, seen = KINDS[name], []
    *tensors, leaf = kind.tensors(device)
    residual = leaf * 2
    residual.register_hook(lambda g: seen.append(g.data_ptr()))
    y = prepare(lambda *given: kind.fused(add, *given))(*tensors, residual)
    y.backward(g := torch.randn_like(y))
    assert seen == [g.data_ptr()]


def test_a_leaf_that_has_a_gradient_needs_no_copy(device):
    x, w, residual = leaves((M, K), (N, K), (M, N), device=device)
    residual.grad, seen = torch.ones_like(residual), []
    residual.register_hook(lambda g: seen.append(g.data_ptr()))
    evtc.linear(x, w, add, residual).backward(g := torch.randn_like(residual))
    assert seen == [g.data_ptr()]
    assert_close(residual.grad, g + 1)
    assert_apart([residual.grad], g)
