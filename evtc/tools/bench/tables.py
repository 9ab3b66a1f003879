"""Results as Markdown: for the terminal, and for the parts of a page that lie between markers."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from evtc.errors import EvtcError
from evtc.tools.bench.results import Results, Row, against_fastest_rival, fastest, geometric_mean, ratio

LABELS = {"eager": "eager", "compile": "compile", "max-autotune": "max-autotune", "cublaslt": "cuBLASLt",
          "quack": "quack", "sonicmoe": "SonicMoE", "flash_attn": "FlashAttention-4", "evtc": "evtc",
          "autotune": "autotuned", "alone": "evtc alone"}  # fmt: skip
_IMPORT_SECONDS, _COLD_SECONDS, _WARM_SECONDS, _TUNING_SECONDS = 0.2, 2.0, 0.1, 20.0
_SWEEP_MEAN, _SWEEP_WORST = 1.03, 1.10  # of the default config's time over the autotuned one's
_WHOLE = {"llama": 0.94, "qwen3": 0.94}  # of compile's step by blocks
_COSTS = "host_microseconds", "peak_bytes"
_MARKED = re.compile(r"(<!-- bench: (\S+) -->\n).*?(<!-- /bench -->)", re.DOTALL)

Table = Sequence[Sequence[str]]  # the header first


def machine(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    commit = f" at commit {results['commit']}" if results["commit"] else ""
    return f"Measured on {results['card']}{commit}, {results['date']}, with {versions}."


def summary(results: Results) -> str:
    """How many rows evtc wins, and each one that it loses."""
    found = {key: each for key, row in results["rows"].items() if (each := against_fastest_rival(row))}
    lost: dict[str, list[str]] = {}
    for key, (times, rival) in found.items():
        if times > 1:
            lost.setdefault(rival, []).append(f"{key} ({times:.2f})")
    won, total = len(found) - sum(map(len, lost.values())), len(results["rows"])
    text = f"On {results['card']}, evtc is at least as fast as every rival that ran on {won} of {total} rows."
    losses = "; ".join(f"{LABELS.get(rival, rival)} on {', '.join(keys)}" for rival, keys in lost.items())
    return text + f" It takes longer than {losses}." * bool(lost) if found else ""


def times(results: Results, aligned: bool = False) -> str:
    """As multiples of bare's."""
    rows, entrants = results["rows"], _entrants(results["rows"].values())
    table = [["id", "workload", "M×N×K", "bare, µs", *(LABELS.get(name, name) for name in entrants), "floor", "target"]]
    for key, row in rows.items():
        bare, floor = row["microseconds"].get("bare"), row["floor"].get("microseconds")
        cells = [_number(ratio(row, name)) if bare else _microseconds(row, name) for name in entrants]
        cells = [cell or "failed" * _has_failed(row, name) for cell, name in zip(cells, entrants, strict=True)]
        cells = [
            f"**{x}**" if x and name == "evtc" and not aligned else x for x, name in zip(cells, entrants, strict=True)
        ]
        start = [key, row["title"], _shape(row), _number(bare, 0)]
        table.append([*start, *cells, _number(floor and bare and floor / bare), verdict(row)])
    return _markdown(table, aligned)


def errors(results: Results, aligned: bool = False) -> str:
    rows = results["rows"]
    entrants = list(dict.fromkeys(["eager", *_entrants(rows.values())]))
    table = [["id", *(LABELS.get(name, name) for name in entrants)]]
    for key, row in rows.items():
        found = [row["errors"].get(fastest(row, name) or name) for name in entrants]
        table += [[key, *("" if error is None else f"{error:.2e}" for error in found)]] * bool(row["errors"])
    return _markdown(table, aligned)


def memory(results: Results, aligned: bool = False) -> str:
    """Peak MB beyond what was allocated before a call."""
    rows = {key: row for key, row in results["rows"].items() if "evtc" in row["peak_bytes"]}
    entrants = [name for name in _entrants(rows.values()) if name != "autotune"]
    table = [["id", *(LABELS.get(name, name) for name in entrants), "target"]]
    for key, row in rows.items():
        peaks = row["peak_bytes"]
        peak, kept = peaks["evtc"]
        if row["memory"] == "logits":
            share = (peak - kept) / (2 * row["shape"][0] * row["shape"][1])
            target = f"{share:.2f} of the logits beside the gradients, of 0.25{_missed(share, 0.25)}"
        else:
            target = row["memory"] + _missed(peak, peaks[row["memory"]][0]) if row["memory"] in peaks else ""
        table.append([key, *(f"{peaks[name][0] / 1e6:.0f}" if name in peaks else "" for name in entrants), target])
    return _markdown(table, aligned)


