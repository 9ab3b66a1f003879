"""An export holds a copy of evtc's own module in this one's place."""

from evtc.runtime.counters import Counters

__all__ = ["Counters"]
