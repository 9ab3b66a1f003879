"""What cannot be compiled is refused at the user's line, and so is what passes a limit."""

import math
import random
import re
import sys
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import evtc
from tests.frontend.common import N, parsed, without_source

LOG, STATE, ARRAY, COUNT = [], types.SimpleNamespace(), np.ones(N), 0
STEPS = range(10**12)


def clipped(accum, limit):
    if accum > limit:
        return limit
    return accum


def test_the_whole_message():
    with pytest.raises(evtc.EpilogueError) as caught:
        parsed(clipped, 1.0)
    assert str(caught.value).splitlines() == [
        "a branch cannot depend on a tensor's values",
        f"  {__file__}:{clipped.__code__.co_firstlineno + 1}, in clipped",
        "    if accum > limit:",
        "       ^^^^^^^^^^^^^",
        "Write torch.where(condition, ..., ...) instead.",
    ]


class Custom(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)


def forever(x):
    return forever(x) + 1


REFUSALS = [
    (lambda x: 1 + torch.cumsum(x, 0), "cumsum", "torch.cumsum(x, 0)"),
    (lambda x: 1 + F.conv1d(x, x), "conv1d", "F.conv1d(x, x)"),
    (lambda x: 1 + F.gleu(x), "PyTorch has no F.gleu", "F.gleu"),
    (lambda x: 1 + missing(x), "'missing' is not defined", "missing"),  # noqa: F821
    (lambda x: 1 + (x if x.sum() else -x), "branch", "x.sum()"),
    (lambda x: 1 + (x + x[:, :5]), "broadcast|shape|size", "x + x[:, :5]"),
    (lambda x: x + 1 / len(LOG), "ZeroDivisionError", "1 / len(LOG)"),
    (lambda x: x * random.random(), "random cannot be called", "random.random()"),
    (lambda x: x * random.uniform(0, 1), "cannot be called", "random.uniform(0, 1)"),
    (lambda x: x * time.time(), "time cannot be called", "time.time()"),
    (lambda x: 1 + np.tanh(x), "numpy.tanh", "np.tanh(x)"),
    (lambda x: 1 + Custom.apply(x), "autograd.Function", "Custom.apply(x)"),
    (lambda x: 1 + nn.LayerNorm(N)(x), "new parameters", "nn.LayerNorm(N)"),
    (lambda x: 1 + clipped(x), "missing the argument 'limit'", "clipped(x)"),
    (lambda x: 1 + evtc.gemm(x, x), "cannot be multiplied", "evtc.gemm(x, x)"),
    (lambda x: torch.enable_grad()(clipped)(x), "detach", "torch.enable_grad()"),
    (lambda x: LOG.append(x) or x, "cannot change a list", "LOG"),
    (lambda x: x + sum(range(10**9)), "limit of 50,000 steps", "range(10**9)"),
    (lambda x: x + len([0] * 10**9), "limit of 50,000 steps", "[0] * 10**9"),
    (lambda x: x + 10**10**10, "limit of 65,536 bits", "10**10**10"),
    (lambda x: x + len(b"0" * 10**10), "limit of 50,000 steps", 'b"0" * 10**10'),
    (lambda x: x + sum(STEPS), "limit of 50,000 steps", "STEPS"),
    (lambda x: x + len(x) ** len(x) ** len(x), "limit of 65,536 bits", "len(x) ** len(x) ** len(x)"),
    (lambda x: x + math.factorial(10**9), "limit of 65,536 bits", "math.factorial(10**9)"),
    (lambda x: x + round(7, -(10**9)), "limit of 65,536 bits", "round(7, -(10**9))"),
    (lambda x: x + torch.arange(2**62).sum(), r"limit of 2\*\*40", "torch.arange(2**62)"),
    (lambda x: x.expand(2**30, 2**30, -1, -1), "too many elements", "x.expand(2**30, 2**30, -1, -1)"),
    (lambda x: x[(None,) * 63], "limit of 64 dimensions", "x[(None,) * 63]"),
    (lambda x: F.elu_(x, 1.0, True), "too many arguments", "F.elu_(x, 1.0, True)"),
    (lambda x: x.sum().argmax(1), "out of range", "x.sum().argmax(1)"),
    (lambda x: x.fill_(x[0]), "0-dim tensor", "x.fill_(x[0])"),
    (lambda x: x.new_ones(1, dtpye=None), "dtpye", "x.new_ones(1, dtpye=None)"),
    (lambda x: 1 + x * ARRAY, "ndarray", "x * ARRAY"),
]


