"""`report`: the tables, the plot and a page to hand on, for any finished or running runs."""

import base64
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2
import msgspec
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from diloco_recipes.config import load_config
from diloco_recipes.errors import InputError, writing
from diloco_recipes.runs import arm_folders, write_whole
from diloco_recipes.schema import Config, flatten
from diloco_recipes.summary import Arm, read_summary, summarise
from diloco_recipes.verdict import Group, by_compressor, gap, verdict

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


@dataclass(frozen=True)
class Run:
    label: str
    config: Config
    arms: list[Arm]
    finished: bool = True


def report(folders: Sequence[Path], page: Path, console: Console) -> None:
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{page}: the page's name must end in .html")
    runs = [run for folder in dict.fromkeys(folders) for run in read_runs(folder)]
    if len({run.config.metric for run in runs}) > 1:
        raise InputError("some of these runs measure a loss and some a reward; report them apart")
    plot = page.with_suffix(".png")
    verdicts = write_report(runs, page, plot, console)
    console.print(f"plot     {plot}")
    console.print(f"page     {page}")
    for line in verdicts:
        console.print(f"verdict  {line}")


def read_runs(folder: Path) -> list[Run]:
    """The run in a folder, or those of the sites in it."""
    manifests = [*folder.glob("run.json")] or sorted(folder.glob("*/run.json"))
    if not manifests:
        raise InputError(f"{folder} holds no run; give a folder such as runs/NAME")
    return [_read_run(manifest.parent) for manifest in manifests]


def _read_run(folder: Path) -> Run:
    config = load_config([str(folder / "config.yaml")])
    label = folder.resolve().name
    label = label if config.site.island is None else f"{config.name}/{label}"
    try:
        if (folder / "summary.json").exists():
            return Run(label, config, read_summary(folder))
        places = (
            [(config, folder)] if (folder / "islands").exists() else arm_folders(config, folder)
        )
        arms = [arm for place in places if (arm := summarise(*place)).curve]
    except (ValueError, KeyError, msgspec.ValidationError) as error:
        raise InputError(f"{folder} has damaged records: {error}") from None
    if not arms:
        raise InputError(f"{folder} has no result yet")
    return Run(label, config, arms, finished=False)


def write_report(runs: Sequence[Run], page: Path, plot: Path, console: Console) -> list[str]:
    """Write the page and the plot, and print the tables. Returns the verdicts."""
    owned = [
        (run, group)
        for run in runs
        for group in by_compressor(run.arms, f"{run.label}: " if len(runs) > 1 else "")
    ]
    groups = [group for _, group in owned]
    # A stored comparison may have no pooled arm.
    kind = "pooled" if any(group.first.compressor == "pooled" for group in groups) else "dense"
    candidates = [(run, group) for run, group in owned if group.first.compressor == kind]
    references = [_reference(run, group, candidates) for run, group in owned]
    tables = results_tables(groups, references)
    verdicts = [
        verdict(reference, group, run.config)
        for (run, group), reference in zip(owned, references, strict=True)
        if reference and group.first.compressor not in ("pooled", "dense")
    ]
    title = "; ".join(dict.fromkeys(_title(run.config) for run in runs))
    with writing(plot):
        plot.parent.mkdir(parents=True, exist_ok=True)
        plot_curves(groups, title, plot)
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    text = jinja2.Template(template, autoescape=True).render(
        title=title,
        verdicts=verdicts,
        unfinished=[run.label for run in runs if not run.finished],
        tables=tables,
        plot=base64.b64encode(plot.read_bytes()).decode(),
        runs=runs,
        settings=_settings(runs),
    )
    write_whole(page, text)
    console.print(*tables)
    for run in (run for run in runs if not run.finished):
        console.print(f"note     {run.label} has not finished", style="yellow")
    return verdicts


def _reference(run: Run, group: Group, candidates: Sequence[tuple[Run, Group]]) -> Group | None:
    """The run's own candidate, or else the first of another run that can be compared."""
    own = [each for owner, each in candidates if owner is run]
    return next(iter(own + [each for _, each in candidates if gap(group, each)]), None)


