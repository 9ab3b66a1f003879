"""Lets pickles of format 1 load. They name plans and calls by modules that are gone, and hold planners, all empty."""

import sys
from types import ModuleType

from evtc.api import attention, gemm, grouped, losses, ragged, report
from evtc.api.planner import Planner
from evtc.compiler.memo import Memo
from evtc.compiler.options import Options

# A plan makes its own planners as it is loaded, so any class will do for those.
_MOVED = {
    "losses": {"linear_cross_entropy": losses.linear_cross_entropy},
    "plans": {},
    "plans.attention": {},
    "plans.attention.plan": {"Attention": attention.Attention, "attention": attention.attention, "_Planner": Planner},
    "plans.calls": {"Planner": Planner},
    "plans.gemm": {"Gemm": gemm.Gemm, "Linear": gemm.Linear, "gemm": gemm.gemm, "linear": gemm.linear},
    "plans.grouped": {},
    "plans.grouped.lists": {"ListPlanner": Planner, "_GroupPlanner": Planner},
    "plans.grouped.plan": {"GroupedGemm": grouped.GroupedGemm, "grouped_gemm": grouped.grouped_gemm,
                           "per_group": ragged.per_group, "_RaggedPlanner": Planner},
    "plans.memo": {"Memo": Memo},
    "plans.mlp": {"MLP": gemm.MLP, "mlp": gemm.mlp, "TwoLayers": Planner, "FirstLayer": Planner},
    "plans.options": {"Options": Options},
    "plans.report": {"Compiled": report.Compiled},
}  # fmt: skip

for _name, _members in _MOVED.items():
    vars(sys.modules.setdefault(f"evtc.{_name}", ModuleType(f"evtc.{_name}"))).update(_members)  # type: ignore[call-overload]
