"""The benchmark's epilogues, as a user would write them."""

import torch
import torch.nn.functional as F

import evtc

DROPOUT = 0.1
HEAD = 128


def add_bias(accum, bias):
    return accum + bias


def bias_gelu(accum, bias):
    return F.gelu(accum + bias)


def bias_then(activation):
    def bias_activation(accum, bias):
        return activation(accum + bias)

    return bias_activation


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def gelu_slope(accum, saved):
    gradient = torch.ops.aten.gelu_backward(accum, saved)
    return gradient, gradient.sum(0)


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def adam(accum, beta1, beta2, eps, exp_avg, exp_avg2):
    D = beta1 * exp_avg + (1 - beta1) * accum
    E = beta2 * exp_avg2 + (1 - beta2) * accum * accum
    return D, E, D / (torch.sqrt(E) + eps)


def dropout_residual(accum, bias, residual):
    return F.dropout(accum + bias, DROPOUT) + residual


def softcap_logsumexp(accum):
    return torch.logsumexp(30 * torch.tanh(accum.float() / 30), dim=-1)


def softcap(scores, cap):
    return cap * torch.tanh(scores / cap)


def dequantise(accum, row_scale, col_scale, bias):
    return (accum * row_scale * col_scale + bias).to(torch.bfloat16)


def residual_rms_norm(accum, residual, weight):
    hidden = accum + residual
    return hidden, F.rms_norm(hidden, hidden.shape[-1:], weight, 1e-6)


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def qkv_rotary(accum, cos, sin):
    width = accum.shape[-1] // 6  # four query heads to each key and value head
    q, k, v = accum.split([4 * width, width, width], dim=-1)
    q, k, v = q.unflatten(-1, (-1, HEAD)), k.unflatten(-1, (-1, HEAD)), v.unflatten(-1, (-1, HEAD))
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def lora_silu(x, weight, a, b):
    return F.silu(F.linear(x, weight) + F.linear(F.linear(x, a), b))


def layers(x, weights):
    for weight in weights:
        x = x + F.silu(F.linear(x, weight))
    return x


def llama_norm(h, gain):
    return gain * (h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def block(o, x, w_o, g1, w_in, w_down, g2, w_qkv, cos, sin):
    h1 = x + o @ w_o.T
    gate, up = (llama_norm(h1, g1) @ w_in.T).chunk(2, -1)
    h2 = h1 + (F.silu(gate) * up) @ w_down.T
    first, second = (llama_norm(h2, g2) @ w_qkv.T).unflatten(-1, (-1, 2 * cos.shape[-1])).chunk(2, -1)
    return h2, torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


def route(x, router, top):
    logits = F.linear(x, router)
    weights, experts = logits.softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32)).topk(top)
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype), experts


def routed_experts(x, router, w1, w2, top):
    weights, experts = route(x, router, top)
    return evtc.moe(x, w1, w2, experts, weights, swiglu)


def quantised(y):
    """To e4m3, with a scale for each 1×128."""
    blocks = y.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448
    return evtc.scaled((blocks * scales.reciprocal()).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1))


def quantised_swiglu(accum):
    return quantised(swiglu(accum))


def residual_and_factor(accum, residual, gain):
    """What is left of a residual and an RMS norm, once the norm's factor has moved past the next product."""
    h = accum + residual
    return h, h * gain, torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)


def swiglu_backward(accum, saved, factor):
    """With the sum of each row that the backward of the norm before it needs."""
    gate, up = saved.chunk(2, -1)
    s = torch.sigmoid(gate)
    d_gate, d_up = accum * up * s * (1 + gate * (1 - s)), accum * gate * s
    return (torch.cat([d_gate, d_up], -1) * factor).to(accum.dtype), (d_gate * gate + d_up * up).sum(-1, keepdim=True)


def logp_and_entropy(logits, target, temperature):
    logp = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    return logp.gather(-1, target[:, None])[:, 0], -(logp.exp() * logp).sum(-1)


def sliding_window(scores, size):
    return scores.masked_fill(evtc.rows(scores) - evtc.cols(scores) >= size, -torch.inf)


def same_document(scores, ids):
    return scores.masked_fill(ids[evtc.rows(scores)] != ids[evtc.cols(scores)], -torch.inf)
