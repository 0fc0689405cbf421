"""Divides a compressor's limit in bytes among an island's ranks, peers and messages."""

from collections.abc import Iterable
from dataclasses import dataclass

from diloco_sparse.errors import MismatchError
from diloco_sparse.exchange.rank_group import RankGroup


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
