"""Sums up each arm's records, as summary.json keeps them, and judges it against its reference."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

import mpmath  # type: ignore[import-untyped]
import msgspec

from diloco_recipes.corpus import ENOUGH_PROMPTS, ENOUGH_TOKENS
from diloco_recipes.logger import Records, patch_totals, read_records
from diloco_recipes.schema import Config
from diloco_sparse import RoundReport
from diloco_sparse.integrations import byte_totals

_MARGIN = 0.01
"""By which share of the reference's result an arm may be worse, and still hold that result."""


class Point(msgspec.Struct, omit_defaults=True):
    """One held-out evaluation, with the bytes that had been moved by then."""

    step: int
    bytes_moved: float
    held_out_loss: float | None = None
    held_out_reward: float | None = None

    @property
    def held_out(self) -> float:
        return self.held_out_loss or self.held_out_reward or 0.0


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
    curve: list[Point]
    bytes_moved: float
    dense_bytes: float  # What a dense ring all-reduce would have sent plus received.
    sync_seconds: float  # The median time for which a round's fragments held training up.
    digests: dict[str, str]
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


def summarise(config: Config, folder: Path) -> Arm:
    """An arm as far as its islands' records go."""
    records = [read_records(folder / "islands" / name) for name in config.local_islands]
    islands = [_without_repeats(each.reports) for each in records]

    def total(kind: str, last: float = math.inf) -> float:
        return fmean(byte_totals([r for r in each if r.round <= last])[kind] for each in islands)

    evaluations = {evaluation.step: evaluation for evaluation in records[0].evaluations}
    blocked = [r.blocked_seconds for reports in islands for r in reports if r.contributors]
    return Arm(
        compressor=config.arm,
        compute=config.compute,
        curve=[
            Point(step, total("bytes", each.round), each.held_out_loss, each.held_out_reward)
            for step, each in sorted(evaluations.items())
        ],
        bytes_moved=total("bytes"),
        dense_bytes=total("dense_bytes"),
        sync_seconds=median(blocked or [0.0]) * config.fragments,
        digests={},
        seed=config.seed,
        rl=_summarise_rl(config, records) if config.rl.reward else None,
    )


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
    return Rl(
        [(step, fmean(m["train_reward"] for m in rounds[step])) for step in sorted(rounds)],
        max((m["staleness"] for metrics in rounds.values() for m in metrics), default=0),
        **patch_totals(published.values()),
    )


def by_compressor(arms: Iterable[Arm], config: Config, prefix: str = "") -> list[Group]:
    """A seed that is still training is left out, as it would blur the mean of the others."""
    seeds, groups = defaultdict[str, list[Arm]](list), []
    for arm in arms:
        seeds[arm.compressor].append(arm)
    for name, each in seeds.items():
        last = max(arm.curve[-1].step for arm in each)
        furthest = [arm for arm in each if arm.curve[-1].step == last]
        groups.append(Group(prefix + name, name, config, furthest))
    return groups


def gap(group: Group, reference: Group) -> Gap | None:
    """None if no seed has both arms at one step, from one start."""
    pairs = [
        (arm, base)
        for arm in group.arms
        for base in reference.arms
        if (arm.seed, arm.curve[-1].step) == (base.seed, base.curve[-1].step)
        and math.isclose(arm.curve[0].held_out, base.curve[0].held_out, rel_tol=1e-3)
    ]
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
    sentences = [
        f"{name} {'misses' if behind else 'holds'} {theirs} {over}: it ends {abs(excess):.2%} "
        f"{'above' if excess > 0 else 'below'}, on {sparse.saving} fewer bytes than dense DiLoCo"
    ]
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
    return (
        f"Only {size:,} {items} are held out, and a {_MARGIN:.0%} verdict needs {enough:,}: "
        "add data, or raise data.held_out_sequences"
    )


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
