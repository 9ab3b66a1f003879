"""A graph becomes visitors that stock CUTLASS has. What it has no node for is refused by name.

Each output is pulled through the graph with its *axes*: for each dimension "l", "m" or "n", the problem's axis that it
runs along, or "" where it has size 1. Views of an argument then only change its axes, which choose its node.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from evtc.api.report import Request
from evtc.compiler.operands import allows_tf32
from evtc.errors import EpilogueError, OperandError
from evtc.ir.node import PRODUCTS, Node, walk
from evtc.ir.primitives import PRIMITIVES
from evtc.passes.simplify import simplify
from evtc.tools.export.evt import functions

Axes = tuple[str, ...]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
MAX_OPS = 200  # each is a template that nvcc instantiates inside all the others
_MISSING = {
    **dict.fromkeys(PRODUCTS, "a second product"),
    "slice": "a slice, chunk or split",
    "cat": "cat or stack",
    "take": "a lookup by index",
    "random": "random numbers, as in dropout",
    "iota": "row and column indices, or arange",
}
_LOADS = {"": "scalar", "n": "row", "m": "column", "mn": "load"}


@dataclass(frozen=True)
class Argument:
    """A tensor that the tree reads or writes."""

    name: str
    dtype: torch.dtype
    axes: Axes
    inner: str  # the axis whose stride is 1
    is_output: bool = False


@dataclass(frozen=True, eq=False)
class EvtNode:
    """
    | kind | detail | CUTLASS's `Sm90...` |
    |---|---|---|
    | accumulator | | `AccFetch` |
    | number | a host node | `ScalarBroadcast` |
    | scalar, row, column | an `Argument` | `ScalarBroadcast`, `RowBroadcast`, `ColBroadcast` |
    | load, store | an `Argument` | `SrcFetch` for C, then `AuxLoad`; `AuxStore` |
    | compute | the function, and the dtype that its result is rounded to | `Compute` |
    | row_reduction (one value a column), column_reduction | an `Argument`, and its kind | `{Row,Col}Reduction` |

    A value that is used twice, or several outputs, put them under an `Sm90TopologicalVisitor`.
    """

    kind: str
    detail: Any = None
    args: tuple["EvtNode", ...] = ()  # named as a node's are, for `walk`


class Tree:
    """`root` gives `result`, which is CUTLASS's D. The `sinks` write the other outputs."""

    def __init__(self, request: Request) -> None:
        if request.planner.kind != "gemm":
            raise OperandError(
                "a stock EVT is the epilogue of one dense product, so it is made from an evtc.Gemm or an evtc.Linear",
                advice='Export one product in that way, or the whole call as kind="extension".',
            )
        if request.settings[3:]:
            raise OperandError("a visitor tree cannot apply block scales", advice='Export it as kind="extension".')
        a, b, *_ = request.operands
        if a.dtype == torch.float64:
            raise OperandError("float64 runs in the interpreter, so there is no kernel to export")
        if a.dtype == torch.float32 and not allows_tf32():
            raise OperandError(
                "stock CUTLASS multiplies float32 operands as TF32, which is not allowed now",
                advice='Call torch.set_float32_matmul_precision("high") before compiling, or give the command --tf32. '
                'For full precision, export it as kind="extension".',
            )
        self.request, self.bound = request, request.describe().composer.readings[0].bound
        self.graph, self.shapes = simplify(self.bound.parsed.graph), self.bound.parsed.shapes
        assert self.graph.accumulator is not None
        self.shape = self.shapes[self.graph.accumulator]
        if len(self.shape) not in (2, 3) or min(*self.shape, a.dim(), b.dim()) < 2:
            raise OperandError(
                f"the example's product is {self.shape}, and a stock EVT's is (M, N) or (L, M, N)",
                advice="Give an example whose sizes are all 2 or more, so that they can be told from broadcasts.",
            )
        self.axes: Axes = tuple("lmn")[-len(self.shape) :]
        self.operands = [x.expand(*self.shape[:-2], -1, -1) for x in (a, b.mT if request.settings[2] else b)]
        self.examples = dict(zip(self.bound.parsed.binding.nodes, self.bound.tensors, strict=True))
        self.axes_of: dict[Node, Axes] = {self.graph.accumulator: self.axes}
        self._pulled: dict[tuple[Node, Axes], EvtNode] = {}
        self._check_ops()

        names = self.graph.output_names or [f"output{i}" for i in range(len(self.graph.outputs))]
        self.sinks = [self._output(name, node) for name, node in zip(names, self.graph.outputs, strict=True)]
        self.outputs = [sink.detail if sink.kind == "store" else sink.detail[0] for sink in self.sinks]
        last = next((sink for sink in reversed(self.sinks) if sink.kind == "store"), None)
        if last is None:
            self.refuse("a function that returns no tensor of the product's shape", self.graph.outputs[0])
        self.sinks.remove(last)
        self.result: Argument = last.detail
        self.root = EvtNode("compute", ("identity", self.result.dtype), last.args)

    def refuse(self, what: str, node: Node) -> NoReturn:
        origin = next((self.graph.origins[each] for each in (node, *node.args) if each in self.graph.origins), None)
        advice = 'Export it as kind="extension", which takes any function.'
        raise EpilogueError(f"stock CUTLASS has no visitor node for {what}", origin, advice)

    def _check_ops(self) -> None:
        nodes = [node for node in walk(self.graph.outputs, stop=lambda node: node.is_host) if not node.is_host]
        for node in nodes:
            if node.op in _MISSING:
                self.refuse(_MISSING[node.op], node)
            if node.op in PRIMITIVES and PRIMITIVES[node.op].fault:
                self.refuse("a check of a tensor's values", node)
            if node.op == "reduce" and node.attrs[0] not in functions.REDUCERS:
                self.refuse({"m2": "a variance"}.get(node.attrs[0], node.attrs[0]), node)
        if len(nodes) > MAX_OPS:
            raise EpilogueError(f"the function has {len(nodes)} ops, and a stock EVT is limited to {MAX_OPS}")

    def _output(self, name: str, node: Node) -> EvtNode:
        if node.dtype not in FLOATS:
            self.refuse(f"an output of {node.dtype}", node)
        if self.shapes[node] == self.shape:
            return EvtNode("store", Argument(name, node.dtype, self.axes, "n", True), (self._pull(node, self.axes),))

        # A mean is a sum and a factor, which can as well come before it.
        inner, factors = node, []
        while inner.op != "reduce":
            if inner.op == "mul" and inner.args[1].op == "scalar":
                factors.append(inner.args[1])
            elif not self._changes_no_value(inner, node.dtype):
                self._refuse_output(node)
            inner = inner.args[0]
        (kind, *dims), (value,) = inner.attrs, inner.args
        if self.shapes[value] != self.shape or (factors and kind != "sum") or not value.dtype.is_floating_point:
            self._refuse_output(node)
        axes = tuple("" if dim in dims else axis for dim, axis in enumerate(self.axes))
        if ("m" in axes) == ("n" in axes):
            self.refuse(f"a deterministic {kind} over {'batches' if 'm' in axes else 'both rows and columns'}", inner)
        pulled = self._pull(value, self.axes)
        for factor in factors:
            pulled = EvtNode("compute", ("mul", torch.float32), (pulled, self._pull(factor, ())))
        argument = Argument(name, node.dtype, axes, "n" if "n" in axes else "m", True)
        return EvtNode("row_reduction" if "n" in axes else "column_reduction", (argument, kind), (pulled,))

    def _changes_no_value(self, node: Node, stored: torch.dtype) -> bool:
        if node.op == "reshape":
            return _long(self.shapes[node]) == _long(self.shapes[node.args[0]])
        is_cast = node.op == "cast" and node.dtype in (stored, torch.float32)
        return node.op in ("first", "detach") or is_cast or (node.op == "convert" and node.dtype in FLOATS)

    def _refuse_output(self, node: Node) -> NoReturn:
        reductions = [each for each in walk([node]) if each.op == "reduce"]
        if reductions:
            self.refuse(f"arithmetic on a {reductions[0].attrs[0]}, or one over part of an axis", node)
        self.refuse(f"an output of shape {self.shapes[node]} from a product of {self.shape}", node)

    def _pull(self, node: Node, axes: Axes) -> EvtNode:
        """`axes` are those of what `node` is broadcast to."""
        axes = tuple(axis * (n > 1) for axis, n in zip(axes[len(axes) - node.rank :], self.shapes[node], strict=True))
        if (node, axes) not in self._pulled:
            self.axes_of.setdefault(node, axes)
            self._pulled[node, axes] = self._visitor(node, axes)
        return self._pulled[node, axes]

    def _visitor(self, node: Node, axes: Axes) -> EvtNode:
        if node is self.graph.accumulator:
            if axes != self.axes:
                permutes = (each for each in self.graph.nodes() if each.op == "permute" and node in walk([each]))
                self.refuse("a transposed product", next(permutes, node))
            return EvtNode("accumulator")
        if node.op == "input":
            return self._input(node, axes)
        if node.op == "scalar":
            return EvtNode("number", node.args[0])
        source = node.args[0]
        if node.op == "reduce":
            self.refuse(f"a {node.attrs[0]} that is used again in the function, as in a softmax or a norm", node)
        if node.op == "permute":
            return self._pull(source, tuple(axes[node.attrs.index(dim)] for dim in range(node.rank)))
        if node.op == "reshape":
            if not self._changes_no_value(node, node.dtype):
                self.refuse("a reshape that splits or joins dimensions", node)
            kept = filter(None, axes)
            return self._pull(source, tuple(next(kept) if n > 1 else "" for n in self.shapes[source]))
        if node.op in ("expand", "detach", "first"):
            return self._pull(source, axes)
        if node.op in ("convert", "cast"):
            return self._converted(node, self._pull(source, axes))
        dtype = node.args[-1].dtype
        if not (dtype.is_floating_point or (dtype == torch.bool and node.op in functions.ON_BOOLS)):
            self.refuse(f"{node.op} on {dtype}", node)
        if node.op not in functions.STOCK and functions.expression(node.op) is None:
            self.refuse(node.op, node)
        return EvtNode("compute", (node.op, torch.float32), tuple(self._pull(arg, axes) for arg in node.args))

    def _converted(self, node: Node, value: EvtNode) -> EvtNode:
        if node.dtype == torch.bool:
            return EvtNode("compute", ("nonzero", torch.float32), (value,))
        if node.dtype not in FLOATS:
            self.refuse(f"a cast to {node.dtype}", node)
        rounds = node.op == "cast" and node.dtype != torch.float32
        return EvtNode("compute", ("identity", node.dtype), (value,)) if rounds else value

    def _input(self, node: Node, axes: Axes) -> EvtNode:
        if node.dtype not in (*FLOATS, torch.bool):
            self.refuse(f"an argument of {node.dtype}", node)
        strides = {axis: stride for axis, stride in zip(axes, self.examples[node].stride(), strict=True) if axis}
        along = "".join(axis for axis in "mn" if axis in strides)
        inner = "m" if along == "m" or (along == "mn" and strides["m"] == 1 != strides["n"]) else "n"
        return EvtNode(_LOADS[along], Argument(node.attrs[0], node.dtype, axes, inner))


def _long(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n != 1]
