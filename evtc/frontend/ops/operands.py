"""PyTorch's rules for operands: type promotion, broadcasting, dimensions and sizes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any

import torch

from evtc.frontend.ops.table import Decorated, current, describe, fail, formula, op
from evtc.frontend.values import Complex, Number, Value, static
from evtc.ir import build
from evtc.ir.node import Node, compute_dtype, walk
from evtc.ir.numbers import TOO_WIDE
from evtc.ir.primitives import PRIMITIVES, kind_of
from evtc.ir.shapes import ROWS, broadcast
from evtc.ir.spec import DTYPES
from evtc.ir.symbols import example, is_one
from evtc.ir.variables import for_error

Scalar = Number | int | float
Operand = Value | Number | int | float
Dims = int | tuple[int, ...] | list[int] | None

ON_COMPLEX: dict[str, Callable[..., Value]] = {}  # what some primitives do with a complex operand


def by_part(function: Decorated) -> Decorated:
    """For an op that only moves elements, and so moves a complex tensor's parts alike."""

    @wraps(function)
    def either(x: Value, *args: Any, **kwargs: Any) -> Value:
        if isinstance(x, Complex):
            return Complex(function(x.real, *args, **kwargs), function(x.imag, *args, **kwargs))
        return function(x, *args, **kwargs)

    return either  # type: ignore[return-value]


def wrap(node: Node) -> Value:
    return current().value(node)


def peek(n: Any) -> Any:
    """A number's value in this call, with nothing assumed."""
    return n.settled().value if isinstance(n, Number) else n


def is_bool(n: Scalar) -> bool:
    return n.node.dtype is bool if isinstance(n, Number) else isinstance(n, bool)


def supported(dtype: Any) -> torch.dtype:
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(dtype, dtype)
    if dtype not in DTYPES:
        raise fail(f"{dtype} is not a supported dtype", f"Use one of {', '.join(map(str, DTYPES))}.")
    return dtype


def dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, Value):
        return x.dtype
    if not isinstance(x, Scalar):
        raise fail(f"an operand cannot be {describe(x)}", "Give a tensor or a number.")
    return {bool: torch.bool, int: torch.int64}.get(example(peek(x)).__class__, torch.get_default_dtype())


def common_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    try:
        return reduce(torch.promote_types, dtypes)
    except RuntimeError:
        raise fail(f"{' and '.join(map(str, dtypes))} have no common dtype", "Cast first, as with .float().") from None


