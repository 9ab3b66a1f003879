"""The graph that a parse has built so far, and what it has assumed."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from evtc.errors import EpilogueError, EvtcError, Origin
from evtc.frontend import limits
from evtc.frontend.aliases import Alias
from evtc.frontend.spec import GroupSpec
from evtc.frontend.values import Number, Plain, Value, plain, static
from evtc.ir import build, symbols
from evtc.ir.host import FUNCTIONS, apply
from evtc.ir.node import VIEWS, Node, walk
from evtc.ir.rows import RowCheck
from evtc.ir.shapes import ROWS, Shapes

SEED = "<seed>"  # no parameter can have this name
_LONGEST_CONDITION = 32


class Tracer:
    """The state of one parse, which holds for one set of input shapes."""

    def __init__(self, device: torch.device | str = "cpu", group: GroupSpec | None = None) -> None:
        self.device = torch.device(device)
        self.autocast: torch.dtype | None = None  # the dtype that autocast narrows to, while it is on
        self.narrowing: torch.dtype | None = None  # the same, within an op, for a product to cast its operands to
        self.untracked: dict[Alias, Value] | None = None  # the tensors made so far, while under `torch.no_grad`
        self.shapes = Shapes({})
        self.group = group  # in a ragged call
        self.rows = RowCheck(self.shapes) if group and group.total is not None else None
        self.offsets_rows = False  # whether `evtc.rows` starts at attention's `q_offset`
        self.origin = Origin()  # the place that is being evaluated
        self.origins: dict[Node, Origin] = {}
        self.inputs: list[Node] = []  # in order of creation, the seed too
        self.accumulator: Node | None = None  # of the innermost epilogue
        self.unrounded: set[Node] = set()  # the inputs that stand for a product
        self.seed: Node | None = None
        self.sites = 0  # how many random tensors have been drawn
        self.assumed: dict[str, Plain] = {}  # the graph holds only while these run-time numbers keep these values
        self.conditions: dict[Node, bool] = {}  # and while these numbers keep their truth
        self.kept: dict[Node, tuple[bool, ...]] = {}  # by a reduction of CUTLASS's: which dimensions it leaves
        self._viewed: dict[Node, Node] = {}
        self._static: set[Node] = set()  # numbers that do not depend on a group's rows
        self.capture: Callable[[torch.Tensor], Value] = self._refuse_tensor  # for a real tensor that reaches an op
        self.attribute: Callable[[Value, str], list[Any]] | None = None  # for bytecode: a tensor's own, if it has one

    def input(self, name: str, shape: Sequence[int], dtype: torch.dtype, mutable: bool = False) -> Value:
        """A tensor input. Only the accumulator, which the caller never sees, is `mutable`."""
        node = build.tensor(name, dtype, len(shape))
        self.shapes[node] = tuple(shape)
        self.inputs.append(node)
        return Value(self, Alias(node, argument="" if mutable else name))

    def enter(self, accumulator: Node | None) -> Node | None:
        """The epilogue of this product. It gives the enclosing one's, to be entered again."""
        outer, self.accumulator = self.accumulator, accumulator
        self.unrounded.update([accumulator] if accumulator else [])
        return outer

    def number(self, name: str, value: Plain) -> Number:
        value = plain(value)
        node = build.number(name, type(value))
        self.inputs.append(node)
        return Number(self, node, value, [name])

    def value(self, node: Node) -> Value:
        """A new tensor, which shares memory with no other."""
        self.note(node)
        return Value(self, Alias(node))

    def note(self, node: Node) -> None:
        self.origins.setdefault(node, self.origin)
        shape = self.shapes[node]  # worked out step by step, so that no later look-up walks far
        if self.rows:
            self.rows.check(node, self.origin)
        if reason := limits.check_shape([symbols.example(n) for n in shape]):
            raise self.error(reason)

    def viewed(self, node: Node) -> Node:
        """The node whose elements a chain of views shows."""
        chain = []
        while node not in self._viewed and (node.op in VIEWS or node.op == "detach"):
            chain.append(node)
            node = node.args[0]
        source = self._viewed.get(node, node)
        self._viewed.update(dict.fromkeys(chain, source))
        return source

    def random(self, sizes: Sequence[Node]) -> Value:
        if self.seed is None:
            self.seed = self.input(SEED, (2,), torch.int64).node
        self.sites += 1
        return self.value(build.random(self.seed, sizes, self.sites - 1))

    def host(self, function: str, *args: Number | Plain) -> Number:
        """Apply one of `ir.host.FUNCTIONS` to numbers."""
        operands = [
            arg if isinstance(arg, Number) else Number(self, build.const(plain(arg)), plain(arg)) for arg in args
        ]
        values, nodes = [operand.value for operand in operands], [operand.node for operand in operands]
        sources = [operand for operand in operands if operand.is_run_time]
        if function in ("pow", "lshift") and all(node.dtype is int for node in nodes):
            self.check_static(nodes[1])  # before Python starts on a number of `ROWS` digits
        if symbols.is_open(values):
            if (formula := symbols.exact(function, values)) is not None:
                return Number(self, self._host_node(function, int, nodes), formula, sources)
            sources += _open_symbols(function, values, bool(sources))
        self.check_bits(function, values)
        try:
            value = apply(function, map(symbols.example, values))
        except EvtcError as error:
            raise self.error(error.reason) from None
        except (ArithmeticError, TypeError, ValueError) as error:
            raise self.error(f"{type(error).__name__}: {error}") from None
        if function in ("min", "max") and any(operand.node.dtype is float for operand in operands):
            value = float(value)  # whichever operand wins on a later call
        if function == "pow" and isinstance(value, int):
            static(operands[1])  # a negative exponent would give a float
        elif function == "pow" and all(node.dtype is int for node in nodes):
            self.holds(operands[1] < 0)
        return Number(self, self._host_node(function, value.__class__, nodes), value, sources)

    def _host_node(self, function: str, kind: type, numbers: Sequence[Node]) -> Node:
        node = build.host(function, kind, *numbers)
        self.origins.setdefault(node, self.origin)
        return node

    def check_length(self, length: int) -> None:
        if length > limits.MAX_UNROLLING:
            raise self.error(
                f"loops and helpers are unrolled, and this passes the limit of {limits.MAX_UNROLLING:,} steps",
                "Write the loop as operations on whole tensors, or move it out of the epilogue.",
            )

    def short(self, steps: range) -> range:
        self.check_length(len(steps[: limits.MAX_UNROLLING + 1]))
        return steps

    def check_bits(self, function: str, numbers: Sequence[Any]) -> None:
        """Refuse a function of ints whose work Python would not finish."""
        if limits.bits_needed(function, numbers) > limits.MAX_INT_BITS:
            raise self.error(f"this int passes the limit of {limits.MAX_INT_BITS:,} bits")

    def holds(self, test: Any) -> bool:
        """`bool(test)`. Where it can, the graph is tied to the outcome alone: `lr > 0` holds for many rates."""
        if isinstance(test, Number) and test.is_run_time and _is_short_formula(test.node):
            return self.conditions.setdefault(test.node, bool(test.value))
        return bool(test)

    def check_static(self, number: Node) -> None:
        """Refuse to give Python a number that depends on how many rows a group has."""
        for node in walk([number], stop=lambda node: node.op == "size" or node in self._static) if self.group else ():
            if node.op == "size" and symbols.example(self.shapes.value(node)) == ROWS:
                raise self.error(
                    "the number of a group's rows is known only on the device, so Python cannot depend on it",
                    "Use it in arithmetic with tensors, or in torch.where. Or pass lists of operands.",
                )
            self._static.add(node)

    def error(self, reason: str, advice: str = "") -> EpilogueError:
        return EpilogueError(reason, self.origin, advice)

    def _refuse_tensor(self, tensor: torch.Tensor) -> NoReturn:
        raise self.error("this tensor is not one of the function's inputs", "Pass it as an argument.")


def _is_short_formula(node: Node) -> bool:
    """Whether `node` is a few operations on run-time numbers and literals, with no sizes."""
    stack = [node]
    for _ in range(_LONGEST_CONDITION):
        node = stack.pop()
        if node.op not in ("host", "number", "const"):
            return False
        stack.extend(node.args)
        if not stack:
            return True
    return False


def _open_symbols(function: str, values: Sequence[Any], inexact: bool) -> list[Any]:
    """The symbols to settle if a result worked out from examples is needed statically: of a comparison, its outcome."""
    if function in ("eq", "ne", "lt", "le", "gt", "ge") and not inexact:
        values = [FUNCTIONS[function](*values)]
    return [value for value in values if isinstance(value, symbols.SYMBOLS)]
