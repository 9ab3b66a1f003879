"""Selective checkpointing, under any policy, changes no result and no gradient."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import evtc
from tests.operators.loss.common import forwards, problem  # noqa: F401
from tests.pytorch.kinds import KINDS, K, M, N, bend, drop, results

aten = torch.ops.aten


def saving(is_saved):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if is_saved(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(create_selective_checkpoint_contexts, policy)


POLICIES = {
    "everything": saving(lambda op: True),
    "products": saving(lambda op: op in (aten.mm.default, aten.bmm.default, aten.addmm.default)),
    "nothing": saving(lambda op: False),
}


def under(policy, fn):
    return lambda *tensors: checkpoint(fn, *tensors, use_reentrant=False, context_fn=policy)


def between_products(call):
    """The products before and after are saved or not, by their place in the count."""

    def region(x, *rest):
        y = call((x @ (x.mT @ x)).sin(), *rest)
        return (y @ y.mT).sin() if y.dim() else y.sin()

    return region


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", KINDS)
def test_a_first_call_and_a_warm_one(name, policy, device):
    def fn(accum, other):
        return torch.tanh(accum + other) * 1.5

    fn.__code__ = fn.__code__.replace(co_name=policy)  # so that it is planned anew
    kind = KINDS[name]
    tensors = kind.tensors(device)
    want = results(between_products(partial(kind.stock, fn)), tensors)
    for _ in range(2):
        assert_close(results(under(POLICIES[policy], between_products(partial(kind.fused, fn))), tensors), want)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", [name for name in KINDS if name != "loss"])
def test_dropout_keeps_its_mask(name, policy, device):
    def region(x, *rest):
        y = KINDS[name].fused(drop, x * (torch.rand_like(x) + 0.5), *rest)
        return y * torch.rand_like(y)

    tensors = KINDS[name].tensors(device)
    assert_close(results(under(POLICIES[policy], region), tensors), results(region, tensors))


def test_a_policy_that_saves_other_random_ops(device):
    """They are not drawn again, so the second forward finds the generator elsewhere."""

    def region(a, b, other):
        return evtc.gemm(a * torch.rand_like(a), b, drop, other).sin()

    tensors, policy = KINDS["gemm"].tensors(device), saving(lambda op: op is aten.rand_like.default)
    assert_close(results(under(policy, region), tensors), results(region, tensors))


def test_one_region_inside_another(device):
    inner = partial(KINDS["gemm"].fused, drop)

    def region(call, a, *rest):
        return call(a * torch.rand_like(a), *rest).sin()

    tensors = KINDS["gemm"].tensors(device)
    nested = under(POLICIES["everything"], partial(region, under(POLICIES["nothing"], inner)))
    assert_close(results(nested, tensors), results(partial(region, inner), tensors))


@pytest.mark.usefixtures("forwards")
def test_the_loss_in_chunks(device):
    x, weight, target = problem(device)[:3]
    tensors, loss = (x.requires_grad_(), weight.requires_grad_(), target), evtc.linear_cross_entropy
    assert_close(results(under(POLICIES["everything"], loss), tensors), results(loss, tensors), rtol=0, atol=0)


def test_modules_under_autocast(device):
    model = torch.nn.Sequential(evtc.nn.FusedLinear(K, N, activation="gelu"), evtc.nn.FusedMLP(N, 32)).to(device)
    tensors = [torch.randn(M, K, device=device, requires_grad=True), *model.parameters()]
    with torch.autocast(device, torch.bfloat16):
        got = under(POLICIES["everything"], model)(tensors[0])
        want = model(tensors[0])
    assert_close([got, *torch.autograd.grad(got.sum(), tensors)], [want, *torch.autograd.grad(want.sum(), tensors)])


@pytest.mark.parametrize("policy", ["everything", "products"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("compiled", ["around", "inside"])
def test_compiled(compiled, name, policy):
    kind, build = KINDS[name], partial(torch.compile, backend="aot_eager", fullgraph=True)
    region, tensors = between_products(lambda *given: kind.fused(bend, *given)), kind.tensors("cpu")
    call = build(under(POLICIES[policy], region)) if compiled == "around" else under(POLICIES[policy], build(region))
    assert_close(results(call, tensors), results(between_products(partial(kind.stock, bend)), tensors))


def test_other_modes_still_see_the_call():
    tensors, counts = KINDS["gemm"].tensors("cpu"), []
    call = partial(KINDS["gemm"].fused, bend)
    for each in (call, under(POLICIES["everything"], call)):
        with FlopCounterMode(display=False) as counter:
            each(*tensors)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_refusal_leaves_the_policy_in_place():
    seen = []

    def region(x):
        with pytest.raises(evtc.OperandError, match="cannot be multiplied"):
            evtc.gemm(x, x)
        return F.silu(x)

    under(saving(seen.append), region)(torch.randn(M, K, requires_grad=True))
    assert seen == [aten.silu.default]


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_compiled_policy_may_save_the_call(is_saved):
    graphs = []

    def keep(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes])
        return make_boxed_func(graph)

    op, tensors = torch.ops.evtc.forward.default, KINDS["gemm"].tensors("cpu")
    region = under(saving(lambda each: is_saved and each is op), lambda a, b, r: evtc.gemm(a, b, bend, r).sin())
    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    torch.compile(region, backend=backend, fullgraph=True)(*tensors).sum().backward()
    assert [op in graph for graph in graphs] == [True, not is_saved]
