"""A call's forward and backward as plain functions of tensors, which know nothing of autograd."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from evtc.compiler.compiled import CompiledGraph, shapes_of
from evtc.compiler.memo import Memo
from evtc.compiler.pipeline import rewrite, rewrite_backward
from evtc.compiler.target import Settings
from evtc.compiler.templates import Templates
from evtc.ir import operators
from evtc.ir.graph import Graph
from evtc.ir.node import Node
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.symbols import example
from evtc.ir.text import from_text, to_text
from evtc.passes.autodiff import differentiable, reached
from evtc.passes.backward import backward_graph, forward_graph, saved_outputs
from evtc.passes.saving import Saving, choose_saving

Gradients = Sequence[Tensor | None]
_PATTERNS = 64  # of outputs that have gradients, kept for each call


def needed_gradients(graph: Graph, requires_grad: Sequence[bool], given: Collection[int] | None = None) -> list[bool]:
    """Which of a graph's tensors get a gradient: those that require one and that an output in `given` reaches."""
    asks = list(zip(graph.tensors, requires_grad, strict=False))
    roots = graph.outputs if given is None else [graph.outputs[i] for i in given]
    found = reached(roots, differentiable(graph, {node for node, required in asks if required}))
    return [required and node in found for node, required in asks]


class Training:
    """What is saved, and the forward that saves it. This holds for any sizes that its graph was rewritten for.

    `saved` has the position of each saved tensor among the graph's tensors and then the forward's outputs.
    """

    def __init__(self, graph: Graph, needs: Sequence[bool], saving: Saving, compiled: CompiledGraph) -> None:
        self.graph, self.needs, self.saving, self.settings = graph, needs, saving, compiled.settings
        self.wanted = {node for node, needed in zip(graph.tensors, needs, strict=False) if needed}
        self.forward = CompiledGraph(forward_graph(graph, saving), self.settings, compiled.operands, is_rewritten=True)
        self.written = compiled.graph  # it says what depends on what: a rewrite joins products that do not
        self.active, self.results = differentiable(self.written, self.wanted), len(graph.outputs)
        self.constant = [i for i, x in enumerate(self.written.outputs) if x not in self.active]  # they take no gradient
        self.differentiable = tuple(i for i in range(self.results) if i not in self.constant)  # the other results
        positions = {node: position for position, node in enumerate(graph.tensors)}
        self.saved = [*map(positions.__getitem__, saving.inputs), *(len(positions) + i for i in saved_outputs(saving))]
        self.backwards = Templates(have_sizes=True)

    @staticmethod
    def plan(compiled: CompiledGraph, tensors: Sequence[Any], needs: Sequence[bool]) -> "Training":
        """`needs` is from `needed_gradients`. Sizes may be symbolic."""
        settings, shapes = compiled.settings, shapes_of(compiled.graph, tensors)
        wanted = {node for node, needed in zip(compiled.graph.tensors, needs, strict=False) if needed}
        graph = rewrite(compiled.graph, shapes, settings, wanted)
        shapes = Shapes({node: tuple(map(example, shapes[node])) for node in graph.tensors})
        graph = _for_training(graph, differentiable(graph, wanted), shapes, settings)
        saving = choose_saving(graph, shapes, wanted, settings.options.recompute)
        return Training(graph, needs, saving, compiled)

    def dump(self) -> str:
        extra, values, inputs = self.saving
        nodes = (*self.graph.outputs, *extra, *(node for node, _ in values))
        positions = [position for _, position in values], self.saved[: len(inputs)]
        return json.dumps([to_text(replace(self.graph, outputs=nodes)), self.needs, *positions])

    @staticmethod
    def load(text: str, compiled: CompiledGraph) -> "Training":
        """From `dump`, for the same graph."""
        graph_text, needs, outputs, inputs = json.loads(text)
        graph, count = from_text(graph_text), len(compiled.graph.outputs)
        end = len(graph.outputs) - len(outputs)
        values = tuple(zip(graph.outputs[end:], outputs, strict=True))
        saving = Saving(graph.outputs[count:end], values, tuple(graph.tensors[i] for i in inputs))
        return Training(replace(graph, outputs=graph.outputs[:count]), needs, saving, compiled)


