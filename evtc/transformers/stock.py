"""Gives a module another `forward`, and goes back to its own code for what evtc refuses."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from evtc.errors import EvtcError
from evtc.frontend.evaluator import MEANINGS

Forward = Callable[..., Any]
Wrap = Callable[[Forward], Forward]

_REFUSED = "_evtc_refused"


def subclass(module: Any, wrap: Wrap) -> None:
    """Unlike a `forward` of the module's own, a class also serves its replicas. The class keeps its name."""
    if hasattr(module, "_evtc_patched"):
        return
    if "forward" in vars(module):
        log(f"{type(module).__name__} stays stock: its forward was replaced before `patch`, as accelerate does")
    else:
        module.__class__ = _subclass(module.__class__, wrap)


@functools.cache
def _subclass(kind: Any, wrap: Wrap) -> Any:
    forward = functools.wraps(kind.forward)(wrap(kind.forward))
    MEANINGS[forward] = kind.forward  # inside a function that evtc traces

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind, wrap), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_evtc_patched": True, "__doc__": kind.__doc__}
    return type(kind)(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def _blank(kind: Any, wrap: Wrap) -> Any:
    """For a copy or a pickle."""
    return object.__new__(_subclass(kind, wrap))


def attempt(module: nn.Module, part: str, fused: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The result, or None if evtc refuses. It is then not asked again, since a refusal is slow."""
    if getattr(module, _REFUSED, False):
        return None
    try:
        return fused(*args, **kwargs)
    except EvtcError as error:
        if isinstance(error, IndexError):  # the fault is in a tensor's values
            raise
        setattr(module, _REFUSED, True)
        log(f"{type(module).__name__} keeps its stock {part}: {error.reason}")
        return None


def try_again(module: nn.Module) -> None:
    vars(module).pop(_REFUSED, None)


@functools.cache
def log(message: str) -> None:
    """Once, however many layers have the same reason."""
    logging.getLogger("evtc").warning(message)
