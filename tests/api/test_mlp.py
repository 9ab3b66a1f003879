"""`evtc.mlp`: its results, its kernels, and how early its backward frees what was saved."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import evtc
from evtc.backends import interpreter
from tests.gradients import check_against, frozen, gradients_of, leaves_like, saved_by
from tests.support import randn


def bias_gelu(accum, bias):
    return F.gelu(accum + bias)


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def add_bias(accum, bias):
    return accum + bias


def stock(x, w1, w2, fn, *args, then=None):
    w1, w2 = (torch.cat(w) if isinstance(w, tuple) else w for w in (w1, w2))
    y = F.linear(fn(F.linear(x, w1), *args).to(w2.dtype), w2)
    return y if then is None else then(y)


def layers(device, dtype=torch.bfloat16, rows=(3, 45), wide=1):
    """`x`, `w1`, `w2`, and a bias for each."""
    shapes = [((*rows, 40), 1), ((136 * wide, 40), 40**-0.5), ((72, 136), 136**-0.5), ((136 * wide,), 1), ((72,), 1)]
    return [randn(*shape, device=device, dtype=dtype, scale=scale) for shape, scale in shapes]


def with_biases(mlp):
    return lambda x, w1, w2, b1, b2: mlp(x, w1, w2, bias_gelu, b1, then=partial(add_bias, bias=b2))


@pytest.mark.parametrize("still", [(), (0,), (1, 3), (2, 4), (0, 1, 3)], ids=str)
def test_gelu_with_some_tensors_frozen(still, device):
    inputs = [frozen(x) if i in still else x for i, x in enumerate(layers(device))]
    check_against(with_biases(evtc.mlp), with_biases(stock), *inputs)


@pytest.mark.parametrize("split", [False, True])
def test_swiglu(split, device):
    x, w1, w2, *_ = layers(device, wide=2)
    w1 = tuple(w.clone() for w in w1.chunk(2)) if split else w1
    check_against(lambda *t: evtc.mlp(*t, swiglu), lambda *t: stock(*t, swiglu), x, w1, w2)


@pytest.mark.parametrize("recompute", [None, True])
@pytest.mark.parametrize("rows", [(), (5,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize(
    "fn",
    [
        add_bias,
        lambda accum, bias: F.relu(accum + bias),
        lambda accum, bias: F.layer_norm(accum, accum.shape[-1:], bias),
        lambda accum, bias: (accum * bias).softmax(-1).float().double(),
        lambda accum, bias: accum.detach() * bias,
    ],
)
def test_any_function(fn, rows, recompute):
    def ours(x, w1, w2, b1, b2):
        return evtc.MLP(fn, recompute=recompute)(x, w1, w2, b1, then=lambda y: (y.tanh(), y.sum(-1) * b2[0], y > 0))

    def theirs(x, w1, w2, b1, b2):
        return stock(x, w1, w2, fn, b1, then=lambda y: (y.tanh(), y.sum(-1) * b2[0], y > 0))

    inputs, weights = layers("cpu", torch.float64, rows), []
    got, want = (gradients_of(call, leaves_like(inputs), weights) for call in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-6)


def test_a_tuple_for_the_second_weight():
    x, w1, w2, b1, _ = layers("cpu")
    w2 = tuple(w.clone() for w in w2.split([32, 40]))
    check_against(
        lambda *t: evtc.mlp(*t[:3], bias_gelu, t[3]), lambda *t: stock(*t[:3], bias_gelu, t[3]), x, w1, w2, b1
    )


def test_a_float32_result_is_cast_for_the_second_layer():
    x, w1, w2, b1, _ = layers("cpu")
    inputs = x, w1, w2, b1.float()
    check_against(lambda *t: evtc.mlp(*t[:3], bias_gelu, t[3]), lambda *t: stock(*t[:3], bias_gelu, t[3]), *inputs)
    _, saved = saved_by(lambda *t: evtc.mlp(*t[:3], bias_gelu, t[3]), *leaves_like(inputs))
    assert [t.dtype for t in saved] == [torch.bfloat16] * 2


def test_autocast_and_checkpointing(device):
    def step(mlp, x, w1, w2):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(mlp, x, w1, w2, swiglu, use_reentrant=False)

    check_against(partial(step, evtc.mlp), partial(step, stock), *layers(device, torch.float32, wide=2)[:3])


def test_the_hidden_layer_is_freed_before_its_gradient_is_made(monkeypatch):
    kept, alive, run = [], [], interpreter.run

    def watched(program, tensors, numbers):
        alive.append([ref() is not None for ref in kept])
        kept.extend(weakref.ref(x.untyped_storage()) for x in tensors[-2:] if len(alive) == 1)
        run(program, tensors, numbers)

    monkeypatch.setattr(interpreter, "run", watched)
    x, w1, w2, b1, _ = leaves_like(layers("cpu"))
    y = evtc.mlp(x, w1, w2, bias_gelu, b1)
    y.sum().backward()
    assert alive[:2] == [[], [True, True]] and sorted(alive[2]) == [False, True] and not any(ref() for ref in kept)


@pytest.mark.parametrize(("fn", "wide", "kernels"), [(swiglu, 2, 1), (bias_gelu, 1, 2)])
def test_the_derivative_is_an_epilogue(fn, wide, kernels):
    x, w1, w2, b1, _ = leaves_like(layers("meta", rows=(4096,), wide=wide))
    compiled = evtc.MLP(fn, arch="sm_90a").compile(x, w1, w2, *[b1][: kernels - 1])
    assert (len(compiled.kernels), len(compiled.backward_kernels)) == (2, kernels)
    assert "hopper" in compiled.backward_choices[1] and "hidden bfloat16[4096, 136]" in repr(compiled)


def test_refusals():
    x, w1, w2, *_ = layers("cpu")
    with pytest.raises(evtc.EpilogueError, match="must return one tensor"):
        evtc.mlp(x, w1, w2, lambda accum: (accum, accum))
    with pytest.raises(evtc.OperandError, match="`then=` is ambiguous"):
        evtc.mlp(x, w1, w2, lambda accum, then=None: accum, then=F.relu)
    with pytest.raises(evtc.OperandError, match="`w2` must be a tensor"):
        evtc.mlp(x, w1, None, F.relu)
    with pytest.raises(evtc.OperandError, match=r"`hidden` .* and `w2` .* cannot be multiplied"):
        evtc.mlp(x, w1, w2, swiglu)
