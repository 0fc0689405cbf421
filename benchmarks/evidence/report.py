"""The table and the plot, from whichever runs have finished."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from benchmarks.evidence.plan import DEFAULT, DENSE, Arm
from benchmarks.evidence.runs import Result, Run, merit

_STYLES = {
    "dense": {"color": "#6b7280", "marker": "s"},
    "visible": {"color": "#0b62d6", "marker": "o"},
    "pulse": {"color": "#15915b", "marker": "D"},
    "topk": {"color": "#d9730d", "marker": "^"},
}
_LEGEND = """\
Figures are means over the seeds, with the lowest and the highest in brackets. An arm is compared
with dense's runs of the same seeds; ≈ marks one whose range meets dense's, so that the seeds do not
tell the two apart. `topk-K` and `visible-tuned` are each the best of the rates tried, by this same
held-out figure. `visible-xN` has N times the default's step. Bytes are one island's over the run:
the payload is what it coded, and the wire is all that it sent and received, without TCP's headers
and torchft's heartbeats. Fewer bytes is against a ring all-reduce."""


@dataclass(frozen=True)
class Row:
    arm: Arm
    seeds: Mapping[int, Result]

    def mean(self, field: str) -> float:
        return fmean(getattr(result, field) for result in self.seeds.values())

    @property
    def measure(self) -> str:
        return next(iter(self.seeds.values())).measure

    @property
    def range(self) -> tuple[float, float]:
        ends = [result.end for result in self.seeds.values()]
        return min(ends), max(ends)

    @property
    def merit(self) -> float:
        """By the first seed, which every rate has."""
        return merit(self.measure, self.seeds[min(self.seeds)].end)


def best_rows(runs: Iterable[Run]) -> list[Row]:
    """One for each arm's name."""
    results: dict[Arm, dict[int, Result]] = {}
    for run in runs:
        if (result := run.result()) is not None:
            results.setdefault(run.arm, {})[run.seed] = result
    best: dict[str, Row] = {}
    for row in (Row(arm, seeds) for arm, seeds in results.items()):
        best[row.arm.name] = max(best.get(row.arm.name, row), row, key=lambda each: each.merit)
    return list(best.values())


def table(regimes: Mapping[str, list[Row]]) -> str:
    lines = []
    for name, rows in regimes.items():
        dense = next((row for row in rows if row.arm.name == DENSE.name), None)
        header = ["Arm", "Seeds", f"Held-out {rows[0].measure}", "Against dense", "Gain kept"]
        header += ["Payload, MB", "Wire, MB", "Fewer bytes", "Stall a round, s", "Run, s"]
        header += ["Patches, of whole models"] if rows[0].measure == "reward" else []
        cells = [header, ["---"] * len(header), *(_cells(row, dense) for row in rows)]
        lines += [f"### `{name}`, from {rows[0].mean('start'):.4f}", ""]
        lines += [*(f"| {' | '.join(line)} |" for line in cells), ""]
    return "\n".join([*lines, _LEGEND, ""])


def _cells(row: Row, dense: Row | None) -> list[str]:
    spread = " ({:.4f} to {:.4f})".format(*row.range) if len(row.seeds) > 1 else ""
    return [
        f"`{row.arm.name}`" + (row.arm.rates and f", {row.arm.rates}"),
        str(len(row.seeds)),
        f"{row.mean('end'):.4f}{spread}",
        *_comparison(row, dense),
        f"{row.mean('payload_bytes') / 1e6:,.2f}",
        f"{row.mean('wire_bytes') / 1e6:,.2f}",
        f"{row.mean('dense_bytes') / row.mean('wire_bytes'):,.1f}x",
        f"{row.mean('stall_seconds'):.2f}",
        f"{row.mean('seconds'):.0f}",
        *([f"{row.mean('patch_share'):.2%}"] if row.measure == "reward" else []),
    ]


def _comparison(row: Row, dense: Row | None) -> tuple[str, str]:
    """How far the arm ends from dense, and the share of dense's gain that it kept."""
    if dense is None or row is dense or not (seeds := row.seeds.keys() & dense.seeds.keys()):
        return "", ""
    ours, theirs = (Row(each.arm, {s: each.seeds[s] for s in seeds}) for each in (row, dense))
    gain, dense_gain = (each.mean("end") - each.mean("start") for each in (ours, theirs))
    improved = dense_gain > 0 if dense.measure == "reward" else dense_gain < 0
    (low, high), (dense_low, dense_high) = row.range, dense.range
    alike = " ≈" if len(dense.seeds) > 1 and low <= dense_high and dense_low <= high else ""
    apart = f"{ours.mean('end') / theirs.mean('end') - 1:+.2%}" if theirs.mean("end") else ""
    return apart + alike, f"{gain / dense_gain:.1%}" if improved else ""


def plot(regimes: Mapping[str, list[Row]], path: Path) -> None:
    columns = min(len(regimes), 3)
    lines = math.ceil(len(regimes) / columns)
    figure = Figure(figsize=(4.4 * columns, 3.3 * lines + 0.6), dpi=110, layout="constrained")
    handles = {}
    for place, (name, rows) in enumerate(regimes.items(), start=1):
        axes = figure.add_subplot(lines, columns, place)
        _panel(axes, name, rows)
        handles |= {label: h for h, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("bytes sent and received by one island", fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _panel(axes: Axes, name: str, rows: list[Row]) -> None:
    """Where each arm ended, with the range of its seeds."""
    for rule, style in _STYLES.items():
        own = [row for row in rows if row.arm.name.partition("-")[0] == rule]
        own.sort(key=lambda row: row.mean("wire_bytes"))
        points = [(row.mean("wire_bytes"), row.mean("end")) for row in own]
        if points:
            axes.plot(*zip(*points, strict=True), label=rule, linewidth=1, **style)
        for row, point in zip(own, points, strict=True):
            axes.vlines(point[0], *row.range, color=style["color"])
            text = "default" if row.arm.name == DEFAULT.name else row.arm.name.partition("-")[2]
            offset = 0, -14 if text == "default" else 6  # Its neighbours are close.
            look = {"size": 8, "color": style["color"], "ha": "center"}
            axes.annotate(text, point, offset, textcoords="offset points", **look)
            if rule == DENSE.name:
                axes.axhline(point[1], color=style["color"], linewidth=0.8, linestyle="--")
                axes.axhspan(*row.range, color=style["color"], alpha=0.12, linewidth=0)
                # Without this much room, a trifling difference would fill the panel.
                room = (point[1] - row.mean("start")) / 20
                axes.update_datalim([(point[0], point[1] - room), (point[0], point[1] + room)])
    title = f"{name}, from {rows[0].mean('start'):.3f}"
    axes.set(title=title, xscale="log", ylabel=f"held-out {rows[0].measure}")
    axes.margins(0.12)
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
