"""Keeps an update within a number of bytes, by the choice of each tensor's step.

Doubling a step is quiet: what was held back fits the wider step too. Halving one sets off a burst.
So steps are doubled as soon as the bytes would not fit, but halved only while the update is under
half its limit, where the doubled traffic fits for good. Between the two nothing changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from diloco_sparse.optimizer.weight import Piece, Weight
from diloco_sparse.wire.payload import MAX_EXPONENT, Block

_AIM = 0.9
"""The share of the limit that a change aims at."""
_TRIAL = 64
"""For each spare byte, this many weights are tried with a finer step."""
_FRAMING = 768
"""A bound on the bytes of a round's greeting and envelopes to one peer, less the island's name."""
MAX_FRAMING = _FRAMING + 3 * 4 * 128

Exponents = Mapping[Weight, int]


@dataclass(frozen=True)
class Budget:
    """What an island may send in a round of one fragment, to all its peers together."""

    total: int
    least: int
    """An update cannot be made smaller than this."""

    def per_peer(self, name: str, peers: int, spent: int = 0) -> int:
        """How long a payload may be, if it goes to every peer and `spent` bytes go elsewhere."""
        framing = _FRAMING + 3 * len(name.encode())
        # A thousandth is for the framing of each window.
        return max((self.total * 999 // 1000 - spent) // max(peers, 1) - framing, self.least)


class Draft:
    """An update whose steps can still change."""

    def __init__(
        self,
        exponents: Exponents,
        select: Callable[[Exponents], dict[Piece, Block]],
        measure: Callable[[Mapping[Piece, Block]], int],
    ) -> None:
        self._select, self._measure = select, measure
        self.exponents, self.blocks = dict(exponents), select(exponents)

    def refine(self, wanted: Exponents, limit: int, turn: int) -> None:
        """Halve the steps that are larger than wanted, as far as the burst fits."""
        coarse = [weight for weight in wanted if self.exponents[weight] > wanted[weight]]
        if not coarse or 2 * (size := self._measure(self.blocks)) > limit:
            return
        trial, tried = {}, 0
        for weight in coarse[turn % len(coarse) :] + coarse[: turn % len(coarse)]:
            if tried <= _TRIAL * (limit - size):
                trial[weight], tried = self.exponents[weight] - 1, tried + weight.anchor.numel()
        finer = self._select(trial)
        extra = {
            weight: _entries(weight, finer) - _entries(weight, self.blocks) for weight in trial
        }
        spare = _AIM * limit - size  # An entry of a burst takes less than a byte.
        for weight in sorted(trial, key=extra.__getitem__):
            if (spare := spare - extra[weight]) >= 0:
                self.exponents[weight] = trial[weight]
                self.blocks |= {piece: finer[piece] for piece in weight.pieces}

    def coarsen(self, wanted: Exponents, limit: int) -> None:
        """Double steps until the update fits: the least doubled first, and of those the busiest."""
        while (size := self._measure(self.blocks)) > limit:
            entries = {
                weight: count
                for weight, exponent in self.exponents.items()
                if exponent < MAX_EXPONENT and (count := _entries(weight, self.blocks))
            }
            if not entries:
                return
            excess, doubled = sum(entries.values()) * (1 - _AIM * limit / size), {}
            for weight in sorted(
                entries,
                key=lambda w: (self.exponents[w] - wanted[w], -entries[w] / w.anchor.numel()),
            ):
                if excess > 0:
                    doubled[weight] = self.exponents[weight] + 1
                    excess -= entries[weight] / 2
            self.exponents |= doubled
            self.blocks |= self._select(doubled)


def _entries(weight: Weight, blocks: Mapping[Piece, Block]) -> int:
    return sum(len(blocks[piece].keys) for piece in weight.pieces if piece in blocks)
