import math

import pytest
import torch
from torch.testing import assert_close

from evtc.ir.primitives import PRIMITIVES
from evtc.passes.simplify import simplify
from tests.graphs import evaluate, graph_of
from tests.op_cases import plain
from tests.support import calls_made

X = torch.tensor([[0.0, -0.0, math.inf, -math.inf], [math.nan, 2.0, -3.0, 1e-40]])


def simplified(case, s=0.5):
    return simplify(graph_of(plain(case, "x, s"), x=X, s=s))


@pytest.mark.parametrize(
    ("case", "same"),
    [
        ("x ** 0.5", "x.sqrt()"),
        ("torch.pow(x, 0.5)", "torch.sqrt(x)"),
        ("x ** (torch.tensor(1.0) / 2)", "x.sqrt()"),
        ("x ** 2", "x * x"),
        ("1 / x.sqrt()", "x.rsqrt()"),
        ("x.sqrt().reciprocal()", "x ** -0.5"),
        ("x / 4", "0.25 * x"),
        ("1 * x - 0", "x"),
        ("-(x * -1)", "x"),
        ("x * torch.tensor(4.0).sqrt()", "x * 2"),
        ("x.T.T.view(8).view(x.shape)", "x"),
        ("x.half().float().half()", "x.half()"),
        ("x.where(torch.tensor(True), 3)", "x"),
    ],
)
def test_equivalent_spellings_give_one_graph(case, same):
    assert simplified(case) == simplified(same)


@pytest.mark.parametrize("s", [0.0, -0.0, 3.0, math.inf, math.nan])
@pytest.mark.parametrize(
    "case",
    [
        *("x + 0", "0 - x", "x + -0.0", "x - -0.0", "x * 0", "x - x", "x / x", "x / 0", "x / -0.0", "x / 1e-40"),
        *("x / s", "s / x.sqrt()", "x ** 2", "x ** -1", "x ** 0", "x * -torch.tensor(s)", "x / (torch.tensor(s) * 2)"),
    ],
)
def test_special_values_are_kept(case, s):
    (got,), want = evaluate(simplified(case, s).outputs, {"x": X, "s": s}), plain(case, "x, s")(X, s)
    assert_close(got, want, equal_nan=True)
    assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())


def test_work_on_numbers_stays_on_the_host():
    graph = simplified("x / (1 - torch.tensor(s) * s + math.e)")
    assert [node.op for node in graph.nodes() if node.op in PRIMITIVES] == ["mul"]


def test_a_choice_keeps_the_shape_of_what_it_drops():
    (got,) = evaluate(simplified("torch.where(torch.tensor(True), x[0], x)").outputs, {"x": X})
    assert got.shape == X.shape


def test_a_cast_rounds_a_constant():
    (got,) = evaluate(simplified("torch.tensor(0.1).bfloat16().float()").outputs, {})
    assert got.item() == 0.10009765625


def test_detach_and_integer_division_by_zero_are_left_alone():
    assert "detach" in {node.op for node in simplified("x.detach() * 1").nodes()}
    assert "divisor" in {node.op for node in simplified("1 // torch.tensor(0)").nodes()}


def test_stacked_diamonds_take_linear_work():
    def diamonds(x, n):
        for _ in range(n):
            x = x * 1 + x / 2
        return x

    small, large = (graph_of(lambda x, n=n: diamonds(x, n), x=X) for n in (300, 1500))
    assert sum(node.op in PRIMITIVES for node in simplify(large).nodes()) == 3000
    assert calls_made(simplify, large) < 5.5 * calls_made(simplify, small)
