"""Small models from transformers, with random weights."""

import copy

import torch
from torch.testing import assert_close

VOCABULARY = 203
_SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2}
_ROUTED = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_OWN = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 5, "head_dim": 16, **_ROUTED},
    "deepseek_v3": {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    | _ROUTED
    | _LATENT,
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 0.8},
    "granite": {"logits_scaling": 0.3},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def tiny(kind, **options):
    """Its weights are large enough for biases, clamps and caps to matter."""
    import transformers  # it takes seconds, so not while tests are collected

    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **tokens, **_SIZES, **_OWN[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", **options)
    for name, parameter in model.named_parameters():
        if "norm" not in name and "ln_" not in name:
            torch.nn.init.normal_(parameter, std=0.8 if "gate_up_proj" in name else 0.2)
    return model


def patched(model):
    import evtc.transformers

    return evtc.transformers.patch(copy.deepcopy(model))


def batch(device="cpu"):
    tokens = torch.randint(1, VOCABULARY, (3, 17), device=device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100), "use_cache": False}


def assert_like_stock(fused, stock, inputs, tolerance=2e-5):
    """In the loss and every gradient. It gives the fused model's output."""
    got, want = fused(**inputs), stock(**inputs)
    assert_close(got.loss, want.loss, rtol=tolerance, atol=0)
    leaves = [[x for x in model.parameters() if x.requires_grad] for model in (fused, stock)]
    gradients = (
        torch.autograd.grad(y.loss, xs, materialize_grads=True) for y, xs in zip((got, want), leaves, strict=True)
    )
    names = (name for name, x in stock.named_parameters() if x.requires_grad)
    for name, ours, theirs in zip(names, *gradients, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-7, name
    return got
