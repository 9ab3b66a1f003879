"""Three GEMMs with no pass over the logits, where their gradient is a multiple of a softmax but for one class a row.

That is so for any function of a target's logit and of a logsumexp. The first GEMM stores `exp(logit - reference)`, with
0 for the target. Each row's factor, its `share`, goes into the rows for the weight's gradient, and is applied to their
own gradient afterwards. The target's logit is a dot product. Its terms, most of each gradient, are added exactly.

The reference is the target's logit. Where that lets a row's sum grow too large, the device computes the row again
against the greatest logit. That is past a loss of 55, or less if a feature is tiny or a weight huge: 21 for 1e±21.
All gradients must come through one number, or one a row. A bias's gradient does take a pass.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from evtc.ir import build, products
from evtc.ir.graph import Graph
from evtc.ir.node import Node, compute_dtype, tensors_under
from evtc.ir.peaks import peak_of
from evtc.ir.schedule import View
from evtc.ir.terms import Term, where
from evtc.operators.loss.form import Form, scaled, substituted
from evtc.operators.loss.scatter import PADDED, Scatter
from evtc.operators.loss.sizes import Problem
from evtc.operators.loss.steps import Steps, cut
from evtc.passes.one_pass import Softmax, row_sum
from evtc.passes.rowwise import CLASSES, POSITIONS, K, M, N, is_class, widened
from evtc.passes.simplify import simplify

_LIMIT = 2.0**80  # of a row's sum, which leaves room on either side for its products
_REACH = 2.0**100  # of that sum over the row's smallest feature, and times the largest weight
_FAR = 2.0**12  # of a reference, past which the rounding of its product with log2(e) would show
_EMPTY = 2.0**-120  # of a row's sum, under which its share may underflow
_LOG2E = math.log2(math.e)


class _Tail(NamedTuple):
    """What follows for each row. The last three are gradients, for a seed's gradient of 1."""

    outputs: Sequence[Node]
    logit: Node  # the target's
    share: Node  # of each other class's product, over what is stored for it
    chosen: Node  # of the target's product
    even: Node | None  # of every class's product, beside those


def _wide(node: Node) -> Term:
    return Term(widened(node))


def _reduced(kind: str, x: Term, *dims: int) -> Term:
    return Term(build.reduce(kind, x.node, dims))


def _times(a: Node, b: Node) -> Term:
    return _wide(products.multiply(a, [b]))


