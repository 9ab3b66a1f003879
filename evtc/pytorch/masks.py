"""What Dynamo's graph says of an attention mask: that it is a constant, or how it follows from small tensors."""

import functools
import math
from typing import Any, Literal

import torch
from torch import Tensor, fx

from evtc import private
from evtc.frontend.fx import FxReader, example, is_plain, tensors_of
from evtc.ir import symbols
from evtc.ir.node import PRODUCTS
from evtc.pytorch.regions import IsStable, ancestors

Pattern = Literal["full", "causal"]

_MAX_NODES = 64  # that are run again for each score
_MAX_BYTES = 2**31  # to work a constant out
_NOT_POINTWISE = PRODUCTS | {"reduce", "cat", "take", "random"}


def pattern(mask: fx.Node, is_stable: IsStable) -> Pattern | None:
    """Of a mask that no input of the graph reaches, so that it can be computed now. None for any other."""
    nodes = []
    for node in ancestors(mask, lambda node: True):
        tensors = tensors_of(node)
        if not node.op.startswith("call_") or not (tensors and all(map(_is_fixed, tensors)) and is_stable(node)):
            return None
        nodes.append(node)
    storages = {private.storage_id(x): x.untyped_storage().nbytes() for node in nodes for x in tensors_of(node)}
    if sum(storages.values()) > _MAX_BYTES:
        return None
    try:
        with private.outside_tracing():
            value = _evaluate(sorted(nodes))
            allowed = torch.ones(value.shape[-2:], dtype=torch.bool, device=value.device)
            if _allows_just(value, allowed):
                return "full"
            return "causal" if _allows_just(value, allowed.tril()) else None
    except RuntimeError:
        return None


def _is_fixed(x: Tensor) -> bool:
    return is_plain(x) and not (x.requires_grad or symbols.is_open(x.shape))


def _evaluate(nodes: list[fx.Node]) -> Tensor:
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        with _Repeatable():
            values[node] = function(*args, **kwargs)
        if [x.dtype for x in private.tree_leaves(values[node])] != [x.dtype for x in tensors_of(node)]:
            raise RuntimeError(f"{node} was traced under autocast")
    return values[nodes[-1]]


class _Repeatable(private.TorchDispatchMode):
    """It stops an op that might give another result, or have an effect, when the graph runs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            raise RuntimeError(f"{func} may not give a constant")
        return func(*args, **kwargs or {})


def _allows_just(mask: Tensor, allowed: Tensor) -> bool:
    return bool((mask == (allowed if mask.dtype == torch.bool else torch.where(allowed, 0, -math.inf))).all())


def recomputed(mask: fx.Node, is_stable: IsStable) -> list[fx.Node]:
    """The nodes, in order, that give a mask at each score from indices, and from tensors of only queries or only keys.

    Empty if there are none such. Reading the mask is then cheaper than reading what it is made of.
    """
    is_pointwise = functools.cache(
        lambda node: all(map(is_stable, (node, *node.all_input_nodes))) and _is_pointwise(node)
    )

    @functools.cache
    def is_wanted(node: fx.Node) -> bool:
        if not tensors_of(node):
            return False
        return _is_square(node) or all(is_pointwise(x) for x in ancestors(node, tensors_of) if tensors_of(x))

    found = [node for node in ancestors(mask, lambda node: is_wanted(node) and is_pointwise(node)) if is_wanted(node)]
    return sorted(found) if len(found) <= _MAX_NODES and all(map(is_pointwise, found)) else []


def _is_square(node: fx.Node) -> bool:
    """Whether it has several rows and several columns."""
    return any(x.dim() > 1 and min(map(symbols.example, x.shape[-2:])) > 1 for x in tensors_of(node))


def _is_pointwise(node: fx.Node) -> bool:
    """Whether a score modifier can run it, and get the same value and gradient."""
    result, sources = example(node), [x for source in node.all_input_nodes for x in tensors_of(source)]
    if not node.op.startswith("call_") or not is_plain(result):
        return False
    if result.is_floating_point() and result.requires_grad != any(x.requires_grad for x in sources):
        return False
    reader = FxReader(result.device, is_trial=True)
    try:
        graph = reader.graph(reader.run(node))
    except Exception:
        return False
    return not any(x.op in _NOT_POINTWISE or x.dtype == torch.float64 for x in graph.nodes())
