"""A case for every op, as expressions. `x` is the accumulator, `y` another tensor of its shape, `s` a float."""

import itertools
import math

import torch
import torch.nn.functional as F

import evtc


def cases(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


# These have forms for 16-bit outputs, and are tested in bfloat16 too.
APPROXIMATED = cases("""
    x / y; 2 / x; x.reciprocal(); torch.sqrt(y); x.rsqrt(); x.exp(); x.expm1(); x.log(); x.log1p(); x.tanh()
    x.sigmoid(); F.silu(x); F.gelu(x); F.gelu(x, approximate="tanh"); F.softplus(x); F.softplus(x, 2, 5)
    F.logsigmoid(x); F.mish(x); F.elu(x, s); F.celu(x, s); F.selu(x); F.softsign(x); x.relu(); y ** -0.5
    x.logit(); x.logaddexp(y); x.xlogy(y); torch.special.xlog1py(x, y)
""")

POINTWISE = APPROXIMATED + cases("""
    x + y; 2 + x; torch.add(x, y, alpha=s); x - y; 1 - x; torch.sub(x, 3, alpha=2); x * y; s * x; -y; +x; abs(y); x / s
    x // y; 7 // x; x % y; 7 % x; x.fmod(y); torch.div(x, y, rounding_mode="trunc"); x ** y; 2 ** x; x ** s
    y ** 0.5; y ** 2; y ** 3; y ** 4; y ** -1; y ** -2; y ** 0; y ** 1; x.square(); x.sign(); x.copysign(y); x.hypot(y)
    x.addcmul(x, y, value=s); x.addcdiv(x, y, value=2); x.lerp(y, 0.25); x.lerp(y, s); torch.lerp(x, y, y)
    x.floor(); x.ceil(); x.trunc(); x.round(); x.round(decimals=1); x.frac(); x.clamp(-1, s); x.clamp(min=y)
    x.clamp_min(0); x.clamp_max(y); x.maximum(y); torch.minimum(x, y); torch.max(x, y); x.min(y); x.fmax(y); x.fmin(y)
    x.heaviside(y); x.nan_to_num(); y.nan_to_num(s, 2, -3); x.exp2(); x.log2(); x.log10(); x.erf(); x.erfc(); x.erfinv()
    y.sin(); y.cos(); y.tan(); x.asin(); x.acos(); x.atan(); x.atan2(y); x.sinh(); x.cosh(); x.asinh(); x.acosh()
    x.atanh(); x.deg2rad(); x.rad2deg(); torch.ldexp(x, torch.tensor(3.0)); x.sinc(); x.logit(0.125); x.logit(-1.0)
    torch.special.ndtr(x); x.logaddexp2(y)
    x == y; x != y; x < y; x <= s; x > y; 1 >= x; x >= y; (x > 0) & (y > 0); (x > 0) | (y > 0); (x > 0) ^ (y > 0)
    ~(x > 0); x.logical_not(); x.logical_and(y); x.logical_or(y); x.logical_xor(y); x.isnan(); x.isinf(); x.isfinite()
    x.isposinf(); x.isneginf(); y.nan_to_num().signbit(); x.isclose(y, atol=0.5, equal_nan=True)
    torch.where(x > y, x, s); torch.where(x > 0, 1.0, 0); x.where(y > 0, y); x.masked_fill(y < 0, -math.inf)
    F.leaky_relu(x, s); F.prelu(x, x.new_tensor([0.25])); F.rrelu(x); F.threshold(x, 1, s); F.hardtanh(x); F.relu6(x)
    F.relu(x)
    F.hardsigmoid(x); F.hardswish(x); F.tanhshrink(x); F.hardshrink(x); F.softshrink(x); x.detach() * x; x.data + y
    x.to(torch.bfloat16); x.half().float(); x.bfloat16().type_as(y); x.type(torch.float16); x.bool(); x.clone()
    x.contiguous(); x * math.sqrt(s) + max(s, 1) * math.cos(2 * s) - min(s, 0.5, 2) ** 2; x * round(3 * s) / len(x)
    x * x.size(0) / x.numel() + x.dim() + x.is_floating_point(); x.to(torch.result_type(x, 1))
    torch.ops.aten.gelu_backward(y.tanh(), x.clamp(-9, 9))
    torch.ops.aten.gelu_backward(y.tanh(), x.clamp(-9, 9), approximate="tanh")
    torch.ops.aten.silu_backward(y.tanh().detach(), x.clamp(-9, 9).detach())
    x + x.element_size() // x.itemsize + (x.is_cuda == (x.device.type == "cuda"))
    x + x.is_complex() + (x.is_cpu == x.is_cuda); torch.special.entr(x); x * torch.scalar_tensor(s)
    x * divmod(7, len(x))[1] / x.shape[1:].numel()
""")

INTEGER = cases("""
    x + y; x - 3; x * y; -y; y.abs(); x / y; x // y; x % y; x.fmod(y); x.div(y, rounding_mode="trunc"); y ** 3; y + 300
    (x % 5) ** (y % 7); x & y; 6 & x; x | y; 6 | x; x ^ y; 6 ^ x; ~y; x << y % 8; 1 << y % 8; x >> y % 40; 99 >> y % 8
    x.relu(); x.clamp(-5, 9); x.clamp(max=s); x.maximum(y); x.sign(); x.floor(); x * s; x.abs().sqrt(); x < y; x.isinf()
    x.char(); x.byte(); x.short(); y.int(); y.long() * 2**40; (x * 0.75).int(); (x > 0) + (y > 0); (x > 0) * 2
""")

# `w` is a row, `t` has a column's index for each row; `x` is 7 by 12.
STRUCTURAL = cases("""
    x + torch.zeros(12, device=x.device) + torch.ones(7, 1, device=x.device) * torch.full((1,), s, device=x.device)
    torch.zeros_like(x) + torch.ones_like(w) * torch.full_like(x, s)
    x + x.new_zeros(12) + x.new_ones(()) * x.new_full((1,), 2)
    x + torch.empty(12, device=x.device).zero_() + torch.empty_like(x).fill_(s) + x.new_empty(12).copy_(w)
    x * torch.tensor([[1.0], [2], [3], [4], [5], [6], [s]], device=x.device) * torch.as_tensor(s)
    x + torch.arange(x.shape[1], device=x.device) * torch.arange(20, -4, -2, device=x.device)
    x + torch.arange(0, 3, 0.25, device=x.device) + torch.linspace(-1, 1.75, 12, device=x.device)
    x + torch.linspace(t[0], 2, 12, device=x.device, dtype=x.dtype)
    x + evtc.rows(x) - 2 * evtc.cols(x); x.tril(); x.triu(2); x * F.one_hot(t, 12); x + torch.outer(y[:, 0], w)
    x.view(7, 3, -1); x.reshape(-1); x.view_as(y) + x.reshape_as(y); x.unflatten(1, (-1, 2)).flatten(1); x.T
    x.t() * y.mT
    x.unsqueeze(1).squeeze(); x[None].permute(2, 0, 1); x.transpose(0, 1); x[..., None].movedim(2, 0)
    x + w.expand(7, -1) * w.expand_as(x); torch.broadcast_tensors(x, w)[1] + x
    x * w[:6].repeat(2); x * w[:3].tile(4); x * w[:6].repeat_interleave(2); x[:, ::2] * x[..., 1::2]; x[2:-1, -5:]
    x[3]; x.select(1, -1); x.narrow(1, 2, 5); x.chunk(5, -1)[3]; x.split(5, 1)[2]; torch.split(x, [4, 8], dim=1)[1]
    x.split_with_sizes([4, 8], 1)[0]; x.tensor_split(5, 1)[2]; x.view(7, 6, 2).unbind(-1)[1]; x.flip(1); x.roll(5, 1)
    torch.cat([-x[:, 6:], x[:, :6]], -1); torch.stack([x, y], -1).flatten(1); F.pad(x, (1, -2), value=s); F.glu(x)
    x.sum(1); x.mean(0, keepdim=True); x.prod(1); x.nansum(1); x.nanmean(1); (x > 0).sum(1); x.relu().count_nonzero(1)
    (x > 1).any(1); (x > -1).all(1); x.amax(1); x.amin((0, 1)); x.aminmax(dim=1).min; x.max(1).values; x.min(1)[1]
    x.argmax(1); x.argmin(0); x.logsumexp(1); x.norm(); x.norm(3, 1); torch.linalg.vector_norm(x, math.inf, 1)
    torch.linalg.norm(x, 1, dim=1); x.var(1); x.std(1, correction=0); torch.var_mean(x, 1)[0]; torch.std_mean(x)[0]
    x.softmax(1); x.log_softmax(1); F.softmax(x, dim=-1); F.log_softmax(x, 1); F.softmin(x, 1); F.rms_norm(x, (12,), w)
    F.layer_norm(x, x.shape[1:], w, w); F.normalize(x); x.gather(1, t[:, None]); x.take_along_dim(t[:, None], 1)
    x[torch.arange(7, device=x.device), t]; F.cross_entropy(x, t, reduction="none")
    F.nll_loss(x, t, w.detach().abs(), ignore_index=3); x * w[t, None]; x.index_select(1, t); x.take(t)
    F.embedding(t, x.T); x.topk(3).values
    F.cross_entropy(x, t, ignore_index=3, label_smoothing=0.1); F.cross_entropy(x, y.sigmoid(), label_smoothing=0.1)
    F.cross_entropy(x, t, w.detach().abs(), reduction="sum", label_smoothing=0.1); F.mse_loss(x, y)
    F.l1_loss(x, y, reduction="sum")
    F.group_norm(x, 3, w, w); F.batch_norm(x, w.detach(), w.detach().abs(), w, w)
    F.batch_norm(x, None, None, training=True)
    F.huber_loss(x, y); F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach().abs())
    (lambda z: (z.__setitem__((..., slice(2, 5)), s), z)[1])(x.clone())
    (lambda z: (z[:, 1::3].mul_(y[:, :4]), z)[1])(x.clone()); x * torch.eye(7, 12, device=x.device)
    torch.hstack([x, y]); torch.vstack([x, w]); F.cosine_similarity(x, w); F.smooth_l1_loss(x, y, beta=s)
    F.kl_div(x, y.sigmoid(), reduction="batchmean"); F.kl_div(x, y, reduction="none", log_target=True)
    torch.view_as_real(torch.view_as_complex(x.view(7, 6, 2)) * torch.polar(y[:, :6].abs().detach(), w[:6]).conj())
    x * torch.imag(torch.complex(w, y) / torch.complex(w, w + 9) - w) * torch.real(w)
""")
if torch.__version__ < "2.13":  # eager has no derivative for it
    STRUCTURAL = [case.replace("x.aminmax", "x.detach().aminmax") for case in STRUCTURAL]

PRODUCTS = cases("""
    x @ y.T; x.__rmatmul__(y.T); x.T.mm(y); x.mv(w); x[None].bmm(y.T[None]); w.addmm(x.T, y, beta=s); F.linear(x, y)
    w.baddbmm(x.T[None], y[None], alpha=s); torch.einsum("ik,jk->ji", x, y)
""")
DOUBLE = ["x.double()"]  # it is run by the interpreter on any device
RANDOM = cases("""
    F.dropout(x, s); torch.dropout(x, s, True); torch.bernoulli(x.sigmoid()); torch.rand_like(x); torch.randn_like(x)
    torch.rand(x.shape, device=x.device); torch.randn(x.shape, device=x.device); x.clone().bernoulli_(s)
    x.clone().uniform_(); x.clone().normal_(); x.clone().exponential_(); x.clone().random_(5); torch.randint_like(x, 5)
    torch.randint(5, x.shape, device=x.device)
""")

KINKS = [0.0, 0.5, -0.5, 0.75, 1.0, -1.0, 2.5, 3.0, -3.0, 6.0]
SPECIAL = [math.inf, -math.inf, math.nan]
ORDINARY = [0.0078125, -0.046875, 0.3125, -0.84375, 1.40625, -2.21875, 4.625, -7.125, 24.0, -29.0]


def function(expressions, parameters="x, y, s"):
    """One function that returns all the expressions."""
    return evtc.epilogue(f"def case({parameters}):\n    return " + "".join(f"({text}), " for text in expressions))


def plain(expression, parameters="x, y, s"):
    return eval(f"lambda {parameters}: {expression}", {"torch": torch, "F": F, "math": math, "evtc": evtc})


def groups(expressions, size=12):
    return [expressions[i : i + size] for i in range(0, len(expressions), size)]


def grid(xs, ys, dtype=torch.float64):
    """Every pair of values, as two matrices."""
    pairs = torch.tensor(list(itertools.product(xs, ys)), dtype=dtype).view(len(xs), len(ys), 2)
    return pairs[..., 0].contiguous(), pairs[..., 1].contiguous()


def structural_inputs(dtype=torch.float64):
    x, y, w = (torch.randn(shape, dtype=dtype) for shape in ((7, 12), (7, 12), (12,)))
    return {"x": x, "y": y, "s": 0.75, "w": w, "t": torch.tensor([3, 0, 11, 5, 3, 7, 1])}
