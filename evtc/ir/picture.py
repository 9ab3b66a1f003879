"""A graph as SVG: tensors are boxes in layers, and numbers are written in the boxes that use them."""

from dataclasses import dataclass, field
from html import escape
from itertools import pairwise
from statistics import fmean

from evtc.errors import EpilogueError
from evtc.ir.graph import Graph
from evtc.ir.labels import dtype_label, number_label, printable
from evtc.ir.node import VIEWS, Node, walk

MAX_BOXES = 400
_CHARACTER, _HEIGHT, _PITCH, _GAP, _MARGIN = 7.3, 36, 64, 16, 12  # pixels
_SWEEPS = 4
_FILLS = {"accumulator": "#ffd9a8", "input": "#d6e8ff", "view": "#eeeeee", "reduce": "#ead9ff", "output": "#cdefd0"}


@dataclass(eq=False)
class _Box:
    """One with no title is where an edge crosses a layer."""

    layer: int
    title: str = ""
    note: str = ""
    kind: str = ""
    x: float = 0.0  # of its middle
    above: list["_Box"] = field(default_factory=list)
    below: list["_Box"] = field(default_factory=list)

    @property
    def width(self) -> float:
        return _CHARACTER * max(len(self.title), 0.85 * len(self.note)) + 16 if self.title else 0

    @property
    def top(self) -> int:
        return _MARGIN + self.layer * _PITCH


def fits(graph: Graph) -> bool:
    return 0 < len(_drawn(graph)) + len(graph.outputs) <= MAX_BOXES


def to_svg(graph: Graph) -> str:
    if not fits(graph):
        raise EpilogueError(f"a picture shows at most {MAX_BOXES} tensors", advice="Read the graph's text instead.")
    layers = _layers(graph)
    _arrange(layers)
    boxes = [box for layer in layers for box in layer]
    width, height = max(box.x + box.width / 2 for box in boxes) + _MARGIN, layers[-1][0].top + _HEIGHT + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
            f'viewBox="0 0 {width:.0f} {height}" font-family="monospace" font-size="12" text-anchor="middle">',
            '<rect width="100%" height="100%" fill="white"/>',
            *(_edge(source, box, port) for box in boxes for port, source in enumerate(box.above)),
            *(_box(box) for box in boxes if box.title),
            "</svg>",
        ]
    )


def _drawn(graph: Graph) -> list[Node]:
    nodes = walk(graph.outputs, stop=lambda node: node.is_host)
    return [node for node in nodes if not node.is_host and (node.op != "scalar" or node in graph.outputs)]


def _layers(graph: Graph) -> list[list[_Box]]:
    """Each node lies just above its first use, which keeps an argument beside the op that reads it."""
    nodes = _drawn(graph)
    heights = dict.fromkeys(nodes, 1)
    for node in reversed(nodes):
        for arg in node.args:
            if arg in heights:
                heights[arg] = max(heights[arg], heights[node] + 1)
    last = max(heights.values())
    layers: list[list[_Box]] = [[] for _ in range(last + 1)]
    trails: dict[Node, list[_Box]] = {}  # a node's box, then the crossings that all of its edges share

    def add(box: _Box, sources: list[_Box]) -> _Box:
        layers[box.layer].append(box)
        box.above += sources
        for source in sources:
            source.below.append(box)
        return box

    def reach(node: Node, layer: int) -> _Box:
        trail = trails[node]
        while trail[-1].layer < layer:
            trail.append(add(_Box(trail[-1].layer + 1), [trail[-1]]))
        return trail[layer - trail[0].layer]

    for node in nodes:
        layer = last - heights[node]
        kind = "accumulator" if node is graph.accumulator else "view" if node.op in VIEWS else node.op
        sources = [reach(arg, layer - 1) for arg in node.args if arg in heights]
        trails[node] = [add(_Box(layer, _title(node), _note(graph, node), kind), sources)]
    for index, node in enumerate(graph.outputs):
        name = printable(graph.output_names[index] if graph.output_names else "") or f"output{index}"
        add(_Box(last, name, dtype_label(node.dtype), "output"), [reach(node, last - 1)])
    return layers


def _title(node: Node) -> str:
    if node.op == "input":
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


def _arrange(layers: list[list[_Box]]) -> None:
    """Sweeps up and down, moving each box towards the mean of its neighbours, and then its layer's boxes apart."""
    for layer in layers:
        _spread(layer, [0.0] * len(layer))
    for _ in range(_SWEEPS):
        for side, order in (("below", layers[::-1]), ("above", layers)):
            for layer in order:
                wishes = {box: fmean(each.x for each in getattr(box, side) or [box]) for box in layer}
                layer.sort(key=wishes.__getitem__)
                _spread(layer, [wishes[box] for box in layer])
    left = min(box.x - box.width / 2 for layer in layers for box in layer)
    for layer in layers:
        for box in layer:
            box.x += _MARGIN - left


def _spread(layer: list[_Box], wishes: list[float]) -> None:
    """The mean of pushing overlaps to the right and pushing them to the left has none either."""
    gaps = [(left.width + right.width) / 2 + _GAP for left, right in pairwise(layer)]
    rightwards, leftwards = list(wishes), list(wishes)
    for index, gap in enumerate(gaps):
        rightwards[index + 1] = max(rightwards[index + 1], rightwards[index] + gap)
    for index, gap in reversed(list(enumerate(gaps))):
        leftwards[index] = min(leftwards[index], leftwards[index + 1] - gap)
    for box, right, left in zip(layer, rightwards, leftwards, strict=True):
        box.x = (right + left) / 2


def _edge(source: _Box, box: _Box, port: int) -> str:
    """Edges enter a box in the order of its arguments."""
    x, y = box.x + box.width * ((port + 1) / (len(box.above) + 1) - 0.5), source.top + _HEIGHT
    middle = (y + box.top) / 2
    path = f"M{source.x:.1f} {y}C{source.x:.1f} {middle} {x:.1f} {middle} {x:.1f} {box.top}"
    return f'<path d="{path}{"" if box.title else f"v{_HEIGHT}"}" fill="none" stroke="#555"/>'


def _box(box: _Box) -> str:
    return (
        f'<g transform="translate({box.x:.1f} {box.top})"><rect x="{-box.width / 2:.1f}" width="{box.width:.1f}" '
        f'height="{_HEIGHT}" rx="6" fill="{_FILLS.get(box.kind, "white")}" stroke="#555"/>'
        f'<text y="15" fill="black">{escape(box.title)}</text>'
        f'<text y="29" font-size="10" fill="#555">{escape(box.note)}</text></g>'
    )
