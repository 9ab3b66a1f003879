"""Matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from evtc.compiler.operands import check_scaled, check_scales
from evtc.errors import OperandError
from evtc.frontend.ops.operands import Scalar, peek, wrap
from evtc.frontend.ops.table import current, fail, formula, op, own_op
from evtc.frontend.values import Number, Value, static
from evtc.ir import build, products
from evtc.ir.node import Node
from evtc.ir.products import ACCUMULATORS, FP8
from evtc.ir.spec import TensorSpec
from evtc.ir.symbols import is_one


def _as_autocast_casts(x: Value) -> Value:
    """A transposed weight is cast as it lies, and then transposed."""
    dtype = current().narrowing
    if dtype is None or not x.dtype.is_floating_point or x.dtype in (dtype, torch.float64):
        return x

    def cast(node: Node) -> Node:
        return build.permute(cast(node.args[0]), node.attrs) if node.op == "permute" else build.cast(node, dtype)

    return wrap(cast(x.node))


def product(a: Value, parts: Sequence[Value], is_eager: bool = True, scales: Sequence[Value | None] = ()) -> Value:
    """`a @ cat(parts, -1)`."""
    tracer = current()
    a, *parts = (a, *parts) if scales else map(_as_autocast_casts, (a, *parts))
    if a.dtype not in ACCUMULATORS or (is_eager and a.dtype.itemsize == 1):
        raise fail(f"{a.dtype} matrices cannot be multiplied", "Cast them to a float of 16 bits or more.")
    for b in parts:
        if b.dtype != (parts[0].dtype if a.dtype in FP8 and b.dtype in FP8 else a.dtype):
            raise fail(f"a {a.dtype} matrix cannot be multiplied by a {b.dtype} one", "Cast them to one dtype.")
        if reason := _mismatch(a.sizes, b.sizes):
            raise fail(f"the shapes {a.sizes} and {b.sizes} cannot be multiplied: {reason}")
        if len(parts) > 1 and (b.ndim < 2 or b.sizes[:-2] != parts[0].sizes[:-2]):
            raise fail(
                f"only matrices with the same batch dimensions can be joined, not {parts[0].sizes} and {b.sizes}"
            )
    if scales:
        names = [
            "the left operand",
            *(f"right operand {i}" if parts[1:] else "the right operand" for i in range(len(parts))),
        ]
        _refusing(check_scales, names, [*map(_spec, (a, *parts))], [*map(_spec, scales)], False)
    node = products.multiply(a.node, [b.node for b in parts], [None if x is None else x.node for x in scales])
    tracer.note(node.args[0] if node.op == "reshape" else node)
    return wrap(node)


def _spec(x: Value | None) -> TensorSpec | None:
    return None if x is None else TensorSpec(x.sizes, x.dtype)


def _refusing(check: Callable[..., None], *args: Any) -> None:
    try:
        check(*args)
    except OperandError as error:
        raise fail(error.reason, error.advice) from None


def _mismatch(a: Sequence[int], b: Sequence[int]) -> str:
    if not a or not b:
        return "each needs a dimension"
    if a[-1] != (k := b[-min(len(b), 2)]):
        return f"K is {a[-1]} in one and {k} in the other"
    differ = any(not is_one(m) and not is_one(n) and m != n for m, n in zip(a[-3::-1], b[-3::-1], strict=False))
    return "their batch dimensions do not broadcast" * differ


@own_op
def accumulate(a: Value, parts: Any, scales: Any = ()) -> Value:
    """The product of evtc's own calls, which also take the 8-bit types that eager's `@` does not accumulate."""
    if not parts or not all(isinstance(part, Value) for part in parts):
        raise fail("a product's right operand is a tensor, or a tuple of at least one")
    return product(a, parts, False, scales if any(x is not None for x in scales) else ())


@own_op
def check_blocks(t: Value, scales: Value) -> None:
    _refusing(check_scaled, "the operand", _spec(t), _spec(scales))


@own_op
def entered(accumulator: Value | None) -> Value | None:
    """As `Tracer.enter`."""
    outer = current().enter(None if accumulator is None else accumulator.node)
    return None if outer is None else current().value(outer)


@own_op
def narrowed(x: Any) -> Any:
    """An operand as autocast casts it."""
    return _as_autocast_casts(x) if isinstance(x, Value) else x


@own_op
def refuse(reason: str, advice: str) -> None:
    raise fail(reason, advice)


def _of_ranks(a: Value, b: Value, ranks: tuple[int, int]) -> Value:
    if (a.ndim, b.ndim) != ranks or a.sizes[:-2] != b.sizes[:-2]:
        wanted = f"{ranks[0]} and {ranks[1]} dimensions" + ", and one batch size" * (ranks[0] == 3)
        raise fail(f"the shapes {a.sizes} and {b.sizes} cannot be multiplied: this op needs {wanted}", "Use @.")
    return product(a, [b])


formula("matmul __matmul__ torch.linalg.matmul", lambda x, other: product(x, [other]), in_place=False)
formula("__rmatmul__", lambda x, other: product(other, [x]), in_place=False)
formula("mm", lambda x, mat2: _of_ranks(x, mat2, (2, 2)))
formula("bmm", lambda x, mat2: _of_ranks(x, mat2, (3, 3)))
formula("mv", lambda x, vec: _of_ranks(x, vec, (2, 1)))


def _added(y: Value, bias: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    """As in PyTorch, a `beta` of 0 leaves out even a NaN."""
    bias = _as_autocast_casts(bias)
    if bias.dtype != y.dtype:
        raise fail(f"a {bias.dtype} tensor cannot be added to a {y.dtype} product", "Cast them to one dtype.")
    scaled: Any = y if not isinstance(alpha, Number) and alpha == 1 else y * alpha
    # The bias comes first, so that any product under it does, and this one is never stored.
    total: Any = (bias if not isinstance(beta, Number) and beta == 1 else bias * beta) + scaled
    if total.sizes != y.sizes:
        raise fail(f"a tensor of shape {bias.sizes} cannot be added to a product of shape {y.sizes}")
    return total if current().holds(beta != 0) else scaled.where(scaled.new_ones((), dtype=torch.bool), total)


@op("addmm")
def addmm(x: Value, mat1: Value, mat2: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    return _added(_of_ranks(mat1, mat2, (2, 2)), x, beta, alpha)


@op("baddbmm")
def baddbmm(x: Value, batch1: Value, batch2: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    return _added(_of_ranks(batch1, batch2, (3, 3)), x, beta, alpha)


@own_op
def as_right_operand(weight: Value, x: Value, is_batched: bool = True) -> Value:
    if not weight.ndim or not x.ndim or x.sizes[-1] != weight.sizes[-1] or (weight.ndim > 2 and not is_batched):
        raise fail(f"an input of shape {x.sizes} does not fit a weight of shape {weight.sizes}", "A weight is (N, K).")
    return weight.mT if weight.ndim > 1 else weight


@op("F.linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = product(x, [as_right_operand(weight, x, is_batched=False)])
    return y if bias is None else _added(y, bias)


@op("torch.einsum")
def einsum(equation: str, *operands: Any) -> Value:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], tuple | list) else operands
    if len(operands) != 2 or not all(isinstance(x, Value) for x in operands):
        raise fail("einsum is supported for two tensors", "Contract two at a time, in the order that you want.")
    terms, arrow, result = static(equation).replace(" ", "").partition("->")
    if terms.count(",") != 1:
        raise fail(f"the equation {equation!r} does not have two operands")
    left, right = (_subscripts(term, x) for term, x in zip(terms.split(","), operands, strict=True))
    dots = sorted({label for label in (*left, *right) if isinstance(label, int)})
    once = sorted(label for label in (*left, *right) if isinstance(label, str) and terms.count(label) == 1)
    before, has_dots, after = result.partition("...")
    wanted = [*before, *(dots if has_dots else ()), *after] if arrow else [*dots, *once]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= {*left, *right}:
        raise fail(f"the result of {equation!r} repeats a subscript, or has one that no operand has")

    sizes: dict[Any, Any] = {}
    for x, labels in zip(operands, (left, right), strict=True):
        for label, n in zip(labels, x.shape, strict=True):
            if label not in sizes or is_one(peek(sizes[label])):
                sizes[label] = n
            elif not is_one(peek(n)) and peek(n) != peek(sizes[label]):
                raise fail(f"the shapes {operands[0].sizes} and {operands[1].sizes} do not fit {equation!r}")
    batch = [label for label in wanted if label in left and label in right]
    inner = [label for label in left if label in right and label not in wanted]
    rows, cols = ([label for label in wanted if label in own and label not in batch] for own in (left, right))

    def arranged(x: Value, labels: list[Any], *axes: list[Any]) -> Value:
        x = _as_autocast_casts(x).expand([sizes[label] for label in labels])
        order = [*batch, *axes[0], *axes[1]]
        alone = [dim for dim, label in enumerate(labels) if label not in order]
        x, labels = (x.sum(alone) if alone else x), [label for label in labels if label in order]
        lengths = [math.prod(sizes[label] for label in axis) for axis in axes]
        return x.permute([*map(labels.index, order)]).reshape([*map(sizes.get, batch), *lengths])

    y = product(arranged(operands[0], left, rows, inner), [arranged(operands[1], right, inner, cols)])
    order = [*batch, *rows, *cols]
    return y.reshape([*map(sizes.get, order)]).permute([*map(order.index, wanted)])


def _subscripts(term: str, x: Value) -> list[Any]:
    """A letter for each dimension, or for one under `...` its position from the right."""
    before, has_dots, after = term.partition("...")
    count = x.ndim - len(before) - len(after)
    if not all(map(str.isalpha, before + after)) or count < 0 or (count and not has_dots):
        raise fail(f"the subscripts {term!r} do not fit a tensor of shape {x.sizes}")
    if len(set(before + after)) < len(before + after):
        raise fail(f"{term!r} takes a diagonal, which is not supported", "Take it outside, and pass the result.")
    return [*before, *range(-count, 0), *after]
