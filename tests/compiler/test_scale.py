"""Work grows no faster than the function: in parsing, the text form, the passes, the interpreter and C++ generation."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import evtc
from evtc.backends import interpreter
from evtc.backends.cuda.analysis import body
from evtc.backends.cuda.nodes import Chooser
from evtc.backends.cuda.record import Record
from evtc.ir.stage import Access, Buffer
from evtc.ir.text import from_text, to_text
from tests.frontend.common import generated
from tests.support import calls_made, operands


def nodes_run(fn, *args):
    """Check a forward and a backward against eager, and count the nodes of all their kernels."""
    a, b = operands(3, 4, 8, "cpu", torch.float64)
    a.requires_grad_()

    def with_gradient(outputs):
        return outputs, torch.autograd.grad(outputs, a, list(map(torch.ones_like, outputs)))

    with mock.patch.object(interpreter, "run", wraps=interpreter.run) as run:
        assert_close(with_gradient(evtc.Gemm(fn)(a, b, *args)), with_gradient(fn(a @ b, *args)))
    stages = [stage for call in run.call_args_list for stage in call.args[0].stages]
    return sum(1 for stage in stages for segment in stage.segments for _ in body(segment))


def chain_of_diamonds(x, ops):
    for _ in range(ops // 5):
        x = -(x.cos() * 0.001 + x).neg()
    return [x]


def through_every_stage(ops):
    assert ops / 2 < nodes_run(chain_of_diamonds, ops) < 4 * ops
    graph = evtc.trace(chain_of_diamonds, {"x": torch.empty(3, 4), "ops": ops}).graph
    assert from_text(to_text(graph)) == graph
    (source,) = generated(chain_of_diamonds, *operands(3, 4, 8, "meta"), ops)
    assert source.count("cosine(") == ops // 5


def test_ten_thousand_ops():
    through_every_stage(10_000)


def test_every_stage_does_linear_work():
    """Quadratic work would give a ratio near 25."""
    through_every_stage(50)  # what is done only once
    assert calls_made(through_every_stage, 1000) < 5.5 * calls_made(through_every_stage, 200)


def every_link_returned(x, n):
    return [x := x.sin() for _ in range(n)]


def broom(x, n):
    for _ in range(n):
        x = x.sin()
    return [x + i for i in range(n)]


def links_joined(x, n):
    return [torch.cat(every_link_returned(x, n))]


def chain_after_a_cat(x, n):
    x = torch.cat([x + i for i in range(n)])
    for _ in range(n):
        x = x.sin()
    return [x]


def reductions(x, n):
    for _ in range(n // 10):
        x = (x + x.roll(1, -1)).softmax(-1)
    return [x]


@pytest.mark.parametrize("fn", [every_link_returned, broom, links_joined, chain_after_a_cat, reductions])
def test_shapes_of_graph(fn):
    """Quadratic work would give a ratio near 9."""
    assert nodes_run(fn, 300) < 4 * nodes_run(fn, 100)


def test_long_chains_of_branches():
    branches = "".join(f"    {'el' * bool(i)}if k == {i}: return x + {i}\n" for i in range(600))
    a, b = operands(3, 4, 8, "cpu", torch.float32)
    assert_close(evtc.gemm(a, b, f"def fn(x, k):\n{branches}", 599), a @ b + 599)


def added(x, others):
    return sum(others, x)


def test_far_more_tensors_than_a_kernel_holds_are_refused_before_its_visitors_are_chosen(monkeypatch):
    monkeypatch.delattr(Chooser, "choose")  # its time is not linear
    a, b = operands(256, 256, 64, "meta")
    for fn, argument in (
        (added, [a.new_empty(256) for _ in range(1200)]),
        (lambda x, n: [x + i for i in range(n)], 1200),
    ):
        with pytest.raises(evtc.EpilogueError, match="too many values for one kernel"):
            generated(fn, a, b, argument)


def test_a_tensor_map_past_a_records_end_is_refused():
    buffer, record = Buffer("x", torch.float16, (64, 64), (64, 1)), Record()
    for _ in range(600):
        record.tensor_map(Access(buffer, 0, buffer.strides), (), buffer.shape, 64, (32, 16))
    with pytest.raises(evtc.EpilogueError, match="too many values for one kernel"):
        record.place_maps()
