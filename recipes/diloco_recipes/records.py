"""An island's records, in metrics.jsonl, wandb and its log, and their sums for summary.json."""

import json
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import msgspec
from msgspec import structs
from rich.filesize import decimal
from wandb import Run, Settings, teardown

from diloco_recipes.errors import writing
from diloco_recipes.launch import Halt, Job
from diloco_recipes.schema import Config
from diloco_recipes.sites import SiteData
from diloco_sparse import Bucket, MismatchError, RoundReport, SparseDiLoCo
from diloco_sparse.integrations import byte_totals
from diloco_sparse.integrations.wandb import WandbCallback, start_run
from diloco_sparse.patches import Manifest
from diloco_sparse.ranks import RankGroup

_VERSION = 1
_UPLOAD_SECONDS = 120
"""How long a run that has ended waits for wandb, which in an outage would wait for ever."""

logger = logging.getLogger(__name__)


class Evaluation(msgspec.Struct, omit_defaults=True):
    step: int
    bytes_moved: float | None = None  # By then. Only summary.json has it.
    round: int | None = None  # Only metrics.jsonl has it. Each fragment's sync counts as one.
    held_out_loss: float | None = None
    held_out_reward: float | None = None

    @property
    def held_out(self) -> float:
        return self.held_out_loss or self.held_out_reward or 0.0


class Training(msgspec.Struct):
    round: int
    metrics: dict[str, float] = msgspec.field(name="figures")  # Means over the round's steps.


class Published(msgspec.Struct):
    """What a follower downloads for a round: with patches, without them, and to start there."""

    round: int
    patch_bytes: int
    patch_dense_bytes: int
    snapshot_bytes: int

    @classmethod
    def of(cls, manifest: Manifest, dense: int) -> "Published":
        """Round 0 counts only as a snapshot. A later round without a patch costs its snapshot."""
        sizes = [item.size for item in manifest.items]
        if manifest.step == 0:
            return cls(0, 0, 0, sum(sizes))
        return cls(manifest.step, min(sizes), dense, sum(sizes) - min(sizes))


class Records(msgspec.Struct):
    """The lines of metrics.jsonl, by kind. A round that was rerun after a crash appears twice."""

    reports: list[RoundReport] = msgspec.field(default=[], name="round")
    evaluations: list[Evaluation] = msgspec.field(default=[], name="evaluation")
    trainings: list[Training] = msgspec.field(default=[], name="training")
    publications: list[Published] = msgspec.field(default=[], name="publication")


class Rl(msgspec.Struct):
    train_reward: list[tuple[int, float]]  # Each round's last step, and its samples' mean reward.
    staleness: float  # The largest number of rounds by which any samples lagged.
    patch_bytes: int
    patch_dense_bytes: int
    snapshot_bytes: int


class Site(msgspec.Struct):
    """How many sequences or prompts a site has (a stream has 0), and how many it trains on."""

    items: int
    share: int
    held_out_checksum: str
    other_held_out: list[str]


class Arm(msgspec.Struct, omit_defaults=True):
    """The result of one compressor, or of pooled training. Bytes are a mean over the islands."""

    compressor: str
    compute: str
    curve: list[Evaluation]
    bytes_moved: float
    dense_bytes: float  # What a dense ring all-reduce would have sent plus received.
    sync_seconds: float  # The median time for which a round's fragments held training up.
    digests: dict[str, str] = {}
    seed: int = 0
    held_out_size: int | None = None  # In tokens, or in RL in prompts.
    rl: Rl | None = None
    site: Site | None = None

    @property
    def end(self) -> float:
        return self.curve[-1].held_out

    @property
    def gain(self) -> float:
        """How far the loss fell, or the reward rose."""
        return (self.end - self.curve[0].held_out) * (1 if self.rl else -1)


class Summary(msgspec.Struct):
    version: int = 1
    arms: list[Arm] = []


def read_records(folder: Path) -> Records:
    path, rows = folder / "metrics.jsonl", defaultdict[str, list[Any]](list)
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # A crash has cut the line short.
            if (row := json.loads(line))["version"] != _VERSION:
                raise MismatchError(f"{path} has format {row['version']}, of a later release")
            rows[row["kind"]].append(row)
    return msgspec.convert(rows, Records)


def patch_totals(publications: Collection[Published]) -> dict[str, int]:
    names = "patch_bytes", "patch_dense_bytes", "snapshot_bytes"
    return {name: sum(getattr(entry, name) for entry in publications) for name in names}


