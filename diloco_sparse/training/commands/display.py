"""What the terminal shows while islands train."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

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
