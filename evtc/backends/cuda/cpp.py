"""Types, literals and names in C++. Whatever a user wrote stays text."""

import ctypes
import math
import re
import struct

import torch

from evtc.ir.node import compute_dtype

TYPES = {
    torch.float32: "float",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e8m0fnu: "e8m0",
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}


def held_type(dtype: torch.dtype) -> str:
    return TYPES[compute_dtype(dtype)]


def wrap_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def literal(value: bool | int | float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return boolean(bool(value))
    if not dtype.is_floating_point:
        whole = wrap_int64(int(value))
        return f"{held_type(dtype)}({whole})" if abs(whole) < 2**31 else f"{held_type(dtype)}({whole % 2**64:#x}ull)"
    single = ctypes.c_float(float(value)).value
    if math.isfinite(single):
        return f"float({float(f'{single:.9g}')!r}f)"
    return f"float(__uint_as_float({struct.unpack('I', struct.pack('f', single))[0]:#x}))"


def boolean(value: bool) -> str:
    return "true" if value else "false"


def template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(boolean(a) if isinstance(a, bool) else str(a) for a in arguments)}>"


def word(text: str, fallback: str) -> str:
    """The letters and digits of `text`, fit to start an identifier."""
    return re.sub("^[0-9_]+", "", "_".join(re.findall("[A-Za-z0-9]+", text)))[:32].rstrip("_") or fallback


class Identifiers:
    """Identifiers that end in `_v` and a number, as no keyword, macro or name of the templates does."""

    def __init__(self) -> None:
        self._count = 0

    def fresh(self, hint: str = "") -> str:
        self._count += 1
        stem = word(re.sub(r"[_#\[]\d+", "", hint), "")  # without the numbers that tell like layers apart
        return f"{stem}_v{self._count}" if stem else f"v{self._count}"


def indent(lines: list[str]) -> list[str]:
    return [f"  {line}" if line else line for line in lines]
