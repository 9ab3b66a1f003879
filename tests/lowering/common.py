from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import evtc
from evtc.backends import interpreter

GPU_LIKE = interpreter.InterpreterTarget(max_parts=4, max_segments=8, tile=(128, 128), row=256)


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def lowered(fn, a, b, *args, **kwargs):
    """The program for a call on CPU tensors, lowered with a GPU's limits and not run."""
    with mock.patch.object(interpreter, "TARGET", GPU_LIKE), mock.patch.object(interpreter, "run") as run:
        evtc.Gemm(fn)(a, b, *args, **kwargs)
    return run.call_args.args[0]


def without_product(fn, **tensors):
    """Run a function whose first parameter is a tensor in memory, as a backward's elementwise step is."""
    return tuple(tree_leaves(evtc.fuse(fn)(**tensors)))


def layout(program):
    """For each stage, how many parts of the product each of its segments has."""
    return [[len(segment.b) for segment in stage.segments] for stage in program.stages]


def temporary_bytes(program):
    return sum(torch.Size(buffer.shape).numel() * buffer.dtype.itemsize for buffer in program.temporaries)
