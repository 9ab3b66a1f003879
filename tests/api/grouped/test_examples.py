"""Each example checks its own results."""

import torch

from examples import lora, moe
from tests.pytorch.common import assert_same, compiled


def test_lora(capsys):
    lora.main("cpu", adapters=5, width=128)
    assert "within" in capsys.readouterr().out


def test_experts_match_mixtral_and_learn(capsys):
    moe.main("cpu", steps=20)
    assert "of Mixtral's" in capsys.readouterr().out


def test_experts_compile_as_one_graph():
    layer = moe.MixtureOfExperts(16, 24, 4, 2)
    assert_same(compiled(layer)[0], layer, torch.randn(2, 9, 16), parameters=layer.parameters())
