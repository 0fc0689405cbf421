"""An attempt at a round among islands that are connected to one another.

join -> handshake -> (heal) -> exchange -> vote
"""

from collections.abc import Iterator
from contextlib import contextmanager

from diloco_sparse.errors import ExchangeError, FormatError, MismatchError
from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.exchange.coordinator import Coordinator
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.collective.exchange import exchange_updates
from diloco_sparse.optimizer.collective.handshake import handshake
from diloco_sparse.optimizer.collective.heal import Heal, HealDeferred
from diloco_sparse.optimizer.collective.user_state import UserState
from diloco_sparse.optimizer.protocol.admission import Conflict
from diloco_sparse.optimizer.protocol.attempt import Attempt
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.own_update import OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Quorum
from diloco_sparse.optimizer.protocol.transport import Bid, Transport
from diloco_sparse.optimizer.report import HealKind


class CollectiveTransport(Transport):
    """Islands that a coordinator brings together, and that heal one another."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.name, self.ranks = coordinator.name, coordinator.ranks
        self._coordinator = coordinator
        self._peers: Communicator
        """The islands of the last attempt that met any."""

    def exchange(self, island: Island, bid: Bid, deadline: Deadline, attempt: Attempt) -> None:
        try:
            with attempt.clock("join"):
                peers = self._peers = self._coordinator.join(island.shared.round, deadline)
                peers.traffic, attempt.met = attempt.traffic, True
                quorum = attempt.quorum = handshake(island, self._coordinator, peers, bid)
        except Conflict as conflict:
            raise self._part_ways(conflict) from None
        bid.own.withdraw_if_outlier(quorum)
        if quorum.behind:
            with attempt.clock("heal"):
                attempt.healed = self._heal(island, quorum, bid.own)
        attempt.all_done = quorum.all_done
        if not attempt.all_done:
            exchange_updates(island, peers, quorum, bid.own, attempt)

    def vote(self, attempt: Attempt) -> None:
        if attempt.all_done:
            self._peers.barrier()
        elif attempt.met and not self._coordinator.vote(attempt.error):
            attempt.error = attempt.error or ExchangeError("the Manager voted against the round")

    def can_retry(self, error: Exception) -> bool:
        survives = self._coordinator.survives_faults
        return isinstance(error, ExchangeError | FormatError if survives else HealDeferred)

    def check(self, island: Island) -> None:
        with self._healing():
            UserState(island, self._coordinator).flatten()

    def first_round(self) -> int:
        return self._coordinator.first_round()

    def _heal(self, island: Island, quorum: Quorum, own: OwnUpdate) -> HealKind | None:
        users = UserState(island, self._coordinator)
        heal = Heal(island, quorum, users)  # In the background, this raises `HealDeferred`.
        with self._healing():
            return heal.run(self._peers, own)

    @contextmanager
    def _healing(self) -> Iterator[None]:
        self.healing = True
        try:
            yield
        finally:
            self.healing = False

    def _part_ways(self, conflict: Conflict) -> Exception:
        """This island's error: a final one if it has to leave, or else one to retry after."""
        self._peers.barrier()
        self._coordinator.dismiss(conflict.refused)
        if self._peers.rank in conflict.refused or not self._coordinator.survives_faults:
            return MismatchError(str(conflict))
        names = ", ".join(map(repr, sorted(conflict.refused.values())))
        return ExchangeError(f"the run goes on without {names}, because {conflict}")
