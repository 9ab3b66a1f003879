"""The errors that evtc raises, and the place in a user's code that they point at."""

import re
import unicodedata
from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """Where the user wrote a value. `start` and `end` count characters of `text`, the source line."""

    file: str = ""
    line: int = 0
    function: str = ""
    text: str = ""
    start: int = 0
    end: int = 0
    variable: str = ""

    def __str__(self) -> str:
        place = f"  {self.file}:{self.line}, in {self.function}"
        code = re.sub(r"[\t\f\v]", " ", self.text.strip())
        if not code:
            return place
        indent = len(self.text) - len(self.text.lstrip())
        start = max(self.start - indent, 0)
        width = max(_columns(code[start : max(self.end - indent, 0)]), 1)
        return f"{place}\n    {code}\n    {' ' * _columns(code[:start])}{'^' * width}"


def _columns(text: str) -> int:
    """Its width on a terminal, where a Chinese character takes two columns and a combining mark none."""
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in ("W", "F")) for each in spacing)


class EvtcError(Exception):
    """Base of every error that evtc raises: a reason, then the user's line and what to do, where known."""

    def __init__(self, reason: str, origin: Origin | None = None, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.origin, self.advice = reason, origin, advice

    def __str__(self) -> str:
        place = str(self.origin) if self.origin and self.origin.file else ""
        return "\n".join(part for part in (self.reason, place, self.advice) if part)


class EpilogueError(EvtcError):
    """The function cannot be compiled."""


class OperandError(EvtcError, ValueError):
    """The call's operands or arguments do not fit."""


class CompileError(EvtcError):
    """The toolchain is missing a part, or failed."""
