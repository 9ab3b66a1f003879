"""Writes a segment's visitor tree: its nodes, and the loop over a fragment's points that joins them."""

from collections import Counter

from evtc.backends.cuda import analysis
from evtc.backends.cuda.cpp import TYPES, Identifiers, boolean, held_type, indent, literal
from evtc.backends.cuda.nodes import Visitor, Visitors
from evtc.backends.cuda.record import Record
from evtc.ir.node import Node, compute_dtype
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.stage import Segment


class TreeWriter:
    """Adds the tree's parameters to `record`, and keeps their declarations in `fields`."""

    def __init__(self, segment: Segment, visitors: Visitors, exact: frozenset[Node], record: Record) -> None:
        self.segment, self.visitors, self.exact, self.record = segment, visitors, exact, record
        self.names = Identifiers()
        self.fields: list[str] = []
        self.members: dict[Visitor, str] = {}
        self.scalars: dict[Node, str] = {}
        self.sources = {value: visitor for visitor in visitors.sources for value in visitor.values}
        self.rounded = _separately_rounded(segment)
        self.guessed = analysis.guessed_nodes(segment, exact)
        if self.guessed:  # the loop is compiled twice, and must not fuse one product of a sum here and the other there
            self.rounded |= _rival_products(segment)

    def write(self, unroll: int) -> list[str]:
        visitors = self.visitors
        nodes = (*visitors.sources, *visitors.lookups.values(), *visitors.reductions.values(), *visitors.sinks)
        lines = [*map(self._declare, nodes)]
        if self.guessed:
            lines.append("Guess guess;")
        passes = [[visitors.reductions[node] for node in nodes] for nodes in analysis.reduction_passes(self.segment)]
        passes.append(visitors.sinks)
        lines += [
            f"static constexpr int kPasses = {len(passes)}, kUnroll = {unroll};",
            f"static constexpr bool kRowsOnly = {boolean(analysis.writes_only_rows(self.segment))};",
            self._each("", list(self.members)),
        ]
        for number, sinks in enumerate(passes):
            lines += ["", *self._pass(f"Pass<{number}>", sinks)]
        return lines

    def _declare(self, visitor: Visitor) -> str:
        name = self.members[visitor] = self.names.fresh(visitor.hint)
        if visitor.parameter is None:
            return f"{visitor.type} {name};"
        kind, bracket, length = visitor.parameter(self.record).partition("[")
        self.fields.append(f"{kind} {name}{bracket}{length};")
        return f"{visitor.type} {name}{{{{}}, params.{name}}};"

    def _each(self, tag: str, visitors: list[Visitor]) -> str:
        calls = "".join(f" f({self.members[visitor]});" for visitor in visitors)
        return f"template <class Fn> CUTLASS_DEVICE void each({tag}Fn f) {{{calls} }}"

    def _needed(self, values: list[Node]) -> list[Node]:
        return analysis.pass_nodes(values)

    def _pass(self, tag: str, sinks: list[Visitor]) -> list[str]:
        taken = {sink: [_uncast(value, sink) for value in sink.values] for sink in sinks}
        nodes = self._needed([value for values in taken.values() for value in values])
        used = {self.sources[node] for node in nodes if node in self.sources}
        sources = [visitor for visitor in self.visitors.sources if visitor in used]
        before, loop = self._evaluate(nodes, sources)
        after = []
        for sink, values in taken.items():
            result, kind = self.names.fresh(), held_type(sink.dtype or values[0].dtype)
            texts = [self.text[v] if held_type(v.dtype) == kind else f"convert<{kind}>({self.text[v]})" for v in values]
            before.append(f"Fragment<{kind if len(values) == 1 else f'Pair<{kind}>'}> {result};")
            loop.append(f"{result}[i] = {texts[0] if len(values) == 1 else '{' + ', '.join(texts) + '}'};")
            after.append(f"{self.members[sink]}.visit(tile, at, {result});")
        if sent := [self.members[sink] for sink in sinks if sink in self.visitors.sent]:
            after.append(f"send_fragments(tile, at, {', '.join(sent)});")
        loop = ["CUTLASS_PRAGMA_UNROLL", "for (int i = 0; i < 16; ++i) {", *indent(loop), "}"]
        if not self.guessed.isdisjoint(nodes):
            loop = ["guess.visit([&](auto&& math) {", *indent(loop), "});"]
        return [
            self._each(f"{tag}, ", sources + sinks),
            f"template <class Parts> CUTLASS_DEVICE void visit({tag}, Tile<F>& tile, Spot at, Parts const& parts) {{",
            *indent([*before, *loop, *after]),
            "}",
        ]

    def _evaluate(self, nodes: list[Node], sources: list[Visitor]) -> tuple[list[str], list[str]]:
        """The lines before the loop, which hold whatever is the same at every point, and the lines in it."""
        before: list[str] = []
        loop: list[str] = []
        self.text: dict[Node, str] = {}
        self.randoms: dict[Node, str] = {}
        varying: set[Node] = set()

        def fetch(visitor: Visitor, values: tuple[Node, ...]) -> None:
            name = self.names.fresh(visitor.hint)
            before.append(f"auto {name} = {self.members[visitor]}.visit(tile, at);")
            for position, value in enumerate(values):
                self.text[value] = name + "[i]" * (not visitor.uniform) + f"[{position}]" * (len(values) > 1)
                if value.op == "uniform":
                    self.randoms[value], self.text[value] = self.text[value], f"float({self.text[value]})"
            varying.update(() if visitor.uniform else values)

        for visitor in sources:
            fetch(visitor, visitor.values)
        for node in nodes:
            if node in self.text:
                continue
            if node.op == "row_reduce":
                fetch(self.visitors.reductions[node], (node,))
            elif node.op == "part":
                self.text[node] = f"parts[{node.attrs[0]}][i]"
                varying.add(node)
            elif node.op in ("scalar", "load"):
                self.text[node] = self._scalar(node)
            else:
                if node.op == "lookup" or not varying.isdisjoint(node.args):
                    varying.add(node)
                self._compute(node, loop if node in varying else before)
        return before, loop

    def _scalar(self, node: Node) -> str:
        if node.op == "scalar" and node.args[0].op == "const":
            return literal(node.args[0].attrs[0], node.dtype)
        if node not in self.scalars:
            source = node.args[0] if node.op == "scalar" else self.segment.reads[node.attrs[0]].buffer
            assert source is not None
            hint = (
                (source.attrs[0].partition("[")[0] if source.op == "number" else "")
                if isinstance(source, Node)
                else source.name
            )
            name = self.names.fresh(hint)
            self.fields.append(f"{self.record.scalar(source, node.dtype)} {name};")
            self.scalars[node] = f"params.{name}"
        return self.scalars[node]

    def _compute(self, node: Node, lines: list[str]) -> None:
        args, kind = [self.text[arg] for arg in node.args], held_type(node.dtype)
        if node.op == "convert" and compute_dtype(node.args[0].dtype) == compute_dtype(node.dtype):
            self.text[node] = args[0]
            return
        if node.op in ("convert", "cast"):
            expression = f"{node.op}<{kind if node.op == 'convert' else TYPES[node.dtype]}>({args[0]})"
        elif node.op == "lookup":
            expression = f"{self.members[self.visitors.lookups[node]]}.visit(tile, at, i, {args[0]})"
        elif node.op == "lt" and node.args[0].op == "uniform" and node.args[1].op == "scalar":
            expression = f"{self.randoms[node.args[0]]}.below({args[1]})"
        elif node in self.rounded:
            expression = f"__f{node.op}_rn({args[0]}, {args[1]})"
        else:
            primitive = PRIMITIVES[node.op]
            fast = primitive.fast and node.dtype.is_floating_point and node not in self.exact
            expression = "math." * (node in self.guessed) + (primitive.fast if fast else primitive.cuda).format(*args)
        origin = self.segment.origins.get(node)
        name = self.text[node] = self.names.fresh(origin.variable if origin else "")
        lines.append(f"{kind} {name} = {expression};")


