"""A graph as text that reads back. Equal graphs have the same text, which is therefore a program's identity.

    %accum: bfloat16[2] = input["accum"]()
    %1: bfloat16[0] = scalar(0.5)
    %2: bfloat16[2] = mul(%accum, %1)
    inputs %accum
    accumulator %accum
    return %2

A line gives a node's dtype, a tensor's rank, then its op, attrs and arguments. Attrs and constants are JSON.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import torch

from evtc.errors import EvtcError
from evtc.ir import build, operators, products
from evtc.ir.graph import Graph
from evtc.ir.host import FUNCTIONS
from evtc.ir.node import MAX_RANK, REDUCTIONS, Node, walk
from evtc.ir.primitives import PRIMITIVES, kind_of

_STRING = r'"(?:[^"\\]|\\.)*"'
_NODE = re.compile(rf'(%\w+): (\w+)(?:\[(\d+)\])? = (\w+)(\[(?:{_STRING}|[^"\[\]{{])*\])?\(([^()]*)\)(?: +#.*)?')
_LIST = re.compile(r"(inputs|accumulator|seed|return)(?: ([^#]*))?(?:#.*)?")
_HOST_TYPES = {kind.__name__: kind for kind in (bool, int, float)}


def to_text(graph: Graph, notes: bool = False) -> str:
    """With `notes`, comments name the user's variables and lines; the text is then no identity."""
    lists = {
        "inputs": graph.inputs,
        "accumulator": [graph.accumulator] if graph.accumulator else [],
        "seed": [graph.seed] if graph.seed else [],
        "return": graph.outputs,
    }
    names: dict[Node, str] = {}
    lines: list[str] = []
    taken: set[str] = set()
    for node in walk(node for nodes in lists.values() for node in nodes):
        if node.op == "const":
            names[node] = json.dumps(node.attrs[0])
            continue
        own = node.attrs[0] if node.op in ("input", "number") else ""
        names[node] = f"%{own if own.isascii() and own.isidentifier() and own not in taken else len(lines)}"
        taken.add(own)
        lines.append(_line(node, names) + (_note(graph, node) if notes else ""))
    lines += [f"{word} {', '.join(names[node] for node in nodes)}" for word, nodes in lists.items() if nodes]
    if notes and graph.outputs and graph.output_names:
        lines[-1] += _comment(", ".join(graph.output_names))
    return "\n".join(lines)


def _line(node: Node, names: dict[Node, str]) -> str:
    kind = node.dtype.__name__ if node.is_host else f"{str(node.dtype).removeprefix('torch.')}[{node.rank}]"
    attrs = json.dumps(node.attrs) if node.attrs else ""
    return f"{names[node]}: {kind} = {node.op}{attrs}({', '.join(names[arg] for arg in node.args)})"


def _note(graph: Graph, node: Node) -> str:
    origin = graph.origins.get(node)
    if origin is None or not origin.line:
        return ""
    return _comment(f"{origin.variable}, line {origin.line}" if origin.variable else f"line {origin.line}")


def _comment(text: str) -> str:
    return "  # " + "".join(character if character.isprintable() else "?" for character in text)


def from_text(text: str) -> Graph:
    """The graph that `to_text` wrote. Anything that is not a well-typed graph is an `EvtcError`."""
    reader = _Reader()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            reader.read(line.strip())
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise EvtcError(f"line {number} of the graph's text is malformed ({error}): {line[:200]!r}") from None
    lists = reader.lists
    inputs, roles = lists.get("inputs", ()), [lists.get(word, ()) for word in ("accumulator", "seed")]
    leaves = {node for node in reader.nodes.values() if node.op in ("input", "number")}
    if "return" not in lists or any(node.is_host for node in lists["return"]):
        raise EvtcError("the graph's text must return tensors")
    if leaves != {*inputs, *roles[0], *roles[1]} or any(len(role) > 1 or (role and role[0].is_host) for role in roles):
        raise EvtcError("the graph's text must list its inputs, with at most one accumulator and one seed")
    return Graph(inputs, lists["return"], *(role[0] if role else None for role in roles))  # type: ignore[arg-type]


