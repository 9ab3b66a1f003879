"""Turns a call into a custom op, while PyTorch traces a program. Eager calls never come here."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from evtc import private
from evtc.errors import OperandError
from evtc.frontend.composer import Function
from evtc.pytorch.arguments import Capture, call_op


def is_traced(operand: Any) -> bool:
    """Whether a kernel launched now would go unrecorded, or find no memory, or if a policy would count its ops."""
    if torch.compiler.is_dynamo_compiling() or type(operand) is private.FakeTensor or private.is_jit_tracing():
        return True
    if private.has_function_mode() and private.is_exporting():
        return True
    return private.count_dispatch_modes() > 0 and (private.has_tracing_mode() or bool(private.checkpoint_modes()))


def traced_call(
    kind: str, settings: Any, operands: Sequence[Any], functions: Sequence[Function], out: Any, eager: Callable[[], Any]
) -> Any:
    """A call of one of `KINDS`. `settings` holds only constants. `eager` runs it without the op."""
    if torch.compiler.is_dynamo_compiling():
        from evtc.pytorch import dynamo

        return dynamo.call(kind, settings, operands, functions, out, eager)
    if private.checkpoint_modes():  # a first call has ops that no later one has, and writes to what it allocates
        with private.outside_checkpointing():
            if not is_traced(next(iter(operands), None)):
                return eager()
    if private.is_jit_tracing():
        raise OperandError("torch.jit.trace cannot record an evtc call", advice="Use torch.export or torch.compile.")
    capture = Capture(functions)
    program = capture.describe(kind, settings, operands, out)
    tensors = [*operands, *capture.tensors]
    return capture.pack(call_op(program, json.dumps(capture.numbers), tensors, capture.floats, capture.ints, out))
