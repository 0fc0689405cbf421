"""Who sends what to whom in a round. Every island works out the same plan from the greetings.

A few islands send their updates to each other. With many, each piece has an **owner**. The others
hand it their entries for that piece, it takes them into its own surplus, and its update carries
them on: so their sum crosses each link once. What it rounds off stays in its residual.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from diloco_sparse.compress import Compressor
from diloco_sparse.optimizer.ledger import Ledger, slots
from diloco_sparse.wire.buffers import digest, pack

_MAX_IMBALANCE = 4
"""Of the weights in the mean. A light owner would have to hold back too much for the heavy."""
_MAX_LOAD = 1.1


class Company(NamedTuple):
    """Who is in a round."""

    weights: Mapping[str, float]
    """Of the contributors, by name."""
    members: int


class Seat(NamedTuple):
    """All of a plan that an island's update depends on."""

    slot: int
    owned: frozenset[int]
    """The indices of the pieces that it owns."""
    lift: int
    """How often the step of those pieces is doubled."""
    limit: int | None
    """The most bytes that its update may have."""


class Plan:
    def __init__(
        self, company: Company, ledger: Ledger, compressor: Compressor, sizes: tuple[int, ...]
    ) -> None:
        self.company, self.slots = company, slots(ledger, company.weights)
        weights = company.weights.values()
        self.relayed = len(weights) >= compressor.relayed_from and (
            max(weights) <= _MAX_IMBALANCE * min(weights)
        )
        present = tuple(sorted(self.slots[name] for name in company.weights))
        self._owned = _deal(sizes, present) if self.relayed else {}
        # The sum of R updates in steps of R / 2 rounds the mean as finely as two islands do.
        self.lift = max(len(weights).bit_length() - 2, 0) if self.relayed else 0

    def owned(self, name: str) -> frozenset[int]:
        return self._owned.get(self.slots[name], frozenset())


@lru_cache(maxsize=64)
def _deal(sizes: tuple[int, ...], slots: tuple[int, ...]) -> dict[int, frozenset[int]]:
    """Rendezvous hashing with bounded loads. A piece that changes hands sets off a burst of sends,
    so most must stay where they are when an island comes or goes."""
    loads, most = dict.fromkeys(slots, 0), _MAX_LOAD * sum(sizes) / len(slots)
    owners = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        free = [slot for slot in slots if loads[slot] + sizes[index] <= most]
        emptiest = min(loads, key=loads.__getitem__)
        owners[index] = owner = max(
            free or [emptiest], key=lambda slot: digest(pack([index, slot]))
        )
        loads[owner] += sizes[index]
    return {slot: frozenset(i for i, owner in owners.items() if owner == slot) for slot in slots}
