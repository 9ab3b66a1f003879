import enum
import pickle
import types

import numpy as np
import pytest
import torch

import evtc
from evtc import TensorSpec
from tests.frontend.common import K, M, N
from tests.support import assert_accurate, check, operands, poisoned, randn

F32 = TensorSpec((M, N), torch.float32)
DataType = enum.Enum("DataType", "f16 bf16 f32 s8 e4m3 s4")


@evtc.epilogue
def adam(accum, beta1, beta2, eps, exp_avg, exp_avg2):
    D = beta1 * exp_avg + (1 - beta1) * accum
    E = beta2 * exp_avg2 + (1 - beta2) * accum * accum
    return D, E, D / (torch.sqrt(E) + eps)


def adam_with_one(accum, one, beta1, beta2, eps, exp_avg, exp_avg2):
    D = beta1 * exp_avg + (one - beta1) * accum
    E = beta2 * exp_avg2 + (one - beta2) * accum * accum
    F = D / (E**0.5 + eps)
    return D, E, F


def cutlass_tensor(element, shape=(M, N)):
    return types.SimpleNamespace(element=element, shape=shape, layout_tag="RowMajor")


def moments(m, device):
    return randn(m, N, device=device, dtype=torch.float32), randn(m, N, device=device, dtype=torch.float32).abs()


def trace_adam():
    m, v = moments(M, "cpu")
    return evtc.trace(adam, {"accum": F32, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "exp_avg": m, "exp_avg2": v})


def test_what_a_trace_shows():
    traced = trace_adam()
    assert list(traced.inputs) == ["accum", "beta1", "beta2", "eps", "exp_avg", "exp_avg2"]
    assert (traced.inputs["exp_avg"], traced.inputs["eps"].shape) == (F32, ())
    assert traced.outputs == {"D": F32, "E": F32, "output2": F32}
    assert len(traced.graph.outputs) == 3
    assert all(word in str(traced) for word in ("exp_avg2", "sqrt"))


@pytest.mark.parametrize("m", [M, 131])
def test_a_trace_goes_where_its_function_goes(m, device):
    traced, (a, b) = pickle.loads(pickle.dumps(trace_adam())), operands(m, N, K, device)
    args = (0.9, 0.999, 1e-8, *moments(m, device))
    with poisoned():
        got = evtc.Gemm(traced)(a, b, *args)
    want = adam(a.double() @ b.double(), *args)
    assert_accurate(got, want, traced(a.float() @ b.float(), *args), floor=1e-6)


def test_the_form_of_cutlasss_tracer(device, either):
    examples = {
        "accum": cutlass_tensor(DataType.f32),
        "one": torch.tensor(1.0),
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 0.1,
    }
    examples |= {"exp_avg": cutlass_tensor(np.float32), "exp_avg2": cutlass_tensor(torch.float32)}
    examples |= {"D": F32, "E": torch.empty(M, N, device="meta"), "F": cutlass_tensor(DataType.bf16)}
    traced = evtc.trace(either(adam_with_one), examples)
    assert traced.outputs == {"D": F32, "E": F32, "F": TensorSpec((M, N), torch.bfloat16)}
    got = evtc.gemm(
        *(ab := operands(M, N, K, device)), traced, *(args := (torch.tensor(1.0), 0.9, 0.5, 0.1, *moments(M, device)))
    )
    assert [x.dtype for x in got] == [torch.float32, torch.float32, torch.bfloat16]
    assert_accurate(got, adam_with_one(ab[0].double() @ ab[1].double(), *args), floor=1e-6)


def test_only_a_float32_example_types_the_accumulator(device):
    a, b = operands(M, N, K, device)
    wide = evtc.gemm(a, b, evtc.trace(None, {"accum": F32}))
    assert wide.dtype == torch.float32
    assert_accurate(wide, a.double() @ b.double(), floor=1e-6)
    assert check(evtc.trace(None, {"accum": TensorSpec((M, N), torch.float16)}), a, b).dtype == torch.bfloat16


def test_one_value_under_two_names(either):
    def fn(accum, bias=None):
        D = E = accum.relu() if bias is None else accum + bias
        return D, E

    traced = evtc.trace(either(fn), {"accum": F32, "bias": None, "E": cutlass_tensor(np.dtype("float16"))})
    assert {name: spec.dtype for name, spec in traced.outputs.items()} == {"D": torch.float32, "E": torch.float16}
    assert [x.dtype for x in traced(torch.ones(2, 2), torch.ones(2))] == [torch.float32, torch.float16]


@pytest.mark.parametrize(
    ("examples", "reason"),
    [
        ({"bias": 1.0}, "no tensor for 'accum'"),
        ({"accum": F32}, "missing the argument 'bias'"),
        ({"accum": F32, "bias": 1.0, "bais": F32}, "'bais' is for neither"),
        ({"accum": cutlass_tensor(DataType.s4), "bias": 1.0}, "has no torch dtype"),
        ([F32], "a dict by parameter name"),
    ],
)
def test_bad_examples(examples, reason):
    with pytest.raises(evtc.OperandError, match=reason):
        evtc.trace(lambda accum, bias: accum + bias, examples)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, -1), torch.float32), ((2.5,), torch.float32), (3, torch.int8), ((2,), "f32")]
)
def test_bad_specs(shape, dtype):
    with pytest.raises(evtc.OperandError):
        TensorSpec(shape, dtype)
