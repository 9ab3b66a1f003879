"""A function and an example of its call, from a command line. The subcommands share it.

`add_arguments(parser)` declares the options, and `load(args)` gives the `Example`.
"""

import argparse
import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evtc.api.attention import Attention
from evtc.api.fuse import Fused, FusedModule
from evtc.api.gemm import MLP, Gemm, Linear
from evtc.api.grouped import GroupedGemm
from evtc.api.ragged import per_group, per_row
from evtc.api.report import Request
from evtc.compiler.options import Options, check_arch
from evtc.errors import EvtcError, OperandError
from evtc.frontend.composer import function_name
from evtc.ir.labels import dtype_label
from evtc.tools.loader.arguments import HELP, Blank, arrange, parse_dtype, parse_shape
from evtc.tools.loader.functions import find_function

__all__ = ["Example", "add_arguments", "load"]

_PLANS: dict[str, Any] = {"linear": Linear, "gemm": Gemm, "mlp": MLP, "attention": Attention, "fuse": Fused}
_FUNCTION = "file.py:fn, package.module:fn, a file with one public function, or a name in evtc.epilogues such as swiglu"
_ARG = (
    f"an argument of the function; repeat it for each, and for each of *args. {HELP} Floats are drawn from a normal "
    "distribution, and integers of 16 bits or more from 0 to N - 1."
)
_CALL = (
    "what takes the function: linear (the default), with x (M, K) and a weight (N, K); gemm, with b (K, N); mlp, with "
    "a second weight back to K columns; attention, with one head of size K, M queries and N keys; or fuse, where --arg "
    "gives every argument. That is the default for a result of evtc.fuse, which keeps its options but for autotune."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("function", help=_FUNCTION)
    add = parser.add_argument_group("the example call").add_argument
    add("--shape", default="4096x4096x4096", metavar="MxNxK", help="the GEMM's sizes (default: %(default)s)")
    add(
        "--dtype",
        default="bfloat16",
        help="the operands': torch's name, bf16, fp16, fp32 or fp8 (default: %(default)s)",
    )
    add("--arg", action="append", default=[], metavar="NAME=SPEC", help=_ARG)
    add("--call", choices=list(_PLANS), help=_CALL)
    add("--weights", type=int, default=1, metavar="COUNT", help="divide N among a tuple of this many weights")
    add("--groups", type=int, metavar="G", help="a grouped GEMM of ragged rows, with G weights and `offs`")
    add("--per-group", action="append", default=[], metavar="NAME", help="each group has its own of this argument")
    add("--per-row", action="append", default=[], metavar="NAME", help="each group sees its rows of this argument")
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
    recompute: bool | None = None
    groups: int | None = None
    per_group: Sequence[str] = ()
    per_row: Sequence[str] = ()

    @property
    def name(self) -> str:
        return function_name(self.fn)

    def function(self, device: torch.device | str) -> Any:
        """`fn`; if it is a module, a copy of it on `device`."""
        return copy.deepcopy(self.fn).to(device) if isinstance(self.fn, torch.nn.Module) else self.fn

    def plan(self, device: torch.device | str = "meta", **options: Any) -> Any:
        """For inputs on `device`. `options` are a plan's, and override the command line's."""
        own = {"arch": self.arch, "config": self.config, "precise": self.precise, "recompute": self.recompute}
        return (GroupedGemm if self.groups else _PLANS[self.call])(self.function(device), **own | options)

    def inputs(self, device: torch.device | str = "meta", fill: bool = True) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The plan's arguments and keywords. The data is random, the same each time, and `a @ b` has unit variance."""
        (m, n, k), stack = self.shape, (self.groups,) if self.groups else ()
        generator = torch.Generator(device).manual_seed(0) if fill and torch.device(device).type != "meta" else None

        def make(blank: Blank, scale: float = 1.0) -> Tensor:
            return blank.make(device, generator, scale, n).requires_grad_(self.grad and blank.dtype.is_floating_point)

        def operand(*shape: int, scale: float = 1.0) -> Tensor:
            return make(Blank(shape, self.dtype), scale)

        def argument(name: str, value: Any) -> Any:
            if name in self.per_group:
                return per_group(make(replace(value, shape=(*stack, *value.shape))))
            value = make(value) if isinstance(value, Blank) else value
            return per_row(value) if name in self.per_row else value

        operands: list[Any] = [operand(1, 1, rows, k) for rows in (m, n, n)] if self.call == "attention" else []
        if self.call not in ("attention", "fuse"):
            a, shape = operand(m, k), (k, n // self.weights) if self.call == "gemm" else (n // self.weights, k)
            parts = tuple(operand(*stack, *shape, scale=k**-0.5) for _ in range(self.weights))
            operands = [a, parts if self.weights > 1 else parts[0].mT if stack and self.call == "linear" else parts[0]]
        if self.call == "mlp":
            described = replace(self, call="linear").request(device).describe()
            width = (1, *described.compiled.specs(described.tensors)[0].shape)[-1]
            operands.append(operand(k, width, scale=max(width, 1) ** -0.5))
        args = (*operands, *map(argument, self.names, self.args))
        kwargs = {name: argument(name, value) for name, value in self.kwargs.items()}
        if self.groups:
            kwargs["offs"] = (torch.arange(1, self.groups + 1, device=device) * m // self.groups).int()
        return args, kwargs

    def request(self, device: torch.device | str, **options: Any) -> Request:
        """What `plan.compile` would build, on inputs with no data."""
        plan, (args, kwargs) = self.plan(device, **options), self.inputs(device, fill=False)
        plan._compile = lambda request, planner=plan._planner: Request(planner, *request)
        return plan.compile(*args, **kwargs)

    def blank_device(self) -> str:
        """Where to make inputs that need no data: "meta", unless the function reads a tensor of its own."""
        refusals = []
        for device in ["meta", "cpu", *["cuda"] * torch.cuda.is_available()]:  # unfilled, they cost a CPU no memory
            try:
                return self.request(device).describe().composer.device().type
            except EvtcError as error:
                refusals.append(error)
        raise refusals[0]

    def __str__(self) -> str:
        given = [
            f"{name}={value!r}" for name, value in (*zip(self.names, self.args, strict=True), *self.kwargs.items())
        ]
        if self.call == "fuse":
            return f"{self.name}({', '.join(given)})"
        sizes, dtype = "x".join(map(str, self.shape)), dtype_label(self.dtype)
        where = {"mlp": f"in a {sizes} MLP", "attention": f"in {sizes} attention"}.get(
            self.call, f"after a {sizes} GEMM"
        )
        return f"{self.name}({', '.join(['accum', *given])}) {where} in {dtype}"


def load(args: argparse.Namespace, fn: Any = None) -> Example:
    """With no `fn` it runs the user's file. What is wrong with that, or with an option, is an `EvtcError`."""
    shape, dtype, config = parse_shape(args.shape), parse_dtype(args.dtype), _config(args.config)
    if args.weights < 1 or shape[1] % args.weights:
        raise OperandError(f"--weights {args.weights} does not divide N, which is {shape[1]}")
    arch, call, own = check_arch(args.arch), args.call or "linear", Options()
    fn = find_function(args.function) if fn is None else fn
    if isinstance(plan := fn.plan if isinstance(fn, FusedModule) else fn, Fused):
        fn, call, own = plan.fn, args.call or "fuse", plan.options
    names, values, keywords = arrange(fn, args.arg, shape, dtype, call != "fuse")
    arch = arch or own.arch or (None if torch.cuda.is_available() else "sm_90a")
    options = arch, own.config if config is None else config, args.precise or own.precise, own.recompute
    groups = args.groups, args.per_group, args.per_row
    example = Example(fn, shape, dtype, values, keywords, names, call, args.weights, args.grad, *options, *groups)
    _check_kind(example)
    return example


def _check_kind(example: Example) -> None:
    marked = [*(("--per-group", x) for x in example.per_group), *(("--per-row", x) for x in example.per_row)]
    if example.weights > 1 and example.call in ("attention", "fuse"):
        raise OperandError(f"--weights does not go with --call {example.call}")
    if example.groups is None and marked:
        raise OperandError(f"{marked[0][0]} goes with --groups")
    if example.groups is not None and example.call not in ("linear", "gemm"):
        raise OperandError(f"--groups does not go with --call {example.call}")
    if example.groups is not None and (not 1 <= example.groups < 2**31 or example.weights > 1):
        raise OperandError("--groups takes a positive count, and one weight for each group")
    given = dict(zip(example.names, example.args, strict=True)) | dict(example.kwargs)
    for option, name in marked:
        if not isinstance(given.get(name), Blank):
            raise OperandError(f"{option} {name!r} names no tensor argument of the function")
        if name in example.per_group and name in example.per_row:
            raise OperandError(f"{name!r} cannot be both --per-group and --per-row")


def _config(text: str | None) -> Any:
    if text is None or text.isidentifier():
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        advice = """Write --config portable, or --config '{"tile_n": 128}'."""
        raise OperandError(f"--config is not valid JSON: {error}", advice=advice) from None
