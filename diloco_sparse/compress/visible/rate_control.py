"""Keeps an update within a number of bytes, by the choice of each chunk's step size.

Doubling a step is quiet: what was held back fits the wider step too. Halving one sets off a burst.
So steps are doubled as soon as the bytes would not fit, but halved only while the update is under
two thirds of its limit, and the burst fits. Between the two nothing changes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import starmap

from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.wire.payload import MAX_EXPONENT, Block

_AIM, _CALM = 0.9, 2 / 3
"""The share of the limit that a change aims at, and the one below which steps may be halved."""
_TRIAL = 16
"""For each spare byte, this many weights are tried with a finer step."""
_MEAN_OVER_RMS = 0.8
"""The mean magnitude of a normal variable, over its RMS."""

Exponents = dict[Chunk, int]
"""The base-2 logarithm of each chunk's step size."""


@dataclass
class RateController:
    """Changes an update's `exponents`, and its `blocks` with them, to suit a limit in bytes."""

    exponents: Exponents
    blocks: dict[Chunk, Block]
    wanted: Exponents
    """The exponents that the rule would use without a limit."""
    limit: int
    quantize: Callable[[Exponents], dict[Chunk, Block]]
    size_of: Callable[[Mapping[Chunk, Block]], int]

    def refine(self, turn: int, rates: Mapping[str, float] | None) -> None:
        """Halve the steps that are larger than wanted, as far as their bursts fit.

        Where halving causes no burst, pass each tensor's `crossing_rate`. A step is then halved
        only if it can stay so: just after a doubling, the blocks are smaller than they will be.
        """
        coarse = [chunk for chunk in self.wanted if self._doublings(chunk) > 0]
        if not coarse or (size := self.size_of(self.blocks)) > _CALM * self.limit:
            return
        # The coarsest go first. But the very first place goes round, so that a chunk that never
        # fits cannot block the others for good.
        first, *rest = coarse[turn % len(coarse) :] + coarse[: turn % len(coarse)]
        rest.sort(key=lambda chunk: -self._doublings(chunk))
        trial, tried, spare = {}, 0, _AIM * self.limit - size
        for chunk in (first, *rest):
            if tried <= _TRIAL * spare:
                trial[chunk] = self.exponents[chunk] - 1
                tried += chunk.size
        for chunk, block in self.quantize(self._lasting(trial, rates)).items():
            if (extra := _cost(chunk, block) - _cost(chunk, self.blocks[chunk])) <= spare:
                self.exponents[chunk], self.blocks[chunk] = trial[chunk], block
                spare -= extra

    def coarsen(self) -> None:
        """Double steps until the update fits: the least doubled first, and of those the densest."""
        while (size := self.size_of(self.blocks)) > self.limit:
            costs = {
                chunk: _cost(chunk, block)
                for chunk, block in self.blocks.items()
                if self.exponents[chunk] < MAX_EXPONENT and not block.is_empty
            }
            if not costs:
                return
            excess, doubled = sum(costs.values()) * (1 - _AIM * self.limit / size), {}
            for chunk in sorted(costs, key=lambda c: (self._doublings(c), -costs[c] / c.size)):
                if excess > 0:
                    doubled[chunk] = self.exponents[chunk] + 1
                    excess -= costs[chunk] / 2
            self.exponents |= doubled
            self.blocks |= self.quantize(doubled)

    def _lasting(self, trial: Exponents, rates: Mapping[str, float] | None) -> Exponents:
        """The part of a trial that keeps the update calm, if the movements go on as they are."""
        if rates is None:
            return trial

        def steady(chunk: Chunk, exponent: int) -> float:
            density = min(rates[chunk.name] / 2.0**exponent, 1)
            return _cost_of_entries(chunk, density * chunk.size)

        room = _CALM * self.limit - sum(starmap(steady, self.exponents.items()))
        lasting = {}
        for chunk, exponent in trial.items():
            if (extra := steady(chunk, exponent) - steady(chunk, exponent + 1)) <= room:
                lasting[chunk], room = exponent, room - extra
        return lasting

    def _doublings(self, chunk: Chunk) -> int:
        return self.exponents[chunk] - self.wanted[chunk]


def crossing_rate(movement: float, hysteresis: float) -> float:
    """The share of weights that a random walk sends in a round, times the step size.

    `movement` is the walk's RMS in a round. A wide hysteresis takes many rounds to come back over.
    """
    return movement / (1 / _MEAN_OVER_RMS + hysteresis / movement) if movement > 0 else 0.0


def _cost(chunk: Chunk, block: Block) -> float:
    return _cost_of_entries(chunk, len(block.keys))


def _cost_of_entries(chunk: Chunk, entries: float) -> float:
    """About how many bytes a block takes: a gap and a sign for each entry."""
    return entries * (math.log2(chunk.size / max(entries, 1)) + 2.5) / 8
