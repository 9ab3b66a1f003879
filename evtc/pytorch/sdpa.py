"""`scaled_dot_product_attention` in Dynamo's graph. A call may lose its mask, or become a region of its own."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from evtc import private
from evtc.frontend.fx import example, insert, is_plain, memory_order, name_of, tensors_of
from evtc.frontend.ops.table import current, own_op
from evtc.ir import build, symbols
from evtc.ir.shapes import Shapes
from evtc.ir.sweep import MAX_WIDTH
from evtc.operators.attention.operands import broadcast, turned_node
from evtc.operators.attention.operator import attend
from evtc.operators.attention.steps import Setting
from evtc.passes.outline import outline
from evtc.pytorch.regions import IsStable, Region, ancestors, originals


class Arguments(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False


def calls(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)


def arguments(node: fx.Node) -> Arguments:
    return Arguments(*node.args, **node.kwargs)


def has_chosen_kernel(graph: fx.Graph) -> bool:
    """Whether the user has a say in which of PyTorch's kernels its calls run."""
    cuda = torch.backends.cuda
    is_default = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    return not is_default or any("sdpa_kernel" in name_of(node) for node in graph.nodes)


def fault(node: fx.Node, is_stable: IsStable, is_chosen: bool) -> str:
    """Why a call must stay as it is, if it must."""
    given, result = arguments(node), example(node)
    operands, mask = [*map(example, given[:3])], given.attn_mask and example(given.attn_mask)
    is_autocast = any(x.dtype != result.dtype for x in operands)
    # PyTorch's call saves a converted mask, and keys and values that are repeated.
    saved = [*originals(given.key), *originals(given.value)]
    saved += () if mask is None else ancestors(given.attn_mask, tensors_of)
    faults = {
        "it has dropout": given.dropout_p != 0,
        "its kernel was chosen by sdpa_kernel": is_chosen,
        "it is annotated, as with a stream of its own": node.meta.get("custom"),
        "it has a tensor that is not plain": not all(is_plain(x) for x in (*operands, mask) if x is not None),
        "its operands do not have 4 dimensions": any(x.dim() != 4 for x in operands),
        f"it is in {result.dtype}": result.is_cuda and result.dtype.itemsize != 2,
        f"a head size is over {MAX_WIDTH}": any(symbols.example(x.size(-1)) > MAX_WIDTH for x in operands),
        "it is causal too": mask is not None and given.is_causal is not False,
        # Autocast would round it, and the graph does not say whether that is on.
        "its mask has another dtype": mask is not None
        and not is_autocast
        and mask.dtype not in (torch.bool, result.dtype),
        "its backward might read an input that is changed in place": result.requires_grad
        and not all(is_stable(x) for x in saved if x.op == "placeholder"),
    }
    return next((reason for reason, holds in faults.items() if holds), "")


def drop_mask(node: fx.Node, is_causal: bool) -> bool:
    """Unless a causal mask is broadcast."""
    given = arguments(node)
    lengths = [symbols.example(example(x).size(-2)) for x in given[:2]]
    if is_causal and [*example(given.attn_mask).shape[-2:]] != lengths:
        return False
    _call_with(node, given._replace(attn_mask=None, is_causal=is_causal))
    return True


def group_heads(node: fx.Node, is_stable: IsStable) -> bool:
    """For a call with no mask: it reads repeated keys and values in place, if FlashAttention could still take it."""
    given = arguments(node)
    q, k, v = ([*map(symbols.example, example(x).shape)] for x in given[:3])
    if k != v or q[:2] != k[:2] or (given.is_causal is not False and q[2] != k[2]):
        return False
    with _tidying(given[1:3]) as made:
        made += (_unrepeated(x, 1, node, is_stable) for x in given[1:3])
        key, value = made
        key_heads, value_heads = (symbols.example(example(x).size(1)) for x in (key, value))
        if is_grouped := key_heads == value_heads < k[1] and example(key).stride(-1) == example(value).stride(-1) == 1:
            _call_with(node, given._replace(key=key, value=value, enable_gqa=True))
    return is_grouped


def _call_with(node: fx.Node, given: Arguments) -> None:
    """Another kernel's result may lie in another order. Later views need the old one."""
    order = memory_order(example(node)) or [*range(4)]
    node.args, node.kwargs = given[:3], dict(zip(given._fields[3:], given[3:], strict=True))
    users, add = [*node.users], node.graph.call_function
    with node.graph.inserting_before(node.next):
        result = add(torch.permute, (node, order))
        result = node.graph.call_method("contiguous", (result,))
        result = add(torch.permute, (result, [*map(order.index, range(4))]))
    result.meta.update(node.meta)
    for user in users:
        user.replace_input_with(node, result)


