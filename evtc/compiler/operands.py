"""Checks a call's tensors, and turns its operands into one product by the rules of `torch.matmul`."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.ir.labels import dtype_label
from evtc.ir.products import ACCUMULATORS, BLOCK, FP8
from evtc.ir.spec import TensorSpec
from evtc.ir.stage import Buffer


def check_product(names: Sequence[str], operands: Sequence[TensorSpec], transposed: bool) -> None:
    """The first operand times the others side by side, as in `torch.matmul`. If `transposed`, those are (N, K)."""
    named = (Buffer(name, x.dtype, x.shape, ()) for name, x in zip(names, operands, strict=True))
    a, *parts = named
    _check_dtypes(a, parts)
    for operand in (a, *parts):
        if not operand.shape:
            raise OperandError(f"`{operand.name}` has no dimensions; an operand needs at least one")
    for part in parts:
        if len(parts) > 1 and (len(part.shape) < 2 or part.shape[:-2] != parts[0].shape[:-2]):
            shapes = ", ".join(f"`{each.name}` is {each.shape}" for each in parts)
            raise OperandError(f"only matrices with the same batch dimensions can be joined along N, but {shapes}")
        k = part.shape[-1] if transposed or len(part.shape) == 1 else part.shape[-2]
        if k != a.shape[-1]:
            raise OperandError(
                f"`{a.name}` {a.shape} and `{part.name}` {part.shape} cannot be multiplied: "
                f"K is {a.shape[-1]} in one and {k} in the other",
                advice="evtc.gemm takes b as (K, N), and evtc.linear takes a weight as (N, K).",
            )
    b = parts[0]
    if any(i != j and 1 not in (i, j) for i, j in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise OperandError(
            f"the batch dimensions of `{a.name}`, {a.shape[:-2]}, and of `{b.name}`, {b.shape[:-2]}, do not broadcast"
        )


def check_scales(names: Sequence[str], operands: Sequence[Any], scales: Sequence[Any], transposed: bool) -> None:
    """As `check_product`, with the scales of each operand or None."""
    if len({each is None for each in scales[1:]}) > 1:
        raise OperandError(f"of {', '.join(names[1:])}, only some have scales", advice="Scale all of them, or none.")
    for position, (name, x, each) in enumerate(zip(names, operands, scales, strict=True)):
        if each is not None:
            check_scaled(name, x, each, -2 if position and not transposed else -1)


def check_scaled(name: str, data: Any, scales: Any, k: int | None = None) -> None:
    """For anything with their shapes and dtypes. `k` is the dimension that a product sums over, once that is known."""
    if data.dtype not in (*FP8, torch.int8) or not scales.dtype.is_floating_point:
        raise OperandError(
            f"{name} is {data.dtype}, with {scales.dtype} scales",
            advice="evtc.scaled takes float8_e4m3fn, float8_e5m2 or int8, and floats as scales.",
        )
    shape, given = tuple(data.shape), tuple(scales.shape)
    if not shape:
        raise OperandError(f"{name} has no dimensions; an operand needs at least one")
    blocks = [(BLOCK,)] if len(shape) == 1 else [(1, BLOCK)] * (k != -2) + [(BLOCK, 1)] * (k != -1) + [(BLOCK, BLOCK)]
    fitting = [
        (*shape[: -len(block)], *[(n + size - 1) // size for n, size in zip(shape[-len(block) :], block, strict=True)])
        for block in blocks
    ]
    if not any(len(given) == len(each) and given == each for each in fitting):
        options = [f"{each} for blocks of {'×'.join(map(str, x))}" for each, x in zip(fitting, blocks, strict=True)]
        summed = "" if k is None else f" that is {BLOCK} long in K, which is dimension {k % len(shape)}"
        raise OperandError(
            f"{name} is {shape}, and its scales are {given}, which fits no block size{summed}",
            advice=f"The scales can be {', or '.join(options)}.",
        )


def check_tensor(name: str, tensor: Any) -> None:
    """Refuse what is not a dense tensor with memory of its own."""
    if not isinstance(tensor, Tensor):
        raise OperandError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
    is_stand_in = isinstance(tensor, private.FakeTensor | private.FunctionalTensor) and tensor.layout == torch.strided
    if is_stand_in or type(tensor) is private.pending_type():  # in a traced program, whose op gets a plain tensor
        return
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        how = (
            ".dequantize()"
            if tensor.is_quantized
            else ".unbind(), one at a time"
            if tensor.is_nested
            else ".to_dense()"
        )
        raise OperandError(f"`{name}` is a sparse, nested or quantized tensor", advice=f"Pass its {how}.")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise OperandError(
            f"`{name}` is a {type(tensor).__name__}, whose memory a kernel cannot read", advice=_unwrapping(tensor)
        )
    if overrides_functions(type(tensor)):
        raise OperandError(
            f"`{name}` is a {type(tensor).__name__}, which gives PyTorch's functions meanings of its own",
            advice=_unwrapping(tensor),
        )
    if private.is_func_wrapper(tensor):
        raise OperandError(f"`{name}` comes from a torch.func transform, such as vmap, which evtc does not support")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise OperandError(f"`{name}` has no memory: its storage was freed, as FSDP does between uses")


def _unwrapping(tensor: Tensor) -> str:
    """What to do about a subclass."""
    kind, unfused = type(tensor), "leave this product to PyTorch: fn(F.linear(x, weight), ...)"
    if hasattr(kind, "to_local"):
        return "Pass its .to_local(), and wrap the result with DTensor.from_local()."
    if kind.dequantize is not Tensor.dequantize:
        return f"Pass its .dequantize(). To keep its own kernels, {unfused}."
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return f"Pass its .as_subclass(torch.Tensor), if its memory holds its values, or {unfused}."
    return f"Pass a plain tensor with its values, or {unfused}."


def overrides_functions(kind: Any) -> bool:
    """Whether a subclass of `Tensor` has a `__torch_function__` of its own, which a kernel would pass over."""
    owner = next((each for each in kind.__mro__ if "__torch_function__" in vars(each)), Tensor)
    return owner is not Tensor and owner.__torch_function__ is not private.disabled_torch_function


def check_dtype(name: str, dtype: torch.dtype, supported: Collection[torch.dtype]) -> None:
    if dtype not in supported:
        names = ", ".join(map(dtype_label, supported))
        raise OperandError(f"`{name}` is {dtype}", advice=f"Cast it to one of {names}.")


def common_device(tensors: Sequence[tuple[str, Tensor]], operands: int) -> torch.device:
    """The first tensor's device. Past the operands, a 0-dim CPU tensor goes with any device, as in PyTorch."""
    placed = [(name, t.device) for i, (name, t) in enumerate(tensors) if i < operands or not is_host_scalar(t)]
    first, device = placed[0] if placed else ("", torch.device("cpu"))
    for name, other in placed:
        if other != device:
            raise OperandError(
                f"`{name}` is on {other}, but `{first}` is on {device}", advice=f'Move it there: .to("{device}").'
            )
    if device.type not in ("cpu", "cuda", "meta"):
        raise OperandError(f"`{first}` is on {device}, but evtc runs on NVIDIA GPUs and on the CPU")
    return device


