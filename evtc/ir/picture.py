"""A graph in DOT, which Graphviz draws. Tensors are boxes, and numbers are written in the boxes that use them."""

import shutil
import subprocess
from html import escape

from evtc.errors import EpilogueError, EvtcError
from evtc.ir.graph import Graph
from evtc.ir.labels import dtype_label, number_label, printable
from evtc.ir.node import PRODUCTS, VIEWS, Node, walk

MAX_BOXES = 400
_FILLS = {
    **dict.fromkeys(["accumulator", *PRODUCTS], "#ffd9a8"),
    **dict.fromkeys(VIEWS, "#eeeeee"),
    **{"input": "#d6e8ff", "reduce": "#ead9ff", "output": "#cdefd0"},
}


def fits(graph: Graph) -> bool:
    return 0 < len(_drawn(graph)) + len(graph.outputs) <= MAX_BOXES


def to_svg(graph: Graph) -> str:
    if not fits(graph):
        raise EpilogueError(f"a picture shows at most {MAX_BOXES} tensors", advice="Read the graph's text instead.")
    if (dot := shutil.which("dot")) is None:
        raise EvtcError(
            "a picture needs Graphviz, and its `dot` is not on PATH",
            advice="Install it: apt install graphviz, or conda install graphviz.",
        )
    done = subprocess.run([dot, "-Tsvg"], input=to_dot(graph), capture_output=True, encoding="utf-8")
    if done.returncode:
        raise EvtcError(f"Graphviz could not draw the graph: {done.stderr.strip()}")
    return done.stdout


def to_dot(graph: Graph) -> str:
    """Edges enter a box in the order of its arguments."""
    ids = {node: f"n{index}" for index, node in enumerate(_drawn(graph))}
    lines = ["ordering=in; ranksep=0.3", 'node [shape=box style="rounded,filled" fontname=monospace fontsize=12]']
    for node, own in ids.items():
        kind = "accumulator" if node is graph.accumulator else node.op
        lines += [_box(own, _title(node), _note(graph, node), kind)]
        lines += [f"{ids[arg]} -> {own}" for arg in node.args if arg in ids]
    for index, node in enumerate(graph.outputs):
        name = printable(graph.output_names[index] if graph.output_names else "") or f"output{index}"
        lines += [_box(f"out{index}", name, dtype_label(node.dtype), "output"), f"{ids[node]} -> out{index}"]
    return "\n  ".join(["digraph evtc {", *lines]) + "\n}\n"


def _drawn(graph: Graph) -> list[Node]:
    nodes = walk(graph.outputs, stop=lambda node: node.is_host)
    return [node for node in nodes if not node.is_host and (node.op != "scalar" or node in graph.outputs)]


def _box(own: str, title: str, note: str, kind: str) -> str:
    """Graphviz reads entities in a label, and a backslash starts one of its own escapes."""
    title, note = (escape(text).replace("\\", "\\\\") for text in (title, note))
    return f'{own} [label="{title}\\n{note}" fillcolor="{_FILLS.get(kind, "white")}"]'


def _title(node: Node) -> str:
    if node.op in ("input", "call"):
        return printable(node.attrs[0]) or "input"
    if node.op == "scalar":
        return printable(number_label(node.args[0]))
    if node.op == "reduce":
        return f"{node.attrs[0]} over {', '.join(map(str, node.attrs[1:]))}"
    if any(arg.op == "scalar" for arg in node.args):
        args = (number_label(arg.args[0]) if arg.op == "scalar" else "·" for arg in node.args)
        return printable(f"{node.op}({', '.join(args)})")
    return node.op


def _note(graph: Graph, node: Node) -> str:
    origin = graph.origins.get(node)
    variable = f"{printable(origin.variable, 24)}: " if origin and origin.variable and node.op != "input" else ""
    return f"{variable}{dtype_label(node.dtype)}"
