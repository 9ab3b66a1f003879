"""Modules with `torch.nn.Linear`'s parameters, initialisation and dtypes.

None is a subclass of it, since a tool that rewrites each `nn.Linear` of a model would lose the activation.
They pickle if their activation does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from evtc import epilogues
from evtc.api.gemm import linear, mlp
from evtc.api.grouped import grouped_gemm
from evtc.api.losses import linear_cross_entropy
from evtc.api.ragged import per_group
from evtc.errors import EpilogueError, OperandError
from evtc.frontend import TensorSpec, epilogue, parse
from evtc.private import is_plain_linear

__all__ = ["FusedLinear", "FusedMLP", "GroupedLinear", "LinearCrossEntropyLoss"]

Activation = str | Callable[[Tensor], Tensor] | None

# The ready-made epilogues that need only the accumulator. The modules add the bias, so "gelu" is "bias_gelu" too.
_NAMED = {
    spelling: function
    for name in epilogues.__all__
    if (function := getattr(epilogues, name)).__code__.co_argcount == 1 + len(function.__defaults__ or ())
    for spelling in (name.removeprefix("bias_"), name)
}


def _layer(accum: Tensor, bias: Tensor | None, activation: Any = None) -> Tensor:
    """The casts give `nn.Linear`'s dtype under autocast, where the parameters are wider than the accumulator."""
    x = accum if bias is None else accum + bias.to(accum.dtype)
    return x if activation is None else activation(x).to(accum.dtype)


def _function(activation: Activation) -> Any:
    return _NAMED[activation] if isinstance(activation, str) else activation


def _checked(activation: Activation) -> Activation:
    if isinstance(activation, str) and activation not in _NAMED:
        names = ", ".join(name for name in _NAMED if not name.startswith("bias_"))
        raise EpilogueError(f"no activation is named {activation!r}", advice=f"Pass a function, or one of {names}.")
    if isinstance(activation, type):
        raise EpilogueError(f"the activation is the class {activation.__name__}", advice="Pass an instance of it.")
    return activation if activation is None or isinstance(activation, str) else epilogue(activation)


def _is_gated(activation: Activation, width: int) -> bool:
    """Whether it makes `width` columns out of twice as many."""

    def gives_width(columns: int) -> bool:
        try:
            parsed = parse(_layer, TensorSpec((2, columns), torch.float32), "meta", (None, _function(activation)), {})
        except EpilogueError:  # if it fits neither width, the first call says why
            return False
        return parsed.shapes[parsed.graph.outputs[0]][-1:] == (width,)

    return not gives_width(width) and gives_width(2 * width)


def _described(activation: Activation) -> list[str]:
    """A module is shown as a child instead."""
    if activation is None or isinstance(activation, nn.Module):
        return []
    return [f"activation={getattr(activation, '__name__', activation)}"]


class _Weights(nn.Module):
    _version = 1  # of the state dict, whose metadata records it
    weight: Tensor
    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int, bias: bool, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        layer = nn.Linear(in_features, out_features, bias, device, dtype)
        self.in_features, self.weight = in_features, layer.weight
        self.register_parameter("bias", layer.bias)

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]


class FusedLinear(_Weights):
    """`activation(nn.Linear(...)(x))` as one kernel. It loads an `nn.Linear`'s state dict.

    `activation` is a name from `evtc.epilogues`, such as "gelu", or any function or module of one tensor.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: Activation = None,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.out_features, self.activation = out_features, _checked(activation)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, _layer, self.bias, _function(self.activation))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return ", ".join([sizes, *_described(self.activation)])


class FusedMLP(nn.Module):
    """`fc2(activation(fc1(x)))` through `evtc.mlp`. `fc1` and `fc2` hold the parameters, and are never called.

    An activation that halves its input, as "swiglu" does, gets an `fc1` with `2 * hidden_features` outputs.
    """

    _version = 1

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        activation: Activation = "gelu",
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = hidden_features * (2 if _is_gated(_checked(activation), hidden_features) else 1)
        self.fc1 = nn.Linear(in_features, width, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(
            hidden_features, in_features if out_features is None else out_features, bias, device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        if not (is_plain_linear(fc1) and is_plain_linear(fc2)):
            raise OperandError(
                "`fc1` or `fc2` has hooks or is no longer an nn.Linear, and FusedMLP would use only its parameters",
                advice="Merge the adapter into the weight, use torch.nn.utils.parametrize, or use separate layers.",
            )
        then = functools.partial(_layer, bias=fc2.bias)
        return mlp(input, fc1.weight, fc2.weight, _layer, fc1.bias, _function(self.activation), then=then)

    def extra_repr(self) -> str:
        return ", ".join(_described(self.activation))


class GroupedLinear(nn.Module):
    """A `FusedLinear` for each of `num_groups` runs of rows, in one launch. `offs` holds each run's end.

    `weight[g]` and `bias[g]` are an `nn.Linear`'s parameters, and start as they would.
    """

    _version = 1
    bias: Tensor | None

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: Activation = None,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        empty = functools.partial(torch.empty, num_groups, out_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(empty(in_features))
        self.register_parameter("bias", nn.Parameter(empty()) if bias else None)
        self.activation = _checked(activation)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5 if self.in_features else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offs: Tensor) -> Tensor:
        bias = None if self.bias is None else per_group(self.bias)
        return grouped_gemm(input, self.weight.mT, _layer, bias, _function(self.activation), offs=offs)

    def extra_repr(self) -> str:
        sizes = [f"{name}={getattr(self, name)}" for name in ("num_groups", "in_features", "out_features")]
        return ", ".join([*sizes, f"bias={self.bias is not None}", *_described(self.activation)])


class LinearCrossEntropyLoss(_Weights):
    """An `nn.Linear` head and its cross-entropy, as `evtc.linear_cross_entropy`. It loads the head's state dict."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = False,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, num_classes, bias, device, dtype)
        self.num_classes, self.reduction, self.ignore_index = num_classes, reduction, ignore_index
        self.label_smoothing, self.softcap = label_smoothing, softcap

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            input,
            self.weight,
            target,
            linear_bias=self.bias,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
        )

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, num_classes={self.num_classes}, bias={self.bias is not None}"
