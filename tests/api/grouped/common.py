"""The oracle for grouped calls: the plain call, made once for each group."""

from itertools import accumulate, pairwise

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import evtc
from tests.gradients import check_against
from tests.support import eager, randn

SIZES = (5, 0, 130, 1, 37)


def ends(sizes, device, dtype=torch.int32):
    return torch.tensor(list(accumulate(sizes)), dtype=dtype, device=device)


def ragged_operands(sizes, n, k, device, dtype=torch.bfloat16, *, spare=0, layout="r"):
    """`a` with `spare` rows past the last group, `b` stored as (G, K, N) or, for "c", as (G, N, K), and `offs`."""
    a = randn(sum(sizes) + spare, k, device=device, dtype=dtype)
    shape = (k, n) if layout == "r" else (n, k)
    b = randn(len(sizes), *shape, device=device, dtype=dtype, scale=max(k, 1) ** -0.5)
    return a, b if layout == "r" else b.mT, ends(sizes, device)


def spans(offs):
    return [slice(*pair) for pair in pairwise([0, *offs.tolist()])]


def by_rows(fn, a, b, offs, args, kinds, stacked=()):
    """`kinds` has a letter for each argument: one for (a)ll, sliced by (r)ows, or one for each (g)roup."""
    results = []
    for group, rows in enumerate(spans(offs)):
        own = [x if kind == "a" else x[rows if kind == "r" else group] for x, kind in zip(args, kinds, strict=True)]
        results.append(eager(fn, a[rows], b[group], *own))
    columns = zip(*(tree_flatten(result)[0] for result in results), strict=True)
    spare = len(a) - int(offs[-1])
    joined = [
        torch.stack(parts) if i in stacked else torch.cat([*parts, parts[0].new_zeros(spare, *parts[0].shape[1:])])
        for i, parts in enumerate(columns)
    ]
    return tree_unflatten(joined, tree_flatten(results[0])[1])


def by_depth(fn, a, b, offs, args, kinds):
    results = []
    for group, span in enumerate(spans(offs)):
        own = [x if kind == "a" else x[group] for x, kind in zip(args, kinds, strict=True)]
        results.append(eager(fn, a[:, span], b[span], *own))
    columns = zip(*(tree_flatten(result)[0] for result in results), strict=True)
    return tree_unflatten(list(map(torch.stack, columns)), tree_flatten(results[0])[1])


def marked(args, kinds):
    return [evtc.per_group(x) if kind == "g" else x for x, kind in zip(args, kinds, strict=True)]


def check_ragged(fn, a, b, offs, *args, kinds="", stacked=(), via=None, floor=0.0):
    """Hold a ragged call's outputs and gradients to the promise, and return the gradients."""

    def ours(a, b, *args):
        if via:
            return via(a, b, *marked(args, kinds), offs=offs)
        return evtc.grouped_gemm(a, b, fn, *marked(args, kinds), offs=offs)

    def theirs(a, b, *args):
        return by_rows(fn, a, b, offs, args, kinds, stacked) if b.dim() == 3 else by_depth(fn, a, b, offs, args, kinds)

    return check_against(ours, theirs, a, b, *args, floor=floor)


def by_lists(a, b, fn, *args):
    def own(x, group):
        return x[group] if isinstance(x, list) else x

    groups = len(a if isinstance(a, list) else b)
    return [eager(*(own(x, group) for x in (fn, a, b, *args))) for group in range(groups)]


def check_lists(a, b, fn=None, *args, via=None, floor=0.0):
    ours = via or (lambda a, b, *args: evtc.grouped_gemm(a, b, fn, *args))
    return check_against(ours, lambda a, b, *args: by_lists(a, b, fn, *args), a, b, *args, floor=floor)


def list_operands(shapes, device, dtype=torch.bfloat16):
    a = [randn(m, k, device=device, dtype=dtype) for m, _, k in shapes]
    return a, [randn(k, n, device=device, dtype=dtype, scale=max(k, 1) ** -0.5) for _, n, k in shapes]
