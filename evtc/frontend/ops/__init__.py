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
    products,
    python,
    random,
    reductions,
    views,
)
from evtc.frontend.ops.table import GENERAL_ADVICE, PROPERTIES, SPELLINGS, Op, attribute, is_public, lookup, unsupported
from evtc.frontend.values import TABLE

vars(TABLE).update(SPELLINGS=SPELLINGS, attribute=attribute, lookup=lookup, unsupported=unsupported)

__all__ = ["GENERAL_ADVICE", "PROPERTIES", "SPELLINGS", "Op", "attribute", "is_public", "lookup", "unsupported"]
