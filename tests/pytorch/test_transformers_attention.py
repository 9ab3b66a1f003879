"""`attn_implementation="evtc"` beside the eager one. On a GPU the models are in bfloat16, which its kernels need."""

import copy
from types import SimpleNamespace

import pytest
import torch

from evtc import EvtcError, private
from tests.pytorch.backend.common import FORCE, QuickInductor
from tests.pytorch.tiny import VOCABULARY

LENGTH = 41
_SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "gemma2": _GROUPED | {"sliding_window": 11, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    "gpt_oss": _GROUPED | {"sliding_window": 11, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama": _GROUPED,
    "bloom": {"hidden_size": 32, "n_head": 4, "n_layer": 1},  # it adds the mask to its scores itself
}


@pytest.fixture
def calls(monkeypatch):
    """The number of queries in each call of `evtc.attention`."""
    from evtc.transformers import attention

    found, attend = [], attention.attention
    monkeypatch.setattr(attention, "attention", lambda q, *a, **k: found.append(q.shape[-2]) or attend(q, *a, **k))
    return found


def models(kind, device="cpu", **options):
    """evtc's, the eager one in the same dtype, and that in float32. In float64 its padded rows are NaN."""
    import transformers

    import evtc.transformers  # noqa: F401

    def made(implementation):
        tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(kind, **tokens, **CONFIGS[kind] | options)
        chosen = {"attn_implementation": implementation, "experts_implementation": "eager"}
        return transformers.AutoModelForCausalLM.from_config(config, **chosen).eval()

    ours, stock = made("evtc"), made("eager")
    for name, parameter in stock.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=1 if "sinks" in name else 0.2)
    ours.load_state_dict(stock.state_dict())
    ours, stock = (x.to(device, torch.float32 if device == "cpu" else torch.bfloat16) for x in (ours, stock))
    return ours, stock, copy.deepcopy(stock).float()


def batch(form, device="cpu"):
    index = torch.arange(LENGTH, device=device)
    inputs = {"input_ids": torch.randint(1, VOCABULARY, (3, LENGTH), device=device), "use_cache": False}
    if form == "padded":
        inputs["attention_mask"] = torch.stack([index >= 0, index >= 9, index < 30]).long()
    if form == "packed":
        inputs["position_ids"] = torch.stack([index, index % 17, index % 29])
    return inputs


def step(model, inputs):
    """The logits of the tokens that are not padding, and every gradient."""
    logits = model(**inputs).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    given = torch.arange(logits.numel()).sin().bfloat16().view(logits.shape).to(logits)
    return logits, *torch.autograd.grad(logits, [*model.parameters()], given, materialize_grads=True)


def assert_like_eager(ours, stock, exact, inputs):
    for got, eager, want in zip(*(step(model, inputs) for model in (ours, stock, exact)), strict=True):
        tolerance = 2e-5 if got.dtype == torch.float32 else 3e-2
        # A gradient of a few elements, such as the sinks', may be nearly exact in eager by chance.
        assert (got - want).norm() <= 2 * (eager - want).norm() + tolerance * want.norm()


@pytest.mark.parametrize("form", ["plain", "padded", "packed"])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "llama"])
def test_a_step(kind, form, device, calls):
    assert_like_eager(*models(kind, device), batch(form, device))
    assert calls == ([] if (kind, form) == ("llama", "plain") else [LENGTH] * 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "form"), [("gemma2", "plain"), ("gpt_oss", "padded"), ("llama", "padded")])
def test_generating(kind, form, cache, device, calls):
    ours, _, exact = models(kind, device)
    inputs = {name: x[:2] for name, x in batch(form, device).items() if name != "use_cache"}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got = ours.generate(**inputs, cache_implementation=cache, **options)
    mask = torch.nn.functional.pad(inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])), (0, 3), value=1)
    want = exact(got.sequences[:, :-1], mask, position_ids=(mask.cumsum(-1) - 1).clamp(0)).logits[:, -4:]
    assert (torch.stack(got.logits, 1) - want).norm() <= (1e-5 if device == "cpu" else 5e-2) * want.norm()
    assert calls == [LENGTH] * 2  # and then decoding is left to stock code


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_decoding_from_a_large_cache(kind, calls, monkeypatch):
    monkeypatch.setattr("evtc.transformers.attention._LARGE", 3 * 4 * 16 * 20)  # which the windows' caches are under
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    inputs = {name: x[[0, 1, 1]] for name, x in batch("padded").items() if name != "use_cache"}
    got, want = (model.generate(**inputs, **options).logits for model in models(kind)[:2])
    torch.testing.assert_close(got, want)
    assert calls == [LENGTH, LENGTH, 1, 1]


