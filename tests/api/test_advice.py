"""A refusal of an operand gives advice that works: each test follows it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests.pytorch.conftest import fresh_dynamo  # noqa: F401
from tests.pytorch.kinds import KINDS, K, M, N, bend

FP8 = torch.float8_e4m3fn
PRODUCTS = {
    "gemm": lambda x, w: evtc.gemm(x, w.mT),
    "linear": evtc.linear,
    "mlp": lambda x, w: evtc.mlp(x, w, torch.eye(N).to(x), None),
    "lists": lambda x, w: evtc.grouped_gemm([x], [w.mT])[0],
    "ragged": lambda x, w: evtc.grouped_gemm(x, w.mT[None], offs=torch.tensor([M])),
}


def advice_of(call, *args):
    with pytest.raises(evtc.OperandError) as caught:
        call(*args)
    return caught.value.advice


@pytest.mark.parametrize("narrow", [torch.int8, FP8])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weight_of_8_bits_under_wider_inputs(name, narrow):
    x, w = torch.randint(-3, 4, (M, K)).bfloat16(), torch.randint(-3, 4, (N, K)).to(narrow)
    advice = advice_of(PRODUCTS[name], x, w)
    assert ".to(torch.bfloat16)" in advice and "autocast" not in advice
    assert torch.equal(PRODUCTS[name](x, w.to(torch.bfloat16)), x @ w.bfloat16().mT)


def test_the_advice_names_the_narrow_operand():
    wide, narrow = torch.ones(M, K, dtype=torch.float16), torch.ones(M, K, dtype=torch.int8)
    assert "weight.to(torch.float16)" in advice_of(evtc.linear, wide, narrow)
    assert "x.to(torch.float16)" in advice_of(evtc.linear, narrow, wide)
    assert "both with .to(torch.bfloat16)" in advice_of(evtc.linear, narrow, narrow.to(FP8))


@pytest.mark.parametrize("other", [torch.float16, torch.float32, torch.float64])
def test_autocast_is_advised_only_where_it_helps(other):
    x, w = torch.ones(M, K, dtype=torch.bfloat16), torch.ones(N, K, dtype=other)
    advice = advice_of(evtc.linear, x, w)
    assert ("autocast" in advice) == (other != torch.float64)
    if "autocast" in advice:
        with torch.autocast("cpu"):
            assert evtc.linear(x, w).eq(K).all()


class Quantized(torch.Tensor):
    """As torchao's weights are: a wrapper around integers and a scale, which knows few ops."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Quantized"

    def dequantize(self):
        return self.codes * self.scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].dequantize())
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def quantized(like):
    return Quantized(torch.randint(-9, 9, like.shape, dtype=torch.int8), like.new_full((), 0.05))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_quantized_weight(name, compiled):
    kind = KINDS[name]
    x, weight, *rest = (each.detach() for each in kind.tensors("cpu"))
    weight = quantized(weight)

    def call(weight):
        return kind.fused(bend, x, weight, *rest)

    advice = advice_of(torch.compile(call, backend="eager") if compiled else call, weight)
    assert ".dequantize()" in advice and "F.linear" in advice and "DTensor" not in advice
    assert_close(call(weight.dequantize()), kind.stock(bend, x, weight.dequantize(), *rest))


def test_a_wrapper_is_not_told_to_call_what_it_lacks():
    class Opaque(Quantized):
        dequantize = torch.Tensor.dequantize

    advice = advice_of(evtc.linear, torch.ones(M, K), Opaque(torch.ones(N, K), torch.ones(())))
    assert "F.linear" in advice and not any(word in advice for word in ("dequantize", "DTensor", "as_subclass"))


def test_a_sparse_weight():
    x, w = torch.randn(M, K), torch.randn(N, K)
    assert ".to_dense()" in advice_of(evtc.linear, x, w.to_sparse())
    assert_close(evtc.linear(x, w.to_sparse().to_dense()), x @ w.mT)
