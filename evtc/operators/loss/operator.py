"""The call that `passes.chunking` makes, and its backward as another."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any, TypeVar

import torch

from evtc.compiler.builder import Builder
from evtc.compiler.operands import allows_tf32
from evtc.ir import operators
from evtc.ir.node import Node
from evtc.ir.operators import Operator
from evtc.ir.products import as_multiplied
from evtc.ir.schedule import View
from evtc.ir.shapes import ROWS, Shape, Shapes
from evtc.ir.text import from_text
from evtc.operators.loss.factored import Factored
from evtc.operators.loss.form import Form, Mode
from evtc.operators.loss.scatter import BLOCK, MAX_CLASSES, PADDED
from evtc.operators.loss.steps import Steps
from evtc.passes.autodiff import differentiable, reached
from evtc.passes.rowwise import K, M, N
from evtc.passes.saving import LEAN

AnyForm = TypeVar("AnyForm", bound=Form)


def _sizes(form: Form, shapes: Mapping[Node, Any]) -> dict[int, Any]:
    """What each stand-in is, from the shapes of some of a form's nodes."""
    pairs = (zip(form.shapes[node], shape, strict=True) for node, shape in shapes.items() if not node.is_host)
    sizes = {stand_in: n for each in pairs for stand_in, n in each}
    return sizes | ({PADDED: (sizes[N] + BLOCK - 1) // BLOCK * BLOCK} if N in sizes else {})


def _steps(builder: Builder, form: Form, views: Mapping[Node, Any]) -> Steps:
    sizes = _sizes(form, {node: view.buffer.shape for node, view in views.items() if not node.is_host})
    steps = Steps(builder, form.shapes, {M: 0, N: 0} | sizes, views)
    for node in (x for product in form.products for x in product.args[::2] if x in views):
        if 1 not in (strides := views[node].buffer.strides) or 0 in strides:  # or each GEMM that reads it would copy it
            steps.views[node] = builder.copy(views[node])
    return steps


class Rowwise(Operator, kind="rowwise"):
    """Its arguments and its first results are its graph's. In training, what is saved follows."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self.graph = from_text(body["graph"])

    @functools.cached_property
    def form(self) -> Form:
        is_factored, active, mode = self.body.get("training", (False, (), "recomputed"))
        return self._form(Factored if is_factored else Form, active, mode)

    def _form(self, kind: type[AnyForm], active: Sequence[bool], mode: Mode) -> AnyForm:
        shapes, wanted = [*map(tuple, self.body["shapes"])], [*compress(self.graph.inputs, active)]
        return kind(self.graph, shapes, wanted, self.body["seed"], mode)

    @property
    def _results(self) -> list[Node]:
        return [*self.form.graph.outputs, *self.form.saved]

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(node.dtype, node.rank) for node in self._results]

    def shapes(self, *args: Any) -> list[Shape]:
        sizes = _sizes(self.form, dict(zip(self.graph.inputs, args, strict=True)))
        return [tuple(sizes.get(n, n) for n in self.form.shapes[node]) for node in self._results]

    def depends(self, result: int) -> Collection[int] | None:
        return None if self.body["seed"] in (None, result) else ()

    def for_training(self, node: Node, active: Sequence[bool], shapes: Shapes, options: Any) -> Node:
        graph, seed, recompute = self.graph, self.body["seed"], self.body["recompute"]
        roots = graph.outputs if seed is None else [graph.outputs[seed]]
        used = reached(roots, differentiable(graph, [*compress(graph.inputs, active)]))
        active = [x in used for x in graph.inputs]
        general, factored = self._form(Form, active, "early"), self._form(Factored, active, "early")
        actual = {x: shapes[arg] for x, arg in zip(graph.inputs, node.args, strict=True) if not x.is_host}
        sizes, wanted = _sizes(general, actual), [general.shapes[x] for x in general.wanted]
        # float16 has no range for exponentials, nor for gradients before they are scaled. TF32 would copy them.
        has_range = general.dtype != torch.float16 and not (general.dtype == torch.float32 and allows_tf32())
        is_factored = has_range and sizes[N] <= MAX_CLASSES and 2 * sizes[M] < ROWS
        is_factored = is_factored and factored.suits(self.body.get("may_smooth", False))

        def may_be_early() -> bool:
            """A gradient that sums over the rows can only be scaled as a whole."""
            is_scalable = seed is not None and (M not in general.shapes[roots[0]] or all(M in x for x in wanted))
            form, problem = factored if is_factored else general, general.problem(actual, sizes[M], sizes[N])
            return has_range and is_scalable and (M, N) not in wanted and form.early_rows(problem) > 0

        mode: Mode = "recomputed"
        if recompute is False or (recompute == LEAN and is_factored):
            mode = "stored"
        elif recompute is not True and may_be_early():
            mode = "early"
        training = is_factored and mode != "recomputed", active, mode
        return operators.call("rowwise", json.dumps(self.body | {"training": training}), node.args)

    def gradients(
        self, node: Node, given: Mapping[int, Node], active: Sequence[bool], shapes: Shapes
    ) -> list[Node | None]:
        form, args = self.form, dict(zip(self.graph.inputs, node.args, strict=True))
        reads = [
            as_multiplied(args[x]) if not x.is_host and max(form.shapes[x], default=0) >= K else args[x]
            for x in form.reads(given)
        ]
        saved = [operators.result(node, i) for i in range(len(self.graph.outputs), len(self._results))]
        body = json.dumps({"forward": node.attrs[1], "given": sorted(given)})
        backward = operators.call("rowwise_backward", body, [*reads, *saved, *(given[i] for i in sorted(given))])
        return [operators.result(backward, form.wanted.index(x)) if x in form.wanted else None for x in args]

    def schedule(self, builder: Builder, node: Node, views: Sequence[Any], used: Collection[int]) -> dict[int, View]:
        steps, count = (
            _steps(builder, self.form, dict(zip(self.graph.inputs, views, strict=True))),
            len(self.graph.outputs),
        )
        outputs, saved = self.form.forward(steps, [i for i in sorted(used) if i < count], max(used) >= count)
        return outputs | dict(enumerate(saved, count))


class RowwiseBackward(Operator, kind="rowwise_backward"):
    """It takes what its form reads, what was saved and the gradients that are given. It gives those that are wanted."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self.form: Form = operators.operator_of(operators.call("rowwise", body["forward"], ())).form  # type: ignore[attr-defined]
        given = [self.form.given[i] for i in body["given"]]
        self.inputs = [*self.form.reads(body["given"]), *self.form.saved, *given]

    def types(self, args: Sequence[Node]) -> list[tuple[torch.dtype, int]]:
        return [(node.dtype, node.rank) for node in self.form.wanted]

    def shapes(self, *args: Any) -> list[Shape]:
        return [args[self.inputs.index(node)] for node in self.form.wanted]

    def schedule(self, builder: Builder, node: Node, views: Sequence[Any], used: Collection[int]) -> dict[int, View]:
        steps, order = _steps(builder, self.form, dict(zip(self.inputs, views, strict=True))), sorted(used)
        gradients = self.form.backward(steps, self.body["given"], [self.form.wanted[i] for i in order])
        return dict(zip(order, gradients, strict=True))
