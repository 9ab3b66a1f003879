"""Each of evtc's folders imports only from earlier ones, and no modules form a cycle. Imports in functions count."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import evtc

ROOT = Path(evtc.__file__).parent
LAYERS = """
    errors private indices ir passes lowering backends runtime compiler frontend operators pytorch api epilogues nn
    transformers
"""
FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(ROOT.rglob("*.py"))
}


def imports():
    """Each module, with each that it imports, and whether that is only for annotations, and so never runs."""
    for module, file in FILES.items():
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        typed = [x for node in nodes if isinstance(node, ast.If) and is_type_checking(node.test) for x in node.body]
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                level = getattr(node, "level", 0)
                package = file.relative_to(ROOT.parent).parts[:-level] if level else ()
                name = ".".join(filter(None, [*package, getattr(node, "module", ""), alias.name]))
                is_module = name in FILES or isinstance(node, ast.Import)
                yield module, name if is_module else name.rpartition(".")[0], node in typed


def is_type_checking(test):
    return getattr(test, "id", "") == "TYPE_CHECKING"


def layer(module):
    """The last has the package itself, which gathers the public names, and the tools, which may use those."""
    folder = f"{module}.".split(".")[1]
    return len(LAYERS.split()) if folder in ("", "tools", "__main__") else LAYERS.split().index(folder)


def test_imports_point_one_way():
    own = [(module, other) for module, other, _ in imports() if other.partition(".")[0] == "evtc"]
    assert [(module, other) for module, other in own if other not in FILES or layer(other) > layer(module)] == []


def test_no_import_hides_a_cycle():
    graph = defaultdict(set)
    for module, other, is_typed in imports():
        graph[module] |= set() if is_typed else {other}
    TopologicalSorter(graph).prepare()


def test_only_the_runtime_imports_cudas_bindings():
    assert {module.split(".")[1] for module, other, _ in imports() if other.partition(".")[0] == "cuda"} == {"runtime"}
