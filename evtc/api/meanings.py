"""What evtc's own calls mean inside a function. These are inlined in their place, under the outer call's options."""

from typing import Any

import torch

from evtc.frontend.ops.products import accumulate, as_right_operand, check_blocks, entered, narrowed, refuse
from evtc.frontend.scaled import Scaled
from evtc.frontend.spec import PerGroup, PerRow
from evtc.operators.ragged.nested import experts_call, ragged_call

LISTS = (list, tuple, torch.nn.ParameterList, torch.nn.ModuleList)  # of operands, or of functions


def _parts(b: Any) -> Any:
    return b if isinstance(b, (tuple, list)) and not isinstance(b, Scaled) else (b,)


def _data(x: Any) -> Any:
    return x.data if isinstance(x, Scaled) else x


def _scales(x: Any) -> Any:
    return x.scales if isinstance(x, Scaled) else None


def scaled(t: Any, scales: Any) -> Any:
    check_blocks(t, scales)
    return Scaled(t, scales)


def _transposed(weight: Any, x: Any) -> Any:
    b = as_right_operand(_data(weight), _data(x))
    return b if not isinstance(weight, Scaled) else weight.mT if b.ndim > 1 else weight


def gemm(a: Any, b: Any, fn: Any = None, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    if out is not None:
        refuse("`out=` cannot be used inside a function", "Return the result.")
    y = accumulate(_data(a), [_data(x) for x in _parts(b)], [_scales(x) for x in (a, *_parts(b))])
    outer = entered(y)
    result = y if fn is None else fn(y, *args, **kwargs)
    entered(outer)
    return result


def linear(x: Any, weight: Any, fn: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return gemm(x, [_transposed(part, x) for part in _parts(weight)], fn, *args, **kwargs)


def mlp(x: Any, w1: Any, w2: Any, fn: Any, /, *args: Any, then: Any = None, **kwargs: Any) -> Any:
    hidden = linear(x, w1, fn, *args, **kwargs)
    return linear(hidden if isinstance(hidden, Scaled) else hidden.to(_parts(w2)[0].dtype), w2, then)


def one_product(plan: Any, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (linear if plan._settings[2] else gemm)(a, b, plan.fn, *args, **kwargs)


def mlp_plan(plan: Any, x: Any, w1: Any, w2: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mlp(x, w1, w2, plan.fn, *args, **kwargs)


def grouped_gemm(
    a: Any, b: Any, fn: Any = None, /, *args: Any, offs: Any = None, out: Any = None, **kwargs: Any
) -> Any:
    if out is not None:
        refuse("`out=` cannot be used inside a function", "Return the result.")
    if fn is None and (args or kwargs):
        refuse("an argument was given, but no function to take it", "Pass the function after the operands.")
    if offs is not None and (isinstance(a, Scaled) or isinstance(b, Scaled)):
        return ragged_call(_data(a), _data(b), offs, fn, args, kwargs, (_scales(a), _scales(b)))
    if offs is not None:
        return ragged_call(narrowed(a), narrowed(b), offs, fn, args, kwargs)
    if isinstance(a, Scaled) or isinstance(b, Scaled) or not (isinstance(a, LISTS) or isinstance(b, LISTS)):
        refuse("`a` and `b` are not lists, and there is no `offs` to cut them into groups", "Use evtc.gemm.")
    groups = len(a if isinstance(a, LISTS) else b)

    def own(x: Any, group: int, lists: Any = list) -> Any:
        entries = x.tensor if isinstance(x, PerGroup) else x if isinstance(x, lists) else None
        if entries is not None and len(entries) != groups:
            refuse(f"a list has {len(entries)} entries, but there are {groups} groups", "Give one for each group.")
        return x if entries is None else entries[group]

    return [
        gemm(
            *[own(x, g, LISTS) for x in (a, b, fn)],
            *[own(x, g) for x in args],
            **{k: own(kwargs[k], g) for k in kwargs},
        )
        for g in range(groups)
    ]


def grouped_plan(plan: Any, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
    return grouped_gemm(a, b, plan.fn, *args, **kwargs)


def moe(
    x: Any, w1: Any, w2: Any, experts: Any, weights: Any, fn: Any, /, *args: Any, then: Any = None, **kwargs: Any
) -> Any:
    operands = [each if isinstance(each, Scaled) else narrowed(each) for each in (x, *_parts(w1), w2)]
    return experts_call([*operands, experts, weights], _data(x), (fn, args, kwargs), then)


def moe_plan(plan: Any, x: Any, w1: Any, w2: Any, experts: Any, weights: Any, /, *args: Any, **kwargs: Any) -> Any:
    return moe(x, w1, w2, experts, weights, plan.fn, *args, **kwargs)


def per_group(tensor: Any) -> Any:
    return PerGroup(tensor)


def per_row(tensor: Any) -> Any:
    return PerRow(tensor)


def attention_numbers(scores: Any, scale: float | None, q_offset: int) -> Any:
    """A call's second function, through which attention's own numbers are run-time ones."""
    return scores


def fused(plan: Any, /, *args: Any, **kwargs: Any) -> Any:
    return plan.fn(*args, **kwargs)


def fused_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module.plan.fn(*args, **kwargs)
