"""Refusals, plans, and attention under PyTorch's own machinery."""

import io
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import evtc
from tests.gradients import leaves_like
from tests.operators.attention.common import alibi, biased, eager, heads, qkv, softcap
from tests.pytorch.common import assert_same, compiled
from tests.support import randn, said


def centred(scores):
    mean = scores.mean(-1, keepdim=True)
    return scores - mean


def reshaped(scores):
    return scores.flatten(0, 1).view_as(scores)


def transposed(scores):
    return scores + scores.mT


def sliced(scores):
    return scores[..., :3]


def enlarged(scores):
    return scores + torch.ones(5, 1, 1, 1, 1)


def repeated(scores):
    return scores + torch.arange(4).repeat_interleave(2)


def compared(scores):
    return scores > 0


@pytest.mark.parametrize(
    "fn, reason",
    [
        (centred, "cannot reduce"),
        (reshaped, "changes the scores' shape"),
        (transposed, "cannot rearrange"),
        (sliced, "changes the scores' shape"),
        (enlarged, "changes the scores' shape"),
        (repeated, "this change of shape"),
        (compared, "one tensor of floats"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_modifier_that_is_not_pointwise_is_refused_at_its_line(fn, reason):
    with pytest.raises(evtc.EpilogueError, match=said(reason)) as caught:
        evtc.attention(*qkv("cpu", 8, 8), fn)
    assert (caught.value.origin.file, caught.value.origin.line) == (__file__, fn.__code__.co_firstlineno + 1)


@pytest.mark.parametrize(
    "shapes, reason",
    [
        ([(2, 3, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)], "multiple"),
        ([(2, 3, 5, 8), (2, 3, 7, 16), (2, 3, 7, 8)], "one head size"),
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 6, 8)], "one length"),
        ([(2, 3, 5, 8), (4, 3, 7, 8), (4, 3, 7, 8)], "do not broadcast"),
        ([(8,), (7, 8), (7, 8)], "2 to 5 dimensions"),
        ([(1, 1, 1, 1, 5, 8)] * 3, "2 to 5 dimensions"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, reason):
    with pytest.raises(evtc.OperandError, match=reason):
        evtc.attention(*(randn(*shape, device="cpu") for shape in shapes))


def test_other_faults_of_a_call_are_refused():
    q, k, v = qkv("cpu", 8, 8)
    wide = qkv("meta", 8, 8, widths=(264, 8))
    for reason, call in {
        "`v` is torch.float16": lambda: evtc.attention(q, k, v.half()),
        "`k` must be a tensor": lambda: evtc.attention(q, None, v),
        "`q` is a sparse": lambda: evtc.attention(q[0].to_sparse(), k, v),
        "`attn_mask` was given, but no score modifier": lambda: evtc.attention(q, k, v, attn_mask=None),
        "ambiguous": lambda: evtc.attention(q, k, v, lambda s, scale=2.0: s * scale, scale=0.5),
        "`q_offset` must be a Python int": lambda: evtc.attention(q, k, v, q_offset=1.5),
        "`q_offset` must be within": lambda: evtc.attention(q, k, v, q_offset=2**40),
        "`scale` must be a Python float": lambda: evtc.attention(q, k, v, scale=torch.ones((), requires_grad=True)),
        "no choice 'cluster'": lambda: evtc.Attention(config={"cluster": 2}),
        "head sizes up to 256": lambda: evtc.Attention(arch="sm_90a").compile(*wide),
    }.items():
        with pytest.raises(evtc.OperandError, match=reason):
            call()


def test_a_parameter_named_scale_is_passed_by_position(device):
    q, k, v = qkv(device, 70, 90)
    assert_close(
        evtc.attention(q, k, v, lambda s, scale: s * scale, 2.0, scale=0.1), evtc.attention(q, k, v, scale=0.2)
    )


@pytest.mark.parametrize("arch, kernel", [("sm_90a", "hopper"), ("sm_86", "portable")])
def test_the_kernels_compile_without_spills_and_serve_other_lengths_and_numbers(arch, kernel):
    plan = evtc.Attention(softcap, arch=arch)

    def kernels(queries, keys, cap, **options):
        built = plan.compile(*leaves_like(qkv("meta", queries, keys, widths=(128, 128))), cap, **options)
        return [each for each in (*built.kernels, *built.backward_kernels) if "attention" in each.name]

    first = kernels(4096, 4096, 30.0)
    kinds = ("forward", "keys") if kernel == "hopper" else ("forward", "queries", "keys")
    assert [each.name.split("_")[3:5] for each in first] == [[kind, kernel] for kind in kinds]
    assert all(re.search(r"__fsub_rn\(\w+, peak", each.source) for each in first[1:])
    assert not any(each.spill_bytes or "Performance Loss" in each.log for each in first)
    assert [each.name for each in kernels(778, 1026, 0.8, scale=0.3)] == [each.name for each in first]


def test_a_report_says_that_float64_has_no_kernel():
    bias = torch.empty(8, dtype=torch.float64, device="meta")
    assert "no kernel: float64" in str(evtc.Attention(biased, arch="sm_80").compile(*qkv("meta", 8, 8), bias))


def test_torch_compile_takes_a_scale_from_numpy():
    def attend(q, k, v):
        return evtc.attention(q, k, v, scale=1 / np.sqrt(8))

    inputs = qkv("cpu", 8, 8)
    assert torch.equal(torch.compile(attend, backend="eager")(*inputs), attend(*inputs))


def test_autocast(device):
    q, k, v = inputs = leaves_like(qkv(device, 70, 90, dtype=torch.float32))
    with torch.autocast(device, dtype=torch.bfloat16):
        out, lse = evtc.attention(q, k, v, softcap, 3.0, return_lse=True)
    assert lse.dtype == torch.float32
    assert_close(out, evtc.attention(*(x.bfloat16() for x in inputs), softcap, 3.0, return_lse=True)[0])
    assert all(g.dtype == torch.float32 for g in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("rows_first", [False, True])
def test_torch_compile_needs_no_new_graph_for_new_lengths_and_offsets(rows_first, device):
    def attend(q, k, v, slopes, offset):
        return evtc.attention(q, k, v, alibi, slopes, is_causal=True, q_offset=offset, scale=0.2, return_lse=True)

    traced, counter = compiled(attend, dynamic=True)
    for queries, keys in ((70, 90), (33, 140), (150, 150)):
        inputs = leaves_like(qkv(device, queries, keys, counts=(6, 3, 3), rows_first=rows_first))
        assert_same(traced, attend, *inputs, torch.rand(6, device=device, requires_grad=True), keys - queries)
    assert counter.frame_count == 1


@pytest.mark.parametrize("turned", ["", "q", "kv", "qkv"])
def test_compiled_results_and_gradients_lie_as_their_inputs_do(turned, device):
    inputs = leaves_like([heads((2,), 3, 70, 64, device, rows_first=name in turned) for name in "qkv"])
    for attend in (evtc.attention, compiled(lambda q, k, v: evtc.attention(q, k, v))[0]):
        out = attend(*inputs)
        gradients = torch.autograd.grad(out, inputs, torch.randn_like(out))
        assert [x.stride() for x in (out, *gradients)] == [x.stride() for x in (inputs[0], *inputs)]


def test_a_first_call_does_not_import_dynamo():
    call = "q = torch.randn(2, 8, 8, requires_grad=True); evtc.attention(q, q, q).sum().backward()"
    script = f"import sys, torch, evtc; {call}; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_inductor(device):
    def block(x, bias):
        q, k, v = x.sin().unflatten(-1, (3, 3, 64)).transpose(1, 3).unbind(2)
        return evtc.attention(q, k, v, biased, bias).transpose(1, 2).flatten(2)

    inputs = leaves_like([randn(2, 70, 576, device=device), randn(3, 70, 70, device=device)])
    got, want = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled(block, "inductor")[0], block))
    assert_close(got, want, atol=0.02, rtol=0.02)


def test_a_saved_export_runs(device):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return evtc.attention(q, k, v, softcap, 3.0, is_causal=True)

    inputs, file = tuple(qkv(device, 70, 90)), io.BytesIO()
    torch.export.save(torch.export.export(Attend(), inputs), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(*inputs), Attend()(*inputs))


def test_checkpointing(device):
    def attend(q, k, v):
        return evtc.attention(q, k, v, softcap, 3.0)

    inputs = leaves_like(qkv(device, 70, 90))
    assert_same(lambda *x: torch.utils.checkpoint.checkpoint(attend, *x, use_reentrant=False), attend, *inputs)


@pytest.mark.cuda
def test_a_cuda_graph_replays_with_new_data():
    inputs, graph = qkv("cuda", 70, 90), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = evtc.attention(*inputs, softcap, 3.0)
    inputs[0].normal_()
    graph.replay()
    assert torch.equal(out, evtc.attention(*inputs, softcap, 3.0))


@pytest.mark.cuda
@pytest.mark.parametrize("config", [None, "portable"])
def test_autotuning_changes_no_result(config):
    inputs, tuned = leaves_like(qkv("cuda", 300, 400)), evtc.Attention(softcap, autotune=True, config=config)
    report = str(tuned.compile(*inputs, 3.0))
    assert report.count(" autotuned: ") == (1 if "with dq" in report else 3)
    got, want = (torch.autograd.grad(y.sum(), inputs) for y in (tuned(*inputs, 3.0), eager(*inputs, softcap, 3.0)))
    assert_close(got, want, atol=0.05, rtol=0.05)
