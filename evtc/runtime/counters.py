"""Which of a kernel's tile counters a launch may use: see templates/scheduler.cuh. An exported package has a copy."""

import itertools

_COUNTERS = 4096  # as in the kernel
_PER_THREAD = 2  # the handle of a stream that is another one in each thread


class Counters(dict[tuple[int, int], int]):
    """One loaded kernel's, by stream and by the id of its capture, or 0 outside one.

    A stream's launches take turns, and so do those captured from it, but a graph may be replayed on any stream.
    Counter 0 stands for none, with which tiles go in a fixed order.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def __missing__(self, key: tuple[int, int]) -> int:
        number = _COUNTERS if key[0] == _PER_THREAD else next(self._numbers)
        return self.setdefault(key, number) if number < _COUNTERS else 0