def costs(results: Results, aligned: bool = False) -> str:
    found, table = results["costs"], [["cost", "evtc", "target"]]
    if "evtc" in found:
        for title, seconds, limit in [
            ("`import evtc`, after torch", found.get("import_seconds"), _IMPORT_SECONDS),
            ("first call, compiling", found["cold_seconds"], _COLD_SECONDS),
            ("first call, from a warm disk cache", found["warm_seconds"], _WARM_SECONDS),
            (f"first call, autotuning on {found['cores']} cores", found["tuning_seconds"], _TUNING_SECONDS),
        ]:
            if seconds is not None:
                table.append([title, f"{seconds:.2f} s", f"{limit:g} s{_missed(round(seconds, 2), limit)}"])
        if "new_size_ms" in found:
            planning = " and ".join(f"{found[f'{count}_products_seconds']:.2f}" for count in (20, 200))
            table.append(["planning 20 and 200 products, with their backward", f"{planning} s", ""])
            table.append(["host time of a QKV + rotary step with a new M", f"{found['new_size_ms']:.1f} ms", ""])
        target = f"`F.linear`'s {found['F.linear']:.1f} µs{_missed(found['evtc'], found['F.linear'])}"
        table.append([f"host time of a later call (eager: {found['eager']:.1f} µs)", f"{found['evtc']:.1f} µs", target])
    return _markdown(table, aligned)


def sweep(results: Results, aligned: bool = False) -> str:
    table = [["layer", "M×N×K", "eager, µs", "evtc, µs", "autotuned, µs", "evtc / eager", "evtc / autotuned"]]
    for row in results["sweep"].values():
        cells = [_number(row["microseconds"].get(name), 1) for name in ("eager", "evtc", "autotune")]
        table.append(
            [row["title"], _shape(row), *cells, *(_number(ratio(row, "evtc", x)) for x in ("eager", "autotune"))]
        )
    return _markdown(table, aligned)


def sweep_summary(results: Results, aligned: bool = False) -> str:
    table = [["the default config's time over", "shapes", "geometric mean", "worst", "target"]]
    for rival, mean_limit, limit in [("autotune", _SWEEP_MEAN, _SWEEP_WORST), ("eager", 1.0, 1.0)]:
        found = [(x, _shape(row)) for row in results["sweep"].values() if (x := ratio(row, "evtc", rival))]
        if found:
            mean, (worst, shape) = geometric_mean([x for x, _ in found]), max(found)
            over = sum(round(x, 2) > limit for x, _ in found)
            target = f"{mean_limit:.2f} in the mean{_missed(mean, mean_limit)}; " * (mean_limit != limit)
            target += f"{limit:.2f} at worst" + f", missed on {over}" * bool(over)
            table.append([LABELS[rival], str(len(found)), f"{mean:.3f}", f"{worst:.2f}, at {shape}", target])
    return _markdown(table, aligned)


def models(results: Results, aligned: bool = False) -> str:
    table = [["model", "entrant", "step, ms", "over compile", "host, ms", "peak, MB", "first step, s", "error"]]
    for key, row in results["models"].items():
        for name, step in row["microseconds"].items():
            times = (
                _number(step / 1e3),
                _number(ratio(row, name, "compile")),
                _number(row["host_microseconds"][name] / 1e3),
            )
            costs = _number(row["peak_bytes"].get(name, 0) / 1e6, 0), _number(row["first_seconds"].get(name), 1)
            table.append([key, name, *times, *costs, f"{row['errors'][name]:.2e}"])
    return _markdown(table, aligned)


def models_summary(results: Results, aligned: bool = False) -> str:
    """A line for each model, over compile's figures."""
    table = [["model", "compile, ms", "eager", "evtc", "evtc's host time", "evtc's peak"]]
    for key, row in results["models"].items():
        shares = [row[fact].get("evtc", 0) / (row[fact].get("compile") or math.inf) for fact in _COSTS]
        times = (
            row["microseconds"].get("compile", 0) / 1e3,
            *(ratio(row, name, "compile") for name in ("eager", "evtc")),
        )
        table.append([key, *map(_number, (*times, *shares))])
    return _markdown(table, aligned)


def whole_models(results: Results, aligned: bool = False) -> str:
    """evtc compiled whole, beside Inductor's better form. That is another row, so both runs must have been joined."""
    table = [["model", "evtc whole, ms", "compile by blocks, ms", "ratio", "target"]]
    for name, limit in _WHOLE.items():
        ours, theirs = (
            results["models"].get(f"{name}, {way}", {}).get("microseconds", {}).get(entrant)
            for way, entrant in (("whole", "evtc"), ("by blocks", "compile"))
        )
        if ours and theirs:
            target = f"{limit:.2f}{_missed(round(ours / theirs, 2), limit)}"
            table.append([name, *map(_number, (ours / 1e3, theirs / 1e3, ours / theirs)), target])
    return _markdown(table, aligned)


