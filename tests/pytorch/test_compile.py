"""`torch.compile(fullgraph=True)` through each kind of call."""

import collections
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import evtc
from evtc import epilogues
from tests.pytorch.common import assert_same, compiled, leaf, step
from tests.support import randn

K, N = 24, 40
Pair = collections.namedtuple("Pair", "value mask")


def layer(device, m=37):
    return leaf(m, K, device=device), leaf(N, K, device=device), leaf(N, device=device)


def bias_gelu(x, w, b):
    return evtc.linear(x, w, epilogues.bias_gelu, b)


def dropout(x, w, b, residual):
    return evtc.linear(x, w, epilogues.dropout_residual, residual, 0.25, b)


def test_new_sizes_compile_nothing(device):
    traced, counter = compiled(bias_gelu)
    for m in (37, 50, 131, 40, 24):
        assert_same(traced, bias_gelu, *layer(device, m))
    assert counter.frame_count == 2  # once for the first size, and once for any


@pytest.mark.parametrize("frozen", range(4))
def test_frozen_inputs(frozen):
    args = [x.requires_grad_(frozen not in (i, 3)) for i, x in enumerate(layer("cpu"))]
    assert_same(compiled(bias_gelu)[0], bias_gelu, *args)


@pytest.mark.parametrize(
    "shapes", [((3, 7, K), (K, N)), ((3, 7, K), (3, K, N)), ((K,), (K, N)), ((7, K), (K,))], ids=str
)
def test_batches_and_vectors_with_every_size_open(shapes):
    def fn(a, b):
        return evtc.gemm(a, b, lambda accum: accum.softmax(-1) + accum.mean())

    assert_same(compiled(fn, dynamic=True)[0], fn, *(leaf(*shape, device="cpu") for shape in shapes))


def test_several_weights_and_a_structured_result():
    def split(accum, scale):
        hidden = epilogues.swiglu(accum) * scale
        return {"pair": Pair(hidden, hidden > 0), "rest": [None, (hidden.float().sum(0),)]}

    def fn(x, gate, up, scale):
        return evtc.linear(x, (gate, up), split, scale=scale)

    x, gate, _ = layer("cpu")
    assert_same(compiled(fn)[0], fn, x, gate, leaf(K, N, device="cpu").mT, leaf(device="cpu"))


def test_arguments_that_share_a_gradient():
    def fn(x, w, u, v, r):
        return evtc.linear(x, w, lambda accum: accum + u + v + r)

    x, w, u = layer("cpu")
    assert_same(compiled(fn)[0], fn, x, w, u, leaf(N, device="cpu"), leaf(37, N, device="cpu"))


def test_a_choice_by_size_is_guarded():
    def fn(x, w, b):
        return evtc.linear(x, w, lambda y: (y if y.shape[0] > 40 else -y)[:30] / math.sqrt(len(y)) + b)

    traced, counter = compiled(fn, dynamic=True)
    for m in (50, 60, 35, 33, 20, 10):
        assert_same(traced, fn, *layer("cpu", m))
    assert counter.frame_count == 3


def test_a_size_that_is_needed_statically_is_guarded():
    def fn(x, w, b):
        return evtc.linear(x, w, lambda y: sum(y[i] * i for i in range(y.shape[0])))

    traced, _ = compiled(fn, dynamic=True)
    for m in (3, 4, 5):
        assert_same(traced, fn, *layer("cpu", m))


def test_rows_that_depend_on_data():
    def fn(x, w, b, limit):
        return evtc.linear(x[x[:, 0] > limit], w, epilogues.swiglu, b)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (traced, counter), (x, w, b) = compiled(fn), layer("cpu")
        for limit in x.detach()[:, 0].sort().values[[10, -2, -1]]:  # many rows, one, and none
            assert_same(traced, fn, x, w, b, limit.clone())
    assert counter.frame_count == 1


def test_a_plan_made_inside_the_compiled_region():
    def fn(x, w, b):
        return evtc.Linear(epilogues.bias_gelu, precise=True)(x, w, b)

    assert_same(compiled(fn)[0], fn, *layer("cpu"))


def test_new_numbers_compile_nothing(device):
    def scaled(accum, rate, count):
        return accum * (1 - rate) + count if rate > 0 else -accum

    def fn(x, w, rate, count):
        return evtc.linear(x, w, scaled, rate, count)

    (traced, counter), (x, w, _) = compiled(fn), layer(device)
    for count, rate in enumerate((0.1, 0.2, 0.3, 0.7, 0.999), 2):
        assert_same(traced, fn, x, w, rate, count)
    assert counter.frame_count == 2
    assert_same(traced, fn, x, w, -0.5, 3)


