"""Runs attention's sweeps with torch ops, a block of rows at a time, rounding the weights as kernels do."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc.backends import interpreter
from evtc.ir.accesses import with_accesses
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype
from evtc.ir.numbers import evaluator
from evtc.ir.stage import Access, Buffer, Program, Stage, Store
from evtc.ir.sweep import CELL, HIDDEN, IS_PLAIN, PLAIN, Sweep

_BLOCK_POINTS = 2**22


def run(sweep: Sweep, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> None:
    """Fill the outputs. `tensors` has a tensor at the address of each of `sweep.buffers`."""
    memory = {x: tensor.as_strided(x.shape, x.strides) for x, tensor in zip(sweep.buffers, tensors, strict=True)}
    *batch, heads, rows, cols = sweep.segment.sizes
    dtype, device = sweep.streamed[0].dtype, tensors[0].device
    shift, scale = evaluator([sweep.shift, sweep.scale])(numbers)
    with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
        resident, streamed = (
            [memory[x].to(compute_dtype(dtype)).repeat_interleave(heads // x.shape[-3], -3) for x in side]
            for side in (sweep.resident, sweep.streamed)
        )
        step = max(_BLOCK_POINTS // math.prod([*batch, heads, cols]), 1)
        dq = torch.zeros_like(streamed[0])
        for start in range(0, rows, step):
            block = slice(start, min(start + step, rows))
            parts = [a[..., block, :] @ b.mT for a, b in zip(resident, streamed, strict=False)]
            row, col = torch.arange(start, block.stop, device=device)[:, None], torch.arange(cols, device=device)
            hidden, plain = (row - col if sweep.kind == "keys" else col - row) > shift, []
            if sweep.cells:
                states = memory[sweep.cells][..., row // CELL, col // CELL]
                hidden, plain = hidden | (states & HIDDEN).bool(), [(states & PLAIN).bool().expand_as(parts[0])]
            handed = _visit(sweep, start, [*parts, *(x.contiguous() for x in plain)], memory, numbers)
            factors: list[Any] = [scale, 1]
            if sweep.kind == "forward":
                handed[0], factors[1], statistics = _softmax(handed[0].masked_fill(hidden, -math.inf))
                for buffer, value in zip(sweep.statistics, statistics, strict=False):
                    memory[buffer][..., block] = value.squeeze(-1)
            for to, operand, factor in zip(sweep.sums, streamed, factors, strict=True):
                if to is not None:
                    weights = handed.pop(0).masked_fill(hidden, 0).to(dtype).to(operand.dtype)
                    total = (weights @ operand * factor).unflatten(-3, (-1, sweep.fold)).sum(-3)
                    memory[to][..., block, :] = total
                    if sweep.dq and operand is streamed[0]:
                        dq += weights.mT @ resident[0][..., block, :]
                    if sweep.residual:
                        memory[sweep.residual][..., block, :] = total - total.to(dtype)
        if sweep.dq:
            memory[sweep.dq].copy_(dq * scale)


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The weights, the factor that they lack, and `Sweep.statistics`."""
    peak = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(scores.dtype).min)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    factor = torch.where(total == 0, 0, 1 / total)
    return weights, factor, [peak, factor.log2(), torch.where(peak.isinf(), peak, peak + total.log())]


def _visit(
    sweep: Sweep, start: int, parts: Sequence[Tensor], memory: Mapping[Buffer, Tensor], numbers: Mapping[str, Any]
) -> list[Tensor]:
    """Runs the body on the rows from `start`, and gives what it hands over.

    `parts` are their products, and then perhaps which of their points are plain.
    """
    memory = dict(memory)

    def held_in(tensor: Tensor) -> Access:
        buffer = Buffer("block", tensor.dtype, tuple(tensor.shape), tensor.stride())
        memory[buffer] = tensor
        return Access(buffer, 0, tuple(stride or 1 for stride in tensor.stride()))

    def as_load(node: Node) -> Node:
        number = len(parts) - 1 if node is IS_PLAIN else node.attrs[0] if node.op == "part" else None
        return node if number is None else Node("load", (), (len(segment.reads) + number,), node.dtype)

    segment = with_accesses(sweep.segment, lambda x: replace(x, offset=x.offset + start * x.strides[-2]))
    values = Graph((), tuple(write.value for write in segment.writes)).rewrite(as_load).outputs
    handed, writes = [], []
    for write, value in zip(segment.writes, values, strict=True):
        if isinstance(write, Store) and write.to.buffer is None:
            handed.append(torch.empty_like(parts[0]))
            write = replace(write, to=held_in(handed[-1]))
        writes.append(replace(write, value=value))
    reads, sizes = (*segment.reads, *map(held_in, parts)), tuple(parts[0].shape)
    block = replace(segment, sizes=sizes, reads=reads, writes=tuple(writes), tile=(1, sizes[-1]))
    interpreter.run(Program(tuple(memory), (), (Stage((block,)),)), list(memory.values()), numbers)
    return handed
