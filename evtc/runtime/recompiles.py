"""Says so when one line of a user's program keeps compiling kernels for one function."""

import logging
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from types import FrameType

from evtc.runtime.nvrtc import Kernel

OFTEN = 16  # twice the kernels that a sweep over every M needs
_PLACES = 4096

_counts: Counter[tuple[str, int, str]] = Counter()
_counting = threading.Lock()
_logger = logging.getLogger("evtc")


def note(kernels: Iterable[Kernel]) -> None:
    """For the kernels of one build, on the thread that asked for them."""
    stems = {kernel.name.rpartition("_")[0] for kernel in kernels if not kernel.cache_hit}
    if not stems or (place := _caller()) is None:
        return
    with _counting:
        if len(_counts) > _PLACES:
            _counts.clear()
        _counts.update((*place, stem) for stem in stems)
        often = sorted(stem for stem in stems if _counts[(*place, stem)] == OFTEN)
    if often:
        _logger.warning(
            "%s:%d keeps recompiling: it has compiled %d versions of %s. Usually a new number goes into the "
            "function's source, or into range(), chunk() or dim=, on each call. Pass values that change as arguments, "
            "and only compute with them. Set the logger 'evtc' to INFO to see each compile.",
            *place,
            OFTEN,
            often[0],
        )


def _caller() -> tuple[str, int] | None:
    """The innermost line that is not evtc's, torch's or Python's own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("evtc", "torch") and package not in sys.stdlib_module_names:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