def test_a_number_that_is_needed_statically_is_guarded():
    def fn(x, w, pieces):
        return evtc.linear(x, w, lambda y: y.chunk(pieces, -1)[1])

    traced, _ = compiled(fn)
    for pieces in (2, 4, 5, 2):
        assert_same(traced, fn, *layer("cpu")[:2], pieces)


def test_each_plan_keeps_its_options():
    def fn(plan, x, w, b):
        return plan(x, w, b)

    graphs = []
    traced = torch.compile(fn, backend=lambda graph, inputs: graphs.append(graph.code) or graph, fullgraph=True)
    for options in ({}, {"recompute": True}, *({"config": {"tile_n": n}} for n in (64, 128))):
        assert_same(traced, fn, evtc.Linear(epilogues.bias_gelu, **options), *layer("cpu"))
    assert ['"recompute": true' in code for code in graphs] == [False, True, False, False]
    assert '"tile_n": 64' in graphs[2] and '"tile_n": 128' in graphs[3]


@pytest.mark.parametrize("wanted", ["all", "second layer", "input", "nothing"])
def test_mlp(wanted):
    def fn(x, gate, up, w2, b2, residual):
        then = functools.partial(epilogues.dropout_residual, residual=residual, bias=b2)
        return evtc.mlp(x, (gate, up), w2, lambda y: F.dropout(epilogues.swiglu(y), 0.5), then=then)

    traced, counter = compiled(fn, dynamic=True)
    for m in (37, 50):
        args = [leaf(*shape, device="cpu") for shape in ((m, K), (N, K), (N, K), (16, N), (16,), (m, 16))]
        chosen = {"all": range(6), "second layer": (3, 4), "input": (0,), "nothing": ()}[wanted]
        assert_same(traced, fn, *(x.requires_grad_(i in chosen) for i, x in enumerate(args)))
    assert counter.frame_count == 1


def test_mlp_that_recomputes():
    plan = evtc.MLP(epilogues.bias_gelu, recompute=True)
    x, w1, b1 = layer("cpu")
    w2 = leaf(16, N, device="cpu"), leaf(8, N, device="cpu")
    assert_same(compiled(lambda *args: plan(*args))[0], plan, x, w1, w2, b1)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy(reduction):
    def fn(x, w, b, target, cap):
        return evtc.linear_cross_entropy(x, w, target, linear_bias=b, reduction=reduction, softcap=cap)

    traced, counter = compiled(fn)
    for m, cap in ((37, 3.0), (50, 4.0), (21, 5.0)):
        target = torch.randint(N, (m,)).index_fill(0, torch.tensor(2), -100)
        assert_same(traced, fn, *layer("cpu", m), target, cap)
    assert counter.frame_count == 2


def adam_step(a, b, param, mean, square, count, lr):
    return evtc.gemm(a, b, epilogues.adam, param, mean, square, count, lr, out=(param, mean, None))


def check_adam(traced, device, steps):
    a, b = randn(37, K, device=device), randn(K, N, device=device)
    state = [torch.rand(37, N, device=device) for _ in range(3)]
    copies = [x.clone() for x in state]
    for count in range(1, 1 + steps):
        version = state[0]._version
        got, want = traced(a, b, *state, count, 0.1 / count), adam_step(a, b, *copies, count, 0.1 / count)
        assert got[0] is state[0] and state[0]._version > version
        assert_close([*got, *state], [*want, *copies])


def test_out(device):
    traced, counter = compiled(adam_step)
    check_adam(traced, device, 4)
    assert counter.frame_count == 2


def test_inductor_may_make_out_an_operand():
    def fn(a, b):
        product = a @ b
        return evtc.gemm(product, b, out=product.clone())

    a, b = torch.randn(5, 4), torch.randn(4, 4)
    assert_close(compiled(fn, "inductor")[0](a, b), a @ b @ b)


def test_out_is_refused_where_a_gradient_is_wanted():
    traced, _ = compiled(lambda x, w, out: evtc.linear(x, w, out=out))
    with pytest.raises(Exception, match="autograd cannot follow a write"):
        traced(*layer("cpu")[:2], randn(37, N, device="cpu"))


