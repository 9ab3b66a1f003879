"""A plan's options, and the machine that they have it built for."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from evtc.errors import CompileError, OperandError
from evtc.ir.symbols import settle
from evtc.runtime.context import holding

# The multiprocessors of each architecture's best-known card, for a build with no GPU to ask.
MULTIPROCESSORS = {"sm_80": 108, "sm_86": 84, "sm_87": 16, "sm_89": 128, "sm_90a": 132, "sm_100": 148, "sm_103": 148,
                   "sm_110": 20, "sm_120": 170, "sm_121": 48}  # fmt: skip
_assumed: ContextVar[int | None] = ContextVar("multiprocessors", default=None)


@dataclass(frozen=True)
class Options:
    arch: str | None = None
    config: Any = None
    precise: bool = False
    recompute: Any = None  # a `passes.saving.Recompute`
    autotune: bool = False

    def constants(self) -> tuple[Any, ...]:
        """The fields as nested tuples, which Dynamo guards by value."""
        config = tuple(self.config.items()) if isinstance(self.config, Mapping) else self.config
        return self.arch, config, self.precise, self.recompute, self.autotune

    @staticmethod
    def of_constants(constants: Sequence[Any]) -> "Options":
        arch, config, *rest = constants
        return Options(
            arch, {key: settle(value) for key, value in config} if isinstance(config, tuple) else config, *rest
        )

    @property
    def plain(self) -> "Options":
        """For a backward's plain GEMMs. Of `config`, only the kind of kernel suits a product of other shapes."""
        kernel = self.config.get("kernel") if isinstance(self.config, Mapping) else self.config
        return Options(self.arch, kernel, autotune=self.autotune)

    @property
    def unsplit(self) -> "Options":
        """For a product that must have the same bits in a slice as it has whole."""
        config = {"kernel": self.config} if isinstance(self.config, str) else self.config or {}
        return replace(self, config={**config, "splits": 1})

    def machine(self, device: torch.device, running: bool) -> tuple[str, int] | None:
        """The architecture and multiprocessors to build for, or None where the CPU is to run the call."""
        if device.type == "cuda":
            from evtc.compiler import cuda

            arch, multiprocessors = cuda.describe_device(device)
            if self.arch in (None, arch):
                return arch, multiprocessors
            if running:
                raise OperandError(
                    f"this plan is for {self.arch}, but {device} is an {arch}",
                    advice='Leave `arch` out. To run the kernel of other GPUs on Hopper, pass config="portable".',
                )
        if self.arch and not running:
            return self.arch, _assumed.get() or MULTIPROCESSORS.get(self.arch) or MULTIPROCESSORS[self.arch[:-1] + "0"]
        if device.type == "cpu" or running:
            return None
        if not torch.cuda.is_available():
            raise CompileError("there is no GPU to compile for", advice='Name one in the plan: arch="sm_90a".')
        return self.machine(torch.device("cuda", torch.cuda.current_device()), running)


def assuming(multiprocessors: int) -> contextlib.AbstractContextManager[int]:
    """Within, this thread's builds with no GPU to ask are for such a card, whatever options their parts make."""
    return holding(_assumed, multiprocessors)


def check_arch(arch: Any) -> str | None:
    """The name under which evtc knows `arch`: only Hopper's kernel needs the features of an "a" target."""
    if arch is None:
        return None
    if isinstance(arch, str) and (found := re.fullmatch(r"(sm_[0-9]+)([0-9])[af]?", arch)):
        family, name = found[1] + "0", found[1] + found[2]
        if name == "sm_90" or family in MULTIPROCESSORS:
            return "sm_90a" if name == "sm_90" else name
    raise OperandError(
        f"`arch` cannot be {arch!r}: evtc knows NVIDIA's GPUs from Ampere to Blackwell",
        advice=f"Choose from {', '.join(MULTIPROCESSORS)}, or leave it out to compile for the tensors' GPU.",
    )