def start_wandb(job: Job, stack: ExitStack) -> Run:
    """Start a new run even after a resume, as offline wandb cannot append to an earlier one."""
    config = job.config
    # A sweep's agent sets these for one run, which is that of the last arm's first island.
    last_seed = config.seeds[-1:] in ([], [config.seed])
    if not (job.leads and last_seed and config.compressors[-1:] in ([], [config.compressor])):
        for name in ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH"):
            os.environ.pop(name, None)
    mode = config.wandb.mode if job.rank == 0 else "disabled"
    seed = f"/seed-{config.seed}" if config.seeds else ""
    options = vars(config.wandb) | {"mode": None if mode == "auto" else mode, "dir": job.folder}
    options |= {"group": config.wandb.group or config.name, "tags": config.wandb.tags or None}
    options |= {"job_type": config.arm, "name": f"{config.arm}{seed}/{job.name}"}
    settings = Settings(console="off", disable_git=True, finish_timeout=_UPLOAD_SECONDS)
    run = start_run(config=config.resolved() | {"island": job.name}, settings=settings, **options)
    stack.callback(teardown)  # A child process skips the hook that ends wandb's helper.
    return stack.enter_context(run)


class RunLogger:
    """Logs steps, rounds and evaluations. Every rank has one, but only rank 0 writes.

    A record that cannot be written ends the run, but only once the step is over.
    """

    def __init__(self, job: Job, ranks: RankGroup, sites: SiteData, halt: Halt, run: Run) -> None:
        self._job, self._ranks, self._sites, self._halt = job, ranks, sites, halt
        self._metric, self._held_out = job.config.metric, f"held_out_{job.config.metric}"
        self._wandb = WandbCallback(run, steps_per_round=job.period)
        self._metrics = defaultdict[str, list[float]](list)
        self._since, self._tokens, self._blocked = time.monotonic(), 0, 0.0
        """When the last round ended, and the tokens and the seconds of sync since then."""

    def begin(self, diloco: SparseDiLoCo, peers: object) -> None:
        """Go on from the totals in metrics.jsonl, which may reach beyond the checkpoint."""
        records, self._since, self._peers = read_records(self._job.folder), time.monotonic(), peers
        earlier = (t.metrics for t in reversed(records.trainings) if t.round <= diloco.round)
        self._all_tokens = next(earlier, {}).get("tokens", 0)
        self._published = {entry.round: entry for entry in records.publications}
        self._wandb.record_settings({**diloco.settings, "compressor": self._job.config.arm})
        self._wandb.load_state_dict({"round": diloco.round, **byte_totals(records.reports)})
        first = records.evaluations[:1] if diloco.round == 0 and not self._sites.settled else []
        self._uncharted = [entry.held_out for entry in first]

    def on_step(self, metrics: dict[str, float], tokens: int) -> None:
        self._tokens += tokens
        for name, value in metrics.items():
            self._metrics[name].append(value)
        with self._halt.deferring():
            self._wandb.flush()

    def on_round(self, report: RoundReport) -> None:
        report = _merged(self._ranks.all_gather(report, RoundReport))
        self._blocked += report.blocked_seconds
        with self._halt.deferring():
            self._sites.hear(report)
        with self._halt.deferring():
            self._append("round", report)
            self._chart_held_out()
            self._wandb(report)
            ends_round = report.committed and report.round % self._job.config.fragments == 0
            if ends_round and f"train_{self._metric}" in self._metrics:
                self._record_training(report)

    def on_evaluation(self, round: int, value: float) -> None:
        step = min(round, self._job.config.last_round) * self._job.period
        self._uncharted = [value]
        if isinstance(self._peers, Bucket):
            self._peers.note(held_out=value)
        with self._halt.deferring():
            self._append("evaluation", Evaluation(step, round=round, **{self._held_out: value}))
            self._chart_held_out()
            if pooled := self._job.pooled_curve.get(step):
                excess = 100 * (value - pooled) / abs(pooled)
                self._wandb.log({f"{self._metric}_above_pooled": excess})
        whose = " on this site's own data" if self._sites.other_held_out else ""
        logger.info("step %d: held-out %s %.4f%s", step, self._metric, value, whose)

    def on_publication(self, published: Published) -> None:
        """Record a publication, unless one for its round is already recorded."""
        if published.round not in self._published:
            self._published[published.round] = published
            with self._halt.deferring():
                self._append("publication", published)
                self._wandb.log(patch_totals(self._published.values()))

    def _record_training(self, report: RoundReport) -> None:
        """Record the means over the round's steps, and their speed."""
        config, seconds = self._job.config, time.monotonic() - self._since
        self._all_tokens, speed = self._all_tokens + self._tokens, self._tokens / seconds
        figures = {name: fmean(values) for name, values in self._metrics.items()}
        figures.update(tokens=self._all_tokens, tokens_per_second=speed)
        figures.update(round_seconds=seconds, sync_share=self._blocked / seconds)
        self._metrics.clear()
        self._since, self._tokens, self._blocked = time.monotonic(), 0, 0.0
        self._append("training", Training(report.round, figures))
        self._wandb.log(figures)
        result, moved = figures[f"train_{self._metric}"], self._wandb.state_dict()["bytes"]
        if isinstance(self._peers, Bucket):  # These are for `diloco-sparse status`.
            self._peers.note(**{self._metric: result}, tokens_per_second=speed)
        round = f"round {report.round // config.fragments} of {config.rounds}"
        who = f"{report.islands} of {self._sites.share.islands} islands"
        outcome = f"train {self._metric} {result:.4f}, {decimal(moved)} moved so far"
        logger.info("%s: %s, %s", round, who, outcome)

    def _chart_held_out(self) -> None:
        """wandb averages a group's runs, so a result on a site's own data gets its own chart.

        A result waits here until it is known whether the sites share their data.
        """
        if self._uncharted and self._sites.settled:
            whose = f"_at_{self._job.name}" if self._sites.other_held_out else ""
            self._wandb.log({self._held_out + whose: self._uncharted.pop()})

    def _append(self, kind: str, entry: object) -> None:
        if self._job.rank > 0:
            return
        path = self._job.folder / "metrics.jsonl"
        line = json.dumps({"version": _VERSION, "kind": kind, **msgspec.to_builtins(entry)})
        with writing(path), path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")  # A crash may have cut the last line short.
            file.write(b"\n" * torn + f"{line}\n".encode())


