import types
from types import SimpleNamespace
from unittest import mock

import torch

import evtc
from evtc.compiler import cuda
from evtc.frontend import parse

M, N, K = 37, 24, 16


def parsed(fn, *args, **kwargs):
    return parse(fn, evtc.TensorSpec((M, N), torch.float32), "cpu", args, kwargs)


def generated(fn, a, b, *args):
    """The C++ of each kernel for Hopper, which is not compiled."""
    sources = []

    def record(kernels, *_):
        sources.extend(source for _, source in kernels)
        return [SimpleNamespace(name=name, spill_bytes=0) for name, _ in kernels]

    with mock.patch.object(cuda, "compile_kernels", record):
        evtc.Gemm(fn, arch="sm_90a").compile(a, b, *args)
    assert sources
    return sources


def without_source(fn):
    """The same function as if it had been piped to Python."""
    code = fn.__code__.replace(co_filename="<stdin>")
    copy = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def with_source(fn):
    return fn
