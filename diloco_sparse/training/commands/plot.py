"""Plots the held-out metric against steps and bytes, and for RL the bytes of sync and patches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from rich.filesize import decimal

from diloco_sparse.training.config.errors import writing
from diloco_sparse.training.records.summary import Arm

# The curves nearly coincide, so dense is a broad band behind the sparse line.
_DENSE = {"color": "#a8adb5", "linewidth": 5, "marker": "o", "markersize": 9}
_SPARSE = {"color": "#0b62d6", "linewidth": 1.8, "marker": "o", "markersize": 4}


def plot_curves(arms: Sequence[Arm], title: str, path: Path) -> None:
    figure = Figure(figsize=(15 if arms[0].rl else 11, 4.4), dpi=130, layout="constrained")
    figure.suptitle(title, parse_math=False)
    by_step, by_bytes, *more = figure.subplots(1, 3 if arms[0].rl else 2)
    by_bytes.sharey(by_step)
    for arm in arms:
        style = _style(arm)
        label = f"{arm.compressor}: {decimal(round(arm.bytes_moved))}"
        steps, values = zip(*((p.step, p.held_out) for p in arm.curve), strict=True)
        by_step.plot(steps, values, label=label, **style)
        if arm.rl and arm.rl.train_reward:
            label = f"{arm.compressor}: training"
            training = zip(*arm.rl.train_reward, strict=True)
            by_step.plot(*training, ":", color=style["color"], label=label)
        # The start has moved nothing, and a logarithmic axis has no zero.
        moved = [point for point in arm.curve if point.bytes_moved > 0]
        by_bytes.plot([p.bytes_moved for p in moved], [p.held_out for p in moved], **style)

    name = "reward" if arms[0].rl else "loss"
    by_step.set(
        xlabel="inner steps", ylabel=f"{arms[0].held_out_label} {name} of the shared weights"
    )
    by_step.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    by_step.ticklabel_format(axis="y", useOffset=False)
    by_step.legend(frameon=False)
    by_bytes.set_xlabel("bytes sent and received by one island (log scale)")
    if totals := [p.bytes_moved for arm in arms for p in arm.curve if p.bytes_moved > 0]:
        by_bytes.set(xscale="log", xlim=(min(totals) / 4, max(totals) * 4))
        by_bytes.xaxis.set_major_formatter(EngFormatter(unit="B"))
        by_bytes.xaxis.set_minor_formatter(NullFormatter())
        if len(arms) == 2:
            _mark_saving(by_bytes, *arms)
    else:
        by_bytes.set_xticks([])
        by_bytes.text(0.5, 0.5, "no bytes moved", ha="center", transform=by_bytes.transAxes)
    for axes in more:
        _plot_channels(axes, arms)
    for axes in (by_step, by_bytes, *more):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    with writing(path):
        figure.savefig(path)


def _plot_channels(axes: Axes, arms: Sequence[Arm]) -> None:
    """Draw the bytes of sync and of patches, each over a pale bar of its dense equivalent."""
    for arm in arms:
        assert arm.rl is not None
        for channel, moved, dense in (
            ("sync", arm.bytes_moved, arm.dense_bytes),
            ("patches", arm.rl.patch_bytes, arm.rl.patch_dense_bytes),
        ):
            if moved and dense:
                label = f"{arm.compressor}: {channel}"
                pale = axes.barh(label, dense, color="#e4e6ea", log=True)
                axes.barh(label, moved, color=_style(arm)["color"], log=True)
                text = f"{moved / dense:.2%} of\n{decimal(round(dense))}"
                axes.bar_label(pale, [text], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("bytes, over those of dense sync or full checkpoints (log scale)")


def _style(arm: Arm) -> dict[str, Any]:
    return _DENSE if arm.compressor == "dense" else _SPARSE


def _mark_saving(axes: Axes, dense: Arm, sparse: Arm) -> None:
    start, end = ((arm.bytes_moved, arm.curve[-1].held_out) for arm in (dense, sparse))
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "shrinkA": 9, "shrinkB": 6})
    middle = ((start[0] * end[0]) ** 0.5, (start[1] + end[1]) / 2)
    text = f"{sparse.saving} fewer bytes"
    axes.annotate(text, middle, (0, 6), textcoords="offset points", ha="center", weight="bold")
