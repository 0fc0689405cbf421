"""Records an island's rounds and metrics: in metrics.jsonl, in wandb and in the log."""

import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

import wandb
from rich.filesize import decimal

from diloco_recipes.job import Halt, Job
from diloco_recipes.metrics import (
    Entry,
    Evaluation,
    Published,
    Training,
    append_record,
    patch_totals,
    read_records,
)
from diloco_recipes.sites import SiteData
from diloco_sparse import Bucket, RoundReport
from diloco_sparse.integrations import byte_totals
from diloco_sparse.integrations.wandb import WandbCallback, start_run
from diloco_sparse.ranks import RankGroup

_SWEEP_VARIABLES = "WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH"
"""A sweep's agent sets these for one run. Islands that shared it would overwrite one another."""
_UPLOAD_SECONDS = 120
"""How long a run that has ended waits for wandb, which in an outage would wait for ever."""

logger = logging.getLogger(__name__)


class RunLogger:
    """Logs steps, rounds and evaluations. Every rank has one, but only rank 0 writes.

    A record that cannot be written ends the run, but only once the step is over.
    """

    def __init__(
        self,
        job: Job,
        ranks: RankGroup,
        site_data: SiteData,
        halt: Halt,
        run: wandb.Run,
        peers: object,
    ) -> None:
        self._job, self._ranks, self._site_data, self._halt = job, ranks, site_data, halt
        self._uncharted: float | None = None
        """A held-out result that is not charted until it is known whether sites share the data."""
        self._wandb = WandbCallback(run, steps_per_round=job.period)
        self._metrics = defaultdict[str, list[float]](list)
        self._published: dict[int, Published] = {}
        self._peers = peers
        self._since, self._tokens, self._blocked = time.monotonic(), 0, 0.0
        """When the last round ended, and the tokens and the seconds of sync since then."""
        self._earlier_tokens = 0.0

    def record_settings(self, settings: Mapping[str, object]) -> None:
        self._wandb.record_settings(settings)

    def continue_from(self, round: int) -> None:
        """Restore the byte totals from metrics.jsonl, which may go beyond the checkpoint."""
        records = read_records(self._job.folder)
        self._since = time.monotonic()
        totals = (t.metrics.get("tokens", 0) for t in records.trainings[::-1] if t.round <= round)
        self._earlier_tokens = next(totals, 0)
        self._published = {entry.round: entry for entry in records.publications}
        self._wandb.load_state_dict({"round": round, **byte_totals(records.reports)})
        if records.evaluations and round == 0 and not self._site_data.settled:
            first = records.evaluations[0]
            self._uncharted = first.held_out_loss or first.held_out_reward or 0.0

    def on_step(self, metrics: dict[str, float], tokens: int) -> None:
        self._tokens += tokens
        for name, value in metrics.items():
            self._metrics[name].append(value)
        with self._halt.deferring():
            self._wandb.flush()

    def on_round(self, report: RoundReport) -> None:
        report = _merged(self._ranks.all_gather(report, RoundReport))
        with self._halt.deferring():
            self._site_data.ask_peers(report.contributors)
        with self._halt.deferring():
            self._record_round(report)

    def _record_round(self, report: RoundReport) -> None:
        self._append(report)
        self._chart_held_out()
        self._wandb(report)
        config = self._job.config
        done, fragment = divmod(report.round, config.fragments)
        self._blocked += report.blocked_seconds
        if report.committed and fragment == 0 and f"train_{config.metric}" in self._metrics:
            means = self._round_figures()
            self._append(Training(report.round, means))
            self._wandb.log(means)
            sites = self._site_data.share.islands
            if isinstance(self._peers, Bucket):
                latest = {config.metric: means[f"train_{config.metric}"]}
                self._peers.note(tokens_per_second=means["tokens_per_second"], **latest)
            logger.info(
                "round %d of %d: %d of %d islands, train %s %.4f, %s moved so far",
                *(done, config.rounds, report.islands, sites, config.metric),
                *(means[f"train_{config.metric}"], decimal(self._wandb.state_dict()["bytes"])),
            )

    def _round_figures(self) -> dict[str, float]:
        """The means over the steps since the last call, and their speed."""
        figures = {name: fmean(values) for name, values in self._metrics.items()}
        seconds = time.monotonic() - self._since
        self._earlier_tokens += self._tokens
        figures |= {
            "tokens": self._earlier_tokens,
            "tokens_per_second": self._tokens / seconds,
            "round_seconds": seconds,
            "sync_share": self._blocked / seconds,
        }
        self._metrics.clear()
        self._since, self._tokens, self._blocked = time.monotonic(), 0, 0.0
        return figures

    def on_evaluation(self, round: int, step: int, value: float) -> None:
        metric = self._job.config.metric
        held_out = {f"held_out_{metric}": value}
        self._append(Evaluation(round, step, **held_out))
        self._uncharted = value
        with self._halt.deferring():
            self._chart_held_out()
            if pooled := self._job.pooled_curve.get(step):
                self._wandb.log({f"{metric}_above_pooled": 100 * (value - pooled) / abs(pooled)})
        whose = " on this site's own data" if self._site_data.other_held_out else ""
        logger.info("step %d: held-out %s %.4f%s", step, metric, value, whose)

    def on_publication(self, published: Published) -> None:
        """Record a publication, unless one for its round is already recorded."""
        if published.round not in self._published:
            self._published[published.round] = published
            self._append(published)
            with self._halt.deferring():
                self._wandb.log(patch_totals(self._published.values()))

    def _chart_held_out(self) -> None:
        """Chart the pending held-out result.

        wandb averages the runs of a group, so a result on a site's own data gets its own chart.
        """
        if self._uncharted is not None and self._site_data.settled:
            whose = f"_at_{self._job.name}" if self._site_data.other_held_out else ""
            self._wandb.log({f"held_out_{self._job.config.metric}{whose}": self._uncharted})
            self._uncharted = None

    def _append(self, entry: Entry) -> None:
        if self._job.rank == 0:
            with self._halt.deferring():
                append_record(self._job.folder, entry)


