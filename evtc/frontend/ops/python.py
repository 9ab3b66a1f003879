"""Python's functions of numbers. They must not make a run-time number static."""

import builtins
from functools import reduce
from typing import Any

import torch

from evtc.frontend.ops.table import Op, current, register
from evtc.frontend.values import Number, Plain, Value, on_host
from evtc.ir.host import FUNCTIONS


class _OnNumbers(Op):
    """The function itself, unless it is given a `Number`."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        chooses = self.name in ("min", "max")
        if chooses and len(args) == 1:
            args = (list(args[0]),)
        operands = args[0] if chooses and len(args) == 1 else args
        numeric = all(isinstance(x, Number | Plain) for x in operands)
        if kwargs or not numeric or not any(isinstance(x, Number) for x in operands):
            current().check_bits(self.name, args)
            return self.function(*args, **kwargs)
        if chooses:
            return reduce(lambda a, b: on_host(current(), self.name, a, b), operands)
        return on_host(current(), self.name, *operands)


class _Unchecked(Op):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(*args, **kwargs)


for _name, _function in FUNCTIONS.items():
    if _name.startswith("math.") or _function is getattr(builtins, _name, None):
        register(_OnNumbers(_name, _function), _name, _function)
register(_Unchecked("len", lambda x: x.shape[0] if isinstance(x, Value) and x.ndim else len(x)), "len", len)
register(_Unchecked("is_tensor", lambda obj: isinstance(obj, Value)), "torch.is_tensor", torch.is_tensor)
