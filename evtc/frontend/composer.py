"""Builds one call's graph from its operands and its functions. Kinds of call differ only in what they ask of this."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.operands import common_device
from evtc.compiler.options import Options
from evtc.compiler.target import Settings
from evtc.errors import OperandError, Origin
from evtc.frontend.binding import Binding
from evtc.frontend.parameters import parameter_names
from evtc.frontend.parse import Parsed
from evtc.frontend.results import Pack
from evtc.frontend.spec import TensorSpec
from evtc.frontend.wrappers import FromSource, Traced, resolve
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.labels import shown
from evtc.ir.node import Node, tensors_under, walk
from evtc.ir.shapes import Shapes
from evtc.ir.symbols import sizes_of
from evtc.passes.simplify import simplify

Function = tuple[Any, Sequence[Any], Mapping[str, Any]]  # with its arguments and its keywords


class Bound(Protocol):
    @property
    def parsed(self) -> Parsed: ...
    @property
    def tensors(self) -> Sequence[Tensor]: ...


Bind = Callable[[int, TensorSpec | None, torch.device], Bound]  # parses the call's function of that index


class Reading(NamedTuple):
    """What one function reads. `inputs` has the call's node for each input of its graph."""

    function: int
    bound: Any
    inputs: dict[Node, Node]


@dataclass(frozen=True)
class Result:
    """What a kind of call gives."""

    outputs: Sequence[Node]
    labels: Sequence[str]
    pack: Pack
    has_library: bool = False  # these two are as in `compiler.target.Settings`
    is_listed: bool = False
    flatten_out: Callable[[Any], Any] = lambda out: out  # to a tensor, or a tuple with an entry for each output


Kind = TypeVar("Kind", bound=Callable[..., Result])
KINDS: dict[str, Callable[..., Result]] = {}


def kind(name: str) -> Callable[[Kind], Kind]:
    """Registers `describe(composer, *settings)`. Settings are constants, which `torch.compile` guards."""
    return lambda describe: KINDS.setdefault(name, describe)  # type: ignore[return-value]


def number_name(name: str, reading: int) -> str:
    return f"{name}#{reading}" if reading else name


