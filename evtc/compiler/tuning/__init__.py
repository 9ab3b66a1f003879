"""Finds the fastest of some configs by running them, and remembers it. It knows nothing of what they configure."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from evtc.compiler.tuning import store
from evtc.compiler.tuning.card import Call, Card
from evtc.compiler.tuning.compilers import Source, compile_all
from evtc.errors import EvtcError
from evtc.runtime.cache import Kernel
from evtc.runtime.context import holding

__all__ = ["Candidate", "Card", "Config", "Search", "Tuned", "bucket", "tune"]

Config = Mapping[str, Any]  # JSON data
_HEAT_ROUNDS, _FINAL_ROUNDS = 3, 11
_FINALISTS = 4  # beside the default
_MARGIN = 0.995  # a smaller gain than this is noise, and the default stays

_lock = threading.RLock()  # two searches at once would spoil each other's times
_listed: contextvars.ContextVar[list[tuple[str, Source]] | None] = contextvars.ContextVar("listed", default=None)


class Candidate(NamedTuple):
    sources: Sequence[Source]  # each kernel's name and source
    bind: Callable[[Sequence[Kernel]], Call]  # from those kernels to a call that writes only scratch tensors


@dataclass(frozen=True)
class Search:
    title: str  # with the exact sizes
    key: str  # all that the best config depends on but the card, with any size that varies put in a `bucket`
    configs: Callable[[], Sequence[Config]]  # the default first
    build: Callable[[Config], Candidate]  # raises an EvtcError for a config that cannot run this call


class Tuned(NamedTuple):
    config: Config | None  # None leaves the default
    note: str  # for a report
    postponed: bool = False  # by a graph capture, so that a later call should ask again
    borrowed: bool = False  # from a search with another title, and so of another size in the bucket


def bucket(size: int) -> int:
    """The least power of two that is not below it."""
    return 1 << max(size - 1, 0).bit_length()


def listing() -> contextlib.AbstractContextManager[list[tuple[str, Source]]]:
    """Within, a search runs nothing, and adds to the list each kernel that it would compile, with its architecture."""
    return holding(_listed, [])


def tune(search: Search, card: Card | None) -> Tuned:
    """The config that is stored for this key and card, or else the one that is now measured to be fastest."""
    if card is None:
        return Tuned(None, "not autotuned: that needs a GPU of this architecture")
    with _lock:
        entry = store.load(card.name, search.key)
        if entry is None or not _candidate(search, entry.config):
            if (listed := _listed.get()) is not None:
                listed += [(card.arch, source) for source in _sources(_candidates(search))]
                return Tuned(None, "not autotuned: its kernels are only being listed")
            if card.is_capturing():
                return Tuned(None, "not autotuned: a CUDA graph is being captured", postponed=True)
            try:
                found = _measure(search, card)
            except torch.OutOfMemoryError:
                note = "not autotuned: the GPU has no room for scratch tensors"
                warnings.warn(f"evtc: {search.title} was {note}", RuntimeWarning, stacklevel=2)
                return Tuned(None, note)
            entry = store.save(card.name, search.key, found, replacing=entry)
            entry = entry if entry is found or _candidate(search, entry.config) else found
    return Tuned(entry.config, f"autotuned: {_summary(entry, search)}", borrowed=entry.title != search.title)


def _candidate(search: Search, config: Config) -> Candidate | None:
    try:
        return search.build(config)
    except EvtcError:
        return None


def _candidates(search: Search) -> list[tuple[Config, Candidate]]:
    default, *others = search.configs()
    return [(default, search.build(default)), *((x, built) for x in others if (built := _candidate(search, x)))]


def _sources(pairs: Sequence[tuple[Config, Candidate]]) -> list[Source]:
    return list(dict.fromkeys(source for _, candidate in pairs for source in candidate.sources))


def _measure(search: Search, card: Card) -> store.Entry:
    from tqdm import tqdm  # slow to import, and a stored result does not need it

    pairs = _candidates(search)
    sources = _sources(pairs)
    layout = "{desc} {percentage:3.0f}%|{bar:16}| {elapsed}{postfix}"
    with tqdm(total=len(sources) + 2, desc=f"evtc: tuning {search.title}", bar_format=layout) as bar:
        bar.set_postfix_str(f"compiling {len(sources)} kernels")
        kernels = compile_all(sources, card.arch, bar.update)
        with card.isolated():
            configs, calls = zip(*_runnable(pairs, kernels), strict=True)
            bar.set_postfix_str(f"timing {len(calls)} configs")
            heats = card.race(calls, _HEAT_ROUNDS)
            bar.update()
            finalists = [0, *sorted(range(1, len(calls)), key=heats.__getitem__)[:_FINALISTS]]
            times = card.race([calls[i] for i in finalists], _FINAL_ROUNDS)
        best = min(range(len(times)), key=lambda i: times[i] * (1 if i else _MARGIN))
        entry = store.Entry(dict(configs[finalists[best]]), round(times[best], 2), round(times[0], 2), search.title)
        bar.update()
        bar.set_postfix_str(f"{entry.microseconds:.1f} µs, from {entry.default_microseconds:.1f}")
    return entry


def _runnable(
    pairs: Sequence[tuple[Config, Candidate]], kernels: Mapping[Source, Kernel | EvtcError]
) -> Iterator[tuple[Config, Call]]:
    """A config that fails is left out, unless it is the default."""
    for number, (config, candidate) in enumerate(pairs):
        try:
            call = candidate.bind([_checked(kernels[source]) for source in candidate.sources])
            call()
        except EvtcError:
            if number == 0:
                raise
        else:
            yield config, call


def _checked(kernel: Kernel | EvtcError) -> Kernel:
    if isinstance(kernel, EvtcError):
        raise kernel
    return kernel


def _summary(entry: store.Entry, search: Search) -> str:
    time = f"{entry.microseconds:.1f} µs" + f" for {entry.title}" * (entry.title != search.title)
    if entry.microseconds == entry.default_microseconds:
        return f"the default config, at {time}"
    return f"config={entry.config}, at {time} against the default's {entry.default_microseconds:.1f}"
