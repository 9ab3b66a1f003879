"""evtc.nn, against the modules of PyTorch's that it stands for."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import evtc
from evtc.nn import FusedLinear, FusedMLP, LinearCrossEntropyLoss
from tests.support import assert_accurate, poisoned, randn

M, K, N = 135, 72, 88
ACTIVATIONS = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "smelu": lambda x: torch.where(x >= 1, x, torch.where(x <= -1, 0, (x + 1) ** 2 / 4)),
    "star_relu": lambda x: 0.8944 * F.relu(x) ** 2 - 0.4472,
}


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class StarReLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.tensor([0.9])), nn.Parameter(torch.tensor([-0.4]))

    def forward(self, x):
        return self.scale * F.relu(x) ** 2 + self.shift


def gated(x):
    return x[..., ::2].sigmoid() * x[..., 1::2]


def step(module, x, g, autocast=False):
    """The output, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, autocast):
        y = module(x)
    y.backward(g.to(y.dtype))
    return [y, x.grad, *(parameter.grad for parameter in module.parameters())]


def check(fused, stock, x, autocast=False):
    """`stock` is given the same parameters, and is run in its own dtype and in float64."""
    for theirs, ours in zip(stock.parameters(), fused.parameters(), strict=True):
        theirs.requires_grad_(ours.requires_grad).data = ours.data.clone()
    exact = copy.deepcopy(stock).double()
    with torch.no_grad():
        g = torch.randn_like(exact(x.double())).bfloat16()
    want = step(exact, x.double(), g)
    with poisoned():
        got = step(fused, x, g, autocast)
    return got, want, step(stock, x, g, autocast)


