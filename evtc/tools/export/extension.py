"""A Python package with a call's kernels, their records, and the few modules that launch them."""

import functools
import gzip
import json
import keyword
from collections.abc import Sequence
from numbers import Real
from operator import itemgetter
from pathlib import Path
from string import Template
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.api.report import Planned, Request
from evtc.compiler.operands import allows_tf32, as_buffer, is_host_scalar
from evtc.compiler.outputs import repeats_elements
from evtc.errors import EvtcError, OperandError
from evtc.frontend import Binding
from evtc.frontend.autocast import autocast_dtype
from evtc.frontend.binding import Read
from evtc.frontend.composer import number_name
from evtc.frontend.reader import CONSTANTS
from evtc.ir.labels import dtype_label
from evtc.runtime import counters, toolchain
from evtc.tools.export.calls import fixed_numbers, for_any_tensors, identifiers, on_its_machine
from evtc.tools.export.folder import Contents
from evtc.tools.export.schedules import Data, Writer, formulas, layout
from evtc.tools.export.standalone.op import FORMAT

_STANDALONE = Path(__file__).with_name("standalone")
_COUNTERS = Path(counters.__file__)
_RESERVED = {"name", "self", "NoneType", "Ellipsis"}  # by torch.ops and its schemas


def contents(requests: Sequence[Request], name: str, multiprocessors: int | None) -> Contents:
    kernels: dict[str, dict[str, Any]] = {}  # by arch, then by name
    interface, index, bodies = None, [], []
    for number, request in enumerate(requests):
        with on_its_machine(request, multiprocessors) as (arch, count):
            call = _Call(for_any_tensors(request))
            own = call.interface()
            interface = interface or own
            if own["parameters"] != interface["parameters"] or own["returns"] != interface["returns"]:
                raise OperandError(
                    f"entry {number - 1} of `also` takes or returns other things than the first call",
                    advice="An extension is one function at several shapes. Export another to another folder.",
                )
            if not _is_same_function(request, requests[0]):
                raise OperandError(
                    f"entry {number - 1} of `also` is a call of another function, or differs in an argument that is "
                    "neither a tensor nor a number, so the op could not tell which is meant"
                )
            facts, (body, conditions) = call.accepts(), call.body(kernels.setdefault(arch, {}))
            facts["conditions"] += conditions
            index.append({"arch": arch, "multiprocessors": count, **facts})
            bodies.append(body)
    assert interface is not None
    (function,) = identifiers([requests[0].name], _is_reserved)

    # One line each, so that a call's schedules are parsed only when it is made.
    lines = [{"format": FORMAT, "function": function, **interface, "calls": index}, *bodies]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    files = {f"{name}/calls.jsonl.gz": gzip.compress(text.encode(), mtime=0)}
    for arch, built in kernels.items():
        files |= {f"{name}/kernels/{arch}/{each}.cubin": kernel.cubin for each, kernel in built.items()}
        files |= {f"csrc/{arch}/{each}.cu": kernel.source.encode() for each, kernel in built.items()}
    templates = toolchain.templates_dir()
    files |= {f"csrc/include/{x.relative_to(templates)}": x.read_bytes() for x in sorted(templates.rglob("*.cuh"))}
    files |= {f"{name}/_runtime/{x.name}": x.read_bytes() for x in [*sorted(_STANDALONE.glob("*.py")), _COUNTERS]}
    facts = {"name": name, "function": function, "format": FORMAT, **_signature(interface)}
    for path, template in [
        (f"{name}/__init__.py", "package.py"),
        *((x, x) for x in ("setup.py", "pyproject.toml", "MANIFEST.in")),
    ]:
        files[path] = Template((_STANDALONE / f"{template}.in").read_text("utf-8")).substitute(facts).encode()
    return files, {"name": name, "signature": f"{function}({facts['parameters']})"}


