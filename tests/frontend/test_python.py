"""Python's own features. Each function gives eager's result, and one graph with its source or without."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.frontend.common import N, parsed, without_source
from tests.support import check, randn


class Mode(enum.Enum):
    PLAIN = 0
    GATED = 1


@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.GATED
    scale: float = 0.5
    act: object = F.silu


SETTINGS = Settings()
TABLE = {"relu": F.relu, "tanh": torch.tanh, "weights": (0.5, 0.25, 2)}
Parts = collections.namedtuple("Parts", "low high")


def affine(x, scale=2.0, *, shift=1.0):
    return x * scale + shift


def power(x, n):
    return x if n == 1 else x * power(x, n - 1)


def operators(accum, bias, n):
    x = -accum + +bias - 2 / (accum * accum + 1) + accum**2 + 2**accum
    mask = (accum > 0) & ~(bias >= 1) | (accum < -1) ^ (bias != 0)
    return x * mask + (n // 2 + n % 2 + (n << 1) + (n >> 1) + (n & 1)) * abs(accum)


def assignments(accum, bias, n):
    x = y = accum + 1
    x *= 2  # in place, so `y` sees it
    first, (second, *others), last = x, [y, bias, 2, 3], accum
    first, last = last, first
    z: torch.Tensor = first - last * second
    table = {"z": z, **{"w": others[0]}}
    table["z"] = table["z"] + (w := table["w"] * 2) * w
    others[1] += n
    return table["z"] * others[1]


def branches(accum, bias, n):
    assert accum.ndim == 2 and bias is not None, "unreachable"
    if isinstance(bias, int | float) or not torch.is_tensor(bias):
        return accum
    elif 0 < n <= 3 and isinstance(n, int) and type(bias) is torch.Tensor:
        accum = accum + bias
    if accum.dtype in (torch.float32, torch.float64) and accum.shape[-1] % 2 == 0 and len(bias) == N:
        accum = accum * (n - 3 or 2) * (3 if hasattr(bias, "shape") else 4)
    return accum if f"{n:02d}{'x'!r}".upper() == "03'X'" else -accum


def loops(accum, bias, n):
    for i in range(10):
        if i == n:
            break
        if i % 2:
            continue
        accum = accum * 0.5 + i
    else:
        accum = -accum
    while n > 0:
        accum, n = accum + bias, n - 2
    for i, (weight, x) in enumerate(zip(TABLE["weights"], reversed([accum, bias, accum]), strict=True), 1):
        accum = accum + weight * x / i
    return accum


def comprehensions(accum, bias, n):
    terms = [accum * i + j for i in range(n) if i for j in (1, 2) if j != i]
    named = {name: act(accum) for name, act in TABLE.items() if callable(act)}
    count = len({i % 2 for i in range(5)}) + max(len(name) for name in named) + min(n, 2)
    first = next(term for term in terms if term is not None)
    return sum(x * 2 for x in terms) + named["tanh"] * count + first * all(i >= 0 for i in range(n))


def helpers(accum, bias, n):
    def shifted(x, by=bias, *, times=2):
        return x + by * times + late

    def twice(f):
        return lambda x: f(f(x))

    @twice
    def halve(x):
        return x / 2

    late = 1.5
    adders = [lambda x, i=i: x + i for i in range(2)]
    x = affine(*[accum, 3.0], **{"shift": bias}) + affine(accum) + power(accum, n)
    return halve(shifted(adders[1](x), times=3)) + functools.partial(affine, shift=n)(accum)


def libraries(accum, bias, n):
    from math import tau

    import torch.nn.functional as functional

    x = functools.reduce(torch.add, map(affine, [accum, bias])) * math.sqrt(2 / math.pi) * np.sqrt(n) / tau
    x = functools.reduce(operator.mul, itertools.chain([x], sorted([3, 2], key=lambda i: -i)))
    parts = Parts(x.clamp(max=0), high=torch.nn.ReLU()(x))._replace(low=functional.elu(x))
    return parts.low + parts[1] + torch.finfo(torch.float16).eps + math.log(n)


def objects(accum, bias, n):
    x = SETTINGS.act(accum) * SETTINGS.scale if SETTINGS.mode is Mode.GATED else accum
    if SETTINGS.act in (F.silu, F.gelu) and SETTINGS and "relu" in TABLE:
        x = TABLE.get("relu")(x + bias) * getattr(SETTINGS, "gain", n)
    outs = []
    outs.append(x)
    outs.extend(weight * x for weight in TABLE["weights"][1:])
    return outs.pop() + outs[0]


def rarer_syntax(accum, bias, n):
    total = accum

    def add(x):
        nonlocal total
        total = total + x

    def terms():
        yield bias
        yield from (affine(accum), n)

    for term in terms():
        add(term)
    match SETTINGS.mode:
        case Mode.GATED:
            return total.tanh()
    return total


FUNCTIONS = [operators, assignments, branches, loops, comprehensions, helpers, libraries, objects, rarer_syntax]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_the_result_is_eagers(fn, ab, device):
    check(fn, *ab, randn(N, device=device, dtype=torch.float32), 3)


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_the_graph_is_the_same_without_source(fn):
    if fn is branches:  # pytest rewrites its assertion, so it has no source to trust already
        fn = from_own_source(fn)
    assert parsed(without_source(fn), torch.ones(N), 3).graph == parsed(fn, torch.ones(N), 3).graph


def from_own_source(fn):
    import inspect

    import evtc

    return evtc.epilogue(f"N = {N}\n{inspect.getsource(fn)}").function


def test_nodes_know_their_line_and_variable():
    def fn(accum):
        größe = 2 * accum.exp()
        return größe

    graph = parsed(fn).graph
    product, exp = graph.origins[graph.outputs[0]], graph.origins[next(n for n in graph.nodes() if n.op == "exp")]
    assert (product.file, product.line, product.function) == (__file__, fn.__code__.co_firstlineno + 1, "fn")
    assert (product.variable, product.text[product.start : product.end]) == ("größe", "2 * accum.exp()")
    assert (exp.variable, exp.text[exp.start : exp.end]) == ("", "accum.exp()")
