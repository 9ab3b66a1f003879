"""Graphs with no frontend and no lowering: built by calling a function on `Value`s, and run node by node."""

import torch
from torch.overrides import TorchFunctionMode

from evtc.frontend import ops
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Value
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.host import FUNCTIONS
from evtc.ir.node import compute_dtype, walk
from evtc.ir.primitives import PRIMITIVES, gradients


class _Factories(TorchFunctionMode):
    def __init__(self, tracer):
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function, types, args=(), kwargs=None):
        op = ops.lookup(function)
        return op(self.tracer, *args, **kwargs or {}) if op else function(*args, **kwargs or {})


def graph_of(fn, **inputs):
    tracer = Tracer()
    symbols = [
        tracer.input(name, x.shape, x.dtype, mutable=not i) if torch.is_tensor(x) else tracer.number(name, x)
        for i, (name, x) in enumerate(inputs.items())
    ]
    with _Factories(tracer):
        result = fn(*symbols)
    outputs = [result] if isinstance(result, Value) else result
    return Graph(tuple(tracer.inputs), tuple(x.node for x in outputs), tracer.inputs[0], tracer.seed)


class _Primitive(torch.autograd.Function):
    """A primitive whose backward is its own record's, and not PyTorch's."""

    @staticmethod
    def forward(ctx, name, *operands):
        ctx.name = name
        ctx.save_for_backward(*operands)
        return PRIMITIVES[name].torch(*operands).clone()

    @staticmethod
    def backward(ctx, g):
        return None, *primitive_gradients(ctx.name, g, *ctx.saved_tensors)


def primitive_gradients(name, g, *operands):
    inputs = {"g": g, **{str(i): x for i, x in enumerate(operands)}}
    g_node, *nodes = (build.tensor(key, x.dtype, x.ndim) for key, x in inputs.items())
    parts = gradients(build.pointwise(name, *nodes), g_node)
    return [
        evaluate([part], inputs)[0].expand(g.shape).sum_to_size(x.shape) if part else None
        for part, x in zip(parts, operands, strict=True)
    ]


def _slice(node, x, start, length):
    dim, step = node.attrs
    return x.index_select(dim, start + step * torch.arange(length))


def _reduce(node, x):
    kind, *dims = node.attrs
    if kind == "m2":
        return (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=True)
    for dim in dims if kind == "prod" else [dims]:
        x = getattr(torch, kind)(x, dim, keepdim=True)
    return x


_MEANINGS = {
    "const": lambda node: node.attrs[0],
    "size": lambda node, x: x.shape[node.attrs[0]],
    "host": lambda node, *numbers: FUNCTIONS[node.attrs[0]](*numbers),
    "scalar": lambda node, value: torch.tensor(value, dtype=compute_dtype(node.dtype)),
    "convert": lambda node, x: x.to(compute_dtype(node.dtype)),
    "cast": lambda node, x: x.to(node.dtype).to(compute_dtype(node.dtype)),
    "iota": lambda node, n: torch.arange(n),
    "random": lambda node, seed, *sizes: torch.rand(sizes, dtype=torch.float32),
    "reshape": lambda node, x, *sizes: x.reshape(sizes),
    "expand": lambda node, x, *sizes: x.expand(sizes),
    "permute": lambda node, x: x.permute(node.attrs),
    "slice": _slice,
    "cat": lambda node, *xs: torch.cat(xs, *node.attrs),
    "reduce": _reduce,
    "take": lambda node, table, index: table[index].sum(index.ndim - 1),
    "call": lambda node, x, k: x.topk(k, largest=node.attrs == ("topk", "true")),
    "result": lambda node, results: results[node.attrs[0]],
    "surrogate": lambda node, value, proxy: proxy.where(value.isnan() | (value == proxy), torch.nan),
    "matmul": lambda node, a, b: a @ b,
}


def evaluate(outputs, inputs):
    values = {}
    for node in walk(outputs):
        args = [values[arg] for arg in node.args]
        if node.op in ("input", "number"):
            x = inputs.get(node.attrs[0])
            values[node] = x.to(compute_dtype(x.dtype)) if torch.is_tensor(x) else x
        elif node.op in PRIMITIVES:
            values[node] = _Primitive.apply(node.op, *args)
        else:
            values[node] = _MEANINGS[node.op](node, *args)
    return [values[node].to(node.dtype) for node in outputs]
