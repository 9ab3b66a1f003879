"""Ready-made epilogues. They are ordinary functions: copy one and change it."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "adam",
    "adamw",
    "bias_gelu",
    "bias_leaky_relu",
    "bias_relu",
    "bias_silu",
    "bias_smelu",
    "bias_squared_relu",
    "bias_star_relu",
    "dequantize",
    "dropout_residual",
    "geglu",
    "reglu",
    "residual_rms_norm",
    "rotary",
    "softcap",
    "swiglu",
]

Factor = Tensor | float


def _biased(accum: Tensor, bias: Tensor | None) -> Tensor:
    return accum if bias is None else accum + bias


def bias_relu(accum: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.relu(_biased(accum, bias))


def bias_leaky_relu(accum: Tensor, bias: Tensor | None = None, negative_slope: float = 0.01) -> Tensor:
    return F.leaky_relu(_biased(accum, bias), negative_slope)


def bias_gelu(accum: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    return F.gelu(_biased(accum, bias), approximate=approximate)


def bias_silu(accum: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.silu(_biased(accum, bias))


def bias_squared_relu(accum: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.relu(_biased(accum, bias)) ** 2


def bias_smelu(accum: Tensor, bias: Tensor | None = None, beta: Factor = 1.0) -> Tensor:
    """A ReLU whose corner is a parabola from -beta to beta."""
    x = _biased(accum, bias)
    return torch.where(x >= beta, x, F.relu(x + beta) ** 2 / (4 * beta))


def bias_star_relu(
    accum: Tensor, bias: Tensor | None = None, scale: Factor = 0.8944, shift: Factor = -0.4472
) -> Tensor:
    """The defaults give a standard normal input zero mean and unit variance."""
    return scale * F.relu(_biased(accum, bias)) ** 2 + shift


def swiglu(accum: Tensor, bias: Tensor | None = None) -> Tensor:
    """The first half of the columns gates the second, as with the weights `(w_gate, w_up)`."""
    gate, up = _biased(accum, bias).chunk(2, dim=-1)
    return F.silu(gate) * up


def geglu(accum: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    gate, up = _biased(accum, bias).chunk(2, dim=-1)
    return F.gelu(gate, approximate=approximate) * up


def reglu(accum: Tensor, bias: Tensor | None = None) -> Tensor:
    gate, up = _biased(accum, bias).chunk(2, dim=-1)
    return F.relu(gate) * up


def softcap(accum: Tensor, cap: Factor = 30.0) -> Tensor:
    return cap * torch.tanh(accum / cap)


def dropout_residual(
    accum: Tensor, residual: Tensor, p: float = 0.1, bias: Tensor | None = None, training: bool = True
) -> Tensor:
    return residual + F.dropout(_biased(accum, bias), p, training)


def residual_rms_norm(
    accum: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Gives the normalised sum, then the sum itself, which is the next layer's residual."""
    hidden = accum + residual
    return F.rms_norm(hidden, hidden.shape[-1:], weight, eps), hidden


def rotary(accum: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates each head of `accum (..., rows, heads * D)`. `cos` and `sin` are `(..., rows, D / 2)`.

    Column i of a head pairs with column i + D / 2, or with its neighbour if `interleaved`.
    """
    heads = accum.unflatten(-1, (-1, 2 * cos.shape[-1]))
    x, y = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    rotated = [x * cos - y * sin, x * sin + y * cos]
    joined = torch.stack(rotated, dim=-1).flatten(-3) if interleaved else torch.cat(rotated, dim=-1).flatten(-2)
    return joined.to(accum.dtype)


def dequantize(
    accum: Tensor, row_scale: Factor, col_scale: Factor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Scales are numbers or tensors that broadcast, except that a vector `row_scale` has one value a row."""
    if isinstance(row_scale, Tensor) and row_scale.ndim == 1:
        row_scale = row_scale[:, None]
    return _biased(accum.float() * row_scale * col_scale, bias).to(dtype)


def adam(
    accum: Tensor,
    param: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Factor,
    lr: Factor = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.optim.Adam` on the gradient `accum`; `step` counts from 1. Use `out=(param, exp_avg, exp_avg_sq)`."""
    grad = accum.to(torch.promote_types(accum.dtype, torch.float32)) + weight_decay * param
    mean = beta1 * exp_avg + (1 - beta1) * grad
    square = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    update = lr / (1 - beta1**step) * mean / (torch.sqrt(square / (1 - beta2**step)) + eps)
    return (param - update).to(param.dtype), mean.to(exp_avg.dtype), square.to(exp_avg_sq.dtype)


def adamw(
    accum: Tensor,
    param: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Factor,
    lr: Factor = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for `torch.optim.AdamW`."""
    return adam(accum, param * (1 - lr * weight_decay), exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps)
