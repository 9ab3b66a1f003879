"""The rules for `out=`: what may be written to, and what it may share memory with."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.operands import check_tensor
from evtc.errors import OperandError
from evtc.ir.spec import TensorSpec

Layout = tuple[Sequence[int], Sequence[int], int]  # sizes, strides, and the bytes of an element
_FEW_OUTPUTS = 8  # each of which is compared with every other tensor
_SEARCH_STEPS = 100_000  # for a byte that two tensors share; past it, they are taken to overlap


def out_name(index: int, count: int) -> str:
    return "out" if count == 1 else f"out[{index}]"


def as_outputs(out: Any) -> Sequence[Tensor | None]:
    """`out=` as a sequence, after the checks that a tensor's signature does not settle."""
    outs = out if isinstance(out, tuple | list) else (out,)
    if private.pending_type() in map(type, outs):
        outs = [*map(private.waited, outs)]
    if not outs:
        raise OperandError("`out` is empty", advice="Give an entry for each tensor that the function returns.")
    for index, tensor in enumerate(outs):
        if tensor is None:
            continue
        name = out_name(index, len(outs))
        check_tensor(name, tensor)
        if tensor.is_neg():
            raise OperandError(f"`{name}` is a lazily negated view, which cannot be written")
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise OperandError(
                f"`{name}` was made under torch.inference_mode(), and cannot be written outside it",
                advice="Call under torch.inference_mode(), or pass its .clone().",
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise OperandError(
                f"`{name}` requires grad, and autograd cannot follow a write to it",
                advice="Call under torch.no_grad(), or leave `out` out.",
            )
    return outs


def check_outputs(outs: Sequence[Tensor | None], specs: Sequence[TensorSpec], device: torch.device) -> None:
    if len(outs) != len(specs):
        raise OperandError(
            f"the function returns {len(specs)} tensor{'s' * (len(specs) > 1)}, but `out` has {len(outs)}",
            advice="Give a flat tuple with an entry for each tensor; None has that one allocated.",
        )
    for index, (out, spec) in enumerate(zip(outs, specs, strict=True)):
        if out is not None:
            _check_output(out_name(index, len(outs)), out, spec, device)


def _check_output(name: str, out: Tensor, spec: TensorSpec, device: torch.device) -> None:
    for given, wanted in [(tuple(out.shape), spec.shape), (out.dtype, spec.dtype), (out.device, device)]:
        if given != wanted:
            raise OperandError(
                f"`{name}` is {given}, but the result is {wanted}",
                advice="It needs the result's shape, dtype and device. For another dtype, cast in the function.",
            )
    if repeats_elements(out):
        raise OperandError(f"several elements of `{name}` share one place in memory", advice="Pass its .clone().")


def repeats_elements(tensor: Tensor) -> bool:
    """False where each stride steps over all the smaller ones, as in any slice or permutation of a dense tensor."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def find_aliases(
    inputs: Sequence[Tensor], names: Sequence[str], operands: int, outs: Sequence[Tensor | None]
) -> tuple[tuple[int, int], ...]:
    """Each (output, input) that are the same elements. Any other overlap is refused, and any with an operand."""
    spans = [(0, 0) if tensor is None else _span(tensor) for tensor in (*inputs, *outs)]
    near = _neighbours(spans) if len(outs) > _FEW_OUTPUTS else None
    aliases = []
    for index, out in enumerate(outs):
        own = len(inputs) + index
        start, end = spans[own]
        for other in range(own) if near is None else near[own]:
            other_start, other_end = spans[other]
            if start < other_end and other_start < end:
                earlier = other - len(inputs)
                tensor = inputs[other] if earlier < 0 else outs[earlier]
                assert out is not None and tensor is not None
                same = start == other_start and out.dtype == tensor.dtype and _same_view(out, tensor)
                if same and operands <= other < len(inputs):
                    aliases.append((index, other))
                elif out.device == tensor.device and _intersect(_layout(out), _layout(tensor), other_start - start):
                    name = names[other] if earlier < 0 else out_name(earlier, len(outs))
                    raise OperandError(
                        f"`{out_name(index, len(outs))}` overlaps `{name}` in memory",
                        advice="An output may be the very tensor that is passed as one of the function's arguments, "
                        "but must share no other memory with an operand, an argument or another output.",
                    )
    return tuple(aliases)


def _neighbours(spans: Sequence[tuple[int, int]]) -> list[list[int]]:
    """For each span, the earlier ones that it meets, found by a sweep so that many groups need not take long."""
    near: list[list[int]] = [[] for _ in spans]
    open_: list[int] = []
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        open_ = [other for other in open_ if spans[other][1] > spans[index][0]]
        for other in open_:
            near[max(index, other)].append(min(index, other))
        open_.append(index)
    return list(map(sorted, near))


def _span(tensor: Tensor) -> tuple[int, int]:
    """The addresses of its first byte and of the one after its last."""
    if not tensor.numel():
        return 0, 0
    start = tensor.data_ptr()
    if tensor.is_meta:  # every storage starts at 0, so each is moved apart from all others
        start += private.storage_id(tensor) << 64
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _same_view(x: Tensor, y: Tensor) -> bool:
    if x is y:
        return True
    return x.shape == y.shape and all(i == j or n == 1 for n, i, j in zip(x.shape, x.stride(), y.stride(), strict=True))


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.element_size()


@functools.lru_cache(maxsize=1024)
def _intersect(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two tensors share a byte, when `second` starts `distance` bytes later. Column slices often do not."""
    import numpy

    def array(layout: Layout, address: int) -> Any:  # its memory is never read
        sizes, strides, width = layout
        interface = {"shape": tuple(sizes), "strides": tuple(width * stride for stride in strides)}
        described = {**interface, "typestr": f"|V{width}", "data": (address, True), "version": 3}
        return numpy.asarray(SimpleNamespace(__array_interface__=described))

    base = 1 + abs(distance)
    try:
        return bool(numpy.shares_memory(array(first, base), array(second, base + distance), _SEARCH_STEPS))  # type: ignore[arg-type]
    except (RuntimeError, OverflowError):  # too hard to decide
        return True
