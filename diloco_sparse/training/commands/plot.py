"""Plots the held-out metric against steps and bytes, and for RL the bytes of sync and patches."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from rich.filesize import decimal

from diloco_sparse.training.commands.verdict import Group, gap

# The curves may nearly coincide, so dense is a broad band behind the other lines.
_DENSE = {"linewidth": 5, "marker": "o", "markersize": 9, "zorder": 1.9}
_POOLED = {"linewidth": 1.4, "linestyle": "--", "color": "black"}
_SPARSE = {"linewidth": 1.8, "marker": "o", "markersize": 4}
_GREYS = "#a8adb5", "#d1c4b2", "#b5c9c3"
_COLOURS = "#0b62d6", "#d9730d", "#0f8a5f", "#a23bb0", "#c22f3d", "#6b5b00"


def plot_curves(groups: Sequence[Group], title: str, path: Path) -> None:
    """Each seed has its own line, in its arm's colour."""
    arms = [arm for group in groups for arm in group.arms.values()]
    figure = Figure(figsize=(15 if arms[0].rl else 11, 4.4), dpi=130, layout="constrained")
    figure.suptitle(textwrap.shorten(title, 120), parse_math=False)
    by_step, by_bytes, *more = figure.subplots(1, 3 if arms[0].rl else 2)
    by_bytes.sharey(by_step)
    styles, legend = _styles(groups), {}
    for group, style in zip(groups, styles, strict=True):
        for arm in group.arms.values():
            steps, values = zip(*((p.step, p.held_out) for p in arm.curve), strict=True)
            size = round(group.mean("bytes_moved"))
            label = f"{group.label}: {decimal(size)}" if size else group.label
            (legend[label],) = by_step.plot(steps, values, **style)
            if arm.rl and arm.rl.train_reward:
                training = zip(*arm.rl.train_reward, strict=True)
                lines = by_step.plot(*training, ":", color=style["color"])
                legend[f"{group.label}: training"] = lines[0]
            if arm.compressor == "pooled":  # It moves no bytes, so its result is a level line.
                by_bytes.axhline(values[-1], **style)
            # The start has moved nothing, and a logarithmic axis has no zero.
            moved = [point for point in arm.curve if point.bytes_moved > 0]
            by_bytes.plot([p.bytes_moved for p in moved], [p.held_out for p in moved], **style)

    name = "reward" if arms[0].rl else "loss"
    by_step.set(
        xlabel="inner steps", ylabel=f"{arms[0].held_out_label} {name} of the shared weights"
    )
    by_step.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    by_step.ticklabel_format(axis="y", useOffset=False)
    for text in by_step.legend(legend.values(), legend, frameon=False).get_texts():
        text.set_parse_math(False)
    by_bytes.set_xlabel("bytes sent and received by one island (log scale)")
    if totals := [p.bytes_moved for arm in arms for p in arm.curve if p.bytes_moved > 0]:
        by_bytes.set(xscale="log", xlim=(min(totals) / 4, max(totals) * 4))
        by_bytes.xaxis.set_major_formatter(EngFormatter(unit="B"))
        by_bytes.xaxis.set_minor_formatter(NullFormatter())
        pair = [group for group in groups if group.first.compressor != "pooled"]
        if len(pair) == 2 and pair[0].first.compressor == "dense" and gap(pair[1], pair[0]):
            _mark_saving(by_bytes, *pair)
    else:
        by_bytes.set_xticks([])
        by_bytes.text(0.5, 0.5, "no bytes moved", ha="center", transform=by_bytes.transAxes)
    for axes in more:
        _plot_channels(axes, groups)
    for axes in (by_step, by_bytes, *more):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def _plot_channels(axes: Axes, groups: Sequence[Group]) -> None:
    """Draw the bytes of sync and of patches, each over a pale bar of its dense equivalent."""
    for group, style in zip(groups, _styles(groups), strict=True):
        arm = group.first
        assert arm.rl is not None
        for channel, moved, dense in (
            ("sync", arm.bytes_moved, arm.dense_bytes),
            ("patches", arm.rl.patch_bytes, arm.rl.patch_dense_bytes),
        ):
            if moved and dense:
                label = f"{group.label}: {channel}".replace("$", r"\$")
                pale = axes.barh(label, dense, color="#e4e6ea", log=True)
                axes.barh(label, moved, color=style["color"], log=True)
                text = f"{moved / dense:.2%} of\n{decimal(round(dense))}"
                axes.bar_label(pale, [text], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("bytes, over those of dense sync or full checkpoints (log scale)")


def _styles(groups: Sequence[Group]) -> list[dict[str, Any]]:
    dense = (_DENSE | {"color": colour} for colour in itertools.cycle(_GREYS))
    sparse = (_SPARSE | {"color": colour} for colour in itertools.cycle(_COLOURS))
    styles = {"pooled": itertools.repeat(_POOLED), "dense": dense}
    return [next(styles.get(group.first.compressor, sparse)) for group in groups]


def _mark_saving(axes: Axes, dense: Group, sparse: Group) -> None:
    start, end = ((group.mean("bytes_moved"), fmean(group.ends)) for group in (dense, sparse))
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "shrinkA": 9, "shrinkB": 6})
    middle = ((start[0] * end[0]) ** 0.5, (start[1] + end[1]) / 2)
    text = f"{sparse.saving} fewer bytes"
    axes.annotate(text, middle, (0, 6), textcoords="offset points", ha="center", weight="bold")
