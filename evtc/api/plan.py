"""What every plan has: a function, options, and a planner for its kind of call."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from evtc.api.planner import Functions, Planner
from evtc.api.report import Compiled, report
from evtc.compiler.options import Options, check_arch
from evtc.frontend import epilogue

Request = tuple[tuple[Any, ...], Sequence[Any], Functions, Any]  # what a `Planner` takes


class Plan:
    """A function and its options."""

    _kind: ClassVar[str]

    def __init__(
        self,
        fn: Any = None,
        *,
        arch: str | None = None,
        config: Any = None,
        autotune: bool = False,
        precise: bool = False,
        recompute: bool | None = None,
    ) -> None:
        """
        Args:
            fn: The epilogue, whose first parameter is the accumulator. None makes a plain GEMM.
            arch: The GPU to compile for, such as "sm_90a". By default, the one that the tensors are on.
            config: "hopper" or "portable" picks the kernel, and a dict its settings. By default, chosen by shape.
            autotune: Time the likeliest configs on the first call of each size, and keep the fastest.
            precise: Use no hardware approximation, even for outputs of 16 bits or fewer, and move no rounding.
            recompute: Whether a backward pass runs the GEMM again rather than keep its result.
        """
        if config is not None:
            self._check_config(config)
        config = dict(config) if isinstance(config, Mapping) else config
        options = Options(check_arch(arch), config, bool(precise), recompute, bool(autotune))
        self.__setstate__({"fn": None if fn is None else epilogue(fn), "options": options})

    def _check_config(self, config: Any) -> None:
        from evtc.compiler import cuda

        cuda.check_config(config)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Planner)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():  # torch 2.11's Dynamo cannot trace an update of `vars(self)`
            setattr(self, name, value)
        self._planner = Planner(self._kind, self.options)

    def _compile(self, request: Request, planner: Planner | None = None) -> Compiled:
        return report(planner or self._planner, *request)

    fn: Any
    options: Options
    _planner: Planner
