"""What `plan.compile` gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Compiled:
    """A call's kernels, each with `.name`, `.source`, `.cubin`, `.registers` and `.spill_bytes`. It prints a report."""

    title: str
    kernels: Sequence[Any]
    choices: Sequence[str]  # which kernel and config, and any copy

    def __repr__(self) -> str:
        return "\n  ".join([self.title, *self.choices, *map(str, self.kernels)])
