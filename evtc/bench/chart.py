"""Results as a chart of bars, in SVG. The same results give the same text."""

import re
from html import escape

from evtc.bench.results import Results, Row, ratio
from evtc.bench.tables import LABELS

_COLOURS = {"eager": "#b8bec6", "compile": "#8ab4dd", "max-autotune": "#3f78b5", "cublaslt": "#a58fc7",
            "quack": "#e3a93c", "evtc": "#1c8a54", "autotune": "#6cc79a"}  # fmt: skip
_HEADLINE = re.compile(r"[A-Z]\d+")
_COLUMNS, _WIDTH, _MARGIN, _TOP = 3, 300, 16, 64
_BAR, _TITLE, _UNIT, _LONGEST = 11, 30, 95, 2.5  # pixels, but for the last: a longer bar is cut


def draw(results: Results) -> str:
    """The main rows, or all if there are none of those. A sweep alone is drawn in their place."""
    rows = {key: row for key, row in (results["rows"] or results["sweep"]).items() if ratio(row, "evtc")}
    rows = {key: row for key, row in rows.items() if _HEADLINE.fullmatch(key) and key[0] != "M"} or rows
    shown, width = list(rows.values()), 2 * _MARGIN + _COLUMNS * _WIDTH
    heading = f"Time on {results['card']}, as a multiple of bare: the GEMMs alone (dashed). Less is faster."
    parts, left = [_text(_MARGIN, 24, heading, 'font-size="14" font-weight="bold"')], _MARGIN
    for name, colour in _COLOURS.items():
        if any(ratio(row, name) for row in shown):
            parts += [_rectangle(left, 37, 11, 11, colour), _text(left + 15, 47, LABELS[name], 'font-size="12"')]
            left += 36 + 7 * len(LABELS[name])
    top = _TOP
    for first in range(0, len(shown), _COLUMNS):
        panels = [_panel(row, _MARGIN + i * _WIDTH, top) for i, row in enumerate(shown[first : first + _COLUMNS])]
        parts += [part for panel, _ in panels for part in panel]
        top = max(bottom for _, bottom in panels) + 12
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {top}" width="{width}" '
    opening += 'font-family="Helvetica, Arial, sans-serif" font-size="10" fill="#1f2328">'
    return "\n".join([opening, _rectangle(0, 0, width, top, "#ffffff"), *parts, "</svg>", ""])


def _panel(row: Row, left: int, top: int) -> tuple[list[str], int]:
    """One workload's shapes, and where they end."""
    parts = [
        _text(left, top + 12, row["title"], 'font-size="12" font-weight="bold"'),
        _text(left, top + 25, "×".join(map(str, row["shape"])), 'fill="#656d76"'),
    ]
    y, labels = top + _TITLE, []
    for name, colour in _COLOURS.items():
        if value := ratio(row, name):
            length = round(min(value, _LONGEST) * _UNIT)
            label, style = f"{'→ ' * (value > _LONGEST)}{value:.2f}", 'font-weight="bold"' * (name == "evtc")
            parts.append(_rectangle(left, y, length, _BAR - 1, colour))
            labels.append(_text(left + max(length, _UNIT) + 4, y + 9, label, style))
            y += _BAR
    line = f'<path d="M{left + _UNIT} {top + _TITLE - 2}V{y + 1}" stroke="#1f2328" stroke-dasharray="2 2"/>'
    return [*parts, line, *labels], y


def _rectangle(x: int, y: int, width: int, height: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}"{" " * bool(style)}{style}>{escape(text)}</text>'