@pytest.mark.parametrize(("fn", "reason", "code"), REFUSALS, ids=[code for *_, code in REFUSALS])
def test_the_caret_is_under_the_cause(fn, reason, code):
    with pytest.raises(evtc.EpilogueError) as caught:
        parsed(fn)
    origin = caught.value.origin
    assert re.search(reason, caught.value.reason + caught.value.advice)
    assert (origin.file, origin.line) == (__file__, fn.__code__.co_firstlineno)
    assert origin.text[origin.start : origin.end] == code


@pytest.mark.parametrize(("fn", "reason", "code"), REFUSALS[:18], ids=[code for *_, code in REFUSALS[:18]])
def test_without_source_the_line_is_named(fn, reason, code):
    tracing = sys.gettrace()
    with pytest.raises(evtc.EpilogueError, match=reason) as caught:
        parsed(without_source(fn))
    assert (caught.value.origin.file, caught.value.origin.line) == ("<stdin>", fn.__code__.co_firstlineno)
    assert sys.gettrace() is tracing
    assert not LOG


def sets_attribute(x):
    STATE.last = x
    return x


def sets_global(x):
    global COUNT
    COUNT += 1
    return x


def catches(x):
    try:
        return x * STATE.scale
    except AttributeError:
        return x


def raises(x):
    raise ValueError(f"no good for {x.shape[1]} columns")


def spins(x):
    while True:
        pass


def branches_twice(x, n=40):
    return x if n == 0 else branches_twice(x, n - 1) + branches_twice(x, n - 1)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (sets_attribute, "cannot change"),
        (sets_global, "cannot change the variable 'COUNT'"),
        (catches, "cannot catch exceptions"),
        (raises, f"ValueError: no good for {N} columns"),
        (spins, "limit of 2,000 steps"),
        (branches_twice, "limit of 2,000 steps"),
        (forever, "limit of 48 calls"),
        (lambda x: None, "returns no tensor"),
        (lambda x: (x, 1.0), "returns a float"),
    ],
)
def test_refused_statements(fn, reason, either, monkeypatch):
    monkeypatch.setattr("evtc.frontend.limits.MAX_UNROLLING", 2000)
    with pytest.raises(evtc.EpilogueError) as caught:
        parsed(either(fn))
    assert reason in caught.value.reason
    assert caught.value.origin.line >= fn.__code__.co_firstlineno
    assert (COUNT, vars(STATE)) == (0, {})


def test_a_failed_assertion():
    with pytest.raises(evtc.EpilogueError, match=r"AssertionError: odd\n.*:2, in fn"):
        parsed("def fn(x):\n    assert x.shape[0] % 2 == 0, 'odd'\n    return x")


@pytest.mark.parametrize(
    ("source", "reason"),
    [("def fn(x:\n", "not valid Python"), ("x = 1", "defines no function"), ("import nothing", "ModuleNotFoundError")],
)
def test_bad_source_strings(source, reason):
    with pytest.raises(evtc.EpilogueError, match=reason):
        evtc.epilogue(source)


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ((), {}, "missing the arguments 'bias', 'scale'"),
        ((1, 2), {"sclae": 3}, "has no parameter 'sclae'"),
        ((1, 2, 3, 4), {}, "2 arguments too many"),
        ((1, 2), {"bias": 3}, "'bias' both by position and by keyword"),
    ],
)
def test_missing_and_unknown_arguments(args, kwargs, reason, ab):
    class Module(nn.Module):
        def forward(self, accum, bias, scale):
            return accum

    for fn in (lambda accum, bias, scale: accum, Module()):
        with pytest.raises(evtc.OperandError, match=reason):
            evtc.gemm(*ab, fn, *args, **kwargs)


