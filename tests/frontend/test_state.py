"""Python state of any kind is read again on each call, or the function is refused. It is never read just once."""

import collections
import enum
import functools
import math
import operator
import sys
import typing

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from torch.testing import assert_close

import evtc
from tests.frontend.common import N, parsed, with_source, without_source
from tests.support import operands

THIS = sys.modules[__name__]
GAIN = 1


class Schedule(nn.Module):
    def __float__(self):
        return GAIN / 4

    def __int__(self):
        return GAIN

    def __index__(self):
        return GAIN

    def __bool__(self):
        return GAIN > 1

    def __lt__(self, other):
        return GAIN > 1

    def __radd__(self, other):
        return other + GAIN

    def __str__(self):
        return "none" if GAIN > 1 else "tanh"

    __repr__ = __str__


class Rate(float):
    def __float__(self):
        return GAIN / 4


class Tagged(float):
    tag = property(lambda self: GAIN)


class Name(str):
    tag = property(lambda self: GAIN)


class Mode(str, enum.Enum):
    FAST = "fast"
    gain = property(lambda self: GAIN)

    def apply(self, x):
        return x * GAIN


class Pair(typing.NamedTuple):
    low: float
    high: float

    def scaled(self, x):
        return x * GAIN + self.low

    def __mul__(self, x):
        return x * GAIN * self.high


class Indexed(collections.namedtuple("Indexed", "low high")):
    def __getitem__(self, index):
        return GAIN


class Defaulted(collections.namedtuple("Defaulted", "low")):
    def __new__(cls):
        return super().__new__(cls, GAIN)


class Key:
    gain = property(lambda self: GAIN)


class Scaling(dict):
    def get(self, key, default=None):
        return self[key] * GAIN


class Members:
    def __iter__(self):
        return iter(["a"])

    def __contains__(self, item):
        return GAIN > 1


class Doubled(nn.Parameter):
    gain = property(lambda self: GAIN)

    def abs(self):
        return self * GAIN


class Product(nn.Parameter):
    def __rmul__(self, other):
        return other * GAIN


class Equal:
    def __call__(self):
        pass

    def __eq__(self, other):
        return GAIN > 1

    __hash__ = object.__hash__


class HasGain(type):
    def __instancecheck__(cls, instance):
        return GAIN > 1


Special = HasGain("Special", (), {})
Table = enum.Enum("Table", {"GAINS": [1]})


def updated(thing, change):
    """An argument that `change(thing, gain)` brings up to date before each call."""
    return lambda device: (thing, functools.partial(change, thing))


def fixed(thing):
    return updated(thing, lambda *_: None)


def tensor(kind=torch.Tensor, name=None):
    def make(device):
        p = torch.randn(N, device=device)
        p = p if kind is torch.Tensor else kind(p, requires_grad=False)
        return p, lambda gain: name and gain > 1 and setattr(p, name, float(gain))

    return make


def holding(make):
    return updated(make({"s": 1}), lambda mapping, gain: mapping.update(s=gain))


def late(make):
    return updated(make({}), lambda mapping, gain: mapping.update(s=gain) if gain > 1 else mapping.clear())


