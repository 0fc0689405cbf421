"""Sets runs side by side: verdicts, tables, a plot, a page to hand on, and a view in wandb."""

import base64
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import jinja2
import mpmath  # type: ignore[import-untyped]
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from diloco_recipes.config import load_config
from diloco_recipes.corpus import ENOUGH_PROMPTS, ENOUGH_TOKENS
from diloco_recipes.errors import InputError, blaming, writing
from diloco_recipes.records import Arm, Summary, summarise
from diloco_recipes.runs import arm_folders, read_json, write_whole
from diloco_recipes.schema import Config, flatten
from diloco_recipes.trainer_runs import read_trainer_run
from diloco_sparse.integrations import RECORDS
from diloco_sparse.integrations import wandb as logged

_MARGIN = 0.01
"""By which share of the reference's result an arm may be worse, and still hold that result."""
_MAIN_SETTINGS = "model", "data.train", "islands", "rounds", "sync_every", "inner.lr"
_STYLES: dict[str, dict[str, Any]] = {
    "pooled": {"linewidth": 1.4, "linestyle": "--", "marker": "", "color": "black"},
    # The curves may nearly coincide, so dense is a broad band behind the other lines.
    "dense": {"linewidth": 5, "markersize": 9, "zorder": 1.9, "alpha": 0.35},
}


class Run(NamedTuple):
    label: str
    config: Config
    arms: list[Arm]
    finished: bool = True
    settings: dict[str, Any] | None = None  # A Trainer's, which are not those of the commands.


class Group(NamedTuple):
    """The arms that differ only in their seeds."""

    label: str
    compressor: str
    config: Config
    arms: list[Arm]

    def mean(self, field: str) -> float:
        return fmean(getattr(arm, field) for arm in self.arms)

    @property
    def saving(self) -> str:
        """How many times fewer bytes than dense, as it is shown."""
        if not (moved := self.mean("bytes_moved")):
            return "-"
        ratio = self.mean("dense_bytes") / moved
        return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.1f}x"


class Gap(NamedTuple):
    """How a group ends beside its reference, over the seeds that both have."""

    seeds: int
    excess: float  # By which share of the reference's its held-out figure is higher.
    margin: float | None  # Half the width of the 95% interval of `excess`, by a paired t-test.
    kept: float | None  # The share of the reference's gain that it kept, if that gained.


class Cells(NamedTuple):
    """A table for both the terminal and the page."""

    header: list[str]
    rows: Sequence[Sequence[str]]

    def __rich__(self) -> Table:
        first, *others = self.header
        table = Table(first, *(Column(h, justify="right") for h in others), box=box.SIMPLE_HEAD)
        for row in self.rows:
            table.add_row(*row)
        return table


def report(folders: Sequence[Path], page: Path, console: Console) -> None:
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{page}: the page's name must end in .html")
    runs = []
    for folder in dict.fromkeys(folders):  # Each is a run's, or holds those of several sites.
        patterns = "run.json", RECORDS, "*/run.json", f"*/{RECORDS}"
        if not (manifests := next(filter(None, (sorted(folder.glob(p)) for p in patterns)), [])):
            raise InputError(f"{folder} holds no run; give a folder such as runs/NAME")
        runs += [_read_run(manifest.parent) for manifest in manifests]
    if len({run.config.metric for run in runs}) > 1:
        raise InputError("some of these runs measure a loss and some a reward; report them apart")
    write_report(runs, page, page.with_suffix(".png"), console)


def _read_run(folder: Path) -> Run:
    if (folder / RECORDS).exists():
        with blaming(folder):
            config, arm, finished, settings = read_trainer_run(folder / RECORDS)
        return Run("/".join(folder.resolve().parts[-2:]), config, [arm], finished, settings)
    config, name = load_config([str(folder / "config.yaml")]), folder.resolve().name
    label = name if config.site.island is None else f"{config.name}/{name}"
    if summary := read_json(folder / "summary.json", Summary):
        return Run(label, config, summary.arms)
    places = [(config, folder)] if (folder / "islands").exists() else arm_folders(config, folder)
    with blaming(f"{folder} has records that cannot be read"):
        arms = [arm for place in places if (arm := summarise(*place)).curve]
    if not arms:
        raise InputError(f"{folder} has no result yet")
    return Run(label, config, arms, finished=False)


