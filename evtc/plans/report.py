"""What `plan.compile` gives."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from evtc.frontend.autocast import autocast_dtype
from evtc.ir.labels import dtype_label
from evtc.plans.operands import allows_tf32, is_host_scalar
from evtc.plans.runner import Executable, Runner
from evtc.plans.training import Builder, Training
from evtc.private import tree_leaves, tree_map

Method = TypeVar("Method", bound=Callable[..., "Compiled"])


def ambient_modes() -> tuple[Any, ...]:
    """The settings of PyTorch that change a call's kernels, apart from grad mode."""
    return autocast_dtype("cpu"), autocast_dtype("cuda"), allows_tf32(), torch.get_default_dtype()


@dataclass(frozen=True, eq=False, repr=False)
class Request:
    """A call of `plan.compile`, which an export plans again."""

    plan: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grad: bool = field(default_factory=torch.is_grad_enabled)
    modes: tuple[Any, ...] = field(default_factory=ambient_modes)


@dataclass(frozen=True, repr=False)
class Compiled:
    """A call's kernels, each with `.name`, `.source`, `.cubin`, `.registers` and `.spill_bytes`. It prints a report."""

    title: str
    kernels: Sequence[Any]
    choices: Sequence[str]  # which kernel and config, and any copy
    backward_kernels: Sequence[Any] = ()  # when every output has a gradient; the GEMMs left to PyTorch are not here
    backward_choices: Sequence[str] = ()  # what is saved, then as `choices`
    request: Request | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        backward = [*self.backward_choices, *map(str, self.backward_kernels)]
        return "\n  ".join([self.title, *self.choices, *map(str, self.kernels), *backward])

    def with_backward(self, saved: Sequence[str], builder: Builder) -> "Compiled":
        choices = [f"saved for backward: {', '.join(saved) or 'nothing'}", *builder.report]
        return replace(self, backward_kernels=builder.kernels, backward_choices=choices)

    def export(
        self,
        folder: str | os.PathLike[str],
        kind: str = "extension",
        *,
        name: str | None = None,
        also: Iterable["Compiled"] = (),
        multiprocessors: int | None = None,
    ) -> Path:
        """Write this call out, for use where nothing is to be compiled, and give the folder.

        Args:
            folder: New, empty, or an earlier export of the same kind.
            kind: "extension", a PyTorch op that needs no evtc; "evt", a header for stock CUTLASS; or "cache", a
                folder for `EVTC_CACHE_DIR`.
            name: The package's, or the header's and its namespace's. By default `evtc_` and the function's.
            also: More results of `compile`: the extension's other shapes and GPUs, or any calls for the cache.
            multiprocessors: Those of the GPU that will run it, if that is not the best-known card of the plan's `arch`.
        """
        from evtc.export import export

        return export([self, *also], folder, kind, name, multiprocessors)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is the report alone: the request holds the user's function and tensors."""
        return {**vars(self), "request": None}


def exportable(method: Method) -> Method:
    """For a plan's `compile`: its result remembers the call."""

    @functools.wraps(method)
    def remembering(plan: Any, /, *args: Any, **kwargs: Any) -> Compiled:
        return replace(method(plan, *args, **kwargs), request=Request(plan, *_without_history((args, kwargs))))

    return cast(Method, remembering)


def _without_history(call: Any) -> Any:
    """A kept autograd graph holds its saved tensors, and ties its leaves to a stream that no CUDA graph can capture."""
    made = {id(x): x for x in tree_leaves(call) if isinstance(x, Tensor) and x.grad_fn is not None}
    leaves = {key: x.detach().requires_grad_() for key, x in made.items()}
    return tree_map(lambda x: leaves.get(id(x), x), call) if leaves else call


def report(runner: Runner, tensors: Sequence[Tensor], executable: Executable, results: int) -> Compiled:
    operands = zip(runner.names[: runner.first_input], tensors, strict=False)
    described = [describe(name, tensor) for name, tensor in operands]
    outputs = [describe(buffer.name, buffer) for buffer in executable.outputs[:results]]
    title = f"{runner.name}: {', '.join(described)} -> {', '.join(outputs)}"
    return Compiled(title, list(executable.kernels), executable.report)


class Rehearsal:
    """What a forward would give and save, as tensors without data on which its backward can be built."""

    def __init__(self, training: Training, tensors: Sequence[Tensor], executable: Executable) -> None:
        self.training, runner = training, training.runner
        self.has_kernels = runner.options.machine(tensors[0].device, running=False) is not None
        seed = torch.empty(2, dtype=torch.int64, device="meta")
        outputs = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in executable.outputs]
        inputs = [x.detach() if is_host_scalar(x) else as_meta(x) for x in tensors]
        pool = [*inputs, seed, *outputs]
        names = [*runner.names, "the seed", *(buffer.name for buffer in executable.outputs)]
        self.inputs, self.outputs = inputs, outputs[: training.results]
        self.saved = [pool[position] for position in training.saved]
        self.described = [describe(names[position], pool[position]) for position in training.saved]


def as_meta(x: Tensor) -> Tensor:
    """With the same strides and alignment."""
    meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return meta.as_strided(x.shape, x.stride(), x.data_ptr() % 16 // x.itemsize)


def describe(name: str, x: Any) -> str:
    return f"{name} {dtype_label(x.dtype)}{list(x.shape)}"
