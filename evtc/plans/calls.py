"""From a call's function and arguments to its result, at three speeds: compile, plan, or only launch."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from evtc import private
from evtc.errors import EpilogueError, OperandError
from evtc.frontend import Binding, Parsed, TensorSpec, function_key, parameter_names, parse
from evtc.frontend.autocast import autocast_dtype
from evtc.frontend.wrappers import FromSource, Traced, resolve
from evtc.plans.memo import Memo, signature
from evtc.plans.operands import Operands, allows_tf32, autocast, check_tensor, common_device
from evtc.plans.options import Options
from evtc.plans.outputs import as_outputs, find_aliases
from evtc.plans.report import Compiled, Rehearsal, report
from evtc.plans.runner import Executable, Runner
from evtc.plans.training import Builder, Training, needed_gradients
from evtc.torch_ops.autograd import EvtcGemm
from evtc.torch_ops.capture import is_traced, traced_call

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_FUNCTIONS, _BINDINGS, _CALLS = 1024, 64, 2048  # kept by one planner; the bindings, for each function


@dataclass(frozen=True)
class Call:
    """A function, parsed for one signature of its tensors."""

    runner: Runner
    pack: Callable[[Sequence[Tensor]], Any]
    executable: Executable | None  # for calls without `out`, whose layouts the signature settles
    training: Training | None  # for calls that autograd records, whose `runner` gives what is saved too
    read: Any = None  # its binding's

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any], out: Any = None) -> Any:
        if self.training is not None:
            return self.pack(EvtcGemm.call((self.training, self.executable, numbers), *tensors))
        if (executable := self.executable) is None:
            return self.pack(self.runner(tensors, numbers, as_outputs(out)))
        if executable.random or len(executable.outputs) != 1:
            return self.pack(executable.run(tensors, numbers))
        (buffer,) = executable.outputs  # the usual call, for which `executable.run` takes a microsecond more
        result = executable.empty(buffer.shape, buffer.strides, buffer.dtype)
        executable.launch((*tensors, result), numbers)
        return self.pack((result,))


Planned = tuple[Call, list[Tensor], dict[str, Any]]


class Planner:
    """Runs `fn(a @ b, *args, **kwargs)` under one set of options, and remembers the calls that it has planned."""

    training_class = Training
    remembered = _CALLS
    builds = True  # or else it only plans, for calls that are built into a larger one

    def __init__(self, options: Options, names: tuple[str, str], transposed: bool) -> None:
        self.options, self.names, self.transposed = options, names, transposed
        self._bindings: Memo[tuple[Binding, ...]] = Memo(_FUNCTIONS)
        self._calls: Memo[Call] = Memo(self.remembered)
        # In front of `_calls`, since a signature is slow to make: the last call for each binding and operands' sizes.
        self._recent: Memo[tuple[Callable[..., bool], tuple[Any, ...], Call]] = Memo(self.remembered)

    def run(self, fn: Any, a: Any, b: Any, args: Args, kwargs: Kwargs, out: Any) -> Any:
        if is_traced(a):
            operands = [autocast(each) for each in (a, *as_parts(b))]
            settings = self.options.constants(), self.names, self.transposed, out is not None
            eager = functools.partial(self._run, fn, operands[0], operands[1:], args, kwargs, out)
            return traced_call("gemm", settings, operands, [(fn, args, kwargs)], out, eager)
        call, tensors, numbers = self.plan(fn, a, b, args, kwargs, out)
        return call.run(tensors, numbers, out)

    def _run(self, fn: Any, a: Any, b: Any, args: Args, kwargs: Kwargs, out: Any) -> Any:
        call, tensors, numbers = self.plan(fn, a, b, args, kwargs, out)
        return call.run(tensors, numbers, out)

    def plan(self, fn: Any, a: Any, b: Any, args: Args, kwargs: Kwargs, out: Any) -> Planned:
        """The call, with the tensors and numbers to run it on."""
        operands = as_operands(a, b)
        modes = modes_of(operands, out)
        for binding in self._bindings.get(function_key(fn), ()):
            inputs = binding.read(fn, args, kwargs)
            if inputs is None:
                continue
            tensors, numbers = [*operands, *inputs[0]], inputs[1]
            try:
                sizes = binding.read, a.numel(), operands[-1].numel()
                recent, usual = self._recent.get(sizes), True
                for tensor in tensors:
                    if (address := tensor.data_ptr()) & 15 or not address:
                        usual = False
                if usual and recent and recent[1] == modes and recent[0](*tensors):
                    return recent[2], tensors, numbers
                tensors = resolved(tensors)
                call = self._calls.get((binding.read, modes, signature(tensors)))
            except (AttributeError, RuntimeError, TypeError):  # not a dense tensor: planning says which
                break
            if call is not None:
                if usual and len(set(map(id, tensors))) == len(tensors):
                    self._recent.store(sizes, (private.matcher(tensors), modes, call))
                return call, tensors, numbers

        binding, tensors, numbers, runner, pack = self.examine(fn, operands, args, kwargs, out)
        training = self.training(runner, tensors, out)
        runner = training.runner if training else runner
        executable = runner.build(tensors) if out is None and self.builds else None
        call = Call(runner, pack, executable, training, self._remember(fn, binding).read)
        self._calls.store((call.read, modes, signature(tensors)), call)
        return call, tensors, numbers

    def compile(self, fn: Any, a: Any, b: Any, args: Args, kwargs: Kwargs, out: Any) -> Compiled:
        call, tensors, compiled = self.build(fn, a, b, args, kwargs, out)
        if call.training is None or call.executable is None:
            return compiled
        rehearsal, builder = Rehearsal(call.training, tensors, call.executable), Builder()
        if rehearsal.has_kernels:
            call.training.backward(rehearsal.saved, {}, rehearsal.outputs, launch=builder)
        return compiled.with_backward(rehearsal.described, builder)

    def build(
        self, fn: Any, a: Any, b: Any, args: Args, kwargs: Kwargs, out: Any
    ) -> tuple[Call, list[Tensor], Compiled]:
        """A call that is not to be run, its tensors, and the report of its forward."""
        _, tensors, _, runner, pack = self.examine(fn, as_operands(a, b), args, kwargs, out)
        training, results = self.training(runner, tensors, out), len(runner.graph.outputs)
        runner = training.runner if training else runner
        outs = () if out is None else as_outputs(out)
        aliases = find_aliases(tensors, runner.names, runner.first_input, outs)
        executable = runner.build(tensors, outs, aliases, running=False)
        return Call(runner, pack, executable, training), tensors, report(runner, tensors, executable, results)

    def examine(
        self, fn: Any, given: Sequence[Any], args: Args, kwargs: Kwargs, out: Any
    ) -> tuple[Binding, list[Tensor], dict[str, Any], Runner, Callable[[Sequence[Tensor]], Any]]:
        """Check the call and make its graph. `Runner` goes on from there: simplify, lower, build."""
        operands, given = self.operands(given), [*map(private.waited, given)]
        _, accumulator = operands.normalise(given)
        device = common_device(list(zip(operands.names, given, strict=True)), len(given))
        check_arguments(fn, args, kwargs, out)
        parsed = self.parse(fn, accumulator, device, args, kwargs)
        inputs = parsed.binding.read(fn, args, kwargs)
        if inputs is None:
            raise EpilogueError("something that the function reads changes each time that it is read")
        tensors = [*given, *map(private.waited, inputs[0])]
        for (name, _), tensor in zip(parsed.binding.tensors, tensors[len(given) :], strict=True):
            check_tensor(name, tensor)
        runner = self.runner(parsed, operands, tensors, function_name(fn))
        return parsed.binding, resolved(tensors), inputs[1], runner, parsed.pack

    def parse(self, fn: Any, accumulator: TensorSpec, device: torch.device, args: Args, kwargs: Kwargs) -> Parsed:
        return parse(fn, accumulator, device, args, kwargs)

    def operands(self, given: Sequence[Any]) -> Operands:
        return name_operands(self.names, len(given) - 1, self.transposed)

    def runner(self, parsed: Parsed, operands: Any, tensors: Sequence[Tensor], name: str) -> Runner:
        return Runner(parsed.graph, operands, self.options, name)

    def training(self, runner: Runner, tensors: Sequence[Tensor], out: Any) -> Training | None:
        """The plan of a call that autograd must record; None for any other."""
        needs = _needs(runner, tensors, out)
        return self.training_class(runner, tensors, needs) if any(needs) else None

    def _remember(self, fn: Any, binding: Binding) -> Binding:
        """The known binding that equals this one, or else this one, which is then tried first."""
        key = function_key(fn)
        known = self._bindings.get(key, ())
        binding = next((each for each in known if each == binding), binding)
        self._bindings.store(key, (binding, *(each for each in known if each is not binding))[:_BINDINGS])
        return binding


def name_operands(names: Sequence[str], parts: int, transposed: bool) -> Operands:
    a, b = names
    if not parts:
        raise OperandError(f"`{b}` is empty; it needs at least one tensor")
    return Operands((a, b) if parts == 1 else (a, *(f"{b}[{i}]" for i in range(parts))), transposed)


def as_parts(b: Any) -> Sequence[Any]:
    return b if isinstance(b, (tuple, list)) else (b,)


def as_operands(a: Any, b: Any) -> Sequence[Any]:
    operands = (a, *b) if type(b) is not Tensor and isinstance(b, (tuple, list)) else (a, b)
    return [autocast(operand) for operand in operands] if private.any_autocast() else operands


def modes_of(operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    """What a plan depends on beside its tensors and its function."""
    return (
        len(operands),
        out is None,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        private.any_autocast() and (autocast_dtype("cpu"), autocast_dtype("cuda")),
        getattr(operands[0], "dtype", None) is torch.float32 and allows_tf32(),
        # A dual tensor looks like any other, so under forward-mode AD nothing is taken from an earlier call.
        private.dual_level() >= 0 and object(),
    )


def resolved(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A lazily negated view holds the wrong sign in memory, and a collective's result may not be there yet."""
    if private.pending_type() in map(type, tensors):
        tensors = [*map(private.waited, tensors)]
    return [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]


