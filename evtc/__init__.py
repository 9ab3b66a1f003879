"""Compiles a plain PyTorch function into the epilogue of a CUTLASS GEMM."""

from evtc import epilogues, nn
from evtc import tools as tools
from evtc.api import migrations as _migrations  # noqa: F401
from evtc.api.attention import Attention, attention
from evtc.api.fuse import fuse
from evtc.api.gemm import MLP, Gemm, Linear, gemm, linear, mlp
from evtc.api.grouped import GroupedGemm, grouped_gemm
from evtc.api.losses import linear_cross_entropy
from evtc.api.moe import MoE, moe
from evtc.api.ragged import per_group, per_row
from evtc.api.scaled import scaled
from evtc.errors import CompileError, EpilogueError, EvtcError, OperandError
from evtc.frontend import TensorSpec, epilogue, trace
from evtc.indices import cols, rows

__all__ = [
    "MLP",
    "Attention",
    "CompileError",
    "EpilogueError",
    "EvtcError",
    "Gemm",
    "GroupedGemm",
    "Linear",
    "MoE",
    "OperandError",
    "TensorSpec",
    "attention",
    "cols",
    "epilogue",
    "epilogues",
    "fuse",
    "gemm",
    "grouped_gemm",
    "linear",
    "linear_cross_entropy",
    "mlp",
    "moe",
    "nn",
    "per_group",
    "per_row",
    "rows",
    "scaled",
    "trace",
]
