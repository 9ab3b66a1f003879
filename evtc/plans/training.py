"""A call's forward and backward as plain functions of tensors, which know nothing of autograd."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from evtc.ir.node import Node, walk
from evtc.passes.autodiff import differentiable
from evtc.passes.backward import Backward, backward_graph, forward_graph
from evtc.passes.saving import Saving, choose_saving
from evtc.plans.memo import Memo
from evtc.plans.operands import Operands
from evtc.plans.products import Launch, Multiplier, OperandGradients
from evtc.plans.runner import Executable, Runner, draw_seed

Gradients = Sequence[Tensor | None]
_PATTERNS = 64  # of outputs that have gradients, kept for each call


def needed_gradients(
    runner: Runner, requires_grad: Sequence[bool], given: Sequence[int] | None = None
) -> tuple[bool, ...]:
    """Which of a call's tensors get a gradient: those that require one, and that an output in `given` passes one to."""
    nodes, outputs = _nodes(runner), runner.graph.outputs
    roots = outputs if given is None else [outputs[i] for i in given]
    active = differentiable(runner.graph, {node for node, asks in zip(nodes, requires_grad, strict=True) if asks})
    reached = active.intersection(walk(roots, stop=lambda node: node not in active))
    return tuple(asks and node in reached for node, asks in zip(nodes, requires_grad, strict=True))