def check_arguments(fn: Any, args: Args, kwargs: Kwargs, out: Any) -> None:
    if fn is None and (args or kwargs):
        given = f"`{next(iter(kwargs))}`" if kwargs else "an argument"
        raise OperandError(
            f"{given} was given, but no function to take it",
            advice="Pass the function by position, after the operands: evtc.linear(x, w, lambda y, b: y + b, bias).",
        )
    if out is not None and "out" in parameter_names(fn)[len(args) :]:
        raise OperandError(
            "`out=` is ambiguous: it names the call's outputs, but the function has a parameter `out` too",
            advice="Pass the function's own `out` by position.",
        )


def _needs(runner: Runner, tensors: Sequence[Tensor], out: Any) -> tuple[bool, ...]:
    """Which tensors get a gradient."""
    duals = needed_gradients(runner, [forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors])
    if any(duals):
        raise OperandError(
            f"`{runner.names[duals.index(True)]}` has a tangent, and evtc does not support forward-mode AD",
            advice="Use backward(), or call the function itself: fn(a @ b, ...).",
        )
    needs = needed_gradients(runner, [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors])
    if any(needs) and out is not None:
        raise OperandError(
            f"`{runner.names[needs.index(True)]}` requires a gradient, and autograd cannot follow a write to `out`",
            advice="Call under torch.no_grad(), or leave `out` out.",
        )
    return needs


def function_name(fn: Any) -> str:
    """A plain identifier, for kernels and reports."""
    fn = resolve(fn) if isinstance(fn, str) else fn
    while isinstance(fn, functools.partial | Traced | FromSource):
        fn = fn.func if isinstance(fn, functools.partial) else fn.function
    name = "gemm" if fn is None else str(getattr(fn, "__name__", type(fn).__name__))
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:48].lstrip("0123456789_") or "epilogue"
