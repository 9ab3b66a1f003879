"""Losses for training and post-training, none of which stores its logits. Run it to see each one's peak memory.

Each is plain PyTorch. `hidden` is (sequences, tokens, features), `head` is (classes, features), and `bias` may mask
classes with a large negative number. `mask` is 1 for the tokens that count.
"""

import argparse
import math

import torch
import torch.nn.functional as F

import evtc


def logits_of(hidden, head, bias):
    return F.linear(hidden, head, bias).float()


def cross_entropy_with_z_loss(hidden, head, bias, target, mask, z_weight=1e-4):
    logits = logits_of(hidden, head, bias)
    losses = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target)
    return ((losses + z_weight * logits.logsumexp(-1).square()) * mask).sum() / mask.sum()


def dpo(hidden, head, bias, target, mask, reference, beta=0.1):
    """The chosen sequences come first, and then the rejected. `reference` has each one's log-probability."""
    logp = logits_of(hidden, head, bias).log_softmax(-1).gather(-1, target[..., None])[..., 0]
    chosen, rejected = ((logp * mask).sum(-1) - reference).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def grpo(hidden, head, bias, target, mask, old_logp, advantage, temperature=0.7, clip=0.2, entropy_weight=0.01):
    logp = (logits_of(hidden, head, bias) / temperature).log_softmax(-1)
    ratio = (logp.gather(-1, target[..., None])[..., 0] - old_logp).exp()
    gain = torch.minimum(ratio * advantage[:, None], ratio.clamp(1 - clip, 1 + clip) * advantage[:, None])
    entropy = -(logp.exp() * logp).sum(-1)
    return -(((gain + entropy_weight * entropy) * mask).sum(-1) / mask.sum(-1)).mean()


def kl_distillation(hidden, head, bias, teacher_hidden, teacher_head):
    logq = logits_of(hidden, head, bias).log_softmax(-1)
    logp = logits_of(teacher_hidden, teacher_head, bias).log_softmax(-1)
    return F.kl_div(logq.flatten(0, 1), logp.flatten(0, 1), log_target=True, reduction="batchmean")


def jensen_shannon_distillation(hidden, head, bias, teacher_hidden, teacher_head):
    logq = logits_of(hidden, head, bias).log_softmax(-1)
    logp = logits_of(teacher_hidden, teacher_head, bias).log_softmax(-1)
    logm = torch.logaddexp(logp, logq) - math.log(2)
    return (logp.exp() * (logp - logm) + logq.exp() * (logq - logm)).sum(-1).mean() / 2


def arguments(hidden, head, bias, target):
    """For each loss, what it takes after `hidden`, `head` and `bias`. The teacher is the student with some noise."""
    (sequences, tokens), device = target.shape, target.device
    mask = (torch.arange(tokens, device=device) >= tokens // 8).float().expand(sequences, -1)
    with torch.no_grad():
        teacher = [x + 0.3 * x.std() * torch.randn_like(x) for x in (hidden, head)]
        logp = -evtc.linear_cross_entropy(hidden, head, target, linear_bias=bias, reduction="none").float()
        cooled = -evtc.linear_cross_entropy(hidden / 0.7, head, target, linear_bias=bias, reduction="none").float()
    return {
        cross_entropy_with_z_loss: (target, mask),
        dpo: (target, mask, (logp * mask).sum(-1) + torch.randn(sequences, device=device)),
        grpo: (target, mask, cooled + 0.03 * torch.randn_like(cooled), torch.randn(sequences, device=device)),
        kl_distillation: teacher,
        jensen_shannon_distillation: teacher,
    }


def main():
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=3, default=(8192, 151936, 2048) if has_gpu else (64, 500, 32))
    rows, classes, features = parser.parse_args().sizes
    with torch.device("cuda" if has_gpu else "cpu"):
        hidden = torch.randn(8, rows // 8, features).bfloat16().requires_grad_()
        head = (torch.randn(classes, features) * features**-0.5).bfloat16().requires_grad_()
        target = torch.randint(classes, hidden.shape[:2])
    for fn, args in arguments(hidden, head, None, target).items():
        if has_gpu:
            torch.cuda.reset_peak_memory_stats()
        loss = evtc.fuse(fn)(hidden, head, None, *args)
        gradients = torch.autograd.grad(loss, (hidden, head))
        line = f"{fn.__name__}: {loss.item():.4f}"
        if has_gpu:
            held = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            line += f"; beside the gradients {held / 2**20:.0f} MiB, {held / (2 * rows * classes):.2f} of the logits"
        print(line)
        del gradients


if __name__ == "__main__":
    main()
