"""Boils the islands' histories down to one result for each arm, kept in summary.json."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

import msgspec

from diloco_sparse import RoundReport
from diloco_sparse.training.folder import write_whole
from diloco_sparse.training.history import bytes_moved, dense_bytes, read_history
from diloco_sparse.training.job import Job

VERSION = 1


@dataclass(frozen=True)
class Point:
    step: int
    bytes_moved: float
    held_out_loss: float


@dataclass(frozen=True, kw_only=True)
class Arm:
    """Bytes are those sent plus those received, as a mean over this machine's islands."""

    compressor: str
    compute: str
    curve: list[Point]
    bytes_moved: float
    dense_bytes: float
    """What a dense ring all-reduce would have moved in the same rounds."""
    sync_seconds: float
    """The median time for which a round, with all its fragments, held training up."""
    digests: dict[str, str]
    """Of each island's final weights."""

    @property
    def fall(self) -> float:
        return self.curve[0].held_out_loss - self.curve[-1].held_out_loss

    @property
    def saving(self) -> str:
        """How many times fewer bytes than dense, as it is shown."""
        if not self.bytes_moved:
            return "-"
        ratio = self.dense_bytes / self.bytes_moved
        return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.1f}x"


def summarise(jobs: Sequence[Job], digests: Sequence[str], compute: str) -> Arm:
    config = jobs[0].config
    histories = [read_history(job.folder) for job in jobs]
    islands = [_without_repeats(history.reports) for history in histories]

    def moved_by(last_round: float) -> float:
        return fmean(
            sum(bytes_moved(r, config.compressor) for r in reports if r.round <= last_round)
            for reports in islands
        )

    evaluations = {evaluation.step: evaluation for evaluation in histories[0].evaluations}
    blocked = [r.blocked_seconds for reports in islands for r in reports if r.contributors]
    return Arm(
        compressor=config.compressor,
        compute=compute,
        curve=[
            Point(s, moved_by(e.round), e.held_out_loss) for s, e in sorted(evaluations.items())
        ],
        bytes_moved=moved_by(float("inf")),
        dense_bytes=fmean(sum(map(dense_bytes, reports)) for reports in islands),
        sync_seconds=median(blocked or [0.0]) * config.fragments,
        digests={job.name: digest for job, digest in zip(jobs, digests, strict=True)},
    )


def _without_repeats(reports: list[RoundReport]) -> list[RoundReport]:
    """A round that a crash made the island run again counts once, as in an unbroken run."""
    last = {report.round: report for report in reports if report.committed and report.contributors}
    return [r for r in reports if not (r.committed and r.contributors) or last[r.round] is r]


def write_summary(folder: Path, arms: Sequence[Arm]) -> None:
    summary = {"version": VERSION, "arms": [asdict(arm) for arm in arms]}
    write_whole(folder / "summary.json", json.dumps(summary, indent=2))


def read_summary(folder: Path) -> list[Arm]:
    return msgspec.convert(json.loads((folder / "summary.json").read_bytes())["arms"], list[Arm])
