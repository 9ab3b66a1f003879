"""`evtc.linear_cross_entropy` in its form of three GEMMs, which small tensors are made to take here."""

import contextlib
import gc
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler import cuda
from evtc.compiler.target import Interpreted, Target
from evtc.operators.loss import chunked_loss
from tests.gradients import check_against, frozen, gradients_of, leaves_like, saved_by
from tests.operators.loss.test_cross_entropy import both, forget_plans, problem, stock

ALL = True, True, False


@pytest.fixture
def forwards(monkeypatch):
    """Every call is cut into chunks of 56 rows, and at least one must be planned in this form."""
    calls, forward = [], chunked_loss.forward
    monkeypatch.setattr(chunked_loss, "chunk_rows", lambda *args: 56)
    monkeypatch.setattr(chunked_loss, "forward", lambda *args: calls.append(args[1]) or forward(*args))
    forget_plans()
    yield calls
    forget_plans()
    assert calls


def test_the_plain_loss(device, forwards):
    check_against(*both(), *problem(device)[:3])


@pytest.mark.parametrize("options", [{"softcap": 3.0}, {"label_smoothing": 0.1, "reduction": "sum"}], ids=str)
def test_options(options, device, forwards):
    check_against(*both(**options), *problem(device))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"softcap": 200}, {"ignore_index": 5}], ids=str)
@pytest.mark.parametrize(("rows", "classes", "scale"), [(70, 300, 1), (70, 37, 30), (3, 1, 1), (0, 9, 1)])
def test_in_float64(rows, classes, scale, options, forwards, monkeypatch):
    monkeypatch.setattr(chunked_loss, "suits", lambda *args: True)
    x, weight, target, bias = problem("cpu", torch.float64, rows, classes)
    inputs, weights = (x * scale, weight, target.where(target >= 0, options.get("ignore_index", -100)), bias), []
    got, want = (gradients_of(call, leaves_like(inputs), weights) for call in both(**options))
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("scale", [12, 1e3, 1e12])
@pytest.mark.parametrize("rows", [slice(None), slice(57, 58), slice(134, None)], ids=str)
def test_logits_far_above_the_targets(rows, scale, device, forwards):
    x, weight, target, _ = problem(device)
    x[rows] *= scale
    target[::5] = (x[::5].float() @ weight.float().T).argmax(-1)
    check_against(*both(), x, weight, target)


@pytest.mark.parametrize(("scale", "again"), [(1, 0), (20, 1)])
def test_only_the_first_chunk_is_computed_twice(scale, again, forwards, monkeypatch):
    x, weight, target, _ = leaves_like(problem("cpu"))
    ends, run = [], Interpreted.run

    def noting(program, tensors, numbers):
        names = [buffer.name for buffer in program.programs[0].buffers]
        if "offs" in names and "reference" in names:  # only `unnormalized_again` has both
            ends.append(bool(tensors[names.index("offs")]))
        run(program, tensors, numbers)

    monkeypatch.setattr(Interpreted, "run", noting)
    evtc.linear_cross_entropy(x * scale, weight, target)
    assert ends == [again, False, False]


@pytest.mark.parametrize("scale", [0, 1e-3, 0.1])
def test_at_the_start_of_training(scale, device, forwards):
    """The targets' terms are nearly all of each gradient, and with 128 rows eager does not round them."""
    x, weight, target, _ = problem(device, rows=128)
    target = target.clamp_min(0)
    target[:40] = 77
    check_against(*(partial(_unweighted, loss) for loss in both()), x, weight * scale, target)


def _unweighted(call, *inputs):
    """Its gradient is 1, whatever the test's own weight."""
    loss = call(*inputs)
    loss.register_hook(torch.ones_like)
    return loss


@pytest.mark.parametrize("margin", [8, 25])
def test_confident_predictions(margin, device, forwards):
    x, weight, target, _ = problem(device)
    target = target.clamp_min(0)
    weight = F.normalize(weight.float(), dim=-1).to(weight.dtype)
    x = (0.1 * x + margin * weight[target]).to(x.dtype)
    got = torch.autograd.grad(evtc.linear_cross_entropy(*(inputs := leaves_like((x, weight))), target), inputs)
    want = torch.autograd.grad(stock(*(inputs := leaves_like((x, weight), torch.float64)), target), inputs)
    assert all((ours - theirs).norm() < 0.004 * theirs.norm() for ours, theirs in zip(got, want, strict=True))


