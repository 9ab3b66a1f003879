"""Each op that multiplies, and evtc's own calls inside a function."""

import math

import pytest
import torch
import torch.nn.functional as F

import evtc
from tests.gradients import check_against
from tests.support import assert_accurate, poisoned, randn


def function(expression, count):
    return eval(f"lambda {', '.join('abcde'[:count])}: {expression}", {"torch": torch, "F": F, "evtc": evtc})


def tensors(shapes, device="cpu", dtype=torch.float32):
    return [randn(*shape, device=device, dtype=dtype) for shape in shapes]


VECTORS_AND_BATCHES = [
    *(((7,), (7,)), ((7,), (7, 5)), ((6, 7), (7,)), ((7,), (3, 7, 5)), ((3, 6, 7), (7,)), ((6, 7), (3, 7, 5))),
    *(((3, 6, 7), (7, 5)), ((2, 1, 6, 7), (3, 7, 5)), ((1, 6, 7), (2, 3, 7, 5)), ((6, 1), (1, 5)), ((1, 7), (7, 1))),
]
EMPTY = [((0, 7), (7, 5)), ((6, 0), (0, 5)), ((6, 7), (7, 0)), ((0, 6, 7), (7, 5)), ((6, 7), (0, 7, 5)), ((0,), (0,))]
CASES = [
    *(("a @ b", *shapes) for shapes in VECTORS_AND_BATCHES + EMPTY),
    ("torch.linalg.matmul(a, b) + a.matmul(b) * torch.matmul(a, other=b)", (6, 7), (7, 5)),
    ("a.mm(b)", (6, 7), (7, 5)),
    ("a @ a", (7, 7)),
    ("a @ a.T + a @ a.T", (6, 7)),
    ("torch.mv(a, b)", (6, 7), (7,)),
    ("torch.bmm(a, b)", (3, 6, 7), (3, 7, 5)),
    ("torch.addmm(c, a, b)", (6, 7), (7, 5), (5,)),
    ("c.addmm(a, b, beta=0.5, alpha=-2)", (6, 7), (7, 5), (6, 1)),
    ("c.clone().addmm_(a, b, beta=0)", (6, 7), (7, 5), (6, 5)),
    ("torch.baddbmm(c, a, b, alpha=0.25)", (3, 6, 7), (3, 7, 5), (6, 5)),
    ("F.linear(a, b, c)", (2, 6, 7), (5, 7), (5,)),
    ("F.linear(input=a, weight=b, bias=c)", (7,), (5, 7), (5,)),
    ("F.linear(a, b)", (6, 7), (7,)),
    ("torch.einsum('bhqd,bhkd->bhqk', a, b)", (2, 3, 6, 7), (2, 3, 5, 7)),
    ("torch.einsum('bshd, hde -> ebs', [a, b])", (2, 6, 3, 7), (3, 7, 5)),
    ("torch.einsum('...ij,...jk', a, b)", (2, 1, 6, 7), (3, 7, 5)),
    ("torch.einsum('kj,jB', a, b)", (6, 7), (7, 5)),
    ("torch.einsum('...i,...i->', a, b)", (3, 7), (1, 7)),
    ("torch.einsum('i,j->ji', a, b)", (6,), (5,)),
    ("torch.einsum('ij,ij->ij', a, b)", (6, 7), (6, 1)),
    ("torch.einsum('aij,jkb->ik', a, b)", (2, 6, 1), (7, 5, 3)),
    ("torch.einsum(',ij->j', a, b)", (), (7, 5)),
    ("a @ b + c @ d", (6, 0), (0, 5), (6, 7), (7, 5)),
    ("a @ b + c @ d", (6, 0), (0, 5), (6, 0), (0, 5)),
    ("a @ b + c @ d", (3, 6, 4), (4, 5), (6, 7), (3, 7, 5)),
    ("a @ b + c @ d", (1, 4), (4, 5), (6, 7), (7, 5)),
    ("torch.cat([a, b], -1) @ c", (6, 0), (6, 7), (7, 5)),
    ("a @ torch.cat([b, c], -1)", (6, 7), (7, 0), (7, 5)),
    ("a @ torch.cat([b, c], -2)", (6, 7), (2, 3, 5), (2, 4, 5)),
    ("torch.cat([(a @ b).sin(), a @ c], -1)", (6, 7), (7, 0), (7, 5)),
    ("F.rms_norm(a @ b, (5,)) @ c", (0, 7), (7, 5), (5, 4)),
    ("a.expand(6, 7) @ b[::2].T", (7,), (10, 7)),
    ("torch.ones(6, 7, dtype=a.dtype) @ a @ torch.eye(5, dtype=a.dtype)", (7, 5)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("epilogue", ["{}", "({}).sin()"])
def test_values_and_gradients(case, epilogue):
    fn = function(epilogue.format(case[0]), len(case) - 1)
    check_against(evtc.fuse(fn), fn, *tensors(case[1:], dtype=torch.float64), floor=1e-12)


@pytest.mark.parametrize(("op", "batch"), [(torch.addmm, ()), (torch.baddbmm, (3,))])
def test_a_beta_of_zero_leaves_out_a_nan(op, batch, device):
    a, b = tensors([(*batch, 16, 8), (*batch, 8, 24)], device)
    bias = torch.full((24,), math.nan, device=device)
    plan = evtc.fuse(lambda a, b, bias, beta: op(bias, a, b, beta=beta, alpha=2))
    assert plan(a, b, bias, 0.5).isnan().all()
    check_against(plan, plan.fn, a, b, bias, 0.0)
    assert plan(a, b, bias, 2.0).isnan().all()


@pytest.mark.parametrize(
    ("expression", "a", "b"),
    [
        ("a @ b", (6, 7), (8, 5)),
        ("a @ b", (6, 7), (1, 5)),
        ("a @ b", (7,), (8,)),
        ("a @ b", (), (8, 5)),
        ("a @ b", (2, 6, 7), (3, 7, 5)),
        ("a.mm(b)", (2, 6, 7), (7, 5)),
        ("a.bmm(b)", (2, 6, 7), (1, 7, 5)),
        ("a.mv(b)", (6, 7), (7, 1)),
        ("F.linear(a, b)", (6, 7), (7, 5)),
        ("torch.einsum('ij,jk', a, b)", (6, 7), (8, 5)),
        ("evtc.gemm(a, b)", (6, 7), (8, 5)),
        ("evtc.linear(a, b)", (6, 7), (7, 5)),
    ],
)
def test_a_mismatch_is_refused_at_its_line_with_both_shapes(expression, a, b, tmp_path):
    source, scope = f"def fn(a, b):\n    a = a + 1\n    return {expression}\n", {"torch": torch, "F": F, "evtc": evtc}
    (path := tmp_path / "model.py").write_text(source)
    exec(compile(source, str(path), "exec"), scope)
    with pytest.raises(evtc.EpilogueError) as caught:
        evtc.fuse(scope["fn"])(*tensors([a, b]))
    text = str(caught.value)
    assert all(each in text for each in (str(a), str(b), "model.py:3", expression, "^")), text


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("a @ b.half()", "one dtype"),
        ("a.long() @ b.long()", "cannot be multiplied"),
        ("torch.addmm(a, a, b)", "broadcast|cannot be added"),
        ("torch.addmm(a.expand(2, 6, 7)[..., :5], a, b)", "cannot be added"),
        ("torch.einsum('ij,jk,kl', a, b, b.T)", "two at a time"),
        ("torch.einsum('ii,jk', a[:, :6], b)", "diagonal"),
        ("torch.einsum('ij,jk->iz', a, b)", "no operand has"),
        ("evtc.gemm(a, b, out=a)", "Return the result"),
        ("a.add_(1) @ b", "argument"),
    ],
)
def test_other_refusals(expression, words):
    with pytest.raises(evtc.EpilogueError, match=words):
        evtc.fuse(function(expression, 2))(*tensors([(6, 7), (7, 5)]))


