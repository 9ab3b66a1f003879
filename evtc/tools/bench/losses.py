"""Workloads of a language model's head and its loss."""

from functools import partial

import torch
import torch.nn.functional as F

import evtc
from evtc.tools.bench.functions import logp_and_entropy
from evtc.tools.bench.training import Step, bare_layers, weight

TEMPERATURE = 0.7


def _head(p):
    """The leaves, the targets and the bare GEMMs."""
    leaves = [p.random(p.m, p.k), weight(p, p.n, p.k)]
    return leaves, (torch.randint(p.n, (p.m,), device=p.device),), partial(bare_layers, p, (p.n, p.k))


def cross_entropy(p, recompute=None):
    """It has no plan, so a config changes nothing."""
    (leaves, target, bare), loss = _head(p), partial(evtc.linear_cross_entropy, recompute=recompute)

    def stock(x, weight, target):
        return F.cross_entropy(F.linear(x, weight), target)

    return Step(stock, lambda **options: loss, lambda **options: None, bare, leaves, leaves[0].new_ones(()), target)


def each_token(p):
    leaves, target, bare = _head(p)

    def stock(x, weight, target):
        return torch.stack(logp_and_entropy(F.linear(x, weight), target, TEMPERATURE), -1)

    def plan(**options):
        linear = evtc.Linear(logp_and_entropy, **options)
        return lambda *args: torch.stack(linear(*args, TEMPERATURE), -1)

    def build(**options):
        return evtc.Linear(logp_and_entropy, **options).compile(*leaves, *target, TEMPERATURE)

    return Step(stock, plan, build, bare, leaves, p.random(p.m, 2, dtype=torch.float32), target)
