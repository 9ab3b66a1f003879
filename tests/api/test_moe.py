"""`evtc.moe`, against a loop over the experts."""

import functools
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from evtc.compiler import cuda
from evtc.epilogues import swiglu
from evtc.frontend.spec import PerGroup, PerRow
from evtc.runtime.cache import compile_kernels
from evtc.tools.bench.functions import quantised_swiglu
from tests.api.test_scaled import blocks, values
from tests.gradients import check_against, frozen, saved_by
from tests.op_cases import cases, plain
from tests.support import assert_accurate, poisoned, randn, said

T, K, HIDDEN, E, TOP = 75, 40, 24, 5, 3
SCALED = (T, 272, 1), (E, 512, 272, 128), (E, 144, 256, 128)  # x, w1 and w2, each with the rows of its blocks


def loop(x, w1, w2, experts, weights, fn, /, *args, then=None):
    """What `evtc.moe` means."""
    w1 = torch.cat(w1, 1) if isinstance(w1, tuple) else w1
    results = []
    for e in range(len(w2)):
        tokens, choices = torch.where(experts == e)

        def own(t, e=e, tokens=tokens):
            return t.tensor[e] if type(t) is PerGroup else t.tensor[tokens] if type(t) is PerRow else t

        y = F.linear(fn(F.linear(x[tokens], w1[e]), *map(own, args)).to(w2.dtype), w2[e])
        if isinstance(then, functools.partial):
            y = then.func(y, **{name: own(t) for name, t in then.keywords.items()})
        elif then is not None:
            y = then(y)
        y = y * weights[tokens, choices, None]
        results.append(y.new_zeros(*experts.shape, y.shape[1]).index_put((tokens, choices), y))
    return sum(results).sum(1).to(x.dtype)


def layer(device, dtype=torch.bfloat16, tokens=T, groups=E, top=TOP):
    """x, w1, w2, experts and weights. Expert 1 gets no token, and some choices are of no expert."""
    draw = functools.partial(randn, device=device, dtype=dtype)
    experts = torch.randint(groups + 1, (tokens, top), device=device)
    w1, w2 = draw(groups, 2 * HIDDEN, K, scale=K**-0.5), draw(groups, K, HIDDEN, scale=HIDDEN**-0.5)
    return draw(tokens, K), w1, w2, experts.masked_fill(experts == 1, 0), draw(tokens, top).sigmoid()


def check(call, *inputs, ours=evtc.moe):
    """`call(moe, *inputs)`."""
    return check_against(functools.partial(call, ours), functools.partial(call, loop), *inputs)


def gated(moe, *inputs):
    return moe(*inputs, swiglu)


def clamped(y, bias, limit):
    gate, up = (y + bias)[:, ::2].clamp(max=limit), (y + bias)[:, 1::2].clamp(-limit, limit)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def biased(y, bias):
    return y + bias


def with_biases(moe, x, w1, w2, experts, weights, b1, b2):
    then = functools.partial(biased, bias=evtc.per_group(b2))
    return moe(x, w1.mT, w2.mT, experts, weights, clamped, evtc.per_group(b1), 7.0, then=then)


def biased_layer(device, dtype=torch.bfloat16):
    x, w1, w2, *routing = layer(device, dtype)
    biases = (randn(E, n, device=device, dtype=dtype) for n in (2 * HIDDEN, K))
    return x, w1.mT.contiguous(), w2.mT.contiguous(), *routing, *biases


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_values_and_gradients(dtype, device):
    check(gated, *layer(device, dtype))


def test_biases_and_transposed_weights(device):
    check(with_biases, *biased_layer(device))


def test_a_tuple_of_weights_and_a_norm_after(device):
    x, w1, w2, experts, weights = layer(device, torch.float32)

    def call(moe, x, gate, up, w2, weights, gain):
        return moe(x, (gate, up), w2, experts.int(), weights, swiglu, then=lambda y: F.rms_norm(y, (K,), gain))

    check(call, x, *(part.contiguous() for part in w1.chunk(2, 1)), w2, weights, x[0])


