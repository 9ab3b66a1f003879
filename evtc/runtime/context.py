"""Sets a context variable for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

Held = TypeVar("Held")


@contextlib.contextmanager
def holding(variable: ContextVar[Held | None], value: Held) -> Iterator[Held]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
