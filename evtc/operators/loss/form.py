"""How a call's graph of matrices runs, forward and backward, for any function. `factored` has a faster way for some."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype, tensors_under, walk
from evtc.ir.schedule import View
from evtc.ir.shapes import Shape, Shapes
from evtc.ir.terms import Term, where
from evtc.operators.loss.sizes import Problem
from evtc.operators.loss.steps import Steps, lies_by_columns
from evtc.passes.autodiff import differentiable, differentiate, primal
from evtc.passes.one_pass import in_one_pass
from evtc.passes.products import join_sums
from evtc.passes.rowwise import CLASSES, POSITIONS, K, M, N, widened
from evtc.passes.simplify import simplify
from evtc.passes.unslice import known_sizes

# Where the backward gets the logits from. If it is "early", it needs none, since the forward has made the gradients.
# That saves them in float32. The others save a few float32 a row, and "stored" each logit in the operands' dtype.
Mode = Literal["recomputed", "stored", "early"]


def substituted(roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
    found: dict[Node, Node] = {}
    for node in walk(roots, stop=new.__contains__):
        found[node] = new.get(node) or node.with_args(found[arg] for arg in node.args)
    return [found[root] for root in roots]


def scaled(x: Term, g: Term) -> Node:
    """What an ignored row adds to a gradient stays 0, even if the loss is then divided by a count of 0."""
    return where(x.equals(0), 0, x * g).node


class Form:
    """`graph` has the call's outputs, and `wanted` are its inputs that get a gradient."""

    def __init__(self, graph: Graph, shapes: Sequence[Shape], wanted: Sequence[Node], seed: int | None, mode: Mode):
        self.wanted, self.seed, self.mode = wanted, seed, mode
        self.shapes = Shapes(dict(zip(graph.tensors, shapes, strict=True)))
        self.graph = join_sums(graph, self.shapes, may_scale=False)
        self.products = [node for node in self.graph.nodes() if node.op == "matmul"]
        self.dtype = self.products[0].args[0].dtype
        self.given = {i: self.input(f"grad{i}", y, self.shapes[y]) for i, y in enumerate(self.graph.outputs)}

    def input(self, name: str, like: Node, shape: Shape) -> Node:
        node = build.tensor(f"<{name}>", like.dtype, len(shape))
        self.shapes[node] = shape
        return node

    def is_wide(self, node: Node) -> bool:
        return self.shapes[node] == (M, N)

    def derivatives(self, y: Node, wanted: Collection[Node]) -> dict[Node, Node]:
        """Those of the sum of `y`."""
        ones = build.expand(build.scalar(1.0, y.dtype), known_sizes(self.shapes[y]))
        return self._gradients(Graph((), (y,)), wanted, {0: ones})

    def _gradients(self, graph: Graph, wanted: Collection[Node], given: Mapping[int, Node]) -> dict[Node, Node]:
        """A value is expanded only where it must be, so that what is the same along a row shows as such."""
        shapes, found = self.shapes, differentiate(graph, self.shapes, wanted, given)

        def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
            if node.op in ("reduce", "matmul", "permute", "reshape"):
                return node.with_args(x if x.is_host else self.expanded(new[x], shapes[x]) for x in old.args)
            if node.op == "add" and [x.op for x in node.args] == ["where", "where"]:  # the two sides of one choice
                (test, a, b), (other, c, d), zero = node.args[0].args, node.args[1].args, Term(node).like(0).node
                if test is other and (b is c is zero or a is d is zero):
                    return build.pointwise("where", test, *((a, d) if b is c is zero else (c, b)))
            return node.args[0] if node.op == "expand" else node

        gradients = simplify(primal(Graph((), tuple(found.values()))).transform(rule))
        return dict(zip(found, join_sums(gradients, shapes, may_scale=False).outputs, strict=True))

    def expanded(self, node: Node, shape: Shape) -> Node:
        return node if self.shapes[node] == shape else build.expand(node, known_sizes(shape))

    @functools.cached_property
    def _rounded(self) -> Graph:
        """Logits that go through memory are rounded where eager rounds them, before anything is made from them."""
        users = self.graph.users()
        ends = [x if (x := users[z][0]) and len(users[z]) == 1 and x.op == "add" else z for z in self.products]
        narrow = {x for x in ends if x.dtype.itemsize == 2 and self.mode != "recomputed"}
        return self.graph.transform(lambda old, node, new: build.cast(node, node.dtype) if old in narrow else node)

    @functools.cached_property
    def _trained(self) -> Graph:
        """With each sum's derivatives by the earlier ones as values of the forward, so no backward sums again."""
        active = differentiable(self._rounded, self.wanted)

        def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
            if node.op != "reduce" or node.attrs != ("sum", 1):
                return node
            read = tensors_under(old.args, stop=lambda x: not self.is_wide(x))
            earlier = [new[x] for x in read if x in active and self.shapes[x] == (M, 1) and self._waits(x)]
            free = {x: self.input(f"earlier{i}_{x.dtype}", x, (M, 1)) for i, x in enumerate(earlier)}
            if not free:
                return node
            kept = {new[x]: new[x] for x in read if not self.is_wide(x)}
            slopes = self.derivatives(substituted(node.args, kept | free)[0], free.values())
            proxy = Term(substituted([node], kept | {x: build.pointwise("detach", x) for x in free})[0])
            for x, own in free.items():
                slope = substituted([slopes[own]], {y: x for x, y in free.items()})[0] if own in slopes else None
                proxy += Term(slope).apply("detach") * Term(x) if slope else 0
            return build.surrogate(node, proxy.node)

        return self._rounded.transform(rule)

    def _waits(self, node: Node) -> bool:
        return any(x.op == "reduce" for x in tensors_under([node]))

    def gradients(self, given: Collection[int]) -> dict[Node, Node]:
        """Of each wanted input. If they are made early, they are in float32, for a seed's gradient of 1."""
        graph = self._trained
        if self.mode == "early" and self.seed is not None:
            found = self.derivatives(graph.outputs[self.seed], self.wanted)
        else:
            found = self._gradients(graph, self.wanted, {i: self.given[i] for i in given})
        gradients = {x: self.expanded(found.get(x) or build.scalar(0.0, x.dtype), self.shapes[x]) for x in self.wanted}
        return {x: widened(y) for x, y in gradients.items()} if self.mode == "early" else gradients

    @functools.cached_property
    def _all(self) -> list[Node]:
        active = differentiable(self.graph, self.wanted)
        given = [i for i, y in enumerate(self.graph.outputs) if y in active and self.seed in (None, i)]
        return [*self.gradients(given).values()]

    @functools.cached_property
    def _is_by_rows(self) -> bool:
        """Whether the backward needs whole rows: to reduce them, or to find which element is the greatest."""
        late, reduced = {*self.given.values()}, set[Node]()
        for node in tensors_under(self._all):
            late.update([node] * (not late.isdisjoint(node.operands)))
            is_sum = node in late and node.op == "reduce" and 1 in node.attrs[1:]
            reduced.update([node] * (is_sum or not reduced.isdisjoint(node.operands)))
            if N in self.shapes[node] and (node in reduced or self._searches([node])):
                return True
        return False

    def _searches(self, nodes: Iterable[Node]) -> int:
        """How many of these look for a row's greatest or least element, which takes a copy of it in float32."""
        return sum(x.op == "eq" and self.is_wide(x) and any(map(self._is_extreme, x.args)) for x in nodes)

    def _is_extreme(self, node: Node) -> bool:
        return not self.is_wide(node) and node.dtype.is_floating_point and self._waits(node)

    @functools.cached_property
    def saved(self) -> list[Node]:
        """What the forward leaves for the backward."""
        if self.mode == "early" or not self.wanted:
            return [*dict.fromkeys(self._all)] if self.wanted else []
        late = {*self.given.values()}
        for node in tensors_under(self._all):
            late.update([node] * (not late.isdisjoint(node.operands)))

        def is_saved(node: Node) -> bool:
            if node.op == "reduce":
                return node not in late and node.attrs[1:] == (1,) and not self._is_by_rows
            return self.mode == "stored" and node in logits

        sources = (self.graph, self.products) if self.dtype.itemsize > 2 else (self._rounded, ())
        logits = {*sources[1]} or {x for x in sources[0].nodes() if x.op == "cast" and self._is_logits(x.args[0])}
        return [node for node in tensors_under(self._all, stop=is_saved) if is_saved(node)]

    def _is_logits(self, node: Node) -> bool:
        return node.op == "matmul" or (node.op == "add" and node.dtype.itemsize == 2)

    def reads(self, given: Collection[int]) -> list[Node]:
        """The inputs that the backward takes."""
        roots = [] if self.mode == "early" else [*self.gradients(given).values()]
        found = {*self.wanted, *walk(roots, stop=self.saved.__contains__)}
        return [node for node in self.graph.inputs if node in found]

    def problem(self, sizes: Mapping[Node, Shape], m: int, n: int, machine: tuple[str, int] | None = None) -> Problem:
        operands = [x for x in self.wanted if x.rank and self.shapes[x][1] >= K]
        features = [sum(sizes[x][1] for x in operands if self.shapes[x][0] == lines) for lines in (M, N)]
        return Problem(m, n, self.dtype.itemsize, features[0], features[1], machine)

    def _problem(self, steps: Steps) -> Problem:
        sizes = {x: steps.views[x].buffer.shape for x in self.wanted}
        return self.problem(sizes, steps.sizes[M], steps.sizes[N], steps.builder.target.machine)

    def held(self, roots: Sequence[Node], known: Collection[Node] = ()) -> int:
        """The bytes that computing these holds for each logit. One product's reductions in one pass hold none."""
        graph = Graph((), tuple(roots))
        graph = graph if known else in_one_pass(graph)
        nodes = [x for x in tensors_under(graph.outputs, stop=known.__contains__) if x not in known]
        wide = [x for x in nodes if self.is_wide(x)]
        logits, operands = [x for x in wide if x.op == "matmul"], {x for z in nodes if z.op == "matmul" for x in z.args}
        waits = any(x.op == "reduce" for x in tensors_under(wide, stop=known.__contains__) if x not in known)
        itemsize = self.dtype.itemsize if self.mode == "early" else compute_dtype(self.dtype).itemsize
        gradients = {x.args[0] if x.op == "permute" else x for x in operands}.intersection(wide)
        return (
            max(len(logits) - (not waits), 0) * itemsize
            + 4 * self._searches(wide)
            + len(gradients) * self.dtype.itemsize
        )

    def early_rows(self, problem: Problem) -> int:
        return problem.rows_with_gradients(self.held([*self.saved, *self._rounded.outputs]))

    def forward(self, steps: Steps, outputs: Collection[int], saves: bool) -> tuple[dict[int, View], list[View]]:
        nodes = {i: self._rounded.outputs[i] for i in outputs}
        saved = self.saved if saves else []
        outs = {node: steps.like(node, "saved") for node in (*saved, *nodes.values())}
        held, problem = self.held([*outs]), self._problem(steps)
        if self.mode == "early" and saved:
            steps.loop(M, self.early_rows(problem) or problem.rows(held), outs)
        elif held and not (self.mode == "stored" and saved):
            steps.loop(M, problem._replace(of_weights=0).rows(held), outs)
        else:
            if self._searches(steps.unknown([*outs])):  # the saved logits then serve for that copy
                steps.compute({node: to for node, to in outs.items() if self.is_wide(node)})
            steps.compute({node: to for node, to in outs.items() if node not in steps.views})
        return {i: outs[node] for i, node in nodes.items()}, [outs[node] for node in saved]

    def backward(self, steps: Steps, given: Collection[int], wanted: Sequence[Node]) -> list[View]:
        """`steps` has what it `reads`, what was `saved`, and the gradients that are `given`."""
        gradients, places = self.gradients(given), [_like(steps, x) for x in wanted]
        roots = [gradients[x] for x in wanted]
        if self.mode == "early" and self.seed is not None:
            g = widened(self.given[self.seed])
            factors = (g if y.rank else build.reshape(g, []) for y in roots)
            roots = [scaled(Term(y), Term(build.convert(g, y.dtype))) for y, g in zip(roots, factors, strict=True)]
        outs = dict(zip(roots, places, strict=True))
        problem, held = self._problem(steps), self.held(roots, steps.views)
        if self.mode == "early":
            steps.compute(outs)
        elif self._is_by_rows:
            steps.loop(M, problem.rows(held), outs)
        else:
            self._by_classes(steps, problem.classes(held, self.mode == "stored"), outs)
        return [to if outs[y] is to else steps.builder.copy(outs[y], to) for y, to in zip(roots, places, strict=True)]

    def _by_classes(self, steps: Steps, width: int, outs: Mapping[Node, View]) -> None:
        """What stays the same along a row is computed first. So is each slice's first class, where that matters."""
        shapes = self.shapes

        def is_read(node: Node) -> bool:
            return node.op in ("convert", "detach") and node.args[0] in steps.views

        last = {y: to for y, to in outs.items() if shapes[y] in ((), (M, 1))}
        sums = [x for x in steps.unknown([*last]) if x.op == "reduce" and N in shapes[x.args[0]]]
        looped = {y: to for y, to in outs.items() if y not in last} | {x: steps.like(x) for x in sums}
        nodes = steps.unknown([*looped])
        read = (x for node in nodes if self.is_wide(node) for x in node.operands if shapes[x] == (M, 1))
        first: dict[Node, View | None] = {x: None for x in read if x in nodes and not is_read(x)}
        roots = [*looped]
        if POSITIONS in nodes and width < steps.sizes[N]:
            classes = steps.read("classes", steps.like(CLASSES, "classes"), (1, N))
            first[CLASSES] = steps.views[classes]
            start = Term(build.slice_(classes, 1, 0, 1))
            moved = {x: Term(CLASSES).equals(Term(x.args[1]) - start).node for x in nodes if x.args[:1] == (CLASSES,)}
            moved |= {x: x for x in (*steps.views, *first)} | {POSITIONS: build.convert(classes, POSITIONS.dtype)}
            del moved[CLASSES]
            roots = substituted(roots, moved)
        steps.compute(first, "by_row")
        steps.views.pop(CLASSES, None)
        steps.loop(N, width, dict(zip(roots, looped.values(), strict=True)))
        steps.views.update(looped)
        steps.compute(last, "by_row")


def _like(steps: Steps, node: Node) -> View:
    """A place for an input's gradient, which lies as the input does."""
    view = steps.views[node]
    name, dtype, shape = f"grad_{view.buffer.name}", view.buffer.dtype, view.buffer.shape
    return (
        steps.empty(name, dtype, *shape[::-1]).permuted((1, 0))
        if lies_by_columns(view)
        else steps.empty(name, dtype, *shape)
    )
