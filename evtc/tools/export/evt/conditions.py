"""What the function's form depends on. A header serves other sizes and numbers only while these hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evtc.api.planner import BoundFunction
from evtc.api.report import Request
from evtc.frontend import TensorSpec, parse
from evtc.frontend.reader import Reader
from evtc.frontend.tracer import Tracer
from evtc.ir import build
from evtc.ir.node import Node, walk
from evtc.operators.ragged.slicing import sources
from evtc.tools.export.calls import fixed_numbers
from evtc.tools.export.evt import functions


class Condition(NamedTuple):
    number: Node  # of run-time numbers, and of inputs' sizes
    value: Any  # a bool stands for the number's truth


def conditions_of(request: Request, bound: BoundFunction) -> list[Condition]:
    settled: list[Node] = []  # the numbers whose values Python was given

    def new_reader(tracer: Tracer, names: set[str]) -> Reader:
        tracer.check_static = settled.append  # type: ignore[method-assign, assignment]
        return Reader(tracer, names)

    ((fn, args, kwargs),), parsed = request.functions, bound.parsed
    accumulator = TensorSpec(parsed.shapes[parsed.graph.inputs[0]], parsed.graph.inputs[0].dtype)
    shapes = parse(fn, accumulator, request.device, args, kwargs, new_reader).shapes

    def of_inputs(node: Node) -> Node:
        """With the size of any other tensor as that of an input which it comes from."""
        new: dict[Node, Node] = {}
        for each in _formula(node):
            if each.op == "size":
                found = sorted(sources(each.args[0], each.attrs[0], shapes), key=lambda x: (x[0].attrs, x[1]))
                is_open = found and shapes.value(each) > 1
                new[each] = build.size(*found[0]) if is_open else build.const(shapes.value(each))
            else:
                new[each] = each.with_args(new[arg] for arg in each.args)
        return new[node]

    def leaves(node: Node) -> Iterator[Condition]:
        for each in _formula(node):
            if each.op in ("size", "number"):
                yield Condition(each, shapes.value(each) if each.op == "size" else bound.numbers[each.attrs[0]])

    wanted = [Condition(*pair) for pair in parsed.binding.conditions]
    wanted += [Condition(node, shapes.value(node)) for node in settled if any(x.op == "size" for x in _formula(node))]
    for name in fixed_numbers(parsed.binding):
        wanted.append(Condition(build.number(name, type(bound.numbers[name])), bound.numbers[name]))
    found = [y for x in wanted for y in ([x] if x.value is not None and _has_cpp(x.number) else leaves(x.number))]
    found = [Condition(of_inputs(number), value) for number, value in found]
    return [each for each in dict.fromkeys(found) if any(leaves(each.number))]


def _formula(node: Node) -> Iterator[Node]:
    return walk([node], stop=lambda each: each.op == "size")


def _has_cpp(number: Node) -> bool:
    steps = [(functions.HOST.get(each.attrs[0]), each) for each in _formula(number) if each.op == "host"]
    return all(text is not None and functions.arity(text) == len(each.args) for text, each in steps)