def _title(config: Config) -> str:
    names = [config.data.train] if isinstance(config.data.train, str) else config.data.train or []
    data = ", ".join(Path(name).name for name in names) or "the Python language reference"
    return f"{Path(config.model).name} on {data}, {len(config.island_names)} islands"


def _settings(runs: Sequence[Run]) -> dict[str, list[object]]:
    """Each run's value of the main settings, and of those that any run has changed."""
    main = {"model", "islands", "rounds", "sync_every", "inner.lr", "data.batch_size"}
    flat, defaults = [flatten(run.config) for run in runs], flatten(Config())
    return {
        key: [settings[key] for settings in flat]
        for key, default in defaults.items()
        if key in main or any(settings[key] != default for settings in flat)
    }


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __rich__(self) -> Table:
        first, *others = self.header
        table = Table(first, *(Column(h, justify="right") for h in others), box=box.SIMPLE_HEAD)
        for row in self.rows:
            table.add_row(*row)
        return table


def results_tables(groups: Sequence[Group], references: Sequence[Group | None]) -> list[Cells]:
    """Each figure is a mean over the seeds. `references` has what each group is judged by."""
    first = groups[0].first
    metric, direction = ("reward", "rise") if first.rl else ("loss", "fall")
    columns = {f"{first.held_out_label}\n{metric}": [f"{fmean(g.ends):.4f}" for g in groups]}
    if any(len(group.arms) > 1 for group in groups):
        columns["lowest and\nhighest"] = [f"{min(g.ends):.4f}, {max(g.ends):.4f}" for g in groups]
    if (reference := next(filter(None, references), None)) and len(groups) > 1:
        name = reference.first.compressor
        gaps = [base and gap(group, base) for group, base in zip(groups, references, strict=True)]
        columns[f"against\n{name}"] = [f"{found.excess:+z.2%}" if found else "-" for found in gaps]
        columns[f"of its\n{direction}"] = [
            f"{found.kept:.1%}" if found and found.kept is not None else "-" for found in gaps
        ]
    if len({arm.curve[-1].step for group in groups for arm in group.arms.values()}) > 1:
        columns["steps"] = [_steps(group) for group in groups]
    if first.rl:
        columns["training reward,\nlast round"] = list(map(_training_reward, groups))
    else:
        columns["bytes for\neach island"] = [decimal(round(g.mean("bytes_moved"))) for g in groups]
        columns["fewer\nbytes"] = [group.saving for group in groups]
    columns["sync seconds\na round"] = [f"{group.mean('sync_seconds'):.2f}" for group in groups]
    rows = [[group.label, *cells] for group, *cells in zip(groups, *columns.values(), strict=True)]
    starts = {f"{fmean(arm.curve[0].held_out for arm in g.arms.values()):.4f}" for g in groups}
    if len(starts) == 1:
        rows.insert(0, ["start", *starts, *[""] * (len(columns) - 1)])
    return [Cells(["", *columns], rows), *([_channels(groups)] if first.rl else [])]


def _steps(group: Group) -> str:
    return ", ".join(map(str, sorted({arm.curve[-1].step for arm in group.arms.values()})))


def _training_reward(group: Group) -> str:
    ends = [
        arm.rl.train_reward[-1][1] for arm in group.arms.values() if arm.rl and arm.rl.train_reward
    ]
    return f"{fmean(ends):.4f}" if ends else "-"


def _channels(groups: Sequence[Group]) -> Cells:
    """The bytes of both channels in RL, with the first seed."""
    rows = []
    for group in (group for group in groups if group.first.compressor != "pooled"):
        arm = group.first
        assert arm.rl is not None
        for name, channel, moved, dense in (
            (group.label, "sync, each island", arm.bytes_moved, arm.dense_bytes),
            ("", "patches, each worker", arm.rl.patch_bytes, arm.rl.patch_dense_bytes),
        ):
            share = f"{moved / dense:.2%}" if dense > 0 else "-"
            rows.append([name, channel, decimal(round(moved)), decimal(round(dense)), share])
        rows.append(["", "snapshots, to start from", decimal(arm.rl.snapshot_bytes), "", ""])
    return Cells(["", "channel", "bytes", "dense bytes", "share"], rows)