def write_report(runs: Sequence[Run], page: Path, plot: Path, console: Console) -> None:
    """Write the page and the plot, and print the tables and the verdicts."""
    prefix = "{}: " if len(runs) > 1 else ""
    groups = [g for r in runs for g in by_compressor(r.arms, r.config, prefix.format(r.label))]
    judged = [(_reference(group, groups), group) for group in groups]
    tables = [_results(judged), *([_channels(groups)] if groups[0].arms[0].rl else [])]
    verdicts = [verdict(base, g) for base, g in judged if base and g.compressor not in _STYLES]
    titles = (f"{Path(r.config.model).name} on {len(r.config.island_names)} islands" for r in runs)
    title = "; ".join(dict.fromkeys(titles))
    with writing(plot):
        plot.parent.mkdir(parents=True, exist_ok=True)
        _plot(groups, title).savefig(plot)
    flat = [run.settings or flatten(run.config) for run in runs]
    usual = {key: value for key, value in flatten(Config()).items() if key not in _MAIN_SETTINGS}
    shown = [key for each in flat for key in each if key not in usual or each[key] != usual[key]]
    settings = {key: [each.get(key, "-") for each in flat] for key in shown}
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(), autoescape=True)
    image = base64.b64encode(plot.read_bytes()).decode()
    parts = {"runs": runs, "verdicts": verdicts, "tables": tables, "settings": settings}
    write_whole(page, template.render(parts, title=title, plot=image))
    console.print(*tables)
    for run in (run for run in runs if not run.finished):
        console.print(f"note     {run.label} has not finished", style="yellow")
    console.print(f"plot     {plot}\npage     {page}")
    for line in verdicts:
        console.print(f"verdict  {line}")


def by_compressor(arms: list[Arm], config: Config, prefix: str = "") -> Iterator[Group]:
    """A seed that is still training is left out, as it would blur the mean of the others."""
    for name in dict.fromkeys(arm.compressor for arm in arms):
        seeds = [arm for arm in arms if arm.compressor == name]
        last = max(arm.curve[-1].step for arm in seeds)
        yield Group(prefix + name, name, config, [a for a in seeds if a.curve[-1].step == last])


def gap(group: Group, reference: Group) -> Gap | None:
    """None if no seed has both arms at one step, from one start."""
    pairs = [(arm, base) for arm in group.arms for base in reference.arms if arm.seed == base.seed]
    pairs = [(arm, base) for arm, base in pairs if arm.curve[-1].step == base.curve[-1].step]
    pairs = [p for p in pairs if math.isclose(*(arm.curve[0].held_out for arm in p), rel_tol=1e-3)]
    if not pairs:
        return None
    scale = abs(fmean(base.end for _, base in pairs)) or 1.0
    excesses, margin = [(arm.end - base.end) / scale for arm, base in pairs], None
    if (count := len(pairs)) > 1 and all(map(math.isfinite, excesses)):
        margin = _student(count - 1) * stdev(excesses) / math.sqrt(count)
    gain, theirs = (fmean(arm.gain for arm in arms) for arms in zip(*pairs, strict=True))
    return Gap(count, fmean(excesses), margin, gain / theirs if theirs > 0 else None)


def _student(freedom: int) -> float:
    """Student's t for a two-sided 95% interval."""

    def tails(t: float) -> float:
        return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), True))

    return float(mpmath.findroot(lambda t: tails(t) - 0.05, (1.9, 13), "bisect", verify=False))


def verdict(reference: Group, sparse: Group) -> str:
    """A few sentences for the end of `compare` and `report`."""
    name, metric = sparse.label, sparse.config.metric
    theirs = f"{reference.compressor}'s {metric}"
    if (found := gap(sparse, reference)) is None:
        return f"{name} and {reference.label} differ in their start or steps, and are not compared"
    # Otherwise the untrained model would hold the result too.
    if not reference.mean("gain") > _MARGIN * abs(reference.mean("end")):
        cure = "Check inner.lr, or raise rounds"
        return f"{theirs} did not improve by {_MARGIN:.0%}, so this says nothing of {name}. {cure}"
    seeds, excess, margin, _ = found
    if not math.isfinite(excess):
        return f"{name} has diverged: its {metric} is not finite. Check inner.lr"
    behind = (excess if metric == "loss" else -excess) > _MARGIN
    unclear = margin is not None and abs(excess) <= margin
    over = "with this seed" if seeds == 1 else f"over {seeds} seeds"
    ends = f"it ends {abs(excess):.2%} {'above' if excess > 0 else 'below'}"
    saving = f"on {sparse.saving} fewer bytes than dense DiLoCo"
    sentences = [f"{name} {'misses' if behind else 'holds'} {theirs} {over}: {ends}, {saving}"]
    if margin is not None:
        interval = f"{excess:+z.2%} ± {margin:.2%} (95% interval)"
        sentences.append(f"The seeds {'do not ' * unclear}tell them apart: {interval}")
    if shortage := held_out_shortage(sparse.arms[0].held_out_size, sparse.config):
        sentences.append(shortage)
    if behind:
        sentences.append(f"Try {'more seeds, or ' * unclear}{_remedy(sparse)}")
    return ". ".join(sentences)


