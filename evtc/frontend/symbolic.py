"""Parsing for a program that is being traced, whose tensors are fake and whose sizes and numbers may be symbols."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc.errors import EvtcError
from evtc.frontend.kinds import package_of
from evtc.frontend.parse import Parsed, parse
from evtc.frontend.reader import Reader
from evtc.frontend.spec import TensorSpec
from evtc.frontend.tracer import Tracer
from evtc.ir.numbers import evaluator
from evtc.ir.symbols import SYMBOLS, example, is_open, settle, sizes_of


class SymbolicReader(Reader):
    """Gives the function the examples of symbolic numbers, and of symbolic sizes unless they are `left_open`."""

    def __init__(self, tracer: Tracer, names: set[str], left_open: bool) -> None:
        super().__init__(tracer, names)
        self._left_open = left_open
        if left_open:
            tracer.rows = None  # they were checked with the examples, and each comparison here would be a guard
        self._symbols: dict[int, Any] = {}

    def found(self, read: int) -> Any:
        return self._symbols[read] if read in self._symbols else self._found[read]

    def _convert(self, index: int, found: Any) -> Any:
        if isinstance(found, SYMBOLS):
            self._symbols[index] = found
            found = self._found[index] = settle(found) if isinstance(found, torch.SymBool) else example(found)
        return super()._convert(index, found)

    def _shape(self, tensor: Any) -> tuple[int, ...]:
        return sizes_of(tensor.shape) if self._left_open else tuple(map(example, tensor.shape))

    def class_of(self, thing: Any, guarded: bool = True) -> type:
        """A fake tensor's own class is not the one that the program will be given."""
        found = self.original(thing)
        if not isinstance(found, Tensor):
            return super().class_of(thing, guarded)
        kind = self._found[self.record("apply", self.adopt(thing), type, type(found))]
        if package_of(kind) != "torch" or kind is not type(found):
            return kind
        return torch.nn.Parameter if isinstance(found, torch.nn.Parameter) else Tensor


@dataclass(frozen=True)
class Captured:
    """A graph that holds for every call that passes the tracer's guards, and what this call gives it."""

    parsed: Parsed
    reader: SymbolicReader
    tensors: list[Tensor]


def parse_symbolic(
    fn: Any,
    accum: TensorSpec | None,
    device: torch.device,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reader: Callable[..., SymbolicReader] = SymbolicReader,
) -> Captured:
    """As `parse`. Each choice that the graph makes by a size or a number becomes one of the tracer's guards."""
    run = functools.partial(parse, fn, device=device, args=args, kwargs=kwargs)
    readers: list[SymbolicReader] = []

    def new_reader(left_open: bool, tracer: Tracer, names: set[str]) -> SymbolicReader:
        readers.append(reader(tracer, names, left_open))
        return readers[-1]

    examples = accum and replace(accum, shape=tuple(map(example, accum.shape)))
    parsed = run(examples, new_reader=functools.partial(new_reader, False))
    tensors = [readers[0].found(read) for _, read in parsed.binding.tensors]
    _guard_numbers(parsed, {name: readers[0].found(read) for name, read in parsed.binding.numbers})
    sizes = [n for each in (accum, *tensors) if each is not None for n in sizes_of(each.shape)]
    if is_open(sizes):
        try:  # this parse is for its guards
            holds = run(accum, new_reader=functools.partial(new_reader, True)).graph == parsed.graph
        except EvtcError:
            holds = False
        for size in () if holds else sizes:
            settle(size)
    return Captured(parsed, readers[0], tensors)


def _guard_numbers(parsed: Parsed, numbers: Mapping[str, Any]) -> None:
    for name in parsed.assumed:
        settle(numbers[name])
    for outcome in evaluator([node for node, _ in parsed.binding.conditions], unbounded=True)(numbers):
        bool(outcome)
