"""A Python package with a call's kernels, their records, and the few modules that launch them."""

import gzip
import json
import keyword
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from string import Template
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import EvtcError, OperandError
from evtc.export.calls import Planned, identifiers, on_its_machine, plan_again
from evtc.export.folder import Contents
from evtc.export.standalone.op import FORMAT
from evtc.export.tape import Data, Recorder, formulas, layout
from evtc.frontend.autocast import autocast_dtype
from evtc.frontend.reader import CONSTANTS
from evtc.ir.labels import dtype_label
from evtc.plans.calls import function_name
from evtc.plans.grouped.ragged import RaggedRunner
from evtc.plans.operands import allows_tf32, is_host_scalar
from evtc.plans.outputs import repeats_elements
from evtc.plans.report import Request, as_meta
from evtc.plans.runner import Runner, draw_seed
from evtc.runtime import toolchain

_STANDALONE = Path(__file__).with_name("standalone")
_RESERVED = {"name", "self", "NoneType", "Ellipsis"}  # by torch.ops and its schemas


def contents(requests: Sequence[Request], name: str, multiprocessors: int | None) -> Contents:
    kernels: dict[str, dict[str, Any]] = {}  # by arch, then by name
    interface, index, bodies = None, [], []
    for number, request in enumerate(requests):
        with on_its_machine(request, multiprocessors) as (arch, count):
            planned = plan_again(request)
            own = _interface(planned)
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
            index.append({"arch": arch, "multiprocessors": count, **_accepts(planned)})
            bodies.append(_tapes(planned, kernels.setdefault(arch, {})))
    assert interface is not None
    (function,) = identifiers([function_name(requests[0].plan.fn)], _is_reserved)

    # One line each, so that a call's tapes are parsed only when it is made.
    lines = [{"format": FORMAT, "function": function, **interface, "calls": index}, *bodies]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    files = {f"{name}/calls.jsonl.gz": gzip.compress(text.encode(), mtime=0)}
    for arch, built in kernels.items():
        files |= {f"{name}/kernels/{arch}/{each}.cubin": kernel.cubin for each, kernel in built.items()}
        files |= {f"csrc/{arch}/{each}.cu": kernel.source.encode() for each, kernel in built.items()}
    templates = toolchain.templates_dir()
    files |= {f"csrc/include/{x.relative_to(templates)}": x.read_bytes() for x in sorted(templates.rglob("*.cuh"))}
    files |= {f"{name}/_runtime/{x.name}": x.read_bytes() for x in sorted(_STANDALONE.glob("*.py"))}
    facts = {"name": name, "function": function, "format": FORMAT, **_signature(interface)}
    for path, template in [
        (f"{name}/__init__.py", "package.py"),
        *((x, x) for x in ("setup.py", "pyproject.toml", "MANIFEST.in")),
    ]:
        files[path] = Template((_STANDALONE / f"{template}.in").read_text("utf-8")).substitute(facts).encode()
    return files, {"name": name, "signature": f"{function}({facts['parameters']})"}


def _is_same_function(one: Request, other: Request) -> bool:
    def parts(request: Request) -> tuple[list[Any], Any]:
        fn, keywords = request.plan.fn, {key: x for key, x in request.kwargs.items() if key != "out"}
        return private.tree_flatten((getattr(fn, "function", fn), request.args[2:], keywords))

    def is_same(x: Any, y: Any) -> bool:
        if isinstance(x, CONSTANTS) or isinstance(y, CONSTANTS):
            return type(x) is type(y) and x == y
        return isinstance(x, Tensor | Real) or x is y or (isinstance(x, MethodType) and x == y)

    (xs, structure), (ys, other_structure) = parts(one), parts(other)
    return structure == other_structure and all(map(is_same, xs, ys))


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or name in _RESERVED