def held_out_shortage(size: int | None, config: Config) -> str | None:
    """A sentence, if this many held-out tokens or prompts are too few for a verdict."""
    enough, items = (ENOUGH_PROMPTS, "prompts") if config.rl.reward else (ENOUGH_TOKENS, "tokens")
    if size is None or size >= enough:
        return None
    problem = f"Only {size:,} {items} are held out, and a {_MARGIN:.0%} verdict needs {enough:,}"
    return f"{problem}: add data, or raise data.held_out_sequences"


def _remedy(group: Group) -> str:
    config, budget = group.config, group.config.visible.max_bytes
    if config.outer_settings() is not None:
        return "a new run without the outer settings"
    if group.compressor != "visible":
        return "compressor=visible"
    # Rate control keeps updates near their limit, so a budget that is far off is not the cause.
    if budget is not None and group.mean("bytes_moved") / 2 / config.last_round > budget / 4:
        return f"visible.max_bytes={2 * budget:.0f}"
    return f"visible.step_scale={config.visible.step_scale / 2:g}"


def _reference(group: Group, groups: list[Group]) -> Group | None:
    """The run's own pooled arm, or else another's that can be compared. Old runs have dense."""
    kind = "pooled" if any(each.compressor == "pooled" for each in groups) else "dense"
    candidates = [each for each in groups if each.compressor == kind]
    own = [each for each in candidates if each.config is group.config]
    return next(iter(own + [each for each in candidates if gap(group, each)]), None)


def _held_out(group: Group) -> str:
    site = group.arms[0].site
    return "this site's held-out" if site and site.other_held_out else "held-out"


def _results(judged: list[tuple[Group | None, Group]]) -> Cells:
    """Each group comes after its reference. Each figure is a mean over the seeds."""
    groups, metric = [group for _, group in judged], judged[0][1].config.metric
    columns = {f"{_held_out(groups[0])}\n{metric}": [f"{g.mean('end'):.4f}" for g in groups]}
    if len(groups) > 1 and (name := next((base.compressor for base, _ in judged if base), None)):
        gaps = [base and gap(group, base) for base, group in judged]
        columns[f"against\n{name}"] = [f"{each.excess:+z.2%}" if each else "-" for each in gaps]
        kept = [f"{each.kept:.1%}" if each and each.kept is not None else "-" for each in gaps]
        columns["of its\nfall" if metric == "loss" else "of its\nrise"] = kept
    if len(set(steps := [str(group.arms[0].curve[-1].step) for group in groups])) > 1:
        columns["steps"] = steps
    if metric == "reward":
        ends = [[r for a in g.arms if a.rl for _, r in a.rl.train_reward[-1:]] for g in groups]
        columns["training reward,\nlast round"] = [f"{fmean(e):.4f}" if e else "-" for e in ends]
    else:
        columns["bytes for\neach island"] = [decimal(round(g.mean("bytes_moved"))) for g in groups]
        columns["fewer\nbytes"] = [group.saving for group in groups]
    columns["sync seconds\na round"] = [f"{group.mean('sync_seconds'):.2f}" for group in groups]
    rows = [[group.label, *cells] for group, *cells in zip(groups, *columns.values(), strict=True)]
    starts = {f"{fmean(a.curve[0].held_out for a in g.arms):.4f}" for g in groups}
    if len(starts) == 1 and groups[0].arms[0].curve[0].step == 0:
        rows.insert(0, ["start", *starts, *[""] * (len(columns) - 1)])
    return Cells(["", *columns], rows)


def _traffic(groups: list[Group]) -> Iterator[tuple[str, str, float, float]]:
    """The bytes of each channel in RL, with the first seed, and their dense equivalent."""
    for group in groups:
        if (arm := group.arms[0]).rl and group.compressor != "pooled":
            yield group.label, "sync, each island", arm.bytes_moved, arm.dense_bytes
            yield group.label, "patches, each worker", arm.rl.patch_bytes, arm.rl.patch_dense_bytes
            yield group.label, "snapshots, to start from", arm.rl.snapshot_bytes, 0


