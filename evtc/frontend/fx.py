"""From nodes of Dynamo's graph to a graph, through the op table. Each result is checked against Dynamo's example."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from evtc import private
from evtc.errors import EpilogueError
from evtc.frontend import ops
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Value
from evtc.ir import symbols
from evtc.ir.graph import Graph
from evtc.ir.node import Node, walk
from evtc.ir.spec import DTYPES
from evtc.passes.simplify import simplify


def example(node: Any) -> Any:
    """The fake tensor, or the symbol, that Dynamo traced with."""
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in private.tree_leaves(example(node)) if isinstance(x, Tensor)]


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def layout_of(x: Any) -> tuple[Any, ...]:
    """An example's sizes, strides, misalignment and dtype, with no guard. A size is a tensor of that length."""
    if not isinstance(x, Tensor):
        return (symbols.example(x),), (0,), 0, torch.uint8
    sizes, strides = (tuple(map(symbols.example, each)) for each in (x.shape, x.stride()))
    return sizes, strides, symbols.example(x.storage_offset()) % 16, x.dtype


def memory_order(x: Tensor) -> list[int]:
    """Empty if it is contiguous."""
    sizes, strides, *_ = layout_of(x)
    long = [stride for n, stride in zip(sizes, strides, strict=True) if n > 1]
    return [] if long == sorted(long, reverse=True) else sorted(range(x.dim()), key=lambda dim: -strides[dim])


def insert(user: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call of a function, or of a method by its name, before `user`, with an example and in its grad mode."""
    is_method, result = isinstance(target, str), example(user)
    with user.graph.inserting_before(user), result.fake_mode, torch.set_grad_enabled(result.requires_grad):
        value = (getattr(Tensor, target) if is_method else target)(*fx.map_arg(args, example), **kwargs)
        node = user.graph.create_node("call_method" if is_method else "call_function", target, args, kwargs)
    node.meta.update(user.meta, example_value=value)
    return node


def is_plain(x: Any) -> bool:
    """Whether an example is a dense tensor of no subclass."""
    is_dense = type(x) is private.FakeTensor and x.layout == torch.strided and not x.is_nested
    return is_dense and not private.is_func_wrapper(x)


class FxReader:
    """Whatever a node reads that was not run here becomes an input. Equal code gives equal graphs.

    What an op asks of an open size becomes a guard of the compiled program's. A trial has symbols of its own instead.
    """

    def __init__(self, device: torch.device, is_trial: bool = False) -> None:
        self.tracer = Tracer(device)
        self._symbols = private.Symbols() if is_trial else None
        self.values: dict[fx.Node, Any] = {}
        self.tensors: dict[fx.Node, Node] = {}  # a size comes as a tensor of that length
        self.floats: dict[fx.Node, Node] = {}
        self.autocast: torch.dtype | None = None  # if any node was traced under it

    def run(self, node: fx.Node, may_write: bool = False) -> list[Value]:
        """If it `may_write` to its first argument, which nothing else sees, it is given a copy."""
        arguments: Any = fx.map_arg((node.args, node.kwargs), self._read)
        args, kwargs = arguments
        wanted = [self._checked(x) for x in tensors_of(node)]
        # Autocast only changes dtypes, so those tell whether it was on.
        narrow = next((x.dtype for x in wanted if x.dtype.itemsize == 2), torch.bfloat16)
        for self.tracer.autocast in (None, narrow):
            try:
                result = self._call(node, (args[0].clone(), *args[1:]) if may_write else args, kwargs)
            except EpilogueError:
                if self.tracer.autocast:
                    raise
                continue
            found = [*result] if isinstance(result, tuple | list) else [result]
            is_fixed = any(x.node.expr.is_number for x in (self._symbols or {}).values())
            if is_fixed or self.tracer.assumed or self.tracer.conditions:
                raise self.tracer.error(f"{name_of(node)} would tie the graph to one value of a size or a number")
            if len(found) == len(wanted) and all(map(_is_like, found, wanted)):
                self.values[node], self.autocast = result, self.tracer.autocast or self.autocast
                return found
        raise self.tracer.error(f"{name_of(node)} has another dtype or shape here than evtc would give it")

    def graph(self, outputs: Sequence[Value]) -> Graph:
        graph = simplify(Graph((), tuple(x.node for x in outputs)))
        seed = self.tracer.seed if self.tracer.seed in set(walk(graph.outputs)) else None
        inputs = (*self.tensors.values(), *([seed] if seed else []), *self.floats.values())
        return Graph(inputs, graph.outputs, None, seed)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "call_method":
            return ops.attribute(args[0], target)(*args[1:], **kwargs)
        if found := ops.lookup(target):
            return found(self.tracer, *args, **kwargs)
        if target in (getattr, vars(operator).get(name_of(node))):
            return target(*args)
        raise self.tracer.error(f"{name_of(node)} is not an op of evtc's")

    def _read(self, node: fx.Node) -> Any:
        if node.target is torch.Size:
            return fx.map_arg(node.args[0], self._read)
        if node not in self.values:
            self.values[node] = self._input(node, example(node))
        return self.values[node]

    def _input(self, node: fx.Node, x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat) and x.node.expr.is_number:
            return x.node.pytype(x.node.expr)
        if isinstance(x, torch.SymFloat) and x.node.hint is not None:
            number = self.tracer.number(f"n{len(self.floats)}", x.node.hint)
            self.floats[node] = number.node
            return number
        if isinstance(x, torch.SymInt) and x.node.expr.is_nonnegative and x.node.hint is not None:
            return self._tensor(node, [x], torch.uint8).shape[0]
        if isinstance(x, Tensor):
            return self._tensor(node, self._checked(x).shape, x.dtype)
        if isinstance(x, tuple | list) and tensors_of(node):  # so that its items can be tried; a region has their maker
            return [self._tensor(node, self._checked(each).shape, each.dtype) for each in x]
        raise self.tracer.error(f"it reads a {type(x).__name__}")

    def _tensor(self, node: fx.Node, shape: Sequence[Any], dtype: torch.dtype) -> Value:
        shape = symbols.sizes_of(shape)
        if self._symbols is not None:
            shape = [n if isinstance(n, int) else self._symbols[symbols.example(n)] for n in shape]
        value = self.tracer.input(f"x{len(self.tracer.inputs)}", shape, dtype)
        self.tensors[node] = value.node
        return value

    def _checked(self, x: Tensor) -> Tensor:
        if not is_plain(x):
            raise self.tracer.error(f"it has a {type(x).__name__} that is not a plain, dense tensor")
        if x.device != self.tracer.device or x.dtype not in DTYPES or x.is_neg():
            raise self.tracer.error(f"it has a tensor of {x.dtype} on {x.device}")
        if any(isinstance(n, torch.SymInt) and n.node.hint is None for n in x.shape):
            raise self.tracer.error("a size depends on a tensor's values")
        return x


def _is_like(value: Any, x: Tensor) -> bool:
    sizes = [[*map(symbols.example, shape)] for shape in (getattr(value, "sizes", ()), x.shape)]
    return type(value) is Value and value.dtype == x.dtype and sizes[0] == sizes[1]
