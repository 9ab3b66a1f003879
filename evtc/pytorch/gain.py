"""Whether a region would be faster than under Inductor, by the bytes that each would move.

Inductor is taken to run each product in cuBLAS, with its bias, and to fuse all else perfectly. The card's rates come
from the cost model.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.backends.cuda.machine import Machine
from evtc.compiler import cuda
from evtc.compiler.compiled import CompiledGraph, shapes_of
from evtc.compiler.options import Options
from evtc.compiler.training import Backwards, Training
from evtc.frontend.fx import FxReader
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.operators import operator_of
from evtc.ir.products import is_view, summands, view_chain
from evtc.ir.schedule import Schedule
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import example, is_open
from evtc.passes.chunking import SMALL

_SLOWER = 0.02  # a mainloop with an epilogue, beside cuBLAS's
_HOST = 15  # microseconds that a call costs the host, beside its launches
_TILE, _SHORT = 128, 512  # queries in one of attention's tiles; and under this length, PyTorch's was the faster
_LONG, _LONGEST = 2048, 8192  # the lengths at which a causal step is faster than cuDNN's. With shared keys, from _SHORT
_NARROW = 64  # a head size up to which an additive mask that hides nothing is read faster by PyTorch
_SPARED = 0.5  # of the time of a masked attention's products, at the card's full rate


def is_tuned(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def veto(reader: FxReader, graph: Graph) -> str:
    """For one node: the kinds of product on which evtc's kernels have not been found level with cuBLAS."""
    if graph.count("take"):  # Inductor's gradient, with atomics, is likely to be faster
        return "it indexes by a tensor"
    for a, b in (node.args for node in graph.nodes() if node.op == "matmul"):
        if a.dtype.itemsize != 2:
            return f"it is in {a.dtype}"
        if b.rank > 2:
            return "it is batched"
        if any(example(n) % 8 for n in reader.tracer.shapes[b]):
            return "its K or its N is no multiple of 8"
    return ""


def has_large_product(graph: Graph, shapes: Shapes) -> bool:
    """Whether one is worth the further launches of a loss that is computed without its logits."""
    return any(2 * math.prod(map(example, shapes[x])) > SMALL for x in graph.nodes() if x.op == "matmul")


def gains(compiled: CompiledGraph, tensors: Sequence[Tensor], needs: Sequence[bool], device: torch.device) -> bool:
    """For meta tensors. Nothing is scheduled for a region that would not gain even if its epilogues cost nothing."""
    gain, time = 0.0, _machine(device).microseconds
    directions = list(directions_of(compiled, tensors, needs))
    schedules = (each.build(given, running=False, device=device).schedule for _, each, given in directions)
    _, forward, _ = directions[0]
    if losses := [operator_of(x) for x in forward.graph.nodes() if x.op == "call" and x.attrs[0] == "rowwise"]:
        # With three GEMMs a loss makes fewer passes over its logits than Inductor, and a fourth costs more than those.
        modes = [loss.body["training"][-1] for loss in losses if "training" in loss.body]
        return "recomputed" not in modes and bool([*schedules])  # which drafts its kernels
    for graph, _, given in directions:
        shapes = shapes_of(graph, given)
        gain += time(_unfused_bytes(graph, shapes)) - _SLOWER * time(0, _multiplications(graph, shapes)) - _HOST
    ends: list[Any] = [x for _, each, given in directions for x in (*given, *each.specs(given))]
    if gain <= time(sum(math.prod(x.shape) * x.dtype.itemsize for x in ends)):
        return False
    return gain > time(sum(map(_fused_bytes, schedules)))