def _nodes(runner: Runner) -> list[Any]:
    """The input that each of a call's tensors goes to."""
    return [*[runner.graph.accumulator] * runner.first_input, *runner.inputs]


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Takes those items of a list. Given a single index, `itemgetter` would return no sequence."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Training:
    """For one signature of a call's tensors, which may be meta tensors. `needs` is from `needed_gradients`.

    A `saving` from another signature of the same graph and needs makes the two save the same list of tensors. With
    `separate`, no two weights' gradients are views of one tensor.
    """

    def __init__(
        self,
        runner: Runner,
        tensors: Sequence[Tensor],
        needs: Sequence[bool],
        saving: Saving | None = None,
        separate: bool = False,
    ) -> None:
        assert runner.operands is not None
        self.graph, self.needs, self.operands = runner.graph, needs, runner.first_input
        self.nodes = _nodes(runner)
        self.wanted = {node for node, needed in zip(self.nodes, needs, strict=True) if needed}
        self.shapes = runner.shapes(tensors)
        self.saving = saving or choose_saving(self.graph, self.shapes, self.wanted, runner.options.recompute)
        self.runner = runner.with_graph(forward_graph(self.graph, self.saving))

        active = differentiable(self.graph, self.wanted)
        self.results = len(self.graph.outputs)
        self.constant = [i for i, node in enumerate(self.graph.outputs) if node not in active]  # these take no gradient
        self.inputs = {self.graph.inputs[i] for i in self.saving.inputs}
        self.recomputes = self.graph.accumulator in self.inputs
        self.saved = self._saved_positions()
        self._slots = {position: slot for slot, position in enumerate(self.saved)}
        self._pick_saved = _picker(self.saved)
        self._steps: Memo[Any] = Memo(_PATTERNS)
        self._reached: Memo[tuple[bool, ...]] = Memo(_PATTERNS)
        self._plan_products(tensors[: self.operands], runner.operands.transposed, separate)

    def _plan_products(self, operands: Sequence[Tensor], transposed: bool, separate: bool) -> None:
        self._products = OperandGradients(operands, transposed, self.needs[: self.operands])
        self._products.joined &= not separate
        self._multiplier = Multiplier(self.runner.options)
        self._pick_operands = _picker([self._slots.get(i, -1) for i in range(self.operands)])

    def step(self, given: tuple[int, ...], multiplies: bool = False) -> "Step":
        key = given, multiplies
        return self._steps.get(key) or self._steps.store(key, Step(self, *key))

    def places(self, backward: Backward) -> dict[Node, int]:
        """Where each input of a backward's graph is, among what was saved and then the outputs' gradients."""
        positions = {node: i for i, node in reversed(list(enumerate([*self.nodes, self.graph.seed])))}
        inputs = (node for node in backward.graph.inputs if node.op == "input" and node in positions)
        places = {node: self.slot(positions[node]) for node in inputs}
        for node, kept in zip(backward.values, self.saving.values, strict=True):
            places[node] = self.slot(len(self.nodes) + 1 + kept.output)
        return places | {node: len(self.saved) + i for i, node in backward.gradients.items()}

    def _saved_positions(self) -> list[int]:
        """Among the call's tensors, then the seed, then the outputs of `runner`."""
        count, needs = len(self.nodes), self.needs
        positions = [i for i, node in enumerate([*self.nodes, self.graph.seed]) if node in self.inputs]
        positions += [0] * any(needs[1 : self.operands]) + [*range(1, self.operands)] * needs[0]
        return sorted({*positions, *(count + 1 + kept.output for kept in self.saving.values)})

    def forward(
        self,
        tensors: Sequence[Tensor],
        numbers: Mapping[str, Any],
        seed: Tensor | None = None,
        executable: Executable | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and what `backward` needs. `executable`, if given, is `runner.build(tensors)`."""
        if seed is None and self.graph.seed is not None:
            seed = draw_seed(tensors[0].device)
        outputs = (self.runner if executable is None else executable.run)(tensors, numbers, (), seed)
        return outputs[: self.results], [*self._pick_saved([*tensors, seed, *outputs])]

    def backward(
        self,
        saved: list[Tensor],
        numbers: Mapping[str, Any],
        gradients: Gradients,
        *,
        product: tuple[Tensor, Tensor] | None = None,
        defer: bool = False,
        launch: Launch | None = None,
    ) -> list[Tensor | None]:
        """A gradient or None for each of the call's tensors, from one or None for each output.

        It empties `saved`, so that each tensor there is freed once it has served. A result may be the very tensor that
        was given as a gradient, and otherwise shares no element with any other.

        Args:
            product: Two operands whose product is the only output's gradient, and is never stored.
            defer: Give the accumulator's gradient in place of that of `a`.
            launch: Called in place of each `Runner`.
        """
        is_single = product or (self.results == 1 and gradients[0] is not None)
        given = (0,) if is_single else tuple([i for i, g in enumerate(gradients) if g is not None])
        step = self._steps.get((given, product is not None)) or self.step(given, product is not None)
        found = step.run([*saved, *(product or gradients)], numbers, launch)
        g, found[0] = found[0], None
        operands = [*self._pick_operands([*saved, None])]
        saved.clear()
        if g is None:
            return found
        products = self._products
        multiplier = Multiplier(self._multiplier.options, launch) if launch else self._multiplier
        if products.is_ready(g):
            matrix, mm = g if g.ndim == 2 else g.flatten(0, -2), multiplier.mm if products.is_huge else torch.mm
            found[1] = products.plain_of_b(matrix, operands[0], mm) if self.needs[1] else None
            operands[0] = None
            if self.needs[0]:
                found[0] = g if defer else products.plain_of_a(matrix, operands[1], mm)
            return found
        matrix = products.matrix(g)
        if any(products.needs[1:]):
            found[1 : self.operands] = products.of_b(matrix, operands[0], multiplier)
        operands[0] = None
        if self.needs[0]:
            found[0] = matrix.view(g.shape) if defer else products.of_a(matrix, operands[1:], multiplier)
        return found

    def reached(self, given: Sequence[int]) -> tuple[bool, ...]:
        """`needs`, when only the outputs `given` have a gradient."""
        key = tuple(given)
        return self._reached.get(key) or self._reached.store(key, needed_gradients(self.runner, self.needs, key))

    def passed(self, given: Sequence[int]) -> dict[int, int]:
        """The arguments whose gradient is just that of an output, and which, when the outputs `given` have one."""
        step = self.step(tuple(given))
        return {position: place - len(self.saved) for position, place, _ in step.views if position >= self.operands}

    def slot(self, position: int) -> int:
        return self._slots[position]


Layer = tuple[Training, list[Tensor], Mapping[str, Any]]  # with what it saved, and its numbers


def two_layer_backward(
    first: Layer, second: Layer, gradients: Gradients, launch: Launch | None = None
) -> list[Tensor | None]:
    """The gradients of the first layer's tensors, then of the second's but its `a`, which is the first's output.

    The second's weight is one matrix. Its gradient comes first, so that the hidden layer can be freed early.
    """
    (inner, inner_saved, inner_numbers), (outer, saved, numbers) = first, second
    weight = saved[outer.slot(1)] if outer.needs[0] else None
    g, *later = outer.backward(saved, numbers, gradients, defer=True, launch=launch)
    if g is None or weight is None:
        return [*[None] * len(inner.nodes), *later]
    return [*inner.backward(inner_saved, inner_numbers, (), product=(g, weight), launch=launch), *later]


class Step:
    """The backward's epilogue, when certain outputs have gradients. It reads a pool: what was saved, then those."""

    def __init__(self, training: Training, given: Sequence[int], multiplies: bool) -> None:
        given = [i for i in given if i not in training.constant]
        backward = backward_graph(training.graph, training.shapes, training.wanted, training.saving, given)
        graph, first, places = backward.graph, len(training.saved), training.places(backward)
        positions = {node: i for i, node in reversed(list(enumerate(training.nodes)))}
        passed = {} if multiplies else {node: places[node] for node in backward.gradients.values()}
        shapes = {node: training.shapes[training.graph.outputs[i]] for i, node in backward.gradients.items()}

        # An output's gradient that passes through unchanged is not copied. Only the accumulator's may be a view of it,
        # or the same tensor as an argument's: autograd would take a view for the argument's own, and add to it.
        self.views: list[tuple[int, int, tuple[int, ...]]] = []
        self.results: list[tuple[int, int]] = []
        outputs: list[Node] = []
        labels: list[str] = []
        taken: set[Node] = set()  # by an argument
        for target, node, label in zip(backward.targets, graph.outputs, graph.output_names, strict=True):
            source = node.args[0] if node.op == "reshape" else node
            position, shape = positions[target], training.shapes[target]
            if source in passed and (not position or shape == shapes[source]):
                self.views.append((position, passed[source], shape))
                continue
            is_shared = node in outputs and not (position and node in taken)
            self.results.append((position, outputs.index(node) if is_shared else len(outputs)))
            if position:
                taken.add(node)
            if not is_shared:
                outputs.append(node)
                labels.append(label)

        graph = replace(graph, outputs=tuple(outputs), output_names=tuple(labels))
        forward, operands, self.reads = training.runner, None, []
        if multiplies:
            graph, operands = replace(graph, accumulator=backward.gradients[0]), Operands(("grad", "weight"))
            self.reads = [first, first + 1]
        elif graph.accumulator is not None:
            operands, self.reads = forward.operands, [training.slot(i) for i in range(training.operands)]
        self.runner = Runner(graph, operands, forward.options, f"{forward.name}_backward")
        self.reads += [places[node] for node in self.runner.inputs]
        self.seed = None if self.runner.graph.seed is None else places[self.runner.graph.seed]
        self._pick, self._count = _picker(self.reads), len(training.nodes)

    def run(self, pool: list[Any], numbers: Mapping[str, Any], launch: Launch | None) -> list[Tensor | None]:
        """A gradient or None for each of the call's tensors, with the accumulator's in the first place."""
        found: list[Tensor | None] = [None] * self._count
        for position, place, shape in self.views:
            g = pool[place]
            found[position] = g if g.shape == shape else g.reshape(shape)
        if self.results:
            seed = None if self.seed is None else pool[self.seed]
            outputs = (launch or Runner.__call__)(self.runner, self._pick(pool), numbers, (), seed)
            for position, output in self.results:
                found[position] = outputs[output]
        return found


class Builder:
    """A `Launch` on meta tensors, which builds each graph's kernels and runs nothing."""

    def __init__(self) -> None:
        self.kernels: list[Any] = []
        self.report: list[str] = []

    def __call__(
        self, runner: Runner, tensors: Sequence[Tensor], numbers: Any, outs: Gradients = (), seed: Any = None
    ) -> list[Tensor]:
        aliases = tuple((i, j) for i, out in enumerate(outs) for j, x in enumerate(tensors) if out is x)
        executable = runner.build(tensors, outs, aliases, running=False)
        self.kernels += executable.kernels
        self.report += executable.report
        return [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in executable.outputs]
