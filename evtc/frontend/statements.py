"""Evaluates a function's statements. Branches are taken and loops are unrolled."""

import ast
import enum
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from evtc.frontend import limits
from evtc.frontend.contexts import as_block
from evtc.frontend.expressions import OPERATORS, Expressions
from evtc.frontend.source import FunctionNode
from evtc.frontend.values import Value


class Jump(enum.Enum):
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


class Statements(Expressions):
    """One call of a function. A statement's method gives the jump that it makes, if any."""

    result: Any = None

    def run(self, node: FunctionNode) -> Any:
        if isinstance(node, ast.Lambda):
            return self.value(node.body)
        self.block(node.body)
        return self.result

    def block(self, statements: Sequence[ast.stmt]) -> Jump | None:
        for statement in statements:
            self.at(statement).check_size()
            if jump := getattr(self, type(statement).__name__)(statement):
                return jump
        return None

    def Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def Pass(self, node: ast.Pass) -> None:
        pass

    def Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.value(node.value))

    def AugAssign(self, node: ast.AugAssign) -> None:
        update, target = getattr(operator, f"i{OPERATORS[type(node.op)].rstrip('_')}"), node.target
        if isinstance(target, ast.Subscript):
            owner, key = self.value(target.value), self.value(target.slice)
            old, operand = self.at(target).item(owner, key), self.value(node.value)
            self.at(node).set_item(owner, key, self.evaluator.operate(update, old, operand))
        else:
            old, operand = self.value(target), self.value(node.value)
            self.assign(target, self.at(node).operate(update, old, operand))

    def Return(self, node: ast.Return) -> Jump:
        self.result = node.value and self.value(node.value)
        names = [each for each in _leaves(node.value) if isinstance(each, ast.Name)]
        variables = [(name.id, value) for name in names if isinstance(value := self.Name(name), Value)]
        if variables and not self.place.quiet:
            self.evaluator.returned = variables
        return Jump.RETURN

    def If(self, node: ast.If) -> Jump | None:
        while not self.test(node.test):  # each `elif` nests in the last
            if len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                return self.block(node.orelse)
            node = node.orelse[0]
        return self.block(node.body)

    def For(self, node: ast.For) -> Jump | None:
        return self._repeat(node, self.each(node.target, node.iter, self.value(node.iter)))

    def While(self, node: ast.While) -> Jump | None:
        return self._repeat(node, self.at(node.test).iterate(self._turns(node)))

    def _turns(self, node: ast.While) -> Iterator[None]:
        for _ in range(limits.MAX_WHILE + 1):
            if not self.test(node.test):
                return
            yield None
        raise self.at(node.test).tracer.error(
            f"loops are unrolled, and this `while` passes the limit of {limits.MAX_WHILE:,} iterations",
            "Its condition must become false on static values alone. A longer loop can be a `for`.",
        )

    def _repeat(self, node: ast.For | ast.While, turns: Iterable[Any]) -> Jump | None:
        for _ in turns:
            jump = self.block(node.body)
            if jump in (Jump.BREAK, Jump.RETURN):
                return jump if jump is Jump.RETURN else None
        return self.block(node.orelse)

    def With(self, node: ast.With) -> Jump | None:
        with ExitStack() as blocks:
            for item in node.items:
                manager = self.value(item.context_expr)
                blocks.enter_context(as_block(self.at(item.context_expr), manager))
                if item.optional_vars:
                    self.assign(item.optional_vars, None)
            return self.block(node.body)

    def Break(self, node: ast.Break) -> Jump:
        return Jump.BREAK

    def Continue(self, node: ast.Continue) -> Jump:
        return Jump.CONTINUE

    def Assert(self, node: ast.Assert) -> None:
        if __debug__ and not self.test(node.test):
            message = [self.value(node.msg)] if node.msg else []
            self.at(node.test)
            raise AssertionError(*message)

    def Raise(self, node: ast.Raise) -> None:
        error = self.value(node.exc) if node.exc else RuntimeError("there is no exception to raise again")
        self.at(node)
        raise error

    def FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [(each, self.value(each)) for each in node.decorator_list]
        function: Any = self.closure(node)
        for each, decorator in reversed(decorators):
            function = self.at(each).call(decorator, [function], {})
        self.scope.variables[node.name] = function

    def Import(self, node: ast.Import) -> None:
        for alias in node.names:
            first, *rest = alias.name.split(".")
            module = self.evaluator.import_module(self.place.function, alias.name, (), 0)
            for name in rest if alias.asname else ():
                module = self.evaluator.attribute(module, name)
            self.scope.variables[alias.asname or first] = module

    def ImportFrom(self, node: ast.ImportFrom) -> None:
        names = [alias.name for alias in node.names]
        module = self.evaluator.import_module(self.place.function, node.module or "", names, node.level)
        for alias in node.names:
            self.scope.variables[alias.asname or alias.name] = self.evaluator.attribute(module, alias.name)


def _leaves(node: ast.expr | None) -> Iterator[ast.expr | None]:
    if isinstance(node, ast.Tuple | ast.List):
        for each in node.elts:
            yield from _leaves(each)
    else:
        yield node


@lru_cache(maxsize=512)
def can_evaluate(function: FunctionNode) -> bool:
    """Whether all of a function's syntax is known here. Python itself runs the rest (`match`, `yield`, `nonlocal`)."""
    for node in ast.walk(function):
        if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, ast.Starred):
            name = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", "")
            is_mangled = name.startswith("__") and not name.endswith("__")
            if is_mangled or not hasattr(Statements, type(node).__name__):
                return False
    return True
