"""`fuse`: a function or a module with any number of products, as one call."""

import functools
import inspect
import sys
from dataclasses import replace
from types import CodeType
from typing import Any

from torch import nn

from evtc import private
from evtc.api import meanings
from evtc.api.plan import Plan
from evtc.api.report import Compiled
from evtc.frontend.composer import Composer, Result, kind
from evtc.frontend.evaluator import MEANINGS


@kind("fuse")
def _fuse(call: Composer) -> Result:
    return replace(call.apply(0, None), has_library=True)


class Fused(Plan):
    """The plan that `evtc.fuse` gives: `Fused(fn)(*args)` is `fn(*args)`."""

    _kind = "fuse"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._planner((), (), ((self.fn, args, kwargs),))

    def __set_name__(self, owner: type, name: str) -> None:
        if inspect.isfunction(self.fn):
            self.__class__ = FusedMethod

    @property
    def __code__(self) -> CodeType:
        """torch.export reads that of a module's `forward`, for its file and line."""
        return getattr(self.fn, "__code__", Fused.__call__.__code__)

    def __reduce__(self) -> Any:
        """As a decorator it has taken its function's name, so that only it can be found by that."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "<unnamed>").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (type(self), (), self.__getstate__())

    def compile(self, /, *args: Any, **kwargs: Any) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._compile(((), (), ((self.fn, args, kwargs),), None))


class FusedMethod(Fused):
    """A class of its own, since torch 2.11's Dynamo cannot read an instance's attribute that has a `__get__`."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """torch.compile cannot trace a `MethodType` of anything but a function."""
        return self if instance is None else functools.partial(self, instance)


class FusedModule(nn.Module):
    """Runs a module's `forward` as one call. Its parameters, buffers, children and attributes are the module's own."""

    plan: Fused

    def __init__(self, plan: Fused) -> None:
        super().__init__()
        shared = {name: value for name, value in vars(plan.fn).items() if name in private.MODULE_STATE}
        del self.__dict__["training"]
        self.__dict__.update(shared, plan=plan)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.plan(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "plan" not in self.__dict__ or name.startswith("__"):  # it has no plan while it is being unpickled
            raise AttributeError(name)
        return getattr(self.plan.fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "plan" in self.__dict__ and name not in self.__dict__:
            setattr(self.plan.fn, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__dict__:
            super().__delattr__(name)
        else:
            delattr(self.plan.fn, name)

    def train(self, mode: bool = True) -> "FusedModule":
        self.plan.fn.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plan.fn.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.plan.fn._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"of {type(self.plan.fn).__name__}"


def fuse(
    fn: Any = None,
    *,
    arch: str | None = None,
    config: Any = None,
    autotune: bool = False,
    precise: bool = False,
    recompute: bool | None = None,
) -> Any:
    """Compiles a function with any number of products: `fuse(fn)(*args)` is `fn(*args)`. It is a decorator too.

    For an `nn.Module` it gives a module with the same parameters and state dict, whose plan is `.plan`. The options
    are those of any plan. It gives a method if it stands in a class's body, or `fn`'s first parameter is `self`.
    """
    options = {"arch": arch, "config": config, "autotune": autotune, "precise": precise, "recompute": recompute}
    if fn is None:
        return functools.partial(fuse, **options)
    takes_self = inspect.isfunction(fn) and [*inspect.signature(fn).parameters][:1] == ["self"]
    plan = (FusedMethod if takes_self else Fused)(fn, **options)
    return FusedModule(plan) if isinstance(fn, nn.Module) else functools.update_wrapper(plan, plan.fn, updated=())


MEANINGS.update({Fused.__call__: meanings.fused, FusedModule.forward: meanings.fused_module})
