"""Softmax and the normalisations. They use a reduction's result again elementwise."""

import math
from collections.abc import Callable
from typing import Any

import torch

from evtc.frontend.ops.operands import Dims, Scalar, apply, axis, extent, floating, listed, select, typed, wrap
from evtc.frontend.ops.reductions import count, in_dtype, norm, reduce
from evtc.frontend.ops.table import current, fail, op
from evtc.frontend.values import Value, static
from evtc.ir.node import compute_dtype
from evtc.ir.peaks import peak_of


def _shifted(x: Value, dim: int | None, dtype: Any) -> tuple[Value, int]:
    """Less its maximum. Subtracting the logsumexp instead would lose log(N) in a row that is masked with -1e9."""
    x = floating(in_dtype(x, dtype))
    dim = axis((0 if x.ndim in (0, 1, 3) else 1) if dim is None else dim, x.ndim)
    return (x if 0 in x.sizes else x - reduce("amax", x, dim, keepdim=True).detach()), dim


@op("torch.softmax Tensor.softmax torch.special.softmax")
def softmax(x: Value, dim: int | None, dtype: Any = None) -> Value:
    shifted, dim = _shifted(x, dim, dtype)
    weights = shifted.exp()
    return weights * (1 / reduce("sum", weights, dim, keepdim=True))


@op("torch.log_softmax Tensor.log_softmax torch.special.log_softmax")
def log_softmax(x: Value, dim: int | None, dtype: Any = None) -> Value:
    shifted, dim = _shifted(x, dim, dtype)
    return shifted - reduce("sum", shifted.exp(), dim, keepdim=True).log()


def logits_of(x: Value, dim: int) -> Value | None:
    """What `x` is the log_softmax of along `dim`, if anything."""
    if x.node.op != "sub" or x.node.args[0].op != "sub" or x.node.args[1].op != "log":
        return None
    logits = wrap(x.node.args[0].args[0])
    return logits if logits.ndim == x.ndim and log_softmax(logits, dim).node is x.node else None


def against_others(x: Value, dim: int, chosen: Value, is_target: Value) -> tuple[Value, Value]:
    """-log_softmax at the target, whose logit is `chosen`, and its mean over the classes.

    The target is set against the other classes, so nothing cancels when the prediction is confident. Their peak and
    their sum stay apart, since a large peak would swallow the sum's logarithm. `passes.one_pass` finds both at once.
    """
    if not x.sizes[dim]:
        return chosen, chosen
    others = select(is_target, -math.inf, x)
    peak, top = (wrap(peak_of(each.node, [dim])).detach() for each in (others, x))
    total = reduce("sum", (others - peak).exp(), dim, keepdim=False)
    alone = total == 0  # all other classes are masked, and the logarithm's gradient would be 0 / 0
    rest = (total + alone).log() + select(chosen == math.inf, math.nan, select(alone, -math.inf, 0, x.dtype))
    gap, peak = (x - top).mean(dim), peak.squeeze(dim)
    top = peak.maximum(chosen).detach()  # the same, without a reduction of its own
    return apply("softplus", peak - chosen + rest), (peak - top + rest).logaddexp(chosen - top) - gap


