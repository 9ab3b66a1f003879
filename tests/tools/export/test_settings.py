"""An exported op among the rest of PyTorch: its settings, autograd, checkpointing, collectives and CUDA graphs."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import evtc
from evtc.tools.cli import main
from tests.gradients import leaves_like
from tests.support import operands

pytestmark = pytest.mark.usefixtures("uncompiled")
on_cpu = pytest.mark.parametrize("device", ["cpu"])


def scaled(accum, scale):
    return accum * scale


def test_autocast_casts_the_operands(extension, device, arch):
    a, b = leaves_like(operands(70, 40, 24, device, torch.float32))
    plan = evtc.Gemm(scaled, arch=arch)
    op = extension(plan.compile(a.bfloat16(), b.bfloat16(), 2.0)).scaled
    with torch.autocast(device, torch.bfloat16):
        got, want = op(a, b, 2.0), plan(a, b, 2.0)
    assert_close(*([y, *torch.autograd.grad(y, (a, b), want)] for y in (got, want)))


@on_cpu
def test_a_call_that_autocast_would_change_is_refused(extension, device):
    a, b = operands(8, 8, 8, device)
    wide = extension(evtc.Gemm(torch.relu, arch="sm_90a").compile(a.float(), b.float())).relu
    widened = extension(evtc.Gemm(torch.exp, arch="sm_90a").compile(a, b)).exp  # a GPU's autocast makes it float32
    assert widened(a, b).dtype == torch.bfloat16
    with torch.autocast(device, torch.bfloat16):
        with pytest.raises(ValueError, match=r"not exported for\s+a bfloat16"):
            wide(a.float(), b.float())
        with pytest.raises(ValueError, match="other dtypes under autocast to bfloat16"):
            widened(a, b)


@on_cpu
def test_tf32_is_used_only_while_it_is_allowed(extension, device, matmul):
    a, b = operands(8, 8, 8, device, torch.float32)
    exact = extension(evtc.Gemm(torch.relu, arch="sm_90a").compile(a, b)).relu
    matmul.fp32_precision = "tf32"
    rounded = extension(evtc.Gemm(torch.relu, arch="sm_90a").compile(a, b)).relu
    assert_close([exact(a, b), rounded(a, b)], [(a @ b).relu()] * 2)
    matmul.fp32_precision = "ieee"
    with pytest.raises(ValueError, match="exported with TF32, which is off"):
        rounded(a, b)


@on_cpu
def test_the_command_allows_tf32_when_asked(tmp_path, device):
    command = ["export", "bias_gelu", "--shape", "16x16x8", "--dtype", "float32", "--kind", "evt", "-o", str(tmp_path)]
    assert main(command) != 0 and not list(tmp_path.iterdir())
    assert main([*command, "--tf32"]) == 0 and torch.backends.cuda.matmul.fp32_precision != "tf32"


@on_cpu
@pytest.mark.parametrize("marked", [False, True])
def test_the_command_slices_a_reduced_tensor_only_if_it_is_marked(tmp_path, device, marked, monkeypatch):
    from evtc.operators.ragged.group import GroupGraph

    def noting(*args):
        placed.append((group := parsed(*args)).placements[2:])
        return group

    placed, parsed = [], GroupGraph.parsed
    monkeypatch.setattr(GroupGraph, "parsed", noting)
    (tmp_path / "model.py").write_text("def f(z, gate, table):\n    return z * gate + table.mean(0)\n")
    options = f"--arg gate=Mx1 --arg table={'Mx1 --per-row table' if marked else '4x1'} --groups 2 --rows 1,4,8"
    assert main(["export", f"{tmp_path}/model.py:f", "--shape", "9x8x8", *options.split(), "-o", f"{tmp_path}/op"]) == 0
    assert {tuple(where == 0 for where in each) for each in placed} == {(True, marked)}
    assert json.loads((tmp_path / "op/evtc-export.json").read_text())["signature"] == "f(a, b, gate, table, offs)"


@on_cpu
@pytest.mark.parametrize("used", [(0,), (2,), (0, 2)])
def test_an_unused_output_adds_nothing_to_any_gradient(extension, device, used):
    def three(accum, zero):
        return accum.tanh(), (accum * zero).sqrt(), accum.sum(1)

    a, b, zero = leaves_like((*operands(9, 8, 8, device, torch.float32), torch.zeros(8)))
    op = extension(evtc.Gemm(three, arch="sm_90a").compile(a, b, zero)).three
    got, want = (
        torch.autograd.grad(sum(ys[i].sum() for i in used), (a, b, zero), allow_unused=True)
        for ys in (op(a, b, zero), three(a @ b, zero))
    )
    assert_close(got, want)


@on_cpu
@pytest.mark.parametrize("rows", [1, 9])
def test_each_gradient_is_its_owners_alone(extension, device, rows):
    def added(accum, bias, first, second):
        return accum + bias + first + second

    args = leaves_like((*operands(rows, 8, 8, device, torch.float32), torch.randn(8), *torch.randn(2, rows, 8)))
    op, g = extension(evtc.Gemm(added, arch="sm_90a").compile(*args)).added, torch.ones(rows, 8)
    found = torch.autograd.grad(op(*args), args, g)
    assert len({x.untyped_storage().data_ptr() for x in (*found, g)}) == len(args) + 1
    for _ in range(3):
        op(*args).backward(g)
    assert_close([g, *(x.grad for x in args)], [torch.ones(rows, 8), *(3 * x for x in found)])


@on_cpu
@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing_and_a_collectives_result(extension, device, policy):
    def drop(accum):
        return F.dropout(accum.tanh(), 0.5)

    def step(call):
        torch.manual_seed(0)
        y = call(a, b)
        return y, *torch.autograd.grad(y.sum(), (a, b))

    a, b = leaves_like(operands(9, 8, 8, device, torch.float32))
    op = extension(evtc.Gemm(drop, arch="sm_90a").compile(a, b.mT)).drop  # so that `b` is copied
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    assert_close(step(lambda a, b: checkpoint(op, a, b, use_reentrant=False, context_fn=contexts)), step(op))
    torch.manual_seed(0)
    assert_close(op(AsyncCollectiveTensor(a.detach()), b.detach()), step(op)[0])


@on_cpu
@pytest.mark.parametrize("on_host", [False, True])
def test_a_launch_that_reads_a_cpu_scalar_is_kept_out_of_cuda_graphs(extension, device, on_host):
    def call(device):
        matrices = (torch.empty(8, 8, dtype=torch.bfloat16, device=device) for _ in "ab")
        return *matrices, torch.ones((), device="cpu" if on_host else device)

    package = extension(evtc.Gemm(scaled, arch="sm_90a").compile(*call("meta")))
    with FakeTensorMode():
        graph = make_fx(package.scaled)(*call("cuda")).graph
    (launch,) = (node.target for node in graph.nodes if package.__name__ in str(node.target))
    assert (torch.Tag.cudagraph_unsafe in launch.tags) == on_host


@on_cpu
@pytest.mark.parametrize("values", [(1.5, 2.5, 3.5), (2, 3, 4)])
def test_a_compiled_graph_is_tied_to_each_number(extension, device, values):
    """So a CUDA graph of it has no number to freeze."""
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, inputs):
        passed.extend(node.args[3] for node in graph.graph.nodes if "_launch" in str(node.target))
        return graph

    torch.compiler.reset()
    passed, (a, b) = [], operands(8, 8, 8, device, torch.float32)
    op = extension(evtc.Gemm(scaled, arch="sm_90a").compile(a, b, values[0])).scaled
    compiled = torch.compile(op, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    for value in values:
        assert_close(compiled(a, b, value), a @ b * value)
    assert passed == [[value] for value in values]


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_each_replay_sees_a_new_cpu_scalar_and_number(extension, device):
    def affine(accum, scale, shift):
        return accum * scale + shift

    (a, b), scale, plan = operands(70, 40, 24, device), torch.tensor(1.0), evtc.Gemm(affine)
    compiled = torch.compile(extension(plan.compile(a, b, scale, 0.0)).affine, mode="reduce-overhead", fullgraph=True)
    for step in range(8):
        scale.fill_(step + 1)
        assert torch.equal(compiled(a, b, scale, float(step // 4)), plan(a, b, scale, float(step // 4)))
