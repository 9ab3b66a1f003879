"""Models from transformers, unchanged."""

import copy

import pytest
import torch

from tests.pytorch.backend.common import FORCE, assert_like_eager, counts, step

pytestmark = pytest.mark.usefixtures("quick")

TEXT = "A fused kernel reads its operands once, keeps the product in registers, and writes only the result."
STEPS = 40
SIZES = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
TOKENS = {**SIZES, "vocab_size": 53, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TOKENS, "intermediate_size": 40, "num_key_value_heads": 1, "use_cache": False}
# Each one's config, and how many products it has that a region can take.
ARCHITECTURES = {
    "llama": (DECODER | {"num_hidden_layers": 2}, 14),
    "qwen3": (DECODER | {"head_dim": 8}, 7),
    "gemma2": (DECODER | {"head_dim": 8}, 7),
    "phi3": (DECODER, 4),
    "gpt2": (TOKENS | {"use_cache": False}, 4),
    "gpt_neox": (TOKENS | {"intermediate_size": 40, "rotary_pct": 0.5, "use_cache": False}, 4),
    "opt": (TOKENS | {"ffn_dim": 40, "word_embed_proj_dim": 24, "use_cache": False}, 6),
    "bert": (TOKENS | {"intermediate_size": 40}, 7),
    "vit": (SIZES | {"intermediate_size": 40, "image_size": 12, "patch_size": 4}, 7),
    "t5": ({"d_model": 24, "d_kv": 8, "d_ff": 40, "num_heads": 2, "num_layers": 1, "vocab_size": 53}, 6),
}


@pytest.fixture(scope="module")
def transformers():
    import transformers  # it takes seconds, so not while tests are collected

    return transformers


class Plain(torch.nn.Module):
    """So that results are a tuple."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        return self.model(*args, return_dict=False)


def toy(transformers, name, device):
    kind = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    model = kind.from_config(transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][0]))
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at 0, and gains at 1
            parameter += 0.1 * torch.randn_like(parameter)
    x = torch.randn(3, 3, 12, 12) if name == "vit" else torch.randint(3, 53, (3, 7))
    return model.to(device).eval(), x.to(device)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(transformers, name, device, reports, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it would take ViT's patches in TF32
    model, x = toy(transformers, name, device)
    assert_like_eager(Plain(model), x)
    assert counts(reports)[0] >= ARCHITECTURES[name][1], reports()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_padded_model_builds_no_mask(transformers, dynamic, reports):
    model, x = toy(transformers, "qwen3", "cpu")
    assert_like_eager(Plain(model), x, (torch.arange(7) >= torch.tensor([[0], [3], [1]])).long(), dynamic=dynamic)
    assert "1 attention taken, with the mask recomputed" in reports()[-1]


def test_lora(transformers, device, reports):
    import peft

    model, x = toy(transformers, "qwen3", device)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    assert_like_eager(Plain(peft.get_peft_model(model, config)), x)
    assert counts(reports)[0] >= 21


@pytest.mark.timeout(400)
def test_pretrained_distilgpt2(transformers, device, reports):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        stock = transformers.AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model, tokens = copy.deepcopy(stock), tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    for block in model.transformer.h:
        block.compile(**FORCE)
    got, want = (each(tokens, labels=tokens, use_cache=False) for each in (model, stock))
    torch.testing.assert_close([got.loss, got.logits], [want.loss, want.logits], rtol=1e-4, atol=1e-4)
    (got.loss + want.loss).backward()
    # Its logits are near -80, and the stock gradients differ from those in float64 by up to 8e-4.
    for (name, x), y in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (x.grad - y.grad).norm() <= 2e-3 * y.grad.norm(), name
    assert reports() == ["fused 4 of 4 products, in 2 regions"]  # one graph serves all six blocks


def losses(model, batches):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_training_under_autocast_follows_the_stock_loss(transformers, name, device, reports):
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][0] | {"num_hidden_layers": 1})
    stock = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()  # so with no dropout
    batches = (53 ** torch.rand(STEPS, 2, 9, device=device)).long()  # Zipf's frequencies, so that it can learn
    got, want = losses(torch.compile(copy.deepcopy(stock), **FORCE), batches), losses(stock, batches)
    assert want[-10:].mean() < 0.9 * want[0] and counts(reports)[0] >= 5
    assert (got / want - 1).abs().max() < 0.005


def gaps_from_the_stock_loss(transformers, name, device):
    """evtc's and Inductor's. A run that strays by chance then strays tenfold, so these are medians of several."""
    config, gaps = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][0] | {"num_hidden_layers": 2}), []
    for _ in range(5):
        stock = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
        batches = (53 ** torch.rand(200, 4, 17, device=device)).long()
        got = [losses(torch.compile(copy.deepcopy(stock), **options), batches) for options in (FORCE, {})]
        gaps.append((torch.stack(got) / losses(stock, batches) - 1).abs())
    return torch.cat(gaps, 1).median(1).values


@pytest.mark.cuda
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_200_steps_follow_the_stock_loss_as_inductors_do(transformers, name, reports, monkeypatch):
    monkeypatch.undo()  # both go through Inductor itself
    ours, inductors = gaps_from_the_stock_loss(transformers, name, "cuda")
    assert 0 < ours <= 1.5 * inductors and counts(reports)[0] >= 9


def test_the_example(monkeypatch, capsys, reports):
    from examples import huggingface

    registry = torch._dynamo.backends.registry  # tests/test_packaging.py shows that an install fills it
    monkeypatch.setitem(registry._BACKENDS, "evtc", None)
    monkeypatch.setitem(registry._COMPILER_FNS, "evtc", FORCE["backend"])
    huggingface.main(["--device", "cpu", "--model", "gpt2", "--steps", "2", "--variants", "eager", "backend"])
    assert "\nbackend" in capsys.readouterr().out and counts(reports) == (0, 5)


def test_in_bfloat16_it_is_as_accurate_as_eager(transformers, device):
    """Its rows are long enough for each norm's factor to move across the next product."""
    config = transformers.AutoConfig.for_model("llama", **DECODER | {"hidden_size": 272})
    model, x = Plain(transformers.AutoModel.from_config(config)).to(device).bfloat16(), torch.randint(3, 53, (3, 7))
    wide, x = copy.deepcopy(model).double(), x.to(device)
    runs = step(model, torch.compile(model, **FORCE), x), step(model, model, x), step(wide, wide, x)
    for got, eager, exact in zip(*(results + rest for results, rest in runs), strict=True):
        assert (got - exact).double().norm() <= 1.1 * (eager - exact).double().norm()
