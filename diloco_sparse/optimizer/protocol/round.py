"""One round, tried until it commits.

    propose -> exchange -> vote -> commit

Up to the vote, only a heal changes the anchor or the residual, and the model changes only if its
update was bad. So that part can run behind the inner steps, and a failed attempt is made again
if the transport survives faults.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial

import torch

from diloco_sparse.errors import ExchangeError, FormatError, MismatchError, WaitTimeoutError
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Stage
from diloco_sparse.optimizer.protocol.rank_agreement import agree_on_hello, agree_on_outcome
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.optimizer.protocol.transport import Attempt, Bid, Transport

logger = logging.getLogger("diloco_sparse")

_BETWEEN_ATTEMPTS = 0.05
_GRACE = 5.0
"""How many seconds `pause` waits for the thread."""
_RELAXED_CAPTURE = 2


class Round:
    """This island's part in the next round."""

    def __init__(self, island: Island, transport: Transport, own: OwnUpdate, stage: Stage) -> None:
        self._island, self._transport, self.own, self._stage = island, transport, own, stage
        self.deadline = Deadline(island.name, island.shared.round + 1, island.max_wait)
        self.all_done = self.missed = False
        """Why there was nothing to commit: all had finished, or it closed without this island."""
        self.background = Background()

    def attempts(self, alpha: float) -> Iterator[Attempt]:
        """Try until the round commits, is missed or is not needed, and yield each attempt."""
        while True:
            started = time.perf_counter()
            attempt = self.background.result() or self._attempt(SharedConfig.of(self._island))
            attempt.blocked_since = started
            agree_on_outcome(self._island, self.own, attempt)
            if attempt.missed:
                self._transport.catch_up(self._island, self.own, self.deadline)
            with attempt.clock("vote"):
                self._transport.vote(attempt)
            self.all_done, self.missed = attempt.all_done, attempt.missed
            if self.all_done and attempt.quorum is not None:
                self._island.follow_plans(attempt.quorum.outlooks)
            if self.all_done or self.missed:
                return
            if attempt.error is None:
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
            self._transport.exchange(island, Bid(own, hello, config), self.deadline, attempt)
        except (ExchangeError, FormatError, MismatchError, WaitTimeoutError) as error:
            attempt.error = error
        return attempt

    def _commit(self, attempt: Attempt, alpha: float) -> None:
        """Take the outer step, update the residual, and restart the model from the new anchor."""
        island, shared, private = self._island, self._island.shared, self._island.private
        assert attempt.quorum is not None
        index, outer, accepted = shared.fragment_index, shared.fragment.outer, None
        shared.fragment.make_room()
        with attempt.clock("commit"), island.guard.changing():
            keeps_overlap = False
            if attempt.proposal is not None:
                keeps_overlap = self.in_flight and island.late_work.max_staleness > 0
                accepted = private.prepare_commit(attempt.proposal, shared.ledger)
                accepted = accepted._replace(keeps_overlap=keeps_overlap)
                private.usual[index] = movement.remember(private.usual[index], self.own.movement)
                island.late_work.note_taken()
                private.progress.note_taken(attempt.proposal.local.preparation.decays)
            with island.model.committing(index), outer.using(attempt.quorum.outer_settings):
                shared.commit(attempt.updates, attempt.contributions, accepted, alpha)
            private.progress.steps %= island.period
            if not keeps_overlap:
                private.progress.unsent.discard(index)
            island.late_work.restore()
            island.balance.follow(island.name, attempt.quorum.paces)
            island.follow_plans(attempt.quorum.outlooks)
            private.active = attempt.committed = True
            self.own.local = None

    @property
    def in_flight(self) -> bool:
        """Whether an update waits that was made from a snapshot, and so outlasts inner steps."""
        return self.own.local is not None and self.own.local.is_snapshot

    def start_in_background(self) -> None:
        """Make the first attempt on another thread, while training goes on."""
        config = SharedConfig.of(self._island)
        self.background.start(partial(self._attempt, config, overlapping=True))

    def pause(self) -> None:
        """Stop waiting for islands in the background. `attempts` takes the round up again."""
        self.background.pause(self.deadline)

    def _wait_to_retry(self, error: Exception) -> None:
        """Raise if the error is final, or if the deadline has passed."""
        island = self._island
        if not self._transport.can_retry(error):
            raise error
        logger.warning("round %d failed on %r: %s", island.shared.round + 1, island.name, error)
        with island.ranks.giving_up_together():
            self.deadline.check(f"an attempt that works; the last ended with: {error}")
        time.sleep(_BETWEEN_ATTEMPTS)


class Background:
    """At most one attempt on another thread."""

    def __init__(self) -> None:
        self.future: Future[Attempt] | None = None

    def start(self, work: Callable[[], Attempt]) -> None:
        """Start `work`, unless an attempt is running or has a result waiting."""
        if self.future is not None:
            return
        future = self.future = Future[Attempt]()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def run() -> None:
            try:
                if gpu is not None:  # Each thread has its own current device.
                    torch.cuda.set_device(gpu)
                    _spare_graph_captures()
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="diloco-sparse-round", daemon=True).start()

    def result(self) -> Attempt | None:
        """Wait for the attempt, if one was started."""
        attempt, self.future = self.future.result() if self.future else None, None
        return attempt

    def pause(self, deadline: Deadline) -> None:
        """Stop an attempt that is still waiting for islands.

        One that has met the others is left to end and is kept, because they may commit it.
        """
        if (future := self.future) is not None:
            deadline.interrupted = True
            ended = bool(wait([future], _GRACE).done)
            if ended and (future.exception() or not future.result().met):
                self.future = None
        deadline.interrupted = False


def _spare_graph_captures() -> None:
    """By default, a wait on any thread spoils a CUDA graph that the training thread captures."""
    if torch.version.cuda:
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
