"""Turns a graph's regions into steps: each is lowered to kernels, or left to PyTorch if it is a plain product."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from evtc.compiler.builder import Builder, contiguous, own_buffer
from evtc.compiler.operands import check_scales
from evtc.compiler.target import Settings, Target, has_float32_product, may_store
from evtc.errors import OperandError
from evtc.ir import build, stage
from evtc.ir.graph import Graph
from evtc.ir.node import Node, tensors_under, walk
from evtc.ir.operators import Place, operator_of
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.products import scales_of, summands, view_chain
from evtc.ir.schedule import View
from evtc.ir.shapes import Shapes
from evtc.ir.stage import Buffer, Product, Program
from evtc.lowering.lower import lower
from evtc.passes.autodiff import Names
from evtc.passes.partition import Outputs, Region, Write, partition

_PITCH = 64
Aliases = Collection[tuple[int, Node]]  # (an output's position, the input whose very tensor it is)


@dataclass(frozen=True)
class Lowering:
    """One product's graph with its buffers. Called with a target, it gives the program, which runs on `views`."""

    graph: Graph
    product: Product | None
    inputs: Mapping[Node, Buffer]
    outputs: tuple[Buffer, ...]
    aliases: Aliases
    views: tuple[View, ...]

    def __call__(self, target: stage.Target) -> Program:
        return lower(self.graph, self.product, self.inputs, self.outputs, target, self.aliases)


def add_graph(
    builder: Builder,
    graph: Graph,
    shapes: Shapes,
    inputs: Mapping[Node, View],
    outputs: Sequence[View | Buffer],
    aliases: Aliases = (),
    settings: Settings | None = None,
    classes: int = 0,
) -> list[View]:
    """Adds the steps that compute a graph, and gives its outputs. Each goes to its view, or is made like its buffer.

    An operator that adds a graph of its own gives `settings` for it. A product with `classes` columns holds logits:
    it is summed in one order whatever its size, and the rows of a temporary as wide are padded for wide loads.
    Such a graph holds one value for each logit between its kernels, since a loss has counted its bytes.
    """
    target = replace(builder.target, settings=settings or builder.target.settings)
    return _Scheduler(builder, target, graph, shapes, inputs, classes).run(outputs, aliases)


