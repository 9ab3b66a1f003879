"""A function as a visitor tree of stock CUTLASS 3, for Hopper: a header, and a GEMM that uses it."""

from evtc.api.report import Request
from evtc.tools.export.calls import for_any_tensors, in_its_mode
from evtc.tools.export.evt.header import Header
from evtc.tools.export.evt.tree import Tree
from evtc.tools.export.folder import Contents


def contents(request: Request, name: str) -> Contents:
    with in_its_mode(request):
        header = Header(Tree(for_any_tensors(request)), name)
    files = {f"{name}.cuh": header.text().encode(), f"{name}_gemm.cu": header.gemm().encode()}
    return files, {"name": name, "fields": [[field.name, field.type] for field in header.fields]}