@pytest.mark.parametrize("frozen", [None, "weight", "bias"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_fused_linear_and_its_three_gradients(name, frozen, device):
    fused = FusedLinear(K, N, activation=name, device=device, dtype=torch.bfloat16)
    if frozen:
        getattr(fused, frozen).requires_grad_(False)
    stock = nn.Sequential(nn.Linear(K, N), Applied(ACTIVATIONS[name]))
    got, want, baseline = check(fused, stock, randn(M, K, device=device, scale=2.0))
    assert [x is None for x in got] == [False, False, frozen == "weight", frozen == "bias"]
    assert_accurate(got, want, baseline)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("activation", [None, gated, StarReLU(), nn.PReLU()], ids=["none", "gated", "star", "prelu"])
def test_fused_linear_with_any_function(activation, bias):
    fused = FusedLinear(K, N, bias, copy.deepcopy(activation)).double()
    stock = nn.Sequential(nn.Linear(K, N, bias), Applied(copy.deepcopy(activation) or nn.Identity()))
    assert_close(*check(fused, stock, torch.randn(3, 5, K, dtype=torch.float64))[:2])


@pytest.mark.parametrize(
    ("activation", "function", "width"),
    [("gelu", F.gelu, N), ("swiglu", evtc.epilogues.swiglu, 2 * N), (gated, gated, 2 * N), (nn.GLU(), F.glu, 2 * N)],
    ids=["gelu", "swiglu", "gated", "glu"],
)
def test_fused_mlp(activation, function, width):
    fused = FusedMLP(K, N, 40, activation=activation, dtype=torch.bfloat16)
    stock = nn.Sequential(nn.Linear(K, width), Applied(function), nn.Linear(N, 40))
    assert [x.shape for x in fused.parameters()] == [x.shape for x in stock.parameters()]
    assert_accurate(*check(fused, stock, randn(3, 45, K, device="cpu", scale=2.0)))


def test_an_odd_width_can_be_gated():
    assert FusedMLP(4, 7, activation="swiglu")(torch.randn(3, 4)).shape == (3, 4)


def test_linear_cross_entropy_loss():
    options, target = {"reduction": "none", "ignore_index": 3, "label_smoothing": 0.1}, torch.randint(N, (M,))
    loss = LinearCrossEntropyLoss(K, N, True, softcap=2.0, dtype=torch.float64, **options)
    fused = nn.Sequential(Applied(lambda x: loss(x, target)))
    fused[0].loss = loss
    stock = nn.Sequential(nn.Linear(K, N), Applied(lambda y: F.cross_entropy(2 * (y / 2).tanh(), target, **options)))
    assert_close(*check(fused, stock, torch.randn(M, K, dtype=torch.float64))[:2])


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_autocast_gives_the_dtypes_of_nn_linear(kind, device):
    layers = [nn.Linear(K, N), Applied(lambda x: F.relu(x) * F.relu(x)), nn.Linear(N, K)]
    fused = (FusedLinear if kind == "linear" else FusedMLP)(K, N, activation="squared_relu", device=device)
    stock = nn.Sequential(*layers[: 2 if kind == "linear" else 3])
    got, want, baseline = check(fused, stock, torch.randn(M, K, device=device), autocast=True)
    assert [x.dtype for x in got] == [torch.bfloat16] + [torch.float32] * (len(got) - 1)
    for g, w, b in zip(got, want, baseline, strict=True):
        assert g.dtype == b.dtype and (g - w).norm() <= 1.2 * (b - w).norm() + 1e-3 * w.norm()


@pytest.mark.parametrize("kind", [FusedLinear, LinearCrossEntropyLoss])
def test_parameters_are_those_of_nn_linear(kind):
    torch.manual_seed(0)
    stock = nn.Linear(K, N, dtype=torch.float16)
    torch.manual_seed(0)
    assert_close(kind(K, N, True, dtype=torch.float16).state_dict(), stock.state_dict(), rtol=0, atol=0)

    late = kind(K, N, True, device="meta", dtype=torch.float16).to_empty(device="cpu")
    torch.manual_seed(0)
    late.reset_parameters()
    assert_close(late.state_dict(), stock.state_dict(), rtol=0, atol=0)

    fused, other = kind(K, N, True), nn.Linear(K, N)
    fused.load_state_dict(stock.state_dict())
    other.load_state_dict(fused.state_dict())
    assert_close(other.state_dict(), stock.float().state_dict(), rtol=0, atol=0)


def test_the_keys_of_state_dicts_are_fixed():
    """Checkpoints hold these. To change one, raise the module's `_version` and read the old keys too."""
    for module, keys in [
        (FusedLinear(2, 3, activation="gelu"), ["weight", "bias"]),
        (FusedLinear(2, 3, False, nn.PReLU()), ["weight", "activation.weight"]),
        (FusedMLP(2, 3, activation="swiglu"), ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]),
        (FusedMLP(2, 3, 4, False, nn.PReLU()), ["fc1.weight", "activation.weight", "fc2.weight"]),
        (LinearCrossEntropyLoss(2, 3), ["weight"]),
    ]:
        assert list(module.state_dict()) == keys
        assert module.state_dict()._metadata[""] == {"version": 1}


@pytest.mark.parametrize("activation", ["swiglu", gated, StarReLU(), evtc.epilogue("lambda x: x.sin()")], ids=range(4))
@pytest.mark.parametrize("kind", [FusedLinear, FusedMLP])
def test_pickle_and_deep_copy(kind, activation):
    module, x, file = kind(K, N, activation=activation), torch.randn(5, K), io.BytesIO()
    want = module(x)
    torch.save(module, file)
    file.seek(0)
    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch.load(file, weights_only=False)
    nn.init.zeros_(next(module.parameters()))
    assert all(torch.equal(each(x), want) for each in copies)
    assert not torch.equal(module(x), want)


def test_the_loss_pickles():
    loss, args = LinearCrossEntropyLoss(K, N, softcap=1.0), (torch.randn(5, K), torch.randint(N, (5,)))
    assert pickle.loads(pickle.dumps(loss))(*args) == copy.deepcopy(loss)(*args) == loss(*args)


def test_repr():
    text = "FusedLinear(in_features=2, out_features=3, bias=True, activation=bias_gelu)"
    assert repr(FusedLinear(2, 3, activation="bias_gelu")) == text


@pytest.mark.parametrize(
    ("activation", "message"),
    [("gelü", "one of gelu, leaky_relu"), ("adam", "no activation is named"), (nn.GELU, "instance"), (3, "a function")],
)
def test_a_wrong_activation_is_refused_at_once(activation, message):
    for kind in (FusedLinear, FusedMLP):
        with pytest.raises(evtc.EpilogueError, match=message):
            kind(2, 3, activation=activation)


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_a_parametrised_layer_is_trained():
    module, x = FusedMLP(2, 3), torch.randn(4, 2)
    nn.utils.parametrizations.weight_norm(module.fc1)
    results = module(x), module.fc2(F.gelu(module.fc1(x)))
    assert_close(*(torch.autograd.grad(y.square().sum(), list(module.parameters())) for y in results))


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.utils.spectral_norm, lambda layer: Doubled(2, 3)])
def test_a_wrapped_layer_is_not_passed_over(wrap):
    module = FusedMLP(2, 3)
    module.fc1 = wrap(module.fc1)
    with pytest.raises(evtc.OperandError, match=r"no longer an nn\.Linear"):
        module(torch.randn(4, 2))
