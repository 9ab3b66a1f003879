"""Writes a tree of stock visitors as C++: its types, and the function that builds their arguments."""

import math
from collections import Counter
from pathlib import Path
from string import Template
from typing import NamedTuple

import torch

from evtc.backends.cuda.cpp import indent
from evtc.errors import EpilogueError
from evtc.ir.node import Node, walk
from evtc.tools.export.calls import identifiers
from evtc.tools.export.evt import functions
from evtc.tools.export.evt.conditions import conditions_of
from evtc.tools.export.evt.tree import Argument, EvtNode, Tree
from evtc.tools.export.folder import FORMAT

_TYPES = {
    torch.float32: "float",
    torch.float16: "cutlass::half_t",
    torch.bfloat16: "cutlass::bfloat16_t",
    torch.float8_e4m3fn: "cutlass::float_e4m3_t",
    torch.float8_e5m2: "cutlass::float_e5m2_t",
    torch.int8: "int8_t",
    torch.bool: "uint8_t",
}
_MOST_STAGED = 72  # bytes a point: at 128 × 16 points, the mainloop still has two stages of 32 KiB
_FREE = ("accumulator", "number", "scalar")  # cost nothing to visit twice


class Member(NamedTuple):
    name: str
    type: str
    note: str = ""
    default: str = "0"


class Written(NamedTuple):
    type: str
    arguments: str


