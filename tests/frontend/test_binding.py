"""What a function reads from outside is read on each call, and a change never runs a stale graph."""

import functools
import gc
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import evtc
from tests.frontend.common import N, parsed
from tests.support import check, randn

THIS = sys.modules[__name__]
SCALE, ACT, OPTIONS = 2.0, torch.relu, {"act": "relu"}


def helper(x):
    return ACT(x) * SCALE


def test_globals_of_helpers(ab, device, either, monkeypatch):
    monkeypatch.setattr(THIS, "helper", either(helper))
    fn = either(lambda accum: helper(accum))
    check(fn, *ab)
    for name, value in [("SCALE", 3.0), ("ACT", torch.tanh), ("SCALE", torch.tensor(0.5)), ("helper", lambda x: x)]:
        monkeypatch.setattr(THIS, name, value)
        check(fn, *ab)


def test_a_shadowed_builtin(ab, either, monkeypatch):
    fn = either(lambda accum: abs(accum))
    check(fn, *ab)
    monkeypatch.setattr(THIS, "abs", torch.relu, raising=False)
    check(fn, *ab)


def test_cells_and_their_contents(ab, either):
    scale, acts, config = 2.0, [torch.relu], types.SimpleNamespace(on=True)
    fn = either(lambda accum: acts[-1](accum) * (scale if config.on else 1.0))
    check(fn, *ab)
    scale = -3.0
    check(fn, *ab)
    acts.append(torch.tanh)
    check(fn, *ab)
    acts[1] = lambda x: x.relu()
    check(fn, *ab)
    config.on = False
    check(fn, *ab)


def test_code_and_defaults_replaced_in_place(ab):
    def fn(accum, scale=2.0, *, act=torch.relu):
        return act(accum) * scale

    check(fn, *ab)
    fn.__defaults__ = (3.0,)
    check(fn, *ab)
    fn.__kwdefaults__["act"] = torch.tanh
    check(fn, *ab)
    fn.__code__ = (lambda accum, scale, *, act: act(accum)).__code__
    check(fn, *ab)


def test_dict_items_and_missing_attributes(ab, either, monkeypatch):
    config = types.SimpleNamespace()
    fn = either(lambda x: getattr(torch, OPTIONS["act"])(x) * OPTIONS.get("scale", 2.0) * getattr(config, "gain", 1))
    check(fn, *ab)
    monkeypatch.setitem(OPTIONS, "act", "tanh")
    check(fn, *ab)
    monkeypatch.setitem(OPTIONS, "scale", 3.0)
    check(fn, *ab)
    config.gain = 5
    check(fn, *ab)


def test_two_paths_to_one_object(ab):
    def fn(accum, first, second):
        return accum * first.scale + second.scale

    one, other = types.SimpleNamespace(scale=2.0), types.SimpleNamespace(scale=3.0)
    check(fn, *ab, one, one)
    check(fn, *ab, one, other)


def test_functions_compared_by_identity(ab, either):
    def make():
        return lambda x: x

    special = make()
    fn = either(lambda accum, act: accum.relu() if act is special else accum.tanh())
    for act in (make(), special, make()):
        check(fn, *ab, act)


def test_a_modules_attributes_children_and_mode(ab, device):
    module = nn.Sequential(nn.PReLU(), nn.Dropout(1.0)).to(device).requires_grad_(False).eval()
    check(module, *ab)
    module[0].weight = nn.Parameter(torch.tensor([0.5], device=device), requires_grad=False)
    check(module, *ab)
    assert not evtc.gemm(*ab, module.train()).any()
    module[1] = nn.Identity()
    check(module, *ab)
    module.append(nn.Tanh())
    check(module, *ab)


def test_a_hook_added_later_is_refused(ab):
    module = nn.Sequential(nn.ReLU())
    check(module, *ab)
    with module[0].register_forward_hook(lambda *_: None), pytest.raises(evtc.EpilogueError, match="ReLU has hooks"):
        evtc.gemm(*ab, module)
    check(module, *ab)


def test_static_arguments(ab, device):
    def fn(accum, bias=None, parts=1, gated=False):
        accum = accum if bias is None else accum + bias
        return accum.chunk(parts, -1)[0].tanh() if gated else accum

    bias = randn(N, device=device, dtype=torch.float32)
    for args in [(), (bias,), (None, 1, True), (None, 2, True), (None, 1, True), (None, 2, False)]:
        check(fn, *ab, *args)


