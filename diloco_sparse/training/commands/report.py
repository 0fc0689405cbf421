"""`report`: the tables, the plot and a page to hand on, for any finished or running runs."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import jinja2
import msgspec
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from diloco_sparse.training.commands.plot import plot_curves
from diloco_sparse.training.commands.verdict import Group, by_compressor, gap, verdict
from diloco_sparse.training.config.errors import InputError, writing
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.config.schema import Config, flatten
from diloco_sparse.training.records.run_dir import arm_folders, write_whole
from diloco_sparse.training.records.summary import Arm, read_summary, summarise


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