@contextlib.contextmanager
def as_region(node: fx.Node, mask_nodes: Sequence[fx.Node], is_stable: IsStable) -> Iterator[Region]:
    """With the nodes that give its mask. On an exception the call is put back."""
    given, result, before = arguments(node), example(node), (node.target, node.args, node.kwargs)
    with _tidying(given[1:3]) as made:
        made += given.query, *(_unrepeated(x, 1, node, is_stable) for x in given[1:3])
        # A call's results and gradients are contiguous, so it is given each tensor in the order that it lies in.
        rows_first = [memory_order(x) == [0, 2, 1, 3] for x in (result, *map(example, made[1:]))]
        for i, is_turned in enumerate(rows_first):
            if example(made[i]).dtype != result.dtype:
                made[i] = insert(node, "to", made[i], result.dtype)
            if is_turned:
                made[i] = insert(node, "transpose", made[i], 1, 2)
        args = *made, given.attn_mask, given.is_causal, given.scale, rows_first
        node.target, node.args, node.kwargs = _attention, args, {}
        try:
            yield Region([*mask_nodes, node], [], [node], [], [])
        except Exception:
            node.target, node.args, node.kwargs = before
            raise


@own_op
def _attention(q: Any, k: Any, v: Any, mask: Any, is_causal: Any, scale: Any, rows_first: Any) -> Any:
    """With no mask it stands for a fused kernel of PyTorch's, so it saves no more than that does."""
    tracer, nodes = current(), [x.node for x in (q, k, v)]
    operands, spec = broadcast([*map(turned_node, nodes, rows_first)], tracer.shapes)
    stand_in = build.tensor("<scores>", spec.dtype, len(spec.shape))
    tracer.shapes[stand_in] = spec.shape
    scores: Any = tracer.value(stand_in)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask.to(spec.dtype)
    modifier, inputs = outline([scores.node], stand_in, None, lambda node: False, {stand_in: "scores"}, tracer.origins)
    numbers = None if scale is None else tracer.host("float", scale).node, build.const(0)
    shapes = Shapes({node: tracer.shapes[inputs[node]] for node in modifier.tensors})
    setting = Setting("sdpa", is_causal, False, rows_first, residual=mask is not None)
    return tracer.value(attend(operands, modifier, shapes, inputs, *numbers, setting)[0])


def _unrepeated(node: fx.Node, axis: int, user: fx.Node, is_stable: IsStable) -> fx.Node:
    """With one of each run of heads that the graph repeats along `axis`. New nodes go before `user`."""
    x, name, source = example(node), name_of(node), node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or not (_is_alike(source, x) and is_stable(source) and is_stable(node)):
        return node
    wide = example(source).shape
    if name == "contiguous":
        return node if (found := _unrepeated(source, axis, user, is_stable)) is source else found
    if name == "transpose" and len(dims := [n % 4 for n in node.args[1:] if isinstance(n, int)]) == 2:
        found = _unrepeated(source, sum(dims) - axis if axis in dims else axis, user, is_stable)
        return node if found is source else insert(user, "transpose", found, *dims)
    if name == "repeat_interleave" and isinstance([*node.args, node.kwargs.get("repeats")][1], int):
        return source if len(wide) == 4 and wide[axis] < x.size(axis) else node
    if name in ("reshape", "view", "flatten") and name_of(source) == "expand" and len(wide) == 5:
        single: Any = source.args[0]
        before, (heads, times), after = wide[:axis], wide[axis : axis + 2], wide[axis + 2 :]
        if x.shape == (*before, heads * times, *after) and example(single).shape == (*before, heads, 1, *after):
            return insert(user, "squeeze", single, axis + 1) if _is_alike(single, x) else node
    return node


def _is_alike(source: fx.Node, copy: Tensor) -> bool:
    x = example(source)
    return is_plain(x) and (x.dtype, x.requires_grad) == (copy.dtype, copy.requires_grad)


@contextlib.contextmanager
def _tidying(old: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    """Afterwards, those of these and of the list's that nothing reads are erased, so that no region stores one."""
    nodes: list[fx.Node] = []
    graph = old[0].graph
    try:
        yield nodes
    finally:
        unread, left = [*nodes, *old], set(graph.nodes)
        for node in unread:
            if node in left and node.op != "placeholder" and not node.users:
                unread += node.all_input_nodes[:1]
                left.remove(node)
                graph.erase_node(node)


def write_out_autocast(graph: fx.Graph) -> None:
    """Autocast narrows attention's operands. As nodes, those casts can end an epilogue, unless heads are repeated."""
    for node in calls(graph):
        operands: Any = node.args[:3]
        for position, x in enumerate(operands):
            wide, dtype = example(x), example(node).dtype
            is_repeated = any(name_of(each).startswith(("expand", "repeat")) for each in (x, *x.all_input_nodes))
            if type(wide) is private.FakeTensor and wide.dtype != dtype and not is_repeated:
                node.update_arg(position, insert(node, "to", x, dtype))