def test_numbers_are_read_and_not_compiled_in(either):
    fn = either(lambda accum, lr, step, bias: accum * (lr / step) * SCALE + bias)
    binding, bias = parsed(fn, 0.1, 1, torch.ones(N)).binding, torch.zeros(N)
    assert binding.read(fn, (0.2, 7, bias), {}) == ((bias,), {"lr": 0.2, "step": 7, "SCALE": 2.0})
    for args in [(0.2, True, bias), (0.2, 7, None), (0.2, 7), (0.2, 7, bias, 1)]:
        assert binding.read(fn, args, {}) is None
    assert binding.read(fn, (0.2, 7, bias), {"other": 1}) is None


@pytest.mark.parametrize(("value", "other"), [(2.0, 3.0), (0.0, -0.0), (float("nan"), 1.0)])
def test_a_number_that_was_needed_statically_is_guarded(value, other):
    def fn(accum, p):
        return accum if str(p) == "0.0" else -accum

    binding = parsed(fn, value).binding
    assert binding.read(fn, (value,), {}) is not None
    assert binding.read(fn, (other,), {}) is None


def test_functions_made_again_share_a_binding():
    def made(bias):
        return [lambda x: F.gelu(x + bias), functools.partial(torch.add, other=bias), nn.LeakyReLU(float(bias[0]))]

    for first, second in zip(made(torch.ones(N)), made(torch.zeros(N)), strict=True):
        assert parsed(first).binding == parsed(second).binding
        assert parsed(first).binding.read(second, (), {}) is not None


def test_nothing_of_the_users_is_kept_alive(ab, device, either):
    def run():
        bias, module = randn(N, device=device, dtype=torch.float32), nn.ReLU()
        evtc.gemm(*ab, either(lambda accum: module(accum + bias)))
        return weakref.ref(bias), weakref.ref(module)

    references = run()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_branch_on_a_number_holds_while_it_goes_the_same_way(ab):
    def fn(accum, lr):
        return accum.relu() * lr if 0 < 2 * lr < 1 else accum.tanh() * lr

    binding = parsed(fn, 0.1).binding
    assert [binding.read(fn, (lr,), {}) is not None for lr in (0.2, 0.4, 0.5, -1.0)] == [True, True, False, False]
    for lr in (0.1, 0.2, 0.7, -1.0):
        check(fn, *ab, lr)


def test_a_tensors_class_is_guarded_once_asked_for():
    def fn(accum, bias):
        return accum + bias if isinstance(bias, nn.Parameter) else accum

    result = parsed(fn, nn.Parameter(torch.ones(N)))
    assert result.graph.outputs[0].op == "add"
    assert result.binding.read(fn, (torch.ones(N),), {}) is None


def test_a_partial_of_a_partial_from_outside(ab, either):
    def scaled(accum, act, scale):
        return act(accum) * scale

    fn = either(lambda accum, inner: functools.partial(inner, act=torch.relu)(accum))
    for scale in (2.0, 3.0):
        check(fn, *ab, functools.partial(scaled, scale=scale))


def test_an_update_in_place_of_a_dict_from_outside_is_refused(either):
    def fn(accum):
        options = OPTIONS
        options |= {"act": "tanh"}
        return accum

    with pytest.raises(evtc.EpilogueError):
        parsed(either(fn))
    assert OPTIONS == {"act": "relu"}


def test_a_number_that_is_made_into_text_is_static(either):
    fn = either(lambda x, n: x if str({"n": n}) == "{'n': 1}" else -x)
    binding = parsed(fn, 1).binding
    assert binding.read(fn, (1,), {}) is not None and binding.read(fn, (2,), {}) is None


def test_a_negative_power_of_integers_is_refused_on_a_later_call_too():
    def fn(x, n):
        return x.long() ** n

    a = torch.ones(3, 3)
    assert (evtc.gemm(a, a, fn, 2) == 9).all()
    with pytest.raises(evtc.EpilogueError, match="negative"):
        evtc.gemm(a, a, fn, -2)
