"""`torch.compile(model, backend="evtc")`: regions around the products become calls, and Inductor gets the rest."""

import functools
import json
import logging
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import fx

from evtc import private
from evtc.compiler import cuda
from evtc.compiler.options import Options
from evtc.compiler.target import Settings
from evtc.compiler.training import needed_gradients
from evtc.compiler.tuning.compilers import compile_all
from evtc.errors import EvtcError
from evtc.frontend.fx import FxReader, example, layout_of, memory_order, name_of, tensors_of
from evtc.ir.graph import Graph
from evtc.passes.autodiff import differentiable
from evtc.passes.saving import LEAN
from evtc.pytorch import dropout, gain, masks, measure, ops, sdpa
from evtc.pytorch.regions import Finder, IsStable, Region, originals, stability
from evtc.pytorch.serialized import dump, load

_log = logging.getLogger("evtc")
_PRODUCTS = {
    "linear",
    "matmul",
    "mm",
    "mv",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "grouped_mm",
    "scaled_mm",
}  # to report
# These look at the gradient of a value that a region might hide, or transform the ops that follow them.
_OF_AUTOGRAD = ("register_hook", "retain_grad", "grad", "backward", "increment_nesting", "enter_dual_level")


class Backend:
    __name__ = "evtc"

    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
    ) -> Callable[..., Any]:
        """`mode` and `options` are Inductor's, but for "evtc.force"."""
        options = dict(options or {})
        force = bool(options.pop("evtc.force", False))
        inductor = private.inductor(mode, options)
        graphs = {each: private.copy_of(each.graph) for each in module.modules() if isinstance(each, fx.GraphModule)}
        config = inductor.get_compiler_config()
        is_measured = config["max_autotune"] and not force
        referee = measure.Referee(mode, options, config["triton.cudagraphs"]) if is_measured else None
        fuser = _Fuser(force, config, referee)
        try:
            with private.no_dispatch_modes():
                fuser.fuse(module)
            _log.info("%s", fuser)
            if fuser.is_changed:
                with ThreadPoolExecutor(1) as thread:
                    kernels = thread.submit(_compile, fuser.drafts)
                    compiled = inductor(module, inputs)
                    kernels.result()  # so that no region can fail when it runs
                return compiled
        except private.RestartAnalysis:
            raise
        except Exception as error:
            for each, graph in graphs.items():
                each.graph = graph
            compiled = inductor(module, inputs)
            _log.warning("a graph is left to Inductor, since it did not compile with evtc's calls in it: %r", error)
            return compiled
        return inductor(module, inputs)

    def reset(self) -> None:
        private.inductor("reduce-overhead", {}).reset()


backend = Backend()
for _op in ("forward", "forward_host", "backward", "backward_host"):
    private.call_directly(f"evtc.{_op}", ops.__name__, f"DIRECT[{_op!r}]")


