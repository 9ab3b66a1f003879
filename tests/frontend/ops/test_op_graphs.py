"""Each op's graph, run node by node, against eager: values, dtypes, gradients and errors."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from evtc.errors import EpilogueError
from evtc.frontend import ops
from evtc.frontend.tracer import Tracer
from evtc.ir.text import from_text, to_text
from evtc.passes.simplify import simplify
from tests import op_cases
from tests.graphs import evaluate, graph_of
from tests.op_cases import KINKS, ORDINARY, SPECIAL, grid, plain


def run(fn, **inputs):
    graph = graph_of(fn, **inputs)
    assert from_text(to_text(graph)) == graph
    return evaluate(simplify(graph).outputs, inputs)


def agrees(fn, **inputs):
    (got,) = run(fn, **inputs)
    want = fn(*(x.clone() if torch.is_tensor(x) else x for x in inputs.values()))
    assert_close(got, want, equal_nan=True, **({"rtol": 1e-11, "atol": 1e-13} if want.dtype == torch.float64 else {}))


def gradients_agree(fn, **inputs):
    leaves = [x.requires_grad_() for x in inputs.values() if torch.is_tensor(x) and x.is_floating_point()]
    want = fn(*inputs.values())
    if not want.requires_grad:
        return
    weights = torch.rand_like(want) + 0.5
    (got,) = run(fn, **inputs)
    got = got if got.requires_grad else got + 0 * leaves[0]
    ours, eagers = (torch.autograd.grad(y, leaves, weights, materialize_grads=True) for y in (got, want))
    for our, eager in zip(ours, eagers, strict=True):
        assert_close(our, eager, equal_nan=True)


@pytest.mark.parametrize("case", op_cases.POINTWISE + op_cases.DOUBLE)
def test_pointwise_values(case):
    values = [*KINKS, *ORDINARY, *SPECIAL, -0.0, 800.0, -800.0]
    x, y = grid(values, values)
    agrees(plain(case), x=x, y=y, s=0.75)


NO_EAGER_GRADIENT = ("x // y", "7 // x", "7 % x", "x.heaviside(y)")


@pytest.mark.parametrize("case", [case for case in op_cases.POINTWISE if case not in NO_EAGER_GRADIENT])
def test_pointwise_gradients(case):
    values = [*KINKS, *ORDINARY, 800.0, -800.0]
    x, y = grid(values, values)
    gradients_agree(plain(case), x=x, y=y, s=0.75)


@pytest.mark.parametrize("case", ["x.logaddexp(y)", "x.logaddexp2(y)", "x.xlogy(y)", "torch.special.entr(x)"])
def test_gradients_at_infinities(case):
    x, y = grid(KINKS + SPECIAL, KINKS + SPECIAL)
    gradients_agree(plain(case), x=x, y=y, s=0.75)


@pytest.mark.parametrize("case", op_cases.INTEGER)
def test_integers(case):
    x, y = grid([-70000, -128, -7, -1, 0, 1, 6, 255], [-128, -9, -1, 1, 2, 39, 127], torch.int32)
    agrees(plain(case), x=x, y=y.char(), s=0.75)


@pytest.mark.parametrize("case", op_cases.STRUCTURAL + op_cases.PRODUCTS)
def test_structure(case):
    fn, inputs = plain(case, "x, y, s, w, t"), op_cases.structural_inputs()
    agrees(fn, **inputs)
    gradients_agree(fn, **inputs)


@pytest.mark.parametrize("case", op_cases.STRUCTURAL)
def test_structure_with_special_values(case):
    inputs = op_cases.structural_inputs()
    x = inputs["x"]
    x[0, 4], x[1, 2], x[2, 7], x[3], x[4], x[5] = math.inf, -math.inf, math.nan, -math.inf, 0, -(2.0**100)
    if "cross_entropy" in case or "group_norm" in case:
        x[5] = 0  # beside 2**100, a one-pass logsumexp loses log(12), and eager's group_norm its bias
    if "with_logits" not in case:  # eager's formula gives NaN for an infinite logit
        agrees(plain(case, "x, y, s, w, t"), **inputs)


def test_every_op_has_a_case(monkeypatch):
    called, depth, call = set(), [], ops.Op.__call__

    def recording(op, *args, **kwargs):
        called.update([] if depth else [op.function])
        depth.append(op)
        try:
            return call(op, *args, **kwargs)
        finally:
            depth.pop()

    monkeypatch.setattr(ops.Op, "__call__", recording)
    inputs = op_cases.structural_inputs()
    for case in op_cases.POINTWISE + op_cases.STRUCTURAL + op_cases.DOUBLE + op_cases.RANDOM + op_cases.PRODUCTS:
        graph_of(plain(case, "x, y, s, w, t"), **inputs)
    for case in op_cases.INTEGER:
        graph_of(plain(case), x=inputs["t"], y=inputs["t"], s=0.75)
    table = {**ops.SPELLINGS, **ops.PROPERTIES}
    missing = [name for name, op in table.items() if type(op) is ops.Op and op.function not in called]
    assert not missing


NUMBER_FUNCTIONS = [name for name in ops.SPELLINGS if name.startswith("math.")]


@pytest.mark.parametrize("name", NUMBER_FUNCTIONS)
def test_math_keeps_a_number_a_parameter(name):
    function, tracer = getattr(math, name[5:]), Tracer()
    value = 1.5 if name == "math.acosh" else 0.5
    others = [3.0] if name[5:] in ("pow", "atan2", "fmod", "copysign", "hypot") else []
    result = ops.lookup(function)(tracer, tracer.number("s", value), *others)
    assert result.value == function(value, *others) and result.node.op == "host" and not tracer.assumed


def test_a_number_that_is_needed_statically_is_assumed():
    tracer = Tracer()
    x = tracer.input("x", (4, 6), torch.float32)
    dim, pieces, scale, limit = (tracer.number(*pair) for pair in [("d", 1), ("n", 2), ("s", 3), ("l", 0.5)])
    x.chunk(pieces, dim)[0] * scale / x.shape[0]
    assert tracer.assumed == {"n": 2, "d": 1}
    assert limit * 4 > 1 and tracer.assumed["l"] == 0.5


def test_sizes_stay_out_of_the_graph():
    def fn(x):
        return x[:, : x.shape[1] // 2].reshape(x.shape[0], -1, 2).mean(0) + torch.arange(x.shape[0]).sum()

    assert graph_of(fn, x=torch.empty(5, 8)) == graph_of(fn, x=torch.empty(77, 32))


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize(
    "fn", [operator.add, operator.sub, operator.truediv, operator.lt, operator.and_, lambda a, b: a.where(a > 0, b)]
)
def test_promotion_is_eagers(fn):
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in [(2,), ()]]
    for a, b in itertools.product(tensors, [*tensors, True, 2, 0.5]):
        try:
            want = fn(a, b).dtype
        except (RuntimeError, NotImplementedError):
            with pytest.raises(EpilogueError):
                graph_of(fn, a=a, b=b)
        else:
            assert graph_of(fn, a=a, b=b).outputs[0].dtype == want, (a, b)


@pytest.mark.parametrize("bounds", [*itertools.product([None, -9, -2, 0, 3, 9], [None, -9, -1, 0, 4, 9], [None, 2, 7])])
def test_slices_follow_python(bounds):
    agrees(lambda x: x[..., slice(*bounds)], x=torch.randn(2, 5))


@pytest.mark.parametrize(
    "case",
    op_cases.cases("""
        x + x.T; x.view(5, -1); x.view(-1, -1); x.sum(2); x.sum((0, -2)); x[7]; x[0, 0, 0]; x[:, ::-1]; x.expand(3, 12)
        x.narrow(1, 10, 3); x.split([5, 5], 1); x.chunk(0); torch.cat([x, x.T]); torch.stack([x, w]); x.permute(0)
        x & x; -(x > 0); 1 - (x > 0); t ** -1; t.mean(); F.gelu(t); t.softmax(0); torch.where(x, x, x); x.clamp()
        x[:0].amax(0); F.layer_norm(x, (7,)); F.rms_norm(x, (12,), x); F.cross_entropy(x, t[:3]); F.dropout(x, 1.5)
        w.clone().add_(x); t.clone().mul_(0.5); x.gather(1, t); x.sqrt(2); x.sum(axes=1); x.add("1"); F.glu(x, 0)
        x.unflatten(1, (5, 2)); x.view(7, 12.0); t + 2**70; torch.arange(3, 1); x.div(x, rounding_mode="up")
        torch.tensor([[1], [2, 3]]); x.to(torch.float8_e5m2) + x; w.expand(7, 12).clone().expand(2, 7, 12).add_(1)
    """),
)
def test_what_eager_refuses_is_refused(case):
    fn, inputs = plain(case, "x, y, s, w, t"), op_cases.structural_inputs()
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError, OverflowError)):
        fn(*inputs.values())
    with pytest.raises(EpilogueError):
        graph_of(fn, **inputs)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("x if x > 0 else y", "torch.where"),
        ("y.add_(x)", "out="),
        ("y[:, :2].zero_()", "argument 'y'"),
        ("x @ y", "K is 12 in one and 7 in the other"),
        ("x.item()", "cannot leave"),
        ("math.sqrt(x)", "torch's functions"),
        ("x[x > 0]", "torch.where"),
        ("x.sqrtt()", "Tensor.sqrt"),
        ("torch.lgamma(x)", "torch.lgamma is not supported"),
        ("torch.special.erfcx(x)", "erfcx is not supported"),
        ("x.to('cuda')", "accum.device"),
        ("x.to(torch.complex64)", "not a supported dtype"),
        ("x[:, 3::2].mul_(2)", "clone"),
        ("(x.reshape(-1).mul_(2), x + 1)[1]", "may share memory"),
        ("w[:1].expand(10**9).unbind()", "limit"),
    ],
)
def test_refusals_say_what_to_do(case, words):
    with pytest.raises(EpilogueError, match=words):
        graph_of(plain(case, "x, y, s, w, t"), **op_cases.structural_inputs())


def same_object(x):
    y = x
    y += 1
    return x * y


def view_sees_its_base(x):
    left = x.T[:3]
    x.mul_(2).relu_()
    return left


def base_sees_its_view(x):
    gate, up = x.chunk(2, -1)
    F.silu(gate, inplace=True)
    x.T[4:][1:] *= 3
    return torch.cat([x, gate * up], -1)


def copies_do_not(x):
    y, z = x.clone(), x * 1
    x.zero_()
    return y + z


def assignments(x):
    x[x < 0] = 0.25
    x[1] = x[0] * 2
    x.view(4, 3, 2)[..., 0] = 7
    return torch.add(x, 1, out=x)


def dtype_is_kept(x):
    return x.float().add_(x)


@pytest.mark.parametrize(
    "fn", [same_object, view_sees_its_base, base_sees_its_view, copies_do_not, assignments, dtype_is_kept]
)
def test_in_place_updates_are_eagers(fn):
    agrees(fn, x=torch.randn(4, 6, dtype=torch.float64))


@pytest.mark.parametrize("case", ["x.norm(dim=1)", "x.norm(3, 1)", "x.std(1)", "F.normalize(x)", "x.amax(1)"])
def test_gradients_of_a_row_of_zeros(case):
    gradients_agree(plain(case, "x"), x=torch.randn(3, 5, dtype=torch.float64) * torch.tensor([[1], [0], [1]]))


def test_cross_entropy_with_one_class_allowed():
    x = torch.tensor([[0.5, -math.inf, -math.inf], [1, 2, -math.inf]], dtype=torch.float64)
    gradients_agree(F.cross_entropy, x=x, t=torch.tensor([0, -100]))


def test_each_random_call_is_a_new_site():
    graph = graph_of(lambda x: F.dropout(x) + F.dropout(x) + torch.rand_like(x), x=torch.empty(3, 4))
    assert sorted(node.attrs for node in graph.nodes() if node.op == "random") == [(0,), (1,), (2,)]
    assert graph_of(lambda x: F.dropout(x, training=False), x=torch.empty(3, 4)).seed is None