class _Scheduler:
    def __init__(
        self, builder: Builder, target: Target, graph: Graph, shapes: Shapes, inputs: Mapping[Node, View], classes: int
    ) -> None:
        self.builder, self.target, self.graph, self.shapes = builder, target, graph, shapes
        self.settings, self.classes = target.settings, classes
        self.written = dict(inputs)
        self.views: dict[Node, View] = {}
        self.targets: dict[Write, View] = {}
        self.read_results: dict[Node, list[Node]] = defaultdict(list)

    def run(self, outputs: Sequence[View | Buffer], aliases: Aliases) -> list[View]:
        settings, builder = self.settings, self.builder
        layouts = [to if isinstance(to, View) else View(-1, to) for to in outputs]
        dense = {i for i, to in enumerate(layouts) if to.has_layout(contiguous("", to.buffer.dtype, to.buffer.shape))}
        is_one = not settings.has_library and not settings.is_listed
        asked = Outputs(dense, settings.may_pass, settings.may_join, is_one, are_few=self.classes > 0)
        self.cut = partition(self.graph, self.shapes, asked)
        is_abreast = settings.is_listed and all(region.writes for region in self.cut.regions)  # a `call` has none
        launches = self._abreast() if is_abreast else [[region] for region in self.cut.regions]
        # A later step might read what an earlier one has overwritten, so such outputs are copied into place last.
        is_direct = len(launches) == 1 and all(_is_direct(self.graph.outputs[i]) for i in self.cut.unwritten)
        is_direct = is_direct and not any(_is_read_apart(launches[0], *alias) for alias in aliases)
        late = set() if is_direct else {position for position, _ in aliases}
        self.aliases = () if late else aliases
        self.outputs = [_as_new(to.buffer) if i in late else outputs[i] for i, to in enumerate(layouts)]
        for node in tensors_under(self.graph.outputs):
            if node.op == "result":
                self.read_results[node.args[0]].append(node)
        for regions in launches:
            self._add(regions)
        claimed: set[Node] = set()
        for position in self.cut.unwritten:
            node, to = self.graph.outputs[position], self.outputs[position]
            view, source = self.view(node), view_chain(node)[0]
            is_free = isinstance(to, Buffer) and (source.op != "result" or source not in claimed)
            if is_free and (source.op == "input" or view.has_layout(layouts[position].buffer)):
                self.outputs[position] = view
                claimed.add(source)
            elif view is not to:
                builder.copy(view, self._output(position))
        return [
            builder.copy(self._output(i), layouts[i]) if i in late else self._output(i) for i in range(len(outputs))
        ]

    def _output(self, position: int) -> View:
        to = self.outputs[position]
        to = self.outputs[position] = to if isinstance(to, View) else self.builder.allocate(to)
        return to

    def _abreast(self) -> list[list[Region]]:
        """The regions that wait equally long, and can share a kernel."""
        levels: dict[Node, int] = {}
        launches: dict[Any, list[Region]] = defaultdict(list)
        for region in self.cut.regions:
            operands = region.product.operands if region.product else []
            stored = (self.cut.stored.get(node, node) for operand in operands for node in view_chain(operand))
            level = max((levels.get(node, 0) for node in (*stored, *region.reads.values())), default=0) + 1
            levels.update((write.node, level) for write in region.writes)
            # The two operands' gradients have shapes that suit different tiles.
            kind = (
                [x.dtype for x in operands[:2]],
                self.settings.is_backward and operands and operands[0].op != "permute",
            )
            launches[level, bool(operands), repr(kind)].append(region)
        return [launches[key] for key in sorted(launches)]

    def view(self, node: Node) -> View:
        """Of a value that is in memory, or is a view of one that is."""
        if node not in self.views:
            chain = view_chain(node)
            holders = [self.cut.stored.get(each, each) for each in chain]
            start = max(i for i, each in enumerate(holders) if each in self.written and each.dtype == node.dtype)
            view = self.builder.reshaped(self.written[holders[start]], self.shapes[chain[start]])
            for each in chain[start + 1 :]:
                view = view.through(each, self.shapes) or self.builder.reshaped(view, self.shapes[each])
            self.views[node] = view
        return self.views[node]

    def _operand(self, node: Node) -> View:
        source = view_chain(node)[0]
        if self.settings.is_backward and source.op == "input":  # or each product would copy an expanded gradient
            buffer = self.written[source].buffer
            if any(n > 1 and not stride for n, stride in zip(buffer.shape[-2:], buffer.strides[-2:], strict=True)):
                self.written[source] = self.builder.copy(self.written[source])
        return self.view(node)

    def _add(self, regions: Sequence[Region]) -> None:
        builder, product = self.builder, regions[0].product
        if product is not None and product.op == "call":
            return self._call(product)
        for region, write in [(each, write) for each in regions for write in each.writes]:
            to = self._temporary(write.node, region) if write.output is None else self._output(write.output)
            self.written.setdefault(write.node, to)
            self.targets[write] = to
        is_plain = product is not None and all(map(self._plain_result, regions))
        if product is not None and is_plain and self._multiply(product, self._plain_result(regions[0])):
            return None
        lowerings = [self._lowering(region if self.classes else self._after_library(region)) for region in regions]
        lowerings = _equally_aligned(lowerings) if len(lowerings) > 1 else lowerings
        views = [view for each in lowerings for view in each.views]
        slots = {self.targets[write].slot for region in regions for write in region.writes}
        is_plain = is_plain and (self.settings.has_library or self.settings.is_backward)
        target = self.target
        if product is not None and self.classes and self.shapes[product][-1] == self.classes:
            target = replace(target, settings=replace(self.settings, options=self.settings.options.unsplit))
        program = target.build(
            lowerings,
            [buffer for each in lowerings for buffer in each.outputs],
            [None if view.slot in slots else builder.example(view) for view in views],
            name="gemm" if is_plain else "",
            is_plain=is_plain,
            dtypes=[node.dtype for each in lowerings for node in each.graph.nodes()],
        )
        return builder.launch(program, views)

    def _temporary(self, node: Node, region: Region) -> View:
        origin = self.graph.origins.get(node) or self.graph.origins.get(node.args[0] if node.args else node)
        buffer = contiguous((origin and origin.variable) or "value", node.dtype, self.shapes[node])
        # On a CPU with AMX, PyTorch's bfloat16 product would read the padding.
        if self.classes and self.target.machine and buffer.shape[1:] == (self.classes,):
            buffer = replace(buffer, strides=(self.classes + -self.classes % _PITCH, 1))
        work = tensors_under([node], stop=lambda x: x is region.product or x in region.reads or x in self.written)
        return self.builder.allocate(replace(buffer, approximate=is_rough(work)))

    def _plain_result(self, region: Region) -> View | None:
        """Where a region's product lies, if writing that is all that it does."""
        chain = view_chain(region.writes[0].node)
        if len(region.writes) > 1 or chain[0] is not region.product:
            return None
        view: View | None = self.targets[region.writes[0]]
        for node in reversed(chain[1:]):
            if view is None or node.op in ("slice", "expand"):
                return None
            if node.op == "permute":
                view = view.permuted([node.attrs.index(dim) for dim in range(node.rank)])
            elif node.op == "reshape":
                view = view.reshaped(self.shapes[node.args[0]])
        return view

    def _multiply(self, product: Node, out: View | None) -> bool:
        """By PyTorch, if that is the better way."""
        if len(product.args) > 2 or product.dtype != product.args[0].dtype or out is None:
            return False
        a, b = map(self._operand, product.args)
        if len(b.buffer.shape) == 2:  # the batches are just more rows
            rows = (math.prod(a.buffer.shape[:-1]),)
            flat, flat_out = a.reshaped(rows + a.buffer.shape[-1:]), out.reshaped(rows + b.buffer.shape[-1:])
            a, out = (flat, flat_out) if flat and flat_out else (a, out)
        if not self.target.prefers_library(a.buffer, b.buffer):
            return False
        self.builder.library("mm.out" if len(out.buffer.shape) == 2 else "matmul.out", a, b, out=out)
        return True

    def _after_library(self, region: Region) -> Region:
        """Where evtc's mainloop is the slower way, PyTorch multiplies in float32, and what is left reads that."""
        product = region.product
        if product is None or len(summands(product)) > 1 or any(part.rank > 2 for part in product.args[1:]):
            return region
        a, *parts = map(self._operand, product.args[: 1 + product.attrs[0]])
        shape, rows = self.shapes[product], math.prod(a.buffer.shape[:-1])
        flat = a.reshaped((rows, a.buffer.shape[-1]))
        if flat is None or not all(self.target.is_behind_library(flat.buffer, b.buffer) for b in parts):
            return region
        written = sum(math.prod(self.shapes[write.node]) for write in region.writes)
        if not may_store(math.prod(shape), written) or not has_float32_product(a.buffer.dtype):
            return region
        whole, start = self.builder.allocate(contiguous("accum", torch.float32, shape)), 0
        for b in parts:
            out, start = whole.laid_out((rows, b.buffer.shape[1]), (shape[-1], 1), start), start + b.buffer.shape[1]
            if b.buffer.dtype == torch.float32:
                self.builder.library("mm.out", flat, b, out=out)
            else:
                self.builder.library("mm.dtype_out", flat, b, torch.float32, out=out)
        holder = build.tensor(f"<slot {whole.slot}>", torch.float32, product.rank)
        self.written[holder] = whole
        return replace(region, product=None, reads={**region.reads, product: holder})

    def _call(self, node: Node) -> None:
        numbers = self._numbers([arg for arg in node.args if arg.is_host])
        views = [numbers[arg] if arg.is_host else self.view(arg) for arg in node.args]
        results = {each.attrs[0]: each for each in self.read_results[node]}
        positions = {self.graph.outputs[i]: i for i in reversed(self.cut.unwritten)}

        def place(result: Node) -> Place:
            if (position := positions.get(result)) is None:
                return Place()
            overwritten = {x for i, x in self.aliases if i == position}
            return Place(self.outputs[position], [i for i, arg in enumerate(node.args) if arg in overwritten])

        found = operator_of(node).schedule(self.builder, node, views, {i: place(x) for i, x in results.items()})
        self.written.update((each, found[index]) for index, each in results.items())

    def _numbers(self, roots: Sequence[Node]) -> dict[Node, Node]:
        """With each size worked out. The serial number keeps apart those that happen to be equal."""
        new: dict[Node, Node] = {}
        for node in walk(roots, stop=lambda node: node.op == "size"):
            is_size = node.op == "size"
            known = is_size and Node("known", (), (self.shapes.value(node), len(new)), int)
            new[node] = known or (node.with_args(new[arg] for arg in node.args) if node.args else node)
        return new

    def _lowering(self, region: Region) -> Lowering:
        """The region as a graph of its own, whose accumulator is an input."""
        reads, product = region.reads, region.product
        names = Names(Graph(tuple(node for node in reads if node.op == "input"), ()))
        roots = [write.node for write in region.writes]
        nodes = tensors_under(roots, stop=lambda node: node in reads or node is product)
        inner = [node for node in nodes if node not in reads and node is not product]
        new = self._numbers([arg for node in inner for arg in node.args if arg.is_host])
        inputs: dict[Node, View] = {}
        for node, holder in reads.items():
            view = self.builder.reshaped(self.written[holder], self.shapes[node])
            own = node if node.op == "input" else build.tensor(names.new(view.buffer.name), holder.dtype, node.rank)
            inputs[own], new[node] = view, build.convert(own, node.dtype)
        accumulator, buffers = None, None
        operands: list[View] = []
        if product is not None:
            accumulator = new[product] = build.tensor(names.new("accum"), product.dtype, product.rank)
            buffers, operands = self._product(product)
        for node in inner:
            new[node] = node.with_args(new[arg] for arg in node.args)
        origins = {new[node]: origin for node in nodes if (origin := self.graph.origins.get(node))}
        seed = self.graph.seed if self.graph.seed in inputs else None
        declared = (*([accumulator] if accumulator else []), *inputs)
        graph = Graph(
            declared, tuple(map(new.__getitem__, roots)), accumulator, seed, (), origins, self.graph.may_round
        )
        outputs = [self.targets[write] for write in region.writes]
        positions = [write.output for write in region.writes]
        aliases = [(positions.index(i), node) for i, node in self.aliases if i in positions and node in inputs]
        given = {node: own_buffer(view) for node, view in inputs.items()}
        views = (*operands, *inputs.values(), *outputs)
        return Lowering(graph, buffers, given, tuple(map(own_buffer, outputs)), aliases, views)

    def _product(self, node: Node) -> tuple[Product, list[View]]:
        """Its buffers, with their batches broadcast, and their views."""
        batch, products = self.shapes[node][:-2], []
        for a, parts in summands(node):
            views = [self._operand(x) for x in (a, *parts)]
            if any(view.buffer.shape[-2] != views[0].buffer.shape[-1] for view in views[1:]):
                shapes = " and ".join(f"`{view.buffer.name}` {view.buffer.shape}" for view in views)
                raise OperandError(f"{shapes} cannot be multiplied")
            products.append([view.expanded(batch + view.buffer.shape[-2:]) for view in views])
        products = [views for views in products if views[0].buffer.shape[-1]] or products[:1]
        first, *more = (Product(own_buffer(a), tuple(map(own_buffer, b))) for a, *b in products)
        scales = [self.view(x).expanded(batch + self.shapes[x][-2:]) if x else None for x in scales_of(node)]
        whole = replace(first, more=tuple(more), scales=tuple(own_buffer(x) if x else None for x in scales))
        if scales:  # an exported program can be given any sizes
            operands = whole.a, *whole.b
            check_scales([f"`{x.name}`" for x in operands], operands, whole.scales, False)
        return whole, [*(view for views in products for view in views), *filter(None, scales)]


