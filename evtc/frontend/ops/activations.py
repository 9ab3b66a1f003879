"""Activations, and two of their derivatives.

Each comparison is strict or not as PyTorch's derivative is. A branch that could overflow where it is not selected has
its input masked, since its gradient would otherwise be 0 × inf.
"""

import torch

from evtc.frontend.ops.operands import (
    Operand,
    Scalar,
    apply,
    axis,
    floating,
    not_bool,
    same_dtype,
    select,
    typed,
    unary,
    wrap,
)
from evtc.frontend.ops.random import uniform
from evtc.frontend.ops.table import Op, current, fail, formula, op, register
from evtc.frontend.values import Number, Value


def _gelu_primitive(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise fail(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return "gelu" if approximate == "none" else "gelu_tanh"


def gelu_backward(grad_output: Value, x: Value, *, approximate: str = "none") -> Value:
    return grad_output * apply(f"{_gelu_primitive(approximate)}_slope", floating(x))


def silu_backward(grad_output: Value, x: Value) -> Value:
    return grad_output * apply("silu_slope", floating(x))


# For a backward that is written by hand. PyTorch has no public name for these.
for _backward in (gelu_backward, silu_backward):
    _name = _backward.__name__
    register(Op(_name, _backward), f"torch.ops.aten.{_name}", getattr(torch.ops.aten, _name))


@op("glu")
def glu(x: Value, dim: int = -1) -> Value:
    if not x.ndim or x.sizes[axis(dim, x.ndim)] % 2:
        raise fail(f"glu halves dimension {dim} of shape {x.sizes}, which must be even")
    value, gate = floating(x).chunk(2, dim)
    return value * gate.sigmoid()


@op("leaky_relu")
def leaky_relu(x: Value, negative_slope: Operand = 0.01, inplace: bool = False) -> Value:
    return select(floating(x) > 0, x, x * negative_slope, x.dtype)


@op("prelu")
def prelu(x: Value, weight: Value) -> Value:
    channels = x.sizes[1] if x.ndim > 1 else 1
    if weight.sizes not in ((), (1,), (channels,)):
        raise fail(f"prelu needs one weight, or one for each of {channels} channels, not shape {weight.sizes}")
    same_dtype(x, weight)
    return leaky_relu(x, weight.reshape([-1] + [1] * (x.ndim - 2) if x.ndim else []))


@op("rrelu")
def rrelu(
    x: Value, lower: Scalar = 1 / 8, upper: Scalar = 1 / 3, training: bool = False, inplace: bool = False
) -> Value:
    if not current().holds(lower <= upper):
        raise fail("lower must be at most upper")
    return leaky_relu(x, lower + (upper - lower) * (uniform(x.shape) if training else 0.5))


@op("threshold")
def threshold(x: Value, threshold: Scalar, value: Scalar, inplace: bool = False) -> Value:
    """Eager rounds the threshold to a 16-bit dtype on CUDA, and not on the CPU."""
    is_low = apply("le", not_bool(x), threshold) if current().device.type == "cpu" else not_bool(x) <= threshold
    return select(is_low, value, x, x.dtype)


@op("hardtanh")
def hardtanh(x: Value, min_val: Scalar = -1.0, max_val: Scalar = 1.0, inplace: bool = False) -> Value:
    if not current().holds(min_val <= max_val):
        raise fail("min_val must be at most max_val")
    if not not_bool(x).dtype.is_floating_point:
        return x.clamp(*(current().host("int", n) if isinstance(n, Number) else int(n) for n in (min_val, max_val)))
    low, high = wrap(typed(min_val, x.dtype)), wrap(typed(max_val, x.dtype))
    return select(apply("le", x, low), low, select(apply("le", high, x), high, x))  # eager's backward rounds no bound


@op("relu6")
def relu6(x: Value, inplace: bool = False) -> Value:
    return select(x >= 6, 6, apply("relu", x))


@op("hardsigmoid")
def hardsigmoid(x: Value, inplace: bool = False) -> Value:
    return apply("clamp_max_open", apply("clamp_min_open", floating(x) + 3, 0), 6) / 6


@op("hardswish")
def hardswish(x: Value, inplace: bool = False) -> Value:
    low = select(floating(x) < 3, x, 0)
    return select(x < 3, low * apply("relu", low + 3) / 6, x)


def _exponential(x: Value, alpha: Scalar, inner: Value) -> Value:
    return select(floating(x) <= 0, alpha * select(x <= 0, inner, 0).expm1(), x)


@op("softplus")
def softplus(x: Value, beta: Scalar = 1.0, threshold: Scalar = 20.0) -> Value:
    scaled = floating(x) * beta
    return select(scaled > threshold, x, apply("softplus", scaled) / beta)


@op("softshrink")
def softshrink(x: Value, lambd: Scalar = 0.5) -> Value:
    if current().holds(lambd < 0):
        raise fail("lambd cannot be negative")
    return select(floating(x).abs() <= lambd, 0, x - apply("copysign", lambd, x))


unary("relu", "torch.relu Tensor.relu")
formula("F.relu", lambda x, inplace=False: apply("relu", x), in_place=False)
formula("silu", lambda x, inplace=False: apply("silu", floating(x)))
formula("gelu", lambda x, approximate="none": apply(_gelu_primitive(approximate), floating(x)), approximate=str)
formula("elu", lambda x, alpha=1.0, inplace=False: _exponential(x, alpha, x), alpha=Scalar)
formula("celu", lambda x, alpha=1.0, inplace=False: _exponential(x, alpha, x * (1 / alpha)), alpha=Scalar)
formula("selu", lambda x, inplace=False: 1.0507009873554805 * _exponential(x, 1.6732632423543772, x))
formula("logsigmoid", lambda x: -apply("softplus", -floating(x)))
formula("mish", lambda x, inplace=False: x * apply("softplus", floating(x)).tanh())
formula("softsign", lambda x: x / (x.abs() + 1))
formula("tanhshrink", lambda x: x - x.tanh())
formula("hardshrink", lambda x, lambd=0.5: select(floating(x).abs() <= lambd, 0, x), lambd=Scalar)
