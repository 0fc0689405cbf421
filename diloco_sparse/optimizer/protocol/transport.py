"""The interface through which a round reaches the other islands."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol.attempt import Attempt
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.own_update import OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Hello
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig


class Bid(NamedTuple):
    """What an island brings to an attempt at a round."""

    own: OwnUpdate
    hello: Hello
    config: SharedConfig


class Transport(ABC):
    """Settles which islands are in a round, and moves their updates.

    All ranks of an island make each call together.
    """

    name: str | None = None
    """The island's name, if the transport knows one."""
    ranks: RankGroup
    """The ranks of this island."""
    healing = False
    """Whether the states that the user registered are being saved or loaded for a heal."""

    @abstractmethod
    def exchange(self, island: Island, bid: Bid, deadline: Deadline, attempt: Attempt) -> None:
        """Fill in `attempt` as far as the vote, or raise. This may run behind training."""

    def vote(self, attempt: Attempt) -> None:
        """End an attempt. If it must not commit, it has an `error` afterwards."""
        return

    def can_retry(self, error: Exception) -> bool:
        """Whether another attempt may succeed after this error."""
        return False

    def catch_up(self, island: Island, own: OwnUpdate | None, deadline: Deadline) -> None:
        """Take the rounds that have closed without this island, if that needs no other island."""
        return

    def read_plans(self, island: Island, deadline: Deadline) -> dict[str, Outlook] | None:
        """The other islands' plans, or None if only a handshake can tell them."""
        return None

    def check(self, island: Island) -> None:
        """Refuse, before the first round, what would make a later heal fail."""
        return

    def first_round(self) -> int:
        """How many rounds came before this island's first, if it has no checkpoint."""
        return 0

    def flush(self, deadline: Deadline) -> None:
        """Wait for what the transport is still sending in the background."""
        return

    def leave(self) -> None:
        """Tell the others not to wait for this island, until it next calls the transport."""
        return
