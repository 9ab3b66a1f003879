"""A mixture-of-experts layer from `evtc.moe`, checked against Hugging Face's Mixtral block and then trained.

Run it as `python examples/moe.py`; it needs `transformers`. Routing never waits for the device, and no row is padded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import evtc


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


@evtc.fuse  # for the router's sake: evtc.moe works on its own too
def routed(tokens, router, gate_up, down, top_k):
    weights, chosen = F.linear(tokens, router).float().softmax(-1).topk(top_k)
    return evtc.moe(tokens, gate_up, down, chosen, weights / weights.sum(-1, keepdim=True), swiglu)


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * hidden, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) * hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return routed(x.flatten(0, -2), self.router.weight, self.gate_up, self.down, self.top_k).view_as(x)


def mixtral_block(width: int, hidden: int, experts: int, top_k: int) -> nn.Module:
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": 2, "num_key_value_heads": 2}
    block = MixtralSparseMoeBlock(MixtralConfig(**sizes, num_local_experts=experts, num_experts_per_tok=top_k))
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return block


def as_state(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """From a Mixtral block's names to this layer's. Before version 5, transformers has a module for each expert."""
    if "experts.gate_up_proj" in tensors:
        gate_up, down = tensors["experts.gate_up_proj"], tensors["experts.down_proj"]
    else:
        experts = range(len(tensors["gate.weight"]))
        gate, down, up = (torch.stack([tensors[f"experts.{i}.w{n}.weight"] for i in experts]) for n in (1, 2, 3))
        gate_up = torch.cat([gate, up], dim=1)
    return {"router.weight": tensors["gate.weight"], "gate_up": gate_up, "down": down}


def run_block(block: nn.Module, x: Tensor) -> Tensor:
    result = block(x)
    return result[0] if isinstance(result, tuple) else result  # before version 5, with the router's logits


def compare(layer: MixtureOfExperts, block: nn.Module, x: Tensor) -> float:
    """The largest relative error of the result and of the gradients."""
    x, g = x.detach().requires_grad_(), torch.randn_like(x)

    def step(module, y):
        names, parameters = zip(*module.named_parameters(), strict=True)
        of_x, *others = torch.autograd.grad(y, (x, *parameters), g, materialize_grads=True)
        return {"y": y.detach(), "x": of_x}, dict(zip(names, others, strict=True))

    ours, (values, gradients) = step(layer, layer(x)), step(block, run_block(block, x))
    got, want = ours[0] | ours[1], values | as_state(gradients)
    return max(((got[name] - want[name]).norm() / want[name].norm()).item() for name in want)


def train(layer: MixtureOfExperts, x: Tensor, target: Tensor, steps: int) -> list[float]:
    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=3e-3), []
    for _ in range(steps):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = F.mse_loss(layer(x).float(), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(device: str, steps: int = 60) -> None:
    torch.manual_seed(0)
    sizes = 64, 96, 8, 2  # width, hidden, experts, and how many each token goes to
    block, layer = mixtral_block(*sizes).to(device), MixtureOfExperts(*sizes).to(device)
    layer.load_state_dict(as_state(block.state_dict()))
    x = torch.randn(3, 67, sizes[0], device=device)
    error = compare(layer, block, x)
    print(f"the result and the gradients are within {error:.1e} of Mixtral's")
    assert error < 1e-5

    with torch.no_grad():
        target = run_block(block, x)
    losses = train(MixtureOfExperts(*sizes).to(device), x, target, steps)
    print(f"a new layer learns to imitate it: in {steps} steps the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}")
    assert losses[-1] < losses[0] / 4


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
