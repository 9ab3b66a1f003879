"""Takes the checks out of a program that is only timed, and would fail them, or that repeats another's work.

No address depends on a check: a lookup clamps its index.
"""

from dataclasses import replace
from typing import TypeVar

from evtc.ir.node import Node, walk
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.stage import PartialReduce, Program, Segment, Store
from evtc.ir.sweep import Sweep

Write = TypeVar("Write", bound=Store | PartialReduce)


def unchecked(program: Program) -> Program:
    stages = (replace(stage, segments=tuple(map(_segment, stage.segments))) for stage in program.stages)
    return replace(program, stages=tuple(stages))


def unchecked_sweep(sweep: Sweep) -> Sweep:
    exact = tuple(map(_write, sweep.exact))
    return replace(sweep, segment=_segment(sweep.segment), exact=exact, score=_value(sweep.score))


def _segment(segment: Segment) -> Segment:
    return replace(segment, writes=tuple(map(_write, segment.writes)))


def _write(write: Write) -> Write:
    return replace(write, value=_value(write.value))


def _value(value: Node) -> Node:
    new: dict[Node, Node] = {}
    for node in walk([value], stop=lambda node: node.op == "scalar"):
        if node.op in PRIMITIVES and PRIMITIVES[node.op].fault:
            new[node] = new[node.args[0]]
        else:
            new[node] = node if node.op == "scalar" else node.with_args(new[arg] for arg in node.args)
    return new[value]
