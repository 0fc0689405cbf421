"""The interface to what connects islands for collectives: torchft, or a process group."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire.communicator import Communicator


class Coordinator(ABC):
    """Finds the islands for each attempt at a round, and decides whether the attempt commits."""

    name: str | None
    """The island's name, if the coordinator knows one."""
    ranks: RankGroup
    """The ranks of this island."""
    survives_faults = False
    """Whether an attempt whose exchange failed can be made again."""
    spare = False
    """Whether this island is in the current quorum only to keep up, and must not contribute."""

    @abstractmethod
    def join(self, round: int, deadline: Deadline) -> Communicator:
        """Wait for enough islands. Each call that returns is followed by one `vote`."""

    @abstractmethod
    def vote(self, error: Exception | None) -> bool:
        """End an attempt, and return whether it commits."""

    def first_round(self) -> int:
        """How many rounds came before this island's first, if it has no checkpoint."""
        return 0

    def note_members(self, names: Sequence[str]) -> None:
        """Record who is in the current quorum, so that later messages can name who is missing."""
        return

    def dismiss(self, ranks: Collection[int]) -> None:
        """Record that the members with these ranks in the current quorum will not come back.

        Every member makes this call just before its vote, including those who are dismissed.
        """
        return

    def user_state(self) -> dict[str, Any]:
        """What the user registered to travel in a heal, by key."""
        return {}

    def load_user_state(self, state: Mapping[str, Any]) -> None:
        """Load some of a donor's `user_state`."""
        return