def _for_training(graph: Graph, active: Collection[Node], shapes: Shapes, settings: Settings) -> Graph:
    def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
        if node.op != "call" or old not in active:
            return node
        return operators.operator_of(node).for_training(node, [x in active for x in old.args], shapes, settings.options)

    return graph.transform(rule) if graph.count("call") else graph


@dataclass(frozen=True)
class Backward:
    """For certain outputs' gradients. `compiled` takes what was saved and then those, and gives one for each target."""

    compiled: CompiledGraph
    targets: Sequence[int]  # positions among the graph's tensors
    passed: Mapping[int, int]  # the targets whose gradient is just that of an output, and which


class Backwards:
    """A training's backward for one set of sizes. Each gradient lies by rows or by columns, as its tensor does."""

    def __init__(self, training: Training, tensors: Sequence[Any], may_join: bool = True) -> None:
        self.training, self.count = training, len(training.graph.tensors)
        shapes = shapes_of(training.graph, tensors)
        self._sizes = [shapes[node] for node in training.graph.tensors]
        pairs = zip(training.graph.tensors, tensors, strict=False)
        self._column_major = frozenset(node for node, x in pairs if is_column_major(x))
        self._settings = replace(training.settings.backward(), may_join=may_join)
        self._known: Memo[Backward] = Memo(_PATTERNS)

    def __call__(self, saved: list[Tensor], numbers: Mapping[str, Any], gradients: Gradients) -> list[Tensor | None]:
        """A gradient or None for each of the call's tensors, from one or None for each output.

        It empties `saved`, so that each tensor there is freed once it has served. A result may be the very tensor that
        was given as a gradient, and otherwise shares no element with any other.
        """
        given = tuple([i for i, g in enumerate(gradients) if g is not None])
        backward = self._known.get(given) or self.given(given)
        found: list[Tensor | None] = [None] * self.count
        if backward.targets:
            saved += [g for g in gradients if g is not None]
            for position, gradient in zip(backward.targets, backward.compiled(saved, numbers), strict=True):
                found[position] = gradient
        return found

    def given(self, given: tuple[int, ...]) -> Backward:
        """When the outputs at these positions have gradients."""
        key, derive = (given, self._column_major, self._settings.may_join), functools.partial(self._derive, given)
        return self._known.get(given) or self._known.store(given, self.training.backwards.get(key, self._sizes, derive))

    def _derive(self, given: Sequence[int], sizes: Sequence[Shape]) -> Backward:
        training, forward = self.training, self.training.graph
        known = Shapes(dict(zip(forward.tensors, sizes, strict=True)))
        wanted = training.wanted & reached((training.written.outputs[i] for i in given), training.active)
        derived = backward_graph(forward, known, wanted, training.saving, given)
        graph, pool = derived.graph, [*forward.tensors, *training.forward.graph.outputs]
        sources = [*(pool[position] for position in training.saved), *(forward.outputs[i] for i in given)]
        shapes = Shapes({node: known[source] for node, source in zip(graph.tensors, sources, strict=True)})
        column_major = {i for i, node in enumerate(derived.targets) if node in self._column_major}
        graph = rewrite_backward(graph, shapes, self._settings, column_major)
        positions = {node: position for position, node in enumerate(forward.tensors)}
        targets = [positions[node] for node in derived.targets]
        outputs = dict(zip(graph.tensors[len(training.saved) :], given, strict=True))
        passed = {target: outputs[node] for target, node in zip(targets, graph.outputs, strict=True) if node in outputs}
        settings = replace(self._settings, may_pass=passed.keys() <= set(self._settings.added))
        return Backward(
            CompiledGraph(graph, settings, 0, True, column_major), targets, passed if settings.may_pass else {}
        )


def is_column_major(x: Any) -> bool:
    return [example(stride) == 1 for stride in x.stride()[-2:]] == [True, False]