def _uncast(value: Node, sink: Visitor) -> Node:
    """A store rounds anyway."""
    return value.args[0] if value.op == "cast" and value.dtype == sink.dtype else value


def _separately_rounded(segment: Segment) -> set[Node]:
    """Products and differences that must stay out of a fused multiply-add, since every use has to see the same bits:
    `x - x.amax()` is 0 at the maximum only then. That maximum may be an earlier kernel's, loaded for each row or
    column."""
    rank, nodes = len(segment.sizes), list(analysis.body(segment))
    source = _sources(nodes)
    users = [node for node in nodes if source[node] is node and node.op != "scalar"]
    uses = Counter([*(source[write.value] for write in segment.writes), *(source[x] for n in users for x in n.args)])

    def is_broadcast(node: Node) -> bool:
        if node.op != "load":
            return node.op == "row_reduce"
        return 0 in segment.reads[node.attrs[0]].strides[rank - 2 : rank]

    floats = [node for node in nodes if node.dtype.is_floating_point]
    logits = set(analysis.logit_nodes(segment))
    products = {node for node in floats if node.op == "mul" and (uses[node] > 1 or node in logits)}
    return products | {node for node in floats if node.op == "sub" and any(is_broadcast(source[x]) for x in node.args)}


def _rival_products(segment: Segment) -> set[Node]:
    """The first of two products that are added."""
    source = _sources(list(analysis.body(segment)), "neg", "abs")
    pairs = ([source[x] for x in node.args] for node in source if node.op in ("add", "sub"))
    return {first for first, second in pairs if first.op == second.op == "mul" and first.dtype.is_floating_point}


def _sources(nodes: list[Node], *also: str) -> dict[Node, Node]:
    """Each node's value, past the ops that change no bit of it, and past `also`."""
    source: dict[Node, Node] = {}
    for node in nodes:
        is_same = node.op in ("convert", "detach", "first", *also) and compute_dtype(
            node.args[0].dtype
        ) == compute_dtype(node.dtype)
        source[node] = source[node.args[0]] if is_same else node
    return source
