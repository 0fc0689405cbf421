"""Records an island's rounds and losses: in metrics.jsonl, in wandb and in the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

import wandb
from rich.filesize import decimal

from diloco_sparse import RoundReport
from diloco_sparse.integrations.wandb import WandbCallback, start_run
from diloco_sparse.training.history import (
    Evaluation,
    append_history,
    bytes_moved,
    dense_bytes,
    read_history,
)
from diloco_sparse.training.job import Job

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, job: Job, run: wandb.Run) -> None:
        self._job = job
        self._wandb = WandbCallback(
            run, steps_per_round=job.steps_per_round // job.config.fragments
        )
        self._train_losses: list[float] = []

    def continue_from(self, round: int) -> None:
        """Takes up the byte totals where the last process left them, checkpoint or not."""
        reports = read_history(self._job.folder).reports
        moved = sum(bytes_moved(report, self._job.config.compressor) for report in reports)
        dense, failed = sum(map(dense_bytes, reports)), sum(not r.committed for r in reports)
        totals = {"round": round, "bytes": moved, "dense_bytes": dense, "failed_attempts": failed}
        self._wandb.load_state_dict(totals)

    def on_step(self, loss: float) -> None:
        self._train_losses.append(loss)
        self._wandb.flush()

    def on_round(self, report: RoundReport) -> None:
        append_history(self._job.folder, report)
        config = self._job.config
        moved = bytes_moved(report, config.compressor)
        self._wandb(
            replace(report, bytes_sent=moved, bytes_received=0, dense_bytes=dense_bytes(report))
        )
        done, fragment = divmod(report.round, config.fragments)
        if report.committed and fragment == 0 and self._train_losses:
            loss = sum(self._train_losses) / len(self._train_losses)
            self._train_losses.clear()
            self._wandb.log({"train_loss": loss})
            total = decimal(self._wandb.state_dict()["bytes"])
            logger.info(
                "round %d of %d: %d of %d islands, train loss %.4f, %s moved so far",
                *(done, config.rounds, report.islands, len(config.island_names), loss, total),
            )

    def on_evaluation(self, evaluation: Evaluation) -> None:
        append_history(self._job.folder, evaluation)
        self._wandb.log({"held_out_loss": evaluation.held_out_loss})
        logger.info("step %d: held-out loss %.4f", evaluation.step, evaluation.held_out_loss)


@contextmanager
def open_journal(job: Job) -> Iterator[Journal]:
    """Each process gets a wandb run of its own: offline, wandb cannot append to an earlier one."""
    config = job.config
    run = start_run(
        project=config.wandb.project,
        group=config.name,
        job_type=config.compressor,
        name=f"{config.compressor}/{job.name}",
        config=asdict(config) | {"island": job.name},
        dir=job.folder,
        mode=None if config.wandb.mode == "auto" else config.wandb.mode,
        settings=wandb.Settings(console="off", disable_git=True),
    )
    try:
        with run:
            yield Journal(job, run)
    finally:
        # A child process skips the exit hook that would end wandb's helper process.
        wandb.teardown()