def _merged(reports: list[RoundReport]) -> RoundReport:
    """Combine the reports of an island's ranks into one."""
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
        error_to_movement=fmean([report.error_to_movement for report in reports], sizes),
        error_to_weights=fmean([report.error_to_weights for report in reports], sizes),
        seconds={phase: max(r.seconds[phase] for r in reports) for phase in reports[0].seconds},
        blocked_seconds=max(report.blocked_seconds for report in reports),
        healed=next((report.healed for report in reports if report.healed), None),
    )


@contextmanager
def open_run_logger(
    job: Job, ranks: RankGroup, site_data: SiteData, halt: Halt, peers: object
) -> Iterator[RunLogger]:
    """Yield a logger with a new wandb run, as offline wandb cannot append to an earlier one."""
    config = job.config
    mode = config.wandb.mode if job.rank == 0 else "disabled"
    if not job.reports_to_sweep:
        for name in _SWEEP_VARIABLES:
            os.environ.pop(name, None)
    seed = f"/seed-{config.seed}" if config.seeds else ""
    run = start_run(
        project=config.wandb.project,
        entity=config.wandb.entity,
        group=config.wandb.group or config.name,
        tags=config.wandb.tags or None,
        job_type=config.arm,
        name=f"{config.arm}{seed}/{job.name}",
        config=config.resolved() | {"island": job.name},
        dir=job.folder,
        mode=None if mode == "auto" else mode,
        settings=wandb.Settings(console="off", disable_git=True, finish_timeout=_UPLOAD_SECONDS),
    )
    try:
        with run:
            yield RunLogger(job, ranks, site_data, halt, run, peers)
    finally:
        # A child process skips the exit hook that would end wandb's helper process.
        wandb.teardown()
