"""From a call's operands and functions to its result, at four speeds: compile, plan, fill in, or only launch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from evtc import private
from evtc.compiler.compiled import CompiledGraph, draw_seed
from evtc.compiler.memo import Memo, are_aligned, signature
from evtc.compiler.operands import allows_tf32, check_tensor
from evtc.compiler.options import Options
from evtc.compiler.outputs import as_outputs
from evtc.compiler.templates import Templates
from evtc.compiler.training import Backwards, Training, needed_gradients
from evtc.errors import EpilogueError, OperandError
from evtc.frontend import Binding, Parsed, TensorSpec, function_key, parse
from evtc.frontend.autocast import autocast_dtype
from evtc.frontend.composer import KINDS, Composer, Function, Result, function_name, number_name
from evtc.frontend.resized import Resized
from evtc.ir.shapes import Shape
from evtc.ir.variables import Untraceable, Variable
from evtc.pytorch.autograd import record
from evtc.pytorch.capture import is_traced, traced_call
from evtc.runtime.executor import Executor

Functions = Sequence[Function]
Readings = tuple[tuple[int, Binding], ...]  # each with its function's index
Read = Callable[[Functions], tuple[Sequence[Tensor], dict[str, Any]] | None]
_FUNCTIONS, _READERS, _CALLS = 1024, 64, 2048  # kept by one planner; the readers, for each function


class BoundFunction(NamedTuple):
    parsed: Parsed
    tensors: Sequence[Tensor]
    numbers: Mapping[str, Any]


class Inputs(NamedTuple):
    read: Read
    tensors: list[Tensor]
    numbers: dict[str, Any]


class Outline(NamedTuple):
    """What is left of a description without its tensors. It holds for many sizes."""

    result: Result
    forward: CompiledGraph
    training: Training | None

    @property
    def graphs(self) -> tuple[Any, ...]:
        return self.forward.graph, self.training and (self.training.graph, self.training.saving)


@dataclass(frozen=True)
class Described:
    """A call, checked and made into a graph. Nothing is built yet."""

    composer: Composer
    result: Result
    compiled: CompiledGraph  # for inference
    training: Training | None  # for a call that autograd must record
    tensors: list[Tensor]
    numbers: dict[str, Any]

    @property
    def forward(self) -> CompiledGraph:
        return self.training.forward if self.training else self.compiled

    @property
    def outline(self) -> Outline:
        return Outline(self.result, self.forward, self.training)


class Call:
    """A call, planned for one signature of its tensors."""

    def __init__(self, outline: Outline, tensors: Sequence[Tensor], has_out: bool) -> None:
        self.pack, self.flatten_out = outline.result.pack, outline.result.flatten_out
        self.compiled, training = outline.forward, outline.training
        self.device, self.is_random = self.compiled.device(tensors), self.compiled.graph.seed is not None
        self.tf32 = allows_tf32() if self.compiled.takes_tf32 else None
        self.backwards = training and Backwards(training, tensors)
        self.execute: Executor = self.compiled if has_out else self.compiled.build(tensors).run

    def run(self, tensors: list[Tensor], numbers: Mapping[str, Any], out: Any) -> Any:
        if self.is_random:
            tensors.append(draw_seed(self.device))
        if self.backwards:
            return self.pack(record((self.execute, self.backwards, numbers), tensors))
        if out is None:
            return self.pack(self.execute(tensors, numbers))
        return self.pack(self.compiled(tensors, numbers, as_outputs(self.flatten_out(out))))


class Planner:
    """Runs one kind of call under one set of options, and remembers the calls that it has planned."""

    def __init__(self, kind: str, options: Options) -> None:
        self.kind, self.options = kind, options
        self._readers: Memo[dict[Readings, Read]] = Memo(_FUNCTIONS)
        self._outlines = Templates(have_sizes=False)
        self._calls: Memo[Call] = Memo(_CALLS)
        # In front of `_calls`, since a signature is slow to make: the last call for each reader and pair of sizes.
        self._recent: Memo[tuple[Callable[..., bool], tuple[Any, ...], Call]] = Memo(_CALLS)

    def __call__(
        self, settings: tuple[Any, ...], operands: Sequence[Any], functions: Functions, out: Any = None
    ) -> Any:
        """`settings` are the constants that the kind's function takes."""
        if not is_traced(operands[0] if operands else next(iter(functions[0][1]), None)):
            return self.run(settings, operands, functions, out)
        eager = functools.partial(self.run, settings, operands, functions, out)
        return traced_call(self.kind, (self.options.constants(), settings), operands, functions, out, eager)

    def run(self, settings: tuple[Any, ...], operands: Sequence[Any], functions: Functions, out: Any) -> Any:
        key = function_key(functions[0][0]) if len(functions) == 1 else tuple([function_key(x[0]) for x in functions])
        modes = (
            settings,
            out is None,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            private.any_autocast() and (autocast_dtype("cpu"), autocast_dtype("cuda")),
            # A dual tensor looks like any other, so under forward-mode AD nothing is taken from an earlier call.
            private.dual_level() >= 0 and object(),
        )
        known = None
        for read in self._readers.get(key, {}).values():
            if (inputs := read(functions)) is None:
                continue
            tensors = [*operands, *inputs[0]]
            try:
                sizes = read, tensors[0].numel(), tensors[len(tensors) > 1].numel()
                recent, is_usual = self._recent.get(sizes), are_aligned(tensors)
                call = is_usual and recent and recent[1] == modes and recent[0](*tensors) and recent[2]
                if call and (call.tf32 is None or call.tf32 is allows_tf32()):
                    return call.run(tensors, inputs[1], out)
                tensors = resolved(tensors)
                facts = _facts(tensors)
            except (AttributeError, IndexError, RuntimeError, TypeError):  # not a dense tensor: planning says which
                known = None
                break
            if (found := self._calls.get((read, modes, facts))) is not None:
                if is_usual and not facts[0]:
                    self._recent.store(sizes, (private.matcher(tensors), modes, found))
                return found.run(tensors, inputs[1], out)
            known = known or Inputs(read, tensors, inputs[1])

        describe = functools.partial(self.describe, settings, operands, functions, out)
        outline, (read, tensors, numbers) = self._outline(key, modes, describe, known)
        planned = self._calls.store((read, modes, _facts(tensors)), Call(outline, tensors, out is not None))
        return planned.run(tensors, numbers, out)

    def _outline(
        self, key: Any, modes: Any, describe: Callable[[], Described], known: Inputs | None
    ) -> tuple[Outline, Inputs]:
        """From a template if one holds for what a known reader gave, and else by describing the call."""
        found: list[tuple[Outline, Inputs]] = []

        def described() -> tuple[Outline, Inputs]:
            if not found:
                call = describe()
                found.append((call.outline, Inputs(self._remember(key, call.composer), call.tensors, call.numbers)))
            return found[0]

        def plan(sizes: Sequence[Shape]) -> Outline:
            """The frontend looks at the types of numbers, so a traced description serves only for its guards."""
            outline = described()[0]
            if any(type(n) is Variable for shape in sizes for n in shape):
                with Resized(tensors, [*zip(sizes[::2], sizes[1::2], strict=True)]):
                    traced = describe()
                is_alike = traced.outline.graphs == outline.graphs and self._remember(key, traced.composer) is read
                if not is_alike or [*map(id, traced.tensors)] != [*map(id, tensors)]:
                    raise Untraceable("the function reads something else when its sizes are left open")
            return outline

        read, tensors, _ = inputs = known or described()[1]
        sizes = [n for x in tensors for n in (x.shape, x.stride())]
        outline = self._outlines.get((read, modes, _facts(tensors, has_sizes=False)), sizes, plan)
        return found[0] if found else (outline, inputs)

    def describe(self, settings: tuple[Any, ...], operands: Sequence[Any], functions: Functions, out: Any) -> Described:
        bind = functools.partial(bind_function, functions)
        composer = Composer([*map(private.waited, operands)], functions, out is not None, bind)
        result = KINDS[self.kind](composer, *settings)
        how = composer.settings(function_name(functions[0][0]), self.options, result)
        compiled, tensors = CompiledGraph(composer.graph(result), how, len(operands)), resolved(composer.tensors)
        needs = _needs(compiled, tensors, out)
        training = Training.plan(compiled, tensors, needs) if any(needs) else None
        numbers = _named([reading.bound.numbers for reading in composer.readings])
        return Described(composer, result, compiled, training, tensors, numbers)

    def _remember(self, key: Any, composer: Composer) -> Read:
        """The known reader for these bindings, or else a new one. It is then tried first."""
        readings = tuple((each.function, each.bound.parsed.binding) for each in composer.readings)
        known = self._readers.get(key, {})
        read = known.get(readings) or _reader(readings)
        self._readers.store(key, dict([*{readings: read, **known}.items()][:_READERS]))
        return read


