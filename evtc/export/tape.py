"""Records a forward or a backward, run on meta tensors, as the plain data that `standalone/tapes.py` plays."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.codegen.record import Record
from evtc.errors import EpilogueError
from evtc.export.standalone import numbers as host
from evtc.ir.labels import dtype_label
from evtc.ir.node import Node, walk
from evtc.ir.stage import Buffer
from evtc.plans.operands import is_host_scalar
from evtc.plans.runner import Runner
from evtc.runtime import nvrtc

Data = dict[str, Any]


def layout(x: Tensor) -> Data:
    return {
        "shape": list(x.shape),
        "strides": list(x.stride()),
        "dtype": dtype_label(x.dtype),
        "host": is_host_scalar(x),
    }


def formulas(roots: Sequence[Node], names: Sequence[str]) -> Data:
    """Host arithmetic on the numbers `names`, for `standalone/numbers.py`."""
    slots = {node: slot for slot, node in enumerate(walk(roots))}
    steps: list[list[Any]] = []
    for node in slots:
        if node.op in ("const", "known"):
            steps.append(["const", node.attrs[0]])
        elif node.op == "number":
            steps.append(["number", names.index(node.attrs[0])])
        elif node.attrs[0] in host.FUNCTIONS:
            steps.append([node.attrs[0], *(slots[arg] for arg in node.args)])
        else:
            raise EpilogueError(f"an extension cannot work out {node.attrs[0]} of Python numbers")
    return {"steps": steps, "results": [slots[node] for node in roots]}


class Recorder:
    """For one call. Its tapes share `programs`, each of which is what a `Runner` launches."""

    def __init__(self, numbers: Sequence[str], kernels: dict[str, Any]) -> None:
        self.numbers, self.kernels = numbers, kernels
        self.programs: list[Data] = []

    def record(
        self, run: Callable[[Any], Sequence[Tensor | None]], inputs: Sequence[Tensor | None]
    ) -> tuple[Data, Any]:
        """The tape of `run(launch)`, which reads `inputs`, and its results."""
        with torch.no_grad(), _Tape(self, inputs) as tape:
            results = run(tape.launch)
        return {"steps": tape.steps, "results": [None if x is None else tape.place(x) for x in results]}, results

    def program(self, runner: Runner, tensors: Sequence[Tensor]) -> Sequence[Buffer]:
        """Adds it, and gives its outputs. It runs on `tensors`, the outputs, and then a workspace."""
        count = len(runner.names)
        executable = runner.build(tensors[:count], running=False)
        launcher = executable.launch.__self__  # type: ignore[attr-defined]
        self.kernels.update((kernel.name, kernel) for kernel in executable.kernels)
        launches = [
            {
                "kernel": generated.name,
                "cuda": nvrtc.version()[0],
                "blocks": blocks,
                "threads": generated.threads,
                "shared_bytes": generated.shared_bytes,
                **self._record(record, launcher.places),
            }
            for generated, _ in launcher.built
            for record, blocks in generated.launches
        ]
        outputs = [[list(x.shape), list(x.strides), dtype_label(x.dtype)] for x in executable.outputs]
        inputs, workspace = [*map(layout, tensors)], launcher.workspace_bytes
        self.programs.append({"inputs": inputs, "outputs": outputs, "workspace": workspace, "launches": launches})
        return executable.outputs

    def _record(self, record: Record, places: Mapping[Buffer, tuple[int, int]]) -> Data:
        pointers = [*record.pointers, *(each.at for each in record.maps)]
        computed = [(x.position, dtype_label(x.dtype), x.source) for x in record.scalars if isinstance(x.source, Node)]
        read = [(x.position, dtype_label(x.dtype), x.source) for x in record.scalars if isinstance(x.source, Buffer)]
        return {
            "record": base64.b64encode(record.data).decode(),
            "pointers": [[p.position, places[p.buffer][0], places[p.buffer][1] + p.offset] for p in pointers],
            "maps": [[x.at.position, x.sizes, x.strides, x.box, x.itemsize, x.round_to_tf32] for x in record.maps],
            "scalars": [[position, dtype] for position, dtype, _ in (*computed, *read)],
            "formulas": formulas([node for _, _, node in computed], self.numbers),
            "host_tensors": [places[buffer][0] for _, _, buffer in read],
        }


class _Tape(private.TorchDispatchMode):
    """Each step appends the tensors that it gives to a pool, which starts as the inputs."""

    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.recorder = recorder
        self.steps: list[Data] = []
        self._pool: list[Tensor | None] = []  # which keeps each id in use
        self._places: dict[int, int] = {}
        self._add(inputs)

    def _add(self, tensors: Sequence[Tensor | None]) -> None:
        self._places.update((id(x), place) for place, x in enumerate(tensors, len(self._pool)))
        self._pool += tensors

    def place(self, x: Tensor) -> int:
        return self._places[id(x)]

    def launch(
        self, runner: Runner, tensors: Sequence[Tensor], numbers: Any, outs: Sequence[Any] = (), seed: Any = None
    ) -> list[Tensor]:
        tensors = [*tensors, *[seed] * (runner.graph.seed is not None)]
        self.steps.append({"program": len(self.recorder.programs), "reads": [*map(self.place, tensors)]})
        with private.no_dispatch_modes():
            buffers = self.recorder.program(runner, tensors)
            results = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in buffers]
        self._add(results)
        return [
            x if out is None else out.copy_(x) for x, out in zip(results, outs or [None] * len(results), strict=True)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in private.tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.is_meta or self._is_pooled(args) for x in tensors):  # else it is the planner's own arithmetic
            assert func.namespace == "aten" and "as_strided" not in func.__name__, f"{func} cannot be played back"
            keywords = {key: self._encoded(value) for key, value in (kwargs or {}).items()}
            self.steps.append({"op": func.__name__, "args": self._encoded(args), "kwargs": keywords})
            self._add(tensors)
        return result

    def _is_pooled(self, args: Any) -> bool:
        return any(isinstance(x, Tensor) and id(x) in self._places for x in private.tree_leaves(args))

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": self.place(value)}
        if isinstance(value, list | tuple):
            return [*map(self._encoded, value)]
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        return {"device": None} if isinstance(value, torch.device) else value
