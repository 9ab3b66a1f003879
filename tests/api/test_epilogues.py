"""The ready-made epilogues: that they compile, and that they compute what their names say."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from evtc import epilogues
from tests.support import check, operands, randn

M, N, K = 135, 96, 40


def smelu(x):
    return torch.where(x.abs() <= 1, (x + 1) ** 2 / 4, x.relu())


ACTIVATIONS = {
    "bias_relu": F.relu,
    "bias_leaky_relu": F.leaky_relu,
    "bias_gelu": F.gelu,
    "bias_silu": F.silu,
    "bias_squared_relu": lambda x: x * x.relu(),
    "bias_smelu": smelu,
    "bias_star_relu": lambda x: 0.8944 * x * x.relu() - 0.4472,
}
GATES = {"swiglu": F.silu, "geglu": F.gelu, "reglu": F.relu}


def test_every_epilogue_is_tested():
    assert set(epilogues.__all__) - {*ACTIVATIONS, *GATES} == {
        *("softcap", "dropout_residual", "residual_rms_norm", "rotary", "dequantize", "adam", "adamw")
    }


@pytest.mark.parametrize("name", [*ACTIVATIONS, *GATES])
def test_activations(name, device):
    fn, x, bias = getattr(epilogues, name), torch.randn(M, N), torch.randn(N)
    z = x + bias
    assert_close(fn(x, bias), ACTIVATIONS[name](z) if name in ACTIVATIONS else GATES[name](z[:, :48]) * z[:, 48:])
    assert_close(fn(z), fn(x, bias))
    check(fn, *operands(M, N, K, device), randn(N, device=device))


def test_softcap(device):
    assert_close(epilogues.softcap(torch.tensor([1e-3, -1e3]), 5.0), torch.tensor([1e-3, -5]))
    check(epilogues.softcap, *operands(M, N, K, device), 2.0)


def test_dropout_residual(device):
    a, b = torch.ones(M, K, device=device).bfloat16(), torch.ones(K, N, device=device).bfloat16()
    residual = torch.full((M, N), 3.0, device=device).bfloat16()
    values, counts = evtc.gemm(a, b, epilogues.dropout_residual, residual, 0.2).unique(return_counts=True)
    assert values.tolist() == [3, 53] and abs(counts[0] / (M * N) - 0.2) < 0.02
    assert (epilogues.dropout_residual(a @ b, residual, training=False) == 43).all()


def test_residual_rms_norm(device):
    x, residual, weight = torch.randn(M, N), torch.randn(M, N), torch.randn(N)
    total = x + residual
    want = total / (total.square().mean(1, keepdim=True) + 1e-6).sqrt() * weight
    assert_close(epilogues.residual_rms_norm(x, residual, weight), (want, total))
    check(epilogues.residual_rms_norm, *operands(M, N, K, device), randn(M, N, device=device), randn(N, device=device))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved, device):
    x, angles = torch.randn(M, N), torch.randn(M, 16)

    def as_complex(x):
        return torch.complex(*(x.view(M, 3, 16, 2).unbind(3) if interleaved else x.view(M, 3, 2, 16).unbind(2)))

    rotated = epilogues.rotary(x, angles.cos(), angles.sin(), interleaved)
    assert_close(as_complex(rotated), as_complex(x) * torch.exp(1j * angles)[:, None])
    check(epilogues.rotary, *operands(M, N, K, device), angles.cos().to(device), angles.sin().to(device), interleaved)


def test_dequantize(device):
    a, b = operands(N, N, 48, device, torch.int8)
    rows, cols, bias = torch.rand(3, N, device=device)
    got = check(epilogues.dequantize, a, b, rows, cols, bias)
    assert_close(got, ((a.double() @ b.double()) * rows[:, None] * cols + bias).bfloat16())


@pytest.mark.parametrize(
    ("fn", "optimizer"), [(epilogues.adam, torch.optim.Adam), (epilogues.adamw, torch.optim.AdamW)]
)
def test_optimizers_follow_pytorchs(fn, optimizer, device):
    state = (torch.randn(M, N, device=device), *(torch.zeros(M, N, device=device) for _ in range(2)))
    param = state[0].double()
    reference = optimizer([param], lr=0.1, eps=1e-3, weight_decay=0.05)
    for step in (1, 2, 3):
        a, b = operands(M, N, K, device)
        param.grad = a.double() @ b.double()
        reference.step()
        evtc.gemm(a, b, fn, *state, step, lr=0.1, eps=1e-3, weight_decay=0.05, out=state)
    assert_close(state[0], param.float(), rtol=1e-4, atol=1e-4)