class Factored(Form):
    @functools.cached_property
    def _parts(self) -> tuple[Node, Node, Node] | None:
        """The logits that are exponentiated, the one-hot mask of the targets, and the logits under that mask."""
        masks = [x for x in self.graph.nodes() if x.args[:1] == (CLASSES,) and self.is_wide(x)]
        if len(self.products) != 1 or len(self.products[0].args) != 2 or len(masks) != 1:
            return None
        for gap in (x.args[0] for x in self.graph.nodes() if x.op == "exp" and self.is_wide(x)):
            if gap.op == "sub" and self.is_wide(x := gap.args[0]) and Softmax(x).gap.node is gap and not self._waits(x):
                x = x.args[2] if x.op == "where" and x.args[0] is masks[0] else x
                return x, masks[0], where(Term(masks[0]), -math.inf, Term(x)).node
        return None

    def suits(self, may_smooth: bool) -> bool:
        """A sum of the logits gives a term that is added after the products, so it must be known to cancel little."""
        if self._parts is None or self.seed is None or not set(self.wanted) <= {*self._operands, self._bias}:
            return False
        x, mask, others = self._parts
        # Far below the target, the others' sum underflows. `against_others` allows for 0, but their own softmax cannot.
        if any(not y or y.op not in ("eq", "add") for y in self.graph.users().get(Softmax(others).total.node, ())):
            return False
        known = {node for y in (x, others) for node in (peak_of(y, [1]), Softmax(y).total.node)}
        if may_smooth and x in (widened(self.products[0]), self._biased):
            known.add(row_sum(Softmax(x).gap).node)
        sums = (node for node in self.graph.nodes() if node.op == "reduce" and self.is_wide(node.args[0]))
        return all(node in known or self._is_picked(node, mask) for node in sums)

    def _is_picked(self, node: Node, mask: Node) -> bool:
        term = node.args[0]
        return node.attrs[0] == "sum" and term.op == "where" and term is where(Term(mask), Term(term.args[1]), 0).node

    @functools.cached_property
    def _operands(self) -> tuple[Node, Node]:
        return self.products[0].args[0], self.products[0].args[1].args[0]

    @functools.cached_property
    def _bias(self) -> Node | None:
        """An input that is only added to the product, which has no other use."""
        users = self.graph.users()

        def next_use(node: Node | None) -> Node | None:
            while node is not None and len(users.get(node, ())) == 1:
                node = users[node][0]
                if node is not None and node.op != "convert":
                    return node if node.op == "add" else None
            return None

        total = next_use(self.products[0])
        columns = (x for x in self.graph.tensors if self.shapes[x] == (1, N))
        return next((x for x in columns if total is not None and next_use(x) is total), None)

    @property
    def _biased(self) -> Node | None:
        nodes = (x for x in self.graph.nodes() if x.op == "add" and self._bias in tensors_under([x]))
        return next(map(widened, nodes), None)

    @functools.cached_property
    def _own(self) -> dict[str, Node]:
        """Inputs for what is in memory: by default, a number for each row."""
        number, operand = widened(self.products[0]), self.products[0]
        own = {name: self.input(name, number, (M, 1)) for name in ("picked", "others", "reference", "gaps", "limit")}
        own |= {name: self.input(name, number, (M, 1)) for name in ("share", "chosen", "even")}
        for name, like, shape in [
            ("index", POSITIONS, (M, 1)),
            ("target", CLASSES, (M, 1)),
            ("headroom", number, (1, 1)),
            ("own", operand, (M, K)),
            ("exponentials", operand, (M, N)),
            ("stored", operand, (M, PADDED)),
            ("entry", operand, (M, 1)),
            ("of_rows", number, (M, K)),
            ("of_weight", number, (PADDED, K)),
            ("of_bias", number, (1, PADDED)),
        ]:
            own[name] = self.input(name, like, shape)
        return own

    @functools.cached_property
    def _at_target(self) -> dict[Node, Node]:
        """An input for each row in the place of each one that varies with the class."""
        varying = (x for x in self.graph.tensors if self.shapes[x] in ((1, N), (M, N)))
        return {x: self.input(f"{x.attrs[0]} at the target", x, (M, 1)) for x in varying}

    @functools.cached_property
    def _slope(self) -> Node:
        """Of each logit, by its product."""
        assert self._parts is not None
        z = widened(self.products[0])
        free = self.input("product", z, (M, N))
        x = simplify(Graph((), (*substituted(self._parts[:1], {self.products[0]: build.convert(free, self.dtype)}),)))
        slope = self.derivatives(x.outputs[0], [free]).get(free) or build.scalar(0.0, z.dtype)
        return substituted([slope], {free: z})[0]

    @functools.cached_property
    def _tail(self) -> _Tail:
        assert self._parts is not None and self.seed is not None
        (x, mask, others), own = self._parts, self._own
        known = {self.products[0]: build.convert(own["picked"], self.dtype), CLASSES: own["target"]}
        known |= {POSITIONS: own["index"], **self._at_target}
        logit, has_one = map(Term, substituted([x, mask], known))
        rest, term = Term(own["others"]), (logit - Term(own["reference"])).apply("exp")
        known |= {peak_of(y, [1]): own["reference"] for y in (x, others)} | {row_sum(Softmax(x).gap).node: own["gaps"]}
        known[Softmax(others).total.node] = (rest + where(has_one, 0, term)).node
        known[Softmax(x).total.node] = (rest + term).node

        def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> Node:
            return known.get(old) or (node.args[0] if old.op == "reduce" and self.is_wide(old.args[0]) else node)

        graph = self.graph.transform(rule)
        *outputs, own_logit = simplify(Graph((), (*graph.outputs, logit.node))).outputs
        found = self.derivatives(outputs[self.seed], [own["others"], own["picked"], own["gaps"]])
        share, chosen = (Term(found.get(own[name]) or rest.like(0).node) for name in ("others", "picked"))
        share = share if N in self.shapes[self._slope] else share * Term(self._slope)
        by_row = [self.expanded(y.node, (M, 1)) for y in (share, chosen)]
        even = found.get(own["gaps"])
        return _Tail(outputs, own_logit, by_row[0], by_row[1], even and self.expanded(even, (M, 1)))

    @functools.cached_property
    def _sums(self) -> dict[Node, str]:
        names = zip((*self._operands, self._bias), ("of_rows", "of_weight", "of_bias"), strict=True)
        return {x: name for x, name in names if x is not None and x in self.wanted}

    @functools.cached_property
    def saved(self) -> list[Node]:
        large = ["stored", "entry"] if self.mode == "stored" else self._sums.values()
        return [self._own[name] for name in ("index", "share", "chosen", *["even"] * bool(self._tail.even), *large)]

    def reads(self, given: Collection[int]) -> list[Node]:
        return [node for node in self.graph.inputs if node in (*self._operands, *self.wanted)]

    def early_rows(self, problem: Problem) -> int:
        return problem.rows_with_gradients(self.dtype.itemsize)

    def forward(self, steps: Steps, outputs: Collection[int], saves: bool) -> tuple[dict[int, View], list[View]]:
        if not saves:
            return super().forward(steps, outputs, saves)
        own, tail, (x, weight) = self._own, self._tail, self._operands
        saved = {node: steps.like(node, node.attrs[0].strip("<>")) for node in self.saved}
        results = {i: steps.like(tail.outputs[i]) for i in outputs}
        if not steps.sizes[M]:  # as a traced program may be given
            return results, [steps.library("zero_.default", view) for view in saved.values()]
        self._targets(steps, saved[own["index"]])
        if self.mode == "stored":  # A row of zeros may have any share, and it needs one to hold the target's term.
            is_empty = (Term(own["others"]) < _EMPTY) & Term(tail.share).equals(0)
            tail = tail._replace(share=where(is_empty, Term(tail.chosen), Term(tail.share)).node)
        wanted = [(tail.share, "share"), (tail.chosen, "chosen"), *([(tail.even, "even")] if tail.even else [])]
        pairs = [*((y, saved[own[name]]) for y, name in wanted), *((tail.outputs[i], results[i]) for i in outputs)]
        outs = dict(pairs)
        if self.mode == "stored":
            # The target's own term joins them, as far as its dtype holds it, so that what is left of it is small.
            ratio = Term(tail.chosen) / Term(tail.share)
            entry = where(ratio.apply("abs") <= Term(own["limit"]) * 4, ratio, 0).node
            self._exponentiate(steps, saved[own["stored"]])
            steps.compute(outs | {entry: saved[own["entry"]]}, "shares")
            steps.library("scatter_.src", saved[own["stored"]], 1, saved[own["index"]], saved[own["entry"]])
        else:
            stored, share = own["exponentials"], Term(tail.share)
            sums = {
                "of_rows": _times(stored, weight),
                "of_weight": _times(build.transpose(stored), self._narrowed(_wide(x) * share)),
                "of_bias": _reduced("sum", _wide(stored) * share, 0),
            }
            for name in self._sums.values():
                view, shape = saved[own[name]], self.shapes[own[name]]
                outs[sums[name].node] = cut(view, shape, PADDED, 0, steps.sizes[N])
                if PADDED in shape and (rest := steps.sizes[PADDED] - steps.sizes[N]):
                    steps.library("zero_.default", cut(view, shape, PADDED, steps.sizes[N], rest))
            problem = self._problem(steps)
            steps.loop(M, self.early_rows(problem) or problem.rows(self.dtype.itemsize), outs, self._exponentiate)
        for node, view in pairs:
            if outs[node] is not view:
                steps.builder.copy(outs[node], view)
        return results, [*saved.values()]

    def _narrowed(self, x: Term) -> Node:
        return x.node if x.node.dtype == self.dtype else build.cast(x.node, self.dtype)

    def _targets(self, steps: Steps, index: View) -> None:
        """Their logits, and the limit of each row's sum. A row with no target borrows one, which is not masked."""
        assert self._parts is not None
        own, (x, weight), target = self._own, map(_wide, self._operands), Term(self._parts[1].args[1])
        has_one = is_class(self._parts[1])
        chosen = where(has_one, target, _reduced("amax", where(has_one, target, 0), 0)).node
        _, steps.views[own["target"]] = steps.compute(
            {build.convert(chosen, torch.int64): index, chosen: None}, "targets"
        )
        steps.views[own["index"]] = index
        for node, picked in self._at_target.items():
            whole = steps.views[node].expanded((steps.sizes[M], steps.sizes[N]))
            steps.views[picked] = steps.library("gather.out", whole, 1, index, out=steps.like(picked))

        count = Term(build.scalar(build.host("float", float, build.known(N)), x.node.dtype))
        largest = _reduced("amax", weight.apply("abs"), 0, 1)
        headroom = where(largest > _REACH / count, count.apply("log"), 0)  # where a sum of weights could overflow
        steps.views[own["headroom"]], _ = steps.compute({headroom.node: None, largest.node: None}, "largest")
        steps.views[own["own"]] = steps.gather(steps.views[self._operands[1]], index)
        picked = row_sum(x * _wide(own["own"])).node
        smallest = _reduced("amin", where(x.equals(0), math.inf, x.apply("abs")), 1)
        limit = (smallest.apply("minimum", 1 / largest) * _REACH).apply("clamp_max", _LIMIT)
        nodes = {own["picked"]: picked, own["limit"]: limit.node}
        nodes[self._tail.logit] = substituted([self._tail.logit], {own["picked"]: picked})[0]
        if self._tail.even:
            mean = row_sum(x * _reduced("sum", weight, 0)) / count
            if self._bias is not None:  # exact where all classes are masked with one large number
                peak = _reduced("amax", bias := _wide(self._bias), 1)
                mean += Term(
                    steps.read("mean_bias", steps.one((peak + row_sum(bias - peak) / count).node, "mean"), (1, 1))
                )
            nodes[self.input("mean", picked, (M, 1))] = mean.node
        steps.views.update(zip(nodes, steps.compute(dict.fromkeys(nodes.values()), "target_logits"), strict=True))
        for node in (own["own"], *nodes.values()):
            del steps.views[node]

    def _exponentiate(self, steps: Steps, whole: View | None = None) -> None:
        assert self._parts is not None
        own, x, logit = self._own, Term(self._parts[0]), Term(self._tail.logit)
        is_target = Term(CLASSES).equals(Term(own["target"]))
        stored = cut(whole or steps.like(own["stored"], "exponentials"), (M, PADDED), PADDED, 0, steps.sizes[N])
        others, reference = (steps.like(own[name], name) for name in ("others", "reference"))

        def results(exponent: Term) -> dict[Node, View]:
            values = where(is_target, -math.inf, exponent).apply("exp2")
            sloped = values * Term(self._slope) if N in self.shapes[self._slope] else values
            return {self._narrowed(sloped): stored, row_sum(values).node: others}

        # bfloat16 hides the error of taking one instruction for two.
        first = results(x * _LOG2E - logit * _LOG2E if self.dtype.itemsize == 2 else (x - logit) * _LOG2E)
        in_range = (Term([*first][1]) + 1 <= Term(own["limit"])) & (logit.apply("abs") <= _FAR)
        rows = Term(build.cast(build.reshape(build.iota(build.known(M)), [build.known(M), 1]), torch.int32))
        end, last = steps.empty("end", torch.int32, 1), _reduced("amax", where(in_range, 0, rows + 1), 0)
        steps.compute(
            first | {where(in_range, logit, 0).node: reference, last.node: end.laid_out((1, 1), (1, 1))}, "exponentials"
        )

        # With one group, the device decides how many rows are computed again, which may be none.
        a, weight = (steps.views[node] for node in self._operands)
        b = weight.permuted((1, 0)).expanded((1, *weight.buffer.shape[::-1]))
        greatest = _reduced("amax", where(is_target, -math.inf, x), 1).apply("maximum", logit) + Term(own["headroom"])
        steps.ragged({greatest.node: reference}, self.products[0], a, b, end, "greatest")
        steps.views |= {own["exponentials"]: stored, own["others"]: others, own["reference"]: reference}
        steps.ragged(results((x - Term(own["reference"])) * _LOG2E), self.products[0], a, b, end, "exponentials_again")
        if self._tail.even:
            count = Term(build.scalar(build.host("float", float, build.known(N)), x.node.dtype))
            gaps = (Term(self.input("mean", x.node, (M, 1))) - Term(own["reference"])) * count
            steps.views[own["gaps"]] = steps.one(gaps.node, "gaps")

    def backward(self, steps: Steps, given: Collection[int], wanted: Sequence[Node]) -> list[View]:
        assert self.seed is not None
        own, (x, weight), is_stored = self._own, self._operands, self.mode == "stored"
        g = Term(build.convert(self.given[self.seed], compute_dtype(self.dtype)))
        share, chosen = Term(own["share"]), Term(own["chosen"])
        even = Term(own["even"]) if self._tail.even else None
        stored, entry, found = own["exponentials"], _wide(own["entry"]), {}
        if is_stored:
            steps.views[stored] = cut(steps.views[own["stored"]], (M, PADDED), PADDED, 0, steps.sizes[N])
        if others := [node for node in wanted if node is not x]:
            found = self._of_columns(steps, others, g, even)
        if x in wanted:
            found[x] = steps.views[own["own"]] = steps.gather(steps.views[weight], steps.views[own["index"]])
            total = _times(stored, weight) if is_stored else Term(own["of_rows"])
            total = total * share + _wide(own["own"]) * (chosen - share * entry if is_stored else chosen)
            if even is not None:
                steps.one((sums := _reduced("sum", _wide(weight), 0)).node, "sums")
                total += even * sums
            steps.compute({scaled(total, g): found[x]}, "input_gradient")
        return [found[node] for node in wanted]

    def _of_columns(self, steps: Steps, wanted: Sequence[Node], g: Term, even: Term | None) -> dict[Node, View]:
        """The gradients of the weight and of the bias."""
        own, (x, weight), found = self._own, self._operands, {}
        share, chosen, stored, entry = Term(own["share"]), Term(own["chosen"]), own["exponentials"], _wide(own["entry"])
        if (
            self.mode == "stored"
        ):  # Each row takes its own gradient, but only as a part of the greatest, to stay in range.
            g = where(share.equals(0) & chosen.equals(0), 0, g)
            greatest = _reduced("amax", g.apply("abs"), 0) if steps.sizes[M] else g.like(1)
            part = g / (g := where(greatest > 0, greatest, 1))
            share, chosen, even = share * part, chosen * part, even and even * part
            steps.compute(dict.fromkeys(y.node for y in (g, share, chosen)), "shares")
        scatter = Scatter(steps, own["index"], chosen)
        for node in wanted:
            rows = _wide(x) if node is weight else g.like(1)
            spread = even and _reduced("sum", even * rows, 0)
            if spread is not None:
                steps.one(spread.node, "sums")

            def finished(total: Term, spread: Term | None = spread) -> Node:
                return scaled(total if spread is None else total + spread, g)

            if self.mode == "stored" and node is weight:
                left = self._narrowed(rows * share)
                rest = steps.one(self._narrowed(rows * chosen - entry * _wide(left)), "rest")
                found[node] = scatter.rows(rest, self.dtype)
                total = _times(build.transpose(stored), left) + _wide(steps.read("targets", found[node], (N, K)))
                steps.compute({finished(total): found[node]}, "weight_gradient")
                continue
            sums, factor = steps.views.get(own[self._sums[node]]), chosen
            if sums is None:
                sums, factor = steps.like(own["of_bias"]), chosen - share * entry
                columns = _reduced("sum", _wide(stored) * share, 0).node
                steps.library("zero_.default", sums)
                steps.compute({columns: cut(sums, (1, PADDED), PADDED, 0, steps.sizes[N])}, "sums")
            if node is weight:
                found[node] = scatter.multiples(factor, steps.views[x], sums, finished, node.dtype)
            else:
                ones = steps.library("fill_.Scalar", steps.empty("ones", self.dtype, steps.sizes[M], 1), 1)
                found[node] = scatter.multiples(factor, ones, sums.permuted((1, 0)), finished, node.dtype).permuted(
                    (1, 0)
                )
        return found
