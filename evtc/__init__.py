"""Compiles a plain PyTorch function into the epilogue of a CUTLASS GEMM."""

from evtc import epilogues, nn
from evtc.errors import CompileError, EpilogueError, EvtcError, OperandError
from evtc.frontend import TensorSpec, epilogue, trace
from evtc.indices import cols, rows
from evtc.losses import linear_cross_entropy
from evtc.plans.attention.plan import Attention, attention
from evtc.plans.gemm import Gemm, Linear, gemm, linear
from evtc.plans.grouped.plan import GroupedGemm, grouped_gemm, per_group, per_row
from evtc.plans.mlp import MLP, mlp
from evtc.torch_ops import grouped as _grouped  # noqa: F401
from evtc.torch_ops import layers as _layers  # noqa: F401  (an exported program may need any kind of call)

__all__ = [
    "MLP",
    "Attention",
    "CompileError",
    "EpilogueError",
    "EvtcError",
    "Gemm",
    "GroupedGemm",
    "Linear",
    "OperandError",
    "TensorSpec",
    "attention",
    "cols",
    "epilogue",
    "epilogues",
    "gemm",
    "grouped_gemm",
    "linear",
    "linear_cross_entropy",
    "mlp",
    "nn",
    "per_group",
    "per_row",
    "rows",
    "trace",
]