def attention_veto(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, result: Tensor) -> str:
    """For the examples of a call of SDPA, whose gain is in the tiles that its mask hides, and in not reading that."""
    *batch, queries, keys, width = map(example, (*result.shape[:-1], k.size(-2), q.size(-1) + v.size(-1)))
    machine = _machine(result.device)
    is_bias = mask.requires_grad or (mask.dim() > 2 and example(mask.size(-3)) > 1)
    if mask.dtype != torch.bool and (is_bias or width <= 2 * _NARROW):
        return "its mask is additive, and may hide nothing"
    if example(q.size(-1)) % 8 or example(v.size(-1)) % 8:
        return "a head size is no multiple of 8"
    if min(queries, keys) < _SHORT or math.prod(batch) * math.ceil(queries / _TILE) < machine.multiprocessors:
        return "it has too few queries or keys"
    passes = 3.5 if result.requires_grad else 1
    if _SPARED * machine.microseconds(0, passes * math.prod(batch) * queries * keys * width) < _HOST * math.ceil(
        passes
    ):
        return "it would gain too little"
    return ""


def beats_cudnn(q: Tensor, k: Tensor, v: Tensor, result: Tensor) -> bool:
    """For the examples of a causal call with no mask. evtc's forward is the slower, so only a step can gain."""
    if not is_tuned(result.device) or not all(x.requires_grad and not is_open(x.shape) for x in (q, k, v, result)):
        return False
    (batch, heads, length, width), shared = q.shape, k.size(1)
    return (
        k.shape == v.shape == (batch, shared, length, width)
        and width in (64, 128)
        and all(x.stride(-1) == 1 for x in (q, k, v))  # or PyTorch has no fused kernel, and is more accurate
        and (_SHORT if shared < heads else _LONG) <= length <= _LONGEST
        and batch * heads * math.ceil(length / _TILE) >= _machine(result.device).multiprocessors
    )


def _machine(device: torch.device) -> Machine:
    gpu = Options("sm_90a").machine(device, running=False)
    assert gpu is not None
    return Machine(*gpu, False, cuda.memory_rate(device))


def directions_of(
    compiled: CompiledGraph, tensors: Sequence[Tensor], needs: Sequence[bool]
) -> Iterator[tuple[Graph, CompiledGraph, Sequence[Tensor]]]:
    """The forward, and any backward: what Inductor would compute, what evtc would run, and the tensors of both."""
    if not any(needs):
        yield compiled.graph, compiled, tensors
        return
    training = Training.plan(compiled, tensors, needs)
    yield compiled.graph, training.forward, tensors
    outputs = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in training.forward.specs(tensors)]
    active = training.differentiable
    backward, pool = Backwards(training, tensors, may_join=False).given(active).compiled, [*tensors, *outputs]
    yield backward.graph, backward, [*(pool[i] for i in training.saved), *(outputs[i] for i in active)]


def _multiplications(graph: Graph, shapes: Shapes) -> int:
    products = (node for node in graph.nodes() if node.op == "matmul")
    return sum(math.prod(shapes[node]) * shapes[a][-1] for node in products for a, _ in summands(node))


def _unfused_bytes(graph: Graph, shapes: Shapes) -> int:
    def size(node: Node) -> int:
        return math.prod(shapes[node]) * node.dtype.itemsize

    def is_stored(node: Node) -> bool:
        is_biased = node.op == "add" and sorted((x.op == "matmul", x.rank == 1) for x in node.args) == [(0, 1), (1, 0)]
        return node.op in ("input", "matmul") or is_biased

    total, written, read = 0, {view_chain(x)[0] for x in graph.outputs}, set()
    for node in graph.users():
        sources = {view_chain(x)[0] for x in node.operands}
        if node.op == "matmul":  # each summand is a product of its own, which reads the sum so far
            total += sum(map(size, node.args)) + size(node) * (2 * len(summands(node)) - 1)
            written |= sources
        elif not is_stored(node) and not is_view(node):
            read |= sources
    return total + sum(size(x) for x in written if not is_stored(x)) + sum(size(x) for x in read if is_stored(x))


def _fused_bytes(schedule: Schedule) -> int:
    total = 0
    for step in schedule.steps:
        slots = (schedule.slots[slot] for slot in {view.slot for view in step.views})
        total += sum(min(x.span, math.prod(x.shape)) * x.dtype.itemsize for x in slots)
        total += 2 * getattr(getattr(step, "program", None), "workspace_bytes", 0)
    return total
