"""The picture: each arm's held-out curve against the bytes that it had moved."""

import math
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from benchmarks.evidence.plan import DEFAULT, DENSE, FIXED, Regime
from benchmarks.evidence.report import Row

_STYLES = {
    DENSE.name: {"label": "dense DiLoCo", "color": "#4b5563"},
    DEFAULT.name: {"label": "the default", "color": "#0b62d6"},
    FIXED.name: {"label": "the fixed rule", "color": "#9db8dd"},
    "topk": {"label": "top-k, tuned", "color": "#d9730d"},
}


def plot(regimes: Mapping[Regime, list[Row]], path: Path) -> None:
    compared = {regime: rows for regime, rows in regimes.items() if len(rows) > 1}
    panels = {regime: rows for regime, rows in compared.items() if regime.title} or regimes
    columns = min(len(panels), 2)
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.8 * columns, 3.0 * lines + 0.7), dpi=110, layout="constrained")
    handles = {}
    for place, (regime, rows) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, columns, place)
        _panel(axes, regime.title or regime.name, rows)
        handles |= {label: h for h, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("bytes that one island has sent and received", fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _panel(axes: Axes, title: str, rows: list[Row]) -> None:
    """The first seed's curves. A logarithmic axis has no place for the start, at zero bytes."""
    for row in rows:
        name, result = row.arm.name, row.first
        if style := _STYLES.get("topk" if name.startswith("topk") else name):
            points = zip(*result.curve[1:], strict=True)
            axes.plot(*points, marker="o", markevery=[-1], linewidth=1.8, **style)
        if name == DENSE.name:
            axes.axhline(result.end, color=style["color"], linewidth=0.8, linestyle="--")
        if name == DEFAULT.name:
            text, look = f"{result.saving:,.0f}x fewer bytes", {"color": style["color"]}
            offset = (8, -14 if result.measure == "reward" else 6)  # Clear of the panel's edge.
            axes.annotate(text, result.curve[-1], offset, textcoords="offset points", **look)
    if len(rows[0].first.curve) == 2:  # With only the ends to draw, the start gives the scale.
        axes.axhline(rows[0].first.start, color="#9ca3af", linewidth=0.8, linestyle=":")
    axes.set(title=title, xscale="log", ylabel=f"held-out {rows[0].first.measure}")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