def is_host_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 0


def as_buffer(name: str, tensor: Tensor, on_host: bool = False) -> Buffer:
    # A meta tensor stands for a view of a fresh allocation, which is aligned.
    address = tensor.storage_offset() * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
    return Buffer(name, tensor.dtype, tuple(tensor.shape), tensor.stride(), address % 16 == 0, on_host)


def autocast(operand: Any) -> Any:
    """The operand as `torch.matmul` would cast it."""
    if isinstance(operand, Tensor) and operand.is_floating_point() and operand.dtype != torch.float64:
        kind = "cuda" if operand.is_cuda else "cpu" if operand.is_cpu else None
        if kind and torch.is_autocast_enabled(kind):
            return operand.to(torch.get_autocast_dtype(kind))
    return operand


def allows_tf32() -> bool:
    # Every way of setting it shows here, while torch.get_float32_matmul_precision() raises after the newer ways.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _check_dtypes(a: Buffer, parts: Sequence[Buffer]) -> None:
    for operand in (a, *parts):
        check_dtype(operand.name, operand.dtype, ACCUMULATORS)
    for part in parts:
        like = parts[0] if a.dtype in FP8 and parts[0].dtype in FP8 else a  # tensor cores mix the two kinds of fp8
        if part.dtype != like.dtype:
            raise OperandError(
                f"`{like.name}` is {like.dtype}, but `{part.name}` is {part.dtype}",
                advice=_one_dtype(like, part),
            )


def _one_dtype(x: Buffer, y: Buffer) -> str:
    narrow, wide = sorted((x, y), key=lambda each: (each.dtype.itemsize, each.dtype.is_floating_point))
    if narrow.dtype.itemsize == 1:
        cast = f"Tensor cores cannot mix these. Pass {narrow.name}.to({wide.dtype})"
        if wide.dtype.itemsize == 1:
            cast = "Tensor cores cannot mix these. Cast both with .to(torch.bfloat16)"
        return f"{cast}, and multiply by any scales in the function."
    return f"Cast the operands to one dtype{'' if wide.dtype == torch.float64 else ', or call under torch.autocast'}."
