"""The forms that a function, its arguments and its result may take."""

import collections
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import evtc
from evtc.frontend import function_key, parameter_names
from tests.frontend.common import N, parsed
from tests.support import check, poisoned, randn


def on_ones(fn, k, device, *args):
    a, b = torch.ones(5, k, device=device), torch.ones(k, 7, device=device)
    with poisoned():
        return evtc.gemm(a, b, fn, *args)


def assert_all(tensor, value, tolerance=1e-6):
    torch.testing.assert_close(tensor, torch.full_like(tensor, value), rtol=1e-6, atol=tolerance)


def test_a_value_used_twice_by_one_op(device):
    def square(accum):
        t = accum + 1
        return t * t

    assert_all(on_ones(square, 2, device), 9)


def test_an_output_used_again(device):
    def twice(accum):
        d = F.relu(accum)
        return d, d * 2 + d

    first, second = on_ones(twice, 2, device)
    assert_all(first, 2)
    assert_all(second, 6)


def test_the_same_literal_twice(device):
    def blend(accum, b1, b2):
        return (1 - b1) * accum + (1 - b2) * accum

    assert_all(on_ones(blend, 1000, device, 0.9, 0.999), 101)


def test_roots_and_powers(device):
    from evtc.passes.simplify import simplify

    roots = [lambda x: torch.sqrt(x), lambda x: x.sqrt(), lambda x: x**0.5, lambda x: torch.pow(x, 0.5)]
    assert len({simplify(parsed(root).graph) for root in roots}) == 1
    for root in roots:
        assert_all(on_ones(root, 16, device), 4)


def test_two_gelus(device):
    exact, tanh = on_ones(lambda x: (F.gelu(-x), F.gelu(-x, approximate="tanh")), 3, device)
    assert_all(exact, -0.004050)
    assert_all(tanh, -0.003637)


def test_a_function_from_exec(ab):
    exec("def helper(x): return torch.relu(x)\ndef fn(accum): return helper(accum)", scope := {"torch": torch})
    check(scope["fn"], *ab)


def test_a_piped_script():
    script = (
        "import math, torch, evtc\n"
        "def fn(accum, s): return torch.relu(accum) * math.sqrt(s)\n"
        "print(evtc.gemm(torch.ones(2, 3), torch.ones(3, 2), fn, 4.0).tolist())"
    )
    done = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[[6.0, 6.0], [6.0, 6.0]]"


def activate(accum, act=torch.relu):
    return act(accum)


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return 2 * fn(*args, **kwargs)

    return wrapper


class Activator:
    def __call__(self, accum):
        return self.static(accum)

    def method(self, accum):
        return self.of_class(accum)

    @classmethod
    def of_class(cls, accum):
        return cls.static(accum)

    @staticmethod
    def static(accum):
        return accum.relu()


CALLABLES = {
    "op": torch.relu,
    "python op": F.relu,
    "tensor method": torch.Tensor.relu,
    "lambda": lambda accum: accum.relu(),
    "partial": functools.partial(activate, act=F.relu),
    "partial of an op": functools.partial(F.relu, inplace=False),
    "wraps": doubled(activate),
    "cache": functools.lru_cache(activate),
    "method": Activator().method,
    "object": Activator(),
    "module": nn.ReLU(),
    "module in place": nn.ReLU(inplace=True),
    "sequential": nn.Sequential(nn.Identity(), nn.Sequential(nn.ReLU()), nn.Dropout(0.5)).eval(),
    "slice of a sequential": lambda accum, layers=nn.Sequential(nn.Tanh(), nn.ReLU()): layers[1:](accum),  # noqa: B008
    "string": evtc.epilogue("def fn(accum):\n    return F.relu(accum)"),
    "lambda in a string": evtc.epilogue("lambda accum: torch.relu(accum)"),
    "none": None,
}


@pytest.mark.parametrize("name", CALLABLES)
def test_kinds_of_callable(name, ab):
    check(CALLABLES[name], *ab)


