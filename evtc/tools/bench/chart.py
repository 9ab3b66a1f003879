"""Results as a chart in SVG, with a line for every row. The same results give the same file."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from evtc.tools.bench.results import Results, Row, against_fastest_rival, ratio
from evtc.tools.bench.tables import LABELS

_MARKS = {"eager": ("o", "#9aa1aa"), "compile": ("s", "#5b9bd5"), "max-autotune": ("s", "#24548a"),
          "cublaslt": ("v", "#8e6fc0"), "quack": ("^", "#e39a1c"), "sonicmoe": ("P", "#c8553d"),
          "flash_attn": ("X", "#b0487f"), "evtc": ("D", "#1c8a54")}  # fmt: skip
_STYLE = {
    "svg.fonttype": "none",  # text, not outlines
    "svg.hashsalt": "evtc",  # or else ids are random
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
}
_LINE, _TITLE, _ABOVE, _BELOW = 0.19, 0.3, 0.35, 0.5  # inches
# Whose time is 1, the axis's label, and its ticks.
_MODELS = "compile", "multiple of compile: a step under torch.compile's default backend", (0.5, 0.6, 0.8, 1, 1.5, 2)
_LAYERS = "bare", "multiple of bare: the GEMMs alone, with no epilogue", (0.5, 1, 2, 4, 8)


def draw(results: Results) -> str:
    """Models, and then layers. A sweep is drawn only if there are no other rows."""
    from matplotlib import style
    from matplotlib.figure import Figure

    panels = [(results["models"], _MODELS), (results["rows"] or results["sweep"], _LAYERS)]
    panels = [panel for panel in panels if panel[0]] or panels[1:]
    heights = [_LINE * max(len(rows), 1) for rows, _ in panels]
    top = height = _TITLE + sum(heights) + (_ABOVE + _BELOW) * len(panels)
    with style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(11.5, height))
        figure.suptitle(f"Time on {results['card']}. Less is faster.", y=1 - 0.1 / height, weight="bold")
        for (rows, scale), own in zip(panels, heights, strict=True):
            top -= _ABOVE + own + _BELOW
            _panel(figure.add_axes((0.36, (top - _TITLE + _BELOW) / height, 0.48, own / height)), rows, *scale)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _panel(axes: Any, rows: Mapping[str, Row], over: str, label: str, ticks: Sequence[float]) -> None:
    axes.set(xscale="log", yticks=[], ylim=(max(len(rows), 1) - 0.5, -0.5), xlabel=label)
    axes.set_xticks(ticks, [*map(str, ticks)])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    for name, (marker, colour) in _MARKS.items():
        if points := [(x, y) for y, row in enumerate(rows.values()) if (x := ratio(row, name, over))]:
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=5, label=LABELS[name])
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(_MARKS), frameon=False, columnspacing=0.6)

    beside = axes.get_yaxis_transform()
    axes.text(1.02, -1.2, "over the best rival", transform=beside, va="center", weight="bold")
    for y, (key, row) in enumerate(rows.items()):
        if y % 2:
            axes.axhspan(y - 0.5, y + 0.5, color="#f1f3f5", linewidth=0, zorder=0)
        title = row.get("title", key)
        axes.text(-0.73, y, key if key == title else f"{key}: {title}", transform=beside, va="center")
        if found := against_fastest_rival(row):
            times, rival = found
            colour = "#c62828" if times > 1 else "black"
            axes.text(1.02, y, f"{times:.2f} of {LABELS.get(rival, rival)}", transform=beside, va="center", c=colour)
        elif "evtc" not in row["microseconds"]:
            axes.text(1.02, y, "failed", transform=beside, va="center", c="#c62828")
