"""The backend's checks among those of `tests.pytorch.ranks`."""

import contextlib
import copy
import logging
import logging.handlers
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

from evtc import private
from tests.pytorch.backend.common import FORCE, Around, QuickInductor, counts, mlp


@contextlib.contextmanager
def reporting():
    torch._dynamo.reset()
    log, kept = logging.getLogger("evtc"), logging.handlers.BufferingHandler(100)
    log.setLevel(logging.INFO)
    with mock.patch.object(private, "inductor", QuickInductor), mock.patch.object(log, "handlers", [kept]):
        yield lambda: [record.getMessage() for record in kept.buffer]


def layers():
    alone = nn.Sequential(*(Around(mlp) for _ in range(3)))
    return alone, copy.deepcopy(alone)


def assert_trains_alike(alone, shared):
    """Each rank takes half of each batch. DDP orders its buckets after the first step."""
    for _ in range(3):
        alone.zero_grad(), shared.zero_grad()
        x = torch.randn(2, 7, 12)
        alone(x).square().mean().backward()
        shared(x[dist.get_rank()].requires_grad_()).square().mean().backward()
        for got, want in zip(shared.parameters(), alone.parameters(), strict=True):
            assert_close(got.grad.full_tensor() if isinstance(got.grad, DTensor) else got.grad, want.grad)


def in_small_buckets(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=500 / 2**20)  # a weight has 960 bytes


def backend_in_ddp_whole(mesh):
    """Dynamo cuts the graph at each bucket."""
    alone, shared = layers()
    with reporting() as reports, mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 500):
        assert_trains_alike(alone, torch.compile(in_small_buckets(shared), **FORCE))
    assert set(reports()) == {"fused 1 of 1 products, in 1 region"}, reports()


def backend_in_ddp_by_blocks(mesh):
    """Each block is fused whole, and its gradients are on their way before the backward reaches the one below."""
    (alone, shared), events = layers(), []
    for position, block in enumerate(shared):
        block.forward = torch.compile(block.forward, **FORCE)
        block.register_full_backward_hook(lambda *args, position=position: events.append(position))
    shared = in_small_buckets(shared)
    shared.register_comm_hook(None, lambda state, bucket: events.append("sent") or allreduce_hook(state, bucket))
    with reporting() as reports, torch._dynamo.config.patch(optimize_ddp=False):
        assert_trains_alike(alone, shared)
    last = events[len(events) - events[::-1].index(2) :]
    assert reports() == ["fused 2 of 2 products, in 1 region"] and "sent" in last[: last.index(1)], (reports(), events)


def backend_in_fsdp2(mesh):
    alone, shared = layers()
    for block in shared:
        block.compile(**FORCE)
        fully_shard(block, mesh=mesh)
    with reporting() as reports:
        assert_trains_alike(alone, fully_shard(shared, mesh=mesh))
    assert set(reports()) == {"fused 2 of 2 products, in 1 region"}, reports()


def backend_leaves_dtensors(mesh):
    whole, x = nn.Linear(12, 20), torch.randn(7, 12)
    layer = parallelize_module(copy.deepcopy(whole), mesh, ColwiseParallel(use_local_output=False))
    with reporting() as reports, torch.no_grad():
        y = torch.compile(lambda x: layer(x).relu(), **FORCE)(x)
        assert_close(y.full_tensor(), whole(x).relu())
    assert y.placements == (Shard(1),) and counts(reports) == (0, 1) and "DTensor" in reports()[0], reports()


CHECKS = backend_in_ddp_whole, backend_in_ddp_by_blocks, backend_in_fsdp2, backend_leaves_dtensors
