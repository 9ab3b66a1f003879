"""PyTorch's OpInfo samples as calls of `evtc.gemm`, and the comparison of each with eager."""

import contextlib
import functools
import itertools
import random
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import evtc
from evtc.frontend import ops
from evtc.tools.bench.oracle import default_dtype
from tests.gradients import frozen, gradients_of, leaves_like
from tests.support import FEW, assert_accurate, poisoned

# Their values are random or never written, so only shapes and dtypes are compared.
UNSPECIFIED = ("rand", "dropout", "bernoulli", "empty", "rrelu", "uniform", "normal_", "exponential")


@dataclass(frozen=True)
class Spelling:
    text: str
    function: object


def _method(name, in_place=False):
    if in_place:
        return lambda x, *args, **kwargs: getattr(x.clone(), name)(*args, **kwargs)
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _weight_first(weight, indices, **kwargs):
    """As its samples have them."""
    return torch.nn.functional.embedding(indices, weight, **kwargs)


def spellings(info):
    """Those of an OpInfo's functions, aliases, methods and in-place methods that evtc takes."""
    found = []
    for each in (info, *info.aliases):
        name = each.name
        if name.startswith("nn.functional."):
            function = getattr(torch.nn.functional, name.rpartition(".")[2], None)  # its `op` may set a seed first
        else:
            function = getattr(torch, name, None) if any(word in name for word in UNSPECIFIED) else each.op
        if ops.lookup(function) and function is not getattr(torch.Tensor, name, None):
            found.append(Spelling(name, _weight_first if name == "nn.functional.embedding" else function))
        for method in (name, f"{name}_"):
            if f"Tensor.{method}" in ops.SPELLINGS:
                found.append(Spelling(f"Tensor.{method}", _method(method, method != name)))
        if name in ops.PROPERTIES:
            found.append(Spelling(f"Tensor.{name}", lambda x, name=name: getattr(x, name)))
    return found


@functools.cache
def infos():
    """The OpInfos of the ops that evtc takes. The import takes seconds, and would freeze `torch.backends`' flags."""
    with mock.patch.object(torch.backends, "disable_global_flags"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if spellings(info)]


def _real(y):
    """A function returns a complex tensor as its pairs."""
    return torch.view_as_real(y) if torch.is_tensor(y) and y.is_complex() else y


@dataclass(frozen=True)
class Case:
    spelling: Spelling
    input: object
    args: tuple
    kwargs: dict

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}" + (f"={x.tolist()}" if x.numel() < 4 else "")

        args, kwargs = tree_map_only(torch.Tensor, brief, ((self.input, *self.args), self.kwargs))
        return f"{self.spelling.text}({', '.join([*map(str, args), *(f'{k}={v}' for k, v in kwargs.items())])})"

    @property
    def is_product(self):
        """Whether the input can be the accumulator, as its own product with the identity."""
        x = self.input
        return torch.is_tensor(x) and x.is_floating_point() and 0 < x.dim() < 64 and bool(x.isfinite().all())

    def call(self, device):
        """The function, and its operands and arguments."""
        op = self.spelling.function
        if self.is_product:
            identity = frozen(torch.eye(self.input.shape[-1], dtype=self.input.dtype, device=device))
            return lambda z, args, kwargs: _real(op(z, *args, **kwargs)), (self.input, identity, self.args, self.kwargs)
        one = frozen(torch.ones(1, 1, device=device))
        return lambda z, args, kwargs: (z, _real(op(*args, **kwargs))), (
            one,
            one,
            (self.input, *self.args),
            self.kwargs,
        )


def _cases(samples, ways, most, rng):
    samples = [each for each in samples if all(x.layout == torch.strided for x in _tensors(each))]
    samples = rng.sample(samples, min(most, len(samples)))
    ways = itertools.cycle([ways[0], *rng.sample(ways[1:], len(ways) - 1)])
    for sample, way in zip(samples, ways, strict=False):
        for x in _tensors(sample):
            if not x.requires_grad:
                frozen(x)
        if torch.is_tensor(sample.input) or not way.text.startswith("Tensor."):
            yield Case(
                way, sample.input, tuple(sample.args), {k: v for k, v in sample.kwargs.items() if k != "requires_grad"}
            )


def _tensors(sample):
    return [x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)]


def _seeded(*key):
    rng = random.Random(repr(key))
    for seed in (torch.manual_seed, random.seed, np.random.seed):  # OpInfo draws from all three
        seed(rng.getrandbits(32))
    return rng


