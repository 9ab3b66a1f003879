"""A new size is planned from a template, and gets just the plan that it would have got afresh."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import evtc
from evtc.api import planner
from evtc.compiler import compiled, cuda, training
from evtc.compiler.options import Options
from evtc.compiler.templates import Templates
from evtc.ir.node import walk
from evtc.ir.schedule import Launch, View
from evtc.runtime.nvrtc import Kernel
from evtc.tools.bench import functions
from tests.api.fuse.programs import random_program
from tests.gradients import check_against
from tests.support import operands, randn


def by_sizes(function):
    """`function(*sizes)` through templates, and a list that has an entry for each time that it ran."""
    templates, runs = Templates(have_sizes=True), []
    return lambda *sizes: templates.get(None, [sizes], lambda shapes: runs.append(1) or function(*shapes[0])), runs


ARITHMETIC = {
    "branches": lambda m, n: {"tiles": -(-m // 8) * n, "odd": m % 2 == 1, "few": [m / n] if m < n else None},
    "needs an int": lambda m, n: ([0] * (m % 3), f"{m % 2}", n << (m & 1)),
    "is in a set": lambda m, n: (m // 10 in {0, 1}, len({m // 10, m // 20})),
    "is compared with a fixed size": lambda m, n: len({m, n}),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_that(name):
    planned, runs = by_sizes(ARITHMETIC[name])
    for m in random.Random(0).sample(range(200), 200):
        assert planned(m, 24) == ARITHMETIC[name](m, 24)
    assert len(runs) < 10


def test_sizes_that_were_equal_or_fixed_may_part():
    planned, _ = by_sizes(lambda m, n, k: (m - n, k))
    for sizes in [(5, 5, 2), (7, 7, 2), (9, 9, 2), (9, 4, 2), (3, 8, 2), (3, 8, 6), (4, 4, 5)]:
        assert planned(*sizes) == (sizes[0] - sizes[1], sizes[2])


def test_tracing_stops_where_each_template_holds_for_one_size():
    planned, _ = by_sizes(lambda m: (len(range(m)), type(m) is int))
    found = [planned(m) for m in range(2, 22)]
    assert [m for m, _ in found] == list(range(2, 22)) and sum(not is_plain for _, is_plain in found) == 8


def test_a_plan_that_hides_a_size_is_made_afresh():
    planned, _ = by_sizes(lambda m: lambda: 2 * m)
    assert [planned(m)() for m in range(2, 7)] == [4, 6, 8, 10, 12]


def test_an_error_is_the_plans_own_and_spoils_no_template():
    planned, runs = by_sizes(lambda m: 120 // (m - 9))
    assert [planned(m) for m in (10, 11)] == [120, 60]
    with pytest.raises(ZeroDivisionError):
        planned(9)
    runs.clear()
    assert planned(12) == 40 and not runs


@pytest.fixture
def schedules(monkeypatch):
    """Calls on meta tensors are planned for Hopper, with nothing compiled. It gives all that one would launch."""
    built, executor = [], compiled.executor
    monkeypatch.setattr(Options, "machine", lambda *_: ("sm_90a", 132))
    monkeypatch.setattr(cuda, "compile_kernels", lambda sources, arch: [Kernel(*each, b"", 0, 0) for each in sources])
    monkeypatch.setattr(compiled, "executor", lambda schedule, to: built.append(schedule) or executor(schedule, to))

    def of(call, *args):
        built.clear()
        outputs = [y for y in tree_leaves(call(*args)) if y.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])
        return list(map(contents, built))

    return of


def contents(schedule):
    def plain(x):
        if isinstance(x, View):
            return x.slot, x.offset, vars(x.buffer)
        return list(map(plain, x)) if isinstance(x, tuple | list) else x

    def launches(program):
        for generated, _ in program.built:
            for record, blocks in generated.launches:
                pointers = [*record.pointers, *(each.at for each in record.maps)]
                yield generated.source, generated.shared_bytes, blocks, record.packed(), program.workspace_bytes
                yield [(each.position, program.places[each.buffer], each.offset) for each in pointers]
                yield [(each.sizes, each.strides, each.box) for each in record.maps]
                yield [(each.position, [node.attrs[:1] for node in walk([each.source])]) for each in record.scalars]

    steps = [
        (
            plain(step.args),
            [*launches(step.program)] if isinstance(step, Launch) else [step.op, *map(plain, step.kwargs.items())],
        )
        for step in schedule.steps
    ]
    return list(map(vars, schedule.slots)), steps, plain(schedule.outputs)


def meta(*shape, grad=True):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=grad)


def rotary_args(m):
    return meta(m, 1024), meta(1536, 1024), meta(m, 1, 128, grad=False), meta(m, 1, 128, grad=False)


def block_args(m):
    weights = meta(512, 512), meta(512), meta(2048, 512), meta(512, 1024), meta(512), meta(768, 512)
    return meta(m, 512), meta(m, 512), *weights, meta(m, 1, 64, grad=False), meta(m, 1, 64, grad=False)


def reductions(y, scale):
    return y.softmax(-1) * scale, y.mean(0), y.logsumexp(-1), y.var() / y.shape[0], F.dropout(y, 0.1)[1:]


def weighted(y, bias, weight):
    return F.gelu(y + bias) * weight


def ragged(plan, a, b, offs, bias, weight):
    return plan(a, b, evtc.per_group(bias), weight, offs=offs)


def ragged_args(m):
    return meta(m, 256), meta(8, 256, 512), meta(8, grad=False).int(), meta(8, 512), meta(m, 1)


def routed_args(m):
    return meta(m, 256), meta(8, 256), meta(8, 256, 256), meta(8, 256, 128), 2


CALLS = {
    "experts": (partial(evtc.fuse, functions.routed_experts), routed_args),
    "rotary": (partial(evtc.Linear, functions.qkv_rotary), rotary_args),
    "block": (partial(evtc.fuse, functions.block), block_args),
    "reductions": (partial(evtc.Linear, reductions), lambda m: (meta(m, 256), meta(1024, 256), meta(m, 1))),
    "batches": (partial(evtc.Linear, functions.bias_gelu), lambda m: (meta(5, m, 256), meta(1024, 256), meta(1024))),
    "ragged": (lambda: partial(ragged, evtc.GroupedGemm(weighted)), ragged_args),
    "columns": (partial(evtc.Gemm, functions.add_bias), lambda m: (meta(256, m).mT, meta(256, m), meta(m))),
}


def assert_like_fresh_plans(schedules, monkeypatch, new_plan, args, sizes):
    """The first four are near one another, and make the templates. The fifth must then need no planning at all."""
    plan = new_plan()
    for m in range(4105, 4137, 8):
        schedules(plan, *args(m))
    with monkeypatch.context() as patch:
        for module, name in (planner, "parse"), (training, "backward_graph"), (compiled, "compile_graph"):
            patch.setattr(module, name, None)
        found = {4137: schedules(plan, *args(4137))}
    found |= {m: schedules(plan, *args(m)) for m in sizes}
    for m, own in found.items():
        assert own == schedules(new_plan(), *args(m)), m


@pytest.mark.parametrize("name", CALLS)
def test_the_kernels_and_records_are_a_fresh_plans(schedules, monkeypatch, name):
    sizes = [4180, 4096, 1024, 2, *random.Random(name).sample(range(3, 20000), 2)]
    assert_like_fresh_plans(schedules, monkeypatch, *CALLS[name], sizes[: 2 if name in ("block", "experts") else None])


@pytest.mark.parametrize("seed", range(3000, 3005))
def test_so_are_those_of_random_programs(schedules, monkeypatch, seed):
    program = random_program(seed, (0, 2))
    rows = program.arguments[0][0][-2]

    def args(m):
        return [meta(*(m if n == rows else n for n in shape)) for shape, *_ in program.arguments]

    new_plan = partial(evtc.fuse, program.source(torch.bfloat16))
    assert_like_fresh_plans(schedules, monkeypatch, new_plan, args, [random.Random(seed).randrange(3, 9000)])


def by_rows(y, bias):
    rows = y.shape[0]
    y = (y + bias).tanh() if rows > 40 else y * bias
    return (
        y / rows + (torch.arange(rows, device=y.device) % (rows - 7))[:, None] / 64,
        y.mean(0),
        y[rows // 2 :],
        y[: len(y) % 3 + 1],
    )


def test_values_and_gradients_follow_each_new_size(device):
    plan = evtc.Gemm(by_rows)
    for m in [45, 48, 51, 54, 57, 60, 33, 36, 39, 63]:
        inputs = *operands(m, 24, 16, device), randn(24, device=device)
        check_against(plan, lambda a, b, bias: by_rows(a @ b, bias), *inputs)


def test_a_dtype_follows_the_type_of_a_number_made_from_a_size(device):
    def scaled(y):
        return (y > 0) * 2 ** (y.shape[0] - 7)

    plan = evtc.Gemm(scaled)
    for m in [3, 4, 5, 9, 6]:
        a, b = operands(m, 24, 16, device)
        assert plan(a, b).dtype == scaled(a @ b).dtype, m


def test_sizes_that_no_longer_fit_are_refused(device):
    plan = evtc.Gemm(lambda y, residual: y + residual)
    for m in range(10, 15):
        plan(*operands(m, 24, 16, device), randn(m, 24, device=device))
    with pytest.raises(evtc.EpilogueError, match=r"\(15, 24\) and \(16, 24\) do not broadcast"):
        plan(*operands(15, 24, 16, device), randn(16, 24, device=device))
