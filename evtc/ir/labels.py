"""Short names for nodes, for people to read. `ir.text` has the form that reads back."""

import re

from evtc.ir.node import Node

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "pow": "**"}
_DEPTH = 3


def printable(text: object, width: int = 48) -> str:
    """One line of at most `width` characters."""
    line = "".join(character if character.isprintable() else "?" for character in str(text)[: width + 1])
    return line if len(line) <= width else f"{line[: width - 1]}…"


def shown(name: str) -> str:
    """An input's name, without the number that tells it from another of the same."""
    return re.sub(r"#\d+$", "", name)


def dtype_label(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def number_label(node: Node, depth: int = 0) -> str:
    """A host node, as an expression."""
    if node.op == "size":
        return f"size({node.attrs[0]})"
    if node.op != "host":
        return printable(f"{node.attrs[0]:.6g}" if isinstance(node.attrs[0], float) else node.attrs[0])
    if depth == _DEPTH:
        return "…"
    function, args = node.attrs[0], [number_label(arg, depth + 1) for arg in node.args]
    if function not in _SIGNS or len(args) != 2:
        return f"{function}({', '.join(args)})"
    text = f"{args[0]} {_SIGNS[function]} {args[1]}"
    return f"({text})" if depth else text
