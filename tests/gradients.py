"""The oracle for gradients: autograd through the user's own function, in float64."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import evtc
from tests.support import assert_accurate, eager, poisoned


def leaves_like(inputs, dtype=None):
    """Detached copies with the same strides. Each float requires grad unless it is `frozen`."""

    def leaf(x):
        if not x.is_floating_point():
            return x
        return x.detach().to(dtype or x.dtype).requires_grad_(not hasattr(x, "frozen"))

    return tree_map_only(torch.Tensor, leaf, inputs)


def frozen(x):
    x.frozen = True
    return x


def gradients_of(call, inputs, weights):
    """The outputs of `call(*inputs)`, and the gradients of their sum under `weights`, which is filled if empty."""
    outputs = [y for y in tree_leaves(call(*inputs)) if y is not None]
    if not weights:
        weights += [torch.randn(y.shape, device=y.device).to(y.dtype) for y in outputs]
    pairs = [(y, w.to(y.dtype)) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
    leaves = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad]
    if not pairs:
        return outputs, [torch.zeros_like(x) for x in leaves]
    ys, gs = zip(*pairs, strict=True)
    return outputs, list(torch.autograd.grad(ys, leaves, gs, materialize_grads=True))


def check_against(ours, theirs, *inputs, floor=0.0):
    """Hold the outputs and gradients of `ours(*inputs)` to the promise, with `theirs` as eager."""
    weights = []
    baseline = gradients_of(theirs, leaves_like(inputs), weights)
    want = gradients_of(theirs, leaves_like(inputs, torch.float64), weights)
    with poisoned():
        got = gradients_of(ours, leaves_like(inputs), weights)
    assert_accurate(got, want, baseline, floor=floor)
    return got[1]


def check_gradients(fn, a, b, *args, via=None, floor=0.0):
    ours = via or (lambda a, b, *args: evtc.gemm(a, b, fn, *args))
    return check_against(ours, lambda *inputs: eager(fn, *inputs), a, b, *args, floor=floor)


def saved_by(call, *inputs):
    """The result of `call(*inputs)`, and the tensors that it saves which are neither inputs nor outputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = call(*inputs)
    known = {x.data_ptr() for x in tree_leaves((inputs, result)) if torch.is_tensor(x)}
    return result, [x for x in saved if x.data_ptr() not in known]
