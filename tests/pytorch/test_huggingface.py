"""examples/huggingface.py, against the stock models."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close

from tests.support import check, operands, randn

TEXT = "A fused kernel reads its operands once, keeps the product in registers, and writes only the result."


@pytest.fixture(scope="module")
def example():
    from examples import huggingface  # importing transformers takes seconds, so not while tests are collected

    return huggingface


def assert_like_stock(example, stock, tokens, tolerance, fused=None):
    fused = fused or example.fuse_mlps(copy.deepcopy(stock))
    assert list(fused.state_dict()) == list(stock.state_dict())
    want, loss = stock(tokens, labels=tokens), example.next_token_loss(fused, tokens)
    with torch.no_grad():
        assert_close(fused(tokens).logits, want.logits, rtol=1e-4, atol=1e-4)
        assert_close(example.next_token_loss(stock, tokens, example.stock_loss), want.loss)
    assert_close(loss, want.loss, rtol=1e-5, atol=0)
    loss.backward()
    want.loss.backward()
    for (name, got), expected in zip(fused.named_parameters(), stock.parameters(), strict=True):
        assert (got.grad is None) == (expected.grad is None), name
        assert got.grad is None or (got.grad - expected.grad).norm() <= tolerance * expected.grad.norm(), name


@pytest.mark.timeout(400)
def test_pretrained_distilgpt2(example):
    transformers, name = example.transformers, "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    # Its logits are near -80, and the stock gradients differ from those in float64 by up to 8e-4.
    assert_like_stock(example, model.eval(), tokenizer(TEXT, return_tensors="pt").input_ids, 2e-3)


def test_llama(example):
    model = example.transformers.AutoModelForCausalLM.from_config(example.make_config("llama", 2, toy=True))
    assert_like_stock(example, model, torch.randint(203, (3, 17)), 1e-5)


def toy(example, name):
    return example.transformers.AutoModelForCausalLM.from_config(example.make_config(name, 2, toy=True))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("fused_first", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_lora_on_every_linear(example, name, fused_first):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=r".*(_proj|c_fc|c_attn|lm_head)", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, tokens = toy(example, name), torch.randint(203, (3, 17))
    fused = adapted(example.fuse_mlps(copy.deepcopy(model))) if fused_first else None
    stock = adapted(model)
    assert_like_stock(example, stock, tokens, 1e-5, fused)
    assert all(p.grad.any() for key, p in stock.named_parameters() if "lora_" in key)
    stock.zero_grad()
    assert_like_stock(example, stock.get_base_model(), tokens, 1e-5)


def negated(forward, x):
    return -forward(x)


WRAPPERS = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, y: y * 1.5),
    "pre_hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: (args[0] + 0.5,)),
    "backward_hook": lambda layer: layer.register_full_backward_hook(lambda module, xs, ys: (xs[0] * 3,)),
    "forward": lambda layer: setattr(layer, "forward", functools.partial(negated, layer.forward)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("part", ["mlp", "c_fc up_proj", "act act_fn", "lm_head"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_wrapped_layer_is_called(example, name, part, wrapper):
    stock = toy(example, name)
    for path, layer in stock.named_modules():
        if path.rpartition(".")[2] in part.split():
            WRAPPERS[wrapper](layer)
    assert_like_stock(example, stock, torch.randint(203, (3, 17)), 1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_plain_layers_are_fused_in_one_graph(example, name):
    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    targets, mlp, x = [], example.blocks(example.fuse_mlps(toy(example, name)))[0].mlp, torch.randn(5, 32)
    assert_close(torch.compile(mlp, backend=backend, fullgraph=True)(x), super(type(mlp), mlp).forward(x))
    assert "evtc.call.default" in targets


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
