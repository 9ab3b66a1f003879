"""`evtc.fuse` as a decorator, on methods and on modules, and under torch.compile and torch.export."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import evtc
from tests.api.fuse import models
from tests.frontend.test_cutlass import HELPERS
from tests.gradients import gradients_of, leaves_like


@evtc.fuse
def decorated(x, w, *, scale=2.0):
    """Two layers."""
    return {"y": (x @ w).tanh() @ w.T * scale}


@evtc.fuse(precise=True)
def with_options(x, w):
    return x @ w


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down, self.drop = nn.RMSNorm(8), nn.Linear(8, 16), nn.Linear(16, 8), nn.Dropout(0.5)
        self.gain, self.scale = nn.Parameter(torch.randn(8)), 2.0
        self.register_buffer("shift", torch.randn(8))
        self.register_buffer("table", torch.randn(8), persistent=False)

    def forward(self, x):
        return self.down(self.drop(F.gelu(self.up(self.norm(x))))) * self.gain * self.scale + self.shift + self.table


class WithMethod(Layers):
    @evtc.fuse
    def forward(self, x):
        return super().forward(x)


def step(module, x):
    y = module(x)
    return y, torch.autograd.grad(y.square().sum(), list(module.parameters()))


def test_a_decorator():
    x, w = torch.randn(6, 8), torch.randn(8, 12)
    assert (decorated.__name__, decorated.__doc__, with_options.options.precise) == ("decorated", "Two layers.", True)
    assert_close(decorated(x, w), {"y": (x @ w).tanh() @ w.T * 2})
    assert_close(decorated(w=w, x=x, scale=3.0), {"y": (x @ w).tanh() @ w.T * 3})
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_plan_is_copied_with_its_options():
    plan = evtc.fuse(models.functional, precise=True)
    for other in (copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert other.options.precise
        assert_close(other(x := torch.randn(6, 8), x[0]), models.functional(x, x[0]))


def test_a_method():
    x = torch.randn(6, 8)
    for module in (WithMethod().eval(), WithMethod().eval(), pickle.loads(pickle.dumps(WithMethod().eval()))):
        plain = copy.deepcopy(module)
        plain.__class__ = Layers
        assert_close(step(module, x), step(plain, x))


def test_a_function_binds_as_a_method_and_an_instances_attribute_does_not():
    class Layer(nn.Linear):
        twice = evtc.fuse(lambda layer, x: 2 * (x @ layer.weight.T))

    Layer.forward = evtc.fuse(lambda self, x: F.linear(x, self.weight).relu())
    layer, x = Layer(8, 12, bias=False), torch.randn(6, 8)
    layer.squashed = evtc.fuse(lambda x, w: (x @ w.T).tanh())

    def calls(x):
        return layer(x), layer.twice(x), layer.squashed(x, layer.weight)

    y = x @ layer.weight.T
    for call in calls, torch.compile(calls, backend="aot_eager", fullgraph=True):
        assert_close(call(x), (y.relu(), 2 * y, y.tanh()))


def test_a_method_inside_a_function():
    module, x = WithMethod().eval(), torch.randn(6, 8)
    assert_close(evtc.fuse(lambda x: module(module.forward(x)))(x), Layers.forward(module, Layers.forward(module, x)))


def test_a_module_shares_its_state():
    fused, x = evtc.fuse(module := Layers().eval()), torch.randn(6, 8)
    assert [*map(id, fused.parameters())] == [*map(id, module.parameters())]
    assert list(fused.state_dict()) == list(module.state_dict()) and fused.up is module.up and not fused.training
    assert_close(step(fused, x), step(module, x))
    fused.scale, fused.up, fused.gain = 3.0, nn.Linear(8, 16), nn.Parameter(torch.randn(8))
    assert module.scale == 3.0 and module.gain is fused.gain
    assert_close(step(fused, x), step(module, x))
    del fused.scale
    assert not hasattr(module, "scale")


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_go_both_ways(assign):
    fused, plain, x = nn.Sequential(evtc.fuse(Layers())).eval(), nn.Sequential(Layers()).eval(), torch.randn(6, 8)
    fused(x)
    fused[0].table = plain[0].table
    fused.load_state_dict(plain.state_dict(), assign=assign)
    assert_close(fused(x), plain(x))
    plain.load_state_dict(fused.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing.*0\.gain"):
        fused.load_state_dict({})


def test_train_and_eval():
    fused, x = evtc.fuse(module := Layers()), torch.randn(6, 8)
    assert not torch.equal(fused(x), fused(x))
    assert fused.eval() is fused and not (fused.training or module.training or module.drop.training)
    assert_close(fused(x), module(x))
    assert fused.train().training and not torch.equal(fused(x), fused(x))


def test_to_another_dtype_and_device(device):
    fused, x = evtc.fuse(module := Layers().eval().double()), torch.randn(6, 8)
    fused(x.double())
    assert fused.to(device, torch.float32) is fused and module.shift.dtype == module.gain.dtype == torch.float32
    assert_close(fused(x.to(device)), module(x.to(device)))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_its_own_state(copied):
    fused, x = evtc.fuse(Layers().eval(), recompute=True), torch.randn(6, 8)
    before, other = fused(x), copied(fused)
    assert_close(other(x), before)
    assert other.plan.options.recompute and other.gain is other.plan.fn.gain is next(other.parameters())
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.zero_()
    assert_close(other(x), (other.shift + other.table).expand(6, 8))
    assert_close(fused(x), before)


def test_hooks():
    fused, x, seen = evtc.fuse(module := Layers()), torch.randn(6, 8), []
    fused.register_forward_hook(lambda *args: seen.append(args[0]))
    fused(x)
    assert seen == [fused]
    module.up.register_forward_hook(lambda *args: None)
    with pytest.raises(evtc.EpilogueError, match="hook"):
        fused(x)


def test_torch_compile_with_dynamic_sizes():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    block = models.separate
    plan, backend = evtc.fuse(block), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda t: plan(t, models.hugging_face), backend=backend, fullgraph=True, dynamic=True)
    for rows in (21, 50):
        t, weights = models.tensors_of(block, rows=rows), []
        want = gradients_of(plan, (leaves_like(t), models.hugging_face), weights)
        assert_close(gradients_of(compiled, (leaves_like(t),), weights), want)
    assert backend.frame_count == 1


@pytest.mark.parametrize("make", [lambda: evtc.fuse(Layers()), WithMethod])
def test_a_module_under_torch_compile(make):
    torch.compiler.reset()
    module, x = make().eval(), torch.randn(3, 6, 8)
    assert_close(step(torch.compile(module, backend="aot_eager", fullgraph=True), x), step(module, x))


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(strict):
    fused, file = evtc.fuse(Layers().eval()), io.BytesIO()
    rows = ({0: torch.export.Dim("rows", min=2)},)
    program = torch.export.export(nn.Sequential(fused), (torch.randn(6, 8),), dynamic_shapes=rows, strict=strict)
    torch.export.save(program, file)
    assert_close(torch.export.load(file).module()(x := torch.randn(11, 8)), fused.plan.fn(x))


def test_the_first_argument_is_no_accumulator(device):
    x, eye = torch.tensor([[0.1, 0]], device=device).bfloat16().requires_grad_(), torch.eye(2, device=device).bfloat16()

    def clamped(x, w):
        return x.clamp(max=0.1) @ w

    got, want = (torch.autograd.grad(f(x, eye).sum(), x)[0] for f in (evtc.fuse(clamped), clamped))
    assert torch.equal(got, want)


def test_the_first_argument_may_be_a_number(device):
    def normed(scale, a, b):
        return F.layer_norm(a @ b * scale, (8,))

    a, b = torch.randn(5, 6, device=device), torch.randn(6, 8, device=device)
    assert_close(evtc.fuse(normed)(2.0, a, b), normed(2.0, a, b))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_cutlass_counts_the_dimensions_of_the_inner_calls_product(batch):
    def sums(z):
        return HELPERS["sum"](z, dim=[0, 1])

    def outer(c, a, b):
        return evtc.gemm(a, b, sums) + c

    c, a, b = torch.randn(8), torch.randn(*batch, 4, 8), torch.randn(8, 8)
    assert_close(evtc.fuse(outer)(c, a, b), (a @ b).reshape(-1, 8).sum(0) + c)


def test_a_fused_mlp_is_inlined_while_its_layers_have_no_hooks(device):
    mlp, x = evtc.nn.FusedMLP(8, 12, device=device), torch.randn(5, 8, device=device)
    fused, want = evtc.fuse(torch.nn.Sequential(mlp)), mlp.fc2(F.gelu(mlp.fc1(x)))
    assert_close(fused(x), want)
    assert_close(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), want)
    mlp.fc1.register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.raises(evtc.EvtcError, match="has hooks"):
        fused(x)
