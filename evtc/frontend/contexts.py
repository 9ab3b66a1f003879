"""The context managers that an epilogue may use, in a `with` statement or as decorators."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

from evtc import private
from evtc.errors import EpilogueError
from evtc.frontend.objects import Objects
from evtc.frontend.values import Value

Manager = contextlib.AbstractContextManager[None]


class Context:
    """What `torch.no_grad()` and its kin give while a function is parsed."""

    def __init__(self, objects: Objects, manager: Callable[[], Manager]) -> None:
        self._objects, self.manager = objects, manager
        self._entered: list[Manager] = []

    def __enter__(self) -> None:
        self._entered.append(self.manager())
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, function: Any) -> Callable[..., Any]:
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with self:
                return self._objects.call(function, args, kwargs)

        return decorated


def as_block(objects: Objects, thing: Any) -> Context:
    """What a `with` statement was given."""
    if not isinstance(thing, Context):
        raise objects.tracer.error(
            f"a {objects.type_of(thing).__name__} cannot be entered in an epilogue",
            "Write torch.no_grad() or torch.autocast(...) in the `with` itself, or put the `with` around the call.",
        )
    return thing


def no_grad(objects: Objects, function: Any = None) -> Any:
    block = Context(objects, functools.partial(_untracked, objects))
    return block if function is None else block(function)


@contextlib.contextmanager
def _untracked(objects: Objects) -> Iterator[None]:
    """The tensors made within are detached at the end, so that simplification sees the ops between them."""
    tracer = objects.tracer
    if tracer.untracked is not None:
        yield
        return
    made = tracer.untracked = {}
    yield
    tracer.untracked = None
    for value in made.values():
        if id(value) not in objects.reader.inputs and value.dtype.is_floating_point:
            _detach(value)


def _detach(value: Value) -> None:
    with contextlib.suppress(EpilogueError):  # one that can no longer be read says so when it is
        value.alias = value.detach().alias


def autocast(
    objects: Objects, device_type: str, dtype: Any = None, enabled: Any = True, cache_enabled: Any = None
) -> Context:
    tracer, is_on = objects.tracer, objects.truth(enabled)

    @contextlib.contextmanager
    def manager() -> Iterator[None]:
        before = tracer.autocast
        if device_type == tracer.device.type != "meta":
            tracer.autocast = (dtype or before or torch.get_autocast_dtype(device_type)) if is_on else None
        yield
        tracer.autocast = before

    return Context(objects, manager)


def no_effect(objects: Objects, *args: Any) -> Context:
    return Context(objects, contextlib.nullcontext)


def decorator_of(objects: Objects, function: FunctionType) -> Context | None:
    """The block that a decorator of torch's made `function` with."""
    is_torchs = str(function.__globals__.get("__name__")).startswith("torch.")
    if not is_torchs or {"ctx_factory", "autocast_instance"}.isdisjoint(function.__code__.co_freevars):
        return None
    objects.reader.pin(function)
    cells = inspect.getclosurevars(function).nonlocals
    manager = cells.get("autocast_instance") or getattr(cells.get("ctx_factory"), "__self__", None)
    if isinstance(manager, torch.autocast):
        return autocast(objects, manager.device, manager.fast_dtype, private.is_autocast_on(manager))
    if isinstance(manager, torch.no_grad):
        return no_grad(objects)
    raise objects.tracer.error(
        f"{function.__name__} is decorated with {type(manager).__name__}, which an epilogue cannot be",
        "Put it around the call instead.",
    )
