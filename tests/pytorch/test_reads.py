"""Under torch.compile, whatever a function reads from outside is as fresh as it is in Python."""

import dataclasses
import functools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import evtc
from tests.pytorch.common import assert_same, compiled, leaf

THIS = sys.modules[__name__]
SCALE, SHIFT, TABLE = 2.0, None, {"kind": "tanh", "terms": [1.0, 2.0]}


def helper(x):
    return x * SCALE if SHIFT is None else x * SCALE + SHIFT


def from_globals(accum):
    x = F.gelu(helper(accum), approximate=TABLE["kind"])
    return sum(x * term for term in TABLE["terms"]) * len(TABLE) * math.pi


@pytest.fixture
def xw():
    return leaf(9, 8, device="cpu", dtype=torch.float32), leaf(6, 8, device="cpu", dtype=torch.float32)


def vector():
    return leaf(6, device="cpu", dtype=torch.float32)


def test_globals_and_helpers(xw, monkeypatch):
    def fn(x, w):
        return evtc.linear(x, w, from_globals)

    traced, table = compiled(fn)[0], {"kind": "none", "terms": [3.0]}
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(THIS, "SCALE", 3.0),
        lambda: monkeypatch.setattr(THIS, "SHIFT", vector()),
        lambda: monkeypatch.setattr(THIS, "SHIFT", vector()),
        lambda: monkeypatch.setattr(THIS, "TABLE", table),
        lambda: table["terms"].append(5.0),
        lambda: table.update(more=1),
        lambda: monkeypatch.setattr(THIS, "helper", lambda x: -x),
    ]
    for change in changes:
        change()
        assert_same(traced, fn, *xw, parameters=[] if SHIFT is None else [SHIFT])


def test_cells_and_defaults(xw):
    def epilogue(accum, power=2, *, sign=1.0):
        return activation(accum + bias) ** power * sign

    def fn(x, w):
        return evtc.linear(x, w, epilogue)

    traced, activation, bias = compiled(fn)[0], F.relu, vector()
    assert_same(traced, fn, *xw, parameters=[bias])
    bias = vector()
    assert_same(traced, fn, *xw, parameters=[bias])
    activation = torch.tanh
    assert_same(traced, fn, *xw)
    epilogue.__defaults__ = (3,)
    assert_same(traced, fn, *xw)
    epilogue.__kwdefaults__ = {"sign": -1.0}
    assert_same(traced, fn, *xw)


def test_functions_made_inside_the_compiled_region(xw):
    def fn(x, w, bias):
        row = x.sum(1, keepdim=True)

        def inner(y, extra=bias * 2, *, times=3):
            return y * row + extra * times

        first = evtc.linear(x, w, lambda y: inner(y).tanh() + x.shape[0])
        return first, evtc.linear(x, w, functools.partial(inner, extra=first))

    traced, counter = compiled(fn, dynamic=True)
    for rows in (9, 5):
        assert_same(traced, fn, leaf(rows, 8, device="cpu", dtype=torch.float32), xw[1], vector())
    assert counter.frame_count == 1


def test_what_the_compiled_region_has_just_assigned(xw, monkeypatch):
    @dataclasses.dataclass
    class Settings:
        gain: torch.Tensor
        negate: bool = True

    def fn(x, w, holder):
        global SHIFT
        SHIFT, holder.scale, settings = w.sum(1), x.mean(), Settings(w.amax(1))
        return evtc.linear(x, w, lambda y: helper(-y if settings.negate else y) * holder.scale * settings.gain)

    monkeypatch.setattr(THIS, "SHIFT", None)
    assert_same(compiled(fn)[0], fn, *xw, nn.Module())


class Shifted(nn.Module):
    def forward(self, x):
        return x + 1


class Star(Shifted):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.randn(6)), nn.Sequential(nn.LeakyReLU(0.1), nn.Dropout(0.5))
        self.register_buffer("shift", torch.randn(6))

    def forward(self, x):
        return self.scale * self.inner(super().forward(x)) ** 2 + self.shift

    def method(self, x):
        return self(x) * 2


@pytest.mark.parametrize("through", ["module", "method", "lambda"])
def test_module_attributes(through, xw):
    def fn(x, w, module):
        return evtc.linear(x, w, {"module": module, "method": module.method, "lambda": lambda y: module(y)}[through])

    traced, module = compiled(fn)[0], Star()
    changes = [
        lambda: None,
        module.eval,
        lambda: setattr(module.inner[0], "negative_slope", 0.5),
        lambda: setattr(module, "scale", nn.Parameter(torch.randn(6))),
        lambda: module.inner.append(nn.Tanh()),
    ]
    for change in changes:
        change()
        assert_same(traced, fn, *xw, module, parameters=module.parameters())


def test_layers_share_one_compile(xw):
    traced, counter = compiled(lambda layer, x: layer(x))
    for _ in range(3):
        layer = evtc.nn.FusedLinear(8, 6, activation=Star())
        assert_same(traced, lambda layer, x: layer(x), layer, xw[0], parameters=layer.parameters())
    assert counter.frame_count == 1


def test_other_kinds_of_function(xw):
    def fn(x, w, epilogue):
        return evtc.linear(x, w, epilogue)

    examples = {"accum": evtc.TensorSpec((9, 6), torch.float32)}
    narrowed = [evtc.trace("def f(accum):\n y = -accum\n return y", {**examples, "y": evtc.TensorSpec((9, 6), dtype)})
                for dtype in (torch.float16, torch.bfloat16)]  # fmt: skip
    kinds = [
        [None, F.silu, torch.tanh, torch.Tensor.relu, nn.GELU(), nn.GELU("tanh")],
        ["lambda y: y * 2", "lambda y: y * 3", evtc.epilogue("lambda y: y.exp()"), eval("lambda y: helper(y)")],
        [*narrowed, functools.partial(F.leaky_relu, negative_slope=0.3), lambda y: y + evtc.rows(y)],
    ]
    for epilogues in kinds:
        torch._dynamo.reset()
        traced, _ = compiled(fn)
        for epilogue in epilogues:
            assert_same(traced, fn, *xw, epilogue)