READ = {
    "__float__": (lambda z, s: z * float(s), fixed(Schedule())),
    "__int__": (lambda z, s: z * int(s), fixed(Schedule())),
    "a float's own __float__": (lambda z, s: z * float(s), fixed(Rate(3))),
    "a float's attribute": (lambda z, s: z * s * getattr(s, "tag", 7), fixed(Tagged(3))),
    "a string's attribute": (lambda z, s: z * s.tag * len(s.upper()) * (s == "ab"), fixed(Name("ab"))),
    "a tensor's attribute": (lambda z, p: z * getattr(p, "scale", 1.0), tensor(name="scale")),
    "hasattr": (lambda z, p: z * p.scale if hasattr(p, "scale") else z, tensor(nn.Parameter, "scale")),
    "a private attribute": (lambda z, p: z * getattr(p, "_scale", 1.0), tensor(name="_scale")),
    "a parameter's property": (lambda z, p: z * p.gain * isinstance(p, Doubled), tensor(Doubled)),
    "ChainMap.get": (lambda z, c: z * c.get("s"), holding(collections.ChainMap)),
    "ChainMap.get's default": (lambda z, c: z * c.get("s", 1), late(collections.ChainMap)),
    "UserDict.get": (lambda z, c: z * c.get("s", 1), late(collections.UserDict)),
    "dict of a mapping": (lambda z, c: z * dict(c)["s"], holding(collections.ChainMap)),
    "a dict's own get": (lambda z, c: z * c.get("s"), fixed(Scaling(s=2))),
    "a dict's keys": (lambda z, c: z * sum(key.gain for key in c), fixed({Key(): 0})),
    "__contains__": (lambda z, c: z if "a" in c else -z, fixed(Members())),
    "an enum's property": (lambda z, m: z * m.gain * (m == "fast") * (m is Mode.FAST), fixed(Mode.FAST)),
    "an enum's method": (lambda z, m: Mode(m).apply(z), fixed("fast")),
    "an enum's value": (
        lambda z, m: z * m.value[0],
        updated(Table.GAINS, lambda m, gain: operator.setitem(m.value, 0, gain)),
    ),
    "a named tuple's method": (lambda z, p: p._replace(low=3).scaled(z), fixed(Pair(1.0, 2.0))),
    "a named tuple's operator": (lambda z, low: Pair(low, 2.0) * z, fixed(1.0)),
    "a named tuple's __getitem__": (lambda z, p: z * p[0], fixed(Indexed(1, 2))),
    "any": (lambda z, s: z if any([s]) else -z, fixed(Schedule())),
    "filter": (lambda z, s: z * len(list(filter(None, [s]))), fixed(Schedule())),
    "__instancecheck__": (lambda z, s: z if isinstance(s, Special) else -z, fixed(Key())),
    "__instancecheck__ of a tensor": (lambda z, p: z if isinstance(p, Special) else -z, tensor()),
}
REFUSED = {
    "math": (lambda z, s: z * math.exp(s), fixed(Schedule())),
    "sum": (lambda z, s: z * sum([s]), fixed(Schedule())),
    "prod": (lambda z, s: z * math.fsum(x for x in [s]), fixed(Schedule())),
    "range": (lambda z, s: z * len(range(s)), fixed(Schedule())),
    "an index": (lambda z, s: z * [1, 2, 3, 4, 5, 6, 7][s], fixed(Schedule())),
    "pop": (lambda z, s: z * [1, 2, 3, 4, 5, 6, 7].pop(s), fixed(Schedule())),
    "a size": (lambda z, s: z.view((s, -1)), fixed(Schedule())),
    "str": (lambda z, s: z * len(str([s])), fixed(Schedule())),
    "%": (lambda z, s: z * len("%s" % (s,)), fixed(Schedule())),  # noqa: UP031
    "format": (lambda z, s: z * len("{s}".format(s=s)), fixed(Schedule())),  # noqa: UP032
    "sorted": (lambda z, s: z if sorted([1, s])[0] is s else -z, fixed(Schedule())),
    "min": (lambda z, s: z if min(1, s) is s else -z, fixed(Schedule())),
    "__eq__": (lambda z, s: z if s == 1 else -z, fixed(Equal())),
    "a named tuple's __new__": (lambda z, s: z * Defaulted().low, fixed(0)),
    "a parameter's operator": (lambda z, p: z * p, tensor(Product)),
    "a tensor in a set": (lambda z, s: z if z in s else -z, fixed({1})),
    "__instancecheck__ of a result": (lambda z, s: z if isinstance(z, Special) else -z, fixed(0)),
}
# A function with no source cannot follow these.
ONLY_WITH_SOURCE = {
    "a parameter's method": (lambda z, p: z * p.abs(), tensor(Doubled)),
    "an attribute named as a symbol's": (
        lambda z, p: z * p.sizes[0],
        updated(torch.ones(()), lambda p, gain: setattr(p, "sizes", [gain])),
    ),
    "__class__": (lambda z, s: z * GAIN * len(s.__class__.__name__), fixed(Key())),
    "is True": (lambda z, s: z if (s < GAIN) is True else -z, fixed(1)),
}


def follow(fn, make, device, monkeypatch, call=evtc.gemm):
    (a, b), (argument, change) = operands(5, N, 8, device, torch.float32), make(device)
    results = []
    for gain in (1, 6):
        monkeypatch.setattr(THIS, "GAIN", gain)
        change(gain)
        results.append(fn(a @ b, argument))
        assert_close(call(a, b, fn, argument), results[-1], rtol=1e-4, atol=1e-4)
    assert not torch.equal(*results)


@pytest.mark.parametrize("name", READ)
def test_it_is_read_on_each_call(name, either, monkeypatch):
    fn, make = READ[name]
    follow(either(fn), make, "cpu", monkeypatch)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["__float__", "a tensor's attribute", "ChainMap.get"])
def test_a_kernel_gets_what_is_read(name, monkeypatch):
    follow(*READ[name], "cuda", monkeypatch)


@pytest.mark.parametrize("name", READ)
def test_it_is_read_on_each_call_under_torch_compile(name, monkeypatch):
    torch._dynamo.reset()
    is_whole = name != "a dict's own get"  # torch 2.16's Dynamo does not give that method, so the graph breaks
    if torch.__version__ < "2.13":  # nor does an older one trace float(), int() or bool() of an object
        is_whole &= name not in ("__float__", "__int__", "any", "filter") and not name.startswith("a float's")
    call = torch.compile(lambda *args: evtc.gemm(*args), backend="eager", fullgraph=is_whole)
    follow(*READ[name], "cpu", monkeypatch, call)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_again_is_refused(name, either):
    fn, make = REFUSED[name]
    argument = make("cpu")[0]
    fn(torch.ones(2, N), argument)  # it is sound Python
    with pytest.raises(evtc.EpilogueError):
        parsed(either(fn), argument)


