"""evtc for Hugging Face's transformers. Importing this registers "evtc" for experts and for attention."""

from typing import TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from evtc.transformers import attention, experts, loss, mlps, stock

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)

ALL_EXPERTS_FUNCTIONS.register("evtc", experts.forward)
AttentionInterface.register("evtc", attention.forward)
AttentionMaskInterface.register("evtc", attention.mask)


def patch(model: Model) -> Model:
    """Fuses a model's MLPs, experts and loss in place, and returns it. The model may be wrapped, as by PEFT.

    Each part is traced from the model's own code. One that cannot be stays stock, and the logger `evtc` says why; it
    is tried again after another `patch`. In training, a call with `labels` gives None for the logits.
    """
    for module in model.modules():
        stock.try_again(module)
        if mlps.is_mlp(module):
            stock.subclass(module, mlps.fused)
        elif loss.has_causal_loss(module):
            stock.subclass(module, loss.fused)
    if outermost := next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None):
        experts.choose(outermost)
    return model
