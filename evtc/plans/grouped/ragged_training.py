"""The backward of the ragged forms. Each form's operands get their gradients from the two forms themselves."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, held
from evtc.ir.shapes import ROWS, Shape
from evtc.passes.backward import backward_graph
from evtc.passes.ragged import SHARED
from evtc.plans.grouped.ragged import RaggedOperands, RaggedRunner, placement_of
from evtc.plans.operands import ACCUMULATORS
from evtc.plans.options import Options
from evtc.plans.products import Launch, as_operand, is_column_major
from evtc.plans.runner import Runner
from evtc.plans.training import Gradients, Training

_OFFS = 2  # its position among a call's tensors
_ONES = 8  # rows of the operand that sums another's, so that its lines fill 16 bytes


class RaggedTraining(Training):
    def _plan_products(self, operands: Sequence[Tensor], transposed: bool, separate: bool) -> None:
        a, b, _ = operands
        self._by_rows, self._column_major, self._dtypes = b.dim() == 3, is_column_major(b), (a.dtype, b.dtype)
        self.total = a.shape[0 if self._by_rows else 1]
        options, dtype = self.runner.options.plain, ACCUMULATORS[a.dtype]
        self._gemm, self._summing = _gemm_runner(options, dtype, dtype), _gemm_runner(options, dtype, held(dtype))

    def _saved_positions(self) -> list[int]:
        return sorted({*super()._saved_positions(), _OFFS})

    def passed(self, given: Sequence[int]) -> dict[int, int]:
        return {}  # even a gradient that passes through is zeroed past the last group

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
        launch = launch or Runner.__call__
        given = tuple([i for i, g in enumerate(gradients) if g is not None and i not in self.constant])
        step = self._steps.get(given) or self._steps.store(given, _Step(self, given))
        found = step.run([*saved, *gradients], numbers, launch)
        a, b = (saved[self._slots[i]] if i in self._slots else None for i in range(2))
        offs = saved[self._slots[_OFFS]]
        saved.clear()
        if (g := found[0]) is None:
            return found
        g = as_operand(g)
        if step.biases:
            sums = launch(self._summing, (g.new_ones(len(g), _ONES).mT, g, offs), {})[0][:, 0]
            for position, node, is_shared in step.biases:
                shape = self.shapes[node] if is_shared else (len(sums), *self.shapes[node])
                found[position] = (sums.sum(0) if is_shared else sums).reshape(shape).to(node.dtype, copy=True)

        def multiply(x: Any, y: Any) -> Tensor:
            return launch(self._gemm, (x.to(g.dtype), y.to(g.dtype), offs), {})[0]

        if self.needs[1]:
            assert a is not None
            found[1] = multiply(g.mT, a).mT if self._by_rows and self._column_major else multiply(a.mT, g)
            found[1] = found[1].to(self._dtypes[1])
        found[0] = None
        if self.needs[0]:
            assert b is not None
            found[0] = (multiply(g, b.mT) if self._by_rows else multiply(b, g.mT).mT).to(self._dtypes[0])
        return found


@functools.cache
def _gemm_runner(options: Options, dtype: torch.dtype, result: torch.dtype) -> Runner:
    accumulator = build.tensor("accum", dtype, 2)
    graph = Graph((accumulator,), (build.convert(accumulator, result),), accumulator)
    return RaggedRunner(graph, RaggedOperands(), options, "gemm", {})


def _sums_rows(node: Node, g: Node, shape: Shape) -> bool:
    """Whether it is the sum of the rows of `g`, the accumulator's gradient, as a bias's gradient is.

    A product with ones finds that far sooner than a kernel that walks down each group, and in 16 bits it is exact.
    """
    while node.op == "reshape" or (node.op in ("convert", "cast") and node.dtype.itemsize >= 2):
        node = node.args[0]
    return shape[0] == ROWS and g.dtype.itemsize == 2 and node is build.reduce("sum", g, [0])


class _Step:
    """The backward's epilogue, when certain outputs have gradients. It reads what was saved, then those."""

    def __init__(self, training: RaggedTraining, given: Sequence[int]) -> None:
        forward, shapes, self.count = training.runner, training.shapes, len(training.nodes)
        assert isinstance(forward, RaggedRunner)
        backward = backward_graph(training.graph, shapes, training.wanted, training.saving, given)
        graph, places = backward.graph, training.places(backward)
        placements = dict(forward.placements)
        kept = zip((each.output for each in training.saving.values), backward.values, strict=True)
        for output, node in (*backward.gradients.items(), *kept):
            placements[node] = placement_of(shapes[forward.graph.outputs[output]])

        # The accumulator's gradient comes last, since only kernels read it, and none reads past the last group.
        results = dict(zip(backward.targets, graph.outputs, strict=True))
        g = results.pop(training.nodes[0], None)
        self.passed = places[g] if g and g in backward.gradients.values() else None
        biases = [x for x, y in results.items() if g and _sums_rows(y, g, shapes[training.nodes[0]])]
        self.biases = [(training.nodes.index(x), x, placements[x] == SHARED) for x in biases]
        results = {x: y for x, y in results.items() if x not in biases}
        zeroed = len(results)
        if g is not None and self.passed is None:
            results[training.nodes[0]] = g
        # A shared argument's gradient is a sum over groups, which is rounded only once.
        self.results = [(training.nodes.index(x), x.dtype if placements.get(x) == SHARED else None) for x in results]
        outputs = [build.convert(y, held(y.dtype)) if placements.get(x) == SHARED else y for x, y in results.items()]
        graph = replace(graph, outputs=tuple(outputs), output_names=tuple(f"grad_{x.attrs[0]}" for x in results))

        positions = range(3) if graph.accumulator is not None else [_OFFS]
        operands = RaggedOperands() if graph.accumulator is not None else RaggedOperands(("offs",))
        name = f"{forward.name}_backward"
        self.runner = RaggedRunner(graph, operands, forward.options, name, placements, zeroed, training.total)
        self.reads = [*map(training.slot, positions), *(places[node] for node in self.runner.inputs)]
        self.seed = None if self.runner.graph.seed is None else places[self.runner.graph.seed]

    def run(self, pool: Sequence[Any], numbers: Mapping[str, Any], launch: Launch) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * self.count
        if self.passed is not None:
            found[0] = pool[self.passed]
        if self.results:
            seed = None if self.seed is None else pool[self.seed]
            outputs = launch(self.runner, [pool[place] for place in self.reads], numbers, (), seed)
            for (position, summed), output in zip(self.results, outputs, strict=True):
                found[position] = output if summed is None else output.sum(0).to(summed)
        return found