def _is_same_function(one: Request, other: Request) -> bool:
    def opened(fn: Any) -> Any:
        is_partial = isinstance(fn, functools.partial)
        return (opened(fn.func), fn.args, fn.keywords) if is_partial else getattr(fn, "function", fn)

    def parts(request: Request) -> tuple[list[Any], Any]:
        functions = [(opened(fn), args, dict(kwargs)) for fn, args, kwargs in request.functions]
        settings = request.settings[: 2 if request.planner.kind == "attention" else None]  # its others are layouts
        return private.tree_flatten((request.planner.kind, repr(settings), functions))

    def is_same(x: Any, y: Any) -> bool:
        if isinstance(x, CONSTANTS) or isinstance(y, CONSTANTS):
            return type(x) is type(y) and x == y
        return isinstance(x, Tensor | Real) or x is y or (isinstance(x, MethodType) and x == y)

    (xs, structure), (ys, other_structure) = parts(one), parts(other)
    return structure == other_structure and all(map(is_same, xs, ys))


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or name in _RESERVED


class _Call:
    """The op takes the operands, the call's arguments, `offs`, and then what the functions read for themselves.

    A tensor that is read twice, or a number that one function reads for two accumulators, is one parameter.
    But each operand is its own, as is each entry of a tuple or a list, and each argument of groups that differ. Marked
    tensors are passed plain. Attention's `scale` and `q_offset` come last, with defaults. The op returns its tensors
    flat, and the package's function packs them as the user's did.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.described = request, request.describe()
        self.readings, tensors = self.described.composer.readings, self.described.tensors
        if not tensors:
            raise OperandError("the function reads no tensor, so an op could not tell which GPU to run on")
        self.tensors = list({id(x): x for x in tensors}.values())
        places = {id(x): place for place, x in enumerate(self.tensors)}
        self.places = [places[id(x)] for x in tensors]
        self.names = [self.described.compiled.names[self.places.index(place)] for place in range(len(places))]

        self.is_attention = request.planner.kind == "attention"  # whose second function takes `scale` and `q_offset`
        ranks = [(2 * (name == "offs"), 0, 0) for name in self.names[: len(request.operands)]]
        paths = [""] * len(ranks)
        numbers: dict[tuple[int, str], tuple[int, tuple[int, int, int], Any]] = {}
        self.numbers: list[dict[str, int]] = []  # for each reading, where its numbers are among the op's
        for function, bound, _ in self.readings:
            binding = bound.parsed.binding
            ranks += [(1 if _is_given(binding, read) else 3, function, read) for _, read in binding.tensors]
            paths += [_attributes(binding, read) for _, read in binding.tensors]
            for name, read in binding.numbers:
                rank = 1 if _is_given(binding, read) and not (self.is_attention and function) else 4, function, read
                numbers.setdefault((function, name), (len(numbers), rank, bound.numbers[name]))
            self.numbers.append({name: numbers[function, name][0] for name, _ in binding.numbers})
        if request.planner.kind == "fuse":  # a module has many a `weight`
            self.names = [paths[self.places.index(i)] or name for i, name in enumerate(self.names)]
        self.entries = sorted(
            [(ranks[self.places.index(i)], i, name, "Tensor", None) for i, name in enumerate(self.names)]
            + [(rank, i, name, type(value).__name__, value) for (_, name), (i, rank, value) in numbers.items()]
        )

    def interface(self) -> Data:
        names = identifiers([name for _, _, name, _, _ in self.entries], _is_reserved)
        count = len(self.described.result.outputs)
        pack = itemgetter(0) if self.is_attention and count == 1 else self.described.result.pack
        return {
            "parameters": [[name, kind, i] for name, (_, i, _, kind, _) in zip(names, self.entries, strict=True)],
            "defaults": [value for rank, *_, value in self.entries if rank[0] == 4],
            "operands": len(self.request.operands),
            "results": count,
            "returns": _python(pack(["_results"] if count == 1 else [f"_results[{i}]" for i in range(count)])),
        }

    def accepts(self) -> Data:
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if repeats_elements(tensor):
                raise OperandError(
                    f"the example for `{name}` is expanded, so no other tensor could be given its layout",
                    advice="Give it unexpanded, or .contiguous().",
                )
        fixed, conditions, grad = [], [], torch.is_grad_enabled()
        for (_, bound, _), numbers in zip(self.readings, self.numbers, strict=True):
            fixed += [[numbers[name], bound.numbers[name]] for name in fixed_numbers(bound.parsed.binding)]
            conditions += [[formulas([node], numbers), outcome] for node, outcome in bound.parsed.binding.conditions]
        return {
            "tensors": [
                layout(as_buffer("", x, is_host_scalar(x))) | {"grad": grad and x.requires_grad} for x in self.tensors
            ],
            "turned": [i for i, rows_first in enumerate(self.request.settings[3:]) if self.is_attention and rows_first],
            "fixed": fixed,
            "conditions": conditions,
            "tf32": self.described.compiled.takes_tf32 and allows_tf32(),
            "autocast": [dtype_label(dtype) if dtype else "" for dtype in _like_autocasts(self.request)],
        }

    def body(self, kernels: dict[str, Any]) -> tuple[Data, list[Any]]:
        """Its schedules, and the conditions that they add to the function's.

        Attention's backward adds one: whether `q_offset` leaves every query at most one key.
        """
        described, training = self.described, self.described.training
        numbers = {number_name(name, i): at for i, each in enumerate(self.numbers) for name, at in each.items()}
        schedules = {"inference": described.compiled.build(described.tensors, running=False).schedule}
        body: Data = {"tensors": self.places, "is_random": described.compiled.graph.seed is not None}
        if training is not None:
            planned = Planned(described, training.forward.build(described.tensors, running=False).schedule)
            schedules["forward"], active = planned.forward, planned.active
            body |= {"saved": training.saved, "constant": training.constant, "targets": {}}
            # Zeros cannot stand for an unused output's gradient, since its derivative may be infinite. So each output
            # also has a backward of its own, and the op sums those that are used.
            for name, given in {"backward": active, **{f"backward{i}": (i,) for i in active if active[1:]}}.items():
                derived, schedules[name] = planned.backward_for(given, may_join=False)
                body["targets"][name] = [self.places[target] for target in derived.targets]
        writer = Writer(numbers, described.numbers, kernels)
        body["schedules"] = {name: writer.write(schedule) for name, schedule in schedules.items()}
        return body, [[formulas([node], numbers), outcome] for node, outcome in writer.conditions.items()]


def _path(binding: Binding, read: int) -> list[Read]:
    """From the call, or from a constant."""
    step = binding.reads[read]
    return [*(_path(binding, step.parent) if step.parent >= 0 else ()), step]


def _is_given(binding: Binding, read: int) -> bool:
    root = _path(binding, read)[0]
    return root.kind == "call" and root.key != "fn"


def _attributes(binding: Binding, read: int) -> str:
    """The name that a module's state dict has for what is read, if that is within the function itself."""
    root, *steps = _path(binding, read)
    if root.key != "fn" or any(step.kind not in ("attribute", "item") for step in steps):
        return ""
    return ".".join(str(step.key) for step in steps if step.key not in private.MODULE_STATE)