@pytest.mark.parametrize(("softcap", "queries"), [(None, 5), (1.5, 35)])
def test_with_no_mask_the_queries_are_the_last(softcap, queries):
    from evtc.transformers import attention

    layer = models("llama")[0].model.layers[1].self_attn
    q, k, v = (torch.randn(2, heads, LENGTH, 16) for heads in (4, 2, 2))
    options = {"scaling": 0.3, "softcap": softcap}
    got, want = (attention.forward(layer, x, k, v, None, **options)[0] for x in (q[:, :, -queries:], q))
    torch.testing.assert_close(got, want[:, -queries:])


@pytest.mark.parametrize(("kind", "form", "backend"), [("gemma2", "packed", FORCE), ("gpt_oss", "padded", {})])
def test_compiled(kind, form, backend, monkeypatch):
    monkeypatch.setattr(private, "inductor", QuickInductor)
    ours, stock, exact = models(kind, num_hidden_layers=1)
    for model in (ours, stock, exact) if kind == "gpt_oss" else ():
        model.model.layers[0].mlp.forward = lambda x: (x, None)  # the eager experts break the graph
    compiled = torch.compile(ours, fullgraph=True, dynamic=False, **backend or {"backend": "aot_eager"})
    assert_like_eager(compiled, stock, exact, inputs := batch(form))
    with torch.no_grad():
        few = {"input_ids": inputs["input_ids"][:, :5], "use_cache": False}
        torch.testing.assert_close(compiled(**few).logits, stock(**few).logits)


def test_dropout_and_the_weights_come_from_the_models_own_code(calls):
    (ours, stock, _), inputs = models("gemma2", attention_dropout=0.5), batch("plain")
    got, want = (torch.manual_seed(0) and model.train()(**inputs).logits for model in (ours, stock))
    torch.testing.assert_close(got, want)
    got, want = (model.eval()(**inputs, output_attentions=True).attentions for model in (ours, stock))
    torch.testing.assert_close(got, want)
    assert len(got) == 2 and not calls


@pytest.mark.cuda
def test_float32_on_a_gpu_is_stock(calls):
    ours, stock, exact = models("gemma2", "cuda")
    assert_like_eager(ours.float(), stock.float(), exact, batch("padded", "cuda"))
    assert not calls


@pytest.mark.parametrize("form", ["plain", "padded"])
def test_a_model_that_knows_only_eager_attention(form, calls):
    assert_like_eager(*models("bloom"), batch(form))
    assert not calls


def test_a_decoder_whose_layers_do_not_say_that_they_are_causal(calls):
    import transformers

    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "block_size": 8, "init_std": 0.2}
    tokens, found = batch("plain")["input_ids"], []
    for name in ("evtc", "eager"):
        torch.manual_seed(0)
        config = transformers.PegasusXConfig(vocab_size=VOCABULARY, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=name).eval()
        found.append(model(tokens, decoder_input_ids=tokens).last_hidden_state)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert calls == [LENGTH]


def test_a_layer_from_elsewhere_is_causal_where_its_config_left_the_mask_out():
    from transformers.models.llama.modeling_llama import LlamaAttention

    class Layer(torch.nn.Module):
        forward = LlamaAttention.forward

    ours, stock, exact = models("llama")
    for layer in ours.model.layers:
        layer.self_attn.__class__ = Layer
    assert_like_eager(ours, stock, exact, batch("plain"))


@pytest.mark.parametrize(("hip", "major", "has_kernel"), [(None, 7, False), ("6.4", 9, False), (None, 8, True)])
def test_a_gpu_that_evtc_cannot_use_is_stock(hip, major, has_kernel, monkeypatch):
    from evtc.transformers import attention

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    q = SimpleNamespace(shape=(1, 4, LENGTH, 16), dtype=torch.float16, device="cuda", is_cpu=False, is_cuda=True)
    assert attention._has_kernel(q, q, {}) == has_kernel


def test_keys_that_are_picked_by_index_are_refused():
    from evtc.transformers import attention

    q = torch.randn(1, 4, LENGTH, 16)
    with pytest.raises(EvtcError, match="picks its keys by index"):
        attention.forward(torch.nn.Identity(), q, q, q, None, block_indices=torch.zeros(1, LENGTH, 2))
