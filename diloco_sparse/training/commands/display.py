"""What the terminal shows: progress while islands train, and tables when they are done."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from diloco_sparse.training.records.summary import Arm
from diloco_sparse.training.runtime.job import Event, Job, LogEvent, Stepped


@contextmanager
def show_progress(console: Console, jobs: Sequence[Job]) -> Iterator[Callable[[Job, Event], None]]:
    """Yields a handler for events. It prints the first island's log, and everyone's warnings."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("steps {task.fields[note]}"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    bars = {
        job.name: progress.add_task(
            job.name, total=job.config.rounds * job.steps_per_round, note=""
        )
        for job in jobs
        if job.rank == 0
    }

    def on_event(job: Job, event: Event) -> None:
        match event:
            case Stepped(step, metric) if job.rank == 0:
                note = "" if metric is None else f" {job.config.metric} {metric:.3f}"
                progress.update(bars[job.name], completed=step, note=note)
            case LogEvent(level, text) if level >= logging.WARNING:
                speaker = "" if repr(job.name) in text else f"{job.name}: "
                console.print(f"  {speaker}{text}", style="yellow")
            case LogEvent(_, text) if job.slot == 0:
                console.print(f"  {text}")

    with progress:
        yield on_event


def results_tables(arms: Sequence[Arm]) -> list[Table]:
    """The tables of results. If there are two arms, the first is the dense baseline."""
    rl = [(arm, arm.rl) for arm in arms if arm.rl]
    metric, direction = ("reward", "rise") if rl else ("loss", "fall")
    columns = {
        f"{arms[0].held_out_label}\n{metric}": [f"{arm.curve[-1].held_out:.4f}" for arm in arms]
    }
    if len(arms) > 1:
        columns[f"of dense's\n{direction}"] = [_share(arm.gain, arms[0].gain, 1) for arm in arms]
    if rl:
        ends = (totals.train_reward[-1:] for _, totals in rl)
        columns["training reward,\nlast round"] = [f"{e[0][1]:.4f}" if e else "-" for e in ends]
    else:
        columns["bytes for\neach island"] = [decimal(round(arm.bytes_moved)) for arm in arms]
        columns["fewer\nbytes"] = [arm.saving for arm in arms]
    columns["sync seconds\na round"] = [f"{arm.sync_seconds:.2f}" for arm in arms]
    results = _table(*columns)
    results.add_row("start", f"{arms[0].curve[0].held_out:.4f}")
    for arm, *cells in zip(arms, *columns.values(), strict=True):
        results.add_row(arm.compressor, *cells)
    if not rl:
        return [results]

    channels = _table("channel", "bytes", "dense bytes", "share")
    for arm, totals in rl:
        for name, channel, moved, dense in (
            (arm.compressor, "sync, each island", arm.bytes_moved, arm.dense_bytes),
            ("", "patches, each worker", totals.patch_bytes, totals.patch_dense_bytes),
        ):
            sizes = decimal(round(moved)), decimal(round(dense))
            channels.add_row(name, channel, *sizes, _share(moved, dense, 2))
        channels.add_row("", "snapshots, to start from", decimal(totals.snapshot_bytes))
    return [results, channels]


def _table(*headers: str) -> Table:
    return Table("", *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)


def _share(part: float, whole: float, digits: int) -> str:
    return f"{part / whole:.{digits}%}" if whole > 0 else "-"
