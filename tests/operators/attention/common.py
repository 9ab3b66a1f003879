"""The oracle for attention: its definition in plain PyTorch, around the user's own modifier."""

import functools
import math
from unittest import mock

import torch

import evtc
from tests.gradients import check_against
from tests.support import randn


def heads(batch, count, length, width, device, dtype=torch.bfloat16, rows_first=False):
    if rows_first:
        return randn(*batch, length, count, width, device=device, dtype=dtype).transpose(-3, -2)
    return randn(*batch, count, length, width, device=device, dtype=dtype)


def qkv(device, queries, keys, *, batch=(2,), counts=(3, 3, 3), widths=(64, 64), **options):
    shapes = zip(counts, (queries, keys, keys), (widths[0], *widths), strict=True)
    return [heads(batch, *shape, device, **options) for shape in shapes]


def eager(q, k, v, fn=None, /, *args, scale=None, is_causal=False, q_offset=0, return_lse=False, **kwargs):
    if q.dim() > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if x.dim() > 2 else x for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    rows, shape = evtc.rows(scores) + q_offset, scores.shape
    with mock.patch.object(evtc, "rows", lambda _: rows):
        scores = scores if fn is None else fn(scores, *args, **kwargs).expand(shape)
    if is_causal:
        scores = scores.masked_fill(evtc.cols(scores) > rows, -math.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = scores.softmax(-1).masked_fill(empty, 0).to(v.dtype) @ v
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -math.inf).squeeze(-1)
    return (out, lse.to(torch.promote_types(q.dtype, torch.float32))) if return_lse else out


def check(fn, q, k, v, /, *args, config=None, floor=0.0, **options):
    """Hold the results and the gradients to the promise, and return the gradients."""
    plan = evtc.Attention(fn, config=config)
    ours, theirs = functools.partial(plan, **options), lambda *x: eager(*x[:3], fn, *x[3:], **options)
    return check_against(ours, theirs, q, k, v, *args, floor=floor)


def softcap(scores, cap):
    return cap * torch.tanh(scores / cap)


def alibi(scores, slopes):
    return scores - slopes[:, None, None] * (evtc.rows(scores) - evtc.cols(scores)).abs()


def window(scores, size):
    return torch.where((evtc.rows(scores) - evtc.cols(scores)).abs() < size, scores, -math.inf)


def padded(scores, lengths):
    return scores.masked_fill(evtc.cols(scores) >= lengths.view(-1, 1, 1, 1), -math.inf)


def biased(scores, bias):
    return scores + bias
