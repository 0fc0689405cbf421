"""Compares each arm with its reference, seed by seed, and says in words how it did."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import mpmath  # type: ignore[import-untyped]

from diloco_recipes.corpus import ENOUGH_PROMPTS, ENOUGH_TOKENS
from diloco_recipes.schema import Config
from diloco_recipes.summary import Arm

_MARGIN = 0.01
"""By which share of the reference's result an arm may be worse, and still hold that result."""


@dataclass(frozen=True)
class Group:
    """The arms that differ only in their seeds."""

    label: str
    arms: Mapping[int, Arm]

    @property
    def first(self) -> Arm:
        return self.arms[min(self.arms)]

    @property
    def ends(self) -> list[float]:
        return [arm.curve[-1].held_out for arm in self.arms.values()]

    def mean(self, field: str) -> float:
        return fmean(getattr(arm, field) for arm in self.arms.values())

    @property
    def saving(self) -> str:
        """How many times fewer bytes than dense, as it is shown."""
        if not (moved := self.mean("bytes_moved")):
            return "-"
        ratio = self.mean("dense_bytes") / moved
        return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.1f}x"


class Gap(NamedTuple):
    """How an arm ends beside its reference, over the seeds that both have."""

    seeds: int
    excess: float
    """By which share of the reference's its held-out figure is higher."""
    margin: float | None
    """Half the width of the 95% confidence interval of `excess`, by a paired t-test."""
    kept: float | None
    """The share of the reference's gain that it kept, if that gained."""

    @property
    def is_significant(self) -> bool:
        return self.margin is not None and abs(self.excess) > self.margin


def by_compressor(arms: Iterable[Arm], prefix: str = "") -> list[Group]:
    groups: dict[str, dict[int, Arm]] = {}
    for arm in arms:
        groups.setdefault(arm.compressor, {})[arm.seed] = arm
    return [Group(prefix + name, _furthest(seeds)) for name, seeds in groups.items()]


def _furthest(arms: dict[int, Arm]) -> dict[int, Arm]:
    """A seed that is still training would blur the mean of those that have come further."""
    last = max(arm.curve[-1].step for arm in arms.values())
    return {seed: arm for seed, arm in arms.items() if arm.curve[-1].step == last}


def gap(group: Group, reference: Group) -> Gap | None:
    """None if no seed has both arms at one step, from one start."""
    pairs = [
        (arm, base)
        for seed, arm in group.arms.items()
        if (base := reference.arms.get(seed))
        and arm.curve[-1].step == base.curve[-1].step
        and math.isclose(arm.curve[0].held_out, base.curve[0].held_out, rel_tol=1e-3)
    ]
    if not pairs:
        return None
    scale = abs(fmean(base.curve[-1].held_out for _, base in pairs)) or 1.0
    excesses = [(arm.curve[-1].held_out - base.curve[-1].held_out) / scale for arm, base in pairs]
    margin = None
    if (count := len(pairs)) > 1 and all(map(math.isfinite, excesses)):
        margin = _student(count - 1) * stdev(excesses) / math.sqrt(count)
    gain, theirs = (fmean(arm.gain for arm in arms) for arms in zip(*pairs, strict=True))
    return Gap(count, fmean(excesses), margin, gain / theirs if theirs > 0 else None)


def _student(freedom: int) -> float:
    """Student's t for a two-sided 95% interval."""

    def tails(t: float) -> float:
        return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), True))

    return float(mpmath.findroot(lambda t: tails(t) - 0.05, (1.9, 13), "bisect", verify=False))


def verdict(reference: Group, sparse: Group, config: Config) -> str:
    """A few sentences for the end of `compare` and `report`."""
    name, theirs = sparse.label, f"{reference.first.compressor}'s {config.metric}"
    if (found := gap(sparse, reference)) is None:
        return f"{name} and {reference.label} differ in their start or steps, and are not compared"
    gain = fmean(arm.gain for arm in reference.arms.values())
    # Otherwise the untrained model would hold the result too.
    if not gain > _MARGIN * abs(fmean(reference.ends)):
        return (
            f"{theirs} did not improve by {_MARGIN:.0%}, so this says nothing of {name}. "
            "Check inner.lr, or raise rounds"
        )
    if not math.isfinite(found.excess):
        return f"{name} has diverged: its {config.metric} is not finite. Check inner.lr"
    behind = (-found.excess if sparse.first.rl else found.excess) > _MARGIN
    over = "with this seed" if found.seeds == 1 else f"over {found.seeds} seeds"
    sentences = [
        f"{name} {'misses' if behind else 'holds'} {theirs} {over}: it ends "
        f"{abs(found.excess):.2%} {'above' if found.excess > 0 else 'below'}, "
        f"on {sparse.saving} fewer bytes than dense DiLoCo",
        _seeds_say(found),
        held_out_shortage(sparse.first.held_out_size, config),
    ]
    if behind:
        seeds = "more seeds, or " * (found.margin is not None and not found.is_significant)
        sentences.append(f"Try {seeds}{_remedy(config, sparse.first)}")
    return ". ".join(filter(None, sentences))


def held_out_shortage(size: int | None, config: Config) -> str | None:
    """A sentence, if this many held-out tokens or prompts are too few for a verdict."""
    enough, items = (ENOUGH_PROMPTS, "prompts") if config.rl.reward else (ENOUGH_TOKENS, "tokens")
    if size is None or size >= enough:
        return None
    return (
        f"Only {size:,} {items} are held out, and a {_MARGIN:.0%} verdict needs {enough:,}: "
        "add data, or raise data.held_out_sequences"
    )


def _seeds_say(found: Gap) -> str | None:
    if found.margin is None:
        return None
    tell = "tell" if found.is_significant else "do not tell"
    return f"The seeds {tell} them apart: {found.excess:+z.2%} ± {found.margin:.2%} (95% interval)"


def _remedy(config: Config, arm: Arm) -> str:
    visible = config.visible
    if config.outer_settings() is not None:
        return "a new run without the outer settings"
    if arm.compressor != "visible":
        return "compressor=visible"
    sent = arm.bytes_moved / 2 / (config.rounds * config.fragments)
    # Rate control keeps updates near their limit, so a budget that is far off is not the cause.
    if visible.max_bytes is not None and sent > visible.max_bytes / 4:
        return f"visible.max_bytes={2 * visible.max_bytes:.0f}"
    return f"visible.step_scale={visible.step_scale / 2:g}"
