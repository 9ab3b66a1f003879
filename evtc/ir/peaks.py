"""What a softmax subtracts from its logits: their maximum, or the lowest float if they are all -inf."""

from collections.abc import Sequence

import torch

from evtc.ir import build
from evtc.ir.node import Node, compute_dtype
from evtc.ir.terms import Term


def finite_below(x: Node) -> Node:
    return Term(x).apply("clamp_min", torch.finfo(compute_dtype(x.dtype)).min).node


def peak_of(x: Node, dims: Sequence[int]) -> Node:
    return build.reduce("amax", finite_below(x), dims)