def _interface(planned: Planned) -> Data:
    """The op takes the operands, the call's arguments, `offs`, and then what the function reads for itself."""
    binding, runner = planned.binding, planned.runner

    def is_given(read: int) -> bool:
        while binding.reads[read].parent >= 0:
            read = binding.reads[read].parent
        return binding.reads[read].kind == "call" and binding.reads[read].key != "fn"

    ragged = isinstance(runner, RaggedRunner)
    entries = [
        ((2 if ragged and i == 2 else 0, i), name, "Tensor", i)
        for i, name in enumerate(runner.names[: runner.first_input])
    ]
    for i, (name, read) in enumerate(binding.tensors, runner.first_input):
        entries.append(((1 if is_given(read) else 3, read), name, "Tensor", i))
    for i, (name, read) in enumerate(binding.numbers):
        entries.append(((1 if is_given(read) else 4, read), name, type(planned.numbers[name]).__name__, i))
    entries.sort()
    names = identifiers([name for _, name, _, _ in entries], _is_reserved)
    count = len(runner.graph.outputs)
    return {
        "parameters": [[name, kind, position] for name, (_, _, kind, position) in zip(names, entries, strict=True)],
        "defaults": [planned.numbers[name] for (rank, _), name, _, _ in entries if rank == 4],
        "operands": runner.first_input,
        "results": count,
        "returns": _python(planned.pack(["_results"] if count == 1 else [f"_results[{i}]" for i in range(count)])),
    }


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


def _accepts(planned: Planned) -> Data:
    for name, tensor in zip(planned.runner.names, planned.tensors, strict=True):
        if repeats_elements(tensor):
            raise OperandError(
                f"the example for `{name}` is expanded, so no other tensor could be given its layout",
                advice="Give it unexpanded, or .contiguous().",
            )
    names, conditions = list(planned.numbers), planned.binding.conditions
    grad = torch.is_grad_enabled()
    return {
        "tensors": [layout(x) | {"grad": grad and x.requires_grad} for x in planned.tensors],
        "fixed": [[names.index(name), planned.numbers[name]] for name in planned.fixed_numbers()],
        "conditions": formulas([node for node, _ in conditions], names),
        "outcomes": [outcome for _, outcome in conditions],
        "tf32": planned.tensors[0].dtype == torch.float32 and allows_tf32(),
        "autocast": [dtype_label(dtype) if dtype else "" for dtype in _like_autocasts(planned)],
    }


def _like_autocasts(planned: Planned) -> list[torch.dtype | None]:
    """The settings of the GPU's autocast under which the function means what was exported. None is off."""

    def graph(dtype: torch.dtype | None) -> Any:
        before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", dtype is not None)  # `torch.autocast` would want a GPU
        torch.set_autocast_dtype("cuda", dtype or before[1])
        try:
            return planned.parse(torch.device("cuda")).graph
        except EvtcError:
            return dtype
        finally:
            torch.set_autocast_enabled("cuda", before[0])
            torch.set_autocast_dtype("cuda", before[1])

    graphs = {dtype: graph(dtype) for dtype in (None, torch.bfloat16, torch.float16)}
    exported = graphs.get(autocast_dtype(planned.tensors[0].device.type))
    return [dtype for dtype in graphs if graphs[dtype] == exported]


def _tapes(planned: Planned, kernels: dict[str, Any]) -> Data:
    recorder, training = Recorder(list(planned.numbers), kernels), planned.training
    inputs = [x.detach().clone() if is_host_scalar(x) else as_meta(x) for x in planned.tensors]

    def forward(runner: Runner, launch: Any) -> list[Any]:
        """The seed, then the outputs."""
        seed = None if runner.graph.seed is None else draw_seed(inputs[0].device)
        return [seed, *launch(runner, inputs, {}, (), seed)]

    tapes: Data = {"programs": recorder.programs}
    tapes["inference"], _ = recorder.record(lambda launch: forward(planned.runner, launch)[1:], inputs)
    if training is None:
        return tapes

    def saving(launch: Any) -> list[Tensor]:
        pool = [*inputs, *forward(training.runner, launch)]
        return [*pool[len(inputs) + 1 :][: training.results], *(pool[position] for position in training.saved)]

    recorded, found = recorder.record(saving, inputs)
    saved = found[training.results :]
    given = [None if i in training.constant else torch.empty_like(x) for i, x in enumerate(found[: training.results])]

    def backward(given: Sequence[Tensor | None]) -> Data:
        return recorder.record(lambda launch: training.backward([*saved], {}, given, launch=launch), [*saved, *given])[
            0
        ]

    # Zeros cannot stand for an unused output's gradient, since its derivative may be infinite.
    active = [i for i, g in enumerate(given) if g is not None]
    for output in active if len(active) > 1 else ():
        tapes[f"backward{output}"] = backward([g if i == output else None for i, g in enumerate(given)])
    gradients = [None if x is None else layout(x) for x in given]
    return {**tapes, "forward": recorded, "backward": backward(given), "gradients": gradients}
