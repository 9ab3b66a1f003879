"""Functions that are written for CUTLASS's Python EVT, with its helpers and its dict of examples."""

import pickle
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from evtc import TensorSpec
from tests.support import assert_accurate, operands, poisoned, randn

L, M, N, K = 3, 37, 24, 16
H, S = torch.float16, torch.float32


def stand_ins(module, form, names):
    """Objects with the modules and names of CUTLASS's, whose package cannot be imported everywhere. None can be run."""
    scope = {"__name__": f"cutlass_cppgen.{module}"}
    exec("\n".join(form.format(name) for name in names.split()), scope)
    return {name: scope[name] for name in names.split()}


HELPERS = {
    **stand_ins("backend.epilogue", "class {}: pass", "gelu hardswish identity leaky_relu relu sigmoid silu tanh"),
    **stand_ins("epilogue.evt_ops", "def {}(): pass", "exp max maximum minimum multiply_add permute reshape sum"),
}
MEANINGS = {
    **{name: getattr(F, name) for name in ("gelu", "hardswish", "leaky_relu", "relu", "sigmoid", "silu", "tanh")},
    "exp": torch.exp,
    "identity": lambda x: x,
    "max": lambda x, dim: x.amax(dim),
    "maximum": lambda x, y: x.clamp(min=y),
    "minimum": lambda x, y: x.clamp(max=y),
    "multiply_add": lambda x, y, z: x * y + z,
    "permute": lambda x, indices: x.permute(indices),
    "reshape": lambda x, new_shape: x.reshape(new_shape),
    "sum": lambda x, dim: x.sum(dim),
}


def using(names, fn):
    return types.FunctionType(fn.__code__, {"__builtins__": __builtins__, **names})


# ruff: noqa: F821


def activations(accum, C, slope):
    gate = sigmoid(accum) * tanh(C) + exp(minimum(accum, 1.0)) + maximum(accum, C)
    D = multiply_add(gelu(accum), gate, identity(relu(C))) + silu(accum) - hardswish(C) + leaky_relu(accum, slope)
    return D


def peaks(accum, C):
    D = accum + C
    by_row, by_column = max(D, dim=[0, 2]), sum(D, dim=[0, 1])
    whole, each_row = max(accum, dim=[0, 1, 2]), sum(accum, dim=[2])
    each_column, each = max(accum, dim=(1,)), max(D, dim=[1, 2])
    return D, by_row, by_column, whole, each_row, each_column, each


def layouts(accum, C, gain):
    flipped = permute(accum, indices=(0, 2, 1)) + permute(C, indices=(0, 2, 1))
    back = permute(flipped, indices=(0, 2, 1))
    D = back * reshape(gain, new_shape=(37, 1))
    swapped = permute(D, indices=(1, 0, 2))
    return D, flipped, swapped


def examples_of(fn, batch):
    count = batch[0] if batch else 1
    shapes = {
        activations: {},
        peaks: {"by_row": (M, 1), "by_column": (N,), "whole": (1,), "each_row": (*batch, M, 1)}
        | {"each_column": (*batch, 1, N), "each": (count, 1, 1)},
        layouts: {"flipped": (*batch, N, M), "swapped": (M, count, N)},
    }[fn]
    matrix = TensorSpec((*batch, M, N), H)
    arguments = {"slope": 0.25} if fn is activations else {"gain": TensorSpec((1, M), H)} if fn is layouts else {}
    outputs = {"D": matrix} | {name: TensorSpec(shape, S) for name, shape in shapes.items()}
    return matrix, {"C": matrix, **arguments}, outputs


def check_as_typed(fn, helpers, batch, device, describe=lambda spec: spec, read=lambda fn: fn):
    accum, arguments, outputs = examples_of(fn, batch)
    examples = {"accum": accum, **arguments, **outputs}
    traced = evtc.trace(read(using(helpers, fn)), {k: x if k == "slope" else describe(x) for k, x in examples.items()})
    assert traced.outputs == outputs

    a, b = operands(M, N, K, device, H, batch=batch)
    given = {k: x if k == "slope" else randn(*x.shape, device=device, dtype=H) for k, x in arguments.items()}
    with poisoned():
        out = [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in outputs.values()]
        evtc.gemm(a, b, traced, **given, out=out)
    wide = {k: x if k == "slope" else x.double() for k, x in given.items()}
    wide["C"] = wide["C"].view(-1, M, N)
    want = using(MEANINGS, fn)((a.double() @ b.double()).view(-1, M, N), **wide)
    for got, exact in zip(out, want if isinstance(want, tuple) else [want], strict=True):
        assert_accurate(got, exact.reshape(got.shape), floor=1e-5)


