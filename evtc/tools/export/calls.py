"""Plans a compiled call again, for the GPU that the export is meant for."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from evtc.api.report import Compiled, Request, ambient_modes
from evtc.compiler.options import assuming
from evtc.errors import OperandError
from evtc.frontend import Binding


def request_of(compiled: Any) -> Request:
    if not isinstance(compiled, Compiled):
        raise OperandError(f"`also` takes results of plan.compile, not {type(compiled).__name__}")
    if compiled.request is None:
        raise OperandError(
            "this result of plan.compile cannot be exported", advice="A copy or a pickle is only a report."
        )
    if compiled.request.modes != ambient_modes():
        raise OperandError(
            "autocast, the float32 matmul precision or the default dtype has changed since the call was compiled",
            advice="Export under the same settings.",
        )
    return compiled.request


@contextlib.contextmanager
def in_its_mode(request: Request) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(request.grad):
        yield


@contextlib.contextmanager
def on_its_machine(request: Request, multiprocessors: int | None) -> Iterator[tuple[str, int]]:
    """Within, whatever is planned on meta tensors is planned for the machine that this gives."""
    with in_its_mode(request):
        options, device = request.planner.options, request.device
        machine = options.machine(device, running=False)
        if machine is None:
            raise OperandError("a call on CPU tensors has no kernel to export", advice='Give the plan arch="sm_90a".')
        if multiprocessors not in (None, machine[1]) and (options.arch is None or device.type == "cuda"):
            raise OperandError(
                f"the call is for this machine's GPU, which has {machine[1]} multiprocessors",
                advice="Give the plan an `arch`, and compile it on meta tensors.",
            )
        arch, count = machine[0], multiprocessors or machine[1]
        with assuming(count):
            yield arch, count


def for_any_tensors(request: Request) -> Request:
    """A call reads a tensor once if it is given twice, but the export's operands may then be two."""
    if request.out is not None:
        raise OperandError("a call with `out=` can be exported only as a cache", advice="Compile it without `out`.")
    return replace(request, operands=[x.detach().requires_grad_(x.requires_grad) for x in request.operands])


def fixed_numbers(binding: Binding) -> list[str]:
    """The numbers that the function needed statically, as in `chunk(n)`."""
    guarded = {guard.read for guard in binding.guards if guard.kind in ("equal", "bits")}
    return [name for name, read in binding.numbers if read in guarded]


def identifiers(names: Sequence[str], is_reserved: Callable[[str], bool] = lambda name: False) -> list[str]:
    """For each of the user's names, a distinct identifier in ASCII that starts with a letter."""
    chosen: dict[str, None] = {}
    for number, text in enumerate(names):
        name = "_".join(re.findall("[A-Za-z0-9]+", text)).lstrip("0123456789_")[:64].rstrip("_") or f"value{number}"
        while name in chosen or is_reserved(name):
            name = f"{name}_{number}"
        chosen[name] = None
    return list(chosen)
