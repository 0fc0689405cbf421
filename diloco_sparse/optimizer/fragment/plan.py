"""Who sends what to whom in a round, and in how many bytes. Every island works out the same.

A few islands send their updates to each other. With many, the round is **relayed**, and each chunk
has an **owner**. The others hand it their entries for that chunk, it adds them to its own surplus,
and its update carries them on. So their sum crosses each link once, and what the owner rounds off
stays in its residual.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from diloco_sparse.errors import MismatchError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire.primitives import digest, pack

_MAX_IMBALANCE = 4
"""The largest ratio of two islands' weights at which a round is relayed.

An owner with a small weight would have to hold back too much for those with large ones.
"""
_MAX_LOAD = 1.1
"""An owner takes at most this many times an even share of the fragment."""


class Participants(NamedTuple):
    """Who is in a round."""

    weights: Mapping[str, float]
    """Each contributor's weight in the mean, by name."""
    members: int
    """The number of islands, counting those that send nothing."""
    connected: bool = True
    """Whether they can send to one another, as relaying needs."""


class Plan:
    """The routes of one round, for a fragment whose chunks have these `sizes`."""

    def __init__(
        self,
        participants: Participants,
        slots: Mapping[str, int],
        relayed_from: float,
        sizes: tuple[int, ...],
    ) -> None:
        self.participants, self.slots, self._sizes = participants, slots, sizes
        weights = participants.weights.values()
        many = participants.connected and len(weights) >= relayed_from
        self.relayed = many and max(weights) <= _MAX_IMBALANCE * min(weights)
        # The sum of R updates in steps of R / 2 rounds the mean as finely as two islands do.
        self.coarser = len(weights) / 2 if self.relayed else 1.0

    def owned(self, name: str) -> frozenset[int]:
        """The indices of the chunks that an island owns."""
        if not self.relayed:
            return frozenset()
        present = tuple(sorted(self.slots[each] for each in self.participants.weights))
        return assign_owners(self._sizes, present)[self.slots[name]]


@lru_cache(maxsize=64)
def assign_owners(sizes: tuple[int, ...], slots: tuple[int, ...]) -> dict[int, frozenset[int]]:
    """The chunks of each slot, by rendezvous hashing with bounded loads.

    A chunk that changes hands sets off a burst of sends, so most must stay where they are when an
    island comes or goes.
    """
    loads, max_load = dict.fromkeys(slots, 0), _MAX_LOAD * sum(sizes) / len(slots)
    owners = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        with_room = [slot for slot in slots if loads[slot] + sizes[index] <= max_load]
        candidates = with_room or [min(loads, key=loads.__getitem__)]
        owners[index] = max(candidates, key=lambda slot: digest(pack([index, slot])))
        loads[owners[index]] += sizes[index]
    return {slot: frozenset(i for i, owner in owners.items() if owner == slot) for slot in slots}


def framing(name: str) -> int:
    """A bound on the bytes of an island's hello and envelopes to one peer."""
    return 768 + 3 * len(name.encode())


@dataclass(frozen=True)
class Budget:
    """What one rank may send in a round of one fragment, to all its peers together."""

    total: int
    least: int
    """The size below which an update cannot be made."""

    @classmethod
    def of_rank(cls, limit: int, weights: int, least: int, ranks: RankGroup) -> "Budget":
        """Each rank gets its minimum, and a share of the rest in proportion to its `weights`."""
        minimum = least + framing("")
        sizes, minima = zip(*ranks.all_gather((weights, minimum), tuple[int, int]), strict=True)
        if limit < sum(minima):
            raise ValueError(
                f"max_bytes must be at least {sum(minima)} for this model, not {limit}"
            )
        return cls(minimum + (limit - sum(minima)) * weights // max(sum(sizes), 1), least)

    def per_peer(self, name: str, peers: int, spent: int = 0) -> int:
        """How long a payload may be, if it goes to every peer and `spent` bytes go elsewhere."""
        # A thousandth is set aside for the framing of the transfer's windows.
        room = (self.total * 999 // 1000 - spent) // max(peers, 1)
        return max(room - framing(name), self.least)

    def require(self, names: Iterable[str], peers: int, relayed: bool) -> None:
        """Refuse a round in which even the smallest updates would exceed the budget."""
        each = self.least + max(map(framing, names), default=0)
        needed = each * peers * (3 if relayed else 1) * 1000 // 999
        if needed > self.total:
            raise MismatchError(
                f"max_bytes is too small for {peers + 1} islands: this rank's part of it is "
                f"{self.total}, and must be at least {needed}"
            )
