"""`evtc.linear_cross_entropy` in its form of three GEMMs, which small tensors are made to take here."""

import contextlib
import gc
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler.target import Target
from evtc.operators.loss.sizes import Problem
from tests.gradients import check_against, frozen, gradients_of, leaves_like, saved_by
from tests.operators.loss.common import both, cost_of, meta, problem, small_chunks, stock

EITHER = pytest.mark.parametrize("recompute", [None, False], ids=["in chunks", "stored"])


@pytest.fixture
def factored():
    with small_chunks() as forms:
        yield
    assert all(form.startswith("factored") for form in forms)


@EITHER
def test_the_plain_loss(device, recompute, factored):
    check_against(*both(recompute=recompute), *problem(device)[:3])


@pytest.mark.parametrize("options", [{"softcap": 3.0}, {"label_smoothing": 0.1, "reduction": "sum"}], ids=str)
@EITHER
def test_options(options, device, recompute, factored):
    check_against(*both(recompute=recompute, **options), *problem(device))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"softcap": 200}, {"ignore_index": 5}], ids=str)
@pytest.mark.parametrize(("rows", "classes", "scale"), [(70, 300, 1), (70, 37, 30), (3, 1, 1), (0, 9, 1)])
@EITHER
def test_in_float64(rows, classes, scale, options, recompute, factored):
    x, weight, target, bias = problem("cpu", torch.float64, rows, classes)
    inputs, weights = (x * scale, weight, target.where(target >= 0, options.get("ignore_index", -100)), bias), []
    got, want = (gradients_of(call, leaves_like(inputs), weights) for call in both(recompute=recompute, **options))
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("scale", [12, 1e3, 1e12])
@pytest.mark.parametrize("rows", [slice(None), slice(57, 58), slice(134, None)], ids=str)
def test_logits_far_above_the_targets(rows, scale, device, forwards):
    x, weight, target, _ = problem(device)
    x[rows] *= scale
    target[::5] = (x[::5].float() @ weight.float().T).argmax(-1)
    check_against(*both(), x, weight, target)
    if rows == slice(None):  # where one row is most of the gradient, eager's error is luck
        check_against(*both(recompute=False), x, weight, target)


@pytest.mark.parametrize("scale", [0, 1e-3, 0.1])
@EITHER
def test_at_the_start_of_training(scale, device, recompute, factored):
    """The targets' terms are nearly all of each gradient, and with 128 rows eager does not round them."""
    x, weight, target, _ = problem(device, rows=128)
    target = target.clamp_min(0)
    target[:40] = 77
    check_against(*(partial(_unweighted, loss) for loss in both(recompute=recompute)), x, weight * scale, target)


def _unweighted(call, *inputs):
    """Its gradient is 1, whatever the test's own weight."""
    loss = call(*inputs)
    loss.register_hook(torch.ones_like)
    return loss


@pytest.mark.parametrize("margin", [8, 25])
@EITHER
def test_confident_predictions(margin, device, recompute, factored):
    x, weight, target, _ = problem(device)
    target = target.clamp_min(0)
    weight = F.normalize(weight.float(), dim=-1).to(weight.dtype)
    x = (0.1 * x + margin * weight[target]).to(x.dtype)
    got = torch.autograd.grad(
        evtc.linear_cross_entropy(*(inputs := leaves_like((x, weight))), target, recompute=recompute), inputs
    )
    want = torch.autograd.grad(stock(*(inputs := leaves_like((x, weight), torch.float64)), target), inputs)
    assert all((ours - theirs).norm() < 0.004 * theirs.norm() for ours, theirs in zip(got, want, strict=True))


@pytest.mark.parametrize(("still", "reduction"), [((0,), "mean"), ((0, 1), "sum"), ((1, 3), "none")], ids=str)
@EITHER
def test_frozen_tensors(still, reduction, recompute, factored):
    inputs = [frozen(x) if i in still else x for i, x in enumerate(problem("cpu"))]
    check_against(*both(reduction=reduction, recompute=recompute), *inputs)


@EITHER
def test_float32_and_layouts(device, recompute, factored):
    x, weight, target, bias = problem(device, torch.float32)
    weight = weight.T.contiguous().T
    assert (
        check_against(*both(recompute=recompute), x.T.contiguous().T, weight, target, bias)[1].stride()
        == weight.stride()
    )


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


@EITHER
def test_masked_classes_and_ignored_rows(device, recompute, factored):
    x, weight, target, bias = problem(device)
    bias[300:700] = -math.inf
    check_against(*both(recompute=recompute), x, weight, target.clamp_max(299), bias)
    check_against(
        *both(recompute=recompute), x, weight, target, bias
    )  # the loss is infinite, and its gradients are not
    loss, gradients = gradients_of(
        both(recompute=recompute)[0], leaves_like((x, weight, torch.full_like(target, -100))), []
    )
    assert loss[0].isnan() and not any(g.any() for g in gradients)