class Scaled(nn.LayerNorm):
    gain = 2.0

    def __init__(self):
        super().__init__(N)
        self.steps = nn.ModuleList([nn.GELU("tanh"), nn.LeakyReLU(0.2)])
        self.named = nn.ModuleDict({"last": nn.Softplus()})
        self.register_buffer("shift", torch.randn(N))

    @property
    def half_gain(self):
        return self.gain / 2

    def forward(self, accum):
        for index, step in enumerate(self.steps):
            accum = step(accum) + index
        for step in self.named.values():
            accum = step(accum) * len(self.steps)
        return super().forward(accum) * self.half_gain + self.shift


def test_a_module_with_parameters_and_children(ab, device, either, monkeypatch):
    monkeypatch.setattr(Scaled, "forward", either(Scaled.forward))
    module = Scaled().to(device).requires_grad_(False)
    module.weight.normal_()
    check(module, *ab)


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (nn.SiLU(), F.silu),
        (nn.GELU(), F.gelu),
        (nn.Tanh(), torch.tanh),
        (nn.Sigmoid(), torch.sigmoid),
        (nn.Mish(), F.mish),
        (nn.Hardswish(), F.hardswish),
        (nn.Softmax(-1), lambda x: x.softmax(-1)),
        (nn.GLU(), F.glu),
        (nn.RMSNorm(N, elementwise_affine=False), lambda x: F.rms_norm(x, (N,))),
    ],
)
def test_torchs_modules_mean_their_functions(module, function):
    graph = parsed(module).graph
    assert [node.op for node in graph.nodes() if not node.is_host] == [
        node.op for node in parsed(function).graph.nodes() if not node.is_host
    ]


def test_names_resolve_by_object(ab):
    tanh, relu = torch.relu, torch.tanh
    check(lambda accum: tanh(accum) - relu(accum), *ab)


def test_kinds_of_argument(ab, device, either):
    Pair = collections.namedtuple("Pair", "scale shift")

    def fn(accum, pair, options, items, bias=None, /, gain=3, *rest, dtype=torch.float32, flip=False, **extra):
        out = accum * pair.scale + pair.shift + options["offset"] * gain + sum(items) + sum(rest)
        out = out if bias is None else out + bias
        return (-out if flip and options["mode"] == "flip" else out).to(dtype) * extra.get("last", 1)

    row = randn(N, device=device, dtype=torch.float32)
    options = {"offset": torch.tensor(0.5), "mode": "flip"}
    check(either(fn), *ab, Pair(2.0, row), options, [1, row * 2], None, np.float64(1.5), 4, flip=True, last=0.25)


def test_kinds_of_result(ab, device):
    Pair = collections.namedtuple("Pair", "low high")

    def fn(accum, bias):
        y = accum + bias
        return {"pair": Pair(y.clamp(max=0), y.clamp(min=0)), "more": [y, None, (y, bias, accum)]}

    check(fn, *ab, randn(N, device=device, dtype=torch.float32))
    assert parsed(fn, torch.ones(N)).graph.output_names[:3] == ("low", "high", "y")


def test_a_source_string_is_a_function_that_pickles(ab):
    fn = evtc.epilogue(
        "\r\n\tdef größe(x):\r\n\t\treturn x * math.pi\r\n\tdef 函数(累加器, 偏置):\r\n"
        "\t\tint = größe(累加器) + evtc.cols(累加器)\r\n\t\treturn F.relu(int + 偏置)\r\n"
    )
    assert parameter_names(fn) == ("偏置",)
    check(pickle.loads(pickle.dumps(fn)), *ab, 0.5)


def test_epilogue_leaves_a_function_as_it_is():
    assert evtc.epilogue(activate) is activate
    with pytest.raises(evtc.EpilogueError, match="is a function"):
        evtc.epilogue(3)


def test_function_keys_are_the_same_for_a_function_made_again():
    def made():
        return [lambda x: x, functools.partial(activate, act=lambda x: x), Activator().method, nn.GELU(), torch.relu]

    first, second = made(), made()
    assert list(map(function_key, first)) == list(map(function_key, second))
    assert len(set(map(function_key, first))) == len(first)