def _channels(groups: list[Group]) -> Cells:
    rows = []
    for label, channel, moved, dense in (row for row in _traffic(groups) if row[2]):
        beside = [decimal(round(dense)), f"{moved / dense:.2%}"] if dense else ["-", "-"]
        rows.append([label, channel, decimal(round(moved)), *beside])
    return Cells(["", "channel", "bytes", "dense bytes", "share"], rows)


def _plot(groups: list[Group], title: str) -> Figure:
    """Each seed has its own line, in its group's colour."""
    bars = [row for row in _traffic(groups) if all(row)]
    figure = Figure(figsize=(15 if bars else 11, 4.4), dpi=130, layout="constrained")
    figure.suptitle(textwrap.shorten(title, 120), parse_math=False)
    by_step, by_bytes, *by_channel = figure.subplots(1, 3 if bars else 2)
    legend = {}
    for index, group in enumerate(groups):
        style = {"color": f"C{index}", "marker": "o"} | _STYLES.get(group.compressor, {})
        size, name = round(group.mean("bytes_moved")), group.label.replace("$", r"\$")
        for arm in group.arms:
            steps, values = zip(*((p.step, p.held_out) for p in arm.curve), strict=True)
            label = f"{name}: {decimal(size)}" if size else name
            (legend[label],) = by_step.plot(steps, values, **style)
            if arm.rl and arm.rl.train_reward:
                rewards = zip(*arm.rl.train_reward, strict=True)
                (legend[f"{name}: training"],) = by_step.plot(*rewards, ":", color=style["color"])
            # The start has moved nothing, and a logarithmic axis has no zero.
            if moved := [(p.bytes_moved, p.held_out) for p in arm.curve if p.bytes_moved]:
                by_bytes.semilogx(*zip(*moved, strict=True), **style)
            else:
                by_bytes.axhline(arm.end, **style)
    by_step.set(xlabel="inner steps", ylabel=f"{_held_out(groups[0])} {groups[0].config.metric}")
    by_step.xaxis.set_major_locator(MaxNLocator(integer=True))
    by_step.ticklabel_format(axis="y", useOffset=False)
    by_step.legend(legend.values(), legend, frameon=False)
    by_bytes.sharey(by_step)
    by_bytes.set_xlabel("bytes sent and received by one island (log scale)")
    for axes in by_channel:
        labels = [f"{label}: {channel}".replace("$", r"\$") for label, channel, _, _ in bars]
        pale = axes.barh(labels, [dense for *_, dense in bars], color="#e4e6ea", log=True)
        axes.barh(labels, [moved for *_, moved, _ in bars], log=True)
        axes.bar_label(pale, [f"{moved / dense:.2%}" for *_, moved, dense in bars], padding=4)
        axes.set(xlabel="bytes, over their dense equivalent (log scale)", xmargin=0.25)
    for axes in (by_bytes, *by_channel):
        axes.xaxis.set(major_formatter=EngFormatter(unit="B"), minor_formatter=NullFormatter())
    for axes in figure.axes:
        axes.grid(alpha=0.25)
    return figure


def comparison_view(entity: str, project: str, metric: str = "loss") -> Any:
    """A workspace to save, with one line for each arm: the mean over its islands and seeds."""
    from wandb_workspaces.reports.v2 import LinePlot
    from wandb_workspaces.workspaces import Config, RunsetSettings, Section, Workspace

    def plot(y: str, x: str = logged.STEP) -> LinePlot:
        lines = [y, "by_step/patch_bytes"] if (y, metric) == (logged.BYTES, "reward") else [y]
        return LinePlot(title=y, x=x, y=lines, log_x=x == logged.BYTES, log_y=y == logged.BYTES)

    panels = {
        "Result": [
            plot(f"by_step/{metric}_above_pooled"),
            plot(f"by_step/held_out_{metric}"),
            plot(f"by_bytes/held_out_{metric}", logged.BYTES),
            plot(f"by_step/train_{metric}"),
        ],
        "Cost": [plot(logged.BYTES), plot("diloco/sync_share"), plot("by_step/tokens_per_second")],
        "Compression": [plot(f"diloco/{field}") for field in logged.COMPRESSION],
    }
    sections = [Section(name=name, panels=plots, is_open=True) for name, plots in panels.items()]
    arms = RunsetSettings(groupby=[Config("diloco.compressor")])
    title = "Sparse against pooled and dense"
    return Workspace(entity, project, name=title, sections=sections, runset_settings=arms)
