"""Takes the tensors out of what a function returns, and puts others back in their places.

Every warm call packs its results, and PyTorch's pytree takes up to four times as long to do that.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Pack = Callable[[Sequence[Any]], Any]  # a `Structure.pack`


@dataclass(frozen=True)
class Structure:
    """A tensor (`kind` is "tensor"), None (`kind` is None), or a container of the type `kind`."""

    kind: Any
    parts: tuple["Structure", ...] = ()
    keys: tuple[Any, ...] = ()  # of a dict or a named tuple

    def pack(self, tensors: Sequence[Any]) -> Any:
        """What the function returns, given a tensor for each of the graph's outputs."""
        return tensors[0] if self is _TENSOR else self._build(iter(tensors))

    def _build(self, tensors: Iterator[Any]) -> Any:
        if self.kind is None:
            return None
        items = [next(tensors) if part is _TENSOR else part._build(tensors) for part in self.parts]
        if issubclass(self.kind, dict):
            return self.kind(zip(self.keys, items, strict=True))
        return self.kind._make(items) if self.keys else self.kind(items)

    def labels(self, label: str = "") -> Iterator[str]:
        """For each tensor, the key or field that it is under, if any."""
        if self is _TENSOR:
            yield label
        for index, part in enumerate(self.parts):
            yield from part.labels(str(self.keys[index]) if self.keys else "")


_TENSOR = Structure("tensor")


def flatten(result: Any, opened: Callable[[Any], Any] = lambda part: part) -> tuple[list[Any], Structure]:
    """The leaves of nested tuples, lists and dicts, in order and None aside, and how they were nested."""
    leaves: list[Any] = []
    return leaves, _visit(result, opened, leaves)


def _visit(part: Any, opened: Callable[[Any], Any], leaves: list[Any]) -> Structure:
    """As a closure it would hold itself, and so the caller's tensors, until a collection."""
    part = opened(part)
    if part is None:
        return Structure(None)
    if type(part) in (dict, OrderedDict):
        return Structure(type(part), tuple(_visit(each, opened, leaves) for each in part.values()), tuple(part))
    if isinstance(part, tuple | list):
        parts = tuple(_visit(each, opened, leaves) for each in part)
        return Structure(type(part), parts, getattr(part, "_fields", ()))
    leaves.append(part)
    return _TENSOR
