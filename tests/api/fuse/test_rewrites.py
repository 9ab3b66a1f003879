"""That each rewrite happens, and keeps the promise of accuracy."""

import re

import pytest
import torch
from torch import nn

import evtc
from tests.api.fuse import models
from tests.api.fuse.models import BLOCKS, NORMS, ROWS, functional, hugging_face, joined, separate, tensors_of
from tests.api.fuse.programs import WIDE
from tests.gradients import check_against, frozen, gradients_of, leaves_like, saved_by
from tests.support import poisoned, randn

FEW_DOMINATE = 32  # draws


def assert_errors_within(factor, ours, theirs, draw, draws=1):
    """Of each output and gradient, as root mean squares over the draws. `draw()` gives the arguments."""
    squares = 0
    for _ in range(draws):
        inputs, weights = draw(), []
        baseline = gradients_of(theirs, leaves_like(inputs), weights)
        want = gradients_of(theirs, leaves_like(inputs, torch.float64), weights)
        with poisoned():
            got = gradients_of(ours, leaves_like(inputs), weights)
        results = list(zip(*([*outputs, *gradients] for outputs, gradients in (got, baseline, want)), strict=True))
        assert all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y, _ in results)
        squares += torch.tensor([[((x - w).norm() / w.norm()).item() ** 2 for x in xs] for *xs, w in results])
    ratios = (squares[:, 0] / squares[:, 1]).sqrt()
    assert (ratios <= factor).all(), ratios


def assert_block_within(factor, block, norm, *how, draws=1, **options):
    assert_errors_within(factor, evtc.fuse(block, **options), block, lambda: (tensors_of(block, *how), norm), draws)


def schedule(block, norm=hugging_face, dtype=torch.bfloat16, **options):
    return evtc.fuse(block, **options).compile(leaves_like(tensors_of(block, dtype=dtype)), norm)


def moves_its_factors(report):
    """Then the two products after a norm read a statistic of each row."""
    return [bool(re.search(r": .*sum.* ->", step)) for step in report.steps] == [False, True, False, True]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("block", BLOCKS)
def test_every_spelling(block, norm):
    assert_block_within(1.1, block, norm)


@pytest.mark.parametrize("block", BLOCKS)
def test_on_each_device(block, device):
    assert_block_within(1.1, block, hugging_face, device, torch.bfloat16, "zero rows")


@pytest.mark.parametrize(
    ("block", "norm", "data"),
    [
        (joined, models.gemma, "outliers"),
        (separate, functional, "outliers"),
        (models.head_norms, hugging_face, "outliers"),
        (joined, functional, "large"),
        (models.biased, models.divided, "large"),
    ],
)
def test_outlier_channels_and_large_gains_and_biases(block, norm, data):
    assert_block_within(1.5, block, norm, "cpu", torch.bfloat16, data, 24, draws=FEW_DOMINATE)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float16, {}), (torch.bfloat16, {"precise": True}), (torch.bfloat16, {"recompute": True})],
    ids=str,
)
@pytest.mark.parametrize("block", [joined, separate])
def test_float16_and_options(block, dtype, options):
    assert_block_within(1.1, block, hugging_face, "cpu", dtype, **options)
    assert moves_its_factors(schedule(block, dtype=dtype, **options)) == ("recompute" in options)


def test_float16_does_not_overflow_before_its_norm(device):
    t = tensors_of(joined, device, torch.float16)
    t["x"][:, 5], t["g1"][5], t["g2"][5] = 20000, 8, 8
    assert all(y.isfinite().all() for y in (*joined(t, hugging_face), *evtc.fuse(joined)(t, hugging_face)))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("block", "later"), [(joined, 9), (separate, 10), (models.head_norms, 10)])
def test_no_norm_has_a_pass_of_its_own(block, later, norm):
    """Backward, each of the four products has two, and the first gradients have a pass."""
    report = schedule(block, norm)
    assert moves_its_factors(report) and len(report.backward_steps) == later, report


def saved_widths(plan, t):
    _, saved = saved_by(plan, leaves_like(t), hugging_face)
    assert all(len(x) == ROWS and (x.dtype == torch.bfloat16 or x.numel() == ROWS) for x in saved)
    return sorted(x.shape[1] for x in saved)


def test_what_is_saved():
    """The sums of squares, the gate's result and input, the first residual, and each norm's input times its gain."""
    t = tensors_of(joined)
    assert saved_widths(evtc.fuse(joined), t) == [1, 1, 96, 192, WIDE, WIDE, WIDE]
    assert sum(saved_widths(evtc.fuse(joined, recompute=True), t)) <= 2 + 96 + 3 * WIDE


