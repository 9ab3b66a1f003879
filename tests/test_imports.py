"""Imports between evtc's packages point one way."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import evtc

ROOT = Path(evtc.__file__).parent
# All that the compiler's own parts may know, beside `errors` and `private`.
KNOWS = {
    "errors": set(),
    "private": set(),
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
                level = getattr(node, "level", 0)
                package = file.relative_to(ROOT.parent).parts[:-level] if level else ()
                top, *rest = ".".join(filter(None, [*package, getattr(node, "module", ""), alias.name])).split(".")
                if top == "cuda":
                    found[own].add("<cuda>")
                elif top == "evtc" and rest[:1] != [own]:
                    found[own].add(rest[0] if rest else "__init__")
    return found


def test_imports_point_one_way():
    found = imports()
    beyond = {name: found[name] - known - {"errors", "private"} for name, known in KNOWS.items()}
    assert {name: extra for name, extra in beyond.items() if extra} == {}
    assert [name for name in found if "<cuda>" in found[name]] == ["runtime"]
    # The only cycles: plans enter autograd and torch.compile through `torch_ops`, and a compiled plan exports itself.
    found["plans"] -= {"torch_ops", "export"}
    TopologicalSorter(found).prepare()
