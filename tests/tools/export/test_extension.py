"""The exported op, imported from its folder. test_install.py has it installed, and run without evtc."""

import functools
import gc
import gzip
import inspect
import re
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import evtc
from evtc.epilogues import swiglu
from evtc.ir import host
from evtc.tools.export.standalone import numbers
from examples.adam import adam
from tests.api.grouped.common import SIZES, by_depth, by_rows, ends, ragged_operands
from tests.api.test_scaled import blocks
from tests.gradients import check_against, check_gradients, leaves_like
from tests.support import check, eager, operands, poisoned, randn
from tests.tools.export.stock import adam_call

pytestmark = pytest.mark.usefixtures("uncompiled")


def bias_gelu(accum, bias, scale):
    return F.gelu(accum + bias) * (scale / 2)


def gelu_call(m, device):
    return leaves_like((*operands(m, 136, 72, device), randn(136, device=device), 1.5))


def test_a_gemm_and_its_backward_at_each_exported_size(extension, device, arch):
    plan, sizes = evtc.Gemm(bias_gelu, arch=arch), (150, 1, 147)
    op = extension(*(plan.compile(*gelu_call(m, device)) for m in sizes)).bias_gelu
    assert str(inspect.signature(op)) == "(a, b, bias, scale)"
    for m in sizes:
        a, b, bias, _ = gelu_call(m, device)
        check_gradients(bias_gelu, a, b, bias, -3.0, via=op)
        with torch.no_grad():
            assert torch.equal(op(a, b, scale=2, bias=bias), plan(a, b, bias, 2.0))


def test_a_compiled_call_keeps_no_autograd_graph():
    x, weight = (torch.randn(40, 24, requires_grad=True) for _ in range(2))
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.metadata["old"] = True
    compiled = evtc.Gemm().compile(x, weight.mT)
    del node
    assert "old" not in torch.autograd.graph.get_gradient_edge(weight).node.metadata
    assert compiled.request.operands[1].requires_grad and compiled.request.operands[1].stride() == weight.mT.stride()


def test_other_strides_and_alignments_are_copied(extension, device, arch):
    op = extension(evtc.Gemm(bias_gelu, arch=arch).compile(*gelu_call(150, device))).bias_gelu
    a, b = operands(150, 136, 72, device, layout="cr")
    bias = randn(137, device=device)[1:]
    check_gradients(bias_gelu, a, b, bias, 1.0, via=op)
    check_against(lambda *xs: op(*xs, 1.0).sum(0), lambda *xs: eager(bias_gelu, *xs, 1.0).sum(0), a, b, bias)


def test_a_call_that_was_not_exported_is_refused(extension, device, arch):
    a, b, bias, scale = gelu_call(150, device)
    op = extension(evtc.Gemm(bias_gelu, arch=arch).compile(a, b.detach(), bias, scale)).bias_gelu
    with pytest.raises(
        ValueError, match=r"not exported for\s+a bfloat16\[149, 72\].*\nbut for\s+a bfloat16\[150, 72\]"
    ):
        op(a[1:], b.detach(), bias, scale)
    with pytest.raises(ValueError, match=r"bias float32\[136\]"):
        op(a, b.detach(), bias.float(), scale)
    with pytest.raises(ValueError, match="`b` requires a gradient"):
        op(a, b, bias, scale)
    with pytest.raises(RuntimeError, match="differentiated again"):
        torch.autograd.grad(op(a, b.detach(), bias, scale).sum(), a, create_graph=True)
    if device == "cuda":
        with pytest.raises(ValueError, match="`bias` is on cpu"):
            op(a, b.detach(), bias.cpu(), scale)


