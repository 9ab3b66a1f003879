"""Casts, copies and properties."""

from typing import Any

import torch

from evtc.frontend.aliases import Alias
from evtc.frontend.ops.operands import Operand, axis, by_part, representable, result_type, supported, typed, wrap
from evtc.frontend.ops.table import current, fail, formula, op, tensor_property
from evtc.frontend.values import Complex, Value
from evtc.ir import build
from evtc.ir.node import Node, compute_dtype


def maybe_copy(x: Value, node: Node) -> Value:
    """A result that PyTorch gives as a view of `x` or as a copy, depending on strides."""
    current().note(node)
    return Value(current(), Alias(node, maybe_copy=x.alias))


def view_of(x: Value, node: Node) -> Value:
    """`node`, a view op on `x.node`, as a tensor that shares `x`'s memory."""
    current().note(node)
    return Value(current(), Alias(node, base=x.alias))


def cast(x: Value, dtype: Any) -> Value:
    """To a narrow float this rounds even from the same dtype, whose values are held in float32."""
    if isinstance(x, Complex) and dtype in (torch.complex64, torch.complex128):
        return by_part(cast)(x, dtype.to_real())
    dtype = supported(dtype)
    if dtype == x.dtype:
        return x if compute_dtype(dtype) == dtype else maybe_copy(x, build.cast(x.node, dtype))
    if dtype == torch.bool:
        return x != 0
    widens = dtype == torch.float64 or (dtype == torch.float32 and x.dtype != torch.float64)
    return wrap(build.convert(x.node, dtype) if widens else build.cast(x.node, dtype))


def check_device(device: Any) -> None:
    here = current().device
    if device is not None and here.type != "meta":
        there = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if there.type != here.type or (None not in (there.index, here.index) and there.index != here.index):
            raise fail(f"the function runs on {here}, and cannot put a tensor on {there}", "Use device=accum.device.")


@op("Tensor.to")
def to(
    x: Value,
    *args: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Value:
    for arg in args:
        if isinstance(arg, Value | torch.dtype | type):
            dtype = arg.dtype if isinstance(arg, Value) else arg
        elif not isinstance(arg, bool):
            device = arg
    check_device(device)
    y = x if dtype is None else cast(x, dtype)
    return clone(y) if copy else y


def _named_cast(name: str, dtype: torch.dtype) -> None:
    formula(f"Tensor.{name}", lambda x, memory_format=None: cast(x, dtype), memory_format=Any)


for _name in ("float", "double", "half", "bfloat16", "int", "long", "short", "bool"):
    _named_cast(_name, getattr(torch, _name))
_named_cast("char", torch.int8)
_named_cast("byte", torch.uint8)
formula("Tensor.type", lambda x, dtype, non_blocking=False: cast(x, dtype), dtype=torch.dtype, non_blocking=bool)
formula("Tensor.type_as", lambda x, other: cast(x, other.dtype))


@op("clone")
@by_part
def clone(x: Value, *, memory_format: Any = None) -> Value:
    return wrap(x.node)


@op("Tensor.contiguous")
@by_part
def contiguous(x: Value, memory_format: Any = None) -> Value:
    return maybe_copy(x, x.node)


@tensor_property("data")
@op("detach", in_place=False)
@by_part
def detach(x: Value) -> Value:
    return view_of(x, build.pointwise("detach", x.node))


@op("Tensor.copy")
def copy(x: Value, src: Operand, non_blocking: bool = False) -> Value:
    """Only `copy_` exists. Like any in-place op, it does not round a float."""
    return wrap(typed(src, x.dtype)).expand(x.shape)


@op("fill")
def fill(x: Value, value: Operand) -> Value:
    if isinstance(value, Value) and value.ndim:
        raise fail("fill takes a number or a 0-dim tensor", "Use copy_.")
    return copy(x, representable(value, x.dtype))


formula("Tensor.zero", lambda x: copy(x, 0))
formula("Tensor.size", lambda x, dim=None: x.shape if dim is None else x.shape[axis(dim, x.ndim)], dim=int | None)
formula("Tensor.dim Tensor.ndimension", lambda x: x.ndim)
formula("numel Tensor.nelement", lambda x: x.shape.numel())
formula("Tensor.element_size", lambda x: x.dtype.itemsize)
formula("is_floating_point", lambda x: x.dtype.is_floating_point)
formula("is_complex", lambda x: x.dtype.is_complex)
formula("result_type", lambda tensor, other: result_type(tensor, other), tensor=Operand, other=Operand)
tensor_property("itemsize")(lambda x: x.dtype.itemsize)
tensor_property("is_cuda")(lambda x: x.device.type == "cuda")
tensor_property("is_cpu")(lambda x: x.device.type == "cpu")