def result_type(*operands: Any) -> torch.dtype:
    """Tensors with dimensions outrank 0-dim ones, which outrank numbers, unless those are of a higher kind."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    has_floats = any(isinstance(x, Value) and x.dtype.is_floating_point for x in operands)
    for x in operands:
        if has_floats and isinstance(x, Scalar):  # its own type cannot matter, so it need not be settled
            continue
        tiers[2 if not isinstance(x, Value) else 0 if x.ndim else 1].append(dtype_of(x))
    return max((common_dtype(tier) for tier in tiers if tier), key=lambda dtype: "bif".index(kind_of(dtype)))


def float_type(*operands: Any) -> torch.dtype:
    dtype = result_type(*operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def typed(x: Operand, dtype: torch.dtype) -> Node:
    """An operand as a tensor node of `dtype`; no float is rounded."""
    if isinstance(x, Value):
        return build.convert(x.node, dtype)
    kind = {"f": float, "i": int, "b": bool}[kind_of(dtype)]
    if not isinstance(x, Number):
        if isinstance(x, int) and not -(2**63) <= x < 2**64:
            raise fail("an int that meets a tensor must fit in 64 bits", "Write it as a float.")
        node = build.const(kind(x))
    else:
        x = x.settled() if kind is int else x
        node = x.node if x.node.dtype is kind else current().host(kind.__name__, x).node
    if kind is not int:
        return build.scalar(node, dtype)
    if not -(2**63) <= example(peek(x)) < 2**63:
        raise fail(TOO_WIDE)
    if not isinstance(x, Number) and torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max:
        return build.scalar(node, dtype)
    return build.convert(build.scalar(node, torch.int64), dtype)  # wraps around, as in PyTorch


def representable(x: Operand, dtype: torch.dtype) -> Operand:
    """`x`, for an op in which PyTorch refuses a number that overflows `dtype`."""
    if isinstance(x, Value) or dtype == torch.bool:
        return x
    info, holds = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype), current().holds
    if isinstance(x, Number) and (
        info.max > 2**32 or (_counts(x) and (info.max > 2**16 or current().group))
    ):  # not worth a test on every call
        return x
    if holds((x > info.max) | (x < min(info.min, -info.max))) and holds((x != math.inf) & (x != -math.inf)):
        raise fail(f"{peek(x)} overflows {dtype}", f"Keep it within ±{info.max}, or cast the tensor first.")
    return x


def _counts(n: Number) -> bool:
    """Whether it is made from a size."""
    return any(node.op == "size" for node in walk([n.node]))


def some_tensor(*operands: Operand) -> None:
    if not any(isinstance(x, Value) for x in operands):
        raise fail("this op needs a tensor where it has a number", "Make one with torch.tensor, or use Python's math.")


def not_bool(x: Value) -> Value:
    if x.dtype == torch.bool:
        raise fail("this op is not defined for torch.bool", "Cast it first, as with .float().")
    return x


def same_dtype(*tensors: Value) -> None:
    """For an op in which PyTorch does not promote."""
    if len(dtypes := dict.fromkeys(x.dtype for x in tensors)) > 1:
        raise fail(f"this op needs one dtype, not {' and '.join(map(str, dtypes))}", "Cast first, as with .type_as(x).")


def as_rounded(x: Operand, like: Value) -> Value | None:
    """What eager rounds `x` to when it meets `like`, if that may differ from the float32 in which it would be held."""
    dtype = like.dtype
    if compute_dtype(dtype) == dtype or result_type(like, x) != dtype:
        return None
    if isinstance(x, Value) and x.dtype in (torch.bool, torch.int8, torch.uint8, dtype) and not is_constant(x):
        return None
    node = typed(x, dtype)
    source = current().viewed(node)
    if source.op == "scalar" and source.args[0].op == "const" and _survives(source.args[0].attrs[0], dtype):
        return None
    return wrap(build.cast(node, dtype))


def _survives(value: float, dtype: torch.dtype) -> bool:
    """Whether it is 0, infinite, or a normal number of `dtype`."""
    info = torch.finfo(dtype)
    is_normal = info.tiny <= abs(value) <= info.max and (math.frexp(value)[0] * 2 / info.eps).is_integer()
    return is_normal or value in (0, math.inf, -math.inf)


def is_constant(x: Value) -> bool:
    """Whether it was filled with a number."""
    return current().viewed(x.node).op == "scalar"


def is_rounded(x: Value) -> bool:
    """Whether its dtype is known to hold it as it is: it is an argument, or the result of a cast."""
    source = current().viewed(x.node)
    return source.op == "cast" or (source.op == "input" and source not in current().unrounded)


def narrow_bound(x: Value, bound: Operand) -> Operand:
    """`bound`, rounded if `x` was, so that they tie where eager's do."""
    rounded = as_rounded(bound, x) if is_rounded(x) else None
    return bound if rounded is None else rounded


def promote(*operands: Operand, to_float: bool = False) -> list[Value]:
    dtype = float_type(*operands) if to_float else result_type(*operands)
    return [wrap(typed(x, dtype)) for x in operands]


def floating(x: Value) -> Value:
    """`x`, for an op that PyTorch refuses on integers."""
    if not x.dtype.is_floating_point:
        raise fail(f"this op needs a floating-point tensor, not {x.dtype}", "Cast it first, as with .float().")
    return x


def common_shape(*operands: Any) -> tuple[int, ...]:
    shapes = [x.sizes for x in operands if isinstance(x, Value)] or [()]
    common = broadcast(shapes)
    for shape in shapes:
        if any(not is_one(n) and n != m for n, m in zip(reversed(shape), reversed(common), strict=False)):
            raise fail(
                f"the shapes {' and '.join(map(for_error, shapes))} do not broadcast",
                "Sizes are matched from the right. For one value a row, write v[:, None].",
            )
    return common