def _python(result: Any) -> str:
    """An expression for what the function returns. A named tuple becomes a plain one."""
    if isinstance(result, dict):
        if not all(type(key) in (str, int) for key in result):
            raise OperandError("an extension can return a dict only if its keys are strings or ints")
        return f"{{{', '.join(f'{key!a}: {_python(value)}' for key, value in result.items())}}}"
    if isinstance(result, list):
        return f"[{', '.join(map(_python, result))}]"
    if isinstance(result, tuple):
        return f"({', '.join(map(_python, result))}{',' * (len(result) == 1)})"
    return str(result)


def _signature(interface: Data) -> dict[str, str]:
    names = [name for name, _, _ in interface["parameters"]]
    required = len(names) - len(interface["defaults"])
    spelled = [repr(x).replace("inf", "1e999").replace("nan", "1e999 * 0") for x in interface["defaults"]]
    optional = [f"{name}={value}" for name, value in zip(names[required:], spelled, strict=True)]
    parameters = ", ".join([*names[:required], *optional])
    return {"parameters": parameters, "arguments": ", ".join(names), "returns": interface["returns"]}


def _like_autocasts(request: Request) -> list[torch.dtype | None]:
    """The settings of the GPU's autocast under which the function means what was exported. None is off."""

    def graph(dtype: torch.dtype | None) -> Any:
        before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", dtype is not None)  # `torch.autocast` would want a GPU
        torch.set_autocast_dtype("cuda", dtype or before[1])
        try:
            return request.graph_on(torch.device("cuda"))
        except EvtcError:
            return dtype
        finally:
            torch.set_autocast_enabled("cuda", before[0])
            torch.set_autocast_dtype("cuda", before[1])

    graphs = {dtype: graph(dtype) for dtype in (None, torch.bfloat16, torch.float16)}
    exported = graphs.get(autocast_dtype(request.device.type))
    return [dtype for dtype in graphs if graphs[dtype] == exported]