def test_each_dropout_draws_its_own_mask():
    traced, _ = compiled(lambda *args: (dropout(*args), dropout(*args)))
    args = *layer("cpu"), leaf(37, N, device="cpu")
    (first, second), (third, _) = traced(*args), traced(*args)
    assert not torch.equal(first, second) and not torch.equal(first, third)


@pytest.mark.parametrize("how", ["eager", "reentrant", "compiled"])
def test_checkpointing_keeps_the_mask_and_the_gradients(how, device):
    def checkpointed(*args):
        return checkpoint(dropout, *args, use_reentrant=how == "reentrant")

    def run(fn):
        args = [x.detach().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        y = fn(*args)
        y.backward(torch.ones_like(y))
        return y, [x.grad for x in args]

    inputs = *layer(device), torch.zeros(37, N, device=device, dtype=torch.bfloat16)
    y, gradients = run(compiled(checkpointed)[0] if how == "compiled" else checkpointed)
    assert_close(gradients[2].float(), (y != 0).sum(0) / 0.75, rtol=0.04, atol=0)
    if how != "compiled" or device == "cpu":  # on a GPU, a compiled checkpoint has a generator of its own
        assert_close((y, gradients), run(dropout), rtol=0, atol=0)


def test_an_error_in_the_function_keeps_its_message():
    def fn(x, w):
        return evtc.linear(x, w, lambda accum: accum if accum.sum() > 0 else -accum)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="a branch cannot depend on a tensor's values"):
        compiled(fn)[0](*layer("cpu")[:2])
    with pytest.raises(evtc.EpilogueError, match=r"test_compile\.py"):
        torch.compile(fn, backend="eager")(*layer("cpu")[:2])


def test_eager_calls_pass_the_op_by():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(bias_gelu, layer("cpu"))
    assert not [event.name for event in profile.events() if event.name.startswith("evtc::")]


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first = evtc.nn.FusedLinear(K, N, activation="gelu", device=device)
        self.mlp = evtc.nn.FusedMLP(N, 48, activation="swiglu", device=device)
        self.loss = evtc.nn.LinearCrossEntropyLoss(N, 56, device=device)

    def forward(self, x, target):
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.loss(self.mlp(self.first(x)), target)


def batch(m, device):
    return leaf(m, K, device=device, dtype=torch.float32), torch.randint(56, (m,), device=device)


def assert_near(traced, model, args):
    """Inductor leaves out roundings between casts, so these differ by bfloat16's last place."""
    got, want = (step(fn, args, list(model.parameters())) for fn in (traced, model))
    for g, w in zip([got[0], *got[1]], [want[0], *want[1]], strict=True):
        assert g.dtype == w.dtype and (g - w).norm() <= 0.01 * w.norm()


def test_inductor_with_modules_under_autocast(device):
    model = Model(device)
    traced, counter = compiled(model, "inductor")
    for m in (37, 50, 64):
        args = batch(m, device)
        for x in args:
            torch._dynamo.mark_dynamic(x, 0)
        assert_near(traced, model, args)
    assert counter.frame_count == 1


def test_inductor_with_out(device):
    check_adam(compiled(adam_step, "inductor")[0], device, 3)


def test_reduce_overhead_replays_new_masks_with_their_gradients(device):
    traced = torch.compile(dropout, mode="reduce-overhead", fullgraph=True)
    x, w, b = layer(device)
    residual, masks = torch.zeros(37, N, device=device, dtype=torch.bfloat16), []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        y = traced(x, w, b, residual)
        masks.append(y != 0)
        (grad,) = torch.autograd.grad(y, b, torch.ones_like(y))
        assert_close(grad.float(), masks[-1].sum(0) / 0.75, rtol=0.04, atol=0)
    assert all(0.65 < mask.float().mean() < 0.85 for mask in masks)
    assert not any(map(torch.equal, masks, masks[1:]))


@pytest.mark.cuda
def test_reduce_overhead_freezes_no_number():
    def fn(x, w, cap):
        return evtc.linear(x, w, epilogues.softcap, cap)

    traced, (x, w, _) = torch.compile(fn, mode="reduce-overhead", fullgraph=True), layer("cuda")
    with torch.no_grad():
        for cap in (0.5, 1.0, 1.5, 2.0, 2.5, 3.0):
            assert_close(traced(x, w, cap), fn(x, w, cap))
