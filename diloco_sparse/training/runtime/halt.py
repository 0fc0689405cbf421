"""Collects the reasons to end a run early, for the loop to act on between steps."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from diloco_sparse import WaitTimeoutError
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.errors import describe


class Reasons(NamedTuple):
    signalled: bool
    failure: str
    """The message of the first failure, or an empty string."""
    only_waited: bool
    """Whether that failure was a wait that outlasted `max_wait`."""


class Halt:
    """Records one rank's stop signal and first failure.

    Raising at once could interrupt a commit, or leave the island's other ranks in a collective.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._signalled, self._failure, self._only_waited = False, "", False

    def catch_sigterm(self, interrupt: Callable[[], None]) -> None:
        """Record SIGTERM from now on, and call `interrupt` to end any wait for other islands."""

        def take_note(*_: object) -> None:
            self._signalled = True
            interrupt()

        signal.signal(signal.SIGTERM, take_note)

    def note(self, error: Exception) -> None:
        # Unlike a print, logging does not raise if the disk is full.
        logging.error("the island must stop", exc_info=error)
        if not self._failure:
            self._failure = describe(error)
            self._only_waited = isinstance(error, WaitTimeoutError)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Record an error in the block, and do not raise it."""
        try:
            yield
        except Exception as error:
            self.note(error)

    def reasons(self) -> Reasons:
        """Combine the reasons of all the island's ranks. All ranks call this together."""
        own = Reasons(self._signalled, self._failure, self._only_waited)
        gathered = self._ranks.all_gather(own, Reasons)
        first = next((rank for rank in gathered if rank.failure), own)
        return first._replace(signalled=any(rank.signalled for rank in gathered))

    def requested(self) -> bool:
        """Whether any rank has a reason to stop. All ranks call this together."""
        return any(self.reasons())
