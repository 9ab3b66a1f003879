"""What a plan remembers from call to call, and the keys that it is remembered under."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

Value = TypeVar("Value")
_storing = threading.Lock()


class Memo(dict[Hashable, Value]):
    """A dict that forgets its oldest entry past `limit`. Reading takes no lock. A copy or a pickle starts empty."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def store(self, key: Hashable, value: Value) -> Value:
        with _storing:
            self[key] = value
            forgotten = self.pop(next(iter(self))) if len(self) > self.limit else None
        del forgotten  # freed outside the lock, since freeing can run any code
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.limit,)


def are_aligned(tensors: Iterable[Any]) -> bool:
    """Whether each has memory, which starts on 16 bytes."""
    for tensor in tensors:  # noqa: SIM110  (a generator would cost a warm call more)
        if (address := tensor.data_ptr()) & 15 or not address:
            return False
    return True


def signature(tensors: Iterable[Any], has_sizes: bool = True) -> tuple[Any, ...]:
    """All that planning and its checks may depend on. It raises for what is not a dense tensor."""
    facts: list[Any] = []
    for t in tensors:
        if t is None:
            facts.append(None)
        else:
            address = t.data_ptr()
            facts += (t.shape, t.stride()) if has_sizes else ()
            facts += t.dtype, t.device, address & 15 if address else None, t.requires_grad, type(t)
    return tuple(facts)