def _merged(reports: list[RoundReport]) -> RoundReport:
    """Combine the reports of an island's ranks into one."""
    sizes, merged = [report.dense_bytes or 1 for report in reports], dict[str, Any]()
    for name in ("payload_bytes", "bytes_sent", "bytes_received", "dense_bytes"):
        merged[name] = sum(getattr(report, name) for report in reports)
    for name in ("density", "error_to_movement", "error_to_weights"):
        merged[name] = fmean([getattr(report, name) for report in reports], sizes)
    merged["residual_norm"] = math.hypot(*(report.residual_norm for report in reports))
    merged["seconds"] = {key: max(r.seconds[key] for r in reports) for key in reports[0].seconds}
    merged["blocked_seconds"] = max(report.blocked_seconds for report in reports)
    merged["healed"] = next((report.healed for report in reports if report.healed), None)
    return replace(reports[0], **merged)


def summarise(config: Config, folder: Path) -> Arm:
    """An arm as far as its islands' records go."""
    records = [read_records(folder / "islands" / name) for name in config.local_islands]
    islands = [_without_repeats(each.reports) for each in records]

    def total(kind: str, last: int | None = None) -> float:
        reports = ([r for r in each if last is None or r.round <= last] for each in islands)
        return fmean(byte_totals(each)[kind] for each in reports)

    evaluations = {evaluation.step: evaluation for evaluation in records[0].evaluations}
    curve = [evaluations[step] for step in sorted(evaluations)]
    curve = [structs.replace(e, bytes_moved=total("bytes", e.round), round=None) for e in curve]
    blocked = [r.blocked_seconds for reports in islands for r in reports if r.contributors]
    costs = total("bytes"), total("dense_bytes"), median(blocked or [0.0]) * config.fragments
    rl = _summarise_rl(config, records) if config.rl.reward else None
    return Arm(config.arm, config.compute, curve, *costs, seed=config.seed, rl=rl)


def _without_repeats(reports: list[RoundReport]) -> list[RoundReport]:
    """Drop the earlier reports of rounds that were rerun after a crash."""
    last = {report.round: report for report in reports if report.committed and report.contributors}
    return [r for r in reports if not (r.committed and r.contributors) or last[r.round] is r]


def _summarise_rl(config: Config, records: list[Records]) -> Rl:
    steps = config.steps_per_round(config.island_names.index(config.local_islands[0]))
    rounds = defaultdict[int, list[dict[str, float]]](list)
    for island in records:
        for round, metrics in {each.round: each.metrics for each in island.trainings}.items():
            rounds[round * steps // config.fragments].append(metrics)
    # All islands see the same store, but one may have ended before another's last upload.
    published = {each.round: each for island in records for each in island.publications}
    rewards = [(step, fmean(m["train_reward"] for m in rounds[step])) for step in sorted(rounds)]
    staleness = max((m["staleness"] for metrics in rounds.values() for m in metrics), default=0)
    return Rl(rewards, staleness, **patch_totals(published.values()))
