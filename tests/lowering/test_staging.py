"""How many stages a graph takes, and what they leave in memory."""

import math

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc import epilogues
from evtc.backends import interpreter
from evtc.ir import build
from evtc.ir.graph import Graph
from evtc.ir.stage import MAX_AXIS, Buffer
from evtc.lowering.lower import lower
from tests.lowering.common import blank, layout, lowered, temporary_bytes
from tests.lowering.test_reductions import gate_backward, quantised
from tests.support import exact, operands, poisoned, randn

M, N, K = 512, 1024, 8
ROW_TILES, COLUMN_TILES = M // 128, N // 128


def loss(accum, target):
    return F.cross_entropy(accum.float(), target, reduction="none")


def after_a_cast(accum):
    return accum.to(torch.float16).float().softmax(-1)


@pytest.mark.parametrize(
    ("fn", "arguments", "stages", "stored"),
    [
        pytest.param(lambda x: x.norm(dim=-1), [], 2, 4 * M * COLUMN_TILES, id="row norm"),
        pytest.param(lambda x: (x, x.sum(0), x.sum(1)), [], 2, 4 * (N * ROW_TILES + M * COLUMN_TILES), id="sums"),
        pytest.param(loss, [blank(M, dtype=torch.int64)], 2, 3 * 4 * M * COLUMN_TILES, id="cross entropy"),
        pytest.param(lambda x: x[:, :256].softmax(-1), [], 1, 0, id="narrow softmax"),
        pytest.param(lambda x: x.softmax(-1), [], 2, 2 * M * N, id="softmax"),
        pytest.param(lambda x: x.float().softmax(-1), [], 2, 4 * M * N, id="softmax to float32"),
        pytest.param(after_a_cast, [], 2, 2 * M * N, id="softmax of a rounded value"),
        pytest.param(lambda x: F.layer_norm(epilogues.swiglu(x), (N // 2,)), [], 2, M * N, id="norm after a gate"),
        pytest.param(epilogues.residual_rms_norm, [blank(M, N), blank(N)], 2, 0, id="residual and norm"),
        pytest.param(quantised, [], 2, 4 * M * N, id="quantised rows"),
        pytest.param(lambda x: x / x.amax(), [], 3, 2 * M * N + 4 * ROW_TILES * COLUMN_TILES + 4, id="by the maximum"),
        pytest.param(gate_backward, [blank(M, 2 * N)], 2, 4 * (2 * N * ROW_TILES + M * COLUMN_TILES), id="backward"),
    ],
)
def test_stages_and_bytes(fn, arguments, stages, stored):
    program = lowered(fn, blank(M, K), blank(K, N), *arguments)
    assert (len(program.stages), temporary_bytes(program)) == (stages, stored)
    assert [sum(parts) > 0 for parts in layout(program)] == [True] + [False] * (stages - 1)
    assert len(program.stages[0].segments) == 1


def test_float16_is_not_stored_since_it_could_overflow():
    a, b = torch.full((3, 8), 200.0).half(), torch.full((8, N), 200.0).half()
    assert evtc.gemm(a, b, lambda accum: F.rms_norm(accum, (N,))).unique().tolist() == [1]


@pytest.mark.parametrize("fn", [lambda x: x.softmax(-1), lambda x: (x - x.mean(0), x[:, ::2] * x[:, 1::2])])
def test_new_sizes_give_the_same_bodies(fn):
    def bodies(m):
        stages = lowered(fn, blank(m, K), blank(K, N)).stages
        values = [write.value for stage in stages for segment in stage.segments for write in segment.writes]
        return [(node.op, None if node.op == "known" else node.attrs) for node in Graph((), tuple(values)).nodes()]

    assert bodies(300) == bodies(N) == bodies(5001)


def test_bodies_carry_the_users_names():
    (segment,) = lowered(epilogues.swiglu, blank(M, K), blank(K, N)).stages[0].segments
    assert "F.silu(gate) * up" in segment.origins[segment.writes[0].value].text


def same_point(accum, x):
    return x + accum


def both_halves(accum, x):
    return x.roll(N // 2, -1) * accum.chunk(2, -1)[0].repeat(1, 2)


def its_own_rows(accum, x):
    return x.softmax(-1) + accum


def other_rows(accum, x):
    return x.flip(0) + accum


def read_later(accum, x):
    return accum * 2, accum.softmax(-1) * x


@pytest.mark.parametrize(
    ("fn", "copies"),
    [(same_point, False), (both_halves, False), (its_own_rows, False), (other_rows, True), (read_later, True)],
)
def test_in_place_takes_a_copy_only_where_old_values_are_still_needed(fn, copies):
    a, b = operands(20, N, K, "cpu", torch.float64)
    x = randn(20, N, device="cpu", dtype=torch.float64)
    want, out = exact(fn, a, b, x), (x, None) if fn is read_later else x
    extra = len(lowered(fn, a, b, x, out=out).stages) - len(lowered(fn, a, b, x).stages)
    torch.testing.assert_close(evtc.gemm(a, b, fn, x, out=out), want)
    assert extra == copies


def test_no_axis_is_too_long_for_a_kernel():
    n, x = 2**32 + 5, build.tensor("x", torch.float32, 1)
    graph = Graph((x,), (build.pointwise("neg", x),))
    old, new = (Buffer(name, torch.float32, (n,), (1,)) for name in ("x", "y"))
    (stage,) = lower(graph, None, {x: old}, [new], interpreter.TARGET).stages
    assert max(size for segment in stage.segments for size in segment.sizes) <= MAX_AXIS
    assert sum(math.prod(segment.sizes) for segment in stage.segments) == n


STEPS = {
    "pointwise": (1200, lambda x, i: torch.sin(x)),
    "softmax": (60, lambda x, i: x.softmax(-1) * 9),
    "shifts": (24, lambda x, i: (x + x.roll(i + 1, 1)) / 2),
    "shuffles": (60, lambda x, i: (x + x.unflatten(1, (2, -1)).mT.flatten(1)) / 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_long_chains_give_programs_of_linear_size(name):
    count, step = STEPS[name]

    def fn(x):
        for i in range(count):
            x = step(x, i)
        return x

    a, b = operands(5, 150, K, "cpu", torch.float64)
    with poisoned():
        torch.testing.assert_close(evtc.gemm(a, b, fn), fn(a @ b))
    segments = [segment for stage in lowered(fn, a, b).stages for segment in stage.segments]
    assert sum(len(segment.reads) for segment in segments) <= 40 * count
