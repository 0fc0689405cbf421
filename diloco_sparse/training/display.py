"""What the terminal shows: progress while islands train, and a table when they are done."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from diloco_sparse.training.job import Event, Job, Said, Stepped
from diloco_sparse.training.summary import Arm


@contextmanager
def show_progress(console: Console, jobs: Sequence[Job]) -> Iterator[Callable[[Job, Event], None]]:
    """Yields a handler for events. It prints the first island's log, and everyone's warnings."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("steps {task.fields[loss]}"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    bars = {
        job.name: progress.add_task(
            job.name, total=job.config.rounds * job.steps_per_round, loss=""
        )
        for job in jobs
        if job.rank == 0
    }

    def on_event(job: Job, event: Event) -> None:
        match event:
            case Stepped(step, loss) if job.rank == 0:
                progress.update(bars[job.name], completed=step, loss=f" loss {loss:.3f}")
            case Said(level, text) if level >= logging.WARNING:
                speaker = "" if repr(job.name) in text else f"{job.name}: "
                console.print(f"  {speaker}{text}", style="yellow")
            case Said(_, text) if job.slot == 0:
                console.print(f"  {text}")

    with progress:
        yield on_event


def results_table(arms: Sequence[Arm]) -> Table:
    """Of two arms, the first is the dense baseline."""
    compared = len(arms) > 1
    table = Table("", box=box.SIMPLE_HEAD)
    headers = ["held-out\nloss", "of dense's\nfall", "bytes for\neach island"]
    for header in [*headers, "fewer\nbytes", "sync seconds\na round"]:
        if compared or "fall" not in header:
            table.add_column(header, justify="right")
    table.add_row("start", f"{arms[0].curve[0].held_out_loss:.4f}")
    for arm in arms:
        share = f"{arm.fall / arms[0].fall:.1%}" if arms[0].fall > 0 else "-"
        table.add_row(
            arm.compressor,
            f"{arm.curve[-1].held_out_loss:.4f}",
            *([share] if compared else []),
            decimal(round(arm.bytes_moved)),
            arm.saving,
            f"{arm.sync_seconds:.2f}",
        )
    return table
