"""Keeps an update within a number of bytes, by the choice of each piece's step.

Doubling a step is quiet: what was held back fits the wider step too. Halving one sets off a burst.
So steps are doubled as soon as the bytes would not fit, but halved only while the update is under
two thirds of its limit, and the burst fits. Between the two nothing changes.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from diloco_sparse.errors import MismatchError
from diloco_sparse.optimizer.weight import Piece
from diloco_sparse.wire.payload import MAX_EXPONENT, Block

_AIM, _CALM = 0.9, 2 / 3
"""The share of the limit that a change aims at, and the one below which steps may be halved."""
_TRIAL = 16
"""For each spare byte, this many weights are tried with a finer step."""

Exponents = Mapping[Piece, int]


def framing(name: str) -> int:
    """A bound on the bytes of an island's greeting and envelopes to one peer."""
    return 768 + 3 * len(name.encode())


@dataclass(frozen=True)
class Budget:
    """What a rank may send in a round of one fragment, to all its peers together."""

    total: int
    least: int
    """An update cannot be made smaller than this."""

    def per_peer(self, name: str, peers: int, spent: int = 0) -> int:
        """How long a payload may be, if it goes to every peer and `spent` bytes go elsewhere."""
        # A thousandth is for the framing of each window.
        room = (self.total * 999 // 1000 - spent) // max(peers, 1)
        return max(room - framing(name), self.least)

    def require(self, names: Iterable[str], peers: int, relayed: bool) -> None:
        each = self.least + max(map(framing, names), default=0)
        if (needed := each * peers * (3 if relayed else 1) * 1000 // 999) > self.total:
            raise MismatchError(
                f"max_bytes is too small for {peers + 1} islands: this rank's part of it is "
                f"{self.total}, and must be at least {needed}"
            )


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
        """Halve steps that are larger than wanted, as far as their bursts fit."""
        coarse = [piece for piece in wanted if self.exponents[piece] > wanted[piece]]
        if not coarse or (size := self._measure(self.blocks)) > _CALM * limit:
            return
        # The coarsest first, but in turns, lest one that never fits stand in the others' way.
        coarse = coarse[turn % len(coarse) :] + coarse[: turn % len(coarse)]
        coarse[1:] = sorted(coarse[1:], key=lambda piece: wanted[piece] - self.exponents[piece])
        trial, tried, spare = {}, 0, _AIM * limit - size
        for piece in coarse:
            if tried <= _TRIAL * spare:
                trial[piece], tried = self.exponents[piece] - 1, tried + piece.size
        for piece, block in self._select(trial).items():
            if (extra := _cost(piece, block) - _cost(piece, self.blocks[piece])) <= spare:
                self.exponents[piece], self.blocks[piece] = trial[piece], block
                spare -= extra

    def coarsen(self, wanted: Exponents, limit: int) -> None:
        """Double steps until the update fits: the least doubled first, and of those the busiest."""
        while (size := self._measure(self.blocks)) > limit:
            costs = {
                piece: _cost(piece, block)
                for piece, block in self.blocks.items()
                if self.exponents[piece] < MAX_EXPONENT and not block.is_empty
            }
            if not costs:
                return
            excess, doubled = sum(costs.values()) * (1 - _AIM * limit / size), {}
            for p in sorted(
                costs, key=lambda p: (self.exponents[p] - wanted[p], -costs[p] / p.size)
            ):
                if excess > 0:
                    doubled[p], excess = self.exponents[p] + 1, excess - costs[p] / 2
            self.exponents |= doubled
            self.blocks |= self._select(doubled)


def _cost(piece: Piece, block: Block) -> float:
    """About how many bytes a block takes: a gap and a sign for each entry."""
    entries = len(block.keys)
    return entries * (math.log2(piece.size / max(entries, 1)) + 2.5) / 8
