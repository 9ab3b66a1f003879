"""One program can serve several groups of a launch. Each gets a copy with its own buffers, numbers and randomness."""

from dataclasses import replace

from evtc.ir import build
from evtc.ir.accesses import with_accesses
from evtc.ir.node import Node, walk
from evtc.ir.stage import Access, Program, Segment
from evtc.passes.ragged import RANDOM_STEP


def number_name(name: str, group: int) -> str:
    return f"{name}[{group}]"


def for_group(program: Program, group: int, own_numbers: bool) -> Program:
    buffers = {buffer: replace(buffer) for buffer in (*program.buffers, *program.temporaries)}

    def copied(segment: Segment) -> Segment:
        nodes = list(walk(write.value for write in segment.writes))
        seeds = {segment.reads[node.attrs[0]].buffer for node in nodes if node.op == "uniform"}

        def moved(access: Access) -> Access:
            offset = access.offset + group * RANDOM_STEP * (access.buffer in seeds)
            return Access(access.buffer and buffers[access.buffer], offset, access.strides, access.terms)

        renames = own_numbers and any(node.op == "number" for node in nodes)
        return with_accesses(_renamed(segment, nodes, group) if renames else segment, moved)

    stages = tuple(replace(stage, segments=tuple(map(copied, stage.segments))) for stage in program.stages)
    return Program(
        tuple(map(buffers.__getitem__, program.buffers)), tuple(map(buffers.__getitem__, program.temporaries)), stages
    )


def _renamed(segment: Segment, nodes: list[Node], group: int) -> Segment:
    new: dict[Node, Node] = {}
    for node in nodes:
        if node.op == "number":
            new[node] = build.number(number_name(node.attrs[0], group), node.dtype)
        else:
            new[node] = node.with_args(new[arg] for arg in node.args)
    writes = tuple(replace(write, value=new[write.value]) for write in segment.writes)
    return replace(segment, writes=writes, origins={new[x]: at for x, at in segment.origins.items() if x in new})
