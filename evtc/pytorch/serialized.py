"""A call as text, which is all that the custom ops are given beside tensors and numbers.

Exported programs store that text, so it is a format with a version: a JSON object with `format`, `build`, the call's
`graph`, its `settings`, how many of its tensors are `operands`, and which are `leaves` of autograd's graph, which
torch.compile hides from an op. `migrations.py` reads format 1.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evtc.compiler.compiled import CompiledGraph
from evtc.compiler.options import Options
from evtc.compiler.target import Settings
from evtc.errors import EvtcError, OperandError
from evtc.ir.graph import Graph
from evtc.ir.text import from_text, to_text

FORMAT = 2


def dump(graph: Graph, settings: Settings, operands: int, leaves: Sequence[int] = (), reruns: bool = False) -> str:
    """A call that `reruns` saves only its inputs, and its backward first computes the rest again."""
    call = {"graph": to_text(graph), "settings": asdict(settings), "operands": operands, "leaves": leaves}
    return json.dumps({"format": FORMAT, "build": _build(), **call, **({"reruns": True} if reruns else {})})


def malformed(text: str, error: Exception) -> EvtcError:
    return EvtcError(f"the text of an evtc call is malformed ({error!r}): {text[:200]!r}")


@functools.lru_cache(maxsize=1024)
def load(text: str) -> CompiledGraph:
    try:
        program = json.loads(text)
        if program["format"] != FORMAT:
            raise EvtcError(
                f"this program has a call in format {program['format']}, which this version of evtc cannot run: it "
                f"reads formats up to {FORMAT}",
                advice="Upgrade evtc, or export the program again.",
            )
        settings = Settings(**{**program["settings"], "options": Options(**program["settings"]["options"])})
        return CompiledGraph(from_text(program["graph"]), settings, program["operands"])
    except (LookupError, TypeError, ValueError) as error:
        raise malformed(text, error) from None


def check(compiled: CompiledGraph, tensors: Sequence[Any]) -> None:
    """Refuse tensors that the text was not written for, as an exported program can be given."""
    for name, node, x in zip(compiled.names, compiled.graph.tensors, tensors, strict=False):
        if (x.dtype, len(x.shape)) != (node.dtype, node.rank):
            raise OperandError(
                f"`{name}` is {x.dtype} with {len(x.shape)} dimensions, but this call was traced for {node.dtype} with "
                f"{node.rank}",
                advice="Export the program again, with inputs like these.",
            )


@functools.cache
def _build() -> str:
    """A hash of evtc's Python. PyTorch's disk caches hold what it decided, and notice only a change in the text."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