class _Fuser:
    """It prints as its report."""

    def __init__(self, force: bool, config: dict[str, Any], referee: measure.Referee | None) -> None:
        self.force, self.config, self.referee = force, config, referee
        self.times: dict[object, list[float]] = {}  # layers that are alike race once
        self.regions, self.fused, self.is_changed = 0, 0, False
        self.is_chosen = False  # whether SDPA's kernel is the user's choice
        self.left: list[str] = []
        self.masks: Counter[str] = Counter()  # how many calls of SDPA were taken in each way
        self.pattern, self.recomputed = functools.cache(masks.pattern), functools.cache(masks.recomputed)
        self.drafts: cuda.Drafts = set()

    def __str__(self) -> str:
        total, regions = self.fused + len(self.left), f"{self.regions} region{'s' * (self.regions != 1)}"
        taken = [f"{count} attention{'s' * (count != 1)} {how}" for how, count in self.masks.items()]
        return "\n  ".join([f"fused {self.fused} of {total} products, in {regions}", *taken, *self.left])

    def fuse(self, module: fx.GraphModule, reason: str = "", is_checkpointed: bool = False) -> None:
        """With a `reason`, its products are only reported."""
        graph = module.graph
        products = [node for node in graph.nodes if node.op.startswith("call_") and _name(node) in _PRODUCTS]
        if self.config["emulate_precision_casts"]:
            reason = "emulate_precision_casts is set"
        if any(node.op.startswith("call_") and _name(node).endswith(_OF_AUTOGRAD) for node in graph.nodes):
            reason = "the graph has a hook or a transform of autograd's"
        reasons = {node: reason or self._unsuited(node) for node in products}
        self.is_chosen |= sdpa.has_chosen_kernel(graph)  # before the bodies that it may enclose
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(body := operator.attrgetter(node.target)(module), fx.GraphModule):
                if {name_of(user) for user in node.users} != {"tag_activation_checkpoint"}:
                    self.fuse(body, reason or "it is inside a higher-order op")
                else:
                    self.fuse(body, reason or "a checkpoint has a policy" * private.has_checkpoint_policy(body), True)
        stable = functools.cache(lambda: stability(graph))  # only for a graph that needs it
        for node in sdpa.calls(graph):
            try:
                if why := reason or self._unsuited(node) or sdpa.fault(node, stable(), self.is_chosen):
                    why *= sdpa.arguments(node).attn_mask is not None
                else:
                    why = self._attend(node, stable(), is_checkpointed)
            except Exception as error:
                why = getattr(error, "reason", repr(error))
            self.left += [f"left {node.name}{_place(node)}: {why}"] * bool(why)
        if not all(reasons.values()):
            sdpa.write_out_autocast(graph)
            with dropout.as_products(graph) as draws:
                finder = Finder(graph, self._veto, draws)
                reasons = {node: finder.refused.get(node, "nothing reads it") for node in products}
                for region in finder.regions():
                    try:
                        self._replace(graph, region, is_checkpointed)
                    except Exception as error:
                        reasons.update(dict.fromkeys(region.products, getattr(error, "reason", repr(error))))
                    else:
                        self.regions, self.fused = self.regions + 1, self.fused + len(region.products)
                        reasons = {node: why for node, why in reasons.items() if node not in region.products}
        if self.is_changed or not all(reasons.values()):
            module.recompile()
        self.left += [f"left {node.name}{_place(node)}: {why}" for node, why in reasons.items()]

    def _attend(self, node: fx.Node, is_stable: IsStable, is_checkpointed: bool) -> str:
        """For a call of SDPA. It gives or raises the reason why one that might gain is left to PyTorch."""
        mask = sdpa.arguments(node).attn_mask
        pattern = None if mask is None else self.pattern(mask, is_stable)
        is_dropped = pattern is not None and sdpa.drop_mask(node, pattern == "causal")
        if mask is None or is_dropped:
            self.is_changed |= sdpa.group_heads(node, is_stable) or is_dropped
            given, nodes, how = sdpa.arguments(node), [], "as a plain causal call"
            if given.is_causal is not True or not gain.beats_cudnn(*map(example, (*given[:3], node))):
                if is_dropped:
                    self.masks[f"left to PyTorch without the mask, which is always {pattern}"] += 1
                return ""
        else:
            nodes = self.recomputed(mask, is_stable)
            how = f"with the mask {'recomputed' if nodes else 'read from memory'}"
            if not self.force and (why := gain.attention_veto(*map(example, (*sdpa.arguments(node)[:4], node)))):
                return why
        with sdpa.as_region(node, nodes, is_stable) as region:
            self._replace(node.graph, region, is_checkpointed)
        self.masks[f"taken, {how}"] += 1
        return ""

    def _unsuited(self, node: fx.Node) -> str:
        device = next((x.device for x in tensors_of(node)), torch.device("meta"))
        is_usable = device.type in ("cpu", "cuda") if self.force else gain.is_tuned(device)
        return "" if is_usable else f"evtc has no tuned kernel for this {device.type} device"

    def _veto(self, reader: FxReader, graph: Graph) -> str:
        if graph.seed is not None:  # its numbers would depend on whether its region is taken
            return "it draws random numbers"
        if graph.count("matmul") and not self.force:
            return gain.veto(reader, graph) if gain.is_tuned(reader.tracer.device) else "it is on another device"
        return ""

    def _replace(self, graph: fx.Graph, region: Region, is_checkpointed: bool) -> None:
        """It raises before it changes anything."""
        results = [example(node) for node in region.outputs]
        reader, orders = FxReader(results[0].device), [*map(memory_order, results)]
        for node in region.nodes:
            reader.run(node, node in region.updates)
        # A call's results are contiguous, so each is given with its dimensions in the order of eager's strides.
        values = [reader.values[node] for node in region.outputs]
        traced = reader.graph([x.permute(order) if order else x for x, order in zip(values, orders, strict=True)])
        given = [*map(example, reader.tensors)]
        is_training = any(x.requires_grad for x in results)
        saved = (x for node in reader.tensors for each in originals(node) for x in tensors_of(each))
        if is_training and any(map(private.version, saved)):  # even through a copy, which Inductor drops
            raise EvtcError("its backward might read an input that is changed in place")
        needs = needed_gradients(traced, [is_training and getattr(x, "requires_grad", False) for x in given])
        active = differentiable(traced, {node for node, needed in zip(traced.tensors, needs, strict=False) if needed})
        if [node in active for node in traced.outputs] != [x.requires_grad for x in results]:
            raise EvtcError("a result would not require a gradient where eager's does")
        # A checkpoint would run the whole call again, though its backward seldom needs the last product.
        ends = all(user.op == "output" or user in region.nodes for node in region.nodes for user in node.users)
        is_lean = self.force or gain.has_large_product(traced, reader.tracer.shapes)
        settings = Settings(
            "region", Options(recompute=LEAN if is_lean else None), has_library=True, added=[*range(len(given))]
        )
        program = dump(traced, settings, 0, reruns=is_checkpointed and ends)
        key = program, tuple(map(layout_of, given)), tuple(needs), results[0].device
        # Attention has been judged already, and its time with a random mask would tell nothing.
        referee = self.referee if region.products and self.referee and measure.takes_any_data(traced) else None
        if (drafts := _draft(*key, self.force or referee is not None or not region.products)) is None:
            raise EvtcError("its region would gain too little")
        call = functools.partial(_call, region, reader, program, orders)
        if referee is not None:
            if key not in self.times:
                _compile(drafts)
                self.times[key] = referee.race(region, call, reader.autocast)
            ours, theirs = self.times[key]
            if ours >= theirs:
                raise EvtcError(f"its region took {ours:.0f} µs, and {theirs:.0f} under Inductor")
        self.drafts, self.is_changed = self.drafts | drafts, True
        with graph.inserting_before(region.nodes[-1].next):
            _put_in_place(graph, region, call(graph, lambda x: x))