def bind_function(
    functions: Functions, index: int, accumulator: TensorSpec | None, device: torch.device
) -> BoundFunction:
    fn, args, kwargs = functions[index]
    parsed = parse(fn, accumulator, device, args, kwargs)
    inputs = parsed.binding.read(fn, args, kwargs)
    if inputs is None:
        raise EpilogueError("something that the function reads changes each time that it is read")
    tensors = [*map(private.waited, inputs[0])]
    for (name, _), tensor in zip(parsed.binding.tensors, tensors, strict=True):
        check_tensor(name, tensor)
    return BoundFunction(parsed, tensors, inputs[1])


def _reader(readings: Readings) -> Read:
    """Gives None where anything static has changed."""
    reads = [(index, binding.read) for index, binding in readings]
    if len(reads) == 1:
        ((only, read_only),) = reads
        return lambda functions: read_only(*functions[only])

    def read_all(functions: Functions) -> Any:
        tensors: list[Tensor] = []
        numbers = []
        for index, read in reads:
            if (inputs := read(*functions[index])) is None:
                return None
            tensors += inputs[0]
            numbers.append(inputs[1])
        return tensors, _named(numbers)

    return read_all


def _named(numbers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {number_name(name, i): value for i, each in enumerate(numbers) for name, value in each.items()}


def _facts(tensors: Sequence[Tensor], has_sizes: bool = True) -> tuple[Any, ...]:
    """Which of them are one tensor, if any are, and all else that a plan depends on."""
    first = {id(x): position for position, x in reversed(list(enumerate(tensors)))}
    repeats = len(first) < len(tensors) and tuple([first[id(x)] for x in tensors])
    return repeats, signature(tensors, has_sizes), any(x.dtype is torch.float32 for x in tensors) and allows_tf32()


def resolved(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A lazily negated view holds the wrong sign in memory, and a collective's result may not be there yet."""
    if private.pending_type() in map(type, tensors):
        tensors = [*map(private.waited, tensors)]
    return [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]


def _needs(compiled: CompiledGraph, tensors: Sequence[Tensor], out: Any) -> list[bool]:
    """Which tensors get a gradient."""
    graph, names = compiled.graph, compiled.names
    duals = needed_gradients(graph, [forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors])
    if any(duals):
        raise OperandError(
            f"`{names[duals.index(True)]}` has a tangent, and evtc does not support forward-mode AD",
            advice="Use backward(), or call the function itself: fn(a @ b, ...).",
        )
    needs = needed_gradients(graph, [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors])
    if any(needs) and out is not None:
        raise OperandError(
            f"`{names[needs.index(True)]}` requires a gradient, and autograd cannot follow a write to `out`",
            advice="Call under torch.no_grad(), or leave `out` out.",
        )
    return needs
