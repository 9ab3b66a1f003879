"""Shapes, dtypes and a function's arguments, as a command line spells them."""

import ast
import contextlib
import inspect
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evtc.errors import OperandError
from evtc.frontend.parameters import signature_of
from evtc.ir.labels import dtype_label
from evtc.ir.spec import DTYPES

HELP = (
    "SPEC is a tensor's sizes with an optional dtype (N, MxN, Mx1:float32, MxN/2, 128:bf16, scalar:float32, "
    "MxN:float32:positive), a Python literal (0.9, None, True), a dtype, or a word."
)
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32",
                "fp64": "float64", "f64": "float64", "fp8": "float8_e4m3fn", "e4m3": "float8_e4m3fn",
                "e5m2": "float8_e5m2"}  # fmt: skip
_SIZE = r"(?:[0-9]{1,10}|[MNK](?:/[1-9][0-9]{0,9})?)"
_TIMES = "[xX×,]"
_LARGEST = 2**60  # elements, so that their bytes can be counted in 64 bits


@dataclass(frozen=True, repr=False)
class Blank:
    """A tensor that is yet to be made."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    positive: bool = False

    def __post_init__(self) -> None:
        if math.prod(self.shape) >= _LARGEST:
            raise OperandError(f"no tensor can be as large as {self}")

    def __repr__(self) -> str:
        return f"{dtype_label(self.dtype)}{list(self.shape)}"

    def make(self, device: torch.device | str, generator: torch.Generator | None, scale: float, n: int) -> Tensor:
        """Unfilled without a generator. Wide integers are below `n`, as a column's index is."""
        try:
            if generator is None:
                return torch.empty(self.shape, dtype=self.dtype, device=device)
            if self.dtype.is_floating_point:
                data = torch.randn(self.shape, device=device, generator=generator).mul_(scale)
            else:
                ranges = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}
                low, high = ranges.get(self.dtype) or (0, min(n, torch.iinfo(self.dtype).max))
                data = torch.randint(0 if self.positive else low, high, self.shape, device=device, generator=generator)
            return (data.abs_() if self.positive else data).to(self.dtype)
        except RuntimeError as error:
            reason = f"could not make a tensor {self} on {device}: {str(error).splitlines()[0]}"
            raise OperandError(reason, advice="Give a smaller --shape.") from None


def _dtype(text: str) -> torch.dtype | None:
    name = text.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_NAMES.get(name, name))
    return dtype if isinstance(dtype, torch.dtype) and dtype in DTYPES else None


def parse_dtype(text: str) -> torch.dtype:
    if (dtype := _dtype(text)) is None:
        names = ", ".join(sorted(map(dtype_label, DTYPES)))
        raise OperandError(f"{text!r} is not a dtype that evtc takes", advice=f"Choose from {names}.")
    return dtype


def parse_shape(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(_TIMES.join([r"\s*0*([1-9][0-9]{0,9})\s*"] * 3), text)
    if match is None:
        advice = "Write three positive sizes, MxNxK: --shape 8192x3072x768."
        raise OperandError(f"--shape cannot be {text!r}", advice=advice)
    return int(match[1]), int(match[2]), int(match[3])


def parse_value(text: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """`dtype` is for a tensor that names none."""
    sizes, *notes = (part.strip() for part in text.split(":"))
    # A lone integer is a number, and `0x4` would be one to Python.
    if (sizes == "scalar" or re.fullmatch(rf"{_SIZE}(?:[xX×]{_SIZE})*", sizes)) and (notes or not sizes.isdigit()):
        dims = () if sizes == "scalar" else tuple(_size(size, shape) for size in re.split(_TIMES, sizes))
        dtypes = [parse_dtype(note) for note in notes if note != "positive"]
        return Blank(dims, dtypes[-1] if dtypes else dtype, "positive" in notes)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    with contextlib.suppress(ValueError):
        return float(text)  # inf and nan
    if not text.isidentifier() and _dtype(text) is None:
        raise OperandError(f"{text!r} is not an argument's SPEC", advice=HELP)
    return _dtype(text) or text


def _size(text: str, shape: Sequence[int]) -> int:
    if text.isdigit():
        return int(text)
    size, remainder = divmod(shape["MNK".index(text[0])], int(text[2:] or 1))
    if remainder:
        raise OperandError(f"{text} is not a whole number when --shape is {'x'.join(map(str, shape))}")
    return size


def arrange(
    fn: Any, options: Sequence[str], shape: Sequence[int], operands: torch.dtype, has_accumulator: bool = True
) -> tuple[tuple[str, ...], tuple[Any, ...], dict[str, Any]]:
    """The names and values of the positional arguments, and the keyword arguments, that `--arg` options give `fn`."""
    dtype = operands if operands.itemsize > 1 else torch.float32
    parameters = signature_of(fn)[has_accumulator:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    given: dict[str, Any] = {}
    surplus = []
    for option in options:
        name, equals, text = (part.strip() for part in option.partition("="))
        name = unicodedata.normalize("NFKC", name)
        if not equals:
            raise OperandError(f"--arg takes NAME=SPEC, not {option!r}", advice=HELP)
        if name == rest:
            surplus.append(parse_value(text, shape, dtype))
        elif takes_any or any(each.name == name for each in named):
            given[name] = parse_value(text, shape, dtype)
        else:
            listed = ", ".join(each.name for each in parameters) or "nothing"
            advice = f"After the accumulator it takes {listed}." if has_accumulator else f"It takes {listed}."
            raise OperandError(f"the function has no parameter {name!r}", advice=advice)
    _supply(named, given, Blank((shape[1],), dtype))

    # By position where that is possible, since a call takes some keywords for itself.
    positional = [each for each in named if each.kind is not each.KEYWORD_ONLY]
    while positional and not surplus and positional[-1].name not in given:
        positional.pop()
    values = [given.pop(each.name, each.default) for each in positional]
    return (*(each.name for each in positional), *[rest or ""] * len(surplus)), (*values, *surplus), given


def _supply(parameters: Sequence[inspect.Parameter], given: dict[str, Any], bias: Blank) -> None:
    """Adds the required arguments whose kind is beyond doubt, and refuses to guess the others."""
    missing = []
    for each in parameters:
        if each.name in given or each.default is not each.empty:
            continue
        if each.annotation in (float, "float"):
            given[each.name] = 0.5
        elif each.name == "bias":
            given[each.name] = bias
        else:
            missing.append(each.name)
    if missing:
        raise OperandError(
            f"the function needs an example of {', '.join(missing)}",
            advice=f"Add {' '.join(f'--arg {name}=SPEC' for name in missing)}\n{HELP}",
        )
