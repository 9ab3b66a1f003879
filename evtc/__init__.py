"""Compiles a plain PyTorch function into the epilogue of a CUTLASS GEMM."""

import importlib
from typing import Any

from evtc.errors import CompileError, EpilogueError, EvtcError, OperandError

__all__ = ["CompileError", "EpilogueError", "EvtcError", "OperandError"]


def __getattr__(name: str) -> Any:
    if name in ("gemm", "linear", "Gemm", "Linear"):
        return getattr(importlib.import_module("evtc.plans.gemm"), name)
    if name in ("epilogue", "trace", "TensorSpec"):
        return getattr(importlib.import_module("evtc.frontend"), name)
    if name == "epilogues":
        return importlib.import_module("evtc.epilogues")
    raise AttributeError(name)