FUNCTIONS = cases("""
    y; y.relu(); F.gelu(y + w) * s; y.tanh() * w; y.softmax(-1); F.rms_norm(y, y.shape[1:], w); y - y.mean(0)
    y.float().sigmoid() * y; y / y.abs().amax(1, keepdim=True).detach(); y * w[evtc.rows(y) % 7]; y * s + w; w - y
""")


@pytest.mark.parametrize("seed", range(len(FUNCTIONS)))
def test_any_pair_of_functions(seed):
    draw = random.Random(seed)
    texts, dtype = (
        (FUNCTIONS[seed], draw.choice(FUNCTIONS)),
        draw.choice([torch.bfloat16, torch.float16, torch.float32]),
    )
    x, w1, w2, experts, weights = layer("cpu", dtype, 300)

    def call(moe, x, w1, w2, weights, w, v):
        first, second = (plain(text, "y, w, s") if moe is loop else function_of(text) for text in texts)
        return moe(x, w1, w2, experts, weights, first, w, 0.75, then=functools.partial(second, w=v, s=1.5))

    check(call, x, w1[:, :HIDDEN], w2, weights, x[0, :HIDDEN].clone(), x[1].clone())


def function_of(text):
    return evtc.epilogue(f"def case(y, w, s):\n    return {text}")


def test_functions_that_round_to_8_bits(device):
    def rounded(y):
        return y.to(torch.float8_e4m3fn)

    x, _, _, experts, weights = layer(device)
    x, weights, w = x.float(), weights.float(), torch.eye(K, device=device).repeat(E, 1, 1)
    want = rounded(x).float() * (weights * (experts < E)).sum(1, keepdim=True)
    assert_close(evtc.moe(x, w, w, experts, weights, rounded), want, rtol=1e-4, atol=1e-5)
    assert_close(evtc.moe(x, w, w, experts, weights, None, then=rounded), want, rtol=1e-4, atol=1e-5)


def scaled_layer(device):
    x, w1, w2 = (blocks(*shape, rows=rows, device=device) for *shape, rows in SCALED)
    return x, w1, w2, *layer(device, torch.float32)[3:]


