"""A call as text, which is all that the custom ops are given beside tensors and numbers.

Exported programs store that text, so it is a format with a version: a JSON object with `format`, `build`, `kind` and
the `body` that the kind wrote. It may list `leaves`: the positions of the functions' tensors that are leaves of
autograd's graph, which torch.compile hides from an op. To add a kind of call, subclass `Routine`.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from evtc.errors import EvtcError
from evtc.frontend import TensorSpec
from evtc.frontend.results import Pack
from evtc.frontend.symbolic import Captured

FORMAT = 1

Bind = Callable[[int, TensorSpec, torch.device], Captured]  # parses the call's function of that index
Functions = Sequence[tuple[Any, Any, Any]]  # each function of a call, with its arguments and its keywords
Gradients = Sequence[Tensor | None]


class Inputs(NamedTuple):
    tensors: Sequence[Any]  # the operands, then each function's tensors
    numbers: Sequence[Mapping[str, Any]]  # for each function
    seeds: Sequence[Tensor]


class Recipe(NamedTuple):
    """How a call is differentiated. It is plain data, and holds for any sizes that the call was traced for."""

    needs: Sequence[bool]  # which tensors get a gradient
    saved: Sequence[int]  # what the backward reads: positions among the tensors and then the outputs
    active: Sequence[int]  # the outputs that take a gradient
    details: Any  # the kind's own


class Routine:
    """One kind of call, rebuilt from its `body`. Where `details` is None, no gradient is wanted."""

    kinds: ClassVar[dict[str, type["Routine"]]] = {}
    results: int  # the outputs that the caller sees; any after them are for the backward
    seeds = 0

    def __init_subclass__(cls, kind: str) -> None:
        Routine.kinds[kind] = cls

    def __init__(self, body: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def describe(settings: Any, operands: Sequence[Tensor], functions: Functions, bind: Bind) -> Any:
        """The body, as JSON data."""
        raise NotImplementedError

    @staticmethod
    def pack(packs: Sequence[tuple[Pack, int]], outputs: Sequence[Any]) -> Any:
        """The call's result, given how each function that `describe` bound packs its tensors, and how many."""
        return packs[-1][0](outputs)

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Refuse tensors that the body was not written for, as an exported program can be given."""

    def outputs(self, tensors: Sequence[Tensor], details: Any) -> list[TensorSpec]:
        """What `forward` gives, all contiguous. Sizes may be symbolic."""
        raise NotImplementedError

    def plan(self, examples: Sequence[Tensor], requires_grad: Sequence[bool]) -> Recipe | None:
        """From meta tensors that are like the call's."""
        raise NotImplementedError

    def forward(self, inputs: Inputs, details: Any) -> list[Tensor]:
        raise NotImplementedError

    def write(self, inputs: Inputs, outs: Sequence[Tensor]) -> None:
        """For the kinds that take `out=`."""
        raise NotImplementedError

    def reached(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> Sequence[bool]:
        """Which tensors can get a gradient when only the outputs `given` have one."""
        return [True] * len(examples)

    def passed(self, examples: Sequence[Tensor], given: Sequence[int], details: Any) -> dict[int, int]:
        """The tensors whose gradient is just that of an output, and which, when the outputs `given` have one."""
        return {}

    def backward(
        self, examples: Sequence[Tensor], inputs: Inputs, outputs: Sequence[Any], gradients: Gradients, details: Any
    ) -> Gradients:
        """A gradient or None for each tensor. Of the tensors and outputs, those that were not saved are None."""
        raise NotImplementedError


def dump(kind: str, body: Any, leaves: Sequence[int]) -> str:
    program = {"format": FORMAT, "build": _build(), "kind": kind, "body": body}
    return json.dumps(program | {"leaves": leaves} if leaves else program)


@functools.lru_cache(maxsize=1024)
def load(text: str) -> Routine:
    try:
        program = json.loads(text)
        if program["format"] != FORMAT or program["kind"] not in Routine.kinds:
            raise EvtcError(
                f"this program has a {program['kind']!r} call in format {program['format']}, which this version of "
                f"evtc cannot run: it reads {', '.join(Routine.kinds)} in format {FORMAT}",
                advice="Upgrade evtc, or export the program again.",
            )
        return Routine.kinds[program["kind"]](program["body"])
    except (LookupError, TypeError, ValueError) as error:
        raise EvtcError(f"the text of an evtc call is malformed ({error!r}): {text[:200]!r}") from None


@functools.cache
def _build() -> str:
    """A hash of evtc's Python. PyTorch's disk caches hold what it decided, and notice only a change in the text."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
