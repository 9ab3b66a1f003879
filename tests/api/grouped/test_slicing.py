"""A tensor's uses decide whether a ragged call slices it, whatever other size its own happens to equal."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests.api.grouped.common import by_rows, check_ragged, ends, ragged_operands
from tests.support import randn, said

N, GROUPS = 6, 3
SPLITS = {0: (0, 0, 0), 1: (0, 1, 0), GROUPS: (2, 0, 1), 4: (1, 3, 0), N: (2, 0, 4), 11: (5, 0, 6)}
# A function, and its arguments' shapes. Those that start with T are sliced, and all others are whole.
CASES = {
    "reduced": (lambda z, table: z + table.mean(0), [(4, 1)]),
    "indexed": (lambda z, s: z * s[0], [(1, N)]),
    "shared_row": (lambda z, s: z * s + s[0] + s.mean(0), [(1, N)]),
    "shared_mean": (lambda z, s, bias: z * s + s.mean(0) * bias, [(1, N), (N,)]),
    "square": (lambda z, w, per_expert: z + w.sum(0) * per_expert.amax(0), [(N, N), (GROUPS, N)]),
    "vectors": (lambda z, bias, gate, gain: (z + bias) * (gain * gate[:, None]), [(N,), ("T",), (N,)]),
    "all_uses": (lambda z, gate, table: (z + gate.sum(0)) * gate + table.sum(0), [("T", 1), (4, 1)]),
    "together": (lambda z, x, y, w: torch.cat([z, x * w.sum(0), y], 1), [("T", 2), ("T", 3), (4, 2)]),
    "heads": (lambda z, x, y: z.unflatten(1, (2, 3)) * (x + y), [("T", 2, 3), ("T", 1, 3)]),
    "counted": (lambda z, x, y: z + torch.ones(len(x), 1) + y.view(-1, 1), [("T", 2), ("T",)]),
    "transposed": (lambda z, gate: (z.T * gate).T, [("T",)]),
}


def example(name, total, device):
    fn, shapes = CASES[name]
    a, b, offs = ragged_operands(SPLITS[total], N, 8, device, torch.float32)
    args = [randn(*(total if n == "T" else n for n in shape), device=device, dtype=a.dtype) for shape in shapes]
    return fn, a, b, offs, args, "".join("r" if shape[0] == "T" else "a" for shape in shapes)


def zeros(sizes, device="cpu"):
    a, b, offs = ragged_operands(sizes, 1, 8, device, torch.float32)
    return torch.zeros_like(a), b, offs


@pytest.mark.parametrize("total", SPLITS)
@pytest.mark.parametrize("name", CASES)
def test_uses_decide_at_every_size(name, total):
    fn, a, b, offs, args, kinds = example(name, total, "cpu")
    check_ragged(fn, a, b, offs, *args, kinds=kinds, floor=1e-6)


@pytest.mark.parametrize(("name", "total"), [("reduced", 4), ("indexed", 1), ("vectors", N)])
def test_sizes_that_are_equal(device, name, total):
    fn, a, b, offs, args, kinds = example(name, total, device)
    check_ragged(fn, a, b, offs, *args, kinds=kinds, floor=1e-6)


def test_a_tensor_that_is_only_reduced_is_whole_unless_marked(device):
    (a, b, offs), table = zeros([2, 2], device), torch.arange(4.0, device=device)[:, None]
    for given, want in ((table, [1.5] * 4), (evtc.per_row(table), [0.5, 0.5, 2.5, 2.5])):
        assert evtc.grouped_gemm(a, b, CASES["reduced"][0], given, offs=offs).flatten().tolist() == want


@pytest.mark.parametrize("total", SPLITS)
def test_a_marked_tensor_gets_its_gradient(total):
    def fn(z, weight, gate):
        return z * weight.sum(), (gate * weight[:, None]).sum(0)

    def call(a, b, weight, gate, offs):
        return evtc.grouped_gemm(a, b, fn, evtc.per_row(weight), evtc.per_row(gate), offs=offs)

    a, b, offs = ragged_operands(SPLITS[total], N, 8, "cpu", torch.float32)
    args = torch.randn(total), torch.randn(total, 2)
    check_ragged(fn, a, b, offs, *args, kinds="rr", stacked=(1,), via=call, floor=1e-6)


@pytest.mark.parametrize("total", [1, N, 11])
def test_targets_and_many_tensors_from_a_closure(total):
    a, b, offs = ragged_operands(SPLITS[total], N, 8, "cpu", torch.float32)
    target, terms = torch.randint(N, (total,)), torch.randn(14, total, N).unbind()

    def loss(z, target, *terms):
        return F.cross_entropy(z + sum(terms), target, reduction="none")

    got = evtc.grouped_gemm(a, b, lambda z: loss(z, target, *terms), offs=offs)
    assert_close(got, by_rows(loss, a, b, offs, (target, *terms), "r" * 15))


def test_one_row_is_updated_in_place():
    a, b, offs = ragged_operands(SPLITS[1], N, 8, "cpu", torch.float32)
    residual = torch.randn(1, N)
    want = a @ b[1] + residual
    assert_close(evtc.grouped_gemm(a, b, torch.add, residual, offs=offs, out=residual), want)


@pytest.mark.parametrize("other", [lambda x: x.sum(0), lambda x: x * 2])
def test_one_row_that_could_be_either_is_refused_with_advice_that_works(other):
    def fn(z, gate):
        return z * gate, other(gate)

    (a, b, offs), gate = zeros(SPLITS[1]), torch.ones(1, 1)
    with pytest.raises(evtc.OperandError, match=r"evtc.per_row\(gate\) to slice it, or gate\[0\]"):
        evtc.grouped_gemm(a, b, fn, gate, offs=offs)
    assert evtc.grouped_gemm(a, b, fn, evtc.per_row(gate), offs=offs)[1].sum() == other(gate).sum()
    assert evtc.grouped_gemm(a, b, fn, gate[0], offs=offs)[1].sum() == GROUPS * other(gate).sum()


class Mixed(torch.nn.Module):
    @staticmethod
    def fn(z, gate, table, s, weight):
        return z * gate[:, None] * s[0] + table.mean(0) + weight.sum(0)

    def forward(self, a, b, offs, gate, table, s, weight):
        return evtc.grouped_gemm(a, b, self.fn, gate, table, s, evtc.per_row(weight), offs=offs)

    @staticmethod
    def inputs(total):
        shapes = (total,), (4, 1), (1, N), (total, N)
        return *ragged_operands(SPLITS[total], N, 8, "cpu", torch.float32), *map(torch.randn, shapes)

    def check(self, call, total):
        a, b, offs, *args = inputs = self.inputs(total)
        assert_close(call(*inputs), by_rows(self.fn, a, b, offs, args, "raar"))


@pytest.mark.parametrize("dynamic", [None, True])
def test_under_torch_compile(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Mixed(), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for total in (4, 11, 1, N, GROUPS):
        Mixed().check(compiled, total)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("first", [4, N, 11])
def test_an_exported_program_serves_every_size(first, strict):
    rows = {0: torch.export.Dim("rows", max=1000)}
    shapes = rows, None, None, rows, None, None, rows
    program = torch.export.export(Mixed(), Mixed.inputs(first), dynamic_shapes=shapes, strict=strict).module()
    for total in SPLITS:
        Mixed().check(program, total)


def test_a_program_from_the_first_release_still_slices_what_it_only_reduces():
    """It was exported from `z + table.mean(0)`, with 4 rows in `a` and in `table`."""
    program, numbers = json.loads(Path(__file__).with_name("released_reduction.json").read_text())
    table = torch.arange(4.0)[:, None].requires_grad_()
    (y,) = torch.ops.evtc.call(program, numbers, [*zeros([2, 2]), table], [], [])
    assert y.flatten().tolist() == [0.5, 0.5, 2.5, 2.5]
    assert torch.autograd.grad(y[0], table)[0].flatten().tolist() == [0.5, 0.5, 0, 0]


A, B, OFFS, GATE = torch.ones(4, 8), torch.ones(2, 8, N), ends([1, 3], "cpu"), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evtc.per_row(2.0), "counts rows, but this is a float"),
        (lambda: evtc.per_row(torch.ones(())), "has no dimensions"),
        (lambda: evtc.grouped_gemm(A, B, torch.mul, evtc.per_row(GATE[:1]), offs=OFFS), "has 1 rows, not 4"),
        (lambda: evtc.gemm(A, B[0], torch.mul, evtc.per_row(GATE)), "for a grouped_gemm of ragged rows"),
        (lambda: evtc.grouped_gemm([A], [B[0]], torch.mul, evtc.per_row(GATE)), "for a grouped_gemm of ragged rows"),
        (lambda: evtc.grouped_gemm(A, B[0], torch.mul, evtc.per_row(GATE), offs=OFFS), "of ragged rows"),
        (lambda: evtc.grouped_gemm(A, B, torch.mul, GATE[:3], offs=OFFS), r"\(rows, 6\) and \(3, 1\) do not"),
        (lambda: evtc.grouped_gemm(A, B, torch.mul, GATE[:, 0], offs=OFFS), r"v\[:, None\]"),
        (lambda: evtc.grouped_gemm(A, B, lambda z, g: z * g + g[0], GATE, offs=OFFS), "cuts across the rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(evtc.EvtcError, match=said(message)):
        call()
