"""Turns a fixed sequence of evtc's own functions, run once on meta tensors, into a schedule's steps."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.builder import Builder, contiguous, own_buffer
from evtc.compiler.options import Options
from evtc.compiler.recording import Recording
from evtc.compiler.scheduler import Aliases, Lowering
from evtc.compiler.target import Settings
from evtc.frontend import Parsed, TensorSpec, parameter_names, parse
from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.schedule import View
from evtc.ir.stage import Product
from evtc.operators.ragged.group import accumulator_of, add_ragged
from evtc.operators.ragged.slicing import with_fewest_sliced
from evtc.passes.simplify import simplify

# Each is one of the function's arguments, or shares no memory with any. Outputs past the last are allocated.
Outs = Sequence[Tensor]


class Tape:
    """Each function is one launch, whose program serves every later use with the same layouts.

    An argument may be a node, for a number that is known only at run time. Views of the tensors cost nothing. Other ops
    go through `library`, since PyTorch takes seconds to import what it needs to run them on meta tensors.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder, self.machine, memory = builder, builder.target.machine, Recording(builder)
        self.tensor, self.view = memory.tensor, memory.view
        self._parsed: dict[Hashable, Parsed] = {}
        self._programs: dict[Hashable, Any] = {}

    def empty(self, dtype: torch.dtype, *shape: int, name: str = "value") -> Tensor:
        return self.tensor(self.builder.allocate(contiguous(name, dtype, shape)))

    def library(self, op: str, *args: Any, **kwargs: Any) -> Any:
        """One of ATen's ops, which writes to an argument. It gives `out`, or else the first."""
        views, keywords = private.tree_map(lambda x: self.view(x) if isinstance(x, Tensor) else x, (args, kwargs))
        self.builder.library(op, *views, **keywords)
        return kwargs.get("out", args[0])

    def copy(self, x: Tensor) -> Tensor:
        return self.tensor(self.builder.copy(self.view(x)))

    def operand(self, x: Tensor) -> Tensor:
        """With a unit stride, so that it is copied once and not by each GEMM that reads it."""
        return x if 1 in x.stride() and 0 not in x.stride() else self.copy(x)

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        return self.library("index_select.out", x, 0, index, out=self.empty(x.dtype, len(index), *x.shape[1:]))

    def stream(self, fn: Any, *args: Any, out: Outs = ()) -> Any:
        """`fn(*args)`, with no product."""
        return self._call(fn, (), args, out)

    def product(self, fn: Any, a: Tensor, b: Tensor, *args: Any, out: Outs = (), config: Any = None) -> Any:
        """`fn(a @ b, *args)`. With no `fn`, it may go to PyTorch."""
        target = replace(self.builder.target, settings=self._settings(fn, config))
        if fn is None and target.prefers_library(self.view(a).buffer, self.view(b).buffer):
            return self.library("mm.out", a, b, out=out[0] if out else self.empty(a.dtype, len(a), b.shape[1]))
        return self._call(fn, (a, b), args, out, config)

    def spans(self, fn: Any, a: Tensor, b: Tensor, offs: Tensor, *args: Any, out: Outs) -> Any:
        """The ragged forms of `grouped_gemm`, except that rows past the last group keep what `out` held."""
        return self._call(fn, (a, b, offs), args, out)

    def _settings(self, fn: Any, config: Any) -> Settings:
        precise = self.builder.target.settings.options.precise
        return Settings(fn.__name__ if fn else "gemm", Options(config=config, precise=precise), has_library=True)

    def _call(self, fn: Any, operands: Sequence[Tensor], args: Sequence[Any], out: Outs, config: Any = None) -> Any:
        formulas = zip(parameter_names(fn), args[not operands :], strict=False)
        numbers = {name: x for name, x in formulas if isinstance(x, Node)}
        args = [x.dtype(1) if isinstance(x, Node) else x for x in args]
        key = fn, len(operands), *map(self._facts, private.tree_leaves([operands, args]))
        parsed = self._parsed[key] = self._parsed.get(key) or _parse(fn, operands, args)
        graph, inputs = parsed.graph, parsed.binding.read(fn, args, {})
        assert inputs is not None and numbers.keys().isdisjoint(parsed.assumed)
        read = dict(zip(parsed.binding.nodes, inputs[0], strict=True))
        aliases = tuple((i, node) for i, y in enumerate(out) for node, x in read.items() if x is y)
        rest = [*zip(graph.outputs, graph.output_names, strict=True)][len(out) :]
        out = [*out, *(self.empty(node.dtype, *parsed.shapes[node], name=name) for node, name in rest)]
        names = [*("a", "b", "offs")[: len(operands)], *(node.attrs[0] for node in read), *graph.output_names]
        tensors = zip((*operands, *read.values(), *out), names, strict=True)
        views = [replace(view := self.view(x), buffer=own_buffer(view, name)) for x, name in tensors]
        key = key, aliases, *map(self._facts, out)
        if key not in self._programs:
            self._programs[key] = self._build(parsed, len(operands), views, aliases, self._settings(fn, config))
        numbers = {name: build.known(value) for name, value in inputs[1].items()} | numbers
        self.builder.launch(self._programs[key], views, numbers or None)
        return parsed.pack(out)

    def _facts(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.dtype, x.shape, x.stride(), self.view(x).buffer.aligned
        return type(x) if type(x) in (int, float) else x

    def _build(self, parsed: Parsed, operands: int, views: Sequence[View], aliases: Aliases, settings: Settings) -> Any:
        end = len(views) - len(parsed.graph.outputs)
        if operands == 3:
            add_ragged(self.builder, parsed, views[:end], views[end:], aliases, settings)
            return self.builder.steps.pop().program  # type: ignore[union-attr]
        graph, buffers = simplify(parsed.graph), [view.buffer for view in views]
        product = Product(buffers[0], (buffers[1],)) if operands else None
        inputs = dict(zip(parsed.binding.nodes, buffers[operands:end], strict=True))
        lowering = Lowering(graph, product, inputs, tuple(buffers[end:]), aliases, tuple(views))
        target = replace(self.builder.target, settings=settings)
        return target.build([lowering], lowering.outputs, dtypes=[node.dtype for node in graph.nodes()])


def _parse(fn: Any, operands: Sequence[Tensor], args: Sequence[Any]) -> Parsed:
    if len(operands) == 3:
        return with_fewest_sliced(lambda spec: parse(fn, spec, "meta", args, {}), accumulator_of(*operands))
    accumulator = TensorSpec((len(operands[0]), operands[1].shape[1]), operands[0].dtype) if operands else None
    return parse(fn, accumulator, "meta", args, {})