@EITHER
def test_a_retained_graph_gives_the_same_bits_again(device, recompute, factored):
    x, weight, target, _ = leaves_like(problem(device))
    loss = evtc.linear_cross_entropy(x, weight, target, recompute=recompute)
    first, second = (torch.autograd.grad(loss * scale, (x, weight), retain_graph=True) for scale in (2**14, 1))
    assert all(torch.equal(a, 2**14 * b) for a, b in zip(first, second, strict=True))


def test_the_form_of_each_call(forwards):
    def form(dtype=torch.bfloat16, **options):
        both(**options)[0](*leaves_like(problem("cpu", dtype, 9, 20)))
        return forwards[-1]

    assert form() == form(weight=torch.rand(20)) == "factored early"
    assert form(torch.float16) == form(reduction="none") == form(recompute=True) == "recomputed"
    assert form(label_smoothing=0.9) == form(label_smoothing=0.1, softcap=3.0) == "early"
    assert form(recompute=False, reduction="none") == "factored stored"
    assert form(torch.float16, recompute=False) == "stored"
    with torch.no_grad():
        assert form() == "recomputed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_fastest_form_saves_one_value_a_logit(dtype, device):
    inputs = problem(device, dtype)
    check_against(*both(recompute=False), *inputs)
    saved = saved_by(both(recompute=False)[0], *leaves_like(inputs))[1]
    assert 2 * 135 * 1003 < sum(x.nbytes for x in saved) < 2.1 * 135 * 1003


@pytest.mark.parametrize("recompute", [None, True, False])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "none"}], ids=str)
def test_class_weights(options, recompute, device):
    def call(loss, x, head, target, bias, weight):
        return loss(x, head, target, linear_bias=bias, weight=weight, recompute=recompute, **options)

    with small_chunks():
        inputs = *problem(device, classes=300), frozen(torch.rand(300, device=device).bfloat16())
        check_against(partial(call, evtc.linear_cross_entropy), partial(call, stock), *inputs)


def test_a_tiny_gradient_of_a_large_loss_in_the_fastest_form(device):
    x, weight, target, _ = problem(device)
    calls = (lambda *inputs, call=call: call(*inputs) * 2.0**-70 for call in both(recompute=False))
    check_against(*calls, x * 6, weight, target)


def test_compiled_for_any_rows(forwards):
    def fn(x, weight, target, bias, smoothing):
        return evtc.linear_cross_entropy(x, weight, target, linear_bias=bias, label_smoothing=smoothing) / 4

    torch.compiler.reset()
    traced = torch.compile(fn, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, smoothing in ((70, 0.1), (30, 0.2), (30, 0.9)):
        inputs, weights = (*problem("cpu", rows=rows, classes=150), smoothing), []
        got, want = (gradients_of(call, leaves_like(inputs), weights) for call in (traced, fn))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert forwards == ["factored early"] * 4 + ["early"] * 2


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


@pytest.mark.parametrize("scale", [200, 800])
def test_the_weights_gradient_is_rounded_once_where_the_other_classes_underflow(scale, device):
    _, weight, target, _ = problem(device)
    weight = F.normalize(weight.float(), dim=-1).to(weight.dtype)
    inputs, weights = (scale * weight[target], weight, target), []
    ours, theirs = both(recompute=False, label_smoothing=0.1)
    got = gradients_of(ours, leaves_like(inputs), weights)[1][1]
    want = gradients_of(theirs, leaves_like(inputs, torch.float64), weights)[1][1]
    assert (got - want).norm() < 1.1 * (want.to(got.dtype) - want).norm()


def test_which_sizes_take_chunks():
    def rows(m, n, k, is_frozen=False):
        return Problem(m, n, 2, k, 0 if is_frozen else k).rows_with_gradients(2)

    assert rows(16384, 50304, 768) // 128 * 3 * 2 == 132  # one whole wave
    assert not rows(16384, 128256, 4096) and not rows(512, 1000, 64)  # the weight's sum is too large
    for n, k, *fewest in [(50304, 768, 8704, 5376), (151936, 896, 8448, 2560), (128256, 2048, 22528, 2560)]:
        assert all(rows(m, n, k, is_frozen) for is_frozen, m in enumerate(fewest))


@pytest.mark.parametrize(
    ("rows", "classes", "gemms"), [(16384, 50304, 3), (12288, 50257, 3), (8704, 50304, 3), (4096, 50257, 4)]
)
def test_the_schedules_leave_room_for_the_allocator(rows, classes, gemms, unbuilt):
    x, weight = meta(rows, 768).requires_grad_(), meta(classes, 768).requires_grad_()
    held, work = cost_of(evtc.fuse(both()[0], arch="sm_90a"), x, weight, meta(rows).long())
    assert held + 4 * 2**20 * (gemms == 3) < 0.25 * 2 * rows * classes and work == gemms * rows * weight.numel()


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "classes"), [(16384, 50304), (12288, 50257)])
def test_the_memory_of_a_step(rows, classes):
    gc.collect()  # or an earlier test's tensors could be freed in the step
    x, weight = (torch.randn(n, 768, device="cuda").div(5).bfloat16().requires_grad_() for n in (rows, classes))
    target = torch.randint(classes, (rows,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(evtc.linear_cross_entropy(x, weight, target), (x, weight))
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 0.25 * 2 * rows * classes
    del gradients
