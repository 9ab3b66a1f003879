"""Small problems, and a way to have them take each form."""

import contextlib
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.api import gemm, losses
from evtc.compiler import cuda
from evtc.ir import operators
from evtc.ir.schedule import Library
from evtc.operators.loss.operator import Rowwise
from evtc.operators.loss.sizes import Problem
from evtc.passes import chunking
from evtc.pytorch import ops
from tests.support import randn


def forget_plans():
    """They keep the form and the sizes that were chosen for them, which tests change."""
    for planner in (losses._plan._planner, gemm._default_linear):
        planner.__init__(planner.kind, planner.options)
    for cached in (ops._plan, ops._recipe, ops._backwards, operators._operator):
        cached.cache_clear()


@contextlib.contextmanager
def small_chunks(rows=56):
    """Every product is large. A forward makes gradients in chunks of `rows`, or with 0 never. It lists the forms."""
    forms, schedule = [], Rowwise.schedule

    def noting(operator, *args):
        forms.append(f"{type(operator.form).__name__.lower()} {operator.form.mode}".removeprefix("form "))
        return schedule(operator, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "SMALL", 0)
        patch.setattr(chunking, "LARGE", 0)
        patch.setattr(Problem, "rows_with_gradients", lambda *args: rows)
        patch.setattr(Problem, "rows", lambda *args: 56)
        patch.setattr(Rowwise, "schedule", noting)
        forget_plans()
        yield forms
        forget_plans()


@pytest.fixture
def forwards():
    """At least one call must be planned with three GEMMs and no pass."""
    with small_chunks() as forms:
        yield forms
    assert "factored early" in forms


def stock(x, head, target, linear_bias=None, softcap=None, recompute=None, **options):
    logits = F.linear(x, head, linear_bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits, target, **options)


def problem(device, dtype=torch.bfloat16, rows=135, classes=1003):
    target = torch.randint(classes, (rows,), device=device)
    target[::7] = -100
    x, weight = randn(rows, 40, device=device, dtype=dtype), randn(classes, 40, device=device, dtype=dtype, scale=0.3)
    return x, weight, target, randn(classes, device=device, dtype=dtype)


def both(**options):
    def call(loss, x, weight, target, bias=None):
        return loss(x, weight, target, linear_bias=bias, **options)

    return partial(call, evtc.linear_cross_entropy), partial(call, stock)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def unbuilt(monkeypatch):
    """Plans for a GPU, and compiles nothing. A program only tells its scratch memory, and its multiplications."""

    def build(program, *args):
        scratch = sum(x.span * x.dtype.itemsize for x in cuda._expand(program)[0].temporaries)
        segments = [each for stage in program.stages for each in stage.segments if each.groups is None]
        work = sum(math.prod(each.sizes) * each.total_depth for each in segments)
        return SimpleNamespace(kernels=(), report=(), workspace_bytes=scratch, work=work)

    monkeypatch.setattr(cuda, "build", build)


def cost_of(plan, *args):
    """The most bytes that a step holds beside its gradients, and its multiplications."""
    planned, most, work = plan.compile(*args).request.planned(), 0, 0
    training = planned.described.training
    saved = [slot for slot, i in enumerate(training.saved) if i >= len(training.graph.tensors)] if training else []
    for schedule, given in [(planned.forward, []), (planned.backward, saved)][: 1 + bool(training)]:
        spans = {i: (0 if i in given else a, b) for i, (a, b) in schedule.lifetimes().items()}
        sizes = {
            i: schedule.slots[i].span * schedule.slots[i].dtype.itemsize
            for i in spans
            if i in given or i >= schedule.given
        }
        for time, step in enumerate(schedule.steps):
            held = sum(size for i, size in sizes.items() if spans[i][0] <= time <= spans[i][1])
            if isinstance(step, Library):
                work += step.op == "mm.out" and math.prod(step.args[0].buffer.shape) * step.args[1].buffer.shape[1]
            else:
                held, work = held + step.program.workspace_bytes, work + step.program.work
            most = max(most, held)
    return most - sum(x.nbytes for x in args if getattr(x, "requires_grad", False)), work