def assert_near(got, want):
    """A few of the hidden layer's values lie so near a tie of fp8 that the accumulator's last bits decide."""
    assert (got.double() - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("is_nested", [False, True])
def test_block_scales(is_nested, device):
    def ours(x, w1, w2, experts, weights):
        return evtc.moe(x, w1, w2, experts, weights, quantised_swiglu, then=lambda y: y.bfloat16())

    *operands, experts, weights = scaled_layer(device)
    exact = weights.double().requires_grad_()
    want = loop(*map(values, operands), experts, exact, lambda y: quantised_swiglu(y).dequantize())
    with poisoned():
        got = (evtc.fuse(ours) if is_nested else ours)(*operands, experts, weights.requires_grad_())
    assert got.dtype == torch.bfloat16
    assert_near(got, want)
    assert_near(*torch.autograd.grad([got, want], [weights, exact], [got.detach(), got.detach().double()]))


def test_what_block_scales_do_not_go_with():
    x, w1, w2, *routing = scaled_layer("cpu")
    refused = {
        "block scales were given for `w1`, `w2`": (x.dequantize(), w1, w2, quantised_swiglu),
        r"given for `x`, `w1\[0\]`, `w1\[1\]`, `w2`": (x, (w1, w1), w2, quantised_swiglu),
        "blocks of 128 tokens": (evtc.scaled(x.data, x.scales[:1]), w1, w2, quantised_swiglu),
        "`w2` is torch.int8": (x, w1, evtc.scaled(w2.data.view(torch.int8), w2.scales), quantised_swiglu),
        "must return evtc.scaled": (x, w1, w2, swiglu),
    }
    for reason, (*operands, fn) in refused.items():
        with pytest.raises(evtc.EvtcError, match=said(reason)):
            evtc.moe(*operands, *routing, fn)


def test_an_adapter_for_each_expert():
    def adapted(y, x, a, b):
        return swiglu(y + (x @ a.T) @ b.T)

    def call(moe, x, w1, w2, experts, weights, a, b):
        return moe(x, w1, w2, experts, weights, adapted, evtc.per_row(x), evtc.per_group(a), evtc.per_group(b))

    x, w1, w2, *routing = layer("cpu", torch.float32)
    check(call, x, frozen(w1), frozen(w2), *routing, torch.randn(E, 4, K) / 8, torch.randn(E, 2 * HIDDEN, 4))


@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(wanted):
    x, w1, w2, experts, weights = layer("cpu")
    for position, t in enumerate((x, w1, w2, weights)):
        position == wanted or frozen(t)
    check(gated, x, w1, w2, experts, weights)


@pytest.mark.parametrize("options", [{"precise": True}, {"recompute": True}, {"recompute": False, "precise": True}])
def test_options(options):
    plan = evtc.MoE(clamped, **options)
    check(with_biases, *biased_layer("cpu"), ours=lambda *inputs, then: plan(*inputs[:5], *inputs[6:], then=then))


@pytest.mark.parametrize(("tokens", "groups", "top"), [(0, E, TOP), (1, 1, 1), (T, E, 0), (700, 300, TOP)])
def test_sizes(tokens, groups, top, device):
    """The last takes several thread blocks to sort, and has more experts than one has threads."""
    x, w1, w2, experts, weights = layer(device, torch.float32, tokens, groups, top)
    with poisoned():
        got = evtc.moe(x, w1, w2, experts.T.contiguous().T, weights, swiglu)
    want = loop(x.double(), w1.double(), w2.double(), experts, weights.double(), swiglu)
    assert_close(got, want.float(), rtol=1e-4, atol=1e-5)
    if device == "cpu" and groups < 10:
        check(gated, x, w1, w2, experts, weights)


@pytest.mark.parametrize("expert", [2, E])
def test_every_token_on_one_expert_or_on_none(expert, device):
    x, w1, w2, experts, weights = layer(device)
    gradients = check(gated, x, w1, w2, torch.full_like(experts, expert), weights)
    assert not gradients[1][:2].any() and not gradients[2][3:].any()


def test_a_choice_of_no_expert_hides_a_nan(device):
    x, w1, w2, experts, weights = layer(device)
    experts[0], x[0], weights[0] = E, torch.nan, torch.nan
    assert all(g.isfinite().all() for g in check(gated, x, w1, w2, experts, weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_only_the_first_product_and_the_routes_are_saved(dtype):
    inputs = [x.requires_grad_(x.is_floating_point()) for x in biased_layer("cpu", dtype)]
    _, saved = saved_by(functools.partial(with_biases, evtc.moe), *inputs)
    assert [x.shape for x in saved if x.is_floating_point()] == [(T * TOP, 2 * HIDDEN)]
    assert sum(x.nbytes for x in saved if not x.is_floating_point()) == 4 * (3 * T * TOP + E)


def test_a_step_has_six_products():
    inputs = [x.to("meta").requires_grad_(x.is_floating_point()) for x in layer("cpu")]
    with cuda.drafting():
        compiled = evtc.MoE(swiglu, arch="sm_90a").compile(*inputs)
    assert [sum("hopper" in x.name for x in each) for each in (compiled.kernels, compiled.backward_kernels)] == [2, 4]
    (hidden,) = [step for step in compiled.backward_steps if f"bfloat16[{T * TOP}, {HIDDEN}]" in step]
    copies = [line for line in (*compiled.choices, *compiled.backward_choices) if "copies" in line]
    assert copies == ["copies the gathered rows of x"]  # for the gradient of w1, whose B they are
    assert sum(f"bfloat16[{T * TOP}, {K}]" in step for step in (*compiled.steps, *compiled.backward_steps)) == 2
    assert "hopper" in hidden and f"bfloat16[{T * TOP}, {2 * HIDDEN}]" in hidden and f"[{T * TOP}, 1]" in hidden


def wide_layer():
    shapes = (8192, 4096), (8, 7168, 4096), (8, 4096, 3584), (8192, 2)
    x, w1, w2, weights = (torch.empty(x, dtype=torch.bfloat16, device="meta", requires_grad=True) for x in shapes)
    return x, w1, w2, weights.detach().long(), weights


def test_wide_experts_share_one_copy_of_the_gradient():
    with cuda.drafting() as drafts:
        compiled = evtc.MoE(swiglu, arch="sm_90a").compile(*wide_layer())
    assert not any("Gathered" in source for _, (_, source) in drafts)
    assert sum("grad_output0" in step for step in compiled.backward_steps) == 1


@pytest.mark.parametrize("precise", [False, True])
def test_the_backward_epilogue_keeps_its_mmas_pipelined(precise):
    """With exact arithmetic, it is too long to unroll."""
    plan = evtc.MoE(swiglu, arch="sm_90a", precise=precise, config={"tile_m": 128, "tile_n": 128, "pingpong": True})
    with cuda.drafting() as drafts:
        plan.compile(*wide_layer())
    sources = [(name, source) for _, (name, source) in drafts if "silu_slope" in source]
    (kernel,) = compile_kernels(sources, "sm_90a")
    assert "serialized" not in kernel.log and not kernel.spill_bytes


def test_the_sort_compiles():
    inputs = [x.to("meta") for x in layer("cpu", tokens=700)]
    with cuda.drafting() as drafts:
        evtc.MoE(swiglu, arch="sm_80").compile(*inputs)
    sources = [(name, source) for _, (name, source) in drafts if "sorting.cuh" in source]
    assert [kernel.spill_bytes for kernel in compile_kernels(sources, "sm_80")] == [0, 0]


def test_a_kernel_always_gets_the_same_shared_memory():
    plan, found = evtc.MoE(swiglu, arch="sm_90a"), set()
    for groups in (1, E, 3000):
        with cuda.drafting():
            request = plan.compile(*(x.to("meta") for x in layer("cpu", groups=groups))).request
            ((generated, _),) = request.planned().forward.steps[0].program.built
        assert generated.shared_bytes >= 4 * (groups + 9)
        found.add((generated.source, generated.shared_bytes))
    assert len(found) == len(dict(found)) == 2


def block(moe, x, router, w1, w2, b1, b2):
    weights, experts = F.linear(x, router).softmax(-1).topk(TOP)
    y = with_biases(moe, x, w1, w2, experts, weights / weights.sum(-1, keepdim=True), b1, b2)
    return x + F.gelu(y)


def test_inside_a_function_with_its_router(device):
    x, w1, w2, _, _, b1, b2 = biased_layer(device, torch.float32)
    inputs = x, randn(E, K, device=device, dtype=torch.float32, scale=0.2), w1, w2, b1, b2
    fused = evtc.fuse(lambda *inputs: block(evtc.moe, *inputs))
    check_against(fused, functools.partial(block, loop), *inputs)
    _, saved = saved_by(fused, *(x.requires_grad_() for x in inputs))
    assert (T * TOP, K) not in [x.shape for x in saved]


def test_dropout_is_the_same_in_the_backward_and_differs_between_the_layers():
    x, w = torch.ones(T, K, requires_grad=True), torch.eye(K).repeat(E, 1, 1).requires_grad_()
    experts, weights = torch.randint(E, (T, 1)), torch.ones(T, 1, requires_grad=True)
    y = evtc.moe(x, w, w.detach(), experts, weights, lambda h: F.dropout(h * h, 0.5), then=lambda h: F.dropout(h, 0.5))
    y.sum().backward()
    assert 0.2 < (y != 0).float().mean() < 0.3
    assert_close((x.grad, weights.grad), (2 * y, y.sum(1, keepdim=True)))


def test_autocast_keeps_the_dtype_of_x(device):
    inputs = layer(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        got, baseline = evtc.moe(*inputs, swiglu), loop(*inputs, swiglu)
    assert_accurate(got, loop(*(x.double() if x.is_floating_point() else x for x in inputs), swiglu), baseline)


def test_new_sizes_and_a_pickled_plan():
    plan = pickle.loads(pickle.dumps(evtc.MoE(swiglu)))
    for tokens in (20, 31, 47, 64):
        check(gated, *layer("cpu", torch.float32, tokens), ours=lambda *inputs: plan(*inputs[:5]))


def test_under_torch_compile():
    compiled = torch.compile(
        functools.partial(with_biases, evtc.moe), backend="aot_eager", fullgraph=True, dynamic=True
    )
    check_against(compiled, functools.partial(with_biases, loop), *biased_layer("cpu"))


@pytest.mark.cuda
def test_a_cuda_graph_is_replayed_with_new_routing():
    x, w1, w2, experts, weights = layer("cuda")
    leaves, g = [t.requires_grad_() for t in (x, w1, w2, weights)], torch.randn_like(x)

    def step():
        y = evtc.moe(x, w1, w2, experts, weights, swiglu)
        return y.detach(), *torch.autograd.grad(y, leaves, g)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    experts.copy_(torch.randint_like(experts, E + 1))
    graph.replay()
    assert_close(replayed, step(), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [-1, E + 1])
def test_an_index_out_of_range(bad):
    x, w1, w2, experts, weights = layer("cpu")
    experts[-1, -1] = bad
    with pytest.raises(IndexError, match=f"the index {bad}, which is out of range"):
        evtc.moe(x, w1, w2, experts, weights, swiglu)


def route_badly(bad):
    x, w1, w2, experts, weights = layer("cuda")
    for _ in range(2):
        evtc.moe(x, w1, w2, experts, weights, swiglu)
        torch.cuda.synchronize()
        print("finished", flush=True)
        experts[-1, -1] = bad


@pytest.mark.cuda
def test_an_index_out_of_range_stops_the_gpu():
    """In a process of its own, since its context is lost."""
    code = "from tests.api.test_moe import route_badly; route_badly(2**32)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert done.stdout.count("finished") == 1 and "an expert's index" in done.stdout + done.stderr, done.stderr


def test_refusals():
    x, w1, w2, experts, weights = inputs = layer("cpu")
    changed = {
        r"`x` is \(1, 75, 40\)": (0, x[None]),
        r"`w1` is \(5, 40, 48\), but `x` has rows of 40": (1, w1.mT),
        r"`w1\[1\]` has 4 experts": (1, (w1, w1[1:])),
        "`w1` is empty": (1, ()),
        r"`w2` is \(5, 24, 40\), but the function gives rows of 24": (2, w2.mT),
        "`w2` is torch.float32": (2, w2.float()),
        "`experts` is torch.bfloat16": (3, weights),
        "`x` has 75 tokens": (3, experts[1:]),
        r"`weights` is \(75, 1\)": (4, weights[:, :1]),
        "`weights` must be a tensor": (4, 1.0),
    }
    for reason, (position, value) in changed.items():
        with pytest.raises(evtc.OperandError, match=said(reason)):
            evtc.moe(*inputs[:position], value, *inputs[position + 1 :], swiglu)
    functions = {
        "must return one tensor": (lambda y: y.chunk(2, -1),),
        "a row for each token": (lambda y: y.sum(0, keepdim=True),),
        "pass evtc.per_row": (lambda y, t: swiglu(y) * t, weights[:, :1]),
        "has 74 rows, but `x` has 75": (lambda y, t: swiglu(y) * t, evtc.per_row(weights[1:, :1])),
        "has 4 groups": (lambda y, t: swiglu(y) * t, evtc.per_group(w2[1:, 0])),
    }
    for reason, function in functions.items():
        with pytest.raises(evtc.EvtcError, match=said(reason)):
            evtc.moe(*inputs, *function)
