"""examples/huggingface.py, against the stock models."""

import pytest
import torch
from torch.testing import assert_close

from tests.pytorch.tiny import assert_like_stock, patched
from tests.support import check, operands, randn

TEXT = "A fused kernel reads its operands once, keeps the product in registers, and writes only the result."


@pytest.fixture(scope="module")
def example():
    from examples import huggingface  # importing transformers takes seconds, so not while tests are collected

    return huggingface


@pytest.mark.timeout(400)
def test_pretrained_distilgpt2(example):
    transformers, name = example.transformers, "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    # Its logits are near -80, and the stock gradients differ from those in float64 by up to 8e-4.
    for module in model.train().modules():
        module.training = not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    assert assert_like_stock(patched(model), model, {"input_ids": tokens, "labels": tokens}, 2e-3).logits is None


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_loss_that_is_compiled_alone_is_the_models(example, name):
    model = example.transformers.AutoModelForCausalLM.from_config(example.make_config(name, 1, toy=True))
    tokens = torch.randint(203, (3, 17))
    assert_close(example.next_token_loss(model, tokens, example.stock_loss), example.next_token_loss(model, tokens))


def test_training_follows_the_stock_loss(example, capsys):
    example.main(["--device", "cpu", "--steps", "20", "--variants", "eager", "evtc"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("evtc")]
    assert len(rows) == 2
    assert all(float(last) < float(first) - 0.3 for _, _, _, first, last, *_ in rows)


def test_the_stock_rotary_embedding(example, device):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def rotated(accum, cos, sin):
        q, k = (half.unflatten(-1, (-1, 16)).transpose(1, 2) for half in accum.chunk(2, -1))
        return apply_rotary_pos_emb(q, k, cos, sin)

    check(rotated, *operands(37, 96, 24, device, batch=(2,)), *randn(2, 2, 37, 16, device=device))