BLOCKS: Mapping[str, Callable[[Results], str]] = {
    "machine": machine,
    "summary": summary,
    "times": times,
    "errors": errors,
    "memory": memory,
    "costs": costs,
    "sweep": sweep,
    "sweep-summary": sweep_summary,
    "models": models,
    "models-summary": models_summary,
    "whole-models": whole_models,
}


def report(results: Results) -> str:
    """All of it, for a terminal."""
    parts = [machine(results)]
    for title, table in [
        ("Times, as multiples of bare cuBLAS's. The floor is what bytes and FLOPs allow.", times),
        ("Errors against float64, as the worst result's share of its norm.", errors),
        ("Peak memory, in MB.", memory),
        ("Costs on the host.", costs),
        ("The sweep: bias + GELU.", sweep),
        ("The sweep, summed up.", sweep_summary),
        ("Models.", models),
        ("Models that are compiled whole.", whole_models),
    ]:
        parts += [title, text] if (text := table(results, aligned=True)) else []
    rows = {**results["rows"], **results["sweep"], **results["models"], "costs": results["costs"]}
    return "\n\n".join([*parts, *(line for key, row in rows.items() for line in failures(key, row))])


def progress(key: str, row: Row) -> str:
    """One line, for when a row has just been measured."""
    names = [name for name in ("bare", *_entrants([row])) if fastest(row, name)]
    line = f"{key}: " + ", ".join(f"{LABELS.get(name, name)} {_microseconds(row, name)}" for name in names)
    line += ", not checked, since the function is random" * bool(names and not row["errors"])
    return "\n".join([line, *failures(key, row)])


def failures(key: str, row: Row) -> list[str]:
    return [f"{key}: {name} FAILED: {reason}" for name, reason in row.get("failures", {}).items()]


def updated(page: Path, results: Results) -> str:
    """The page, with each block from `<!-- bench: NAME -->` to `<!-- /bench -->` written anew.

    `NAME:A*,W9` has only the rows whose ids match one of those patterns.
    """

    def block(match: re.Match[str]) -> str:
        name, _, patterns = match[2].partition(":")
        if name not in BLOCKS:
            raise EvtcError(f"{page} has a block named {name}", advice=f"The names are {', '.join(BLOCKS)}.")
        if "<!-- bench: " in match[0][len(match[1]) :]:
            raise EvtcError(f"{page}'s block {match[2]} has no end", advice="Add `<!-- /bench -->` before the next.")
        wanted = (patterns or "*").split(",")
        rows = {key: row for key, row in results["rows"].items() if any(fnmatchcase(key, each) for each in wanted)}
        return f"{match[1]}{BLOCKS[name](results | {'rows': rows}) or 'Not measured.'}\n{match[3]}"

    text, count = _MARKED.subn(block, page.read_text(encoding="utf-8"))
    if not count:
        raise EvtcError(f"{page} has no block from `<!-- bench: NAME -->` to `<!-- /bench -->`")
    return text


def verdict(row: Row) -> str:
    """The target, and whether the default config misses it."""
    if not row["target"]:
        return ""
    limit, rival = row["target"]
    text = f"{limit:.2f}" if rival == "bare" else rival if limit == 1 else f"{limit:.2f} of {rival}"
    default, tuned = (ratio(row, name, rival) for name in ("evtc", "autotune"))
    if default is None:
        return f"{text}, not measured"
    if round(default, 2) <= limit:
        return text
    return f"{text}, met when autotuned" if tuned and round(tuned, 2) <= limit else f"{text}, missed"


def _entrants(rows: Iterable[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in (*row["microseconds"], *row["failures"]))
    kinds = {name.split()[0] for name in names}
    return [*(name for name in LABELS if name in kinds), *(name for name in names if name.startswith("config="))]


def _has_failed(row: Row, entrant: str) -> bool:
    return any(entrant in (name, name.split()[0]) for name in row["failures"])


def _microseconds(row: Row, entrant: str) -> str:
    name = fastest(row, entrant)
    return f"{row['microseconds'][name]:.1f} µs" if name else ""


def _missed(reached: float, limit: float) -> str:
    return ", missed" * (reached > limit)


def _number(value: float | None, digits: int = 2) -> str:
    return f"{value:.{digits}f}" if value else ""


def _shape(row: Row) -> str:
    return "×".join(map(str, row["shape"]))


def _markdown(table: Table, aligned: bool) -> str:
    """Nothing, for a table with only its header."""
    if len(table) == 1:
        return ""
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*table, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in table]
    return "\n".join([lines[0], f"|{'|'.join('-' * max(width + 2, 3) for width in widths)}|", *lines[1:]])