class Header:
    def __init__(self, tree: Tree, name: str) -> None:
        self.tree, self.name = tree, name
        self.order: list[EvtNode] = [*walk([*tree.sinks, tree.root])]  # type: ignore[list-item]
        loads = [visitor.detail for visitor in self.order if visitor.kind in ("scalar", "row", "column", "load")]
        matrices = [visitor.detail for visitor in self.order if visitor.kind == "load"]
        # One matrix goes through the collective's own C, which has the best pipeline.
        self.source: Argument | None = next((each for each in matrices if each.dtype != torch.bool), None)
        self.conditions = conditions_of(tree.request, tree.bound)
        self._choose_fields(loads)
        self._host: dict[Node, str] = {}
        self._host_lines: list[str] = []
        self._holds = self._write_conditions()
        self._types: list[str] = []
        self._values: list[str] = []
        self._fusion = self._write_fusion()

    def _choose_fields(self, loads: list[Argument]) -> None:
        """Each starts with in_, out_ or ld_, as no keyword or macro does."""
        bound = self.tree.bound
        roots = [*self.tree.graph.outputs, *(each.number for each in self.conditions)]
        used = {n.attrs[0] for n in walk(roots) if n.op == "number"}
        tensors = {each.name: each for each in reversed(loads)}
        reads = sorted([*bound.parsed.binding.tensors, *bound.parsed.binding.numbers], key=lambda pair: pair[1])
        entries = [(name, tensors.get(name)) for name, _ in reads if name in tensors or name in used]
        entries += [(each.name, each) for each in self.tree.outputs]
        self.fields: list[Member] = []
        self._stems: dict[tuple[str, bool], str] = {}
        strides = []
        for stem, (name, tensor) in zip(identifiers([name for name, _ in entries]), entries, strict=True):
            self._stems[name, bool(tensor and tensor.is_output)] = stem
            if tensor is None:
                self.fields.append(Member(f"in_{stem}", "double", default=_double(bound.numbers[name])))
                continue
            note = f"({', '.join(axis.upper() for axis in sorted(tensor.axes) if axis)})"
            if {"m", "n"} <= {*tensor.axes}:
                note += ", row-major" if tensor.inner == "n" else ", column-major"
                strides.append(Member(f"ld_{stem}", "int64_t"))
            kind = _TYPES[tensor.dtype] + ("*" if tensor.is_output else " const*")
            self.fields.append(Member(self._pointer(tensor).removeprefix("t."), kind, note, "nullptr"))
        self.fields += strides

    def _pointer(self, tensor: Argument) -> str:
        return f"t.{'out' if tensor.is_output else 'in'}_{self._stems[tensor.name, tensor.is_output]}"

    def _stride(self, tensor: Argument) -> str:
        """Along M, N and L."""
        along = [axis for axis in "mn" if axis in tensor.axes]
        if len(along) < 2:
            steps = ["cute::_1{}" if axis in along else "cute::_0{}" for axis in "mn"]
            batch = f"int64_t({along[0].upper() if along else 1})"
        else:
            inner, outer = ("N", "M") if tensor.inner == "n" else ("M", "N")
            pitch = f"pitch(t.ld_{self._stems[tensor.name, tensor.is_output]}, {inner})"
            steps, batch = ["cute::_1{}" if axis == tensor.inner else pitch for axis in "mn"], f"{pitch} * {outer}"
        return f"cute::make_stride({', '.join(steps)}, {batch if 'l' in tensor.axes else 'int64_t(0)'})"

    def _number(self, root: Node) -> str:
        """In double, as Python works it out."""
        for node in walk([root], stop=lambda node: node.op == "size" or node in self._host):
            if node in self._host:
                continue
            if node.op in ("const", "known"):
                self._host[node] = _double(node.attrs[0])
            elif node.op == "number":
                self._host[node] = f"t.in_{self._stems[node.attrs[0], False]}"
            elif node.op == "size":
                if node.args[0] not in self.tree.axes_of:
                    self.tree.refuse("the size of a tensor that the result does not read", node)
                self._host[node] = f"double({self.tree.axes_of[node.args[0]][node.attrs[0]].upper() or 1})"
            else:
                text = functions.HOST.get(node.attrs[0])
                if text is None or functions.arity(text) != len(node.args):
                    self.tree.refuse(f"{node.attrs[0]} of Python numbers", node)
                name = self._host[node] = f"number{len(self._host_lines)}"
                self._host_lines.append(f"double {name} = {text.format(*(self._host[arg] for arg in node.args))};")
        return self._host[root]

    def _write_conditions(self) -> list[str]:
        tests = [
            f"{self._number(number)} {'!=' if value is True else '=='} {_double(0 if value is True else value)}"
            for number, value in self.conditions
        ]
        lines, self._host, self._host_lines = self._host_lines, {}, []
        return [*lines, f"return {' && '.join(tests) or 'true'};"]

    def _node(self, visitor: EvtNode) -> Written:
        """Without its children."""
        kind, detail = visitor.kind, visitor.detail
        if kind == "accumulator":
            return Written("fusion::Sm90AccFetch", "{}")
        if kind == "number":
            return Written("fusion::Sm90ScalarBroadcast<float>", f"{{{{float({self._number(detail)})}}}}")
        if kind == "compute":
            function = functions.STOCK.get(detail[0]) or _functor_name(detail[0])
            return Written(f"fusion::Sm90Compute<{function}, {_TYPES[detail[1]]}, float, kRound>", "{}")
        tensor = detail if isinstance(detail, Argument) else detail[0]
        element, pointer, stride = _TYPES[tensor.dtype], self._pointer(tensor), self._stride(tensor)
        if kind == "scalar":
            return Written(
                f"fusion::Sm90ScalarBroadcast<{element}, PerBatch>", f"{{{{}}, {{{pointer}}}, {{{stride}}}}}"
            )
        if kind == "store":
            return Written(f"AuxStore<{element}>", f"{{{pointer}, {stride}}}")
        if kind == "load" and tensor == self.source:
            return Written("fusion::Sm90SrcFetch<ElementC>", "{}")
        name, per = ("Row", "PerColumn") if kind.startswith("row") else ("Col", "PerRow")
        if kind.endswith("reduction"):
            reducer, identity = functions.REDUCERS[detail[1]]
            parameters = f"{', '.join([reducer] * 3)}, 0, TileShape, {element}, float, kRound, {per}"
            return Written(f"fusion::Sm90{name}Reduction<{parameters}>", f"{{{pointer}, {identity}, {stride}}}")
        if kind == "load":
            node = f"{'Direct' if tensor.dtype == torch.bool else 'Aux'}Load<{element}, {_layout(tensor.inner == 'n')}>"
        else:
            node = f"fusion::Sm90{name}Broadcast<0, TileShape, {element}, float, {per}>"
        return Written(node, f"{{{pointer}, {element}(0), {stride}}}")

    def _declare(self, stem: str, written: Written) -> Written:
        name = f"{stem}{len(self._types)}"
        self._types.append(f"using {name} = {written.type};")
        self._values.append(f"typename {name}::Arguments {name.lower()}{written.arguments};")
        return Written(name, name.lower())

    def _write_fusion(self) -> Written:
        """Whatever is used once nests in an `Sm90EVT`. A value that is used again needs an `Sm90TopologicalVisitor`."""
        uses = Counter(child for visitor in self.order for child in visitor.args)
        nested: dict[EvtNode, Written] = {}  # subtrees that share nothing
        ops: dict[EvtNode, tuple[Written, list[int]]] = {}  # of the topological visitor, with their edges
        for visitor in self.order:
            node = self._declare("Node", self._node(visitor))
            if all(child in nested and (uses[child] == 1 or child.kind in _FREE) for child in visitor.args):
                children = [nested[child] for child in visitor.args]
                whole = _joined("Sm90EVT<", [node, *children], [*children, node])
                nested[visitor] = self._declare("Tree", whole) if children else node
                if visitor in self.tree.sinks:
                    ops[visitor] = nested[visitor], []
                continue
            for child in visitor.args:
                if child not in ops:
                    ops[child] = nested[child], []
            ops[visitor] = node, [list(ops).index(child) for child in visitor.args]
        root = self.tree.root
        if root in nested and not ops:
            return nested[root]
        if root in nested:
            ops[root] = nested[root], []
        edges = ", ".join(f"cute::seq<{', '.join(map(str, each))}>" for _, each in ops.values())
        listed = [written for written, _ in ops.values()]
        start = f"Sm90TopologicalVisitor<float,\n      cute::tuple<{edges}>,\n      "
        return self._declare("Graph", _joined(start, listed, listed))

    def _tile_columns(self) -> int:
        """Of the epilogue's tile. CUTLASS keeps four of those in shared memory for a load, and two for a store."""
        loads = [x.detail for x in self.order if x.kind == "load" and x.detail.dtype != torch.bool]
        stores = [self.tree.result, *(x.detail for x in self.order if x.kind == "store")]
        each = sum(4 * x.dtype.itemsize for x in loads) + sum(2 * x.dtype.itemsize for x in stores)
        if each > _MOST_STAGED:
            raise EpilogueError(
                f"the function reads {len(loads)} full matrices and writes {len(stores)}, which is more than stock "
                "CUTLASS's nodes fit in shared memory",
                advice='Export it as kind="extension", which takes any function.',
            )
        return 32 if each <= _MOST_STAGED // 3 else 16

    def text(self) -> str:
        computed = dict.fromkeys(visitor.detail[0] for visitor in self.order if visitor.kind == "compute")
        source, result = self.source, self.tree.result
        operands = [("C", source)] * (source is not None) + [("D", result)]
        assigned = [
            f"epilogue.{field} = {value};"
            for letter, tensor in operands
            if tensor is not None
            for field, value in ((f"ptr_{letter}", self._pointer(tensor)), (f"d{letter}", self._stride(tensor)))
        ]
        fields = [f"{x.type} {x.name} = {x.default};" + f"  // {x.note}" * bool(x.note) for x in self.fields]
        return _template("header.cuh").substitute(
            name=self.name,
            format=FORMAT,
            columns=self._tile_columns(),
            functors="".join(_functor(name) for name in computed if name not in functions.STOCK),
            fields="\n".join(indent(fields)),
            holds="\n".join(indent(self._holds)),
            element_c=_TYPES[source.dtype] if source else "void",
            layout_c=_layout(source is None or source.inner == "n"),
            alignment_c=16 // (source or result).dtype.itemsize,
            element_d=_TYPES[result.dtype],
            alignment_d=16 // result.dtype.itemsize,
            types="\n".join(indent([*self._types, f"using Fusion = {self._fusion.type};"])),
            values="\n".join(indent(indent([*self._host_lines, *self._values]))),
            assigned="\n".join(indent(indent([f"epilogue.thread = {self._fusion.arguments};", *assigned]))),
        )

    def gemm(self) -> str:
        """With the example's dtypes and layouts."""
        a, b = self.tree.operands
        return _template("gemm.cu").substitute(
            name=self.name,
            element_a=_TYPES[a.dtype],
            element_b=_TYPES[b.dtype],
            layout_a=_layout(a.stride(-2) != 1 or a.stride(-1) == 1),
            layout_b=_layout(b.stride(-2) != 1),
            accumulator="int32_t" if a.dtype == torch.int8 else "float",
            batch_a="int64_t(M) * K" if len(a.shape) == 3 and a.stride(0) else "0",
            batch_b="int64_t(N) * K" if len(b.shape) == 3 and b.stride(0) else "0",
        )


