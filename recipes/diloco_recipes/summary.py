"""Summarises the islands' records as one result for each arm, which is kept in summary.json."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

import msgspec

from diloco_recipes.job import Job
from diloco_recipes.metrics import Records, patch_totals, read_records
from diloco_recipes.runs import write_whole
from diloco_recipes.schema import Config
from diloco_recipes.sites import differing_held_out, read_sites, share_among
from diloco_sparse import RoundReport
from diloco_sparse.integrations import byte_totals

VERSION = 1


class Point(msgspec.Struct, frozen=True, omit_defaults=True):
    """One held-out evaluation, with the bytes that had been moved by then."""

    step: int
    bytes_moved: float
    held_out_loss: float | None = None
    held_out_reward: float | None = None

    @property
    def held_out(self) -> float:
        return self.held_out_loss or self.held_out_reward or 0.0


class Rl(msgspec.Struct, frozen=True, kw_only=True):
    train_reward: list[tuple[int, float]]
    """The step at which each round ended, and the mean reward of its samples."""
    staleness: float
    """The largest number of rounds by which any samples lagged."""
    patch_bytes: int
    patch_dense_bytes: int
    snapshot_bytes: int


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """What one of several sites trained on and measured, in sequences or prompts."""

    items: int
    """How many it has. A stream has 0."""
    share: int
    """How many of the items this site trains on."""
    held_out_checksum: str
    other_held_out: list[str]
    """The sites whose held-out data differs from this site's."""


class Arm(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of training with one compressor, or of pooled training, which stands in its place.

    Bytes are those sent plus those received, as a mean over this machine's islands.
    """

    compressor: str
    compute: str
    curve: list[Point]
    bytes_moved: float
    dense_bytes: float
    """What a dense ring all-reduce would have moved in the same rounds."""
    sync_seconds: float
    """The median time for which a round, with all its fragments, held training up."""
    digests: dict[str, str]
    """The digest of each island's final weights."""
    seed: int = 0
    held_out_size: int | None = None
    """How many tokens, or in RL prompts, the held-out results are a mean over."""
    rl: Rl | None = None
    site: Site | None = None

    @property
    def held_out_label(self) -> str:
        return "this site's held-out" if self.site and self.site.other_held_out else "held-out"

    @property
    def gain(self) -> float:
        """How far the loss fell, or the reward rose."""
        rise = self.curve[-1].held_out - self.curve[0].held_out
        return -rise if self.curve[0].held_out_reward is None else rise


def summarise(config: Config, folder: Path) -> Arm:
    """An arm as far as its islands' records go. `finished` adds what only its end can tell."""
    island_records = [read_records(folder / "islands" / name) for name in config.local_islands]
    islands = [_without_repeats(records.reports) for records in island_records]

    def moved_by(last_round: float) -> float:
        so_far = ([r for r in reports if r.round <= last_round] for reports in islands)
        return fmean(byte_totals(reports)["bytes"] for reports in so_far)

    evaluations = {evaluation.step: evaluation for evaluation in island_records[0].evaluations}
    blocked = [r.blocked_seconds for reports in islands for r in reports if r.contributors]
    return Arm(
        compressor=config.arm,
        compute=config.compute,
        curve=[
            Point(s, moved_by(e.round), e.held_out_loss, e.held_out_reward)
            for s, e in sorted(evaluations.items())
        ],
        bytes_moved=moved_by(float("inf")),
        dense_bytes=fmean(byte_totals(reports)["dense_bytes"] for reports in islands),
        sync_seconds=median(blocked or [0.0]) * config.fragments,
        digests={},
        seed=config.seed,
        rl=_rl(config, island_records) if config.rl.reward else None,
    )


def finished(jobs: Sequence[Job], digests: Sequence[str], compute: str) -> Arm:
    """The arm that these islands, each given by its first rank, have trained."""
    config = jobs[0].config
    return msgspec.structs.replace(
        summarise(config, jobs[0].run_folder),
        compute=compute,
        held_out_size=jobs[0].corpus.held_out_size,
        digests={job.name: digest for job, digest in zip(jobs, digests, strict=True)},
        site=_site(jobs[0]) if config.between_sites else None,
    )


def _site(job: Job) -> Site:
    own, sites, items = job.corpus.checksums(), read_sites(job.folder), job.corpus.count or 0
    return Site(
        items=items,
        share=share_among(job, own, sites).size(items),
        held_out_checksum=own.held_out,
        other_held_out=differing_held_out(own, sites),
    )


def _rl(config: Config, island_records: Sequence[Records]) -> Rl:
    period = config.steps_per_round(config.island_names.index(config.local_islands[0]))
    period //= config.fragments
    rounds = defaultdict[int, dict[int, dict[str, float]]](dict)
    for island, records in enumerate(island_records):
        for training in records.trainings:
            rounds[training.round][island] = training.metrics
    # All islands see the same store, but one may have ended before another's last upload.
    published = {p.round: p for records in island_records for p in records.publications}
    return Rl(
        train_reward=[
            (round * period, fmean(metrics["train_reward"] for metrics in islands.values()))
            for round, islands in sorted(rounds.items())
        ],
        staleness=max((f["staleness"] for r in rounds.values() for f in r.values()), default=0),
        **patch_totals(published.values()),
    )


def _without_repeats(reports: list[RoundReport]) -> list[RoundReport]:
    """Drop the earlier reports of rounds that were rerun after a crash."""
    last = {report.round: report for report in reports if report.committed and report.contributors}
    return [r for r in reports if not (r.committed and r.contributors) or last[r.round] is r]


def write_summary(folder: Path, arms: Sequence[Arm]) -> None:
    summary = {"version": VERSION, "arms": msgspec.to_builtins(arms)}
    write_whole(folder / "summary.json", json.dumps(summary, indent=2))


def read_summary(folder: Path) -> list[Arm]:
    return msgspec.convert(json.loads((folder / "summary.json").read_bytes())["arms"], list[Arm])