def _name(node: fx.Node) -> str:
    return name_of(node).partition(".")[0].strip("_")


def _place(node: fx.Node) -> str:
    frames = [line.strip() for line in (node.stack_trace or "").splitlines() if line.strip().startswith("File ")]
    return f" ({frames[-1]})" if frames else ""


@functools.lru_cache(maxsize=256)  # layers that are alike are judged once
def _draft(
    program: str, layouts: Sequence[Any], needs: Sequence[bool], device: torch.device, force: bool
) -> cuda.Drafts | None:
    """A region's kernels, forward and backward, or None if it is not worth taking."""
    tensors = [torch.empty(0, dtype=dtype, device="meta").as_strided(*layout) for *layout, dtype in layouts]
    with cuda.drafting() as drafts:
        if not force:
            return drafts if gain.gains(load(program), tensors, needs, device) else None
        for _, compiled, given in gain.directions_of(load(program), tensors, needs):
            compiled.build(given, running=False, device=device)
    return drafts


def _compile(drafts: cuda.Drafts) -> None:
    for arch in {arch for arch, _ in drafts}:
        slowest_first = sorted((source for own, source in drafts if own == arch), key=lambda source: -len(source[1]))
        for kernel in compile_all(slowest_first, arch).values():
            if isinstance(kernel, EvtcError):
                raise kernel


def _call(
    region: Region,
    reader: FxReader,
    program: str,
    orders: Sequence[Sequence[int]],
    graph: fx.Graph,
    given: Callable[[fx.Node], Any],
) -> list[fx.Node]:
    """A `measure.Body`, which gives the region's outputs by one call."""

    def emit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return graph.call_function(function, args, kwargs)

    def as_tensor(node: fx.Node) -> fx.Node:
        if tensors_of(node):
            return given(node)
        byte = emit(torch.empty, 1, dtype=torch.uint8, device=reader.tracer.device)
        return emit(torch.broadcast_to, byte, [given(node)])

    # As in `arguments.call_op`, so that a float is not compiled anew for each value.
    one = functools.partial(emit, torch.ones, (), dtype=torch.float64, device="cpu")
    floats = [emit(operator.mul, one(), given(x)) for x in reader.floats]
    numbers = json.dumps([{node.attrs[0]: "float" for node in reader.floats.values()}])
    call = emit(torch.ops.evtc.call.default, program, numbers, [*map(as_tensor, reader.tensors)], floats, [])
    results = []
    for position, (node, order) in enumerate(zip(region.outputs, orders, strict=True)):
        result = emit(operator.getitem, call, position)
        result = emit(torch.permute, result, [*map(order.index, sorted(order))]) if order else result
        results.append(emit(torch.clone, result) if private.version(example(node)) else result)  # the call may save it
    return results


def _put_in_place(graph: fx.Graph, region: Region, results: Sequence[fx.Node]) -> None:
    new = dict(zip(region.outputs, results, strict=True))
    for node, result in new.items():
        result.meta.update(node.meta)
    for node in region.repeated:
        new[node] = graph.node_copy(node, lambda x: new.get(x, x))
    for node in reversed(region.nodes):
        if node in new:
            node.replace_all_uses_with(new[node])
        if not node.users:  # a mask's nodes may serve several calls
            graph.erase_node(node)