class _Reader:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.lists: dict[str, tuple[Node, ...]] = {}
        self.run_time: set[Node] = set()  # numbers that depend on a parameter, and so cannot be sizes

    def read(self, line: str) -> None:
        if match := _NODE.fullmatch(line):
            name, dtype, rank, op, attrs, args = match.groups()
            _require(name not in self.nodes, f"{name} is defined twice")
            node = Node(op, self.operands(args), json.loads(attrs or "[]"), _dtype(dtype, rank), int(rank or 0))
            _require(node.rank <= MAX_RANK and self.well_typed(node), "its arguments, attrs and type do not fit its op")
            if op == "number" or (op == "host" and not self.run_time.isdisjoint(node.args)):
                self.run_time.add(node)
            self.nodes[name] = node
        elif match := _LIST.fullmatch(line):
            _require(match[1] not in self.lists, f"'{match[1]}' comes twice")
            self.lists[match[1]] = self.operands(match[2] or "")
        else:
            _require(not line or line.startswith("#"), "it is neither a node nor a list")

    def operands(self, text: str) -> tuple[Node, ...]:
        words = [word.strip() for word in text.split(",")] if text.strip() else []
        nodes = tuple(self.nodes[word] if word.startswith("%") else build.const(json.loads(word)) for word in words)
        _require(all(node.op != "const" or node.dtype in _HOST_TYPES.values() for node in nodes), "expected a number")
        return nodes

    def well_typed(self, node: Node) -> bool:
        if node.op in PRIMITIVES:
            return _fits_primitive(node)
        argument_pattern, attr_pattern, fits = _OPS[node.op]
        arguments = "".join(
            "t" if not arg.is_host else "s" if arg.dtype is int and arg not in self.run_time else "n"
            for arg in node.args
        )
        attrs = "".join({str: "w", int: "i"}.get(type(attr), "?") for attr in node.attrs)
        return bool(
            re.fullmatch(argument_pattern, arguments) and re.fullmatch(attr_pattern, attrs) and fits(node, *node.args)
        )


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def _dtype(name: str, rank: str | None) -> Any:
    dtype = _HOST_TYPES.get(name) if rank is None else vars(torch).get(name)
    _require(isinstance(dtype, type if rank is None else torch.dtype), f"{name} is not a dtype")
    return dtype


def _fits_primitive(node: Node) -> bool:
    primitive, args = PRIMITIVES[node.op], node.args
    if len(args) != primitive.arity or any(arg.is_host for arg in args):
        return False
    dtypes = [torch.bool if node.op == "where" else args[-1].dtype] + [args[-1].dtype] * (len(args) - 1)
    typed = [arg.dtype for arg in args] == dtypes and kind_of(dtypes[-1]) in primitive.takes
    return typed and node is build.pointwise(node.op, *args)


def _fits_product(node: Node) -> bool:
    (parts, *sides), count = node.attrs, len(node.args)
    if count != 1 + parts + sides[0] + sides[1] * parts if sides else count % (1 + parts):
        return False
    return node is products.with_scales(products.matmul(products.summands(node), node.dtype), products.scales_of(node))


def _has_dims(x: Node, dims: tuple[int, ...]) -> bool:
    return all(0 <= dim < x.rank for dim in dims) and len(set(dims)) == len(dims)


# For each op: patterns for its arguments (t: tensor, s: size, n: other number) and its attrs (w: word, i: int), and
# what else must hold.
_OPS: dict[str, tuple[str, str, Callable[..., bool]]] = {
    "number": ("", "w", lambda n: n.is_host),
    "known": ("", "[i?]", lambda n: n.is_host and n is build.known(*n.attrs)),
    "size": ("t", "i", lambda n, x: n.dtype is int and _has_dims(x, n.attrs)),
    "host": ("[sn]+", "w", lambda n, *numbers: n.is_host and n.attrs[0] in FUNCTIONS),
    "input": ("", "w", lambda n: not n.is_host),
    "scalar": ("[sn]", "w?", lambda n, value: not n.is_host and not n.rank and n.attrs in ((), ("reciprocal",))),
    "convert": ("t", "", lambda n, x: not n.is_host and n.rank == x.rank),
    "cast": ("t", "", lambda n, x: not n.is_host and n.rank == x.rank),
    "iota": ("s", "", lambda n, size: n is build.iota(size)),
    "bound": ("", "i", lambda n: n in (build.bound(0), build.bound(1))),
    "random": ("ts*", "ii?", lambda n, seed, *sizes: n is build.random(seed, sizes, *n.attrs)),
    "reshape": ("ts*", "", lambda n, x, *sizes: n is build.reshape(x, sizes)),
    "expand": ("ts*", "", lambda n, x, *sizes: n is build.expand(x, sizes) and n.rank >= x.rank),
    "permute": ("t", "i*", lambda n, x: n is build.permute(x, n.attrs) and sorted(n.attrs) == list(range(x.rank))),
    "slice": ("tss", "ii", lambda n, x, *sizes: (n.dtype, n.rank) == (x.dtype, x.rank) and _has_dims(x, n.attrs[:1])
              and n.attrs[1] != 0),
    "cat": ("t+", "i", lambda n, *xs: all((x.dtype, x.rank) == (n.dtype, n.rank) for x in xs)
            and _has_dims(n, n.attrs)),
    "take": ("ttt?", "", lambda n, table, *indices: n is build.take(table, *indices) and table.rank > 0
             and all(x.rank > 0 and x.dtype in (torch.int32, torch.int64) for x in indices)),
    "matmul": ("tt+", "i|iii", lambda n, *xs: n.attrs[0] > 0 and min(x.rank for x in xs) >= 2 and _fits_product(n)),
    "call": ("[tsn]+", "ww", lambda n, *xs: n is operators.call(n.attrs[0], n.attrs[1], xs)
             and operators.operator_of(n) is not None),
    "result": ("t", "i", lambda n, call: call.op == "call" and n is operators.result(call, *n.attrs)),
    "surrogate": ("tt", "", lambda n, value, proxy: n is build.surrogate(value, proxy) and n.dtype == proxy.dtype),
    "reduce": ("t", "wi*", lambda n, x: n.attrs[0] in REDUCTIONS and _has_dims(x, n.attrs[1:])
               and n is build.reduce(n.attrs[0], x, n.attrs[1:])),
}  # fmt: skip
