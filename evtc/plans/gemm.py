"""`gemm` and `linear`, and the plans that they are the default form of."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from evtc.frontend import epilogue
from evtc.plans.calls import Planner
from evtc.plans.options import Options, check_arch
from evtc.plans.report import Compiled, exportable

Weights = Tensor | Sequence[Tensor]


class Plan:
    """A function and its options."""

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
            precise: Use no hardware approximation, even for outputs of 16 bits or fewer.
            recompute: Whether a backward pass runs the GEMM again rather than keep its result.
        """
        if config is not None:
            from evtc.plans import cuda

            cuda.check_config(config)
        self.fn = None if fn is None else epilogue(fn)
        config = dict(config) if isinstance(config, Mapping) else config
        self.options = Options(check_arch(arch), config, bool(precise), recompute, bool(autotune))
        self._prepare()

    def _prepare(self) -> None:
        raise NotImplementedError


class _Plan(Plan):
    _names: ClassVar[tuple[str, str]]
    _transposed: ClassVar[bool]

    def _prepare(self) -> None:
        self._planner = Planner(self.options, self._names, self._transposed)

    def __call__(self, a: Tensor, b: Weights, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        return self._planner.run(self.fn, a, b, args, kwargs, out)

    @exportable
    def compile(self, a: Tensor, b: Weights, /, *args: Any, out: Any = None, **kwargs: Any) -> Compiled:
        """Build this call's kernels without running them. Meta tensors will do, and with `arch` no GPU is needed."""
        return self._planner.compile(self.fn, a, b, args, kwargs, out)


class Gemm(_Plan):
    """`evtc.gemm` with options: `Gemm(fn)(a, b, *args)` is `fn(a @ b, *args)`."""

    _names, _transposed = ("a", "b"), False


class Linear(_Plan):
    """`evtc.linear` with options: `Linear(fn)(x, weight, *args)` is `fn(x @ weight.mT, *args)`."""

    _names, _transposed = ("x", "weight"), True


_gemm, _linear = Gemm()._planner, Linear()._planner


def gemm(a: Tensor, b: Weights, fn: Any = None, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """`fn(a @ b, *args, **kwargs)`, with `fn` fused into the GEMM. Batches and vectors are as in `torch.matmul`.

    A tuple for `b` stands for its concatenation along N, which is never made. `out` is a tensor, or a tuple with an
    entry for each tensor that `fn` returns (None has it allocated). It may be the very tensor that is passed as an
    argument of the same shape, for an update in place.
    """
    return _gemm.run(fn, a, b, args, kwargs, out)


def linear(x: Tensor, weight: Weights, fn: Any = None, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """`evtc.gemm` for a weight of shape (N, K), as `torch.nn.Linear` holds it, or for a tuple of them."""
    return _linear.run(fn, x, weight, args, kwargs, out)