def test_it_is_an_op_that_torch_compile_traces(extension, device, arch):
    package = extension(*(evtc.Gemm(bias_gelu, arch=arch).compile(*gelu_call(m, device)) for m in (150, 147)))
    registered = getattr(torch.ops, package.__name__).bias_gelu
    assert "(Tensor a, Tensor b, Tensor bias, float scale" in str(registered.default._schema)
    check_gradients(bias_gelu, *gelu_call(150, device), via=registered)
    compiled = torch.compile(package.bias_gelu, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for m, scale in [(150, 1.5), (147, -2.0), (150, 0.25)]:
        check_gradients(bias_gelu, *gelu_call(m, device)[:3], scale, via=compiled)
    with torch.inference_mode():
        check(bias_gelu, *gelu_call(147, device), via=registered)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_replays_it(extension, device):
    a, b, bias, scale = gelu_call(150, "cuda")
    plan = evtc.Gemm(bias_gelu)
    op, graph = extension(plan.compile(a, b, bias, scale)).bias_gelu, torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = op(a, b, bias, scale)
        a.neg_()
        graph.replay()
        assert torch.equal(y, plan(a, b, bias, scale))


def test_several_outputs_and_arithmetic_on_numbers(extension, device, arch):
    call = adam_call(70, 40, 24, device)
    op = extension(evtc.Gemm(adam, arch=arch).compile(*call)).adam
    check(adam, *call[:2], 0.5, 0.75, 1e-3, *call[5:], via=op)


def test_a_tuple_of_weights_and_a_modules_own_tensors(extension, device, arch):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.shift = torch.nn.Parameter(torch.randn(40, device=device)), 0.25

        def forward(self, accum):
            p, q, r = accum.chunk(3, -1)
            y = F.silu(p) * q * self.gain + r + self.shift
            return {"y'\n": y, "rest": [None, y.logsumexp(-1), (y > 0).sum(-1)]}

    gate, x, weights = Gate(), randn(2, 35, 24, device=device), [randn(40, 24, device=device, scale=0.2) for _ in "pqr"]
    plan = evtc.Linear(gate, arch=arch)
    x, weights = leaves_like((x, tuple(weights)))
    op = extension(plan.compile(x, weights)).Gate
    assert str(inspect.signature(op)) == "(x, weight_0, weight_1, weight_2, gain, shift=0.25)"
    got, want = op(x, *weights, gate.gain), plan(x, weights)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    ours, theirs = (
        torch.autograd.grad([y["y'\n"], y["rest"][1]], [x, *weights, gate.gain], [want["y'\n"], want["rest"][1]])
        for y in (got, want)
    )
    torch.testing.assert_close(ours, theirs)


def same_as_the_plan(op, plan, leaves, used=None):
    """`op` and `plan` take nothing, and read `leaves`."""
    found = []
    for call in (op, plan):
        with poisoned():
            results = call()
            flat = tree_leaves(results)
            flat = flat if used is None else [flat[i] for i in used]
            gradients = torch.autograd.grad(flat, leaves, [y.detach().cos() for y in flat], allow_unused=True)
            with torch.no_grad():
                found.append((results, gradients, call()))
    torch.testing.assert_close(*found)


def test_an_mlp_with_a_function_for_each_layer(extension, device, arch):
    def gated(accum, scale):
        gate, up = accum.chunk(2, -1)
        return F.silu(gate) * up * scale

    def residual(accum, skip, scale):
        return accum * scale + skip

    def call(run, scale):
        return run(x, (gate, up), down, scale, then=functools.partial(residual, skip=skip, scale=0.25))

    shapes = (35, 24), (40, 24), (40, 24), (24, 40), (35, 24)
    leaves = x, gate, up, down, skip = leaves_like(tuple(randn(*shape, device=device, scale=0.3) for shape in shapes))
    plan = evtc.MLP(gated, arch=arch)
    op = extension(call(plan.compile, 1.0), call(plan.compile, 2.0)).gated
    assert str(inspect.signature(op)) == "(x, w1_0, w1_1, w2, scale, skip, scale_6=0.25)"
    same_as_the_plan(lambda: op(x, gate, up, down, -1.5, skip), lambda: call(plan, -1.5), leaves)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(24, eps=1e-6)
        self.gate, self.up, self.down = (torch.nn.Linear(*sizes, False) for sizes in [(24, 40), (24, 40), (40, 24)])

    def forward(self, x, scale):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h)) * scale


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_module(extension, device, arch, compiled):
    block, (x,) = Block().to(device, torch.bfloat16), leaves_like((randn(2, 35, 24, device=device),))
    fused, weights = evtc.fuse(block, arch=arch), [*block.parameters()]
    op = extension(fused.plan.compile(x, 1.0)).Block
    assert str(inspect.signature(op)).startswith("(x, scale, norm_weight, gate_weight, up_weight, down_weight, ")
    op = torch.compile(op, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor") if compiled else op
    same_as_the_plan(lambda: op(x, 0.5, *weights), lambda: fused(x, 0.5), [x, *weights])


@pytest.mark.parametrize("used", [(0, 1, 2), (1,)])
def test_lists_of_groups(extension, device, arch, used):
    pairs = [operands(m, 40, k, device) for m, k in [(35, 24), (0, 24), (70, 16)]]
    a, b = (list(leaves_like(each)) for each in zip(*pairs, strict=True))
    (bias,), plan = leaves_like((randn(40, device=device),)), evtc.GroupedGemm(bias_gelu, arch=arch)
    op = extension(plan.compile(a, b, bias, 1.0)).bias_gelu
    assert str(inspect.signature(op)) == "(a_0, a_1, a_2, b_0, b_1, b_2, bias, scale)"
    same_as_the_plan(lambda: op(*a, *b, bias, 3.0), lambda: plan(a, b, bias, 3.0), [*a, *b, bias], used)


@pytest.mark.parametrize(("rows_first", "return_lse"), [(False, True), (True, False)])
def test_attention(extension, device, arch, rows_first, return_lse):
    def biased(scores, slope):
        return scores + slope * (evtc.cols(scores) - evtc.rows(scores))

    q, k, v = (randn(2, rows, heads, 40, device=device).transpose(1, 2) for rows, heads in [(35, 4), (50, 2), (50, 2)])
    leaves = [(x if rows_first else x.contiguous()).requires_grad_() for x in (q, k, v)]
    plan, options = evtc.Attention(biased, arch=arch), {"is_causal": True, "return_lse": return_lse}
    op = extension(plan.compile(*leaves, 0.5, scale=0.25, **options)).biased
    assert str(inspect.signature(op)) == "(q, k, v, slope, scale=0.25, q_offset=0)"
    for call in (leaves, leaves_like((q.contiguous(), k, v))):
        ours = functools.partial(op, *call, 0.1, scale=0.2, q_offset=15)
        same_as_the_plan(ours, functools.partial(plan, *call, 0.1, scale=0.2, q_offset=15, **options), call)


def test_attention_with_a_mask_and_a_table(extension, device, arch):
    def near(scores, table, ids, size):
        rows, cols = evtc.rows(scores), evtc.cols(scores)
        scores = scores + table[(rows - cols).clamp(-4, 4)]
        return scores.masked_fill((ids[rows] != ids[cols]) | (rows - cols > size), -torch.inf)

    leaves = leaves_like((*(randn(2, 300, 16, device=device) for _ in range(3)), randn(9, device=device)))
    plan, index = evtc.Attention(near, arch=arch), torch.arange(300, device=device)
    op = extension(plan.compile(*leaves, index // 100, 50)).near
    for args in ((index // 100, 50), (index // 170, 200)):
        same_as_the_plan(functools.partial(op, *leaves, *args), functools.partial(plan, *leaves, *args), leaves)


@pytest.mark.parametrize("device", ["cpu"])
def test_attention_on_a_lone_key_passes_no_rounding_to_its_scores(extension, device):
    leaves = leaves_like(tuple(randn(2, rows, 16, device=device) for rows in (1, 9, 9)))
    plan, options = evtc.Attention(arch="sm_90a"), {"is_causal": True, "return_lse": True}
    lone, later = (plan.compile(*leaves, q_offset=offset, **options) for offset in (0, 4))
    op = extension(lone, later).attention
    assert not torch.autograd.grad(op(*leaves)[0].sum(), leaves[0])[0].any()
    for offset in (0, 7):
        ours, theirs = (functools.partial(f, *leaves, q_offset=offset, **x) for f, x in [(op, {}), (plan, options)])
        same_as_the_plan(ours, theirs, leaves)
    with pytest.raises(ValueError, match="`q_offset` = 4294967296"):
        op(*leaves, q_offset=2**32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_within_a_fused_function(extension, device, arch, reduction):
    def head(x, weight, target, smoothing):
        return evtc.linear_cross_entropy(x, weight, target, reduction=reduction, label_smoothing=smoothing)

    leaves = leaves_like((randn(70, 24, device=device), randn(136, 24, device=device, scale=0.2)))
    plan, target = evtc.fuse(head, arch=arch), torch.randint(136, (70,), device=device)
    op = extension(plan.compile(*leaves, target, 0.1)).head
    same_as_the_plan(lambda: op(*leaves, target, 0.2), lambda: plan(*leaves, target, 0.2), leaves)


def test_a_tensor_that_the_example_gives_twice_may_be_two(extension, device, arch):
    a, b, other = leaves_like(tuple(randn(24, 24, device=device, scale=0.4) for _ in range(3)))
    op = extension(evtc.Gemm(bias_gelu, arch=arch).compile(a, a, a, 1.0)).bias_gelu
    check_gradients(bias_gelu, a, b, other, 1.0, via=op)


def scaled_silu(accum, bias, weight):
    return F.silu(accum + bias) * weight


def test_ragged_rows_take_any_offsets(extension, device, arch):
    a, b, offs = ragged_operands(SIZES, 72, 40, device, spare=3, layout="c")
    a, b, bias, weight = leaves_like((a, b, randn(len(SIZES), 72, device=device), randn(len(a), 1, device=device)))
    compiled = evtc.GroupedGemm(scaled_silu, arch=arch).compile(a, b, evtc.per_group(bias), weight, offs=offs)
    op = extension(compiled).scaled_silu
    for offs in (ends(SIZES, device), ends((0, 100, 3, 73, 0), device)):
        ours = lambda *xs, offs=offs: op(*xs, offs=offs)  # noqa: E731
        theirs = lambda a, b, *xs, offs=offs: by_rows(scaled_silu, a, b, offs, xs, "gr")  # noqa: E731
        check_against(ours, theirs, a, b, bias, weight)


def test_ragged_k(extension, device, arch):
    offs, (a, b) = ends(SIZES, device), leaves_like(operands(40, 72, 176, device, layout="cr"))
    op = extension(evtc.GroupedGemm(torch.tanh, arch=arch).compile(a, b, offs=offs)).tanh
    check_against(lambda a, b: op(a, b, offs), lambda a, b: by_depth(torch.tanh, a, b, offs, (), ""), a, b)


def test_dropout_follows_the_seed_in_both_directions(extension, device, arch):
    def drop(accum, p):
        return F.dropout(accum, p)

    plan, (a, b) = evtc.Gemm(drop, arch=arch), leaves_like(operands(70, 40, 24, device))
    op, found = extension(plan.compile(a, b, 0.5)).drop, []
    for call in (op, plan):
        torch.manual_seed(1)
        with poisoned():
            y = call(a, b, 0.25)
            found.append((y, *torch.autograd.grad(y, (a, b), torch.ones_like(y))))
    torch.testing.assert_close(*found)
    assert 0.2 < (found[0][0] == 0).float().mean() < 0.3
    assert not torch.equal(op(a, b, 0.25), found[0][0])
    with pytest.raises(ValueError, match="between 0 and 1"):
        op(a, b, 1.5)


def test_numbers_that_shaped_the_function_are_checked(extension, device, arch):
    def pieces(accum, count, cap):
        first = accum.chunk(count, -1)[0]
        return first.clamp(max=cap) if cap > 0 else first

    plan, (a, b) = evtc.Gemm(pieces, arch=arch), operands(70, 48, 24, device)
    op = extension(plan.compile(a, b, 2, 1.0), plan.compile(a, b, 3, 0.0)).pieces
    check(pieces, a, b, 2, 0.5, via=op)
    check(pieces, a, b, 3, -1.0, via=op)
    with pytest.raises(ValueError, match="`count` is 4"):
        op(a, b, 4, 1.0)
    with pytest.raises(ValueError, match=r"`cap` = 1\.0, the function takes a branch that was not exported"):
        op(a, b, 3, 1.0)


@pytest.mark.cuda
@pytest.mark.parametrize("config", [None, "portable", {"splits": 3}])
@pytest.mark.parametrize("device", ["cuda"])
def test_cpu_scalars_ints_and_other_kernels(extension, device, config):
    def shifted(accum, scale, shift):
        return accum * scale + (evtc.cols(accum) + shift)

    plan, (a, b) = evtc.Gemm(shifted, config=config), operands(133, 77, 1027, "cuda")
    op = extension(plan.compile(a, b, torch.tensor(1.0), 1)).shifted
    check(shifted, a, b, torch.tensor(-2.5), -40, via=op)


@pytest.mark.parametrize("device", ["cpu"])
def test_an_int_past_64_bits_is_refused_before_any_launch(tmp_path, monkeypatch, device):
    def shifted(accum, n):
        return accum + (evtc.cols(accum) + n * n)

    a, b = operands(8, 8, 8, "cpu")
    monkeypatch.syspath_prepend(evtc.Gemm(shifted, arch="sm_90a").compile(a, b, 1).export(tmp_path, name="too_wide"))
    op, driver = __import__("too_wide").shifted, sys.modules["too_wide._runtime.driver"]
    monkeypatch.setattr(driver, "describe", lambda device: ("sm_90a", 132))
    with pytest.raises(ValueError, match="must fit in 64 bits"):
        op(a, b, 2**32)


def test_names_stay_text(extension, device, arch):
    def größe(accum, _call, größe, 比例, self, **more):
        return accum * _call + größe * 比例 + self + more["a'); import os #"]

    plan, (a, b) = evtc.Gemm(größe, arch=arch), operands(70, 40, 24, device)
    package = extension(plan.compile(a, b, 1.0, 2.0, 3.0, 4.0, **{"a'); import os #": 5.0}))
    assert torch.equal(
        package.gr_e(a, b, 2.0, 3.0, 4.0, 5.0, 6.0), plan(a, b, 2.0, 3.0, 4.0, 5.0, **{"a'); import os #": 6.0})
    )


def test_a_call_keeps_no_tensor_alive(extension, device, arch):
    op = extension(evtc.Gemm(bias_gelu, arch=arch).compile(*gelu_call(150, device))).bias_gelu
    call = gelu_call(150, device)
    gc.disable()
    try:
        y = op(*call)
        y.sum().backward()
        held = [weakref.ref(x) for x in (call[0], y)]
        del call, y
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("device", ["cpu"])
def test_another_count_of_multiprocessors_is_planned_for_and_warned_of(extension, device):
    call = (*operands(2048, 2048, 8, device), randn(2048, device=device), 1.0)
    package = extension(evtc.Gemm(bias_gelu, arch="sm_90a").compile(*call), multiprocessors=114)
    assert package._op.calls[0].schedules["inference"].steps[0]["launches"][0]["blocks"] == 114
    with pytest.warns(UserWarning, match="planned for 114 multiprocessors"):
        package.bias_gelu(*call)


@pytest.mark.parametrize("device", ["cpu"])
def test_cpu_tensors_and_another_format_are_refused(tmp_path, monkeypatch, device):
    call = gelu_call(8, device)
    compiled = evtc.Gemm(bias_gelu, arch="sm_90a").compile(*call)
    monkeypatch.syspath_prepend(compiled.export(tmp_path / "now", name="of_today"))
    with pytest.raises(ValueError, match="only on an NVIDIA GPU"):
        __import__("of_today").bias_gelu(*call)
    monkeypatch.syspath_prepend(compiled.export(tmp_path / "later", name="of_tomorrow"))
    data = tmp_path / "later/of_tomorrow/calls.jsonl.gz"
    data.write_bytes(gzip.compress(gzip.decompress(data.read_bytes()).replace(b'"format":2', b'"format":3')))
    with pytest.raises(ImportError, match="format 3"):
        __import__("of_tomorrow")
    assert "of_tomorrow" not in sys.modules


@pytest.mark.parametrize("device", ["cpu"])
def test_what_an_extension_cannot_hold_is_refused_before_any_file_is_written(tmp_path, device):
    a, b = operands(16, 16, 16, device)
    plain, relu, gelu = (evtc.Gemm(fn, arch="sm_90a") for fn in (None, torch.relu, F.gelu))
    for compiled, options, reason in [
        (evtc.Gemm().compile(a, b), {}, "CPU tensors has no kernel"),
        (plain.compile(a.double(), b.double()), {}, "float64"),
        (plain.compile(a, b, out=torch.empty_like(a)), {}, "`out=` can be exported only as a cache"),
        (plain.compile(a[:1].expand(16, 16), b), {}, "`a` is expanded"),
        (evtc.MLP(torch.relu, arch="sm_90a").compile(a, b, b), {"kind": "evt"}, "one dense product"),
        (plain.compile(a, b), {"also": [relu.compile(a, b)]}, "another function"),
        (
            gelu.compile(a, b, approximate="tanh"),
            {"also": [gelu.compile(a, b, approximate="none")]},
            "neither a tensor",
        ),
        (plain.compile(a, b), {"also": [plain.compile(a, (b, b))]}, "takes or returns other things"),
        (plain.compile(a, b), {"also": [(a, b)]}, "not tuple"),
        (plain.compile(a, b), {"name": "../up"}, "cannot be named"),
        *[(plain.compile(a, b), {"name": name}, "taken") for name in ("json", "Torch", "pip", "aten", "quantized")],
        (plain.compile(a, b), {"name": "int", "kind": "evt"}, "taken"),
        (plain.compile(a, b), {"kind": "wheel"}, "extension, evt, cache"),
        (plain.compile(a, b), {"multiprocessors": 0}, "`multiprocessors` cannot be 0"),
    ]:
        with pytest.raises(evtc.OperandError, match=re.escape(reason)):
            compiled.export(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", ["cpu"])
def test_its_arithmetic_on_numbers_is_evtcs(device):
    def outcome(function, args):
        try:
            return repr(function(*args))
        except (ArithmeticError, TypeError, ValueError):
            return "refused"

    cases = [(0,), (0.25,), (-3,), (1.5,), (7, 2), (-2.5, 0.5), (1, 0)]
    for name, function in host.FUNCTIONS.items():
        assert [outcome(numbers.FUNCTIONS[name], x) for x in cases] == [outcome(function, x) for x in cases], name


def test_block_scales_and_many_waves_of_tiles_in_a_graph(extension, device, arch, tmp_path):
    m, n = (9000, 4096) if device == "cuda" else (70, 256)
    x, weight = blocks(m, 272, rows=1, device=device), blocks(n, 272, rows=128, device=device)
    plan = evtc.Linear(swiglu, arch=arch)
    op = extension(plan.compile(x, weight)).swiglu
    assert str(inspect.signature(op)) == "(x, weight, x_scales, weight_scales)"
    results = [op(x.data, weight.data, x.scales, weight.scales)]
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append(op(x.data, weight.data, x.scales, weight.scales))
        for _ in range(2):
            results[1].fill_(torch.nan)
            graph.replay()
    assert all(torch.equal(got, plan(x, weight)) for got in results)
    with pytest.raises(evtc.OperandError, match="cannot apply block scales"):
        evtc.Linear(F.relu, arch=arch).compile(x, weight).export(tmp_path / "header", "evt")