def gated(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


GEMM, LINEAR, MLP, FUSED = evtc.Gemm(torch.sin), evtc.Linear(gated), evtc.MLP(gated), evtc.fuse(lambda x, w: x @ w.T)


@pytest.mark.parametrize(
    "expression",
    [
        "evtc.gemm(a, b.T, lambda y, s, *, t: y * s + t, 2, t=c[0]).cos()",
        "evtc.linear(evtc.linear(a, (b, c.T), gated), c)",
        "evtc.mlp(a, (b, c.T), c, gated, then=torch.tanh) + a",
        "GEMM(a, c) + LINEAR(a, [b, b]) * FUSED(a, b)",
        "MLP(a, (b, b), c, then=torch.sin)",
    ],
)
@pytest.mark.parametrize("has_source", [True, False])
def test_own_calls_inside_a_function(expression, has_source, tmp_path):
    source, scope = f"def fn(a, b, c):\n    return {expression}\n", dict(globals())
    if has_source:
        (tmp_path / "model.py").write_text(source)
    exec(compile(source, str(tmp_path / "model.py"), "exec"), scope)
    inputs = tensors([(6, 8), (12, 8), (8, 12)], dtype=torch.float64)
    check_against(evtc.fuse(scope["fn"]), scope["fn"], *inputs, floor=1e-12)


def test_own_modules_inside_a_function():
    first, second = evtc.nn.FusedLinear(8, 24, activation=gated), evtc.fuse(torch.nn.Linear(12, 8))
    plan, x = evtc.fuse(lambda x: x + second(first(x))), torch.randn(6, 8)
    results = [
        (y := fn(x), torch.autograd.grad(y.square().sum(), [*first.parameters(), *second.parameters()]))
        for fn in (plan, plan.fn)
    ]
    torch.testing.assert_close(*results)
    assert len(plan.compile(x).steps) == 2


def test_products_in_an_epilogue(device):
    def adapter(y, x, a, b):
        return F.silu(y + (x @ a.T) @ b.T)

    x, w, a, b = (each / 4 for each in tensors([(37, 72), (40, 72), (8, 72), (40, 8)], device, torch.bfloat16))
    plan = evtc.Linear(adapter)
    check_against(lambda x, w, *rest: plan(x, w, x, *rest), lambda x, w, *rest: adapter(x @ w.T, x, *rest), x, w, a, b)
    assert len(plan.compile(x, w, x, a, b).steps) == 2


@pytest.mark.parametrize(
    "fn", [lambda y, c, w: y + c @ w, lambda y, c, w: (y + c).sin() @ w + c, lambda y, c, w: y.sin() @ w + c.flip(0)]
)
@pytest.mark.parametrize("in_place", [False, True])
def test_out_with_products_in_the_epilogue(fn, in_place, device):
    a, b, c, w = tensors([(150, 8), (8, 24), (150, 24), (24, 24)], device)
    want, baseline = fn((a.double() @ b.double()), c.double(), w.double()), fn(a @ b, c, w)
    out = c if in_place else torch.full((24, 150), math.nan, device=device).T
    with poisoned():
        assert evtc.gemm(a, b, fn, c, w, out=out) is out
    assert_accurate(out, want, baseline)


@pytest.mark.parametrize("expression", ["a @ b, a", "a @ b, a.T, b", "(a + 1) @ b, a", "(y := a @ b), y, y[1:], y @ b"])
def test_results_are_new_tensors(expression, device):
    fn, inputs = function(f"({expression})", 2), tensors([(16, 8), (8, 8)], device)
    check_against(evtc.fuse(fn), fn, *inputs)
    results = evtc.fuse(fn)(*inputs)
    assert len({x.untyped_storage().data_ptr() for x in (*inputs, *results)}) == len(inputs) + len(results)
    assert all(y.is_contiguous() for y in results)


def test_siblings_take_only_the_gradients_that_eager_gives():
    plan = evtc.fuse(lambda x, p, q, r: ((x @ p).sin(), (x @ q).sin(), (x @ r).sin()))
    x, p, q, r = tensors([(6, 8), (8, 4), (8, 4), (8, 4)])
    results = plan(x, p.requires_grad_(), q.requires_grad_(), r)
    assert [y.requires_grad for y in results] == [True, True, False]
    results[0].sum().backward()
    assert p.grad is not None and q.grad is None


@pytest.mark.odd
@pytest.mark.parametrize("config", ["hopper", "portable"])
@pytest.mark.parametrize("layouts", ["rc rc rc", "rr cc rc", "rc odd rr"])
def test_a_sum_of_products_in_one_kernel(config, layouts, device):
    if device == "cuda" and config == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")

    def matrix(rows, cols, order):
        """NaN lies around it, and an odd one is off every alignment."""
        if order == "c":
            return matrix(cols, rows, "r").T
        start = int(order != "r")
        room = torch.full((rows + 1, cols // 8 * 8 + 8 + start), math.nan, device=device, dtype=torch.bfloat16)
        return room[:rows, start : start + cols].copy_(randn(rows, cols, device=device))

    def total(a, b):
        return a[0] @ b[0] + a[1] @ b[1] + a[2] @ b[2]

    plan = evtc.fuse(total, config=config)
    # The last has more tiles than a GPU has multiprocessors, so that a thread block starts its products again.
    for m, n, depths in [(150, 136, (72, 4, 16)), (150, 136, (4, 200, 72)), (2300, 2056, (16, 72, 4))]:
        a = [matrix(m, k, each[0]) for k, each in zip(depths, layouts.split(), strict=True)]
        b = [matrix(k, n, each[1]) for k, each in zip(depths, layouts.split(), strict=True)]
        with poisoned():
            got = plan(a, b)
        assert_accurate(got, total([x.double() for x in a], [x.double() for x in b]))  # one rounding
        if device == "cpu":
            assert len(plan.compile(a, b).steps) == 1
            break