def apply(name: str, *operands: Operand) -> Value:
    """A primitive on promoted operands. One that is defined only on floats takes integers as floats."""
    if any(isinstance(x, Complex) for x in operands) and name in ON_COMPLEX:
        return ON_COMPLEX[name](*operands)
    takes = PRIMITIVES[name].takes
    dtype = float_type(*operands) if takes == "f" else result_type(*operands)
    if kind_of(dtype) not in takes:
        advice = "Use ~, &, | or ^ on masks, or cast first." if dtype == torch.bool else "Cast it to an integer first."
        raise fail(f"'{name}' is not defined for {dtype}", advice)
    common_shape(*operands)
    nodes = [typed(x, dtype) for x in operands]
    if name in ("floordiv", "truncdiv", "remainder", "fmod") and not dtype.is_floating_point:
        nodes[1] = _divisor(operands[1], nodes[1])
    return wrap(build.pointwise(name, *nodes))


def _divisor(x: Operand, node: Node) -> Node:
    """A number is checked on the host, unless it may count a group's rows, which only the device knows."""
    if isinstance(x, Value) or (isinstance(x, Number) and current().group and _counts(x)):
        return wrap(build.pointwise("divisor", node)).node
    if current().holds(x == 0 if node.dtype == torch.int64 else x % 2 ** (8 * node.dtype.itemsize) == 0):
        raise fail("ZeroDivisionError: an integer is divided by zero")
    return node


def select(condition: Value, a: Operand, b: Operand, dtype: torch.dtype | None = None) -> Value:
    if condition.dtype != torch.bool:
        raise fail(f"a condition must be a bool tensor, not {condition.dtype}", "Compare it, as in x != 0.")
    common_shape(condition, a, b)
    dtype = dtype or result_type(a, b)
    return wrap(build.pointwise("where", condition.node, typed(a, dtype), typed(b, dtype)))


def axis(dim: Any, rank: int) -> int:
    """A dimension counted from the left. As in PyTorch, a 0-dim tensor accepts 0 and -1."""
    dim, rank = static(dim), max(rank, 1)
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise fail(f"a dimension cannot be {describe(dim)}")
    if not -rank <= dim < rank:
        raise fail(f"dimension {dim} is out of range: expected {-rank} to {rank - 1}")
    return dim % rank


def axes(dims: Any, rank: int) -> list[int]:
    found = [axis(dim, rank) for dim in (dims if isinstance(dims, tuple | list) else [dims])]
    if len(set(found)) < len(found):
        raise fail(f"a dimension is repeated in {tuple(dims)}")
    return found if rank else []


def listed(args: Sequence[Any], keyword: Any = None) -> list[Any]:
    """The items of `f(1, 2)`, `f((1, 2))` or `f(keyword=(1, 2))`."""
    args = args if keyword is None else (*args, keyword)
    return list(args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)


def extent(n: Any, along: int = ROWS) -> Any:
    """A size or a position: an int, or a `Number` that depends on sizes alone. `along` is the size that it cuts."""
    if not isinstance(peek(n), int | torch.SymInt) or isinstance(peek(n), bool):
        raise fail(f"a size or an index cannot be {describe(n)}", "Give an int; // divides sizes.")
    n = n.settled() if isinstance(n, Number) else n
    if isinstance(n, Number) and n.tracer.rows and not n.is_run_time:
        n.tracer.rows.check_extent(n.node, n.tracer.origin, along)
    n = static(n) if isinstance(n, Number) and n.is_run_time else n
    if not isinstance(n, Number) and current().rows and n == ROWS:  # it would pass for the number of a group's rows
        raise fail("a size in a ragged call's function is too large", f"Each must be under {ROWS:,}.")
    return n


def size_node(n: Any) -> Node:
    n = extent(n)
    return n.node if isinstance(n, Number) else build.const(n)


def size_nodes(sizes: Sequence[Any]) -> list[Node]:
    nodes = [size_node(n) for n in sizes]
    if any(peek(n) < 0 or example(peek(n)) >= 2**63 for n in sizes):
        raise fail(f"{tuple(sizes)} is not a valid shape")
    return nodes


# Ops that are one primitive, or another op with its operands exchanged.


def binary(primitive: str, names: str) -> Callable[[Operand, Operand], Value]:
    @op(names)
    def implementation(x: Operand, other: Operand) -> Value:
        if primitive not in ("mul", "floordiv"):
            some_tensor(*([x] if primitive in ("fmod", "copysign") else [x, other]))
        return apply(primitive, x, other)

    return implementation


def reflected(name: str, function: Callable[[Operand, Operand], Value]) -> None:
    formula(name, lambda x, other: function(other, x), in_place=False, other=Operand)


def unary(primitive: str, names: str = "") -> None:
    formula(names or primitive, lambda x: apply(primitive, x))
