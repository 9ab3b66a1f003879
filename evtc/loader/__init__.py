"""A function and an example of its call, from a command line. The subcommands share it.

`add_arguments(parser)` declares the options, and `load(args)` gives the `Example`.
"""

import argparse
import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evtc.errors import EvtcError, OperandError
from evtc.ir.labels import dtype_label
from evtc.loader.arguments import HELP, Blank, arrange, parse_dtype, parse_shape
from evtc.loader.functions import find_function
from evtc.plans.calls import Planner, as_operands, function_name
from evtc.plans.gemm import Gemm, Linear
from evtc.plans.options import Options, check_arch

__all__ = ["Example", "add_arguments", "load"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("function", help="file.py:fn, package.module:fn, or a name in evtc.epilogues such as swiglu")
    add = parser.add_argument_group("the example call").add_argument
    add("--shape", default="4096x4096x4096", metavar="MxNxK", help="the GEMM's sizes (default: %(default)s)")
    add("--dtype", default="bfloat16", help="the operands' dtype (default: %(default)s)")
    add("--arg", action="append", default=[], metavar="NAME=SPEC", help=f"an argument of the function. {HELP}")
    add("--call", choices=["linear", "gemm"], default="linear", help="weights are (N, K), the default, or (K, N)")
    add("--weights", type=int, default=1, metavar="COUNT", help="divide N among a tuple of this many weights")
    add("--grad", action="store_true", help="every floating-point tensor requires a gradient")
    add("--arch", help="the GPU to compile for (default: this machine's, or sm_90a if it has none)")
    add("--config", help='hopper, portable, or settings as JSON, such as {"tile_n": 128}')
    add("--precise", action="store_true", help="use no hardware approximation")


@dataclass(frozen=True)
class Example:
    """`example.plan()(*args, **kwargs)` is the call, where `args, kwargs = example.inputs(device)`."""

    fn: Any
    shape: tuple[int, int, int]  # M, N, K
    dtype: torch.dtype
    args: tuple[Any, ...]  # the function's, after the accumulator; a `Blank` stands for a tensor
    kwargs: Mapping[str, Any]
    names: tuple[str, ...]  # of `args`
    call: str = "linear"
    weights: int = 1
    grad: bool = False
    arch: str | None = None  # None for this machine's GPU
    config: Any = None
    precise: bool = False

    @property
    def name(self) -> str:
        return function_name(self.fn)

    @property
    def operand_names(self) -> tuple[str, str]:
        return ("x", "weight") if self.call == "linear" else ("a", "b")

    def function(self, device: torch.device | str) -> Any:
        """`fn`; if it is a module, a copy of it on `device`."""
        return copy.deepcopy(self.fn).to(device) if isinstance(self.fn, torch.nn.Module) else self.fn

    def plan(self, device: torch.device | str = "meta", **options: Any) -> Gemm | Linear:
        """For inputs on `device`. `options` are a plan's, and override the command line's."""
        options = {"arch": self.arch, "config": self.config, "precise": self.precise} | options
        return (Linear if self.call == "linear" else Gemm)(self.function(device), **options)

    def inputs(self, device: torch.device | str = "meta", fill: bool = True) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`(a, b, *args)` and `kwargs`. The data is random, the same each time, and `a @ b` has unit variance."""
        m, n, k = self.shape
        generator = torch.Generator(device).manual_seed(0) if fill and torch.device(device).type != "meta" else None

        def make(value: Any, scale: float = 1.0) -> Any:
            if not isinstance(value, Blank):
                return value
            tensor: Tensor = value.make(device, generator, scale, n)
            return tensor.requires_grad_(self.grad and tensor.is_floating_point())

        weight = Blank((n // self.weights, k) if self.call == "linear" else (k, n // self.weights), self.dtype)
        a, parts = make(Blank((m, k), self.dtype)), tuple(make(weight, k**-0.5) for _ in range(self.weights))
        args = (a, parts if self.weights > 1 else parts[0], *map(make, self.args))
        return args, {name: make(value) for name, value in self.kwargs.items()}

    def blank_device(self) -> str:
        """Where to make inputs that need no data: "meta", unless the function reads a tensor of its own."""
        planner, refusals = Planner(Options(), self.operand_names, self.call == "linear"), []
        for device in ["meta", "cpu", *["cuda"] * torch.cuda.is_available()]:  # unfilled, they cost a CPU no memory
            try:
                (a, b, *args), kwargs = self.inputs(device, fill=False)
                _, tensors, _, runner, _ = planner.examine(
                    self.function(device), as_operands(a, b), (*args,), kwargs, None
                )
                return runner.device(tensors).type
            except EvtcError as error:
                refusals.append(error)
        raise refusals[0]

    def __str__(self) -> str:
        given = [*zip(self.names, self.args, strict=True), *self.kwargs.items()]
        call = ", ".join(["accum", *(f"{name}={value!r}" for name, value in given)])
        return f"{self.name}({call}) after a {'x'.join(map(str, self.shape))} GEMM in {dtype_label(self.dtype)}"


def load(args: argparse.Namespace) -> Example:
    """It runs the user's file. What is wrong with that, or with an option, is an `EvtcError`."""
    shape, dtype, config = parse_shape(args.shape), parse_dtype(args.dtype), _config(args.config)
    if args.weights < 1 or shape[1] % args.weights:
        raise OperandError(f"--weights {args.weights} does not divide N, which is {shape[1]}")
    arch = check_arch(args.arch) or (None if torch.cuda.is_available() else "sm_90a")
    fn = find_function(args.function)
    names, values, keywords = arrange(fn, args.arg, shape, dtype)
    return Example(
        fn, shape, dtype, values, keywords, names, args.call, args.weights, args.grad, arch, config, args.precise
    )


def _config(text: str | None) -> Any:
    if text is None or text.isidentifier():
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        advice = """Write --config portable, or --config '{"tile_n": 128}'."""
        raise OperandError(f"--config is not valid JSON: {error}", advice=advice) from None
