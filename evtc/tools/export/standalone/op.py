"""Registers an exported function as a PyTorch op, which finds the exported call that fits its arguments."""

import atexit
import functools
import gzip
import hashlib
import json
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import driver
from .numbers import evaluate
from .schedules import Data, ExportedSchedule, TensorLayout

FORMAT = 2
_SHOWN = 8  # exported calls, in an error


@atexit.register
def _let_autograd_finish() -> None:
    """After a backward has returned, autograd's thread still needs the GIL, and aborts if Python is ending by then."""
    if torch.cuda.is_initialized():
        time.sleep(0.05)


class Variant:
    """The function at one set of shapes and dtypes, on one kind of GPU."""

    def __init__(self, op: "ExportedOp", number: int, facts: Data, line: bytes) -> None:
        self.op, self.facts, self._line = op, facts, line
        self.label = f"{op.digest}:{number}"
        self.layouts = [*map(TensorLayout, facts["tensors"])]
        self.grads = [each["grad"] for each in facts["tensors"]]
        shapes = [x.shape for x in self.layouts]
        for i in facts["turned"]:
            shapes[i] = (*shapes[i][:-3], shapes[i][-2], shapes[i][-3], shapes[i][-1])
        self.key = facts["arch"], *[(shape, x.dtype, x.on_host) for shape, x in zip(shapes, self.layouts, strict=True)]

    @functools.cached_property
    def body(self) -> Data:
        return json.loads(self._line)

    @functools.cached_property
    def schedules(self) -> dict[str, ExportedSchedule]:
        folder = self.op.folder / "kernels" / self.facts["arch"]
        return {name: ExportedSchedule(each, folder) for name, each in self.body["schedules"].items()}

    def objection(self, numbers: Sequence[Any], grads: Sequence[bool], autocast: str) -> str:
        """Why it cannot serve a call of its shapes, if it cannot."""
        if self.facts["tf32"] and torch.backends.cuda.matmul.fp32_precision != "tf32":
            return 'it was exported with TF32, which is off: call torch.set_float32_matmul_precision("high") first'
        if autocast not in self.facts["autocast"]:
            setting = f"under autocast to {autocast}" if autocast else "without autocast"
            return f"the function has other dtypes {setting}, and was not exported so"
        for position, value in self.facts["fixed"]:
            if repr(numbers[position]) != repr(value):
                return f"`{self.op.number_names[position]}` is {numbers[position]}, and was exported only as {value}"
        for condition, outcome in self.facts["conditions"]:
            if bool(evaluate(condition, numbers)[0]) != outcome:
                read = [step[1] for step in condition["steps"] if step[0] == "number"]
                given = ", ".join(f"`{self.op.number_names[i]}` = {numbers[i]}" for i in read)
                return f"for {given}, the function takes a branch that was not exported"
        for name, wanted, exported in zip(self.op.tensor_names, grads, self.grads, strict=True):
            if wanted and not exported:
                return f"`{name}` requires a gradient, which its example did not when it was exported"
        return ""

    def turned(self, tensors: Sequence[Tensor], among: int = 3) -> Sequence[Tensor]:
        """Attention's schedules take an operand whose rows lie first with that axis first, and give `q`'s layout."""
        turned = [i for i in self.facts["turned"] if i < among]
        return [x.transpose(-3, -2) if i in turned else x for i, x in enumerate(tensors)] if turned else tensors

    def run(self, name: str, tensors: Sequence[Any], numbers: Sequence[Any], device: torch.device) -> list[Tensor]:
        schedule = self.schedules[name]
        return self.op.launches[schedule.reads_host](
            self.label, name, [tensors[i] for i in schedule.inputs], numbers, device
        )

    def inputs(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        """Those of a forward, from the op's. The seed is drawn on the device, so each replay of a graph draws anew."""
        tensors = [layout.conform(x) for layout, x in zip(self.layouts, tensors, strict=True)]
        inputs = [tensors[i] for i in self.body["tensors"]]
        if self.body["is_random"]:
            inputs.append(torch.randint(-(2**63), 2**63 - 1, (2,), dtype=torch.int64, device=device))
        return inputs


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Variant, numbers: Any, device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.numbers, ctx.device = call, numbers, device
        inputs = call.inputs(tensors, device)
        outputs = call.run("forward", inputs, numbers, device)
        ctx.save_for_backward(*map([*inputs, *outputs].__getitem__, call.body["saved"]))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[outputs[i] for i in call.body["constant"]])
        return tuple(outputs[: call.op.results])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("an exported op's backward cannot be differentiated again")
        call, saved = ctx.call, ctx.saved_tensors
        given = {
            f"backward{i}": [g] for i, g in enumerate(gradients) if g is not None and i not in call.body["constant"]
        }
        if len(given) + len(call.body["constant"]) == len(gradients):
            given = {"backward": [g for (g,) in given.values()]}
        totals: list[Any] = [None] * len(call.layouts)
        for name, own in given.items():
            terms = call.run(name, [*saved, *own], ctx.numbers, ctx.device)
            for i, term in zip(call.body["targets"][name], terms, strict=True):
                totals[i] = term if totals[i] is None else totals[i] + term
        return None, None, None, *totals


