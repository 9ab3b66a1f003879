"""`gemm`, `linear` and `mlp` as routines: one product with its function, or two."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import Parsed, TensorSpec
from evtc.frontend.symbolic import Captured
from evtc.ir.symbols import settle
from evtc.ir.text import from_text, to_text
from evtc.passes.backward import forward_graph
from evtc.passes.saving import Kept, Saving
from evtc.plans.calls import check_arguments, function_name, name_operands
from evtc.plans.memo import Memo
from evtc.plans.mlp import check_then, fuses, with_hidden
from evtc.plans.operands import Operands, common_device
from evtc.plans.options import Options
from evtc.plans.outputs import find_aliases
from evtc.plans.runner import Runner
from evtc.plans.training import Training, needed_gradients, two_layer_backward
from evtc.torch_ops.routine import Bind, Gradients, Inputs, Recipe, Routine

_SHAPES = 256  # kept for each layer


class Layer:
    """A product and its function. Its `details` are the needs and the saving of a `Training`, as text, or None."""

    training_class = Training

    def __init__(self, body: dict[str, Any]) -> None:
        self.runner = self.new_runner(body)
        assert self.runner.operands is not None
        self.operands = self.runner.operands
        self.count, self.results = len(self.runner.names), len(self.runner.graph.outputs)
        self.seeds = int(self.runner.graph.seed is not None)
        self._trainings: Memo[Training] = Memo(_SHAPES)

    def new_runner(self, body: dict[str, Any]) -> Runner:
        operands = Operands(tuple(body["operands"]), body["transposed"])
        return Runner(from_text(body["graph"]), operands, stored_options(body), body["name"])

    @staticmethod
    def describe(parsed: Parsed, fn: Any, operands: Operands, options: Options) -> dict[str, Any]:
        name, graph = function_name(fn), to_text(parsed.graph)
        fields = asdict(options)
        # Kept apart, where a reader that cannot tune passes over it.
        tuning = {"autotune": True} if fields.pop("autotune") else {}
        return {"name": name, "graph": graph, "operands": operands.names, "transposed": operands.transposed,
                "options": fields, **tuning}  # fmt: skip

    def check(self, tensors: Sequence[Any]) -> None:
        nodes = [self.runner.graph.accumulator, *self.runner.inputs]
        given = [self.operands.accumulator(tensors), *tensors[self.runner.first_input :]]
        for node, x in zip(nodes, given, strict=True):
            if node is not None and (x.dtype, len(x.shape)) != (node.dtype, node.rank):
                raise OperandError(
                    f"`{node.attrs[0]}` is {x.dtype} with {len(x.shape)} dimensions, but this call was traced for "
                    f"{node.dtype} with {node.rank}",
                    advice="Export the program again, with inputs like these.",
                )

    def outputs(self, tensors: Sequence[Any], details: str | None) -> list[TensorSpec]:
        if details is None:
            return self.runner.specs(tensors)
        return self.runner.with_graph(forward_graph(self.runner.graph, _decode(details)[1])).specs(tensors)

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> str | None:
        needs = needed_gradients(self.runner, requires_grad)
        return json.dumps([needs, self.training_class(self.runner, examples, needs).saving]) if any(needs) else None

    def training(self, tensors: Sequence[Tensor], details: str) -> Training:
        key = details, *((x.shape, x.stride(), x.dtype) for x in tensors)
        return self._trainings.get(key) or self._trainings.store(
            key, self.training_class(self.runner, tensors, *_decode(details), separate=True)
        )

    def forward(self, tensors: Sequence[Tensor], numbers: Any, seed: Any, details: str | None) -> list[Tensor]:
        runner = self.runner if details is None else self.training(tensors, details).runner
        return runner(tensors, numbers, (), seed)


def options_of(constants: Sequence[Any]) -> Options:
    arch, config, precise, recompute, autotune = constants
    if isinstance(config, tuple):
        config = {key: settle(value) for key, value in config}
    return Options(arch, config, precise, recompute, autotune)


def stored_options(body: dict[str, Any]) -> Options:
    return Options(**body["options"], autotune=body.get("autotune", False))


def _decode(details: str) -> tuple[list[bool], Saving]:
    needs, (values, inputs) = json.loads(details)
    return needs, Saving(tuple(Kept(*kept) for kept in values), tuple(inputs))


def _saved(training: Training, tensors: Sequence[Any], seed: Any, outputs: Sequence[Any]) -> list[Any]:
    """What a layer saves, out of lists of tensors or of their positions."""
    pool = [*tensors, seed, *outputs]
    return [pool[position] for position in training.saved]


def _active(training: Training) -> list[int]:
    return [i for i in range(training.results) if i not in training.constant]


def bind_layer(bind: Bind, index: int, operands: Operands, given: Sequence[Any], device: torch.device) -> Captured:
    captured = bind(index, operands.accumulator(given), device)
    names = [name for name, _ in captured.parsed.binding.tensors]
    placed = [(name, x) for name, x in zip(operands.names, given, strict=True) if isinstance(x, Tensor)]
    common_device([*placed, *zip(names, captured.tensors, strict=True)], len(placed))
    return captured


class GemmRoutine(Routine, kind="gemm"):
    layer_class = Layer

    def __init__(self, body: Any) -> None:
        self.layer = self.layer_class(body)
        self.results, self.seeds = self.layer.results, self.layer.seeds

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        options, names, transposed, has_out = settings
        ((fn, args, kwargs),) = functions
        check_arguments(fn, args, kwargs, has_out or None)
        product = name_operands(names, len(operands) - 1, transposed)
        parsed = bind_layer(bind, 0, product, operands, operands[0].device).parsed
        return Layer.describe(parsed, fn, product, options_of(options))

    def check(self, tensors: Sequence[Tensor]) -> None:
        self.layer.check(tensors)

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        return self.layer.outputs(tensors, details)

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        if (details := self.layer.plan(examples, requires_grad)) is None:
            return None
        training, count = self.layer.training(examples, details), len(examples)
        saved = _saved(training, range(count), None, range(count, count + len(training.runner.graph.outputs)))
        return Recipe(training.needs, [i for i in saved if i is not None], _active(training), details)

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        return self.layer.forward(inputs.tensors, inputs.numbers[0], next(iter(inputs.seeds), None), details)

    def write(self, inputs: Inputs, outs: Sequence[Tensor]) -> None:
        runner, seed = self.layer.runner, next(iter(inputs.seeds), None)
        try:
            find_aliases(inputs.tensors, runner.names, runner.first_input, outs)
        except OperandError:  # Inductor drops a clone that it finds needless, and so can make an overlap
            for out, result in zip(outs, runner(inputs.tensors, inputs.numbers[0], (), seed), strict=True):
                out.copy_(result)
        else:
            runner(inputs.tensors, inputs.numbers[0], outs, seed)

    def reached(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> Sequence[bool]:
        return self.layer.training(examples, details).reached(given)

    def passed(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> dict[int, int]:
        return self.layer.training(examples, details).passed(given)

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        training = self.layer.training(examples, details)
        saved = _saved(training, inputs.tensors, next(iter(inputs.seeds), None), outputs)
        return training.backward(saved, inputs.numbers[0], gradients)


class MLPRoutine(Routine, kind="mlp"):
    """Its tensors are `x`, `w1`, `w2`, then each function's. Its outputs are the second layer's, then the first's."""

    def __init__(self, body: Any) -> None:
        self.first, self.second = map(Layer, body)
        self.results, self.seeds = self.second.results, self.first.seeds + self.second.seeds
        self._hidden: Memo[Tensor] = Memo(_SHAPES)

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        options, split, device = options_of(settings[0]), settings[1], operands[0].device
        (fn, args, kwargs), (then, _, _) = functions
        check_arguments(fn, args, kwargs, None)
        if then is not None:
            check_then(fn, args)
        inner = name_operands(("x", "w1"), split - 1, True)
        outer = name_operands(("hidden", "w2"), len(operands) - split, True)
        captured = bind_layer(bind, 0, inner, operands[:split], device)
        first = Layer.describe(with_hidden(captured.parsed, operands[split].dtype), fn, inner, options)
        (hidden,) = Layer(first).outputs([*operands[:split], *captured.tensors], None)
        common_device([("x", operands[0]), ("w2", operands[split])], 2)
        second = bind_layer(bind, 1, outer, [hidden, *operands[split:]], device)
        return first, Layer.describe(second.parsed, then, outer, options)

    def _split(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The first layer's tensors, and the second's but `hidden`."""
        w2 = self.first.runner.first_input
        inner = w2 + self.second.runner.first_input - 1
        outer = inner + len(self.first.runner.inputs)
        return [*tensors[:w2], *tensors[inner:outer]], [*tensors[w2:inner], *tensors[outer:]]

    def _join(self, inner: Sequence[Any], outer: Sequence[Any]) -> list[Any]:
        w1, w2 = self.first.runner.first_input, self.second.runner.first_input - 1
        return [*inner[:w1], *outer[:w2], *inner[w1:], *outer[w2:]]

    def _seeds(self, seeds: Sequence[Tensor]) -> tuple[Any, Any]:
        return seeds[0] if self.first.seeds else None, seeds[-1] if self.second.seeds else None

    def _examples(self, examples: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        inner, outer = self._split(examples)
        key = tuple((x.shape, x.dtype) for x in inner)
        if (hidden := self._hidden.get(key)) is None:
            (spec,) = self.first.outputs(inner, None)
            hidden = self._hidden.store(key, torch.empty(spec.shape, dtype=spec.dtype, device="meta"))
        return inner, [hidden, *outer]

    def _trainings(self, examples: Sequence[Tensor], details: Any) -> tuple[Training | None, Training]:
        inner, outer = self._examples(examples)
        return details[0] and self.first.training(inner, details[0]), self.second.training(outer, details[1])

    def check(self, tensors: Sequence[Tensor]) -> None:
        inner, outer = self._split(tensors)
        self.first.check(inner)
        self.second.check([*self.first.outputs(inner, None), *outer])

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        inner, outer = self._split(tensors)
        early = self.first.outputs(inner, details and details[0])
        return self.second.outputs([early[0], *outer], details and details[1]) + (early if details else [])

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        (inner, outer), (asks, later_asks) = self._examples(examples), self._split(requires_grad)
        early = self.first.plan(inner, asks)
        if (late := self.second.plan(outer, [early is not None, *later_asks])) is None:
            return None
        details = early if _decode(late)[0][0] else None, late
        first, second = self._trainings(examples, details)
        count = len(examples)
        outputs = range(count, count + len(self.outputs(examples, details)))
        saved = self._saved(first, second, Inputs(range(count), (), [None] * self.seeds), outputs)  # type: ignore[list-item]
        needs = self._join(first.needs if first else [False] * len(inner), second.needs[1:])
        return Recipe(needs, sorted({i for each in saved for i in each if i is not None}), _active(second), details)

    def _saved(
        self, first: Training | None, second: Training, inputs: Inputs, outputs: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        (inner, outer), seeds = self._split(inputs.tensors), self._seeds(inputs.seeds)
        early = outputs[len(second.runner.graph.outputs) :]
        late = _saved(second, [early[0] if early else None, *outer], seeds[1], outputs)
        return _saved(first, inner, seeds[0], early) if first else [], late

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        (inner, outer), seeds = self._split(inputs.tensors), self._seeds(inputs.seeds)
        early = self.first.forward(inner, inputs.numbers[0], seeds[0], details and details[0])
        late = self.second.forward([early[0], *outer], inputs.numbers[1], seeds[1], details and details[1])
        return late + early if details else late

    def reached(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> Sequence[bool]:
        hidden, *outer = self._trainings(examples, details)[1].reached(given)
        return self._join([hidden] * self.first.count, outer)

    def passed(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> dict[int, int]:
        positions = self._split(range(len(examples)))[1]
        return {positions[i - 1]: j for i, j in self._trainings(examples, details)[1].passed(given).items()}

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        first, second = self._trainings(examples, details)
        (early, late), numbers = self._saved(first, second, inputs, outputs), inputs.numbers
        w2 = self._split(examples)[1][0] if self.second.runner.first_input == 2 else None
        if first and fuses(first, w2):
            found = two_layer_backward((first, early, numbers[0]), (second, late, numbers[1]), gradients)
            return self._join(found[: self.first.count], found[self.first.count :])
        g, *outer = second.backward(late, numbers[1], gradients)
        inner = first.backward(early, numbers[0], [g]) if first and g is not None else [None] * self.first.count
        return self._join(inner, outer)
