"""Finds the source of a code object, and proves that it is the code that runs.

A file may have been edited since it was loaded, and a line may hold several lambdas, so a candidate counts only if it
compiles to the same bytecode. This module needs the standard library alone.
"""

import __future__

import ast
import inspect
import linecache
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

FunctionNode = ast.FunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_MARKED_LINE = 1 << 24
_compiling = threading.Lock()  # candidates are marked in a shared tree


@dataclass(frozen=True, eq=False)
class Definition:
    node: FunctionNode
    lines: tuple[str, ...]  # the whole file's


def find_definition(code: CodeType, module_globals: dict[str, Any] | None = None) -> Definition | None:
    """The `def` or `lambda` that `code` was compiled from, or None where Python kept no source that can be trusted."""
    for _ in range(2):
        lines = _lines(code.co_filename, module_globals)
        definition = _find(code, lines) if lines else None
        if definition is not None:
            return definition
        linecache.checkcache(code.co_filename)  # the module may have been edited and loaded again
    return None


def _lines(file: str, module_globals: dict[str, Any] | None) -> tuple[str, ...]:
    try:
        return tuple(linecache.getlines(file, module_globals))
    except (SyntaxError, ValueError):  # 3.10 lets a bad encoding through
        return ()


@lru_cache(maxsize=512)
def _find(code: CodeType, lines: tuple[str, ...]) -> Definition | None:
    wanted = _fingerprint(code)
    with _compiling, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw these when the file was loaded
        try:
            imports, functions = _parse(lines)
            # From 3.11, `name.f()` compiles differently if `name` is imported in the same unit. A notebook compiles
            # each statement as a unit, and a file is one whole.
            for header in (imports, []):
                for statement, node in functions.get((code.co_firstlineno, code.co_name), ()):
                    compiled = _compile(header, statement, node, code)
                    if any(_fingerprint(each) == wanted for each in compiled):
                        return Definition(node, lines)
        except (SyntaxError, ValueError, RecursionError):
            pass
    return None


@lru_cache(maxsize=16)
def _parse(lines: tuple[str, ...]) -> tuple[list[ast.stmt], dict[tuple[int, str], list[tuple[ast.stmt, FunctionNode]]]]:
    """A file's imports, and its functions by first line and name, each with the top-level statement that holds it."""
    tree, functions = ast.parse("".join(lines).removeprefix("\ufeff")), defaultdict(list)
    for statement in tree.body:
        for node in ast.walk(statement):
            if isinstance(node, FunctionNode):
                functions[_first_line(node), name_of(node)].append((statement, node))
    return _imports(tree), functions


def _imports(tree: ast.Module) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    stack: list[ast.AST] = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "__future__"):
            found.append(node)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            stack.extend(ast.iter_child_nodes(node))
    return found


def name_of(node: FunctionNode) -> str:
    return "<lambda>" if isinstance(node, ast.Lambda) else node.name


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _compile(header: list[ast.stmt], statement: ast.stmt, node: FunctionNode, like: CodeType) -> list[CodeType]:
    """Compile `node` in its surroundings. A lambda is told from its neighbours by a line number of its own."""
    place = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
    if isinstance(node, ast.Lambda):
        node.lineno, node.end_lineno, node.col_offset, node.end_col_offset = _MARKED_LINE, _MARKED_LINE, 0, 0
    try:
        flags = like.co_flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        module = compile(ast.Module([*header, statement], []), like.co_filename, "exec", flags, dont_inherit=True)
        wanted = name_of(node), _first_line(node)
    finally:
        node.lineno, node.end_lineno, node.col_offset, node.end_col_offset = place
    return [code for code in nested_code(module) if (code.co_name, code.co_firstlineno) == wanted]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and the code of every function inside it."""
    stack = [code]
    while stack:
        code = stack.pop()
        yield code
        stack.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _fingerprint(value: Any) -> Any:
    """All that decides what a code object does. `repr` tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(value, CodeType):
        counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        constants = tuple(map(_fingerprint, value.co_consts))
        return value.co_code, counts, names, constants, value.co_flags & _MEANINGFUL_FLAGS
    return frozenset(map(repr, value)) if isinstance(value, frozenset) else repr(value)
