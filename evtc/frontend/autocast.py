"""What `torch.autocast` does to the ops inside a function: it changes the dtypes of some ops' inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from evtc import private
from evtc.frontend.tracer import Tracer
from evtc.frontend.values import Value
from evtc.ir import build

# Ops that autocast may run in float32, by the ATen op that they reach. Whether it does depends on the device and on
# the version of torch, whose dispatcher is asked.
_SAME_NAME = """
    cosh erfinv exp expm1 log log10 log2 log1p rsqrt sinh tan softplus layer_norm group_norm rms_norm logsumexp prod sum
    nll_loss l1_loss smooth_l1_loss huber_loss mse_loss kl_div cosine_similarity binary_cross_entropy_with_logits
"""
_WIDENED = {
    **{name: name for name in _SAME_NAME.split()},
    **dict.fromkeys(["acos", "arccos"], "acos"),
    **dict.fromkeys(["asin", "arcsin"], "asin"),
    **dict.fromkeys(["reciprocal", "__rtruediv__"], "reciprocal"),
    **dict.fromkeys(["pow", "__pow__", "__rpow__", "square"], "pow.Tensor_Scalar"),
    **dict.fromkeys(["softmax", "softmin"], "softmax.int"),
    **dict.fromkeys(["norm", "vector_norm", "normalize"], "linalg_vector_norm"),
    "log_softmax": "log_softmax.int",
    "cross_entropy": "nll_loss",
}
_NARROWED = {"prelu": "prelu"}


def autocast_dtype(kind: str) -> torch.dtype | None:
    """The dtype that autocast narrows to on a kind of device, or None where it is off."""
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


@contextmanager
def autocasting(tracer: Tracer, name: str, arguments: dict[str, Any]) -> Iterator[None]:
    """Cast the arguments of the op called `name`. Autocast is off within, for the ops that it is written with."""
    narrow, tracer.autocast = tracer.autocast, None
    outer, tracer.narrowing = tracer.narrowing, narrow if name else None
    try:
        target = _WIDENED.get(name) or _NARROWED.get(name)
        if narrow and target and arguments.get("dtype") is None and _has_policy(target, tracer.device.type):
            _convert(tracer, arguments, torch.float32 if name in _WIDENED else narrow)
        yield
    finally:
        tracer.autocast, tracer.narrowing = narrow, outer


def _convert(tracer: Tracer, arguments: dict[str, Any], dtype: torch.dtype) -> None:
    """As in any promotion, nothing is rounded."""
    for key, x in arguments.items():
        if isinstance(x, Value) and x.dtype.is_floating_point and x.dtype not in (dtype, torch.float64):
            arguments[key] = tracer.value(build.convert(x.node, dtype))


_has_policy = cache(private.has_autocast_policy)
