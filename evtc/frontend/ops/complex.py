"""Complex tensors, as far as a rotary embedding needs them. Each is a pair of real tensors."""

from typing import Any

import torch

from evtc.frontend.ops.casts import maybe_copy
from evtc.frontend.ops.operands import ON_COMPLEX, apply, by_part, promote, same_dtype
from evtc.frontend.ops.pieces import stack
from evtc.frontend.ops.table import fail, op, tensor_property
from evtc.frontend.ops.views import broadcast_tensors
from evtc.frontend.values import Complex, Value


def _part(x: Value) -> Value:
    if x.dtype not in (torch.float32, torch.float64):
        raise fail(f"a complex tensor's parts must be float32 or float64, not {x.dtype}", "Cast first, with .float().")
    return x


def _joined(real: Any, imag: Any) -> Complex:
    return Complex(*(_part(x).clone() for x in broadcast_tensors(*promote(real, imag))))


def _complex(x: Value) -> Complex:
    if not isinstance(x, Complex):
        raise fail(f"this needs a complex tensor, not {x.dtype}")
    return x


@op("view_as_complex")
def view_as_complex(x: Value) -> Complex:
    if _part(x).sizes[-1:] != (2,):
        raise fail(f"the last dimension must have size 2, but the shape is {x.sizes}", "Use unflatten(-1, (-1, 2)).")
    return Complex(x[..., 0], x[..., 1])


@op("view_as_real")
def view_as_real(x: Value) -> Value:
    return maybe_copy(_complex(x).real, stack([x.real, x.imag], -1).node)


@op("torch.complex")
def complex_(real: Value, imag: Value) -> Complex:
    same_dtype(real, imag)
    return _joined(real, imag)


@op("polar")
def polar(abs: Value, angle: Value) -> Complex:
    same_dtype(abs, angle)
    return _joined(_part(abs) * angle.cos(), abs * angle.sin())


@tensor_property("real")
@op("torch.real")
def real(x: Value) -> Value:
    return x.real if isinstance(x, Complex) else x


@tensor_property("imag")
@op("torch.imag")
def imag(x: Value) -> Value:
    return _complex(x).imag


@op("conj conj_physical", in_place=False)
def conj(x: Value) -> Value:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if isinstance(x, Complex) else (x, 0.0)


def _linear(name: str) -> Any:
    return lambda a, b: _joined(*(apply(name, p, q) for p, q in zip(_parts(a), _parts(b), strict=True)))


def _product(a: Any, b: Any) -> Complex:
    if not isinstance(a, Complex):
        a, b = b, a
    if not isinstance(b, Complex):
        return Complex(a.real * b, a.imag * b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _quotient(a: Any, b: Any) -> Complex:
    if not isinstance(b, Complex):
        return Complex(a.real / b, a.imag / b)
    length = b.real.hypot(b.imag)  # its square could overflow
    return _quotient(_product(a, _quotient(conj(b), length)), length)


ON_COMPLEX.update(
    add=_linear("add"),
    sub=_linear("sub"),
    mul=_product,
    div=_quotient,
    neg=by_part(lambda x: -x),
    exp=lambda x: polar(x.real.exp(), x.imag),
)
