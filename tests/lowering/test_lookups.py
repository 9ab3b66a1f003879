"""Indexing by a tensor: values and gradients, wherever the table and the index come from."""

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler import cuda
from evtc.ir.accesses import looked_up
from tests.gradients import check_against, check_gradients
from tests.op_cases import cases, function, groups, plain
from tests.support import check, operands, poisoned, randn, said

M, N, ROWS = 37, 24, 11
NAMES = "x, table, cube, i, j"
# `i` has an index for each row and `j` for each column, and both have negative ones.
CASES = cases("""
    x + table[i]; x * table.T[:, i].T; x + table[i[:, None], j]; x * table.flip(0)[1:, :][i.abs() % 10]
    x + table[:, 0][(evtc.rows(x) - evtc.cols(x)).clamp(-11, 10)]; x + table[i[0]]; x + (2 * table).tanh()[i.int()]
    x + table[x.detach()[:, :11].argmax(1)]; x + x[i]; x[:, j] * x; x.relu()[i[0]] + x[0]; table[i].softmax(-1) * x
    x + cube[i, :, i].sum(1, keepdim=True); x + cube[2, i % 3, :1]; x[:11] * cube[:, i % 3, i][..., :24]
    x + cube.transpose(0, 1).reshape(33, 11)[i][:, :1]; x.gather(1, j.abs().expand(5, 24)); x + table.take(j)
    x + F.embedding(i.abs(), table, padding_idx=-2); x + table.index_select(1, j.abs())[3]; x[i[:0]]
    table[i] @ x.T; torch.cat([x, table])[i * 4]
""")


def inputs(device, dtype=torch.float32):
    tables = (randn(*shape, device=device, dtype=dtype) for shape in ((ROWS, N), (ROWS, 3, ROWS)))
    i, j = (torch.randint(-ROWS + 1, ROWS, (n,), device=device) for n in (M, N))
    return *operands(M, N, 16, device, dtype), *tables, i, j


@pytest.mark.parametrize("expressions", groups(CASES, 4), ids=lambda group: group[0])
def test_values_and_gradients(expressions, device):
    if device == "cpu":  # on its own, each takes other paths than among others
        for expression in expressions:
            check_gradients(plain(expression, NAMES), *inputs(device), via=gemm([expression]))
    check_gradients(plain(f"({', '.join(expressions)},)", NAMES), *inputs(device), via=gemm(expressions))


def gemm(expressions):
    fn = function(expressions, NAMES)
    return lambda a, b, *args: evtc.gemm(a, b, fn, *args)


def test_a_row_of_a_table_is_read_in_the_products_kernel():
    a, b, table, _, i, _ = (x.to("meta") for x in inputs("cpu", torch.bfloat16))
    (kernel,) = evtc.Gemm(lambda x, table, i: x + table.float()[i], arch="sm_90a").compile(a, b, table, i).kernels
    assert "Lookup<F, bf16, 2, false>" in kernel.source and "Assert<" in kernel.source
    assert "serialized" not in kernel.log and not kernel.spill_bytes


@pytest.mark.parametrize("bad", [ROWS, -ROWS - 1])
def test_an_index_out_of_range_is_an_error(bad):
    a, b, table, _, i, _ = inputs("cpu")
    i[-1] = bad
    with pytest.raises(IndexError, match="out of range"):
        evtc.gemm(a, b, lambda x: x + table[i])


def test_many_terms_give_one_row_the_same_gradient_each_time(device):
    table, g = (randn(rows, 8, device=device, dtype=torch.float32) for rows in (3, 5000))
    table.requires_grad_()
    index, look_up = torch.randint(2, (5000,), device=device), evtc.fuse(lambda table, index: table[index])
    first, second = (torch.autograd.grad(look_up(table, index), table, g)[0] for _ in range(2))
    want = torch.zeros(3, 8, dtype=torch.float64, device=device).index_add_(0, index, g.double())
    assert torch.equal(first, second)
    torch.testing.assert_close(first, want.float(), rtol=0, atol=1e-3)


def test_the_gradient_on_a_gpu_is_an_op_without_atomics():
    """`embedding_dense_backward` has them there, where many terms go to few rows."""
    table, index = torch.randn(3, 8, requires_grad=True), torch.randint(2, (50,))
    with cuda.drafting():
        steps = evtc.fuse(lambda table, index: table[index], arch="sm_90a").compile(table, index).backward_steps
    assert "zero_" in steps[-2] and "index_put_" in steps[-1]