@pytest.mark.parametrize(("still", "reduction"), [((0,), "mean"), ((0, 1), "sum"), ((1, 3), "none")], ids=str)
def test_frozen_tensors(still, reduction, forwards):
    inputs = [frozen(x) if i in still else x for i, x in enumerate(problem("cpu"))]
    check_against(*both(reduction=reduction), *inputs)


def test_float32_and_layouts(device, forwards):
    x, weight, target, bias = problem(device, torch.float32)
    weight = weight.T.contiguous().T
    assert check_against(*both(), x.T.contiguous().T, weight, target, bias)[1].stride() == weight.stride()


def test_later_steps_plan_nothing_unless_a_layout_changes(forwards, monkeypatch):
    device = "cpu"
    check_against(*both(label_smoothing=0.1), *problem(device))
    with monkeypatch.context() as patch:
        patch.delattr(Target, "build")
        check_against(*both(label_smoothing=0.1), *problem(device))
    x, weight, target, bias = problem(device)
    check_against(*both(label_smoothing=0.1), torch._neg_view(x), weight, target, bias)
    check_against(*both(label_smoothing=0.1), x, weight, target.repeat_interleave(2)[::2], bias)


def test_more_chunks_build_no_more_programs(forwards, monkeypatch):
    built, build, counts = [], Target.build, []
    monkeypatch.setattr(Target, "build", lambda *args, **kwargs: built.append(None) or build(*args, **kwargs))
    for rows in (3 * 56, 12 * 56):
        built.clear()
        both()[0](*leaves_like(problem("cpu", rows=rows, classes=150))).backward()
        counts.append(len(built))
    assert counts[0] == counts[1]


def test_threads_share_the_planned_steps(device, forwards):
    def step(inputs):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            found = torch.autograd.grad(evtc.linear_cross_entropy(*inputs), inputs[:2])
            return [each.cpu() for each in found]

    problems = [leaves_like(problem(device)[:3]) for _ in range(8)]
    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(step, problems)), list(map(step, problems)), rtol=0, atol=0)


def test_autocast(device, forwards):
    def step(loss, *inputs):
        with torch.autocast(device, torch.bfloat16):
            return loss(*inputs)

    check_against(*(partial(step, loss) for loss in both()), *problem(device, torch.float32)[:3], floor=1e-3)


def test_masked_classes_and_ignored_rows(device, forwards):
    x, weight, target, bias = problem(device)
    bias[300:700] = -math.inf
    check_against(*both(), x, weight, target.clamp_max(299), bias)
    check_against(*both(), x, weight, target, bias)  # the loss is infinite, and its gradients are not
    loss, gradients = gradients_of(both()[0], leaves_like((x, weight, torch.full_like(target, -100))), [])
    assert loss[0].isnan() and not any(g.any() for g in gradients)


def test_a_retained_graph_gives_the_same_bits_again(device, forwards):
    x, weight, target, _ = leaves_like(problem(device))
    loss = evtc.linear_cross_entropy(x, weight, target)
    first, second = (torch.autograd.grad(loss * scale, (x, weight), retain_graph=True) for scale in (2**14, 1))
    assert all(torch.equal(a, 2**14 * b) for a, b in zip(first, second, strict=True))


def test_the_calls_that_keep_four_gemms(forwards):
    def saves_sums(dtype=torch.bfloat16, **options):
        return len(saved_by(both(**options)[0], *leaves_like(problem("cpu", dtype, 9, 20)))[1]) > 2

    assert saves_sums()
    assert not any([saves_sums(torch.float16), saves_sums(reduction="none"), saves_sums(label_smoothing=0.9)])
    assert not saves_sums(label_smoothing=0.1, softcap=3.0)
    with torch.no_grad():
        saves_sums()
    assert len(forwards) == 1


