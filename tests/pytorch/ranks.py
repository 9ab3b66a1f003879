"""What each of two processes does for test_distributed: `python -m tests.pytorch.ranks RANK FOLDER`."""

import copy
import datetime
import hashlib
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.testing import assert_close

import evtc
from evtc.epilogues import bias_gelu, swiglu
from tests.pytorch import tiny
from tests.pytorch.backend import ranks as backend

RANKS = 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = evtc.nn.FusedLinear(10, 15, activation=torch.nn.PReLU())
        self.mlp = evtc.nn.FusedMLP(15, 21, activation="swiglu")
        self.loss = evtc.nn.LinearCrossEntropyLoss(15, 33)

    def forward(self, x, target):
        return self.loss(self.mlp(self.first(x)), target)


def train_beside_one_process(wrap, **tolerance):
    """Each rank takes half of each batch."""
    alone = Model()
    shared = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (alone, shared)]
    for _ in range(3):
        x, target = torch.randn(RANKS, 7, 10), torch.randint(33, (RANKS, 7))
        alone(x, target).backward()
        shared(x[dist.get_rank()], target[dist.get_rank()]).backward()
        for got, want in zip(shared.parameters(), alone.parameters(), strict=True):
            assert_close(got.grad.full_tensor() if isinstance(got, DTensor) else got.grad, want.grad, **tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sharded(model, mesh, **options):
    for module in (model.first, model.mlp, model.loss, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(mesh):
    train_beside_one_process(
        lambda model: torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    )


def fsdp2(mesh):
    train_beside_one_process(lambda model: sharded(model, mesh))


def patched_under_fsdp2(mesh):
    stock = tiny.tiny("qwen3")
    fused, batches = tiny.patched(stock), [tiny.batch() for _ in range(RANKS)]
    for module in (*fused.model.layers, fused):
        fully_shard(module, mesh=mesh)
    output, losses = fused(**batches[dist.get_rank()]), torch.stack([stock(**each).loss for each in batches])
    assert output.logits is None
    assert_close(output.loss, losses[dist.get_rank()])
    torch.autograd.backward([output.loss, losses.mean()])
    assert_close([x.grad.full_tensor() for x in fused.parameters()], [x.grad for x in stock.parameters()])


def fsdp2_in_bfloat16(mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    train_beside_one_process(lambda model: sharded(model, mesh, mp_policy=policy), rtol=0.05, atol=0.02)


def column_parallel(mesh):
    whole = [torch.randn(shape, requires_grad=True) for shape in ((7, 10), (12, 10), (12,))]
    want = bias_gelu(whole[0] @ whole[1].mT, whole[2])
    want.square().sum().backward()

    x, w, b = (distribute_tensor(t, mesh, [p]) for t, p in zip(whole, (Replicate(), Shard(0), Shard(0)), strict=True))
    local = evtc.linear(x.to_local(grad_placements=[Partial()]), w.to_local(), bias_gelu, b.to_local())
    y = DTensor.from_local(local, mesh, [Shard(-1)]).full_tensor()
    y.square().sum().backward()
    assert_close(
        [y, *(t.grad.full_tensor() for t in (x, w, b))], [want, *(t.grad for t in whole)], rtol=1e-4, atol=1e-4
    )


def after_a_rowwise_layer(mesh):
    """Its result, which is still on its way, is an operand and a residual."""
    whole, x = torch.nn.Linear(10, 12), torch.randn(7, 10)
    weight, target = torch.randn(12, 12, requires_grad=True), torch.arange(7)
    layer = parallelize_module(copy.deepcopy(whole), mesh, RowwiseParallel())

    def fused(x):
        h = layer(x)
        return evtc.linear(h, weight, torch.add, h).square().mean() + evtc.linear_cross_entropy(h, weight, target)

    h, own = whole(x), x.chunk(RANKS, -1)[dist.get_rank()].contiguous()
    assert type(layer(own)) is AsyncCollectiveTensor
    want = (h @ weight.mT + h).square().mean() + torch.nn.functional.cross_entropy(h @ weight.mT, target)
    gradients = torch.autograd.grad(want, (weight, whole.weight))
    for call in (fused, fused, torch.compile(fused, backend="aot_eager", fullgraph=True)):
        of_weight, of_layer = torch.autograd.grad(got := call(own), (weight, layer.weight))
        assert_close([got, of_weight, of_layer.full_tensor()], [want, *gradients], rtol=1e-4, atol=1e-4)


def dtensor_is_refused(mesh):
    x, w, target = torch.randn(4, 4), torch.randn(4, 4), torch.arange(4)
    shard = distribute_tensor(w, mesh, [Shard(0)])
    calls = [
        lambda: evtc.linear(x, shard),
        lambda: evtc.linear(x, w, torch.add, shard),
        lambda: evtc.linear(x, w, out=shard),
        lambda: evtc.mlp(x, w, shard, torch.relu),
        lambda: evtc.linear_cross_entropy(x, shard, target),
        torch.compile(lambda: evtc.linear(x, shard), backend="eager"),
    ]
    for call in calls:
        with pytest.raises(evtc.OperandError, match=r"(?s)is a DTensor.*to_local\(\).*from_local\(\)"):
            call()


def one_cache(mesh):
    x, w = (torch.empty(256, 128, dtype=torch.bfloat16, device="meta") for _ in range(2))
    dist.barrier()
    compiled = evtc.Linear(swiglu, arch="sm_90a").compile(x, w)
    (kernel,) = compiled.kernels
    found = [None] * RANKS
    dist.all_gather_object(found, (hashlib.sha256(kernel.cubin).hexdigest(), "cache hit" in str(compiled)))
    assert kernel.cubin.startswith(b"\x7fELF") and found[0][0] == found[1][0]
    assert sorted(hit for _, hit in found) == [False, True]  # one compiled it, and the other waited


CHECKS = ddp, fsdp2, fsdp2_in_bfloat16, column_parallel, after_a_rowwise_layer, dtensor_is_refused, one_cache
CHECKS += patched_under_fsdp2, *backend.CHECKS


def main(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, RANKS, rank)
    mesh, errors = init_device_mesh("cpu", (RANKS,)), {}
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            errors[check.__name__] = check(mesh)
        except (Exception, pytest.fail.Exception):
            errors[check.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