def is_rough(work: Sequence[Node]) -> bool:
    """Eager rounds each 16-bit value, so no more is lost if they are approximate, however they are then stored."""
    return all(x.dtype.itemsize <= 2 for x in work if x.op in PRIMITIVES and PRIMITIVES[x.op].fast)


def _is_direct(output: Node) -> bool:
    """Whether it is a result of a call that reads only inputs, and so can tell which of them it overwrites."""
    return output.op == "result" and all(arg.op == "input" for arg in output.args[0].operands)


def _is_read_apart(regions: Sequence[Region], output: int, node: Node) -> bool:
    """Whether a launch reads an input other than in the epilogue that overwrites it."""
    products = (region.product for region in regions if region.product and region.product.op == "matmul")
    others = (region for region in regions if all(write.output != output for write in region.writes))
    is_operand = any(view_chain(x)[0] is node for product in products for x in product.operands)
    return is_operand or any(node in region.reads.values() for region in others)


def _as_new(buffer: Buffer) -> Buffer:
    return contiguous(f"new_{buffer.name}", buffer.dtype, buffer.shape)


def _equally_aligned(lowerings: Sequence[Lowering]) -> list[Lowering]:
    """A tensor that is unaligned in one region counts as unaligned in all, so that they can share their code."""

    def buffers(each: Lowering) -> tuple[Buffer, ...]:
        return (*(each.product.buffers if each.product else ()), *each.inputs.values(), *each.outputs)

    def has_aligned_rows(x: Buffer) -> bool:
        steps = (stride for size, stride in zip(x.shape, x.strides, strict=True) if size > 1 and stride > 1)
        return 0 in x.shape or (x.aligned and not any(step * x.dtype.itemsize % 16 for step in steps))

    unaligned = {x.name for each in lowerings for x in buffers(each) if not has_aligned_rows(x)}

    def marked(x: Buffer) -> Buffer:
        return replace(x, aligned=False) if x.name in unaligned else x

    def marked_product(x: Product) -> Product:
        return replace(x, a=marked(x.a), b=tuple(map(marked, x.b)), more=tuple(map(marked_product, x.more)))

    return [
        replace(
            each,
            product=each.product and marked_product(each.product),
            inputs={node: marked(x) for node, x in each.inputs.items()},
            outputs=tuple(map(marked, each.outputs)),
        )
        for each in lowerings
    ]
