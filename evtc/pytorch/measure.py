"""Whether a region is faster than under Inductor, by a race of the two on random data.

The host's time counts unless CUDA graphs are on. No result is stored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from evtc import private
from evtc.compiler.tuning.card import Call, Card, host_microseconds
from evtc.frontend.fx import example, layout_of
from evtc.ir import symbols
from evtc.ir.graph import Graph
from evtc.ir.primitives import PRIMITIVES
from evtc.ir.stage import Buffer
from evtc.pytorch.regions import Region

# Adds nodes to a graph and gives their results. The function says what stands there for a node of Dynamo's graph.
Body = Callable[[fx.Graph, Callable[[fx.Node], Any]], Sequence[fx.Node]]

_ROUNDS = 9


def takes_any_data(graph: Graph) -> bool:
    """An index, a divisor or a probability that was drawn at random could stop the device."""
    return not any(node.op in PRIMITIVES and PRIMITIVES[node.op].fault for node in graph.nodes())


class Referee:
    """Each entrant is compiled by Inductor, with these `mode` and `options`."""

    def __init__(self, mode: str | None, options: dict[str, Any], has_graphs: bool) -> None:
        self.has_graphs = has_graphs
        self.inductor = private.inductor(mode, options | {"triton.cudagraphs": False})

    def race(self, region: Region, fused: Body, autocast: torch.dtype | None) -> list[float]:
        """The microseconds of a step of `fused`, and of the region as it stands. CUDA graphs leave out the host's."""
        results, inside = [*map(example, region.outputs)], set(region.nodes)
        sources = (x for node in region.nodes for x in node.all_input_nodes if x not in inside)
        device = results[0].device
        with (
            private.outside_tracing(),
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # in place of a checkpoint's
            torch.set_grad_enabled(any(x.requires_grad for x in results)),
        ):
            tensors = {x: _random(example(x)) for x in dict.fromkeys(sources) if isinstance(example(x), Tensor)}
            bodies = fused, lambda graph, given: _copy(region, graph, given)
            steps = [self._step(body, tensors, device.type, autocast) for body in bodies]
            times = Card(device, "sm_90a").race(steps, _ROUNDS)
            return times if self.has_graphs else [*map(max, times, map(host_microseconds, steps))]

    def _step(self, body: Body, tensors: dict[fx.Node, Tensor], device: str, autocast: torch.dtype | None) -> Call:
        graph, inputs = fx.Graph(), [*tensors.values()]
        given = {node: graph.placeholder(f"x{i}") for i, node in enumerate(tensors)}
        graph.output(tuple(body(graph, lambda x: given.get(x) or _constant(example(x)))))
        with torch.autocast(device, autocast, enabled=autocast is not None):
            forward = self.inductor(fx.GraphModule(torch.nn.Module(), graph), inputs)
        leaves = [x for x in inputs if x.requires_grad]

        def step() -> None:
            if outputs := [y for y in forward(*inputs) if y.requires_grad]:
                torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs], allow_unused=True)

        step()  # whatever is loaded or tuned on first use is so now
        return step


def _copy(region: Region, graph: fx.Graph, given: Callable[[fx.Node], Any]) -> list[fx.Node]:
    new: dict[Any, Any] = {}
    for node in region.nodes:
        if node in region.updates and node.args[0] not in new:  # a leaf cannot be changed in place
            new[node.args[0]] = graph.call_function(torch.clone, (given(node.all_input_nodes[0]),))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: new.get(x) or given(x))
        new[node] = graph.create_node(node.op, node.target, args, kwargs)
    return [new[node] for node in region.outputs]


def _constant(x: Any) -> Any:
    return [*map(symbols.example, x)] if isinstance(x, torch.Size) else symbols.example(x)


def _random(x: Tensor) -> Tensor:
    sizes, strides, offset, dtype = layout_of(x)
    data = torch.randn(offset + Buffer("", dtype, sizes, strides).span, device=x.device).to(dtype)
    return data.as_strided(sizes, strides, offset).requires_grad_(x.requires_grad)