def sample_cases(info, dtype, device, most):
    """Up to `most` samples, each in one of the op's spellings."""
    rng = _seeded(info.full_name, dtype)
    wants_grad = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    return _cases(info.sample_inputs_func(info, device, dtype, wants_grad), spellings(info), most, rng)


def extreme_cases(info, most):
    """Samples with zeros, large numbers, infinities or NaN. Eager's gradients at the last two depend on its kernel."""

    def is_extreme(x):
        return x.numel() < 2000 and x.is_floating_point() and not (x.ne(0) & x.abs().lt(100)).all()

    rng = _seeded(info.full_name)
    samples = info.reference_inputs_func(info, "cpu", torch.float32, False) if info.reference_inputs_func else ()
    return _cases([each for each in samples if any(map(is_extreme, _tensors(each)))], spellings(info), most, rng)


def error_cases(info, most):
    rng = _seeded(info.full_name)
    errors = info.error_inputs_func(info, "cpu") if info.error_inputs_func else ()
    return _cases([each.sample_input for each in errors], spellings(info)[:1], most, rng)


def _attempt(call, inputs, weights):
    """The outputs and gradients; the outputs alone if the op has no derivative; or the error."""
    try:
        return gradients_of(call, inputs, weights)
    except Exception:
        try:
            return tree_leaves(call(*inputs)), None
        except Exception as error:
            return error


def is_taken(case):
    fn, (a, b, *args) = case.call("cpu")
    with contextlib.suppress(evtc.EvtcError), torch.no_grad():
        evtc.gemm(a, b, fn, *args)
        return True
    return False


def compare(case, device):
    """Hold a case to eager. Gives "compared", "refused" (by evtc alone) or "raises" (in both)."""
    fn, inputs = case.call(device)

    def theirs(a, b, *args):
        return fn(a @ b, *args)

    def ours(a, b, *args):
        return evtc.gemm(a, b, fn, *args)

    weights = []
    baseline = _attempt(theirs, leaves_like(inputs), weights)
    if isinstance(baseline, Exception):
        try:
            ours(*leaves_like(inputs))
        except (evtc.EvtcError, RuntimeError, IndexError, type(baseline)):
            return "raises"
        raise AssertionError(f"evtc gives a result where eager raises {baseline!r}")

    *wide, kwargs = leaves_like(inputs, torch.float64)
    if getattr(kwargs.get("dtype"), "is_floating_point", False):
        kwargs["dtype"] = torch.float64
    with default_dtype(torch.float64):
        want = _attempt(theirs, (*wide, kwargs), weights)
    if isinstance(want, Exception) or (want[1] is None) != (baseline[1] is None):  # it mixes in a narrower dtype
        want = baseline
    try:
        with poisoned():
            leaves = leaves_like(inputs)
            got = (tree_leaves(ours(*leaves)), []) if want[1] is None else gradients_of(ours, leaves, weights)
    except evtc.EvtcError:
        return "refused"

    unspecified = any(word in case.spelling.text for word in UNSPECIFIED)
    for kind, *results in zip(("output", "gradient"), got, want, baseline, strict=True):
        for i, (g, w, e) in enumerate(zip(*(each or () for each in results), strict=True)):
            try:
                _assert_same(g, w, e, unspecified)
            except AssertionError as error:
                raise AssertionError(f"{kind} {i}{str(error).removeprefix('output 0')}") from None
    return "compared"


def _assert_same(got, want, baseline, unspecified):
    assert got.shape == baseline.shape, f": {got.shape}, not {baseline.shape}"
    assert got.dtype == baseline.dtype, f": {got.dtype}, not {baseline.dtype}"
    if got.is_complex():
        got, want, baseline = (torch.view_as_real(x.resolve_conj()) for x in (got, want, baseline))
    if unspecified:
        return
    floor = 0.0
    if got.is_floating_point():
        if want.abs().le(1e-12).all() and got.abs().le(1e-6).all():  # terms cancel, and eager can be exact by luck
            return
        squares = want.detach().double().nan_to_num(0, 0, 0).square()
        if squares.sum() ** 2 < FEW * squares.square().sum():  # so it can where a few elements make the norm
            floor = torch.finfo(got.dtype).eps * (1 if got.itemsize <= 2 else 4)
    assert_accurate(got, want, baseline, floor=floor)
