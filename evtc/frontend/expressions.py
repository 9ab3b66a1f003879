"""Evaluates Python's expressions: static parts give their values, and the rest adds to the graph."""

import ast
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FunctionType
from typing import TYPE_CHECKING, Any

from evtc.errors import Origin
from evtc.frontend.objects import Inner
from evtc.frontend.parameters import Parameters
from evtc.frontend.source import FunctionNode, name_of
from evtc.frontend.values import static

if TYPE_CHECKING:
    from evtc.frontend.evaluator import Evaluator

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is_", ast.IsNot: "is_not"},
}


@dataclass(frozen=True)
class Code:
    """The code that is being evaluated: `function` itself, or one that is defined inside it."""

    function: FunctionType
    name: str
    lines: Sequence[str]  # empty where there is no source
    quiet: bool  # a library's code, whose errors and nodes belong to the user's line that called it

    def origin(self, line: int, start: int = 0, end: int | None = None) -> Origin:
        """`start` and `end` count UTF-8 bytes, as the AST does."""
        text = _trimmed(self.lines[line - 1]) if 0 < line <= len(self.lines) else ""
        if not text.isascii():
            start, end = (len(text.encode()[:count].decode(errors="ignore")) for count in (start, end))
        file = self.function.__code__.co_filename
        return Origin(file, line, self.name, text, start, len(text) if end is None else end)


@lru_cache(maxsize=16)
def _trimmed(line: str) -> str:
    """Cached so that the many origins on one long line share its text."""
    return line.rstrip("\r\n").removeprefix("\ufeff")


@dataclass
class Scope:
    variables: dict[str, Any]
    parameters: Parameters | None  # None for a comprehension
    parent: "Scope | None" = None


@dataclass(frozen=True, eq=False)
class Closure(Inner):
    node: FunctionNode
    place: Code
    scope: Scope
    defaults: dict[str, Any]
    evaluator: "Evaluator"

    @property
    def __name__(self) -> str:
        return self.place.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.evaluator.call(self, args, kwargs)


