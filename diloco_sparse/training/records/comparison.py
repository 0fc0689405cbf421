"""Compares the arms of runs with a reference, seed by seed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import mpmath  # type: ignore[import-untyped]

from diloco_sparse.training.records.summary import Arm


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
