"""Records an island's rounds and figures: in metrics.jsonl, in wandb and in the log."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from statistics import fmean

import wandb
from rich.filesize import decimal

from diloco_sparse import RoundReport
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.integrations.wandb import WandbCallback, start_run
from diloco_sparse.training.records.census import Census
from diloco_sparse.training.records.metrics_file import (
    Entry,
    Evaluation,
    Published,
    Training,
    append_history,
    bytes_moved,
    dense_bytes,
    patch_totals,
    read_history,
)
from diloco_sparse.training.runtime.halt import Halt
from diloco_sparse.training.runtime.job import Job

logger = logging.getLogger(__name__)


class Journal:
    """Every rank has one, and the first writes for the whole island.

    A record that cannot be written ends the run, but only once the step is over.
    """

    def __init__(
        self, job: Job, team: RankGroup, census: Census, halt: Halt, run: wandb.Run
    ) -> None:
        self._job, self._team, self._census, self._halt = job, team, census, halt
        self._uncharted: float | None = None
        """A held-out figure that waits until it is known whether all sites measure one thing."""
        self._wandb = WandbCallback(run, steps_per_round=job.period)
        self._figures = defaultdict[str, list[float]](list)
        self._published: dict[int, Published] = {}

    def continue_from(self, round: int) -> None:
        """Takes up the byte totals where the last process left them, checkpoint or not."""
        history = read_history(self._job.folder)
        reports, self._published = history.reports, {p.round: p for p in history.publications}
        moved = sum(map(bytes_moved, reports))
        dense, failed = sum(map(dense_bytes, reports)), sum(not r.committed for r in reports)
        totals = {"round": round, "bytes": moved, "dense_bytes": dense, "failed_attempts": failed}
        self._wandb.load_state_dict(totals)
        if history.evaluations and round == 0 and not self._census.settled:
            first = history.evaluations[0]
            self._uncharted = first.held_out_loss or first.held_out_reward or 0.0

    def on_step(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._figures[name].append(value)
        with self._halt.deferring():
            self._wandb.flush()

    def on_round(self, report: RoundReport) -> None:
        report = _merged(self._team.all_gather(report, RoundReport))
        with self._halt.deferring():
            self._census.meet(report.contributors)
        with self._halt.deferring():
            self._record_round(report)

    def _record_round(self, report: RoundReport) -> None:
        self._append(report)
        self._chart_held_out()
        self._wandb(report)
        config = self._job.config
        done, fragment = divmod(report.round, config.fragments)
        if report.committed and fragment == 0 and self._figures:
            means = {name: fmean(values) for name, values in self._figures.items()}
            self._figures.clear()
            self._append(Training(report.round, means))
            self._wandb.log(means)
            logger.info(
                "round %d of %d: %d of %d islands, train %s %.4f, %s moved so far",
                *(done, config.rounds, report.islands, len(config.island_names), config.figure),
                *(means[f"train_{config.figure}"], decimal(self._wandb.state_dict()["bytes"])),
            )

    def on_evaluation(self, round: int, step: int, value: float) -> None:
        figure = self._job.config.figure
        held_out = {f"held_out_{figure}": value}
        self._append(Evaluation(round, step, **held_out))
        self._uncharted = value
        with self._halt.deferring():
            self._chart_held_out()
        whose = " on this site's own data" if self._census.other_held_out else ""
        logger.info("step %d: held-out %s %.4f%s", step, figure, value, whose)

    def on_publication(self, published: Published) -> None:
        """A round counts once, however often it is seen or published."""
        if published.round not in self._published:
            self._published[published.round] = published
            self._append(published)
            with self._halt.deferring():
                self._wandb.log(patch_totals(self._published.values()))

    def _chart_held_out(self) -> None:
        """wandb averages a group's runs, so a figure on a site's own data has a chart to itself."""
        if self._uncharted is not None and self._census.settled:
            whose = f"_at_{self._job.name}" if self._census.other_held_out else ""
            self._wandb.log({f"held_out_{self._job.config.figure}{whose}": self._uncharted})
            self._uncharted = None

    def _append(self, entry: Entry) -> None:
        if self._job.rank == 0:
            with self._halt.deferring():
                append_history(self._job.folder, entry)


def _merged(reports: list[RoundReport]) -> RoundReport:
    """The island's report, from those of its ranks."""
    if len(reports) == 1:
        return reports[0]
    sizes = [report.dense_bytes or 1 for report in reports]
    return replace(
        reports[0],
        density=fmean([report.density for report in reports], sizes),
        payload_bytes=sum(report.payload_bytes for report in reports),
        bytes_sent=sum(report.bytes_sent for report in reports),
        bytes_received=sum(report.bytes_received for report in reports),
        dense_bytes=sum(report.dense_bytes for report in reports),
        residual_norm=math.hypot(*(report.residual_norm for report in reports)),
        seconds={phase: max(r.seconds[phase] for r in reports) for phase in reports[0].seconds},
        blocked_seconds=max(report.blocked_seconds for report in reports),
        healed=next((report.healed for report in reports if report.healed), None),
    )


@contextmanager
def open_journal(job: Job, team: RankGroup, census: Census, halt: Halt) -> Iterator[Journal]:
    """Each process gets a wandb run of its own: offline, wandb cannot append to an earlier one."""
    config = job.config
    mode = config.wandb.mode if job.rank == 0 else "disabled"
    run = start_run(
        project=config.wandb.project,
        group=config.name,
        job_type=config.compressor,
        name=f"{config.compressor}/{job.name}",
        config=asdict(config) | {"island": job.name},
        dir=job.folder,
        mode=None if mode == "auto" else mode,
        settings=wandb.Settings(console="off", disable_git=True),
    )
    try:
        with run:
            yield Journal(job, team, census, halt, run)
    finally:
        # A child process skips the exit hook that would end wandb's helper process.
        wandb.teardown()