def test_compiled_for_any_rows(forwards):
    def fn(x, weight, target, bias, smoothing):
        return evtc.linear_cross_entropy(x, weight, target, linear_bias=bias, label_smoothing=smoothing) / 4

    torch.compiler.reset()
    traced = torch.compile(fn, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, smoothing in ((70, 0.1), (30, 0.2), (30, 0.9)):
        inputs, weights = (*problem("cpu", rows=rows, classes=150), smoothing), []
        got, want = (gradients_of(call, leaves_like(inputs), weights) for call in (traced, fn))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert len(forwards) == 4


def test_rows_that_a_mask_selects_twice(forwards):
    def fn(x, weight, target, other):
        return evtc.linear_cross_entropy(x[target >= 0], weight, target[other >= 0])

    torch.compiler.reset()
    x, weight, target, _ = problem("cpu", rows=70, classes=150)
    traced, weights = torch.compile(fn, fullgraph=True, backend="aot_eager"), []
    got, want = (gradients_of(call, leaves_like((x, weight, target, target.clone())), weights) for call in (traced, fn))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="Runtime assertion"):
        traced(*leaves_like((x, weight, target, target.abs())))


@pytest.mark.cuda
def test_a_cuda_graph_decides_anew_which_rows_to_compute_again(forwards):
    x, weight, target, _ = leaves_like(problem("cuda"))

    def step():
        return torch.autograd.grad(evtc.linear_cross_entropy(x, weight, target), (x, weight))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    for scale in (1, 64, 1 / 64):
        x.detach().mul_(scale)
        graph.replay()
        assert all(map(torch.equal, got, step())) and got[1].isfinite().all()


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_which_sizes_take_chunks():
    assert chunked_loss.chunk_rows(meta(16384, 768), meta(50304, 768), ALL) // 128 * 3 * 2 == 132  # one whole wave
    assert not chunked_loss.chunk_rows(meta(16384, 4096), meta(128256, 4096), ALL)  # the weight's sum is too large
    assert chunked_loss.chunk_rows(meta(16384, 4096), meta(128256, 4096), (True, False, False))
    assert not chunked_loss.chunk_rows(meta(512, 64), meta(1000, 64), ALL)


@pytest.mark.parametrize(("rows", "classes"), [(16384, 50304), (12288, 50257), (8704, 50304)])
def test_the_schedules_leave_room_for_the_allocator(rows, classes, monkeypatch):
    def unbuilt(program, *args):
        scratch = sum(x.span * x.dtype.itemsize for x in cuda._expand(program)[0].temporaries)
        return SimpleNamespace(kernels=(), report=(), workspace_bytes=scratch)

    def peak(schedule, given):
        sizes = {slot: x.span * x.dtype.itemsize for slot, x in enumerate(schedule.slots)}
        spans = {i: (0, b) if i in given else (a, b) for i, (a, b) in schedule.lifetimes().items()}
        own = [*given, *(slot for slot in spans if slot >= schedule.given)]
        return max(
            sum(sizes[slot] for slot in own if spans[slot][0] <= time <= spans[slot][1])
            + (step.program.workspace_bytes if hasattr(step, "program") else 0)
            for time, step in enumerate(schedule.steps)
        )

    monkeypatch.setattr(cuda, "build", unbuilt)
    x, weight = meta(rows, 768).requires_grad_(), meta(classes, 768).requires_grad_()
    assert chunked_loss.suits("mean", x, weight, ALL)
    planned = evtc.fuse(both()[0], arch="sm_90a").compile(x, weight, meta(rows).long()).request.planned()
    saved = [slot for slot in range(planned.backward.given) if planned.backward.slots[slot].dtype == torch.float32]
    most = max(peak(planned.forward, ()), peak(planned.backward, saved))
    assert most - x.nbytes - weight.nbytes + 4 * 2**20 < 0.25 * 2 * rows * classes


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "classes"), [(16384, 50304), (12288, 50257)])
def test_the_memory_of_a_step(rows, classes, chosen_kernel, monkeypatch):
    if chosen_kernel == "portable":
        monkeypatch.setattr(chunked_loss, "tile_width", lambda x: 64)  # as on the GPUs that get that kernel
    gc.collect()  # or an earlier test's tensors could be freed in the step
    x, weight = (torch.randn(n, 768, device="cuda").div(5).bfloat16().requires_grad_() for n in (rows, classes))
    target = torch.randint(classes, (rows,), device="cuda")
    assert chunked_loss.suits("mean", x, weight, ALL)
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(evtc.linear_cross_entropy(x, weight, target), (x, weight))
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 0.25 * 2 * rows * classes
    del gradients
