"""The custom op's arguments: a call's graph as text, and all that its functions read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc.compiler.operands import check_tensor
from evtc.compiler.options import Options
from evtc.frontend import TensorSpec
from evtc.frontend.composer import KINDS, Composer, Function, function_name
from evtc.frontend.symbolic import Captured, SymbolicReader, parse_symbolic
from evtc.pytorch import ops  # noqa: F401
from evtc.pytorch.serialized import dump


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
    """Makes a call's graph, and collects what its functions read."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.functions = functions
        self.tensors: list[Any] = []
        self.floats: list[Any] = []
        self.ints: list[Any] = []
        self.numbers: list[dict[str, Any]] = []
        self.pack: Any = None

    def describe(self, kind: str, settings: Any, operands: Sequence[Any], out: Any) -> str:
        """`settings` are the options' constants, and the kind's own."""
        for tensor in out if isinstance(out, tuple | list) else (out,):
            if tensor is not None:
                check_tensor("out", tensor)
        composer = Composer(operands, self.functions, out is not None, self.bind)
        result = KINDS[kind](composer, *settings[1])
        for reading in composer.readings:
            reader, binding = reading.bound.reader, reading.bound.parsed.binding
            self.tensors += [self.argument(reader, read) for _, read in binding.tensors]
            self.numbers.append({name: self._number(reader, read) for name, read in binding.numbers})
        self.pack, name = result.pack, function_name(self.functions[0][0])
        how = composer.settings(name, Options.of_constants(settings[0]), result)
        leaves = [i for i, x in enumerate(composer.tensors) if i >= len(operands) and x.is_leaf and x.requires_grad]
        return dump(composer.graph(result), how, len(operands), leaves)

    def bind(self, index: int, accumulator: TensorSpec | None, device: torch.device) -> Captured:
        fn, args, kwargs = self.functions[index]
        captured = parse_symbolic(fn, accumulator, device, args, kwargs, self.reader(index))
        for (name, _), tensor in zip(captured.parsed.binding.tensors, captured.tensors, strict=True):
            check_tensor(name, tensor)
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