@pytest.mark.parametrize("name", ONLY_WITH_SOURCE)
def test_what_bytecode_would_miss_is_refused(name, monkeypatch):
    fn, make = ONLY_WITH_SOURCE[name]
    follow(fn, make, "cpu", monkeypatch)
    with pytest.raises(evtc.EpilogueError, match="run as bytecode"):
        follow(without_source(fn), make, "cpu", monkeypatch)


def test_a_pattern_is_not_matched_with_a_dict_from_outside():
    def fn(z, options):
        match options:
            case {"negate": True}:
                return -z
        return z

    with pytest.raises(evtc.EpilogueError, match="pattern"):
        parsed(fn, {"negate": True})


def test_a_tensors_attribute_cannot_be_set(either):
    def fn(z, p):
        p.seen = True
        return z

    with pytest.raises(evtc.EpilogueError, match="cannot change an attribute"):
        parsed(either(fn), torch.ones(N))


def test_one_list_under_two_names_is_not_taken_for_two(either):
    terms = [1.0]
    with pytest.raises(evtc.EpilogueError, match="one list"):
        parsed(either(lambda z, u, v: z if u is v else -z), terms, terms)


CLASSES = [
    *(torch.BoolTensor, torch.cuda.BoolTensor, torch.FloatTensor, torch.cuda.FloatTensor, (int, torch.LongTensor)),
    *(nn.Parameter, nn.Buffer, torch.autograd.Variable, torch.Size, float, np.floating, int | None, typing.Sequence),
]


def test_isinstance_is_eagers(either, device):
    fn = either(lambda z, x, kind: z * (1 + isinstance(x, kind) + 2 * isinstance(z > 0, kind)))
    a, mask = torch.eye(2, device=device), torch.ones(2, dtype=torch.bool, device=device)
    for x in (mask, mask.long(), torch.tensor(1.0), nn.Buffer(mask), nn.Parameter(a), np.float32(1), a.shape, None):
        for kind in CLASSES:
            with torch.no_grad():
                assert_close(evtc.gemm(a, a, fn, x, kind), fn(a, x, kind), msg=f"{x!r}, {kind}")


def test_a_legacy_tensor_type_under_torch_compile():
    def fn(z, mask):
        return z.masked_fill(mask, 0) if isinstance(mask, torch.BoolTensor) else z + mask

    call = torch.compile(lambda a, mask: evtc.gemm(a, a, fn, mask), backend="eager", fullgraph=True)
    for mask in (torch.tensor([True, False]), torch.tensor([1.0, 0.0])):
        assert_close(call(torch.eye(2), mask), fn(torch.eye(2), mask))


def test_a_cached_function_gives_what_its_cache_holds(ab, either):
    @functools.cache
    def noise(width, device):
        return torch.randn(width, device=device)

    fn = either(lambda z: z + noise(z.shape[-1], device=z.device))
    for _ in range(2):
        noise.cache_clear()
        assert_close(evtc.gemm(*ab, fn), fn(ab[0] @ ab[1]), rtol=1e-4, atol=1e-4)


def test_a_global_hook_is_noticed_on_a_module_that_the_function_makes(ab):
    def fn(z):
        return nn.ReLU()(z)

    evtc.gemm(*ab, fn)
    with nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.raises(evtc.EpilogueError):
        evtc.gemm(*ab, fn)


def test_an_endless_iterable_is_refused():
    endless = type("Endless", (), {"__iter__": lambda self: iter(int, 1)})()
    with pytest.raises(evtc.EpilogueError, match="limit of 50,000"):
        parsed(lambda z, terms: z + sum(terms), endless)


def masked(z, keep):
    rows, cols = evtc.rows(z), evtc.cols(z)
    return z.masked_fill(~keep(rows, rows, rows, cols), 0)


def window(width):
    causal, near, first = (lambda b, h, q, k: q >= k), (lambda b, h, q, k: q - k < width), (lambda b, h, q, k: k == 0)
    return or_masks(and_masks(causal, near, noop_mask), first)


@pytest.mark.parametrize("reading", [with_source, without_source, torch.compile])
def test_flex_attentions_masks(reading, ab):
    fn, call = masked if reading is torch.compile else reading(masked), evtc.gemm
    if reading is torch.compile:
        call = torch.compile(lambda *args: evtc.gemm(*args), backend="eager", fullgraph=True)
    for width in (3, 5):
        assert_close(call(*ab, fn, window(width)), fn(ab[0] @ ab[1], window(width)), rtol=1e-4, atol=1e-4)


def test_masks_that_are_joined_again_share_a_parse():
    assert parsed(masked, window(3)).binding.read(masked, (window(5),), {}) == ((), {"width": 5})


def test_masks_that_are_joined_inside_the_function(ab, either):
    fn = either(lambda z: masked(z, window(4)))
    assert_close(evtc.gemm(*ab, fn), fn(ab[0] @ ab[1]), rtol=1e-4, atol=1e-4)


def test_an_error_in_a_joined_mask_is_at_the_users_line():
    with pytest.raises(evtc.EpilogueError, match=r"^Tensor\.cumsum") as caught:
        parsed(masked, and_masks(lambda b, h, q, k: q.cumsum(0) > k))
    assert caught.value.origin.function == "<lambda>"
