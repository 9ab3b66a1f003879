"""`out=`: where results may be written, and what is refused before anything is."""

import functools
import math

import pytest
import torch

import evtc
from tests.support import assert_accurate, check, exact, operands, randn


def add(accum, other):
    return accum + other


def add_and_subtract(accum, other):
    return accum + other, accum - other


def nans(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def test_the_given_tensor_is_filled_and_returned_and_its_version_is_bumped(device):
    a, b = operands(150, 72, 40, device)
    for wrap in (lambda out: out, lambda out: (out,), lambda out: out):
        out = nans(150, 72, device=device)
        assert evtc.gemm(a, b, out=wrap(out)) is out
        assert out._version > 0
        assert_accurate(out, exact(None, a, b))


def test_none_allocates(device):
    a, b = operands(150, 72, 40, device)
    other, out = randn(150, 72, device=device), nans(72, 150, device=device).T
    got = check(add_and_subtract, a, b, other, via=lambda *args: evtc.Gemm(add_and_subtract)(*args, out=(None, out)))
    assert got[1] is out


def test_in_place_again_and_again(device):
    a, b = operands(150, 72, 40, device)
    state = randn(150, 72, device=device)
    for view in (state, state, state.view(150, 72)):
        want = exact(add, a, b, state)
        evtc.gemm(a, b, add, state, out=view)
        assert_accurate(state, want)


@pytest.mark.parametrize(
    "fn",
    [lambda accum, state: accum + state.T, lambda accum, state: state - (accum + state).mean(0)],
    ids=["transposed", "reduced"],
)
def test_in_place_where_other_elements_are_read(device, fn):
    a, b = operands(264, 264, 40, device)
    state = randn(264, 264, device=device)
    want = exact(fn, a, b, state)
    evtc.gemm(a, b, fn, state, out=state)
    assert_accurate(state, want)


def test_slices_of_one_buffer_that_share_no_element(device):
    a, b = operands(150, 72, 40, device)
    buffer = randn(150, 3 * 72, device=device)
    other, *outs = buffer.chunk(3, -1)
    want = exact(add_and_subtract, a, b, other)
    evtc.gemm(a, b, add_and_subtract, other, out=tuple(outs))
    assert_accurate(outs, want)


def test_autograd_notices_the_write(device):
    a, b = operands(150, 72, 40, device)
    saved = randn(150, 72, device=device)
    loss = (saved * torch.ones_like(saved, requires_grad=True)).sum()
    evtc.gemm(a, b, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_is_updated_under_no_grad_only(device):
    a, b = operands(150, 72, 40, device)
    weight = torch.nn.Parameter(randn(150, 72, device=device))
    want = exact(add, a, b, weight)
    with torch.no_grad():
        evtc.gemm(a, b, add, weight, out=weight)
    with pytest.raises(evtc.OperandError, match="`out` requires grad"):
        evtc.gemm(a, b, add, weight.detach(), out=weight)
    assert_accurate(weight, want)


REFUSED = {
    "shape": (lambda a, other, good: (good, good.new_zeros(40, 41)), r"`out\[1\]` is \(40, 41\), but .* \(40, 40\)"),
    "dtype": (lambda a, other, good: (good, good.float()), r"`out\[1\]` is torch.float32, but .* torch.bfloat16"),
    "device": (lambda a, other, good: (good, good.to("meta")), r"`out\[1\]` is meta"),
    "too few": (lambda a, other, good: good, "returns 2 tensors, but `out` has 1"),
    "none at all": (lambda a, other, good: (), "`out` is empty"),
    "not a tensor": (lambda a, other, good: (good, 3), r"`out\[1\]` must be a tensor"),
    "expanded": (lambda a, other, good: (good, good[0].clone().expand(40, 40)), "share one place"),
    "an operand": (lambda a, other, good: (good, a), r"`out\[1\]` overlaps `a`"),
    "twice": (lambda a, other, good: (good, good), r"`out\[1\]` overlaps `out\[0\]`"),
    "a transposed argument": (lambda a, other, good: (good, other[:40].T), r"`out\[1\]` overlaps `other`"),
    "a shifted argument": (lambda a, other, good: (good, other[1:]), r"`out\[1\]` overlaps `other`"),
    "another dtype": (lambda a, other, good: (good, other[:40].view(torch.float16)), r"`out\[1\]` overlaps `other`"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_before_anything_is_written(device, case):
    a, b = operands(40, 40, 40, device)
    other, good = randn(41, 40, device=device), randn(40, 40, device=device)
    evtc.gemm(a, b, add_and_subtract, other[:40], out=(good, torch.empty_like(good)))  # a plan to be misled by
    before = [t.clone() for t in (a, other, good.zero_())]
    make, message = REFUSED[case]
    with pytest.raises(evtc.OperandError, match=message):
        evtc.gemm(a, b, add_and_subtract, other[:40], out=make(a, other, good))
    assert all(map(torch.equal, before, (a, other, good)))


def test_an_argument_that_is_an_operand_too_cannot_be_updated(device):
    a, b = operands(40, 40, 40, device)
    with pytest.raises(evtc.OperandError, match="`out` overlaps `a`"):
        evtc.gemm(a, b, add, a, out=a)


def test_a_function_with_its_own_out_takes_it_by_position(device):
    def residual(accum, out):
        return accum + out

    a, b = operands(150, 72, 40, device)
    other, result = randn(150, 72, device=device), nans(150, 72, device=device)
    evtc.gemm(a, b, residual, other, out=result)
    assert_accurate(result, exact(residual, a, b, other))
    with pytest.raises(evtc.OperandError, match="ambiguous"):
        evtc.gemm(a, b, residual, out=other)


def test_an_inference_tensor_is_refused_before_it_is_written(device):
    a, b = operands(150, 72, 40, device)
    with torch.inference_mode():
        out = evtc.gemm(a, b, out=nans(150, 72, device=device))
    with pytest.raises(evtc.OperandError, match="inference_mode"):
        evtc.gemm(-a, b, out=out)
    assert_accurate(out, exact(None, a, b))


@pytest.mark.parametrize(
    ("formula", "bad"),
    [(lambda step: 1 / (1 - 0.9**step), 0.0), (lambda step: step**0.5, -1.0), (math.sqrt, -1.0), (math.exp, 1e3)],
)
def test_a_number_that_python_would_refuse_on_a_later_call_is_named_and_nothing_is_written(formula, bad, device):
    def scaled(accum, step):
        return accum, accum / accum.abs().amax() * formula(step)

    a, b = operands(150, 72, 40, device)
    out = nans(150, 72, device=device)
    evtc.gemm(a, b, scaled, 2.0, out=(out.clone(), None))
    with pytest.raises(evtc.OperandError, match=f"`step` = {bad}"):
        evtc.gemm(a, b, scaled, bad, out=(out, None))
    assert out.isnan().all()


def test_a_parameter_named_out_that_a_partial_fills_is_not_ambiguous(device):
    a, b = operands(150, 72, 40, device)
    fn, out = functools.partial(lambda accum, out: accum + out, out=1.0), nans(150, 72, device=device)
    assert_accurate(evtc.gemm(a, b, fn, out=out), exact(fn, a, b))


def test_meta_tensors_are_planned_in_place_as_real_ones_are():
    def upside_down(accum, old):
        return accum + old.flip(0)

    a, b, old, new = (torch.empty(64, 64, dtype=torch.bfloat16, device="meta") for _ in range(4))
    plan = evtc.Gemm(upside_down, arch="sm_80")
    assert [len(plan.compile(a, b, old, out=out).kernels) for out in (new, old, old.view(64, 64))] == [1, 2, 2]
    with pytest.raises(evtc.OperandError, match="overlaps `old`"):
        plan.compile(a, b, old, out=old.T)
