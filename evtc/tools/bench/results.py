"""A run's results as JSON, from which every table and chart is made.

The file is an object with `format`; `card`, `versions`, `commit` and `date`; `rows` and `sweep`, each from an id to
what `rows.measure` gives; `costs`; and `models`, from a model and its way of running to what `models.measure` gives,
which an old file lacks.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evtc.errors import EvtcError

FORMAT = 1
Results = dict[str, Any]
Row = Mapping[str, Any]
_RIVALS = ("eager", "compile", "max-autotune", "cublaslt", "quack", "flash_attn")  # which compute what evtc does
_SECTIONS = ("rows", "sweep", "costs", "models")


def new(machine: Mapping[str, Any]) -> Results:
    return {"format": FORMAT, **machine, **{section: {} for section in _SECTIONS}}


def save(results: Results, path: Path) -> None:
    """A row takes one line."""

    def text(value: Any, depth: int) -> str:
        if not (depth < 2 and value and isinstance(value, dict)):
            return json.dumps(value, ensure_ascii=False)
        items = [f"{' ' * (depth + 1)}{json.dumps(key)}: {text(item, depth + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{' ' * depth}}}"

    path.write_text(text(results, 0) + "\n", encoding="utf-8")


def load(paths: Sequence[Path]) -> Results:
    """Several runs on one model of card become one, in which a later run's row replaces an earlier one's."""
    first, *later = runs = [_read(path) for path in paths]
    for path, run in zip(paths[1:], later, strict=True):
        if run["card"] != first["card"]:
            raise EvtcError(f"{path} was measured on {run['card']}, and {paths[0]} on {first['card']}")
        for section in (*_SECTIONS, "versions"):
            first[section] |= run[section]
    commits = dict.fromkeys(run["commit"] for run in runs if run["commit"])
    return first | {"commit": " and ".join(commits) or None, "date": runs[-1]["date"]}


def _read(path: Path) -> Results:
    try:
        results = json.loads(path.read_bytes())
        if results["format"] != FORMAT:
            reason = f"{path} has format {results['format']}, and this version of evtc reads {FORMAT}"
            raise EvtcError(reason, advice="Upgrade evtc.")
        results.setdefault("models", {})
        for key in ("card", "versions", "commit", "date", *_SECTIONS):
            results[key]
    except (ValueError, LookupError, TypeError) as error:
        raise EvtcError(f"{path} holds no results of `evtc bench`: {error!r}") from None
    return results


def has_failures(results: Results) -> bool:
    rows = [*results["rows"].values(), *results["sweep"].values(), *results["models"].values(), results["costs"]]
    return any(row.get("failures") for row in rows)


def fastest(row: Row, entrant: str) -> str | None:
    """Its name, or that of the fastest of its configs, if it was timed."""
    times = row["microseconds"]
    return min((name for name in times if entrant in (name, name.split()[0])), key=times.get, default=None)


def ratio(row: Row, entrant: str, over: str = "bare") -> float | None:
    first, second = fastest(row, entrant), fastest(row, over)
    return row["microseconds"][first] / row["microseconds"][second] if first and second else None


def against_fastest_rival(row: Row) -> tuple[float, str] | None:
    """evtc's time over that rival's, to two places, and its name. Where no other ran, the rival is bare."""
    for names in (_RIVALS, ("bare",)):
        if found := [(times, name) for name in names if (times := ratio(row, "evtc", name))]:
            times, name = max(found)
            return round(times, 2), name
    return None


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))
