import types

import torch

import evtc
from evtc.frontend import parse

M, N, K = 37, 24, 16


def parsed(fn, *args, **kwargs):
    return parse(fn, evtc.TensorSpec((M, N), torch.float32), "cpu", args, kwargs)


def without_source(fn):
    """The same function as if it had been piped to Python."""
    code = fn.__code__.replace(co_filename="<stdin>")
    copy = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def with_source(fn):
    return fn