class ExportedOp:
    """`torch.ops.{namespace}.{function}`, from the package in `folder`."""

    def __init__(self, namespace: str, folder: Path) -> None:
        self.folder, packed = folder, (folder / "calls.jsonl.gz").read_bytes()
        first, *lines = gzip.decompress(packed).splitlines()
        facts = json.loads(first)
        if facts["format"] != FORMAT:
            raise ImportError(f"{folder} has calls in format {facts['format']}, but code for {FORMAT}: export it again")
        self.digest = hashlib.sha256(packed).hexdigest()[:12]
        self.name, self.results, parameters = f"{namespace}.{facts['function']}", facts["results"], facts["parameters"]
        self._operands = facts["operands"]
        places = sorted(range(len(parameters)), key=lambda i: parameters[i][2])
        self._tensors = [i for i in places if parameters[i][1] == "Tensor"]
        self._numbers = [i for i in places if parameters[i][1] != "Tensor"]
        self.tensor_names, self.number_names = ([parameters[i][0] for i in x] for x in (self._tensors, self._numbers))
        self.calls = [Variant(self, i, *pair) for i, pair in enumerate(zip(facts["calls"], lines, strict=True))]
        self._labelled = {call.label: call for call in self.calls}
        self._keyed: dict[Any, list[Variant]] = {}
        for call in self.calls:
            self._keyed.setdefault(call.key, []).append(call)

        # torch.compile's disk cache knows an op by its name and arguments, so `_export` tells it of a new export.
        arguments = ", ".join(f"{kind} {name}" for name, kind, _ in parameters)
        returns = "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"
        self._library = library = torch.library.Library(namespace, "DEF")
        library.define(f'{facts["function"]}({arguments}, *, str _export="") -> {returns}')
        library.impl(facts["function"], self._run, "CompositeImplicitAutograd")
        # A CUDA graph would freeze a number that is read from a CPU tensor.
        schema = "(str call, str schedule, Tensor[] tensors, Scalar[] numbers, Device device) -> Tensor[]"
        self.launches = []
        for name, tags in (("_launch", ()), ("_launch_host", (torch.Tag.cudagraph_unsafe,))):
            library.define(name + schema, tags=tags)
            library.impl(name, self._launch, "CompositeExplicitAutograd")
            torch.library.register_fake(f"{namespace}::{name}", self._allocate, lib=library)
            self.launches.append(getattr(getattr(torch.ops, namespace), name).default)

    def _run(self, *args: Any, _export: str = "") -> Any:
        tensors, numbers = [args[i] for i in self._tensors], [args[i] for i in self._numbers]
        device, autocast = next((x for x in tensors if x.dim() or not x.is_cpu), tensors[0]).device, ""
        if torch.is_autocast_enabled(kind := "cpu" if device.type == "cpu" else "cuda"):
            dtype = torch.get_autocast_dtype(kind)
            autocast = str(dtype).removeprefix("torch.")
            for i, x in enumerate(tensors[: self._operands]):
                tensors[i] = x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x
        grads = [x.requires_grad for x in tensors] if torch.is_grad_enabled() else [False] * len(tensors)
        call = self._choose(tensors, numbers, grads, autocast, device)
        tensors = [*call.turned(tensors)]
        if any(grads) and "forward" in call.schedules:
            results = _Function.apply(call, numbers, device, *tensors)
        else:  # no output takes a gradient
            tensors = [x.detach() for x in tensors] if any(grads) else tensors
            results = call.run("inference", call.inputs(tensors, device), numbers, device)
        results = call.turned(results, among=1)
        return results[0] if self.results == 1 else tuple(results)

    def _choose(
        self, tensors: Sequence[Tensor], numbers: Sequence[Any], grads: Sequence[bool], autocast: str, device: Any
    ) -> Variant:
        arch, multiprocessors = driver.describe(device)
        elsewhere = [x.device != device for x in tensors]
        for name, x, apart in zip(self.tensor_names, tensors, elsewhere, strict=True):
            if apart and not (x.is_cpu and x.dim() == 0):
                first = self.tensor_names[elsewhere.index(False)]
                raise ValueError(f"{self.name}: `{name}` is on {x.device}, but `{first}` is on {device}")
        key = arch, *[(tuple(map(int, x.shape)), x.dtype, apart) for x, apart in zip(tensors, elsewhere, strict=True)]
        if key not in self._keyed:
            raise ValueError(self._refusal(key))
        calls = [call for call in self._keyed[key] if not call.objection(numbers, grads, autocast)]
        if not calls:
            raise ValueError(f"{self.name}: {self._keyed[key][-1].objection(numbers, grads, autocast)}")

        def cost(call: Variant) -> tuple[bool, bool, int, int]:
            copies = sum(
                not layout.has_strides_of(x) for layout, x in zip(call.layouts, call.turned(tensors), strict=True)
            )
            return call.facts["multiprocessors"] != multiprocessors, not call.facts["tf32"], copies, sum(call.grads)

        call = calls[0] if len(calls) == 1 else min(calls, key=cost)
        if call.facts["multiprocessors"] != multiprocessors:
            planned = f"{self.name} was planned for {call.facts['multiprocessors']} multiprocessors"
            warnings.warn(
                f"{planned}, so it is slower than it could be with this GPU's {multiprocessors}", stacklevel=1
            )
        return call

    def _refusal(self, key: Any) -> str:
        def described(key: Any) -> str:
            tensors = [
                f"{name} {str(dtype).removeprefix('torch.')}{list(shape)}{' on the CPU' * on_host}"
                for name, (shape, dtype, on_host) in zip(self.tensor_names, key[1:], strict=True)
            ]
            return f"{', '.join(tensors)} on {key[0]}"

        def distance(other: Any) -> tuple[int, int]:
            sizes = (
                abs(i - j) for x, y in zip(key[1:], other[1:], strict=True) for i, j in zip(x[0], y[0], strict=False)
            )
            return sum(x != y for x, y in zip(key, other, strict=True)), sum(sizes)

        nearest = sorted(self._keyed, key=distance)[:_SHOWN]
        more = [f"and {len(self._keyed) - _SHOWN} more"] * (len(self._keyed) > _SHOWN)
        lines = [f"{self.name} was not exported for", described(key), "but for", *map(described, nearest), *more]
        return "\n".join(line if i in (0, 2) else f"  {line}" for i, line in enumerate(lines))

    def _schedule(self, label: str, name: str) -> ExportedSchedule:
        if label not in self._labelled:
            raise RuntimeError(f"this graph was traced with another export of {self.name}: trace or compile it again")
        return self._labelled[label].schedules[name]

    def _launch(self, label: str, name: str, tensors: list[Tensor], numbers: list[Any], device: Any) -> list[Tensor]:
        return self._schedule(label, name).run(device, tensors, numbers)

    def _allocate(self, label: str, name: str, tensors: list[Tensor], numbers: list[Any], device: Any) -> list[Tensor]:
        return self._schedule(label, name).allocate(device)
