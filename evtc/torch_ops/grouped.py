"""The forms of `grouped_gemm` as routines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.results import Pack
from evtc.ir.text import from_text
from evtc.passes.ragged import STACKED
from evtc.plans.calls import check_arguments
from evtc.plans.grouped import lists
from evtc.plans.grouped.batch import Batch, naming
from evtc.plans.grouped.list_training import ListTraining
from evtc.plans.grouped.ragged import RaggedOperands, RaggedRunner, prepare
from evtc.plans.grouped.ragged_training import RaggedTraining
from evtc.plans.grouped.slicing import with_fewest_sliced
from evtc.plans.memo import Memo
from evtc.plans.operands import Operands
from evtc.plans.runner import Runner
from evtc.torch_ops.layers import GemmRoutine, Layer, bind_layer, options_of, stored_options
from evtc.torch_ops.routine import Bind, Gradients, Inputs, Recipe, Routine

_SHAPES = 64  # kept for each routine


class _RaggedLayer(Layer):
    training_class = RaggedTraining

    def new_runner(self, body: dict[str, Any]) -> Runner:
        graph = from_text(body["graph"])
        placed = body["placements"]
        placements = {node: placed[node.attrs[0]] for node in graph.inputs if node.attrs[0] in placed}
        self.stacked = {node for node, placement in placements.items() if placement == STACKED}
        return RaggedRunner(graph, RaggedOperands(), stored_options(body), body["name"], placements, checks=True)

    def check(self, tensors: Sequence[Any]) -> None:
        given = zip(self.runner.inputs, tensors[3:], strict=True)
        super().check([*tensors[:3], *(TensorSpec(x.shape[node in self.stacked :], x.dtype) for node, x in given)])


class RaggedRoutine(GemmRoutine, kind="ragged"):
    """Its operands are `a`, `b` and `offs`."""

    layer_class = _RaggedLayer

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        (options, has_out), (fn, args, kwargs) = settings, functions[0]
        check_arguments(fn, args, kwargs, has_out or None)
        lists.check_offs_keyword(fn, args)

        def bind_sliced(index: int, accumulator: TensorSpec, device: Any) -> Any:
            return with_fewest_sliced(lambda attempt: bind(index, attempt, device), accumulator)

        captured = bind_layer(bind_sliced, 0, RaggedOperands(), operands, operands[0].device)
        graph, placements = prepare(captured.parsed, [*operands, *captured.tensors])
        body = Layer.describe(replace(captured.parsed, graph=graph), fn, RaggedOperands(), options_of(options))
        return {**body, "placements": {node.attrs[0]: placement for node, placement in placements.items()}}


class ListRoutine(Routine, kind="lists"):
    """Its tensors are each `a`, each `b`, and then each group's function's. Its details are those of each layer."""

    def __init__(self, body: Any) -> None:
        shape, self.layers = body["shape"], list(map(Layer, body["layers"]))
        self.results = sum(layer.results for layer in self.layers)
        self.seeds, self.operands = max(layer.seeds for layer in self.layers), shape[1] + shape[2]
        starts = accumulate((layer.count - 2 for layer in self.layers), initial=self.operands)
        self.reads = [(*lists.operand_positions(shape, i), *range(*ends)) for i, ends in enumerate(pairwise(starts))]
        self._joined: Memo[tuple[Batch, ListTraining | None]] = Memo(_SHAPES)

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Any, bind: Bind) -> Any:
        (options, shape, outs), product, layers = settings, Operands(("a", "b")), []
        for group in range(shape[0]):
            index, own = min(group, len(functions) - 1), [operands[i] for i in lists.operand_positions(shape, group)]
            with naming(group):
                lists.check_group(own, (operands[0], operands[shape[1]]))
                fn, args, kwargs = functions[index]
                check_arguments(fn, args, kwargs, outs)
                parsed = bind_layer(bind, index, product, own, own[0].device).parsed
                if outs is not None and outs[group] != len(parsed.graph.outputs):
                    raise OperandError(
                        f"the function returns {len(parsed.graph.outputs)} tensors, but `out` has {outs[group]}",
                        advice="In a traced program, give this group a tuple with an entry, or None, for each.",
                    )
            layers.append(Layer.describe(parsed, fn, product, options_of(options)))
        return {"shape": shape, "layers": layers}

    @staticmethod
    def pack(packs: Sequence[tuple[Pack, int]], outputs: Sequence[Any]) -> Any:
        return lists.pack_all(packs, outputs)

    def _each(self, tensors: Sequence[Any], details: Any = None) -> list[tuple[Layer, list[Any], Any]]:
        own = ([tensors[position] for position in reads] for reads in self.reads)
        return list(zip(self.layers, own, details or [None] * len(self.layers), strict=True))

    def _join(self, tensors: Sequence[Tensor], details: Any) -> tuple[Batch, Any]:
        key = details and tuple(details), *[(x.shape, x.stride(), x.dtype) for x in tensors]
        if (joined := self._joined.get(key)) is None:
            trainings = [how and layer.training(own, how) for layer, own, how in self._each(tensors, details)]
            runners = [layer.runner for layer in self.layers]
            joined = self._joined.store(key, lists.join(runners, trainings, self.reads, tensors, self.operands, True))
        return joined

    def check(self, tensors: Sequence[Tensor]) -> None:
        for layer, own, _ in self._each(tensors):
            layer.check(own)

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        each = [(layer.outputs(own, how), layer.results) for layer, own, how in self._each(tensors, details)]
        return [x for specs, n in each for x in specs[:n]] + [x for specs, n in each for x in specs[n:]]

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        details = [layer.plan(own, asks) for layer, own, asks in self._each(examples, self._asks(requires_grad))]
        if not any(details):
            return None
        training, count = self._join(examples, details)[1], len(examples)
        saved = [position - (position > count) for position in training.saved if position != count]  # less the seed
        return Recipe(training.needs, saved, sorted({*range(self.results)} - {*training.constant}), details)

    def _asks(self, requires_grad: Sequence[bool]) -> list[list[bool]]:
        return [own for _, own, _ in self._each(requires_grad)]

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        return self._join(inputs.tensors, details)[0](inputs.tensors, _numbers(inputs), (), _seed(inputs))

    def write(self, inputs: Inputs, outs: Sequence[Tensor]) -> None:
        self._join(inputs.tensors, None)[0](inputs.tensors, _numbers(inputs), outs, _seed(inputs))

    def reached(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> Sequence[bool]:
        (batch, joined), found, has_gradient = self._join(examples, details), [False] * len(examples), set(given)
        for training, reads, writes in zip(joined.trainings, self.reads, batch.writes, strict=True):
            own = [i for i, output in enumerate(writes) if output in has_gradient]
            for position, is_reached in zip(reads, training.reached(own) if training else (), strict=False):
                found[position] |= is_reached
        return found

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        training, pool = self._join(examples, details)[1], [*inputs.tensors, _seed(inputs), *outputs]
        return training.backward([pool[position] for position in training.saved], _numbers(inputs), gradients)


def _numbers(inputs: Inputs) -> Mapping[str, Any]:
    return lists.named_by_group(inputs.numbers)


def _seed(inputs: Inputs) -> Tensor | None:
    return next(iter(inputs.seeds), None)
