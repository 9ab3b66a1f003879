"""Imports between evtc's packages point one way."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import evtc

ROOT = Path(evtc.__file__).parent
# All that the compiler's own parts may know, beside `errors`.
KNOWS = {
    "errors": set(),
    "indices": set(),
    "ir": set(),
    "frontend": {"ir", "indices"},
    "passes": {"ir"},
    "codegen": {"ir"},
    "interpreter": {"ir"},
    "runtime": {"ir", "codegen", "<cuda>"},
}


def imports():
    """For each of evtc's packages and top-level modules, the others that it imports, in functions too."""
    found = defaultdict(set)
    for file in ROOT.rglob("*.py"):
        own = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                top, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if top == "cuda":
                    found[own].add("<cuda>")
                elif top == "evtc" and rest[:1] != [own]:
                    found[own].add(rest[0] if rest else "__init__")
    return found


def test_imports_point_one_way():
    found = imports()
    assert {name: extra for name, known in KNOWS.items() if (extra := found[name] - known - {"errors"})} == {}
    assert [name for name in found if "<cuda>" in found[name]] == ["runtime"]
    # A plan enters autograd and torch.compile through `torch_ops`, whose ops run plans. There is no other cycle.
    found["plans"].discard("torch_ops")
    TopologicalSorter(found).prepare()
