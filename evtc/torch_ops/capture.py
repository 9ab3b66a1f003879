"""Turns a call into a custom op, while PyTorch traces a program. Eager calls never come here."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.frontend import TensorSpec
from evtc.frontend.symbolic import Captured, SymbolicReader, parse_symbolic
from evtc.plans.operands import check_tensor
from evtc.torch_ops import ops  # noqa: F401
from evtc.torch_ops.routine import Functions, Routine, dump


def is_traced(operand: Any) -> bool:
    """Whether a kernel launched now would go unrecorded, or find no memory, or if a policy would count its ops."""
    if torch.compiler.is_dynamo_compiling() or type(operand) is private.FakeTensor or private.is_jit_tracing():
        return True
    if private.has_function_mode() and private.is_exporting():
        return True
    return private.count_dispatch_modes() > 0 and (private.has_tracing_mode() or bool(private.checkpoint_modes()))


def traced_call(
    kind: str, settings: Any, operands: Sequence[Any], functions: Functions, out: Any, eager: Callable[[], Any]
) -> Any:
    """A call of the `Routine` named `kind`. `settings` holds only constants. `eager` runs it without the op."""
    if torch.compiler.is_dynamo_compiling():
        from evtc.torch_ops import dynamo

        return dynamo.call(kind, settings, operands, functions, out, eager)
    if private.checkpoint_modes():  # a first call has ops that no later one has, and writes to what it allocates
        with private.outside_checkpointing():
            if not is_traced(operands[0]):
                return eager()
    if private.is_jit_tracing():
        raise OperandError("torch.jit.trace cannot record an evtc call", advice="Use torch.export or torch.compile.")
    capture = Capture(functions)
    program = capture.describe(kind, settings, operands, out)
    tensors = [*operands, *capture.tensors]
    return capture.pack(call_op(program, json.dumps(capture.numbers), tensors, capture.floats, capture.ints, out))


def call_op(program: str, numbers: str, tensors: Any, floats: Any, ints: Any, out: Any) -> Sequence[Tensor]:
    # As an argument of its own, or through torch.tensor, a float would be compiled anew for each value.
    floats = [torch.ones((), dtype=torch.float64, device="cpu") * value for value in floats]
    if out is None:
        return torch.ops.evtc.call.default(program, numbers, tensors, floats, ints)
    outs = out if isinstance(out, (tuple, list)) else (out,)
    given = [each for each in outs if each is not None]
    new = torch.ops.evtc.call_out.default(program, numbers, tensors, floats, ints, given, [x is not None for x in outs])
    rest = iter(new)
    return [next(rest) if each is None else each for each in outs]


class Capture:
    """Parses a call's functions, and collects what they read."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.tensors: list[Any] = []
        self.is_leaf: list[bool] = []  # of each of those
        self.floats: list[Any] = []
        self.ints: list[Any] = []
        self.numbers: list[dict[str, Any]] = []
        self.packs: list[tuple[Any, int]] = []
        self.pack: Any = None

    def describe(self, kind: str, settings: Any, operands: Sequence[Any], out: Any) -> str:
        outs = [each for each in (out if isinstance(out, tuple | list) else (out,)) if each is not None]
        for name, tensors in (("an operand", operands), ("out", outs)):
            for tensor in tensors:
                _check_tensor(name, tensor)
        self.pack = functools.partial(Routine.kinds[kind].pack, self.packs)
        body = Routine.kinds[kind].describe(settings, operands, self.functions, self.bind)
        return dump(kind, body, [i for i, is_leaf in enumerate(self.is_leaf, len(operands)) if is_leaf])

    def bind(self, index: int, accumulator: TensorSpec, device: torch.device) -> Captured:
        fn, args, kwargs = self.functions[index]
        captured = parse_symbolic(fn, accumulator, device, args, kwargs, self.reader(index))
        reader, binding = captured.reader, captured.parsed.binding
        for name, read in binding.tensors:
            _check_tensor(name, reader.found(read))
            self.tensors.append(self.argument(reader, read))
            self.is_leaf.append(reader.found(read).is_leaf and reader.found(read).requires_grad)
        self.numbers.append({name: self._number(reader, read) for name, read in binding.numbers})
        self.packs.append((captured.parsed.pack, len(captured.parsed.graph.outputs)))
        return captured

    def _number(self, reader: SymbolicReader, read: int) -> Any:
        value = reader.found(read)
        if not isinstance(value, torch.SymInt | torch.SymFloat):
            return value
        if (settled := value.node.expr).is_number:
            return value.node.pytype(settled)
        (self.ints if isinstance(value, torch.SymInt) else self.floats).append(self.argument(reader, read))
        return value.node.pytype.__name__

    def reader(self, index: int) -> Callable[..., SymbolicReader]:
        return SymbolicReader

    def argument(self, reader: Any, read: int) -> Any:
        """What the op is given for a read."""
        return reader.found(read)


def _check_tensor(name: str, tensor: Any) -> None:
    is_stand_in = isinstance(tensor, private.FakeTensor | private.FunctionalTensor) and tensor.layout == torch.strided
    if not is_stand_in and type(tensor) is not private.pending_type():  # which the dispatcher waits for
        check_tensor(name, tensor)
