"""`evtc.transformers`, against the stock models."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from evtc import private
from tests.gradients import saved_by
from tests.pytorch.backend.common import FORCE, QuickInductor
from tests.pytorch.tiny import VOCABULARY, assert_like_stock, batch, patched, tiny


@pytest.fixture(autouse=True)
def complaints(caplog):
    """What evtc has logged. Unless a test takes them, there must be none."""
    from evtc.transformers import stock

    def taken():
        found = [record.message for record in caplog.get_records("call") if record.name == "evtc"][len(seen) :]
        seen.extend(found)
        return found

    seen = []
    stock.log.cache_clear()
    yield taken
    assert not taken()


def fused_calls(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += {each for each, _ in node.next_functions if each and each not in nodes}
    return sum(hasattr(node, "_forward_cls") for node in nodes)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_experts(kind, device):
    stock = tiny(kind, experts_implementation="eager").to(device)
    fused = tiny(kind, experts_implementation="evtc").to(device)
    fused.load_state_dict(stock.state_dict())
    assert fused_calls(assert_like_stock(fused, stock, batch(device)).loss) == 1


@pytest.mark.parametrize(("kind", "calls"), [("deepseek_v3", 3), ("gemma2", 2), ("granite", 2), ("gpt2", 2)])
def test_a_patched_model(kind, calls):
    stock = tiny(kind)
    fused = patched(stock)
    assert list(fused.state_dict()) == list(stock.state_dict()) and isinstance(fused, type(stock))
    output = assert_like_stock(fused, stock, batch())
    assert output.logits is None and fused_calls(output.loss) == calls


def test_a_norm_after_each_expert():
    def norm(y, numbers):
        return F.rms_norm(y, (32,)) * gains[numbers]

    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    experts = tiny("mixtral").model.layers[0].mlp.experts
    if not hasattr(experts, "has_post_expert_norm"):
        pytest.skip("this transformers has no such experts")
    experts.has_post_expert_norm, experts._apply_post_expert_norm, gains = True, norm, torch.randn(5, 32)
    inputs = experts, torch.randn(19, 32), torch.randint(5, (19, 2)), torch.rand(19, 2)
    assert_close(ALL_EXPERTS_FUNCTIONS["evtc"](*inputs), ALL_EXPERTS_FUNCTIONS["batched_mm"](*inputs))


def test_the_loss_is_float32_and_follows_the_count_of_items(device):
    stock, inputs = tiny("qwen3").to(device), batch(device)
    fused = patched(stock)
    for items in (torch.tensor(91, device=device), 91)[: 1 + (device == "cpu")]:
        assert_like_stock(fused, stock, inputs | {"num_items_in_batch": items})
    output, saved = saved_by(lambda: fused.bfloat16()(**inputs, return_dict=False))
    assert output[0].dtype == torch.float32 and output[1] is None
    assert not [x.shape for x in saved if x.shape[-1:] == (VOCABULARY,)]
    assert_close(output[0], stock(**inputs).loss, rtol=0.02, atol=0)


def test_evaluation_and_generation_get_logits():
    stock, inputs = tiny("qwen3_moe").eval(), batch()
    fused = patched(stock)
    assert_close(assert_like_stock(fused, stock, inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert fused.train()(inputs["input_ids"]).logits is not None
    ours, theirs = (model.eval().generate(inputs["input_ids"], max_new_tokens=4) for model in (fused, stock))
    assert torch.equal(ours, theirs)


def test_the_routers_own_loss_is_kept():
    stock = tiny("mixtral")
    assert assert_like_stock(patched(stock), stock, batch() | {"output_router_logits": True}).aux_loss > 0


def test_copies_pickles_and_checkpoints(tmp_path):
    import evtc.transformers

    stock = tiny("qwen3_moe")
    fused = evtc.transformers.patch(patched(stock))
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert type(other) is type(fused) and assert_like_stock(other, stock, batch()).logits is None
    fused.save_pretrained(tmp_path)
    assert "evtc" not in (tmp_path / "config.json").read_text()
    assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())


def adapted(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=r".*(_proj|c_fc|c_attn|lm_head)", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("kind", "is_patched_first"), [("qwen3", False), ("gpt2", True)])
def test_lora_on_every_linear(kind, is_patched_first):
    model = tiny(kind)
    fused = adapted(patched(model)) if is_patched_first else None
    stock = adapted(model)
    fused = fused or patched(stock)
    assert fused_calls(assert_like_stock(fused, stock, batch()).loss) == 2
    with fused.disable_adapter(), stock.disable_adapter():
        assert_close(fused(**(inputs := batch())).loss, stock(**inputs).loss)


def negated(forward, x):
    return -forward(x)


WRAPPERS = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, y: y * 1.5),
    "pre_hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: (args[0] + 0.5,)),
    "backward_hook": lambda layer: layer.register_full_backward_hook(lambda module, xs, ys: (xs[0] * 3,)),
    "forward": lambda layer: setattr(layer, "forward", functools.partial(negated, layer.forward)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("part", ["mlp", "up_proj", "act_fn", "lm_head"])
def test_a_layer_that_is_wrapped_later_is_called(part, wrapper, complaints):
    stock = tiny("qwen3")
    fused = patched(stock)
    fused(**batch())
    for path, layer in (*stock.named_modules(), *fused.named_modules()):
        if path.endswith(part):
            WRAPPERS[wrapper](layer)
    assert_like_stock(fused, stock, batch())
    assert any("has hooks" in each for each in complaints()) == (part != "mlp" and wrapper != "forward")


def test_a_forward_that_was_replaced_earlier_is_kept_and_logged(complaints, device):
    stock = tiny("qwen3").to(device)
    WRAPPERS["forward"](stock.model.layers[0].mlp)
    assert_like_stock(patched(stock), stock, batch(device))
    assert complaints() == ["Qwen3MLP stays stock: its forward was replaced before `patch`, as accelerate does"]


def test_a_gate_that_is_refused_stays_stock_until_the_next_patch(complaints):
    import evtc.transformers

    stock = tiny("mixtral")
    fused = patched(stock)
    hook = fused.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, y: y)
    assert fused_calls(assert_like_stock(fused, stock, batch()).loss) == 1
    assert complaints() == [
        "MixtralExperts keeps its stock forward: this SiLUActivation has hooks, which a compiled epilogue would not run"
    ]
    hook.remove()
    assert fused_calls(evtc.transformers.patch(fused)(**batch()).loss) == 2


def test_other_uses_of_the_logits_compute_them(complaints):
    kind = type(stock := tiny("qwen3"))

    class Measured(kind):
        def forward(self, **inputs):
            output = kind.forward(self, **inputs | {"labels": None})
            logits = 2 * self.lm_head(self.model.norm(output.logits[..., :32]))
            with torch.no_grad():
                self.best = (logits > 1).sum()
            logits[..., 3] = -5.0
            return type(output)(loss=self.loss_function(logits, inputs["labels"], VOCABULARY), logits=logits)

    class Derived(Measured):
        def forward(self, **inputs):
            return super().forward(**inputs)

    for stock.__class__, reason in ((Measured, "its loss is not fused"), (Derived, "it calls super()")):
        fused = patched(stock)
        assert_like_stock(fused, stock, batch())
        assert fused.best == stock.best > 0 and complaints()[0].endswith(reason)


@pytest.mark.parametrize(("kind", "calls"), [("qwen3_moe", 2), ("gemma2", 2)])
def test_a_patched_model_compiles_as_one_graph(kind, calls, monkeypatch):
    def counting(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return FORCE["backend"](graph, inputs, options=FORCE["options"]) if kind == "qwen3_moe" else graph

    monkeypatch.setattr(private, "inductor", QuickInductor)
    stock, targets = tiny(kind), []
    compiled = torch.compile(patched(stock), backend=counting, fullgraph=True)
    assert assert_like_stock(compiled, stock, batch()).logits is None
    assert sum(target.startswith("evtc.call") for target in targets) == calls


def test_what_is_refused_under_compile_stays_stock(complaints):
    stock, x = tiny("qwen3").model.layers[0].mlp, torch.randn(5, 32)
    WRAPPERS["hook"](stock.up_proj)
    assert_close(torch.compile(patched(stock), backend="eager")(x), stock(x))
    assert "has hooks" in complaints()[0]


def test_under_trainer_with_accumulation(tmp_path):
    from transformers import Trainer, TrainingArguments

    stock, batches = tiny("qwen3"), [batch() for _ in range(4)]
    rows = [
        {"input_ids": x, "labels": y}
        for each in batches
        for x, y in zip(each["input_ids"], each["labels"], strict=True)
    ]
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 4, "logging_steps": 1}
    options = TrainingArguments(
        tmp_path, learning_rate=0.01, use_cpu=True, save_strategy="no", gradient_checkpointing=True, **steps
    )

    def losses(model):
        trainer = Trainer(model, options, train_dataset=rows)
        trainer.train()
        return [entry[name] for entry in trainer.state.log_history[:4] for name in ("loss", "grad_norm")]

    assert losses(patched(stock)) == pytest.approx(losses(stock), rel=1e-4)
