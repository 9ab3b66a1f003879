"""Stages as visitor trees in text, each from a store or a reduction down to what it reads."""

from collections import Counter
from collections.abc import Iterator, Sequence

from evtc.ir.labels import dtype_label, number_label, printable
from evtc.ir.node import Node, walk
from evtc.ir.stage import Access, PartialReduce, Segment, Stage, Store

_HEIGHT = 12  # a taller tree is cut, so that a long chain does not run off the page
_LOADS = {(False, False): "scalar load", (False, True): "row broadcast", (True, False): "column broadcast"}


def stages_text(stages: Sequence[Stage]) -> str:
    lines = []
    for number, stage in enumerate(stages, 1):
        for segment in stage.segments:
            product = (
                f"a product over K = {' + '.join(str(each.depth) for each in segment.factors)}"
                if segment.a
                else "no product"
            )
            lines += [f"stage {number}: {' × '.join(map(str, segment.sizes))} elements, {product}"]
            lines += [f"  {line}" for line in _Trees(segment).lines()]
    return "\n".join(lines)


class _Trees:
    """A value that is used twice is computed once, so it is written once, under a name."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        roots = [write.value for write in segment.writes]
        nodes = [node for node in walk(roots, stop=lambda node: node.is_host) if not node.is_host]
        uses = Counter([*roots, *(arg for node in nodes for arg in _children(node))])
        heights: dict[Node, int] = {}
        self.names: dict[Node, str] = {}
        for node in nodes:
            height = 1 + max((heights[arg] for arg in _children(node)), default=0)
            if height >= _HEIGHT or (height > 1 and uses[node] > 1):
                self.names[node], height = f"%{len(self.names) + 1}", 1
            heights[node] = height

    def lines(self) -> Iterator[str]:
        for node, name in self.names.items():
            yield f"{name} = {self._label(node)}"
            yield from self._branches(_children(node), "")
        for write in self.segment.writes:
            yield _write_label(write)
            yield from self._branches([write.value], "")

    def _branches(self, nodes: list[Node], margin: str) -> Iterator[str]:
        for index, node in enumerate(nodes, 1):
            joint, below = ("└─ ", "   ") if index == len(nodes) else ("├─ ", "│  ")
            yield margin + joint + (self.names.get(node) or self._label(node))
            if node not in self.names:
                yield from self._branches(_children(node), margin + below)

    def _label(self, node: Node) -> str:
        if node.op == "part":
            return "accumulator" + f", part {node.attrs[0]}" * (len(self.segment.b) > 1)
        if node.op == "scalar":
            return f"scalar {number_label(node.args[0])}"
        if node.op == "load":
            read, rank = self.segment.reads[node.attrs[0]], len(self.segment.sizes)
            varies = bool(read.strides[rank - 2]), bool(read.strides[rank - 1])
            return f"{_LOADS.get(varies, 'load')} {_place(read)}"
        origin = self.segment.origins.get(node)
        notes = [printable(origin.variable), f"line {origin.line}"] if origin and origin.line else []
        label = {
            "row_reduce": f"{node.attrs[:1] and node.attrs[0]} over the row",
            "cast": f"round to {dtype_label(node.dtype)}",
            "convert": f"convert to {dtype_label(node.dtype)}",
        }.get(node.op, node.op)
        return f"{label}  # {', '.join(filter(None, notes))}" if notes else label


def _children(node: Node) -> list[Node]:
    return [arg for arg in node.args if not arg.is_host]


def _write_label(write: Store | PartialReduce) -> str:
    if isinstance(write, Store):
        return f"store {_place(write.to)}"
    axes = " and ".join(["rows"] * write.over_rows + ["columns"] * write.over_cols)
    return f"{write.kind} over each tile's {axes}, into {_place(write.to[0])}"


def _place(access: Access) -> str:
    assert access.buffer is not None
    offset = f", from element {access.offset}" if access.offset else ""
    return f"{printable(access.buffer.name)} ({dtype_label(access.buffer.dtype)}{offset})"