def test_a_sibling_that_is_an_output_is_not_saved_again():
    _, saved = saved_by(evtc.fuse(models.head_norms), leaves_like(tensors_of(models.head_norms)), hugging_face)
    widths = sorted(x[0].numel() for x in saved if x.dtype == torch.bfloat16)
    assert widths == [64, 96, 96, 192, WIDE, WIDE]  # K and Q before their norms, the MLP's two, and its norm's


def test_two_reshapes_of_one_operand_share_its_memory():
    def fn(heads, w1, w2):
        x = heads.sin().transpose(1, 2)
        return x.reshape(3, 7, 24) @ w1, x.reshape(21, 24).T @ w2

    inputs = [randn(*shape, device="cpu") for shape in [(3, 2, 7, 12), (24, 40), (21, 16)]]
    check_against(evtc.fuse(fn), fn, *inputs)
    assert "".join(evtc.fuse(fn).compile(*inputs).steps).count("bytes, until") == 1


def test_frozen_weights_save_no_operand():
    def draw():
        return {name: frozen(x) if name.startswith("w_") else x for name, x in tensors_of(joined).items()}, hugging_face

    assert_errors_within(1.1, plan := evtc.fuse(joined), joined, draw)
    assert saved_widths(plan, draw()[0]) == [1, 1, 192, WIDE]
    assert len(plan.compile(*leaves_like(draw())).backward_steps) == 5


def test_an_adapter_shares_an_accumulator_both_ways():
    report = schedule(models.adapted)
    assert len(report.steps) == 3 and all(name in report.steps[2] for name in ("w_gate", "lora_b")), report
    assert any("w_gate," in step and "lora_a," in step for step in report.backward_steps), report


@pytest.mark.parametrize("block", [joined, separate])
def test_autocast_with_a_float32_residual(block, device):
    def under_autocast(fn):
        def call(t, norm):
            with torch.autocast(device, torch.bfloat16):
                return fn(t, norm)

        return call

    def draw():
        return tensors_of(block, device, torch.float32), hugging_face

    plan = evtc.fuse(block)
    assert_errors_within(1.1, under_autocast(plan), under_autocast(block), draw)
    if device == "cpu":
        steps = under_autocast(plan.compile)(*leaves_like(draw())).steps
        assert sum(bool(re.search(r": .*sum.* ->", step)) for step in steps) == 2, steps


def test_a_cat_along_k_is_never_made():
    def fn(a, b, w):
        return (torch.cat([a, b], -1) @ w).relu()

    inputs = [randn(*shape, device="cpu") for shape in [(37, 24), (37, 40), (64, 48)]]
    check_against(evtc.fuse(fn), fn, *inputs)
    assert len(evtc.fuse(fn).compile(*inputs).steps) == 1


def test_an_output_that_is_linear_in_two_factors():
    def fn(x, y, gain, w1, w2):
        return (functional(x @ w1, gain) @ w2) * (functional(y @ w1, gain) @ w2)

    def draw():
        return [randn(*shape, device="cpu") for shape in [(37, 24), (37, 24), (WIDE,), (24, WIDE), (WIDE, 48)]]

    assert_errors_within(1.1, evtc.fuse(fn), fn, draw)


def test_rows_that_broadcast_against_each_other():
    def fn(x, gain, w):
        y = functional(x, gain) @ w
        return (y.view(6, 6, 4) + y[:, :4]) * 3

    def draw():
        return [randn(*shape, device="cpu") for shape in [(6, 40), (40,), (40, 24)]]

    assert_errors_within(1.1, evtc.fuse(fn), fn, draw, draws=8)


class Block(nn.Module):
    def __init__(self, norm, mlp):
        super().__init__()
        self.o_proj, self.norm, self.mlp = nn.Linear(64, WIDE, bias=False), norm, mlp

    def forward(self, o, x):
        h = x + self.o_proj(o)
        return h + self.mlp(self.norm(h))


@pytest.mark.parametrize("name", ["torch", "Llama", "Gemma"])
def test_real_modules(name):
    transformers = pytest.importorskip("transformers")
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    norm = {"torch": nn.RMSNorm, "Llama": LlamaRMSNorm, "Gemma": GemmaRMSNorm}[name](WIDE, eps=1e-6)
    mlp = LlamaMLP(transformers.LlamaConfig(hidden_size=WIDE, intermediate_size=96, num_attention_heads=4))
    block = Block(norm, mlp).bfloat16()
    nn.init.normal_(norm.weight, 1, 0.2)

    def calling(module):
        return lambda state, *inputs: torch.func.functional_call(module, state, inputs)

    def draw():
        return block.state_dict(), randn(ROWS, 64, device="cpu"), randn(ROWS, WIDE, device="cpu")

    fused = evtc.fuse(block)
    assert_errors_within(1.1, calling(fused), calling(block), draw)
    report = fused.plan.compile(*leaves_like(draw()[1:]))
    assert len(report.steps) == 3 and "sum" in report.steps[1] and len(report.backward_steps) == 6, report