class Composer:
    """The call's tensors are its operands, and then those of each reading. One that is given twice is read once."""

    def __init__(self, operands: Sequence[Any], functions: Sequence[Function], has_out: bool, bind: Bind) -> None:
        self.operands, self.functions, self.has_out, self._bind = operands, functions, has_out, bind
        self.readings: list[Reading] = []
        self.shapes = Shapes({})
        self.origins: dict[Node, Origin] = {}
        self.tensors: list[Any] = []
        self.seed = build.tensor("<seed>", torch.int64, 1)
        self.shapes[self.seed] = (2,)
        self._inputs: list[Node] = []
        self._numbers: list[Node] = []
        self._names: dict[str, int] = {}
        self._nodes: dict[int, Node] = {}  # by id of the tensor
        self._known: dict[tuple[int, Binding], Reading] = {}
        self._streams = 0

    def declare(self, names: Sequence[str]) -> list[Node]:
        """The operands' nodes. It comes first."""
        return [self._input(name, x) for name, x in zip(names, self.operands, strict=True)]

    def _input(self, name: str, tensor: Any) -> Node:
        count = self._names[name] = self._names.get(name, -1) + 1
        node = build.tensor(f"{name}#{count}" if count else name, tensor.dtype, len(tensor.shape))
        self.shapes[node] = sizes_of(tensor.shape)
        self._inputs.append(node)
        self.tensors.append(tensor)
        return self._nodes.setdefault(id(tensor), node)

    def device(self) -> torch.device:
        names = [shown(node.attrs[0]) for node in self._inputs]
        return common_device(list(zip(names, self.tensors, strict=True)), len(self.operands))

    def read(self, index: int, accumulator: TensorSpec | None, suffix: str = "") -> tuple[Parsed, dict[Node, Node]]:
        """Parses a function. With its graph comes the call's node for each input of that but the accumulator."""
        fn, args, kwargs = self.functions[index]
        _check_arguments(fn, args, kwargs, self.has_out)
        device = self.operands[0].device if self.operands else _likely_device(fn, args, kwargs)
        bound = self._bind(index, accumulator, device)
        if not self.operands and (found := _device_of(bound.tensors, device)) != device:
            bound = self._bind(index, accumulator, found)
        parsed = bound.parsed
        if (reading := self._known.get((index, parsed.binding))) is None:
            reading = self.add_reading(index, bound, parsed.graph, parsed.binding.nodes, suffix)
            self._known[index, parsed.binding] = reading
        return parsed, reading.inputs

    def add_reading(self, index: int, bound: Any, graph: Graph, nodes: Sequence[Node], suffix: str = "") -> Reading:
        """`nodes` are the graph's inputs for `bound.tensors`."""
        inputs = {x: self._input(x.attrs[0] + suffix, tensor) for x, tensor in zip(nodes, bound.tensors, strict=True)}
        for number in (node for node in graph.inputs if node.is_host):
            inputs[number] = build.number(number_name(number.attrs[0], len(self.readings)), number.dtype)
            self._numbers.append(inputs[number])
        self.readings.append(Reading(index, bound, inputs))
        return self.readings[-1]

    def apply(self, index: int, accumulator: Node | None, suffix: str = "") -> Result:
        """A function's result, with `accumulator` as its first argument if there is one."""
        spec = TensorSpec(self.shapes[accumulator], accumulator.dtype) if accumulator else None
        parsed, inputs = self.read(index, spec, suffix)
        return Result(self.inline(parsed.graph, inputs, accumulator), parsed.graph.output_names, parsed.pack)

    def inline(self, graph: Graph, inputs: Mapping[Node, Node], accumulator: Node | None) -> tuple[Node, ...]:
        """A function's outputs in the call's graph. Each function draws its own random numbers."""
        given: dict[Any, Any] = {graph.seed: self.seed, graph.accumulator: accumulator}
        given.update(inputs)
        stream, self._streams = self._streams, self._streams + 1

        def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
            if node.op == "random":
                return build.random(node.args[0], node.args[1:], node.attrs[0], stream)
            return given.get(old) or node

        graph = graph.transform(rule)
        self.origins.update((node, at) for node, at in graph.origins.items() if node not in self.origins)
        return graph.outputs

    def settings(self, name: str, options: Options, result: Result) -> Settings:
        used = [x for node in tensors_under(result.outputs) for i, x in enumerate(node.args) if not _adds(node, i)]
        computed = set(tensors_under(used))
        added = tuple(position for position, node in enumerate(self._inputs) if node not in computed)
        return Settings(name, options, result.has_library, result.is_listed, added)

    def graph(self, result: Result) -> Graph:
        """The seed, if one is needed, is its last tensor."""
        self.device()
        graph = simplify(Graph((), tuple(result.outputs), None, None, tuple(result.labels), self.origins))
        seed = self.seed if self.seed in set(walk(graph.outputs)) else None
        return replace(graph, inputs=(*self._inputs, *([seed] if seed else []), *self._numbers), seed=seed)


def _adds(node: Node, position: int) -> bool:
    """Whether an argument's gradient is the node's own."""
    return node.op in ("add", "cast", "convert", "reshape") or (node.op, position) == ("sub", 0)


def _device_of(tensors: Sequence[Any], default: torch.device) -> torch.device:
    """A 0-dim CPU tensor goes with any device."""
    return next((x.device for x in tensors if isinstance(x, Tensor) and (x.dim() or not x.is_cpu)), default)


def _likely_device(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
    return _device_of(private.tree_leaves([list(args), dict(kwargs)]), torch.device("cpu"))


def _check_arguments(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], has_out: bool) -> None:
    if fn is None and (args or kwargs):
        given = f"`{next(iter(kwargs))}`" if kwargs else "an argument"
        raise OperandError(
            f"{given} was given, but no function to take it",
            advice="Pass the function by position, after the operands: evtc.linear(x, w, lambda y, b: y + b, bias).",
        )
    if has_out:
        check_keyword(fn, args, "out", "the call's outputs")


def check_keyword(fn: Any, args: Sequence[Any], keyword: str, meaning: str) -> None:
    """For a keyword that a call took for itself."""
    if keyword in parameter_names(fn)[len(args) :]:
        raise OperandError(
            f"`{keyword}=` is ambiguous: it names {meaning}, but the function has a parameter `{keyword}` too",
            advice=f"Pass the function's own `{keyword}` by position.",
        )


def function_name(fn: Any) -> str:
    """A plain identifier, for kernels and reports."""
    fn = resolve(fn) if isinstance(fn, str) else fn
    while isinstance(fn, functools.partial | Traced | FromSource):
        fn = fn.func if isinstance(fn, functools.partial) else fn.function
    name = "gemm" if fn is None else str(getattr(fn, "__name__", type(fn).__name__))
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:48].lstrip("0123456789_") or "epilogue"
