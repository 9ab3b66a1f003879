"""Results as a chart in SVG, with a line for every row. The same results give the same file."""

import io

from evtc.tools.bench.results import Results, against_fastest_rival, ratio
from evtc.tools.bench.tables import LABELS

_MARKS = {"eager": ("o", "#9aa1aa"), "compile": ("s", "#5b9bd5"), "max-autotune": ("s", "#24548a"),
          "cublaslt": ("v", "#8e6fc0"), "quack": ("^", "#e39a1c"), "evtc": ("D", "#1c8a54")}  # fmt: skip
_STYLE = {
    "svg.fonttype": "none",  # text, not outlines
    "svg.hashsalt": "evtc",  # or else ids are random
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
}
_LINE, _ABOVE, _BELOW = 0.19, 0.65, 0.5  # inches


def draw(results: Results) -> str:
    """A sweep is drawn only if there are no other rows."""
    from matplotlib import style
    from matplotlib.figure import Figure

    rows = results["rows"] or results["sweep"]
    lines = max(len(rows), 1)
    height = _ABOVE + _LINE * lines + _BELOW
    with style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(10, height))
        figure.suptitle(f"Time on {results['card']}. Less is faster.", y=1 - 0.1 / height, weight="bold")
        axes = figure.add_axes((0.36, _BELOW / height, 0.48, _LINE * lines / height), xscale="log", yticks=[])
        axes.set(ylim=(lines - 0.5, -0.5), xlabel="multiple of bare: the GEMMs alone, with no epilogue")
        axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        for name, (marker, colour) in _MARKS.items():
            if points := [(x, y) for y, row in enumerate(rows.values()) if (x := ratio(row, name))]:
                axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=5, label=LABELS[name])
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=6, frameon=False, columnspacing=0.8)

        beside = axes.get_yaxis_transform()
        axes.text(1.02, -1.2, "over the best rival", transform=beside, va="center", weight="bold")
        for y, (key, row) in enumerate(rows.items()):
            if y % 2:
                axes.axhspan(y - 0.5, y + 0.5, color="#f1f3f5", linewidth=0, zorder=0)
            axes.text(-0.73, y, key if key == row["title"] else f"{key}: {row['title']}", transform=beside, va="center")
            if found := against_fastest_rival(row):
                times, rival = found
                colour = "#c62828" if times > 1 else "black"
                axes.text(
                    1.02, y, f"{times:.2f} of {LABELS.get(rival, rival)}", transform=beside, va="center", c=colour
                )
            elif "evtc" not in row["microseconds"]:
                axes.text(1.02, y, "failed", transform=beside, va="center", c="#c62828")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