@pytest.mark.parametrize("batch", [(L,), ()], ids=["batch", "matrix"])
@pytest.mark.parametrize("fn", [activations, peaks, layouts])
def test_a_function_works_as_typed(fn, batch, either, device):
    check_as_typed(fn, HELPERS, batch, device, read=either)


WITH_THE_PACKAGE = """
try:
    import cutlass_cppgen as cutlass
except Exception:
    raise SystemExit(77)
from tests.frontend.test_cutlass import *

def describe(spec):
    element = cutlass.DataType.f16 if spec.dtype == H else cutlass.DataType.f32
    return cutlass.Tensor(element=element, shape=spec.shape, layout_tag=cutlass.LayoutType.RowMajor)

helpers = {name: getattr(cutlass.epilogue, name) for name in HELPERS}
for fn in (activations, peaks, layouts):
    check_as_typed(fn, helpers, (), "cpu", describe)
    helpers["relu"](torch.ones(1))  # the package's first call fills its own caches
    check_as_typed(fn, helpers, (L,), "cpu", describe)
"""


def test_with_the_package_itself(tmp_path, request, monkeypatch):
    """In a process and a folder of its own, since importing it may crash, and writes a file."""
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    done = subprocess.run([sys.executable, "-c", WITH_THE_PACKAGE], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode == 77 or done.returncode < 0:
        pytest.skip("cutlass_cppgen cannot be imported here")
    assert done.returncode == 0, done.stderr


def test_an_activation_is_an_epilogue(ab):
    assert_close(evtc.gemm(*ab, HELPERS["relu"]), (ab[0] @ ab[1]).relu(), rtol=1e-4, atol=1e-4)


def test_under_torch_compile():
    fn, (a, b) = using(HELPERS, lambda accum: max(relu(accum), dim=[0, 1])), operands(M, N, K, "cpu", S)
    call = torch.compile(lambda a, b: evtc.gemm(a, b, fn), backend="eager", fullgraph=True)
    assert_close(call(a, b), (a @ b).relu().amax(0))


def row_peak(accum):
    peak = max(accum, dim=[2])
    return peak


def test_a_reduction_keeps_its_examples_form_at_other_shapes():
    traced = evtc.trace(using(HELPERS, row_peak), {"accum": TensorSpec((1, N), S), "peak": TensorSpec((1, 1), S)})
    for batch in [(), (L,)]:
        a, b = operands(M, N, K, "cpu", S, batch=batch)
        assert_close(evtc.gemm(a, b, traced), (a @ b).amax(-1, keepdim=True))


def torchs_peak(z):
    peak = z.amax((0, 1))
    return peak


@pytest.mark.parametrize(
    ("fn", "accum", "peak", "words"),
    [
        (torchs_peak, (16, 24), (24,), r"'peak' the shape \(\), but its example has the shape \(24,\)"),
        (using(HELPERS, row_peak), (24, 24), (1, 24), r"the shape \(24,\), but its example has the shape \(1, 24\)"),
    ],
)
def test_an_example_of_another_shape_is_refused(fn, accum, peak, words):
    with pytest.raises(evtc.OperandError, match=words):
        evtc.trace(fn, {"accum": TensorSpec(accum, S), "peak": TensorSpec(peak, S)})


def test_torchs_own_reductions_keep_torchs_shape():
    traced = evtc.trace(torchs_peak, {"accum": TensorSpec((16, 24), S), "peak": TensorSpec((1,), H)})
    assert pickle.loads(pickle.dumps(traced)).outputs == {"peak": TensorSpec((), H)}


def test_a_dim_past_the_columns_is_refused(ab):
    with pytest.raises(evtc.EpilogueError, match=r"(?s)dim=\[3\].*\(batch, M, N\)"):
        evtc.gemm(*ab, using(HELPERS, lambda accum: sum(accum, dim=[3])))