def test_no_kernel_reads_a_cpu_scalar_by_its_address(device):
    @evtc.fuse(arch="sm_90a")
    def fn(s, expert, i, x, w):
        y = evtc.moe(x, w, w, expert.expand(5, 1), s.expand(5, 1), None)
        return s.take(i), s.expand(5, 3).topk(1).values * x, y

    x, w = randn(5, 8, device=device, dtype=torch.float32), torch.eye(8, device=device)[None]
    scalars, others = (torch.tensor(2.0), torch.tensor(0)), (torch.zeros(3, dtype=torch.int64, device=device), x, w)
    got = evtc.fuse(fn.fn)(*scalars, *others)
    torch.testing.assert_close(got, (x.new_full((3,), 2.0), 2 * x, 2 * x), rtol=1e-4, atol=1e-5)
    with cuda.drafting():
        steps = fn.compile(*scalars, *(t.to("meta") for t in others)).request.planned().forward.steps
    for program in (step.program.program for step in steps if hasattr(step, "program")):
        segments = [segment for stage in program.stages for segment in stage.segments]
        tables = [s.reads[i].buffer for s in segments for i in looked_up(write.value for write in s.writes)]
        assert not any(buffer.on_host for buffer in (tables if segments else program.buffers))


def test_a_table_may_be_overwritten(device):
    a, b, _, _, i, _ = inputs(device)
    table = randn(M, N, device=device, dtype=torch.float32)
    want = check(lambda x, table: x + table[i], a, b, table)
    with poisoned():
        evtc.gemm(a, b, lambda x, table: x + table[i], table, out=table)
    assert torch.equal(table, want)


def test_in_a_ragged_call(device):
    ends = [5, 5, 30, M]

    def fn(y, shared, own, i):
        return y * shared[i] + own[evtc.rows(y)[:, 0] % ROWS] + own[shared[0].detach().argmin() % 3]

    def ours(x, w, shared, own, i):
        offs = torch.tensor(ends, device=device)
        return evtc.grouped_gemm(x, w, fn, shared, evtc.per_group(own), i, offs=offs)

    def theirs(x, w, shared, own, i):
        spans = map(slice, [0, *ends], ends)
        return torch.cat([fn(x[rows] @ w[g], shared, own[g], i[rows]) for g, rows in enumerate(spans)])

    x, _, table, _, i, _ = inputs(device)
    w, own = (randn(4, n, N, device=device, dtype=torch.float32) for n in (16, ROWS))
    check_against(ours, theirs, x, w, table, own, i)


def test_gathered_rows_as_operands_of_ragged_products(device):
    ends = [5, 5, 30, M]

    def ours(table, w, i):
        rows, offs = table[i], torch.tensor(ends, device=table.device)
        hidden = evtc.grouped_gemm(rows, w, F.gelu, offs=offs)
        return evtc.grouped_gemm(hidden, w, offs=offs), evtc.grouped_gemm(rows.T, table[i - 1], offs=offs)

    def theirs(table, w, i):
        spans = [*map(slice, [0, *ends], ends)]
        joined = torch.cat([F.gelu(table[i[rows]] @ w[g]) @ w[g] for g, rows in enumerate(spans)])
        return joined, torch.stack([table[i[rows]].T @ table[i[rows] - 1] for rows in spans])

    _, _, table, _, i, _ = inputs(device)
    check_against(evtc.fuse(ours), theirs, table, randn(4, N, N, device=device, dtype=torch.float32, scale=0.2), i)


def test_refusals():
    a, b, table, _, i, j = inputs("cpu")
    refused = {
        "shape cannot depend on a mask": lambda: evtc.gemm(a, b, lambda x: x[i > 0]),
        "do not broadcast": lambda: evtc.gemm(a, b, lambda x: table[i, j]),
        "an empty dimension": lambda: evtc.gemm(a, b, lambda x: table[:0][i]),
        "Make it a tensor": lambda: evtc.gemm(a, b, lambda x: table[[0], j]),
        "may share memory": lambda: evtc.gemm(a, b, lambda x: x[i[0]].mul_(2) + x),
        "max_norm": lambda: evtc.gemm(a, b, lambda x: F.embedding(i, table, max_norm=1.0)),
        "group's rows cannot be indexed": lambda: evtc.grouped_gemm(a, b[None], lambda x: x[j], offs=i[:1].abs()),
        "changes the scores' shape": lambda: evtc.attention(a, a, a, lambda s: table[0][s.long()]),
    }
    for reason, call in refused.items():
        with pytest.raises(evtc.EpilogueError, match=said(reason)):
            call()
