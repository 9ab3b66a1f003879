"""Gives the result of each plan's `compile` what its `export` needs."""

from evtc.plans.attention.plan import Attention
from evtc.plans.gemm import _Plan
from evtc.plans.grouped.plan import GroupedGemm
from evtc.plans.mlp import MLP
from evtc.plans.report import exportable

for _kind in (_Plan, GroupedGemm, MLP, Attention):
    _kind.compile = exportable(_kind.compile)  # type: ignore[method-assign]