def test_too_many_nodes(either, monkeypatch):
    def fn(x):
        for i in range(1000):
            x = x + i
        return x

    monkeypatch.setattr("evtc.frontend.limits.MAX_NODES", 500)
    with pytest.raises(evtc.EpilogueError, match="limit of 500 nodes"):
        parsed(either(fn))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for _ in range(100): x = x, x", "limit of 50,000 items"),
        ("for _ in range(300): x = x.T\n    x += 1", "limit of 256 views"),
        ("for _ in range(100): k *= k", "limit of 65,536 bits"),
        ("list(iter(int, 1))", "limit of 1,000 steps"),
        ("while True: pass", "limit of 1,000 steps"),
    ],
)
def test_small_sources_with_huge_meanings(body, reason, either, monkeypatch):
    monkeypatch.setattr("evtc.frontend.limits.MAX_UNROLLING", 1000)
    with pytest.raises(evtc.EpilogueError, match=reason):
        parsed(either(evtc.epilogue(f"def fn(x, k):\n    {body}\n    return x").function), 3)


def test_a_runaway_while_is_refused_long_before_the_graph_is_full():
    def fn(x):
        while True:
            x = x.sin() + 1

    with pytest.raises(evtc.EpilogueError, match="limit of 2,000 iterations"):
        parsed(fn)


def test_identity_of_tensors_is_never_guessed_without_source(ab):
    fn, (a, b) = eval("lambda accum, u, v: accum if u is v else -accum"), ab
    u = b[0]
    torch.testing.assert_close(evtc.gemm(a, b, fn, u, u.clone()), -(a @ b))
    with pytest.raises(evtc.EpilogueError, match="two of its arguments are one tensor"):
        evtc.gemm(a, b, fn, u, u)


def test_long_expressions():
    graph = parsed("lambda x: x" + ".sin()" * 150 + " + x" * 300).graph
    assert sum(node.op in ("sin", "add") for node in graph.nodes()) == 450


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: torch.sqrtt(x), "Did you mean torch.sqrt"),
        (lambda x: F.geluu(x), "Did you mean F.gelu"),
        (lambda x: torch.gelu(x), "Did you mean F.gelu"),
        (lambda x: x.frobnicate(), r"(?s)has no Tensor.frobnicate.*\^$"),
        (lambda x: x.index_add(0, x, x), r"(?s)index_add is not supported.*\^\nWrite it with supported ops"),
        (lambda x: torch.utils.checkpoint.checkpoint(torch.relu, x), "torch's checkpoint cannot be compiled"),
        (lambda x, bias=None: x + bias, "(?s)'Tensor' and 'NoneType'.*is not None"),
        (lambda x: x.shape[0] + "", "'number' and 'str'"),
        (lambda x: x * x.stride(0), "as an argument"),
        (lambda x: torch._check(x.ndim == 3, lambda: "three, please"), "three, please"),
        (torch.inference_mode()(clipped), "clipped is decorated with inference_mode"),
    ],
)
def test_messages_are_in_the_users_terms(fn, words):
    with pytest.raises(evtc.EpilogueError, match=words):
        parsed(fn)


@pytest.mark.parametrize(
    ("fn", "keywords", "words"),
    [
        (nn.ReLU, {}, r"instance of it: ReLU\("),
        ("gelu", {}, "such as F.gelu"),
        (lambda x: x, {"precise": True}, r"evtc.Gemm\(fn, precise="),
    ],
)
def test_common_slips_in_a_call(fn, keywords, words, ab):
    with pytest.raises(evtc.EvtcError, match=words):
        evtc.gemm(*ab, fn, **keywords)
