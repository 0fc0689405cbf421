"""One round, tried until it commits.

    propose -> join -> handshake -> (heal) -> exchange -> vote -> commit

Up to the vote, only a heal changes the anchor or the residual, and the model changes only if its
update was bad. So that part can run behind the inner steps, and a failed attempt is made again
if the transport survives faults.
"""

import logging
import time
from collections.abc import Iterator
from functools import partial

from diloco_sparse.errors import ExchangeError, FormatError, MismatchError, WaitTimeoutError
from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.protocol.admission import Conflict
from diloco_sparse.optimizer.protocol.attempt import Attempt
from diloco_sparse.optimizer.protocol.background import Background
from diloco_sparse.optimizer.protocol.exchange import exchange_updates
from diloco_sparse.optimizer.protocol.handshake import handshake, outlier_cause
from diloco_sparse.optimizer.protocol.heal import Heal, HealDeferred
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.own_update import OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Quorum, Stage
from diloco_sparse.optimizer.protocol.rank_agreement import agree_on_hello, agree_on_outcome
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.optimizer.report import HealKind

logger = logging.getLogger("diloco_sparse")

_BETWEEN_ATTEMPTS = 0.05


class Round:
    """This island's part in the next round."""

    def __init__(self, island: Island, own: OwnUpdate, stage: Stage) -> None:
        self._island, self.own, self._stage = island, own, stage
        self.deadline = Deadline(island.name, island.shared.round + 1, island.max_wait)
        self.healing = False
        self._background = Background()

    def attempts(self, alpha: float) -> Iterator[Attempt]:
        """Try until the round commits or every island is done, and yield each attempt."""
        self.deadline.start()
        while True:
            started = time.perf_counter()
            attempt = self._background.result() or self._attempt(SharedConfig.of(self._island))
            attempt.blocked_since = started
            agree_on_outcome(self._island, self.own, attempt)
            if attempt.all_done and attempt.peers is not None:
                attempt.peers.barrier()
                return
            if self._vote(attempt):
                self._commit(attempt, alpha)
            yield attempt
            if attempt.error is None:
                return
            self._wait_to_retry(attempt.error)

    def _attempt(self, config: SharedConfig, *, overlapping: bool = False) -> Attempt:
        """Everything up to the vote."""
        island, own, attempt = self._island, self.own, Attempt()
        own.propose(attempt.clock)  # First, because the others' timeouts run once this one joins.
        hello = agree_on_hello(island, own, self._stage, overlapping)
        if not overlapping:
            own.reset_model_if_bad()
        try:
            with attempt.clock("join"):
                peers = attempt.peers = island.transport.join(island.shared.round, self.deadline)
                peers.traffic = attempt.traffic
                quorum = attempt.quorum = handshake(island, peers, hello, config)
            if island.name in quorum.outliers:
                own.withdraw(outlier_cause=outlier_cause(quorum.outliers[island.name]))
            if quorum.behind:
                with attempt.clock("heal"):
                    attempt.healed = self._heal(peers, quorum)
            attempt.all_done = quorum.all_done
            if not attempt.all_done:
                exchange_updates(island, peers, quorum, own, attempt)
        except Conflict as conflict:
            attempt.error = self._part_ways(peers, conflict)
        except (ExchangeError, FormatError, MismatchError, WaitTimeoutError) as error:
            attempt.error = error
        return attempt

    def _commit(self, attempt: Attempt, alpha: float) -> None:
        """Take the outer step, update the residual, and restart the model from the new anchor."""
        island, shared, private = self._island, self._island.shared, self._island.private
        assert attempt.quorum is not None
        index, outer, accepted = shared.fragment_index, shared.fragment.outer, None
        with attempt.clock("commit"), island.guard.changing():
            if attempt.proposal is not None:
                accepted = private.prepare_commit(attempt.proposal, shared.ledger)
                private.usual[index] = movement.remember(private.usual[index], self.own.movement)
            with island.model.committing(index), outer.using(attempt.quorum.outer_settings):
                shared.commit(attempt.updates, attempt.contributions, accepted, alpha)
            private.progress.steps %= island.period
            private.progress.unsent.discard(index)
            private.active = attempt.committed = True
            self.own.local = None

    @property
    def in_flight(self) -> bool:
        """Whether an update waits that was made from a snapshot, and so outlasts inner steps."""
        return self.own.local is not None and self.own.local.is_snapshot

    def start_in_background(self) -> None:
        """Make the first attempt on another thread, while training goes on."""
        config = SharedConfig.of(self._island)
        self._background.start(partial(self._attempt, config, overlapping=True))

    def pause(self) -> None:
        """Stop waiting for islands in the background. `attempts` takes the round up again."""
        self._background.pause(self.deadline)

    def _heal(self, peers: Communicator, quorum: Quorum) -> HealKind | None:
        heal = Heal(self._island, quorum)  # In the background, this raises `HealDeferred`.
        self.healing = True
        try:
            return heal.run(peers, self.own)
        finally:
            self.healing = False

    def _vote(self, attempt: Attempt) -> bool:
        if attempt.peers is not None:
            with attempt.clock("vote"):
                passed = self._island.transport.vote(attempt.error)
            if not passed and attempt.error is None:
                attempt.error = ExchangeError("the Manager voted against the round")
        return attempt.error is None

    def _part_ways(self, peers: Communicator, conflict: Conflict) -> Exception:
        """This island's error: a final one if it has to leave, or else one to retry after."""
        transport = self._island.transport
        peers.barrier()
        transport.dismiss(conflict.refused)
        if peers.rank in conflict.refused or not transport.survives_faults:
            return MismatchError(str(conflict))
        names = ", ".join(map(repr, sorted(conflict.refused.values())))
        return ExchangeError(f"the run goes on without {names}, because {conflict}")

    def _wait_to_retry(self, error: Exception) -> None:
        """Raise if the error is final, or if the deadline has passed."""
        island, transport = self._island, self._island.transport
        retryable = ExchangeError | FormatError if transport.survives_faults else HealDeferred
        if not isinstance(error, retryable):
            raise error
        logger.warning("round %d failed on %r: %s", island.shared.round + 1, island.name, error)
        with transport.ranks.giving_up_together():
            self.deadline.check(f"an attempt that works; the last ended with: {error}")
        time.sleep(_BETWEEN_ATTEMPTS)
