"""A function as a visitor tree of stock CUTLASS 3, for Hopper: a header, and a GEMM that uses it."""

from evtc.export.calls import in_its_mode, plan_again
from evtc.export.evt.header import Header
from evtc.export.evt.tree import Tree
from evtc.export.folder import Contents
from evtc.plans.report import Request


def contents(request: Request, name: str) -> Contents:
    with in_its_mode(request):
        header = Header(Tree(plan_again(request)), name)
    files = {f"{name}.cuh": header.text().encode(), f"{name}_gemm.cu": header.gemm().encode()}
    return files, {"name": name, "fields": [[field.name, field.type] for field in header.fields]}
