"""What an epilogue may call. Each module registers a family of PyTorch's functions, in terms of the IR's primitives."""

from evtc.frontend.ops import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    complex,
    creation,
    elementary,
    indexing,
    logic,
    losses,
    norms,
    pieces,
    python,
    random,
    reductions,
    views,
)
from evtc.frontend.ops.table import PROPERTIES, SPELLINGS, Op, attribute, lookup, unsupported

__all__ = ["PROPERTIES", "SPELLINGS", "Op", "attribute", "lookup", "unsupported"]