def _functional(name: str, function: Callable[[Value, int | None, Any], Value]) -> None:
    @op(name)
    def implementation(x: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        return function(x, dim, dtype)


_functional("F.softmax", softmax)
_functional("F.log_softmax", log_softmax)
_functional("F.softmin", lambda x, dim, dtype: softmax(-x, dim, dtype))


def _normalized_axes(x: Value, normalized_shape: Any, *parameters: Value | None) -> list[int]:
    sizes = tuple(map(extent, static(listed([normalized_shape]))))
    if not sizes or floating(x).sizes[-len(sizes) :] != sizes:
        raise fail(f"normalized_shape {sizes} is not the end of the input's shape, {x.sizes}")
    for parameter in parameters:
        if parameter is not None and parameter.sizes != sizes:
            raise fail(f"a weight or bias of shape {parameter.sizes} does not match normalized_shape {sizes}")
    return list(range(x.ndim - len(sizes), x.ndim))


def _affine(y: Value, weight: Value | None, bias: Value | None = None) -> Value:
    """The result keeps the input's dtype, whatever the parameters'."""
    scaled = y if weight is None else y * weight
    return wrap(typed(scaled if bias is None else scaled + bias, y.dtype))


@op("rms_norm")
def rms_norm(x: Value, normalized_shape: Any, weight: Value | None = None, eps: Scalar | None = None) -> Value:
    dims = _normalized_axes(x, normalized_shape, weight)
    eps = torch.finfo(compute_dtype(x.dtype)).eps if eps is None else eps
    return _affine(x * ((x * x).mean(dims, keepdim=True) + eps).rsqrt(), weight)


def _standardized(x: Value, dims: list[int], eps: Scalar) -> Value:
    product = current().accumulator or x
    if x.dtype == torch.float32 and product.dtype.itemsize != 2:  # or else eager's product is far coarser
        x = x - x.mean(dims, keepdim=True).detach()  # a mean far from 0 is rounded, and the next finds what that left
    variance = reduce("m2", x, dims, keepdim=True) / count(x, dims)
    return (x - x.mean(dims, keepdim=True)) * (variance + eps).rsqrt()


@op("layer_norm")
def layer_norm(
    x: Value,
    normalized_shape: Any,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Scalar = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    dims = _normalized_axes(x, normalized_shape, weight, bias)
    return _affine(_standardized(x, dims, eps), weight, bias)


def _by_channel(x: Value, parameter: Value | None) -> Any:
    if parameter is None:
        return None
    if x.ndim < 2 or parameter.sizes != x.sizes[1:2]:
        raise fail(f"a parameter of shape {parameter.sizes} does not match the channels of shape {x.sizes}")
    return parameter[(..., *[None] * (x.ndim - 2))]


@op("F.group_norm")
def group_norm(
    x: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: Scalar = 1e-5
) -> Value:
    if 0 in x.sizes[1:]:  # which some versions of PyTorch refuse
        torch.nn.functional.group_norm(torch.empty(1, *static(x.sizes[1:]), device="cpu"), static(num_groups))
    groups = floating(x).unflatten(1, (num_groups, -1))
    y = _standardized(groups, list(range(2, groups.ndim)), eps).flatten(1, 2)
    return _affine(y, _by_channel(x, weight), _by_channel(x, bias))


@op("F.batch_norm")
def batch_norm(
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: Scalar | None = 0.1,
    eps: Scalar = 1e-5,
) -> Value:
    if not training and running_mean is not None and running_var is not None:
        # So that no step is saved rounded: eager's kernel rounds none.
        wide = wrap(typed(floating(x), compute_dtype(x.dtype)))
        y = (wide - _by_channel(x, running_mean)) * (_by_channel(x, running_var) + eps).rsqrt()
    elif training and running_mean is None and running_var is None:
        y = _standardized(floating(x), [dim for dim in range(x.ndim) if dim != axis(1, x.ndim)], eps)
    else:
        raise fail("batch_norm can read running statistics, but not update them", "Put the module in eval() mode.")
    return wrap(typed(_affine(y, _by_channel(x, weight), _by_channel(x, bias)), x.dtype))


@op("F.normalize")
def normalize(x: Value, p: int | float = 2.0, dim: Dims = 1, eps: Scalar = 1e-12) -> Value:
    return x / norm(x, p, dim, keepdim=True).clamp_min(eps)


@op("cosine_similarity")
def cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: Scalar = 1e-8) -> Value:
    """The norms are divided out after the sum, so all three reductions take one pass."""
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (x1 * x2).sum(dim) / norm(x1, 2, dim).clamp_min(eps) / norm(x2, 2, dim).clamp_min(eps)
