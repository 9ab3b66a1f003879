"""Pieces of transformers as users write them."""

import torch
import torch.nn.functional as F

from tests.api.fuse.programs import WIDE
from tests.support import randn

EPS, HEAD, ROWS, HIDDEN = 1e-6, 16, 72, 96


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def functional(x, gain):
    return F.rms_norm(x, x.shape[-1:], gain, EPS)


def hugging_face(x, gain):
    return gain * (widened(x) * torch.rsqrt(widened(x).pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def gemma(x, gain):
    y = widened(x) * torch.rsqrt(widened(x).pow(2).mean(-1, keepdim=True) + EPS)
    return (y * (1.0 + widened(gain))).type_as(x)


def divided(x, gain):
    return (widened(x) / torch.sqrt(widened(x).square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * gain


NORMS = [functional, hugging_face, gemma, divided]


def rotate(x, cos, sin):
    first, second = x.unflatten(-1, (-1, HEAD)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


def feed_forward(t, norm):
    """From one attention's output to the next one's normalised input."""
    h = t["x"] + F.linear(t["o"], t["w_o"])
    n = norm(h, t["g1"])
    h = h + F.linear(F.silu(F.linear(n, t["w_gate"])) * F.linear(n, t["w_up"]), t["w_down"])
    return h, norm(h, t["g2"])


def joined(t, norm):
    h1 = t["x"] + t["o"] @ t["w_o"].T
    gate, up = (norm(h1, t["g1"]) @ t["w_in"].T).chunk(2, -1)
    h2 = h1 + (F.silu(gate) * up) @ t["w_down"].T
    return h2, rotate(norm(h2, t["g2"]) @ t["w_qkv"].T, t["cos"], t["sin"])


def separate(t, norm):
    """V passes straight through."""
    h, n = feed_forward(t, norm)
    q, k, v = (F.linear(n, t[name]) for name in ("w_q", "w_k", "w_v"))
    return h, rotate(q, t["cos"], t["sin"]), rotate(k, t["cos"], t["sin"]), v


def head_norms(t, norm):
    h, n = feed_forward(t, norm)
    q, k = (norm(F.linear(n, t[f"w_{x}"]).unflatten(-1, (-1, HEAD)), t[f"g_{x}"]).flatten(-2) for x in "qk")
    return h, rotate(q, t["cos"], t["sin"]), rotate(k, t["cos"], t["sin"]), F.linear(n, t["w_v"])


def biased(t, norm):
    h, n = feed_forward(t, norm)
    q, k, v = (F.linear(n, t[f"w_{x}"], t[f"b_{x}"]) for x in "qkv")
    return h, rotate(q, t["cos"], t["sin"]), rotate(k, t["cos"], t["sin"]), v


def adapted(t, norm):
    """LoRA, as PEFT scales it."""
    h = t["x"] + F.linear(t["o"], t["w_o"])
    n = norm(h, t["g1"])
    return h, F.silu(F.linear(n, t["w_gate"]) + F.linear(F.linear(n, t["lora_a"]), t["lora_b"]) * 0.75)


BLOCKS = [joined, separate, head_norms, biased, adapted]


class _Used(dict):
    def __missing__(self, name):
        return self.setdefault(name, self.every[name])


def tensors_of(block, device="cpu", dtype=torch.bfloat16, data="ordinary", rows=ROWS):
    """Those that `block` reads, by name."""

    def new(*shape, scale=1.0):
        return randn(*shape, device=device, dtype=torch.float32, scale=scale)

    sizes = {"w_o": (WIDE, 64), "w_in": (2 * HIDDEN, WIDE), "w_down": (WIDE, HIDDEN), "w_qkv": (128, WIDE)}
    sizes |= {"w_gate": (HIDDEN, WIDE), "w_up": (HIDDEN, WIDE), "lora_a": (8, WIDE), "lora_b": (HIDDEN, 8)}
    sizes |= {"w_q": (96, WIDE), "w_k": (64, WIDE), "w_v": (64, WIDE)}
    t = {name: new(n, k, scale=k**-0.5) for name, (n, k) in sizes.items()}
    t |= {name: 1 + new(n, scale=0.2) for name, n in {"g1": WIDE, "g2": WIDE, "g_q": HEAD, "g_k": HEAD}.items()}
    t |= {f"b_{x}": new(len(t[f"w_{x}"]), scale=100 if data == "large" else 1) for x in "qkv"}
    angles = new(rows, 1, HEAD // 2, scale=3)
    t |= {"x": new(rows, WIDE), "o": new(rows, 64), "cos": angles.cos(), "sin": angles.sin()}
    if data == "outliers":
        t["x"][:, [3, 100, 259]] *= 1000
    elif data == "large":
        t["g1"][::50] *= 30
        t["g2"][7::50] *= 30
    elif data == "zero rows":
        t["x"][::5], t["o"][::5] = 0, 0
    used = _Used()
    used.every = t
    block(used, functional)
    t = {name: x.to(dtype) for name, x in used.items()}
    for name in {"cos", "sin"} & set(t):
        t[name].frozen = True
    return t