def _joined(start: str, types: list[Written], arguments: list[Written]) -> Written:
    return Written(
        f"fusion::{start}{', '.join(each.type for each in types)}>",
        f"{{{', '.join(each.arguments for each in arguments)}}}",
    )


def _layout(by_rows: bool) -> str:
    return f"cutlass::layout::{'Row' if by_rows else 'Column'}Major"


def _double(value: float) -> str:
    if math.isfinite(value):
        return f"({float(value)!r})" if math.copysign(1, value) < 0 else repr(float(value))
    return "double(NAN)" if math.isnan(value) else f"double({'-' * (value < 0)}INFINITY)"


def _functor_name(function: str) -> str:
    return f"{function.title().replace('_', '')}Fn"


def _functor(function: str) -> str:
    text = functions.expression(function) or ""
    names = "abc"[: functions.arity(text)]
    return (
        f"template <class T>\nstruct {_functor_name(function)} {{\n"
        f"  CUTLASS_DEVICE T operator()({', '.join(f'T const& {name}' for name in names)}) const {{\n"
        "    T y;\n    CUTLASS_PRAGMA_UNROLL\n"
        f"    for (int i = 0; i < T::kElements; ++i) y[i] = {text.format(*(f'{name}[i]' for name in names))};\n"
        "    return y;\n  }\n};\n\n"
    )


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(f"{name}.in").read_text(encoding="utf-8"))