class Expressions:
    """Has one method for each kind of expression, named after the AST's class."""

    def __init__(self, evaluator: "Evaluator", place: Code, scope: Scope) -> None:
        self.evaluator, self.place, self.scope = evaluator, place, scope

    def value(self, node: ast.expr) -> Any:
        return getattr(self, type(node).__name__)(node)

    def at(self, node: ast.expr | ast.stmt) -> "Evaluator":
        """The evaluator, once it knows that `node` is what it works on next."""
        if not self.place.quiet:
            end = node.end_col_offset if node.end_lineno == node.lineno else None
            self.evaluator.tracer.origin = self.place.origin(node.lineno, node.col_offset, end)
        return self.evaluator

    def test(self, node: ast.expr) -> bool:
        value = self.value(node)
        return self.at(node).truth(value)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope.variables[target.id] = value
            if not self.place.quiet:
                self.evaluator.name_value(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            for each, item in zip(target.elts, self._unpack(target, value), strict=True):
                self.assign(each.value if isinstance(each, ast.Starred) else each, item)
        elif isinstance(target, ast.Subscript):
            owner, key = self.value(target.value), self.value(target.slice)
            self.at(target).set_item(owner, key, value)
        else:
            raise self.at(target).reader.side_effect("an attribute")

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> list[Any]:
        items, count = list(self.at(target).contents(value)), len(target.elts)
        star = next((i for i, each in enumerate(target.elts) if isinstance(each, ast.Starred)), None)
        if star is not None and len(items) >= count - 1:
            stop = len(items) - (count - 1 - star)
            return [*items[:star], items[star:stop], *items[stop:]]
        if len(items) != count:
            raise ValueError(f"{len(items)} values cannot be unpacked into {count} targets")
        return items

    def closure(self, node: FunctionNode) -> Closure:
        parameters, given = Parameters.of_syntax(node.args), node.args.defaults
        names = (*parameters.positional[len(parameters.positional) - len(given) :], *parameters.keyword_only)
        pairs = zip(names, (*given, *node.args.kw_defaults), strict=True)
        defaults = {name: self.value(default) for name, default in pairs if default is not None}
        return Closure(node, replace(self.place, name=name_of(node)), self.scope, defaults, self.evaluator)

    Lambda = closure

    def each(self, target: ast.expr, source: ast.expr, items: Any) -> Iterator[Any]:
        """One turn of a loop for each of `items`, the value of `source`."""
        for item in self.at(source).iterate(items):
            self.assign(target, item)
            yield item

    def Constant(self, node: ast.Constant) -> Any:
        return node.value

    def Name(self, node: ast.Name) -> Any:
        scope: Scope | None = self.scope
        while scope is not None:
            if node.id in scope.variables:
                return scope.variables[node.id]
            scope = scope.parent
        code, evaluator = self.place.function.__code__, self.at(node)
        if self.scope.parent is None and node.id in code.co_varnames and node.id not in code.co_names:
            raise UnboundLocalError(f"the variable {node.id!r} has no value yet")
        return evaluator.global_value(self.place.function, node.id)

    def NamedExpr(self, node: ast.NamedExpr) -> Any:
        value, scope = self.value(node.value), self.scope
        while scope.parameters is None and scope.parent is not None:
            scope = scope.parent
        Expressions(self.evaluator, self.place, scope).assign(node.target, value)
        return value

    def _chain(self, node: ast.BinOp | ast.Attribute | ast.Subscript | ast.Call) -> Any:
        """`a + b + ...` and `x.f().g()...` nest to the left, more deeply than Python lets a function recurse."""
        links: list[Any] = []
        first: Any = node
        while type(first) in _LEFT:
            links.append(first)
            first = getattr(first, _LEFT[type(first)])
        value = self.value(first)
        for link in reversed(links):
            value = self._link(link, value)
        return value

    BinOp = Attribute = Subscript = Call = _chain

    def _link(self, node: ast.BinOp | ast.Attribute | ast.Subscript | ast.Call, left: Any) -> Any:
        if isinstance(node, ast.BinOp):
            right = self.value(node.right)
            return self.at(node).operate(getattr(operator, OPERATORS[type(node.op)]), left, right)
        if isinstance(node, ast.Attribute):
            return self.at(node).attribute(left, node.attr)
        if isinstance(node, ast.Subscript):
            key = self.value(node.slice)
            return self.at(node).item(left, key)
        args, kwargs = self._items(node.args), self._keywords(node)
        if left is super and not args and self.scope.parameters:
            args = [self.scope.variables[name] for name in ("__class__", self.scope.parameters.positional[0])]
        return self.at(node).call(left, args, kwargs)

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            evaluator = self.at(keyword.value)
            for name, each in ({keyword.arg: value} if keyword.arg else evaluator.mapping(value)).items():
                if name in kwargs:
                    raise TypeError(f"the keyword {name!r} is given twice")
                kwargs[name] = each
        return kwargs

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                value = self.value(node.value)
                items.extend(self.at(node).contents(value))
                self.evaluator.tracer.check_length(len(items))
            else:
                items.append(self.value(node))
        return items

    def UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return not self.test(node.operand)
        operand = self.value(node.operand)
        return self.at(node).operate(getattr(operator, OPERATORS[type(node.op)]), operand)

    def BoolOp(self, node: ast.BoolOp) -> Any:
        for operand in node.values[:-1]:
            value = self.value(operand)
            if self.at(operand).truth(value) == isinstance(node.op, ast.Or):
                return value
        return self.value(node.values[-1])

    def Compare(self, node: ast.Compare) -> Any:
        left, result = self.value(node.left), True
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            if not self.at(node).truth(result):
                break
            right = self.value(comparator)
            if isinstance(op, ast.In | ast.NotIn):
                result = self.at(node).contains(right, left) == isinstance(op, ast.In)
            else:
                result = self.at(node).operate(getattr(operator, OPERATORS[type(op)]), left, right)
            left = right
        return result

    def IfExp(self, node: ast.IfExp) -> Any:
        return self.value(node.body if self.test(node.test) else node.orelse)

    def Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def List(self, node: ast.List) -> Any:
        return self._items(node.elts)

    def Set(self, node: ast.Set | ast.SetComp) -> Any:
        items = self._items(node.elts) if isinstance(node, ast.Set) else self.ListComp(node)
        return self.at(node).call(set, [items], {})

    SetComp = Set

    def Dict(self, node: ast.Dict) -> Any:
        result = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                other = self.value(value)
                result.update(self.at(value).mapping(other))
            else:
                name = static(self.value(key))
                self.at(key).identify(name)
                result[name] = self.value(value)
        return result

    def Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.value, node.values))

    def FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.value(node.value)
        if node.conversion >= 0:
            value = self.at(node).call({"s": str, "r": repr, "a": ascii}[chr(node.conversion)], [value], {})
        spec = self.value(node.format_spec) if node.format_spec else ""
        return self.at(node).call(format, [value, spec], {})

    def GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp) -> Iterator[Any]:
        return (inner.value(node.elt) for inner in self._comprehension(node.generators))

    def ListComp(self, node: ast.ListComp | ast.SetComp) -> Any:
        return list(self.GeneratorExp(node))

    def DictComp(self, node: ast.DictComp) -> Any:
        loop = self._comprehension(node.generators)
        pairs = [(static(inner.value(node.key)), inner.value(node.value)) for inner in loop]
        self.at(node).identify([key for key, _ in pairs])
        return dict(pairs)

    def _comprehension(self, loops: Sequence[ast.comprehension]) -> Iterator["Expressions"]:
        inner = Expressions(self.evaluator, self.place, Scope({}, None, self.scope))
        return inner._loop(loops, self.value(loops[0].iter))

    def _loop(self, loops: Sequence[ast.comprehension], items: Any) -> Iterator["Expressions"]:
        for _ in self.each(loops[0].target, loops[0].iter, items):
            if all(map(self.test, loops[0].ifs)):
                yield from self._loop(loops[1:], self.value(loops[1].iter)) if loops[1:] else [self]


_LEFT = {ast.BinOp: "left", ast.Attribute: "value", ast.Subscript: "value", ast.Call: "func"}
