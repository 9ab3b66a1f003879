"""Random tensors, and the oracle: the user's own function, run by eager PyTorch in float64."""

import contextlib
import copy

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_ACCUMULATION = 3e-4  # tensor cores sum a short run of fp8 products in about 13 bits, under torch._scaled_mm too
FEW = 64  # among fewer elements, eager's error can be small by luck


def randn(*shape, device, dtype=torch.bfloat16, scale=1.0):
    """Normal floats, integers over int8's range, or booleans."""
    if dtype.is_floating_point:
        drawn = dtype if dtype == torch.float64 else torch.float32
        return (torch.randn(shape, device=device, dtype=drawn) * scale).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (0 if dtype == torch.uint8 else -128, 128)
    return torch.randint(low, high, shape, device=device).to(dtype)


def eager(fn, a, b, /, *args, **kwargs):
    """What a user would write without evtc."""
    b = torch.cat(b, dim=-1) if isinstance(b, tuple) else b
    if a.dtype == torch.int8:
        accum = (a.double() @ b.double()).to(torch.int32)
    else:
        accum = a.float() @ b.float() if a.dtype in FP8 else a @ b
    return accum if fn is None else fn(accum, *args, **kwargs)


def exact(fn, a, b, /, *args, **kwargs):
    """The same with every float in float64."""
    a, b, args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.detach().double() if t.is_floating_point() else t, (a, b, args, kwargs)
    )
    if isinstance(fn, torch.nn.Module):
        fn = copy.deepcopy(fn).double()
    with default_dtype(torch.float64):  # an integer times a Python float
        return eager(fn, a, b, *args, **kwargs)


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def relative_error(got, want):
    """The worst among the results of the error's norm over the result's. A NaN or infinity out of place gives 1."""
    worst = 0.0
    for g, w in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(w, torch.Tensor):
            g, w = g.detach().double().reshape(w.shape), w.detach().double()
            error, size = (torch.where(w.isfinite(), x, 0).norm() for x in (g - w, w))
            worst = max(worst, float((error / size).nan_to_num(1, 1)) if error else 0.0)
    return float(f"{worst:.3g}")


def assert_accurate(got, want, baseline=None, *, floor=0.0, flips=0.0):
    """Compare a result, or a tuple or dict of them, with `want`, the float64 one, and `baseline`, eager's.

    Shapes and dtypes are eager's. The error's norm is at most 1.1 times eager's, or 4 times in float32, or `floor`
    times the result's norm. With no baseline, eager is taken to round `want` correctly. Of integers and booleans, a
    fraction `flips` may differ, for those that come from floats beside a threshold.
    """
    (gots, structure), (wants, _) = tree_flatten(got), tree_flatten(want)
    if baseline is None:
        baselines = [w.to(g.dtype) for g, w in zip(gots, wants, strict=True)]
    else:
        baselines, expected = tree_flatten(baseline)
        assert structure == expected, f"returned {structure}, not {expected}"
    for i, (g, w, e) in enumerate(zip(gots, wants, baselines, strict=True)):
        if not isinstance(e, torch.Tensor):
            assert g == e, f"output {i} is {g}, not {e}"
            continue
        assert (g.shape, g.dtype) == (e.shape, e.dtype), f"output {i} is {g.dtype} {g.shape}, not {e.dtype} {e.shape}"
        g, w, e = g.detach(), w.detach().to(g.device), e.detach().to(g.device)
        if g.is_floating_point():
            _compare_floats(f"output {i}", g, w, e, floor)
        else:
            wrong, allowed = int((g != w).sum()), 2 * int((e != w).sum()) + int(flips * g.numel())
            assert wrong <= allowed, f"output {i}: {wrong} of {g.numel()} elements differ, first at {_first(g != w)}"


def _compare_floats(name, got, want, baseline, floor):
    dtype = got.dtype
    got, want, rounded, baseline = got.double(), want.double(), want.to(dtype).double(), baseline.double()
    # Eager overflows sooner than float64 does, so a NaN or an infinity may follow either.
    misplaced = (_kind(got) != _kind(rounded)) & (_kind(got) != _kind(baseline))
    assert not misplaced.any(), (
        f"{name}: NaN or infinity differs in {int(misplaced.sum())} of {got.numel()} elements, first at "
        f"{_first(misplaced)}: {got[misplaced][0]}, not {want[misplaced][0]}"
    )
    finite = got.isfinite() & rounded.isfinite() & want.isfinite()
    baseline = torch.where(baseline.isfinite(), baseline, rounded)
    error, eagers, rounding, size = (torch.where(finite, x - want, 0) for x in (got, baseline, rounded, 0))

    eps, narrow = torch.finfo(dtype).eps, dtype.itemsize <= 2
    ulps = (0.05 if narrow else 2) if got.numel() >= FEW else (1 if narrow else 64)
    bound = max((1.1 if narrow else 4) * max(eagers.norm(), rounding.norm()), max(floor, ulps * eps) * size.norm())
    if not error.norm() <= bound:
        worst = _first(error.abs() == error.abs().max())
        raise AssertionError(
            f"{name}: error {error.norm():.3g} is over {bound:.3g} (eager's is {eagers.norm():.3g}, the result's norm "
            f"{size.norm():.3g}); worst at {worst} of {tuple(got.shape)}: {got[worst]}, not {want[worst]}"
        )


def _kind(x):
    return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()


def _first(mask):
    return tuple(mask.nonzero()[0].tolist())
