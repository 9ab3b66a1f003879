"""Plans a compiled call again, for the GPU that the export is meant for."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.frontend import Binding, Parsed
from evtc.plans.calls import as_operands
from evtc.plans.gemm import Gemm, Linear
from evtc.plans.grouped.plan import GroupedGemm
from evtc.plans.options import assuming
from evtc.plans.report import Compiled, Request, ambient_modes
from evtc.plans.runner import Runner
from evtc.plans.training import Training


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
    options, first = request.plan.options, request.args[0]
    tensors = [first] if isinstance(first, Tensor) else private.tree_leaves(list(first))
    device = tensors[0].device if tensors else torch.device("meta")
    with in_its_mode(request):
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


@dataclass(frozen=True)
class Planned:
    """A GEMM or a ragged call. `tensors` are the operands and then what `binding` reads."""

    binding: Binding
    tensors: Sequence[Tensor]
    numbers: dict[str, Any]
    runner: Runner
    pack: Callable[[Sequence[Any]], Any]
    training: Training | None
    parse: "functools.partial[Parsed]"  # parses the function again, for a device

    def fixed_numbers(self) -> list[str]:
        """The numbers that the function needed statically, as in `chunk(n)`."""
        guarded = {guard.read for guard in self.binding.guards if guard.kind in ("equal", "bits")}
        return [name for name, read in self.binding.numbers if read in guarded]


def plan_again(request: Request) -> Planned:
    plan, (a, b, *args), kwargs = request.plan, request.args, dict(request.kwargs)
    if kwargs.pop("out", None) is not None:
        raise OperandError("a call with `out=` can be exported only as a cache", advice="Compile it without `out`.")
    offs = kwargs.pop("offs", None) if isinstance(plan, GroupedGemm) else None
    if offs is not None:
        planner, b = plan._ragged, (b, offs)
    elif isinstance(plan, Gemm | Linear):
        planner = plan._planner
    else:
        what = "a grouped GEMM of lists" if isinstance(plan, GroupedGemm) else f"an evtc.{type(plan).__name__}"
        raise OperandError(
            f"{what} can be exported only as a cache",
            advice="An extension takes a Gemm, a Linear, or a GroupedGemm with `offs`.",
        )
    binding, tensors, numbers, runner, pack = planner.examine(plan.fn, as_operands(a, b), tuple(args), kwargs, None)
    if runner.has_float64:
        raise OperandError("float64 runs in the interpreter, so there is no kernel to export")
    assert runner.operands is not None
    _, accumulator = runner.operands.normalise(tensors[: runner.first_input])
    parse = functools.partial(planner.parse, plan.fn, accumulator, args=tuple(args), kwargs=kwargs)
    return Planned(binding, tensors, numbers, runner, pack, planner.training(runner, tensors, None), parse)


def identifiers(names: Sequence[str], is_reserved: Callable[[str], bool] = lambda name: False) -> list[str]:
    """For each of the user's names, a distinct identifier in ASCII that starts with a letter."""
    chosen: dict[str, None] = {}
    for number, text in enumerate(names):
        name = "_".join(re.findall("[A-Za-z0-9]+", text)).lstrip("0123456789_")[:64].rstrip("_") or f"value{number}"
        while name in chosen or is_reserved(name):
            name = f"{name}_{number}"
        chosen[name] = None
    return list(chosen)
